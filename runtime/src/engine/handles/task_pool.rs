//! The handles to a pool and to its tasks, and waiting for those.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use chipfork_protocol::{Arg, Endpoint, Error, Lane, Result, Scope};

use crate::engine::core::{Core, Locked, WaitMode};
use crate::engine::reply::Reply;
use crate::engine::scheduler::Scheduler;
use crate::engine::state::{Awaited, Member, Place, PoolJob, TaskPool};
use crate::engine::time::{has_passed, timed_out};

/// Keeps a pool, which otherwise goes with its last task.
#[derive(Debug)]
pub(crate) struct PoolHandle {
    pub(crate) core: Arc<Core>,
    index: usize,
}

/// The claim to the outcome of a pool's task.
#[derive(Debug)]
pub(crate) struct PoolReceipt {
    core: Arc<Core>,
    pool: usize,
    id: u64,
}

impl Core {
    /// For a pool that a handle keeps.
    fn with_pool<T>(
        &self,
        index: usize,
        work: impl FnOnce(&mut Scheduler, &mut TaskPool) -> T,
    ) -> Result<T> {
        Ok(self.lock()?.with_pool(index, work).expect("kept by its handle"))
    }
}

impl Locked<'_> {
    /// Waits until a pool's task has ended, and advances the pool meanwhile.
    fn await_entry(mut self, index: usize, id: u64, deadline: Option<Instant>) -> Result<Self> {
        // `Some` while it has not ended, with the ring task whose end is worth waking for.
        let look = |scheduler: &mut Scheduler, pool: &mut TaskPool| {
            pool.unfinished(id)?;
            scheduler.advance_pool(pool);
            let last_ahead = pool.ahead.and_then(|it| Some(pool.members[it].sent.back()?.task));
            let entry = pool.unfinished(id)?;
            if let Place::Sent(task) = entry.place {
                return Some(Some(task));
            }
            entry.is_awaited = true;
            Some(last_ahead)
        };
        while let Some(task) = self.with_pool(index, look).flatten() {
            if has_passed(deadline) {
                return Err(timed_out("a pool's task, which goes on"));
            }
            self = self.wait(task, deadline, WaitMode::Eager)?;
        }
        Ok(self)
    }

    /// Waits for the tasks so far of the pool at `index`, as long as `next` names one.
    fn await_entries(
        mut self,
        index: usize,
        deadline: Option<Instant>,
        next: impl Fn(&TaskPool, u64) -> Option<u64>,
    ) -> Result<Self> {
        let last = self.pools.get(index).map_or(0, |pool| pool.submitted());
        while let Some(id) = self.pools.get(index).and_then(|pool| next(pool, last)) {
            self = self.await_entry(index, id, deadline)?;
        }
        Ok(self)
    }

    /// Waits for all pools' tasks so far.
    pub(super) fn await_pools(mut self, deadline: Option<Instant>) -> Result<Self> {
        for index in self.pools.all() {
            self = self.await_entries(index, deadline, oldest)?;
        }
        Ok(self)
    }

    /// Waits for the pools' tasks so far that conflict with `arg`, whose buffer has a handle.
    pub(super) fn await_pooled_conflicts(
        mut self,
        arg: &Arg,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let conflicts = |other: &Arg| other.conflicts_with(arg);
        for index in self.pools.all() {
            if self.buffers.at(arg.buffer.slot).is_referenced_elsewhere() {
                self = self.await_entries(index, deadline, |pool, last| {
                    pool.find(last, |job| job.args.iter().any(conflicts))
                })?;
            }
        }
        Ok(self)
    }
}

impl Scheduler {
    /// For each pool, its last task so far.
    pub(super) fn pool_marks(&mut self) -> Vec<u64> {
        self.pools.all().map(|index| self.pools.get(index).map_or(0, |it| it.submitted())).collect()
    }

