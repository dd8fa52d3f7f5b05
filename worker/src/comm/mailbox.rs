//! Matching sends with receives, and moving their data through the pipes.
//!
//! A short message is written at once, and a receiver keeps it if it must read past it. A long one
//! is only announced, and follows when its receive is known: so it never holds up another.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use chipfork_backends::Span;
use chipfork_protocol::rules::can_see_as;
use chipfork_protocol::{Code, Error, Result};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::memory::{NOTHING, copy, span_of, span_of_mut};
use super::peers::Peers;
use super::pipes::{Envelope, Frame, Pipes};
use super::staging::Staging;
use super::subset::ranks_in;

const SHORT_BYTES: u64 = 64 << 10;
/// With so much kept for later receives, a rank takes no more, and senders wait.
const MAX_KEPT_BYTES: u64 = 1 << 30;
const KEPT_OVERHEAD_BYTES: u64 = 128;

/// Names a send or receive within its session.
pub(super) type Ticket = u64;

struct Send {
    ticket: Ticket,
    to: usize,
    envelope: Envelope,
    data: Span,
    /// Once it has started.
    number: Option<u64>,
    may_flow: bool,
    moved: u64,
}

/// A message whose start has been read.
#[derive(Clone, Copy)]
struct Arrival {
    from: usize,
    number: u64,
    envelope: Envelope,
    moved: u64,
    needs_accept: bool,
}

impl Arrival {
    fn kept_bytes(&self) -> u64 {
        KEPT_OVERHEAD_BYTES + if self.needs_accept { 0 } else { self.envelope.bytes }
    }
}

struct Receive {
    ticket: Ticket,
    sources: u64,
    /// Its `bytes` are the room that it has.
    wanted: Envelope,
    data: Span,
    arrival: Option<Arrival>,
}

impl Receive {
    #[inline]
    fn takes(&self, Arrival { from, envelope, .. }: &Arrival) -> bool {
        self.arrival.is_none()
            && self.sources >> from & 1 == 1
            && (envelope.context, envelope.tag) == (self.wanted.context, self.wanted.tag)
    }

    /// The ranks from which it still needs a frame.
    #[inline]
    fn awaited(&self) -> u64 {
        self.arrival.map_or(self.sources, |arrival| 1 << arrival.from)
    }
}

/// A finished transfer's sender, and its bytes.
#[derive(Clone, Copy)]
pub(super) struct Finished {
    pub(super) from: usize,
    pub(super) bytes: u64,
}

/// The spans of its transfers stay valid until they are finished, or [`Self::abandon`] is called.
pub(super) struct Mailbox {
    pipes: Pipes,
    sends: VecDeque<Send>,
    receives: VecDeque<Receive>,
    /// Messages that no receive has taken yet.
    kept: VecDeque<(Arrival, Vec<u8>)>,
    kept_bytes: u64,
    pub(super) finished: FxHashMap<Ticket, Finished>,
    /// For each rank, the messages started to it and from it.
    started: SmallVec<[[u64; 2]; 8]>,
    tickets: Ticket,
    /// How many frames have been written or read.
    pub(super) frames: u64,
    /// The sender of a long message that did not fit its receive.
    pub(super) refused: u64,
}

impl Mailbox {
    pub(super) fn new(staging: Staging, ranks: usize) -> Self {
        Self {
            pipes: Pipes::new(staging, ranks),
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            kept: VecDeque::new(),
            kept_bytes: 0,
            finished: FxHashMap::default(),
            started: smallvec::smallvec![[0; 2]; ranks],
            tickets: 0,
            frames: 0,
            refused: 0,
        }
    }

    /// # Safety
    /// See the type.
    pub(super) unsafe fn send(
        &mut self,
        peers: &Peers,
        to: usize,
        envelope: Envelope,
        data: Span,
    ) -> Result<Ticket> {
        self.tickets += 1;
        let (ticket, may_flow) = (self.tickets, data.len <= SHORT_BYTES);
        self.sends.push_back(Send { ticket, to, envelope, data, number: None, may_flow, moved: 0 });
        self.write_sends(peers).map(|()| ticket)
    }

