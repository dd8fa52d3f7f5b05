//! The control plane: two shared files through which tasks go out and results come back.
//!
//! The *commands* file holds all that validation relies on: rings, tables and worker rows. Only the
//! application can write it. The *progress* file is writable by all, so its readers trust nothing.
//! It ends with the communicator's staging memory, which only workers need, and map read-only.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use chipfork_shm::{
    Carver, Doorbell, Mapping, Protection, SharedSlice, Threshold, page_size, seal_future_writes,
    sealed_file,
};
use crossbeam::utils::CachePadded;
use serde::Serialize;

use crate::cpus::{CPU_WORDS, Cpus};
use crate::table::{BUFFER_WORDS, KERNEL_WORDS};
use crate::{
    BufferEntry, BufferId, BufferTable, Collective, CommStatus, DescriptorTable, KernelTable,
    Layout, MAX_BUFFERS, MAX_KERNELS, Op, PersistentTable, STAGING_BYTES, StackPlane, StandbyCell,
    StreamPlane, WorkerId,
};

/// The most signals alive at once.
pub const MAX_SIGNALS: usize = 1 << 14;

/// Changes with the layout, so that `inspect` refuses another version's plane.
const MAGIC: u64 = u64::from_le_bytes(*b"chipfrk2");
/// Room for the padding of everything that starts a new cache line, per stream and once.
const SLACK_BYTES: usize = 4096;

/// The words at the start of the commands file.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Header {
    Magic,
    Hosts,
    Chips,
    StreamsPerChip,
    RingSlots,
    /// The random number in the names of the runtime's objects.
    Family,
    /// The runtime's part of every [`BufferId`].
    Runtime,
    Application,
    Supervisor,
    /// Not 0 once workers must exit.
    Closing,
    /// How many of `tracing`'s levels the application listens to.
    LogLevels,
    /// The application's descriptor for the arena.
    ArenaDescriptor,
    /// Not 0 if workers must stamp their tasks for a trace.
    Tracing,
    /// The generation before the first buffer's. It is random too.
    Generation,
    /// The nanoseconds for which a wait polls before it sleeps.
    Spin,
    /// How many buffer slots have ever been used. On a cache line that no worker polls.
    BufferSlots = 16,
    /// Not 0 if workers have standbys.
    Standbys = 24,
    /// How many of the runtime's threads can run at once, by affinity and quota. Only with a spin.
    Cores,
    /// How many threads the whole machine can run at once. Only with a spin.
    MachineCpus,
    /// Rises after the entry of any buffer that has ever been bound is changed or cleared.
    BoundRevision,
}

const HEADER_WORDS: usize = 32;

/// Where a worker is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WorkerStatus {
    /// It, or its replacement, is starting. Tasks wait for it.
    Starting,
    /// It takes tasks.
    Ready,
    /// It died and will not be replaced, or the runtime is closed.
    Gone,
}

/// What the application has published about a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkerRow {
    /// The incarnation that may take tasks, from 0. It rises as soon as a death is known.
    pub incarnation: u32,
    /// Its process, or 0.
    pub pid: u32,
    /// Where it is in its life.
    pub status: WorkerStatus,
}

/// A signal's word and the bell of those who wait for it.
#[derive(Clone, Copy, Debug)]
pub struct SignalCell<'a> {
    value: &'a AtomicU64,
    /// Rung with each value written.
    pub bell: &'a Doorbell,
    /// The lowest value that a future of the application waits for.
    watched: &'a Threshold,
}

impl SignalCell<'_> {
    /// Its value. Acquire: pairs with `set` and `add`.
    pub fn get(&self) -> u64 {
        self.value.load(Ordering::Acquire)
    }

    /// Writes it and wakes whoever that satisfies.
    pub fn set(&self, value: u64) {
        self.value.store(value, Ordering::Release);
        self.bell.ring(value);
    }

    /// Asks whoever writes `value` or more to tell the application. Returns whether it is that already.
    pub fn watch(&self, value: u64) -> bool {
        self.watched.arm(value);
        self.get() >= value
    }

    /// After a write, which has fenced: whether the application must be told. If so, it watches no more.
    pub fn take_watch(&self) -> bool {
        self.watched.crossed_after_fence(self.get())
    }

    /// Adds 1.
    pub fn increment(&self) {
        self.bell.ring(self.value.fetch_add(1, Ordering::AcqRel).wrapping_add(1));
    }
}

