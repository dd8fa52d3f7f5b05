//! Making `DEVICE_MALLOC` buffers and windows.

use std::ops::Deref;

use chipfork_protocol::{BufferEntry, Service};

use super::buffer::{bytes_of, entry_for};
use crate::engine::{Allocation, Pool};
use crate::{Backing, Buffer, Chip, Code, Error, Grant, Offer, Pod, Result, Task, WorkerId};

/// A process rarely has a larger gap in its address space.
const MAX_WINDOW_BYTES: u64 = 1 << 44;

/// A `VMM_WINDOW`: one chip's memory that peers can be granted, and that outlives the chip's worker.
///
/// It dereferences to a [`Buffer`] of all that is mapped so far.
#[derive(Debug)]
pub struct Window<T> {
    pub(super) buffer: Buffer<T>,
    pub(super) owner: Chip,
    /// The bytes that have memory: the length, rounded up to the granularity.
    pub(super) backed: u64,
    capacity: usize,
}

impl Chip {
    /// `len` elements that only this chip can reach. They are lost if its worker dies.
    ///
    /// # Errors
    /// `OUT_OF_MEMORY` if the chip has too little.
    pub fn device_malloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let entry =
            BufferEntry { owner: self.index(), ..entry_for::<T>(Backing::DeviceMalloc, len)? };
        let allocation = Allocation::new(&self.core, entry)?;
        self.allocate(&Service::Allocate { buffer: allocation.id, len: entry.len })?;
        self.allocated(allocation, len)
    }

    /// As [`Self::device_malloc`], for async code. If the future is dropped, the memory is freed.
    ///
    /// # Errors
    /// As [`Self::device_malloc`], but it has no limit on how long it waits for memory.
    pub async fn device_malloc_async<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let entry =
            BufferEntry { owner: self.index(), ..entry_for::<T>(Backing::DeviceMalloc, len)? };
        let attempt = || async {
            self.core.until_ready(self.number).await?;
            // The worker hears of its drop after the request, so it frees whatever that has made.
            let allocation = Allocation::new(&self.core, entry)?;
            let request = Service::Allocate { buffer: allocation.id, len: entry.len };
            Task::<()>::new(self.core.request(self.number, &request).await?).await?;
            self.allocated(allocation, len)
        };
        self.core.allocate_async(Pool::Chip(self.index()), attempt).await
    }

    fn allocated<T: Pod>(&self, allocation: Allocation, len: usize) -> Result<Buffer<T>> {
        if self.core.plane.worker(self.number).incarnation != allocation.incarnation {
            let error = Error::new(
                Code::WorkerDied,
                format!("{} died during an allocation; allocate again", self.id()),
            );
            return Err(error.with(|facts| facts.worker = Some(self.id())));
        }
        Ok(Buffer::new(allocation, len))
    }

    /// The memory that a kernel on this chip [offered](crate::Context::offer), as a `DEVICE_MALLOC` buffer.
    ///
    /// # Errors
    /// `STALE_HANDLE` if it is claimed already, or is not this worker's; `MISALIGNED` unless it is
    /// whole, aligned elements.
    pub fn claim<T: Pod>(&self, offer: Offer) -> Result<Buffer<T>> {
        let len = offer.bytes as usize / size_of::<T>().max(1);
        let entry = entry_for::<T>(Backing::DeviceMalloc, len)?;
        if entry.len != offer.bytes
            || offer.skew >= 64
            || !offer.skew.is_multiple_of(entry.element.alignment())
        {
            let message = format!(
                "the {} bytes on offer are not whole, aligned elements of {}",
                offer.bytes, entry.element
            );
            return Err(Error::new(Code::Misaligned, message));
        }
        let allocation = Allocation::new(
            &self.core,
            BufferEntry { owner: self.index(), address: offer.skew, borrowed: true, ..entry },
        )?;
        self.serve::<()>(&Service::Claim { buffer: allocation.id, offer })?;
        Ok(Buffer::new(allocation, len))
    }

    /// A window of `len` elements, with a grant for each of the `peers`, by chip index.
    ///
    /// # Errors
    /// `OUT_OF_MEMORY` if the chip has too little; `LIMIT_EXCEEDED` if no descriptor is free;
    /// `NOT_SUPPORTED` if a peer's device cannot reach this one.
    pub fn vmm_window<T: Pod>(&self, len: usize, peers: &[(usize, Grant)]) -> Result<Window<T>> {
        let mut window = self.empty_window(len, peers, false)?;
        window.grow(len).map(|()| window)
    }

    /// An empty window with addresses for `capacity` elements. It takes memory as it [grows](Window::grow).
    ///
    /// # Errors
    /// `LIMIT_EXCEEDED` past 16 TiB.
    pub fn reserve_window<T: Pod>(
        &self,
        capacity: usize,
        peers: &[(usize, Grant)],
    ) -> Result<Window<T>> {
        match bytes_of::<T>(capacity)? {
            bytes if bytes > MAX_WINDOW_BYTES => {
                Err(Error::limit("bytes of window", bytes, MAX_WINDOW_BYTES))
            }
            _ => self.empty_window(capacity, peers, false),
        }
    }

    pub(super) fn empty_window<T: Pod>(
        &self,
        capacity: usize,
        peers: &[(usize, Grant)],
        borrowed: bool,
    ) -> Result<Window<T>> {
        if !self.info().capabilities.windows {
            return Err(crate::backend::lacks("windows"));
        }
        let mut entry = BufferEntry {
            owner: self.index(),
            len: 0,
            borrowed,
            ..entry_for::<T>(Backing::VmmWindow, capacity)?
        };
        for &(peer, grant) in peers {
            self.check_peer(peer)?;
            self.check_reach(peer)?;
            entry.set_grant(peer, Some(grant));
        }
        Ok(Window {
            buffer: Buffer::new(Allocation::new(&self.core, entry)?, 0),
            owner: self.clone(),
            backed: 0,
            capacity,
        })
    }

    /// Serves a request that takes some of the chip's memory.
    fn allocate(&self, request: &Service) -> Result<()> {
        self.core.allocate(Pool::Chip(self.index()), None, || self.serve(request))
    }

    fn check_reach(&self, peer: usize) -> Result<()> {
        let worker = self.core.plane.layout.worker_number(WorkerId::Chip(peer));
        if !self.core.chip_info(worker).unreachable.contains(&self.info().identity) {
            return Ok(());
        }
        let message = format!(
            "the device of chip {peer} has no peer access to that of {}; copy through host memory",
            self.id()
        );
        Err(Error::unsupported("peer access", message))
    }

    fn check_peer(&self, peer: usize) -> Result<()> {
        let chips = self.core.plane.layout.chips;
        if peer >= chips {
            Err(Error::invalid(format!(
                "there is no chip {peer} to grant: the runtime has {chips}"
            )))
        } else if peer == self.index() {
            Err(Error::invalid(format!(
                "chip {peer} owns the window, and always reads and writes it; grant only its peers"
            )))
        } else {
            Ok(())
        }
    }
}

