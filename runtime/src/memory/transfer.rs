//! Copies between the application's own memory and any backing, and between two chips.
//!
//! Device memory is staged through a bounded piece of the arena, on its owner's service stream.

use std::ops::Range;
use std::sync::Arc;

use chipfork_worker::protocol::Lane;
use chipfork_worker::{Endpoint, WorkerId};

use super::host::fork_shm;
use crate::engine::Core;
use crate::{Access, Buffer, Code, Error, Pod, Result, Runtime, Stream};

/// Small enough to stay in a cache between its two copies.
const STAGING_BYTES: usize = 1 << 20;

impl<T: Pod> Buffer<T> {
    /// Waits for the tasks that write this range, and returns a copy of it. It works on any backing.
    ///
    /// # Errors
    /// `UPSTREAM_FAILED` if a writer failed; `BACKING_LOST` if the memory died with its worker.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = Vec::new();
        elements.try_reserve_exact(self.len).map_err(|cause| {
            Error::new(Code::OutOfMemory, format!("cannot hold a copy of {self:?}: {cause}"))
        })?;
        self.download_with(|_, piece| elements.extend_from_slice(piece))?;
        Ok(elements)
    }

    /// As [`Self::to_vec`], into a slice of the same length.
    pub fn download(&self, destination: &mut [T]) -> Result<()> {
        self.check_len(destination.len())?;
        self.download_with(|range, piece| destination[range].copy_from_slice(piece))
    }

    /// Waits for the tasks that use this range, and overwrites it with a slice of the same length,
    /// which makes it valid again. It works on any backing.
    pub fn upload(&self, source: &[T]) -> Result<()> {
        self.check_len(source.len())?;
        let Some(owner) = self.settled_owner(Access::Write)? else {
            self.overwrite_briefly()?.copy_from_slice(source);
            return Ok(());
        };
        self.stage(|range, staging| {
            staging.upload(&source[range.clone()])?;
            owner.copy(staging, &self.slice(range)?)?.wait()
        })
    }

    fn download_with(&self, mut take: impl FnMut(Range<usize>, &[T])) -> Result<()> {
        let Some(owner) = self.settled_owner(Access::Read)? else {
            take(0..self.len, &self.read_briefly()?);
            return Ok(());
        };
        self.stage(|range, staging| {
            owner.copy(&self.slice(range.clone())?, staging)?.wait()?;
            take(range, &staging.read_briefly()?);
            Ok(())
        })
    }

    /// For device memory: the owner's service stream, once `access` has nothing left to wait for.
    /// Waiting here keeps that stream free for allocations.
    fn settled_owner(&self, access: Access) -> Result<Option<Stream>> {
        let (core, arg) = (&self.allocation.core, self.arg(access));
        let Some(owner) = self.owner().map(WorkerId::Chip) else { return Ok(None) };
        let mut locked = core.lock()?;
        locked.check_open()?;
        locked.check(Endpoint::Worker(owner), &arg)?;
        drop(locked.await_conflicts(&arg, None)?);
        Ok(Some(Stream::new(core.clone(), core.plane.layout.worker_number(owner), Lane::Service)))
    }

    /// Calls `step` for each piece of this range, with a staging buffer of that piece's length.
    fn stage(&self, mut step: impl FnMut(Range<usize>, &Self) -> Result<()>) -> Result<()> {
        let staging =
            staging::<T>(&self.allocation.core, self.len.min(STAGING_BYTES / size_of::<T>()))?;
        for start in (0..self.len).step_by(staging.len.max(1)) {
            let len = staging.len.min(self.len - start);
            step(start..start + len, &staging.slice(..len)?)?;
        }
        Ok(())
    }
}

/// A buffer of `len` elements, or of fewer if the arena is nearly full.
fn staging<T: Pod>(core: &Arc<Core>, len: usize) -> Result<Buffer<T>> {
    fork_shm(core, len).or_else(|error| {
        match error.facts().available.map(|bytes| bytes as usize / size_of::<T>()) {
            Some(fewer @ 1..) if error.code() == Code::OutOfMemory && fewer < len => {
                fork_shm(core, fewer)
            }
            _ => Err(error),
        }
    })
}

impl Runtime {
    /// Copies between any two buffers of one length through host memory, and waits for it. This is
    /// the way between two chips' `DEVICE_MALLOC` buffers, which no one worker can reach.
    pub fn copy_staged<T: Pod>(&self, source: &Buffer<T>, destination: &Buffer<T>) -> Result<()> {
        destination.check_len(source.len())?;
        if [source, destination]
            .iter()
            .any(|buffer| !Arc::ptr_eq(&buffer.allocation.core, &self.core))
        {
            return Err(crate::kernel::foreign("buffer"));
        }
        chipfork_worker::rules::check_aliasing(
            &[source.arg(Access::Read), destination.arg(Access::Write)],
            2,
        )?;
        match (source.settled_owner(Access::Read)?, destination.settled_owner(Access::Write)?) {
            (Some(from), Some(to)) => source.stage(|range, staging| {
                let outward = from.copy(&source.slice(range.clone())?, staging)?;
                let inward = to.copy(staging, &destination.slice(range)?)?;
                outward.wait().and(inward.wait())
            }),
            (Some(owner), None) | (None, Some(owner)) => owner.copy(source, destination)?.wait(),
            (None, None) => source.stage(|range, staging| {
                source.slice(range.clone())?.download(&mut staging.write()?)?;
                destination.slice(range)?.upload(&staging.read()?)
            }),
        }
    }
}
