//! The supervisor's loop: it forks and reaps workers, answers for the descriptor store, and cleans up.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use chipfork_protocol::{
    Code, Death, Error, Header, Lane, LogRecord, Notice, Order, Report, codec,
};
use chipfork_shm::{Socket, named};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, WaitId, WaitIdOptions, getppid, waitid};

use super::child::{Cause, Child};
use super::control::Outbox;
use super::descriptor_store::DescriptorStore;
use super::drivers::explain_start_failure;
use super::exit::Exit;
use super::poll::{Received, poll_until, try_receive};
use super::spawn::{Forked, NewWorker, WorkerTemplate, fork_worker};
use super::standby::{Promotion, Standby};
use super::worker_table::WorkerTable;
use super::{process, stacks};

/// While the application does not read, more log records than this are counted and dropped.
const MAX_BACKLOG_BYTES: usize = 8 << 20;
/// What a worker reports is quoted in notices, which must fit in a frame.
const MAX_QUOTED_BYTES: usize = chipfork_shm::MAX_FRAME_BYTES / 4;
const MAX_ERROR_BYTES: usize = chipfork_shm::MAX_FRAME_BYTES / 2;
/// Limits the reports read from one worker at a time, so that it cannot starve the others.
const REPORTS_PER_TURN: usize = 64;
/// More than a socket can hold, so a dead worker's last reports are all read.
const REPORTS_AT_DEATH: usize = 1 << 14;
/// How long an application that has stopped reading can delay our exit.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Supervisor {
    pub(super) template: WorkerTemplate,
    pub(super) workers: WorkerTable,
    /// One for each worker, or none at all.
    pub(super) standbys: Vec<Standby>,
    pub(super) store: DescriptorStore,
    pub(super) signals: SignalFd,
    /// Orders come in here, and notices go out.
    pub(super) notices: Socket,
    /// The application's requests to the descriptor store.
    pub(super) requests: Socket,
    pub(super) outbox: Outbox,
    pub(super) dropped_logs: u64,
    /// When the workers that are left get killed.
    pub(super) ending: Option<Instant>,
    pub(super) _lease: Option<named::Lease>,
}

impl Supervisor {
    pub(super) fn run(mut self) -> i32 {
        let Some(new_worker) = self.watch() else {
            self.clean_up();
            self.template.output.finish();
            // Only the application may drop the inherited closures.
            std::mem::forget(self);
            return 0;
        };
        self.into_template().run_worker(new_worker)
    }

    fn into_template(self) -> WorkerTemplate {
        self.store.leave();
        self.template
    }

    /// The main loop. Returns `Some` in each forked worker, and `None` in the supervisor when it is
    /// time to exit.
    fn watch(&mut self) -> Option<NewWorker> {
        loop {
            let application = self.template.plane.get(Header::Application);
            if Pid::as_raw(getppid()) as u64 != application {
                self.end_within(Duration::ZERO);
            }
            self.outbox.flush(&self.notices);
            self.advance_standbys();
            let now = Instant::now();
            if self.ending.is_some_and(|end| end <= now || self.workers.children().next().is_none())
            {
                return None;
            }
            let due = self.workers.next_due().filter(|_| !self.is_ending());
            if let Some((_, worker)) = due.filter(|(time, _)| *time <= now) {
                match self.spawn(worker) {
                    Some(new_worker) => return Some(new_worker),
                    None => continue,
                }
            }
            if let Some(new_standby) = self.spawn_standby(now) {
                return Some(new_standby);
            }
            self.kill_slow_starters(now);
            let timeout = self.template.setup.start_timeout;
            let standbys = self.standbys.iter().filter_map(|it| it.due().or(it.deadline(timeout)));
            let ready_by = self.workers.children().filter_map(|(_, child)| child.ready_by);
            let times = ready_by.chain(standbys).chain(self.ending);
            self.poll(times.chain(due.map(|(time, _)| time)).min());
        }
    }

