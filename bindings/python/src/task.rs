//! A handle to any kind of task.

use std::sync::{Mutex, OnceLock, PoisonError, RwLock};
use std::task::Context;
use std::time::Duration;

use chipfork::heap::Parcel;
use chipfork::{GroupTask, Result, Task};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{blocking, duration, exception, invalid};
use crate::heap;
use crate::interrupt::has_raised;
use crate::items::Items;
use crate::plain::read::try_load_plain;
use crate::watcher::Watcher;

pub(crate) enum AnyTask {
    Kernel(Task<Vec<u8>>),
    Plain(Task<()>),
    Transfer(Task<u64>),
    GroupKernel(GroupTask<Vec<u8>>),
    Collective(GroupTask<()>),
}

enum Value {
    Nothing,
    Count(u64),
    Reply(Vec<u8>),
    Replies(Vec<Vec<u8>>),
}

/// Evaluates `$body` with `$task` as whichever task `$inner` holds.
macro_rules! with_task {
    ($inner:expr, $task:ident => $body:expr) => {
        match $inner {
            AnyTask::Kernel($task) => $body,
            AnyTask::Plain($task) => $body,
            AnyTask::Transfer($task) => $body,
            AnyTask::GroupKernel($task) => $body,
            AnyTask::Collective($task) => $body,
        }
    };
}

impl AnyTask {
    fn is_ready(&self) -> bool {
        match self {
            Self::Kernel(task) => task.is_finished(),
            Self::Plain(task) => task.is_finished(),
            Self::Transfer(task) => task.is_finished(),
            Self::GroupKernel(task) => task.is_ready(),
            Self::Collective(task) => task.is_ready(),
        }
    }

    /// Its value, or its error or the wait's. Its failure then counts as seen.
    fn wait(&self, timeout: Duration) -> Result<Value> {
        match self {
            Self::Kernel(task) => task.wait_timeout(timeout).map(Value::Reply),
            Self::Plain(task) => task.wait_timeout(timeout).map(|()| Value::Nothing),
            Self::Transfer(task) => task.wait_timeout(timeout).map(Value::Count),
            Self::GroupKernel(task) => task.wait_timeout(timeout).map(Value::Replies),
            Self::Collective(task) => task.wait_timeout(timeout).map(|_| Value::Nothing),
        }
    }

    /// The outer error is the wait's own, and the inner one the task's.
    fn outcome(&self, timeout: Duration) -> Result<Result<Value>> {
        match self.wait(timeout) {
            Ok(value) => Ok(Ok(value)),
            Err(interruption) if has_raised() => Err(interruption),
            Err(_) => {
                with_task!(self, task => task.wait_ready(Duration::ZERO))?;
                Ok(self.wait(Duration::ZERO))
            }
        }
    }

    /// The items of one `rank` of a group, or else of all its ranks.
    fn items(&self, rank: Option<usize>) -> Result<Items> {
        fn of_group<R>(task: &GroupTask<R>, rank: Option<usize>) -> Result<Items> {
            let ranks = rank.map_or(0..task.size(), |rank| rank..rank + 1);
            let readers = ranks.map(|rank| task.item_bytes(rank)).collect::<Result<_>>()?;
            Ok(Items::new(readers, rank.is_none()))
        }
        let reader = match self {
            Self::Kernel(task) => task.item_bytes(),
            Self::Plain(task) => task.item_bytes(),
            Self::Transfer(task) => task.item_bytes(),
            Self::GroupKernel(task) => return of_group(task, rank),
            Self::Collective(task) => return of_group(task, rank),
        };
        Ok(Items::new(vec![reader], false))
    }

    fn into_ranks(self) -> Vec<Self> {
        match self {
            Self::GroupKernel(task) => task.into_ranks().into_iter().map(Self::Kernel).collect(),
            Self::Collective(task) => task.into_ranks().into_iter().map(Self::Plain).collect(),
            single => vec![single],
        }
    }
}

#[pyclass(frozen, module = "chipfork._native")]
pub(crate) struct TaskHandle {
    /// `None` once it has been split. Lock it only without the GIL, since waiters take the GIL.
    inner: RwLock<Option<AnyTask>>,
    outcome: OnceLock<Result<Value>>,
    /// The heap's blocks that its outcome names, until that has been decoded.
    blocks: Mutex<Vec<Parcel>>,
}

impl From<AnyTask> for TaskHandle {
    fn from(inner: AnyTask) -> Self {
        Self { inner: Some(inner).into(), outcome: OnceLock::new(), blocks: Mutex::default() }
    }
}

/// Submits without the GIL, because that waits while the stream is full.
pub(crate) fn submit<T: Send>(
    py: Python<'_>,
    kind: fn(T) -> AnyTask,
    work: impl FnOnce() -> chipfork::Result<T> + Send,
) -> PyResult<TaskHandle> {
    blocking(py, work).map(|task| kind(task).into())
}

impl TaskHandle {
    fn with_inner<T>(&self, visit: impl FnOnce(&AnyTask) -> T) -> Option<T> {
        self.inner.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(visit)
    }

