//! The buffers that graphs work on. They come and go, and outlast graphs and kills.

use std::ops::Range;

use chipfork::{Backing, Buffer, Code, Grant, Result, Runtime, WorkerId};
use fastrand::Rng;

use crate::CHIPS;
use crate::model::{Model, Span, is_death};

/// The elements of each buffer: enough for an all-reduce to give every rank a share.
pub const LEN: usize = 192;
const BUFFERS: usize = 16;

pub struct Pool<'a> {
    pub runtime: &'a Runtime,
    pub model: Model,
    buffers: Vec<Buffer<i64>>,
}

/// A task's argument, and what the model calls it.
pub struct Operand {
    pub slice: Buffer<i64>,
    pub span: Span,
}

impl<'a> Pool<'a> {
    pub fn new(runtime: &'a Runtime) -> Self {
        Self { runtime, model: Model::default(), buffers: Vec::new() }
    }

    /// Now and then frees a buffer, whatever tasks still use it; and makes one if there is room.
    pub fn churn(&mut self, random: &mut Rng) {
        if self.buffers.len() == BUFFERS && random.u8(..12) == 0 {
            self.buffers.swap_remove(random.usize(..BUFFERS));
        }
        if self.buffers.len() < BUFFERS {
            match self.allocate(random) {
                Ok(buffer) => {
                    self.model.0.insert(buffer.id(), vec![Some(0); LEN]);
                    self.buffers.push(buffer);
                }
                Err(error) => assert!(is_death(&error), "{error}"),
            }
        }
    }

    fn allocate(&self, random: &mut Rng) -> Result<Buffer<i64>> {
        let chip = self.runtime.chip(random.usize(..CHIPS))?;
        let peers = (0..CHIPS).filter(|peer| *peer != chip.index());
        let grants: Vec<_> = peers.map(|peer| (peer, Grant::ReadWrite)).collect();
        match random.u8(..4) {
            0 => self.runtime.fork_shm(LEN),
            1 => self.runtime.posix_shm(LEN),
            2 => chip.device_malloc(LEN),
            _ => chip.vmm_window(LEN, &grants).map(|window| Buffer::clone(&window)),
        }
    }

    /// `len` elements that all `workers` can reach, in a buffer that is not among those `taken`.
    pub fn pick(
        &self,
        workers: &[WorkerId],
        len: usize,
        taken: &[Operand],
        random: &mut Rng,
    ) -> Option<Operand> {
        let reaches = |worker: &WorkerId, buffer: &Buffer<i64>| match buffer.backing() {
            Backing::DeviceMalloc => Some(*worker) == buffer.owner().map(WorkerId::Chip),
            Backing::VmmWindow => worker.is_chip(),
            _ => true,
        };
        let fits = |buffer: &&Buffer<i64>| {
            workers.iter().all(|worker| reaches(worker, buffer))
                && taken.iter().all(|other| other.span.buffer != buffer.id())
        };
        let buffer = random.choice(self.buffers.iter().filter(fits).collect::<Vec<_>>())?;
        let start = random.usize(..=LEN - len);
        let range = start..start + len;
        let slice = buffer.slice(range.clone()).unwrap();
        Some(Operand {
            slice,
            span: Span { buffer: buffer.id(), backing: buffer.backing(), range },
        })
    }

    /// Once all tasks have ended: compares every buffer with the model, and forgets the lost ones.
    pub fn audit(&mut self, random: &mut Rng) {
        let mut audited = Model::default();
        self.buffers.retain(|buffer| {
            let mut elements = self.model.0.remove(&buffer.id()).unwrap();
            let outcome = audit(buffer, &mut elements, random);
            audited.0.insert(buffer.id(), elements);
            let Err(error) = outcome else { return true };
            let lost = (Code::BackingLost, Backing::DeviceMalloc);
            assert_eq!((error.code(), buffer.backing()), lost, "{error}");
            false
        });
        self.model = audited;
    }
}

/// What is valid must read as the model says, and the rest must not read. Most of that is repaired.
fn audit(buffer: &Buffer<i64>, model: &mut [Option<i64>], random: &mut Rng) -> Result<()> {
    let mut range: Range<usize> = 0..0;
    for expected in model.chunk_by_mut(|left, right| left.is_some() == right.is_some()) {
        range = range.end..range.end + expected.len();
        let slice = buffer.slice(range.clone())?;
        let found = match despite_deaths(|| slice.to_vec()) {
            Err(error) if error.code() == Code::UpstreamFailed => None,
            found => Some(found?),
        };
        let wanted: Option<Vec<_>> = expected.iter().copied().collect();
        assert_eq!(found, wanted, "elements {range:?} of {buffer:?}");
        if found.is_none() && random.u8(..8) > 0 {
            let values: Vec<_> = expected.iter().map(|_| random.i64(..)).collect();
            despite_deaths(|| slice.upload(&values))?;
            expected.iter_mut().zip(values).for_each(|(element, value)| *element = Some(value));
        }
    }
    Ok(())
}

/// Device memory is read and written by its owner, who may be killed meanwhile.
fn despite_deaths<T>(mut transfer: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match transfer() {
            Err(error) if is_death(&error) => {}
            outcome => return outcome,
        }
    }
}
