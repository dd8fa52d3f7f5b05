//! Moving a pool's tasks from its queue to free workers, and collecting their outcomes.
//!
//! Whichever thread uses the pool does this, and the monitor does when none does. A worker normally
//! has one task at a time. Short tasks would spend most of their time on the way, so one worker may
//! be sent the next ones ahead. A free worker takes the oldest of those back before it takes any
//! from the queue, so tasks still start in the order of their submission.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use chipfork_protocol::{Code, Error, Op, Order, TaskId};

use super::failure::Failure;
use super::job::{Job, Terms};
use super::reply::Reply;
use super::scheduler::Scheduler;
use super::state::{Flow, Member, Place, Sent, TaskPool};
use super::time::earlier;

/// The most tasks that a worker is sent ahead.
const MAX_AHEAD: usize = 256;
/// How long a worker that has served its tasks gets to exit.
const EXIT_GRACE: Duration = Duration::from_secs(10);
/// How often a task is tried while the application copies one of its buffers.
const COPY_INTERVAL: Duration = Duration::from_millis(1);
/// Longer parameters are freed after the unlock.
const LONG_PAYLOAD: usize = 16 << 10;

impl Scheduler {
    /// Runs `work` on the pool at `index`, if there is one.
    #[inline]
    pub(super) fn with_pool<T>(
        &mut self,
        index: usize,
        work: impl FnOnce(&mut Self, &mut TaskPool) -> T,
    ) -> Option<T> {
        let mut pool = self.pools.take(index)?;
        let result = work(self, &mut pool);
        self.pools.put_back(index, pool);
        Some(result)
    }

    /// For the monitor: advances all pools. Returns when to do so again, even if nothing is heard.
    pub(super) fn advance_pools(&mut self) -> Option<Instant> {
        let advance = |scheduler: &mut Self, pool: &mut TaskPool| {
            pool.next_look = scheduler.serve_pool(pool);
            pool.next_look
        };
        self.pools.all().map(|index| self.with_pool(index, advance).flatten()).fold(None, earlier)
    }

    /// Collects the tasks that have ended, and gives free workers the next.
    pub(super) fn advance_pool(&mut self, pool: &mut TaskPool) {
        let next_look = self.serve_pool(pool);
        if next_look.is_some() && pool.next_look.is_none() {
            pool.next_look = next_look;
            self.effects.wake_monitor();
        }
    }

    /// Returns when the monitor must look again, if no worker is going to tell it to.
    fn serve_pool(&mut self, pool: &mut TaskPool) -> Option<Instant> {
        let now = Instant::now();
        pool.burst_until = pool.burst_until.filter(|end| now < *end);
        (0..pool.members.len()).for_each(|member| self.collect(pool, member, now));
        if let Some(failure) = pool.first_queued().and_then(|_| self.pool_refusal(pool)) {
            while let Some(id) = pool.first_queued() {
                self.outcomes.report(&failure);
                self.end_entry(pool, id, Err(failure.clone()));
            }
        }
        if !self.lifecycle.is_open() {
            return None;
        }
        self.replace_spent_workers(pool);
        self.feed_free_workers(pool, now);
        self.send_ahead(pool, now);
        if pool.first_queued().is_none() && pool.ahead.is_none() {
            return None;
        }
        // The end of a copy that is in a task's way wakes only waiting threads.
        if std::mem::take(&mut pool.awaits_copy) {
            return Some(now + COPY_INTERVAL);
        }
        // In a burst, hearing of each task's end would cost more than the task.
        if pool.burst_until.is_none() {
            for member in &mut pool.members {
                if self.streams.backlog(member.stream) > 0
                    && self.streams.is_retired(member.watched)
                {
                    member.watched = self.streams.last(member.stream);
                    self.watch(member.watched);
                }
            }
        }
        pool.burst_until
    }

