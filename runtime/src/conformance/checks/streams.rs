//! Order within and between streams, and when a task counts as finished.

use crate::conformance::bench::{Bench, LARGE, Verdict, ensure, holds, pattern};
use crate::{Backing, Buffer, Grant};

/// A task by itself ends by `finish`, and one that others follow by a fence.
pub(super) fn completion(bench: &Bench<'_>) -> Verdict {
    let (chip, bytes) = (bench.chip, pattern(LARGE, 1));
    let source = bench.holding(Backing::DeviceMalloc, &bytes)?;
    for count in [1, 3] {
        let copies = (0..count).map(|_| bench.runtime.fork_shm(LARGE));
        let copies = copies.collect::<Result<Vec<_>, _>>()?;
        let tasks: Vec<_> = bench
            .in_one_go(chip, || copies.iter().map(|copy| chip.copy(&source, copy)).collect())?;
        for (task, copy) in tasks.into_iter().zip(&copies) {
            task.wait()?;
            // The end first, which a copy that is still running has not reached.
            let what = format_args!("as soon as one of {count} copies had ended");
            holds(what, &copy.slice(LARGE - 64..)?, &bytes[LARGE - 64..])?;
            holds(what, copy, &bytes)?;
        }
    }
    Ok(())
}

/// One stream goes by way of host memory, which a driver may read as soon as a copy is queued.
pub(super) fn order(bench: &Bench<'_>) -> Verdict {
    const STEPS: u32 = 100;
    for (index, backing) in [(0, Backing::DeviceMalloc), (1, Backing::ForkShm)] {
        let (stream, relay) = (bench.chip.stream(index)?, bench.allocate(backing, 1)?);
        let scratch = bench.chip.device_malloc::<u32>(1024)?;
        let history = bench.chip.device_malloc(STEPS as usize)?;
        bench.in_one_go(&stream, || {
            (0..STEPS as usize).try_for_each(|step| {
                stream.fill(&scratch, step as u32 + 1)?;
                stream.copy(&scratch.slice(1023..)?, &relay)?;
                stream.copy(&relay, &history.slice(step..=step)?).map(drop)
            })
        })?;
        holds("after fills and copies in turn", &history, &Vec::from_iter(1..=STEPS))?;
    }
    Ok(())
}

/// Data goes from stream to stream, in the order that the runtime infers.
pub(super) fn dependencies(bench: &Bench<'_>) -> Verdict {
    let streams = [bench.chip.stream(1)?, bench.chip.stream(2)?, bench.chip.stream(0)?];
    let (bytes, other) = (pattern(1 << 20, 1), bench.chip.device_malloc::<u8>(64)?);
    let mut hops = vec![bench.holding(Backing::ForkShm, &bytes)?];
    for _ in 0..6 {
        hops.push(bench.chip.device_malloc(bytes.len())?);
    }
    bench.in_one_go(&streams[0], || {
        hops.windows(2).zip(streams.iter().cycle()).try_for_each(|(hop, stream)| {
            stream.copy(&hop[0], &hop[1])?;
            stream.fill(&other, 1).map(drop)
        })?;
        // It must wait for the copy that reads this.
        streams[2].fill(&hops[1], 0)
    })?;
    holds("after copies on three streams", &hops[6], &bytes)
}

pub(super) fn independence(bench: &Bench<'_>) -> Verdict {
    hold_either_copy(bench, |len| bench.runtime.fork_shm(len))
}

pub(super) fn peer_copies(bench: &Bench<'_>) -> Verdict {
    let grant = [(bench.chip.index(), Grant::ReadWrite)];
    // The capability is the chip's as much as the peer's.
    bench.chip.vmm_window::<u8>(1, &[])?;
    hold_either_copy(bench, |len| Ok(Buffer::clone(&*bench.peer.vmm_window(len, &grant)?)))
}

/// One copy goes to the chip from memory `elsewhere`, and one the other way.
fn hold_either_copy(
    bench: &Bench<'_>,
    elsewhere: impl Fn(usize) -> crate::Result<Buffer<u8>>,
) -> Verdict {
    const LEN: usize = 100_003;
    let streams = [bench.chip.stream(1)?, bench.chip.stream(2)?];
    for (held, free) in [(0, 1), (1, 0)] {
        let sources = [elsewhere(LEN)?, bench.chip.device_malloc(LEN)?];
        let destinations = [bench.chip.device_malloc(LEN)?, elsewhere(LEN)?];
        let contents = [pattern(LEN, 1), pattern(LEN, 2)];
        sources.iter().zip(&contents).try_for_each(|(source, bytes)| source.upload(bytes))?;
        let copy = |index: usize| streams[index].copy(&sources[index], &destinations[index]);
        let overtaken = bench.in_one_go(&streams[held], || {
            let waiting = copy(held)?;
            copy(free)?.wait().map(|()| !waiting.is_finished())
        })?;
        ensure!(overtaken, "a copy ran although its stream waited for a signal");
        holds("after the copy that was free", &destinations[free], &contents[free])?;
        holds("after the copy that was held", &destinations[held], &contents[held])?;
    }
    Ok(())
}

pub(super) fn signals(bench: &Bench<'_>) -> Verdict {
    let (waiter, writer) = (bench.chip.stream(1)?, bench.peer.stream(2)?);
    let (signal, buffer) = (bench.runtime.signal()?, bench.peer.device_malloc::<u8>(LARGE)?);
    let wait = waiter.wait_value(&signal, 2)?;
    writer.write_value(&signal, 1)?.wait()?;
    ensure!(!wait.is_finished(), "a wait for 2 ended at 1");
    let fill = bench.in_one_go(&writer, || {
        let fill = writer.fill(&buffer, 7)?;
        writer.write_value(&signal, 2).map(|_| fill)
    })?;
    wait.wait()?;
    ensure!(fill.is_finished(), "a signal was written before the fill ahead of it had ended");
    holds("after a fill", &buffer.slice(LARGE - 1..)?, &[7])
}
