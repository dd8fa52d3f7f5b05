//! Shared-memory primitives behind chipfork. This crate knows no tasks, and is not a public API.
//!
//! Everything that processes share is made of atomics, so whatever another process writes is a
//! wrong value at worst, never undefined behaviour here.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("chipfork runs on 64-bit Linux only");

mod arena;
pub mod cgroup;
mod crowding;
mod descriptor;
mod dirty;
mod doorbell;
mod fork_guard;
mod free_list;
pub mod heap;
mod mapping;
pub mod named;
mod pipe;
mod prefetch;
mod ring;
mod socket;
mod stat;
mod sync;
mod timeline;
mod view;
mod wait;

pub use arena::{Arena, ArenaFull, BASE_ALIGNMENT, Block};
pub use crowding::online_cpus;
pub use descriptor::{
    Notifier, above_stdio, check_file_size, file_size_limit, random_u64, seal_future_writes,
    sealed_file,
};
pub use doorbell::{Doorbell, Threshold};
pub use fork_guard::ForkGuard;
pub use mapping::{Mapping, Protection, page_size};
pub use pipe::BytePipe;
pub use ring::{Ring, Slot};
pub use socket::{Frame, MAX_FRAME_BYTES, Socket};
pub use stat::stat_field;
pub use timeline::{CELL_WORDS, Completion, INLINE_BYTES, Timeline};
pub use view::{Carver, Shareable, SharedSlice};
pub use wait::{
    fall_behind, has_spare_core, poll_until, set_spare_core, sleep_until, spin_until, wait_briefly,
    wait_until,
};
