//! Allocation and ownership.

use crate::conformance::bench::{Bench, LARGE, Verdict, ended, ensure, holds, pattern, refused};
use crate::{Backing, Code, Worker};

/// All are alive at once, so that two which overlap spoil each other.
pub(super) fn sizes(bench: &Bench<'_>) -> Verdict {
    let mut buffers = Vec::new();
    for (seed, len) in (0..).zip([0, 1, 3, 63, 64, 65, 4095, 4097, (1 << 20) + 1]) {
        let bytes = pattern(len, seed);
        buffers.push((bench.holding(Backing::DeviceMalloc, &bytes)?, bytes));
    }
    buffers.iter().try_for_each(|(buffer, bytes)| holds("after an upload", buffer, bytes))
}

pub(super) fn zeroed(bench: &Bench<'_>) -> Verdict {
    for backing in bench.backings().filter(|backing| !backing.is_host()) {
        for len in [61, 4096, (256 << 10) + 5] {
            for what in ["a new buffer", "a buffer made after a free", "a buffer made after two"] {
                let buffer = bench.allocate::<u8>(backing, len)?;
                holds(what, &buffer, &vec![0; len])?;
                buffer.upload(&pattern(len, 1))?;
                drop(buffer);
                bench.runtime.sync()?;
            }
        }
    }
    Ok(())
}

pub(super) fn accounting(bench: &Bench<'_>) -> Verdict {
    let before = bench.chip.memory()?;
    for backing in bench.backings().filter(|backing| !backing.is_host()) {
        let buffer = bench.allocate::<u8>(backing, LARGE)?;
        let free = bench.chip.memory()?.free;
        ensure!(
            before.free.checked_sub(free) == Some(LARGE as u64),
            "{LARGE} bytes of {backing} took the free memory from {} to {free}",
            before.free
        );
        let too_much = bench.allocate::<u8>(backing, free as usize + 1);
        refused(format_args!("more {backing} than is free"), too_much, Code::OutOfMemory)?;
        drop(buffer);
        bench.runtime.sync()?;
        let after = bench.chip.memory()?;
        ensure!(after == before, "freeing {backing} left {after:?}, not {before:?}");
    }
    Ok(())
}

pub(super) fn exhaustion(bench: &Bench<'_>) -> Verdict {
    refused("allocating an exbibyte", bench.chip.device_malloc::<u8>(1 << 60), Code::OutOfMemory)?;
    let bytes = pattern(100, 1);
    holds("after a refused allocation", &bench.holding(Backing::DeviceMalloc, &bytes)?, &bytes)
}

pub(super) fn refused_to_a_host(bench: &Bench<'_>) -> Verdict {
    refused_to(bench, bench.runtime.host(0)?)
}

pub(super) fn refused_to_another_chip(bench: &Bench<'_>) -> Verdict {
    refused_to(bench, bench.peer)
}

fn refused_to(bench: &Bench<'_>, stranger: &Worker) -> Verdict {
    let (bytes, id) = (pattern(256, 1), stranger.id());
    for backing in bench.backings().filter(|backing| !backing.is_host()) {
        let buffer = bench.holding(backing, &bytes)?;
        let attempts = [
            ("read", bench.read_by(stranger, &buffer).map(drop)),
            ("fill", ended(stranger.fill(&buffer, 0))),
            ("inject", ended(stranger.inject(&buffer, &[0]))),
        ];
        for (name, result) in attempts {
            let what = format!("a {name} of {backing} by {id}");
            let error = refused(&what, result, Code::UnsupportedEndpointRelation)?;
            ensure!(error.facts().worker == Some(id), "{what} was not refused there: {error}");
        }
        buffer.mark_valid()?;
        holds("after refused writes", &buffer, &bytes)?;
    }
    Ok(())
}