    fn hold_blocks(&self, value: &Value) {
        let replies = match value {
            Value::Reply(reply) => std::slice::from_ref(reply),
            Value::Replies(replies) => replies,
            _ => &[],
        };
        for parcel in replies.iter().filter_map(|reply| heap::hold(reply)) {
            self.blocks.lock().unwrap_or_else(PoisonError::into_inner).push(parcel);
        }
    }

    /// As [`AnyTask::outcome`], which it keeps.
    fn await_outcome(&self, timeout: Duration) -> Result<&Result<Value>> {
        if self.outcome.get().is_none() {
            let take = |inner: &AnyTask| -> Result<_> {
                let outcome = inner.outcome(timeout)?;
                Ok(self.outcome.get_or_init(|| outcome.inspect(|it| self.hold_blocks(it))))
            };
            self.with_inner(take).transpose()?;
        }
        Ok(self.outcome.get().expect("a task is split only after its outcome is taken"))
    }
}

#[pymethods]
impl TaskHandle {
    /// Returns the reply, the replies, a count, nothing, or the task's error. Raises only the wait's.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let timeout = duration(timeout)?;
        match blocking(py, || self.await_outcome(timeout))? {
            Ok(Value::Nothing) => Ok(py.None()),
            Ok(Value::Count(count)) => count.into_py_any(py),
            Ok(Value::Reply(reply)) => PyBytes::new(py, reply).into_py_any(py),
            Ok(Value::Replies(replies)) => replies.into_py_any(py),
            Err(error) => exception(py, error).map(Bound::unbind),
        }
    }

    /// As `wait`, but returns the task's value, or that of one `rank`, as `try_load_plain` does.
    fn wait_plain<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
        rank: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let timeout = duration(timeout)?;
        let not_plain = || py.NotImplemented().into_bound(py);
        Ok(match (blocking(py, || self.await_outcome(timeout))?, rank) {
            (Ok(Value::Nothing), _) => py.None().into_bound(py),
            (Ok(Value::Count(count)), _) => count.into_bound_py_any(py)?,
            (Ok(Value::Reply(reply)), _) => try_load_plain(py, reply),
            (Ok(Value::Replies(replies)), Some(rank)) => {
                replies.get(rank).map_or_else(not_plain, |reply| try_load_plain(py, reply))
            }
            (Ok(Value::Replies(replies)), None) => {
                let values: Vec<_> = replies.iter().map(|it| try_load_plain(py, it)).collect();
                match values.iter().any(|value| value.is(not_plain())) {
                    true => not_plain(),
                    false => values.into_bound_py_any(py)?,
                }
            }
            (Err(_), _) => not_plain(),
        })
    }

    /// Lets go of its replies' blocks, after which they cannot be decoded again.
    fn release_blocks(&self) {
        self.blocks.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }

    /// Whether `wait` would return at once. It marks no failure as seen.
    fn is_ready(&self, py: Python<'_>) -> bool {
        py.detach(|| self.with_inner(AnyTask::is_ready).unwrap_or(true))
    }

    fn cancel(&self, py: Python<'_>) -> bool {
        py.detach(|| {
            self.with_inner(|inner| with_task!(inner, task => task.cancel())) == Some(true)
        })
    }

    fn stop(&self, py: Python<'_>) {
        py.detach(|| self.with_inner(|inner| with_task!(inner, task => task.stop())));
    }

    /// As `is_ready`. If it is not, `watcher` gets `key` when that may have changed.
    fn watch(&self, py: Python<'_>, watcher: &Watcher, key: u64) -> bool {
        let waker = watcher.waker(key);
        let poll = |inner: &AnyTask| with_task!(inner, task => task.poll_ready(&mut Context::from_waker(&waker)).is_ready());
        py.detach(|| self.with_inner(poll).unwrap_or(true))
    }

    fn items(&self, py: Python<'_>, rank: Option<usize>) -> PyResult<Items> {
        let too_late = || Err(invalid("ask for a task's `items` before its `errors`"));
        blocking(py, || self.with_inner(|inner| inner.items(rank)).unwrap_or_else(too_late))
    }

    /// Makes a group kernel's new handle, which nobody else has, that of one rank.
    fn result_of(&self, py: Python<'_>, rank: usize) -> PyResult<()> {
        blocking(py, || {
            let mut inner = self.inner.write().unwrap_or_else(PoisonError::into_inner);
            *inner = match inner.take() {
                Some(AnyTask::GroupKernel(task)) => Some(AnyTask::Kernel(task.result_of(rank)?)),
                other => other,
            };
            Ok(())
        })
    }

    /// Waits as `wait` does, and returns a handle for each rank. Only the first call gets them.
    fn split(&self, py: Python<'_>) -> PyResult<Vec<Self>> {
        blocking(py, || self.await_outcome(Duration::MAX).map(|_| self.split_now()))
    }

    /// As `split`, without waiting, for a handle that nobody else has. It has no outcome afterwards.
    fn split_now(&self) -> Vec<Self> {
        let inner = self.inner.write().unwrap_or_else(PoisonError::into_inner).take();
        inner.into_iter().flat_map(AnyTask::into_ranks).map(Self::from).collect()
    }
}
