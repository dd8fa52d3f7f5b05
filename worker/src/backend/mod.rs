//! What a kind of chip must provide. A backend trusts its arguments: validation stands above it.
#![allow(unsafe_code)]

mod cpu;
mod reduce;

use std::os::fd::OwnedFd;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use cpu::Cpu;
pub(crate) use cpu::CpuQueue;

use crate::protocol::{ChipInfo, Chunk, ReduceOp};
use crate::{ElementType, Error, Grant, Result};

/// A kind of chip. The value is its configuration, and travels to each chip's worker.
pub trait Backend: Serialize + DeserializeOwned + 'static {
    /// Opens chip `index`. Called in that chip's worker, and nowhere else.
    #[doc(hidden)]
    fn open(&self, index: usize) -> Result<Box<dyn Device>>;
}

/// An open chip.
pub trait Device: Send + Sync {
    /// What it is and can do.
    fn info(&self) -> ChipInfo;

    /// Its free memory, if the driver knows of other users than this runtime.
    fn free_memory(&self) -> Result<Option<u64>>;

    /// Allocates `len` zeroed bytes, at least 1, aligned to 64 or more.
    fn allocate(&self, len: u64) -> Result<Box<dyn Memory>>;

    /// Makes `len` zeroed bytes, a multiple of the granularity, that live as long as the descriptor.
    fn create_chunk(&self, len: u64) -> Result<OwnedFd>;

    /// Reserves addresses for a window's chunks.
    fn reserve_window(&self, len: u64) -> Result<Box<dyn WindowMemory>>;

    /// Makes the queue behind one stream.
    fn queue(&self) -> Result<Box<dyn Queue>>;
}

/// Memory that is freed or unmapped on drop.
pub trait Memory: Send {
    /// Where it is. This never changes.
    fn region(&self) -> Region;
}

/// The addresses of a window in this process.
pub trait WindowMemory: Memory {
    /// Maps the next chunk, which any chip's [`Device::create_chunk`] may have made.
    fn map(&mut self, chunk: Chunk, fd: OwnedFd, grant: Grant) -> Result<()>;

    /// Changes what this chip can do with the `len` bytes that are mapped. It is not using them.
    fn set_access(&mut self, len: u64, grant: Grant) -> Result<()>;
}

/// Work on a chip, in order. A call may return before its work is done.
///
/// The unsafe methods require spans that are not empty, stay valid until [`Self::finish`], and that
/// nobody else writes meanwhile; nor may anybody read a destination.
pub trait Queue {
    /// Copies between two spans of one length, which do not overlap.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn copy(&mut self, source: Span, destination: Span) -> Result<()>;

    /// Repeats `pattern`, whose length divides the span's.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn fill(&mut self, destination: Span, pattern: &[u8]) -> Result<()>;

    /// Combines `sources` in their order. The destination is one of them, or overlaps none.
    ///
    /// # Safety
    /// See the trait. All spans have one length, and are aligned for `element`.
    unsafe fn reduce(
        &mut self,
        sources: &[Span],
        destination: Span,
        element: ElementType,
        op: ReduceOp,
    ) -> Result<()>;

    /// Waits until all work so far is done.
    fn finish(&mut self) -> Result<()>;
}

/// The start of a buffer, as the CPU and as the chip know it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    /// Its address, or 0 if the CPU cannot address it.
    pub host: usize,
    /// The backend's own address or handle for it, or 0 for plain host memory.
    pub device: u64,
}

impl Region {
    /// For a buffer of no bytes: never dereferenced, and aligned for every element.
    pub const EMPTY: Self = Self::of_host(chipfork_shm::BASE_ALIGNMENT);

    /// Plain host memory at `address`.
    #[inline]
    pub const fn of_host(address: usize) -> Self {
        Self { host: address, device: 0 }
    }
}

/// A range of bytes within a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The region.
    pub region: Region,
    /// Where the range starts there.
    pub offset: u64,
    /// Its length.
    pub len: u64,
}

impl Span {
    /// The `len` bytes from `offset` on.
    ///
    /// # Panics
    /// If they leave the span.
    pub fn part(self, offset: u64, len: u64) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "a part outside its span");
        Self { region: self.region, offset: self.offset + offset, len }
    }

    /// Its first byte, if the CPU can address it.
    #[inline]
    pub fn host_pointer(self) -> Result<*mut u8> {
        if self.region.host == 0 {
            let message =
                "the CPU cannot address this chip's memory; copy it to a host backing first";
            return Err(Error::unsupported("host access to device memory", message));
        }
        Ok((self.region.host + self.offset as usize) as *mut u8)
    }
}
