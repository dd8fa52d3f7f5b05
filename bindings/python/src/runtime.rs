//! Starting and closing a runtime, and its allocations, events and queries.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use chipfork::backend::BuiltIn;
use chipfork::{Builder, DynamicKernel, Event, Program, RestartPolicy, Worker, WorkerId, heap};
use pyo3::prelude::*;

use crate::buffer::{Buffer, grants};
use crate::error::{OrRaise, blocking, duration, exception, from_json, invalid, to_json, warn};
use crate::graph::Recording;
use crate::group::Group;
use crate::heap::Parcel;
use crate::messages::Messages;
use crate::sharing::WindowHandle;
use crate::stream::{DeviceKernel, Kernel, Signal, Stream};
use crate::{serve, standby};

/// Whether a worker is a chip's, and its index.
pub(crate) type RawWorkerId = (bool, usize);

/// An environment variable for one worker, or for all.
type Variable = (Option<RawWorkerId>, OsString, OsString);

fn worker_id((is_chip, index): RawWorkerId) -> WorkerId {
    if is_chip { WorkerId::Chip(index) } else { WorkerId::Host(index) }
}

fn raw_id(id: WorkerId) -> RawWorkerId {
    (id.is_chip(), id.index())
}

/// Whatever is `None` keeps the builder's default.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    command: Vec<OsString>,
    hosts: usize,
    chips: usize,
    backend: String,
    devices: Option<Vec<u32>>,
    setup: Vec<u8>,
    env: Vec<Variable>,
    cpus: Vec<(RawWorkerId, Vec<usize>)>,
    standby: bool,
    ignore_signals: Vec<i32>,
    restart: String,
    restart_budget: Option<(u32, f64)>,
    restart_backoff: Option<(f64, f64)>,
    hand_over_queued: bool,
    restart_on_error: bool,
    start_timeout: Option<f64>,
    stop_grace: Option<f64>,
    spin: Option<f64>,
    streams_per_chip: Option<usize>,
    ring_slots: Option<usize>,
    arena_bytes: Option<u64>,
    chip_memory: Option<u64>,
    trace: Option<PathBuf>,
    prefix_output: bool,
    output_dir: Option<PathBuf>,
}

/// It takes the GIL's token, since without the GIL another thread may be changing the environment.
fn supervisor_command(_: Python<'_>, words: &[OsString], env: &[Variable]) -> PyResult<Command> {
    let (program, arguments) =
        words.split_first().ok_or_else(|| invalid("no command")).or_raise()?;
    let mut command = Command::new(program);
    command.env_clear().envs(std::env::vars_os());
    // Variables for all workers are set in the supervisor too, so that preloaded modules see them.
    let shared = env.iter().filter(|(worker, ..)| worker.is_none());
    command.args(arguments).envs(shared.map(|(_, key, value)| (key, value)));
    Ok(command)
}

fn supervised_by(command: Command) -> Builder {
    // SAFETY: the command imports this very module, and ends in its `run_supervisor`.
    unsafe { chipfork::Runtime::builder().supervisor_command(command) }
}

fn set<T>(builder: Builder, value: Option<T>, setter: fn(Builder, T) -> Builder) -> Builder {
    value.into_iter().fold(builder, setter)
}

fn seconds(value: Option<f64>) -> PyResult<Option<Duration>> {
    value.map(|seconds| duration(Some(seconds))).transpose()
}

impl Options {
    fn restart_policy(&self) -> PyResult<RestartPolicy> {
        let mut policy = match self.restart.as_str() {
            "worker" => RestartPolicy::worker(),
            "group" => RestartPolicy::group(),
            "never" => RestartPolicy::never(),
            other => {
                let message = format!("restart={other:?} is not worker, group or never");
                return Err(invalid(message)).or_raise();
            }
        };
        if let Some((restarts, period)) = self.restart_budget {
            policy = policy.budget(restarts, duration(Some(period))?);
        }
        if let Some((first, longest)) = self.restart_backoff {
            policy = policy.backoff(duration(Some(first))?, duration(Some(longest))?);
        }
        Ok(policy.hand_over_queued(self.hand_over_queued).restart_on_error(self.restart_on_error))
    }

