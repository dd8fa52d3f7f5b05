//! The communicator, in kernels and hooks.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::OnceLock;

use chipfork::backend::{Region, Span};
use chipfork::{
    Call, Code, Communicator, ElementType, Error, Received, Request, Result, WorkerInfo,
};

use crate::boundary::{array, required};
use crate::element::{chipfork_element, number_type};
use crate::error::guard;
use crate::output::{answer, create, release};
use crate::reduction::{chipfork_reduce_op, reduce_op};
use crate::status::chipfork_status;

/// The ranks of the group task that is running in this worker, or all chips in their init hooks.
/// It may be kept between tasks.
///
/// A call gives `INVALID_PROGRAM` outside those or if the ranks' calls disagree, `UPSTREAM_FAILED`
/// if another rank has failed, and `DEADLINE_EXCEEDED` if the task must stop. The task then fails,
/// whatever its kernel returns. `INVALID_ARGUMENT` and `NOT_SUPPORTED` refuse only the one call.
pub struct chipfork_comm {
    inner: Communicator,
}

/// A send or receive in progress.
pub struct chipfork_request {
    inner: Request,
}

/// Elements in any memory that a kernel holds: at `host`, or else in the chip's memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct chipfork_array {
    /// The first of them, if the CPU can address it.
    pub host: *mut c_void,
    /// Their number.
    pub count: usize,
    /// If `host` is NULL, a device pointer or `cl_mem`, as in a `chipfork_span`.
    pub device: u64,
    /// Where they start in `device`, in bytes.
    pub offset: u64,
}

/// As the rank to receive from: whichever sends first.
pub const CHIPFORK_ANY_RANK: u32 = 0xffff_ffff;

/// Stands for the address of an empty array, which may be null or unaligned.
const NOWHERE: usize = 64;

static OF_THIS_WORKER: OnceLock<Communicator> = OnceLock::new();

/// Keeps the worker's communicator where its hook and all its threads find it.
pub(crate) fn keep(worker: &WorkerInfo) {
    OF_THIS_WORKER.get_or_init(|| worker.comm());
}

impl chipfork_array {
    fn span(self, element: ElementType, name: &str) -> Result<Span> {
        let Self { host, count, device, offset } = self;
        if count == 0 {
            return Ok(Span::new(Region::of_host(NOWHERE), 0));
        }
        let (region, offset) = if host.is_null() {
            (required((device != 0).then_some(Region::of_device(device)), name)?, offset)
        } else {
            (Region::of_host(host as usize), 0)
        };
        let end = (count as u64).checked_mul(element.size()).and_then(|it| it.checked_add(offset));
        match end.filter(|end| *end <= isize::MAX as u64) {
            Some(end) => Ok(Span::new(region, end).part(offset, end - offset)),
            None => {
                Err(Error::invalid(format!("`{name}` cannot be {count} elements of {element}")))
            }
        }
    }
}

fn comm_of(comm: Option<&chipfork_comm>) -> Result<&Communicator> {
    Ok(&required(comm, "comm")?.inner)
}

fn operands(
    comm: Option<&chipfork_comm>,
    data: chipfork_array,
    element: chipfork_element,
) -> Result<(&Communicator, Span, ElementType)> {
    let (comm, element) = (comm_of(comm)?, number_type(element)?);
    Ok((comm, data.span(element, "data")?, element))
}

/// # Safety
/// The API's contract.
unsafe fn in_place<'a>(
    comm: Option<&chipfork_comm>,
    data: chipfork_array,
    element: chipfork_element,
    call: impl FnOnce(Span) -> Result<Call<'a>>,
) -> chipfork_status {
    guard(|| {
        let (comm, data, element) = operands(comm, data, element)?;
        // SAFETY: the caller's promise.
        unsafe { comm.call(call(data)?, element) }
    })
}

/// # Safety
/// The API's contract.
unsafe fn exchange<'a>(
    comm: Option<&chipfork_comm>,
    (source, destination): (chipfork_array, chipfork_array),
    element: chipfork_element,
    call: impl FnOnce(Span, Span) -> Result<Call<'a>>,
) -> chipfork_status {
    guard(|| {
        let (comm, element) = (comm_of(comm)?, number_type(element)?);
        let call = call(source.span(element, "source")?, destination.span(element, "destination")?);
        // SAFETY: the caller's promise.
        unsafe { comm.call(call?, element) }
    })
}

fn rank_or_any(rank: u32) -> Option<usize> {
    (rank != CHIPFORK_ANY_RANK).then_some(rank as usize)
}

fn report(outcome: Received, source: Option<&mut u32>, received: Option<&mut usize>) {
    if let Some(source) = source {
        *source = outcome.source as u32;
    }
    if let Some(received) = received {
        *received = outcome.count;
    }
}

/// `count` elements in host memory. A call that writes the array needs writable memory.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_host_array(data: *const c_void, count: usize) -> chipfork_array {
    chipfork_array { host: data.cast_mut(), count, device: 0, offset: 0 }
}