    /// Why the pool can never start another task, if that is so.
    pub(super) fn pool_refusal(&mut self, pool: &TaskPool) -> Option<Failure> {
        if !self.lifecycle.is_open() {
            let closed = Error::new(Code::Closed, "it never started: the runtime was closed");
            let fatal_error = self.lifecycle.fatal_error().cloned();
            return Some(fatal_error.unwrap_or_else(|| self.outcomes.root(closed)));
        }
        let mut deaths = pool.members.iter().map(|it| self.workers[it.worker].final_death());
        let last = deaths.try_fold(None, |_, death| death.map(Some))??;
        let message = format!("the pool has no worker left: {}", last.error.message());
        Some(last.consequence(last.error.reworded(Code::WorkerDied, message)))
    }

    fn collect(&mut self, pool: &mut TaskPool, member: usize, now: Instant) {
        self.retire(pool.members[member].stream);
        let mut ended = 0;
        while let Some(&sent) = pool.members[member].sent.front() {
            let has_outcome = self.outcomes.get(sent.ticket).is_some();
            if !has_outcome && !self.streams.is_retired(sent.task) {
                self.discard_items(sent.task);
                break;
            }
            pool.members[member].sent.pop_front();
            ended += 1;
            if has_outcome {
                self.on_attempt_ended(pool, sent);
            } else {
                pool.members[member].late.push(sent);
            }
        }
        if ended > 0 {
            pool.burst_until = pool.members[member].on_ended(ended, now).or(pool.burst_until);
        }
        for sent in std::mem::take(&mut pool.members[member].late) {
            if self.outcomes.get(sent.ticket).is_some() {
                self.on_attempt_ended(pool, sent);
            } else {
                self.discard_items(sent.task);
                pool.members[member].late.push(sent);
            }
        }
    }

    /// A pool's task has no reader, so its kernel must not wait for one.
    fn discard_items(&mut self, task: TaskId) {
        if !self.channels.is_empty()
            && self.channels.get(task).is_some_and(|it| it.flow() != Flow::Discarded)
        {
            self.drop_items(task, Flow::Discarded);
        }
    }

    fn on_attempt_ended(&mut self, pool: &mut TaskPool, Sent { id, task, ticket }: Sent) {
        let mut reply = Reply::default();
        let Some(Err(failure)) = self.release_ticket(task, ticket, &mut reply).0 else {
            pool.entry(id).answered_by = Some(task);
            return self.end_entry(pool, id, Ok(reply));
        };
        // A kernel can return these codes too, but only a death says whether the task had started.
        let is_death = matches!(failure.error.code(), Code::WorkerDied | Code::StartFailed);
        let retries = &mut pool.entry(id).job.retries;
        match failure.error.facts().started.filter(|_| is_death && self.lifecycle.is_open()) {
            Some(false) => pool.requeue(id),
            Some(true) if *retries > 0 => {
                *retries -= 1;
                pool.requeue(id);
            }
            _ => {
                self.outcomes.report(&failure);
                self.end_entry(pool, id, Err(failure));
            }
        }
    }

    /// Gives a pool's task its outcome, and lets go of its buffers.
    fn end_entry(&mut self, pool: &mut TaskPool, id: u64, outcome: Result<Reply, Failure>) {
        let entry = pool.entry(id);
        let (job, has_handle) = (std::mem::take(&mut entry.job), entry.has_handle);
        let place = std::mem::replace(&mut entry.place, Place::Ended(outcome));
        if let Some(waker) = entry.waker.take() {
            self.effects.wake(waker);
        }
        if entry.is_awaited {
            self.effects.wake_waiters();
        }
        self.wake_futures_of_pool_task(id);
        job.args.iter().for_each(|arg| self.drop_reference(arg.buffer.slot));
        if job.payload.len() > LONG_PAYLOAD {
            let bytes = job.payload.len() as u64;
            self.effects.free_without_blocking(job, bytes);
        }
        if !has_handle {
            self.forget_entry(pool, id);
        }
        if matches!(place, Place::Queued) {
            pool.trim_queue();
        }
    }

