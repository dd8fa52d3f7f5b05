//! The communicator's state during one group task, one group step of a graph, or the hooks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use chipfork_protocol::{Code, Error, Result, WaitReport};
use chipfork_shm::wait_until;

use super::lanes::Lanes;
use super::mailbox::{Mailbox, Ticket};
use super::peers::Peers;
use super::staging::Staging;
use super::subset::filter;

/// Not all that ends a wait rings its bell, so a waiter looks up: first after this long.
pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(1);
/// The longest that a rank's failure waits for the ranks that disagree with it to read why.
const VERDICT_PATIENCE: Duration = Duration::from_secs(1);

pub(super) fn next_pause(pause: Duration) -> Duration {
    (pause * 4).min(Duration::from_millis(500))
}

/// A thread that has been waiting for a while.
pub(super) struct Waiter {
    pub(super) thread: i32,
    pub(super) call: String,
    pub(super) missing: u64,
    /// The [version](Peers::version) after which it last looked.
    pub(super) looked_after: u64,
}

pub(super) struct State {
    pub(super) lanes: Lanes,
    pub(super) mailbox: Mailbox,
    pub(super) waiters: Vec<Waiter>,
    /// How many threads wait for transfers, and so move all of them.
    pub(super) movers: usize,
    /// What dropped requests hold until their transfers are over.
    pub(super) orphans: Vec<(Ticket, Box<dyn Send>)>,
    /// The first error. All later calls get it, and so does the task.
    error: Option<Error>,
    /// The ranks that should read that error here, before they see this rank fail.
    audience: u64,
    has_ended: bool,
}

impl State {
    /// Whether calls can go on.
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        match &self.error {
            Some(error) => Err(error.clone()),
            None if self.has_ended => Err(Error::new(
                Code::InvalidProgram,
                "the group task ended before this call did; wait for calls before the kernel returns",
            )),
            None => Ok(()),
        }
    }
}

pub(super) struct Session {
    pub(super) peers: Peers,
    pub(super) staging: Staging,
    state: Mutex<State>,
    /// Whether [`State::check`] fails.
    is_over: AtomicBool,
}

impl Session {
    pub(super) fn begin(peers: Peers, staging: Staging) -> Self {
        peers.own().begin(peers.key);
        let state = State {
            lanes: Lanes::default(),
            mailbox: Mailbox::new(staging, peers.len()),
            waiters: Vec::new(),
            movers: 0,
            orphans: Vec::new(),
            error: None,
            audience: 0,
            has_ended: false,
        };
        Self { peers, staging, state: Mutex::new(state), is_over: AtomicBool::new(false) }
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| {
            // The caller that panicked may have freed the memory of its transfer.
            let mut state = poisoned.into_inner();
            self.record(&mut state, Error::new(Code::Poisoned, "a backend panicked in a copy"), 0);
            state
        })
    }

    #[inline]
    pub(super) fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    /// Cheap, unless it fails: whether this rank can go on.
    #[inline]
    pub(super) fn check_own(&self) -> Result<()> {
        if self.is_over() || self.peers.is_flagged() { self.check() } else { Ok(()) }
    }

    /// Whether all ranks can go on.
    pub(super) fn check(&self) -> Result<()> {
        self.lock().check()?;
        self.peers.check().map_err(|error| self.fail(error, 0))
    }

    /// Ends all of this rank's calls, and returns the first error that did so.
    #[cold]
    pub(super) fn fail(&self, error: Error, audience: u64) -> Error {
        self.record(&mut self.lock(), error, audience)
    }

    #[cold]
    fn record(&self, state: &mut State, error: Error, audience: u64) -> Error {
        if let Err(first) = state.check() {
            return first;
        }
        if error.code() == Code::InvalidProgram {
            self.peers.own().set_verdict(self.peers.key, error.message());
            state.audience = self.peers.others(audience);
        }
        state.error = Some(error.clone());
        self.end_calls(state);
        self.peers.wake(self.peers.all());
        error
    }

    fn end_calls(&self, state: &mut State) {
        state.mailbox.abandon();
        self.is_over.store(true, Ordering::Relaxed);
        state.waiters.clear();
        self.peers.own().clear_stall();
        self.peers.own().clear_wait();
    }

    /// Runs `work` on the mailbox, unless the session is over.
    #[inline]
    pub(super) fn with_mailbox<T>(
        &self,
        state: &mut State,
        work: impl FnOnce(&mut Mailbox, &Peers) -> Result<T>,
    ) -> Result<T> {
        state.check()?;
        let frames = state.mailbox.frames;
        let result = work(&mut state.mailbox, &self.peers);
        if state.movers > 0 && state.mailbox.frames != frames {
            self.peers.wake(1 << self.peers.rank);
        }
        result.map_err(|error| {
            let sender = state.mailbox.refused;
            self.record(state, error, sender)
        })
    }

    /// Tells the application and `inspect` where this rank's threads wait.
    pub(super) fn report(&self, state: &State) {
        let (peers, waiters) = (&self.peers, &state.waiters);
        peers.own().clear_stall();
        if waiters.is_empty() {
            return peers.own().clear_wait();
        }
        let calls: Vec<_> = waiters.iter().map(|waiter| &*waiter.call).collect();
        let missing = waiters.iter().fold(0, |all, waiter| all | waiter.missing);
        self.publish_wait(calls.join(" and in "), missing);
    }

    fn publish_wait(&self, call: String, missing: u64) {
        let (peers, missing) = (&self.peers, self.peers.chips(missing));
        peers.own().set_wait(peers.number(peers.rank), &WaitReport { call, missing });
    }

    /// Ends every call and transfer, and returns the session's error. Afterwards no thread touches
    /// a caller's memory, or this chip's staging memory.
    pub(super) fn end(&self, has_succeeded: bool) -> Result<()> {
        let (peers, bell) = (&self.peers, self.peers.own().bell());
        let (error, audience, _orphans) = {
            let mut state = self.lock();
            state.has_ended = true;
            self.end_calls(&mut state);
            (state.error.clone(), state.audience, std::mem::take(&mut state.orphans))
        };
        bell.ring(1);
        wait_until(bell, 1, None, || self.lock().lanes.await_idle());
        if let Some(error) = error {
            let has_heard = || filter(audience, |rank| !peers.is_done(rank)) == 0;
            wait_until(bell, 0, Some(Instant::now() + VERDICT_PATIENCE), has_heard);
            return Err(error);
        }
        // The peers of a rank that fails must learn that from its timeline, as the application does.
        if has_succeeded && peers.check_stop().is_ok() {
            peers.own().set_returned(peers.key);
            peers.wake_long_waits(peers.others(peers.all()));
            self.await_readers();
        }
        Ok(())
    }

    /// Keeps the next task from overwriting what a peer has yet to read.
    fn await_readers(&self) {
        let peers = &self.peers;
        let readers = || {
            let state = self.lock();
            let unread = state.lanes.readers(peers, self.staging) | state.mailbox.readers(peers);
            filter(unread, |rank| !peers.is_done(rank))
        };
        let is_read = || readers() == 0 || peers.check_stop().is_err();
        let mut pause = FIRST_PAUSE;
        while !is_read()
            && !peers.worker.wait_until(
                peers.own().bell(),
                0,
                Some(Instant::now() + pause),
                is_read,
            )
        {
            self.publish_wait("the delivery of what it has sent".into(), readers());
            peers.wake_barrier_waiters();
            pause = next_pause(pause);
        }
        peers.own().clear_wait();
    }
}
