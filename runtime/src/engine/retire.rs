//! Reading how tasks ended, passing failures on to the tasks that depend on them, and freeing the
//! buffers that only waited for them.
//!
//! A timeline is writable by every worker, so nothing read from one is trusted.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use chipfork_protocol::{
    Backing, Code, Error, Lane, Op, Result, Status, TaskId, WaitReport, codec,
};
use chipfork_shm::Completion;

use super::failure::Failure;
use super::reply::Reply;
use super::scheduler::Scheduler;
use super::state::{Extras, Freed, TaskState};

/// A spill up to this size is freed under the lock, which is quicker than arranging for later.
const SMALL_SPILL_BYTES: u64 = 256 << 10;

/// Retiring.
impl Scheduler {
    pub(super) fn retire_all(&mut self) {
        self.for_each_busy(Self::retire);
    }

    /// Calls `work` for each stream that has a task in its ring.
    #[inline]
    pub(super) fn for_each_busy(&mut self, mut work: impl FnMut(&mut Self, usize)) {
        let mut start = 0;
        while let Some(stream) = self.streams.next_busy(start) {
            work(self, stream);
            start = stream + 1;
        }
    }

    /// Retires every task of `stream` that has finished.
    #[inline]
    pub(super) fn retire(&mut self, stream: usize) {
        while let Some((task, status)) = self.retire_explained(stream) {
            self.find_cause(task, status);
        }
    }

    /// As `retire`, and notices a timeline that shows `task` as finished, but not an earlier one.
    #[inline]
    pub(super) fn retire_through(&mut self, task: TaskId) {
        self.retire(task.stream());
        if !self.streams.is_retired(task)
            && self.plane.streams[task.stream()].timeline.reached(task.number())
        {
            self.retire(task.stream());
            if !self.streams.is_retired(task) {
                self.mark_corrupt(task.stream());
            }
        }
    }

    /// Stops at a task that ended because of a failure which is not known yet, and returns it.
    #[inline]
    fn retire_explained(&mut self, stream: usize) -> Option<(TaskId, Status)> {
        while !self.streams.is_corrupt(stream) {
            if self.tracer.is_none() && self.channels.is_empty() {
                self.streams.retire_plain(stream, |ticket| {
                    if let Some(waker) = self.outcomes.deliver(ticket, Ok(()), None) {
                        self.effects.wake(waker);
                    }
                });
            }
            let task = self.streams.head(stream)?;
            let status = match self.plane.streams[stream].timeline.completion(task.number()) {
                Completion::Pending => return None,
                Completion::Finished(status) => Status::from_number(status),
                Completion::Overwritten => None,
            };
            match status {
                Some(status) if self.lacks_cause(task, status) => return Some((task, status)),
                Some(status) => self.retire_head(task, status),
                None => self.mark_corrupt(stream),
            }
        }
        None
    }

    #[inline]
    fn lacks_cause(&self, task: TaskId, status: Status) -> bool {
        match status {
            Status::Skipped => self.streams[task].state.is_open(),
            Status::Aborted => {
                let record = &self.streams[task];
                record.state.is_open()
                    && record.group().is_some_and(|group| group.first_failure.get().is_none())
            }
            _ => false,
        }
    }

    /// A cause is on its timeline before its effect is, so retiring all else must turn it up.
    #[cold]
    fn find_cause(&mut self, task: TaskId, status: Status) {
        let progress = |scheduler: &Self| scheduler.streams.retired().iter().sum::<u64>();
        while !self.streams.is_retired(task) && !self.streams.is_corrupt(task.stream()) {
            let before = progress(self);
            for stream in self.streams.all() {
                self.retire_explained(stream);
            }
            if progress(self) == before {
                return self.retire_head(task, status);
            }
        }
    }

    #[inline(always)]
    fn retire_head(&mut self, task: TaskId, status: Status) {
        let has_reply = self.plane.streams[task.stream()].timeline.reply_len(task.number()) > 0;
        if has_reply || status != Status::Done || self.streams[task].state.is_settled() {
            return self.retire_with_reply(task, status);
        }
        self.deliver(task, Ok(()), None);
        self.release(task);
    }

