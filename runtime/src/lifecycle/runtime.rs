//! The handle to a running runtime.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{JoinHandle, ThreadId};
use std::time::Duration;

use chipfork_protocol::{Header, KernelSource, PlaneFiles};

use crate::engine::{Core, Monitor, after};
use crate::supervisor::control::Inheritance;
use crate::{Chip, Code, Error, Events, Result, Worker, interrupt, warning};

const CLOSE_GRACE: Duration = Duration::from_secs(10);
const DROP_GRACE: Duration = Duration::from_secs(1);
/// The supervisor enforces the start timeout. If it is silent for this much longer, it counts as hung.
const START_MARGIN: Duration = Duration::from_secs(5);

/// A supervisor, its workers and their buffers. It can be shared between threads.
///
/// Dropping it closes it, giving tasks a second to finish. Call [`Self::close`] to get its failures.
/// A drop reports the first failure that nobody has seen as a `tracing` warning, or on stderr if no
/// subscriber takes that.
///
/// # Errors
/// Any call on a runtime, or on one of its handles, can give:
///
/// - `CLOSED` after the close, and in a forked copy of the application.
/// - `WORKER_DIED` once the supervisor has died, or if it needs a worker that dies or is gone.
/// - `FOREIGN_RUNTIME` for a buffer, kernel, state or signal of another runtime.
/// - `CANCELLED` if it waits, and this thread's [interrupt check](crate::set_interrupt_check) says so.
pub struct Runtime {
    pub(crate) core: Arc<Core>,
    hosts: Vec<Worker>,
    chips: Vec<Chip>,
    monitor: Mutex<Option<JoinHandle<()>>>,
    monitor_id: ThreadId,
    /// After a Fork start, the closures that workers run. What they captured must outlive the workers.
    pub(crate) inheritance: Option<Inheritance>,
}

impl Runtime {
    pub(crate) fn new(core: Arc<Core>, files: PlaneFiles) -> Result<Self> {
        let monitor = Monitor::spawn(core.clone(), files)?;
        let monitor_id = monitor.thread().id();
        Ok(Self {
            core,
            hosts: Vec::new(),
            chips: Vec::new(),
            monitor: Mutex::new(Some(monitor)),
            monitor_id,
            inheritance: None,
        })
    }

