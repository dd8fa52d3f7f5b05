//! Hearing of a task's end through a callback or a descriptor.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd};

use chipfork::{Error, Result};

use crate::boundary::required;
use crate::callbacks::Action;
use crate::error::{chipfork_error, guard};
use crate::foreign::{UserData, without_unwinding};
use crate::output::answer;
use crate::status::{CHIPFORK_OK, chipfork_status};
use crate::task::{chipfork_task, shared};

/// Gets what `chipfork_task_wait` would give. `error` is NULL after a success, and lasts for the
/// call. An exception that leaves it aborts the program.
pub type chipfork_ready_fn = Option<
    unsafe extern "C-unwind" fn(
        status: chipfork_status,
        error: *const chipfork_error,
        user_data: *mut c_void,
    ),
>;

/// Has `callback` called exactly once, when `chipfork_task_wait` would return at once: also after a
/// death or the close, and if the task has ended already. If this call fails, it is never called.
/// A task can have several, and its handle may be released meanwhile.
///
/// All of a runtime's callbacks run on one thread of the library, one at a time, and possibly
/// before this call returns. That thread holds no lock and blocks all signals. A callback may call
/// any function, but while it waits, so do other callbacks and descriptors. `chipfork_close` and
/// `chipfork_runtime_release` wait for the callbacks, unless one of those has called them.
///
/// A failure counts as seen when the callback gets it. A `chipfork_sync` or `chipfork_close` that
/// comes sooner reports it too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_task_on_ready(
    task: *const chipfork_task,
    callback: chipfork_ready_fn,
    user_data: *mut c_void,
) -> chipfork_status {
    guard(|| {
        // SAFETY: the API's contract.
        let (task, callback) = (unsafe { shared(task) }?, required(callback, "callback")?);
        let user_data = UserData(user_data);
        let call = move |outcome: &Result<()>| {
            let error = outcome.as_ref().err().map(chipfork_error::new);
            let status = error.as_ref().map_or(CHIPFORK_OK, |error| error.status);
            let error = error.as_deref().map_or(std::ptr::null(), std::ptr::from_ref);
            // SAFETY: the caller's own function, and an error that lasts for the call.
            without_unwinding(&mut || unsafe { callback(status, error, user_data.pointer()) });
        };
        task.when_ready(Action::Call(Box::new(call)))
    })
}

/// Opens an eventfd that becomes readable when `chipfork_task_wait` would return at once, for poll,
/// epoll or an event loop. It is yours to close, at any time, and is closed on exec. The task's
/// handle may be released meanwhile. Gives `LIMIT_EXCEEDED` if two descriptors are not free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_task_open_fd(
    task: *const chipfork_task,
    fd: Option<&mut c_int>,
) -> chipfork_status {
    answer(fd, "fd", || {
        // SAFETY: the API's contract.
        let task = unsafe { shared(task) }?;
        // Ours is a second descriptor, since the caller's number may be reused once it is closed.
        let pair = eventfd().and_then(|theirs| Ok((theirs.try_clone()?, theirs)));
        let (ours, theirs) = pair.map_err(|cause| Error::system("open an eventfd", cause))?;
        task.when_ready(Action::Signal(ours)).map(|()| theirs.into_raw_fd())
    })
}

fn eventfd() -> std::io::Result<File> {
    // SAFETY: no requirements.
    match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
        -1 => Err(std::io::Error::last_os_error()),
        // SAFETY: a new descriptor, which nothing else owns.
        fd => Ok(unsafe { File::from_raw_fd(fd) }),
    }
}