    fn builder(self, command: Command) -> PyResult<Builder> {
        let backend = self.backend.parse::<BuiltIn>().or_raise()?;
        let devices = self.devices.clone().map_or(backend.into(), |it| backend.devices(it));
        let mut builder = supervised_by(command)
            .hosts(self.hosts)
            .chips(devices, self.chips)
            .restart(self.restart_policy()?)
            .heap()
            .standby(self.standby)
            .ignore_signals(self.ignore_signals)
            .prefix_output(self.prefix_output)
            .on_warning(warn)
            .warm_up(standby::warm_up)
            .init(serve::start, self.setup);
        for (worker, cpus) in self.cpus {
            builder = builder.worker_cpus(worker_id(worker), cpus);
        }
        for (worker, key, value) in self.env {
            builder = match worker {
                Some(worker) => builder.worker_env(worker_id(worker), key, value),
                None => builder.env(key, value),
            };
        }
        builder = set(builder, seconds(self.start_timeout)?, Builder::start_timeout);
        builder = set(builder, seconds(self.stop_grace)?, Builder::stop_grace);
        builder = set(builder, seconds(self.spin)?, Builder::spin);
        builder = set(builder, self.streams_per_chip, Builder::streams_per_chip);
        builder = set(builder, self.ring_slots, Builder::ring_slots);
        builder = set(builder, self.arena_bytes, Builder::arena_bytes);
        builder = set(builder, self.trace, Builder::trace);
        builder = set(builder, self.output_dir, Builder::output_dir);
        Ok(set(builder, self.chip_memory, Builder::chip_memory))
    }
}

/// `Builder` holds closures that are not `Send`, so it must stay on its thread.
fn with_builder<T: Send>(
    py: Python<'_>,
    make: impl FnOnce() -> PyResult<Builder> + Send,
    finish: impl FnOnce(Builder) -> chipfork::Result<T> + Send,
) -> PyResult<T> {
    blocking(py, || Ok(make().map(finish)))??.or_raise()
}

#[pyclass(frozen, module = "chipfork._native")]
pub(crate) struct Runtime {
    runtime: chipfork::Runtime,
    interpreter: DynamicKernel,
}

impl Runtime {
    pub(crate) fn pool(&self, workers: Vec<RawWorkerId>) -> chipfork::Result<chipfork::Pool> {
        let workers = workers.into_iter().map(|worker| self.worker(worker));
        self.runtime.pool(workers.collect::<chipfork::Result<Vec<_>>>()?)
    }

    pub(crate) fn worker(&self, (is_chip, index): RawWorkerId) -> chipfork::Result<&Worker> {
        if is_chip {
            self.runtime.chip(index).map(|chip| &**chip)
        } else {
            self.runtime.host(index)
        }
    }
}

#[pymethods]
impl Runtime {
    #[new]
    fn new(py: Python<'_>, options: Options, messages: &Messages) -> PyResult<Self> {
        let subscriber = messages.subscriber()?;
        let start = move |it: Builder| tracing::subscriber::with_default(subscriber, || it.start());
        let command = supervisor_command(py, &options.command, &options.env)?;
        let runtime = with_builder(py, || options.builder(command), start)?;
        Ok(Self { interpreter: runtime.dynamic_kernel(serve::run).or_raise()?, runtime })
    }

    fn kernel(&self, py: Python<'_>, name: &str, pickle: &[u8]) -> PyResult<Kernel> {
        // If the table of names is full, the function runs under the interpreter kernel's name.
        let named = self.runtime.rename_kernel(&self.interpreter, name);
        let pickle = blocking(py, || heap::carrier(&self.runtime, pickle, None))?;
        Ok(Kernel { kernel: named.unwrap_or(self.interpreter), pickle })
    }

    /// An empty parcel, if the runtime has a heap.
    fn parcel(&self) -> Option<Parcel> {
        heap::of(&self.runtime).map(|heap| Parcel(heap::Parcel::new(heap).into()))
    }