    fn is_ending(&self) -> bool {
        self.ending.is_some() || self.template.plane.is_closing()
    }

    fn end_within(&mut self, grace: Duration) {
        let end = Instant::now() + grace;
        self.ending = Some(self.ending.map_or(end, |earlier| earlier.min(end)));
    }

    fn fail_runtime(&mut self, error: Error) {
        self.outbox.push(&Notice::Failed(explain_start_failure(error)));
        self.end_within(Duration::ZERO);
    }

    fn spawn(&mut self, worker: usize) -> Option<NewWorker> {
        let id = self.template.plane.layout.worker_id(worker);
        let generation = self.workers.generation(worker);
        let ready_by = Instant::now().checked_add(self.template.setup.start_timeout);
        let standby = self.standbys.get_mut(worker);
        match standby.map_or(Promotion::None, |standby| standby.promote(generation, ready_by)) {
            Promotion::Done(child) => {
                self.template.plane.standby(worker).publish(0, None);
                self.mark_spawned(worker, *child);
                return None;
            }
            Promotion::Wait(time) => {
                self.workers.reschedule(worker, time);
                return None;
            }
            Promotion::None => {}
        }
        match fork_worker(id, Some(generation), self.most_children()) {
            Ok(Forked::Child(new_worker)) => return Some(new_worker),
            Ok(Forked::Parent { pid, link, death_pipes }) => {
                self.mark_spawned(worker, Child::new(pid, link, death_pipes, ready_by));
            }
            Err(cause) => {
                let error = Error::new(
                    Code::StartFailed,
                    Error::system(format_args!("fork {id}"), cause).message(),
                );
                let error = error
                    .with(|facts| (facts.worker, facts.phase) = (Some(id), Some("forking".into())));
                self.report_exit(Death::new(worker, 0, error), Cause::Exit);
            }
        }
        None
    }

    fn most_children(&self) -> usize {
        self.template.plane.layout.workers() + self.standbys.len()
    }

    fn mark_spawned(&mut self, worker: usize, child: Child) {
        self.outbox.push(&Notice::Spawned { worker, pid: child.pid.as_raw_pid() as u32 });
        self.workers.mark_spawned(worker, child);
    }

    fn advance_standbys(&mut self) {
        let is_ending = self.is_ending();
        for (worker, standby) in self.standbys.iter_mut().enumerate() {
            if is_ending {
                standby.discard();
            }
            standby.advance(self.template.plane.standby(worker), self.template.setup.start_timeout);
            if standby.ends_wait() {
                self.workers.reschedule(worker, Instant::now());
            }
        }
    }

    /// Forks one standby that is due. Returns `Some` in that standby.
    fn spawn_standby(&mut self, now: Instant) -> Option<NewWorker> {
        let worker = self.standbys.iter().position(|it| it.due().is_some_and(|due| due <= now))?;
        let id = self.template.plane.layout.worker_id(worker);
        let forked = fork_worker(id, None, self.most_children());
        let standby = &mut self.standbys[worker];
        match forked {
            Ok(Forked::Child(new_standby)) => return Some(new_standby),
            Ok(Forked::Parent { pid, link, death_pipes }) => {
                standby.on_forked(pid, link, death_pipes)
            }
            Err(_) => standby.back_off(),
        }
        None
    }

    fn kill_slow_starters(&mut self, now: Instant) {
        let is_late = |child: &Child| child.ready_by.is_some_and(|time| time <= now);
        let Some(late) =
            self.workers.children().find(|(_, child)| is_late(child)).map(|(worker, _)| worker)
        else {
            return;
        };
        let layout = self.template.plane.layout;
        let starting = self.workers.children().filter(|(_, child)| child.phase.is_some());
        let starting: Vec<_> =
            starting.map(|(worker, _)| layout.worker_id(worker).to_string()).collect();
        let timeout = self.template.setup.start_timeout;
        let reason = format!(
            "it was not ready within the start timeout of {timeout:?} (still starting: {})",
            starting.join(", ")
        );
        if let Some(child) = self.workers.child(late) {
            stacks::take_before_kill(&self.template.plane, [(late, &mut *child)]);
            child.kill(&reason, false);
        }
    }

