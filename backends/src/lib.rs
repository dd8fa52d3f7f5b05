//! What a kind of chip must provide. A backend trusts its arguments: the worker has validated them.
#![allow(unsafe_code)]

mod builtin;
mod cpu;
mod fill;
#[cfg(feature = "gpu")]
mod gpu;
pub mod host;
#[cfg(feature = "opencl")]
mod opencl;
mod reduce;
mod span;
pub mod staging;

use std::any::Any;
use std::os::fd::OwnedFd;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use builtin::{BuiltIn, Devices};
use chipfork_protocol::{ChipInfo, Grid, Program};
pub use cpu::Cpu;
#[cfg(feature = "gpu")]
pub use gpu::{Cuda, Hip};
#[cfg(feature = "opencl")]
pub use opencl::OpenCl;
pub use span::{Parameter, Region, Span};

use chipfork_protocol::ReduceOp;
use chipfork_protocol::{ElementType, Error, Grant, Result};

/// A kind of chip. The value is its configuration, and travels to each chip's worker.
///
/// Its methods are never called in the application or the supervisor, so they may load a driver.
pub trait Backend: Serialize + DeserializeOwned + 'static {
    /// The chips that can be opened, by index. Called in a process that exits afterwards.
    fn list(&self) -> Result<Vec<ChipInfo>>;

    /// Opens chip `index`, on the thread that then runs its worker's init hook and kernels.
    fn open(&self, index: usize) -> Result<Box<dyn Device>>;
}

/// An open chip. Every thread that uses it, or drops its memory, has first made a [`Queue`].
///
/// # Safety
/// Memory must have the length that was asked for, and belong to nothing else. Whatever has a host
/// address must be readable and writable there, as far as its grant says.
#[allow(unused_variables)]
pub unsafe trait Device: Send + Sync {
    /// What it is and can do.
    fn info(&self) -> ChipInfo;

    /// Allocates `len` zeroed bytes, at least 1, aligned to 64 or more.
    fn allocate(&self, len: u64) -> Result<Box<dyn Memory>>;

    /// Makes the queue behind one stream, on that stream's thread.
    fn queue(&self) -> Result<Box<dyn Queue>>;

    /// Makes the main stream's queue, which kernels share with libraries. If the driver has a default
    /// stream, work on each of the two comes after the earlier work on the other.
    fn main_queue(&self) -> Result<Box<dyn Queue>> {
        self.queue()
    }

    /// Makes the queue of any other stream, whose thread runs only the runtime's own operations.
    #[doc(hidden)]
    fn side_queue(&self) -> Result<Box<dyn Queue>> {
        self.queue()
    }

    /// A queue on the driver's default stream, if it has one. The conformance suite works there, as a
    /// library would.
    #[doc(hidden)]
    fn default_queue(&self) -> Result<Option<Box<dyn Queue>>> {
        Ok(None)
    }

    /// Waits for the driver's default stream, where libraries work unless they are told otherwise.
    /// Any thread may call this, and has the chip as its current device afterwards.
    fn finish_default_stream(&self) -> Result<()> {
        Ok(())
    }

    /// As [`Self::finish_default_stream`], for every stream that this process has had on the chip.
    fn finish_every_stream(&self) -> Result<()> {
        self.finish_default_stream()
    }

    /// Its free memory, if the driver knows of other users than this runtime.
    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Asked after an error: whether only a new process can use the chip again. The worker then
    /// dies with that error, and is replaced.
    fn is_lost(&self) -> bool {
        false
    }

    /// Makes `len` zeroed bytes of a window, a multiple of the granularity. They must live as long
    /// as any copy of the descriptor, even after this process's death.
    fn create_chunk(&self, len: u64) -> Result<OwnedFd> {
        Err(lacks("windows"))
    }

    /// Reserves addresses for `len` bytes of a window's chunks.
    fn reserve_window(&self, len: u64) -> Result<Box<dyn WindowMemory>> {
        Err(lacks("windows"))
    }

    /// Whether the communicator should pass device memory through windows that it makes, and not
    /// through the host. Every chip of a backend must answer alike, even one that has no windows.
    #[doc(hidden)]
    fn communicates_through_windows(&self) -> bool {
        false
    }

    /// Whether its queues can [follow](Queue::follow) each other's fences.
    #[doc(hidden)]
    fn shares_fences(&self) -> bool {
        false
    }

    /// Gives the chip an address for `len` bytes of host memory, until the result is dropped. Called
    /// only if its capabilities have `registers_host_memory`, when a kernel first needs that address
    /// or before long copies.
    ///
    /// # Safety
    /// They are whole pages, which overlap no other registration and outlive the result.
    unsafe fn register_host(&self, start: *mut u8, len: u64) -> Result<Box<dyn Memory>> {
        Err(lacks("registered host memory"))
    }

    /// Compiles source to a module that [`Self::load`] takes. The conformance suite needs one.
    fn compile(&self, program: &Program) -> Result<Vec<u8>> {
        Err(lacks("compiler for modules"))
    }

    /// Compiles or loads `program`, once per worker. Every stream's [`Queue::launch`] gets the result.
    ///
    /// # Safety
    /// A module must be well formed: drivers trust it.
    unsafe fn load(&self, program: &Program) -> Result<Box<dyn Any + Send + Sync>> {
        Err(lacks("device kernels"))
    }
}

/// The error for a `feature` that a backend lacks.
pub fn lacks(feature: &str) -> Error {
    Error::unsupported(feature, format!("this chip has no {feature}; see its `capabilities`"))
}

/// Memory that is freed or unmapped on drop. No queue is using it then.
pub trait Memory: Send {
    /// Where it is. This never changes.
    fn region(&self) -> Region;
}

