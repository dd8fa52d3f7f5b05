//! Pools: one queue for several workers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use chipfork_protocol::{MAX_ARGS, codec};
use serde::de::DeserializeOwned;
use smallvec::SmallVec;

use crate::engine::{PoolHandle, PoolJob, PoolReceipt, after};
use crate::errors::foreign;
use crate::kernel::Packet;
use crate::param::Arguments;
use crate::{Arg, DynamicKernel, Error, Kernel, Result, Runtime, Worker};

impl Runtime {
    /// A pool of `workers`, such as [`Self::hosts`] or [`Self::chips`]. They still take other tasks.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` for no workers, or one that is named twice.
    pub fn pool(&self, workers: impl IntoIterator<Item = impl AsRef<Worker>>) -> Result<Pool> {
        let mut numbers = Vec::new();
        for worker in workers {
            let worker = worker.as_ref();
            if !Arc::ptr_eq(&worker.core, &self.core) {
                return Err(foreign("worker"));
            }
            if numbers.contains(&worker.number) {
                return Err(Error::invalid(format!("{} is named twice in a pool", worker.id())));
            }
            numbers.push(worker.number);
        }
        if numbers.is_empty() {
            return Err(Error::invalid("a pool needs at least one worker"));
        }
        Ok(Pool { handle: Arc::new(PoolHandle::new(&self.core, &numbers)?), retries: 0 })
    }
}

/// One queue, from which a free worker takes the next task. Clones share the queue.
///
/// ```
/// # fn main() -> chipfork::Result<()> {
/// let rt = chipfork::Runtime::builder().hosts(2).start()?;
/// let (pool, square) = (rt.pool(rt.hosts())?, rt.kernel(|x: u64| x * x)?);
/// let tasks: Vec<_> = (0..100).map(|x| pool.submit(&square, (x,))).collect::<Result<_, _>>()?;
/// assert_eq!(tasks[9].wait()?, 81);
/// rt.close()
/// # }
/// ```
///
/// The queue has no limit, so submitting never waits. A worker's death fails only the task that it
/// was running, and does not count towards the [restart budget](crate::RestartPolicy::budget).
///
/// A pool's tasks are ordered among themselves by their buffers, and the application's own reads and
/// writes wait for them. A task that is submitted to a [`Stream`](crate::Stream) does not wait for
/// those that are still in the queue. A pool's tasks are never recorded in a graph, and their items
/// are dropped.
#[derive(Clone, Debug)]
pub struct Pool {
    handle: Arc<PoolHandle>,
    retries: u32,
}

impl Pool {
    /// The same pool, running each task up to `retries` more times if its worker dies under it. A
    /// kernel's own error is never retried.
    #[must_use]
    pub fn with_retries(&self, retries: u32) -> Self {
        Self { retries, ..self.clone() }
    }

    /// Has each worker exit and be replaced once it has run so many of the pool's `tasks`.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` for 0; `NOT_SUPPORTED` under [`RestartPolicy::group`](crate::RestartPolicy::group).
    pub fn replace_workers_after(&self, tasks: u64) -> Result<()> {
        if tasks == 0 {
            return Err(Error::invalid(
                "a worker must run at least one task before it is replaced",
            ));
        }
        self.handle.replace_workers_after(tasks)
    }

    /// Queues `kernel` with a tuple of `arguments`. Any worker's [`State`](crate::State) stands for
    /// that of the worker which runs it.
    ///
    /// # Errors
    /// As [a submit](crate::Stream#errors), unless all the pool's workers may use each buffer so; and
    /// `WORKER_DIED` if it has none left. The other refusals come from the task.
    pub fn submit<P, R: DeserializeOwned>(
        &self,
        kernel: &Kernel<P, R>,
        arguments: impl Arguments<P>,
    ) -> Result<PoolTask<R>> {
        let mut packet = Packet::new();
        arguments.pack(&mut packet)?;
        if packet.state.is_some_and(|state| state.token != self.handle.core.token) {
            return Err(foreign("state"));
        }
        if !packet.inputs.is_empty() {
            return Err(Error::invalid("a pool's task is never recorded, so it takes no input"));
        }
        let takes_state = packet.state.is_some();
        let receipt = self.push(kernel.dynamic(), &packet.args, &packet.payload, takes_state)?;
        Ok(PoolTask { receipt, decode: codec::decode })
    }

