//! Streams, their built-in tasks, and signals.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use chipfork::{Error, FilePosition, Result, Signal, Stream, bytemuck};

use crate::boundary::{self, duration, os_text, required, unknown};
use crate::callbacks::Callbacks;
use crate::element::{chipfork_element, with_element};
use crate::error::guard;
use crate::memory::chipfork_range;
use crate::output::{answer, create, release};
use crate::runtime::{chip_of, chipfork_runtime, runtime_of, worker_of};
use crate::status::chipfork_status;
use crate::task::{AnyTask, Submitter, chipfork_task, submit};
use crate::worker_id::chipfork_worker_id;

/// An in-order queue of tasks on one worker. A task also waits for earlier tasks, on any stream,
/// whose bytes it reads or writes.
pub struct chipfork_stream {
    inner: Stream,
    callbacks: Arc<Callbacks>,
}

impl chipfork_stream {
    fn with(&self, inner: Stream) -> Self {
        Self { inner, callbacks: self.callbacks.clone() }
    }
}

impl Submitter for chipfork_stream {
    fn callbacks(&self) -> &Arc<Callbacks> {
        &self.callbacks
    }
}

/// A 64-bit word that streams and the application write and wait for.
pub struct chipfork_signal {
    inner: Signal,
}

/// A flag for file transfers: always go through the page cache, and never use direct I/O.
pub const CHIPFORK_FILE_BUFFERED: u32 = 1;

pub(crate) fn stream_of(stream: Option<&chipfork_stream>) -> Result<&Stream> {
    Ok(&required(stream, "stream")?.inner)
}

fn signal_of(signal: Option<&chipfork_signal>) -> Result<&Signal> {
    Ok(&required(signal, "signal")?.inner)
}

/// # Safety
/// The API's contract.
unsafe fn position(path: *const c_char, offset: u64, flags: u32) -> Result<FilePosition> {
    // SAFETY: the caller's promise.
    let position = FilePosition::new(unsafe { os_text(path, "path") }?, offset);
    match flags {
        0 => Ok(position),
        CHIPFORK_FILE_BUFFERED => Ok(position.buffered()),
        other => Err(unknown(other, "flags")),
    }
}

/// Takes a handle to a worker's stream. Number 0 is the main one, which alone runs functions, and
/// is all that a host worker has.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_stream_create(
    runtime: Option<&chipfork_runtime>,
    worker: chipfork_worker_id,
    index: u32,
    stream: Option<&mut *mut chipfork_stream>,
) -> chipfork_status {
    create(stream, "stream", || {
        let inner = match index {
            0 => Stream::clone(worker_of(runtime, worker)?),
            _ if worker.id()?.is_chip() => {
                chip_of(runtime, worker.index)?.stream(index as usize)?
            }
            _ => {
                return Err(Error::invalid(format!("a host worker has no stream {index}, only 0")));
            }
        };
        Ok(chipfork_stream { inner, callbacks: required(runtime, "runtime")?.callbacks.0.clone() })
    })
}

/// Takes another handle to the same stream, which gives each task a deadline from its submission.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_stream_with_deadline(
    stream: Option<&chipfork_stream>,
    deadline_ns: u64,
    timed: Option<&mut *mut chipfork_stream>,
) -> chipfork_status {
    create(timed, "timed", || {
        required(stream, "stream").map(|it| it.with(it.inner.with_deadline(duration(deadline_ns))))
    })
}

/// Takes another handle to the same stream, which gives each task a label for its errors, `inspect`
/// and the timeline. Gives `LIMIT_EXCEEDED` past 256 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_stream_with_label(
    stream: Option<&chipfork_stream>,
    label: *const c_char,
    labelled: Option<&mut *mut chipfork_stream>,
) -> chipfork_status {
    create(labelled, "labelled", || {
        // SAFETY: the API's contract.
        let label = unsafe { boundary::text(label, "label") }?;
        let stream = required(stream, "stream")?;
        Ok(stream.with(stream.inner.with_label(label)?))
    })
}

/// Frees the handle. Its tasks go on.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_stream_release(stream: Option<Box<chipfork_stream>>) -> chipfork_status {
    release(stream, "stream")
}

/// Copies between two ranges of one length, both of which the worker can reach.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_copy(
    stream: Option<&chipfork_stream>,
    source: chipfork_range<'_>,
    destination: chipfork_range<'_>,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    submit(stream, task, || {
        let (from, to) = (source.slice::<u8>("`source`")?, destination.slice("`destination`")?);
        stream_of(stream)?.copy(&from, &to).map(AnyTask::Nothing)
    })
}