    /// # Safety
    /// See the type.
    pub(super) unsafe fn receive(
        &mut self,
        peers: &Peers,
        sources: u64,
        wanted: Envelope,
        data: Span,
    ) -> Result<Ticket> {
        self.tickets += 1;
        let receive = Receive { ticket: self.tickets, sources, wanted, data, arrival: None };
        let kept = self.kept.iter().position(|(arrival, _)| receive.takes(arrival));
        self.receives.push_back(receive);
        if let Some((arrival, bytes)) = kept.and_then(|index| self.kept.remove(index)) {
            let index = self.receives.len() - 1;
            self.kept_bytes -= arrival.kept_bytes();
            self.pair(peers, index, Arrival { moved: 0, ..arrival })?;
            self.fill(peers, index, span_of(&bytes))?;
            self.finish_if_filled(index);
        }
        self.progress(peers, false).map(|()| self.tickets)
    }

    /// Forgets all unfinished transfers, and never touches their memory again.
    pub(super) fn abandon(&mut self) {
        self.sends.clear();
        self.receives.clear();
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty()
    }

    /// The ranks of which one must act for an unfinished transfer to go on.
    pub(super) fn awaited(&self, ticket: Ticket) -> Option<u64> {
        let receive = self.receives.iter().find(|it| it.ticket == ticket).map(Receive::awaited);
        receive.or_else(|| self.sends.iter().find(|it| it.ticket == ticket).map(|it| 1 << it.to))
    }

    /// The other ranks that have yet to read a frame.
    pub(super) fn readers(&self, peers: &Peers) -> u64 {
        self.pipes.readers(peers)
    }

    /// The oldest message from one of `ranks` that no receive has taken, in words.
    pub(super) fn describe_kept(&self, ranks: u64) -> Option<String> {
        let (Arrival { from, envelope, .. }, _) =
            self.kept.iter().find(|(arrival, _)| ranks >> arrival.from & 1 == 1)?;
        Some(format!("rank {from} has called {}, which nothing has received", sent(envelope)))
    }

    /// Moves all that can move without waiting. Unless it `reads_all`, it leaves frames that no
    /// transfer needs in their pipes, from where they can go straight to their place later.
    #[inline]
    pub(super) fn progress(&mut self, peers: &Peers, reads_all: bool) -> Result<()> {
        for from in ranks_in(if reads_all { peers.all() } else { self.needed() }) {
            for _ in 0..self.pipes.most_frames() {
                if !self.read_frame(peers, from)? || !reads_all && self.needed() >> from & 1 == 0 {
                    break;
                }
            }
        }
        for arrival in self.receives.iter_mut().filter_map(|receive| receive.arrival.as_mut()) {
            let accept = Frame::Accept(arrival.number);
            if arrival.needs_accept
                // SAFETY: it has no data.
                && unsafe { self.pipes.write(peers, arrival.from, accept, NOTHING) }?
            {
                arrival.needs_accept = false;
                self.frames += 1;
            }
        }
        self.write_sends(peers)
    }

    /// The ranks whose frames some transfer needs. Reading a full pipe's opposite also helps two
    /// ranks that both send before they receive.
    #[inline]
    fn needed(&self) -> u64 {
        let (receives, sends) = (self.receives.iter(), self.sends.iter());
        let sets = receives.map(Receive::awaited).chain(sends.map(|send| 1 << send.to));
        sets.fold(0, |all, more| all | more)
    }

    #[inline]
    fn write_sends(&mut self, peers: &Peers) -> Result<()> {
        // No message may start before an earlier one to the same rank.
        let (mut full, mut index) = (0u64, 0);
        while let Some(send) = self.sends.get_mut(index) {
            let is_sent = |send: &Send| send.number.is_some() && send.moved == send.data.len;
            while full >> send.to & 1 == 0
                && !is_sent(send)
                && (send.may_flow || send.number.is_none())
            {
                let len = if send.may_flow { self.pipes.frame_bytes() } else { 0 };
                let data = send.data.clip(send.moved, len);
                let frame = send.number.map_or(Frame::Start(send.envelope), Frame::Data);
                // SAFETY: see the type.
                if !unsafe { self.pipes.write(peers, send.to, frame, data) }? {
                    full |= 1 << send.to;
                    break;
                }
                if send.number.is_none() {
                    send.number = Some(self.started[send.to][0]);
                    self.started[send.to][0] += 1;
                }
                send.moved += data.len;
                self.frames += 1;
            }
            if is_sent(send) {
                self.finished.insert(send.ticket, Finished { from: peers.rank, bytes: send.moved });
                self.sends.remove(index);
            } else {
                index += 1;
            }
        }
        Ok(())
    }

