//! Running a C kernel in a worker, and what it sees there.
#![allow(unsafe_code)]

use std::cell::{OnceCell, RefCell};
use std::ffi::{c_char, c_void};

use chipfork::backend::Span;
use chipfork::{Arg, Code, Context, Error, Result, WorkerInfo, bytemuck};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use crate::boundary::{self, required};
use crate::element::{
    access_number, chipfork_access, chipfork_element, element_number, with_element,
};
use crate::error::{guard, outcome_of};
use crate::foreign::Owned;
use crate::function::Function;
use crate::output::{answer, describe};
use crate::status::chipfork_status;
use crate::worker_id::chipfork_worker_id;

/// A kernel's view of its task. It is for the kernel's own thread, until the kernel returns.
pub struct chipfork_context<'a, 'b> {
    inner: &'a Context<'b>,
    /// Cached, because `Context::state` succeeds only once in a call.
    state: OnceCell<Result<*mut c_void>>,
    reply: RefCell<Vec<u8>>,
}

/// A kernel. `parameters` is aligned for any scalar. To fail its task, it returns the status of the
/// call that has just failed, such as `chipfork_fail`. Any other status but `OK` fails the task with
/// `KERNEL_FAILED`. An exception that leaves it aborts the worker.
pub type chipfork_kernel_fn = Option<
    unsafe extern "C-unwind" fn(
        context: *const chipfork_context<'_, '_>,
        parameters: *const c_void,
        parameter_bytes: usize,
    ) -> chipfork_status,
>;

/// Who a worker is.
#[repr(C)]
pub struct chipfork_worker_info {
    /// `sizeof(chipfork_worker_info)`.
    pub size: usize,
    /// Its place. The index is its rank among its kind.
    pub id: chipfork_worker_id,
    /// How many workers of its kind there are.
    pub world_size: u32,
    /// How many times they have been restarted together.
    pub epoch: u32,
    /// How many workers held this place before it.
    pub incarnation: u32,
    /// Its process.
    pub pid: u32,
    /// Its driver's number for its chip's device, such as a CUDA ordinal; -1 if it has none.
    pub device: i64,
}

/// What a running task is.
#[repr(C)]
pub struct chipfork_context_info {
    /// `sizeof(chipfork_context_info)`.
    pub size: usize,
    /// Its rank within its group task; 0 outside one.
    pub rank: u32,
    /// The number of ranks in its group task; 1 outside one.
    pub group_size: u32,
    /// The number of its buffer arguments, without bound ones.
    pub arg_count: usize,
}

/// Where a buffer argument lies until the task ends, to hand to a library.
#[repr(C)]
pub struct chipfork_span {
    /// `sizeof(chipfork_span)`.
    pub size: usize,
    /// Its first byte, or NULL if the CPU cannot address it.
    pub host: *mut c_void,
    /// The whole buffer's device pointer or `cl_mem`; 0 for plain host memory.
    pub device: u64,
    /// Where the range starts in `device`.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
    /// The type that it was submitted as.
    pub element: chipfork_element,
    /// The access that it was submitted with.
    pub access: chipfork_access,
}

impl From<&WorkerInfo> for chipfork_worker_info {
    fn from(info: &WorkerInfo) -> Self {
        Self {
            size: size_of::<Self>(),
            id: info.id.into(),
            world_size: info.world_size as u32,
            epoch: info.epoch,
            incarnation: info.incarnation,
            pid: std::process::id(),
            device: info.device.map_or(-1, |device| device as i64),
        }
    }
}

impl chipfork_span {
    fn of(arg: Arg, span: Span) -> Self {
        Self {
            size: size_of::<Self>(),
            host: span.host_pointer().unwrap_or_default().cast(),
            device: span.region.device,
            offset: span.offset,
            bytes: span.len,
            element: element_number(arg.element),
            access: access_number(arg.access),
        }
    }
}

/// A copy of `bytes` that C can read as any struct of scalars.
pub(crate) fn aligned(bytes: &[u8]) -> SmallVec<[u128; 16]> {
    let mut words: SmallVec<[u128; 16]> = smallvec![0; bytes.len().div_ceil(size_of::<u128>())];
    bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
    words
}

