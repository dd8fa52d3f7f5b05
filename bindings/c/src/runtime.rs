//! Starting, describing and closing a runtime.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::sync::Arc;

use chipfork::{Chip, Result, Runtime, Worker};

use crate::boundary::{c_string, duration, read_sized, required};
use crate::callbacks::Callbacks;
use crate::error::guard;
use crate::options::chipfork_options;
use crate::output::{answer, create, describe, release};
use crate::status::chipfork_status;
use crate::supervisor::{Supervisor, explain};
use crate::worker_id::chipfork_worker_id;

/// A supervisor, its workers and their buffers.
pub struct chipfork_runtime {
    pub(crate) inner: Runtime,
    /// Declared after the runtime, and so dropped after that has closed.
    pub(crate) callbacks: FinishOnDrop,
    pub(crate) supervisor: Supervisor,
    /// Each chip's backend, name, identity and source language.
    chip_texts: Vec<[CString; 4]>,
}

pub(crate) struct FinishOnDrop(pub(crate) Arc<Callbacks>);

impl Drop for FinishOnDrop {
    fn drop(&mut self) {
        self.0.finish();
    }
}

/// It has windows, and they outlive its worker.
pub const CHIPFORK_CAPABILITY_WINDOWS: u64 = 1;
/// The CPU can address its memory, so `chipfork_context_read` and `_write` work on it.
pub const CHIPFORK_CAPABILITY_HOST_ADDRESSABLE: u64 = 2;
/// It loads compiled modules.
pub const CHIPFORK_CAPABILITY_MODULES: u64 = 4;
/// Kernels can get its driver's stream.
pub const CHIPFORK_CAPABILITY_NATIVE_STREAM: u64 = 8;

/// What a chip is and can do. Its texts live as long as the runtime's handle.
#[repr(C)]
pub struct chipfork_chip_info {
    /// `sizeof(chipfork_chip_info)`.
    pub size: usize,
    /// The backend that drives it.
    pub backend: *const c_char,
    /// What its maker calls it.
    pub name: *const c_char,
    /// Its stable identity.
    pub identity: *const c_char,
    /// "opencl-c" or "cuda-c"; empty if it compiles no source.
    pub source_language: *const c_char,
    /// Its memory in bytes.
    pub memory: u64,
    /// A window's memory comes in multiples of this many bytes.
    pub window_granularity: u64,
    /// A set of `CHIPFORK_CAPABILITY_` bits.
    pub capabilities: u64,
}

pub(crate) fn runtime_of(runtime: Option<&chipfork_runtime>) -> Result<&Runtime> {
    Ok(&required(runtime, "runtime")?.inner)
}

pub(crate) fn chip_of(runtime: Option<&chipfork_runtime>, index: u32) -> Result<&Chip> {
    runtime_of(runtime)?.chip(index as usize)
}

pub(crate) fn worker_of(
    runtime: Option<&chipfork_runtime>,
    worker: chipfork_worker_id,
) -> Result<&Worker> {
    if worker.id()?.is_chip() {
        chip_of(runtime, worker.index).map(|chip| &**chip)
    } else {
        runtime_of(runtime)?.host(worker.index as usize)
    }
}

fn texts_of(chip: &Chip) -> [CString; 4] {
    let info = chip.info();
    let language = info.capabilities.source_language.as_deref().unwrap_or_default();
    [&info.backend, &info.name, &info.identity, language].map(c_string)
}

/// Counts the chips that the options' backend finds. Its driver is loaded in another process. Gives
/// `NOT_SUPPORTED` if there is no driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_count_chips(
    options: *const chipfork_options,
    count: Option<&mut u32>,
) -> chipfork_status {
    // SAFETY: the API's contract.
    answer(count, "count", || unsafe {
        let options = read_sized(options, "options")?;
        Ok(options.builder()?.0.list_chips(options.backend()?).map_err(explain)?.len() as u32)
    })
}

/// Starts a runtime, and waits until every worker is ready. It works whatever threads or drivers
/// the caller has. Statics start fresh in the workers. Gives `START_FAILED` if a chip or the hook
/// fails, `LIMIT_EXCEEDED` for too many of anything, `NOT_SUPPORTED` without a supervisor, and `IO`
/// if the trace or `output_dir` cannot be made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_start(
    options: *const chipfork_options,
    runtime: Option<&mut *mut chipfork_runtime>,
) -> chipfork_status {
    create(runtime, "runtime", || {
        // SAFETY: the API's contract.
        let (builder, supervisor) = unsafe { read_sized(options, "options")?.builder() }?;
        let inner = builder.start().map_err(explain)?;
        let chip_texts = inner.chips().iter().map(texts_of).collect();
        let callbacks = FinishOnDrop(Callbacks::new());
        Ok(chipfork_runtime { inner, callbacks, supervisor, chip_texts })
    })
}

