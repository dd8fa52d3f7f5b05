//! Every collective behind one face, beside what one process makes of the same inputs.

use chipfork::{Buffer, Group, GroupTask, Pod, ReduceOp, Result, Window, bf16, bytemuck, f16};

use super::{assert_same, noise};

pub const OPS: [ReduceOp; 3] = [ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max];

pub trait Number: Pod + PartialOrd {
    /// A value of either sign. Floats span enough magnitudes for the order of a sum to show.
    fn from_noise(word: u64) -> Self;

    /// From left to right; integers wrap, and 16-bit floats are rounded once.
    fn sum(values: &[Self]) -> Self;
}

macro_rules! floats {
    ($($type:ty as $wide:ty: $narrow:expr;)*) => {$(
        impl Number for $type {
            fn from_noise(word: u64) -> Self {
                $narrow(word as i64 as $wide / (1u64 << (52 + word % 12)) as $wide)
            }

            fn sum(values: &[Self]) -> Self {
                $narrow(values.iter().map(|value| <$wide>::from(*value)).sum::<$wide>())
            }
        }
    )*};
}

floats! {
    f32 as f32: f32::from;
    f64 as f64: f64::from;
    f16 as f32: f16::from_f32;
    bf16 as f32: bf16::from_f32;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn from_noise(word: u64) -> Self {
                word as Self
            }

            fn sum(values: &[Self]) -> Self {
                values.iter().map(|value| i128::from(*value)).sum::<i128>() as Self
            }
        }
    )*};
}

integers!(i32, i64);

/// `len` numbers for each of so many `ranks`.
pub fn inputs<T: Number>(ranks: usize, len: usize, seed: u64) -> Vec<Vec<T>> {
    let mut numbers = noise(seed).map(T::from_noise);
    (0..ranks).map(|_| numbers.by_ref().take(len).collect()).collect()
}

fn reduce<T: Number>(inputs: &[Vec<T>], op: ReduceOp) -> Vec<T> {
    let order = |left: &T, right: &T| left.partial_cmp(right).expect("no NaN");
    let at = |index| {
        let column: Vec<T> = inputs.iter().map(|input| input[index]).collect();
        match op {
            ReduceOp::Min => column.into_iter().min_by(order).unwrap(),
            ReduceOp::Max => column.into_iter().max_by(order).unwrap(),
            _ => T::sum(&column),
        }
    };
    (0..inputs[0].len()).map(at).collect()
}

#[derive(Clone, Copy, Debug)]
pub enum Collective {
    AllReduce(ReduceOp),
    ReduceScatter(ReduceOp),
    AllGather,
    Broadcast(usize),
    AllToAll,
}

impl Collective {
    /// One of each kind.
    pub const KINDS: [Self; 5] = [
        Self::AllReduce(ReduceOp::Sum),
        Self::ReduceScatter(ReduceOp::Sum),
        Self::AllGather,
        Self::Broadcast(0),
        Self::AllToAll,
    ];

    /// With every operation and every root.
    pub fn all(ranks: usize) -> impl Iterator<Item = Self> {
        let reductions =
            OPS.into_iter().flat_map(|op| [Self::AllReduce(op), Self::ReduceScatter(op)]);
        reductions.chain((0..ranks).map(Self::Broadcast)).chain([Self::AllGather, Self::AllToAll])
    }

    pub fn is_in_place(self) -> bool {
        matches!(self, Self::AllReduce(_) | Self::Broadcast(_))
    }

    /// The lengths of a source and of a result, where each rank's part has `part` elements.
    pub fn lens(self, ranks: usize, part: usize) -> (usize, usize) {
        match self {
            Self::AllReduce(_) | Self::Broadcast(_) => (part, part),
            Self::ReduceScatter(_) => (part * ranks, part),
            Self::AllGather => (part, part * ranks),
            Self::AllToAll => (part * ranks, part * ranks),
        }
    }

    /// One that works in place ignores the `destinations`.
    pub fn submit<T: Pod>(
        self,
        group: &Group,
        sources: &[Buffer<T>],
        destinations: &[Buffer<T>],
    ) -> Result<GroupTask<()>> {
        match self {
            Self::AllReduce(op) => group.all_reduce(sources, op),
            Self::ReduceScatter(op) => group.reduce_scatter(sources, destinations, op),
            Self::AllGather => group.all_gather(sources, destinations),
            Self::Broadcast(root) => group.broadcast(sources, root),
            Self::AllToAll => group.all_to_all(sources, destinations),
        }
    }