    /// Queues `kernel` with any buffer arguments and parameter bytes. The task's value is its reply.
    ///
    /// # Errors
    /// As [`Self::submit`].
    pub fn submit_dynamic(
        &self,
        kernel: &DynamicKernel,
        args: &[Arg],
        parameters: &[u8],
    ) -> Result<PoolTask<Vec<u8>>> {
        let receipt = self.push(*kernel, args, parameters, false)?;
        Ok(PoolTask { receipt, decode: |reply| Ok(reply.into()) })
    }

    fn push(
        &self,
        kernel: DynamicKernel,
        args: &[Arg],
        payload: &[u8],
        takes_state: bool,
    ) -> Result<PoolReceipt> {
        kernel.check_runtime(&self.handle.core)?;
        codec::check_size(payload.len())?;
        if args.len() > MAX_ARGS {
            return Err(Error::limit("buffer arguments", args.len() as u64, MAX_ARGS as u64));
        }
        let (args, payload) = (SmallVec::from_slice(args), SmallVec::from_slice(payload));
        let (kernel, retries) = (kernel.index, self.retries);
        self.handle.submit(PoolJob { kernel, args, payload, takes_state, retries })
    }

    /// Fails every task that has not started with `CANCELLED`, and returns their number.
    pub fn cancel_queued(&self) -> usize {
        self.handle.cancel_all()
    }

    /// Waits until all its tasks so far have ended, well or not, for at most `timeout`.
    ///
    /// # Errors
    /// `DEADLINE_EXCEEDED` after `timeout`. The tasks then go on.
    pub fn wait_idle(&self, timeout: Duration) -> Result<()> {
        self.handle.wait(after(timeout))
    }
}

/// As a [`Task`](crate::Task), for a [`Pool`]. Dropping it leaves the task in the queue.
#[derive(Debug)]
pub struct PoolTask<R> {
    receipt: PoolReceipt,
    decode: fn(&[u8]) -> Result<R>,
}

impl<R> PoolTask<R> {
    /// Waits for its value or its error.
    ///
    /// # Errors
    /// A [task's](crate::Task#errors).
    pub fn wait(&self) -> Result<R> {
        (self.decode)(&self.receipt.wait(None)?.bytes())
    }

    /// As [`Self::wait`], for at most `timeout`. The task then goes on.
    ///
    /// # Errors
    /// As [`Task::wait_timeout`](crate::Task::wait_timeout).
    pub fn wait_timeout(&self, timeout: Duration) -> Result<R> {
        (self.decode)(&self.receipt.wait(after(timeout))?.bytes())
    }

    /// As [`Task::wait_ready`](crate::Task::wait_ready).
    ///
    /// # Errors
    /// Only the wait's own.
    pub fn wait_ready(&self, timeout: Duration) -> Result<()> {
        self.receipt.wait_ready(after(timeout))
    }

    /// As [`Task::poll_ready`](crate::Task::poll_ready).
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        self.receipt.poll_ready(Some(context.waker()))
    }

    /// Whether waiting would return at once.
    pub fn is_finished(&self) -> bool {
        self.receipt.poll_ready(None).is_ready()
    }

    /// Whether a worker has started it, and it has not ended.
    #[doc(hidden)]
    pub fn is_running(&self) -> bool {
        self.receipt.is_running()
    }

    /// Fails it with `CANCELLED`, unless it has started or ended. Returns whether it did.
    pub fn cancel(&self) -> bool {
        self.receipt.cancel()
    }
}

impl<R> Future for PoolTask<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        self.poll_ready(context).map(|()| self.wait())
    }
}
