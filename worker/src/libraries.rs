//! The work that the application's libraries queue on a chip, outside the runtime's streams.

use std::sync::atomic::Ordering;

use chipfork_protocol::Result;

use crate::persistent::this_worker;
use crate::state::{Chip, WorkerInfo};

fn this_chip() -> Option<&'static Chip> {
    this_worker()?.chip.as_ref()
}

impl WorkerInfo {
    /// Says that a library works on CUDA or HIP streams of its own. From now on, this worker's kernels
    /// end only when all of the chip's streams have finished, and not just the native and default ones.
    pub fn follow_every_stream(&self) {
        if let Some(chip) = this_chip() {
            chip.follows_every_stream.store(true, Ordering::Relaxed);
        }
    }

    /// Waits for the default stream of a CUDA or HIP chip, or for all after
    /// [`Self::follow_every_stream`], as the end of a kernel does. Any thread can call it, and has the
    /// chip as its current device afterwards.
    ///
    /// # Errors
    /// The driver's error, such as an earlier kernel's fault.
    #[doc(hidden)]
    pub fn finish_library_work(&self) -> Result<()> {
        this_chip().map_or(Ok(()), Chip::finish_library_work)
    }
}
