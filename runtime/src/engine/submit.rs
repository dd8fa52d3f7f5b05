//! Putting tasks into rings: one, or all ranks of a group at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chipfork_shm::Block;
use chipfork_worker::protocol::{BODY_WORDS, Draft, Lane, MAX_ARGS, Op, Ranks, TaskId};
use chipfork_worker::rules::{at_argument, check_aliasing};
use chipfork_worker::{Arg, Code, Endpoint, Error, Result};
use rustc_hash::FxHashSet;

use super::queue::{Fate, GroupRecord};
use super::tracker::Conflicts;
use super::{Core, InputUse, Locked, Plan, Receipt, Scheduler, SignalLease, after, has_passed};

/// A submitter that never waits still retires tasks this often, so that they cost little each.
const RETIRE_EVERY: u64 = 64;
/// Scratch space that one large task has grown past this is given back.
const KEPT_WORDS: usize = 1 << 17;

/// One task, before it has a place in a ring.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Job<'a> {
    pub(crate) stream: usize,
    pub(crate) op: Op,
    pub(crate) operand: u32,
    pub(crate) args: &'a [Arg],
    pub(crate) payload: &'a [u8],
    /// For a call on the worker's state: the incarnation that it is meant for.
    pub(crate) state: Option<u32>,
    pub(crate) attachment: Attachment<'a>,
}

