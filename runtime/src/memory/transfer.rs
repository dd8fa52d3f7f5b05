//! Copies between the application's own memory and any backing, and between two chips.
//!
//! Device memory is staged through a bounded piece of the arena, on its owner's service stream. The
//! chip copies one half of that while this thread copies the other.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chipfork_protocol::{Lane, WorkerId};

use super::host::staging_shm;
use crate::engine::{Core, Hold, HoldKind};
use crate::errors::foreign;
use crate::{Access, Buffer, Code, Error, Pod, Result, Runtime, Stream, Task};

/// Each half is small enough to stay in a cache between its two copies.
const STAGING_BYTES: usize = 2 << 20;

impl<T: Pod> Buffer<T> {
    /// Waits for the tasks that write this range, and returns a copy of it. It works on any backing.
    ///
    /// # Errors
    /// `UPSTREAM_FAILED` if a writer failed; `BACKING_LOST` if the memory died with its worker;
    /// `BUFFER_BUSY` if a view is in the way; `OUT_OF_MEMORY` if there is no room to copy it.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = self.empty_vec()?;
        self.download_with(|_, piece| elements.extend_from_slice(piece))?;
        Ok(elements)
    }

    /// With room for a copy.
    pub(super) fn empty_vec(&self) -> Result<Vec<T>> {
        let mut elements = Vec::new();
        elements.try_reserve_exact(self.len).map_err(|cause| {
            Error::new(Code::OutOfMemory, format!("cannot hold a copy of {self:?}: {cause}"))
        })?;
        Ok(elements)
    }

    /// As [`Self::to_vec`], into a slice of the same length.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if the lengths differ. Else as [`Self::to_vec`].
    pub fn download(&self, destination: &mut [T]) -> Result<()> {
        self.check_len(destination.len())?;
        self.download_with(|range, piece| destination[range].copy_from_slice(piece))
    }

    /// Waits for the tasks that use this range, and overwrites it with a slice of the same length,
    /// which makes it valid again. It works on any backing.
    ///
    /// # Errors
    /// As [`Self::download`], but never `UPSTREAM_FAILED`.
    pub fn upload(&self, source: &[T]) -> Result<()> {
        self.check_len(source.len())?;
        let Some(owner) = self.service_stream()? else {
            self.overwrite_for_transfer()?.copy_from_slice(source);
            return Ok(());
        };
        let _hold = self.hold(Access::Write)?;
        let begin = |range: Range<usize>, staging: &Self| {
            staging.upload(&source[range.clone()])?;
            Ok([owner.copy(staging, &self.slice(range)?)?])
        };
        self.stage(begin, |_, _| Ok(()))
    }

    fn download_with(&self, mut take: impl FnMut(Range<usize>, &[T])) -> Result<()> {
        let Some(owner) = self.service_stream()? else {
            take(0..self.len, &self.read_for_transfer()?);
            return Ok(());
        };
        let _hold = self.hold(Access::Read)?;
        self.stage(
            |range, staging| Ok([owner.copy(&self.slice(range)?, staging)?]),
            |range, staging| staging.read_for_transfer().map(|piece| take(range, &piece)),
        )
    }

    /// The owning chip's service stream, or `None` for host memory.
    fn service_stream(&self) -> Result<Option<Stream>> {
        let Some(owner) = self.owner().map(WorkerId::Chip) else { return Ok(None) };
        let core = &self.allocation.core;
        core.check_open()?;
        Ok(Some(Stream::new(core.clone(), core.plane.layout.worker_number(owner), Lane::Service)))
    }

    /// Holds this range, so that no task runs between the pieces of a transfer. It waits for earlier
    /// tasks on this thread, which keeps the service stream free for allocations.
    fn hold(&self, access: Access) -> Result<Hold<'_>> {
        Hold::take(&self.allocation, self.owner_endpoint(), self.arg(access), HoldKind::Transfer)
    }

    /// Calls `begin` for each piece of this range, with a staging buffer of that piece's length, and
    /// `end` once its tasks have succeeded. The next piece has begun by then.
    fn stage<const N: usize>(
        &self,
        mut begin: impl FnMut(Range<usize>, &Self) -> Result<[Task<()>; N]>,
        mut end: impl FnMut(Range<usize>, &Self) -> Result<()>,
    ) -> Result<()> {
        let staging = staging::<T>(
            &self.allocation.core,
            self.len.min((STAGING_BYTES / size_of::<T>()).max(1)),
        )?;
        let parts = if (2..self.len).contains(&staging.len) { 2 } else { 1 };
        let step = (staging.len / parts).max(1);
        let (mut begun, mut result) = (VecDeque::new(), Ok(()));
        let mut pieces = (0..self.len).step_by(step).enumerate();
        loop {
            if result.is_ok()
                && begun.len() < parts
                && let Some((index, start)) = pieces.next()
            {
                let (len, place) = (step.min(self.len - start), index % parts * step);
                result = staging.slice(place..place + len).and_then(|part| {
                    begun.push_back((begin(start..start + len, &part)?, start..start + len, part));
                    Ok(())
                });
                continue;
            }
            let Some((tasks, range, part)) = begun.pop_front() else { return result };
            // Even after an error, since no task may outlast the hold.
            let waited = tasks.map(Task::wait).into_iter().collect::<Result<()>>();
            result = result.and(waited).and_then(|()| end(range, &part));
        }
    }
}

