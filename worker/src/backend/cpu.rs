//! Chips made of host memory: private allocations, memfds for windows, page protection for grants.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;

use bytemuck::Zeroable;
use chipfork_shm::{BASE_ALIGNMENT, Mapping, Protection, page_size, sealed_file};
use serde::{Deserialize, Serialize};

use super::{Backend, Device, Memory, Queue, Region, Span, WindowMemory, reduce};
use crate::protocol::{ChipInfo, Chunk, ReduceOp};
use crate::{ElementType, Error, Grant, Result};

/// Smaller allocations share the heap, so that their number is not limited by `vm.max_map_count`.
const MAP_FROM_BYTES: u64 = 128 << 10;

/// The built-in backend: each chip is a process with memory of its own. It needs no driver.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cpu;

impl Backend for Cpu {
    fn open(&self, index: usize) -> Result<Box<dyn Device>> {
        Ok(Box::new(CpuChip { index }))
    }
}

struct CpuChip {
    index: usize,
}

impl Device for CpuChip {
    fn info(&self) -> ChipInfo {
        let system = rustix::system::sysinfo();
        ChipInfo {
            backend: "cpu".into(),
            identity: format!("cpu-{}", self.index),
            memory: system.totalram * u64::from(system.mem_unit),
            copy_engines: 2,
            window_granularity: page_size() as u64,
        }
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    fn allocate(&self, len: u64) -> Result<Box<dyn Memory>> {
        if len < MAP_FROM_BYTES {
            let lines = vec![Line::zeroed(); (len as usize).div_ceil(BASE_ALIGNMENT)];
            return Ok(Box::new(HeapMemory::new(lines)));
        }
        let mapping = Mapping::private(len as usize);
        Ok(Box::new(
            mapping.map_err(|cause| Error::system(format_args!("map {len} bytes"), cause))?,
        ))
    }

    fn create_chunk(&self, len: u64) -> Result<OwnedFd> {
        sealed_file("chipfork-window", len).map_err(|cause| Error::system("create a window", cause))
    }

    fn reserve_window(&self, len: u64) -> Result<Box<dyn WindowMemory>> {
        let mapping = Mapping::reserve(len as usize);
        Ok(Box::new(mapping.map_err(|cause| {
            Error::system(format_args!("reserve {len} bytes for a window"), cause)
        })?))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CpuQueue))
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; BASE_ALIGNMENT]);

// SAFETY: it holds only bytes.
unsafe impl Zeroable for Line {}

/// The address is taken once and mutably; after that the vector is only ever dropped.
struct HeapMemory {
    address: usize,
    _lines: Vec<Line>,
}

impl HeapMemory {
    fn new(mut lines: Vec<Line>) -> Self {
        Self { address: lines.as_mut_ptr() as usize, _lines: lines }
    }
}

impl Memory for HeapMemory {
    fn region(&self) -> Region {
        Region::of_host(self.address)
    }
}

impl Memory for Mapping {
    fn region(&self) -> Region {
        Region::of_host(self.address())
    }
}

fn protection(grant: Grant) -> Protection {
    match grant {
        Grant::Read => Protection::Read,
        Grant::ReadWrite => Protection::ReadWrite,
    }
}

impl WindowMemory for Mapping {
    fn map(&mut self, chunk: Chunk, fd: OwnedFd, grant: Grant) -> Result<()> {
        // An imported handle's descriptor can be anything, and a short file would raise SIGBUS.
        if rustix::fs::fstat(&fd).is_ok_and(|stat| (stat.st_size as u64) < chunk.len) {
            return Err(Error::invalid("a window's descriptor holds less memory than it claims"));
        }
        // SAFETY: the chunk follows all that is mapped, so no task can have been given its range.
        let placed =
            unsafe { self.place(chunk.offset as usize, fd, chunk.len as usize, protection(grant)) };
        placed.map_err(|cause| Error::system("map a window", cause))
    }

    fn set_access(&mut self, len: u64, grant: Grant) -> Result<()> {
        // SAFETY: a chip's grant changes only while it has no task on the window.
        unsafe { self.protect(len as usize, protection(grant)) }
            .map_err(|cause| Error::system("protect a window", cause))
    }
}

/// Does the work at once, on the calling thread. Host workers use it too.
pub(crate) struct CpuQueue;

impl Queue for CpuQueue {
    unsafe fn copy(&mut self, source: Span, destination: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            destination
                .host_pointer()?
                .copy_from_nonoverlapping(source.host_pointer()?, source.len as usize)
        };
        Ok(())
    }

    unsafe fn fill(&mut self, destination: Span, pattern: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(destination.host_pointer()?, destination.len as usize)
        };
        if pattern.iter().all(|byte| *byte == pattern[0]) {
            bytes.fill(pattern[0]);
            return Ok(());
        }
        // One block that stays in the cache is filled by hand, and copied over the rest.
        let (block, rest) =
            bytes.split_at_mut(bytes.len().min(4096usize.next_multiple_of(pattern.len())));
        block.chunks_exact_mut(pattern.len()).for_each(|element| element.copy_from_slice(pattern));
        rest.chunks_mut(block.len()).for_each(|chunk| chunk.copy_from_slice(&block[..chunk.len()]));
        Ok(())
    }

    unsafe fn reduce(
        &mut self,
        sources: &[Span],
        destination: Span,
        element: ElementType,
        op: ReduceOp,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { reduce::reduce(sources, destination, element, op) }
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
