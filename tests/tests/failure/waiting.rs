//! Cancelling, waiting with a timeout, and waking workers that sleep.

use std::time::{Duration, Instant};

use chipfork::{Access, Code};
use chipfork_tests::{Gate, PATIENCE, Rig, assert_says, eventually, failure, process};

use crate::support::{
    BRIEF, cut_short, fill_across_gate, first_cause, incarnation, outcome, rig_with, serving, sum,
    touch, while_blocked,
};

#[test]
fn a_cancelled_task_ends_at_once_never_runs_and_is_no_failure_of_the_runtime() {
    let rig = Rig::new(1, 0);
    let (host, gate, runs) = (rig.host(0).unwrap(), Gate::new(&rig), Gate::new(&rig));
    let touch = rig.kernel(touch).unwrap();
    gate.hold(host);
    let [_, seen, unseen, _] = [(); 4].map(|()| host.submit(&touch, (runs.key(),)).unwrap());

    assert!(seen.cancel() && unseen.cancel() && seen.is_finished());
    assert!(!seen.cancel(), "it has ended already");
    assert_says(&cut_short(&seen, Code::Cancelled, false), &["touch"]);
    gate.open();
    rig.sync().unwrap();
    assert_eq!(runs.arrivals(), 2);
}

#[test]
fn a_task_that_has_started_or_ended_cannot_be_cancelled() {
    let rig = Rig::new(1, 0);
    let gate = Gate::new(&rig);
    let task = gate.hold(rig.host(0).unwrap());
    assert!(!task.cancel());
    gate.open();
    rig.sync().unwrap();
    assert!(!task.cancel());
    outcome(&task).unwrap();
}

#[test]
fn a_cancelled_writer_fails_its_readers_and_still_keeps_later_writers_in_order() {
    let rig = Rig::new(3, 0);
    let [first, second, third] = rig.hosts() else { unreachable!() };
    let (gate, buffer) = (Gate::new(&rig), rig.fork_shm::<u32>(2).unwrap());
    first.submit(&rig.kernel(fill_across_gate).unwrap(), (&buffer, 1, gate.key())).unwrap();
    let cancelled = second.fill(&buffer, 2).unwrap();
    let reader = second.submit(&rig.kernel(sum).unwrap(), (&buffer,)).unwrap();
    let last = third.fill(&buffer, 3).unwrap();

    assert!(cancelled.cancel());
    assert_eq!(first_cause(outcome(&reader)).code(), Code::Cancelled);
    assert_eq!(serving(&rig, second), 0);
    failure(last.wait_timeout(BRIEF), Code::DeadlineExceeded);
    gate.open();
    assert_eq!(buffer.to_vec().unwrap(), [3, 3]);
}

#[test]
fn cancel_wakes_a_thread_that_waits_and_a_stream_that_waits_for_a_signal() {
    let rig = Rig::new(1, 0);
    let host = rig.host(0).unwrap();
    let wait = host.wait_value(&rig.signal().unwrap(), 1).unwrap();
    failure(while_blocked(|| outcome(&wait), || assert!(wait.cancel())), Code::Cancelled);
    assert_eq!(serving(&rig, host), 0);
}

#[test]
fn in_a_race_with_the_start_a_task_is_either_cancelled_or_run() {
    let rig = Rig::new(1, 0);
    let (host, runs) = (rig.host(0).unwrap(), Gate::new(&rig));
    let (touch, mut ran) = (rig.kernel(touch).unwrap(), 0);
    for spins in 0..5000 {
        let task = host.submit(&touch, (runs.key(),)).unwrap();
        (0..spins % 500).for_each(|_| std::hint::spin_loop());
        let cancelled = task.cancel();
        let code = outcome(&task).err().map(|error| error.code());
        assert_eq!(code, cancelled.then_some(Code::Cancelled));
        ran += u32::from(!cancelled);
    }
    rig.sync().unwrap();
    assert_eq!(runs.arrivals(), ran);
}