    fn poll(&mut self, until: Option<Instant>) {
        let writable = if self.outbox.backlog() > 0 { PollFlags::OUT } else { PollFlags::empty() };
        let links = self
            .workers
            .children()
            .filter_map(|(worker, child)| Some((worker, child.link.as_ref()?)));
        let (workers, links): (Vec<_>, Vec<_>) =
            links.map(|(worker, link)| (worker, PollFd::new(link, PollFlags::IN))).unzip();
        let mut fds = vec![
            PollFd::new(&self.signals, PollFlags::IN),
            PollFd::new(&self.notices, PollFlags::IN | writable),
            PollFd::new(&self.requests, PollFlags::IN),
        ];
        fds.extend(links);
        let standbys = self.standbys.iter().enumerate();
        let (standbys, links): (Vec<_>, Vec<_>) = standbys
            .filter_map(|(worker, it)| Some((worker, PollFd::new(it.link()?, PollFlags::IN))))
            .unzip();
        fds.extend(links);
        poll_until(&mut fds, until);
        let is_ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let reporting = standbys.into_iter().zip(&is_ready[3 + workers.len()..]);
        reporting
            .filter(|(_, is_ready)| **is_ready)
            .for_each(|(it, _)| self.standbys[it].read_report());
        if is_ready[1] || is_ready[2] {
            self.read_application();
        }
        for (worker, _) in
            workers.into_iter().zip(&is_ready[3..]).filter(|(_, is_ready)| **is_ready)
        {
            self.read_reports(worker, REPORTS_PER_TURN);
        }
        if is_ready[0] {
            self.read_signals();
        }
    }

    fn read_application(&mut self) {
        loop {
            match try_receive(&self.notices) {
                Received::Message(Order::Kill { worker, incarnation, reason, excused }, _) => {
                    let is_current = self.workers.generation(worker).0 == incarnation;
                    if let Some(child) = self.workers.child(worker).filter(|_| is_current) {
                        stacks::take_before_kill(&self.template.plane, [(worker, &mut *child)]);
                        child.kill(&reason, excused);
                    }
                }
                Received::Message(Order::Restart { .. }, _) if self.is_ending() => {}
                Received::Message(Order::Restart { id, workers, as_group, reason, grace }, _) => {
                    let policy = &self.template.setup.restart;
                    self.workers.request_restart(
                        id,
                        (&workers, as_group),
                        (&reason, grace),
                        policy,
                    );
                    if !grace.is_zero() {
                        workers.iter().for_each(|worker| self.ask_to_exit(*worker));
                    }
                    self.answer_restarts();
                }
                Received::Message(Order::Release(buffer), _) => {
                    self.store.release(buffer);
                    self.outbox.push(&Notice::Released);
                }
                Received::Message(Order::Answer { worker, incarnation, reply }, _) => {
                    let is_current = self.workers.generation(worker).0 == incarnation;
                    let child = self.workers.child(worker).filter(|_| is_current);
                    if let Some(link) = child.and_then(|child| child.link.as_ref()) {
                        // It has one request open at a time, so its socket has room.
                        let _ = link.try_send(&codec::encode(&reply).unwrap_or_default(), &[]);
                    }
                }
                Received::Message(Order::Close(grace), _) => self.end_within(grace),
                Received::Empty => break,
                Received::Closed | Received::Malformed => return self.end_within(Duration::ZERO),
            }
        }
        match try_receive(&self.requests) {
            Received::Message(Report::Store(request), fd) => {
                self.store.answer(&request, fd, &self.requests)
            }
            Received::Closed => self.end_within(Duration::ZERO),
            _ => {}
        }
    }

