//! Forking a worker, and starting it in the child.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;

use chipfork_protocol::{Error, Link, Plane, Report, WorkerId};
use chipfork_shm::{Notifier, SharedSlice, Socket};
use chipfork_worker::process::{Init, Launch, Standby, serve};
use rustix::process::Pid;

use super::control::{Inheritance, Setup};
use super::drivers::initialised_driver;
use super::output::Output;
use super::parent_death::ParentDeathPipes;
use super::{process, signals};

/// The part of the supervisor's state that each worker keeps after the fork.
pub(super) struct WorkerTemplate {
    pub(super) setup: Setup,
    pub(super) inheritance: Inheritance,
    pub(super) plane: Plane,
    pub(super) arena: SharedSlice<AtomicU64>,
    pub(super) notifier: Notifier,
    pub(super) output: Output,
    /// The application learns that all our processes are gone when the last copy of this closes.
    pub(super) liveness_pipe: OwnedFd,
}

/// The two sides of a fork.
pub(super) enum Forked {
    Parent { pid: Pid, link: Socket, death_pipes: ParentDeathPipes },
    Child(NewWorker),
}

/// A child that has just been forked, and still holds the supervisor's state.
pub(super) struct NewWorker {
    id: WorkerId,
    /// Its incarnation and epoch. A standby has none yet.
    generation: Option<(u32, u32)>,
    supervisor: Pid,
    link: Link,
    death_pipes: ParentDeathPipes,
}

/// Forks one of this many `workers`, standbys included.
pub(super) fn fork_worker(
    id: WorkerId,
    generation: Option<(u32, u32)>,
    workers: usize,
) -> io::Result<Forked> {
    let (ours, theirs) = Socket::pair()?;
    let death_pipes = ParentDeathPipes::new(workers)?;
    let supervisor = rustix::process::getpid();
    Ok(match process::fork_from_supervisor()? {
        Some(pid) => Forked::Parent { pid, link: ours, death_pipes },
        None => {
            let link = Link::new(theirs);
            Forked::Child(NewWorker { id, generation, supervisor, link, death_pipes })
        }
    })
}

/// Linux cuts a process's name at 15 bytes, so long names are shortened to keep the whole index.
fn process_name(id: WorkerId) -> String {
    let kind = if id.is_chip() { "chip" } else { "host" };
    let kind = if id.index() < 100 { kind } else { &kind[..1] };
    format!("chipfork-{kind}{}", id.index())
}

impl WorkerTemplate {
    /// Runs the worker in the child, and returns the status to exit with.
    pub(super) fn run_worker(mut self, new_worker: NewWorker) -> i32 {
        let NewWorker { id, generation, supervisor, link, death_pipes } = new_worker;
        let (incarnation, epoch) = generation.unwrap_or_default();
        let (name, warm_up) = (process_name(id), self.setup.warm_up.take());
        process::set_name(if generation.is_some() { &name } else { "chipfork-spare" });
        let on_promotion = signals::on_promotion;
        let standby = generation.is_none().then_some(Standby {
            warm_up,
            initialised_driver,
            name,
            on_promotion,
        });
        self.setup.ignored_signals.apply(standby.is_some());
        process::raise_oom_score();
        let environment = self
            .setup
            .environment
            .iter()
            .filter(|(worker, ..)| worker.is_none_or(|worker| worker == id));
        let prepared = death_pipes
            .arm(supervisor)
            .and_then(|()| self.output.redirect(self.plane.layout.worker_number(id)))
            .and_then(|()| self.setup.affinity.apply(id))
            .and_then(|()| process::init_worker(environment.map(|(_, key, value)| (key, value))));
        if let Err(cause) = prepared {
            let _ = link.report(&Report::Failed(Error::system("prepare the process", cause)));
            return 1;
        }
        let kind = usize::from(id.is_chip());
        let inherited_hook = self.inheritance.hooks[kind].take().map(Init::Inherited);
        // Only the application may drop the closures. The pipe must stay open until this process exits.
        std::mem::forget((self.inheritance.hooks, self.liveness_pipe));
        serve(Launch {
            id,
            epoch,
            incarnation,
            plane: self.plane,
            arena: self.arena,
            link,
            notifier: self.notifier,
            chip: self.setup.chip.filter(|_| id.is_chip()),
            init: inherited_hook.or(self.setup.hooks[kind].take().map(Init::Recipe)),
            inherited: self.inheritance.kernels,
            standby,
            is_program: self.inheritance.is_program,
        })
    }
}
