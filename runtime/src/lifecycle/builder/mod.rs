//! Configuring a runtime.
#![allow(unsafe_code)]

mod arena_size;
mod start;

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use chipfork_protocol::{Layout, codec};
use chipfork_worker::image::Recipe;
use chipfork_worker::process::OpenFn;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::backend::Backend;
use crate::kernel::{self, Hook};
use crate::param::Function;
use crate::supervisor::control::Inheritance;
use crate::supervisor::output::OutputOptions;
use crate::supervisor::{Affinity, IgnoredSignals};
use crate::warning::{self, WarningHandler};
use crate::{DynamicKernel, Kernel, RestartPolicy, Result, Runtime, WorkerId, WorkerInfo};

/// A runtime's configuration. Anything wrong with it is reported by [`Self::start`].
#[must_use]
pub struct Builder {
    token: u64,
    layout: Layout,
    backend: Option<Result<Recipe<OpenFn>>>,
    chip_memory: Option<u64>,
    copy_engines: Option<usize>,
    arena_bytes: Option<u64>,
    /// For host workers, then for chips.
    hooks: [Option<Result<Hook>>; 2],
    environment: Vec<(Option<WorkerId>, OsString, OsString)>,
    affinity: Affinity,
    ignored_signals: IgnoredSignals,
    output: OutputOptions,
    on_warning: WarningHandler,
    has_heap: bool,
    standby: bool,
    warm_up: Option<Result<Recipe<()>>>,
    restart: RestartPolicy,
    start_timeout: Duration,
    stop_grace: Duration,
    spin: Duration,
    check_on_submit: bool,
    trace: Option<PathBuf>,
    supervisor_command: Option<Command>,
    inheritance: Inheritance,
    inherited_names: Vec<&'static str>,
}

impl Runtime {
    /// The configuration of a runtime with no workers yet.
    pub fn builder() -> Builder {
        Builder::new()
    }
}

impl Builder {
    fn new() -> Self {
        static TOKENS: AtomicU64 = AtomicU64::new(0);
        Self {
            token: TOKENS.fetch_add(1, Ordering::Relaxed),
            layout: Layout { hosts: 0, chips: 0, streams_per_chip: 4, ring_slots: 1024 },
            backend: None,
            chip_memory: None,
            copy_engines: None,
            arena_bytes: None,
            hooks: [None, None],
            environment: Vec::new(),
            affinity: Affinity::default(),
            ignored_signals: IgnoredSignals::default(),
            output: OutputOptions::default(),
            on_warning: warning::log,
            has_heap: false,
            standby: false,
            warm_up: None,
            restart: RestartPolicy::default(),
            start_timeout: Duration::from_secs(60),
            stop_grace: Duration::from_millis(200),
            spin: Duration::ZERO,
            check_on_submit: true,
            trace: None,
            supervisor_command: None,
            inheritance: Inheritance::default(),
            inherited_names: Vec::new(),
        }
    }

    /// Gives the runtime a [heap](crate::heap).
    #[doc(hidden)]
    pub fn heap(mut self) -> Self {
        self.has_heap = true;
        self
    }

    /// The number of host workers: at most 256, and by default none.
    pub fn hosts(mut self, count: usize) -> Self {
        self.layout.hosts = count;
        self
    }

    /// The kind and number of chips: at most 64, and by default none. Each gets a worker.
    pub fn chips<B: Backend>(mut self, backend: B, count: usize) -> Self {
        fn opener<B: Backend>(configuration: &[u8]) -> Result<OpenFn> {
            let backend: B = codec::decode(configuration)?;
            Ok(Box::new(move |index| backend.open(index)))
        }
        self.layout.chips = count;
        self.backend =
            Some(codec::encode(&backend).and_then(|bytes| Recipe::new(opener::<B>, bytes)));
        self
    }

    /// The streams of each chip, its main one included: 1 to 16, and by default 4.
    pub fn streams_per_chip(mut self, count: usize) -> Self {
        self.layout.streams_per_chip = count;
        self
    }

