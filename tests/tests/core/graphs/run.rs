//! Running a program on a real runtime, waiting as little as it allows.

use chipfork::param::{Read, ReadWrite, Val, Write};
use chipfork::{Buffer, Code, Error, Kernel, Out, Result, Runtime, Stream, Task, WorkerId};

use super::model::Outcome;
use super::program::{BUFFERS, LEN, Place, Slice, Step, Work, mix};
use crate::support::allocate_on;

type Mixer<Target> = Kernel<(Read<u32>, Target, Val<u32>, Val<bool>), u32>;

pub struct Kernels {
    update: Mixer<ReadWrite<u32>>,
    overwrite: Mixer<Write<u32>>,
}

impl Kernels {
    pub fn new(rt: &Runtime) -> Self {
        fn conclude(hash: u32, step: u32, fails: bool) -> Result<u32, String> {
            if fails { Err(format!("step {step}")) } else { Ok(hash) }
        }
        let update = |source: &[u32], target: &mut [u32], step: u32, fails: bool| {
            conclude(mix(source, target, true, step), step, fails)
        };
        let overwrite = |source: &[u32], mut target: Out<u32>, step: u32, fails: bool| {
            conclude(mix(source, &mut target, false, step), step, fails)
        };
        Self { update: rt.kernel(update).unwrap(), overwrite: rt.kernel(overwrite).unwrap() }
    }
}

enum Submitted {
    Kernel(Task<u32>),
    Transfer(Task<()>),
}

impl Submitted {
    fn cancel(&self) -> bool {
        match self {
            Self::Kernel(task) => task.cancel(),
            Self::Transfer(task) => task.cancel(),
        }
    }

    fn wait(self) -> Result<Vec<u32>> {
        match self {
            Self::Kernel(task) => task.wait().map(|hash| vec![hash]),
            Self::Transfer(task) => task.wait().map(|()| Vec::new()),
        }
    }
}

pub fn buffers(rt: &Runtime) -> [Buffer<u32>; BUFFERS.len()] {
    BUFFERS.map(|(backing, owner, grant)| {
        allocate_on(rt, owner, &[(1 - owner, grant)], backing, LEN).unwrap()
    })
}

pub fn stream(rt: &Runtime, (worker, index): Place) -> Result<Stream> {
    match worker {
        WorkerId::Chip(chip) => rt.chip(chip)?.stream(index),
        host => rt.host(host.index()).map(|host| Stream::clone(host)),
    }
}

fn outcome(result: Result<Vec<u32>>) -> Result<Outcome> {
    let failed_step = |cause: &Error| {
        let step = cause.message().rsplit_once("step ").map(|(_, step)| step.parse().unwrap());
        assert_eq!(cause.code(), step.map_or(Code::Cancelled, |_| Code::KernelFailed), "{cause}");
        step
    };
    result.map(Outcome::Done).or_else(|error| match (error.code(), error.cause()) {
        (Code::KernelFailed, None) => Ok(Outcome::Failed),
        (Code::Cancelled, None) => Ok(Outcome::Cancelled),
        (Code::UpstreamFailed, Some(cause)) => Ok(Outcome::Upstream(failed_step(cause))),
        _ => Err(error),
    })
}

/// How each step of `program` ended.
pub fn run(
    rt: &Runtime,
    kernels: &Kernels,
    ring_slots: usize,
    program: &[Step],
) -> Result<Vec<Outcome>> {
    let buffers = buffers(rt);
    let at =
        |slice: &Slice| -> Result<Buffer<u32>> { buffers[slice.buffer].slice(slice.range.clone()) };
    let (signal, mut stalled_since) = (rt.signal()?, None);
    let mut outcomes = vec![Outcome::Done(Vec::new()); program.len()];
    let mut tasks: Vec<(usize, Submitted, bool)> = Vec::new();

    for (number, step) in program.iter().enumerate() {
        let may_block = matches!(step, Step::Upload(_) | Step::Download(_));
        if stalled_since.take_if(|since| may_block || number - *since >= ring_slots).is_some() {
            signal.set(number as u64)?;
        }
        let salt = number as u32;
        match step {
            Step::Task { place, work, source, target, fails } => {
                let (stream, source, target) = (stream(rt, *place)?, at(source)?, at(target)?);
                let arguments = (&source, &target, salt, *fails);
                let task = match work {
                    Work::Update => Submitted::Kernel(stream.submit(&kernels.update, arguments)?),
                    Work::Overwrite => {
                        Submitted::Kernel(stream.submit(&kernels.overwrite, arguments)?)
                    }
                    Work::Copy => Submitted::Transfer(stream.copy(&source, &target)?),
                    Work::Fill => Submitted::Transfer(stream.fill(&target, salt)?),
                };
                tasks.push((number, task, false));
            }
            Step::Stall(place) => {
                stream(rt, *place)?.wait_value(&signal, number as u64 + 1)?;
                stalled_since.get_or_insert(number);
            }
            Step::Cancel(back) => {
                if let Some((_, task, cancelled)) = tasks.iter_mut().nth_back(*back) {
                    *cancelled |= task.cancel();
                }
            }
            Step::Upload(target) => at(target)?.upload(&vec![salt; target.range.len()])?,
            Step::Download(source) => outcomes[number] = outcome(at(source)?.to_vec())?,
            Step::MarkValid(target) => at(target)?.mark_valid()?,
        }
    }
    signal.set(u64::MAX)?;
    for (number, task, cancelled) in tasks {
        outcomes[number] = outcome(task.wait())?;
        assert_eq!(outcomes[number] == Outcome::Cancelled, cancelled, "step {number}");
    }
    // Every failure has been seen, so none may be left.
    rt.sync().map(|()| outcomes)
}
