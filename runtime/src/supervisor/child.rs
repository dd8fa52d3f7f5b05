//! One live worker, as the supervisor knows it.

use std::time::Instant;

use chipfork_protocol::{Code, Error, WorkerId};
use chipfork_shm::Socket;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::exit::{Exit, oom_kills};
use super::parent_death::ParentDeathPipes;
use crate::procfs;

/// Why the supervisor killed a worker.
pub(super) enum Kill {
    /// For something that the worker did, such as missing a deadline.
    Single { reason: String, excused: bool },
    /// Because the application ordered a restart.
    Requested { reason: String },
    /// Because another worker of its group died.
    GroupRestart,
}

/// Why a worker died. Of a group's deaths, the least is the most likely to have caused the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cause {
    /// It crashed, or got a fatal signal from elsewhere.
    Signal,
    /// The supervisor killed it with a [`Kill::Single`].
    Killed { excused: bool },
    /// It exited or aborted, which is also how programs react to the loss of a peer.
    Exit,
    /// The supervisor killed it with a [`Kill::Requested`].
    Requested,
    /// It died by itself, but only after the supervisor had begun to kill its group.
    DuringGroupRestart,
    /// The supervisor killed it, or did not start it, because its group restarts.
    GroupRestart,
}

pub(super) struct Child {
    /// The pid is not reused until we reap the worker, so it is safe to signal.
    pub(super) pid: Pid,
    /// `None` once the worker has closed its end.
    pub(super) link: Option<Socket>,
    /// The phase of its start that it is in. `None` once it is ready.
    pub(super) phase: Option<String>,
    /// When its start times out, or its time to exit is up.
    pub(super) ready_by: Option<Instant>,
    /// What it reported as the reason for its exit.
    pub(super) reported_error: Option<Error>,
    /// Where it was just before it was killed.
    pub(super) stack: Option<String>,
    killed: Option<Kill>,
    /// The machine's count of out-of-memory kills when the worker was forked.
    oom_kills: Option<u64>,
    _death_pipes: ParentDeathPipes,
}

impl Child {
    pub(super) fn new(
        pid: Pid,
        link: Socket,
        death_pipes: ParentDeathPipes,
        ready_by: Option<Instant>,
    ) -> Self {
        Self {
            pid,
            link: Some(link),
            phase: Some("starting".into()),
            ready_by,
            reported_error: None,
            stack: None,
            killed: None,
            oom_kills: oom_kills(),
            _death_pipes: death_pipes,
        }
    }

    /// Kills the worker for a reason of its own. An `excused` kill does not count against the restart budget.
    pub(super) fn kill(&mut self, reason: &str, excused: bool) {
        self.record_kill(Kill::Single { reason: reason.into(), excused });
        self.kill_process_group();
    }

    /// Records why the worker is about to be killed, unless it is ending for an earlier reason.
    pub(super) fn record_kill(&mut self, kill: Kill) {
        self.ready_by = None;
        if self.killed.is_none() && !procfs::is_exiting(self.pid.as_raw_pid() as u32) {
            self.killed = Some(kill);
        }
    }

    /// Kills the worker and every process that it started.
    pub(super) fn kill_process_group(&self) {
        let _ = kill_process_group(self.pid, Signal::KILL);
        // A kernel may have moved the worker to another group.
        let _ = kill_process(self.pid, Signal::KILL);
    }

    /// Why the worker died, and the error that says so. For [`Cause::GroupRestart`] the error lacks
    /// the reason, since the group's first cause may not be known yet.
    pub(super) fn explain_exit(
        &self,
        id: WorkerId,
        exit: Exit,
        overflowed: bool,
    ) -> (Cause, Error) {
        let died_of_kill = exit.was_killed() && self.reported_error.is_none();
        let cause = match self.killed {
            Some(Kill::GroupRestart) if died_of_kill => Cause::GroupRestart,
            Some(Kill::GroupRestart) => Cause::DuringGroupRestart,
            Some(Kill::Single { excused, .. }) => Cause::Killed { excused },
            Some(Kill::Requested { .. }) => Cause::Requested,
            None if overflowed || exit.is_involuntary() => Cause::Signal,
            None => Cause::Exit,
        };
        let has_failed_to_start = self.phase.is_some() && cause != Cause::Requested;
        let code = if has_failed_to_start { Code::StartFailed } else { Code::WorkerDied };
        let who = format!("{id} (pid {})", self.pid);
        let phase = self.phase.as_ref().map(|phase| format!(" while {phase}")).unwrap_or_default();
        let error = match (&self.reported_error, &self.killed) {
            (Some(error), _) => Error::new(code, format!("{who} failed{phase}: {error}"))
                .with(|facts| *facts = error.facts().clone()),
            (_, Some(Kill::Single { reason, .. })) if died_of_kill => {
                exit.error(code, &who, &format!("{phase}, because {reason}"))
            }
            (_, Some(Kill::Requested { reason })) => {
                exit.error(code, &who, &format!("{phase}, because {reason}"))
            }
            (_, Some(Kill::GroupRestart)) if died_of_kill => exit.error(code, &who, &phase),
            _ if overflowed => exit.error(code, &who, &format!("{phase}: its stack overflowed")),
            _ if exit.was_killed() && oom_kills() > self.oom_kills => {
                exit.error(code, &who, &format!("{phase}, probably because memory ran out"))
            }
            _ => exit.error(code, &who, &phase),
        };
        (cause, error.with(|facts| (facts.worker, facts.phase) = (Some(id), self.phase.clone())))
    }
}
