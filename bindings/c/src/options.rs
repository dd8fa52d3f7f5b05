//! A runtime's configuration.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};

use chipfork::backend::{BuiltIn, Devices};
use chipfork::{Builder, Error, RestartPolicy, Result, Runtime};

use crate::boundary::{array, bytes, duration, os_text, text, unknown};
use crate::foreign::chipfork_destroy_fn;
use crate::function::Function;
use crate::hook::{self, Hook, chipfork_init_fn};
use crate::supervisor::{self, Supervisor};
use crate::worker_id::chipfork_worker_id;

/// Who is replaced when a worker dies.
pub type chipfork_restart = u32;

/// Only the worker that died.
pub const CHIPFORK_RESTART_WORKER: chipfork_restart = 0;
/// All workers of its kind, for ranks that must rejoin together.
pub const CHIPFORK_RESTART_GROUP: chipfork_restart = 1;
/// Nobody.
pub const CHIPFORK_RESTART_NEVER: chipfork_restart = 2;

/// An environment variable, which is set before a worker opens its chip. Later ones win.
#[repr(C)]
pub struct chipfork_variable {
    /// Its name.
    pub name: *const c_char,
    /// Its value.
    pub value: *const c_char,
    /// The one worker that gets it; if zeroed, all do.
    pub worker: chipfork_worker_id,
}

/// The CPUs that one worker, its replacements and its standbys run on.
#[repr(C)]
pub struct chipfork_worker_cpus {
    /// The worker.
    pub worker: chipfork_worker_id,
    /// Its CPUs, as Linux numbers them.
    pub cpus: *const u32,
    /// Their number.
    pub cpu_count: usize,
}

/// A runtime's configuration. A zero field has its default.
#[repr(C)]
pub struct chipfork_options {
    /// `sizeof(chipfork_options)`.
    pub size: usize,
    /// The number of host workers: at most 256.
    pub hosts: u32,
    /// The number of chips: at most 64.
    pub chips: u32,
    /// "cpu" (the default), "opencl", "cuda" or "hip".
    pub backend: *const c_char,
    /// The streams of each chip, its main one included: at most 16, and by default 4.
    pub streams_per_chip: u32,
    /// How many tasks a stream holds before submitting waits: a power of two, by default 1,024.
    pub ring_slots: u32,
    /// The address space for `FORK_SHM`; by default as much as the machine has memory.
    pub arena_bytes: u64,
    /// The memory that each chip may hand out; by default all that its backend reports.
    pub chip_memory: u64,
    /// How long a worker may take to open its chip and run its hook; by default a minute.
    pub start_timeout_ns: u64,
    /// How long a task may run on after its deadline or a stop, before its worker is killed; by
    /// default 200 ms.
    pub stop_grace_ns: u64,
    /// Variables for workers.
    pub env: *const chipfork_variable,
    /// Their number.
    pub env_count: usize,
    /// The init hook, by its address.
    pub init: chipfork_init_fn,
    /// Or the shared object that holds it,
    pub init_library: *const c_char,
    /// and its name there.
    pub init_symbol: *const c_char,
    /// Bytes that each call of the hook gets a copy of.
    pub init_config: *const c_void,
    /// Their number.
    pub init_config_bytes: usize,
    /// Who is replaced when a worker dies.
    pub restart: chipfork_restart,
    /// 1 to hand a dead worker's queued tasks to its replacement, and not fail them.
    pub hand_over_queued: u32,
    /// The most restarts within any `restart_period_ns`, which it needs. With a period, 0 allows none.
    pub restart_budget: u64,
    /// The period of that budget. Without it, the budget is 32 in a minute.
    pub restart_period_ns: u64,
    /// The wait before the second restart in a period. It needs `longest_backoff_ns`.
    pub first_backoff_ns: u64,
    /// What that wait doubles up to. Without it, the wait goes from 10 ms to 1 s.
    pub longest_backoff_ns: u64,
    /// The path of the helper program, if it is not `chipfork/supervisor` beside the library.
    /// With it, the program's own functions cannot be kernels, even after `chipfork_main`.
    pub supervisor: *const c_char,
    /// The path for a timeline of every task, which Perfetto opens. It is whole after the close.
    pub trace: *const c_char,
    /// The workers that are pinned to CPUs.
    pub worker_cpus: *const chipfork_worker_cpus,
    /// Their number.
    pub worker_cpus_count: usize,
    /// 1 to fork each worker's successor ahead. It opens its chip and runs the hook when it takes over.
    pub standby: u64,
    /// 1 if a rank's error in a group task restarts the group before its next task.
    pub restart_on_error: u64,
    /// Signals that workers ignore, such as a job scheduler's `SIGTERM`.
    pub ignore_signals: *const c_int,
    /// Their number.
    pub ignore_signal_count: usize,
    /// 1 to start each line of workers' output with its worker, as in `[chip 0] `.
    pub prefix_output: u64,
    /// A folder in which each worker's output is appended to a file, such as `chip0.log`.
    pub output_dir: *const c_char,
    /// The number of each chip's device. Chips share a device that is repeated.
    pub devices: *const u32,
    /// Their number. It stands in for `chips`, if that is 0.
    pub device_count: usize,
    /// How long workers and waiters poll before they sleep, where each has a core.
    pub spin_ns: u64,
    /// The destructor of what the init hook has stored. It runs at the close, on the thread that ran
    /// the hook. It has the rest of the close's grace and at least 2 s; after tasks were cut short,
    /// at most the stop grace. A worker that dies or is restarted skips it.
    pub destroy: chipfork_destroy_fn,
    /// Or its name in `init_library`.
    pub destroy_symbol: *const c_char,
}

