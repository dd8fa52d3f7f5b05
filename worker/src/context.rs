//! What a kernel sees of its task and its worker.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::marker::PhantomPinned;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use chipfork_backends::{Device, Memory, Queue, Region, Span};
use chipfork_protocol::rules::at_argument;
use chipfork_protocol::{
    Access, Arg, BufferId, Code, Error, KillPoint, Lane, Offer, Result, TaskId, binding_key,
};

pub use crate::answer::Answer;
use crate::answer::with_encoded;
use crate::channel::Channel;
use crate::comm::Communicator;
use crate::running::Running;
pub use crate::state::{WorkerInfo, stale_state};
use crate::validate::{Borrow, Checked};

/// A kernel in the dynamic form. It appends its reply to the vector.
pub type KernelFn = Box<dyn Fn(&Context<'_>, &mut Vec<u8>) -> Result<()> + Send + Sync>;
/// An init hook in the dynamic form. It returns the worker's state.
pub type InitFn = Box<dyn Fn(&WorkerInfo) -> Result<Box<dyn Any>> + Send + Sync>;

/// From [`Context::keep_mapped`]. Any thread can drop it.
#[derive(Debug)]
#[must_use = "the buffer stays mapped only while this lives"]
pub struct KeptMapping {
    _keeper: Option<Arc<()>>,
}

/// A kernel's view of its task. A typed kernel gets it by taking `&Context` first.
pub struct Context<'a> {
    task: &'a Running<'a>,
    /// Not a reference, since the communicator's calls on this thread use it too.
    queue: NonNull<dyn Queue>,
    offers: RefCell<Vec<Offer>>,
    channel: OnceCell<Arc<Channel>>,
    state: Cell<Option<&'a mut dyn Any>>,
    /// Tells a kernel's `&Context` from its `&S`, whose state must be `Unpin`.
    _not_state: PhantomPinned,
}

impl<'a> Context<'a> {
    /// # Safety
    /// `queue` must outlive it, and be used only on this thread.
    #[inline]
    pub(crate) unsafe fn new(
        task: &'a Running<'a>,
        queue: NonNull<dyn Queue>,
        state: &'a mut dyn Any,
    ) -> Self {
        Self {
            task,
            queue,
            offers: RefCell::default(),
            channel: OnceCell::new(),
            state: Cell::new(task.command.state.map(|_| state)),
            _not_state: PhantomPinned,
        }
    }

    #[inline]
    pub(crate) fn into_parts(self) -> (Vec<Offer>, Option<Arc<Channel>>) {
        (self.offers.into_inner(), self.channel.into_inner())
    }

    /// The worker that runs the kernel.
    pub fn worker(&self) -> &WorkerInfo {
        &self.task.worker.info
    }

    /// Whether the task has been stopped, its deadline has passed, or the runtime is closing. A
    /// kernel that returns soon afterwards fails, whatever it returns, but its worker lives.
    ///
    /// It is also true once another rank of the group task has failed. This rank then keeps its own
    /// outcome, so it should return an error if it leaves its work undone.
    pub fn should_stop(&self) -> bool {
        let should_stop = self.task.should_stop()
            || self.task.stream.claims.has_peer_failed(self.task.number)
            || self.channel.get().is_some_and(|it| it.should_stop());
        if should_stop {
            crate::stacks::await_answer();
        }
        should_stop
    }

    /// This task's rank within its group task; 0 outside one.
    pub fn rank(&self) -> usize {
        self.task.command.rank.unwrap_or(0)
    }

    /// The number of ranks in its group task; 1 outside one.
    pub fn group_size(&self) -> usize {
        self.task.command.group().len().max(1)
    }

    /// Waits until every rank of the group task has entered this barrier, and has finished the work
    /// that it had queued on its chip.
    ///
    /// # Errors
    /// `UPSTREAM_FAILED` if another rank has failed, `INVALID_PROGRAM` if it has returned, and
    /// `DEADLINE_EXCEEDED` if the task must stop. The task then fails, whatever the kernel returns.
    pub fn barrier(&self) -> Result<()> {
        let worker = self.task.worker;
        worker.finish_library_work();
        // SAFETY: the promise of `new`, and this thread is in no call of the communicator.
        unsafe { &mut *self.queue.as_ptr() }.finish().unwrap_or_else(|error| worker.abort(&error));
        self.task.barrier()
    }