    /// How many tasks a stream holds before submitting waits: a power of two up to 65,536, and by
    /// default 1,024.
    pub fn ring_slots(mut self, count: usize) -> Self {
        self.layout.ring_slots = count;
        self
    }

    /// The address space for `FORK_SHM`; by default as much as the machine has memory. Only pages
    /// that are touched cost any. Where `ulimit -v` has no room for that, the default is a third of
    /// the addresses that this process has left.
    pub fn arena_bytes(mut self, bytes: u64) -> Self {
        self.arena_bytes = Some(bytes);
        self
    }

    /// The memory that each chip may hand out; by default all that its backend reports.
    pub fn chip_memory(mut self, bytes: u64) -> Self {
        self.chip_memory = Some(bytes);
        self
    }

    /// How many copies to or from peers each chip runs at once; by default as its backend reports.
    pub fn copy_engines(mut self, count: usize) -> Self {
        self.copy_engines = Some(count);
        self
    }

    /// Runs `hook` with a copy of `config` in every worker, and again in each replacement. What it
    /// returns is that worker's [`State`](crate::State). Hooks run side by side.
    pub fn init<F, C, S, E>(mut self, hook: F, config: C) -> Self
    where
        F: Fn(&WorkerInfo, C) -> Result<S, E> + Send + Sync + 'static,
        C: Serialize + DeserializeOwned + 'static,
        S: 'static,
        E: Display + 'static,
    {
        let hook = Arc::new(hook);
        self.hooks = [(); 2].map(|()| Some(Hook::new(hook.clone(), &config)));
        self
    }

    /// As [`Self::init`], for host workers alone.
    pub fn init_hosts<F, C, S, E>(mut self, hook: F, config: C) -> Self
    where
        F: Fn(&WorkerInfo, C) -> Result<S, E> + Send + Sync + 'static,
        C: Serialize + DeserializeOwned + 'static,
        S: 'static,
        E: Display + 'static,
    {
        self.hooks[0] = Some(Hook::new(Arc::new(hook), &config));
        self
    }

    /// As [`Self::init`], for chips alone.
    pub fn init_chips<F, C, S, E>(mut self, hook: F, config: C) -> Self
    where
        F: Fn(&WorkerInfo, C) -> Result<S, E> + Send + Sync + 'static,
        C: Serialize + DeserializeOwned + 'static,
        S: 'static,
        E: Display + 'static,
    {
        self.hooks[1] = Some(Hook::new(Arc::new(hook), &config));
        self
    }

    /// Sets an environment variable in every worker, before it opens its chip. Later calls win.
    pub fn env(mut self, key: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.push((None, key.into(), value.into()));
        self
    }

    /// As [`Self::env`], for one worker and its replacements.
    pub fn worker_env(
        mut self,
        worker: WorkerId,
        key: impl Into<OsString>,
        value: impl Into<OsString>,
    ) -> Self {
        self.environment.push((Some(worker), key.into(), value.into()));
        self
    }

    /// Pins one worker, its replacements and its standbys to these CPUs, before any of their threads
    /// or drivers start. By default a worker has the CPUs of the thread that starts the runtime.
    pub fn worker_cpus(mut self, worker: WorkerId, cpus: impl IntoIterator<Item = usize>) -> Self {
        self.affinity.set(worker, cpus.into_iter().collect());
        self
    }

    /// Has every worker and replacement ignore these signals from its fork on, such as
    /// `libc::SIGTERM`. Slurm and systemd warn every process of a job, so an application that saves
    /// its workers' state on such a notice needs this. The supervisor and standbys outlive it anyway.
    ///
    /// The start refuses SIGKILL, SIGSTOP, SIGCHLD and the signals of a crash.
    pub fn ignore_signals(mut self, signals: impl IntoIterator<Item = i32>) -> Self {
        self.ignored_signals.add(signals);
        self
    }

    /// Whether each line that a worker writes to standard output or error reaches the application's
    /// stream whole, and after its worker's name: `[chip 0] `. By default workers write there directly.
    pub fn prefix_output(mut self, prefix: bool) -> Self {
        self.output.prefix = prefix;
        self
    }