/// A buffer of `len` elements, or of fewer if the arena is nearly full.
fn staging<T: Pod>(core: &Arc<Core>, len: usize) -> Result<Buffer<T>> {
    staging_shm(core, len, Some(Instant::now())).or_else(|error| {
        match error.facts().available.map(|bytes| bytes as usize / size_of::<T>()) {
            Some(fewer @ 1..) if error.code() == Code::OutOfMemory && fewer < len => {
                staging_shm(core, fewer, None)
            }
            _ if error.code() == Code::OutOfMemory => staging_shm(core, len.min(1), None)
                .and_then(|one| staging_shm(core, len, Some(Instant::now())).or(Ok(one))),
            _ => Err(error),
        }
    })
}

impl Runtime {
    /// Copies between any two buffers of one length through host memory, and waits for it. This is
    /// the way between two chips' `DEVICE_MALLOC` buffers, which no one worker can reach.
    ///
    /// # Errors
    /// `ALIASED_WRITE` if the two overlap. Else as [`Buffer::download`].
    pub fn copy_staged<T: Pod>(&self, source: &Buffer<T>, destination: &Buffer<T>) -> Result<()> {
        destination.check_len(source.len())?;
        if [source, destination]
            .iter()
            .any(|buffer| !Arc::ptr_eq(&buffer.allocation.core, &self.core))
        {
            return Err(foreign("buffer"));
        }
        chipfork_protocol::rules::check_aliasing(
            &[source.arg(Access::Read), destination.arg(Access::Write)],
            2,
        )?;
        let (from, to) = (source.service_stream()?, destination.service_stream()?);
        // To avoid deadlock with a copy in the other direction, wait for tasks before taking either
        // hold, and take the holds in a fixed order.
        let mut sides = [(source, Access::Read), (destination, Access::Write)];
        sides
            .iter()
            .try_for_each(|(buffer, access)| buffer.wait_timeout(*access, Duration::MAX))?;
        sides.sort_by_key(|(buffer, access)| (buffer.id().slot, buffer.arg(*access).offset));
        let holds = [sides[0].0.hold(sides[0].1)?, sides[1].0.hold(sides[1].1)?];
        match (from, to) {
            (Some(from), Some(to)) => source.stage(
                |range, staging| {
                    let outward = from.copy(&source.slice(range.clone())?, staging)?;
                    Ok([outward, to.copy(staging, &destination.slice(range)?)?])
                },
                |_, _| Ok(()),
            ),
            (Some(owner), None) | (None, Some(owner)) => owner.copy(source, destination)?.wait(),
            (None, None) => {
                let [first, second] = &holds;
                let (from, to) =
                    if sides[0].1 == Access::Read { (first, second) } else { (second, first) };
                // SAFETY: both are held host ranges of this length, which do not overlap.
                unsafe {
                    to.start().copy_from_nonoverlapping(from.start(), source.len() * size_of::<T>())
                };
                destination.mark_valid()
            }
        }
    }
}
