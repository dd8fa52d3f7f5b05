//! Element-wise reductions on the CPU.
#![allow(unsafe_code)]

use half::{bf16, f16};
use smallvec::SmallVec;

use super::Span;
use crate::protocol::ReduceOp;
use crate::{ElementType, Error, Result};

/// Elements combined at a time: small enough for the first-level cache.
const BLOCK: usize = 512;

/// The type in which elements are combined.
trait Accumulator: Copy + Default + PartialOrd {
    fn plus(self, other: Self) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

trait Element: Copy {
    type Wide: Accumulator;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

macro_rules! accumulators {
    ($($type:ty: $plus:expr;)*) => {$(
        impl Accumulator for $type {
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
        }
    )*};
}

accumulators! {
    f32: std::ops::Add::add;
    f64: std::ops::Add::add;
    i32: i32::wrapping_add;
    i64: i64::wrapping_add;
}

macro_rules! elements {
    ($($type:ty as $wide:ty: $narrow:expr;)*) => {$(
        impl Element for $type {
            type Wide = $wide;

            fn widen(self) -> $wide {
                self.into()
            }

            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }
        }
    )*};
}

elements! {
    f32 as f32: std::convert::identity;
    f64 as f64: std::convert::identity;
    i32 as i32: std::convert::identity;
    i64 as i64: std::convert::identity;
    f16 as f32: f16::from_f32;
    bf16 as f32: bf16::from_f32;
}

/// # Safety
/// As for [`Queue::reduce`](super::Queue::reduce).
pub(super) unsafe fn reduce(
    sources: &[Span],
    destination: Span,
    element: ElementType,
    op: ReduceOp,
) -> Result<()> {
    let typed = match element {
        ElementType::F32 => reduce_as::<f32>,
        ElementType::F64 => reduce_as::<f64>,
        ElementType::I32 => reduce_as::<i32>,
        ElementType::I64 => reduce_as::<i64>,
        ElementType::F16 => reduce_as::<f16>,
        ElementType::BF16 => reduce_as::<bf16>,
        _ => return Err(Error::unsupported("reduction", format!("{element} cannot be reduced"))),
    };
    let sources = sources
        .iter()
        .map(|source| source.host_pointer())
        .collect::<Result<SmallVec<[_; 16]>>>()?;
    // SAFETY: the caller's promise.
    unsafe {
        typed(
            &sources,
            destination.host_pointer()?,
            (destination.len / element.size()) as usize,
            op,
        )
    };
    Ok(())
}

unsafe fn reduce_as<T: Element>(
    sources: &[*mut u8],
    destination: *mut u8,
    count: usize,
    op: ReduceOp,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match op {
            ReduceOp::Sum => fold::<T>(sources, destination, count, Accumulator::plus),
            ReduceOp::Min => {
                fold::<T>(
                    sources,
                    destination,
                    count,
                    |a, b| if b < a || b.is_nan() { b } else { a },
                )
            }
            ReduceOp::Max => {
                fold::<T>(
                    sources,
                    destination,
                    count,
                    |a, b| if b > a || b.is_nan() { b } else { a },
                )
            }
        }
    }
}

unsafe fn fold<T: Element>(
    sources: &[*mut u8],
    destination: *mut u8,
    count: usize,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
) {
    let mut totals = [T::Wide::default(); BLOCK];
    for start in (0..count).step_by(BLOCK) {
        let len = BLOCK.min(count - start);
        for (index, source) in sources.iter().enumerate() {
            // SAFETY: within the source, which nobody writes meanwhile.
            let block = unsafe { std::slice::from_raw_parts(source.cast::<T>().add(start), len) };
            let pairs = totals.iter_mut().zip(block);
            if index == 0 {
                pairs.for_each(|(total, value)| *total = value.widen());
            } else {
                pairs.for_each(|(total, value)| *total = combine(*total, value.widen()));
            }
        }
        // SAFETY: within the destination. It may be a source too, but no slice of one is left.
        let block =
            unsafe { std::slice::from_raw_parts_mut(destination.cast::<T>().add(start), len) };
        block.iter_mut().zip(&totals).for_each(|(value, total)| *value = T::narrow(*total));
    }
}
