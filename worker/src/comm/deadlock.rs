//! Finding ranks that wait for each other.
//!
//! The *version* is a number that changes whenever a rank does something that may end a wait. A rank
//! *stalls* at a version if all its waiting threads have looked since it began, and cannot go on.
//! So ranks that all stall at the present version, and wait only for each other, go on only if
//! another of their threads makes a call.

use std::time::{Duration, Instant};

use chipfork_protocol::{Code, Error, Result, Stall};

use super::peers::{Peers, Presence};
use super::session::Session;
use super::subset::{filter, ranks_in};
use super::threads;

/// Other threads must have slept for so long, since one may only be waiting for a lock.
const SLEEP_PATIENCE: Duration = Duration::from_millis(100);
/// After so long in a collective, threads that have never made a call are not expected to.
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);

/// What one waiting thread has seen of a cycle so far.
#[derive(Default)]
pub(super) struct Detector {
    /// The cycle's version, and when it was first seen.
    cycle: Option<(u64, Instant)>,
    sleepers: Option<(Vec<(i32, u64)>, Instant)>,
}

impl Detector {
    /// Fails the session if this rank can never go on. Returns whether it is in a cycle.
    pub(super) fn check(&mut self, session: &Session, is_only_caller: bool) -> Result<bool> {
        let (peers, version) = (&session.peers, session.peers.version());
        if self.cycle.is_some_and(|(seen_at, _)| seen_at != version) {
            *self = Self::default();
        }
        let waiters: Vec<i32> = session.lock().waiters.iter().map(|it| it.thread).collect();
        // One thread speaks for the rank.
        if waiters.first() != Some(&threads::current()) {
            return Ok(cycle_of(peers, version, false) != 0);
        }
        let is_certain = self.cycle.is_some_and(|(_, since)| {
            self.have_others_slept(&waiters)
                || is_only_caller && since.elapsed() > STRANGER_PATIENCE
        });
        if !publish(session, version, &waiters, is_certain) || cycle_of(peers, version, false) == 0
        {
            *self = Self::default();
            return Ok(false);
        }
        self.cycle.get_or_insert_with(|| (version, Instant::now()));
        let ranks = cycle_of(peers, version, true);
        if ranks == 0 {
            return Ok(true);
        }
        let text = describe(peers, ranks);
        // A rank that has found the cycle first has withdrawn its report by now.
        session.check()?;
        if peers.version() != version {
            return Ok(true);
        }
        Err(session.fail(Error::new(Code::InvalidProgram, text), ranks))
    }

    fn have_others_slept(&mut self, waiters: &[i32]) -> bool {
        let (before, now) = (self.sleepers.take(), threads::sleepers(waiters));
        self.sleepers = now.map(|now| match before {
            Some((before, since)) if before == now => (now, since),
            _ => (now, Instant::now()),
        });
        let has_lasted =
            |(all, since): &(Vec<_>, Instant)| all.is_empty() || since.elapsed() > SLEEP_PATIENCE;
        self.sleepers.as_ref().is_some_and(has_lasted)
    }
}

/// Publishes this rank's stall, if `threads` are still its waiters and all stall at `version`.
fn publish(session: &Session, version: u64, threads: &[i32], is_certain: bool) -> bool {
    let state = session.lock();
    let waiters = || state.waiters.iter();
    let stalls = waiters()
        .map(|it| (it.thread, it.looked_after))
        .eq(threads.iter().map(|it| (*it, version)));
    if stalls {
        let awaited = waiters().fold(0, |all, waiter| all | waiter.missing);
        session.peers.own().set_stall(version, Stall { awaited, is_certain });
    }
    stalls
}

/// The ranks that stall, and wait only for each other or for ranks that have returned. None, unless
/// this rank is one of them.
fn cycle_of(peers: &Peers, version: u64, must_be_certain: bool) -> u64 {
    let stall =
        |rank| peers.status(rank).stall(version).filter(|it| it.is_certain || !must_be_certain);
    let stalls: Vec<_> = (0..peers.len()).map(stall).collect();
    let (present, mut cycle) = (!peers.others_with(Presence::Returned), peers.all());
    loop {
        let is_held =
            |rank: usize| stalls[rank].is_some_and(|it| it.awaited & present & !cycle == 0);
        let held = filter(cycle, is_held);
        if held == cycle {
            return if cycle >> peers.rank & 1 == 1 { cycle } else { 0 };
        }
        cycle = held;
    }
}

fn describe(peers: &Peers, ranks: u64) -> String {
    let wait = |rank: usize| {
        let report = peers.status(rank).wait(peers.number(rank))?;
        let missing = filter(peers.all(), |other| report.missing >> peers.chip(other) & 1 == 1);
        let (who, missing) = (peers.names(1 << rank), peers.names(missing));
        Some(format!("{who} waits in {} for {missing}", report.call))
    };
    let waits: Vec<_> = ranks_in(ranks).filter_map(wait).collect();
    format!("the ranks wait for each other: {}", waits.join("; "))
}
