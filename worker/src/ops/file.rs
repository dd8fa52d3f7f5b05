//! Moving bytes between a file and a buffer.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use chipfork_backends::staging::{Bounce, STEP_BYTES};
use chipfork_backends::{Queue, Span};
use chipfork_protocol::{Code, Error, FileRequest, Op, Result, codec};
use chipfork_shm::{file_size_limit, page_size};
use rustix::fs::{FileType, Mode, OFlags, fcntl_setfl};
use rustix::io::{Errno, pread, pwrite};

use crate::running::Running;

/// No file system takes direct I/O in smaller units. One that needs larger ones says `EINVAL`.
const DIRECT_ALIGNMENT: usize = 512;
/// Direct calls move whole blocks of this size, which suits every usual device; the rest is buffered.
const DIRECT_BLOCK: usize = 4096;

/// A shorter transfer would not win back the time that pinning its bounce buffer takes.
const LEAST_PINNED_BYTES: u64 = 4 * STEP_BYTES;

/// Linux's `MAX_RW_COUNT`: `INT_MAX` rounded down to a page.
fn most_bytes_per_call() -> usize {
    i32::MAX as usize & !(page_size() - 1)
}

/// An open file, and how the transfer has gone so far.
struct Transfer<'a> {
    task: &'a Running<'a>,
    path: &'a Path,
    file: OwnedFd,
    position: u64,
    most_per_call: usize,
    /// A direct read that passes the file's end would clear the buffer beyond it.
    direct_until: u64,
    /// A write from here on would raise SIGXFSZ.
    writable_until: u64,
    is_direct: bool,
    direct_bytes: usize,
    calls: u64,
}

fn is_read(task: &Running<'_>) -> bool {
    task.command.op == Op::ReadFile
}

fn about(path: &Path, error: Error) -> Error {
    error.with(|facts| facts.path = Some(path.to_string_lossy().into()))
}

fn failed(task: &Running<'_>, path: &Path, cause: Errno) -> Error {
    about(
        path,
        Error::system(
            format_args!("{} {path:?}", if is_read(task) { "read" } else { "write" }),
            cause,
        ),
    )
}

/// Returns the bytes moved, which are fewer than asked only when a read meets the end of the file.
pub(super) fn transfer(task: &Running<'_>, queue: &mut dyn Queue) -> Result<u64> {
    let [arg] = task.args else { return Err(Error::malformed("file transfer")) };
    let request: FileRequest = codec::decode(task.command.payload)?;
    let path = Path::new(OsStr::from_bytes(&request.path));
    let span = if is_read(task) { arg.writable()? } else { arg.readable() };
    let (file, size) = open(path, is_read(task)).map_err(|cause| match cause {
        Errno::NXIO => about(
            path,
            Error::new(Code::Io, format!("{path:?} is neither a regular file nor a device")),
        ),
        cause => failed(task, path, cause),
    })?;
    let cap = task.worker.faults.file_call_cap().map_or(usize::MAX, |cap| cap as usize);
    let mut transfer = Transfer {
        task,
        path,
        file,
        position: request.offset,
        most_per_call: cap.clamp(1, most_bytes_per_call()),
        direct_until: if request.direct {
            size.filter(|_| is_read(task)).unwrap_or(u64::MAX)
        } else {
            0
        },
        writable_until: size.filter(|_| !is_read(task)).map_or(u64::MAX, |_| file_size_limit()),
        is_direct: false,
        direct_bytes: 0,
        calls: 0,
    };
    // SAFETY: a checked argument, which is a written one if the file is read.
    let moved = unsafe {
        if !span.is_on_host() {
            transfer.through_host(queue, span)
        } else {
            transfer.in_place(span)
        }
    }?;
    let Transfer { direct_bytes, calls, .. } = transfer;
    tracing::debug!(target: "chipfork::file", ?path, moved, direct_bytes, calls, "transferred");
    Ok(moved)
}