/// The addresses of a window in this process.
pub trait WindowMemory: Memory {
    /// Maps a chunk of `len` bytes at `offset`, where all that is mapped so far ends. Any chip's
    /// [`Device::create_chunk`] may have made it.
    ///
    /// # Safety
    /// The chunk must follow all earlier ones, within the reservation.
    unsafe fn map(&mut self, offset: u64, len: u64, chunk: OwnedFd, grant: Grant) -> Result<()>;

    /// Changes what this chip can do with the `len` bytes that are mapped.
    ///
    /// # Safety
    /// Nothing in this process may be using them.
    unsafe fn set_access(&mut self, len: u64, grant: Grant) -> Result<()>;
}

/// Work on a chip, in order. A call may return before its work is done.
///
/// The unsafe methods require spans that stay valid until that work is known to be done, and that
/// nobody else writes meanwhile; nor may anybody read a destination. Only a launch gets empty spans.
/// A pattern or a parameter's value lasts only for its call, so queued work needs its own copy.
///
/// # Safety
/// Work must touch only the spans that it was given, and be over when [`Self::finish`], or
/// [`Self::await_fence`] for a later fence, returns `Ok`. After an error from those the worker dies.
#[allow(unused_variables)]
pub unsafe trait Queue {
    /// Copies between two spans of one length, which do not overlap. Either may be plain host memory.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn copy(&mut self, source: Span, destination: Span) -> Result<()>;

    /// Waits until all work so far is done.
    fn finish(&mut self) -> Result<()>;

    /// Puts a fence after all work so far, so that more can be queued before it is done. Returns
    /// false if there is no fence, because the work is done already.
    fn fence(&mut self) -> Result<bool> {
        self.finish().map(|()| false)
    }

    /// Waits for the oldest fence that has not been awaited. Each is awaited once, in order.
    fn await_fence(&mut self) -> Result<()> {
        self.finish()
    }

    /// A handle for the newest fence that has not been awaited, if [`Device::shares_fences`].
    #[doc(hidden)]
    fn last_fence(&self) -> Option<usize> {
        None
    }

    /// Puts all later work, and [`Self::finish`], behind a `fence` of another queue of this chip.
    /// It does not wait for that itself.
    ///
    /// # Safety
    /// The handle is from that queue's [`Self::last_fence`]. That queue lives, and has made no new
    /// fence since it awaited this one.
    #[doc(hidden)]
    unsafe fn follow(&mut self, fence: usize) -> Result<()> {
        Err(lacks("fences between queues"))
    }

    /// Repeats `pattern`, whose length divides the span's.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn fill(&mut self, destination: Span, pattern: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { staging::fill(self, destination, pattern) }
    }

    /// Combines `sources` in their order, as [`ReduceOp`] says. The destination is one of them, or
    /// overlaps none.
    ///
    /// It is asked only for the sum, minimum or maximum of `f32`, `f64`, `f16`, `bf16`, `i32` or
    /// `i64`. The runtime does all other reductions on the CPU.
    ///
    /// # Safety
    /// See the trait. All spans have one length, and are aligned for `element`.
    unsafe fn reduce(
        &mut self,
        sources: &[Span],
        destination: Span,
        element: ElementType,
        op: ReduceOp,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { staging::reduce(self, sources, destination, element, op) }
    }

    /// Queues a reduction of any type and operation if the chip itself can do it, with the bits that
    /// the CPU would give. Returns whether it has. The runtime asks this before [`Self::reduce`].
    ///
    /// # Safety
    /// As for [`Self::reduce`].
    unsafe fn try_reduce(
        &mut self,
        sources: &[Span],
        destination: Span,
        element: ElementType,
        op: ReduceOp,
    ) -> Result<bool> {
        Ok(false)
    }

    /// Runs `kernel`, which [`Device::load`] made, on a `grid` that is not empty.
    ///
    /// # Safety
    /// See the trait. The kernel must take these parameters, and stay within them.
    unsafe fn launch(
        &mut self,
        kernel: &dyn Any,
        grid: &Grid,
        parameters: &[Parameter<'_>],
    ) -> Result<()> {
        Err(lacks("device kernels"))
    }

    /// The driver's own handle for this queue, such as a `CUstream`.
    fn native_stream(&self) -> Result<usize> {
        Err(lacks("native streams"))
    }
}

/// Queues any reduction that `can_reduce` allows. Call this, and not [`Queue::reduce`], which a
/// backend may have written for fewer types and operations.
///
/// # Safety
/// As for [`Queue::reduce`].
pub unsafe fn reduce_on(
    queue: &mut dyn Queue,
    sources: &[Span],
    destination: Span,
    element: ElementType,
    op: ReduceOp,
) -> Result<()> {
    use ElementType as E;
    let is_for_backend = matches!(op, ReduceOp::Sum | ReduceOp::Min | ReduceOp::Max)
        && matches!(element, E::F32 | E::F64 | E::F16 | E::BF16 | E::I32 | E::I64);
    // SAFETY: the caller's promise, and the CPU touches the spans only when the queue is idle.
    unsafe {
        if queue.try_reduce(sources, destination, element, op)? {
            Ok(())
        } else if is_for_backend {
            queue.reduce(sources, destination, element, op)
        } else if sources.iter().chain([&destination]).all(|span| span.is_on_host()) {
            queue.finish()?;
            reduce::reduce(sources, destination, element, op)
        } else {
            staging::reduce(queue, sources, destination, element, op)
        }
    }
}

impl<Q: Queue + ?Sized> staging::Copier for Q {
    unsafe fn queue_copy(&mut self, source: Span, destination: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(source, destination) }
    }

    fn await_copies(&mut self) -> Result<()> {
        self.finish()
    }
}
