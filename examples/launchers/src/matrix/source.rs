//! Positional reads from a regular file, checked against its size.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use super::Cause;

#[derive(Debug)]
pub struct Source {
    path: PathBuf,
    file: File,
    size: u64,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self, Cause> {
        // Look before opening: opening a FIFO waits for a writer.
        let file_type = fs::metadata(path)?.file_type();
        if !file_type.is_file() {
            let kind = if file_type.is_dir() {
                "a directory"
            } else if file_type.is_fifo() {
                "a pipe"
            } else {
                "a device or socket"
            };
            return Err(Cause::NotAFile { kind });
        }
        Self::new(path, File::open(path)?)
    }

    /// Errors will call `file` by this `path`.
    pub fn new(path: &Path, file: File) -> Result<Self, Cause> {
        Ok(Self { path: path.to_owned(), size: file.metadata()?.len(), file })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// The file's size when it was opened.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Cause> {
        match self.file.read_exact_at(buffer, offset) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(Cause::Truncated {
                needed: offset + buffer.len() as u64,
                // Asked again, because the file may have shrunk since it was opened.
                actual: self.file.metadata()?.len(),
            }),
            result => Ok(result?),
        }
    }

    /// Reads `length` bytes, or fewer where the file ends first.
    pub fn peek(&self, offset: u64, length: usize) -> Result<Vec<u8>, Cause> {
        let mut bytes = vec![0; self.size.saturating_sub(offset).min(length as u64) as usize];
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }
}
