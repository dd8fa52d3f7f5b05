//! Moving bytes between a file and a buffer.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use chipfork_shm::page_size;
use rustix::fs::{FileType, Mode, OFlags, fcntl_setfl};
use rustix::io::{Errno, pread, pwrite};

use crate::executor::Running;
use crate::protocol::{FileRequest, Op};
use crate::{Code, Error, Result, codec};

/// No file system takes direct I/O in smaller units. One that needs larger ones says `EINVAL`.
const DIRECT_ALIGNMENT: usize = 512;
/// Direct calls move whole blocks of this size, which suits every usual device; the rest is buffered.
const DIRECT_BLOCK: usize = 4096;

/// Linux's `MAX_RW_COUNT`: `INT_MAX` rounded down to a page.
fn most_bytes_per_call() -> usize {
    i32::MAX as usize & !(page_size() - 1)
}

/// Returns the bytes moved, which are fewer than asked only when a read meets the end of the file.
pub(super) fn transfer(task: &Running<'_>) -> Result<u64> {
    let [arg] = task.args else { return Err(Error::malformed("file transfer")) };
    let request: FileRequest = codec::decode(task.command.payload)?;
    let path = Path::new(OsStr::from_bytes(&request.path));
    let reading = task.command.op == Op::ReadFile;
    let span = if reading { arg.writable()? } else { arg.readable() };
    let (start, len) = (span.host_pointer()?, span.len as usize);
    let with_path =
        |error: Error| error.with(|facts| facts.path = Some(path.to_string_lossy().into()));
    let failed = |cause| {
        with_path(Error::system(
            format_args!("{} {path:?}", if reading { "read" } else { "write" }),
            cause,
        ))
    };

    let file = open(path, reading).map_err(failed)?;
    if !is_seekable(&file).map_err(failed)? {
        return Err(with_path(Error::new(
            Code::Io,
            format!("{path:?} is neither a regular file nor a device"),
        )));
    }
    let cap = task
        .worker
        .faults
        .file_call_cap()
        .map_or(usize::MAX, |cap| cap as usize)
        .clamp(1, most_bytes_per_call());
    let (mut moved, mut calls, mut direct_bytes) = (0, 0u64, 0);
    let (mut may_go_direct, mut is_direct) = (request.direct, false);
    while moved < len {
        task.check_stop()?;
        let (position, address) =
            (request.offset.saturating_add(moved as u64), start.wrapping_add(moved));
        let mut count = (len - moved).min(cap);
        let aligned = (position as usize | address as usize).is_multiple_of(DIRECT_ALIGNMENT)
            && count >= DIRECT_BLOCK;
        if is_direct != (may_go_direct && aligned) {
            match fcntl_setfl(&file, if is_direct { OFlags::empty() } else { OFlags::DIRECT }) {
                Ok(()) => is_direct = !is_direct,
                Err(_) if !is_direct => may_go_direct = false,
                Err(cause) => return Err(failed(cause)),
            }
        }
        if is_direct {
            count -= count % DIRECT_BLOCK;
        }
        // SAFETY: within a checked argument, which is a written one if the file is read.
        let result = unsafe {
            if reading {
                pread(&file, std::slice::from_raw_parts_mut(address, count), position)
            } else {
                pwrite(&file, std::slice::from_raw_parts(address, count), position)
            }
        };
        calls += 1;
        match result {
            Ok(0) if reading => break,
            Ok(0) => return Err(failed(Errno::NOSPC)),
            Ok(count) => {
                moved += count;
                direct_bytes += if is_direct { count } else { 0 };
            }
            Err(Errno::INTR) => {}
            Err(Errno::INVAL | Errno::FAULT) if is_direct => may_go_direct = false,
            Err(cause) => return Err(failed(cause)),
        }
    }
    tracing::debug!(target: "chipfork::file", ?path, moved, direct_bytes, calls, "transferred");
    Ok(moved as u64)
}

fn open(path: &Path, reading: bool) -> Result<OwnedFd, Errno> {
    let access = if reading { OFlags::RDONLY } else { OFlags::WRONLY | OFlags::CREATE };
    // `NONBLOCK`, or opening a FIFO would wait for its other end.
    let flags = access | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    rustix::io::retry_on_intr(|| rustix::fs::open(path, flags, Mode::from_raw_mode(0o666)))
}

fn is_seekable(file: &OwnedFd) -> Result<bool, Errno> {
    match FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode) {
        FileType::Directory => Err(Errno::ISDIR),
        kind => Ok(matches!(
            kind,
            FileType::RegularFile | FileType::BlockDevice | FileType::CharacterDevice
        )),
    }
}
