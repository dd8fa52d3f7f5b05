//! The size of the arena.

use chipfork_protocol::STAGING_BYTES;
use chipfork_shm::{file_size_limit, page_size};

use crate::{Error, Result, procfs};

const MAX_ARENA_BYTES: u64 = 1 << 45;
/// Under `ulimit -v`, the default arena keeps its size if it leaves this many addresses free.
const SPARE_ADDRESSES: u64 = 2 << 30;
/// Otherwise it takes one part in so many. The rest is for heaps, stacks, libraries and chips' memory.
const PARTS: u64 = 3;

/// The size that was asked for, or else the default, in whole pages. Call it once the control plane
/// is mapped, since that takes addresses too.
pub(super) fn arena_size(asked: Option<u64>, chips: usize) -> Result<u64> {
    let bytes = asked.unwrap_or_else(|| default_size(chips));
    if bytes > MAX_ARENA_BYTES {
        return Err(Error::limit("bytes of arena", bytes, MAX_ARENA_BYTES));
    }
    Ok(bytes.max(1).next_multiple_of(page_size() as u64))
}

fn default_size(chips: usize) -> u64 {
    let system = rustix::system::sysinfo();
    let mut bytes = (system.totalram * u64::from(system.mem_unit)).min(file_size_limit());
    if let Some(free) = procfs::free_addresses() {
        // Workers map every chip's staging memory too, which the application does not.
        let free = free.saturating_sub((chips * STAGING_BYTES) as u64);
        if free < bytes + SPARE_ADDRESSES {
            bytes = bytes.min(free / PARTS);
        }
    }
    bytes - bytes % page_size() as u64
}