/// The bytes after a task's parameters: the encoded function, then its length. Every task carries
/// them, because any task may be the first that a replacement worker runs.
pub(crate) fn trailer_for(function: &Function) -> Vec<u8> {
    let mut trailer = function.encode();
    trailer.extend((trailer.len() as u32).to_ne_bytes());
    trailer
}

fn split_trailer(payload: &[u8]) -> Option<(&[u8], &[u8])> {
    let (rest, len) = payload.split_last_chunk()?;
    rest.split_at_checked(rest.len().checked_sub(u32::from_ne_bytes(*len) as usize)?)
}

fn malformed_call() -> Error {
    Error::new(Code::DispatchFailed, "malformed call of a C kernel")
}

fn address_of(encoded: &[u8]) -> Result<usize> {
    thread_local! {
        static LOADED: RefCell<FxHashMap<Vec<u8>, usize>> = RefCell::default();
    }
    if let Some(address) = LOADED.with_borrow(|loaded| loaded.get(encoded).copied()) {
        return Ok(address);
    }
    let address = Function::decode(encoded).ok_or_else(malformed_call)?.load()?;
    LOADED.with_borrow_mut(|loaded| loaded.insert(encoded.into(), address));
    Ok(address)
}

/// The Rust kernel that calls every C kernel.
pub(crate) fn run_kernel(inner: &Context<'_>) -> Result<Vec<u8>> {
    let (parameters, function) = split_trailer(inner.parameters()).ok_or_else(malformed_call)?;
    // SAFETY: the application gave it as a function of this type.
    let kernel = unsafe { std::mem::transmute::<usize, chipfork_kernel_fn>(address_of(function)?) };
    let (kernel, copy) = (required(kernel, "function")?, aligned(parameters));
    let context = chipfork_context { inner, state: OnceCell::new(), reply: RefCell::default() };
    // SAFETY: both pointers last for the call.
    outcome_of(&mut || unsafe { kernel(&context, copy.as_ptr().cast(), parameters.len()) })?;
    Ok(context.reply.into_inner())
}

pub(crate) fn context_of<'a, 'b>(
    context: Option<&chipfork_context<'a, 'b>>,
) -> Result<&'a Context<'b>> {
    Ok(required(context, "context")?.inner)
}

/// Says what the task is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_context_describe(
    context: Option<&chipfork_context<'_, '_>>,
    info: *mut chipfork_context_info,
) -> chipfork_status {
    let compute = || {
        context_of(context).map(|context| chipfork_context_info {
            size: size_of::<chipfork_context_info>(),
            rank: context.rank() as u32,
            group_size: context.group_size() as u32,
            arg_count: context.arg_count(),
        })
    };
    // SAFETY: the API's contract.
    unsafe { describe(info, "info", compute) }
}

/// Says which worker runs the kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_context_worker(
    context: Option<&chipfork_context<'_, '_>>,
    info: *mut chipfork_worker_info,
) -> chipfork_status {
    // SAFETY: the API's contract.
    unsafe { describe(info, "info", || Ok(context_of(context)?.worker().into())) }
}

/// Buffer argument `position` as `count` elements to read. Gives `TYPE_MISMATCH` or `ACCESS_DENIED`
/// if it was submitted otherwise, `ALIASED_WRITE` if this call has taken it for writing, and
/// `NOT_SUPPORTED` if the CPU cannot address it.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_context_read(
    context: Option<&chipfork_context<'_, '_>>,
    position: usize,
    element: chipfork_element,
    data: Option<&mut *const c_void>,
    count: Option<&mut usize>,
) -> chipfork_status {
    answer(data, "data", || {
        let (context, count) = (context_of(context)?, required(count, "count")?);
        with_element!(element, T => context.read::<T>(position).map(|elements| {
            *count = elements.len();
            elements.as_ptr().cast()
        }))
    })
}

/// As `chipfork_context_read`, for writing. Gives `ALIASED_WRITE` if this call has taken the argument
/// before, to read or to write.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_context_write(
    context: Option<&chipfork_context<'_, '_>>,
    position: usize,
    element: chipfork_element,
    data: Option<&mut *mut c_void>,
    count: Option<&mut usize>,
) -> chipfork_status {
    answer(data, "data", || {
        let (context, count) = (context_of(context)?, required(count, "count")?);
        with_element!(element, T => context.write::<T>(position).map(|elements| {
            *count = elements.len();
            elements.as_mut_ptr().cast()
        }))
    })
}