/// The files behind a plane.
#[derive(Debug)]
pub struct PlaneFiles {
    /// What the application writes.
    pub commands: OwnedFd,
    /// What everybody writes.
    pub progress: OwnedFd,
}

/// One process's view of the plane.
#[derive(Debug)]
pub struct Plane {
    /// The runtime's shape.
    pub layout: Layout,
    /// The runtime's part of every [`BufferId`].
    pub runtime: u32,
    /// Every stream.
    pub streams: Vec<StreamPlane>,
    /// Each worker's pipe for streamed items and late answers.
    pub channels: Vec<crate::ChannelPlane>,
    /// Each chip's communicator.
    pub comms: Vec<CommStatus>,
    /// Each worker's stacks.
    pub stacks: Vec<StackPlane>,
    /// Every buffer.
    pub buffers: BufferTable,
    /// Every kernel.
    pub kernels: KernelTable,
    /// What the ranks of group tasks have in common.
    pub descriptors: DescriptorTable,
    /// The names of persistent memory.
    pub persistent: PersistentTable,
    header: SharedSlice<AtomicU64>,
    workers: SharedSlice<AtomicU64>,
    cpus: SharedSlice<AtomicU64>,
    application_pollers: SharedSlice<AtomicU64>,
    overflows: SharedSlice<AtomicU64>,
    exit_marks: SharedSlice<AtomicU64>,
    pool_marks: SharedSlice<AtomicU64>,
    standbys: SharedSlice<AtomicU64>,
    unclaimed_offers: SharedSlice<AtomicU64>,
    signal_values: SharedSlice<CachePadded<AtomicU64>>,
    signal_bells: SharedSlice<Doorbell>,
    signal_watches: SharedSlice<Threshold>,
    staging: Option<Mapping>,
}

/// The bytes of commands, of progress, and of the staging memory behind that.
fn sizes(layout: &Layout) -> (usize, usize, usize) {
    let (streams, (commands, progress)) = (layout.streams(), StreamPlane::words(layout.ring_slots));
    let commands = streams * commands + MAX_BUFFERS * BUFFER_WORDS + MAX_KERNELS * KERNEL_WORDS;
    let commands = commands + (layout.workers() + 1) * CPU_WORDS;
    let commands = commands + DescriptorTable::words(layout);
    let signals = MAX_SIGNALS
        * (size_of::<CachePadded<AtomicU64>>() + size_of::<Doorbell>() + size_of::<Threshold>());
    let channels = layout.workers() * crate::ChannelPlane::BYTES;
    let slack = (streams + 1) * SLACK_BYTES;
    let (names, marks) = PersistentTable::BYTES;
    let comms = layout.chips * CommStatus::BYTES;
    let stacks = layout.workers() * StackPlane::BYTES;
    let progress = streams * progress * 8 + signals + channels + marks + comms + stacks + slack;
    (
        commands * 8 + names + slack,
        progress.next_multiple_of(page_size()),
        layout.chips * STAGING_BYTES,
    )
}

impl Plane {
    /// Makes a plane, with the only writable view that its commands file will ever have.
    pub fn create(layout: Layout, family: u64, runtime: u32) -> io::Result<(Self, PlaneFiles)> {
        let (commands_len, progress_len, staging_len) = sizes(&layout);
        let files = PlaneFiles {
            commands: sealed_file(&format!("chipfork-commands-{family:x}"), commands_len as u64)?,
            progress: sealed_file(
                &format!("chipfork-progress-{family:x}"),
                (progress_len + staging_len) as u64,
            )?,
        };
        let map = |file, len| Mapping::of_file(file, len, Protection::ReadWrite)?.keep_from_forks();
        let plane = Self::carve(
            layout,
            runtime,
            map(&files.commands, commands_len)?,
            map(&files.progress, progress_len)?,
        );
        seal_future_writes(&files.commands)?;
        plane.set(Header::Hosts, layout.hosts as u64);
        plane.set(Header::Chips, layout.chips as u64);
        plane.set(Header::StreamsPerChip, layout.streams_per_chip as u64);
        plane.set(Header::RingSlots, layout.ring_slots as u64);
        plane.set(Header::Family, family);
        plane.set(Header::Runtime, runtime.into());
        plane.set(Header::Application, std::process::id().into());
        plane.set(Header::Magic, MAGIC);
        Ok((plane, files))
    }

