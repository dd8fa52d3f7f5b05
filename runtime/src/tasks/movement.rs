//! Built-in tasks that move data: copy, fill, inject and file transfers.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use chipfork_protocol::{FileRequest, INJECT_LIMIT, Op, codec};
use smallvec::SmallVec;

use crate::engine::Job;
use crate::{Access, Arg, Buffer, Code, Error, Pod, Result, Stream, Task, Window};

/// A piece of an injected payload. Make one with `into()` from a slice or a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a, T>(Source<'a, T>);

#[derive(Clone, Copy, Debug)]
enum Source<'a, T> {
    Slice(&'a [T]),
    Buffer(&'a Buffer<T>),
}

impl<'a, T> From<&'a [T]> for Segment<'a, T> {
    fn from(slice: &'a [T]) -> Self {
        Self(Source::Slice(slice))
    }
}

impl<'a, T, const N: usize> From<&'a [T; N]> for Segment<'a, T> {
    fn from(array: &'a [T; N]) -> Self {
        Self(Source::Slice(array))
    }
}

impl<'a, T> From<&'a Buffer<T>> for Segment<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self(Source::Buffer(buffer))
    }
}

impl<'a, T> From<&'a Window<T>> for Segment<'a, T> {
    fn from(window: &'a Window<T>) -> Self {
        Self(Source::Buffer(window))
    }
}

/// A place in a file. The worker opens the file when the task runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct FilePosition {
    path: PathBuf,
    offset: u64,
    direct: bool,
}

impl FilePosition {
    /// Byte `offset` of the file at `path`. Direct I/O is used where alignment and file system allow.
    pub fn new(path: impl Into<PathBuf>, offset: u64) -> Self {
        Self { path: path.into(), offset, direct: true }
    }

    /// Always goes through the page cache, which is faster for a file that is there already.
    pub fn buffered(self) -> Self {
        Self { direct: false, ..self }
    }
}

