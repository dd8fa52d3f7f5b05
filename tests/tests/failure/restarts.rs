//! Restart policies, and the events that tell of them.

use std::time::{Duration, Instant};

use chipfork::{Code, Context, Event, RestartPolicy, Worker, WorkerId, WorkerStatus};
use chipfork_tests::{Gate, PATIENCE, Rig, assert_says, eventually, failure, process};

use crate::support::{
    AGES, BRIEF, Death, cut_short, forbid_core_files, incarnation, kill, next_death, outcome,
    rig_with, serving,
};

/// The epoch and incarnation of every worker, hosts first.
pub fn generations(rig: &Rig) -> Vec<(u32, u32)> {
    fn generation(context: &Context<'_>) -> (u32, u32) {
        (context.worker().epoch, context.worker().incarnation)
    }
    let kernel = rig.kernel(generation).unwrap();
    let ask = |worker: &Worker| outcome(&worker.submit(&kernel, ()).unwrap()).unwrap();
    rig.hosts().iter().map(ask).chain(rig.chips().iter().map(|chip| ask(chip))).collect()
}

#[test]
fn by_default_only_the_dead_worker_is_replaced_within_the_same_epoch() {
    let rig = Rig::new(1, 2);
    kill(&rig, &rig.chips()[1]);
    kill(&rig, &rig.chips()[1]);
    assert_eq!(generations(&rig), [(0, 0), (0, 0), (0, 2)]);
}

#[test]
fn group_scope_replaces_all_workers_of_that_kind_in_a_new_epoch() {
    let rig = rig_with(2, 3, |rig| rig.restart(RestartPolicy::group()));
    kill(&rig, &rig.chips()[1]);
    assert_eq!(generations(&rig), [(0, 0), (0, 0), (1, 1), (1, 1), (1, 1)]);
    kill(&rig, &rig.chips()[2]);
    kill(&rig, &rig.hosts()[0]);
    assert_eq!(generations(&rig), [(1, 1), (1, 1), (2, 2), (2, 2), (2, 2)]);
}

#[test]
fn a_group_restart_reports_the_first_death_first_and_blames_it_for_the_others() {
    let rig = rig_with(0, 3, |rig| rig.restart(RestartPolicy::group()));
    let (gate, events) = (Gate::new(&rig), rig.events().unwrap());
    let innocent = gate.hold(&rig.chips()[0]);
    process::signal(rig.chips()[2].pid().unwrap(), process::Signal::TERM);

    let first = next_death(&events);
    assert_eq!(
        (first.worker, first.error.facts().signal),
        (WorkerId::Chip(2), Some(libc::SIGTERM))
    );
    let mut others = [(); 2].map(|()| next_death(&events).worker);
    others.sort();
    assert_eq!(others, [WorkerId::Chip(0), WorkerId::Chip(1)]);
    assert_says(&cut_short(&innocent, Code::WorkerDied, true), &["group restarts", "chip 2"]);
}

#[test]
fn of_deaths_that_the_supervisor_finds_together_the_likeliest_cause_is_first() {
    use process::Signal;
    // The signals in the order sent, and the chips in the order reported.
    let cases = [
        ([(2, Signal::KILL), (0, Signal::KILL)], [2, 0, 1]),
        ([(2, Signal::ABORT), (0, Signal::ABORT)], [2, 0, 1]),
        ([(0, Signal::ABORT), (2, Signal::KILL)], [2, 0, 1]),
        ([(0, Signal::TERM), (1, Signal::ABORT)], [0, 1, 2]),
    ];
    for (signals, order) in cases {
        let rig = rig_with(0, 3, |rig| rig.restart(RestartPolicy::group()));
        let forbid = rig.kernel(forbid_core_files).unwrap();
        rig.group(0..3).unwrap().submit(&forbid, [(); 3]).unwrap().wait().unwrap();
        let (supervisor, events) = (rig.supervisor_pid().unwrap(), rig.events().unwrap());
        process::stop(supervisor);
        for (chip, signal) in signals {
            let pid = rig.chips()[chip].pid().unwrap();
            process::signal(pid, signal);
            eventually("the worker exits", || process::all_threads_are(pid, 'Z'));
        }
        process::signal(supervisor, Signal::CONT);

        let deaths = [(); 3].map(|()| next_death(&events));
        assert_eq!(deaths.each_ref().map(|death| death.worker), order.map(WorkerId::Chip));
        for Death { error, .. } in &deaths[..2] {
            assert!(!error.message().contains("group restarts"), "{error}");
        }
        assert_says(&deaths[2].error, &[&format!("restarts after the death of chip {}", order[0])]);
    }
}

#[test]
fn under_never_the_place_stays_empty_and_every_call_says_why() {
    let rig = rig_with(0, 2, |rig| rig.restart(RestartPolicy::never()));
    let chip = rig.chip(0).unwrap();
    assert!(!kill(&rig, chip).will_be_replaced);

    assert_eq!(chip.status(), WorkerStatus::Gone);
    for result in [
        chip.submit(&rig.kernel(incarnation).unwrap(), ()).map(drop),
        rig.group([1, 0]).unwrap().submit(&rig.kernel(incarnation).unwrap(), [(), ()]).map(drop),
        chip.pid().map(drop),
        chip.wait_ready(PATIENCE).map(drop),
        chip.state::<()>().map(drop),
        chip.memory().map(drop),
        chip.device_malloc::<u8>(1).map(drop),
        chip.vmm_window::<u8>(1, &[]).map(drop),
    ] {
        assert_says(&failure(result, Code::WorkerDied), &["chip 0", "SIGKILL", "`never`"]);
    }
    assert_eq!(serving(&rig, rig.chip(1).unwrap()), 0);
    rig.close().unwrap();
}

