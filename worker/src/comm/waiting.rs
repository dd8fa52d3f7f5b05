//! The communicator's one way to wait. A short wait only looks at what it waits for. A long one also
//! reads all pipes, reports itself, and ends if it never could.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use chipfork_protocol::{Code, Error, Poller, Result};
use chipfork_shm::Doorbell;

use super::deadlock::Detector;
use super::peers::Presence;
use super::session::{FIRST_PAUSE, Session, Waiter, next_pause};
use super::threads;

const PAUSE_IN_A_CYCLE: Duration = Duration::from_millis(60);

thread_local! {
    pub(super) static IS_KERNEL_THREAD: Cell<bool> = const { Cell::new(false) };
}
/// Whether any other thread of this worker has ever made a call.
pub(super) static HAS_OTHER_CALLERS: AtomicBool = AtomicBool::new(false);

/// What a wait needs of the ranks that it misses.
#[derive(Clone, Copy)]
pub(super) enum Need {
    /// All must come, to a call of these ranks.
    All(u64),
    /// Any one must.
    Any,
}

/// Tells when a wait has lasted too long. A sleeping waiter asks at least twice a second.
pub(super) struct Timer {
    timeout: Option<Duration>,
    began: Option<Instant>,
}

impl Timer {
    #[inline]
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, began: None }
    }

    /// The first call starts it.
    #[inline]
    pub(super) fn has_expired(&mut self) -> bool {
        self.timeout.is_some_and(|it| self.began.get_or_insert_with(Instant::now).elapsed() >= it)
    }

    #[cold]
    pub(super) fn error(&self, wait: &str) -> Error {
        timed_out(format!("the timeout of {:?} passed in {wait}", self.timeout.unwrap_or_default()))
    }
}

/// Its subject tells it from the error of a task that must stop.
#[cold]
pub(super) fn timed_out(message: String) -> Error {
    Error::new(Code::DeadlineExceeded, message).with(|it| it.subject = Some("timeout".into()))
}

pub(super) struct Wait<'a> {
    pub(super) session: &'a Session,
    pub(super) need: Need,
    pub(super) describe: &'a dyn Fn() -> String,
}

impl Wait<'_> {
    /// Waits until `missing` gives `None` in place of a set of ranks. It is not called after that.
    #[inline]
    pub(super) fn until(&self, mut missing: impl FnMut() -> Option<u64>) -> Result<()> {
        let (bell, mut is_done) = (self.session.peers.own().bell(), false);
        let mut look = || {
            is_done = is_done || missing().is_none();
            is_done || self.session.is_over()
        };
        if !look() {
            let deadline = Some(Instant::now() + FIRST_PAUSE);
            self.session.peers.worker.wait_until(bell, 1, deadline, look);
        }
        if is_done { Ok(()) } else { self.sleep_on(bell, 0, &mut missing) }
    }

    /// As [`Self::until`], for a wait that is long already, and whose end rings `bell`.
    #[cold]
    pub(super) fn sleep_on(
        &self,
        bell: &Doorbell,
        target: u64,
        missing: &mut dyn FnMut() -> Option<u64>,
    ) -> Result<()> {
        let (session, thread) = (self.session, threads::current());
        let (mut pause, mut detector, mut outcome) = (FIRST_PAUSE, Detector::default(), None);
        let (plane, poller) =
            (&session.peers.worker.plane, Poller::InTask(session.peers.worker.number()));
        let result = loop {
            plane.poll_then_sleep(
                poller,
                (bell, target),
                Some(Instant::now() + pause),
                &mut || {
                    if outcome.is_none() {
                        outcome = self.look(thread, missing).transpose();
                    }
                    outcome.is_some()
                },
            );
            if let Some(result) = outcome.take() {
                break result;
            }
            session.peers.wake_barrier_waiters();
            let is_only_caller = matches!(self.need, Need::All(_))
                && IS_KERNEL_THREAD.get()
                && !HAS_OTHER_CALLERS.load(Ordering::Relaxed);
            pause = match detector.check(session, is_only_caller) {
                Ok(true) => next_pause(pause).min(PAUSE_IN_A_CYCLE),
                Ok(false) => next_pause(pause),
                Err(error) => break Err(error),
            };
        };
        let mut state = session.lock();
        if let Some(index) = state.waiters.iter().position(|it| it.thread == thread) {
            state.waiters.remove(index);
            session.report(&state);
        }
        result
    }

    fn look(&self, thread: i32, missing: &mut dyn FnMut() -> Option<u64>) -> Result<Option<()>> {
        let session = self.session;
        let looked_after = session.peers.version();
        let Some(missing) = self.poll(missing)? else { return Ok(Some(())) };
        let mut state = session.lock();
        state.check()?;
        let mut call = (self.describe)();
        if let Some(kept) = state.mailbox.describe_kept(missing) {
            call = format!("{call} ({kept})");
        }
        let waiter = Waiter { thread, call, missing, looked_after };
        let is_news = match state.waiters.iter_mut().find(|it| it.thread == thread) {
            Some(known) => {
                let known_before = std::mem::replace(known, waiter);
                (&known_before.call, known_before.missing) != (&known.call, missing)
            }
            None => {
                state.waiters.push(waiter);
                true
            }
        };
        if is_news {
            session.report(&state);
        }
        Ok(None)
    }

    /// Calls `missing` once, and fails if those ranks will never come.
    pub(super) fn poll(&self, missing: &mut dyn FnMut() -> Option<u64>) -> Result<Option<u64>> {
        let (session, peers) = (self.session, &self.session.peers);
        // First, so that the look below sees all that these ranks have published.
        let returned = peers.others_with(Presence::Returned);
        let read = session.with_mailbox(&mut session.lock(), |it, peers| it.progress(peers, true));
        let Some(missing) = missing() else { return Ok(None) };
        read?;
        session.check()?;
        let (absent, others) = (missing & returned, peers.others(missing));
        let audience = match self.need {
            Need::All(ranks) if absent != 0 => ranks & !missing,
            Need::Any if absent != 0 && absent == others => 0,
            _ => return Ok(Some(missing)),
        };
        let (who, call) = (peers.names(1 << peers.rank), (self.describe)());
        let absent_names = peers.names(absent);
        let mut text = format!("{absent_names} returned without a call to match {who}'s {call}");
        if let Some(kept) = session.lock().mailbox.describe_kept(absent) {
            text = format!("{text}; {kept}");
        }
        Err(session.fail(Error::new(Code::InvalidProgram, text), audience))
    }
}