    fn ask_to_exit(&self, worker: usize) {
        let (plane, incarnation) = (&self.template.plane, self.workers.generation(worker).0);
        plane.exit_mark(worker).store(u64::from(incarnation) + 1, Ordering::SeqCst);
        let streams = &plane.streams[plane.layout.streams_of(worker)];
        streams.iter().for_each(|stream| stream.ring_bell().wake_all());
    }

    fn read_reports(&mut self, worker: usize, limit: usize) {
        for _ in 0..limit {
            let Some(child) = self.workers.child(worker) else { return };
            let Some(link) = &child.link else { return };
            match try_receive(link) {
                Received::Empty => return,
                Received::Closed => child.link = None,
                Received::Message(Report::Store(request), fd) => {
                    self.store.answer(&request, fd, link)
                }
                Received::Message(Report::Persistent(request), _)
                    if fits(&request, MAX_QUOTED_BYTES) =>
                {
                    let incarnation = self.workers.generation(worker).0;
                    self.outbox.push(&Notice::Persistent { worker, incarnation, request });
                }
                Received::Message(Report::Step(step), _) if worker < self.standbys.len() => {
                    self.standbys[worker].add_step(step)
                }
                Received::Message(Report::Log(record), _) => self.forward(worker, record),
                Received::Message(Report::Failed(error), _) if fits(&error, MAX_ERROR_BYTES) => {
                    child.reported_error = Some(error)
                }
                Received::Message(Report::Phase(phase), _)
                    if child.phase.is_some() && fits(&phase, MAX_QUOTED_BYTES) =>
                {
                    child.phase = Some(phase)
                }
                Received::Message(Report::Ready(chip), _) if child.phase.is_some() => {
                    match self.workers.mark_ready(worker, chip.as_ref()) {
                        // The application would take a start that has failed for complete.
                        Ok(()) if !self.workers.started && self.is_ending() => {}
                        Ok(()) => {
                            self.outbox.push(&Notice::Ready { worker, chip });
                            if let Some(standby) = self.standbys.get_mut(worker) {
                                standby.on_worker_ready(self.workers.generation(worker).0 > 0);
                            }
                        }
                        Err(error) => self
                            .workers
                            .child(worker)
                            .into_iter()
                            .for_each(|child| child.kill(error.message(), false)),
                    }
                }
                Received::Message(..) | Received::Malformed => {
                    child.link = None;
                    child.kill("it sent the supervisor a malformed message", false);
                }
            }
        }
    }

    fn forward(&mut self, worker: usize, record: LogRecord) {
        if self.outbox.backlog() > MAX_BACKLOG_BYTES {
            self.dropped_logs += 1;
            return;
        }
        if self.dropped_logs > 0 {
            self.outbox.push(&Notice::LogsDropped(std::mem::take(&mut self.dropped_logs)));
        }
        self.outbox.push(&Notice::Log { worker, record });
    }

    fn read_signals(&mut self) {
        let mut signalled_by = Vec::new();
        while let Ok(Some(info)) = self.signals.read_signal() {
            if info.ssi_signo == Signal::SIGCHLD as u32 {
                signalled_by.extend(Pid::from_raw(info.ssi_pid as i32));
            }
        }
        // `waitid` lists exited children in the order of their forks. A pending SIGCHLD names the one
        // that exited first, since later ones merge into it.
        let exited_first = signalled_by.into_iter().filter(|pid| process::is_zombie(*pid));
        for pid in exited_first.chain(std::iter::from_fn(process::next_zombie)) {
            match self.workers.worker_with(pid) {
                Some(worker) => self.reap(worker),
                None if self.reap_standby(pid) => {}
                None => _ = Exit::reap(pid),
            }
        }
    }

