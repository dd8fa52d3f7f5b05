//! The application's handle to a worker's state, and the buffers bound to it.
#![allow(unsafe_code)]

use std::ffi::c_char;

use chipfork::{Access, Result, State};

use crate::boundary::{required, text};
use crate::element::{access_mode, chipfork_access, chipfork_element};
use crate::error::guard;
use crate::foreign::Owned;
use crate::memory::chipfork_range;
use crate::output::{answer, create, release};
use crate::runtime::{chipfork_runtime, worker_of};
use crate::status::chipfork_status;
use crate::worker_id::chipfork_worker_id;

/// What one worker's init hook made. After that worker's death it gives `STALE_HANDLE`, and its
/// bindings are gone.
pub struct chipfork_state {
    pub(crate) inner: State<Owned>,
}

/// # Safety
/// The API's contract.
unsafe fn bind(
    state: Option<&chipfork_state>,
    name: *const c_char,
    range: chipfork_range<'_>,
    element: chipfork_element,
    access: Result<Access>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (state, name) = (required(state, "state")?, unsafe { text(name, "name") }?);
    state.inner.bind_arg(name, range.arg(element, access)?)
}

/// Takes a handle to a worker's state. While a replacement starts, this waits for it. Gives
/// `WORKER_DIED` if none is coming.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_state_create(
    runtime: Option<&chipfork_runtime>,
    worker: chipfork_worker_id,
    state: Option<&mut *mut chipfork_state>,
) -> chipfork_status {
    create(state, "state", || Ok(chipfork_state { inner: worker_of(runtime, worker)?.state()? }))
}

/// Binds a range as `name`, in place of whatever was, for `chipfork_context_bound_span`. Every later
/// call on the state uses it as `access` says, so one that fails leaves a written range invalid.
/// Until it is unbound it stays alive, and keeps its address. Gives `LIMIT_EXCEEDED` past 4,096
/// bindings, and what a task would if the worker may not use the range so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_state_bind(
    state: Option<&chipfork_state>,
    name: *const c_char,
    range: chipfork_range<'_>,
    element: chipfork_element,
    access: chipfork_access,
) -> chipfork_status {
    // SAFETY: the API's contract.
    guard(|| unsafe { bind(state, name, range, element, access_mode(access)) })
}

/// As `chipfork_state_bind` with `CHIPFORK_READ_WRITE`, for a range that stays valid whatever
/// becomes of a call, such as a cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_state_bind_durable(
    state: Option<&chipfork_state>,
    name: *const c_char,
    range: chipfork_range<'_>,
    element: chipfork_element,
) -> chipfork_status {
    // SAFETY: the API's contract.
    guard(|| unsafe { bind(state, name, range, element, Ok(Access::ReadWriteDurable)) })
}

/// Ends a binding for later calls, and says whether there was one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_state_unbind(
    state: Option<&chipfork_state>,
    name: *const c_char,
    existed: Option<&mut bool>,
) -> chipfork_status {
    answer(existed, "existed", || {
        // SAFETY: the API's contract.
        required(state, "state")?.inner.unbind(unsafe { text(name, "name") }?)
    })
}

/// Frees the handle. The state and its bindings live as long as its worker.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_state_release(state: Option<Box<chipfork_state>>) -> chipfork_status {
    release(state, "state")
}
