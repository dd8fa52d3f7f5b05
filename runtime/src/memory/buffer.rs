//! The typed handle to a buffer, or to a range of one.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use chipfork_protocol::rules::can_see_as;
use chipfork_protocol::{BufferEntry, Endpoint, WorkerId};

use crate::engine::{Allocation, after};
use crate::{Access, Arg, Backing, BufferId, Code, ElementType, Error, Pod, Result};

/// Elements in memory of any [`Backing`]. A new buffer reads as zero.
///
/// Clones and slices share the memory. It is freed when the last of them is dropped and the last
/// task that uses it has ended; dropping never waits.
pub struct Buffer<T> {
    pub(super) allocation: Arc<Allocation>,
    /// In bytes.
    offset: u64,
    pub(super) len: usize,
    /// What tasks are told that it holds. For rows, that is the type of their entries.
    element: ElementType,
    elements: PhantomData<fn() -> T>,
}

/// The table entry for `len` elements of `T`.
pub(super) fn entry_for<T: Pod>(backing: Backing, len: usize) -> Result<BufferEntry> {
    Ok(BufferEntry::new(backing, ElementType::of::<T>()?, bytes_of::<T>(len)?))
}

pub(super) fn bytes_of<T>(len: usize) -> Result<u64> {
    let bytes = len.checked_mul(size_of::<T>()).filter(|bytes| *bytes <= isize::MAX as usize);
    bytes.map(|bytes| bytes as u64).ok_or_else(|| {
        let message =
            format!("{len} elements of {} bytes are more than any memory holds", size_of::<T>());
        Error::new(Code::OutOfMemory, message).amounts(
            "the address space",
            len.saturating_mul(size_of::<T>()) as u64,
            isize::MAX as u64,
        )
    })
}

