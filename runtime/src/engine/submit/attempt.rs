//! One try at putting tasks into rings: one, or all ranks of a group at once.

use std::time::Instant;

use chipfork_protocol::{Error, Op, Result, TaskId, codec};

use super::common::with_sources;
use super::staged::Staged;
use crate::engine::job::{Attachment, Job, Terms};
use crate::engine::scheduler::Scheduler;

/// A submitter that never waits still retires tasks this often, so that they cost little each.
pub(crate) const RETIRE_EVERY: u64 = 64;

/// What a submitter must wait for first.
#[derive(Clone, Copy)]
pub(crate) enum Obstacle {
    /// The first task of a full ring.
    Full(TaskId),
    Task(TaskId),
    /// The application is copying to or from one of its buffers.
    Transfer,
    /// Its worker is about to be killed for a restart.
    Restart,
}

impl Scheduler {
    /// Tells each worker of freed buffers and unread offers, as far as its service stream has room.
    pub(in crate::engine) fn send_service_requests(&mut self) {
        let mut start = 0;
        while let Some(worker) = self.workers.next_with_requests(start) {
            self.send_service_requests_to(worker).into_iter().for_each(|task| self.watch(task));
            start = worker + 1;
        }
    }

    /// Returns the task that is in the way, if the ring is full.
    pub(in crate::engine) fn send_service_requests_to(&mut self, worker: usize) -> Option<TaskId> {
        while self.workers[worker].has_requests() {
            let stream = self.service_stream(worker);
            let is_listening =
                self.lifecycle.is_open() && self.workers[worker].final_death().is_none();
            if is_listening && self.find_room(stream, false).is_some() {
                return self.streams.head(stream);
            }
            let (request, pinned) = self.workers[worker].take_request();
            let payload = &codec::encode(&request).unwrap_or_default();
            let job = Job { stream, op: Op::Service, payload, ..Job::default() };
            let terms = Terms { quiet: true, ..Terms::default() };
            let is_sent = is_listening
                && matches!(self.attempt_any(&[job], terms, None, &mut |_, _| {}), Ok(None));
            if is_sent && !pinned.is_empty() {
                let task = self.streams.last(stream);
                self.streams[task].extras_mut().pinned = pinned;
                self.watch(task);
            } else if !pinned.is_empty() {
                self.effects.free(pinned);
            }
        }
        None
    }

    /// [`Self::attempt`], compiled once for all but a lone job's first.
    #[inline(never)]
    pub(in crate::engine) fn attempt_any(
        &mut self,
        jobs: &[Job<'_>],
        terms: Terms,
        due: Option<Instant>,
        issue: &mut dyn FnMut(TaskId, u32),
    ) -> Result<Option<Obstacle>> {
        self.attempt(jobs, terms, due, issue)
    }

    /// Records or submits all of `jobs`, unless something is in the way.
    #[inline(always)]
    pub(in crate::engine) fn attempt(
        &mut self,
        jobs: &[Job<'_>],
        terms: Terms,
        due: Option<Instant>,
        mut issue: impl FnMut(TaskId, u32),
    ) -> Result<Option<Obstacle>> {
        self.check_open()?;
        let takes_inputs = jobs.iter().any(|job| matches!(job.attachment, Attachment::Inputs(_)));
        if (takes_inputs || !self.recordings.is_empty())
            && with_sources(jobs, |jobs| self.record_step(jobs, terms))?
        {
            jobs.iter().for_each(|job| issue(TaskId::new(job.stream, 0), self.issue_for_step()));
            return Ok(None);
        }
        self.publish_log_level();
        for job in jobs {
            let worker = self.worker_of(job.stream);
            self.check_alive(worker).inspect_err(|error| self.trace_refusal(error))?;
            if self.restarts.of(worker).is_some() && job.op != Op::Service {
                return Ok(Some(Obstacle::Restart));
            }
            if let Some(obstacle) = self.find_room(job.stream, terms.group) {
                return Ok(Some(obstacle));
            }
        }
        self.dirty_conflicts_of(jobs);
        let mut all = std::mem::take(&mut self.staged);
        if all.len() < jobs.len() {
            all = jobs.iter().map(|_| Staged::default()).collect();
        }
        let staged = &mut all[..jobs.len()];
        let is_submitted = if terms.group {
            self.submit_ranks(jobs, terms, due, staged, &mut issue)
        } else {
            self.submit_alone(jobs, terms, due, staged, &mut issue)
        };
        // A refusal names positions among all arguments, so it is made with all of them.
        if is_submitted.is_err() && self.dirty_callees(jobs) {
            return self.attempt_any(jobs, terms, due, &mut issue);
        }
        if !is_submitted.inspect_err(|error| self.trace_refusal(error))? {
            return Ok(Some(Obstacle::Transfer));
        }
        self.staged = all;
        Ok(None)
    }

    /// Stages and commits the only one of `jobs`. Returns false if it must wait for a transfer.
    #[inline(always)]
    fn submit_alone(
        &mut self,
        jobs: &[Job<'_>],
        terms: Terms,
        due: Option<Instant>,
        staged: &mut [Staged],
        issue: impl FnMut(TaskId, u32),
    ) -> Result<bool> {
        self.gather_args(jobs, terms, staged)?;
        if !self.stage(&jobs[0], terms, &mut staged[0])? {
            return Ok(false);
        }
        self.fit(&jobs[0], terms, None, &mut staged[0])?;
        self.commit(jobs, terms, due, None, staged, issue);
        Ok(true)
    }

    #[cold]
    pub(in crate::engine) fn trace_refusal(&mut self, error: &Error) {
        self.trace().into_iter().for_each(|tracer| tracer.on_refusal(error));
    }

    /// What must leave before `stream` can take another task.
    #[inline(always)]
    pub(in crate::engine) fn find_room(
        &mut self,
        stream: usize,
        for_group: bool,
    ) -> Option<Obstacle> {
        let slots = self.plane.layout.ring_slots as u64;
        if self.streams.backlog(stream) == slots
            || self.streams.last(stream).number().is_multiple_of(RETIRE_EVERY)
        {
            self.retire(stream);
            if self.streams.backlog(stream) == slots {
                return self.streams.head(stream).map(Obstacle::Full);
            }
        }
        for_group.then(|| self.last_reader_of_slot(stream))?.map(Obstacle::Task)
    }
}
