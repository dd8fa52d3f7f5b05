//! Telling a forked copy from the original, without a system call.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::Advice;

use crate::{Carver, Mapping, SharedSlice, page_size};

/// A flag that the kernel clears in every forked child, however it was forked.
#[derive(Debug)]
pub struct ForkGuard(SharedSlice<AtomicU64>);

impl ForkGuard {
    /// Marks the calling process as the original.
    pub fn new() -> io::Result<Self> {
        let page = Mapping::private(page_size())?;
        page.advise(Advice::LinuxWipeOnFork)?;
        let flag = Carver::new(page).take::<AtomicU64>(1);
        flag[0].store(1, Ordering::Relaxed);
        Ok(Self(flag))
    }

    /// Whether this is the process that made the guard.
    #[inline]
    pub fn is_original(&self) -> bool {
        self.0[0].load(Ordering::Relaxed) == 1
    }
}
