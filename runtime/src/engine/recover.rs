//! Ending the tasks that a dead worker leaves, and admitting its replacement.

use chipfork_protocol::{
    ChipInfo, Code, Death, Error, Lane, Status, TaskId, WorkerRow, WorkerStatus,
};

use super::failure::Failure;
use super::reply::ReplyBuffer;
use super::scheduler::Scheduler;
use super::state::{Event, TaskState};

impl Scheduler {
    pub(super) fn on_worker_spawned(&mut self, worker: usize, pid: u32) {
        self.plane.set_worker(worker, WorkerRow { pid, ..self.plane.worker(worker) });
    }

    pub(super) fn on_worker_ready(&mut self, worker: usize, chip: Option<ChipInfo>) {
        let WorkerRow { incarnation, pid, .. } = self.plane.worker(worker);
        self.plane.set_worker(worker, WorkerRow { incarnation, pid, status: WorkerStatus::Ready });
        self.workers[worker].set_chip(chip);
        if incarnation > 0 {
            let worker = self.plane.layout.worker_id(worker);
            self.announce(&Event::Replaced { worker, incarnation, pid });
        }
        self.effects.wake_waiters();
    }

    /// Handles the death of one worker, or of a group with its first cause first.
    pub(super) fn on_worker_exit(&mut self, deaths: &[Death]) {
        let Some(first) = deaths.first() else { return };
        self.retire_all();
        self.workers.all().for_each(|worker| self.receive_messages(worker));
        self.heap.iter().for_each(|heap| heap.note_death());
        let root = self.outcomes.root(first.error.clone());
        let failure_of = |death: &Death| match death.worker == first.worker {
            _ if death.is_requested => self.requested_death(death),
            true => root.clone(),
            false => root.consequence(death.error.clone().caused_by(&first.error)),
        };
        let failures: Vec<_> = deaths.iter().map(failure_of).collect();
        let mut lost = Vec::new();
        for (death, failure) in deaths.iter().zip(&failures) {
            let hands_over = self.settings.hand_over && death.final_because.is_none();
            let tasks = self.stop_tasks_of(death.worker, failure, hands_over);
            if death.is_requested {
                tasks.iter().for_each(|(_, task)| self.expect_failure(*task));
            }
            lost.extend(tasks);
        }
        self.fail_stopped(lost);
        for (death, failure) in deaths.iter().zip(failures) {
            let (worker, error) = (death.worker, failure.error);
            if let Some(why) = &death.final_because {
                let message = format!("{}, and is not replaced: {why}", error.message());
                let failure = root.consequence(error.reworded(Code::WorkerDied, message));
                self.outcomes.report(&failure);
                self.workers[worker].set_final_death(failure);
            }
            let (incarnation, will_be_replaced) =
                (self.plane.worker(worker).incarnation, death.final_because.is_none());
            let status = if will_be_replaced { WorkerStatus::Starting } else { WorkerStatus::Gone };
            self.reset_worker(worker, status);
            let (worker, pid) = (self.plane.layout.worker_id(worker), death.pid);
            self.announce(&Event::Died { worker, incarnation, pid, error, will_be_replaced });
        }
    }

    /// Ends every task, once the supervisor and all workers are gone. `cause` is how that came
    /// about, unless the runtime was closed.
    pub(super) fn end(&mut self, cause: Option<Error>) {
        self.retire_all();
        self.workers.all().for_each(|worker| self.receive_messages(worker));
        let closed = || Error::new(Code::Closed, "the runtime was closed");
        let root = self.outcomes.root(cause.clone().unwrap_or_else(closed));
        let lost = self.workers.all().flat_map(|worker| self.stop_tasks_of(worker, &root, false));
        let lost = lost.collect();
        self.fail_stopped(lost);
        self.close_heap();
        self.supervisor.disconnect();
        self.lifecycle.end(cause.is_some().then(|| root.clone()));
        for worker in self.workers.all() {
            let WorkerRow { incarnation, pid, status } = self.plane.worker(worker);
            self.reset_worker(worker, WorkerStatus::Gone);
            if let Some(error) = cause.clone().filter(|_| status != WorkerStatus::Gone) {
                let (worker, will_be_replaced) = (self.plane.layout.worker_id(worker), false);
                self.announce(&Event::Died { worker, incarnation, pid, error, will_be_replaced });
            }
        }
        self.advance_pools();
        if cause.is_some() {
            self.outcomes.report(&root);
        }
        self.subscribers.close();
    }

    /// In place of [`Self::end`], if that has panicked: every wait and call gives `error`.
    pub(super) fn end_broken(&mut self, error: Error) {
        let failure = self.outcomes.root(error);
        self.outcomes.report(&failure);
        self.lifecycle.end_broken(failure);
        self.supervisor.disconnect();
        self.subscribers.close();
        self.channels.take_wakers().for_each(|waker| self.effects.wake(waker));
        self.pools.take_wakers().for_each(|waker| self.effects.wake(waker));
        self.outcomes.take_wakers().for_each(|waker| self.effects.wake(waker));
        self.effects.wake_waiters();
    }

    fn announce(&mut self, event: &Event) {
        self.trace().into_iter().for_each(|tracer| tracer.on_event(event));
        self.subscribers.send(event);
    }