/// Says what a chip is and can do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_chip_describe(
    runtime: Option<&chipfork_runtime>,
    chip: u32,
    info: *mut chipfork_chip_info,
) -> chipfork_status {
    let compute = || {
        let info = chip_of(runtime, chip)?.info();
        let texts = &required(runtime, "runtime")?.chip_texts[chip as usize];
        let [backend, name, identity, source_language] = texts.each_ref().map(|text| text.as_ptr());
        let has = &info.capabilities;
        Ok(chipfork_chip_info {
            size: size_of::<chipfork_chip_info>(),
            backend,
            name,
            identity,
            source_language,
            memory: info.memory,
            window_granularity: info.window_granularity,
            capabilities: u64::from(has.windows) * CHIPFORK_CAPABILITY_WINDOWS
                + u64::from(has.host_addressable) * CHIPFORK_CAPABILITY_HOST_ADDRESSABLE
                + u64::from(has.modules) * CHIPFORK_CAPABILITY_MODULES
                + u64::from(has.native_stream) * CHIPFORK_CAPABILITY_NATIVE_STREAM,
        })
    };
    // SAFETY: the API's contract.
    unsafe { describe(info, "info", compute) }
}

/// The bytes that a chip can still allocate, and all that it has.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_chip_memory(
    runtime: Option<&chipfork_runtime>,
    chip: u32,
    free_bytes: Option<&mut u64>,
    total_bytes: Option<&mut u64>,
) -> chipfork_status {
    answer(free_bytes, "free_bytes", || {
        let total_bytes = required(total_bytes, "total_bytes")?;
        let memory = chip_of(runtime, chip)?.memory()?;
        *total_bytes = memory.total;
        Ok(memory.free)
    })
}

/// A worker's process. While a replacement starts, this waits for it. Gives `WORKER_DIED` if none
/// is coming.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_worker_pid(
    runtime: Option<&chipfork_runtime>,
    worker: chipfork_worker_id,
    pid: Option<&mut u32>,
) -> chipfork_status {
    answer(pid, "pid", || worker_of(runtime, worker)?.pid())
}

/// Waits until a worker's standby is ready to take over, and gives its process. Gives
/// `DEADLINE_EXCEEDED` after the timeout, and `INVALID_ARGUMENT` without the option `standby`.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_worker_wait_standby(
    runtime: Option<&chipfork_runtime>,
    worker: chipfork_worker_id,
    timeout_ns: u64,
    pid: Option<&mut u32>,
) -> chipfork_status {
    answer(pid, "pid", || worker_of(runtime, worker)?.wait_standby(duration(timeout_ns)))
}

/// Kills a worker, whatever it is doing, and starts a replacement outside the restart budget. Under
/// `CHIPFORK_RESTART_GROUP` its whole group restarts. Later tasks go to the replacement, and earlier
/// ones fail with `WORKER_DIED`, unless `hand_over_queued` keeps them. Gives `WORKER_DIED` if the
/// worker is gone for good.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_worker_restart(
    runtime: Option<&chipfork_runtime>,
    worker: chipfork_worker_id,
) -> chipfork_status {
    guard(|| worker_of(runtime, worker)?.restart())
}

/// Waits until all tasks so far have ended. Returns the first failure that nobody has seen yet.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_sync(
    runtime: Option<&chipfork_runtime>,
    timeout_ns: u64,
) -> chipfork_status {
    guard(|| runtime_of(runtime)?.sync_timeout(duration(timeout_ns)))
}

/// Gives tasks `grace_ns` to finish, fails the rest with `CLOSED`, and ends every process. Returns
/// the first failure that nobody has seen yet. Handles stay valid, so other threads' calls end with
/// `CLOSED`. Host buffers can still be read.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_close(
    runtime: Option<&chipfork_runtime>,
    grace_ns: u64,
) -> chipfork_status {
    guard(|| {
        let runtime = required(runtime, "runtime")?;
        let closed = runtime.inner.close_within(duration(grace_ns));
        runtime.callbacks.0.finish();
        closed
    })
}

/// Frees the handle. A runtime that is still open is closed, with a second's grace. A failure that
/// nobody has seen is then printed to stderr.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_runtime_release(
    runtime: Option<Box<chipfork_runtime>>,
) -> chipfork_status {
    release(runtime, "runtime")
}