    /// Sends `item` to whoever reads the task's items. It waits while that reader is 1,024 items or
    /// 4 MiB behind.
    ///
    /// # Errors
    /// `CANCELLED` once the task should stop, or its reader has gone: return that error.
    /// `LIMIT_EXCEEDED` past 1 GiB; `NOT_SUPPORTED` in a graph.
    #[inline]
    pub fn emit<T: serde::Serialize + ?Sized>(&self, item: &T) -> Result<()> {
        with_encoded(item, |bytes| self.emit_bytes(bytes))
    }

    /// As [`Self::emit`], in the dynamic form.
    ///
    /// # Errors
    /// As [`Self::emit`].
    pub fn emit_bytes(&self, item: &[u8]) -> Result<()> {
        self.channel()?.emit(item)
    }

    /// Has the task's value or error come from the [`Answer`], at any time. When the kernel returns,
    /// its stream and its buffers are free for other tasks, and the value that it returns is ignored.
    ///
    /// # Errors
    /// `INVALID_PROGRAM` the second time; `LIMIT_EXCEEDED` if the worker owes 65,536 answers;
    /// `NOT_SUPPORTED` in a graph.
    pub fn answer_later<T: ?Sized>(&self) -> Result<Answer<T>> {
        let channel = self.channel()?;
        if !channel.set_answers_later() {
            return Err(Error::new(
                Code::InvalidProgram,
                "a task has one late answer, and it is taken",
            ));
        }
        Ok(Answer::new(channel.clone()))
    }

    fn channel(&self) -> Result<&Arc<Channel>> {
        if let Some(channel) = self.channel.get() {
            return Ok(channel);
        }
        if self.is_graph_step() {
            let why = "a graph drops its kernels' results; submit this kernel by itself";
            return Err(Error::unsupported("streaming and late answers in a graph", why));
        }
        Channel::open(self.task.number).map(|channel| self.channel.get_or_init(|| channel))
    }

    /// The communicator, through which the ranks of a group task exchange data.
    pub fn comm(&self) -> Communicator {
        self.worker().comm()
    }

    /// The task's parameters, as bytes.
    pub fn parameters(&self) -> &[u8] {
        self.task.command.payload
    }

    /// Whether the kernel runs as a step of a graph, where its result is dropped.
    #[doc(hidden)]
    pub fn is_graph_step(&self) -> bool {
        self.task.inputs.is_some()
    }

    /// In a step of a graph: the bytes that this launch has for the input with this `index`.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` outside a graph, or if it has no such input.
    pub fn input(&self, index: usize) -> Result<&[u8]> {
        let input = self.task.inputs.and_then(|inputs| inputs.get(index).copied());
        input.ok_or_else(|| {
            Error::invalid(format!("the task is no step of a graph with an input {index}"))
        })
    }

    /// The number of buffer arguments, without bound ones.
    #[inline]
    pub fn arg_count(&self) -> usize {
        self.task.args.len()
    }

    /// Buffer argument `position`, for reading. `T` is its element type, or `[E; N]` for rows of `E`.
    ///
    /// # Errors
    /// `TYPE_MISMATCH` if it was submitted as another type, `ACCESS_DENIED` if as write-only, and
    /// `ALIASED_WRITE` if this call has taken it for writing.
    #[inline(always)]
    pub fn read<T: Pod>(&self, position: usize) -> Result<&[T]> {
        self.slice(self.explicit(position)?).map_err(|error| at_argument(error, position))
    }