    #[inline(never)]
    fn retire_with_reply(&mut self, task: TaskId, status: Status) {
        let Some(reply) = self.streams.take_reply(task) else {
            return self.mark_corrupt(task.stream());
        };
        if status != Status::Done && self.streams[task].op == Op::Kernel {
            let worker = self.worker_of(task.stream());
            // Its items come before its end.
            self.receive_messages(worker);
            self.workers.note_late_sender(worker);
        }
        match (&self.streams[task].state, status) {
            (TaskState::Succeeded | TaskState::Failed, _) => {}
            (_, Status::Later) => return self.retire_unanswered(task),
            (_, Status::Done | Status::Streamed) => self.deliver(task, Ok(()), Some(reply)),
            (TaskState::Stopping(failure), _) => {
                let failure = self.with_stack(task, failure, &reply.bytes());
                self.fail(task, failure);
            }
            (TaskState::Open, _) => {
                let failure = self.failure_from(task, status, &reply.bytes());
                self.fail(task, failure);
            }
        }
        if status == Status::Failed {
            self.write_value_of(task, false);
            self.on_own_error(self.streams[task].group().cloned());
        }
        self.release(task);
    }

    #[cold]
    pub(super) fn failure_from(&mut self, task: TaskId, status: Status, reply: &[u8]) -> Failure {
        let reported = matches!(status, Status::Failed | Status::Aborted | Status::Abandoned)
            .then(|| codec::decode::<Error>(reply).ok())
            .flatten();
        let first_failure = self.streams[task].group().and_then(|group| group.first_failure.get());
        if let Some((rank, cause)) = first_failure.filter(|_| status == Status::Aborted) {
            let phase = reported.as_ref().and_then(|own| own.facts().phase.as_deref());
            let was_communicating = phase == Some(WaitReport::PHASE);
            let stack = reported.as_ref().and_then(|own| own.facts().stack.as_deref());
            let stack = stack.map(|stack| self.stack_of(task, stack));
            let failure = match reported.filter(|own| own.code() != Code::UpstreamFailed) {
                Some(own) => {
                    let failure = cause.upstream(format!("after rank {rank} died, it gave {own}"));
                    let log = own.facts().log.clone();
                    failure.consequence(failure.error.clone().with(|facts| facts.log = log))
                }
                None if self.streams[task].op == Op::Replay => {
                    cause.upstream("the graph failed on another stream")
                }
                None if was_communicating => {
                    cause.upstream(format!("rank {rank} ended its calls of the communicator"))
                }
                None => {
                    cause.upstream(format!("it left a barrier that rank {rank} will not reach"))
                }
            };
            let error = failure.error.clone().with(|facts| facts.stack = stack);
            return failure.consequence(self.about(task, error, None));
        }
        let error = reported.unwrap_or_else(|| {
            Error::malformed("answer; something has overwritten the runtime's shared memory")
        });
        let error = self.about(task, error, None);
        self.outcomes.root(error)
    }

    /// Makes room for a stream's worker to go on with a long reply.
    pub(super) fn drain_replies(&mut self, stream: usize) {
        if !self.streams.drain_replies(stream) {
            self.mark_corrupt(stream);
        }
    }

    /// Stops reading a stream's timeline, and has its worker replaced.
    #[cold]
    pub(super) fn mark_corrupt(&mut self, stream: usize) {
        if !self.streams.is_corrupt(stream) {
            self.effects.free(self.streams.set_corrupt(stream, true));
            self.kill(self.worker_of(stream), "something overwrote its timeline".into(), false);
            self.effects.wake_waiters();
        }
    }

    /// Takes the first task out of its ring, and lets go of all that it holds. It is settled, and
    /// its worker is done with it.
    #[inline(always)]
    pub(super) fn release(&mut self, task: TaskId) {
        if self.tracer.is_some() {
            let (op, operand) = (self.streams[task].op, self.streams[task].operand);
            self.trace().into_iter().for_each(|tracer| tracer.on_release(task, op, operand));
        }
        if self.streams.pop(task) {
            // A service request may have been waiting for its slot.
            if self.workers[self.worker_of(task.stream())].has_requests() {
                self.effects.flush();
            }
            if self.has_futures() {
                self.wake_futures_of(task);
            }
        }
        let record = &self.streams[task];
        if record.timer.is_some() || record.extras.is_some() {
            self.release_extras(task);
        }
    }

