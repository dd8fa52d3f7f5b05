//! The ranks of a session, and what has become of them.

use chipfork_protocol::{
    Code, CommStatus, Command, Error, Header, Mark, Result, Status, StreamPlane, TaskId,
    WaitReport, WorkerId, WorkerStatus,
};
use chipfork_shm::Completion;
use rustix::process::{Pid, test_kill_process};
use smallvec::SmallVec;

use super::subset::{MAX_RANKS, filter, first_ranks, mix, ranks_in};
use crate::handle::TaskHandle;
use crate::state::Worker;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    /// It may still make calls, if it has started at all.
    Present,
    Returned,
    Failed,
}

#[derive(Clone, Copy)]
struct Member {
    chip: usize,
    /// `None` in a hook.
    task: Option<TaskId>,
}

pub(super) struct Peers {
    pub(super) worker: &'static Worker,
    /// The session's key.
    pub(super) key: u64,
    pub(super) rank: usize,
    members: SmallVec<[Member; 8]>,
    /// In a graph.
    step: Option<u32>,
}

impl Peers {
    pub(super) fn of_task(
        worker: &'static Worker,
        command: &Command<'_>,
        step: Option<u32>,
    ) -> Result<Self> {
        let (plane, malformed) = (&worker.plane, || Error::malformed("rank"));
        let member = |task: TaskId| {
            let stream = plane.streams.get(task.stream())?;
            Some(Member { chip: stream.worker.checked_sub(plane.layout.hosts)?, task: Some(task) })
        };
        let members: Option<SmallVec<[Member; 8]>> = command.group().map(member).collect();
        let members = members.filter(|it| it.len() <= MAX_RANKS).ok_or_else(malformed)?;
        let is_own = |rank: &usize| {
            members.get(*rank).is_some_and(|it| WorkerId::Chip(it.chip) == worker.info.id)
        };
        let rank = command.rank.filter(is_own).ok_or_else(malformed)?;
        let first = members[0].task.map_or(0, TaskId::to_bits);
        let key = mix(mix(plane.get(Header::Family), first), step.unwrap_or(0).into());
        Ok(Self { worker, key, rank, members, step })
    }

    pub(super) fn of_hooks(worker: &'static Worker) -> Self {
        let info = &worker.info;
        let members = (0..info.world_size).map(|chip| Member { chip, task: None }).collect();
        // The only chip is a whole group, however it was replaced.
        let run = if info.world_size == 1 { info.incarnation } else { info.epoch };
        let key = mix(mix(worker.plane.get(Header::Family), 0), run.into());
        Self { worker, key, rank: info.rank, members, step: None }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub(super) fn all(&self) -> u64 {
        first_ranks(self.len())
    }

    /// The ranks of `set` but this one.
    #[inline]
    pub(super) fn others(&self, set: u64) -> u64 {
        set & !(1 << self.rank)
    }

    #[inline]
    pub(super) fn chip(&self, rank: usize) -> usize {
        self.members[rank].chip
    }

    #[inline]
    pub(super) fn status(&self, rank: usize) -> &'static CommStatus {
        &self.worker.plane.comms[self.chip(rank)]
    }

