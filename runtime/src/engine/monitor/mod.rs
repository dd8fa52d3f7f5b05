//! The thread that acts when no caller does: on deaths, failures, deadlines, futures and frees.
//!
//! It runs none of the application's code, so nothing that the application does can block it.

mod logs;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use chipfork_protocol::{Code, Death, Error, Header, Lane, Notice, Order, PlaneFiles, Result};
use chipfork_shm::named;
use rustix::event::{PollFd, PollFlags};

use super::core::{Core, IS_MONITOR};
use super::state::Orders;
use super::time::{after, earlier};
use crate::supervisor::poll::{Received, poll_until, try_receive};
use crate::threads;
use logs::Logs;

/// A flood of log records must not keep deadlines waiting.
const NOTICES_PER_TURN: usize = 256;
/// How far a trace's file may be behind, and so how much is lost if the application is killed.
const MAX_TRACE_LAG: Duration = Duration::from_millis(100);

pub(crate) struct Monitor {
    core: Arc<Core>,
    orders: Arc<Orders>,
    /// Open only so that `inspect` can find them.
    _files: PlaneFiles,
    logs: Logs,
    /// The deaths of a group, until the last has been reported.
    deaths: Vec<Death>,
    /// Why the supervisor gave up.
    failure: Option<Error>,
}

impl Monitor {
    /// The thread ends when the supervisor has, and the last log record has been passed on.
    pub(crate) fn spawn(core: Arc<Core>, files: PlaneFiles) -> Result<JoinHandle<()>> {
        let orders = core.relock().supervisor.orders().cloned().expect("connected at the start");
        let (logs, deaths, failure) = (Logs::new(), Vec::new(), None);
        let monitor = Self { core, orders, _files: files, logs, deaths, failure };
        threads::spawn("chipfork", move || monitor.run())
    }

    fn run(mut self) {
        IS_MONITOR.set(true);
        let panic = catch_panic(|| while self.take_turn() {}).err();
        let forks_blocked = threads::block_forks();
        if panic.is_some() {
            self.orders.connection().kill();
        }
        let death = self.orders.connection().reap();
        // The supervisor has done this, unless it was killed.
        named::remove_family(self.core.plane.get(Header::Family));
        let cause = panic.or(self.failure).or((!self.core.plane.is_closing()).then_some(death));
        drop((self.orders, self._files));
        if let Err(error) = catch_panic(|| end(&self.core, cause)) {
            self.core.relock().end_broken(error);
        }
        drop(forks_blocked);
        self.core.local().waker_threads.flush();
        self.logs.finish();
    }

    /// Does all that is due, and sleeps until more is. Returns false once the supervisor has hung up.
    fn take_turn(&mut self) -> bool {
        let forks_blocked = threads::block_forks();
        self.orders.connection().notifier.clear();
        if !self.receive_notices() {
            return false;
        }
        let due = earlier(self.update_scheduler(), self.core.local().waker_threads.unblock());
        let writable = if self.orders.send() { PollFlags::empty() } else { PollFlags::OUT };
        drop(forks_blocked);
        let connection = self.orders.connection();
        let notices = PollFd::new(&connection.notices, PollFlags::IN | writable);
        poll_until(&mut [notices, PollFd::new(&connection.notifier, PollFlags::IN)], due);
        true
    }

    /// Retires tasks and acts on timers. Returns when to do so again.
    fn update_scheduler(&self) -> Option<Instant> {
        let mut locked = self.core.relock();
        #[cfg(feature = "testing")]
        assert!(!std::mem::take(&mut locked.panics_in_monitor), "a test asked for this panic");
        locked.retire_all();
        let mut start = 0;
        while let Some(worker) = locked.workers.next_late_sender(start) {
            locked.receive_messages(worker);
            start = worker + 1;
        }
        locked.for_each_busy(|scheduler, stream| {
            if scheduler.plane.streams[stream].lane == Lane::MAIN {
                scheduler.receive_messages(scheduler.worker_of(stream));
            }
            if !scheduler.streams.is_corrupt(stream) {
                scheduler.drain_replies(stream);
            }
            while let Some(ended) = scheduler.streams.arm_watch(stream) {
                scheduler.retire_through(ended);
            }
        });
        locked.release_for_futures();
        locked.expire(Instant::now());
        if !locked.waiters.is_empty() {
            locked.wake_futures_of_signals();
        }
        let due = locked.restart_failed_groups(Instant::now());
        let due = earlier(due, locked.advance_pools());
        let due = earlier(due, locked.timers.schedule_monitor());
        let due = earlier(due, locked.tidy_heap());
        let Some(tracer) = locked.trace() else { return due };
        tracer.read_all_stamps();
        let output = tracer.take_batch();
        locked.effects.actions().trace = Some(output);
        earlier(due, after(MAX_TRACE_LAG))
    }

    /// Returns false once the supervisor has hung up.
    fn receive_notices(&mut self) -> bool {
        for _ in 0..NOTICES_PER_TURN {
            match try_receive(&self.orders.connection().notices) {
                Received::Message(notice, _) => self.on_notice(notice),
                Received::Empty => break,
                Received::Malformed => {
                    self.orders.connection().kill();
                    return false;
                }
                Received::Closed => return false,
            }
        }
        true
    }

    fn on_notice(&mut self, notice: Notice) {
        let plane = &self.core.plane;
        match notice {
            Notice::Spawned { worker, pid } => self.core.relock().on_worker_spawned(worker, pid),
            Notice::Ready { worker, chip } => self.core.relock().on_worker_ready(worker, chip),
            Notice::Died { death, last } => {
                self.logs.report_death(&death);
                self.deaths.push(death);
                if last {
                    self.core.relock().on_worker_exit(&std::mem::take(&mut self.deaths));
                }
            }
            Notice::Log { worker, record } => {
                self.logs.forward(plane.layout.worker_id(worker), plane.worker(worker).pid, record);
            }
            Notice::LogsDropped(count) => self.logs.count_dropped(count),
            Notice::Released => {
                let mut locked = self.core.relock();
                locked.supervisor.on_released();
                locked.effects.wake_waiters();
            }
            Notice::Persistent { worker, incarnation, request } => {
                // Unlocking hands what this frees to the reclaimer.
                self.core.relock().reclaim();
                let is_freeing = !self.core.local().reclaimer.wait(Some(Instant::now()));
                let mut locked = self.core.relock();
                let reply = locked.serve_persistent(worker, request, is_freeing);
                locked.order(&Order::Answer { worker, incarnation, reply });
            }
            Notice::Restarted(id) => self.core.relock().on_restarted(id),
            Notice::Failed(error) => drop(self.failure.get_or_insert(error)),
        }
    }
}

/// Ends all tasks, then the trace.
fn end(core: &Core, cause: Option<Error>) {
    let mut locked = core.relock();
    locked.end(cause);
    let tracer = locked.tracer.take();
    drop(locked);
    if let Some(Err(error)) = tracer.map(|tracer| tracer.finish()) {
        let outcomes = &mut core.relock().outcomes;
        let failure = outcomes.root(error);
        outcomes.report(&failure);
    }
}

fn catch_panic(work: impl FnOnce()) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or(payload.downcast_ref::<String>().map(String::as_str));
        let message = format!(
            "the runtime has ended, because its monitor thread panicked: {}",
            text.unwrap_or("(no message)")
        );
        Error::new(Code::Poisoned, message).with(|facts| facts.subject = Some("monitor".into()))
    })
}
