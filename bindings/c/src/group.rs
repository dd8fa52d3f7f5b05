//! Group tasks and collectives.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::sync::Arc;

use chipfork::{Buffer, Error, Group, Pod, Result};

use crate::boundary::{array, duration, required, stated_size, text};
use crate::callbacks::Callbacks;
use crate::element::{chipfork_element, number_type, with_element};
use crate::error::guard;
use crate::kernel::{Call, chipfork_call, chipfork_kernel};
use crate::memory::chipfork_range;
use crate::output::{create, release};
use crate::reduction::{chipfork_reduce_op, reduce_op};
use crate::runtime::chipfork_runtime;
use crate::status::chipfork_status;
use crate::task::{AnyTask, Submitter, chipfork_task, submit};

/// Chips that run tasks together, on their main streams. Each array that goes with a group has one
/// item for each rank. A collective is fastest if every rank can read every source.
pub struct chipfork_group {
    inner: Group,
    callbacks: Arc<Callbacks>,
}

impl chipfork_group {
    fn with(&self, inner: Group) -> Self {
        Self { inner, callbacks: self.callbacks.clone() }
    }
}

impl Submitter for chipfork_group {
    fn callbacks(&self) -> &Arc<Callbacks> {
        &self.callbacks
    }
}

fn group_of(group: Option<&chipfork_group>) -> Result<&Group> {
    Ok(&required(group, "group")?.inner)
}

/// # Safety
/// The API's contract.
unsafe fn slices<T: Pod>(
    ranges: *const chipfork_range<'_>,
    count: usize,
    name: &str,
) -> Result<Vec<Buffer<T>>> {
    // SAFETY: the caller's promise.
    unsafe { array(ranges, count, name) }?.iter().map(|range| range.slice(name)).collect()
}

/// Makes a group of `count` chips. A chip's position in `chips` is its rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_group_create(
    runtime: Option<&chipfork_runtime>,
    chips: *const u32,
    count: usize,
    group: Option<&mut *mut chipfork_group>,
) -> chipfork_status {
    create(group, "group", || {
        // SAFETY: the API's contract.
        let chips = unsafe { array(chips, count, "chips") }?.iter().map(|chip| *chip as usize);
        let runtime = required(runtime, "runtime")?;
        let callbacks = runtime.callbacks.0.clone();
        Ok(chipfork_group { inner: runtime.inner.group(chips)?, callbacks })
    })
}

/// Takes another handle to the same group, which gives each task a deadline from its submission.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_group_with_deadline(
    group: Option<&chipfork_group>,
    deadline_ns: u64,
    timed: Option<&mut *mut chipfork_group>,
) -> chipfork_status {
    create(timed, "timed", || {
        required(group, "group").map(|it| it.with(it.inner.with_deadline(duration(deadline_ns))))
    })
}

/// As `chipfork_stream_with_label`, for a group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_group_with_label(
    group: Option<&chipfork_group>,
    label: *const c_char,
    labelled: Option<&mut *mut chipfork_group>,
) -> chipfork_status {
    create(labelled, "labelled", || {
        // SAFETY: the API's contract.
        let label = unsafe { text(label, "label") }?;
        let group = required(group, "group")?;
        Ok(group.with(group.inner.with_label(label)?))
    })
}

/// As `chipfork_worker_restart`, for its chips together. If they are all, they get the next epoch.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_group_restart(group: Option<&chipfork_group>) -> chipfork_status {
    guard(|| group_of(group)?.restart())
}

/// Frees the handle. Its tasks go on.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_group_release(group: Option<Box<chipfork_group>>) -> chipfork_status {
    release(group, "group")
}

