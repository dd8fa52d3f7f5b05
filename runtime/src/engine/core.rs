//! The scheduler's lock: taking it, waiting without it, and doing what was put off while it was held.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use chipfork_protocol::{Code, Error, Plane, Poller, Result, TaskId, trace_clock};
use chipfork_shm::heap::Heap;
use chipfork_shm::{Arena, Doorbell, ForkGuard, sleep_until, wait_until};

use super::background::Background;
use super::effects::Actions;
use super::host_limit::HostLimit;
use super::reclaimer::Reclaimer;
use super::scheduler::{Scheduler, Settings};
use super::state::Orders;
use super::time::{earlier, has_passed, timed_out};
use super::trace::TraceFile;
use crate::interrupt;
use crate::supervisor::Connection;

thread_local! {
    /// Whether this is a monitor thread, which nothing may hold up.
    pub(super) static IS_MONITOR: Cell<bool> = const { Cell::new(false) };
}

/// What all of a runtime's handles share.
pub(crate) struct Core {
    /// Tells this runtime's kernels from another's.
    pub(crate) token: u64,
    guard: ForkGuard,
    /// Not mapped in a forked copy: check [`Self::check_process`] before reading it without the lock.
    pub(crate) plane: Arc<Plane>,
    pub(crate) arena: Arc<Arena>,
    pub(super) host_limit: HostLimit,
    /// Boxed, so that a forked copy can leak it.
    local: Option<Box<Local>>,
    /// Counts the changes that a waiter may be waiting for and no timeline shows: failures, deaths, views.
    changes: AtomicU64,
    bell: Doorbell,
}

/// The parts of a [`Core`] that only the process which made it may use or drop.
pub(super) struct Local {
    scheduler: Mutex<Scheduler>,
    pub(super) reclaimer: Arc<Reclaimer>,
    pub(super) free_thread: Background,
    pub(super) waker_threads: Background,
}

#[cold]
fn forked_copy() -> Error {
    let why =
        "the runtime belongs to the process that this one was forked from; start another here";
    Error::new(Code::Closed, why)
}

impl Core {
    pub(crate) fn new(
        token: u64,
        plane: Plane,
        arena: Arc<Arena>,
        connection: Arc<Connection>,
        settings: Settings,
        trace: Option<TraceFile>,
        host_limit: HostLimit,
    ) -> Result<Self> {
        let guard = ForkGuard::new().map_err(|cause| Error::system("map a page", cause))?;
        let (plane, orders) = (Arc::new(plane), Arc::new(Orders::new(connection)));
        let local = Local {
            scheduler: Scheduler::new(plane.clone(), arena.clone(), orders, settings, trace).into(),
            reclaimer: Arc::default(),
            free_thread: Background::new("chipfork-free"),
            waker_threads: Background::new("chipfork-wake"),
        };
        let (changes, bell) = Default::default();
        Ok(Self {
            token,
            guard,
            plane,
            arena,
            host_limit,
            local: Some(Box::new(local)),
            changes,
            bell,
        })
    }

    /// Gives a new runtime its heap, if it has one.
    pub(crate) fn with_heap(self, heap: Option<Arc<Heap>>) -> Self {
        self.relock().heap = heap;
        self
    }

    pub(crate) fn heap(&self) -> Option<Arc<Heap>> {
        self.lock().ok()?.heap.clone()
    }