impl Transfer<'_> {
    /// As [`Self::in_place`], for memory that the CPU cannot address. The chip copies one half of a
    /// bounce buffer while the file has the other.
    unsafe fn through_host(&mut self, queue: &mut dyn Queue, span: Span) -> Result<u64> {
        let (worker, len) = (self.task.worker, span.len.min(2 * STEP_BYTES));
        let (chip, bounce) = (worker.chip()?, Bounce::new(len)?);
        let start = bounce.span(0, len).host_pointer()?;
        let pins = span.len >= LEAST_PINNED_BYTES && chip.info.capabilities.registers_host_memory;
        // SAFETY: it is a whole mapping, which outlives this. Pageable memory will do too.
        let pinned = pins.then(|| unsafe { chip.device.register_host(start, len) });
        // SAFETY: the caller's promise.
        let result = unsafe { self.in_steps(queue, span, &bounce) };
        if let Some(Ok(_registration)) = pinned {
            queue.finish().unwrap_or_else(|error| worker.abort(&error));
        }
        bounce.release(queue, result)
    }

    /// # Safety
    /// As for [`Self::in_place`]. The queue may still be using `bounce` afterwards.
    unsafe fn in_steps(
        &mut self,
        queue: &mut dyn Queue,
        span: Span,
        bounce: &Bounce,
    ) -> Result<u64> {
        // The step that starts at `offset`, on the chip and on the host.
        let step = |offset: u64| {
            let len = STEP_BYTES.min(span.len - offset);
            (span.part(offset, len), bounce.span(offset % (2 * STEP_BYTES), len))
        };
        let (mut moved, mut fetched) = (0, 0);
        while moved < span.len {
            let (there, here) = step(moved);
            // SAFETY: the caller's promise; and the queue has finished with the half that the file gets.
            let done = unsafe {
                if is_read(self.task) {
                    let done = self.in_place(here)?;
                    queue.finish()?;
                    if done > 0 {
                        queue.copy(here.part(0, done), there.part(0, done))?;
                    }
                    done
                } else {
                    while fetched < span.len.min(moved + 2 * STEP_BYTES) {
                        queue.finish()?;
                        let (there, here) = step(fetched);
                        queue.copy(there, here)?;
                        fetched += here.len;
                    }
                    if fetched == moved + here.len {
                        queue.finish()?;
                    }
                    self.in_place(here)?
                }
            };
            moved += done;
            if done < here.len {
                break;
            }
        }
        Ok(moved)
    }

    /// Moves the file's next bytes to or from `span`.
    ///
    /// # Safety
    /// Nobody else may write the span, nor read it if the file is read.
    unsafe fn in_place(&mut self, span: Span) -> Result<u64> {
        let (start, len, mut moved) = (span.host_pointer()?, span.len as usize, 0);
        while moved < len {
            self.task.check_stop()?;
            if self.position >= self.writable_until {
                return Err(failed(self.task, self.path, Errno::FBIG));
            }
            let address = start.wrapping_add(moved);
            let count = self.choose_mode(address, (len - moved).min(self.most_per_call))?;
            // SAFETY: the caller's promise.
            let result = unsafe {
                if is_read(self.task) {
                    pread(&self.file, std::slice::from_raw_parts_mut(address, count), self.position)
                } else {
                    pwrite(&self.file, std::slice::from_raw_parts(address, count), self.position)
                }
            };
            self.calls += 1;
            match result {
                Ok(0) if is_read(self.task) => break,
                Ok(0) => return Err(failed(self.task, self.path, Errno::NOSPC)),
                Ok(count) => {
                    moved += count;
                    self.position += count as u64;
                    self.direct_bytes += if self.is_direct { count } else { 0 };
                }
                Err(Errno::INTR) => {}
                Err(Errno::INVAL | Errno::FAULT) if self.is_direct => self.direct_until = 0,
                Err(cause) => return Err(failed(self.task, self.path, cause)),
            }
        }
        Ok(moved as u64)
    }

    /// Switches direct I/O on or off for a call at `address`, and returns how much of `count` it moves.
    fn choose_mode(&mut self, address: *mut u8, count: usize) -> Result<usize> {
        let direct = self.direct_until.saturating_sub(self.position).min(count as u64) as usize;
        let aligned = (self.position as usize | address as usize).is_multiple_of(DIRECT_ALIGNMENT)
            && direct >= DIRECT_BLOCK;
        if self.is_direct != aligned {
            match fcntl_setfl(
                &self.file,
                if self.is_direct { OFlags::empty() } else { OFlags::DIRECT },
            ) {
                Ok(()) => self.is_direct = !self.is_direct,
                Err(_) if !self.is_direct => self.direct_until = 0,
                Err(cause) => return Err(failed(self.task, self.path, cause)),
            }
        }
        Ok(if self.is_direct { direct - direct % DIRECT_BLOCK } else { count })
    }
}

/// Returns a regular file's size too. Fails with `ENXIO` for a socket, as Linux does, and for a FIFO.
fn open(path: &Path, reading: bool) -> Result<(OwnedFd, Option<u64>), Errno> {
    let access = if reading { OFlags::RDONLY } else { OFlags::WRONLY | OFlags::CREATE };
    // `NONBLOCK`, or opening a FIFO would wait for its other end.
    let flags = access | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file =
        rustix::io::retry_on_intr(|| rustix::fs::open(path, flags, Mode::from_raw_mode(0o666)))?;
    let status = rustix::fs::fstat(&file)?;
    match FileType::from_raw_mode(status.st_mode) {
        FileType::RegularFile => Ok((file, Some(status.st_size as u64))),
        FileType::BlockDevice | FileType::CharacterDevice => Ok((file, None)),
        FileType::Directory => Err(Errno::ISDIR),
        _ => Err(Errno::NXIO),
    }
}