impl Stream {
    /// Copies between two buffers of one length, both of which the worker can reach.
    ///
    /// A copy to or from another chip's window waits for one of the chip's copy engines. For two
    /// chips' private memory, see [`Runtime::copy_staged`](crate::Runtime::copy_staged).
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if the lengths differ. Else those of [any submit](crate::Stream#errors).
    pub fn copy<T: Pod>(&self, source: &Buffer<T>, destination: &Buffer<T>) -> Result<Task<()>> {
        destination.check_len(source.len())?;
        self.push(self.job(Op::Copy, &[source.arg(Access::Read), destination.arg(Access::Write)]))
    }

    /// Sets every element of `destination` to `value`.
    ///
    /// # Errors
    /// `NOT_SUPPORTED` for [rows](Buffer::rows) of more than 4,095 bytes. Else those of [any
    /// submit](crate::Stream#errors).
    pub fn fill<T: Pod>(&self, destination: &Buffer<T>, value: T) -> Result<Task<()>> {
        crate::ElementType::of::<T>()?;
        self.push(Job {
            payload: bytemuck::bytes_of(&value),
            ..self.job(Op::Fill, &[destination.arg(Access::Write)])
        })
    }

    /// The most bytes that one inject can carry.
    pub fn inject_limit(&self) -> usize {
        INJECT_LIMIT
    }

    /// Writes `payload` at the start of `destination`. It travels in the task's own ring slot, so
    /// it can be reused as soon as this returns.
    ///
    /// # Errors
    /// `NOT_SUPPORTED` if it is over [`Self::inject_limit`]; `OUT_OF_BOUNDS` if it is longer than
    /// `destination`. Else those of [any submit](crate::Stream#errors).
    pub fn inject<T: Pod>(&self, destination: &Buffer<T>, payload: &[T]) -> Result<Task<()>> {
        self.inject_segments(destination, &[payload.into()])
    }

    /// As [`Self::inject`], for a payload in pieces. A piece in a host buffer is read now, after
    /// the tasks that write it.
    ///
    /// # Errors
    /// Also `NOT_SUPPORTED` if any segment is device memory.
    pub fn inject_segments<T: Pod>(
        &self,
        destination: &Buffer<T>,
        segments: &[Segment<'_, T>],
    ) -> Result<Task<()>> {
        let len = check_segments(segments)?;
        let mut payload = SmallVec::<[u8; INJECT_LIMIT]>::new();
        for segment in segments {
            match segment.0 {
                Source::Slice(slice) => payload.extend_from_slice(bytemuck::cast_slice(slice)),
                Source::Buffer(buffer) => {
                    payload.extend_from_slice(bytemuck::cast_slice(&buffer.to_vec()?))
                }
            }
        }
        let target = destination.slice(..len)?.arg(Access::Write);
        self.push(Job { payload: &payload, ..self.job(Op::Inject, &[target]) })
    }

    /// Fills `destination` from a file. The task's value is the bytes read, which are fewer at the
    /// end of the file; the rest of the buffer then keeps what it held, and counts as valid too.
    ///
    /// Tasks are ordered by their buffers, not their files: use one stream for one file range.
    ///
    /// # Errors
    /// `OUT_OF_BOUNDS` past the greatest file offset. Else those of [any
    /// submit](crate::Stream#errors). The task gives `IO`, with the path and the system's error.
    pub fn read_file<T: Pod>(
        &self,
        source: &FilePosition,
        destination: &Buffer<T>,
    ) -> Result<Task<u64>> {
        self.transfer(Op::ReadFile, source, destination.arg(Access::Write))
    }

    /// Writes `source` to a file, which is created if need be and never truncated. The task's value
    /// is the bytes written.
    ///
    /// # Errors
    /// As [`Self::read_file`].
    pub fn write_file<T: Pod>(
        &self,
        source: &Buffer<T>,
        destination: &FilePosition,
    ) -> Result<Task<u64>> {
        self.transfer(Op::WriteFile, destination, source.arg(Access::Read))
    }

    fn transfer(&self, op: Op, file: &FilePosition, arg: Arg) -> Result<Task<u64>> {
        let FilePosition { path, offset, direct } = file;
        if offset.checked_add(arg.len).is_none_or(|end| end > i64::MAX as u64) {
            return Err(Error::new(
                Code::OutOfBounds,
                format!("{} bytes at offset {offset} lie past the end of any file", arg.len),
            ));
        }
        // Workers keep the directory that the runtime started in.
        let absolute = std::path::absolute(path).map_err(|cause| {
            Error::system(format_args!("resolve {path:?}"), cause)
                .with(|facts| facts.path = Some(path.to_string_lossy().into()))
        })?;
        let request = FileRequest {
            path: absolute.into_os_string().into_vec(),
            offset: *offset,
            direct: *direct,
        };
        self.push(Job { payload: &codec::encode(&request)?, ..self.job(op, &[arg]) })
    }
}

/// Returns the number of elements in all `segments`.
fn check_segments<T: Pod>(segments: &[Segment<'_, T>]) -> Result<usize> {
    let mut len = 0usize;
    for (index, segment) in segments.iter().enumerate() {
        len = len.saturating_add(match segment.0 {
            Source::Slice(slice) => slice.len(),
            Source::Buffer(buffer) if buffer.backing().is_host() => buffer.len(),
            Source::Buffer(buffer) => {
                let (id, backing) = (buffer.id(), buffer.backing());
                let message = format!("inject takes host memory only, and segment {index} is device memory: {id} ({backing}); use `copy`");
                return Err(Error::unsupported("inject from device memory", message).with(|facts| {
                    (facts.argument, facts.buffer, facts.backing, facts.owner) = (Some(index), Some(id), Some(backing), buffer.owner());
                }));
            }
        });
    }
    let bytes = len.saturating_mul(size_of::<T>());
    if bytes > INJECT_LIMIT {
        let message = format!(
            "a payload of {bytes} bytes is over the inject limit of {INJECT_LIMIT}; use `upload` or `copy`"
        );
        return Err(Error::new(Code::NotSupported, message).amounts(
            "inject size",
            bytes as u64,
            INJECT_LIMIT as u64,
        ));
    }
    Ok(len)
}