type Setter = fn(Builder, u64) -> Builder;

impl chipfork_options {
    /// # Safety
    /// The API's contract.
    pub(crate) unsafe fn backend(&self) -> Result<Devices> {
        let mut backend = BuiltIn::default();
        if !self.backend.is_null() {
            // SAFETY: the caller's promise.
            backend = unsafe { text(self.backend, "backend") }?.parse()?;
        }
        // SAFETY: the caller's promise.
        Ok(match unsafe { array(self.devices, self.device_count, "devices") }? {
            [] => backend.into(),
            numbers => backend.devices(numbers.iter().copied()),
        })
    }

    fn chip_count(&self) -> Result<usize> {
        match (self.chips as usize, self.device_count) {
            (count, 0) | (0, count) => Ok(count),
            (chips, devices) if chips == devices => Ok(chips),
            (chips, devices) => {
                Err(Error::invalid(format!("`devices` has {devices} numbers for {chips} chips")))
            }
        }
    }

    /// # Safety
    /// The API's contract.
    pub(crate) unsafe fn builder(&self) -> Result<(Builder, Supervisor)> {
        let mut builder = Runtime::builder().hosts(self.hosts as usize).restart(self.policy()?);
        let numbers: [(u64, Setter); 7] = [
            (self.streams_per_chip.into(), |it, count| it.streams_per_chip(count as usize)),
            (self.ring_slots.into(), |it, count| it.ring_slots(count as usize)),
            (self.arena_bytes, Builder::arena_bytes),
            (self.chip_memory, Builder::chip_memory),
            (self.start_timeout_ns, |it, time| it.start_timeout(duration(time))),
            (self.stop_grace_ns, |it, time| it.stop_grace(duration(time))),
            (self.spin_ns, |it, time| it.spin(duration(time))),
        ];
        for (value, set) in numbers.into_iter().filter(|(value, _)| *value != 0) {
            builder = set(builder, value);
        }
        if self.standby > 1 {
            return Err(Error::invalid(format!("`standby` is {}, not 0 or 1", self.standby)));
        }
        if self.prefix_output > 1 {
            return Err(Error::invalid("`prefix_output` must be 0 or 1"));
        }
        builder = builder.standby(self.standby == 1).prefix_output(self.prefix_output == 1);
        // SAFETY: the caller's promise; and the chosen command checks that it has this library.
        unsafe {
            for variable in array(self.env, self.env_count, "env")? {
                let name = os_text(variable.name, "env.name")?;
                let value = os_text(variable.value, "env.value")?;
                builder = match variable.worker.id_unless_zeroed()? {
                    Some(worker) => builder.worker_env(worker, name, value),
                    None => builder.env(name, value),
                };
            }
            for pinned in array(self.worker_cpus, self.worker_cpus_count, "worker_cpus")? {
                let cpus = array(pinned.cpus, pinned.cpu_count, "worker_cpus.cpus")?;
                builder =
                    builder.worker_cpus(pinned.worker.id()?, cpus.iter().map(|it| *it as usize));
            }
            let signals = array(self.ignore_signals, self.ignore_signal_count, "ignore_signals")?;
            builder = builder.ignore_signals(signals.iter().copied());
            if let Ok(path) = os_text(self.trace, "trace") {
                builder = builder.trace(path);
            }
            if let Ok(folder) = os_text(self.output_dir, "output_dir") {
                builder = builder.output_dir(folder);
            }
            let (supervisor, command) = supervisor::choose(os_text(self.supervisor, "").ok())?;
            let builder = builder.init(hook::run, self.hook(supervisor)?);
            let builder = builder.chips(self.backend()?, self.chip_count()?);
            Ok((builder.supervisor_command(command), supervisor))
        }
    }