impl<T: Pod> Window<T> {
    /// The elements that it can grow to.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Grows it to `len` elements in place: addresses and contents stay, tasks go on, and the new
    /// part reads as zero. Earlier slices and clones keep their range.
    ///
    /// Each growth past a multiple of [`ChipInfo::window_granularity`](crate::ChipInfo) takes one
    /// descriptor in the supervisor, so grow in large steps.
    ///
    /// # Errors
    /// `OUT_OF_BOUNDS` past its capacity; `INVALID_ARGUMENT` if it would shrink.
    pub fn grow(&mut self, len: usize) -> Result<()> {
        let (id, old) = (self.id(), self.len());
        if len > self.capacity {
            let message = format!(
                "{id} cannot grow to {len} elements: {} are reserved; make it with a larger `reserve_window`",
                self.capacity
            );
            return Err(Error::new(Code::OutOfBounds, message).amounts(
                "elements",
                len as u64,
                self.capacity as u64,
            ));
        }
        let more = len.checked_sub(old).ok_or_else(|| {
            Error::invalid(format!("{id} cannot shrink from {old} elements to {len}"))
        })?;
        if more == 0 {
            return Ok(());
        }
        let backed = bytes_of::<T>(len)?.next_multiple_of(self.owner.info().window_granularity);
        let (chunk_offset, chunk_len) = (self.backed, backed - self.backed);
        self.owner.allocate(&Service::GrowWindow {
            buffer: id,
            len: bytes_of::<T>(more)?,
            chunk_offset,
            chunk_len,
        })?;
        self.extend(len, backed)
    }

    pub(super) fn extend(&mut self, len: usize, backed: u64) -> Result<()> {
        let bytes = bytes_of::<T>(len)?;
        self.allocation.update(self.owner.number, |entry| entry.len = bytes)?;
        (self.buffer.len, self.backed) = (len, backed);
        Ok(())
    }

    /// Changes what chip `peer` may do with it; `None` revokes its access.
    ///
    /// This waits for that chip's earlier tasks on the window, which keep the old grant. Later ones
    /// get the new one.
    ///
    /// # Errors
    /// `BUFFER_BUSY` if the window is bound to that chip's state, and needs the old grant;
    /// `NOT_SUPPORTED` if that chip's device cannot reach the owner's.
    pub fn set_grant(&self, peer: usize, grant: Option<Grant>) -> Result<()> {
        self.owner.check_peer(peer)?;
        grant.map_or(Ok(()), |_| self.owner.check_reach(peer))?;
        self.allocation.set_grant(peer, grant)
    }
}

impl<T> Deref for Window<T> {
    type Target = Buffer<T>;

    #[inline]
    fn deref(&self) -> &Buffer<T> {
        &self.buffer
    }
}

impl<T> AsRef<Buffer<T>> for Window<T> {
    #[inline]
    fn as_ref(&self) -> &Buffer<T> {
        &self.buffer
    }
}