    #[inline(never)]
    fn release_extras(&mut self, task: TaskId) {
        if let Some((time, _)) = self.streams[task].timer.take() {
            self.timers.remove(time, task);
        }
        let Some(extras) = self.streams[task].extras.take() else { return };
        let Extras { spill, graph, pending_frees, pinned, announces_retirement, .. } = *extras;
        if announces_retirement {
            self.plane.streams[task.stream()].announce_retired(task.number());
        }
        if let Some(spill) = spill.filter(|spill| spill.bytes > SMALL_SPILL_BYTES) {
            self.effects.free_without_blocking(spill.block, spill.bytes);
        }
        if let Some(plan) = graph.and_then(Arc::into_inner) {
            let bytes = plan.bytes();
            self.effects.free_without_blocking(plan, bytes);
        }
        if !pinned.is_empty() {
            self.effects.free_without_blocking(pinned, u64::MAX);
        }
        for slot in pending_frees {
            if let Some(Freed { memory: Some(memory), entry, .. }) = self.free_if_unused(slot) {
                self.effects.free_without_blocking(memory, entry.len);
            }
        }
    }

    /// Does the work of a `write_value` that its worker did not do, so that nobody waits for ever.
    /// Unless `is_in_order`, later tasks of its stream may have written a greater value already.
    pub(super) fn write_value_of(&self, task: TaskId, is_in_order: bool) {
        let record = &self.streams[task];
        let Some((lease, value)) = record.signal().filter(|_| record.op == Op::WriteValue) else {
            return;
        };
        let signal = self.plane.signal(**lease).filter(|it| is_in_order || it.get() < *value);
        signal.inspect(|signal| signal.set(*value));
    }
}

/// Outcomes.
impl Scheduler {
    /// Settles `task`, and hands its outcome to whoever holds its ticket.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        task: TaskId,
        outcome: Result<(), Failure>,
        reply: Option<Reply>,
    ) {
        if !self.channels.is_empty() {
            self.end_channel(task, &outcome);
        }
        let record = &mut self.streams[task];
        record.state = if outcome.is_ok() { TaskState::Succeeded } else { TaskState::Failed };
        match (record.ticket.take(), reply) {
            (Some(ticket), reply) => {
                if let Some(waker) = self.outcomes.deliver(ticket, outcome, reply) {
                    self.effects.wake(waker);
                }
            }
            (None, Some(reply)) => self.discard_reply(task, reply, false),
            (None, None) => {}
        }
    }

    /// Frees a task's ticket, and returns its outcome with whether that has been read before.
    #[inline(always)]
    pub(super) fn release_ticket(
        &mut self,
        task: TaskId,
        ticket: u32,
        reply: &mut Reply,
    ) -> (Option<Result<(), Failure>>, bool) {
        let released = self.outcomes.release(ticket, reply);
        if let Some(waker) = released.waker {
            self.effects.wake(waker);
        }
        if released.outcome.is_none() {
            self.streams[task].ticket = None;
        }
        if !self.channels.is_empty() {
            self.on_handle_dropped(task);
        }
        (released.outcome, released.was_read)
    }

    /// Drops a reply. Unless it `was_read`, nobody can ever claim the offers in it.
    #[inline(never)]
    pub(super) fn discard_reply(&mut self, task: TaskId, reply: Reply, was_read: bool) {
        let (worker, lane) =
            (self.worker_of(task.stream()), self.plane.streams[task.stream()].lane);
        // The worker counts a task's offers before it finishes that task.
        let has_offers = || self.plane.unclaimed_offers(worker).load(Ordering::Relaxed) > 0;
        if !was_read && lane == Lane::MAIN && !reply.is_empty() && has_offers() {
            self.workers.tell(worker).mark_reply_unread(task.number());
            self.effects.flush();
        }
        if !was_read && reply.attached_bytes().is_some() {
            self.discard_blocks(task, false);
        }
        if reply.is_long() {
            self.effects.free(reply);
        }
    }

    /// Keeps `task` from starting, unless it has.
    pub(super) fn withdraw(&mut self, task: TaskId) -> bool {
        // The slot of a task that answers late may be another's by now.
        let withdrawn = !self.streams.is_retired(task)
            && self.plane.streams[task.stream()].claims.withdraw(task.number());
        self.wake_signal_of(task);
        self.effects.wake_waiters();
        withdrawn
    }

    pub(super) fn wake_signal_of(&self, task: TaskId) {
        let signal = self.streams[task].signal().and_then(|(lease, _)| self.plane.signal(**lease));
        signal.inspect(|signal| signal.bell.wake_all());
    }

    /// Settles `task` with `failure`, and with it all tasks that would read what it should write.
    #[cold]
    pub(super) fn fail(&mut self, task: TaskId, failure: Failure) {
        self.outcomes.count_failure();
        let mut failing = vec![(task, failure)];
        while let Some((task, failure)) = failing.pop() {
            if !self.streams.is_unsettled(task) {
                continue;
            }
            self.streams[task].quiet |= self.is_from_abandoning(task, &failure);
            self.discard_blocks(task, false);
            if self.channels.get(task).is_none() {
                self.discard_blocks(task, true);
            }
            self.deliver(task, Err(failure.clone()), None);
            self.trace().into_iter().for_each(|tracer| tracer.on_failure(task, &failure.error));
            failing.extend(self.fail_group(task, &failure));
            if !self.streams[task].quiet && !self.is_told_to_reader(task, &failure) {
                self.outcomes.report(&failure);
            }
            // Its record lacks what it wrote through clean arguments.
            self.dirty_repeats(task.stream());
            self.dirty_bindings(self.worker_of(task.stream()));
            let record = &mut self.streams[task];
            let mut readers = std::mem::take(&mut record.dependants);
            for (slot, range) in &record.writes {
                self.buffers.at(*slot).invalidate(range, (task, &failure), &mut readers);
            }
            for reader in self.real_tasks(&readers) {
                failing.extend(self.skip(reader, &failure).map(|failure| (reader, failure)));
            }
            self.forget_late(task);
        }
        self.effects.wake_waiters();
    }

    /// Withdraws a task that would read what `cause` left invalid, and returns what it fails with.
    pub(super) fn skip(&mut self, task: TaskId, cause: &Failure) -> Option<Failure> {
        if self.streams.is_retired(task)
            || self.streams[task].state.is_settled()
            || !self.withdraw(task)
        {
            return None;
        }
        if let TaskState::Stopping(failure) = &self.streams[task].state {
            return Some(failure.clone());
        }
        let error =
            Error::upstream("it would read what a failed task should have written", &cause.error);
        Some(cause.consequence(self.about(task, error, Some(false))))
    }
}

