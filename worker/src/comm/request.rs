//! Sends and receives in progress.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use chipfork_backends::Span;
use chipfork_protocol::{Code, ElementType, Error, Result};

use super::background;
use super::mailbox::{Finished, Ticket, contents};
use super::memory::{await_stream, count};
use super::pipes::Envelope;
use super::session::{Session, State};
use super::subset::{ALL_RANKS, Subset, Team};
use super::waiting::{Need, Timer, Wait};

/// What a finished send or receive moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The sender's rank in the communicator.
    pub source: usize,
    /// The number of elements.
    pub count: usize,
}

/// With the other end's index in the communicator.
#[derive(Clone, Copy, Debug)]
pub(super) enum Direction {
    To(usize),
    From(Option<usize>),
}

pub(super) struct Transfer {
    session: Arc<Session>,
    subset: Option<Arc<Subset>>,
    direction: Direction,
    envelope: Envelope,
    ticket: Ticket,
}

fn team_of<'a>(subset: Option<&'a Subset>, session: &Session) -> Result<Team<'a>> {
    subset.unwrap_or(&ALL_RANKS).team(session.peers.rank, session.peers.len())
}

impl Transfer {
    /// Starts it.
    ///
    /// # Safety
    /// `data` must stay valid until it is finished, or the session is over.
    #[inline]
    pub(super) unsafe fn start(
        (session, subset): (Arc<Session>, Option<Arc<Subset>>),
        direction: Direction,
        (data, element): (Span, ElementType),
        tag: u32,
    ) -> Result<Self> {
        let team = team_of(subset.as_deref(), &session)?;
        count(data, element)?;
        let envelope = Envelope { context: team.context, tag, element, bytes: data.len };
        let ranks = match direction {
            Direction::From(None) => team.set,
            Direction::To(index) | Direction::From(Some(index)) => {
                1 << team.rank_at(team.check_index(index)?)
            }
        };
        session.check_own()?;
        await_stream(session.peers.worker, data)?;
        // SAFETY: the caller's promise.
        let ticket = session.with_mailbox(&mut session.lock(), |mailbox, peers| unsafe {
            match direction {
                Direction::To(index) => mailbox.send(peers, team.rank_at(index), envelope, data),
                Direction::From(_) => mailbox.receive(peers, ranks, envelope, data),
            }
        })?;
        Ok(Self { session, subset, direction, envelope, ticket })
    }

    fn describe(&self) -> String {
        let Ok(team) = team_of(self.subset.as_deref(), &self.session) else { return String::new() };
        let contents = contents(&self.envelope);
        match self.direction {
            Direction::To(index) => format!("send of {contents} to rank {index}{team}"),
            Direction::From(Some(index)) => format!("recv of {contents} from rank {index}{team}"),
            Direction::From(None) => format!("recv of {contents} from any rank{team}"),
        }
    }

    #[inline]
    fn received(&self, Finished { from, bytes }: Finished) -> Result<Received> {
        let source = team_of(self.subset.as_deref(), &self.session)?.index_of(from);
        Ok(Received { source, count: (bytes / self.envelope.element.size()) as usize })
    }

    /// What it moved. That is forgotten if this `is_last` to ask.
    #[inline]
    fn finished(&self, state: &mut State, is_last: bool) -> Option<Finished> {
        let all = &mut state.mailbox.finished;
        if is_last { all.remove(&self.ticket) } else { all.get(&self.ticket).copied() }
    }

    /// After an error, too, its memory is no longer in use.
    #[inline]
    pub(super) fn wait(&self, is_last: bool) -> Result<Received> {
        self.wait_with(is_last, Timer::new(None))
    }

