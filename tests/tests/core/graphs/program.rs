//! The steps of a random program, on a fixed set of buffers and streams.

use std::ops::Range;

use chipfork::{Backing, Grant, WorkerId};
use proptest::prelude::*;
use proptest::sample::select;

/// The elements in each buffer: few, so that ranges often overlap.
pub const LEN: usize = 12;

/// Each buffer's backing, the chip that owns it if any does, and the other chip's grant.
pub const BUFFERS: [(Backing, usize, Grant); 6] = [
    (Backing::ForkShm, 0, Grant::ReadWrite),
    (Backing::PosixShm, 0, Grant::ReadWrite),
    (Backing::DeviceMalloc, 0, Grant::ReadWrite),
    (Backing::DeviceMalloc, 1, Grant::ReadWrite),
    (Backing::VmmWindow, 0, Grant::ReadWrite),
    (Backing::VmmWindow, 1, Grant::Read),
];

/// A worker, and one of its streams.
pub type Place = (WorkerId, usize);

const PLACES: [Place; 7] = {
    use WorkerId::{Chip, Host};
    [
        (Host(0), 0),
        (Host(1), 0),
        (Chip(0), 0),
        (Chip(1), 0),
        (Chip(0), 1),
        (Chip(0), 2),
        (Chip(1), 1),
    ]
};

#[derive(Clone, Debug)]
pub struct Slice {
    pub buffer: usize,
    pub range: Range<usize>,
}

impl Slice {
    fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.range, &other.range);
        self.buffer == other.buffer && ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    /// A kernel that reads and writes its target.
    Update,
    /// A kernel that only writes its target.
    Overwrite,
    Copy,
    /// It has no use for a source.
    Fill,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// A kernel that `fails` does so after writing.
    Task {
        place: Place,
        work: Work,
        source: Slice,
        target: Slice,
        fails: bool,
    },
    /// Holds a stream for as long as the program can go on without it, so that others run ahead.
    Stall(Place),
    /// Cancels the task so many tasks before the latest.
    Cancel(usize),
    Upload(Slice),
    Download(Slice),
    MarkValid(Slice),
}

/// What both kernels do: every bit of the result depends on the order of earlier writes.
pub fn mix(source: &[u32], target: &mut [u32], keeps: bool, salt: u32) -> u32 {
    let stir = |hash: u32, value: u32| (hash ^ value).wrapping_mul(0x0100_0193).rotate_left(5);
    let mut hash = source.iter().copied().fold(salt, stir);
    for value in target {
        hash = stir(hash, if keeps { *value } else { 1 });
        *value = hash;
    }
    hash
}

fn slice_of(buffers: Vec<usize>, len: usize) -> impl Strategy<Value = Slice> {
    (select(buffers), 0..=LEN - len)
        .prop_map(move |(buffer, start)| Slice { buffer, range: start..start + len })
}

fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![4 => 1..=5usize, 1 => 0..=LEN]
}

fn any_slice() -> impl Strategy<Value = Slice> {
    lengths().prop_flat_map(|len| slice_of((0..BUFFERS.len()).collect(), len))
}

fn reachable(worker: WorkerId, writes: bool) -> Vec<usize> {
    let reaches = |buffer: &usize| match BUFFERS[*buffer] {
        (backing, owner, _) if backing.is_host() || worker == WorkerId::Chip(owner) => true,
        (Backing::VmmWindow, _, grant) => {
            worker.is_chip() && (grant == Grant::ReadWrite || !writes)
        }
        _ => false,
    };
    (0..BUFFERS.len()).filter(reaches).collect()
}

pub fn task(with_failures: bool) -> impl Strategy<Value = Step> {
    let works = select(&[Work::Update, Work::Update, Work::Overwrite, Work::Copy, Work::Fill][..]);
    let fails = proptest::bool::weighted(if with_failures { 0.08 } else { 0.0 });
    let tasks = (select(&PLACES[..]), works, fails, lengths(), lengths());
    tasks.prop_flat_map(|((worker, stream), work, fails, source_len, target_len)| {
        let is_kernel = matches!(work, Work::Update | Work::Overwrite);
        let (place, fails) = ((worker, if is_kernel { 0 } else { stream }), fails && is_kernel);
        let source_len = if work == Work::Copy { target_len } else { source_len };
        let source = slice_of(reachable(worker, false), source_len);
        (source, slice_of(reachable(worker, true), target_len))
            .prop_filter("aliased", |(source, target)| !source.overlaps(target))
            .prop_map(move |(source, target)| Step::Task { place, work, source, target, fails })
    })
}

pub fn step(with_failures: bool) -> BoxedStrategy<Step> {
    let plain = prop_oneof![
        40 => task(with_failures),
        4 => select(&PLACES[..]).prop_map(Step::Stall),
        1 => any_slice().prop_map(Step::Upload),
        1 => any_slice().prop_map(Step::Download),
    ];
    if !with_failures {
        return plain.boxed();
    }
    let (cancel, mark) =
        ((0..4usize).prop_map(Step::Cancel), any_slice().prop_map(Step::MarkValid));
    prop_oneof![20 => plain, 1 => cancel, 1 => mark].boxed()
}

/// Steps that show whether each element is valid, and then what it holds either way.
pub fn read_everything() -> impl Iterator<Item = Step> {
    (0..BUFFERS.len()).flat_map(|buffer| {
        let each = (0..LEN).map(move |index| Slice { buffer, range: index..index + 1 });
        let whole = Slice { buffer, range: 0..LEN };
        each.map(Step::Download).chain([Step::MarkValid(whole.clone()), Step::Download(whole)])
    })
}