    /// Drops a task that has ended, and has no handle.
    pub(super) fn forget_entry(&mut self, pool: &mut TaskPool, id: u64) {
        if let Some(entry) = pool.remove(id)
            && let (Place::Ended(Ok(reply)), Some(task)) = (entry.place, entry.answered_by)
        {
            self.discard_reply(task, reply, entry.was_read);
        }
    }

    fn is_ready(&self, member: &Member) -> bool {
        self.takes_tasks(member.worker) && !self.streams.is_corrupt(member.stream)
    }

    fn is_free(&self, member: &Member) -> bool {
        self.streams.backlog(member.stream) == 0 && self.is_ready(member)
    }

    fn is_spent(&self, pool: &TaskPool, member: &Member) -> bool {
        let served = || member.tasks_served(self.plane.worker(member.worker).incarnation);
        pool.tasks_per_worker.is_some_and(|most| served() >= most)
    }

    fn replace_spent_workers(&mut self, pool: &TaskPool) {
        let Some(most) = pool.tasks_per_worker else { return };
        for member in &pool.members {
            if self.is_spent(pool, member) && self.is_free(member) && member.late.is_empty() {
                let (workers, grace) = (vec![member.worker], EXIT_GRACE);
                let id = self.begin_restart(&workers, false, None);
                let reason = format!("its pool replaces a worker after {most} tasks");
                self.order(&Order::Restart { id, workers, as_group: false, reason, grace });
            }
        }
    }

    /// Whether a task of the pool waits behind another in this worker's ring.
    fn has_tasks_waiting(&self, member: &Member) -> bool {
        member.sent.back().is_some_and(|last| self.is_waiting(last.task))
    }

    fn is_waiting(&self, task: TaskId) -> bool {
        self.streams.head(task.stream()).is_some_and(|head| head < task)
            && !self.plane.streams[task.stream()].claims.has_started(task.number())
    }

    fn feed_free_workers(&mut self, pool: &mut TaskPool, now: Instant) {
        pool.ahead = pool.ahead.filter(|member| self.has_tasks_waiting(&pool.members[*member]));
        if pool.ahead.is_some() && pool.burst_until.is_some() {
            return;
        }
        for index in 0..pool.members.len() {
            if pool.ahead.is_none() && pool.first_queued().is_none() {
                return;
            }
            let member = &pool.members[index];
            if self.is_free(member) && !self.is_spent(pool, member) {
                self.take_back_oldest(pool);
                while let Some(id) = pool.first_queued()
                    && !self.send(pool, index, id, now)
                {
                    if pool.first_queued() == Some(id) {
                        return;
                    }
                }
            }
        }
    }

    /// Returns the oldest task that was sent ahead, and has not started, to the queue.
    fn take_back_oldest(&mut self, pool: &mut TaskPool) {
        let Some(ahead) = pool.ahead else { return };
        let member = &mut pool.members[ahead];
        let mut candidates = member.sent.iter();
        let position =
            candidates.position(|it| self.is_waiting(it.task) && self.cancel(&[it.task]) == 1);
        match position.and_then(|position| member.sent.remove(position)) {
            Some(sent) => {
                self.release_ticket(sent.task, sent.ticket, &mut Reply::default());
                pool.requeue(sent.id);
            }
            None => pool.ahead = None,
        }
    }

    fn send_ahead(&mut self, pool: &mut TaskPool, now: Instant) {
        if pool.first_queued().is_none() || pool.tasks_per_worker.is_some() {
            return;
        }
        let is_fit = |member: &Member| member.is_soon_free(now) && self.is_ready(member);
        let chosen = match pool.ahead {
            Some(ahead) => Some(ahead).filter(|ahead| is_fit(&pool.members[*ahead])),
            None => pool.members.iter().position(is_fit),
        };
        let Some(index) = chosen else { return };
        let most = MAX_AHEAD.min(self.plane.layout.ring_slots / 2) as u64;
        while self.streams.backlog(pool.members[index].stream) < most
            && let Some(id) = pool.first_queued()
            && pool.entry(id).job.is_movable()
            && self.send(pool, index, id, now)
        {
            pool.ahead = Some(index);
        }
    }

