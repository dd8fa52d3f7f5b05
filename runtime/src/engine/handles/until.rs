//! How a future waits: it looks at the scheduler whenever what it waits for may have happened.

use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::task::{Poll, Waker};

use chipfork_protocol::{Result, TaskId};

use super::receipt::Receipt;
use crate::engine::core::Core;
use crate::engine::job::Job;
use crate::engine::scheduler::Scheduler;
use crate::engine::state::{Awaited, WaiterKey};

/// The result of one look: the future's value, or what it must wait for.
pub(super) type Look<T> = Result<ControlFlow<T, Awaited>>;

/// Takes a future's entry out of the scheduler when it ends or is dropped.
struct Waiter<'a> {
    core: &'a Core,
    key: Option<WaiterKey>,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        // The waker is dropped after the unlock, since that runs the executor's code.
        let _waker = self.key.and_then(|key| self.core.lock().ok()?.waiters.remove(key));
    }
}

impl Core {
    /// Calls `look` under the lock until it has a value or an error.
    pub(super) async fn until<T>(
        &self,
        mut look: impl FnMut(&mut Scheduler) -> Look<T>,
    ) -> Result<T> {
        let mut waiter = Waiter { core: self, key: None };
        poll_fn(|context| {
            // Made before the lock is taken and dropped after it: both run the executor's code.
            let mut waker = Some(context.waker().clone());
            let mut locked = self.lock()?;
            match look(&mut locked)? {
                Break(value) => return Poll::Ready(Ok(value)),
                Continue(awaited) => {
                    locked.check_not_broken()?;
                    locked.add_waiter(&mut waiter.key, awaited, &mut waker);
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Until `task` has left its ring.
    pub(super) async fn until_retired(&self, task: TaskId) -> Result<()> {
        self.until(|scheduler| Ok(scheduler.look_at(task))).await
    }

    /// Until the memory is freed that other threads are freeing now.
    pub(super) async fn until_freed(self: &Arc<Self>) -> Result<()> {
        let mut end = None;
        self.until(|_| {
            let (core, reclaimer) = (Arc::downgrade(self), &self.local().reclaimer);
            let wake =
                move || core.upgrade().iter().for_each(|it| it.relock().effects.wake_waiters());
            let end = *end.get_or_insert_with(|| reclaimer.registered());
            Ok(if reclaimer.has_freed(end, wake) { Break(()) } else { Continue(Awaited::Change) })
        })
        .await
    }

    /// Submits the job that `prepare` gives, as soon as nothing is in its way. It is the runtime's
    /// own, so `sync` does not report its failure.
    pub(super) async fn submit_own<'a>(
        self: &Arc<Self>,
        mut prepare: impl FnMut(&mut Scheduler) -> Look<Job<'a>>,
    ) -> Result<Receipt> {
        let submit = |scheduler: &mut Scheduler| {
            let job = match prepare(scheduler)? {
                Break(job) => job,
                Continue(awaited) => return Ok(Continue(awaited)),
            };
            let Some((task, ticket)) = scheduler.submit_unrecorded(&job)? else {
                let first = scheduler.streams.head(job.stream);
                return Ok(Continue(first.map_or(Awaited::Change, Awaited::Task)));
            };
            scheduler.streams[task].quiet = true;
            Ok(Break((task, ticket)))
        };
        let (task, ticket) = self.until(submit).await?;
        Ok(Receipt::new(self, task, ticket))
    }
}

impl Scheduler {
    /// Whether `task` has left its ring.
    pub(super) fn look_at(&mut self, task: TaskId) -> ControlFlow<(), Awaited> {
        self.retire(task.stream());
        if self.streams.is_retired(task) { Break(()) } else { Continue(Awaited::Task(task)) }
    }

    /// Has `waker` woken for what is `awaited`, and leaves the entry's old waker in its place.
    fn add_waiter(
        &mut self,
        key: &mut Option<WaiterKey>,
        awaited: Awaited,
        waker: &mut Option<Waker>,
    ) {
        let old = key.take_if(|key| key.0 != awaited).and_then(|key| self.waiters.remove(key));
        let is_new = key.is_none();
        let key = *key.get_or_insert_with(|| self.waiters.new_key(awaited));
        *waker = self.waiters.insert(key, waker.take()).or(old);
        match awaited {
            Awaited::Change | Awaited::PoolTask(_) => {}
            Awaited::Task(task) => {
                // The end of a task that answers late is a change.
                if is_new && !self.streams.is_retired(task) {
                    self.watch(task);
                }
                if !self.channels.is_empty() {
                    self.release_held_back(task, false);
                }
            }
            Awaited::Signal(index, value) => {
                if self.plane.signal(index).is_some_and(|signal| signal.watch(value)) {
                    self.wake_futures_of_signals();
                }
            }
        }
    }
}
