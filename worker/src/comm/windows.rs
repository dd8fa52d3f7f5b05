//! Slots in the chips' own memory, through which long collectives pass device memory.
//!
//! Each chip has one window of two slots, which it alone writes. The supervisor keeps the window
//! for the chip's place, so a peer's mapping stays right when the worker is replaced. The steps are
//! still those of an [`Exchange`], whose own slots then carry nothing.
#![allow(unsafe_code)]

use std::sync::{Mutex, MutexGuard};

use chipfork_backends::{Span, WindowMemory};
use chipfork_protocol::{BufferId, Chunk, Code, Grant, Result};
use smallvec::SmallVec;

use super::exchange::Exchange;
use super::memory::{copy, finish_queue, on_queue, span_of, span_of_mut};
use crate::state::Worker;

/// Enough that waiting for the queue is a small part of a step.
pub(super) const SLOT_BYTES: u64 = 16 << 20;
/// Shorter parts take one step through the host, and so cost the chip no memory.
const LEAST_BYTES: u64 = 64 << 10;

/// One collective has them at a time. Any other goes through the host meanwhile.
static WINDOWS: Mutex<Windows> = Mutex::new(Windows(Vec::new()));

/// By chip.
struct Windows(Vec<Window>);

enum Window {
    Untried,
    Mapped(Box<dyn WindowMemory>),
    /// There was no room for it, which may change.
    Postponed,
    Refused,
}

/// What the supervisor keeps the window of `chip` under. No buffer has so high a slot.
fn name(chip: usize) -> BufferId {
    BufferId { generation: 0, runtime: 0, slot: u32::MAX - chip as u32 }
}

/// This worker's own window is made unless a predecessor has done that.
fn map(worker: &Worker, chip: usize) -> Result<Box<dyn WindowMemory>> {
    let (own, is_own) = (worker.chip()?, chip == worker.info.rank);
    let (chunk, fd) = match worker.link.fetch(name(chip), 0) {
        Err(error) if is_own && error.code() == Code::BackingLost => {
            let len = (2 * SLOT_BYTES).next_multiple_of(own.info.window_granularity);
            let (chunk, fd) = (Chunk { offset: 0, len }, own.device.create_chunk(len)?);
            worker.link.hold(name(chip), chunk, &fd).map(|()| (chunk, fd))
        }
        other => other,
    }?;
    let mut memory = own.device.reserve_window(chunk.len)?;
    // SAFETY: it is the first chunk, and fills the reservation.
    unsafe { memory.map(0, chunk.len, fd, if is_own { Grant::ReadWrite } else { Grant::Read }) }?;
    Ok(memory)
}

impl Windows {
    /// Both slots of `chip`, unless they cannot be mapped.
    fn slots(&mut self, worker: &Worker, chip: usize) -> Option<Span> {
        self.0.resize_with(self.0.len().max(chip + 1), || Window::Untried);
        let window = &mut self.0[chip];
        if matches!(window, Window::Untried | Window::Postponed) {
            // A thread must have a queue before it uses the chip.
            *window = match on_queue(worker, |_| map(worker, chip)) {
                Ok(memory) => Window::Mapped(memory),
                Err(error) => {
                    if matches!(window, Window::Untried) {
                        tracing::warn!("collectives with chip {chip} go through the host: {error}");
                    }
                    let may_pass = error.code() == Code::OutOfMemory;
                    if may_pass { Window::Postponed } else { Window::Refused }
                }
            };
        }
        let Window::Mapped(memory) = window else { return None };
        Some(Span::new(memory.region(), 2 * SLOT_BYTES))
    }
}

/// Takes a step, and returns whether every rank said yes.
fn vote(exchange: &mut Exchange<'_>, is_yes: bool) -> Result<bool> {
    let worker = exchange.session.peers.worker;
    // SAFETY: this rank's own slot, and a byte on the stack.
    unsafe { copy(worker, span_of(&[u8::from(is_yes)]), exchange.outgoing(0, 1)) }?;
    exchange.step()?;
    (0..exchange.team.size).try_fold(is_yes, |all, index| {
        let mut answer = [0u8];
        // SAFETY: a published slot, and a byte on the stack.
        unsafe { copy(worker, exchange.incoming(index, 0, 1), span_of_mut(&mut answer)) }?;
        Ok(all && answer == [1])
    })
}

/// The ranks' windows, during one collective. Work on them is only queued, until a step or the drop.
pub(super) struct DeviceSlots {
    worker: &'static Worker,
    /// By index in the team.
    windows: SmallVec<[Span; 8]>,
    own: usize,
    steps: u64,
    _held: MutexGuard<'static, Windows>,
}

impl DeviceSlots {
    /// Whether to [ask](Self::agree) for parts of up to `longest` bytes. All ranks find the same.
    #[inline]
    pub(super) fn may_suit(exchange: &Exchange<'_>, longest: u64) -> bool {
        let chip = exchange.session.peers.worker.chip.as_ref();
        longest >= LEAST_BYTES
            && exchange.team.size > 1
            && chip.is_some_and(|chip| chip.device.communicates_through_windows())
    }

    /// All ranks get them, or none. All must have their `data` on their chips, and map every window.
    #[cold]
    pub(super) fn agree(exchange: &mut Exchange<'_>, data: [Span; 2]) -> Result<Option<Self>> {
        let (peers, team) = (&exchange.session.peers, exchange.team);
        let worker = peers.worker;
        let is_willing = data.iter().all(|span| span.len == 0 || !span.is_on_host())
            && worker.chip()?.info.capabilities.windows;
        let mut held = is_willing.then(|| WINDOWS.try_lock().ok()).flatten();
        let mut slots_at = |index| held.as_mut()?.slots(worker, peers.chip(team.rank_at(index)));
        if !vote(exchange, slots_at(team.rank).is_some())? {
            return Ok(None);
        }
        let windows: Option<SmallVec<_>> = (0..team.size).map(slots_at).collect();
        let is_agreed = vote(exchange, windows.is_some())?;
        let slots = |(windows, _held)| Self { worker, windows, own: team.rank, steps: 0, _held };
        Ok(windows.zip(held).filter(|_| is_agreed).map(slots))
    }

    fn slot(&self, index: usize, step: u64) -> Span {
        self.windows[index].part(step % 2 * SLOT_BYTES, SLOT_BYTES)
    }

    /// As [`Exchange::outgoing`].
    pub(super) fn outgoing(&self, offset: u64, len: u64) -> Span {
        self.slot(self.own, self.steps + 1).part(offset, len)
    }

    /// As [`Exchange::incoming`].
    pub(super) fn incoming(&self, index: usize, offset: u64, len: u64) -> Span {
        self.slot(index, self.steps).part(offset, len)
    }

    /// As [`Exchange::step`], once the chip has written this step and read the last.
    pub(super) fn step(&mut self, exchange: &mut Exchange<'_>) -> Result<()> {
        finish_queue(self.worker);
        self.steps += 1;
        exchange.step()
    }

    /// A rank that gives up waiting may write its window again at once, in another collective. So one
    /// step says that a rank has read everything, and a second that it has waited for all the others.
    pub(super) fn release(mut self, exchange: &mut Exchange<'_>) -> Result<()> {
        self.step(exchange)?;
        exchange.step()
    }
}

impl Drop for DeviceSlots {
    fn drop(&mut self) {
        finish_queue(self.worker);
    }
}