    /// Returns whether there was one.
    #[inline]
    fn read_frame(&mut self, peers: &Peers, from: usize) -> Result<bool> {
        let Some((frame, data)) = self.pipes.peek(peers, from)? else { return Ok(false) };
        let (number, mut receive) = match frame {
            Frame::Start(envelope) => {
                let (number, needs_accept) = (self.started[from][1], envelope.bytes > SHORT_BYTES);
                let arrival = Arrival { from, number, envelope, moved: 0, needs_accept };
                let receive = self.receives.iter().position(|receive| receive.takes(&arrival));
                match receive {
                    Some(index) => self.pair(peers, index, arrival)?,
                    None if self.kept_bytes > MAX_KEPT_BYTES => return Ok(false),
                    None => {
                        self.kept_bytes += arrival.kept_bytes();
                        self.kept.push_back((arrival, Vec::new()));
                    }
                }
                self.started[from][1] += 1;
                (Some(number), receive)
            }
            Frame::Data(number) => (Some(number), None),
            Frame::Accept(number) => {
                let is_meant = |send: &&mut Send| (send.to, send.number) == (from, Some(number));
                self.sends.iter_mut().find(is_meant).ok_or_else(malformed)?.may_flow = true;
                (None, None)
            }
        };
        if let Some(number) = number {
            let is_meant = |arrival: &Arrival| (arrival.from, arrival.number) == (from, number);
            receive = receive.or_else(|| {
                self.receives.iter().position(|it| it.arrival.as_ref().is_some_and(is_meant))
            });
            match receive {
                Some(index) => self.fill(peers, index, data)?,
                None => {
                    let kept = self.kept.iter_mut().rev().find(|(arrival, _)| is_meant(arrival));
                    keep(peers, &mut kept.ok_or_else(malformed)?.1, data)?;
                }
            }
        }
        if !self.pipes.pop(peers, from, data) {
            self.kept.retain(|(arrival, _)| arrival.from != from);
            return Ok(false);
        }
        self.frames += 1;
        receive.into_iter().for_each(|index| self.finish_if_filled(index));
        Ok(true)
    }

    #[inline]
    fn pair(&mut self, peers: &Peers, index: usize, arrival: Arrival) -> Result<()> {
        let (wanted, got) = (self.receives[index].wanted, arrival.envelope);
        if got.bytes <= wanted.bytes
            && can_see_as(got.element, wanted.element)
            && (got.element == wanted.element || got.bytes.is_multiple_of(wanted.element.size()))
        {
            self.receives[index].arrival = Some(arrival);
            return Ok(());
        }
        self.refused = u64::from(arrival.needs_accept) << arrival.from;
        let message = format!(
            "the ranks disagree: {} called {}, but {} called recv of {}",
            peers.names(1 << arrival.from),
            sent(&got),
            peers.names(1 << peers.rank),
            contents(&wanted),
        );
        Err(Error::new(Code::InvalidProgram, message))
    }

    /// Appends `data` to what a paired receive has got.
    #[inline]
    fn fill(&mut self, peers: &Peers, index: usize, data: Span) -> Result<()> {
        let receive = &mut self.receives[index];
        let arrival =
            receive.arrival.as_mut().filter(|it| data.len <= it.envelope.bytes - it.moved);
        let arrival = arrival.ok_or_else(malformed)?;
        // SAFETY: see the type.
        unsafe { copy(peers.worker, data, receive.data.part(arrival.moved, data.len)) }?;
        arrival.moved += data.len;
        Ok(())
    }

    #[inline]
    fn finish_if_filled(&mut self, index: usize) {
        let Receive { ticket, arrival, .. } = self.receives[index];
        if let Some(Arrival { from, moved, .. }) =
            arrival.filter(|it| it.moved == it.envelope.bytes)
        {
            self.finished.insert(ticket, Finished { from, bytes: moved });
            self.receives.remove(index);
        }
    }
}

/// Appends `data`, which lies in a pipe, to a short message that is kept.
fn keep(peers: &Peers, bytes: &mut Vec<u8>, data: Span) -> Result<()> {
    let start = bytes.len();
    if start as u64 + data.len > SHORT_BYTES {
        return Err(malformed());
    }
    bytes.resize(start + data.len as usize, 0);
    // SAFETY: the bytes are ours.
    unsafe { copy(peers.worker, data, span_of_mut(&mut bytes[start..])) }
}

pub(super) fn contents(Envelope { tag, element, bytes, .. }: &Envelope) -> String {
    format!("{} × {element} with tag {tag}", bytes / element.size())
}

fn sent(envelope: &Envelope) -> String {
    format!("send of {}", contents(envelope))
}

#[cold]
fn malformed() -> Error {
    Error::malformed("message")
}
