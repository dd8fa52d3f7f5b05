//! The collectives, a slot at a time. A rank stages only what others need, and reads their slots
//! straight into place.
#![allow(unsafe_code)]

use chipfork_backends::Span;
use chipfork_backends::staging::Bounce;
use chipfork_protocol::{ElementType, Result};
use smallvec::SmallVec;

use super::call::{Call, Checked, Signature};
use super::exchange::Exchange;
use super::memory::{
    NOTHING, Reducer, await_stream, copy, is_same, may_overlap, queue_copy, span_of, span_of_mut,
};
use super::session::Session;
use super::staging::{LINE_BYTES, SLOT_BYTES};
use super::subset::Team;
use super::windows::{self, DeviceSlots};

/// While all ranks' data together is no more than this, reducing all of it on every rank is quicker
/// than a second step.
const REDUCE_WHOLE_BYTES: u64 = 64 << 10;

type Spans = SmallVec<[Span; 16]>;

pub(super) fn barrier(session: &Session, team: Team<'_>) -> Result<()> {
    let mut exchange = Exchange::begin(session, team, Signature::BARRIER)?;
    exchange.step()?;
    exchange.finish()
}

/// # Safety
/// The call's spans must be valid, and nobody else may write them or read its destination.
#[inline]
pub(super) unsafe fn run(
    session: &Session,
    team: Team<'_>,
    call: Call<'_>,
    element: ElementType,
) -> Result<()> {
    let checked = call.check(element, &team)?;
    let mut steps =
        Steps { exchange: Exchange::begin(session, team, checked.signature)?, on_chip: None };
    let ran = steps.run(call, &checked, element);
    let on_chip = steps.on_chip.take();
    match ran.and_then(|()| on_chip.map_or(Ok(()), |slots| slots.release(&mut steps.exchange))) {
        Ok(()) => steps.exchange.finish(),
        Err(error) if steps.exchange.is_abandoned() => Err(error),
        // The peers cannot finish a call that this rank has left half done.
        Err(error) => Err(session.fail(error, 0)),
    }
}

/// Where each step through `len` bytes begins. Even no bytes take a step, to compare the calls.
#[inline]
fn offsets(len: u64, stride: u64) -> impl Iterator<Item = u64> {
    (0..len.div_ceil(stride).max(1)).map(move |step| step * stride)
}

/// Made only by [`run`], so every span that its methods get is valid.
struct Steps<'a> {
    /// In place of the exchange's own slots. It is dropped first, while the session cannot end.
    on_chip: Option<DeviceSlots>,
    exchange: Exchange<'a>,
}

