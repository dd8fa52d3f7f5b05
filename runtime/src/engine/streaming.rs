//! Tasks that stream items or answer late: taking in their messages, and pacing their kernels.
//!
//! A task that answers late leaves its ring when its kernel returns. Its record lives on until the
//! answer comes, or its worker dies.

use std::sync::atomic::Ordering;

use chipfork_protocol::{Code, Lane, MessageKind, Result, Status, TaskId};
use smallvec::SmallVec;

use super::failure::Failure;
use super::reply::Reply;
use super::scheduler::Scheduler;
use super::state::{Channel, Flow, TaskState};

impl Scheduler {
    /// Takes in all that a worker's tasks have sent.
    pub(super) fn receive_messages(&mut self, worker: usize) {
        let stream = self.plane.layout.stream(worker, Lane::MAIN);
        if self.streams.is_corrupt(stream) {
            return;
        }
        self.channels.inbox(worker).fill_from(&self.plane.channels[worker]);
        let mut last = None;
        while let Some((header, bytes)) = self.channels.inbox(worker).pop() {
            let task = TaskId::new(stream, header.number);
            if last != Some(task) {
                last.take().into_iter().for_each(|earlier| self.update_channel(earlier));
                if !self.streams.is_unsettled(task) {
                    continue;
                }
                self.channel_of(task).mark_open();
            }
            last = Some(task).filter(|_| header.kind == MessageKind::Item);
            match header.kind {
                MessageKind::Item => {
                    if let Some(unwanted) = self.channels.get_or_insert(task).push(bytes) {
                        self.discard_item(&unwanted);
                    }
                }
                kind if self.streams.is_late(task) => self.on_answer(task, kind, bytes),
                kind => self.channels.get_or_insert(task).early_answer = Some((kind, bytes)),
            }
        }
        last.into_iter().for_each(|task| self.update_channel(task));
        if self.channels.inbox(worker).is_corrupt() {
            self.mark_corrupt(stream);
        }
    }

    /// The channel of a task that is not settled; a new one if it has none.
    pub(super) fn channel_of(&mut self, task: TaskId) -> &mut Channel {
        if self.channels.get(task).is_none() {
            let (record, channel) = (&self.streams[task], self.channels.get_or_insert(task));
            channel.has_handle = record.ticket.is_some();
            if !record.state.is_open() {
                channel.stop();
            }
            if record.ticket.is_some_and(|ticket| self.outcomes.is_awaited(ticket)) {
                channel.keep_items();
            }
        }
        self.channels.get_or_insert(task)
    }

    /// Tells the task's reader and its worker of a change to its channel.
    pub(super) fn update_channel(&mut self, task: TaskId) {
        let worker = self.worker_of(task.stream());
        let Some(channel) = self.channels.get(task) else { return };
        if channel.has_streamed()
            && !channel.has_handle
            && !channel.has_reader()
            && channel.end.is_none()
        {
            self.abandon_items(task);
        }
        let channel = self.channels.get_or_insert(task);
        if let Some(update) = channel.take_update(task.number()) {
            self.workers.tell(worker).update_channel(update);
            self.effects.flush();
        }
        let is_newly_held_back = channel.take_is_newly_held_back();
        if channel.is_ready()
            && let Some(waker) = channel.waker.take()
        {
            self.channels.inbox(worker).wakers -= 1;
            self.effects.wake(waker);
        }
        if let Some(channel) = self.channels.remove_if_unused(task) {
            self.discard_blocks(task, true);
            self.effects.free(channel);
        }
        if is_newly_held_back {
            // Whoever waits for a later task must let it go on. Threads do that themselves.
            self.effects.wake_waiters();
            self.effects.wake_monitor();
            self.channels.note_newly_held_back();
        }
    }

    /// The ranks of `task`, itself included, that are not settled.
    fn unsettled_ranks(&self, task: TaskId) -> SmallVec<[TaskId; 4]> {
        let group = Some(task)
            .filter(|it| self.streams.is_unsettled(*it))
            .map(|it| self.streams[it].group());
        let ranks = group.flatten().map_or(std::slice::from_ref(&task), |group| &group.tasks);
        ranks.iter().copied().filter(|rank| self.streams.is_unsettled(*rank)).collect()
    }

