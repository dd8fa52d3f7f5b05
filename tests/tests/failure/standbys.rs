//! Successors that are forked ahead, and the steps that warm them up.

use std::sync::Mutex;
use std::time::Duration;

use chipfork::{
    Builder, Code, Error, RestartPolicy, Result, Worker, WorkerId, WorkerInfo, standby,
};
use chipfork_tests::{PATIENCE, Rig, builder, eventually, failure, process};

use crate::support::{AGES, BRIEF, hang, kill, outcome, rig_with, segfault, serving};

/// The steps that this process took as a standby.
static TAKEN: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn warm_up(step: &[u8]) -> Result<()> {
    let step = String::from_utf8_lossy(step).into_owned();
    match step.as_str() {
        "crash" => segfault(),
        "hang" => hang(),
        "kill" => process::kill(std::process::id()),
        _ if step.starts_with("fail") => return Err(Error::invalid("it fails")),
        _ => TAKEN.lock().unwrap().push(step),
    }
    Ok(())
}

fn rig(chips: usize, set: impl FnOnce(Builder) -> Builder) -> Rig {
    rig_with(0, chips, |rig| set(rig.standby(true).warm_up(warm_up)))
}

fn record(rig: &Rig, worker: &Worker, steps: &[&str]) {
    let kernel = rig.kernel(|step: String| standby::record(step.as_bytes()).unwrap()).unwrap();
    for step in steps {
        outcome(&worker.submit(&kernel, (step.to_string(),)).unwrap()).unwrap();
    }
}

fn taken(rig: &Rig, worker: &Worker) -> Vec<String> {
    let kernel = rig.kernel(|| TAKEN.lock().unwrap().clone()).unwrap();
    outcome(&worker.submit(&kernel, ()).unwrap()).unwrap()
}

/// Kills the worker once its standby is warm, and returns the steps that its successor had taken.
#[track_caller]
fn promote(rig: &Rig, worker: &Worker) -> Vec<String> {
    let standby = worker.wait_standby(PATIENCE).unwrap();
    kill(rig, worker);
    assert_eq!(worker.pid().unwrap(), standby);
    taken(rig, worker)
}

#[test]
fn each_successor_has_taken_the_steps_of_all_its_predecessors_once() {
    let rig = rig(2, |rig| rig);
    let chip = rig.chip(1).unwrap();
    record(&rig, chip, &["one", "two", "one"]);
    assert_eq!(promote(&rig, chip), ["one", "two"]);
    record(&rig, chip, &["two", "three"]);
    assert_eq!(promote(&rig, chip), ["one", "two", "three"]);
    assert_eq!(serving(&rig, chip), 2);
    assert!(promote(&rig, rig.chip(0).unwrap()).is_empty());
}

#[test]
fn a_standby_runs_the_hook_when_it_is_promoted_with_its_epoch_and_environment() {
    type Seen = (u32, u32, Option<String>);
    fn hook(worker: &WorkerInfo, (): ()) -> Result<Seen, String> {
        Ok((worker.epoch, worker.incarnation, std::env::var("OWN").ok()))
    }
    let policy = RestartPolicy::group();
    let rig =
        rig(2, |rig| rig.init(hook, ()).restart(policy).worker_env(WorkerId::Chip(1), "OWN", "1"));
    let standbys: Vec<_> =
        rig.chips().iter().map(|it| it.wait_standby(PATIENCE).unwrap()).collect();
    kill(&rig, rig.chip(0).unwrap());
    for (chip, own) in rig.chips().iter().zip([None, Some("1".into())]) {
        assert_eq!(chip.pid().unwrap(), standbys[chip.index()]);
        let (kernel, state) = (rig.kernel(|seen: &mut Seen| seen.clone()), chip.state::<Seen>());
        let seen = chip.submit(&kernel.unwrap(), (&state.unwrap(),)).unwrap();
        assert_eq!(outcome(&seen).unwrap(), (1, 1, own));
        let name = std::fs::read_to_string(format!("/proc/{}/comm", chip.pid().unwrap())).unwrap();
        assert_eq!(name.trim(), format!("chipfork-chip{}", chip.index()));
    }
}

