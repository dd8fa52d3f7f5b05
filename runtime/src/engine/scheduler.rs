//! All that the application knows of a runtime, and the names that errors give its tasks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chipfork_protocol::{
    BufferEntry, BufferId, Code, Error, Header, Lane, Op, Order, Plane, Result, Scope, TaskId,
    WorkerStatus,
};
use chipfork_shm::Arena;
use chipfork_shm::heap::Heap;
use chipfork_worker::context::stale_state;
use smallvec::SmallVec;
use tracing::Level;
use tracing::level_filters::LevelFilter;

use super::effects::Effects;
use super::graph::Recordings;
use super::state::{
    Buffers, Channels, GroupStreams, Kernels, Lifecycle, Orders, Outcomes, Permits,
    PersistentRecords, Pools, Restarts, Signals, Streams, Subscribers, SupervisorLink, Timers,
    Waiters, Workers,
};
use super::submit::{GroupSpace, Staged};
use super::trace::{TraceFile, Tracer};
use super::tracker::Conflicts;

/// From the least verbose. Workers know a level by its position here, from 1.
pub(super) const LEVELS: [Level; 5] =
    [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE];

/// Tells workers which levels anybody listens to.
pub(crate) fn publish_level(plane: &Plane, filter: LevelFilter) {
    plane.set(Header::LogLevels, LEVELS.iter().filter(|level| **level <= filter).count() as u64);
}

/// The description of a task, with its label quoted and escaped.
pub(super) fn labelled(what: String, label: Option<&str>) -> String {
    match label {
        Some(label) => format!("{what}, labelled {label:?}"),
        None => what,
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) check_on_submit: bool,
    pub(crate) hand_over: bool,
    pub(crate) scope: Scope,
    pub(crate) restart_on_error: bool,
    pub(crate) stop_grace: Duration,
}

pub(super) struct Scheduler {
    pub(super) plane: Arc<Plane>,
    pub(super) arena: Arc<Arena>,
    pub(super) heap: Option<Arc<Heap>>,
    /// When the heap is to be tidied.
    pub(super) heap_tidying: Option<Instant>,
    pub(super) settings: Settings,

    pub(super) streams: Streams,
    pub(super) group_streams: GroupStreams,
    pub(super) buffers: Buffers,
    pub(super) outcomes: Outcomes,
    pub(super) workers: Workers,
    pub(super) timers: Timers,
    pub(super) restarts: Restarts,
    pub(super) channels: Channels,
    pub(super) pools: Pools,
    pub(super) waiters: Waiters,
    pub(super) permits: Permits,

    pub(super) lifecycle: Lifecycle,
    pub(super) supervisor: SupervisorLink,
    pub(super) kernels: Kernels,
    pub(super) signals: Signals,
    pub(super) persistent: PersistentRecords,
    pub(super) recordings: Recordings,
    pub(super) subscribers: Subscribers,
    pub(super) tracer: Option<Box<Tracer>>,

    /// A submit's working space.
    pub(super) staged: Box<[Staged]>,
    pub(super) group_space: Option<Box<GroupSpace>>,
    pub(super) conflicts: Conflicts,
    pub(super) effects: Effects,
    log_level: Option<LevelFilter>,
    #[cfg(feature = "testing")]
    pub(super) panics_in_monitor: bool,
}

impl Scheduler {
    pub(super) fn new(
        plane: Arc<Plane>,
        arena: Arc<Arena>,
        orders: Arc<Orders>,
        settings: Settings,
        trace: Option<TraceFile>,
    ) -> Self {
        Self {
            streams: Streams::new(plane.clone()),
            group_streams: GroupStreams::new(&plane),
            buffers: Buffers::new(plane.clone()),
            outcomes: Outcomes::default(),
            workers: Workers::new(plane.layout.workers()),
            timers: Timers::default(),
            restarts: Restarts::default(),
            channels: Channels::new(plane.layout.workers()),
            pools: Pools::default(),
            waiters: Waiters::default(),
            permits: Permits::default(),
            lifecycle: Lifecycle::default(),
            supervisor: SupervisorLink::new(orders),
            kernels: Kernels::new(plane.kernels.clone()),
            signals: Signals::default(),
            persistent: PersistentRecords::default(),
            recordings: Recordings::default(),
            subscribers: Subscribers::default(),
            tracer: trace.map(|file| Box::new(Tracer::new(file, plane.clone()))),
            staged: Box::new([Staged::with_room()]),
            group_space: None,
            conflicts: Conflicts::with_room(),
            effects: Effects::default(),
            log_level: None,
            #[cfg(feature = "testing")]
            panics_in_monitor: false,
            plane,
            arena,
            heap: None,
            heap_tidying: None,
            settings,
        }
    }

