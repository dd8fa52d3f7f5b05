//! Moving and reducing data.

use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Write};
use std::path::Path;

use chipfork::{Cpu, ReduceOp, Runtime};
use chipfork_examples::copy::{self, DEFAULT_CHUNK, FileCopy};

use crate::measure::{Result, Row, nanoseconds, per_step};

const MIB: usize = 1 << 20;

fn gigabytes_per_second(bytes: usize, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    Ok(bytes as f64 / nanoseconds(work)?)
}

pub fn copy() -> Result<Vec<Row>> {
    const BYTES: usize = 64 * MIB;
    let runtime = Runtime::builder().chips(Cpu, 1).start()?;
    let chip = runtime.chip(0)?;
    // Fresh memory for each turn, since where its pages lie changes the rate by half. The first copy faults them in.
    fn second_of_two(mut copy: impl FnMut() -> Result<()>) -> Result<f64> {
        copy()?;
        gigabytes_per_second(BYTES, copy)
    }
    let subject = || {
        let (source, destination) = (runtime.fork_shm::<u8>(BYTES)?, chip.device_malloc(BYTES)?);
        runtime.sync()?;
        chip.fill(&source, 1)?;
        second_of_two(|| Ok(chip.copy(&source, &destination)?.wait()?))
    };
    let baseline = || {
        let (from, mut to) = (vec![1u8; BYTES], vec![0u8; BYTES]);
        second_of_two(|| {
            black_box(&mut to).copy_from_slice(black_box(&from));
            Ok(())
        })
    };
    Ok(vec![Row::in_turns("copy", "GB/s", subject, "memcpy", baseline)?])
}

fn read_write_loop(source: &Path, destination: &Path) -> Result<()> {
    let (mut source, mut destination, mut chunk) =
        (File::open(source)?, File::create(destination)?, vec![0; MIB]);
    while let len @ 1.. = source.read(&mut chunk)? {
        destination.write_all(&chunk[..len])?;
    }
    Ok(())
}

/// All that `chipcp` does, from starting its runtime to closing it.
fn through_a_chip(source: &Path, destination: &Path) -> Result<()> {
    let (copy, runtime) = (FileCopy::new(source, destination)?, copy::runtime().start()?);
    copy.run(runtime.chip(0)?, DEFAULT_CHUNK, |_| {})?;
    Ok(runtime.close()?)
}

pub fn chipcp() -> Result<Vec<Row>> {
    const BYTES: usize = 256 * MIB;
    let folder = tempfile::tempdir()?;
    let (source, destination) = (folder.path().join("source"), folder.path().join("copy"));
    std::fs::write(&source, vec![1u8; BYTES])?;
    let rate = |copy: fn(&Path, &Path) -> Result<()>| {
        let rate = gigabytes_per_second(BYTES, || copy(&source, &destination))?;
        std::fs::remove_file(&destination)?;
        Ok(rate)
    };
    Ok(vec![Row::in_turns(
        "chipcp",
        "GB/s",
        || rate(through_a_chip),
        "a read/write loop",
        || rate(read_write_loop),
    )?])
}

pub fn all_reduce() -> Result<Vec<Row>> {
    let runtime = Runtime::builder().chips(Cpu, 2).start()?;
    let group = runtime.group(0..2)?;
    let row = |(name, bytes): (&str, usize)| {
        let len = bytes / size_of::<f32>();
        let windows = group.vmm_windows::<f32>(len)?;
        let subject =
            || per_step(|| Ok(group.all_reduce(&windows, ReduceOp::Sum)?.wait().map(drop)?));
        let (mut one, mut other) = (vec![0f32; len], vec![0f32; len]);
        let mut in_one_process = || {
            for (one, other) in black_box(&mut one).iter_mut().zip(black_box(&mut other)) {
                *one += *other;
                *other = *one;
            }
            Ok(())
        };
        Row::in_turns(name, "ns", subject, "the same sums in one process", || {
            per_step(&mut in_one_process)
        })
    };
    [("all_reduce_4KiB", 4096), ("all_reduce_1MiB", MIB), ("all_reduce_64MiB", 64 * MIB)]
        .into_iter()
        .map(row)
        .collect()
}
