//! Keeps glibc's malloc from using up a worker's `ulimit -v`.
#![allow(unsafe_code)]

use chipfork_shm::online_cpus;

use crate::procfs;

/// What glibc reserves for each further arena. By default each thread gets one, until none fits, and
/// then no thread's stack or buffer fits either.
const ARENA_BYTES: u64 = 64 << 20;
/// glibc's own limit, for each CPU.
const ARENAS_PER_CPU: u64 = 8;
/// Those arenas may take one part in so many of the free addresses.
const PARTS: u64 = 16;

/// Call it in the supervisor once all is mapped, so that every worker inherits the setting.
pub(super) fn limit_arenas() {
    let Some(free) = procfs::free_addresses() else { return };
    // The first arena reserves nothing.
    let arenas = 1 + free / PARTS / ARENA_BYTES;
    if arenas < ARENAS_PER_CPU * online_cpus() as u64
        && std::env::var_os("MALLOC_ARENA_MAX").is_none()
    {
        // SAFETY: it only sets a number, and this process has one thread.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, arenas as libc::c_int) };
    }
}