    /// The unsettled ranks of `task` that go on without a handle, since only another's answer is wanted.
    pub(super) fn detached_ranks(&mut self, task: TaskId) -> SmallVec<[TaskId; 4]> {
        let mut ranks = self.unsettled_ranks(task);
        ranks
            .retain(|rank| self.channels.get(*rank).is_some_and(|it| it.flow() == Flow::Discarded));
        ranks
    }

    /// Nobody will read the items of `task`, so it is told to stop, and with it the other ranks that
    /// have no reader. If its own handle is gone, ranks that still have theirs are left to their
    /// holders. No worker is killed for that.
    pub(super) fn abandon_items(&mut self, task: TaskId) {
        if self
            .channels
            .get(task)
            .is_some_and(|it| matches!(it.flow(), Flow::Discarded | Flow::Abandoned))
        {
            return;
        }
        let has_handle = self.channels.get(task).is_some_and(|it| it.has_handle);
        for rank in self.unsettled_ranks(task) {
            if let Some(group) = self.streams[rank].group() {
                group.is_abandoned.store(true, Ordering::Relaxed);
            }
            let channel = self.channel_of(rank);
            if !channel.has_reader() && (has_handle || !channel.has_handle) {
                self.drop_items(rank, Flow::Abandoned);
            }
        }
    }

    /// Whether `task` is an unsettled rank of a group in which some rank's items were abandoned.
    fn is_in_abandoned_group(&self, task: TaskId) -> bool {
        self.streams.is_unsettled(task)
            && self.streams[task].group().is_some_and(|it| it.is_abandoned.load(Ordering::Relaxed))
    }

    #[cold]
    pub(super) fn on_handle_dropped(&mut self, task: TaskId) {
        self.channels.get(task).into_iter().for_each(|channel| channel.has_handle = false);
        // A group's handle goes rank by rank, and this rank may have streamed nothing.
        if self.is_in_abandoned_group(task) && !self.channel_of(task).has_reader() {
            self.abandon_items(task);
        }
        self.update_channel(task);
    }

    pub(super) fn drop_items(&mut self, task: TaskId, flow: Flow) {
        let items = self.channel_of(task).drop_items(flow);
        if !items.is_empty() {
            items.iter().for_each(|item| self.discard_item(item));
            self.effects.free(items);
        }
        self.update_channel(task);
    }

    /// Whether `failure` only says that `task` stopped because its reader, or a peer's, had gone.
    pub(super) fn is_from_abandoning(&mut self, task: TaskId, failure: &Failure) -> bool {
        failure.error.cause().unwrap_or(&failure.error).code() == Code::Cancelled
            && (self.channels.get(task).is_some_and(|channel| channel.flow() == Flow::Abandoned)
                || self.is_in_abandoned_group(task))
    }

    /// Whether an earlier rank's reader was given a failure with the same first cause. That one has
    /// been reported, and a reader who has seen it need not hear it again from `sync`.
    pub(super) fn is_told_to_reader(&mut self, task: TaskId, failure: &Failure) -> bool {
        let Some(group) = self.streams[task].group() else { return false };
        let is_told = group.reader_failure.get() == Some(failure);
        if self.channels.get(task).is_some_and(|channel| channel.has_reader()) {
            group.reader_failure.get_or_init(|| failure.clone());
        }
        is_told
    }

    /// A thread is about to wait for `task`. Lets the kernels go on that it would otherwise wait for
    /// in vain: those that nobody reads yet and, if the wait `is_endless`, `task`'s own.
    #[cold]
    pub(super) fn release_held_back(&mut self, task: TaskId, is_endless: bool) {
        for rank in self.unsettled_ranks(task) {
            if let Some(channel) = self.channels.get(rank)
                && (!channel.has_reader() || is_endless)
            {
                channel.keep_items();
                self.update_channel(rank);
            }
        }
        self.release_needed(|_| vec![task]);
    }

    /// As [`Self::release_held_back`], for futures that were polled before a kernel was held back.
    pub(super) fn release_for_futures(&mut self) {
        if self.channels.take_has_newly_held_back() {
            self.retire_all();
            self.release_needed(Self::tasks_with_wakers);
        }
    }

