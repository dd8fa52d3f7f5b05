//! One worker's standby: when it is forked, the steps that it is sent, and its promotion.

use std::time::{Duration, Instant};

use chipfork_protocol::{Report, StandbyCell, StandbyOrder, StandbyReport, codec};
use chipfork_shm::Socket;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use rustix::process::{kill_process, kill_process_group, waitid};

use super::child::Child;
use super::exit::Exit;
use super::parent_death::ParentDeathPipes;
use super::poll::{Received, try_receive};
use super::steps::Steps;
use crate::procfs;

/// How long after a replacement is ready its own standby is forked. Its first tasks go first.
const RECOVERY: Duration = Duration::from_millis(500);
/// How long a recovery waits for a standby to finish its step, before it starts cold.
const PROMOTION_GRACE: Duration = Duration::from_millis(500);
const FIRST_BACKOFF: Duration = Duration::from_millis(10);
/// A standby that has lived this long starts the back-off again.
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

struct Process {
    pid: Pid,
    /// `None` once it has closed its end, and is dying.
    link: Option<Socket>,
    death_pipes: ParentDeathPipes,
    forked_at: Instant,
    /// When it last reported. `None` while it is idle.
    busy_since: Option<Instant>,
    /// The last step that it was sent.
    step: Option<usize>,
}

impl Process {
    fn send(&self, order: &StandbyOrder) -> bool {
        let sent = |link: &Socket| link.try_send(&codec::encode(order).unwrap_or_default(), &[]);
        self.link.as_ref().is_some_and(|link| sent(link).is_ok())
    }

    fn kill(&self) {
        let _ = kill_process_group(self.pid, Signal::KILL);
        let _ = kill_process(self.pid, Signal::KILL);
    }

    fn unfinished_step(&self) -> Option<usize> {
        self.busy_since.and(self.step)
    }
}

/// The outcome of [`Standby::promote`].
pub(super) enum Promotion {
    Done(Box<Child>),
    /// The standby is in a step. Ask again when that ends, or at this time.
    Wait(Instant),
    /// The replacement must be forked.
    None,
}

#[derive(Default)]
pub(super) struct Standby {
    process: Option<Process>,
    /// Those that were killed, and are not yet reaped.
    discarded: Vec<Pid>,
    /// When the next one is forked.
    due: Option<Instant>,
    backoff: Duration,
    /// Set while a recovery waits for it.
    wanted_by: Option<Instant>,
    steps: Steps,
    /// How many steps have come, counted as the worker counts them.
    received: u64,
}

impl Standby {
    pub(super) fn link(&self) -> Option<&Socket> {
        self.process.as_ref()?.link.as_ref()
    }

    /// When the next one must be forked.
    pub(super) fn due(&self) -> Option<Instant> {
        self.due
    }

    /// When its step counts as hung.
    pub(super) fn deadline(&self, timeout: Duration) -> Option<Instant> {
        self.process.as_ref()?.busy_since?.checked_add(timeout)
    }

    /// Whether a recovery waits for it, and need not any longer.
    pub(super) fn ends_wait(&self) -> bool {
        self.wanted_by.is_some() && self.process.as_ref().is_none_or(|it| it.busy_since.is_none())
    }

    pub(super) fn on_worker_ready(&mut self, is_replacement: bool) {
        if self.process.is_none() {
            self.due = Some(Instant::now() + RECOVERY * u32::from(is_replacement));
        }
    }

    /// The worker may have died between counting a step and sending it.
    pub(super) fn on_worker_exit(&mut self, cell: StandbyCell<'_>) {
        self.received = cell.steps();
    }

    pub(super) fn on_forked(&mut self, pid: Pid, link: Socket, death_pipes: ParentDeathPipes) {
        let (link, now) = (Some(link), Instant::now());
        let busy_since = Some(now);
        self.process =
            Some(Process { pid, link, death_pipes, forked_at: now, busy_since, step: None });
        self.due = None;
    }

    pub(super) fn add_step(&mut self, step: Vec<u8>) {
        self.received = self.received.wrapping_add(1);
        self.steps.add(step);
    }

