//! Waking the futures that wait for a task to leave its ring, for a signal, or for a ring slot.

use chipfork_protocol::TaskId;

use super::scheduler::Scheduler;
use super::state::Awaited;

impl Scheduler {
    #[inline]
    pub(super) fn has_futures(&self) -> bool {
        !self.waiters.is_empty() || self.permits.has_waiters()
    }

    /// A watched task has left its ring.
    #[inline(never)]
    pub(super) fn wake_futures_of(&mut self, task: TaskId) {
        self.waiters.take_for(Awaited::Task(task)).for_each(|waker| self.effects.wake(waker));
        self.grant_permits(task.stream());
    }

    /// A pool's task has been sent or has ended.
    #[inline]
    pub(super) fn wake_futures_of_pool_task(&mut self, id: u64) {
        if !self.waiters.is_empty() {
            self.waiters.take_for(Awaited::PoolTask(id)).for_each(|waker| self.effects.wake(waker));
        }
    }

    /// Has them all look again, as the waiting threads do.
    #[inline(never)]
    pub(super) fn wake_all_futures(&mut self) {
        self.waiters.take_all().for_each(|waker| self.effects.wake(waker));
        if self.permits.has_waiters() {
            self.streams.all().for_each(|stream| self.grant_permits(stream));
        }
    }

    /// Wakes those whose signal has reached their value, and watches the others' signals again.
    #[inline(never)]
    pub(super) fn wake_futures_of_signals(&mut self) {
        let has_reached = |index, value| self.plane.signal(index).is_some_and(|it| it.watch(value));
        self.waiters.take_for_signals(has_reached).for_each(|waker| self.effects.wake(waker));
    }

    /// Promises a stream's free slots to the futures that queue for one. If the stream will never
    /// take another task, all are let through, to get that error.
    pub(super) fn grant_permits(&mut self, stream: usize) {
        let has_ended = !self.lifecycle.is_open()
            || self.workers[self.worker_of(stream)].final_death().is_some();
        let free = match has_ended {
            true => u64::MAX,
            false => self.plane.layout.ring_slots as u64 - self.streams.backlog(stream),
        };
        self.permits.grant(stream, free, |waker| self.effects.wake(waker));
        if let Some(first) = self.streams.head(stream).filter(|_| self.permits.is_awaited(stream)) {
            self.watch(first);
        }
    }
}
