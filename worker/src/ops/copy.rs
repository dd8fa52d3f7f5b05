//! Copy, fill and inject.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use chipfork_backends::{Queue, Region, Span};
use chipfork_protocol::{Error, Result, Stretch};
use chipfork_shm::wait_until;

use crate::engines::Engine;
use crate::pinning::LEAST_COPY_BYTES;
use crate::running::Running;

/// Long copies look at their deadline this often. Shorter steps would keep `memcpy` from choosing
/// the stores that bypass the cache.
const STEP_BYTES: u64 = 256 << 20;
/// A request to stop rings neither the copy engines' bell nor a gate's, so their waiters poll.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// Copies between two spans of `task`'s arguments that do not overlap.
///
/// # Safety
/// Until the queue has finished, nobody else may write `source` or touch `destination`.
pub(super) unsafe fn copy_span(
    task: &Running<'_>,
    queue: &mut dyn Queue,
    source: Span,
    destination: Span,
) -> Result<()> {
    if source.len != destination.len {
        return Err(Error::invalid(format!(
            "cannot copy {} bytes into {}",
            source.len, destination.len
        )));
    }
    for offset in (0..source.len).step_by(STEP_BYTES as usize) {
        task.check_stop()?;
        let len = STEP_BYTES.min(source.len - offset);
        // SAFETY: the caller's promise.
        unsafe { queue.copy(source.part(offset, len), destination.part(offset, len)) }?;
    }
    Ok(())
}

pub(super) fn copy(task: &Running<'_>, queue: &mut dyn Queue) -> Result<()> {
    let [from, to] = task.args else { return Err(Error::malformed("copy")) };
    let (source, destination) = (from.readable(), to.writable()?);
    if source.len != destination.len {
        return Err(Error::malformed("copy: its two lengths differ"));
    }
    let (source, destination) = match (source.region.host, destination.region.host) {
        (1.., 0) => (pinned(task, 0, source)?, destination),
        (0, 1..) => (source, pinned(task, 1, destination)?),
        _ => (source, destination),
    };
    if !from.is_on_peer() && !to.is_on_peer() {
        // SAFETY: both are checked arguments, and the second is a written one.
        return unsafe { copy_span(task, queue, source, destination) };
    }
    // SAFETY: as above. The engine is held until the queue has finished.
    let mut copy_part = |offset, len| unsafe {
        copy_span(task, queue, source.part(offset, len), destination.part(offset, len))
            .and(queue.finish())
    };
    let _engine = take_engine(task)?;
    let Some(gate) = task.worker.faults.copy_gate() else { return copy_part(0, source.len) };
    let half = source.len / 2;
    copy_part(0, half)?;
    wait_at_gate(task, gate)?;
    copy_part(half, source.len - half)
}

/// The `span` of a host argument, at the address where the driver has pinned it if there is one.
fn pinned(task: &Running<'_>, position: usize, mut span: Span) -> Result<Span> {
    if span.len >= LEAST_COPY_BYTES && task.worker.chip()?.info.capabilities.registers_host_memory {
        let (buffer, address) = (task.command.arg(position).buffer, span.region.host);
        let pinned = task.registry.lock()?.pinned_address(task.worker, buffer, address, span.len);
        span.region.host = pinned.unwrap_or(address);
    }
    Ok(span)
}

/// Waits for an idle copy engine, unless `task` must stop.
fn take_engine<'a>(task: &Running<'a>) -> Result<Engine<'a>> {
    let engines = &task.worker.chip()?.engines;
    loop {
        if let Some(engine) = engines.try_take() {
            return Ok(engine);
        }
        task.check_stop()?;
        task.handle().during(Stretch::CopyEngine, || engines.await_idle(STOP_CHECK_INTERVAL));
    }
}

fn wait_at_gate(task: &Running<'_>, (entered, open): (u32, u32)) -> Result<()> {
    let signal = |index| task.worker.plane.signal(index).ok_or_else(|| Error::malformed("gate"));
    let entered = signal(entered)?;
    entered.increment();
    if entered.take_watch() {
        task.worker.notifier.notify();
    }
    let open = signal(open)?;
    let soon = || Some(Instant::now() + STOP_CHECK_INTERVAL);
    while !wait_until(open.bell, 1, soon(), || open.get() > 0) {
        task.check_stop()?;
    }
    Ok(())
}

pub(super) fn fill(task: &Running<'_>, queue: &mut dyn Queue) -> Result<()> {
    let ([to], pattern) = (task.args, task.command.payload) else {
        return Err(Error::malformed("fill"));
    };
    let (destination, size) = (to.writable()?, pattern.len() as u64);
    if size == 0
        || !size.is_multiple_of(to.element().size())
        || !destination.len.is_multiple_of(size)
    {
        return Err(Error::malformed("fill: its pattern is not one element or row"));
    }
    let step = STEP_BYTES.next_multiple_of(size);
    for offset in (0..destination.len).step_by(step as usize) {
        task.check_stop()?;
        // SAFETY: whole elements of a checked, written argument.
        unsafe {
            queue.fill(destination.part(offset, step.min(destination.len - offset)), pattern)
        }?;
    }
    Ok(())
}

pub(super) fn inject(task: &Running<'_>, queue: &mut dyn Queue) -> Result<()> {
    let ([to], bytes) = (task.args, task.command.payload) else {
        return Err(Error::malformed("inject"));
    };
    let source = Span::new(Region::of_host(bytes.as_ptr() as usize), bytes.len() as u64);
    // SAFETY: the payload is this stream's own copy, and the destination a checked, written argument.
    unsafe { copy_span(task, queue, source, to.writable()?) }
}