    /// Gives each task that dies with `worker` its error, and returns them with whether they had started.
    fn stop_tasks_of(
        &mut self,
        worker: usize,
        death: &Failure,
        hands_over: bool,
    ) -> Vec<(bool, TaskId)> {
        let mut lost = Vec::new();
        // There may be many tasks that never started, and the stack is not theirs.
        let (stack, cause) =
            (&death.error.facts().stack, death.error.clone().with(|facts| facts.stack = None));
        let streams = self.plane.layout.streams_of(worker);
        for task in
            self.streams.late_in(streams.clone()).into_iter().chain(self.streams.tasks_in(streams))
        {
            let stream = &self.plane.streams[task.stream()];
            // If the timeline was overwritten, any of them may have run.
            let is_trusted = !self.streams.is_corrupt(task.stream());
            let started = self.streams.is_late(task) || stream.claims.has_started(task.number());
            let is_handed_over =
                hands_over && !started && is_trusted && stream.lane != Lane::Service;
            let (state, code) = (&self.streams[task].state, death.error.code());
            if state.is_settled() || state.is_open() && is_handed_over {
                continue;
            }
            // Once a launch is committed, its other streams may have succeeded already.
            if started && !self.abort_launch(task) && is_trusted {
                self.deliver(task, Ok(()), None);
                continue;
            }
            let failure = match state {
                TaskState::Stopping(failure) if code == Code::Closed => {
                    self.with_stack(task, failure, &[])
                }
                TaskState::Stopping(failure) => {
                    let message = format!("{}; {}", failure.error.message(), death.error.message());
                    let error = self.with_stack(task, failure, &[]).error;
                    failure.consequence(error.reworded(error.code(), message).with(|facts| {
                        facts.signal = death.error.facts().signal;
                        facts.stack =
                            facts.stack.take().or_else(|| stack.clone().filter(|_| started));
                    }))
                }
                _ => {
                    let state = if started { "it was running when" } else { "it never started:" };
                    let error = cause.reworded(code, format!("{state} {}", cause.message()));
                    let error = error.with(|facts| facts.stack = stack.clone().filter(|_| started));
                    death.consequence(self.about(task, error, Some(started)))
                }
            };
            self.streams[task].state = TaskState::Stopping(failure);
            lost.push((started, task));
        }
        lost
    }

    /// Returns false if `task` is a rank of a graph's launch that has been committed.
    fn abort_launch(&self, task: TaskId) -> bool {
        let first = self.streams[task].launch();
        first.is_none_or(|first| self.plane.streams[first.stream()].launches.abort(first.number()))
    }

    /// Those of the first death first, and running tasks before queued ones: `sync` and `close` report
    /// the first.
    fn fail_stopped(&mut self, mut lost: Vec<(bool, TaskId)>) {
        let failure_of = |scheduler: &Self, task: TaskId| match &scheduler.streams[task].state {
            TaskState::Stopping(failure) => Some(failure.clone()),
            _ => None,
        };
        lost.sort_by_cached_key(|(started, task)| {
            (failure_of(self, *task).is_some_and(|it| it.error.cause().is_some()), !started)
        });
        for (_, task) in lost {
            failure_of(self, task).into_iter().for_each(|failure| self.fail(task, failure));
        }
    }

    /// Finishes a dead worker's settled tasks in its stead, and says where its replacement begins.
    fn reset_worker(&mut self, worker: usize, status: WorkerStatus) {
        let plane = self.plane.clone();
        let streams = plane.layout.streams_of(worker);
        let was_overwritten = streams.clone().any(|stream| self.streams.is_corrupt(stream));
        for stream in streams.clone() {
            let shared = &plane.streams[stream];
            if was_overwritten {
                shared.timeline.forget_after(self.streams.retired()[stream]);
            }
            while let Some(task) = self.streams.head(stream)
                && self.streams[task].state.is_settled()
            {
                self.finish_for_worker(task);
            }
            self.dirty_repeats(stream);
            shared.replies.reset();
            self.trace().into_iter().for_each(|tracer| tracer.reset_stream(stream));
            shared.set_first_task(self.streams.retired()[stream] + 1);
            let unfinished = self.streams.set_corrupt(stream, false);
            self.free_unfinished(unfinished);
        }
        plane.channels[worker].pipe.reset();
        let unfinished = self.channels.inbox(worker).reset();
        self.free_unfinished(unfinished);
        let incarnation = plane.worker(worker).incarnation + 1;
        plane.set_worker(worker, WorkerRow { incarnation, pid: 0, status });
        plane.streams[plane.layout.stream(worker, Lane::MAIN)].ring_bell().wake_all();
        plane.streams[streams].iter().for_each(|stream| stream.timeline.bell().wake_all());
        self.dirty_bindings(worker);
        for arg in self.workers[worker].bindings.unbind_all() {
            self.drop_reference(arg.buffer.slot);
        }
        self.close_persistent_of(worker);
        self.effects.wake_waiters();
    }

    fn free_unfinished(&mut self, unfinished: ReplyBuffer) {
        let bytes = unfinished.len() as u64;
        if bytes > 0 {
            self.effects.free_without_blocking(unfinished, bytes);
        }
    }

    fn finish_for_worker(&mut self, task: TaskId) {
        let has_succeeded = matches!(self.streams[task].state, TaskState::Succeeded);
        let status = if has_succeeded { Status::Done } else { Status::Failed };
        self.plane.streams[task.stream()].timeline.finish(task.number(), status as u8, &[]);
        // Whoever waits for the value would wait for ever. Readers of failed tasks' data are withdrawn by now.
        if !self.lifecycle.has_ended() && self.will_write(task).is_some() {
            self.write_value_of(task, true);
        }
        // The worker may have died between writing a signal and ringing its bell.
        self.wake_signal_of(task);
        self.release(task);
    }
}