/// Takes a handle to this worker's communicator. Gives `INVALID_PROGRAM` outside a worker.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_comm_create(comm: Option<&mut *mut chipfork_comm>) -> chipfork_status {
    create(comm, "comm", || match OF_THIS_WORKER.get() {
        Some(inner) => Ok(chipfork_comm { inner: inner.clone() }),
        None => Err(Error::new(Code::InvalidProgram, "only a worker has a communicator")),
    })
}

/// Makes the communicator of `count` of these ranks, numbered in the order given. No other rank
/// takes part in this call. Only the ranks in the list can use the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_subset(
    comm: Option<&chipfork_comm>,
    ranks: *const u32,
    count: usize,
    subset: Option<&mut *mut chipfork_comm>,
) -> chipfork_status {
    create(subset, "subset", || {
        // SAFETY: the API's contract.
        let ranks = unsafe { array(ranks, count, "ranks") }?.iter().map(|rank| *rank as usize);
        Ok(chipfork_comm { inner: comm_of(comm)?.subset(&ranks.collect::<Vec<_>>())? })
    })
}

/// Takes a handle to the same ranks, whose calls are independent of those on any other channel: for
/// threads or libraries that talk at the same time. The first is 0.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_comm_channel(
    comm: Option<&chipfork_comm>,
    channel: u32,
    other: Option<&mut *mut chipfork_comm>,
) -> chipfork_status {
    create(other, "other", || Ok(chipfork_comm { inner: comm_of(comm)?.channel(channel) }))
}

/// Frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_comm_release(comm: Option<Box<chipfork_comm>>) -> chipfork_status {
    release(comm, "comm")
}

/// This worker's rank.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_comm_rank(
    comm: Option<&chipfork_comm>,
    rank: Option<&mut u32>,
) -> chipfork_status {
    answer(rank, "rank", || Ok(comm_of(comm)?.rank()? as u32))
}

/// The number of ranks.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_comm_size(
    comm: Option<&chipfork_comm>,
    size: Option<&mut u32>,
) -> chipfork_status {
    answer(size, "size", || Ok(comm_of(comm)?.size()? as u32))
}

/// Waits until every rank has come here.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_comm_barrier(comm: Option<&chipfork_comm>) -> chipfork_status {
    guard(|| comm_of(comm)?.barrier())
}

/// Replaces every rank's `data` with the reduction of them all. It takes the elements that
/// `chipfork_all_reduce` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_all_reduce(
    comm: Option<&chipfork_comm>,
    data: chipfork_array,
    element: chipfork_element,
    op: chipfork_reduce_op,
) -> chipfork_status {
    // SAFETY: the API's contract.
    unsafe {
        in_place(comm, data, element, |data| Ok(Call::AllReduce { data, op: reduce_op(op)? }))
    }
}

/// As `chipfork_comm_all_reduce`, but only the root's `data` is replaced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_reduce(
    comm: Option<&chipfork_comm>,
    data: chipfork_array,
    element: chipfork_element,
    op: chipfork_reduce_op,
    root: u32,
) -> chipfork_status {
    let call = |data| Ok(Call::Reduce { data, op: reduce_op(op)?, root: root as usize });
    // SAFETY: the API's contract.
    unsafe { in_place(comm, data, element, call) }
}

/// Copies the root's `data` to all the others'.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_broadcast(
    comm: Option<&chipfork_comm>,
    data: chipfork_array,
    element: chipfork_element,
    root: u32,
) -> chipfork_status {
    // SAFETY: the API's contract.
    unsafe {
        in_place(comm, data, element, |data| Ok(Call::Broadcast { data, root: root as usize }))
    }
}

/// Gives the root all sources, in rank order. Other ranks' `destination` may be empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_gather(
    comm: Option<&chipfork_comm>,
    source: chipfork_array,
    destination: chipfork_array,
    element: chipfork_element,
    root: u32,
) -> chipfork_status {
    let call = |source, destination| Ok(Call::Gather { source, destination, root: root as usize });
    // SAFETY: the API's contract.
    unsafe { exchange(comm, (source, destination), element, call) }
}

/// Gives every rank all sources, in rank order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_all_gather(
    comm: Option<&chipfork_comm>,
    source: chipfork_array,
    destination: chipfork_array,
    element: chipfork_element,
) -> chipfork_status {
    let call = |source, destination| Ok(Call::AllGather { source, destination });
    // SAFETY: the API's contract.
    unsafe { exchange(comm, (source, destination), element, call) }
}

/// Gives rank r the r-th part of the root's `source`. Other ranks' `source` may be empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_scatter(
    comm: Option<&chipfork_comm>,
    source: chipfork_array,
    destination: chipfork_array,
    element: chipfork_element,
    root: u32,
) -> chipfork_status {
    let call = |source, destination| Ok(Call::Scatter { source, destination, root: root as usize });
    // SAFETY: the API's contract.
    unsafe { exchange(comm, (source, destination), element, call) }
}