    fn reap_standby(&mut self, pid: Pid) -> bool {
        self.standbys.iter_mut().any(|standby| standby.reap(pid))
    }

    /// Kills whatever is left of a worker, and waits for it.
    fn reap(&mut self, worker: usize) {
        self.workers.child(worker).inspect(|child| child.kill_process_group());
        self.read_reports(worker, REPORTS_AT_DEATH);
        let (plane, incarnation) = (&self.template.plane, self.workers.generation(worker).0);
        let Some(child) = self.workers.child(worker) else { return };
        let exit = Exit::reap(child.pid);
        let overflowed =
            plane.overflow_mark(worker).load(Ordering::Relaxed) == u64::from(incarnation) + 1;
        let (cause, error) = child.explain_exit(
            plane.layout.worker_id(worker),
            exit.unwrap_or_default(),
            overflowed,
        );
        let stack = stacks::at_exit(plane, worker, child, exit.unwrap_or_default());
        let error = error.with(|facts| facts.stack = facts.stack.take().or(stack));
        // A pool's task answers for the crash, so the pool does not lose its workers to the budget.
        let main = &plane.streams[plane.layout.stream(worker, Lane::MAIN)].timeline;
        let is_excused = child.phase.is_none()
            && matches!(cause, Cause::Signal | Cause::Exit)
            && !main.reached(plane.pool_mark(worker).load(Ordering::Relaxed));
        let cause = if is_excused { Cause::Killed { excused: true } } else { cause };
        let pid = child.pid;
        self.workers.mark_gone(worker);
        if let Some(standby) = self.standbys.get_mut(worker) {
            standby.on_worker_exit(plane.standby(worker));
        }
        if self.is_ending() {
            // Nothing that the worker started may be left when `close` returns.
            while waitid(WaitId::Pgid(Some(pid)), WaitIdOptions::EXITED).is_ok() {}
        } else {
            self.report_exit(Death::new(worker, pid.as_raw_pid() as u32, error), cause);
        }
    }

    fn report_exit(&mut self, death: Death, cause: Cause) {
        if !self.workers.started {
            return self.fail_runtime(death.error);
        }
        let WorkerTemplate { setup, plane, .. } = &self.template;
        let deaths = self.workers.on_worker_exit(death, cause, &setup.restart, plane);
        self.report_deaths(deaths);
        self.answer_restarts();
    }

    fn answer_restarts(&mut self) {
        while let Some((deaths, ids)) = self.workers.finish_request() {
            self.report_deaths(deaths);
            ids.into_iter().for_each(|id| self.outbox.push(&Notice::Restarted(id)));
        }
    }

    fn report_deaths(&mut self, deaths: Vec<Death>) {
        for (left, death) in (0..deaths.len()).rev().zip(deaths) {
            if death.final_because.is_some() {
                self.standbys.get_mut(death.worker).into_iter().for_each(Standby::discard);
            }
            self.outbox.push(&Notice::Died { death, last: left == 0 });
        }
    }

    fn clean_up(&mut self) {
        self.workers.children().for_each(|(_, child)| child.kill_process_group());
        (0..self.template.plane.layout.workers()).for_each(|worker| self.reap(worker));
        self.standbys.iter_mut().for_each(Standby::reap_discarded);
        named::remove_family(self.template.plane.get(Header::Family));
        if self.dropped_logs > 0 {
            self.outbox.push(&Notice::LogsDropped(self.dropped_logs));
        }
        self.outbox.flush(&self.notices);
        while self.outbox.backlog() > 0
            && poll_until(
                &mut [PollFd::new(&self.notices, PollFlags::OUT)],
                Some(Instant::now() + FINAL_FLUSH_TIMEOUT),
            )
        {
            self.outbox.flush(&self.notices);
        }
    }
}

fn fits(report: &impl serde::Serialize, max_bytes: usize) -> bool {
    codec::encode(report).is_ok_and(|bytes| bytes.len() < max_bytes)
}
