//! The encoding of control messages, parameters and results. The only file that knows bincode.

use bincode::config::{self, Config};
use bincode::error::{DecodeError, EncodeError};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::strict::Strict;
use crate::{Error, Result};

/// The largest encoding of a task's parameters, or of its result.
pub const MAX_ENCODED_BYTES: usize = 1 << 30;

/// With fixed widths, bincode's limit counts the very bytes that it reads.
fn with_limit<const LIMIT: usize>() -> impl Config {
    config::legacy().with_limit::<LIMIT>()
}

/// Appends `value` to `bytes`.
#[inline]
pub fn encode_into<T: Serialize + ?Sized>(value: &T, bytes: &mut Vec<u8>) -> Result<()> {
    bincode::serde::encode_into_std_write(Strict::<_, false>(value), bytes, config::legacy())
        .map_err(|cause| unencodable(std::any::type_name::<T>(), cause))?;
    check_size(bytes.len())
}

/// Refuses an encoding of more than [`MAX_ENCODED_BYTES`].
#[inline]
pub fn check_size(len: usize) -> Result<()> {
    if len > MAX_ENCODED_BYTES {
        return Err(Error::limit(
            "bytes of parameters or results",
            len as u64,
            MAX_ENCODED_BYTES as u64,
        ));
    }
    Ok(())
}

/// Encodes `value`.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    encode_into(value, &mut bytes)?;
    Ok(bytes)
}

/// Decodes a value from the front of `bytes`, and moves past it.
#[inline]
pub fn decode_next<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    // bincode allocates whatever a length claims, up to a limit that must be a constant.
    let decoded: Result<(T, usize), DecodeError> = match bytes.len() {
        0..=0x1_0000 => bincode::serde::decode_from_slice(bytes, with_limit::<0x2_0000>()),
        0x1_0001..=0x80_0000 => {
            bincode::serde::decode_from_slice(bytes, with_limit::<0x100_0000>())
        }
        _ => bincode::serde::decode_from_slice(bytes, with_limit::<{ 2 * MAX_ENCODED_BYTES }>()),
    };
    let (value, used) = decoded.map_err(|cause| undecodable::<T>(&cause))?;
    *bytes = &bytes[used..];
    Ok(value)
}

/// As [`decode_next`] for a `String`, without a copy.
#[inline]
pub fn decode_next_str<'a>(bytes: &mut &'a [u8]) -> Result<&'a str> {
    let (text, used) = bincode::borrow_decode_from_slice(bytes, config::legacy())
        .map_err(|cause| Error::invalid(format!("cannot decode a `&str`: {cause}")))?;
    *bytes = &bytes[used..];
    Ok(text)
}

/// Decodes a value that takes up all of `bytes`.
#[inline]
pub fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T> {
    let value = decode_next(&mut bytes)?;
    if bytes.is_empty() {
        Ok(value)
    } else {
        Err(undecodable::<T>(&format!("{} bytes are left over", bytes.len())))
    }
}

#[cold]
fn unencodable(name: &str, cause: EncodeError) -> Error {
    let cause = match cause {
        EncodeError::Serde(bincode::serde::EncodeError::SequenceMustHaveLength) => {
            "it has a flattened field, or a sequence of unknown length; wrap the value in `chipfork::Json`".into()
        }
        EncodeError::OtherString(text) => text,
        other => other.to_string(),
    };
    Error::invalid(format!("cannot encode a `{name}`: {cause}"))
}

#[cold]
fn undecodable<T>(cause: &dyn std::fmt::Display) -> Error {
    Error::invalid(format!(
        "cannot decode a `{}`: {cause}; the usual encoding is not self-describing, so wrap the value \
         in `chipfork::Json` if it holds a `serde_json::Value`, an enum with `untagged` or `tag`, or a \
         skipped field",
        std::any::type_name::<T>()
    ))
}