#[test]
fn every_timed_wait_ends_after_its_timeout_and_the_task_goes_on() {
    let rig = Rig::new(0, 1);
    let (chip, gate) = (rig.chip(0).unwrap(), Gate::new(&rig));
    let buffer = rig.fork_shm::<u32>(2).unwrap();
    let task = chip.submit(&rig.kernel(fill_across_gate).unwrap(), (&buffer, 5, gate.key()));
    let task = task.unwrap();
    let group = rig.group([0]).unwrap().submit(&rig.kernel(incarnation).unwrap(), [()]).unwrap();
    let waits: [&dyn Fn(Duration) -> chipfork::Result<()>; 4] = [
        &|timeout| task.wait_timeout(timeout),
        &|timeout| group.wait_timeout(timeout).map(drop),
        &|timeout| buffer.wait_timeout(Access::Read, timeout),
        &|timeout| rig.sync_timeout(timeout),
    ];
    for (wait, timeout) in waits.iter().flat_map(|wait| [(wait, Duration::ZERO), (wait, BRIEF)]) {
        let began = Instant::now();
        assert_says(&failure(wait(timeout), Code::DeadlineExceeded), &["timeout", "chip 0"]);
        assert!(began.elapsed() >= timeout);
        assert!(!task.is_finished() && !group.is_finished());
    }
    gate.open();
    for timeout in [PATIENCE, Duration::MAX, Duration::ZERO] {
        waits.iter().for_each(|wait| wait(timeout).unwrap());
    }
    assert_eq!(buffer.to_vec().unwrap(), [5, 5]);
}

#[test]
fn eight_idle_workers_fall_asleep_and_miss_no_task() {
    let rig = Rig::new(4, 4);
    let chips = rig.chips().iter().map(|chip| &**chip);
    let workers: Vec<_> = rig.hosts().iter().chain(chips).collect();
    for worker in workers.iter().cycle().take(40) {
        let pid = worker.pid().unwrap();
        // The idle time is the input here.
        std::thread::sleep(BRIEF);
        eventually("the worker sleeps", || process::all_threads_are(pid, 'S'));
        assert_eq!(serving(&rig, worker), 0);
    }
}

#[test]
fn no_wake_up_is_lost_while_either_side_is_falling_asleep() {
    fn spin(time: Duration) {
        let began = Instant::now();
        while began.elapsed() < time {}
    }
    let rig = Rig::new(1, 0);
    let (kernel, mut random) = (rig.kernel(spin).unwrap(), fastrand::Rng::with_seed(29));
    // Across the spinning, yielding and sleeping phases of a wait.
    let mut pause = || Duration::from_nanos(random.u64(..120_000));
    for _ in 0..2000 {
        spin(pause());
        let began = Instant::now();
        outcome(&rig.host(0).unwrap().submit(&kernel, (pause(),)).unwrap()).unwrap();
        assert!(began.elapsed() < PATIENCE, "only the timeout woke the waiter");
    }
}

/// On a large ring, a submitter would rather wait until half of it has emptied.
#[test]
fn a_submit_to_a_full_ring_returns_though_a_queued_task_waits_for_the_submitter() {
    const SLOTS: usize = 256;
    let rig = rig_with(1, 0, |rig| rig.ring_slots(SLOTS));
    let (host, gate, signal) = (rig.host(0).unwrap(), Gate::new(&rig), rig.signal().unwrap());
    let idle = rig.kernel(|| ()).unwrap();
    gate.hold(host);
    host.wait_value(&signal, 1).unwrap();
    (2..SLOTS).for_each(|_| drop(host.submit(&idle, ()).unwrap()));
    let last = while_blocked(|| host.submit(&idle, ()).unwrap(), || gate.open());
    assert!(!last.is_finished());
    signal.set(1).unwrap();
    outcome(&last).unwrap();
}