    /// For a future: whether the pools' tasks up to `marks` have ended; with an `arg`, only those
    /// that conflict with it.
    pub(super) fn look_at_pools(
        &mut self,
        marks: &[u64],
        arg: Option<&Arg>,
    ) -> ControlFlow<(), Awaited> {
        let look = |scheduler: &mut Self, pool: &mut TaskPool, last: u64| {
            let next = |pool: &TaskPool| match arg {
                Some(arg) => {
                    pool.find(last, |job| job.args.iter().any(|it| it.conflicts_with(arg)))
                }
                None => oldest(pool, last),
            };
            next(pool)?;
            scheduler.advance_pool(pool);
            let id = next(pool)?;
            Some(match pool.entry(id).place {
                Place::Sent(task) if !scheduler.streams.is_retired(task) => Awaited::Task(task),
                ref place => {
                    scheduler.watch_place(place);
                    Awaited::PoolTask(id)
                }
            })
        };
        let may_conflict =
            arg.is_none_or(|it| self.buffers.at(it.buffer.slot).is_referenced_elsewhere());
        let mut pools = marks.iter().enumerate().filter(|_| may_conflict);
        let awaited = pools.find_map(|(index, last)| {
            self.with_pool(index, |scheduler, pool| look(scheduler, pool, *last)).flatten()
        });
        awaited.map_or(Break(()), Continue)
    }
}

fn oldest(pool: &TaskPool, last: u64) -> Option<u64> {
    pool.oldest_unfinished().filter(|id| *id <= last)
}

impl PoolHandle {
    /// A pool of the workers with these numbers, which differ.
    pub(crate) fn new(core: &Arc<Core>, workers: &[usize]) -> Result<Self> {
        let member = |it: &usize| Member::new(*it, core.plane.layout.stream(*it, Lane::MAIN));
        let pool = TaskPool::new(workers.iter().map(member).collect());
        let mut locked = core.lock()?;
        locked.check_open()?;
        Ok(Self { core: core.clone(), index: locked.pools.insert(pool) })
    }

    pub(crate) fn replace_workers_after(&self, tasks: u64) -> Result<()> {
        self.core.with_pool(self.index, |scheduler, pool| {
            if scheduler.settings.scope == Scope::Group {
                return Err(Error::unsupported(
                    "replacing one worker of a group",
                    "under the restart policy `group`, replacing one worker would end the others' tasks",
                ));
            }
            pool.tasks_per_worker = Some(tasks);
            scheduler.advance_pool(pool);
            Ok(())
        })?
    }

    pub(crate) fn submit(&self, job: PoolJob) -> Result<PoolReceipt> {
        let id = self.core.with_pool(self.index, |scheduler, pool| -> Result<u64> {
            scheduler.check_open()?;
            if let Some(failure) = scheduler.pool_refusal(pool) {
                return Err(scheduler.outcomes.show(&failure));
            }
            // All workers reach host memory, so one stands for the rest unless a chip owns the buffer.
            for arg in &job.args {
                for member in &pool.members {
                    let worker = scheduler.plane.layout.worker_id(member.worker);
                    let buffer = scheduler.buffers.check(Endpoint::Worker(worker), arg)?;
                    if buffer.entry().owning_chip().is_none() {
                        break;
                    }
                }
            }
            job.args.iter().for_each(|arg| scheduler.buffers.add_reference(arg.buffer.slot));
            let id = pool.push(job);
            scheduler.advance_pool(pool);
            Ok(id)
        })??;
        Ok(PoolReceipt { core: self.core.clone(), pool: self.index, id })
    }

    /// Cancels every task that has not started, and returns their number.
    pub(crate) fn cancel_all(&self) -> usize {
        let cancel = |scheduler: &mut Scheduler, pool: &mut TaskPool| {
            let mut count = 0;
            while let Some(id) = pool.first_queued() {
                count += usize::from(scheduler.cancel_entry(pool, id));
            }
            // From the back, so that none starts because the one before it was withdrawn.
            let sent: Vec<_> = pool.all_sent().map(|sent| sent.id).collect();
            count + sent.into_iter().rev().filter(|id| scheduler.cancel_entry(pool, *id)).count()
        };
        self.core.with_pool(self.index, cancel).unwrap_or(0)
    }

