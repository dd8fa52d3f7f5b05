//! Checking a configuration, and starting its runtime.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use chipfork_protocol::{Header, KernelSource, Plane, Scope, codec};
use chipfork_shm::heap::Heap;
use chipfork_shm::{file_size_limit, named, random_u64};
use chipfork_worker::context::InitFn;
use chipfork_worker::image::Recipe;
use chipfork_worker::process::ChipSetup;
use tracing::level_filters::LevelFilter;

use super::Builder;
use super::arena_size::arena_size;
use crate::backend::Backend;
use crate::engine::{self, Core, HostLimit, Settings, TraceFile};
use crate::supervisor::control::Setup;
use crate::supervisor::{self, Start};
use crate::{ChipInfo, Error, RestartPolicy, Result, Runtime, WorkerId, kernel};

impl Builder {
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
        // Checked here too: a driver may report itself as uninitialised in the forked supervisor.
        let runtime = self
            .launch(Start::Fork(&mut inheritance), [None, None])
            .map_err(supervisor::explain_start_failure)?;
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
        let reply = task.wait();
        if reply.is_err() {
            // The caller gets the failure. A drop would also print the worker's death.
            let _ = runtime.close();
        }
        codec::decode(&reply?)?
    }

    fn launch(mut self, start: Start<'_>, hooks: [Option<Recipe<InitFn>>; 2]) -> Result<Runtime> {
        self.check()?;
        if self.restart.on_error && self.restart.scope == chipfork_protocol::Scope::Never {
            return Err(Error::invalid("`restart_on_error` needs another policy than `never`"));
        }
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
            affinity: self.affinity,
            ignored_signals: self.ignored_signals,
            output: self.output.prepare()?,
            warm_up: self.warm_up.transpose()?,
            restart: self.restart,
            start_timeout: self.start_timeout,
        };

        let random = || random_u64().map_err(|cause| Error::system("draw a random number", cause));
        let (family, identity) = (random()?, random()?);
        let (plane, files) = Plane::create(self.layout, family, identity as u32 % 0xff_ffff)
            .map_err(|cause| Error::system("make the control plane", cause))?;
        // Generations start at a random number, so that another runtime's buffer never passes for one
        // of ours.
        plane.set(Header::Generation, identity >> 33 << 32);
        plane.set(Header::Standbys, self.standby.into());
        plane.set(Header::Tracing, trace.is_some().into());
        if !self.spin.is_zero() {
            setup.affinity.publish(&plane)?;
            plane.set(Header::Spin, self.spin.as_nanos().try_into().unwrap_or(u64::MAX));
        }
        engine::publish_level(&plane, LevelFilter::current());
        let arena_bytes = arena_size(self.arena_bytes, self.layout.chips)?;
        // It is a very long, sparse file. Under `ulimit -f`, values travel in their tasks instead.
        let heap = (self.has_heap && file_size_limit() == u64::MAX).then(Heap::create).transpose();
        let heap = heap.map_err(|cause| Error::system("make the heap", cause))?;
        let (connection, arena) =
            supervisor::launch(start, &setup, (&files, heap.as_deref()), arena_bytes, deadline)
                .inspect_err(|_| named::remove_family(family))?;
        plane.set(Header::ArenaDescriptor, connection.arena_file.as_raw_fd() as u64);
        plane.set(Header::Supervisor, connection.pid.as_raw_pid() as u64);

        let settings = Settings {
            check_on_submit: self.check_on_submit,
            hand_over: self.restart.hand_over,
            scope: self.restart.scope,
            restart_on_error: self.restart.on_error,
            stop_grace: self.stop_grace,
        };
        let connection = Arc::new(connection);
        let limit = HostLimit::new(self.on_warning);
        let runtime =
            Core::new(self.token, plane, arena, connection.clone(), settings, trace, limit)
                .and_then(|core| Runtime::new(Arc::new(core.with_heap(heap)), files));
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

    fn check(&self) -> Result<()> {
        self.layout.check()?;
        self.affinity.check(&self.layout)?;
        self.ignored_signals.check()?;
        if self.standby && self.restart.scope == Scope::Never {
            return Err(Error::invalid("a standby is of no use if the restart policy is `never`"));
        }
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
        Ok(())
    }
}
