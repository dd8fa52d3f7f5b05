//! Finds the tensors of a safetensors file from its header alone.

use std::collections::BTreeMap;
use std::path::PathBuf;

use safetensors::tensor::{Dtype, Metadata};

use super::choice;
use super::element::{Element, Number};
use super::error::{Cause, excerpt};
use super::layout::{Layout, Order};
use super::source::Source;

const FORMAT: &str = "safetensors";
/// Room for about 100,000 tensors. The format allows 100 MB, which can take gigabytes to parse.
const HEADER_LIMIT: u64 = 16 << 20;
const SUPPORTED: &str = "F16, BF16, F32, F64, or integers";

/// Tensors by name.
pub type Tensors = BTreeMap<String, StoredTensor>;

/// Where a tensor lies. Its elements are row-major and little-endian.
#[derive(Debug)]
pub struct StoredTensor {
    /// The file that holds it.
    pub path: PathBuf,
    /// The offset of its first byte in that file.
    pub offset: u64,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its dimensions.
    pub shape: Vec<usize>,
}

pub fn tensors(source: &Source) -> Result<Tensors, Cause> {
    let mut length = [0; 8];
    source.read_at(0, &mut length)?;
    let claimed = u64::from_le_bytes(length);
    if claimed > HEADER_LIMIT {
        return Err(Cause::HeaderTooLarge { format: FORMAT, claimed, limit: HEADER_LIMIT });
    }
    let (mut header, data_start) = (vec![0; claimed as usize], length.len() as u64 + claimed);
    source.read_at(length.len() as u64, &mut header)?;

    // `SafeTensors::read_metadata` wants the whole file in memory, or mapped, which counts against
    // `ulimit -v`. Deserializing `Metadata` makes the same checks, except of the file's size.
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| {
        Cause::InvalidHeader { format: FORMAT, problem: excerpt(&error.to_string()) }
    })?;
    let (expected, actual) = (data_start.saturating_add(metadata.data_len() as u64), source.size());
    if actual < expected {
        return Err(Cause::Truncated { needed: expected, actual });
    } else if actual > expected {
        return Err(Cause::TrailingBytes { expected, actual });
    }

    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let (path, offset) = (source.path().to_owned(), data_start + info.data_offsets.0 as u64);
        (name, StoredTensor { path, offset, dtype: info.dtype, shape: info.shape.clone() })
    });
    Ok(tensors.collect())
}

/// As [`choice::choose`].
pub fn choose(tensors: &Tensors, name: Option<&str>) -> Result<(String, Layout), Cause> {
    let arrays = tensors.iter().map(|(name, tensor)| (name.clone(), layout(tensor)));
    choice::choose(arrays.collect(), name)
}

fn layout(tensor: &StoredTensor) -> Result<Layout, Cause> {
    let number = match tensor.dtype {
        Dtype::F16 => Ok(Number::F16),
        Dtype::BF16 => Ok(Number::Bf16),
        Dtype::F32 => Ok(Number::F32),
        Dtype::F64 => Ok(Number::F64),
        Dtype::I8 => Ok(Number::I8),
        Dtype::I16 => Ok(Number::I16),
        Dtype::I32 => Ok(Number::I32),
        Dtype::I64 => Ok(Number::I64),
        Dtype::U8 => Ok(Number::U8),
        Dtype::U16 => Ok(Number::U16),
        Dtype::U32 => Ok(Number::U32),
        Dtype::U64 => Ok(Number::U64),
        other => Err(Cause::UnsupportedDtype { found: other.to_string(), supported: SUPPORTED }),
    };
    let element = number.map(|number| Element { number, big_endian: false });
    Layout::new(&tensor.shape, element, Order::RowMajor, tensor.offset)
}