    /// Maps an existing plane: its commands read-only, and its progress as `protection` says.
    pub fn attach(files: &PlaneFiles, protection: Protection) -> io::Result<Self> {
        let mut header = [0u64; HEADER_WORDS];
        rustix::io::pread(&files.commands, bytemuck::cast_slice_mut::<_, u8>(&mut header), 0)?;
        let field = |field: Header| header[field as usize] as usize;
        let layout = Layout {
            hosts: field(Header::Hosts),
            chips: field(Header::Chips),
            streams_per_chip: field(Header::StreamsPerChip),
            ring_slots: field(Header::RingSlots),
        };
        let size = |file| rustix::fs::fstat(file).map(|stat| stat.st_size as usize);
        let found = (size(&files.commands)?, size(&files.progress)?);
        let expected = (header[0] == MAGIC && layout.check().is_ok()).then(|| sizes(&layout));
        let Some((commands_len, progress_len, staging_len)) = expected
            .filter(|(commands, progress, staging)| found == (*commands, progress + staging))
        else {
            return Err(io::Error::other("it was made by another version of chipfork"));
        };
        let commands = Mapping::of_file(&files.commands, commands_len, Protection::Read)?;
        let progress = Mapping::of_file(&files.progress, progress_len, protection)?;
        let staging = (protection == Protection::ReadWrite && staging_len > 0).then(|| {
            Mapping::of_file_from(
                &files.progress,
                progress_len as u64,
                staging_len,
                Protection::Read,
            )
        });
        let plane = Self::carve(layout, field(Header::Runtime) as u32, commands, progress);
        Ok(Self { staging: staging.transpose()?, ..plane })
    }

    fn carve(layout: Layout, runtime: u32, commands: Mapping, progress: Mapping) -> Self {
        let (mut commands, mut progress) = (Carver::new(commands), Carver::new(progress));
        let slots = layout.ring_slots;
        let header = commands.take(HEADER_WORDS);
        let streams = layout
            .lanes()
            .map(|lane| StreamPlane::carve(lane, slots, &mut commands, &mut progress));
        Self {
            layout,
            runtime,
            header,
            streams: streams.collect(),
            workers: commands.new_line().take(layout.workers()),
            kernels: KernelTable(commands.new_line().take(MAX_KERNELS)),
            buffers: BufferTable(commands.new_line().take(MAX_BUFFERS)),
            descriptors: DescriptorTable(commands.new_line().take(DescriptorTable::words(&layout))),
            channels: (0..layout.workers())
                .map(|_| crate::ChannelPlane::carve(&mut progress))
                .collect(),
            comms: (0..layout.chips).map(|_| CommStatus::carve(&mut progress)).collect(),
            staging: None,
            cpus: commands.new_line().take((layout.workers() + 1) * CPU_WORDS),
            application_pollers: progress.new_line().take(1),
            overflows: progress.new_line().take(layout.workers()),
            exit_marks: progress.new_line().take(layout.workers()),
            pool_marks: progress.new_line().take(layout.workers()),
            standbys: progress.new_line().take(2 * layout.workers()),
            unclaimed_offers: progress.new_line().take(layout.workers()),
            signal_values: progress.take(MAX_SIGNALS),
            signal_bells: progress.take(MAX_SIGNALS),
            signal_watches: progress.take(MAX_SIGNALS),
            persistent: PersistentTable::carve(&mut commands, &mut progress),
            stacks: (0..layout.workers()).map(|_| StackPlane::carve(&mut progress)).collect(),
        }
    }

    /// Every chip's [`STAGING_BYTES`], in the supervisor and the workers.
    pub fn staging(&self) -> Option<&Mapping> {
        self.staging.as_ref()
    }

    /// Reads a word of the header.
    #[inline]
    pub fn get(&self, field: Header) -> u64 {
        self.header[field as usize].load(Ordering::Relaxed)
    }

    /// Writes a word of the header. Only the application can.
    pub fn set(&self, field: Header, value: u64) {
        self.header[field as usize].store(value, Ordering::Release);
    }

