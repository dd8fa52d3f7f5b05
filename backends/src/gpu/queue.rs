//! Streams, with events as fences.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::VecDeque;
use std::ffi::c_uint;
use std::ptr::null_mut;
use std::sync::Arc;

use chipfork_protocol::{Access, ElementType, Error, ReduceOp, Result};

use super::abi::{
    Address, EVENT_WITHOUT_TIMING, Handle, STREAM_BLOCKING, STREAM_NON_BLOCKING, Status,
};
use super::driver::Driver;
use super::kernel::Kernel;
use super::reduction::Reduction;
use crate::host::HostQueue;
use crate::reduce::kernel::Launch;
use crate::{Grid, Parameter, Queue, Span, staging};

pub(super) struct Stream {
    pub(super) driver: Arc<Driver>,
    handle: Handle,
}

// SAFETY: any thread with the context current may use a stream, also while others do.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// One that does not synchronise with the default stream, where a library may be working.
    pub(super) fn new(driver: &Arc<Driver>) -> Result<Self> {
        Self::create(driver, STREAM_NON_BLOCKING)
    }

    /// One that the driver keeps in order with the default stream.
    pub(super) fn blocking(driver: &Arc<Driver>) -> Result<Self> {
        Self::create(driver, STREAM_BLOCKING)
    }

    /// The default stream of whichever context is current.
    pub(super) fn default_of(driver: &Arc<Driver>) -> Self {
        Self { driver: driver.clone(), handle: null_mut() }
    }

    fn create(driver: &Arc<Driver>, flags: c_uint) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the output is ours.
        let status = unsafe { (driver.core.stream_create)(&mut handle, flags) };
        driver.check(status, "create a stream").map(|()| Self { driver: driver.clone(), handle })
    }

    /// Clears device memory, and waits for that.
    ///
    /// # Safety
    /// Nothing else may be using it.
    pub(super) unsafe fn zero(&self, start: Address, len: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        let status = unsafe { (self.driver.core.set_8)(start, 0, len as usize, self.handle) };
        self.driver.check(status, "clear new memory")?;
        self.wait()
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        self.check_wait(unsafe { (self.driver.core.stream_wait)(self.handle) })
    }

    /// After a failed wait nobody knows what the device is still doing.
    fn check_wait(&self, status: Status) -> Result<()> {
        self.driver.check(status, "finish the device's work").inspect_err(|_| self.driver.lose())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.handle.is_null() {
            return;
        }
        // SAFETY: the stream is ours.
        let status = unsafe { (self.driver.core.stream_destroy)(self.handle) };
        self.driver.warn(status, "destroy a stream");
    }
}

pub(super) struct GpuQueue {
    stream: Stream,
    reduction: Arc<Reduction>,
    /// Oldest first.
    fences: VecDeque<Handle>,
    spare_events: Vec<Handle>,
    /// Whether unfinished work may write host memory. A driver may read the source of an upload
    /// from pageable memory during the call, ahead of that work.
    writes_host: bool,
}

impl GpuQueue {
    pub(super) fn new(stream: Stream, reduction: &Arc<Reduction>) -> Self {
        let (reduction, fences) = (reduction.clone(), VecDeque::new());
        Self { stream, reduction, fences, spare_events: Vec::new(), writes_host: false }
    }
}

/// The widest word of which `pattern` is a repetition, among those that a memset at `start` takes.
fn memset_word(pattern: &[u8], start: Address) -> Option<&[u8]> {
    let repeats = |word: &&[u8]| pattern.chunks(word.len()).all(|part| part == *word);
    let widths = [4, 2, 1].into_iter().filter(|width| start.is_multiple_of(*width as u64));
    widths.filter_map(|width| pattern.get(..width)).find(repeats)
}

// SAFETY: all work goes to one in-order stream, or is done on the CPU once that has finished.
unsafe impl Queue for GpuQueue {
    unsafe fn copy(&mut self, source: Span, destination: Span) -> Result<()> {
        let (from_host, to_host) = (source.is_on_host(), destination.is_on_host());
        if from_host && (to_host || self.writes_host) {
            self.finish()?;
        }
        let (Stream { driver, handle }, len) = (&self.stream, source.len as usize);
        let (from, to) = (source.device_address(), destination.device_address());
        // SAFETY: the caller's promise.
        let status = unsafe {
            match (from_host, to_host) {
                (true, true) => return HostQueue.copy(source, destination),
                (true, false) => {
                    (driver.core.upload)(to, source.host_pointer()?.cast(), len, *handle)
                }
                (false, true) => {
                    self.writes_host = true;
                    (driver.core.download)(destination.host_pointer()?.cast(), from, len, *handle)
                }
                (false, false) => (driver.core.copy)(to, from, len, *handle),
            }
        };
        driver.check(status, format_args!("copy {len} bytes"))
    }