    /// Buffer argument `position`, for writing. A call can take it once.
    ///
    /// # Errors
    /// `TYPE_MISMATCH` if it was submitted as another type, `ACCESS_DENIED` if for reading only,
    /// and `ALIASED_WRITE` if this call has taken it before.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub fn write<T: Pod>(&self, position: usize) -> Result<&mut [T]> {
        self.slice_mut(self.explicit(position)?).map_err(|error| at_argument(error, position))
    }

    /// The buffer bound to the worker's state as `name`, for reading.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if none is, or the task did not take the state; else as [`Self::read`].
    pub fn bound<T: Pod>(&self, name: &str) -> Result<&[T]> {
        self.slice(self.find_bound(name)?.1)
            .map_err(|error| error.within(format_args!("bound buffer {name:?}")))
    }

    /// The buffer bound to the worker's state as `name`, for writing. A call can take it once.
    ///
    /// # Errors
    /// As [`Self::bound`] and [`Self::write`].
    #[allow(clippy::mut_from_ref)]
    pub fn bound_mut<T: Pod>(&self, name: &str) -> Result<&mut [T]> {
        self.slice_mut(self.find_bound(name)?.1)
            .map_err(|error| error.within(format_args!("bound buffer {name:?}")))
    }

    /// The worker's state, as its init hook made it. A call can take it once.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if the task was not submitted with it; `TYPE_MISMATCH` if it is no `S`.
    #[allow(clippy::mut_from_ref)]
    pub fn state<S: 'static>(&self) -> Result<&mut S> {
        let Some(state) = self.state.take() else {
            return Err(Error::invalid(
                "the worker's state was not passed to this task, or is taken already",
            ));
        };
        state.downcast_mut().ok_or_else(|| {
            let name = std::any::type_name::<S>();
            Error::new(
                Code::TypeMismatch,
                format!("the worker's init hook did not make a `{name}`"),
            )
        })
    }

    /// Buffer argument `position`, as it was submitted and validated.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if there is none.
    #[inline]
    pub fn arg(&self, position: usize) -> Result<Arg> {
        self.explicit(position).map(|_| self.task.command.arg(position))
    }

    /// Where buffer argument `position` lies, for the chip and for the CPU, to hand to a library.
    /// It is valid until the task ends, for the access that it was submitted with.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if there is none; the driver's error if it cannot register host memory.
    pub fn span(&self, position: usize) -> Result<Span> {
        self.span_of(self.arg(position)?.buffer, self.explicit(position)?)
    }

    /// As [`Self::arg`] and [`Self::span`], for the buffer bound as `name`.
    ///
    /// # Errors
    /// As [`Self::span`].
    pub fn bound_span(&self, name: &str) -> Result<(Arg, Span)> {
        let (arg, checked) = self.find_bound(name)?;
        Ok((arg, self.span_of(arg.buffer, checked)?))
    }

    /// Keeps one of this task's buffers mapped in this worker until the result is dropped, even after
    /// it is freed: for a language whose references can outlive a call. It orders nothing.
    ///
    /// The memory is then given back with the worker's next allocation or free.
    ///
    /// # Errors
    /// `POISONED` if a thread of this worker has panicked while it changed its mappings.
    pub fn keep_mapped(&self, buffer: BufferId) -> Result<KeptMapping> {
        Ok(KeptMapping { _keeper: self.task.registry.lock()?.keep(buffer) })
    }

    /// Whether a buffer, of this task or an earlier one, has yet to be freed. A kernel that caches
    /// what it has made from a buffer learns from this when to let go.
    #[doc(hidden)]
    pub fn is_live(&self, buffer: BufferId) -> bool {
        self.task.worker.plane.buffers.get(buffer).is_some()
    }

    /// The driver's handle for this stream: a `CUstream`, `hipStream_t` or `cl_command_queue`. The
    /// task ends only when the work that the kernel has queued there is done. On CUDA and HIP that
    /// holds for the default stream too, and the two streams keep each other's order.
    ///
    /// # Errors
    /// `NOT_SUPPORTED` on a host worker, or a chip that has none.
    pub fn native_stream(&self) -> Result<usize> {
        // SAFETY: the promise of `new`, and this thread is in no call of the communicator.
        unsafe { self.queue.as_ref() }.native_stream()
    }

    /// Offers `bytes` bytes of the chip's memory to the application, as a `DEVICE_MALLOC` buffer.
    /// Another thread calls `release` once that is freed, or once the task is dropped with the offer
    /// in its result unread; this thread does if the task fails. Until then it counts as used memory.
    ///
    /// # Errors
    /// `NOT_SUPPORTED` on a host worker, or in a graph; `LIMIT_EXCEEDED` if the chip has 65,536
    /// unclaimed offers.
    ///
    /// # Safety
    /// `region` must be what this chip's backend would make for that memory: a host address, a
    /// device pointer or a `cl_mem`. Until `release`, only tasks that name the buffer may write it,
    /// or read it while one writes it.
    pub unsafe fn offer(
        &self,
        region: Region,
        bytes: u64,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<Offer> {
        let memory = Box::new(Offered { region, release: Some(Box::new(release)) });
        self.task.worker.chip()?;
        if self.is_graph_step() {
            let why = "a graph drops its kernels' results; submit this kernel by itself";
            return Err(Error::unsupported("offers in a graph", why));
        }
        let key = chipfork_shm::random_u64()
            .map_err(|cause| Error::system("draw a random number", cause))?;
        let offer =
            Offer { key, bytes, skew: region.host as u64 % chipfork_shm::BASE_ALIGNMENT as u64 };
        let (worker, registry) = (self.task.worker, self.task.registry);
        // Two steps, so that a refusal calls `release` without the lock. Only this thread adds offers.
        registry.lock()?.update_offers(worker, |offers| offers.check_room())?;
        registry.lock()?.update_offers(worker, |it| it.insert(offer, memory, self.task.number));
        self.offers.borrow_mut().push(offer);
        Ok(offer)
    }

    #[inline]
    fn explicit(&self, position: usize) -> Result<&Checked> {
        self.task.args.get(position).ok_or_else(|| no_such_argument(position, self.arg_count()))
    }

    fn span_of(&self, buffer: BufferId, arg: &Checked) -> Result<Span> {
        Ok(self.task.worker.placed(buffer, self.task.device_span_of(buffer, arg)?))
    }

    fn find_bound(&self, name: &str) -> Result<(Arg, &Checked)> {
        self.task.bound.and_then(|bound| bound.find(binding_key(name))).ok_or_else(|| {
            Error::invalid(format!("no buffer is bound as {name:?}; bind it to the state, and pass the state to the task"))
        })
    }

    #[inline(always)]
    fn slice<T: Pod>(&self, arg: &Checked) -> Result<&[T]> {
        if arg.access() == Access::Write {
            return Err(Error::new(
                Code::AccessDenied,
                "it is read, but was submitted as write-only",
            ));
        }
        // SAFETY: a checked argument, which no other task writes, and this call has not borrowed
        // for writing.
        Ok(unsafe { &*Self::borrow(arg, Borrow::Shared)? })
    }

    #[inline]
    #[allow(clippy::mut_from_ref)]
    fn slice_mut<T: Pod>(&self, arg: &Checked) -> Result<&mut [T]> {
        arg.writable()?;
        // SAFETY: a checked, written argument, which overlaps no other and is borrowed just once.
        Ok(unsafe { &mut *Self::borrow(arg, Borrow::Exclusive)? })
    }

    #[inline(always)]
    fn borrow<T: Pod>(arg: &Checked, borrow: Borrow) -> Result<*mut [T]> {
        arg.element().check_taken_as::<T>(arg.readable().len)?;
        if !matches!(
            (arg.borrow.get(), borrow),
            (Borrow::None, _) | (Borrow::Shared, Borrow::Shared)
        ) {
            return Err(Error::new(Code::AliasedWrite, "it is taken twice, and once for writing"));
        }
        let span = arg.readable();
        let start = span.host_pointer()?;
        arg.borrow.set(borrow);
        Ok(std::ptr::slice_from_raw_parts_mut(start.cast(), span.len as usize / size_of::<T>()))
    }
}