    /// Lets the kernels go on that wait for a first reader, if the `awaited` tasks wait for them.
    fn release_needed(&mut self, awaited: impl FnOnce(&mut Self) -> Vec<TaskId>) {
        let mut stuck = Vec::new();
        self.for_each_busy(|Self { streams, channels, .. }, stream| {
            let is_stuck =
                |head: &_| channels.get(*head).is_some_and(|it| it.awaits_first_reader());
            stuck.extend(streams.head(stream).filter(is_stuck));
        });
        if stuck.is_empty() {
            return;
        }
        let mut awaited = awaited(self);
        // A rank that answers late has left its ring, but its answer may need its peers.
        let late = awaited.iter().filter(|task| self.streams.is_late(**task));
        let peers: Vec<_> = late.flat_map(|task| self.unsettled_ranks(*task)).collect();
        awaited.extend(peers);
        let needed = self.needed_tasks(awaited);
        for task in stuck.into_iter().filter(|task| task.number() <= needed[task.stream()]) {
            self.channels.get_or_insert(task).keep_items();
            self.update_channel(task);
        }
    }

    /// The queued and late tasks whose end, next item or ring slot a future waits for.
    fn tasks_with_wakers(&mut self) -> Vec<TaskId> {
        let mut tasks = self.streams.tasks_in(self.streams.all());
        tasks.extend(self.streams.late_in(self.streams.all()));
        tasks.retain(|task| {
            self.streams[*task].ticket.is_some_and(|ticket| self.outcomes.is_awaited(ticket))
                || self.channels.get(*task).is_some_and(|channel| channel.waker.is_some())
        });
        let full = self.streams.all().filter(|stream| self.permits.is_awaited(*stream));
        tasks.extend(full.filter_map(|stream| self.streams.head(stream)));
        tasks
    }

    /// Passes on a request to stop, for a task that may be answering late.
    pub(super) fn stop_channel(&mut self, task: TaskId) {
        self.channels.get(task).into_iter().for_each(Channel::stop);
        self.update_channel(task);
    }

    /// Tells a task's reader how it ended.
    #[cold]
    pub(super) fn end_channel(&mut self, task: TaskId, outcome: &Result<(), Failure>) {
        if let Some(channel) = self.channels.get(task) {
            channel.end = Some(outcome.clone());
            self.update_channel(task);
        }
    }

    /// Takes the first task out of its ring. Its kernel has returned, and will answer later.
    pub(super) fn retire_unanswered(&mut self, task: TaskId) {
        let mut record = self.streams[task].take_unanswered();
        if let Some(label) = self.label(task) {
            record.extras_mut().label = Some(label);
        }
        self.release(task);
        let has_peer_failed = record.group().is_some_and(|it| it.first_failure.get().is_some());
        self.streams.add_late(task, record);
        let channel = self.channel_of(task);
        channel.mark_open();
        if has_peer_failed {
            channel.note_peer_failure();
        }
        match channel.early_answer.take() {
            Some((kind, bytes)) => self.on_answer(task, kind, bytes),
            None => self.update_channel(task),
        }
    }

    fn on_answer(&mut self, task: TaskId, kind: MessageKind, bytes: Reply) {
        match (&self.streams[task].state, kind) {
            (_, MessageKind::Value) => {
                self.deliver(task, Ok(()), Some(bytes));
                self.forget_late(task);
            }
            (TaskState::Stopping(failure), _) => self.fail(task, failure.clone()),
            _ => {
                let failure = self.failure_from(task, Status::Failed, &bytes.bytes());
                let is_own = !self.is_from_abandoning(task, &failure);
                let group = self.streams[task].group().filter(|_| is_own).cloned();
                self.fail(task, failure);
                self.on_own_error(group);
            }
        }
    }

    /// Drops the record of a settled task, if that answered late.
    pub(super) fn forget_late(&mut self, task: TaskId) {
        if let Some(record) = self.streams.remove_late(task) {
            record.timer.inspect(|(time, _)| self.timers.remove(*time, task));
            self.effects.wake_waiters();
        }
    }

    /// For the close, after which no kernel gets more room: ends the tasks that wait for some.
    pub(super) fn stop_unread_streams(&mut self) {
        self.workers.all().for_each(|worker| self.receive_messages(worker));
        let is_stuck =
            |channel: &Channel| channel.is_held_back() || channel.flow() == Flow::Abandoned;
        let stuck = self.channels.iter().filter(|(_, channel)| is_stuck(channel));
        for task in stuck.map(|(task, _)| task).collect::<Vec<_>>() {
            let ranks = self.unsettled_ranks(task);
            ranks.iter().for_each(|rank| self.streams[*rank].quiet = true);
            let root = self.outcomes.root(chipfork_protocol::Error::new(Code::Closed, ""));
            self.stop(ranks, &root, "the runtime was closed while its items were not being read");
        }
    }
}