    /// If `timer` expires, the transfer goes on.
    #[inline]
    fn wait_with(&self, is_last: bool, mut timer: Timer) -> Result<Received> {
        let session = &*self.session;
        let mut state = session.lock();
        if let Some(finished) = self.finished(&mut state, is_last) {
            return self.received(finished);
        }
        state.movers += 1;
        let (mut frames, mut finished) = (state.mailbox.frames, None);
        drop(state);
        let (mut is_mover, mut has_more) = (true, false);
        let wait = Wait { session, need: Need::Any, describe: &|| self.describe() };
        // Each frame begins a new wait, so a long transfer never counts as a long wait.
        let result = loop {
            let waited = wait.until(|| {
                let mut state = session.lock();
                // An error ends the session, and so this wait.
                let _ = session.with_mailbox(&mut state, |it, peers| it.progress(peers, false));
                finished = self.finished(&mut state, is_last);
                if finished.is_some() {
                    state.movers -= 1;
                    (is_mover, has_more) = (false, !state.mailbox.is_idle());
                    return None;
                }
                let has_moved = std::mem::replace(&mut frames, state.mailbox.frames) != frames;
                (!has_moved && !timer.has_expired())
                    .then(|| state.mailbox.awaited(self.ticket).unwrap_or(0))
            });
            if let Some(result) = waited.map(|()| finished).transpose() {
                break result;
            }
            if timer.has_expired() {
                has_more = true;
                break Err(timer.error(&self.describe()));
            }
        };
        if is_mover {
            session.lock().movers -= 1;
        }
        if has_more {
            background::take_over(&self.session)?;
        }
        self.received(result?)
    }

    fn test(&self) -> Result<Option<Received>> {
        let (session, mut finished) = (&*self.session, None);
        Wait { session, need: Need::Any, describe: &|| self.describe() }.poll(&mut || {
            let mut state = session.lock();
            finished = self.finished(&mut state, false);
            finished.is_none().then(|| state.mailbox.awaited(self.ticket).unwrap_or(0))
        })?;
        finished.map(|finished| self.received(finished)).transpose()
    }
}

/// A send or receive in progress, which holds a `B` until it is over.
///
/// It goes on by itself, also if this is dropped; the `B` is then dropped some time after it is over.
/// The end of its task ends it.
#[must_use = "only waiting tells whether the transfer has succeeded"]
pub struct Request<B: Send + 'static = ()> {
    transfer: Transfer,
    owner: Option<B>,
}

impl<B: Send + 'static> Request<B> {
    pub(super) fn new(transfer: Transfer, owner: B) -> Result<Self> {
        let request = Self { transfer, owner: Some(owner) };
        let session = &request.transfer.session;
        let mut state = session.lock();
        let State { orphans, mailbox, .. } = &mut *state;
        let is_over = |(ticket, _): &mut (Ticket, _)| mailbox.finished.remove(ticket).is_some();
        let (released, is_idle) =
            (orphans.extract_if(.., is_over).collect::<Vec<_>>(), mailbox.is_idle());
        drop(state);
        // An owner's destructor is the application's code.
        drop(released);
        if !is_idle {
            background::take_over(session)?;
        }
        Ok(request)
    }

    /// Waits until it is over. It can be called again, from any thread, also after the task.
    ///
    /// # Errors
    /// As [`Communicator`](super::Communicator) says; `INVALID_PROGRAM` if its task ended first.
    pub fn wait(&self) -> Result<Received> {
        self.check_process()?;
        self.transfer.wait(false)
    }

    /// As [`Self::wait`], but `DEADLINE_EXCEEDED` after `timeout`. The transfer then goes on.
    #[doc(hidden)]
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Received> {
        self.check_process()?;
        self.transfer.wait_with(false, Timer::new(Some(timeout)))
    }

    /// As [`Self::wait`], but `None` at once if it is not over.
    ///
    /// # Errors
    /// As [`Self::wait`].
    pub fn test(&self) -> Result<Option<Received>> {
        self.check_process()?;
        self.transfer.test()
    }

    /// Waits, and gives back what it holds. A receive's vector is not shortened.
    ///
    /// # Errors
    /// As [`Self::wait`].
    #[allow(clippy::missing_panics_doc)]
    pub fn finish(mut self) -> Result<(B, Received)> {
        self.check_process()?;
        let received = self.transfer.wait(true)?;
        Ok((self.owner.take().expect("only this and the drop take it"), received))
    }

    fn check_process(&self) -> Result<()> {
        if self.transfer.session.peers.worker.fork_guard.is_original() {
            return Ok(());
        }
        let message = "a request works only in its worker, not in a fork of it";
        Err(Error::new(Code::InvalidProgram, message))
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        if self.owner.is_none() || self.check_process().is_err() {
            return;
        }
        let mut state = self.transfer.session.lock();
        if self.transfer.finished(&mut state, true).is_none() && state.check().is_ok() {
            state.orphans.push((self.transfer.ticket, Box::new(self.owner.take())));
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Request").field(&self.transfer.describe()).finish()
    }
}