    /// Waits until all its tasks so far have ended.
    pub(crate) fn wait(&self, deadline: Option<Instant>) -> Result<()> {
        self.core.lock()?.await_entries(self.index, deadline, oldest).map(drop)
    }
}

impl Drop for PoolHandle {
    fn drop(&mut self) {
        let _ = self.core.with_pool(self.index, |_, pool| pool.has_handle = false);
    }
}

impl PoolReceipt {
    /// Waits until it has ended. Its failure does not count as seen.
    pub(crate) fn wait_ready(&self, deadline: Option<Instant>) -> Result<()> {
        self.core.lock()?.await_entry(self.pool, self.id, deadline).map(drop)
    }

    pub(crate) fn wait(&self, deadline: Option<Instant>) -> Result<Reply> {
        let scheduler = &mut *self.core.lock()?.await_entry(self.pool, self.id, deadline)?;
        let entry = scheduler.pools.get(self.pool).expect("kept by its task").entry(self.id);
        entry.was_read = true;
        let Place::Ended(outcome) = &entry.place else { unreachable!("awaited above") };
        outcome.clone().map_err(|failure| scheduler.outcomes.show(&failure))
    }

    /// Whether a wait would return at once. If not, `waker` is woken when it would.
    pub(crate) fn poll_ready(&self, waker: Option<&Waker>) -> Poll<()> {
        // Made before the lock is taken and dropped after it: both run the executor's code.
        let mut waker = waker.cloned();
        let poll = self.core.with_pool(self.pool, |scheduler, pool| {
            pool.unfinished(self.id)?;
            scheduler.advance_pool(pool);
            let entry = pool.unfinished(self.id).filter(|_| !scheduler.lifecycle.is_broken())?;
            if waker.is_some() {
                std::mem::swap(&mut entry.waker, &mut waker);
                if waker.is_none() {
                    scheduler.watch_place(&entry.place);
                }
            }
            Some(Poll::Pending)
        });
        poll.ok().flatten().unwrap_or(Poll::Ready(()))
    }

    /// Whether a worker has started it, and it has not ended.
    pub(crate) fn is_running(&self) -> bool {
        let is_running = self.core.with_pool(self.pool, |scheduler, pool| {
            scheduler.advance_pool(pool);
            let Place::Sent(task) = pool.entry(self.id).place else { return false };
            scheduler.streams.is_late(task)
                || scheduler.plane.streams[task.stream()].claims.has_started(task.number())
        });
        is_running.unwrap_or(false)
    }

    pub(crate) fn cancel(&self) -> bool {
        let cancel = |scheduler: &mut Scheduler, pool: &mut TaskPool| {
            let is_cancelled = scheduler.cancel_entry(pool, self.id);
            if is_cancelled {
                scheduler.advance_pool(pool);
            }
            is_cancelled
        };
        self.core.with_pool(self.pool, cancel).unwrap_or(false)
    }
}

impl Scheduler {
    /// Has the monitor advance the pool when a task that has been sent ends.
    fn watch_place(&mut self, place: &Place) {
        match *place {
            Place::Sent(task) if !self.streams.is_retired(task) => self.watch(task),
            Place::Sent(_) => self.effects.wake_monitor(),
            Place::Queued | Place::Ended(_) => {}
        }
    }
}

impl Drop for PoolReceipt {
    fn drop(&mut self) {
        let _ = self.core.with_pool(self.pool, |scheduler, pool| {
            let Some(entry) = pool.unfinished(self.id) else {
                return scheduler.forget_entry(pool, self.id);
            };
            entry.has_handle = false;
            entry.waker.take().into_iter().for_each(|waker| scheduler.effects.wake(waker));
            scheduler.watch_place(&entry.place);
        });
    }
}