    #[inline]
    pub(super) fn check_open(&mut self) -> Result<()> {
        if self.lifecycle.is_open() { Ok(()) } else { Err(self.why_closed()) }
    }

    #[inline]
    pub(super) fn check_not_broken(&mut self) -> Result<()> {
        if self.lifecycle.is_broken() { Err(self.why_closed()) } else { Ok(()) }
    }

    #[cold]
    fn why_closed(&mut self) -> Error {
        let closed = || Error::new(Code::Closed, "the runtime is closed");
        self.lifecycle.fatal_error().map_or_else(closed, |failure| self.outcomes.show(failure))
    }

    #[inline]
    pub(super) fn check_alive(&mut self, worker: usize) -> Result<()> {
        self.workers[worker].final_death().map_or(Ok(()), |death| Err(self.outcomes.show(death)))
    }

    /// Whether a worker has started, and is not about to be killed for a restart.
    #[inline]
    pub(super) fn takes_tasks(&self, worker: usize) -> bool {
        self.plane.worker(worker).status == WorkerStatus::Ready
            && self.restarts.of(worker).is_none()
    }

    pub(super) fn check_incarnation(&self, worker: usize, incarnation: u32) -> Result<()> {
        if self.plane.worker(worker).incarnation == incarnation {
            return Ok(());
        }
        Err(stale_state(self.plane.layout.worker_id(worker), incarnation))
    }

    /// The number of the worker that runs `stream`.
    #[inline]
    pub(super) fn worker_of(&self, stream: usize) -> usize {
        self.plane.streams[stream].worker
    }

    /// The number of a worker's service stream.
    pub(super) fn service_stream(&self, worker: usize) -> usize {
        self.plane.layout.stream(worker, Lane::Service)
    }

    /// Has the monitor retire `task` as soon as it ends.
    pub(super) fn watch(&mut self, task: TaskId) {
        if self.streams.watch(task) {
            self.effects.wake_monitor();
        }
    }

    /// `tasks`, with its ranks in place of each that stands for a group.
    pub(super) fn real_tasks(&self, tasks: &[TaskId]) -> SmallVec<[TaskId; 4]> {
        tasks.iter().flat_map(|task| self.group_streams.ranks_of(*task, &self.streams)).collect()
    }

    /// The last tasks on a buffer, with one or more for every stream that has ever used it.
    pub(super) fn last_uses(&mut self, slot: u32) -> SmallVec<[TaskId; 4]> {
        let uses = self.buffers.at(slot).last_uses().iter();
        uses.flat_map(|task| self.group_streams.ranks_of(*task, &self.streams)).collect()
    }

    /// Replaces each group among `conflicts` by its ranks. They have been reduced for stream `own`.
    #[inline(always)]
    pub(super) fn name_ranks(&self, conflicts: &mut Conflicts, own: Option<usize>) {
        // They are in the order of their streams, so those of groups come last.
        if conflicts.waits.last().is_some_and(|wait| self.group_streams.contains(wait.task)) {
            self.name_ranks_of_groups(conflicts, own);
        }
    }

    /// Reduces [`Self::conflicts`] for stream `own`, and names the ranks of groups among them.
    #[inline(always)]
    pub(super) fn reduce_conflicts(&mut self, own: Option<usize>) {
        self.conflicts.reduce(own);
        if self.conflicts.waits.last().is_some_and(|wait| self.group_streams.contains(wait.task)) {
            let mut conflicts = std::mem::take(&mut self.conflicts);
            self.name_ranks_of_groups(&mut conflicts, own);
            self.conflicts = conflicts;
        }
    }

