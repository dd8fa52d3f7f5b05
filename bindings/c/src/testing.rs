//! Faults on request, for a program's own tests.
#![allow(unsafe_code)]

use std::ffi::c_char;

use chipfork::testing::{self, Fault, KillPoint, Site};
use chipfork::{Code, Error, Result};

use crate::boundary::{read_sized, text, unknown};
use crate::error::guard;
use crate::runtime::{chipfork_runtime, worker_of};
use crate::status::{chipfork_status, code_of};
use crate::worker_id::chipfork_worker_id;

/// A step in a worker that can be made to fail.
pub type chipfork_site = u32;

/// Allocating a `DEVICE_MALLOC` buffer, or making or growing a window.
pub const CHIPFORK_SITE_ALLOCATE: chipfork_site = 1;
/// Mapping a named object or window, on the worker's first use of it.
pub const CHIPFORK_SITE_IMPORT: chipfork_site = 2;
/// Loading a kernel, on the worker's first use of it.
pub const CHIPFORK_SITE_COMPILE: chipfork_site = 3;
/// Dispatching a task that has passed validation.
pub const CHIPFORK_SITE_DISPATCH: chipfork_site = 4;

/// A moment at which a worker can be killed.
pub type chipfork_kill_point = u32;

/// It has taken a task from its queue, and not yet started it.
pub const CHIPFORK_KILL_TASK_RECEIVED: chipfork_kill_point = 1;
/// It has validated a task, and not yet run it.
pub const CHIPFORK_KILL_BEFORE_DISPATCH: chipfork_kill_point = 2;
/// It has run a task, and not yet said so.
pub const CHIPFORK_KILL_AFTER_DISPATCH: chipfork_kill_point = 3;
/// It has written the first part of a reply of more than 48 bytes.
pub const CHIPFORK_KILL_MID_REPLY: chipfork_kill_point = 4;
/// It is half-way through importing a buffer.
pub const CHIPFORK_KILL_IMPORT: chipfork_kill_point = 5;
/// It has allocated memory, and not yet said so.
pub const CHIPFORK_KILL_ALLOCATE: chipfork_kill_point = 6;
/// It is about to enter a barrier.
pub const CHIPFORK_KILL_BARRIER: chipfork_kill_point = 7;

/// A failure to inject.
#[repr(C)]
pub struct chipfork_fault {
    /// `sizeof(chipfork_fault)`.
    pub size: usize,
    /// The step that fails.
    pub site: chipfork_site,
    /// `OUT_OF_MEMORY`, `NOT_SUPPORTED`, `POISONED`, `INVALID_PROGRAM`, `DISPATCH_FAILED` or
    /// `KERNEL_COMPILE_FAILED`.
    pub status: chipfork_status,
    /// For all but `OUT_OF_MEMORY`: the error's "subject", "fix" or "log". It may be NULL.
    pub text: *const c_char,
    /// For `OUT_OF_MEMORY`: the fact "requested".
    pub requested: u64,
    /// For `OUT_OF_MEMORY`: the fact "available".
    pub available: u64,
    /// For `DISPATCH_FAILED`: the fact "driver_code".
    pub driver_code: i64,
}

impl chipfork_fault {
    fn site(&self) -> Result<Site> {
        match self.site {
            CHIPFORK_SITE_ALLOCATE => Ok(Site::Allocate),
            CHIPFORK_SITE_IMPORT => Ok(Site::Import),
            CHIPFORK_SITE_COMPILE => Ok(Site::Compile),
            CHIPFORK_SITE_DISPATCH => Ok(Site::Dispatch),
            other => Err(unknown(other, "chipfork_site")),
        }
    }

    /// # Safety
    /// The API's contract.
    unsafe fn fault(&self) -> Result<Fault> {
        let Self { status, requested, available, driver_code, .. } = *self;
        let given = if self.text.is_null() { c"an injected fault".as_ptr() } else { self.text };
        // SAFETY: the caller's promise.
        let text = unsafe { text(given, "text") }?.to_owned();
        Ok(match code_of(status) {
            Some(Code::OutOfMemory) => Fault::OutOfMemory { requested, available },
            Some(Code::NotSupported) => Fault::UnsupportedFeature { name: text },
            Some(Code::Poisoned) => Fault::PoisonedLock { text },
            Some(Code::InvalidProgram) => Fault::InvalidProgram { fix: text },
            Some(Code::DispatchFailed) => {
                Fault::DispatchFailed { code: driver_code, message: text }
            }
            Some(Code::KernelCompileFailed) => Fault::CompileFailed { log: text },
            _ => return Err(Error::invalid(format!("no fault has the status {status}"))),
        })
    }
}

/// Makes a worker's next step of one kind fail, once. Several faults are used in order. This returns
/// once the worker is prepared, and what is prepared dies with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_testing_fail_next(
    runtime: Option<&chipfork_runtime>,
    worker: chipfork_worker_id,
    fault: *const chipfork_fault,
) -> chipfork_status {
    // SAFETY: the API's contract.
    guard(|| unsafe {
        let (worker, fault) = (worker_of(runtime, worker)?, read_sized(fault, "fault")?);
        testing::fail_next(worker, fault.site()?, fault.fault()?)
    })
}

/// Has a worker die by SIGKILL when it next reaches `point`.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_testing_kill_at(
    runtime: Option<&chipfork_runtime>,
    worker: chipfork_worker_id,
    point: chipfork_kill_point,
) -> chipfork_status {
    guard(|| {
        let point = match point {
            CHIPFORK_KILL_TASK_RECEIVED => KillPoint::TaskReceived,
            CHIPFORK_KILL_BEFORE_DISPATCH => KillPoint::BeforeDispatch,
            CHIPFORK_KILL_AFTER_DISPATCH => KillPoint::AfterDispatch,
            CHIPFORK_KILL_MID_REPLY => KillPoint::MidReply,
            CHIPFORK_KILL_IMPORT => KillPoint::Import,
            CHIPFORK_KILL_ALLOCATE => KillPoint::Allocate,
            CHIPFORK_KILL_BARRIER => KillPoint::Barrier,
            other => return Err(unknown(other, "chipfork_kill_point")),
        };
        testing::kill_at(worker_of(runtime, worker)?, point)
    })
}

/// Forgets all faults and kills that were prepared in a worker.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_testing_disarm(
    runtime: Option<&chipfork_runtime>,
    worker: chipfork_worker_id,
) -> chipfork_status {
    guard(|| testing::disarm(worker_of(runtime, worker)?))
}
