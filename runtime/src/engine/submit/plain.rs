//! The short way for the usual task: it is alone, fits in its slot, and has nothing in its way.
//!
//! It is staged and committed like any other, less the cases that it cannot have. At the first sign
//! of one it takes the full way instead, so it is never refused here.

use chipfork_protocol::rules::check_aliasing;
use chipfork_protocol::{BODY_WORDS, Draft, Endpoint, MAX_ARGS, StreamPlane, TaskId, Wait};

use crate::engine::job::{Attachment, Job};
use crate::engine::scheduler::Scheduler;
use crate::engine::state::{Outcomes, Streams};

/// More would not fit in a slot.
const MAX_PLAIN_ARGS: usize = BODY_WORDS / 4;

impl Scheduler {
    /// Submits `job`, which has no deadline, if it is such a task. Returns it and its ticket.
    #[inline(always)]
    pub(in crate::engine) fn submit_plain(&mut self, job: &Job<'_>) -> Option<(TaskId, u32)> {
        let worker = self.worker_of(job.stream);
        let is_plain = matches!(job.attachment, Attachment::None)
            && self.lifecycle.is_open()
            && self.recordings.is_empty()
            && self.tracer.is_none()
            && self.restarts.of(worker).is_none()
            && self.workers[worker].final_death().is_none();
        if !is_plain || self.find_room(job.stream, false).is_some() {
            return None;
        }
        self.publish_log_level();
        let repeats = self.streams.repeats(job.stream);
        if job.state.is_some() || !repeats.is_clean_for(job.args) {
            return self.stage_and_commit(job, worker);
        }
        let wait = match repeats.producer() {
            Some(task) if !self.streams.is_retired(task) => Some(Wait { task, for_data: true }),
            _ => None,
        };
        let (job, shared) = (&Job { state: None, ..*job }, &self.plane.streams[job.stream]);
        let (task, ticket) =
            publish::<true>(job, wait.as_slice(), shared, &mut self.streams, &mut self.outcomes)?;
        self.streams.repeats(job.stream).set_last(task);
        shared.ring_bell().ring(task.number());
        Some((task, ticket))
    }

    /// For a task whose own arguments are not clean.
    #[inline(never)]
    fn stage_and_commit(&mut self, job: &Job<'_>, worker: usize) -> Option<(TaskId, u32)> {
        self.stage_plain(job, worker)?;
        let (shared, waits) = (&self.plane.streams[job.stream], &self.conflicts.waits);
        let (task, ticket) =
            publish::<false>(job, waits, shared, &mut self.streams, &mut self.outcomes)?;
        let (record, retired) = self.streams.last_record(job.stream);
        for arg in job.args {
            if let Some(written) = self.buffers.at(arg.buffer.slot).record(arg, task, retired) {
                record.writes.push((arg.buffer.slot, written));
            }
        }
        shared.ring_bell().ring(task.number());
        if job.state.is_some() {
            self.workers[worker].bindings.set_last_call(task);
        } else if may_repeat(job) && self.streams.repeats(job.stream).count_task() {
            self.clean_repeats(job.args, task);
        }
        Some((task, ticket))
    }

    /// Leaves what `job` must follow in [`Self::conflicts`].
    #[inline(always)]
    fn stage_plain(&mut self, job: &Job<'_>, worker: usize) -> Option<()> {
        if job.args.len() > MAX_PLAIN_ARGS {
            return None;
        }
        if may_repeat(job) && self.streams.repeats(job.stream).is_clean() {
            self.dirty_repeats(job.stream);
        }
        self.conflicts.clear();
        let endpoint = Endpoint::Worker(self.plane.layout.worker_id(worker));
        for arg in job.args {
            let mut buffer = self.buffers.check(endpoint, arg).ok()?;
            if buffer.holds().any() {
                return None;
            }
            if buffer.has_clean_args() {
                self.dirty_conflicting(arg);
                buffer = self.buffers.at(arg.buffer.slot);
            }
            buffer.find_conflicts(arg, self.streams.retired(), &mut self.conflicts);
        }
        check_aliasing(job.args, job.args.len()).ok()?;
        if job.state.is_some() {
            let bindings = &self.workers[self.callee(job)?].bindings;
            let has_room = job.args.len() + bindings.args().len() <= MAX_ARGS;
            if !(has_room && bindings.are_known() && bindings.dirty().is_empty()) {
                return None;
            }
            if let Some(call) = bindings.producer().filter(|it| !self.streams.is_retired(*it)) {
                self.conflicts.add(call, true);
            }
        }
        self.reduce_conflicts(Some(job.stream));
        (self.conflicts.invalid.is_none() && !self.conflicts.is_deferred).then_some(())
    }
}

/// Whether its arguments can become the list that its stream may repeat.
fn may_repeat(job: &Job<'_>) -> bool {
    job.state.is_none() && !job.args.is_empty()
}

/// Puts `job` into its ring, unless it outgrows a slot, and gives it a record and a ticket.
#[inline(always)]
fn publish<const IS_REPEAT: bool>(
    job: &Job<'_>,
    waits: &[Wait],
    shared: &StreamPlane,
    streams: &mut Streams,
    outcomes: &mut Outcomes,
) -> Option<(TaskId, u32)> {
    let Job { stream, op, operand, args, payload, state, label, .. } = *job;
    let keeps_bound = state.is_some();
    let draft = Draft { op, operand, args, payload, state, keeps_bound, waits, ..Draft::default() };
    if draft.words() > BODY_WORDS {
        return None;
    }
    let task = streams.next(stream);
    let (number, is_in_burst) = (task.number(), streams.is_in_burst(task));
    if let Some(label) = label {
        shared.labels.set(number, label);
    }
    shared.ring.publish_with(
        number,
        #[inline(always)]
        |body| match IS_REPEAT {
            true => draft.write_encoded(streams.repeats(stream).encoded(), body, is_in_burst),
            false => draft.write(body, is_in_burst),
        },
    );
    shared.ring.slot(number + 2).prepare_to_write();
    let ticket = outcomes.issue();
    streams.push(stream).0.reset(op, operand, Some(ticket));
    streams.add_dependant(task, waits);
    Some((task, ticket))
}
