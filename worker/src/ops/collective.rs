//! The application's collectives. They go through the communicator, unless every rank can read its
//! peers' memory directly.
//!
//! Inferred order then already puts a rank after the producers of all that it reads, and later
//! writers after it, so one barrier is enough.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use chipfork_backends::{Queue, Span, reduce_on};
use chipfork_protocol::{Collective, Error, ReduceOp, Result};
use smallvec::SmallVec;

use super::copy::copy_span;
use crate::comm::Call;
use crate::running::Running;
use crate::validate::Checked;

/// Ranks' shares of an all-reduce meet at multiples of this, so no cache line has two writers.
const SHARE_ELEMENTS: u64 = 64;

fn malformed() -> Error {
    Error::malformed("collective")
}

pub(super) fn run(task: &Running<'_>, queue: &mut (dyn Queue + 'static)) -> Result<()> {
    let collective = Collective::from_operand(task.command.operand).ok_or_else(malformed)?;
    let (rank, ranks) =
        (task.command.rank.ok_or_else(malformed)? as u64, task.command.group().len());
    if let [root] = task.command.payload {
        return run_staged(task, queue, collective, usize::from(*root));
    }
    let source_count = if collective == Collective::Broadcast { 1 } else { ranks };
    let (sources, destination) = task.args.split_at_checked(source_count).ok_or_else(malformed)?;
    let (len, element) = (sources[0].readable().len, sources[0].element());
    if task.args.iter().any(|arg| arg.element() != element)
        || sources.iter().any(|source| source.readable().len != len)
    {
        return Err(malformed());
    }
    if let Collective::AllReduce(op) = collective {
        return all_reduce(task, queue, sources, rank as usize, op);
    }
    // The data needs no barrier here; it is what makes one rank's failure everybody's.
    task.barrier()?;
    let destination = match (collective, destination) {
        (Collective::Broadcast, []) => return Ok(()),
        (_, [destination]) => destination.writable()?,
        _ => return Err(malformed()),
    };
    // The bytes that this rank takes from each source.
    let (offset, part) = match collective {
        Collective::ReduceScatter(_) | Collective::AllToAll => {
            (rank * (len / ranks as u64), len / ranks as u64)
        }
        _ => (0, len),
    };
    let parts: SmallVec<[Span; 16]> =
        sources.iter().map(|source| source.readable().part(offset, part)).collect();
    let destination_parts =
        if matches!(collective, Collective::ReduceScatter(_)) { 1 } else { parts.len() as u64 };
    if part % element.size() != 0 || part.checked_mul(destination_parts) != Some(destination.len) {
        return Err(malformed());
    }
    // SAFETY: the sources are checked arguments, and the destination a written one that no other
    // rank names.
    unsafe {
        match collective {
            _ if part == 0 => Ok(()),
            Collective::ReduceScatter(op) => reduce_on(queue, &parts, destination, element, op),
            _ => (0..).zip(parts).try_for_each(|(index, source)| {
                copy_span(task, queue, source, destination.part(index * part, part))
            }),
        }
    }
}

/// The rank's arguments are only its own: its source, and then any destination.
fn run_staged(
    task: &Running<'_>,
    queue: &mut (dyn Queue + 'static),
    collective: Collective,
    root: usize,
) -> Result<()> {
    let call = match (collective, task.args) {
        (Collective::AllReduce(op), [data]) => Call::AllReduce { data: data.writable()?, op },
        (Collective::Broadcast, [data]) if task.command.rank == Some(root) => {
            Call::Broadcast { data: data.readable(), root }
        }
        (Collective::Broadcast, [data]) => Call::Broadcast { data: data.writable()?, root },
        (_, [from, to]) if from.element() == to.element() => {
            let (source, destination) = (from.readable(), to.writable()?);
            match collective {
                Collective::ReduceScatter(op) => Call::ReduceScatter { source, destination, op },
                Collective::AllGather => Call::AllGather { source, destination },
                Collective::AllToAll => Call::AllToAll { source, destination },
                Collective::AllReduce(_) | Collective::Broadcast => return Err(malformed()),
            }
        }
        _ => return Err(malformed()),
    };
    let (comm, element) = (task.worker.info.comm(), task.args[0].element());
    // SAFETY: the spans are checked arguments, of which the call writes only a written one, and the
    // queue is borrowed until it is over.
    unsafe { task.with_communicator(NonNull::from(queue), || comm.call(call, element)) }
}

/// Each element is reduced once, by one rank and in rank order, so all ranks get the same bits.
fn all_reduce(
    task: &Running<'_>,
    queue: &mut dyn Queue,
    buffers: &[Checked],
    rank: usize,
    op: ReduceOp,
) -> Result<()> {
    let (own, element) = (buffers[rank].writable()?, buffers[rank].element());
    let unit = SHARE_ELEMENTS * element.size();
    let share_len = own.len.div_ceil(unit * buffers.len() as u64) * unit;
    let share = |span: Span, rank: usize| span.clip(rank as u64 * share_len, share_len);
    if share(own, rank).len > 0 {
        let sources: SmallVec<[Span; 16]> =
            buffers.iter().map(|buffer| share(buffer.readable(), rank)).collect();
        // SAFETY: before the barrier, this share of every buffer is touched by this rank alone.
        unsafe { reduce_on(queue, &sources, share(own, rank), element, op) }?;
        queue.finish()?;
    }
    task.barrier()?;
    for peer in (rank + 1..buffers.len()).chain(0..rank) {
        // SAFETY: after the barrier, each rank's own share is only read, and the rest of its buffer
        // is touched by it alone.
        unsafe { copy_span(task, queue, share(buffers[peer].readable(), peer), share(own, peer)) }?;
    }
    Ok(())
}
