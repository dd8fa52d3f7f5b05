//! Handles to submitted work.

use std::ops::Deref;
use std::pin::Pin;
use std::slice;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use chipfork_protocol::codec;
use serde::de::DeserializeOwned;

use super::items::Items;
use crate::engine::{Receipt, Reply, after};
use crate::{Error, Result};

type Decode<R> = fn(&[u8]) -> Result<R>;

fn as_bytes(reply: &[u8]) -> Result<Vec<u8>> {
    Ok(reply.into())
}

/// A task that ends exactly once, with an `R` or an error. Any executor can await it.
///
/// Dropping it leaves the task running. A failure that nobody has seen comes out of the next
/// [`Runtime::sync`](crate::Runtime::sync) or [`Runtime::close`](crate::Runtime::close).
///
/// # Errors
/// Any task can fail, and what it should have written is then invalid:
///
/// | Code | When |
/// |---|---|
/// | `KERNEL_FAILED` | Its kernel returned an error or panicked. An [`Error`](crate::Error) keeps its own code |
/// | `UPSTREAM_FAILED` | It would read what is invalid, or another rank of its group failed |
/// | `WORKER_DIED` | Its worker died before it had ended |
/// | `DEADLINE_EXCEEDED`, `CANCELLED`, `CLOSED` | It was ended from outside |
/// | `DISPATCH_FAILED`, `NOT_SUPPORTED` | The chip's driver refused it, or the chip cannot do it |
/// | `INVALID_ARGUMENT` | Its parameters or result cannot be decoded, or it was only recorded |
///
/// Its worker can also refuse it, with the errors of [a submit](crate::Stream#errors).
#[derive(Debug)]
pub struct Task<R> {
    receipt: Receipt,
    decode: Decode<R>,
}

impl<R> Task<R> {
    #[inline]
    pub(crate) fn new(receipt: Receipt) -> Self
    where
        R: DeserializeOwned,
    {
        Self { receipt, decode: codec::decode }
    }

    pub(crate) fn raw(self) -> Task<Vec<u8>> {
        Task { receipt: self.receipt, decode: as_bytes }
    }

    /// Waits for its value or its error.
    ///
    /// # Errors
    /// The [task's](Task#errors).
    #[inline]
    pub fn wait(mut self) -> Result<R> {
        let mut reply = Reply::default();
        self.receipt.take(&mut reply)?;
        (self.decode)(&reply.bytes())
    }

    /// As [`Self::wait`], for at most `timeout`. The task then goes on, and can be waited for again.
    ///
    /// # Errors
    /// Also `DEADLINE_EXCEEDED` after `timeout`. Unlike a task's own, it has no
    /// [`task`](crate::Facts::task).
    pub fn wait_timeout(&self, timeout: Duration) -> Result<R> {
        (self.decode)(&Receipt::wait(self.receipts(), after(timeout))?[0].bytes())
    }

    /// Whether waiting would return at once.
    pub fn is_finished(&self) -> bool {
        Receipt::is_ready(self.receipts())
    }

    /// Waits until it has ended, for at most `timeout`, without reading its outcome. A failure still
    /// counts as unseen afterwards.
    ///
    /// # Errors
    /// Only the wait's own: `DEADLINE_EXCEEDED` after `timeout`, or those of [any call](crate::Runtime#errors).
    pub fn wait_ready(&self, timeout: Duration) -> Result<()> {
        Receipt::wait_ready(self.receipts(), after(timeout))
    }

    /// As [`Self::wait_ready`], for an executor. Only the waker of the last call is woken.
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        Receipt::poll_ready(self.receipts(), context.waker())
    }

    /// The items that its kernel [emits](crate::Context::emit), as they come. They outlive this handle.
    ///
    /// Until they are asked for, waiting for the task lets its kernel go on, and keeps 256 MiB of
    /// them. Dropping a task whose items were never asked for tells its kernel to stop.
    pub fn items<T: DeserializeOwned>(&self) -> Items<T> {
        Items::new(self.receipt.reader(), codec::decode)
    }

    /// As [`Self::items`], in the dynamic form.
    pub fn item_bytes(&self) -> Items<Vec<u8>> {
        Items::new(self.receipt.reader(), as_bytes)
    }

    fn receipts(&self) -> &[Receipt] {
        slice::from_ref(&self.receipt)
    }

    /// Fails it with `CANCELLED`, unless it has started or ended. Returns whether it did.
    ///
    /// What it would have written is invalid, as after any failure.
    pub fn cancel(&self) -> bool {
        Receipt::cancel(self.receipts())
    }

    /// Ends it with `CANCELLED`, whether or not it has started, unless it succeeds first. This does
    /// not wait.
    ///
    /// A running kernel sees [`Context::should_stop`](crate::Context::should_stop), and its worker is
    /// replaced if it goes on for [`Builder::stop_grace`](crate::Builder::stop_grace). The task fails
    /// once it has really stopped, and `sync` and `close` do not report that. For one rank of a
    /// group task, the others are told as after any failure.
    pub fn stop(&self) {
        Receipt::stop(self.receipts());
    }
}

impl<R> Future for Task<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        self.poll_ready(context).map(|()| self.wait_timeout(Duration::MAX))
    }
}

