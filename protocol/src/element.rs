//! The types of buffers' elements.

use std::any::TypeId;
use std::fmt;

use bytemuck::Pod;
use chipfork_shm::BASE_ALIGNMENT;
use half::{bf16, f16};

use crate::{Code, Error, Result};

/// A number type, or any other `Pod` type by its size and alignment.
///
/// Bytes go with everything: a buffer of `u8` can be seen as any type, and any buffer as `u8`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ElementType(u16);

// From the top: 3 bits for the alignment's logarithm, 1 that marks a record, and 12 for a record's
// size or a number type's index. A number's size is its alignment, or twice that if its index has
// the bit `COMPLEX`.
const ALIGNMENT_SHIFT: u32 = 13;
const RECORD: u16 = 1 << 12;
const COMPLEX: u16 = 1 << 11;
const MAX_RECORD_BYTES: usize = RECORD as usize - 1;

macro_rules! numbers {
    ($($index:literal $name:ident $type:ident,)*) => {
        impl ElementType {
            $(
                #[doc = concat!("`", stringify!($type), "`")]
                pub const $name: Self = Self((size_of::<$type>().ilog2() as u16) << ALIGNMENT_SHIFT | $index);
            )*

            #[inline]
            fn number_of<T: 'static>() -> Option<Self> {
                $(if TypeId::of::<T>() == TypeId::of::<$type>() { return Some(Self::$name) })*
                None
            }

            fn number_name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($type)),)*
                    Self::BOOL => Some("bool"),
                    Self::COMPLEX64 => Some("complex64"),
                    Self::COMPLEX128 => Some("complex128"),
                    Self::F8E4M3 => Some("float8_e4m3fn"),
                    Self::F8E5M2 => Some("float8_e5m2"),
                    _ => None,
                }
            }
        }
    };
}

numbers! {
    0 U8 u8, 1 I8 i8, 2 U16 u16, 3 I16 i16, 4 U32 u32, 5 I32 i32, 6 U64 u64, 7 I64 i64,
    8 F16 f16, 9 BF16 bf16, 10 F32 f32, 11 F64 f64,
}

/// These have no `Pod` type in Rust, so [`Self::of`] never gives them.
impl ElementType {
    /// A byte that is true unless it is 0.
    pub const BOOL: Self = Self(12);
    /// A real and an imaginary `f32`.
    pub const COMPLEX64: Self = Self(Self::F32.0 | COMPLEX);
    /// A real and an imaginary `f64`.
    pub const COMPLEX128: Self = Self(Self::F64.0 | COMPLEX);
    /// An 8-bit float with 4 bits of exponent. It can be moved, but not reduced.
    pub const F8E4M3: Self = Self(13);
    /// An 8-bit float with 5 bits of exponent. It can be moved, but not reduced.
    pub const F8E5M2: Self = Self(14);
}

impl ElementType {
    /// The element type of `T`.
    ///
    /// # Errors
    /// `NOT_SUPPORTED` unless `T` has 1 to 4,095 bytes and an alignment of at most 64.
    #[inline]
    pub fn of<T: Pod>() -> Result<Self> {
        let (size, alignment) = (size_of::<T>(), align_of::<T>());
        if let Some(number) = Self::number_of::<T>() {
            Ok(number)
        } else if (1..=MAX_RECORD_BYTES).contains(&size) && alignment <= BASE_ALIGNMENT {
            Ok(Self((alignment.ilog2() as u16) << ALIGNMENT_SHIFT | RECORD | size as u16))
        } else {
            let name = std::any::type_name::<T>();
            let message = format!(
                "`{name}` has {size} bytes and alignment {alignment}; an element has 1 to \
                 {MAX_RECORD_BYTES} bytes and an alignment of at most {BASE_ALIGNMENT}"
            );
            Err(Error::unsupported("element type", message))
        }
    }

    /// The size of one element in bytes; never zero.
    #[inline]
    pub fn size(self) -> u64 {
        if self.0 & RECORD == 0 {
            self.alignment() << u32::from(self.0 & COMPLEX != 0)
        } else {
            u64::from(self.0 & (RECORD - 1)).max(1)
        }
    }

    /// The alignment of one element in bytes.
    #[inline]
    pub fn alignment(self) -> u64 {
        1 << (self.0 >> ALIGNMENT_SHIFT)
    }

    /// Whether `len` bytes from address `start` are whole, aligned elements.
    #[inline(always)]
    pub(crate) fn is_whole_and_aligned(self, start: u64, len: u64) -> bool {
        let mask = self.alignment() - 1;
        if self.0 & (RECORD | COMPLEX) == 0 {
            (start | len) & mask == 0
        } else {
            start & mask == 0 && len.is_multiple_of(self.size())
        }
    }

    /// Refuses a kernel's view of `bytes` bytes of these elements as `T`, unless that is their own
    /// type, or an array of it that leaves none over.
    #[doc(hidden)]
    #[inline(always)]
    pub fn check_taken_as<T: Pod>(self, bytes: u64) -> Result<()> {
        match Self::of::<T>() {
            Ok(wanted) if wanted == self => Ok(()),
            // Apart from the last arm, so that for a number this compiles to one comparison.
            Ok(wanted) if Self::number_of::<T>().is_some() => Err(self.mismatch(wanted)),
            _ => self.check_rows::<T>(bytes),
        }
    }

    #[cold]
    fn mismatch(self, wanted: impl fmt::Display) -> Error {
        Error::new(
            Code::TypeMismatch,
            format!("the kernel takes {wanted}, but {self} was submitted"),
        )
    }

    #[cold]
    #[inline(never)]
    fn check_rows<T: Pod>(self, bytes: u64) -> Result<()> {
        // Only its name tells an array from a struct. Soundness rests on the size and alignment alone.
        let (name, size) = (std::any::type_name::<T>(), size_of::<T>() as u64);
        let is_array = name.strip_prefix('[').is_some_and(|inner| {
            let innermost = inner.split(';').next().and_then(|it| it.rsplit(['[', ':']).next());
            self.number_name().is_none_or(|number| innermost == Some(number))
        });
        let fits = align_of::<T>() as u64 == self.alignment() && size.is_multiple_of(self.size());
        if !(is_array && fits && size > 0) {
            let is_any_array = name.starts_with('[');
            return Err(if is_any_array {
                self.mismatch(name)
            } else {
                self.mismatch(Self::of::<T>()?)
            });
        }
        if !bytes.is_multiple_of(size) {
            let message = format!("{} elements are not whole rows of {name}", bytes / self.size());
            return Err(Error::new(Code::Misaligned, message));
        }
        Ok(())
    }

    #[doc(hidden)]
    #[inline]
    pub fn to_bits(self) -> u16 {
        self.0
    }

    #[doc(hidden)]
    #[inline]
    pub fn from_bits(bits: u16) -> Self {
        Self(bits)
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number_name() {
            Some(name) => formatter.write_str(name),
            None => {
                write!(formatter, "{}-byte records aligned to {}", self.size(), self.alignment())
            }
        }
    }
}

impl fmt::Debug for ElementType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