/// Gives rank r the reduction of every source's r-th part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_reduce_scatter(
    comm: Option<&chipfork_comm>,
    source: chipfork_array,
    destination: chipfork_array,
    element: chipfork_element,
    op: chipfork_reduce_op,
) -> chipfork_status {
    let call =
        |source, destination| Ok(Call::ReduceScatter { source, destination, op: reduce_op(op)? });
    // SAFETY: the API's contract.
    unsafe { exchange(comm, (source, destination), element, call) }
}

/// Gives rank r every source's r-th part, in rank order. The parts are equal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_all_to_all(
    comm: Option<&chipfork_comm>,
    source: chipfork_array,
    destination: chipfork_array,
    element: chipfork_element,
) -> chipfork_status {
    let call = |source, destination| Ok(Call::AllToAll { source, destination });
    // SAFETY: the API's contract.
    unsafe { exchange(comm, (source, destination), element, call) }
}

/// As `chipfork_comm_all_to_all`. The counts say how many elements go to, and come from, each of the
/// `ranks` ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_all_to_all_uneven(
    comm: Option<&chipfork_comm>,
    source: chipfork_array,
    source_counts: *const usize,
    destination: chipfork_array,
    destination_counts: *const usize,
    ranks: usize,
    element: chipfork_element,
) -> chipfork_status {
    // SAFETY: the API's contract.
    unsafe {
        exchange(comm, (source, destination), element, |source, destination| {
            let source_counts = array(source_counts, ranks, "source_counts")?;
            let destination_counts = array(destination_counts, ranks, "destination_counts")?;
            Ok(Call::AllToAllUneven { source, source_counts, destination, destination_counts })
        })
    }
}

/// Sends `data` to rank `to`, and returns when it may be changed. Messages with one tag between two
/// ranks arrive in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_send(
    comm: Option<&chipfork_comm>,
    data: chipfork_array,
    element: chipfork_element,
    to: u32,
    tag: u32,
) -> chipfork_status {
    guard(|| {
        let (comm, data, element) = operands(comm, data, element)?;
        // SAFETY: the API's contract.
        unsafe { comm.send_span(data, element, to as usize, tag) }
    })
}

/// Receives a message from rank `from`, or `CHIPFORK_ANY_RANK`, into the start of `data`. Stores its
/// `source` and the number of elements `received`; either may be NULL. Gives `INVALID_PROGRAM` if the
/// message is longer, or has other elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_recv(
    comm: Option<&chipfork_comm>,
    data: chipfork_array,
    element: chipfork_element,
    from: u32,
    tag: u32,
    source: Option<&mut u32>,
    received: Option<&mut usize>,
) -> chipfork_status {
    guard(|| {
        let (comm, data, element) = operands(comm, data, element)?;
        // SAFETY: the API's contract.
        unsafe { comm.recv_span(data, element, rank_or_any(from), tag) }
            .map(|outcome| report(outcome, source, received))
    })
}

/// Starts a send, and returns at once. It keeps `data`: leave that alone, and valid, until the
/// request is over or the task has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_isend(
    comm: Option<&chipfork_comm>,
    data: chipfork_array,
    element: chipfork_element,
    to: u32,
    tag: u32,
    request: Option<&mut *mut chipfork_request>,
) -> chipfork_status {
    create(request, "request", || {
        let (comm, data, element) = operands(comm, data, element)?;
        // SAFETY: the API's contract, and the rule above.
        let inner = unsafe { comm.isend_span(data, element, to as usize, tag, ()) }?;
        Ok(chipfork_request { inner })
    })
}

/// Starts a receive, and returns at once. It keeps `data` as `chipfork_comm_isend` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_comm_irecv(
    comm: Option<&chipfork_comm>,
    data: chipfork_array,
    element: chipfork_element,
    from: u32,
    tag: u32,
    request: Option<&mut *mut chipfork_request>,
) -> chipfork_status {
    create(request, "request", || {
        let (comm, data, element) = operands(comm, data, element)?;
        // SAFETY: the API's contract, and the rule above.
        let inner = unsafe { comm.irecv_span(data, element, rank_or_any(from), tag, ()) }?;
        Ok(chipfork_request { inner })
    })
}

/// Waits until the request is over, and answers as `chipfork_comm_recv` does. It can be called again.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_request_wait(
    request: Option<&chipfork_request>,
    source: Option<&mut u32>,
    received: Option<&mut usize>,
) -> chipfork_status {
    guard(|| required(request, "request")?.inner.wait().map(|it| report(it, source, received)))
}

/// Says at once whether the request is over. If it has failed, this gives its error.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_request_test(
    request: Option<&chipfork_request>,
    is_over: Option<&mut bool>,
) -> chipfork_status {
    answer(is_over, "is_over", || Ok(required(request, "request")?.inner.test()?.is_some()))
}

/// Frees the handle. The transfer goes on.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_request_release(
    request: Option<Box<chipfork_request>>,
) -> chipfork_status {
    release(request, "request")
}