    #[inline]
    pub(super) fn own(&self) -> &'static CommStatus {
        self.status(self.rank)
    }

    #[inline]
    fn task(&self, rank: usize) -> Option<(&'static StreamPlane, u64)> {
        let task = self.members[rank].task?;
        Some((&self.worker.plane.streams[task.stream()], task.number()))
    }

    /// What the wait reports of `rank` are filed under.
    pub(super) fn number(&self, rank: usize) -> u64 {
        self.members[rank].task.map_or(WaitReport::HOOK, TaskId::number)
    }

    #[inline]
    pub(super) fn wake(&self, ranks: u64) {
        ranks_in(ranks).for_each(|rank| self.status(rank).bell().ring(1));
    }

    /// As [`Self::wake`], for news that ends no short wait.
    #[inline]
    pub(super) fn wake_long_waits(&self, ranks: u64) {
        ranks_in(ranks).for_each(|rank| self.status(rank).bell().ring(0));
    }

    #[inline]
    pub(super) fn check_stop(&self) -> Result<()> {
        let worker = self.worker;
        match self.task(self.rank) {
            Some((stream, number)) => TaskHandle { worker, stream, number }.check_stop(),
            None if worker.plane.is_closing() => {
                Err(Error::new(Code::Closed, "the runtime is closing"))
            }
            None => Ok(()),
        }
    }

    /// Whether the application has told this rank to stop, or of another's failure.
    #[inline]
    pub(super) fn is_flagged(&self) -> bool {
        self.has_peer_failed() || self.check_stop().is_err()
    }

    #[inline]
    fn has_peer_failed(&self) -> bool {
        self.task(self.rank).is_some_and(|(stream, number)| stream.claims.has_peer_failed(number))
    }

    pub(super) fn presence(&self, rank: usize) -> Presence {
        let by_plane = match self.task(rank) {
            Some((stream, number)) => self.presence_of_task(stream, number),
            None => self.presence_of_hook(rank),
        };
        match by_plane {
            Presence::Present if self.status(rank).has_returned(self.key) => Presence::Returned,
            presence => presence,
        }
    }

    fn presence_of_task(&self, stream: &StreamPlane, number: u64) -> Presence {
        let has_left = |step| {
            let mark = stream.mark(number);
            mark >= Mark::after_step(step) || mark.step() == step && mark == mark.returned()
        };
        match stream.timeline.completion(number) {
            Completion::Finished(status) if !Status::has_outputs(status) => Presence::Failed,
            // The application tells of a failure before it uses the failed task's slot again.
            Completion::Overwritten if self.has_peer_failed() => Presence::Failed,
            Completion::Finished(_) | Completion::Overwritten => Presence::Returned,
            Completion::Pending if stream.claims.is_withdrawn(number) => Presence::Failed,
            Completion::Pending if stream.claims.is_stopping(number) => Presence::Failed,
            Completion::Pending if self.step.is_some_and(has_left) => Presence::Returned,
            Completion::Pending => Presence::Present,
        }
    }

    /// A hook's failure or death is the supervisor's to act on: it ends the start, or the group.
    fn presence_of_hook(&self, rank: usize) -> Presence {
        let plane = &self.worker.plane;
        let row = plane.worker(plane.layout.worker_number(WorkerId::Chip(rank)));
        // Just after a group's restart, the rows may still be those of the dead.
        let is_alive =
            || Pid::from_raw(row.pid as i32).is_some_and(|it| test_kill_process(it).is_ok());
        let is_serving = row.status == WorkerStatus::Ready && is_alive();
        if is_serving || self.status(rank).hook() == Some((self.worker.info.epoch, true)) {
            Presence::Returned
        } else if row.status == WorkerStatus::Gone {
            Presence::Failed
        } else {
            Presence::Present
        }
    }

    /// The other ranks with this `presence`.
    pub(super) fn others_with(&self, presence: Presence) -> u64 {
        filter(self.others(self.all()), |rank| self.presence(rank) == presence)
    }

    /// Whether `rank` will read nothing more.
    pub(super) fn is_done(&self, rank: usize) -> bool {
        self.status(rank).has_verdict(self.key) || self.presence(rank) != Presence::Present
    }

    /// Fails if the ranks disagree, this one must stop, or another has failed.
    pub(super) fn check(&self) -> Result<()> {
        // A rank publishes its verdict before it fails with it.
        let (stop, failed) = (self.check_stop(), self.others_with(Presence::Failed));
        let verdict = |rank| self.status(rank).verdict(self.key);
        if let Some(text) = ranks_in(self.others(self.all())).find_map(verdict) {
            return Err(Error::new(Code::InvalidProgram, text));
        }
        stop?;
        if failed == 0 {
            return Ok(());
        }
        let message = format!("{} failed or was stopped", self.names(failed));
        Err(Error::new(Code::UpstreamFailed, message)
            .with(|facts| facts.phase = Some(WaitReport::PHASE.into())))
    }

    fn barriers(&self, rank: usize) -> u64 {
        self.task(rank).map_or(0, |(stream, number)| stream.mark(number).barriers())
    }

    /// A number that changes whenever any rank does something that may end a wait.
    pub(super) fn version(&self) -> u64 {
        ranks_in(self.all()).fold(self.key, |sum, rank| {
            sum.wrapping_add(self.status(rank).activity()).wrapping_add(self.barriers(rank))
        })
    }

    /// Has the ranks that wait for this one at a barrier read their pipes, and report their waits.
    pub(super) fn wake_barrier_waiters(&self) {
        let ahead = filter(self.all(), |rank| self.barriers(rank) > self.barriers(self.rank));
        if ahead != 0 {
            ranks_in(ahead).for_each(|rank| self.status(rank).ask_to_report(self.number(rank)));
            // They sleep on the bell of whichever rank they miss first.
            for (stream, number) in ranks_in(self.all()).filter_map(|rank| self.task(rank)) {
                stream.timeline.bell().ring(StreamPlane::arrival_target(number));
            }
        }
    }

    /// The chips of `ranks`, as a set.
    pub(super) fn chips(&self, ranks: u64) -> u64 {
        ranks_in(ranks).fold(0, |chips, rank| chips | 1 << self.chip(rank))
    }

    pub(super) fn names(&self, ranks: u64) -> String {
        let name = |rank| format!("rank {rank} (chip {})", self.chip(rank));
        ranks_in(ranks).map(name).collect::<Vec<_>>().join(", ")
    }
}