/// One [`Task`] for each rank of a [`Group`](crate::Group). Awaiting it is as [`Self::wait`].
#[derive(Debug)]
pub struct GroupTask<R> {
    ranks: Ranks,
    decode: Decode<R>,
}

/// Dropped together, which is quicker than one by one.
#[derive(Debug)]
struct Ranks(Vec<Receipt>);

impl Ranks {
    fn into_vec(mut self) -> Vec<Receipt> {
        std::mem::take(&mut self.0)
    }
}

impl Deref for Ranks {
    type Target = [Receipt];

    fn deref(&self) -> &[Receipt] {
        &self.0
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        Receipt::abandon_all(&mut self.0);
    }
}

impl<R> GroupTask<R> {
    pub(crate) fn new(ranks: Vec<Receipt>) -> Self
    where
        R: DeserializeOwned,
    {
        Self { ranks: Ranks(ranks), decode: codec::decode }
    }

    pub(crate) fn raw(self) -> GroupTask<Vec<u8>> {
        GroupTask { ranks: self.ranks, decode: as_bytes }
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Result<Vec<R>> {
        Receipt::wait(&self.ranks, deadline)?
            .iter()
            .map(|reply| (self.decode)(&reply.bytes()))
            .collect()
    }

    /// Waits for every rank's value, or returns the first error at once, while other ranks may run on.
    ///
    /// # Errors
    /// That of the [rank](Task#errors) whose failure caused the others'.
    pub fn wait(&self) -> Result<Vec<R>> {
        self.wait_until(None)
    }

    /// As [`Self::wait`], for at most `timeout`. The ranks then go on.
    ///
    /// # Errors
    /// As [`Task::wait_timeout`].
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Vec<R>> {
        self.wait_until(after(timeout))
    }

    /// Waits for one rank alone, for at most `timeout`, and returns its own value or error.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if there is no such rank; else as [`Task::wait_timeout`].
    pub fn wait_rank(&self, rank: usize, timeout: Duration) -> Result<R> {
        let replies = Receipt::wait(slice::from_ref(self.rank(rank)?), after(timeout))?;
        (self.decode)(&replies[0].bytes())
    }

    /// Whether every rank has ended.
    pub fn is_finished(&self) -> bool {
        self.ranks.chunks(1).all(Receipt::is_ready)
    }

    /// Whether [`Self::wait`] would return at once: every rank has ended, or one has failed.
    pub fn is_ready(&self) -> bool {
        Receipt::is_ready(&self.ranks)
    }

    /// As [`Task::wait_ready`], until [`Self::is_ready`].
    ///
    /// # Errors
    /// As [`Task::wait_ready`].
    pub fn wait_ready(&self, timeout: Duration) -> Result<()> {
        Receipt::wait_ready(&self.ranks, after(timeout))
    }

    /// As [`Task::poll_ready`], until [`Self::is_ready`].
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        Receipt::poll_ready(&self.ranks, context.waker())
    }

    /// Cancels the ranks that have not started. Returns whether that was all of them.
    ///
    /// A graph's launch is cancelled only if none has started.
    pub fn cancel(&self) -> bool {
        Receipt::cancel(&self.ranks)
    }

    /// As [`Task::stop`], for all ranks. A graph's launch still succeeds on all its streams or on none.
    pub fn stop(&self) {
        Receipt::stop(&self.ranks);
    }

    /// The number of its ranks.
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// As [`Task::items`], for one rank.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if there is no such rank.
    pub fn items<T: DeserializeOwned>(&self, rank: usize) -> Result<Items<T>> {
        Ok(Items::new(self.rank(rank)?.reader(), codec::decode))
    }

    /// As [`Self::items`], in the dynamic form.
    ///
    /// # Errors
    /// As [`Self::items`].
    pub fn item_bytes(&self, rank: usize) -> Result<Items<Vec<u8>>> {
        Ok(Items::new(self.rank(rank)?.reader(), as_bytes))
    }

    /// One rank's task, which ends without waiting for the slowest. The other ranks go on, and their
    /// values and items are dropped. Their failures come out of [`Runtime::sync`](crate::Runtime::sync)
    /// or the close, unless they made this rank fail.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if there is no such rank.
    pub fn result_of(mut self, rank: usize) -> Result<Task<R>> {
        self.rank(rank)?;
        let receipt = self.ranks.0.swap_remove(rank);
        self.ranks.into_vec().into_iter().for_each(Receipt::detach);
        Ok(Task { receipt, decode: self.decode })
    }

    fn rank(&self, rank: usize) -> Result<&Receipt> {
        let count = self.ranks.len();
        self.ranks
            .get(rank)
            .ok_or_else(|| Error::invalid(format!("there is no rank {rank} in a group of {count}")))
    }

    /// Each rank's own task, for its own value or error.
    pub fn into_ranks(self) -> Vec<Task<R>> {
        self.ranks
            .into_vec()
            .into_iter()
            .map(|receipt| Task { receipt, decode: self.decode })
            .collect()
    }
}

impl<R> Future for GroupTask<R> {
    type Output = Result<Vec<R>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Vec<R>>> {
        self.poll_ready(context).map(|()| self.wait())
    }
}