    pub(super) fn read_report(&mut self) {
        let Some(process) = &mut self.process else { return };
        let Some(link) = &process.link else { return };
        match try_receive(link) {
            Received::Message(Report::Standby(StandbyReport::Idle), _) => process.busy_since = None,
            Received::Message(Report::Standby(StandbyReport::Working), _) => {
                process.busy_since = process.busy_since.map(|_| Instant::now())
            }
            Received::Message(Report::Failed(_), _) => self.fail(),
            Received::Empty => {}
            Received::Message(..) | Received::Malformed | Received::Closed => {
                process.link = None;
                process.kill();
            }
        }
    }

    /// Replaces the standby with one that leaves out its current step.
    fn fail(&mut self) {
        if let Some(step) = self.process.as_ref().and_then(Process::unfinished_step) {
            self.steps.fail(step);
        }
        self.discard();
        self.back_off();
    }

    /// Replaces a standby that hangs, sends an idle one its next step, and publishes its state.
    pub(super) fn advance(&mut self, cell: StandbyCell<'_>, timeout: Duration) {
        if self.deadline(timeout).is_some_and(|deadline| deadline <= Instant::now()) {
            self.fail();
        }
        let Some(process) = &mut self.process else { return cell.publish(0, None) };
        let next = self.steps.next(process.step.map_or(0, |step| step + 1));
        let is_idle = process.busy_since.is_none() && process.link.is_some();
        if let Some((index, step)) = next.filter(|_| is_idle && self.wanted_by.is_none()) {
            (process.step, process.busy_since) = (Some(index), Some(Instant::now()));
            process.send(&StandbyOrder::Step(step.into()));
        }
        let steps = (is_idle && next.is_none()).then_some(self.received);
        cell.publish(process.pid.as_raw_pid() as u32, steps);
    }

    /// Makes the standby the worker, which must then be ready by `ready_by`.
    pub(super) fn promote(
        &mut self,
        (incarnation, epoch): (u32, u32),
        ready_by: Option<Instant>,
    ) -> Promotion {
        let now = Instant::now();
        if let Some(process) = self.process.as_ref().filter(|it| it.busy_since.is_some()) {
            let wanted_by = *self.wanted_by.get_or_insert(now + PROMOTION_GRACE);
            if now < wanted_by && process.send(&StandbyOrder::Hurry) {
                return Promotion::Wait(wanted_by);
            }
        }
        (self.wanted_by, self.due) = (None, None);
        let promoted = self.process.take_if(|process| {
            let pid = process.pid.as_raw_pid() as u32;
            let can_run = !procfs::is_exiting(pid) && !procfs::is_stopped(pid);
            can_run
                && process.busy_since.is_none()
                && process.send(&StandbyOrder::Promote { incarnation, epoch })
        });
        if let Some(Process { pid, link: Some(link), death_pipes, .. }) = promoted {
            return Promotion::Done(Box::new(Child::new(pid, link, death_pipes, ready_by)));
        }
        self.discard();
        Promotion::None
    }

    /// Reaps `pid`, which has exited, if it is this worker's standby.
    pub(super) fn reap(&mut self, pid: Pid) -> bool {
        self.discarded.retain(|discarded| *discarded != pid);
        let Some(process) = self.process.take_if(|process| process.pid == pid) else {
            return false;
        };
        process.kill();
        let exit = Exit::reap(pid);
        match process.unfinished_step() {
            Some(step) if exit.unwrap_or_default().was_killed() => self.steps.suspect(step),
            Some(step) => self.steps.fail(step),
            None => {}
        }
        if process.forked_at.elapsed() >= LONGEST_BACKOFF {
            self.backoff = Duration::ZERO;
        }
        self.back_off();
        true
    }

    /// Schedules the next standby, after one that could not be forked or has died.
    pub(super) fn back_off(&mut self) {
        self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        self.due = Some(Instant::now() + self.backoff);
    }

    /// Kills the standby. No other follows until a worker is ready again.
    pub(super) fn discard(&mut self) {
        self.due = None;
        if let Some(process) = self.process.take() {
            process.kill();
            self.discarded.push(process.pid);
        }
    }

    /// Waits until those that were discarded, and all that they started, are gone.
    pub(super) fn reap_discarded(&mut self) {
        for pid in self.discarded.drain(..) {
            Exit::reap(pid);
            while waitid(WaitId::Pgid(Some(pid)), WaitIdOptions::EXITED).is_ok() {}
        }
    }
}
