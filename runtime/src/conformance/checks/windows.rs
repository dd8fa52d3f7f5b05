//! Windows: growth, grants and handles.
#![allow(unsafe_code)]

use crate::conformance::bench::{Bench, Verdict, ended, holds, pattern, refused};
use crate::{Code, Grant, Result, Window};

const LEN: usize = 10_007;

/// A window that holds `bytes`, with this grant for the peer, unless that is the chip itself.
pub(super) fn shared(
    bench: &Bench<'_>,
    capacity: usize,
    bytes: &[u8],
    grant: Grant,
) -> Result<Window<u8>> {
    let peer = (bench.peer.index() != bench.chip.index()).then_some((bench.peer.index(), grant));
    let mut window = bench.chip.reserve_window(capacity, peer.as_slice())?;
    window.grow(bytes.len())?;
    window.upload(bytes).map(|()| window)
}

/// The peer, unless it has no windows.
pub(super) fn reader<'a>(bench: &Bench<'a>) -> &'a crate::Chip {
    if bench.peer.info().capabilities.windows { bench.peer } else { bench.chip }
}

pub(super) fn growth(bench: &Bench<'_>) -> Verdict {
    let granule = bench.chip.info().window_granularity as usize;
    let (mut expected, capacity) = (pattern(100, 1), granule.saturating_mul(4).max(LEN));
    let mut window = shared(bench, capacity, &expected, Grant::Read)?;
    // Chunks of one, two and one granules: a driver may take one chunk's length for another's.
    for (seed, len) in (2..).zip([101, 2 * granule + 102, 3 * granule + 103]) {
        window.grow(len)?;
        expected.resize(len, 0);
        holds("after growth", &window, &expected)?;
        // One write spans all chunks.
        expected = pattern(len, seed);
        bench.chip.copy(&bench.runtime.fork_shm_from(&expected)?, &window)?.wait()?;
        holds("read from a grown window", &bench.read_by(reader(bench), &window)?, &expected)?;
    }
    refused("growth past the capacity", window.grow(capacity + 1), Code::OutOfBounds).map(drop)
}

pub(super) fn grants(bench: &Bench<'_>) -> Verdict {
    let mut expected = pattern(LEN, 1);
    let window = shared(bench, LEN, &expected, Grant::Read)?;
    holds("read by a peer", &bench.read_by(bench.peer, &window)?, &expected)?;
    refused("a reader's fill", ended(bench.peer.fill(&window, 0)), Code::AccessDenied)?;
    window.mark_valid()?;
    holds("after a reader's fill", &window, &expected)?;

    window.set_grant(bench.peer.index(), Some(Grant::ReadWrite))?;
    bench.peer.fill(&window.slice(3..5000)?, 9)?.wait()?;
    expected[3..5000].fill(9);
    holds("after a peer's fill", &window, &expected)?;
    bench.chip.fill(&window.slice(1..77)?, 8)?.wait()?;
    expected[1..77].fill(8);
    holds("read by a peer after the owner's fill", &bench.read_by(bench.peer, &window)?, &expected)
}

pub(super) fn revocation(bench: &Bench<'_>) -> Verdict {
    let (peer, expected) = (bench.peer, [5; LEN]);
    let window = shared(bench, LEN, &pattern(LEN, 1), Grant::ReadWrite)?;
    peer.fill(&window, 5)?.wait()?;
    window.set_grant(peer.index(), Some(Grant::Read))?;
    holds("read by a former writer", &bench.read_by(peer, &window)?, &expected)?;
    refused("a former writer's fill", ended(peer.fill(&window, 0)), Code::AccessDenied)?;
    window.mark_valid()?;

    window.set_grant(peer.index(), None)?;
    let code = Code::UnsupportedEndpointRelation;
    refused("a read after revocation", bench.read_by(peer, &window), code)?;
    holds("after revocation", &window, &expected)?;
    window.set_grant(peer.index(), Some(Grant::Read))?;
    holds("read with a new grant", &bench.read_by(peer, &window)?, &expected)
}

pub(super) fn export(bench: &Bench<'_>) -> Verdict {
    let mut expected = pattern(LEN, 1);
    let window = shared(bench, LEN, &expected, Grant::Read)?;
    // SAFETY: the handle is the window's own, and each task on either ends before the next begins.
    let imported = unsafe { reader(bench).import_window::<u8>(&window.export()?, &[]) }?;
    holds("after an import", &imported, &expected)?;
    reader(bench).fill(&imported.slice(7..99)?, 3)?.wait()?;
    expected[7..99].fill(3);
    holds("after a fill of its import", &window, &expected)?;
    drop(window);
    bench.runtime.sync()?;
    holds("after the exported window was freed", &imported, &expected)
}