/// What few jobs have.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Attachment<'a> {
    #[default]
    None,
    /// The signal that it waits for or writes, and the value.
    Signal(&'a SignalLease, u64),
    /// The graph that it launches.
    Graph(&'a Arc<Plan>),
    /// The inputs that it takes, as a step of a graph.
    Inputs(&'a [InputUse]),
}

impl<'a> Attachment<'a> {
    #[inline]
    pub(crate) fn inputs(uses: &'a [InputUse]) -> Self {
        if uses.is_empty() { Self::None } else { Self::Inputs(uses) }
    }
}

/// What holds for all jobs that are submitted together.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    pub(crate) deadline: Option<Duration>,
    /// Whether they are the ranks of a group task.
    pub(crate) group: bool,
    /// Whether those ranks order their access to each other's buffers themselves.
    pub(crate) synchronised: bool,
    /// Whether their failure is kept from `sync` and `close`.
    pub(crate) quiet: bool,
}

/// One job's working space, reused so that a task allocates nothing.
#[derive(Default)]
pub(super) struct Scratch {
    /// The job's own arguments, then the bound ones, then other ranks' on the same buffers.
    pub(super) args: Vec<Arg>,
    pub(super) own: usize,
    conflicts: Conflicts,
    words: Vec<u64>,
    spill: Option<Block>,
}

/// What a submitter must wait for first.
enum Obstacle {
    Task(TaskId),
    /// The application is copying to or from one of its buffers.
    Transfer,
}

impl Core {
    pub(crate) fn submit(self: &Arc<Self>, job: Job<'_>, terms: Terms) -> Result<Receipt> {
        let mut issued = None;
        self.lock()?.submit(&[job], terms, |task, ticket| issued = Some((task, ticket)))?;
        let (task, ticket) = issued.expect("one job was submitted");
        Ok(Receipt { core: self.clone(), task, ticket: Some(ticket) })
    }

    /// Submits all of `jobs`, which are for different streams, or none.
    pub(crate) fn submit_group(
        self: &Arc<Self>,
        jobs: &[Job<'_>],
        terms: Terms,
    ) -> Result<Vec<Receipt>> {
        let mut receipts = Vec::with_capacity(jobs.len());
        self.lock()?.submit(jobs, Terms { group: true, ..terms }, |task, ticket| {
            receipts.push(Receipt { core: self.clone(), task, ticket: Some(ticket) });
        })?;
        Ok(receipts)
    }
}

impl Locked<'_> {
    #[inline(always)]
    fn submit(
        mut self,
        jobs: &[Job<'_>],
        terms: Terms,
        mut issue: impl FnMut(TaskId, u32),
    ) -> Result<()> {
        let takes_inputs = jobs.iter().any(|job| matches!(job.attachment, Attachment::Inputs(_)));
        if (takes_inputs || !self.recordings.is_empty()) && self.record_step(jobs, terms)? {
            jobs.iter().for_each(|job| issue(TaskId::new(job.stream, 0), self.issue_for_step()));
            return Ok(());
        }
        let due = terms.deadline.and_then(after);
        while let Some(obstacle) =
            self.prepare(jobs, terms).inspect_err(|error| self.trace_refusal(error))?
        {
            let awaited = match obstacle {
                Obstacle::Task(task) => Some(task),
                Obstacle::Transfer => None,
            };
            if has_passed(due) {
                let what = self.describe_job(jobs[0].stream, jobs[0].op, jobs[0].operand);
                let error = Error::new(
                    Code::DeadlineExceeded,
                    format!("{what}: its deadline passed before the ring had room"),
                );
                return Err(error.with(|facts| facts.started = Some(false)));
            }
            self = self.pause(awaited, due)?;
        }
        let scheduler = &mut *self;
        scheduler.commit(jobs, terms, due, |scheduler, task| {
            let ticket = scheduler.tickets.issue();
            scheduler.pending_mut(task).ticket = Some(ticket);
            issue(task, ticket);
        });
        Ok(())
    }
}

impl Scheduler {
    /// Submits a task that nobody will wait for, if that needs no waiting.
    pub(super) fn try_submit(&mut self, job: Job<'_>) -> bool {
        let terms = Terms { quiet: true, ..Terms::default() };
        let is_ready = matches!(self.prepare(&[job], terms), Ok(None));
        if is_ready {
            self.commit(&[job], terms, None, |_, _| {});
        }
        is_ready
    }

    /// Checks and encodes `jobs` into the scratch space. Nothing else changes.
    #[inline(always)]
    fn prepare(&mut self, jobs: &[Job<'_>], terms: Terms) -> Result<Option<Obstacle>> {
        self.check_open()?;
        self.publish_log_level();
        for job in jobs {
            self.check_alive(self.plane.streams[job.stream].worker)?;
            if let Some(task) = self.find_room(job.stream, terms.group) {
                return Ok(Some(Obstacle::Task(task)));
            }
        }
        let mut scratch = std::mem::take(&mut self.scratch);
        if scratch.len() < jobs.len() {
            scratch.resize_with(jobs.len(), Scratch::default);
        }
        let prepared = self.prepare_into(jobs, terms, &mut scratch[..jobs.len()]);
        if !matches!(prepared, Ok(None)) {
            scratch.iter_mut().for_each(|scratch| scratch.spill = None);
        }
        self.scratch = scratch;
        prepared
    }

    /// The task that must leave before `stream` can take another.
    #[inline(always)]
    fn find_room(&mut self, stream: usize, for_group: bool) -> Option<TaskId> {
        let (slots, submitted) =
            (self.plane.layout.ring_slots as u64, self.queues[stream].submitted);
        if submitted - self.retired[stream] == slots || submitted % RETIRE_EVERY == 0 {
            self.retire(stream);
            if submitted - self.retired[stream] == slots {
                return Some(TaskId::new(stream, self.retired[stream] + 1));
            }
        }
        // The slot's last group task has ended here, but its peers may still read its arrivals.
        let last_group =
            self.queues[stream].next_record().filter(|_| for_group)?.last_group.as_ref()?;
        last_group.tasks.iter().copied().find(|task| !self.is_retired(*task))
    }

    #[inline(always)]
    pub(super) fn gather_args(
        &self,
        jobs: &[Job<'_>],
        terms: Terms,
        scratch: &mut [Scratch],
    ) -> Result<()> {
        for (job, scratch) in jobs.iter().zip(&mut *scratch) {
            scratch.args.clear();
            scratch.args.extend_from_slice(job.args);
            if let Some(incarnation) = job.state {
                self.add_bound(job.stream, incarnation, &mut scratch.args)
                    .map_err(|error| self.refusal(job, error))?;
            }
            scratch.own = scratch.args.len();
        }
        if terms.group && !terms.synchronised {
            add_foreign(scratch);
        }
        Ok(())
    }

    #[inline(always)]
    fn prepare_into(
        &mut self,
        jobs: &[Job<'_>],
        terms: Terms,
        scratch: &mut [Scratch],
    ) -> Result<Option<Obstacle>> {
        self.gather_args(jobs, terms, scratch)?;
        let mut tasks = smallvec::SmallVec::<[_; 8]>::new();
        if terms.group {
            tasks.extend(jobs.iter().map(|job| self.next_task(job.stream)));
        }
        for (rank, (job, scratch)) in jobs.iter().zip(scratch).enumerate() {
            if !self.examine(job, scratch).map_err(|error| self.refusal(job, error))? {
                return Ok(Some(Obstacle::Transfer));
            }
            let (args, foreign) = scratch.args.split_at(scratch.own);
            let keys = &self.workers[self.plane.streams[job.stream].worker].bound_keys;
            scratch.words.clear();
            Draft {
                op: job.op,
                operand: job.operand,
                // A graph's steps name their own.
                args: if job.op == Op::Replay { &[] } else { args },
                payload: job.payload,
                state: job.state,
                bound: &keys[..args.len() - job.args.len()],
                ranks: terms.group.then_some(Ranks { rank, tasks: &tasks, foreign }),
                waits: &scratch.conflicts.waits,
            }
            .encode(&mut scratch.words);
            if scratch.words.len() > BODY_WORDS {
                self.spill(scratch).map_err(|error| self.refusal(job, error))?;
            }
        }
        Ok(None)
    }

    #[inline]
    pub(super) fn next_task(&self, stream: usize) -> TaskId {
        TaskId::new(stream, self.queues[stream].submitted + 1)
    }

    /// Applies the rules to a job and finds what it must follow. Returns false if it must wait for a transfer.
    #[inline(always)]
    fn examine(&mut self, job: &Job<'_>, scratch: &mut Scratch) -> Result<bool> {
        let checks = match job.attachment {
            Attachment::Graph(plan) => self.check_launch(job, plan).map(|()| false)?,
            _ => check_count(scratch.own).map(|()| self.settings.check_on_submit)?,
        };
        let endpoint = Endpoint::Worker(self.plane.worker_of(job.stream));
        let is_service = self.plane.streams[job.stream].lane == Lane::Service;
        scratch.conflicts.clear();
        for (position, arg) in scratch.args[..scratch.own].iter().enumerate() {
            let at_position = |error| at_argument(error, position);
            let buffer = if checks {
                self.buffers.check(&self.plane, endpoint, arg).map_err(at_position)?
            } else if let Some(buffer) = self.buffers.get(arg.buffer) {
                buffer
            } else {
                if self.buffers.is_forged(arg.buffer) {
                    self.check(endpoint, arg).map_err(at_position)?;
                }
                continue;
            };
            let Some(range) = buffer.tracked_range(arg) else { continue };
            if !is_service && !buffer.holds.admit(arg).map_err(at_position)? {
                return Ok(false);
            }
            buffer.tracker.find(&range, arg.access, &self.retired, &mut scratch.conflicts);
        }
        if checks {
            check_aliasing(&scratch.args, scratch.own)?;
        }
        scratch.conflicts.reduce(Some(job.stream));
        Ok(true)
    }

    #[cold]
    pub(super) fn refusal(&self, job: &Job<'_>, error: Error) -> Error {
        error.within(self.describe_job(job.stream, job.op, job.operand)).with(|facts| {
            facts.worker = Some(self.plane.worker_of(job.stream));
            facts.task = Some(self.plane.task_name(job.op, job.operand));
        })
    }

    /// Moves the words that a slot has no room for to the arena.
    #[cold]
    fn spill(&self, scratch: &mut Scratch) -> Result<()> {
        let rest = &scratch.words[BODY_WORDS - 1..];
        let mut block = super::buffers::allocate_block(&self.arena, size_of_val(rest) as u64)?;
        block.write_words(rest);
        scratch.words.truncate(BODY_WORDS - 1);
        scratch.words.push(block.offset());
        scratch.words.shrink_to(KEPT_WORDS);
        scratch.spill = Some(block);
        Ok(())
    }

    /// Records and publishes what `prepare` left in the scratch space.
    #[inline(always)]
    fn commit(
        &mut self,
        jobs: &[Job<'_>],
        terms: Terms,
        due: Option<Instant>,
        mut issue: impl FnMut(&mut Self, TaskId),
    ) {
        let mut scratch = std::mem::take(&mut self.scratch);
        if self.tracer.is_some() {
            self.trace_submit(jobs.iter().zip(scratch.iter().map(|it| &it.args[..it.own])));
        }
        let group = terms.group.then(|| {
            let tasks = jobs.iter().map(|job| self.next_task(job.stream)).collect();
            Arc::new(GroupRecord { tasks, first_failure: Default::default() })
        });
        for (job, scratch) in jobs.iter().zip(&mut scratch) {
            let task = self.next_task(job.stream);
            let plane = &self.plane.streams[job.stream];
            if scratch.conflicts.invalid.is_some() {
                plane.claims.withdraw(task.number());
            }
            // The worker starts while the books are kept; whoever needs them waits for the lock.
            plane.ring.publish(task.number(), &scratch.words);
            self.record(job, task, scratch, group.as_ref());
            self.pending_mut(task).quiet = terms.quiet;
            issue(self, task);
            if let Some(timer) = due.zip(terms.deadline) {
                self.set_timer(task, timer);
            }
            self.plane.streams[job.stream].ring_bell().ring(task.number());
        }
        for (job, scratch) in jobs.iter().zip(&mut scratch) {
            if let Some(cause) = scratch.conflicts.invalid.take() {
                let task = TaskId::new(job.stream, self.queues[job.stream].submitted);
                self.skip(task, &cause).into_iter().for_each(|failure| self.fail(task, failure));
            }
        }
        self.scratch = scratch;
    }

    #[inline]
    fn record(
        &mut self,
        job: &Job<'_>,
        task: TaskId,
        scratch: &mut Scratch,
        group: Option<&Arc<GroupRecord>>,
    ) {
        for producer in scratch.conflicts.waits.iter().filter(|wait| wait.for_data) {
            self.pending_mut(producer.task).dependants.push(task);
        }
        let pending = self.queues[job.stream].push();
        (pending.op, pending.operand, pending.fate) = (job.op, job.operand, Fate::Open);
        pending.is_in_group = group.is_some();
        if group.is_some() {
            pending.last_group = group.cloned();
        }
        if scratch.spill.is_some() || !matches!(job.attachment, Attachment::None) {
            let extras = pending.extras.insert(Box::default());
            extras._spill = scratch.spill.take();
            match job.attachment {
                Attachment::Signal(lease, value) => extras.signal = Some((lease.clone(), value)),
                Attachment::Graph(plan) => extras.graph = Some(plan.clone()),
                Attachment::None | Attachment::Inputs(_) => {}
            }
        }
        pending.writes.clear();
        pending.dependants.clear();
        for arg in &scratch.args[..scratch.own] {
            let Some(buffer) = self.buffers.get(arg.buffer) else { continue };
            buffer.note_use(task);
            let Some(range) = buffer.tracked_range(arg) else { continue };
            buffer.tracker.record(&range, arg.access, task, &self.retired);
            if arg.access.writes() {
                pending.writes.push((arg.buffer.slot, range));
            }
        }
    }

    /// The number of a worker's service stream.
    pub(super) fn service_stream(&self, worker: usize) -> usize {
        self.plane.layout.stream(worker, Lane::Service)
    }
}

#[inline]
pub(super) fn check_count(args: usize) -> Result<()> {
    if args > MAX_ARGS {
        return Err(Error::limit("buffer arguments", args as u64, MAX_ARGS as u64));
    }
    Ok(())
}

/// Tells each rank what the others do with its buffers, so that its worker can check for aliasing.
fn add_foreign(ranks: &mut [Scratch]) {
    let all = ranks
        .iter()
        .enumerate()
        .flat_map(|(rank, scratch)| scratch.args.iter().map(move |arg| (rank, *arg)));
    let all: smallvec::SmallVec<[_; 16]> = all.collect();
    let written: FxHashSet<_> =
        all.iter().filter(|(_, arg)| arg.access.writes()).map(|(_, arg)| arg.buffer).collect();
    for (rank, scratch) in ranks.iter_mut().enumerate() {
        let contested: FxHashSet<_> = scratch
            .args
            .iter()
            .map(|arg| arg.buffer)
            .filter(|buffer| written.contains(buffer))
            .collect();
        let foreign =
            all.iter().filter(|(other, arg)| *other != rank && contested.contains(&arg.buffer));
        scratch.args.extend(foreign.map(|(_, arg)| arg));
    }
}
