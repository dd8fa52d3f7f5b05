//! One handle for every kind of task.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use chipfork::{Error, GroupTask, Items, Result, Task};

use crate::boundary::{duration, required};
use crate::callbacks::{Action, Awaited, Callbacks};
use crate::error::guard;
use crate::output::answer;
use crate::status::chipfork_status;

/// Submitted work, on a stream or a group. It ends exactly once. Pass NULL for a function's `task`
/// to take no handle; a failure then comes out of `chipfork_sync` or `chipfork_close`.
pub struct chipfork_task {
    /// `None` only within `chipfork_task_result_of`.
    inner: Option<AnyTask>,
    /// Each rank's reply, kept so that C can borrow it.
    replies: OnceLock<Vec<Vec<u8>>>,
    callbacks: Arc<Callbacks>,
}

/// A handle that makes tasks.
pub(crate) trait Submitter {
    fn callbacks(&self) -> &Arc<Callbacks>;
}

/// A task of any result type.
pub(crate) enum AnyTask {
    Nothing(Task<()>),
    Count(Task<u64>),
    Reply(Task<Vec<u8>>),
    Collective(GroupTask<()>),
    Replies(GroupTask<Vec<u8>>),
}

macro_rules! on_task {
    ($task:expr, $method:ident($($argument:expr)?)) => {
        match $task {
            AnyTask::Nothing(task) => task.$method($($argument)?),
            AnyTask::Count(task) => task.$method($($argument)?),
            AnyTask::Reply(task) => task.$method($($argument)?),
            AnyTask::Collective(task) => task.$method($($argument)?),
            AnyTask::Replies(task) => task.$method($($argument)?),
        }
    };
}

fn no_rank(rank: usize, size: usize) -> Error {
    Error::invalid(format!("there is no rank {rank}: the task has {size}"))
}

fn task_of(task: Option<&chipfork_task>) -> Result<&AnyTask> {
    required(task, "task")?.inner()
}

impl Awaited for chipfork_task {
    fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        self.inner.as_ref().map_or(Poll::Ready(()), |task| on_task!(task, poll_ready(context)))
    }

    fn outcome(&self) -> Result<()> {
        self.wait(Duration::MAX).map(drop)
    }
}

impl chipfork_task {
    pub(crate) fn when_ready(self: &Arc<Self>, action: Action) -> Result<()> {
        // A callback may free the task before `add` returns, so nothing is borrowed from it.
        self.callbacks.clone().add(self.clone(), action)
    }

    fn inner(&self) -> Result<&AnyTask> {
        required(self.inner.as_ref(), "task")
    }

    pub(crate) fn items(&self, rank: usize) -> Result<Items<Vec<u8>>> {
        match self.inner()? {
            AnyTask::Collective(task) => task.item_bytes(rank),
            AnyTask::Replies(task) => task.item_bytes(rank),
            _ if rank > 0 => Err(no_rank(rank, 1)),
            AnyTask::Nothing(task) => Ok(task.item_bytes()),
            AnyTask::Count(task) => Ok(task.item_bytes()),
            AnyTask::Reply(task) => Ok(task.item_bytes()),
        }
    }

    fn check_rank(&self, rank: usize) -> Result<()> {
        let size = match self.inner()? {
            AnyTask::Collective(task) => task.size(),
            AnyTask::Replies(task) => task.size(),
            _ => 1,
        };
        if rank < size { Ok(()) } else { Err(no_rank(rank, size)) }
    }

    fn result_of(&mut self, rank: usize) -> Result<()> {
        self.check_rank(rank)?;
        self.inner = match self.inner.take() {
            Some(AnyTask::Collective(task)) => Some(AnyTask::Nothing(task.result_of(rank)?)),
            Some(AnyTask::Replies(task)) => Some(AnyTask::Reply(task.result_of(rank)?)),
            single => single,
        };
        // The other replies stay, since C may still borrow them.
        self.replies.get_mut().into_iter().for_each(|replies| replies.swap(0, rank));
        Ok(())
    }

    fn wait(&self, timeout: Duration) -> Result<&[Vec<u8>]> {
        if let Some(replies) = self.replies.get() {
            return Ok(replies);
        }
        let replies = match self.inner()? {
            AnyTask::Nothing(task) => task.wait_timeout(timeout).map(|()| vec![Vec::new()])?,
            AnyTask::Count(task) => vec![task.wait_timeout(timeout)?.to_ne_bytes().into()],
            AnyTask::Reply(task) => vec![task.wait_timeout(timeout)?],
            AnyTask::Collective(task) => vec![Vec::new(); task.wait_timeout(timeout)?.len()],
            AnyTask::Replies(task) => task.wait_timeout(timeout)?,
        };
        Ok(self.replies.get_or_init(|| replies))
    }
}

