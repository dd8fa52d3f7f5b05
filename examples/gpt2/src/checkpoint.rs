//! Reading parts of tensors from a model's safetensors files.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use chipfork::{bf16, f16};
use chipfork_examples::matrix::{StoredTensor, Tensors, list_tensors};
use safetensors::tensor::Dtype;
use serde::{Deserialize, Serialize};

use crate::error::Result;

/// The rows read at once: one cache line of each row of a transposed part.
const BAND_ROWS: usize = 16;

/// The files' headers. The application reads no more than these.
pub struct Checkpoint {
    path: PathBuf,
    tensors: Tensors,
    /// Each file once, sorted.
    pub files: Vec<OsString>,
}

/// Where a matrix lies. A vector is a matrix of one row.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tensor {
    /// An index into the checkpoint's files.
    file: usize,
    offset: u64,
    columns: usize,
    dtype: Dtype,
}

/// A rectangle of a tensor.
#[derive(Serialize, Deserialize)]
pub struct Part {
    tensor: Tensor,
    rows: Range<usize>,
    columns: Range<usize>,
    transposed: bool,
}

impl Checkpoint {
    /// `path` is a safetensors file, or a folder with one or with shards.
    pub fn open(path: &Path) -> Result<Self> {
        let tensors = list_tensors(path)?;
        let files: BTreeSet<_> =
            tensors.values().map(|stored| stored.path.clone().into()).collect();
        Ok(Self { path: path.into(), tensors, files: files.into_iter().collect() })
    }

    /// `GPT2LMHeadModel` saves its names with a prefix, and `GPT2Model` without.
    pub fn find(&self, name: &str) -> Option<&StoredTensor> {
        self.tensors.get(&format!("transformer.{name}")).or_else(|| self.tensors.get(name))
    }

    pub fn tensor(&self, name: &str, expected: &[usize]) -> Result<Tensor> {
        let Some(StoredTensor { path, offset, dtype, shape }) = self.find(name) else {
            return Err(format!("{}: tensor {name} is missing", self.path.display()).into());
        };
        let problem = if shape != expected {
            format!("has the shape {shape:?}, but config.json implies {expected:?}")
        } else if !matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) {
            format!("is {dtype}, but only F32, F16 and BF16 work")
        } else {
            let file = self.files.partition_point(|file| file.as_os_str() < path.as_os_str());
            return Ok(Tensor {
                file,
                offset: *offset,
                columns: shape[shape.len() - 1],
                dtype: *dtype,
            });
        };
        Err(format!("{}: tensor {name} {problem}", path.display()).into())
    }
}

impl Tensor {
    pub fn rows(self, rows: Range<usize>) -> Part {
        Part { tensor: self, rows, columns: 0..self.columns, transposed: false }
    }

    pub fn columns(self, rows: usize, columns: Range<usize>) -> Part {
        Part { tensor: self, rows: 0..rows, columns, transposed: false }
    }
}

impl Part {
    pub fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    pub fn len(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    fn read(&self, file: &File, values: &mut [f32], bytes_read: &mut u64) -> io::Result<()> {
        let Tensor { offset, columns: stride, dtype, .. } = self.tensor;
        let (height, width, size) = (self.rows.len(), self.columns.len(), dtype.bitsize() / 8);
        let (mut bytes, mut band) = (Vec::new(), vec![0.0; BAND_ROWS * width]);
        for top in (0..height).step_by(BAND_ROWS) {
            let rows = BAND_ROWS.min(height - top);
            bytes.resize(rows * width * size, 0);
            // Whole rows are adjacent in the file, and take one call.
            let run = if width == stride { bytes.len() } else { width * size };
            for (row, run) in (self.rows.start + top..).zip(bytes.chunks_exact_mut(run)) {
                let start = (row * stride + self.columns.start) * size;
                file.read_exact_at(run, offset + start as u64)?;
                *bytes_read += run.len() as u64;
            }
            if self.transposed {
                widen(dtype, &bytes, &mut band);
                for column in 0..width {
                    let line = &mut values[column * height + top..][..rows];
                    // A debug build would call a function for each step of a `for`.
                    let mut row = 0;
                    while row < rows {
                        line[row] = band[row * width + column];
                        row += 1;
                    }
                }
            } else {
                widen(dtype, &bytes, &mut values[top * width..]);
            }
        }
        Ok(())
    }
}

fn widen(dtype: Dtype, bytes: &[u8], values: &mut [f32]) {
    fn each<const N: usize>(bytes: &[u8], values: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
        for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
            *value = convert(*bytes);
        }
    }
    match dtype {
        Dtype::F16 => each(bytes, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
        Dtype::BF16 => each(bytes, values, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        _ if cfg!(target_endian = "little") => {
            bytemuck::cast_slice_mut(values)[..bytes.len()].copy_from_slice(bytes);
        }
        _ => each(bytes, values, f32::from_le_bytes),
    }
}

/// Fills `weights` with `parts`, one after the other.
pub fn read(
    files: &[OsString],
    parts: &[Part],
    mut weights: &mut [f32],
    bytes_read: &mut u64,
) -> Result<()> {
    for parts in parts.chunk_by(|a, b| a.tensor.file == b.tensor.file) {
        let path = &files[parts[0].tensor.file];
        let failed = |error| format!("cannot read {}: {error}", path.display());
        let file = File::open(path).map_err(failed)?;
        for part in parts {
            part.read(&file, &mut weights[..part.len()], bytes_read).map_err(failed)?;
            weights = &mut weights[part.len()..];
        }
    }
    Ok(())
}
