//! What a death does to other tasks: queued ones, dependants and bystanders.

use chipfork::{Code, RestartPolicy, WorkerId};
use chipfork_tests::{Gate, GateKey, Rig, assert_says, failure};

use crate::support::{
    cut_short, fill_across_gate, first_cause, incarnation, kill, outcome, rig_with, segfault,
    serving, sum, touch, while_blocked,
};

fn handing_over(hosts: usize, chips: usize) -> Rig {
    rig_with(hosts, chips, |rig| rig.restart(RestartPolicy::worker().hand_over_queued(true)))
}

#[test]
fn queued_tasks_fail_as_never_started_and_are_not_run_again() {
    let rig = Rig::new(0, 1);
    let (chip, gate, runs) = (rig.chip(0).unwrap(), Gate::new(&rig), Gate::new(&rig));
    let touch = rig.kernel(touch).unwrap();
    let running = gate.hold(chip);
    let queued = [(); 5].map(|()| chip.submit(&touch, (runs.key(),)).unwrap());
    kill(&rig, chip);

    assert!(running.is_finished() && queued.iter().all(|task| task.is_finished()));
    assert_says(&cut_short(&running, Code::WorkerDied, true), &["held", "running"]);
    for task in &queued {
        let error = cut_short(task, Code::WorkerDied, false);
        assert_says(&error, &["touch", "never started", "SIGKILL"]);
    }
    assert_eq!(serving(&rig, chip), 1);
    assert_eq!((gate.arrivals(), runs.arrivals()), (1, 0));
}

#[test]
fn a_task_that_finished_before_the_death_keeps_its_value() {
    let rig = Rig::new(1, 0);
    let host = rig.host(0).unwrap();
    let finished = host.submit(&rig.kernel(incarnation).unwrap(), ()).unwrap();
    let fatal = host.submit(&rig.kernel(segfault).unwrap(), ()).unwrap();
    cut_short(&fatal, Code::WorkerDied, true);
    assert_eq!(outcome(&finished).unwrap(), 0);
}

#[test]
fn tasks_on_the_dead_chips_other_streams_end_too() {
    let rig = Rig::new(0, 1);
    let (chip, never) = (rig.chip(0).unwrap(), rig.signal().unwrap());
    let waits = [1, 2, 3].map(|index| chip.stream(index).unwrap().wait_value(&never, 1).unwrap());
    kill(&rig, chip);

    let buffer = rig.fork_shm::<u32>(4).unwrap();
    for (index, wait) in (1..).zip(&waits) {
        cut_short(wait, Code::WorkerDied, false);
        chip.stream(index).unwrap().fill(&buffer, index as u32).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [index as u32; 4]);
    }
}

#[test]
fn a_chain_of_dependants_fails_with_the_first_cause() {
    let rig = Rig::new(1, 2);
    let (gate, chips) = (Gate::new(&rig), rig.chips());
    let [first, second] = [(); 2].map(|()| rig.fork_shm::<u32>(8).unwrap());
    let (fill, sum) = (rig.kernel(fill_across_gate).unwrap(), rig.kernel(sum).unwrap());
    chips[0].submit(&fill, (&first, 1, gate.key())).unwrap();
    let copy = chips[1].copy(&first, &second).unwrap();
    let total = rig.host(0).unwrap().submit(&sum, (&second,)).unwrap();
    gate.await_arrivals(1);
    kill(&rig, &chips[0]);

    let late = chips[1].submit(&sum, (&second,)).unwrap();
    for cause in [
        first_cause(outcome(&copy)),
        first_cause(outcome(&total)),
        first_cause(outcome(&late)),
        first_cause(first.to_vec()),
        first_cause(second.read()),
    ] {
        assert_eq!(cause.code(), Code::WorkerDied);
        assert_eq!(cause.facts().worker, Some(WorkerId::Chip(0)));
        assert_eq!(cause.facts().task.as_deref(), Some("fill_across_gate"));
    }
    rig.close().unwrap();
}

#[test]
fn only_the_range_being_written_is_invalid_until_it_is_overwritten_or_vouched_for() {
    let rig = Rig::new(0, 1);
    let (chip, gate) = (rig.chip(0).unwrap(), Gate::new(&rig));
    let buffer = rig.fork_shm_from(&[9u32; 8]).unwrap();
    let part = |range: std::ops::Range<usize>| buffer.slice(range).unwrap();
    chip.submit(&rig.kernel(fill_across_gate).unwrap(), (&part(2..8), 1, gate.key())).unwrap();
    gate.await_arrivals(1);
    kill(&rig, chip);

    assert_eq!(part(0..2).to_vec().unwrap(), [9, 9]);
    part(2..4).upload(&[2, 2]).unwrap();
    chip.fill(&part(6..8), 3).unwrap();
    failure(buffer.to_vec(), Code::UpstreamFailed);
    part(4..6).mark_valid().unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [9, 9, 2, 2, 1, 9, 3, 3]);
}