    #[inline(never)]
    fn name_ranks_of_groups(&self, conflicts: &mut Conflicts, own: Option<usize>) {
        let real = conflicts.waits.partition_point(|wait| !self.group_streams.contains(wait.task));
        for group in conflicts.waits.drain(real..).collect::<SmallVec<[_; 2]>>() {
            self.group_streams.add_waits(group.task, &self.streams, &mut conflicts.waits);
        }
        conflicts.reduce(own);
    }

    /// Changes the entry of a buffer that has a handle, and tells the `worker` whom that concerns.
    pub(super) fn update_buffer(
        &mut self,
        id: BufferId,
        worker: usize,
        change: impl FnOnce(&mut BufferEntry),
    ) {
        self.dirty_on(id.slot, |_| true);
        self.buffers.update(id, change);
        self.workers.tell(worker).mark_stale(id, None);
        self.effects.flush();
    }

    pub(super) fn order(&mut self, order: &Order) {
        self.supervisor.push(order);
        self.effects.flush();
    }

    /// Has the supervisor kill a worker. An `excused` death does not count against the restart budget.
    pub(super) fn kill(&mut self, worker: usize, reason: String, excused: bool) {
        let incarnation = self.plane.worker(worker).incarnation;
        self.order(&Order::Kill { worker, incarnation, reason, excused });
    }

    #[inline(always)]
    pub(super) fn publish_log_level(&mut self) {
        let filter = LevelFilter::current();
        if self.log_level != Some(filter) {
            self.log_level = Some(filter);
            publish_level(&self.plane, filter);
        }
    }

    /// The tracer, if a trace is being recorded. What it is told is written after the unlock.
    #[inline]
    pub(super) fn trace(&mut self) -> Option<&mut Tracer> {
        self.tracer.as_deref_mut().inspect(|_| self.effects.flush())
    }

    /// If `task` is a launch that has started: the step that it is at, with its operation and operand.
    fn current_step(&self, task: TaskId) -> Option<(u32, Op, u32)> {
        let plan = self.streams[task].extras.as_ref()?.graph.as_ref()?;
        let shared = &self.plane.streams[task.stream()];
        let step = plan.next_step(task.stream(), shared.mark(task.number()).step());
        step.filter(|_| shared.claims.has_started(task.number()))
    }

    /// The name of a task's kernel or operation.
    pub(super) fn name(&self, task: TaskId) -> String {
        let (record, step) = (&self.streams[task], self.current_step(task));
        let (_, op, operand) = step.unwrap_or((0, record.op, record.operand));
        self.plane.task_name(op, operand)
    }

    /// "kernel `scale` on chip 0", or the like.
    pub(super) fn describe(&self, task: TaskId) -> String {
        let (record, stream) = (&self.streams[task], task.stream());
        let what = match self.current_step(task) {
            Some((step, op, operand)) => {
                format!("step {step} of a graph, {}", self.describe_job(stream, op, operand))
            }
            None => self.describe_job(stream, record.op, record.operand),
        };
        labelled(what, self.label(task).as_deref())
    }

    pub(super) fn label(&self, task: TaskId) -> Option<String> {
        let kept = || self.streams[task].extras.as_ref()?.label.clone();
        self.plane.streams[task.stream()].labels.get(task.number()).or_else(kept)
    }

    pub(super) fn describe_job(&self, stream: usize, op: Op, operand: u32) -> String {
        let (name, worker) = (self.plane.task_name(op, operand), self.plane.worker_of(stream));
        if matches!(op, Op::Kernel | Op::Launch) {
            format!("kernel `{name}` on {worker}")
        } else {
            format!("{name} on {worker}")
        }
    }

    /// Adds to `error` which task it is about, and whether that had `started` when it was ended.
    pub(super) fn about(&self, task: TaskId, error: Error, started: Option<bool>) -> Error {
        error.within(self.describe(task)).with(|facts| {
            facts.worker = Some(self.plane.worker_of(task.stream()));
            (facts.task, facts.started) = (Some(self.name(task)), started);
            facts.label = self.label(task);
        })
    }
}
