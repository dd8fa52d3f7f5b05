//! The calling thread's last error, and the guard that every function runs under.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null;

use chipfork::{Code, Error, Result};
use serde_json::Value;

use crate::boundary::{c_string, os_text};
use crate::foreign::without_unwinding;
use crate::status::{CHIPFORK_INTERNAL, CHIPFORK_OK, chipfork_status, code_of, status_of};

/// A status, a message and the facts in it. It is only ever lent.
pub struct chipfork_error {
    pub(crate) status: chipfork_status,
    message: CString,
    facts: Vec<(String, CString)>,
    cause: Option<Box<chipfork_error>>,
    original: Option<Error>,
}

thread_local! {
    static LAST: RefCell<Option<Box<chipfork_error>>> = const { RefCell::new(None) };
}

impl chipfork_error {
    pub(crate) fn new(error: &Error) -> Box<Self> {
        Box::new(Self {
            status: status_of(error.code()),
            message: c_string(&error.to_string()),
            facts: facts_of(error),
            cause: error.cause().map(Self::new),
            original: Some(error.clone()),
        })
    }

    fn of_panic(payload: &(dyn Any + Send)) -> Box<Self> {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let text = formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("(no message)");
        Box::new(Self {
            status: CHIPFORK_INTERNAL,
            message: c_string(&format!("INTERNAL: chipfork panicked: {text}")),
            facts: Vec::new(),
            cause: None,
            original: None,
        })
    }
}

/// Reads the facts through serde, so that a new fact needs no change here.
fn facts_of(error: &Error) -> Vec<(String, CString)> {
    let facts = error.facts();
    let Ok(Value::Object(values)) = serde_json::to_value(facts) else { return Vec::new() };
    let as_text = |(name, value): (String, Value)| {
        let text = match (name.as_str(), value) {
            (_, Value::Null) => return None,
            ("worker", _) => facts.worker?.to_string(),
            ("buffer", _) => facts.buffer?.to_string(),
            (_, Value::Bool(flag)) => u8::from(flag).to_string(),
            (_, Value::String(text)) => text,
            (_, number) => number.to_string(),
        };
        Some((name, c_string(&text)))
    };
    let index = facts.worker.map(|worker| {
        let kind = if worker.is_chip() { "chip" } else { "host" };
        (kind.to_owned(), Value::from(worker.index()))
    });
    values.into_iter().chain(index).filter_map(as_text).collect()
}

/// Runs a function's body. Its error or panic becomes the thread's last error.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> chipfork_status {
    let run = || body().map_err(|error| chipfork_error::new(&error));
    let error = match catch_unwind(AssertUnwindSafe(run)) {
        Ok(Ok(())) => return CHIPFORK_OK,
        Ok(Err(error)) => error,
        Err(payload) => chipfork_error::of_panic(&*payload),
    };
    let status = error.status;
    // A destructor may call us after the thread's storage is gone; it gets the status alone.
    let _ = LAST.try_with(|last| last.replace(Some(error)));
    status
}

/// Calls a kernel or hook. If it returns the status of its last error, it fails with that error.
pub(crate) fn outcome_of(function: &mut dyn FnMut() -> chipfork_status) -> Result<()> {
    LAST.take();
    let status = without_unwinding(function);
    if status == CHIPFORK_OK {
        return Ok(());
    }
    let last = LAST.take().filter(|last| last.status == status).and_then(|last| last.original);
    Err(last.unwrap_or_else(|| {
        Error::new(Code::KernelFailed, format!("it returned {status} without `chipfork_fail`"))
    }))
}

/// The error of this thread's last failed call, or NULL. It lives until the next one fails, or until
/// the thread, kernel or hook ends.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_last_error() -> *const chipfork_error {
    LAST.try_with(|last| last.borrow().as_deref().map_or(null(), std::ptr::from_ref))
        .unwrap_or(null())
}

/// Its status; `INVALID_ARGUMENT` for NULL. No `chipfork_error_` function changes the
/// last error.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_error_status(error: Option<&chipfork_error>) -> chipfork_status {
    error.map_or(status_of(Code::InvalidArgument), |error| error.status)
}

/// Its message, which starts with the name of its status. Never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_error_message(error: Option<&chipfork_error>) -> *const c_char {
    error.map_or(c"INVALID_ARGUMENT: `error` is null", |error| &error.message).as_ptr()
}

/// The fact called `name`, such as "signal" or "log", or NULL. A number is in decimal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_error_fact(
    error: Option<&chipfork_error>,
    name: *const c_char,
) -> *const c_char {
    let Some(error) = error.filter(|_| !name.is_null()) else { return null() };
    // SAFETY: the API's contract.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    error.facts.iter().find(|fact| fact.0.as_bytes() == name).map_or(null(), |fact| fact.1.as_ptr())
}

/// The failure that it all began with, or NULL. `UPSTREAM_FAILED` has one in the application, and so
/// has the `WORKER_DIED` of a worker that was killed because its group restarts.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_error_cause(error: Option<&chipfork_error>) -> Option<&chipfork_error> {
    error?.cause.as_deref()
}

/// Makes an error this thread's last, and returns its `status`, for a kernel or hook to return.
/// `OK` and `INTERNAL` are no status to fail with. What is not UTF-8 in `message` is replaced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_fail(
    status: chipfork_status,
    message: *const c_char,
) -> chipfork_status {
    // SAFETY: the API's contract.
    guard(|| Err(unsafe { failure(status, message) }?))
}

/// The error that C describes. The outer error says why it describes none.
///
/// # Safety
/// The API's contract.
pub(crate) unsafe fn failure(status: chipfork_status, message: *const c_char) -> Result<Error> {
    let code = code_of(status)
        .ok_or_else(|| Error::invalid(format!("{status} is no status to fail with")))?;
    // SAFETY: the caller's promise.
    Ok(Error::new(code, unsafe { os_text(message, "message") }?.to_string_lossy()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("{} went wrong", "something")), CHIPFORK_INTERNAL);
        let message = LAST.take().unwrap().message;
        assert_eq!(&*message, c"INTERNAL: chipfork panicked: something went wrong");
    }
}