impl Steps<'_> {
    #[inline]
    fn run(&mut self, call: Call<'_>, checked: &Checked, element: ElementType) -> Result<()> {
        let (worker, own) = (self.exchange.session.peers.worker, self.exchange.team.rank);
        let Checked { mut source, destination, part, .. } = *checked;
        await_stream(worker, source)?;
        await_stream(worker, destination)?;
        let part_of = |whole: Span, index: usize| whole.clip(index as u64 * part, part);
        let only =
            |root: usize, index: usize, span: Span| if index == root { span } else { NOTHING };
        let is_in_place = match call {
            Call::Gather { .. } | Call::AllGather { .. } => {
                is_same(source, part_of(destination, own))
            }
            Call::Scatter { .. } | Call::ReduceScatter { .. } => {
                is_same(part_of(source, own), destination)
            }
            Call::AllToAllUneven { .. } => false,
            _ => is_same(source, destination),
        };
        let original;
        if !is_in_place && may_overlap(source, destination) {
            original = Bounce::new(source.len)?;
            self.copy(source, original.span(0, source.len))?;
            source = original.span(0, source.len);
        }
        self.choose_slots(part, [source, destination])?;
        let reducer = |op| Reducer::new(worker, element, op, SLOT_BYTES);
        match call {
            Call::AllReduce { op, .. } => self.reduce(source, destination, true, reducer(op)),
            Call::Reduce { op, root, .. } => {
                self.reduce(source, destination, root != own, reducer(op))
            }
            Call::Broadcast { root, .. } => {
                self.share(part, source, true, |from| only(root, from, destination))
            }
            Call::Gather { root, .. } => {
                self.share(part, source, root != own, |from| part_of(destination, from))
            }
            Call::AllGather { .. } => {
                self.share(part, source, true, |from| part_of(destination, from))
            }
            Call::Scatter { root, .. } => self.exchange_parts(
                part,
                |to| part_of(source, to),
                |from| only(root, from, destination),
            ),
            Call::AllToAll { .. } => self.exchange_parts(
                part,
                |to| part_of(source, to),
                |from| part_of(destination, from),
            ),
            Call::ReduceScatter { op, .. } => {
                self.reduce_scatter(|to| part_of(source, to), destination, reducer(op))
            }
            Call::AllToAllUneven { source_counts, destination_counts, .. } => {
                let longest = self.compare_counts(source_counts, destination_counts)?;
                let sources = cut(source, source_counts, element);
                let destinations = cut(destination, destination_counts, element);
                let longest = longest.saturating_mul(element.size());
                self.choose_slots(longest, [source, destination])?;
                self.exchange_parts(longest, |to| sources[to], |from| destinations[from])
            }
        }
    }

    #[inline]
    fn choose_slots(&mut self, longest: u64, data: [Span; 2]) -> Result<()> {
        if DeviceSlots::may_suit(&self.exchange, longest) {
            self.on_chip = DeviceSlots::agree(&mut self.exchange, data)?;
        }
        Ok(())
    }

    #[inline]
    fn slot_bytes(&self) -> u64 {
        if self.on_chip.is_some() { windows::SLOT_BYTES } else { SLOT_BYTES }
    }

    #[inline]
    fn outgoing(&self, offset: u64, len: u64) -> Span {
        match &self.on_chip {
            Some(slots) => slots.outgoing(offset, len),
            None => self.exchange.outgoing(offset, len),
        }
    }

    #[inline]
    fn incoming(&self, index: usize, offset: u64, len: u64) -> Span {
        match &self.on_chip {
            Some(slots) => slots.incoming(index, offset, len),
            None => self.exchange.incoming(index, offset, len),
        }
    }

    #[inline]
    fn step(&mut self) -> Result<()> {
        match &mut self.on_chip {
            Some(slots) => slots.step(&mut self.exchange),
            None => self.exchange.step(),
        }
    }

    #[inline]
    fn copy(&self, from: Span, to: Span) -> Result<()> {
        let worker = self.exchange.session.peers.worker;
        // SAFETY: see the type. Two spans of the caller's are the same or disjoint by now, and the
        // chip's slots wait for the queue before the call returns.
        unsafe {
            if self.on_chip.is_some() {
                queue_copy(worker, from, to)
            } else {
                copy(worker, from, to)
            }
        }
    }

    #[inline]
    fn stage(&self, data: Span, offset: u64) -> Result<()> {
        self.copy(data, self.outgoing(offset, data.len))
    }

    /// The other ranks' indices, from the next one on, so that ranks do not all read the same slot.
    #[inline]
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let Team { rank, size, .. } = self.exchange.team;
        (rank + 1..size).chain(0..rank)
    }

    /// The room that each rank gets in a slot, if none needs more than `longest` bytes.
    #[inline]
    fn stride(&self, longest: u64) -> u64 {
        let most = self.slot_bytes() / self.exchange.team.size as u64 / LINE_BYTES * LINE_BYTES;
        longest.clamp(1, most).next_multiple_of(LINE_BYTES)
    }

    /// Reduces this rank's `own` data with the others' at `offset` in their slots.
    #[inline]
    fn combine(&self, reducer: &mut Reducer<'_>, own: Span, offset: u64, to: Span) -> Result<()> {
        let Team { rank, size, .. } = self.exchange.team;
        let source = |index| if index == rank { own } else { self.incoming(index, offset, to.len) };
        let mut sources: Spans = (0..size).map(source).collect();
        // SAFETY: see the type. The destination is `own`, or overlaps no source.
        unsafe {
            if self.on_chip.is_some() {
                reducer.queue(&sources, to)
            } else {
                reducer.reduce(&mut sources, rank, to)
            }
        }
    }

    /// Every rank offers the same bytes, `len` or none, to all the others.
    fn share(
        &mut self,
        len: u64,
        source: Span,
        is_needed: bool,
        destination: impl Fn(usize) -> Span,
    ) -> Result<()> {
        let slot_bytes = self.slot_bytes();
        for offset in offsets(len, slot_bytes) {
            let piece = |span: Span| span.clip(offset, slot_bytes);
            if is_needed && self.exchange.team.size > 1 {
                self.stage(piece(source), 0)?;
            }
            self.step()?;
            let own = piece(destination(self.exchange.team.rank));
            self.copy(source.clip(offset, own.len), own)?;
            for from in self.others() {
                let to = piece(destination(from));
                self.copy(self.incoming(from, 0, to.len), to)?;
            }
        }
        Ok(())
    }

    /// Publishes the piece at `offset` of what each other rank gets.
    #[inline]
    fn publish_parts(
        &mut self,
        source: impl Fn(usize) -> Span,
        offset: u64,
        stride: u64,
    ) -> Result<()> {
        for to in self.others() {
            self.stage(source(to).clip(offset, stride), to as u64 * stride)?;
        }
        self.step()
    }

    /// Every rank offers each rank its own bytes, `longest` at most.
    fn exchange_parts(
        &mut self,
        longest: u64,
        source: impl Fn(usize) -> Span,
        destination: impl Fn(usize) -> Span,
    ) -> Result<()> {
        let (own, stride) = (self.exchange.team.rank, self.stride(longest));
        for offset in offsets(longest, stride) {
            self.publish_parts(&source, offset, stride)?;
            self.copy(source(own).clip(offset, stride), destination(own).clip(offset, stride))?;
            for from in self.others() {
                let to = destination(from).clip(offset, stride);
                self.copy(self.incoming(from, own as u64 * stride, to.len), to)?;
            }
        }
        Ok(())
    }

    fn reduce_scatter(
        &mut self,
        source: impl Fn(usize) -> Span,
        destination: Span,
        mut reducer: Reducer<'_>,
    ) -> Result<()> {
        let (own, stride) = (self.exchange.team.rank, self.stride(destination.len));
        for offset in offsets(destination.len, stride) {
            self.publish_parts(&source, offset, stride)?;
            let piece = |span: Span| span.clip(offset, stride);
            self.combine(
                &mut reducer,
                piece(source(own)),
                own as u64 * stride,
                piece(destination),
            )?;
        }
        Ok(())
    }

    /// `result` is `data`, or nothing on a rank that does not get it.
    #[inline]
    fn reduce(
        &mut self,
        data: Span,
        result: Span,
        is_needed: bool,
        mut reducer: Reducer<'_>,
    ) -> Result<()> {
        let size = self.exchange.team.size as u64;
        // Between two ranks, shares would move just as many bytes.
        if size > 2 && data.len > REDUCE_WHOLE_BYTES / size {
            return self.reduce_in_shares(data, result, reducer);
        }
        let slot_bytes = self.slot_bytes();
        for offset in offsets(data.len, slot_bytes) {
            let piece = |span: Span| span.clip(offset, slot_bytes);
            if is_needed && size > 1 {
                self.stage(piece(data), 0)?;
            }
            self.step()?;
            self.combine(&mut reducer, piece(data), 0, piece(result))?;
        }
        Ok(())
    }

    /// Each rank reduces one share of every chunk. A slot carries the others' shares of one chunk,
    /// and in the rank's own place its reduced share of the chunk before.
    fn reduce_in_shares(
        &mut self,
        data: Span,
        result: Span,
        mut reducer: Reducer<'_>,
    ) -> Result<()> {
        let Team { rank: own, size, .. } = self.exchange.team;
        let stride = self.stride(data.len.div_ceil(size as u64));
        let (place, chunk) = (|index: usize| index as u64 * stride, size as u64 * stride);
        for offset in offsets(data.len + chunk, chunk) {
            let share = |span: Span, index| span.clip(offset + place(index), stride);
            self.publish_parts(|to| share(data, to), 0, stride)?;
            if let Some(before) = offset.checked_sub(chunk) {
                for from in self.others() {
                    let to = result.clip(before + place(from), stride);
                    self.copy(self.incoming(from, place(from), to.len), to)?;
                }
            }
            let (input, output) = (share(data, own), share(result, own));
            let reduced = self.outgoing(place(own), input.len);
            self.combine(&mut reducer, input, place(own), reduced)?;
            self.copy(reduced.clip(0, output.len), output)?;
        }
        Ok(())
    }

    /// Has every rank check all ranks' counts. Returns the greatest.
    fn compare_counts(&mut self, sent: &[usize], expected: &[usize]) -> Result<u64> {
        let (size, row) = (sent.len(), size_of_val(sent) as u64);
        self.stage(span_of(sent), 0)?;
        self.stage(span_of(expected), row)?;
        self.exchange.step()?;
        let mut table: SmallVec<[usize; 128]> = smallvec::smallvec![0; 2 * size * size];
        for (index, rows) in table.chunks_mut(2 * size).enumerate() {
            self.copy(self.exchange.incoming(index, 0, 2 * row), span_of_mut(rows))?;
        }
        let mut longest = 0;
        for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
            let (sent, expected) = (table[2 * from * size + to], table[(2 * to + 1) * size + from]);
            if sent != expected {
                let [sender, receiver] = [from, to].map(|index| self.exchange.team.rank_at(index));
                return Err(self.exchange.disagreement(
                    (
                        from,
                        format!(
                            "called all_to_all_uneven with {sent} elements for rank {receiver}"
                        ),
                    ),
                    (to, format!("called it with {expected} elements from rank {sender}")),
                ));
            }
            longest = longest.max(sent as u64);
        }
        Ok(longest)
    }
}

/// Cuts `whole` into parts with so many elements.
fn cut(whole: Span, counts: &[usize], element: ElementType) -> Spans {
    let part = |offset: &mut u64, count: &usize| {
        let part = whole.part(*offset, *count as u64 * element.size());
        *offset += part.len;
        Some(part)
    };
    counts.iter().scan(0, part).collect()
}