    /// Each rank's result.
    pub fn expected<T: Number>(self, inputs: &[Vec<T>]) -> Vec<Vec<T>> {
        let ranks = inputs.len();
        let part =
            |whole: &[T], rank| whole[rank * whole.len() / ranks..][..whole.len() / ranks].to_vec();
        let whole = match self {
            Self::AllReduce(op) | Self::ReduceScatter(op) => reduce(inputs, op),
            Self::AllGather | Self::AllToAll => inputs.concat(),
            Self::Broadcast(root) => inputs[root].clone(),
        };
        let result = |rank| match self {
            Self::ReduceScatter(_) => part(&whole, rank),
            Self::AllToAll => inputs.iter().flat_map(|input| part(input, rank)).collect(),
            _ => whole.clone(),
        };
        (0..ranks).map(result).collect()
    }
}

/// A group, with a source and a destination window on each rank.
pub struct Windows<T> {
    pub group: Group,
    pub sources: Vec<Window<T>>,
    destinations: Vec<Window<T>>,
}

/// A collective whose inputs are in place, between two guard elements.
pub struct Loaded<T> {
    collective: Collective,
    group: Group,
    sources: Vec<Buffer<T>>,
    destinations: Vec<Buffer<T>>,
    /// Each rank's result, with its guards.
    pub results: Vec<Buffer<T>>,
}

fn guarded<T: Number>(elements: &[T]) -> Vec<T> {
    let guard = [T::from_noise(0x5a5a_5a5a_5a5a_5a5a)];
    [&guard[..], elements, &guard].concat()
}

impl<T: Number> Windows<T> {
    /// With room for parts of up to `part` elements.
    pub fn new(group: Group, part: usize) -> Self {
        let windows = || group.vmm_windows(part * group.chips().len() + 2).unwrap();
        Self { sources: windows(), destinations: windows(), group }
    }

    pub fn load(&self, collective: Collective, part: usize, inputs: &[Vec<T>]) -> Loaded<T> {
        let place = |windows: &[Window<T>], contents: &[Vec<T>]| {
            let place_one = |(window, elements): (&Window<T>, &Vec<T>)| {
                let outer = window.slice(..elements.len() + 2).unwrap();
                outer.upload(&guarded(elements)).unwrap();
                (outer.slice(1..elements.len() + 1).unwrap(), outer)
            };
            windows.iter().zip(contents).map(place_one).unzip()
        };
        let (sources, mut results) = place(&self.sources, inputs);
        let mut destinations = Vec::new();
        if !collective.is_in_place() {
            let blank = vec![T::zeroed(); collective.lens(inputs.len(), part).1];
            (destinations, results) = place(&self.destinations, &vec![blank; inputs.len()]);
        }
        Loaded { collective, group: self.group.clone(), sources, destinations, results }
    }

    /// Loads inputs made from `seed`, and returns what each rank must end with.
    pub fn load_noise(
        &self,
        collective: Collective,
        part: usize,
        seed: u64,
    ) -> (Loaded<T>, Vec<Vec<T>>) {
        let ranks = self.sources.len();
        let inputs = inputs(ranks, collective.lens(ranks, part).0, seed);
        (self.load(collective, part, &inputs), collective.expected(&inputs))
    }

    /// Runs `collective`, and compares every rank's bits with one process's.
    pub fn check(&self, collective: Collective, part: usize, seed: u64) {
        let (loaded, expected) = self.load_noise(collective, part, seed);
        loaded.submit().wait().unwrap();
        (0..expected.len()).for_each(|rank| loaded.assert_result(rank, &expected[rank]));
    }
}

impl<T: Number> Loaded<T> {
    pub fn submit(&self) -> GroupTask<()> {
        self.collective.submit(&self.group, &self.sources, &self.destinations).unwrap()
    }

    pub fn assert_result(&self, rank: usize, expected: &[T]) {
        let (actual, ranks) = (self.results[rank].to_vec().unwrap(), self.results.len());
        let case = (self.collective, std::any::type_name::<T>(), "rank", rank, "of", ranks);
        assert_same(bytemuck::cast_slice(&actual), bytemuck::cast_slice(&guarded(expected)), case);
    }
}
