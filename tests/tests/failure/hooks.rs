//! Init hooks that fail, crash or hang: at the start, and in a replacement.

use std::path::PathBuf;
use std::time::Duration;

use chipfork::{Code, Error, RestartPolicy, WorkerId, WorkerInfo, WorkerStatus};
use chipfork_tests::{Rig, assert_says, builder, deadline, eventually, failure, process};
use serde::{Deserialize, Serialize};

use crate::support::{
    AGES, BRIEF, cut_short, hang, incarnation, kill, next_death, outcome, rig_with, segfault,
    serving,
};

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Mishap {
    Refuse,
    Panic,
    Crash,
    Hang,
}

/// A hook in which `mishap` befalls the first so many `replacements` of rank 0.
fn unlucky(worker: &WorkerInfo, (mishap, replacements): (Mishap, u32)) -> Result<(), String> {
    match mishap {
        _ if worker.rank > 0 || !(1..=replacements).contains(&worker.incarnation) => {}
        Mishap::Refuse => return Err("the weights are missing".into()),
        Mishap::Panic => panic!("the weights are torn"),
        Mishap::Crash => segfault(),
        Mishap::Hang => hang(),
    }
    Ok(())
}

/// Kills chip 0, whose first replacement must fail and whose second must work.
fn failure_of_first_replacement(rig: &Rig) -> Error {
    let (chip, events) = (rig.chip(0).unwrap(), rig.events().unwrap());
    kill(rig, chip);
    let [_, death] = [(); 2].map(|()| next_death(&events));
    assert_eq!((death.error.code(), death.incarnation), (Code::StartFailed, 1));
    assert_eq!(death.error.facts().phase.as_deref(), Some("running its init hook"));
    assert!(death.will_be_replaced && process::state(death.pid).is_none());
    assert_eq!(serving(rig, chip), 2);
    death.error
}

#[test]
fn a_replacement_whose_hook_fails_is_itself_replaced() {
    for (mishap, words) in [
        (Mishap::Refuse, "the weights are missing"),
        (Mishap::Panic, "the weights are torn"),
        (Mishap::Crash, "SIGSEGV"),
    ] {
        let rig = rig_with(0, 1, |rig| rig.init(unlucky, (mishap, 1)));
        assert_says(&failure_of_first_replacement(&rig), &["chip 0", words]);
    }
}

#[test]
fn a_replacement_whose_hook_hangs_is_killed_at_the_start_timeout() {
    // Long enough for the hooks that do not hang, on a busy machine.
    let timeout = Duration::from_secs(3);
    let rig = rig_with(0, 1, |rig| rig.init(unlucky, (Mishap::Hang, 1)).start_timeout(timeout));
    assert_says(&failure_of_first_replacement(&rig), &["start timeout of 3s"]);
}

#[test]
fn a_hook_that_keeps_failing_spends_the_budget_and_ends_the_waiting_tasks() {
    for policy in [RestartPolicy::worker(), RestartPolicy::group()] {
        let policy = policy.budget(3, AGES).hand_over_queued(true);
        let rig = rig_with(0, 2, |rig| rig.init(unlucky, (Mishap::Refuse, 99)).restart(policy));
        let (chip, never) = (rig.chip(0).unwrap(), rig.signal().unwrap());
        let waiting = chip.wait_value(&never, 1).unwrap();
        kill(&rig, chip);

        let error = cut_short(&waiting, Code::StartFailed, false);
        assert_says(&error, &["the weights are missing"]);
        let error = failure(chip.pid(), Code::WorkerDied);
        assert_says(&error, &["the weights are missing", "budget of 3"]);
        assert_eq!(chip.status(), WorkerStatus::Gone);
    }
}

#[test]
fn a_replacement_that_hangs_in_its_hook_holds_up_neither_others_nor_close() {
    let rig = rig_with(0, 2, |rig| rig.init(unlucky, (Mishap::Hang, 1)).start_timeout(AGES));
    let [hung, other] = rig.chips() else { unreachable!() };
    kill(&rig, hung);
    let waiting = hung.submit(&rig.kernel(incarnation).unwrap(), ()).unwrap();
    kill(&rig, other);
    assert_eq!(serving(&rig, other), 1);
    failure(rig.close_within(BRIEF), Code::Closed);
    cut_short(&waiting, Code::Closed, false);
}

#[test]
fn a_replacement_runs_the_hook_again_with_its_rank_epoch_and_incarnation() {
    type Seen = (usize, usize, u32, u32);
    fn hook(worker: &WorkerInfo, (): ()) -> Result<Seen, String> {
        Ok((worker.rank, worker.world_size, worker.epoch, worker.incarnation))
    }
    for (policy, epoch) in [(RestartPolicy::worker(), 0), (RestartPolicy::group(), 1)] {
        let rig = rig_with(1, 3, |rig| rig.init(hook, ()).restart(policy));
        let chip = rig.chip(2).unwrap();
        kill(&rig, chip);
        let (kernel, state) = (rig.kernel(|seen: &mut Seen| *seen), chip.state::<Seen>());
        let seen = chip.submit(&kernel.unwrap(), (&state.unwrap(),)).unwrap();
        assert_eq!(outcome(&seen).unwrap(), (2, 3, epoch, 1));
    }
}

#[test]
fn a_rank_killed_in_its_hook_fails_the_start_while_the_others_wait_for_it() {
    /// Each rank leaves its own pid and the supervisor's as the names of files.
    fn rendezvous(worker: &WorkerInfo, directory: PathBuf) -> std::io::Result<()> {
        for pid in [std::os::unix::process::parent_id(), std::process::id()] {
            std::fs::write(directory.join(pid.to_string()), "")?;
        }
        if worker.rank == 3 {
            eventually("all ranks wait", || directory.read_dir().unwrap().count() == 5);
            process::kill(std::process::id());
        }
        hang();
        Ok(())
    }
    let (_deadline, directory) = (deadline::start(), tempfile::tempdir().unwrap());
    let ranks = builder(0, 4).init(rendezvous, directory.path().to_owned());

    let error = failure(ranks.start_timeout(AGES).start(), Code::StartFailed);
    assert_says(&error, &["chip 3", "SIGKILL", "init hook"]);
    let facts = error.facts();
    assert_eq!((facts.worker, facts.signal), (Some(WorkerId::Chip(3)), Some(libc::SIGKILL)));
    assert_eq!(facts.phase.as_deref(), Some("running its init hook"));
    let names = directory.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let states = names.map(|pid| process::state(pid.to_str().unwrap().parse().unwrap()));
    assert_eq!(states.collect::<Vec<_>>(), [None; 5]);
}
