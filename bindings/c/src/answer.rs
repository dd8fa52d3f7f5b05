//! Streaming items from a kernel, and answering after it has returned.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};

use chipfork::Answer;

use crate::boundary::{self, required};
use crate::context::{chipfork_context, context_of};
use crate::error::{failure, guard};
use crate::output::{self, create, release};
use crate::status::chipfork_status;

/// The way to end a task whose kernel has returned. Any thread of the worker can use it. Only the
/// first answer counts.
pub struct chipfork_answer(Answer<[u8]>);

/// Sends an item to whoever reads the task's items. It waits while that reader is 1,024 items or
/// 4 MiB behind. Gives `CANCELLED` once the task should stop or its reader has gone: return that.
/// Gives `LIMIT_EXCEEDED` past 1 GiB, and `NOT_SUPPORTED` in a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_context_emit(
    context: Option<&chipfork_context<'_, '_>>,
    data: *const c_void,
    bytes: usize,
) -> chipfork_status {
    // SAFETY: the API's contract.
    guard(|| context_of(context)?.emit_bytes(unsafe { boundary::bytes(data, bytes, "data") }?))
}

/// Has the task's reply or error come from `answer`, at any time. When the kernel returns, its
/// stream and its buffers are free for other tasks. Gives `INVALID_PROGRAM` the second time,
/// `LIMIT_EXCEEDED` if the worker owes 65,536 answers, and `NOT_SUPPORTED` in a graph.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_context_answer_later(
    context: Option<&chipfork_context<'_, '_>>,
    answer: Option<&mut *mut chipfork_answer>,
) -> chipfork_status {
    create(answer, "answer", || context_of(context)?.answer_later().map(chipfork_answer))
}

/// As `chipfork_context_emit`. After the answer it gives `CANCELLED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_answer_emit(
    answer: Option<&chipfork_answer>,
    data: *const c_void,
    bytes: usize,
) -> chipfork_status {
    guard(|| {
        // SAFETY: the API's contract.
        required(answer, "answer")?.0.emit_bytes(unsafe { boundary::bytes(data, bytes, "data") }?)
    })
}

/// Ends the task with this reply. After a stop or a deadline the task fails all the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_answer_reply(
    answer: Option<&chipfork_answer>,
    data: *const c_void,
    bytes: usize,
) -> chipfork_status {
    guard(|| {
        // SAFETY: the API's contract.
        let reply = unsafe { boundary::bytes(data, bytes, "data") }?;
        required(answer, "answer").map(|answer| answer.0.send_bytes(Ok(reply)))
    })
}

/// Ends the task with this error, and returns `CHIPFORK_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_answer_fail(
    answer: Option<&chipfork_answer>,
    status: chipfork_status,
    message: *const c_char,
) -> chipfork_status {
    guard(|| {
        let answer = required(answer, "answer")?;
        // SAFETY: the API's contract.
        unsafe { failure(status, message) }.map(|error| answer.0.send_bytes(Err(error)))
    })
}

/// Whether the task was stopped, has missed its deadline or has lost its reader, or the runtime is
/// closing. After a stop or a deadline, answer within the grace, or the worker is killed.
/// It is also true once another rank has failed; this rank then keeps its own outcome.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_answer_should_stop(
    answer: Option<&chipfork_answer>,
    should_stop: Option<&mut bool>,
) -> chipfork_status {
    output::answer(should_stop, "should_stop", || Ok(required(answer, "answer")?.0.should_stop()))
}

/// Frees the handle. A task that has no answer yet fails with `KERNEL_FAILED`.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_answer_release(answer: Option<Box<chipfork_answer>>) -> chipfork_status {
    release(answer, "answer")
}