    /// An empty buffer that keeps `parcel` for the tasks that use it.
    fn carrier(&self, py: Python<'_>, parcel: &Parcel) -> PyResult<Buffer> {
        blocking(py, || heap::carrier(&self.runtime, &[], Some(parcel.0.clone())).map(Buffer::from))
    }

    fn device_kernel(
        &self,
        code: &[u8],
        is_source: bool,
        entry: &str,
        options: Vec<String>,
    ) -> PyResult<DeviceKernel> {
        let mut program = Program::module(code, entry);
        (program.is_source, program.options) = (is_source, options);
        self.runtime.device_kernel(&program).map(DeviceKernel).or_raise()
    }

    fn stream(&self, worker: RawWorkerId, index: usize) -> PyResult<Stream> {
        let stream = match worker {
            (true, chip) => self.runtime.chip(chip).and_then(|chip| chip.stream(index)),
            host => self.worker(host).map(|host| chipfork::Stream::clone(host)),
        };
        stream.map(Stream).or_raise()
    }

    fn group(&self, chips: Vec<usize>) -> PyResult<Group> {
        self.runtime.group(chips).map(Group).or_raise()
    }

    fn record(&self) -> PyResult<Recording> {
        self.runtime.record().map(Recording::from).or_raise()
    }

    /// Calls `work`. What it submits runs at once, even if this thread is recording.
    fn unrecorded<'py>(&self, work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.runtime.unrecorded(|| crate::gil::call0(work))
    }

    fn signal(&self) -> PyResult<Signal> {
        self.runtime.signal().map(Signal).or_raise()
    }

    fn any_host(&self) -> PyResult<usize> {
        self.runtime.any_host().map(|host| host.id().index()).or_raise()
    }

    fn pid(&self, py: Python<'_>, worker: RawWorkerId) -> PyResult<u32> {
        blocking(py, || self.worker(worker)?.pid())
    }

    fn wait_ready(
        &self,
        py: Python<'_>,
        worker: RawWorkerId,
        timeout: Option<f64>,
    ) -> PyResult<u32> {
        let timeout = duration(timeout)?;
        blocking(py, || self.worker(worker)?.wait_ready(timeout))
    }

    fn wait_standby(
        &self,
        py: Python<'_>,
        worker: RawWorkerId,
        timeout: Option<f64>,
    ) -> PyResult<u32> {
        let timeout = duration(timeout)?;
        blocking(py, || self.worker(worker)?.wait_standby(timeout))
    }

    fn restart(&self, py: Python<'_>, worker: RawWorkerId) -> PyResult<()> {
        blocking(py, || self.worker(worker)?.restart())
    }

    fn chip_info(&self, chip: usize) -> PyResult<String> {
        self.runtime.chip(chip).map(|chip| to_json(chip.info())).or_raise()
    }

    fn chip_memory(&self, py: Python<'_>, chip: usize) -> PyResult<String> {
        blocking(py, || self.runtime.chip(chip)?.memory().map(|memory| to_json(&memory)))
    }

    fn fork_shm(&self, py: Python<'_>, len: usize) -> PyResult<Buffer> {
        blocking(py, || self.runtime.fork_shm(len).map(Buffer::from))
    }

    fn posix_shm(&self, py: Python<'_>, len: usize) -> PyResult<Buffer> {
        blocking(py, || self.runtime.posix_shm(len).map(Buffer::from))
    }

    fn attach(&self, py: Python<'_>, name: &str) -> PyResult<Buffer> {
        // SAFETY: Python's `attach` passes this contract on to its caller.
        blocking(py, || unsafe { self.runtime.attach(name) }.map(Buffer::from))
    }

    fn device_malloc(&self, py: Python<'_>, chip: usize, len: usize) -> PyResult<Buffer> {
        blocking(py, || self.runtime.chip(chip)?.device_malloc(len).map(Buffer::from))
    }

    fn vmm_window(
        &self,
        py: Python<'_>,
        chip: usize,
        len: usize,
        capacity: usize,
        peers: Vec<(usize, bool)>,
    ) -> PyResult<Buffer> {
        blocking(py, || {
            let mut window = self.runtime.chip(chip)?.reserve_window(capacity, &grants(peers))?;
            window.grow(len).map(|()| window.into())
        })
    }

    fn import_window(
        &self,
        py: Python<'_>,
        chip: usize,
        handle: &WindowHandle,
        peers: Vec<(usize, bool)>,
    ) -> PyResult<Buffer> {
        blocking(py, || {
            let chip = self.runtime.chip(chip)?;
            // SAFETY: Python's `import_window` passes this contract on to its caller.
            unsafe { chip.import_window(&handle.0, &grants(peers)) }.map(Buffer::from)
        })
    }

    fn claim(&self, py: Python<'_>, chip: usize, offer: &str) -> PyResult<Buffer> {
        let offer = from_json(offer)?;
        blocking(py, || self.runtime.chip(chip)?.claim(offer).map(Buffer::from))
    }

    fn copy_staged(&self, py: Python<'_>, source: &Buffer, destination: &Buffer) -> PyResult<()> {
        blocking(py, || self.runtime.copy_staged(&source.bytes, &destination.bytes))
    }

    fn events(&self) -> PyResult<Events> {
        self.runtime.events().map(Events).or_raise()
    }

    fn persistent(&self) -> PyResult<String> {
        self.runtime.persistent().map(|pieces| to_json(&pieces)).or_raise()
    }

    fn free_persistent(&self, py: Python<'_>, worker: RawWorkerId, name: &str) -> PyResult<bool> {
        blocking(py, || self.worker(worker)?.free_persistent(name))
    }

    fn inspect(&self, py: Python<'_>, stacks: bool) -> PyResult<String> {
        if stacks {
            return blocking(py, || self.runtime.inspect_with_stacks().map(|it| to_json(&it)));
        }
        self.runtime.inspect().map(|snapshot| to_json(&snapshot)).or_raise()
    }

    fn sync(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = duration(timeout)?;
        blocking(py, || self.runtime.sync_timeout(timeout))
    }

    fn close(&self, py: Python<'_>, grace: f64) -> PyResult<()> {
        let grace = duration(Some(grace))?;
        blocking(py, || self.runtime.close_within(grace))
    }
}