    /// Whether workers must exit.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.get(Header::Closing) != 0
    }

    /// Whether a trace is being recorded.
    #[inline]
    pub fn is_tracing(&self) -> bool {
        self.get(Header::Tracing) != 0
    }

    /// The row of worker number `worker`.
    #[inline]
    pub fn worker(&self, worker: usize) -> WorkerRow {
        let word = self.workers[worker].load(Ordering::Relaxed);
        // Pairs with `set_worker`.
        fence(Ordering::Acquire);
        let status = [WorkerStatus::Starting, WorkerStatus::Ready, WorkerStatus::Gone]
            [(word as usize & 3).min(2)];
        WorkerRow { incarnation: (word >> 32) as u32, pid: word as u32 >> 2, status }
    }

    /// Writes that row. Only the application can.
    pub fn set_worker(&self, worker: usize, row: WorkerRow) {
        let word = u64::from(row.incarnation) << 32 | u64::from(row.pid) << 2 | row.status as u64;
        self.workers[worker].store(word, Ordering::Release);
    }

    /// The CPUs of the worker with this number, or else of the application. Only with a spin.
    pub(crate) fn cpus(&self, worker: Option<usize>) -> Cpus {
        Cpus(self.cpu_words(worker).each_ref().map(|word| word.load(Ordering::Relaxed)))
    }

    /// Writes those CPUs. Only the application can.
    pub fn set_cpus(&self, worker: Option<usize>, cpus: &Cpus) {
        for (word, bits) in self.cpu_words(worker).iter().zip(cpus.0) {
            word.store(bits, Ordering::Relaxed);
        }
    }

    fn cpu_words(&self, worker: Option<usize>) -> &[AtomicU64; CPU_WORDS] {
        &self.cpus.as_chunks().0[worker.unwrap_or(self.layout.workers())]
    }

    /// How many of the application's threads poll.
    pub(crate) fn application_pollers(&self) -> &AtomicU64 {
        &self.application_pollers[0]
    }

    /// The worker that `stream` belongs to.
    #[inline]
    pub fn worker_of(&self, stream: usize) -> WorkerId {
        self.layout.worker_id(self.streams[stream].worker)
    }

    /// Where a worker whose stack overflows leaves its incarnation plus 1.
    pub fn overflow_mark(&self, worker: usize) -> &AtomicU64 {
        &self.overflows[worker]
    }

    /// Where the supervisor leaves the incarnation, plus 1, of a worker that is to exit once it is idle.
    #[inline]
    pub fn exit_mark(&self, worker: usize) -> &AtomicU64 {
        &self.exit_marks[worker]
    }

    /// Where the application leaves the number of a pool's last task on a worker's main stream.
    pub fn pool_mark(&self, worker: usize) -> &AtomicU64 {
        &self.pool_marks[worker]
    }

    /// The state of the standby of worker number `worker`.
    pub fn standby(&self, worker: usize) -> StandbyCell<'_> {
        StandbyCell(&self.standbys.as_chunks().0[worker])
    }

    /// How many offers in the replies of worker number `worker` are neither claimed nor released.
    #[inline]
    pub fn unclaimed_offers(&self, worker: usize) -> &AtomicU64 {
        &self.unclaimed_offers[worker]
    }

    /// Signal number `index`.
    pub fn signal(&self, index: u32) -> Option<SignalCell<'_>> {
        Some(SignalCell {
            value: self.signal_values.get(index as usize)?,
            bell: &self.signal_bells[index as usize],
            watched: &self.signal_watches[index as usize],
        })
    }

    /// Every buffer that is alive.
    pub fn live_buffers(&self) -> impl Iterator<Item = (BufferId, BufferEntry)> {
        (0..self.get(Header::BufferSlots).min(MAX_BUFFERS as u64) as u32).filter_map(|slot| {
            let id =
                BufferId { runtime: self.runtime, slot, generation: self.buffers.generation(slot) };
            Some((id, self.buffers.get(id)?))
        })
    }

    /// What errors and inspection call a task.
    pub fn task_name(&self, op: Op, operand: u32) -> String {
        match op {
            Op::Kernel | Op::Launch => self.kernels.name(operand),
            Op::Collective => {
                Collective::from_operand(operand).map_or(op.name(), Collective::name).into()
            }
            _ => op.name().into(),
        }
    }
}
