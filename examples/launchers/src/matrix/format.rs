//! Tells a file's format from its first bytes.

use super::source::Source;
use super::{Cause, npy};

const LFS_POINTER: &[u8] = b"version https://git-lfs";
/// Windows' editors put it before a text.
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(PartialEq, Eq)]
pub enum Format {
    Npy,
    Npz,
    Safetensors,
    Index,
}

impl Format {
    pub fn detect(source: &Source) -> Result<Self, Cause> {
        match source.peek(0, LFS_POINTER.len())?.as_slice() {
            [] => Err(Cause::EmptyFile),
            start if start.len() <= 8 => Err(Cause::TooShort { actual: source.size() }),
            start if start.starts_with(npy::MAGIC) => Ok(Self::Npy),
            // safetensors has no magic, only a 64-bit length and then JSON. It goes before the
            // rest because lengths such as 640 (0x0280) begin just as a pickle does.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Self::Safetensors),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Ok(Self::Npz),
            [0x80, 2..=5, ..] => Err(Cause::Pickle),
            LFS_POINTER => Err(Cause::LfsPointer),
            start if is_json_object(start) => Ok(Self::Index),
            // The length is absurd, which the reader reports.
            [_, _, _, _, _, _, _, _, b'{', b'"', ..] => Ok(Self::Safetensors),
            _ => Err(Cause::UnknownFormat),
        }
    }
}

fn is_json_object(start: &[u8]) -> bool {
    start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(start).trim_ascii_start().starts_with(b"{")
}
