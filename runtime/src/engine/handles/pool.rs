//! Allocating from a pool that is full only until queued tasks have ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chipfork_protocol::{Backing, BufferEntry, Code, Error, Result, TaskId};
use chipfork_shm::page_size;
use rustc_hash::FxHashMap;

use crate::engine::core::{Core, WaitMode};
use crate::engine::scheduler::Scheduler;
use crate::engine::time::{after, earlier, has_passed};

/// A kernel may be waiting for the allocating thread in a way that we cannot see. So an allocation
/// gives up once no task has ended for this long.
const MAX_STALL: Duration = Duration::from_secs(30);
/// Other threads' frees cause at most this many tries that no wait came before.
const MAX_QUICK_RETRIES: usize = 16;

/// Where a buffer's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pool {
    Arena,
    NamedObjects,
    Chip(usize),
}

impl Pool {
    fn holds(self, entry: &BufferEntry) -> bool {
        match self {
            Self::Arena => entry.backing == Backing::ForkShm && !entry.borrowed,
            Self::NamedObjects => entry.backing == Backing::PosixShm && !entry.borrowed,
            Self::Chip(chip) => entry.owning_chip() == Some(chip),
        }
    }
}

impl Core {
    /// Calls `attempt` again after `OUT_OF_MEMORY`, as long as queued tasks are about to free enough of `pool`.
    pub(crate) fn allocate<T>(
        &self,
        pool: Pool,
        deadline: Option<Instant>,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let mut quick_retries = 0;
        loop {
            let before = self.count_frees(pool)?;
            let error = match attempt() {
                Err(error) if error.code() == Code::OutOfMemory && !is_injected(&error) => error,
                outcome => return outcome,
            };
            self.local().reclaimer.wait(deadline);
            if self.count_frees(pool)? != before && quick_retries < MAX_QUICK_RETRIES {
                quick_retries += 1;
            } else if self.await_free(pool, &error, deadline)? {
                self.local().reclaimer.wait(deadline);
                quick_retries = 0;
            } else if self.count_frees(pool)? == before || quick_retries == MAX_QUICK_RETRIES {
                return Err(error);
            }
        }
    }

    /// As [`Self::allocate`], for a future. That holds up no thread, so it never gives up on a task.
    pub(crate) async fn allocate_async<T, Attempt: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        pool: Pool,
        attempt: impl Fn() -> Attempt,
    ) -> Result<T> {
        let mut quick_retries = 0;
        loop {
            let before = self.count_frees(pool)?;
            let error = match attempt().await {
                Err(error) if error.code() == Code::OutOfMemory && !is_injected(&error) => error,
                outcome => return outcome,
            };
            let holder = self.lock()?.next_to_free(pool, &error);
            self.until_freed().await?;
            if self.count_frees(pool)? != before && quick_retries < MAX_QUICK_RETRIES {
                quick_retries += 1;
            } else {
                self.until_retired(holder.ok_or(error)?).await?;
                self.until_freed().await?;
                quick_retries = 0;
            }
        }
    }

    /// Frees what can be freed now. The result changes whenever memory may have become available.
    fn count_frees(&self, pool: Pool) -> Result<u64> {
        let mut locked = self.lock()?;
        locked.reclaim();
        let mut freed = locked.buffers.freed();
        if pool == Pool::Arena {
            // Any task may have had its parameters there.
            freed += locked.streams.retired().iter().sum::<u64>();
        }
        drop(locked);
        Ok(freed + self.local().reclaimer.completed())
    }

    /// Waits for a task that holds dropped memory of `pool`. Returns false if that cannot help.
    fn await_free(&self, pool: Pool, shortage: &Error, deadline: Option<Instant>) -> Result<bool> {
        let mut locked = self.relock();
        let Some(task) = locked.next_to_free(pool, shortage) else { return Ok(false) };
        let progress = |scheduler: &Scheduler| scheduler.streams.retired().iter().sum::<u64>();
        let (mut seen, mut stalled_at) = (progress(&locked), after(MAX_STALL));
        while !locked.streams.is_retired(task) {
            if has_passed(stalled_at) {
                locked.retire_all();
                if std::mem::replace(&mut seen, progress(&locked)) == seen {
                    return Ok(false);
                }
                stalled_at = after(MAX_STALL);
            } else if has_passed(deadline) {
                return Ok(false);
            } else {
                locked = locked.wait(Some(task), earlier(stalled_at, deadline), WaitMode::Eager)?;
            }
        }
        Ok(true)
    }
}

/// The subject of an `OUT_OF_MEMORY` that a test asked for.
pub(crate) const INJECTED_POOL: &str = "device memory";

fn is_injected(error: &Error) -> bool {
    error.facts().subject.as_deref() == Some(INJECTED_POOL)
}

impl Scheduler {
    /// The task to wait for, if tasks that end by themselves hold enough dropped memory to end `shortage`.
    fn next_to_free(&mut self, pool: Pool, shortage: &Error) -> Option<TaskId> {
        let reachable = self.reachable_tasks();
        let will_end = |task: &TaskId| task.number() <= reachable[task.stream()];
        let (mut holders, mut bytes) = (Vec::new(), 0u64);
        let mut launches = FxHashMap::<_, usize>::default();
        for task in self.streams.tasks_in(self.streams.all()) {
            let Some(extras) = &self.streams[task].extras else { continue };
            if pool == Pool::Arena && !extras.pinned.is_empty() {
                holders.push(task);
            }
            if pool == Pool::Arena && will_end(&task) {
                // A graph has been dropped if only its launches hold it.
                let is_last_launch = extras.graph.as_ref().is_some_and(|plan| {
                    let seen = launches.entry(Arc::as_ptr(plan)).or_default();
                    *seen += 1;
                    *seen == Arc::strong_count(plan)
                });
                holders.extend((is_last_launch || extras.spill.is_some()).then_some(task));
            }
            for slot in extras.pending_frees.clone() {
                let entry = *self.buffers.at(slot).entry();
                if pool.holds(&entry) && self.last_uses(slot).iter().all(will_end) {
                    bytes += entry.len.next_multiple_of(page_size() as u64);
                    holders.push(task);
                }
            }
        }
        let available = match pool {
            // The error has only the largest free block, and a free may join several.
            Pool::Arena => {
                let buffers = self.buffers.entries().filter(|(_, entry)| pool.holds(entry));
                let used = buffers.map(|(_, entry)| entry.len).sum();
                (self.arena.mapping().size() as u64).saturating_sub(used)
            }
            _ => shortage.facts().available.unwrap_or(u64::MAX),
        };
        let can_fit =
            shortage.facts().requested.is_none_or(|len| len <= available.saturating_add(bytes));
        let distance = |task: &TaskId| task.number() - self.streams.retired()[task.stream()];
        holders.into_iter().filter(|_| can_fit).min_by_key(distance)
    }
}
