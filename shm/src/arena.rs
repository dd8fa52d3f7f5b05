//! One large sparse mapping, at the same address in every process, cut into zeroed blocks.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::free_list::FreeList;
use crate::{Mapping, Protection, page_size, random_u64, sealed_file};

/// Every block starts on a multiple of this.
pub const BASE_ALIGNMENT: usize = 64;

/// Smaller blocks are cleared by hand, which is cheaper than a hole and the faults that follow it.
const PUNCH_FROM_BYTES: usize = 256 << 10;
/// Larger blocks start on a page where they can, as direct I/O and drivers prefer.
const PAGE_ALIGN_FROM_BYTES: u64 = 64 << 10;
/// Far from where Linux puts programs, heaps and mappings, so free in a fresh image too.
const QUIET_ADDRESSES: Range<u64> = 0x2000_0000_0000..0x4000_0000_0000;

/// The allocating side of an arena. Free space always reads as zero.
#[derive(Debug)]
pub struct Arena {
    mapping: Mapping,
    free: Mutex<FreeList>,
}

/// No free block is large enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArenaFull {
    /// The size of the largest one.
    pub largest: u64,
}

impl Arena {
    /// Makes an arena of `len` bytes, and the file by which other processes map it.
    pub fn create(len: u64) -> io::Result<(Arc<Self>, OwnedFd)> {
        let file = sealed_file("chipfork-arena", len)?;
        let mapping = map_somewhere_quiet(&file, len as usize)?;
        let usable = len - len % BASE_ALIGNMENT as u64;
        Ok((Arc::new(Self { mapping, free: Mutex::new(FreeList::new(usable)) }), file))
    }

    /// Where the arena lies.
    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    fn free_list(&self) -> MutexGuard<'_, FreeList> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes `len` zeroed bytes. A block of none takes no space.
    pub fn allocate(self: &Arc<Self>, len: u64) -> Result<Block, ArenaFull> {
        let alignment = if len >= PAGE_ALIGN_FROM_BYTES { page_size() } else { BASE_ALIGNMENT };
        let mut free = self.free_list();
        let range = match len.checked_next_multiple_of(BASE_ALIGNMENT as u64) {
            Some(0) => Some(0..0),
            rounded => rounded.and_then(|rounded| free.take(rounded, alignment as u64)),
        };
        let range = range.ok_or_else(|| ArenaFull { largest: free.largest() })?;
        Ok(Block { arena: self.clone(), range })
    }
}

fn map_somewhere_quiet(file: impl AsFd, len: usize) -> io::Result<Mapping> {
    for _ in 0..4 {
        let spread = QUIET_ADDRESSES.end - QUIET_ADDRESSES.start;
        let address = (QUIET_ADDRESSES.start + random_u64()? % spread) & !((1 << 30) - 1);
        if let Ok(mapping) = Mapping::of_file_at(&file, len, address as usize) {
            return Ok(mapping);
        }
    }
    // Some kernels have no address space that high.
    Mapping::of_file(file, len, Protection::ReadWrite)
}

/// A range of an arena. Dropping it clears and frees it, so no process may still be using it.
#[derive(Debug)]
pub struct Block {
    arena: Arc<Arena>,
    range: Range<u64>,
}

impl Block {
    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.arena.mapping.as_ptr().wrapping_add(self.range.start as usize)
    }

    /// How far into the arena it starts.
    pub fn offset(&self) -> u64 {
        self.range.start
    }

    /// Writes `words` at the start of a block that no other process knows of yet.
    ///
    /// # Panics
    /// If they do not fit.
    pub fn write_words(&mut self, words: &[u64]) {
        assert!(size_of_val(words) as u64 <= self.range.end - self.range.start);
        // SAFETY: the block is aligned, long enough and ours alone.
        unsafe {
            self.as_ptr().cast::<u64>().copy_from_nonoverlapping(words.as_ptr(), words.len())
        };
    }

    fn clear(&mut self) {
        let mapping = &self.arena.mapping;
        let (start, end) = (self.range.start as usize, self.range.end as usize);
        let pages = start.next_multiple_of(page_size())..end - end % page_size();
        // SAFETY: all of this lies within the block, which nobody uses any more.
        unsafe {
            if end - start >= PUNCH_FROM_BYTES
                && mapping.punch_hole(pages.start, pages.len()).is_ok()
            {
                mapping.as_ptr().add(start).write_bytes(0, pages.start - start);
                mapping.as_ptr().add(pages.end).write_bytes(0, end - pages.end);
            } else {
                mapping.as_ptr().add(start).write_bytes(0, end - start);
            }
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if !self.range.is_empty() {
            self.clear();
            self.arena.free_list().give_back(self.range.clone());
        }
    }
}