    fn policy(&self) -> Result<RestartPolicy> {
        let mut policy = match self.restart {
            CHIPFORK_RESTART_WORKER => RestartPolicy::worker(),
            CHIPFORK_RESTART_GROUP => RestartPolicy::group(),
            CHIPFORK_RESTART_NEVER => RestartPolicy::never(),
            other => return Err(unknown(other, "chipfork_restart")),
        };
        if self.hand_over_queued > 1 {
            return Err(unknown(self.hand_over_queued, "hand_over_queued"));
        }
        if self.restart_period_ns != 0 {
            let restarts = self.restart_budget.try_into().unwrap_or(u32::MAX);
            policy = policy.budget(restarts, duration(self.restart_period_ns));
        } else if self.restart_budget != 0 {
            return Err(Error::invalid("`restart_budget` needs a `restart_period_ns`"));
        }
        if self.longest_backoff_ns != 0 {
            let first = duration(self.first_backoff_ns);
            policy = policy.backoff(first, duration(self.longest_backoff_ns));
        } else if self.first_backoff_ns != 0 {
            return Err(Error::invalid("`first_backoff_ns` needs a `longest_backoff_ns`"));
        }
        if self.restart_on_error > 1 {
            return Err(Error::invalid("`restart_on_error` must be 0 or 1"));
        }
        policy = policy.restart_on_error(self.restart_on_error == 1);
        Ok(policy.hand_over_queued(self.hand_over_queued == 1))
    }

    /// # Safety
    /// The API's contract.
    unsafe fn hook(&self, supervisor: Supervisor) -> Result<Hook> {
        let find = |address: Option<usize>, is_named, symbol| match (address, is_named) {
            (None, false) => Ok(None),
            (Some(address), false) => Function::at(address, supervisor).map(Some),
            // SAFETY: the caller's promise.
            (None, true) => unsafe { Function::named(self.init_library, symbol) }.map(Some),
            (Some(_), true) => Err(Error::invalid("it is given both by address and by name")),
        };
        let is_named = !self.init_library.is_null() || !self.init_symbol.is_null();
        let init = find(self.init.map(|it| it as usize), is_named, self.init_symbol)
            .map_err(|error| error.within("the init hook"))?;
        let is_named = !self.destroy_symbol.is_null();
        let destroy = find(self.destroy.map(|it| it as usize), is_named, self.destroy_symbol)
            .map_err(|error| error.within("the state's destructor"))?;
        if init.is_none() && destroy.is_some() {
            return Err(Error::invalid("a state's destructor needs an init hook"));
        }
        // SAFETY: the caller's promise.
        let config = unsafe { bytes(self.init_config, self.init_config_bytes, "init_config") }?;
        Ok(Hook { init, destroy, config: config.into() })
    }
}