    /// Appends each worker's standard output and error to a file in `folder`, such as `chip0.log` or
    /// `host1.log`. The application's streams then get them only with [`Self::prefix_output`].
    ///
    /// The start makes the folder and the files, or gives `IO`.
    pub fn output_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.output.folder = Some(folder.into().into());
        self
    }

    /// Takes the warnings that a call gives, on that call's thread; its error fails the call. By
    /// default they go to `tracing`, or to stderr if no subscriber takes them.
    ///
    /// An allocation warns, once, if host buffers outgrow the control group's memory limit.
    #[doc(hidden)]
    pub fn on_warning(mut self, handler: fn(&str) -> Result<()>) -> Self {
        self.on_warning = handler;
        self
    }

    /// Whether each worker's successor is forked ahead; by default it is not. A standby has the
    /// worker's environment and CPUs. It opens its chip and runs its hook only when it takes over.
    pub fn standby(mut self, standby: bool) -> Self {
        self.standby = standby;
        self
    }

    /// What a standby does with each step that its worker has [recorded](crate::standby).
    pub fn warm_up(mut self, repeat: fn(&[u8]) -> Result<()>) -> Self {
        self.warm_up = Some(Recipe::new(repeat, Vec::new()));
        self
    }

    /// What happens after a worker's death.
    pub fn restart(mut self, policy: RestartPolicy) -> Self {
        self.restart = policy;
        self
    }

    /// How long a worker may take to open its chip and run its hook; by default a minute.
    pub fn start_timeout(mut self, timeout: Duration) -> Self {
        self.start_timeout = timeout;
        self
    }

    /// How long a task may run on after its deadline or a stop, before its worker is killed; by
    /// default 200 ms.
    pub fn stop_grace(mut self, grace: Duration) -> Self {
        self.stop_grace = grace;
        self
    }

    /// How long a worker polls for its next task or its peers, and a caller for a result or an
    /// item, before it sleeps. By default they sleep after about 60 µs, and waking them takes tens
    /// of microseconds. Choose more than the longest gap between steps, such as 100 ms.
    ///
    /// Each poller keeps a core busy, so they sleep as by default while there are too few: by
    /// affinity, by a control group's quota, or because other threads need them. Idle workers do
    /// not count. A future is never polled for, though its worker still polls.
    pub fn spin(mut self, time: Duration) -> Self {
        self.spin = time;
        self
    }

    /// Whether submitting applies the rules too, for an earlier error; by default it does. Workers
    /// apply them either way.
    pub fn check_on_submit(mut self, check: bool) -> Self {
        self.check_on_submit = check;
        self
    }

    /// Records every task, copy, wait, refusal and restart in a timeline at `path`, which Perfetto
    /// opens. The file is replaced at the start, and whole after the close.
    ///
    /// The start gives `IO` if it cannot be made. On a full disk, or at `ulimit -f`, the timeline
    /// ends and tasks go on; the close then gives `IO` or `LIMIT_EXCEEDED`.
    pub fn trace(mut self, path: impl Into<PathBuf>) -> Self {
        self.trace = Some(path.into());
        self
    }

    /// The program that becomes the supervisor, where chipfork is not part of `/proc/self/exe`.
    ///
    /// # Safety
    /// It must load the very same build of the library that makes this call, and call
    /// [`run_supervisor`](crate::run_supervisor) with its standard input untouched.
    pub unsafe fn supervisor_command(mut self, command: Command) -> Self {
        self.supervisor_command = Some(command);
        self
    }

    /// Makes a kernel of a closure that captures, for [`Self::fork`]. Each worker gets a copy of
    /// the captured values as they were at the fork.
    pub fn inherit<F: Function<M>, M>(&mut self, closure: F) -> Kernel<F::Params, F::Output> {
        let index = self.inherited_names.len() as u32;
        self.inherited_names.push(kernel::name_of::<F>());
        self.inheritance.kernels.push(Box::new(move |context, reply| closure.call(context, reply)));
        Kernel::new(DynamicKernel { token: self.token, index })
    }
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Builder").field("layout", &self.layout).finish_non_exhaustive()
    }
}
