//! A stream's in-order command queue.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::VecDeque;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use chipfork_protocol::{Access, Code, ElementType, Error, ReduceOp, Result};
use opencl3::command_queue::{
    CommandQueue, enqueue_copy_buffer, enqueue_fill_buffer, enqueue_nd_range_kernel,
    enqueue_read_buffer, enqueue_write_buffer,
};
use opencl3::error_codes::ClError;
use opencl3::event::Event;
use opencl3::kernel::{Kernel, set_kernel_arg};
use opencl3::memory::ClMem;
use opencl3::types::{CL_NON_BLOCKING, cl_event, cl_int, cl_mem};
use smallvec::SmallVec;

use super::driver::Driver;
use super::failure::{Outcome, refusal};
use super::kernel::Loaded;
use super::memory::{self, Buffer, handle};
use crate::host::HostQueue;
use crate::reduce::kernel::Launch;
use crate::staging::{self, STEP_BYTES};
use crate::{Grid, Parameter, Queue, Region, Span};

/// `clEnqueueFillBuffer` takes patterns whose length is a power of two, up to this.
const LONGEST_PATTERN: usize = 128;

/// Every command's event is kept, since `clFinish` need not report a command that failed.
type Events = SmallVec<[Event; 2]>;

pub(super) struct OpenClQueue {
    queue: CommandQueue,
    driver: Arc<Driver>,
    /// The commands before each fence that has not been awaited.
    fenced: VecDeque<Events>,
    unfenced: Events,
    /// Whether unfinished work may write host memory that the device does not share. A driver may
    /// read the source of an upload during the call, ahead of that work.
    writes_host: bool,
    /// A failed wait, which every later wait repeats. One in the middle of a task takes the events
    /// of the tasks before it, and those must not pass for done.
    failure: Option<Error>,
}

/// The buffers that were made for one launch. None is kept for the next: by then their memory may
/// have been freed, and its address reused.
#[derive(Default)]
struct StandIns {
    buffers: SmallVec<[Buffer; 8]>,
    /// Copies that the kernel may write, and their originals.
    to_copy_back: Vec<(Span, Span)>,
}

fn span_of(buffer: &Buffer, len: u64) -> Span {
    Span::new(Region::of_device(buffer.get() as u64), len)
}

impl OpenClQueue {
    pub(super) fn new(driver: Arc<Driver>) -> Result<Self> {
        let queue = CommandQueue::create_default(&driver.context, 0).or_cannot("create a queue")?;
        let (fenced, unfenced) = (VecDeque::new(), Events::new());
        Ok(Self { queue, driver, fenced, unfenced, writes_host: false, failure: None })
    }