impl<T: Pod> Buffer<T> {
    pub(super) fn new(allocation: Allocation, len: usize) -> Self {
        Self {
            element: allocation.element,
            allocation: Arc::new(allocation),
            offset: 0,
            len,
            elements: PhantomData,
        }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The identity of the whole buffer.
    pub fn id(&self) -> BufferId {
        self.allocation.id
    }

    /// The kind of memory.
    pub fn backing(&self) -> Backing {
        self.allocation.backing
    }

    /// The chip that owns it, unless its backing is a host's.
    pub fn owner(&self) -> Option<usize> {
        self.allocation.owner
    }

    /// For `POSIX_SHM`, the name that `shm_open` takes.
    pub fn name(&self) -> Option<&str> {
        self.allocation.name.as_deref()
    }

    /// The first element of a host backing in this process, for as long as this handle lives.
    /// Nothing orders accesses through it with tasks.
    pub fn as_ptr(&self) -> Option<*mut T> {
        self.backing()
            .is_host()
            .then_some((self.allocation.address + self.offset as usize) as *mut T)
    }

    /// This range as an argument in the dynamic form. That does not keep the buffer alive.
    #[inline]
    pub fn arg(&self, access: Access) -> Arg {
        Arg::new(
            self.allocation.id,
            self.offset,
            (self.len * size_of::<T>()) as u64,
            self.element,
            access,
        )
    }

    /// A handle to some of its elements. Tasks on disjoint slices run in parallel.
    ///
    /// # Errors
    /// `OUT_OF_BOUNDS` if `range` is reversed, or leaves this handle's.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            let error = Error::new(
                Code::OutOfBounds,
                format!("elements {start}..{end} are not within the {} of {self:?}", self.len),
            );
            return Err(self.with_buffer_facts(error).amounts(
                "elements",
                end as u64,
                self.len as u64,
            ));
        }
        Ok(Self {
            offset: self.offset + (start * size_of::<T>()) as u64,
            len: end - start,
            ..self.clone()
        })
    }

    /// The same bytes as elements of `U`. Any buffer can be seen as `u8`, and one that was
    /// allocated as `u8` as anything. See also [`Self::rows`].
    ///
    /// # Errors
    /// `TYPE_MISMATCH` otherwise; `MISALIGNED` unless the bytes are whole, aligned elements.
    pub fn cast<U: Pod>(&self) -> Result<Buffer<U>> {
        let (element, held, bytes) =
            (ElementType::of::<U>()?, self.allocation.element, self.len * size_of::<T>());
        if !can_see_as(held, element) {
            let message = format!(
                "{} holds {held}, not {element}; allocate it as u8 to see it as several types",
                self.id()
            );
            return Err(self.with_buffer_facts(Error::new(Code::TypeMismatch, message)));
        }
        if !(self.allocation.address + self.offset as usize).is_multiple_of(align_of::<U>())
            || !bytes.is_multiple_of(size_of::<U>())
        {
            let message = format!(
                "{bytes} bytes at offset {} of {} are not whole, aligned elements of {element}",
                self.offset,
                self.id()
            );
            return Err(self.with_buffer_facts(Error::new(Code::Misaligned, message)));
        }
        Ok(self.retyped(bytes / size_of::<U>(), element))
    }

    /// The same elements as rows of `N`, for a kernel that takes `&[[T; N]]`, or to read, write and
    /// slice them by rows. Reductions need the flat buffer.
    ///
    /// ```
    /// # fn main() -> chipfork::Result<()> {
    /// # let rt = chipfork::Runtime::builder().hosts(1).start()?;
    /// let grid = rt.fork_shm_from(&[1, 2, 3, 4, 5, 6])?;
    /// let flip = rt.kernel(|rows: &mut [[i32; 3]]| rows.reverse())?;
    /// rt.host(0)?.submit(&flip, (grid.rows()?,))?;
    /// assert_eq!(grid.rows::<3>()?.read()?[0], [4, 5, 6]);
    /// # rt.close() }
    /// ```
    ///
    /// # Errors
    /// `MISALIGNED` unless its length is a multiple of `N`; `INVALID_ARGUMENT` if `N` is 0.
    pub fn rows<const N: usize>(&self) -> Result<Buffer<[T; N]>> {
        if N == 0 {
            return Err(self.with_buffer_facts(Error::invalid("a row needs at least one element")));
        }
        if !self.len.is_multiple_of(N) {
            let message =
                format!("the {} elements of {self:?} are not whole rows of {N}", self.len);
            return Err(self.with_buffer_facts(Error::new(Code::Misaligned, message)));
        }
        Ok(self.retyped(self.len / N, self.element))
    }

    /// The same bytes as `len` of `U`, which they must be.
    pub(super) fn retyped<U>(&self, len: usize, element: ElementType) -> Buffer<U> {
        let (allocation, offset) = (self.allocation.clone(), self.offset);
        Buffer { allocation, offset, len, element, elements: PhantomData }
    }

    /// Declares the contents good as they are, after a task that writes them has failed. Tasks
    /// submitted from now on read them whatever became of earlier writers.
    ///
    /// # Errors
    /// `CLOSED` in a forked copy of the application.
    pub fn mark_valid(&self) -> Result<()> {
        self.allocation.mark_valid(&self.arg(Access::Write))
    }

    /// Waits for the earlier tasks that `access` to this range would wait for.
    ///
    /// # Errors
    /// `DEADLINE_EXCEEDED` after `timeout`; `UPSTREAM_FAILED` if it reads what is invalid;
    /// `BACKING_LOST` if the memory died with its worker.
    pub fn wait_timeout(&self, access: Access, timeout: Duration) -> Result<()> {
        self.allocation.await_conflicts(self.owner_endpoint(), &self.arg(access), after(timeout))
    }

    /// The endpoint that can always reach it: its chip, or the application for host memory.
    pub(super) fn owner_endpoint(&self) -> Endpoint {
        self.owner().map_or(Endpoint::Application, |chip| Endpoint::Worker(WorkerId::Chip(chip)))
    }

    pub(crate) fn check_len(&self, other: usize) -> Result<()> {
        if other == self.len {
            return Ok(());
        }
        let message = format!(
            "{self:?} has {} elements, and the other side has {other}; slice the longer one",
            self.len
        );
        Err(self.with_buffer_facts(Error::invalid(message)))
    }

    fn with_buffer_facts(&self, error: Error) -> Error {
        error.with(|facts| {
            (facts.buffer, facts.backing, facts.owner) =
                (Some(self.id()), Some(self.backing()), self.owner())
        })
    }
}

impl<T> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        Self { allocation: self.allocation.clone(), ..*self }
    }
}

impl<T> AsRef<Self> for Buffer<T> {
    #[inline]
    fn as_ref(&self) -> &Self {
        self
    }
}

impl<T> std::fmt::Debug for Buffer<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} ({}, {})", self.allocation.id, self.allocation.backing, self.element)
    }
}
