//! Random recorded graphs, launched among single tasks, against running every step in plain memory.

use std::cell::Cell;

use chipfork::{Buffer, Code, Graph, Input, Out, Result, Runtime};
use chipfork_tests::{Rig, builder, property};
use proptest::collection::vec;

use super::program::{BUFFERS, LEN, Slice, Step, Work, mix, task};
use super::run::{buffers, stream};

/// What each element holds, unless it is invalid.
type Memory = [[Option<u32>; LEN]; BUFFERS.len()];

/// A kernel that `fails` does so only in launches whose salt is a multiple of this.
const UNLUCKY: u32 = 3;

fn conclude(salt: u32, fails: bool) -> Result<(), &'static str> {
    if fails && salt.is_multiple_of(UNLUCKY) { Err("unlucky") } else { Ok(()) }
}

fn update(source: &[u32], target: &mut [u32], fails: bool, salt: u32) -> Result<(), &'static str> {
    mix(source, target, true, salt);
    conclude(salt, fails)
}

fn overwrite(source: &[u32], mut to: Out<u32>, salt: u32, fails: bool) -> Result<(), &'static str> {
    mix(source, &mut to, false, salt);
    conclude(salt, fails)
}

fn record(rt: &Runtime, buffers: &[Buffer<u32>], steps: &[Step]) -> Result<(Graph, Input<u32>)> {
    let at = |slice: &Slice| buffers[slice.buffer].slice(slice.range.clone());
    let (update, overwrite, mut recording) =
        (rt.kernel(update)?, rt.kernel(overwrite)?, rt.record()?);
    let salt = recording.input();
    for (number, step) in (0..).zip(steps) {
        let Step::Task { place, work, source, target, fails } = step else { unreachable!() };
        let (stream, source, target) = (stream(rt, *place)?, at(source)?, at(target)?);
        match work {
            Work::Update => stream.submit(&update, (&source, &target, *fails, salt))?,
            Work::Overwrite => stream.submit(&overwrite, (&source, &target, salt, *fails))?,
            Work::Copy => stream.copy(&source, &target)?,
            Work::Fill => stream.fill(&target, number)?,
        };
    }
    Ok((recording.finish()?, salt))
}

/// Runs one launch. Returns whether it succeeds; if not, all that it writes is invalid.
fn model(memory: &mut Memory, steps: &[Step], salt: u32) -> bool {
    let read = |memory: &Memory, slice: &Slice| -> Option<Vec<u32>> {
        memory[slice.buffer][slice.range.clone()].iter().copied().collect()
    };
    let (mut succeeds, mut targets) = (true, Vec::new());
    for (number, step) in (0..).zip(steps) {
        let Step::Task { work, source, target, fails, .. } = step else { unreachable!() };
        let blank = Some(vec![number; target.range.len()]);
        let from = if *work == Work::Fill { blank.clone() } else { read(memory, source) };
        let old = if *work == Work::Update { read(memory, target) } else { blank };
        succeeds &= from.is_some() && old.is_some() && conclude(salt, *fails).is_ok();
        targets.push(target);
        let (Some(from), Some(mut values)) = (from, old) else { continue };
        match work {
            Work::Copy | Work::Fill => values = from,
            _ => drop(mix(&from, &mut values, *work == Work::Update, salt)),
        }
        let elements = &mut memory[target.buffer][target.range.clone()];
        elements.iter_mut().zip(values).for_each(|(element, value)| *element = Some(value));
    }
    for target in targets.into_iter().filter(|_| !succeeds) {
        memory[target.buffer][target.range.clone()].fill(None);
    }
    succeeds
}

/// Returns how many launches failed, and how many succeeded after one had.
fn check(ring_slots: usize, cases: u32, steps: usize, with_failures: bool) -> [usize; 2] {
    let (rt, counts) = (Rig::start(builder(2, 2).ring_slots(ring_slots)), Cell::new([0; 2]));
    let programs = vec(vec(task(with_failures), 1..=steps), 3);
    property::check(cases, (programs, vec(0..3usize, 12)), |(programs, order)| {
        let (buffers, mut memory) = (buffers(&rt), [[Some(0); LEN]; BUFFERS.len()]);
        let graphs: Vec<_> = programs.iter().map(|it| record(&rt, &buffers, it).unwrap()).collect();
        let launch = |(salt, &index): (u32, &usize)| {
            let (graph, input) = &graphs[index];
            (graph.launch(&[input.set(&salt)]).unwrap(), model(&mut memory, &programs[index], salt))
        };
        let mut has_failed = false;
        for (launch, succeeds) in (1..).zip(&order).map(launch).collect::<Vec<_>>() {
            let outcome = launch.wait();
            assert_eq!(outcome.is_ok(), succeeds, "{outcome:?}");
            let [failed, recovered] = counts.get();
            counts.set([
                failed + usize::from(!succeeds),
                recovered + usize::from(succeeds && has_failed),
            ]);
            has_failed |= !succeeds;
        }
        for (buffer, expected) in buffers.iter().zip(memory) {
            let actual =
                (0..LEN).map(|index| match buffer.slice(index..=index).unwrap().to_vec() {
                    Err(error) if error.code() == Code::UpstreamFailed => None,
                    element => Some(element.unwrap()[0]),
                });
            assert_eq!(actual.collect::<Vec<_>>(), expected);
        }
    });
    counts.get()
}

#[test]
fn launches_give_what_running_their_steps_one_by_one_gives() {
    assert_eq!(check(1024, 32, 60, false), [0, 0]);
    assert_eq!(check(1, 16, 10, false), [0, 0]);
}

#[test]
fn a_failed_launch_invalidates_what_it_writes_and_stops_only_launches_that_read_that() {
    for slots in [1024, 2] {
        let counts = check(slots, 100, 6, true);
        assert!(counts.iter().all(|count| *count > 0), "too tame a test: {counts:?}");
    }
}

/// As a model's cache is used. Planning must not visit every piece for every read.
#[test]
fn a_long_graph_that_writes_piece_by_piece_and_reads_the_whole_stays_right() -> Result<()> {
    const PIECES: usize = 20_000;
    let rt = Rig::new(1, 2);
    let (cache, total) = (rt.fork_shm::<u32>(PIECES)?, rt.fork_shm::<u32>(1)?);
    let add_last = rt.kernel(|cache: &[u32], total: &mut [u32]| {
        total[0] += cache[cache.len() - 1];
    })?;
    let recording = rt.record()?;
    rt.host(0)?.fill(&cache, 0)?;
    for piece in 0..PIECES {
        rt.chip(0)?.fill(&cache.slice(piece..=piece)?, piece as u32)?;
        rt.chip(1)?.submit(&add_last, (cache.slice(..=piece)?, &total))?;
    }
    let graph = recording.finish()?;
    graph.launch(&[]).and_then(|_| graph.launch(&[]))?;
    assert_eq!(total.to_vec()?, [2 * (0..PIECES as u32).sum::<u32>()]);
    rt.close()
}