/// Freeing buffers.
impl Scheduler {
    /// Frees dropped buffers whose tasks have finished, so that an allocation can have their memory.
    pub(super) fn reclaim(&mut self) {
        if self.buffers.has_pending_frees() {
            self.retire_all();
        }
    }

    /// Lets go of a handle or binding. The last one frees the buffer, now or when its tasks end.
    pub(super) fn drop_reference(&mut self, slot: u32) {
        if !self.buffers.drop_reference(slot) {
            return;
        }
        self.dirty_on(slot, |_| true);
        for last in self.last_uses(slot) {
            self.retire(last.stream());
        }
        if let Some(Freed { memory: Some(memory), .. }) = self.free_if_unused(slot) {
            self.effects.free(memory);
        }
    }

    /// Takes a buffer without references out of the table, or leaves that to one of its tasks.
    fn free_if_unused(&mut self, slot: u32) -> Option<Freed> {
        let last_uses = self.last_uses(slot);
        if let Some(&task) = last_uses.iter().find(|task| !self.streams.is_retired(**task)) {
            self.streams[task].extras_mut().pending_frees.push(slot);
            self.watch(task);
            return None;
        }
        let freed = self.buffers.remove(slot);
        let Freed { id, entry, memory } = &freed;
        let owner = entry.owning_chip().map(|chip| self.plane.layout.hosts + chip);
        let users = last_uses.iter().map(|task| self.plane.streams[task.stream()].worker);
        for worker in users.chain(owner) {
            let (chip, is_in_arena) =
                (self.workers[worker].chip(), entry.backing == Backing::ForkShm);
            let pins = chip.is_some_and(|chip| chip.capabilities.registers_host_memory);
            if pins || !is_in_arena {
                // Freeing may punch a hole, which must not happen to pages that a driver has pinned.
                self.workers.tell(worker).mark_stale(*id, memory.clone().filter(|_| is_in_arena));
                self.effects.flush();
            }
        }
        let has_descriptors = entry.backing == Backing::VmmWindow
            || entry.backing == Backing::PosixShm && entry.borrowed;
        if has_descriptors {
            self.supervisor.release(*id);
            self.effects.flush();
        }
        Some(freed)
    }
}
