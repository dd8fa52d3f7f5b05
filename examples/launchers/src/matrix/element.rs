//! The stored number formats, and their conversion to `f32`.

use half::{bf16, f16};

/// An `f64` row is rescaled when its largest magnitude is outside 2^±40. That is well inside the
/// range of `f32`, so that sums of squares fit too.
const LARGEST_EXPONENT: i32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    F16,
    Bf16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
}

#[derive(Clone, Copy, Debug)]
pub struct Element {
    pub number: Number,
    pub big_endian: bool,
}

impl Element {
    pub fn size(self) -> usize {
        match self.number {
            Number::I8 | Number::U8 => 1,
            Number::F16 | Number::Bf16 | Number::I16 | Number::U16 => 2,
            Number::F32 | Number::I32 | Number::U32 => 4,
            Number::F64 | Number::I64 | Number::U64 => 8,
        }
    }

    pub fn is_native_f32(self) -> bool {
        self.number == Number::F32 && self.big_endian == cfg!(target_endian = "big")
    }

    /// Fills `row` from every `stride`th element of `bytes`.
    pub fn decode_row(self, bytes: &[u8], stride: usize, row: &mut [f32]) {
        macro_rules! decode {
            ($bits:ident => $value:expr) => {
                self.visit(bytes, stride, row, |$bits, slot| *slot = $value)
            };
        }
        match self.number {
            Number::I8 => decode!(bits => i8::from_le_bytes(bits).into()),
            Number::I16 => decode!(bits => i16::from_le_bytes(bits).into()),
            Number::I32 => decode!(bits => i32::from_le_bytes(bits) as f32),
            Number::I64 => decode!(bits => i64::from_le_bytes(bits) as f32),
            Number::U8 => decode!(bits => u8::from_le_bytes(bits).into()),
            Number::U16 => decode!(bits => u16::from_le_bytes(bits).into()),
            Number::U32 => decode!(bits => u32::from_le_bytes(bits) as f32),
            Number::U64 => decode!(bits => u64::from_le_bytes(bits) as f32),
            Number::F16 => decode!(bits => f16::from_le_bytes(bits).to_f32()),
            Number::Bf16 => decode!(bits => bf16::from_le_bytes(bits).to_f32()),
            Number::F32 => decode!(bits => f32::from_le_bytes(bits)),
            Number::F64 => {
                let mut largest = 0.0_f64;
                self.visit(bytes, stride, row, |bits, _| {
                    let value = f64::from_le_bytes(bits);
                    if value.is_finite() {
                        largest = largest.max(value.abs());
                    }
                });
                let scale = scale_for(largest);
                self.visit(bytes, stride, row, |bits, slot| {
                    *slot = (f64::from_le_bytes(bits) * scale) as f32;
                });
            }
        }
    }

    /// Pairs each slot of `row` with its element's bytes, put in little-endian order.
    fn visit<const SIZE: usize>(
        self,
        bytes: &[u8],
        stride: usize,
        row: &mut [f32],
        mut visitor: impl FnMut([u8; SIZE], &mut f32),
    ) {
        let (elements, _) = bytes.as_chunks::<SIZE>();
        for (column, slot) in row.iter_mut().enumerate() {
            let mut bits = elements[column * stride];
            if self.big_endian {
                bits.reverse();
            }
            visitor(bits, slot);
        }
    }
}

/// The power of two by which to multiply a row with this largest magnitude.
fn scale_for(largest: f64) -> f64 {
    const BIAS: i32 = f64::MAX_EXP - 1;
    const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;
    let exponent = (largest.to_bits() >> FRACTION_BITS) as i32 - BIAS;
    if (-LARGEST_EXPONENT..LARGEST_EXPONENT).contains(&exponent) {
        return 1.0;
    }
    // 2^-exponent, clamped to a normal number. The smallest subnormal still reaches 2^-51.
    f64::from_bits(((BIAS - exponent).max(1) as u64) << FRACTION_BITS)
}