#[test]
fn a_writer_that_only_follows_the_dead_reader_runs() {
    fn read_at_gate(_: &[u32], gate: GateKey) {
        gate.pass();
    }
    let rig = Rig::new(0, 2);
    let (gate, chips) = (Gate::new(&rig), rig.chips());
    let buffer = rig.fork_shm_from(&[1u32; 4]).unwrap();
    chips[0].submit(&rig.kernel(read_at_gate).unwrap(), (&buffer, gate.key())).unwrap();
    let writer = chips[1].fill(&buffer, 2).unwrap();
    gate.await_arrivals(1);
    assert!(!writer.is_finished());
    kill(&rig, &chips[0]);

    outcome(&writer).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [2; 4]);
}

#[test]
fn unrelated_work_goes_on() {
    let rig = Rig::new(1, 2);
    let gate = Gate::new(&rig);
    let bystanders = [rig.host(0).unwrap(), rig.chip(1).unwrap()];
    let held = bystanders.map(|worker| gate.hold(worker));
    let incarnation = rig.kernel(incarnation).unwrap();
    let queued = bystanders.map(|worker| worker.submit(&incarnation, ()).unwrap());
    kill(&rig, rig.chip(0).unwrap());

    gate.open();
    held.iter().for_each(|task| outcome(task).unwrap());
    assert_eq!(queued.map(|task| outcome(&task).unwrap()), [0, 0]);
    rig.close().unwrap();
}

#[test]
fn a_submitter_blocked_on_the_full_ring_of_a_worker_that_segfaults_is_released() {
    fn segfault_after(gate: GateKey) {
        gate.pass();
        segfault();
    }
    for policy in [RestartPolicy::worker(), RestartPolicy::never()] {
        let rig = rig_with(1, 0, |rig| rig.ring_slots(4).restart(policy));
        let (host, gate) = (rig.host(0).unwrap(), Gate::new(&rig));
        let incarnation = rig.kernel(incarnation).unwrap();
        let fatal = host.submit(&rig.kernel(segfault_after).unwrap(), (gate.key(),)).unwrap();
        let queued = [(); 3].map(|()| host.submit(&incarnation, ()).unwrap());
        let blocked = while_blocked(|| host.submit(&incarnation, ()), || gate.open());

        assert_says(&cut_short(&fatal, Code::WorkerDied, true), &["SIGSEGV"]);
        queued.iter().for_each(|task| drop(cut_short(task, Code::WorkerDied, false)));
        if policy == RestartPolicy::never() {
            assert_says(&failure(blocked, Code::WorkerDied), &["SIGSEGV", "not replaced"]);
        } else {
            assert_eq!(outcome(&blocked.unwrap()).unwrap(), 1);
        }
    }
}

#[test]
fn handed_over_tasks_run_once_and_in_order_in_the_replacement() {
    fn append(digits: &mut [u32], digit: u32) {
        digits[0] = digits[0] * 10 + digit;
    }
    let rig = handing_over(1, 0);
    let (host, gate) = (rig.host(0).unwrap(), Gate::new(&rig));
    let (digits, append) = (rig.fork_shm::<u32>(1).unwrap(), rig.kernel(append).unwrap());
    let running = gate.hold(host);
    (1..=5).for_each(|digit| drop(host.submit(&append, (&digits, digit)).unwrap()));
    let last = host.submit(&rig.kernel(incarnation).unwrap(), ()).unwrap();
    kill(&rig, host);

    cut_short(&running, Code::WorkerDied, true);
    assert_eq!(outcome(&last).unwrap(), 1);
    assert_eq!((digits.to_vec().unwrap(), gate.arrivals()), (vec![12345], 1));
}

#[test]
fn handed_over_tasks_fail_for_what_died_with_the_worker() {
    let rig = handing_over(0, 1);
    let (chip, gate) = (rig.chip(0).unwrap(), Gate::new(&rig));
    let (torn, private) = (rig.fork_shm::<u32>(2).unwrap(), chip.device_malloc::<u32>(2).unwrap());
    let (sum, incarnation) = (rig.kernel(sum).unwrap(), rig.kernel(incarnation).unwrap());
    chip.submit(&rig.kernel(fill_across_gate).unwrap(), (&torn, 1, gate.key())).unwrap();
    let kept = chip.submit(&incarnation, ()).unwrap();
    let [dependant, lost] = [&torn, &private].map(|input| chip.submit(&sum, (input,)).unwrap());
    let state = chip.state::<()>().unwrap();
    let stateful = chip.submit(&rig.kernel(|_: &mut ()| ()).unwrap(), (&state,)).unwrap();
    let cancelled = chip.submit(&incarnation, ()).unwrap();
    assert!(cancelled.cancel());
    gate.await_arrivals(1);
    kill(&rig, chip);

    assert_eq!(outcome(&kept).unwrap(), 1);
    assert_eq!(first_cause(outcome(&dependant)).code(), Code::WorkerDied);
    failure(outcome(&lost), Code::BackingLost);
    failure(outcome(&stateful), Code::StaleHandle);
    failure(outcome(&cancelled), Code::Cancelled);
    assert_eq!(serving(&rig, chip), 1);
}

#[test]
fn tasks_are_not_handed_over_when_no_replacement_comes() {
    let rig = rig_with(1, 0, |rig| rig.restart(RestartPolicy::never().hand_over_queued(true)));
    let (host, gate) = (rig.host(0).unwrap(), Gate::new(&rig));
    gate.hold(host);
    let queued = host.submit(&rig.kernel(incarnation).unwrap(), ()).unwrap();
    kill(&rig, host);
    cut_short(&queued, Code::WorkerDied, false);
}
