//! What waits for what, what runs side by side, and full rings.

use std::sync::atomic::{AtomicU32, Ordering};

use chipfork::{Access, Backing, WorkerInfo};
use chipfork_tests::process::{self, Signal};
use chipfork_tests::{Gate, GateKey, Rig, builder, eventually};

use crate::support::{add, allocate, set_after};

#[test]
fn a_task_waits_exactly_when_it_overlaps_an_earlier_one_and_either_writes() -> chipfork::Result<()>
{
    let rt = Rig::new(0, 2);
    let kernel = rt.dynamic_kernel(|context| {
        serde_json::from_slice::<GateKey>(context.parameters()).unwrap().pass();
        Ok(Vec::new())
    })?;
    let (values, accesses) =
        (rt.fork_shm::<u32>(12)?, [Access::Read, Access::Write, Access::ReadWrite]);
    let ranges =
        [(0..4, false), (8..12, false), (6..6, false), (0..5, true), (7..12, true), (5..6, true)];
    for (first, second) in accesses.map(|first| accesses.map(|second| (first, second))).concat() {
        for (range, overlaps) in ranges.clone() {
            println!("{first:?} of 4..8, then {second:?} of {range:?}");
            let gate = Gate::new(&rt);
            let key = serde_json::to_vec(&gate.key()).unwrap();
            rt.chip(0)?.submit_dynamic(&kernel, &[values.slice(4..8)?.arg(first)], &key)?;
            gate.await_arrivals(1);
            let later =
                rt.chip(1)?.submit_dynamic(&kernel, &[values.slice(range)?.arg(second)], &key)?;
            if overlaps && (first.writes() || second.writes()) {
                // A worker that sleeps has seen its task, and is either in it or waiting before it.
                let pid = rt.chip(1)?.pid()?;
                eventually("the worker sleeps", || process::state(pid) == Some('S'));
                assert_eq!(gate.arrivals(), 1);
            } else {
                gate.await_arrivals(2);
            }
            gate.open();
            later.wait()?;
        }
    }
    rt.close()
}

#[test]
fn writers_of_disjoint_slices_run_at_the_same_time() -> chipfork::Result<()> {
    let rt = Rig::new(0, 3);
    for backing in [Backing::ForkShm, Backing::PosixShm, Backing::VmmWindow] {
        let (gate, values) = (Gate::new(&rt), allocate::<u32>(&rt, backing, 6)?);
        for (index, chip) in rt.chips().iter().enumerate() {
            let part = values.slice(2 * index..2 * index + 2)?;
            chip.submit(&rt.kernel(set_after)?, (gate.key(), part, index as u32 + 1))?;
        }
        gate.await_arrivals(3);
        gate.open();
        assert_eq!(values.to_vec()?, [1, 1, 2, 2, 3, 3], "{backing}");
    }
    Ok(())
}

#[test]
fn workers_hand_over_to_each_other_without_the_supervisor() -> chipfork::Result<()> {
    let rt = Rig::new(1, 1);
    let (gate, counter) = (Gate::new(&rt), rt.fork_shm::<u32>(1)?);
    let count = rt.kernel(|gate: GateKey, counter: &mut [u32]| {
        add(counter, 1);
        gate.touch();
    })?;
    let supervisor = rt.supervisor_pid()?;
    process::stop(supervisor);
    for worker in [rt.host(0)?, rt.chip(0)?].repeat(100) {
        worker.submit(&count, (gate.key(), &counter))?;
    }
    gate.await_arrivals(200);
    let total = counter.to_vec();
    process::signal(supervisor, Signal::CONT);
    assert_eq!(total?, [200]);
    Ok(())
}

#[test]
fn a_full_ring_holds_back_its_submitters_and_nobody_else() -> chipfork::Result<()> {
    let rt = Rig::start(builder(2, 0).ring_slots(4));
    let (gate, add, counter) = (Gate::new(&rt), rt.kernel(add)?, rt.fork_shm::<u32>(1)?);
    let (full, submitted) = (rt.host(0)?, AtomicU32::new(0));
    gate.hold(full);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                for _ in 0..10 {
                    full.submit(&add, (&counter, 1)).unwrap();
                    submitted.fetch_add(1, Ordering::SeqCst);
                }
            });
        }
        eventually("the ring is full", || submitted.load(Ordering::SeqCst) >= 3);
        let elsewhere = rt.fork_shm::<u32>(1)?;
        (0..50).try_for_each(|_| rt.host(1)?.submit(&add, (&elsewhere, 1))?.wait())?;
        let accepted = submitted.load(Ordering::SeqCst);
        gate.open();
        assert_eq!((accepted, elsewhere.to_vec()?), (3, vec![50]));
        Ok::<_, chipfork::Error>(())
    })?;
    assert_eq!(counter.to_vec()?, [30]);
    Ok(())
}

#[test]
fn threads_on_a_tiny_ring_lose_repeat_and_reorder_nothing() -> chipfork::Result<()> {
    const THREADS: usize = 4;
    /// Counts each thread's tasks, and returns how many came before this one.
    fn tally(counts: &mut [u32; THREADS], thread: usize, total: &mut [u32]) -> u32 {
        add(total, 1);
        counts[thread] += 1;
        counts[thread] - 1
    }
    for slots in [1, 2, 8] {
        let zeros = |_: &WorkerInfo, (): ()| Ok::<_, String>([0u32; THREADS]);
        let rt = Rig::start(builder(2, 0).ring_slots(slots).init(zeros, ()));
        let (kernel, total) = (rt.kernel(tally)?, rt.fork_shm::<u32>(1)?);
        let run = |thread: usize| {
            let host = rt.host(thread % 2)?;
            let state = host.state()?;
            let tasks: Vec<_> =
                (0..200).map(|_| host.submit(&kernel, (&state, thread, &total))).collect();
            tasks.into_iter().map(|task| task?.wait()).collect::<chipfork::Result<Vec<_>>>()
        };
        std::thread::scope(|scope| {
            for thread in 0..THREADS {
                scope.spawn(move || assert_eq!(run(thread).unwrap(), Vec::from_iter(0..200)));
            }
        });
        assert_eq!(total.to_vec()?, [200 * THREADS as u32]);
    }
    Ok(())
}
