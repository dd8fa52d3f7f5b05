//! Reads the header of a `.npy` file, a Python literal such as
//! `{'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }`.

use std::io::Read;

use npyz::{DType, Endianness, NpyHeader, TypeChar};

use super::element::{Element, Number};
use super::error::{Cause, excerpt};
use super::layout::{Layout, Order};
use super::source::Source;

pub const MAGIC: &[u8] = b"\x93NUMPY";
const FORMAT: &str = ".npy";
const HEADER_LIMIT: u64 = 1 << 20;
/// A header's characters without its padding. NumPy allows 64 dimensions.
const SYMBOL_LIMIT: usize = 1024;
/// The dictionary, the shape, and a unit such as that of `<M8[ns]`.
const BRACKET_LIMIT: usize = 3;
const SUPPORTED: &str = "float16, float32, float64, or integers";

/// The matrix of a `.npy` file.
pub fn layout(source: &Source) -> Result<Layout, Cause> {
    let layout = read_header(source.file(), source.size())?;
    let expected = layout.end();
    // `numpy.save` can append more arrays, and `numpy.load` then reads the first. Any other
    // surplus means that the header does not describe the data.
    if source.size() > expected && source.peek(expected, MAGIC.len())? != MAGIC {
        return Err(Cause::TrailingBytes { expected, actual: source.size() });
    }
    Ok(layout)
}

/// Reads the header at the start of `size` bytes, and checks that its matrix fits in them.
pub fn read_header(reader: impl Read, size: u64) -> Result<Layout, Cause> {
    let (mut bytes, text_start) = read_bytes(reader, size)?;
    prepare(&mut bytes[text_start..])?;
    let header = NpyHeader::from_reader(&bytes[..]).map_err(|error| {
        // A syntax error draws a picture, whose last line says what was expected.
        invalid(excerpt(error.to_string().lines().last().unwrap_or("").trim_matches([' ', '='])))
    })?;
    let shape: Vec<_> = header.shape().iter().map(|length| *length as usize).collect();
    let order = match header.order() {
        npyz::Order::C => Order::RowMajor,
        npyz::Order::Fortran => Order::ColumnMajor,
    };
    let layout = Layout::new(&shape, element(&header.dtype()), order, bytes.len() as u64)?;
    if layout.end() > size {
        return Err(Cause::Truncated { needed: layout.end(), actual: size });
    }
    Ok(layout)
}

/// Returns all that precedes the data, and where its text starts. npyz would allocate whatever
/// length the file claims.
fn read_bytes(mut reader: impl Read, size: u64) -> Result<(Vec<u8>, usize), Cause> {
    let mut read_up_to = |bytes: &mut Vec<u8>, end: usize| {
        if end as u64 > size {
            return Err(Cause::Truncated { needed: end as u64, actual: size });
        }
        let start = bytes.len();
        bytes.resize(end, 0);
        Ok(reader.read_exact(&mut bytes[start..])?)
    };
    let (mut bytes, length_start) = (Vec::new(), MAGIC.len() + 2);
    read_up_to(&mut bytes, length_start)?;
    let text_start = match bytes.strip_prefix(MAGIC) {
        Some([1, 0]) => length_start + 2,
        Some([2 | 3, 0]) => length_start + 4,
        Some([major, minor]) => return Err(invalid(format!("unknown version {major}.{minor}"))),
        _ => return Err(invalid("it does not start with \\x93NUMPY".to_owned())),
    };
    read_up_to(&mut bytes, text_start)?;
    let claimed =
        bytes[length_start..].iter().rfold(0, |high, byte| (high << 8) | u64::from(*byte));
    if claimed > HEADER_LIMIT {
        return Err(Cause::HeaderTooLarge { format: FORMAT, claimed, limit: HEADER_LIMIT });
    }
    read_up_to(&mut bytes, text_start + claimed as usize)?;
    Ok((bytes, text_start))
}

/// Makes `text` fit for npyz, which takes exponential time on nested brackets, and knows neither
/// line breaks nor Python 2's `3L`.
fn prepare(text: &mut [u8]) -> Result<(), Cause> {
    if text.windows(2).any(|pair| pair == b"[(") {
        return Err(unsupported("with named fields (a structured array)".to_owned()));
    }
    let brackets = text.iter().filter(|byte| b"{([".contains(byte)).count();
    let symbols = text.iter().filter(|byte| !byte.is_ascii_whitespace()).count();
    if brackets > BRACKET_LIMIT || symbols > SYMBOL_LIMIT {
        return Err(invalid("it is too long or too deeply nested for a plain array".to_owned()));
    }
    let mut previous = b' ';
    for byte in text {
        if byte.is_ascii_whitespace() || (*byte == b'L' && previous.is_ascii_digit()) {
            *byte = b' ';
        }
        previous = *byte;
    }
    Ok(())
}

fn element(dtype: &DType) -> Result<Element, Cause> {
    let DType::Plain(plain) = dtype else { return Err(unsupported(excerpt(&dtype.descr()))) };
    let number = match (plain.type_char(), plain.size_field()) {
        (TypeChar::Float, 2) => Number::F16,
        (TypeChar::Float, 4) => Number::F32,
        (TypeChar::Float, 8) => Number::F64,
        (TypeChar::Int, 1) => Number::I8,
        (TypeChar::Int, 2) => Number::I16,
        (TypeChar::Int, 4) => Number::I32,
        (TypeChar::Int, 8) => Number::I64,
        (TypeChar::Uint, 1) => Number::U8,
        (TypeChar::Uint, 2) => Number::U16,
        (TypeChar::Uint, 4) => Number::U32,
        (TypeChar::Uint, 8) => Number::U64,
        (kind, _) => return Err(unsupported(format!("'{plain}'{}", describe(kind)))),
    };
    Ok(Element { number, big_endian: plain.endianness() == Endianness::Big })
}

fn describe(kind: TypeChar) -> &'static str {
    match kind {
        TypeChar::Bool => " (booleans)",
        TypeChar::Complex => " (complex numbers)",
        TypeChar::Object => " (pickled Python objects)",
        TypeChar::ByteStr | TypeChar::UnicodeStr => " (strings)",
        _ => "",
    }
}

fn invalid(problem: String) -> Cause {
    Cause::InvalidHeader { format: FORMAT, problem }
}

fn unsupported(found: String) -> Cause {
    Cause::UnsupportedDtype { found, supported: SUPPORTED }
}
