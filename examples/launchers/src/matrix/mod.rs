//! Reads rows of a matrix from a `.npy`, `.npz` or safetensors file, or from a sharded model.

mod choice;
mod element;
mod error;
mod format;
mod index;
mod layout;
mod npy;
mod npz;
mod rows;
mod safetensors;
mod source;

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

pub use error::{Cause, MatrixError};
use format::Format;
use index::Index;
use layout::{Layout, Order};
pub use safetensors::{StoredTensor, Tensors};
use source::Source;

/// The files that stand for a model's folder, in the order in which transformers looks for them.
const WEIGHTS: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

/// An open file that holds a matrix of at least one row and one column.
///
/// Reads are positional, so threads and forked processes can share one `Matrix`.
#[derive(Debug)]
pub struct Matrix {
    source: Source,
    layout: Layout,
}

impl Matrix {
    /// Reads the header of a file, or of a model's folder, and checks it against the file's size.
    /// The contents decide the format; the extension is ignored.
    ///
    /// `tensor` picks one of several named arrays. Without it, exactly one must be a usable matrix.
    pub fn open(path: &Path, tensor: Option<&str>) -> Result<Self, MatrixError> {
        let (source, layout) = read(path, |source| match Format::detect(&source)? {
            Format::Npy if tensor.is_some() => Err(Cause::TensorNameForNpy),
            Format::Npy => npy::layout(&source).map(|layout| (source, layout)),
            Format::Npz => npz::open_matrix(source, tensor),
            Format::Safetensors => {
                let (_, layout) = safetensors::choose(&safetensors::tensors(&source)?, tensor)?;
                Ok((source, layout))
            }
            Format::Index => Index::read(&source)?.open_matrix(tensor),
        })?;
        Ok(Self { source, layout })
    }

    /// The file that the matrix comes from: for a sharded model, its shard.
    pub fn path(&self) -> &Path {
        self.source.path()
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.layout.rows
    }

    /// The number of values in each row.
    pub fn columns(&self) -> usize {
        self.layout.columns
    }

    /// Reads these rows as row-major `f32`, using memory in proportion to the range.
    ///
    /// An `f64` row whose largest magnitude is outside 2^±40 is multiplied by a power of two, so
    /// that it neither overflows nor vanishes. Its cosine with any other row stays the same.
    /// NaN and infinities in the file come back as they are. Integers beyond 2^24 are rounded.
    pub fn read_rows(&self, range: Range<usize>) -> Result<Vec<f32>, MatrixError> {
        rows::read(&self.source, &self.layout, range)
            .map_err(|cause| MatrixError::new(self.path(), cause))
    }

    /// The byte offset of row 0 behind this matrix's descriptor, if that holds row-major,
    /// native-endian `f32`, so that a shard can be read straight into place. It need not be a
    /// multiple of 4.
    pub fn f32_offset(&self) -> Option<u64> {
        let Layout { element, order, offset, .. } = self.layout;
        (element.is_native_f32() && order == Order::RowMajor).then_some(offset)
    }
}

impl AsFd for Matrix {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.source.file().as_fd()
    }
}

/// Finds all tensors of a safetensors file, a sharded model's index, or a folder with either.
///
/// # Errors
/// If that file or one of its shards is missing or damaged.
pub fn list_tensors(path: &Path) -> Result<Tensors, MatrixError> {
    read(path, |source| match Format::detect(&source)? {
        Format::Index => Index::read(&source)?.tensors(),
        Format::Safetensors => safetensors::tensors(&source),
        Format::Npy | Format::Npz => Err(Cause::NotSafetensors),
    })
}

/// Gives `reader` the file at `path`, or a folder's weights, and names that file in any error.
fn read<T>(path: &Path, reader: impl FnOnce(Source) -> Result<T, Cause>) -> Result<T, MatrixError> {
    let file = if path.is_dir() {
        // A dangling link counts, so that the error names it.
        let mut files = WEIGHTS.iter().map(|name| path.join(name));
        let found = files.find(|file| file.symlink_metadata().is_ok());
        found.ok_or_else(|| MatrixError::new(path, Cause::NoWeights(WEIGHTS)))?
    } else {
        path.to_owned()
    };
    Source::open(&file).and_then(reader).map_err(|cause| MatrixError::new(&file, cause))
}
