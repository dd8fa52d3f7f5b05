//! What a worker's death costs, and what it must not.

use super::windows::{reader, shared};
use crate::conformance::bench::{Bench, Verdict, ended, ensure, holds, pattern, refused};
use crate::{Backing, Code, Grant};

const LEN: usize = 70_001;

pub(super) fn replacement(bench: &Bench<'_>) -> Verdict {
    let (chip, bytes) = (bench.chip, pattern(LEN, 1));
    let (pid, memory) = (chip.pid()?, chip.memory()?);
    let private = bench.holding(Backing::DeviceMalloc, &bytes)?;
    let on_host = [bench.allocate(Backing::ForkShm, LEN)?, bench.allocate(Backing::PosixShm, LEN)?];
    on_host.iter().try_for_each(|buffer| ended(chip.copy(&private, buffer)))?;
    let queued = chip.stream(1)?.wait_value(&bench.runtime.signal()?, 1)?;

    bench.kill()?;
    refused("a task of the dead worker", queued.wait(), Code::WorkerDied)?;
    ensure!(chip.pid()? != pid, "the worker is still process {pid}");
    refused("a download of its memory", private.to_vec(), Code::BackingLost)?;
    refused("a fill of its memory", ended(chip.fill(&private, 0)), Code::BackingLost)?;
    let now = chip.memory()?;
    ensure!(now == memory, "the replacement has {now:?}, not {memory:?}");
    on_host.iter().try_for_each(|buffer| {
        let fresh = chip.device_malloc(LEN)?;
        chip.copy(buffer, &fresh)?.wait()?;
        holds(format_args!("copied from {} by the replacement", buffer.backing()), &fresh, &bytes)
    })
}

pub(super) fn other_chip(bench: &Bench<'_>) -> Verdict {
    let (peer, bytes) = (bench.peer, pattern(LEN, 1));
    let (source, kept) = (bench.runtime.fork_shm_from(&bytes)?, peer.device_malloc(LEN)?);
    let copy = peer.copy(&source, &kept)?;
    bench.kill()?;
    copy.wait()?;
    holds("after another chip's death", &kept, &bytes)
}

/// Nobody else has the window mapped when its owner dies.
pub(super) fn windows(bench: &Bench<'_>) -> Verdict {
    let mut expected = pattern(LEN, 1);
    let window = shared(bench, LEN, &expected, Grant::Read)?;
    bench.kill()?;
    holds("read after its owner's death", &bench.read_by(reader(bench), &window)?, &expected)?;
    bench.chip.fill(&window.slice(5..500)?, 4)?.wait()?;
    expected[5..500].fill(4);
    holds("read after the replacement's fill", &bench.read_by(reader(bench), &window)?, &expected)
}