#[cold]
fn no_such_argument(position: usize, count: usize) -> Error {
    Error::invalid(format!("there is no buffer argument {position}: the task has {count}"))
}

struct Offered {
    region: Region,
    release: Option<Box<dyn FnOnce() + Send>>,
}

impl Memory for Offered {
    fn region(&self) -> Region {
        self.region
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        self.release.take().into_iter().for_each(|release| release());
    }
}

impl std::fmt::Debug for Context<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Context").field("worker", self.worker()).finish_non_exhaustive()
    }
}

/// The identity of the running task.
pub fn task_of(context: &Context<'_>) -> TaskId {
    let worker = context.task.worker;
    TaskId::new(worker.plane.layout.stream(worker.number(), Lane::MAIN), context.task.number)
}

/// The worker's chip, for the conformance suite.
pub fn device_of<'a>(context: &Context<'a>) -> Result<&'a dyn Device> {
    Ok(&*context.task.worker.chip()?.device)
}

/// The queue behind [`Context::native_stream`], for the conformance suite. It is valid on this thread
/// until the kernel returns, but not during a call of the communicator.
pub fn queue_of(context: &Context<'_>) -> NonNull<dyn Queue> {
    context.queue
}

/// Dies here if a test has asked for that.
pub fn reach_kill_point(context: &Context<'_>, name: &str) {
    context.task.worker.faults.reach(&KillPoint::Named(name.into()));
}