/// Says where buffer argument `position` lies, for the chip and for the CPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_context_span(
    context: Option<&chipfork_context<'_, '_>>,
    position: usize,
    span: *mut chipfork_span,
) -> chipfork_status {
    let compute = || {
        let context = context_of(context)?;
        Ok(chipfork_span::of(context.arg(position)?, context.span(position)?))
    };
    // SAFETY: the API's contract.
    unsafe { describe(span, "span", compute) }
}

/// As `chipfork_context_span`, for the range that is bound to the state as `name`. Gives
/// `INVALID_ARGUMENT` if none is, or if the task was not submitted with the state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_context_bound_span(
    context: Option<&chipfork_context<'_, '_>>,
    name: *const c_char,
    span: *mut chipfork_span,
) -> chipfork_status {
    // SAFETY: the API's contract.
    unsafe {
        describe(span, "span", || {
            let (arg, span) = context_of(context)?.bound_span(boundary::text(name, "name")?)?;
            Ok(chipfork_span::of(arg, span))
        })
    }
}

/// In a step of a graph: lends this launch's value of an input, until the kernel returns. The bytes
/// may be unaligned. Gives `INVALID_ARGUMENT` outside a graph.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_context_input(
    context: Option<&chipfork_context<'_, '_>>,
    index: u32,
    data: Option<&mut *const c_void>,
    bytes: Option<&mut usize>,
) -> chipfork_status {
    answer(data, "data", || {
        let (context, bytes) = (context_of(context)?, required(bytes, "bytes")?);
        let value = context.input(index as usize)?;
        *bytes = value.len();
        Ok(value.as_ptr().cast())
    })
}

/// What the init hook stored. Gives `INVALID_ARGUMENT` unless the task was submitted with the state.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_context_state(
    context: Option<&chipfork_context<'_, '_>>,
    state: Option<&mut *mut c_void>,
) -> chipfork_status {
    answer(state, "state", || {
        let context = required(context, "context")?;
        context.state.get_or_init(|| Ok(context.inner.state::<Owned>()?.data.pointer())).clone()
    })
}

/// The driver's `CUstream`, `hipStream_t` or `cl_command_queue`. The task ends only when the work
/// that the kernel has queued there is done. Gives `NOT_SUPPORTED` if the worker has none.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_context_native_stream(
    context: Option<&chipfork_context<'_, '_>>,
    stream: Option<&mut *mut c_void>,
) -> chipfork_status {
    answer(stream, "stream", || Ok(context_of(context)?.native_stream()? as *mut c_void))
}

/// Waits until every rank of the group task has entered this barrier. If it fails, so does the
/// task. Gives `UPSTREAM_FAILED` if another rank has failed, `INVALID_PROGRAM` if it has returned,
/// and `DEADLINE_EXCEEDED` if the task must stop.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_context_barrier(
    context: Option<&chipfork_context<'_, '_>>,
) -> chipfork_status {
    guard(|| context_of(context)?.barrier())
}

/// Whether the task has been stopped, its deadline has passed, or the runtime is closing. A kernel
/// that returns soon afterwards fails, but its worker lives. It is also true once another rank has
/// failed; this rank keeps its own outcome, so it should fail if it leaves its work undone.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_context_should_stop(
    context: Option<&chipfork_context<'_, '_>>,
    stop: Option<&mut bool>,
) -> chipfork_status {
    answer(stop, "stop", || Ok(context_of(context)?.should_stop()))
}

/// Appends `bytes` bytes to the task's reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_context_reply(
    context: Option<&chipfork_context<'_, '_>>,
    data: *const c_void,
    bytes: usize,
) -> chipfork_status {
    guard(|| {
        let mut reply = required(context, "context")?.reply.borrow_mut();
        // SAFETY: the API's contract.
        reply.extend_from_slice(unsafe { boundary::bytes(data, bytes, "data") }?);
        Ok(())
    })
}
