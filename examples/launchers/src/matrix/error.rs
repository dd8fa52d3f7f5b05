//! Why a matrix could not be read.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// A file that could not be read as a matrix. The message holds the path and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct MatrixError {
    /// The file that the caller named, or the one found in the folder that it named.
    pub path: PathBuf,
    /// What went wrong.
    pub cause: Cause,
}

impl MatrixError {
    pub(super) fn new(path: &Path, cause: Cause) -> Self {
        Self { path: path.to_owned(), cause }
    }
}

/// What went wrong. Sizes are in bytes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum Cause {
    #[error("cannot read the file: {0}")]
    Io(#[from] io::Error),
    #[error("this is {kind}, not a regular file")]
    NotAFile { kind: &'static str },
    #[error("the file is empty")]
    EmptyFile,
    #[error("the file is truncated or not a matrix: it has only {actual} bytes")]
    TooShort { actual: u64 },
    #[error(
        "the file is truncated: it has {actual} bytes, but its header calls for at least {needed}"
    )]
    Truncated { needed: u64, actual: u64 },
    #[error("the file has {actual} bytes, but its header accounts for only {expected}")]
    TrailingBytes { expected: u64, actual: u64 },
    #[error("this is a directory, and has no file {} or {}", .0[0], .0[1])]
    NoWeights([&'static str; 2]),
    #[error(
        "this zip archive holds no .npy file; save a PyTorch checkpoint's matrix as .npy or safetensors"
    )]
    OtherZip,
    #[error("the zip archive is truncated or damaged: {problem}")]
    DamagedZip { problem: String },
    #[error("{problem}; save it with numpy.savez or numpy.savez_compressed")]
    UnsupportedZip { problem: String },
    #[error("cannot unpack it into a temporary file: {0}; set TMPDIR to another folder")]
    Unpacking(io::Error),
    #[error(
        "it unpacks to {needed} bytes, but a temporary file can have only {room}; see TMPDIR and `ulimit -f`"
    )]
    NoRoom { needed: u64, room: u64 },
    #[error("this is not a valid index of a sharded model: {problem}")]
    InvalidIndex { problem: String },
    #[error("its name leads out of the index's folder")]
    OutsideFolder,
    #[error("it has no tensor {name}, although the index says so")]
    NotInShard { name: String },
    #[error("this is not a safetensors file")]
    NotSafetensors,
    #[error("{kind} {name}: {cause}")]
    Within { kind: &'static str, name: String, cause: Box<Cause> },
    #[error("this is a Python pickle; save the matrix as .npy or safetensors")]
    Pickle,
    #[error("this is a Git LFS pointer, not the data; fetch that with `git lfs pull`")]
    LfsPointer,
    #[error("this is neither a safetensors nor a NumPy file, nor a sharded model's index in UTF-8")]
    UnknownFormat,
    #[error("the {format} header claims {claimed} bytes, over the limit of {limit}")]
    HeaderTooLarge { format: &'static str, claimed: u64, limit: u64 },
    #[error("invalid {format} header: {problem}")]
    InvalidHeader { format: &'static str, problem: String },
    #[error("unsupported dtype {found}; expected {supported}")]
    UnsupportedDtype { found: String, supported: &'static str },
    #[error("wrong shape {}: expected a 2-D matrix, found a {}-D array", excerpt(&format!("{shape:?}")), shape.len())]
    NotTwoDimensional { shape: Vec<usize> },
    #[error("wrong shape [{rows}, {columns}]: the matrix has no {}", if *rows == 0 { "rows" } else { "columns" })]
    EmptyMatrix { rows: usize, columns: usize },
    #[error("wrong shape [{rows}, {columns}]: too large for any file")]
    ShapeOverflow { rows: usize, columns: usize },
    #[error("no tensor is named {name:?}{}", list(candidates))]
    UnknownTensor { name: String, candidates: Vec<String> },
    #[error("choose a tensor with --tensor{}", list(candidates))]
    AmbiguousTensor { candidates: Vec<String> },
    #[error("there is no usable matrix; {0}")]
    NoMatrix(Box<Cause>),
    #[error("there are no tensors in it")]
    NoTensors,
    #[error("a .npy file holds one unnamed array; leave out --tensor")]
    TensorNameForNpy,
    #[error("cannot read rows {range:?}: the matrix has {rows} rows")]
    RowsOutOfRange { range: Range<usize>, rows: usize },
    #[error("cannot allocate {requested} bytes to read the rows")]
    OutOfMemory { requested: usize },
}

impl Cause {
    /// Says which shard or tensor this is about.
    pub(super) fn within(self, kind: &'static str, name: &str) -> Self {
        Self::Within { kind, name: excerpt(name), cause: Box::new(self) }
    }

    /// Whether an array is intact, but cannot be searched.
    pub(super) fn is_other_kind_of_array(&self) -> bool {
        matches!(
            self,
            Self::UnsupportedDtype { .. }
                | Self::NotTwoDimensional { .. }
                | Self::EmptyMatrix { .. }
        )
    }
}

fn list(candidates: &[String]) -> String {
    const SHOWN: usize = 8;
    let names: Vec<_> = candidates.iter().take(SHOWN).map(|name| excerpt(name)).collect();
    let names = names.join(", ");
    match candidates.len() {
        0 => String::new(),
        1..=SHOWN => format!("; the usable matrices are: {names}"),
        count => format!("; the usable matrices are: {names} and {} more", count - SHOWN),
    }
}

/// Makes text from a file safe to print: short, and free of control characters.
pub(super) fn excerpt(text: &str) -> String {
    const LONGEST: usize = 160;
    let mut characters = text.chars().map(|c| if c.is_control() { '?' } else { c });
    let mut shown: String = characters.by_ref().take(LONGEST).collect();
    if characters.next().is_some() {
        shown.push_str("...");
    }
    shown
}
