//! Configuring and starting a runtime.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fmt::Display;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use chipfork_shm::{file_size_limit, named, page_size, random_u64};
use chipfork_worker::codec;
use chipfork_worker::image::Recipe;
use chipfork_worker::process::{ChipSetup, OpenFn};
use chipfork_worker::protocol::{Header, KernelSource, Layout, Plane};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::level_filters::LevelFilter;

use crate::backend::Backend;
use crate::engine::{self, Core, Settings, TraceFile};
use crate::kernel::{self, Hook};
use crate::param::Function;
use crate::supervisor::control::{Inheritance, Setup};
use crate::supervisor::{self, Start};
use crate::{
    ChipInfo, DynamicKernel, Error, Kernel, RestartPolicy, Result, Runtime, WorkerId, WorkerInfo,
};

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
    restart: RestartPolicy,
    start_timeout: Duration,
    stop_grace: Duration,
    check_on_submit: bool,
    trace: Option<PathBuf>,
    supervisor_command: Option<Command>,
    inheritance: Inheritance,
    inherited_names: Vec<&'static str>,
}

impl Builder {
    pub(crate) fn new() -> Self {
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
            restart: RestartPolicy::default(),
            start_timeout: Duration::from_secs(60),
            stop_grace: Duration::from_millis(200),
            check_on_submit: true,
            trace: None,
            supervisor_command: None,
            inheritance: Inheritance::default(),
            inherited_names: Vec::new(),
        }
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
    /// that are touched cost any.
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