/// Submits, and stores a handle in `out` if one is wanted. The handle is an `Arc`, so that a
/// callback can keep the task after its release.
pub(crate) fn submit(
    submitter: Option<&impl Submitter>,
    out: Option<&mut *mut chipfork_task>,
    push: impl FnOnce() -> Result<AnyTask>,
) -> chipfork_status {
    let Some(out) = out else { return guard(|| push().map(drop)) };
    *out = std::ptr::null_mut();
    answer(Some(out), "task", || {
        let inner = Some(push()?);
        let callbacks = submitter.expect("it has submitted").callbacks().clone();
        let task = chipfork_task { inner, replies: OnceLock::new(), callbacks };
        Ok(Arc::into_raw(Arc::new(task)).cast_mut())
    })
}

/// The `Arc` that a handle is. Dropping that would release the handle.
///
/// # Safety
/// The API's contract.
pub(crate) unsafe fn shared(
    task: *const chipfork_task,
) -> Result<ManuallyDrop<Arc<chipfork_task>>> {
    let task = required((!task.is_null()).then_some(task), "task")?;
    // SAFETY: the caller's promise, and only `submit` makes handles.
    Ok(ManuallyDrop::new(unsafe { Arc::from_raw(task) }))
}

/// Waits for a task, and returns its status. For a group that is the first error of any rank, as soon
/// as there is one. After the timeout it gives `DEADLINE_EXCEEDED`, and the task goes on; unlike a
/// missed deadline, that error has no fact "task".
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_task_wait(
    task: Option<&chipfork_task>,
    timeout_ns: u64,
) -> chipfork_status {
    guard(|| required(task, "task")?.wait(duration(timeout_ns)).map(drop))
}

/// As `chipfork_task_wait`, for one rank alone: it returns that rank's own status, whatever becomes
/// of the others. Outside a group, `rank` is 0.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_task_wait_rank(
    task: Option<&chipfork_task>,
    rank: u32,
    timeout_ns: u64,
) -> chipfork_status {
    guard(|| {
        let (task, rank, timeout) = (required(task, "task")?, rank as usize, duration(timeout_ns));
        task.check_rank(rank)?;
        match task.inner()? {
            AnyTask::Collective(ranks) => ranks.wait_rank(rank, timeout),
            AnyTask::Replies(ranks) => ranks.wait_rank(rank, timeout).map(drop),
            _ => task.wait(timeout).map(drop),
        }
    })
}

/// Waits for a task, and lends a rank's reply until the handle is released. Outside a group, `rank`
/// is 0. The bytes may be unaligned. If any rank has failed, this gives the task's error.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_task_reply(
    task: Option<&chipfork_task>,
    rank: u32,
    data: Option<&mut *const c_void>,
    bytes: Option<&mut usize>,
) -> chipfork_status {
    answer(data, "data", || {
        let (task, bytes) = (required(task, "task")?, required(bytes, "bytes")?);
        let replies = task.wait(Duration::MAX)?;
        task.check_rank(rank as usize)?;
        let reply = &replies[rank as usize];
        *bytes = reply.len();
        Ok(reply.as_ptr().cast())
    })
}

/// Whether it has ended, on every rank.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_task_is_finished(
    task: Option<&chipfork_task>,
    finished: Option<&mut bool>,
) -> chipfork_status {
    answer(finished, "finished", || Ok(on_task!(task_of(task)?, is_finished())))
}

/// Fails a task with `CANCELLED`, unless it has started, and says whether it did. In a group it
/// cancels the ranks that have not started, and says whether that was all of them.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_task_cancel(
    task: Option<&chipfork_task>,
    cancelled: Option<&mut bool>,
) -> chipfork_status {
    answer(cancelled, "cancelled", || Ok(on_task!(task_of(task)?, cancel())))
}

/// Ends a task with `CANCELLED` on every rank, started or not, unless it succeeds first. This does
/// not wait. A running kernel sees `chipfork_context_should_stop`, and its worker is replaced if it
/// goes on for the stop grace.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_task_stop(task: Option<&chipfork_task>) -> chipfork_status {
    guard(|| {
        on_task!(task_of(task)?, stop());
        Ok(())
    })
}

/// Narrows a group's task to one rank. From then on the handle waits only for that rank, and calls
/// that take a rank find it as rank 0. The other ranks still run: their replies and items are
/// dropped, and `chipfork_sync` or `chipfork_close` reports their failures. No other thread may be
/// using the handle. Gives `INVALID_ARGUMENT` while a callback or descriptor waits for the task.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_task_result_of(
    task: *mut chipfork_task,
    rank: u32,
) -> chipfork_status {
    guard(|| {
        // SAFETY: the API's contract.
        let mut task = unsafe { shared(task) }?;
        let why = "a callback or descriptor waits for all ranks; select the rank first";
        Arc::get_mut(&mut task).ok_or_else(|| Error::invalid(why))?.result_of(rank as usize)
    })
}

/// Frees the handle. The task goes on; but if it emits items and they have no reader, its kernel
/// is told to stop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_task_release(task: *mut chipfork_task) -> chipfork_status {
    // SAFETY: the API's contract.
    guard(|| unsafe { shared(task) }.map(|task| drop(ManuallyDrop::into_inner(task))))
}