    pub(crate) fn await_workers(
        mut self,
        kernels: impl Iterator<Item = (KernelSource, &'static str)>,
        timeout: Duration,
    ) -> Result<Self> {
        let (layout, deadline) =
            (self.core.plane.layout, after(timeout.saturating_add(START_MARGIN)));
        for worker in 0..layout.workers() {
            interrupt::suspended(|| self.core.await_ready(worker, deadline))?;
        }
        for (source, name) in kernels {
            self.core.register_kernel(source, name)?;
        }
        let worker = |number| Worker::new(self.core.clone(), number);
        self.hosts = (0..layout.hosts).map(worker).collect();
        self.chips = (layout.hosts..layout.workers())
            .map(|number| Chip::new(worker(number), self.core.chip_info(number)))
            .collect();
        Ok(self)
    }

    pub(crate) fn forked_with(mut self, inheritance: Inheritance) -> Self {
        self.inheritance = Some(inheritance);
        self
    }

    /// All chips, by index.
    pub fn chips(&self) -> &[Chip] {
        &self.chips
    }

    /// All host workers, by index.
    pub fn hosts(&self) -> &[Worker] {
        &self.hosts
    }

    /// One chip.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if there is none with this index.
    #[inline]
    pub fn chip(&self, index: usize) -> Result<&Chip> {
        self.chips.get(index).ok_or_else(|| no_such("chip", index, self.chips.len()))
    }

    /// One host worker.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if there is none with this index.
    #[inline]
    pub fn host(&self, index: usize) -> Result<&Worker> {
        self.hosts.get(index).ok_or_else(|| no_such("host worker", index, self.hosts.len()))
    }

    /// The live host worker with the fewest unfinished tasks. Ask again for each task.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if the runtime has no host workers.
    pub fn any_host(&self) -> Result<&Worker> {
        let idlest = self.core.idlest_host()?;
        self.host(idlest.unwrap_or(0))
    }

    /// The supervisor's process.
    ///
    /// # Errors
    /// Only those of [any call](Runtime#errors).
    pub fn supervisor_pid(&self) -> Result<u32> {
        self.core.check_open()?;
        Ok(self.core.plane.get(Header::Supervisor) as u32)
    }

    /// Subscribes to deaths and replacements from now on.
    ///
    /// # Errors
    /// `CLOSED` in a forked copy of the application.
    pub fn events(&self) -> Result<Events> {
        Ok(Events { subscription: self.core.subscribe()?, core: self.core.clone() })
    }

    /// Waits until all tasks so far have ended, and all dropped buffers are freed in every process.
    ///
    /// # Errors
    /// The first failure that nobody has seen yet. The others are then forgotten.
    pub fn sync(&self) -> Result<()> {
        self.core.sync(None)
    }

    /// As [`Self::sync`], for at most `timeout`. The tasks then go on.
    ///
    /// # Errors
    /// Also `DEADLINE_EXCEEDED` after `timeout`.
    pub fn sync_timeout(&self, timeout: Duration) -> Result<()> {
        self.core.sync(after(timeout))
    }

    /// As [`Self::sync`], for async code. Dropping the future loses no failure.
    ///
    /// # Errors
    /// As [`Self::sync`].
    pub async fn sync_async(&self) -> Result<()> {
        self.core.sync_async().await
    }

    /// As [`Self::close_within`], with 10 seconds. To wait for longer work, [`Self::sync`] first.
    ///
    /// # Errors
    /// As [`Self::close_within`].
    pub fn close(&self) -> Result<()> {
        self.close_within(CLOSE_GRACE)
    }

    /// Gives the tasks so far `grace` to finish, and ends the rest with `CLOSED`. When it returns,
    /// no process, descriptor or named object is left. Host buffers can still be read.
    ///
    /// # Errors
    /// The first failure that nobody has seen yet. The runtime is closed all the same.
    pub fn close_within(&self, grace: Duration) -> Result<()> {
        // If no other thread can be started, the monitor runs wakers. It cannot wait for itself.
        if std::thread::current().id() == self.monitor_id {
            return self.core.begin_closing(Duration::ZERO).map(drop);
        }
        self.core.await_processes(self.core.begin_closing(grace)?);
        let mut monitor = self.monitor.lock().unwrap_or_else(PoisonError::into_inner);
        monitor.take().map(JoinHandle::join);
        drop(monitor);
        self.core.finish_closing()
    }
}

#[cold]
fn no_such(kind: &str, index: usize, count: usize) -> Error {
    Error::invalid(format!("there is no {kind} {index}: the runtime has {count}"))
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if self.core.check_process().is_err() {
            // A fork has no monitor thread, and the handle may refer to another thread by now.
            return std::mem::forget(self.monitor.get_mut().map(Option::take));
        }
        let grace = if std::thread::panicking() { Duration::ZERO } else { DROP_GRACE };
        match self.close_within(grace) {
            // These tasks were cut short by the panic, which is reported already.
            Err(error) if std::thread::panicking() && error.code() == Code::Closed => {}
            Err(error) => report_unseen(&error),
            Ok(()) => {}
        }
    }
}

fn report_unseen(error: &Error) {
    const MESSAGE: &str = "the runtime was dropped with a failure that nobody had seen";
    if tracing::event_enabled!(target: "chipfork", tracing::Level::WARN, error, message) {
        return tracing::warn!(target: "chipfork", %error, "{MESSAGE}");
    }
    warning::print(&format!("{MESSAGE}: {error}"));
}

impl std::fmt::Debug for Runtime {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Runtime")
            .field("hosts", &self.hosts.len())
            .field("chips", &self.chips.len())
            .finish_non_exhaustive()
    }
}