    /// Refuses a forked copy of the application.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.guard.is_original() { Ok(()) } else { Err(forked_copy()) }
    }

    /// For callers that know that this is the original process.
    #[inline]
    pub(super) fn local(&self) -> &Local {
        self.local.as_ref().expect("present until the drop")
    }

    #[inline]
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.check_process()?;
        Ok(self.relock())
    }

    /// For callers that know that this is the original process.
    #[inline]
    pub(super) fn relock(&self) -> Locked<'_> {
        // None of the application's code runs under this lock, so only a bug of ours can poison it.
        let scheduler = self.local().scheduler.lock().unwrap_or_else(PoisonError::into_inner);
        Locked { scheduler, after: AfterUnlock { core: self, actions: ManuallyDrop::new(None) } }
    }

    #[cold]
    fn perform(&self, actions: Actions) {
        let Actions { waiters, mut wakes_monitor, orders, trace, garbage, large_garbage, wakers } =
            actions;
        let (local, is_monitor) = (self.local(), IS_MONITOR.get());
        if let Some(streams) = waiters {
            self.bell.ring(0);
            self.plane.comms.iter().for_each(|comm| comm.bell().ring(1));
            streams
                .into_iter()
                .for_each(|stream| self.plane.streams[stream].timeline.bell().wake_all());
        }
        if let Some(orders) = orders {
            // The monitor sends the rest, when the socket has room.
            wakes_monitor |= !orders.send();
            if wakes_monitor {
                orders.connection().notifier.notify();
            }
        }
        trace.inspect(|output| output.write());
        if let Some(garbage) = large_garbage {
            local.free_thread.run(|| drop(garbage));
        }
        drop(garbage);
        for waker in wakers {
            // A waker whose executor is gone may panic, and must not take a bystander with it.
            let wake = || drop(std::panic::catch_unwind(|| waker.wake()));
            if is_monitor { local.waker_threads.run(wake) } else { wake() }
        }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        // A fork copies destructors too, and these would clear and unlink the original's buffers.
        if !self.guard.is_original() {
            std::mem::forget(self.local.take());
        }
    }
}

impl std::fmt::Debug for Core {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "runtime {}", self.token)
    }
}

/// The scheduler, locked.
pub(super) struct Locked<'a> {
    scheduler: MutexGuard<'a, Scheduler>,
    /// Declared after the guard, and so dropped after it.
    after: AfterUnlock<'a>,
}

struct AfterUnlock<'a> {
    core: &'a Core,
    /// Emptied by hand, so that an unlock with nothing to do costs one test.
    actions: ManuallyDrop<Option<Box<Actions>>>,
}

impl Drop for AfterUnlock<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.actions.is_some() {
            self.actions.take().into_iter().for_each(|actions| self.core.perform(*actions));
        }
    }
}

/// How a thread waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WaitMode {
    /// It spins, yields, and polls for the runtime's `spin`, before it sleeps.
    Eager,
    /// It leaves its core at once.
    Sleep,
    /// As `Eager`, and it also wakes when the task's worker sends a message.
    Items,
}