/// Copies between any two ranges of one length through host memory, and waits for it. Gives
/// `ALIASED_WRITE` if they overlap, and `UPSTREAM_FAILED` as `chipfork_download` does.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_copy_staged(
    runtime: Option<&chipfork_runtime>,
    source: chipfork_range<'_>,
    destination: chipfork_range<'_>,
) -> chipfork_status {
    guard(|| {
        let runtime = runtime_of(runtime)?;
        runtime.copy_staged::<u8>(&source.slice("`source`")?, &destination.slice("`destination`")?)
    })
}

/// Sets every element of a range to the one at `value`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_fill(
    stream: Option<&chipfork_stream>,
    destination: chipfork_range<'_>,
    element: chipfork_element,
    value: *const c_void,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    submit(stream, task, || {
        let stream = stream_of(stream)?;
        with_element!(element, T => {
            // SAFETY: the API's contract.
            let value = unsafe { boundary::bytes(value, size_of::<T>(), "value") }?;
            stream.fill::<T>(&destination.slice("`destination`")?, bytemuck::pod_read_unaligned(value))
        })
        .map(AnyTask::Nothing)
    })
}

/// Overwrites a small range from `data`, which travels in the task and can be reused at once. Gives
/// `NOT_SUPPORTED` past `chipfork_inject_limit`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_inject(
    stream: Option<&chipfork_stream>,
    destination: chipfork_range<'_>,
    data: *const c_void,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    submit(stream, task, || {
        let destination = destination.slice("`destination`")?;
        // SAFETY: the API's contract.
        let data = unsafe { boundary::bytes(data, destination.len(), "data") }?;
        stream_of(stream)?.inject(&destination, data).map(AnyTask::Nothing)
    })
}

/// The most bytes that one `chipfork_inject` can carry.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_inject_limit(
    stream: Option<&chipfork_stream>,
    bytes: Option<&mut u64>,
) -> chipfork_status {
    answer(bytes, "bytes", || Ok(stream_of(stream)?.inject_limit() as u64))
}

/// Fills a range from byte `offset` of a file. The reply is a `uint64_t`: the bytes read, which are
/// fewer at the end of the file. The task fails with `IO` if the file does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_read_file(
    stream: Option<&chipfork_stream>,
    range: chipfork_range<'_>,
    path: *const c_char,
    offset: u64,
    flags: u32,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    submit(stream, task, || {
        // SAFETY: the API's contract.
        let file = unsafe { position(path, offset, flags) }?;
        stream_of(stream)?.read_file::<u8>(&file, &range.slice("`range`")?).map(AnyTask::Count)
    })
}

/// Writes a range at byte `offset` of a file, which is created if need be and never truncated. The
/// reply is a `uint64_t`: the bytes written. The task fails with `IO` if the file does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_write_file(
    stream: Option<&chipfork_stream>,
    range: chipfork_range<'_>,
    path: *const c_char,
    offset: u64,
    flags: u32,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    submit(stream, task, || {
        // SAFETY: the API's contract.
        let file = unsafe { position(path, offset, flags) }?;
        stream_of(stream)?.write_file::<u8>(&range.slice("`range`")?, &file).map(AnyTask::Count)
    })
}

/// Makes a signal, whose value is 0. Gives `LIMIT_EXCEEDED` if 16,384 are alive.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_signal_create(
    runtime: Option<&chipfork_runtime>,
    signal: Option<&mut *mut chipfork_signal>,
) -> chipfork_status {
    create(signal, "signal", || Ok(chipfork_signal { inner: runtime_of(runtime)?.signal()? }))
}

/// Its value now.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_signal_get(
    signal: Option<&chipfork_signal>,
    value: Option<&mut u64>,
) -> chipfork_status {
    answer(value, "value", || signal_of(signal)?.get())
}

/// Writes `value` now, and releases the streams that wait for it or less.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_signal_set(
    signal: Option<&chipfork_signal>,
    value: u64,
) -> chipfork_status {
    guard(|| signal_of(signal)?.set(value))
}

/// Frees the handle. Tasks that use the signal go on.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_signal_release(signal: Option<Box<chipfork_signal>>) -> chipfork_status {
    release(signal, "signal")
}

/// Holds a stream until `signal` is `value` or more.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_wait_value(
    stream: Option<&chipfork_stream>,
    signal: Option<&chipfork_signal>,
    value: u64,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    submit(stream, task, || {
        stream_of(stream)?.wait_value(signal_of(signal)?, value).map(AnyTask::Nothing)
    })
}

/// Writes `value` to `signal`, once the stream's earlier tasks have ended, well or not.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_write_value(
    stream: Option<&chipfork_stream>,
    signal: Option<&chipfork_signal>,
    value: u64,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    submit(stream, task, || {
        stream_of(stream)?.write_value(signal_of(signal)?, value).map(AnyTask::Nothing)
    })
}