/// Runs a function on every rank, each with its own call. All calls have a state, or none has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_group_submit(
    group: Option<&chipfork_group>,
    kernel: Option<&chipfork_kernel>,
    calls: *const chipfork_call<'_>,
    count: usize,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    submit(group, task, || {
        let (group, (kernel, trailer)) =
            (group_of(group)?, required(kernel, "kernel")?.function()?);
        // SAFETY: the API's contract. The caller's header says how far apart the items are.
        let read = |rank: usize| unsafe {
            let stride = stated_size(calls, "calls")?;
            let call = calls.byte_add(rank * stride);
            if stated_size(call, "calls")? != stride {
                return Err(Error::invalid("the `calls` differ in `size`"));
            }
            Call::read(call, trailer).map_err(|error| error.within(format_args!("rank {rank}")))
        };
        let calls = (0..count).map(read).collect::<Result<Vec<_>>>()?;
        let ranks: Vec<_> = calls.iter().map(|call| (&call.args[..], &call.payload[..])).collect();
        let states: Vec<_> =
            calls.iter().filter_map(|call| Some(call.state?.inner.clone())).collect();
        if states.is_empty() {
            group.submit_dynamic(kernel, &ranks).map(AnyTask::Replies)
        } else {
            group.submit_dynamic_on(&states, kernel, &ranks).map(AnyTask::Replies)
        }
    })
}

/// Replaces every rank's range with the reduction of them all. Gives `NOT_SUPPORTED` for bitwise
/// operations on floats, the least or greatest complex number, an average of `BOOL`, and 8-bit floats.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_all_reduce(
    group: Option<&chipfork_group>,
    ranges: *const chipfork_range<'_>,
    count: usize,
    element: chipfork_element,
    op: chipfork_reduce_op,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    // SAFETY: the API's contract.
    submit(group, task, || unsafe {
        let (group, op, number) = (group_of(group)?, reduce_op(op)?, number_type(element)?);
        with_element!(element, T => {
            group.all_reduce_as(&slices::<T>(ranges, count, "ranges")?, number, op)
        })
        .map(AnyTask::Collective)
    })
}

/// Gives rank r the reduction of every source's r-th part. It takes the elements that
/// `chipfork_all_reduce` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_reduce_scatter(
    group: Option<&chipfork_group>,
    sources: *const chipfork_range<'_>,
    destinations: *const chipfork_range<'_>,
    count: usize,
    element: chipfork_element,
    op: chipfork_reduce_op,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    // SAFETY: the API's contract.
    submit(group, task, || unsafe {
        let (group, op, number) = (group_of(group)?, reduce_op(op)?, number_type(element)?);
        with_element!(element, T => {
            let sources = slices::<T>(sources, count, "sources")?;
            let destinations = slices(destinations, count, "destinations")?;
            group.reduce_scatter_as(&sources, &destinations, number, op)
        })
        .map(AnyTask::Collective)
    })
}

/// Gives every rank all sources, in rank order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_all_gather(
    group: Option<&chipfork_group>,
    sources: *const chipfork_range<'_>,
    destinations: *const chipfork_range<'_>,
    count: usize,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    // SAFETY: the API's contract.
    submit(group, task, || unsafe {
        let (group, sources) = (group_of(group)?, slices::<u8>(sources, count, "sources")?);
        let destinations = slices(destinations, count, "destinations")?;
        group.all_gather(&sources, &destinations).map(AnyTask::Collective)
    })
}

/// Gives rank r every source's r-th part, in rank order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_all_to_all(
    group: Option<&chipfork_group>,
    sources: *const chipfork_range<'_>,
    destinations: *const chipfork_range<'_>,
    count: usize,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    // SAFETY: the API's contract.
    submit(group, task, || unsafe {
        let (group, sources) = (group_of(group)?, slices::<u8>(sources, count, "sources")?);
        let destinations = slices(destinations, count, "destinations")?;
        group.all_to_all(&sources, &destinations).map(AnyTask::Collective)
    })
}

/// Copies rank `root`'s range to all the others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_broadcast(
    group: Option<&chipfork_group>,
    ranges: *const chipfork_range<'_>,
    count: usize,
    root: u32,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    submit(group, task, || {
        // SAFETY: the API's contract.
        let buffers = unsafe { slices::<u8>(ranges, count, "ranges") }?;
        group_of(group)?.broadcast(&buffers, root as usize).map(AnyTask::Collective)
    })
}
