//! `sync` and `close` report what nobody has seen, and close ends whatever hangs.

use chipfork::{Code, Context, RestartPolicy, WorkerId};
use chipfork_tests::{Gate, GateKey, Rig, assert_says, eventually, failure, process};

use crate::support::{
    AGES, BRIEF, cut_short, incarnation, kill, next_death, outcome, rig_with, segfault, touch,
    while_blocked,
};

#[test]
fn close_returns_the_first_cause_of_a_crash_that_nobody_waited_for() {
    fn crash_writing(_: &mut [u32], gate: GateKey) {
        gate.pass();
        segfault();
    }
    let rig = Rig::new(2, 0);
    let (gate, buffer) = (Gate::new(&rig), rig.fork_shm::<u32>(1).unwrap());
    let kernel = rig.kernel(crash_writing).unwrap();
    for host in [1, 1, 0] {
        rig.hosts()[host].submit(&kernel, (&buffer, gate.key())).unwrap();
    }
    gate.open();

    let error = failure(rig.close(), Code::WorkerDied);
    assert_says(&error, &["crash_writing", "SIGSEGV"]);
    let facts = error.facts();
    assert_eq!((facts.worker, facts.started), (Some(WorkerId::Host(1)), Some(true)));
    rig.close().unwrap();
}

#[test]
fn sync_reports_the_earliest_unseen_death_once() {
    let rig = Rig::new(2, 0);
    let events = rig.events().unwrap();
    for host in rig.hosts().iter().rev() {
        host.submit(&rig.kernel(segfault).unwrap(), ()).unwrap();
        next_death(&events);
    }
    assert_eq!(failure(rig.sync(), Code::WorkerDied).facts().worker, Some(WorkerId::Host(1)));
    rig.sync().unwrap();
    rig.close().unwrap();
}

#[test]
fn a_death_seen_through_any_of_its_tasks_is_not_reported_again() {
    let rig = Rig::new(1, 0);
    let (host, gate) = (rig.host(0).unwrap(), Gate::new(&rig));
    gate.hold(host);
    let queued = host.submit(&rig.kernel(incarnation).unwrap(), ()).unwrap();
    kill(&rig, host);
    failure(outcome(&queued), Code::WorkerDied);
    rig.close().unwrap();
}

#[test]
fn an_idle_workers_death_fails_close_only_if_it_was_not_replaced() {
    for (policy, code) in
        [(RestartPolicy::worker(), None), (RestartPolicy::never(), Some(Code::WorkerDied))]
    {
        let rig = rig_with(1, 0, |rig| rig.restart(policy));
        kill(&rig, rig.host(0).unwrap());
        assert_eq!(rig.close().err().map(|error| error.code()), code);
    }
}

#[test]
fn close_ends_a_hung_kernel_its_queue_and_its_waiters_and_host_buffers_stay_readable() {
    let rig = Rig::new(1, 1);
    let (chip, gate, runs) = (rig.chip(0).unwrap(), Gate::new(&rig), Gate::new(&rig));
    let (buffer, touch) = (rig.fork_shm_from(&[1, 2]).unwrap(), rig.kernel(touch).unwrap());
    let pids = [rig.supervisor_pid(), chip.pid(), rig.hosts()[0].pid()].map(Result::unwrap);
    let hung = gate.hold(chip);
    let queued = chip.submit(&touch, (runs.key(),)).unwrap();

    let waited = while_blocked(|| outcome(&hung), || drop(rig.close_within(BRIEF)));
    assert_eq!(failure(waited, Code::Closed).facts().started, Some(true));
    assert_eq!(pids.map(process::state), [None; 3]);
    cut_short(&queued, Code::Closed, false);
    failure(chip.submit(&touch, (runs.key(),)), Code::Closed);
    assert_eq!((buffer.to_vec().unwrap(), runs.arrivals()), (vec![1, 2], 0));
}

#[test]
fn close_raises_the_flag_and_reports_the_task_that_it_cut_short() {
    fn heed(context: &Context<'_>, steps: GateKey) {
        steps.touch();
        eventually("the flag is raised", || context.should_stop());
        steps.touch();
    }
    let rig = rig_with(1, 0, |rig| rig.stop_grace(AGES));
    let steps = Gate::new(&rig);
    rig.host(0).unwrap().submit(&rig.kernel(heed).unwrap(), (steps.key(),)).unwrap();
    steps.await_arrivals(1);
    assert_says(&failure(rig.close_within(BRIEF), Code::Closed), &["heed", "20ms"]);
    assert_eq!(steps.arrivals(), 2);
}

#[test]
fn close_waits_for_tasks_that_need_a_replacement() {
    let rig = Rig::new(1, 0);
    let host = rig.host(0).unwrap();
    kill(&rig, host);
    let task = host.submit(&rig.kernel(incarnation).unwrap(), ()).unwrap();
    rig.close_within(AGES).unwrap();
    assert_eq!(outcome(&task).unwrap(), 1);
}
