//! Entering, finding and freeing persistent memory. The monitor does this, so none of it waits.

use std::sync::Arc;

use chipfork_protocol::{
    Access, Arg, Backing, BufferEntry, Code, ElementType, Error, PersistentReply,
    PersistentRequest, Result, check_persistent_name, check_persistent_size,
};

use super::memory::{Memory, allocate_block};
use super::scheduler::Scheduler;
use super::state::{HoldKind, PersistentRecord};

impl Scheduler {
    /// Serves a worker's request. `is_freeing` says that another thread is giving memory back.
    pub(super) fn serve_persistent(
        &mut self,
        worker: usize,
        request: PersistentRequest,
        is_freeing: bool,
    ) -> Result<PersistentReply> {
        match request {
            PersistentRequest::Open { name, element, bytes, as_window } => {
                let size = (ElementType::from_bits(element), bytes);
                match self.open_persistent(worker, name, size, as_window) {
                    Err(error) if error.code() == Code::OutOfMemory && is_freeing => {
                        Ok(PersistentReply::Retry(error))
                    }
                    reply => reply,
                }
            }
            PersistentRequest::Made(row) if self.persistent.is_held_by(row, worker) => {
                self.publish_persistent(row);
                Ok(PersistentReply::Done(true))
            }
            PersistentRequest::Close(row) if self.persistent.is_held_by(row, worker) => {
                self.close_persistent(row, true);
                Ok(PersistentReply::Done(true))
            }
            PersistentRequest::Free(name) => {
                let row = self.persistent.find(worker, &name);
                row.into_iter().for_each(|row| self.free_persistent(row));
                Ok(PersistentReply::Done(row.is_some()))
            }
            _ => Err(Error::malformed("request for persistent memory")),
        }
    }

    fn open_persistent(
        &mut self,
        worker: usize,
        name: String,
        size: (ElementType, u64),
        as_window: bool,
    ) -> Result<PersistentReply> {
        let row = match self.persistent.find(worker, &name) {
            Some(row) => row,
            None => self.enter_persistent(worker, name, size, as_window)?,
        };
        let (record, _) = self.persistent.at(row);
        check_persistent_size((record.element, record.bytes), size)?;
        record.is_held = true;
        Ok(PersistentReply::Opened { row, buffer: record.buffer, is_made: record.is_made })
    }

    fn enter_persistent(
        &mut self,
        worker: usize,
        name: String,
        (element, bytes): (ElementType, u64),
        as_window: bool,
    ) -> Result<u32> {
        check_persistent_name(&name)?;
        self.persistent.check_room()?;
        let id = self.plane.layout.worker_id(worker);
        let (entry, memory) = if as_window && id.is_chip() {
            let entry = BufferEntry::new(Backing::VmmWindow, element, bytes);
            (BufferEntry { owner: id.index(), len: 0, ..entry }, None)
        } else {
            let block = allocate_block(&self.arena, bytes)?;
            let entry = BufferEntry::new(Backing::ForkShm, element, bytes);
            let entry = BufferEntry { address: block.as_ptr() as u64, ..entry };
            (
                entry,
                Some(Arc::new(Memory {
                    _block: Some(block),
                    _mapping: None,
                    name: None,
                    carrier: None,
                })),
            )
        };
        let (buffer, is_made) = (self.buffers.insert(entry)?, memory.is_some());
        // Its worker uses it outside any task, so a task that guesses its identity is refused.
        let whole = Arg::new(buffer, 0, u64::MAX, ElementType::U8, Access::Write);
        self.buffers.at(buffer.slot).holds().insert(&whole, HoldKind::View);
        let record =
            PersistentRecord { worker, buffer, element, bytes, memory, is_made, is_held: true };
        let row = self.persistent.insert(name, record);
        if is_made {
            self.publish_persistent(row);
        }
        Ok(row)
    }

    /// From now on it is counted and listed, and outlives its worker.
    fn publish_persistent(&mut self, row: u32) {
        let (record, Some(name)) = self.persistent.at(row) else { return };
        record.is_made = true;
        self.buffers.update(record.buffer, |entry| entry.len = record.bytes);
        self.plane.persistent.write(row, record.buffer, record.worker, name, record.bytes);
    }

    /// Frees the name now, and the memory once its worker does not hold it.
    pub(super) fn free_persistent(&mut self, row: u32) {
        self.plane.persistent.clear(row);
        self.persistent.remove_name(row);
        self.release_persistent(row, false);
    }

    /// The worker has let go, or has died. What it had not finished making goes too.
    fn close_persistent(&mut self, row: u32, is_alive: bool) {
        let (record, _) = self.persistent.at(row);
        record.is_held = false;
        if !record.is_made {
            self.persistent.remove_name(row);
        }
        self.release_persistent(row, is_alive);
    }

    fn release_persistent(&mut self, row: u32, may_be_registered: bool) {
        let Some(record) = self.persistent.remove_if_unused(row) else { return };
        self.drop_reference(record.buffer.slot);
        let Some(memory) = record.memory else { return };
        let worker = &self.workers[record.worker];
        let pins = worker.chip().is_some_and(|chip| chip.capabilities.registers_host_memory);
        // Before its first worker is ready, nobody knows what a chip does.
        let may_pin = pins || worker.chip().is_none() && record.worker >= self.plane.layout.hosts;
        if may_pin && may_be_registered {
            // Freeing may punch a hole, which must not happen to pages that a driver has pinned.
            self.workers.tell(record.worker).mark_stale(record.buffer, Some(memory));
            self.effects.flush();
        } else {
            self.effects.free_without_blocking(memory, record.bytes);
        }
    }

    /// Call it once a worker's process is gone. At the runtime's end, all its memory goes with it.
    pub(super) fn close_persistent_of(&mut self, worker: usize) {
        for row in self.persistent.rows_of(worker) {
            if self.lifecycle.has_ended() {
                self.plane.persistent.clear(row);
                self.persistent.remove_name(row);
            }
            self.close_persistent(row, false);
        }
    }
}