#[pyclass(frozen, module = "chipfork._native")]
pub(crate) struct Events(chipfork::Events);

/// The worker, incarnation and pid; for a death, its error and whether a replacement is coming.
type EventFields<'py> = (RawWorkerId, u32, u32, Option<Bound<'py, PyAny>>, bool);

#[pymethods]
impl Events {
    /// Nothing, for a kind of event that Python does not know.
    fn next<'py>(&self, py: Python<'py>, timeout: f64) -> PyResult<Option<EventFields<'py>>> {
        let timeout = duration(Some(timeout))?;
        Ok(match blocking(py, || self.0.next_timeout(timeout))? {
            Event::Died { worker, incarnation, pid, error, will_be_replaced, .. } => Some((
                raw_id(worker),
                incarnation,
                pid,
                Some(exception(py, &error)?),
                will_be_replaced,
            )),
            Event::Replaced { worker, incarnation, pid, .. } => {
                Some((raw_id(worker), incarnation, pid, None, false))
            }
            _ => None,
        })
    }
}

#[pyfunction]
pub(crate) fn list_chips(
    py: Python<'_>,
    command: Vec<OsString>,
    backend: &str,
    env: Vec<Variable>,
) -> PyResult<String> {
    let backend: BuiltIn = backend.parse().or_raise()?;
    let command = supervisor_command(py, &command, &env)?;
    with_builder(py, || Ok(supervised_by(command)), |builder| builder.list_chips(backend))
        .map(|chips| to_json(&chips))
}

#[pyfunction]
pub(crate) fn inspect_process(py: Python<'_>, pid: u32, stacks: bool) -> PyResult<String> {
    let take =
        if stacks { chipfork::inspect::process_with_stacks } else { chipfork::inspect::process };
    blocking(py, || take(pid).map(|snapshots| to_json(&snapshots)))
}
