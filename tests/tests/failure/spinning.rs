//! A runtime with a `spin`. Whether its threads poll depends on the machine's load, so these tests
//! check what must hold either way. The policy has tests of its own in `chipfork-protocol`.

use std::time::Duration;

use chipfork::{Code, Context, ReduceOp, Result, Runtime};
use chipfork_tests::{Gate, GateKey, PATIENCE, Rig, eventually, failure, process};

use crate::stopping::heed;
use crate::support::{AGES, BRIEF, cut_short, kill, outcome, rig_with, serving, while_blocked};

fn endless(chips: usize) -> Rig {
    rig_with(0, chips, |rig| rig.spin(Duration::MAX).stop_grace(AGES))
}

fn await_sleep(runtime: &Runtime) {
    for pid in runtime.chips().iter().map(|chip| chip.pid().unwrap()) {
        eventually("the worker sleeps", || process::all_threads_are(pid, 'S'));
    }
}

/// Rank 1 comes once the gate is open.
fn meet(context: &Context<'_>, gate: GateKey, at_barrier: bool) -> Result<u32> {
    if context.rank() == 1 {
        gate.pass()
    } else {
        gate.touch()
    }
    if at_barrier {
        context.barrier()?;
    }
    let mut sum = [1u32];
    context.comm().all_reduce(&mut sum, ReduceOp::Sum).map(|()| sum[0])
}

#[test]
fn streams_that_have_had_no_task_and_service_streams_sleep() {
    let rig = endless(1);
    let _buffer = rig.chip(0).unwrap().device_malloc::<u8>(64).unwrap();
    await_sleep(&rig);
}

#[test]
fn a_worker_and_its_waiter_sleep_once_the_spin_has_passed() {
    let rig = rig_with(0, 1, |rig| rig.spin(BRIEF));
    let (chip, gate) = (rig.chip(0).unwrap(), Gate::new(&rig));
    let task = gate.hold(chip);
    // Each of these waits is shorter than the spin.
    while_blocked(|| while task.wait_ready(BRIEF / 4).is_err() {}, || gate.open());
    await_sleep(&rig);
    assert_eq!(serving(&rig, chip), 0);
}

#[test]
fn a_rank_sleeps_for_a_late_peer_once_the_spin_has_passed() {
    let rig = rig_with(0, 2, |rig| rig.spin(BRIEF));
    let (group, meet) = (rig.group(0..2).unwrap(), rig.kernel(meet).unwrap());
    for at_barrier in [false, true] {
        let gate = Gate::new(&rig);
        let task = group.submit(&meet, [(gate.key(), at_barrier); 2]).unwrap();
        gate.await_arrivals(2);
        await_sleep(&rig);
        gate.open();
        assert_eq!(task.wait_timeout(PATIENCE).unwrap(), [2, 2]);
    }
}

#[test]
fn an_endless_spin_delays_no_timeout_deadline_death_restart_or_close() {
    let rig = endless(1);
    let (chip, gate, heed) = (rig.chip(0).unwrap(), Gate::new(&rig), rig.kernel(heed).unwrap());
    let late = chip.with_deadline(BRIEF).submit(&heed, (Gate::new(&rig).key(),)).unwrap();
    failure(outcome(&late), Code::DeadlineExceeded);

    let held = gate.hold(chip);
    failure(held.wait_timeout(BRIEF), Code::DeadlineExceeded);
    process::kill(chip.pid().unwrap());
    cut_short(&held, Code::WorkerDied, true);
    assert_eq!(serving(&rig, chip), 1);

    let pid = chip.pid().unwrap();
    rig.close().unwrap();
    assert!(!process::is_running(pid));
}

#[test]
fn a_rank_that_polls_without_end_notices_its_peers_death() {
    for at_barrier in [false, true] {
        let rig = endless(2);
        let (group, gate) = (rig.group(0..2).unwrap(), Gate::new(&rig));
        let task = group.submit(&rig.kernel(meet).unwrap(), [(gate.key(), at_barrier); 2]);
        let ranks = task.unwrap().into_ranks();
        gate.await_arrivals(2);
        kill(&rig, rig.chip(1).unwrap());
        failure(outcome(&ranks[0]), Code::UpstreamFailed);
        failure(outcome(&ranks[1]), Code::WorkerDied);
    }
}
