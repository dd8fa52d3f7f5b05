//! Waiting for all work, and closing.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use chipfork_protocol::{Code, Error, Header, Order, Result, TaskId};

use crate::engine::core::{Core, Locked, WaitMode};
use crate::engine::state::Awaited;
use crate::engine::time::{after, earlier, has_passed, timed_out};
use crate::interrupt;

/// The least that idle workers get to drop their state and exit.
const EXIT_GRACE: Duration = Duration::from_secs(2);
/// Stands in for a grace without end, which cannot be added to a time.
const LONGEST_GRACE: Duration = Duration::from_secs(1 << 30);
/// How much longer the supervisor gets before it is taken for hung.
const SUPERVISOR_GRACE: Duration = Duration::from_secs(2);

impl Core {
    /// Waits for all tasks and frees so far, and returns the first failure that nobody has seen.
    pub(crate) fn sync(&self, deadline: Option<Instant>) -> Result<()> {
        let mut locked = self.lock()?.await_pools(deadline)?;
        let tasks: Vec<_> =
            locked.streams.all().map(|stream| locked.streams.last(stream)).collect();
        locked = locked.await_retired(tasks.iter().copied(), deadline)?;
        let late = locked.streams.late_in(locked.streams.all());
        for task in late.into_iter().filter(|task| *task <= tasks[task.stream()]) {
            while locked.streams.is_late(task) {
                if has_passed(deadline) {
                    return Err(timed_out(locked.describe(task)));
                }
                locked = locked.wait(Some(task), deadline, WaitMode::Eager)?;
            }
        }
        for worker in locked.workers.all() {
            while let Some(task) = locked.send_service_requests_to(worker) {
                locked = locked.await_retired([task], deadline)?;
            }
            let last_request = locked.streams.last(locked.service_stream(worker));
            locked = locked.await_retired([last_request], deadline)?;
        }
        let releases = locked.supervisor.releases_ordered();
        while !locked.supervisor.has_released(releases) {
            if has_passed(deadline) {
                return Err(timed_out("the supervisor"));
            }
            locked = locked.wait(None, deadline, WaitMode::Eager)?;
        }
        drop(locked);
        if !self.local().reclaimer.wait(deadline) {
            return Err(timed_out("memory to be freed"));
        }
        let mut locked = self.relock();
        locked.outcomes.take_unseen().map_or_else(|| locked.check_open(), Err)
    }

    /// As [`Self::sync`], in the same steps.
    pub(crate) async fn sync_async(self: &Arc<Self>) -> Result<()> {
        let marks = self.lock()?.pool_marks();
        self.until(|scheduler| Ok(scheduler.look_at_pools(&marks, None))).await?;
        let tasks: Vec<_> =
            self.lock().map(|it| it.streams.all().map(|s| it.streams.last(s)).collect())?;
        for &task in &tasks {
            self.until_retired(task).await?;
        }
        let late = self.lock().map(|it| it.streams.late_in(it.streams.all()))?;
        for task in late.into_iter().filter(|task| *task <= tasks[task.stream()]) {
            let is_late = Continue(Awaited::Task(task));
            self.until(|it| Ok(if it.streams.is_late(task) { is_late } else { Break(()) })).await?;
        }
        for worker in 0..self.plane.layout.workers() {
            let last_request = self.until(|scheduler| {
                let sent = scheduler.look_at_requests(worker);
                Ok(sent.map_break(|()| scheduler.streams.last(scheduler.service_stream(worker))))
            });
            self.until_retired(last_request.await?).await?;
        }
        let releases = self.lock()?.supervisor.releases_ordered();
        self.until(|scheduler| match scheduler.supervisor.has_released(releases) {
            true => Ok(Break(())),
            false => Ok(Continue(Awaited::Change)),
        })
        .await?;
        self.until_freed().await?;
        let mut locked = self.lock()?;
        locked.outcomes.take_unseen().map_or_else(|| locked.check_open(), Err)
    }

    /// Gives tasks `grace` to finish, ends the rest, and tells all processes to exit. Returns the
    /// time by which they should have.
    pub(crate) fn begin_closing(&self, grace: Duration) -> Result<Option<Instant>> {
        let (locked, deadline) = (self.lock()?, after(grace));
        // A runtime that is closing sends no more tasks, so those in pools' queues go first.
        let _ = interrupt::suspended(|| locked.await_pools(deadline).map(drop));
        let mut locked = self.relock();
        if !locked.lifecycle.is_open() {
            return Ok(None);
        }
        locked.lifecycle.begin_closing();
        locked.effects.wake_waiters();
        let mut locked = locked.drain(deadline);
        let root = locked.outcomes.root(Error::new(Code::Closed, ""));
        let mut tasks = locked.streams.late_in(locked.streams.all());
        tasks.extend(locked.streams.tasks_in(locked.streams.all()));
        let why = format!("the runtime was closed, and it had not finished within {grace:?}");
        // From the back: no task may run because the one before it was withdrawn.
        locked.stop(tasks.iter().rev().copied(), &root, &why);
        let exit_grace = if tasks.is_empty() {
            let left = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            left.unwrap_or(LONGEST_GRACE).clamp(EXIT_GRACE, LONGEST_GRACE)
        } else {
            locked.settings.stop_grace.min(EXIT_GRACE)
        };
        self.plane.set(Header::Closing, 1);
        self.plane.streams.iter().for_each(|stream| stream.ring_bell().wake_all());
        locked.order(&Order::Close(exit_grace));
        Ok(after(exit_grace + SUPERVISOR_GRACE))
    }

    /// Waits until all processes are gone. At `deadline` the supervisor is killed, and with it the rest.
    pub(crate) fn await_processes(&self, mut deadline: Option<Instant>) {
        let mut locked = self.relock();
        while let Some(orders) = locked.supervisor.orders() {
            if has_passed(deadline) {
                orders.connection().kill();
                deadline = None;
            }
            locked = locked.wait_uninterrupted(None, deadline, WaitMode::Eager);
        }
    }

    /// Once the monitor has ended: ends the other threads, and returns the first failure that nobody has seen.
    pub(crate) fn finish_closing(&self) -> Result<()> {
        let local = self.local();
        local.reclaimer.wait(None);
        local.free_thread.stop();
        local.waker_threads.stop();
        self.relock().outcomes.take_unseen().map_or(Ok(()), Err)
    }
}

impl Locked<'_> {
    fn drain(mut self, deadline: Option<Instant>) -> Self {
        /// Any stream may come to a wait that nothing satisfies while another is being waited for.
        const CHECK_INTERVAL: Duration = Duration::from_millis(20);
        loop {
            self.retire_all();
            self.stop_unsatisfiable_waits();
            self.stop_unread_streams();
            let busy = self.streams.all().find(|stream| self.streams.backlog(*stream) > 0);
            let is_open = |task: &TaskId| self.streams[*task].state.is_open();
            let late = || self.streams.late_in(self.streams.all()).into_iter().find(is_open);
            let last = busy.map(|stream| self.streams.last(stream)).or_else(late);
            if last.is_none() || has_passed(deadline) || self.lifecycle.has_ended() {
                return self;
            }
            self = self.wait_uninterrupted(
                last,
                earlier(after(CHECK_INTERVAL), deadline),
                WaitMode::Eager,
            );
        }
    }
}