    /// How long a task may run on after its deadline, before its worker is killed; by default 200 ms.
    pub fn stop_grace(mut self, grace: Duration) -> Self {
        self.stop_grace = grace;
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

    /// Starts the runtime from a fresh image of this program, and waits until every worker is ready.
    ///
    /// It works whatever threads or drivers the caller has. `main` does not run again, and statics
    /// start fresh in the workers.
    ///
    /// # Errors
    /// `START_FAILED` names the worker and its phase. `INVALID_ARGUMENT` or `LIMIT_EXCEEDED` for a
    /// setting; `NOT_SUPPORTED` if a closure captures, or chipfork is in a shared library.
    pub fn start(mut self) -> Result<Runtime> {
        if let Some(name) = self.inherited_names.first() {
            return Err(kernel::captures(name));
        }
        let mut recipes = [None, None];
        for (recipe, hook) in recipes.iter_mut().zip(&mut self.hooks) {
            *recipe = hook.take().map(|hook| hook?.recipe).transpose()?;
        }
        let command = self.supervisor_command.take();
        self.launch(Start::Exec(command), recipes)
    }

    /// Starts the runtime from a fork of this process, so that workers inherit its memory,
    /// descriptors and closures.
    ///
    /// # Errors
    /// As [`Self::start`]; `NOT_SUPPORTED` if the process has other threads than chipfork's own.
    ///
    /// # Safety
    /// All that kernels and hooks use must be sound to use after a fork. In particular no driver
    /// may have been initialised, and no shared mapping may be in use without synchronisation.
    pub unsafe fn fork(mut self) -> Result<Runtime> {
        let mut inheritance = std::mem::take(&mut self.inheritance);
        for (inherited, hook) in inheritance.hooks.iter_mut().zip(&mut self.hooks) {
            *inherited = hook.take().transpose()?.map(|hook| hook.closure);
        }
        let runtime = self.launch(Start::Fork(&mut inheritance), [None, None])?;
        Ok(runtime.forked_with(inheritance))
    }

    /// As [`backend::list_chips`](crate::backend::list_chips), with this builder's environment, start
    /// timeout and supervisor command.
    ///
    /// # Errors
    /// As that function.
    pub fn list_chips<B: Backend>(self, backend: B) -> Result<Vec<ChipInfo>> {
        let environment =
            self.environment.into_iter().filter(|(worker, ..)| worker.is_none()).collect();
        let (start_timeout, supervisor_command) = (self.start_timeout, self.supervisor_command);
        let probe = Self { environment, start_timeout, supervisor_command, ..Self::new() };
        let runtime =
            probe.hosts(1).arena_bytes(1 << 20).restart(RestartPolicy::never()).start()?;
        let list_chips = runtime.dynamic_kernel(|context| {
            // The backend's error is the reply, so that it reaches the caller in its own words.
            codec::encode(&codec::decode::<B>(context.parameters())?.list())
        })?;
        let list_chips = runtime.rename_kernel(&list_chips, "list_chips")?;
        let task = runtime.host(0)?.with_deadline(start_timeout).submit_dynamic(
            &list_chips,
            &[],
            &codec::encode(&backend)?,
        )?;
        codec::decode(&task.wait()?)?
    }

    fn launch(
        mut self,
        start: Start<'_>,
        hooks: [Option<Recipe<chipfork_worker::context::InitFn>>; 2],
    ) -> Result<Runtime> {
        let arena_bytes = self.check()?;
        let trace = self.trace.take().map(TraceFile::create).transpose()?;
        let deadline = engine::after(self.start_timeout);
        let (memory, copy_engines) = (self.chip_memory, self.copy_engines);
        let chip =
            self.backend.transpose()?.map(|backend| ChipSetup { backend, memory, copy_engines });
        let environment = std::mem::take(&mut self.environment);
        let setup = Setup {
            chip,
            hooks,
            environment,
            restart: self.restart,
            start_timeout: self.start_timeout,
        };

        let random = || random_u64().map_err(|cause| Error::system("draw a random number", cause));
        let (family, identity) = (random()?, random()?);
        let (plane, files) = Plane::create(self.layout, family, identity as u32 % 0xff_ffff)
            .map_err(|cause| Error::system("make the control plane", cause))?;
        // Random too, so that another runtime's buffer is never taken for one of ours.
        plane.set(Header::Generation, identity >> 33 << 32);
        plane.set(Header::Tracing, trace.is_some().into());
        engine::publish_level(&plane, LevelFilter::current());
        let (connection, arena) = supervisor::launch(start, &setup, &files, arena_bytes, deadline)
            .inspect_err(|_| named::remove_family(family))?;
        plane.set(Header::ArenaDescriptor, connection.arena_file.as_raw_fd() as u64);
        plane.set(Header::Supervisor, connection.pid.as_raw_pid() as u64);

        let settings = Settings {
            check_on_submit: self.check_on_submit,
            hand_over: self.restart.hand_over,
            stop_grace: self.stop_grace,
        };
        let connection = Arc::new(connection);
        let runtime = Core::new(self.token, plane, arena, connection.clone(), settings, trace)
            .and_then(|core| Runtime::new(Arc::new(core), connection.clone(), files));
        let runtime = runtime.inspect_err(|_| {
            connection.kill();
            connection.reap();
            named::remove_family(family);
        })?;
        drop(connection);
        runtime.await_workers(
            self.inherited_names
                .into_iter()
                .enumerate()
                .map(|(index, name)| (KernelSource::Inherited(index), name)),
            self.start_timeout,
        )
    }

    /// Returns the size of the arena.
    fn check(&self) -> Result<u64> {
        self.layout.check()?;
        if self.copy_engines == Some(0) {
            return Err(Error::invalid("a chip needs at least one copy engine"));
        }
        for (worker, key, value) in &self.environment {
            if key.is_empty()
                || key.as_bytes().contains(&b'=')
                || [key, value].iter().any(|text| text.as_bytes().contains(&0))
            {
                return Err(Error::invalid(format!(
                    "cannot set {key:?}: a variable needs a name without `=`, and holds no NUL"
                )));
            }
            let count = |worker: WorkerId| {
                if worker.is_chip() { self.layout.chips } else { self.layout.hosts }
            };
            if let Some(worker) = worker.filter(|worker| worker.index() >= count(*worker)) {
                return Err(Error::invalid(format!(
                    "{key:?} is set for {worker}, which does not exist"
                )));
            }
        }
        let system = rustix::system::sysinfo();
        let most = (system.totalram * u64::from(system.mem_unit)).min(file_size_limit());
        let bytes = self.arena_bytes.unwrap_or(most - most % page_size() as u64);
        if bytes > MAX_ARENA_BYTES {
            return Err(Error::limit("bytes of arena", bytes, MAX_ARENA_BYTES));
        }
        Ok(bytes.max(1).next_multiple_of(page_size() as u64))
    }
}

const MAX_ARENA_BYTES: u64 = 1 << 45;

impl std::fmt::Debug for Builder {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Builder").field("layout", &self.layout).finish_non_exhaustive()
    }
}