    fn wait(&mut self, wait: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.failure.is_none() {
            self.failure = wait(self).err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn is_idle(&self) -> bool {
        self.fenced.is_empty() && self.unfenced.is_empty()
    }

    /// Whether the CPU can work on these spans now, without overtaking a command.
    fn is_for_cpu(&self, spans: &[Span]) -> bool {
        self.is_idle() && spans.iter().all(|span| span.is_on_host())
    }

    fn track(&mut self, queued: Result<cl_event, cl_int>, action: &str) -> Result<()> {
        self.unfenced.push(Event::new(queued.or_cannot(action)?));
        Ok(())
    }

    /// Copies plain host memory behind the commands so far. OpenCL has no command for that.
    ///
    /// # Safety
    /// As for [`Queue::copy`].
    unsafe fn copy_on_host(&mut self, source: Span, destination: Span) -> Result<()> {
        let (context, len) = (&self.driver.context, source.len);
        // SAFETY: the caller's promise; and the driver keeps a buffer until its commands have ended.
        unsafe {
            if self.driver.in_place {
                let wrapped =
                    memory::wrap(context, destination.host_pointer()?, len, Access::Write)?;
                return self.copy(source, span_of(&wrapped, len));
            }
            let relay = memory::create(context, len.min(STEP_BYTES))?;
            (0..len).step_by(STEP_BYTES as usize).try_for_each(|offset| {
                let step = STEP_BYTES.min(len - offset);
                self.copy(source.part(offset, step), span_of(&relay, step))?;
                self.copy(span_of(&relay, step), destination.part(offset, step))
            })
        }
    }

    /// A buffer that holds just `span`, since a kernel's argument has no offset. A slice never
    /// passes as its whole parent, of which another stream may be writing the rest.
    ///
    /// # Safety
    /// As for [`Queue::launch`].
    unsafe fn present(
        &mut self,
        span: Span,
        access: Access,
        made: &mut StandIns,
    ) -> Result<cl_mem> {
        if span.len == 0 {
            return Ok(null_mut());
        }
        let part = match handle(span) {
            Some(parent) if memory::is_all_of(parent, span)? => return Ok(parent),
            Some(parent) if span.offset.is_multiple_of(self.driver.alignment) => {
                // SAFETY: the caller's promise.
                unsafe { memory::part_of(parent, span) }
            }
            _ => None,
        };
        let buffer = match part {
            Some(part) => part,
            // SAFETY: the caller's promise.
            None if self.driver.in_place && span.is_on_host() => unsafe {
                memory::wrap(&self.driver.context, span.host_pointer()?, span.len, access)?
            },
            None => {
                let copy = memory::create(&self.driver.context, span.len)?;
                // Even a write-only argument is copied in, or what the kernel skips would come back
                // as whatever the device's memory held.
                // SAFETY: the caller's promise, and the copy is ours.
                unsafe { self.copy(span, span_of(&copy, span.len)) }?;
                if access.writes() {
                    made.to_copy_back.push((span_of(&copy, span.len), span));
                }
                copy
            }
        };
        let presented = buffer.get();
        made.buffers.push(buffer);
        Ok(presented)
    }

    /// # Safety
    /// As for [`Queue::launch`]; and `loaded` must have checked the parameters.
    unsafe fn enqueue(
        &mut self,
        loaded: &Loaded,
        kernel: &Kernel,
        grid: &Grid,
        parameters: &[Parameter<'_>],
    ) -> Result<()> {
        let set = |index: usize, size: usize, value: *const u8| {
            // SAFETY: each use below passes `size` readable bytes, or none for local memory.
            unsafe { set_kernel_arg(kernel.get(), index as u32, size, value.cast()) }.map_err(
                |status| {
                    let action =
                        format!("pass {size} bytes as parameter {index} of `{}`", loaded.entry);
                    refusal(Code::InvalidProgram, action, ClError(status))
                },
            )
        };
        let mut made = StandIns::default();
        for (index, parameter) in parameters.iter().enumerate() {
            match *parameter {
                Parameter::Buffer(span, access) => {
                    // SAFETY: the caller's promise.
                    let buffer = unsafe { self.present(span, access, &mut made) }?;
                    set(index, size_of::<cl_mem>(), (&raw const buffer).cast())?;
                }
                Parameter::Value(bytes) => set(index, bytes.len(), bytes.as_ptr())?,
            }
        }
        if grid.shared_bytes > 0 {
            set(parameters.len(), grid.shared_bytes as usize, null())?;
        }
        let group = grid.threads.map(|threads| threads as usize);
        let all = [0, 1, 2].map(|axis| grid.blocks[axis] as usize * group[axis]);
        let axes = all.iter().rposition(|items| *items > 1).map_or(1, |axis| axis as u32 + 1);
        let (queue, all, group) = (self.queue.get(), all.as_ptr(), group.as_ptr());
        // SAFETY: the caller's promise; and both arrays cover every axis.
        let event = unsafe {
            enqueue_nd_range_kernel(queue, kernel.get(), axes, null(), all, group, 0, null())
        }
        .or_cannot(format_args!("launch {:?} blocks of {:?} threads", grid.blocks, grid.threads))?;
        self.unfenced.push(Event::new(event));
        // SAFETY: the originals are arguments that may be written.
        made.to_copy_back.iter().try_for_each(|(copy, span)| unsafe { self.copy(*copy, *span) })
    }
}

fn await_all(events: Events) -> Result<()> {
    events.iter().try_for_each(|event| {
        // The wait says only that the command failed; its status says why.
        let why = |cause| match event.command_execution_status() {
            Ok(status) if status.0 < 0 => ClError(status.0),
            _ => cause,
        };
        event.wait().map_err(why).or_cannot("finish a command")
    })
}

// SAFETY: commands name only their spans and buffers of our own, and both waits cover their events.
unsafe impl Queue for OpenClQueue {
    unsafe fn copy(&mut self, source: Span, destination: Span) -> Result<()> {
        let (queue, len) = (self.queue.get(), source.len as usize);
        let (from_offset, to_offset) = (source.offset as usize, destination.offset as usize);
        // SAFETY: the caller's promise.
        let queued = unsafe {
            match (handle(source), handle(destination)) {
                _ if self.is_for_cpu(&[source, destination]) => {
                    return HostQueue.copy(source, destination);
                }
                (None, None) => return self.copy_on_host(source, destination),
                (Some(from), Some(to)) => {
                    enqueue_copy_buffer(queue, from, to, from_offset, to_offset, len, 0, null())
                }
                (None, Some(to)) => {
                    if self.writes_host {
                        self.finish()?;
                    }
                    let from = source.host_pointer()?.cast();
                    enqueue_write_buffer(
                        queue,
                        to,
                        CL_NON_BLOCKING,
                        to_offset,
                        len,
                        from,
                        0,
                        null(),
                    )
                }
                (Some(from), None) => {
                    self.writes_host = !self.driver.in_place;
                    let to = destination.host_pointer()?.cast();
                    enqueue_read_buffer(
                        queue,
                        from,
                        CL_NON_BLOCKING,
                        from_offset,
                        len,
                        to,
                        0,
                        null(),
                    )
                }
            }
        };
        self.track(queued, "copy")
    }

    unsafe fn fill(&mut self, destination: Span, pattern: &[u8]) -> Result<()> {
        let (offset, len) = (destination.offset as usize, destination.len as usize);
        let size = pattern.len();
        let suits =
            size.is_power_of_two() && size <= LONGEST_PATTERN && offset.is_multiple_of(size);
        // SAFETY: the caller's promise. The driver copies the pattern before it returns.
        let queued = unsafe {
            match handle(destination) {
                _ if self.is_for_cpu(&[destination]) => {
                    return HostQueue.fill(destination, pattern);
                }
                Some(to) if suits => {
                    let (queue, pattern) = (self.queue.get(), pattern.as_ptr().cast());
                    enqueue_fill_buffer(queue, to, pattern, size, offset, len, 0, null())
                }
                _ => return staging::fill(self, destination, pattern),
            }
        };
        self.track(queued, "fill")
    }

    unsafe fn reduce(
        &mut self,
        sources: &[Span],
        destination: Span,
        element: ElementType,
        op: ReduceOp,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_for_cpu(sources) && self.is_for_cpu(&[destination]) {
                HostQueue.reduce(sources, destination, element, op)
            } else {
                staging::reduce(self, sources, destination, element, op)
            }
        }
    }

    unsafe fn try_reduce(
        &mut self,
        sources: &[Span],
        destination: Span,
        element: ElementType,
        op: ReduceOp,
    ) -> Result<bool> {
        // Data that is all on the host is better reduced there, and uploaded once.
        if destination.is_on_host() || sources.iter().all(|span| span.is_on_host()) {
            return Ok(false);
        }
        let Some(launch) = Launch::new(sources, destination, element, op) else { return Ok(false) };
        let driver = self.driver.clone();
        let Some(kernel) = driver.reduction.kernel(&driver.context) else { return Ok(false) };
        // SAFETY: the caller's promise.
        unsafe { launch.run(self, kernel) }.map(|()| true)
    }

    unsafe fn launch(
        &mut self,
        kernel: &dyn Any,
        grid: &Grid,
        parameters: &[Parameter<'_>],
    ) -> Result<()> {
        let loaded: &Loaded = kernel.downcast_ref().ok_or_else(|| Error::malformed("kernel"))?;
        loaded.check(grid, parameters)?;
        // PoCL aborts instead of refusing.
        let (wanted, most) = (u64::from(grid.shared_bytes), self.driver.local_bytes);
        if wanted > most {
            return Err(Error::limit("bytes of shared memory", wanted, most));
        }
        // SAFETY: the caller's promise.
        loaded.with_kernel(|kernel| unsafe { self.enqueue(loaded, kernel, grid, parameters) })
    }

    fn finish(&mut self) -> Result<()> {
        self.wait(|this| {
            // This also covers what a host function has queued.
            this.queue.finish().or_cannot("finish the queue")?;
            this.writes_host = false;
            let events = this.fenced.iter_mut().chain([&mut this.unfenced]);
            events.map(std::mem::take).try_for_each(await_all)
        })
    }

    fn fence(&mut self) -> Result<bool> {
        if self.is_idle() {
            return Ok(false);
        }
        self.queue.flush().or_cannot("flush the queue")?;
        self.fenced.push_back(std::mem::take(&mut self.unfenced));
        Ok(true)
    }

    fn await_fence(&mut self) -> Result<()> {
        self.wait(|this| this.fenced.pop_front().map_or(Ok(()), await_all))
    }

    fn native_stream(&self) -> Result<usize> {
        Ok(self.queue.get() as usize)
    }
}
