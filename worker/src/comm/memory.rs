//! Copying and reducing the caller's memory. What the CPU cannot address goes through a queue.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;

use chipfork_backends::host::HostQueue;
use chipfork_backends::staging::Bounce;
use chipfork_backends::{Queue, Region, Span, reduce_on};
use chipfork_protocol::{ElementType, Error, ReduceOp, Result};

use crate::state::Worker;

thread_local! {
    /// On the main stream's thread, during a group task.
    static STREAM_QUEUE: Cell<Option<NonNull<dyn Queue>>> = const { Cell::new(None) };
    /// On any other thread, from its first call on device memory.
    static OWN_QUEUE: RefCell<Option<Box<dyn Queue>>> = const { RefCell::new(None) };
}

/// Has this thread's calls use `queue`, so that they come after the work that is queued there.
///
/// # Safety
/// Until this is called again, the queue must live, and no reference to it may outlive a call.
#[inline]
pub(super) unsafe fn lend_queue(queue: Option<NonNull<dyn Queue>>) {
    STREAM_QUEUE.set(queue);
}

/// Runs `work` on this thread's queue.
fn with_queue<T>(worker: &Worker, work: impl FnOnce(&mut dyn Queue) -> Result<T>) -> Result<T> {
    match STREAM_QUEUE.get() {
        // SAFETY: the promise of `lend_queue`.
        Some(mut queue) => work(unsafe { queue.as_mut() }),
        None => OWN_QUEUE.with_borrow_mut(|own| match own {
            Some(queue) => work(&mut **queue),
            None => work(&mut **own.insert(worker.chip()?.device.queue()?)),
        }),
    }
}

/// Runs `work` on this thread's queue, and waits for it.
#[cold]
pub(super) fn on_queue<T>(
    worker: &Worker,
    work: impl FnOnce(&mut dyn Queue) -> Result<T>,
) -> Result<T> {
    with_queue(worker, |queue| {
        let result = work(queue);
        // The chip may still be using the memory, so nobody else may get it.
        queue.finish().unwrap_or_else(|error| worker.abort(&error));
        result
    })
}

/// Waits for this thread's queue.
pub(super) fn finish_queue(worker: &Worker) {
    // It fails only if there is no queue, and so no work.
    let _ = on_queue(worker, |_| Ok(()));
}

/// Waits for what the kernel and its libraries have queued, if that may touch `span`.
#[inline]
pub(super) fn await_stream(worker: &Worker, span: Span) -> Result<()> {
    if span.region.device != 0 {
        worker.finish_library_work();
        if STREAM_QUEUE.get().is_some() {
            return on_queue(worker, |_| Ok(()));
        }
    }
    Ok(())
}

#[inline]
pub(super) fn span_of<T>(data: &[T]) -> Span {
    Span::new(Region::of_host(data.as_ptr() as usize), size_of_val(data) as u64)
}

#[inline]
pub(super) fn span_of_mut<T>(data: &mut [T]) -> Span {
    Span::new(Region::of_host(data.as_mut_ptr() as usize), size_of_val(data) as u64)
}

pub(super) const NOTHING: Span = Span::new(Region::EMPTY, 0);

#[inline]
fn address(span: Span) -> u64 {
    let Region { host, device, .. } = span.region;
    span.offset.wrapping_add(if host == 0 { device } else { host as u64 })
}

/// Whether both are the same bytes. Handles, unlike addresses, cannot be added to.
#[inline]
pub(super) fn is_same(a: Span, b: Span) -> bool {
    a == b || a.is_on_host() && b.is_on_host() && (address(a), a.len) == (address(b), b.len)
}

#[inline]
pub(super) fn may_overlap(a: Span, b: Span) -> bool {
    address(a).wrapping_sub(address(b)) < b.len && a.len > 0
        || address(b).wrapping_sub(address(a)) < a.len && b.len > 0
}

/// The number of elements in `span`, which must be whole and aligned.
#[inline]
pub(super) fn count(span: Span, element: ElementType) -> Result<u64> {
    let count = span.len / element.size();
    let start = if span.is_on_host() { address(span) } else { span.offset };
    let is_placed = address(span) != 0 && start & (element.alignment() - 1) == 0;
    if span.len == 0 || is_placed && count * element.size() == span.len {
        return Ok(count);
    }
    let (len, address) = (span.len, address(span));
    Err(Error::invalid(format!(
        "the {len} bytes at {address:#x} are not whole, aligned elements of {element}"
    )))
}

/// # Safety
/// Both must be valid, and the same or disjoint.
#[inline]
pub(super) unsafe fn copy(worker: &Worker, from: Span, to: Span) -> Result<()> {
    assert_eq!(from.len, to.len);
    if from.len == 0 || is_same(from, to) {
        return Ok(());
    }
    // SAFETY: the caller's promise, and the copy is over on return.
    unsafe {
        if from.is_on_host() && to.is_on_host() {
            HostQueue.copy(from, to)
        } else {
            on_queue(worker, |queue| queue.copy(from, to))
        }
    }
}

/// As [`copy`], without waiting.
///
/// # Safety
/// As there, until [`finish_queue`].
pub(super) unsafe fn queue_copy(worker: &Worker, from: Span, to: Span) -> Result<()> {
    assert_eq!(from.len, to.len);
    if from.len == 0 || is_same(from, to) {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    with_queue(worker, |queue| unsafe { queue.copy(from, to) })
}

/// Reduces on the chip if that gives the CPU's bits, and else on the CPU.
pub(super) struct Reducer<'a> {
    worker: &'a Worker,
    element: ElementType,
    op: ReduceOp,
    /// Stands in for device memory.
    scratch: Option<Bounce>,
    longest: u64,
}

impl<'a> Reducer<'a> {
    /// For spans of at most `longest` bytes.
    pub(super) fn new(
        worker: &'a Worker,
        element: ElementType,
        op: ReduceOp,
        longest: u64,
    ) -> Self {
        Self { worker, element, op, scratch: None, longest }
    }

    /// Reduces any memory, of any length, without waiting.
    ///
    /// # Safety
    /// As for [`Queue::reduce`], until [`finish_queue`].
    pub(super) unsafe fn queue(&self, sources: &[Span], to: Span) -> Result<()> {
        if to.len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        with_queue(self.worker, |queue| unsafe {
            reduce_on(queue, sources, to, self.element, self.op)
        })
    }

    /// # Safety
    /// As for [`Queue::reduce`]. Only source number `own` and the destination may be device memory.
    #[inline]
    pub(super) unsafe fn reduce(
        &mut self,
        sources: &mut [Span],
        own: usize,
        to: Span,
    ) -> Result<()> {
        if to.len == 0 {
            return Ok(());
        }
        if sources[own].is_on_host() && to.is_on_host() {
            // SAFETY: the caller's promise.
            return unsafe { HostQueue.reduce(sources, to, self.element, self.op) };
        }
        // SAFETY: the caller's promise, and the work is over on return.
        let on_chip =
            |queue: &mut dyn Queue| unsafe { queue.try_reduce(sources, to, self.element, self.op) };
        if on_queue(self.worker, on_chip)? {
            return Ok(());
        }
        let scratch = match &self.scratch {
            Some(scratch) => scratch.span(0, to.len),
            None => self.scratch.insert(Bounce::new(self.longest)?).span(0, to.len),
        };
        // SAFETY: the caller's promise, and the scratch memory is ours.
        unsafe {
            copy(self.worker, std::mem::replace(&mut sources[own], scratch), scratch)?;
            HostQueue.reduce(sources, scratch, self.element, self.op)?;
            copy(self.worker, scratch, to)
        }
    }
}