impl<'a> Locked<'a> {
    pub(super) fn core(&self) -> &'a Core {
        self.after.core
    }

    /// Unlocks until `task` has finished, something else has changed, `deadline` has come, or the
    /// thread's interrupt check says to stop.
    #[inline(always)]
    pub(super) fn wait(
        mut self,
        task: Option<TaskId>,
        deadline: Option<Instant>,
        mode: WaitMode,
    ) -> Result<Self> {
        self.check_not_broken()?;
        if let Some(task) = task.filter(|_| !self.channels.is_empty()) {
            self.release_held_back(task, deadline.is_none() && mode == WaitMode::Eager);
        }
        if let Some(task) = task.filter(|_| mode == WaitMode::Eager) {
            self.streams.note_wait(task.stream());
        }
        let (core, due) = (self.core(), interrupt::due());
        if due.is_none() && self.tracer.is_none() {
            return Ok(self.wait_uninterrupted(task, deadline, mode));
        }
        let traced = self.tracer.is_some().then(|| (self.describe_wait(task), trace_clock()));
        let mut locked = self.wait_uninterrupted(task, earlier(due, deadline), mode);
        if let Some(((name, since), tracer)) = traced.zip(locked.trace()) {
            tracer.record_thread_slice("wait", &name, since);
        }
        if !has_passed(due) {
            return Ok(locked);
        }
        drop(locked);
        interrupt::poll().and_then(|()| core.lock())
    }

    /// As [`Self::wait`], without the interrupt check.
    pub(super) fn wait_uninterrupted(
        mut self,
        task: Option<TaskId>,
        deadline: Option<Instant>,
        mode: WaitMode,
    ) -> Self {
        let core = self.core();
        let task = task.filter(|task| !self.streams.is_corrupt(task.stream()));
        let is_late = task.is_some_and(|task| self.streams.is_late(task));
        if let Some(task) = task.filter(|_| is_late && mode == WaitMode::Items) {
            self.streams.note_late_reader(task.stream());
        }
        let seen = core.changes.load(Ordering::Relaxed);
        let has_changed = || core.changes.load(Ordering::Relaxed) != seen;
        let items_of =
            task.filter(|_| mode == WaitMode::Items).map(|it| self.worker_of(it.stream()));
        let received =
            items_of.map_or(0, |worker| core.plane.channels[worker].pipe.read_position());
        drop(self);
        let Some(task) = task.filter(|_| !is_late || mode == WaitMode::Items) else {
            wait_until(&core.bell, 0, deadline, has_changed);
            return core.relock();
        };
        let timeline = &core.plane.streams[task.stream()].timeline;
        let is_over = || timeline.reached(task.number()) || has_changed();
        match mode {
            WaitMode::Eager => core.plane.wait_until(
                Poller::Application,
                (timeline.bell(), task.number()),
                deadline,
                is_over,
            ),
            WaitMode::Sleep => sleep_until(timeline.bell(), task.number(), deadline, is_over),
            WaitMode::Items => {
                let pipe = &core.plane.channels[core.plane.streams[task.stream()].worker].pipe;
                core.plane.wait_until(Poller::Application, (timeline.bell(), 0), deadline, || {
                    pipe.position() != received || if is_late { has_changed() } else { is_over() }
                })
            }
        };
        let mut locked = core.relock();
        locked.retire_through(task);
        locked
    }

    /// Waits until all of `tasks` have left their rings.
    pub(super) fn await_retired(
        mut self,
        tasks: impl IntoIterator<Item = TaskId>,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        for task in tasks {
            self.retire(task.stream());
            while !self.streams.is_retired(task) {
                if has_passed(deadline) {
                    return Err(timed_out(self.describe(task)));
                }
                self = self.wait(Some(task), deadline, WaitMode::Eager)?;
            }
        }
        Ok(self)
    }

    #[cold]
    fn describe_wait(&self, task: Option<TaskId>) -> String {
        let Some(task) = task.filter(|task| !self.streams.is_retired(*task)) else {
            return "wait".into();
        };
        let record = &self.streams[task];
        format!("wait for {}", self.describe_job(task.stream(), record.op, record.operand))
    }

    /// Completes the effects with what only the lock's holder can know.
    #[cold]
    fn collect_actions(&mut self) {
        let (core, scheduler) = (self.after.core, &mut *self.scheduler);
        // Sending retires tasks, which may free more buffers.
        while scheduler.effects.acknowledge() && !scheduler.lifecycle.is_broken() {
            scheduler.send_service_requests();
        }
        if scheduler.has_futures() && scheduler.effects.wakes_waiters() {
            scheduler.wake_all_futures();
        }
        let has_orders = scheduler.supervisor.take_has_new_orders();
        if let Some(output) = scheduler.tracer.as_mut().and_then(|tracer| tracer.take_full_batch())
        {
            scheduler.effects.actions().trace = Some(output);
        }
        let Some(mut actions) = scheduler.effects.take().or_else(|| has_orders.then(Box::default))
        else {
            return;
        };
        if has_orders || actions.wakes_monitor {
            actions.orders = scheduler.supervisor.orders().cloned();
        }
        if let Some(sleeping) = &mut actions.waiters {
            core.changes.fetch_add(1, Ordering::SeqCst);
            scheduler.streams.take_sleepers(sleeping);
        }
        for garbage in actions.garbage.iter_mut().chain(&mut actions.large_garbage) {
            core.local().reclaimer.register(garbage);
        }
        *self.after.actions = Some(actions);
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.scheduler.effects.is_pending() {
            self.collect_actions();
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Scheduler;

    #[inline]
    fn deref(&self) -> &Scheduler {
        &self.scheduler
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Scheduler {
        &mut self.scheduler
    }
}