    fn finish(&mut self) -> Result<()> {
        self.stream.wait()?;
        self.writes_host = false;
        Ok(())
    }

    fn fence(&mut self) -> Result<bool> {
        let Stream { driver, handle } = &self.stream;
        let mut event = self.spare_events.pop().unwrap_or(null_mut());
        if event.is_null() {
            // SAFETY: the output is ours.
            let status = unsafe { (driver.core.event_create)(&mut event, EVENT_WITHOUT_TIMING) };
            driver.check(status, "create an event")?;
        }
        self.fences.push_back(event);
        // SAFETY: the event and the stream are ours.
        driver.check(unsafe { (driver.core.event_record)(event, *handle) }, "record an event")?;
        Ok(true)
    }

    fn await_fence(&mut self) -> Result<()> {
        let Some(event) = self.fences.pop_front() else { return self.finish() };
        self.spare_events.push(event);
        // SAFETY: the event is ours.
        self.stream.check_wait(unsafe { (self.stream.driver.core.event_wait)(event) })
    }

    fn last_fence(&self) -> Option<usize> {
        self.fences.back().map(|event| *event as usize)
    }

    unsafe fn follow(&mut self, fence: usize) -> Result<()> {
        // The other stream's work may.
        self.writes_host = true;
        let Stream { driver, handle } = &self.stream;
        // SAFETY: the caller's promise. Recording the event again later does not change this wait.
        let status = unsafe { (driver.core.stream_follow)(*handle, fence as Handle, 0) };
        driver.check(status, "make a stream wait for another")
    }

    unsafe fn fill(&mut self, destination: Span, pattern: &[u8]) -> Result<()> {
        if destination.is_on_host() {
            self.finish()?;
            // SAFETY: the caller's promise.
            return unsafe { HostQueue.fill(destination, pattern) };
        }
        let (Stream { driver, handle }, len) = (&self.stream, destination.len as usize);
        let (core, to) = (&driver.core, destination.device_address());
        // SAFETY: the caller's promise. The word divides the pattern, and that the length.
        let status = unsafe {
            match memset_word(pattern, to) {
                Some(&[byte]) => (core.set_8)(to, byte, len, *handle),
                Some(&[a, b]) => (core.set_16)(to, u16::from_ne_bytes([a, b]), len / 2, *handle),
                Some(&[a, b, c, d]) => {
                    (core.set_32)(to, u32::from_ne_bytes([a, b, c, d]), len / 4, *handle)
                }
                _ => return staging::fill(self, destination, pattern),
            }
        };
        driver.check(status, format_args!("fill {len} bytes"))
    }

    unsafe fn try_reduce(
        &mut self,
        sources: &[Span],
        destination: Span,
        element: ElementType,
        op: ReduceOp,
    ) -> Result<bool> {
        if sources.iter().chain([&destination]).any(|span| span.is_on_host()) {
            return Ok(false);
        }
        let Some(launch) = Launch::new(sources, destination, element, op) else { return Ok(false) };
        let reduction = self.reduction.clone();
        let Some(kernel) = reduction.kernel() else { return Ok(false) };
        // SAFETY: the caller's promise.
        unsafe { launch.run(self, kernel) }.map(|()| true)
    }

    unsafe fn launch(
        &mut self,
        kernel: &dyn Any,
        grid: &Grid,
        parameters: &[Parameter<'_>],
    ) -> Result<()> {
        let kernel: &Kernel = kernel.downcast_ref().ok_or_else(|| Error::malformed("kernel"))?;
        self.writes_host |= parameters.iter().any(|parameter| {
            matches!(*parameter, Parameter::Buffer(span, access) if span.is_on_host() && access != Access::Read)
        });
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(self.stream.handle, grid, parameters) }
    }

    fn native_stream(&self) -> Result<usize> {
        Ok(self.stream.handle as usize)
    }
}

impl Drop for GpuQueue {
    fn drop(&mut self) {
        let driver = &self.stream.driver;
        for event in self.fences.iter().chain(&self.spare_events) {
            // SAFETY: the event is ours.
            driver.warn(unsafe { (driver.core.event_destroy)(*event) }, "destroy an event");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::memset_word;

    #[test]
    fn a_memset_takes_the_widest_aligned_word_that_repeats() {
        assert_eq!(memset_word(&[1, 2, 3, 4, 1, 2, 3, 4], 8), Some(&[1, 2, 3, 4][..]));
        assert_eq!(memset_word(&[1, 2, 1, 2], 2), Some(&[1, 2][..]));
        assert_eq!(memset_word(&[1, 2, 1, 2, 1, 2], 0), Some(&[1, 2][..]));
        assert_eq!(memset_word(&[7, 7, 7], 0), Some(&[7][..]));
        assert_eq!(memset_word(&[1, 2], 1), None);
        assert_eq!(memset_word(&[1, 2, 3, 4, 5, 6, 7, 8], 0), None);
    }
}
