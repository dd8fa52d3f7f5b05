//! The import registry: a worker's way from a buffer's identity to memory in its own process.

use std::collections::hash_map::Entry;

use chipfork_shm::{Mapping, named};
use rustc_hash::FxHashMap;

use crate::backend::{Memory, Region, WindowMemory};
use crate::fault::{KillPoint, Site};
use crate::process::Worker;
use crate::protocol::{BufferEntry, Chunk, Header, MemoryInfo, Resources};
use crate::rules::reach;
use crate::{Backing, BufferId, Code, Endpoint, Error, Grant, Result};

enum Import {
    Named(Mapping),
    Allocation(Box<dyn Memory>),
    Window(WindowImport),
}

struct WindowImport {
    memory: Box<dyn WindowMemory>,
    mapped: u64,
    grant: Grant,
}

#[derive(Default)]
pub(crate) struct Registry {
    imports: FxHashMap<BufferId, Import>,
    import_count: u64,
    /// The bytes that each of this chip's own buffers takes of its memory.
    charges: FxHashMap<BufferId, u64>,
    charged: u64,
}

impl Registry {
    /// Charges a replacement for the windows that its predecessors made.
    pub(crate) fn inherit_windows(&mut self, worker: &Worker) {
        for (buffer, entry) in worker.plane.live_buffers() {
            if entry.backing == Backing::VmmWindow
                && entry.owner == worker.info.rank
                && !entry.borrowed
            {
                self.charge(buffer, entry.len);
            }
        }
    }

    /// The memory of a buffer that this worker may reach; mapped now if this is its first use.
    pub(crate) fn import(
        &mut self,
        worker: &Worker,
        buffer: BufferId,
        entry: &BufferEntry,
    ) -> Result<Region> {
        if entry.len == 0 {
            return Ok(Region::EMPTY);
        }
        let import = match self.imports.entry(buffer) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                worker.faults.pass(Site::Import)?;
                let import = place.insert(open(worker, buffer, entry)?);
                self.import_count += 1;
                worker.faults.reach(&KillPoint::Import);
                import
            }
        };
        match import {
            Import::Named(mapping) => Ok(Region::of_host(mapping.address())),
            Import::Allocation(memory) => Ok(memory.region()),
            Import::Window(window) => {
                window.regrant(grant(worker, entry).unwrap_or(Grant::Read))?;
                while window.mapped < entry.len {
                    let (chunk, fd) = worker.link.fetch(buffer, window.mapped)?;
                    window.memory.map(chunk, fd, window.grant)?;
                    window.mapped += chunk.len;
                }
                Ok(window.memory.region())
            }
        }
    }

    /// Drops what this worker holds of a buffer that was freed or revoked, or follows a new grant.
    pub(crate) fn refresh(&mut self, worker: &Worker, buffer: BufferId) {
        let entry = worker.plane.buffers.get(buffer);
        let kept =
            match (entry.and_then(|entry| grant(worker, &entry)), self.imports.get_mut(&buffer)) {
                (Some(grant), Some(Import::Window(window))) => window.regrant(grant).is_ok(),
                (grant, _) => grant.is_some(),
            };
        if !kept {
            self.imports.remove(&buffer);
        }
        if entry.is_none() {
            self.charged -= self.charges.remove(&buffer).unwrap_or(0);
        }
    }

    pub(crate) fn allocate(&mut self, worker: &Worker, buffer: BufferId, len: u64) -> Result<()> {
        self.admit(worker, len)?;
        if len > 0 {
            self.imports.insert(buffer, Import::Allocation(worker.chip()?.device.allocate(len)?));
        }
        self.charge(buffer, len);
        worker.faults.reach(&KillPoint::Allocate);
        Ok(())
    }

    /// The owner keeps no descriptor: it imports its window on first use, like any peer.
    pub(crate) fn grow_window(
        &mut self,
        worker: &Worker,
        buffer: BufferId,
        len: u64,
        chunk: Chunk,
    ) -> Result<()> {
        self.admit(worker, len)?;
        if chunk.len > 0 {
            worker.link.hold(buffer, chunk, worker.chip()?.device.create_chunk(chunk.len)?)?;
        }
        self.charge(buffer, len);
        worker.faults.reach(&KillPoint::Allocate);
        Ok(())
    }

    fn admit(&self, worker: &Worker, len: u64) -> Result<()> {
        worker.faults.pass(Site::Allocate)?;
        let free = self.memory(worker)?.free;
        if len > free {
            let pool = format!("{}'s memory", worker.info.id);
            return Err(Error::out_of_memory(&pool, len, free, "free some of its buffers"));
        }
        Ok(())
    }

    fn charge(&mut self, buffer: BufferId, len: u64) {
        *self.charges.entry(buffer).or_default() += len;
        self.charged += len;
    }

    pub(crate) fn memory(&self, worker: &Worker) -> Result<MemoryInfo> {
        let chip = worker.chip()?;
        let total = chip.info.memory;
        let free =
            total.saturating_sub(self.charged).min(chip.device.free_memory()?.unwrap_or(u64::MAX));
        Ok(MemoryInfo { free, total })
    }

    pub(crate) fn resources(&self) -> Resources {
        let mut buffers: Vec<_> = self.imports.keys().copied().collect();
        buffers.sort_by_key(|buffer| buffer.generation);
        Resources { buffers, imports: self.import_count }
    }
}

impl WindowImport {
    fn regrant(&mut self, grant: Grant) -> Result<()> {
        if grant != self.grant && self.mapped > 0 {
            self.memory.set_access(self.mapped, grant)?;
        }
        self.grant = grant;
        Ok(())
    }
}

fn grant(worker: &Worker, entry: &BufferEntry) -> Option<Grant> {
    reach(entry, Endpoint::Worker(worker.info.id)).ok()
}

fn open(worker: &Worker, buffer: BufferId, entry: &BufferEntry) -> Result<Import> {
    let lost = |why: &dyn std::fmt::Display| {
        let error = Error::new(
            Code::BackingLost,
            format!("cannot import {buffer} ({}): {why}", entry.backing),
        );
        error.with(|facts| (facts.buffer, facts.backing) = (Some(buffer), Some(entry.backing)))
    };
    let mapped = match entry.backing {
        Backing::VmmWindow => {
            let chip = worker.chip()?;
            let memory = chip
                .device
                .reserve_window(entry.capacity.next_multiple_of(chip.info.window_granularity))?;
            return Ok(Import::Window(WindowImport { memory, mapped: 0, grant: Grant::Read }));
        }
        // An attached name is not ours, and may mean another object by now.
        Backing::PosixShm if entry.borrowed => {
            named::map_file(worker.link.fetch(buffer, 0)?.1, entry.len)
        }
        Backing::PosixShm => named::open(
            &named::object_name(worker.plane.get(Header::Family), buffer.generation),
            entry.len,
        ),
        Backing::DeviceMalloc | Backing::ForkShm => Ok(None),
    };
    match mapped {
        Ok(mapping) => {
            mapping.map(Import::Named).ok_or_else(|| lost(&"this worker never allocated it"))
        }
        Err(cause)
            if matches!(
                cause.kind(),
                std::io::ErrorKind::UnexpectedEof | std::io::ErrorKind::NotFound
            ) =>
        {
            Err(lost(&cause))
        }
        Err(cause) => Err(Error::system(format_args!("import {buffer}"), cause)),
    }
}