#[test]
fn any_host_passes_over_a_worker_that_is_gone() {
    let rig = rig_with(2, 0, |rig| rig.restart(RestartPolicy::never()));
    let gate = Gate::new(&rig);
    gate.hold(&rig.hosts()[1]);
    kill(&rig, &rig.hosts()[0]);
    assert_eq!(rig.any_host().unwrap().id(), WorkerId::Host(1));
}

#[test]
fn each_worker_has_its_own_budget_and_is_given_up_past_it() {
    let rig = rig_with(2, 0, |rig| rig.restart(RestartPolicy::worker().budget(2, AGES)));
    let [first, second] = rig.hosts() else { unreachable!() };
    assert_eq!([(); 3].map(|()| kill(&rig, first).will_be_replaced), [true, true, false]);
    assert_says(&failure(first.pid(), Code::WorkerDied), &["budget of 2"]);
    assert!(kill(&rig, second).will_be_replaced);
    assert_eq!(serving(&rig, second), 1);
}

#[test]
fn a_group_shares_one_budget_and_is_given_up_whole() {
    let rig = rig_with(1, 2, |rig| rig.restart(RestartPolicy::group().budget(2, AGES)));
    let replaced = [0, 1, 0].map(|index| kill(&rig, &rig.chips()[index]).will_be_replaced);
    assert_eq!(replaced, [true, true, false]);
    for chip in rig.chips() {
        assert_says(&failure(chip.pid(), Code::WorkerDied), &["budget of 2"]);
    }
    assert_eq!(serving(&rig, rig.host(0).unwrap()), 0);
}

#[test]
fn restarts_older_than_the_period_do_not_count() {
    let rig = rig_with(1, 0, |rig| rig.restart(RestartPolicy::worker().budget(1, BRIEF)));
    for _ in 0..3 {
        assert!(kill(&rig, rig.host(0).unwrap()).will_be_replaced);
        // The passing of the period is what is tested.
        std::thread::sleep(BRIEF);
    }
}

#[test]
fn back_off_doubles_from_the_second_restart() {
    let first = Duration::from_millis(40);
    let rig = rig_with(1, 0, |rig| rig.restart(RestartPolicy::worker().backoff(first, AGES)));
    let host = rig.host(0).unwrap();
    kill(&rig, host);
    for factor in [1, 2, 4] {
        host.wait_ready(PATIENCE).unwrap();
        let began = Instant::now();
        kill(&rig, host);
        host.wait_ready(PATIENCE).unwrap();
        assert!(began.elapsed() >= first * factor);
    }
}

#[test]
fn back_off_never_exceeds_its_longest() {
    let rig = rig_with(1, 0, |rig| rig.restart(RestartPolicy::worker().backoff(AGES, BRIEF)));
    let host = rig.host(0).unwrap();
    for incarnation in 1..=3 {
        kill(&rig, host);
        assert_eq!(host.wait_ready(PATIENCE).unwrap(), incarnation);
    }
}

#[test]
fn the_first_restart_has_no_back_off_and_a_long_one_holds_up_only_that_workers_tasks() {
    let rig = rig_with(2, 0, |rig| rig.restart(RestartPolicy::worker().backoff(AGES, AGES)));
    let [host, other] = rig.hosts() else { unreachable!() };
    kill(&rig, host);
    assert_eq!(serving(&rig, host), 1);
    assert!(kill(&rig, host).will_be_replaced);

    let incarnation = rig.kernel(incarnation).unwrap();
    let waiting = host.submit(&incarnation, ()).unwrap();
    let hurried = host.with_deadline(BRIEF).submit(&incarnation, ()).unwrap();
    cut_short(&hurried, Code::DeadlineExceeded, false);
    failure(host.wait_ready(BRIEF), Code::DeadlineExceeded);
    assert_eq!(host.status(), WorkerStatus::Starting);
    kill(&rig, other);
    assert_eq!(serving(&rig, other), 1);
    failure(rig.close_within(BRIEF), Code::Closed);
    cut_short(&waiting, Code::Closed, false);
}

#[test]
fn every_subscriber_hears_of_an_idle_workers_death_and_then_of_its_replacement() {
    let rig = Rig::new(1, 1);
    let subscribers = [(); 2].map(|()| rig.events().unwrap());
    drop(rig.events().unwrap());
    let (chip, id) = (rig.chip(0).unwrap(), WorkerId::Chip(0));
    let old_pid = chip.pid().unwrap();
    process::kill(old_pid);

    for events in &subscribers {
        let death = next_death(events);
        assert_eq!((death.worker, death.incarnation, death.pid), (id, 0, old_pid));
        assert!(death.will_be_replaced);
        assert_eq!(death.error.code(), Code::WorkerDied);
        assert_eq!(death.error.facts().signal, Some(libc::SIGKILL));
        let event = events.next_timeout(PATIENCE).unwrap();
        let Event::Replaced { worker, incarnation, pid, .. } = event else { panic!("{event:?}") };
        assert_eq!((worker, incarnation, pid), (id, 1, chip.pid().unwrap()));
        assert!(pid != old_pid && chip.status() == WorkerStatus::Ready);
    }
    failure(rig.events().unwrap().next_timeout(BRIEF), Code::DeadlineExceeded);
}

#[test]
fn events_end_with_the_runtime_and_closing_is_no_death() {
    let rig = Rig::new(1, 1);
    let events = rig.events().unwrap();
    rig.close().unwrap();
    failure(events.next_timeout(PATIENCE), Code::Closed);
    assert_eq!(rig.events().unwrap().count(), 0);
}