    /// Sends the first task in the queue to a worker that is ready and has room. Returns false if the
    /// task was refused, and so has ended, or if the application is copying one of its buffers.
    fn send(&mut self, pool: &mut TaskPool, member: usize, id: u64, now: Instant) -> bool {
        let Member { worker, stream, .. } = pool.members[member];
        let (incarnation, is_counted) =
            (self.plane.worker(worker).incarnation, pool.tasks_per_worker.is_some());
        let entry = pool.entry(id);
        let job = Job {
            stream,
            op: Op::Kernel,
            operand: entry.job.kernel,
            args: &entry.job.args,
            payload: &entry.job.payload,
            state: entry.job.takes_state.then_some(incarnation),
            ..Job::default()
        };
        // Before the task can start, since the supervisor reads it if the worker dies.
        let mark = self.streams.next(stream).number();
        let earlier_mark = self.plane.pool_mark(worker).swap(mark, Ordering::Relaxed);
        let (task, ticket) = match self.submit_unrecorded(&job) {
            Ok(Some(issued)) => issued,
            unsent => {
                self.plane.pool_mark(worker).store(earlier_mark, Ordering::Relaxed);
                if let Err(refusal) = unsent {
                    let failure = self.outcomes.root(refusal);
                    self.outcomes.report(&failure);
                    self.end_entry(pool, id, Err(failure));
                } else {
                    pool.awaits_copy = true;
                }
                return false;
            }
        };
        // The pool reports a failure itself, once no retry is left.
        self.streams[task].quiet = true;
        entry.place = Place::Sent(task);
        if std::mem::take(&mut entry.is_awaited) {
            self.effects.wake_waiters();
        }
        self.wake_futures_of_pool_task(id);
        if is_counted || entry.waker.is_some() || !entry.has_handle || !entry.job.is_movable() {
            self.watch(task);
        }
        pool.members[member].on_sent(Sent { id, task, ticket }, incarnation, now);
        pool.trim_queue();
        true
    }

    /// For a job that is not this thread's own, and so no part of a graph that it may be recording.
    #[inline]
    pub(super) fn submit_unrecorded(
        &mut self,
        job: &Job<'_>,
    ) -> Result<Option<(TaskId, u32)>, Error> {
        let paused = if self.recordings.is_empty() { None } else { self.recordings.pause() };
        let mut issued = None;
        let mut issue = |task, ticket| issued = Some((task, ticket));
        let outcome = self.attempt_any(&[*job], Terms::default(), None, &mut issue);
        paused.into_iter().for_each(|recording| self.recordings.resume(recording));
        outcome.map(|_| issued)
    }

    /// Ends a pool's task with `CANCELLED`, unless it has started or ended. Returns whether it did.
    pub(super) fn cancel_entry(&mut self, pool: &mut TaskPool, id: u64) -> bool {
        let Some(entry) = pool.unfinished(id) else { return false };
        if let Place::Sent(task) = entry.place {
            if self.cancel(&[task]) == 0 {
                return false;
            }
            let member = pool.members.iter_mut().find(|member| member.stream == task.stream());
            let sent = member.and_then(|member| {
                member.sent.remove(member.sent.iter().position(|sent| sent.id == id)?)
            });
            if let Some(sent) = sent {
                self.release_ticket(task, sent.ticket, &mut Reply::default());
            }
        }
        let error = Error::new(Code::Cancelled, "it was cancelled before it started");
        let failure = self.outcomes.root(error.with(|facts| facts.started = Some(false)));
        self.end_entry(pool, id, Err(failure));
        true
    }
}