#[test]
fn steps_that_fail_crash_or_hang_are_left_out_quietly() {
    // Long enough for all but the step that hangs, on a busy machine.
    let rig = rig(1, |rig| rig.start_timeout(Duration::from_secs(3)));
    let (chip, events) = (rig.chip(0).unwrap(), rig.events().unwrap());
    record(&rig, chip, &["one", "fail", "crash", "two", "kill", "hang", "three"]);
    chip.wait_standby(PATIENCE).unwrap();
    failure(events.next_timeout(Duration::ZERO), Code::DeadlineExceeded);
    assert_eq!(promote(&rig, chip), ["one", "two", "three"]);
}

#[test]
fn after_eight_failures_standbys_stop_trying() {
    let rig = rig(1, |rig| rig);
    let chip = rig.chip(0).unwrap();
    record(&rig, chip, &["one"]);
    (0..100).for_each(|number| record(&rig, chip, &[&format!("fail {number}")]));
    record(&rig, chip, &["two"]);
    assert_eq!(promote(&rig, chip), ["one"]);
}

#[test]
fn a_standby_that_hangs_or_is_stopped_costs_only_a_cold_start() {
    let rig = rig(2, |rig| rig.start_timeout(AGES));
    let [hung, stopped] = rig.chips() else { unreachable!() };
    let standbys = [hung, stopped].map(|chip| chip.wait_standby(PATIENCE).unwrap());
    record(&rig, hung, &["one", "hang"]);
    failure(hung.wait_standby(BRIEF), Code::DeadlineExceeded);
    eventually("the standby is in a step", || process::all_threads_are(standbys[0], 'S'));
    process::stop(standbys[1]);
    for chip in [hung, stopped] {
        kill(&rig, chip);
        assert_eq!(serving(&rig, chip), 1);
    }
    eventually("the stopped one is gone", || process::state(standbys[1]).is_none());
}

#[test]
fn a_standby_that_dies_is_replaced_and_shows_in_a_snapshot() {
    let rig = rig(1, |rig| rig);
    let chip = rig.chip(0).unwrap();
    record(&rig, chip, &["one"]);
    let first = chip.wait_standby(PATIENCE).unwrap();
    assert!(rig.inspect().unwrap().to_string().contains(&format!("standby: warm, pid {first}")));
    process::kill(first);
    eventually("another is warm", || chip.wait_standby(PATIENCE).unwrap() != first);
    assert_eq!((serving(&rig, chip), promote(&rig, chip)), (0, vec!["one".into()]));
}

#[test]
fn a_standby_ends_with_the_close_the_supervisor_and_its_workers_budget() {
    let ends: [fn(&Rig); 3] = [
        |rig| rig.close().unwrap(),
        |rig| process::kill(rig.inspect().unwrap().supervisor.pid),
        |rig| drop(kill(rig, rig.chip(0).unwrap())),
    ];
    for (number, end) in ends.into_iter().enumerate() {
        let rig = rig(1, |rig| rig.restart(RestartPolicy::worker().budget(0, AGES)));
        let standby = rig.chip(0).unwrap().wait_standby(PATIENCE).unwrap();
        end(&rig);
        assert!(number > 0 || process::state(standby).is_none());
        eventually("the standby is gone", || !process::is_running(standby));
    }
}

#[test]
fn standbys_need_the_option_and_a_policy_that_restarts() {
    failure(Rig::new(1, 0).host(0).unwrap().wait_standby(AGES), Code::InvalidArgument);
    let useless = builder(1, 0).standby(true).restart(RestartPolicy::never());
    failure(useless.start(), Code::InvalidArgument);
}
