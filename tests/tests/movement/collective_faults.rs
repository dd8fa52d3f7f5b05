//! A rank that dies, fails or never comes, in the middle of a collective.

use std::time::Duration;

use chipfork::testing::{self, KillPoint};
use chipfork::{Code, ReduceOp, RestartPolicy, WorkerId};
use chipfork_tests::{Rig, assert_says, eventually, failure};

use crate::support::collective::{Collective, Loaded, Windows};
use crate::support::{forgiving, hold, replace};

const PART: usize = 331;

fn three_ranks(rig: &Rig) -> Windows<f32> {
    Windows::new(rig.group(0..3).unwrap(), PART)
}

/// No result can be read, but for a broadcast's root, which is never written.
fn assert_no_result(collective: Collective, loaded: &Loaded<f32>) {
    let unwritten = usize::from(matches!(collective, Collective::Broadcast(0)));
    for result in &loaded.results[unwritten..] {
        failure(result.to_vec(), Code::UpstreamFailed);
    }
}

#[test]
fn a_death_fails_every_collective_on_every_rank_and_the_group_works_again() {
    let rig = Rig::start(forgiving(3));
    let windows = three_ranks(&rig);
    let points = [KillPoint::TaskReceived, KillPoint::BeforeDispatch, KillPoint::Barrier];
    for (shift, collective) in Collective::KINDS.into_iter().enumerate() {
        for (index, point) in points.iter().enumerate() {
            let victim = (index + shift) % 3;
            let (loaded, _) = windows.load_noise(collective, PART, 1);
            testing::kill_at(&rig.chips()[victim], point.clone()).unwrap();
            let task = loaded.submit();
            let death = failure(task.wait(), Code::WorkerDied);
            assert_eq!(death.facts().worker, Some(WorkerId::Chip(victim)));
            for (rank, task) in task.into_ranks().into_iter().enumerate() {
                let code = if rank == victim { Code::WorkerDied } else { Code::UpstreamFailed };
                assert_says(&failure(task.wait(), code), &[&format!("chip {victim}"), "SIGKILL"]);
            }
            assert_no_result(collective, &loaded);
            windows.check(collective, PART, 2);
        }
    }
    rig.close().unwrap();
}

#[test]
fn a_death_after_the_exchange_fails_the_task_and_leaves_no_wrong_result() {
    let rig = Rig::start(forgiving(3));
    let windows = three_ranks(&rig);
    for collective in Collective::KINDS {
        let (loaded, expected) = windows.load_noise(collective, PART, 1);
        testing::kill_at(&rig.chips()[1], KillPoint::AfterDispatch).unwrap();
        let task = loaded.submit();
        failure(task.wait(), Code::WorkerDied);
        failure(loaded.results[1].to_vec(), Code::UpstreamFailed);
        for (rank, task) in task.into_ranks().into_iter().enumerate() {
            if task.wait().is_ok() {
                loaded.assert_result(rank, &expected[rank]);
            }
        }
        windows.check(collective, PART, 2);
    }
}

#[test]
fn a_death_ends_all_queued_collectives_under_either_restart_scope() {
    for policy in [RestartPolicy::worker(), RestartPolicy::group()] {
        let rig = Rig::start(forgiving(3).restart(policy));
        let windows = three_ranks(&rig);
        let (loaded, _) = windows.load_noise(Collective::AllToAll, PART, 1);
        let _never = hold(&rig, &rig.chips()[2]);
        let queued: Vec<_> = (0..5).map(|_| loaded.submit()).collect();
        replace(&rig.chips()[2]);
        for task in queued {
            failure(task.wait(), Code::WorkerDied);
            assert!(task.into_ranks().into_iter().all(|rank| rank.wait().is_err()));
        }
        windows.check(Collective::AllReduce(ReduceOp::Sum), PART, 2);
    }
}

#[test]
fn a_chip_that_is_not_replaced_ends_its_groups_and_no_others() {
    let rig = Rig::start(forgiving(3).restart(RestartPolicy::never()));
    let windows = three_ranks(&rig);
    testing::kill_at(&rig.chips()[2], KillPoint::Barrier).unwrap();
    let sum = || windows.group.all_reduce(&windows.sources, ReduceOp::Sum);
    failure(sum().unwrap().wait(), Code::WorkerDied);
    assert_says(&failure(sum(), Code::WorkerDied), &["chip 2", "not replaced"]);
    Windows::<f32>::new(rig.group(0..2).unwrap(), PART).check(Collective::AllGather, PART, 1);
}

#[test]
fn one_invalid_source_fails_every_rank() {
    let rig = Rig::new(0, 3);
    let windows = three_ranks(&rig);
    let spoil = rig.kernel(|_: &mut [f32]| Err::<(), _>("spoilt")).unwrap();
    for collective in Collective::KINDS {
        let (loaded, _) = windows.load_noise(collective, PART, 1);
        let release = hold(&rig, &rig.chips()[0]);
        rig.chips()[0].submit(&spoil, (windows.sources[0].slice(5..6).unwrap(),)).unwrap();
        let task = loaded.submit();
        release.set(1).unwrap();
        for rank in task.into_ranks() {
            assert_says(&failure(rank.wait(), Code::UpstreamFailed), &["spoilt"]);
        }
        assert_no_result(collective, &loaded);
    }
}

#[test]
fn a_deadline_ends_a_collective_whose_rank_never_comes() {
    let rig = Rig::start(forgiving(3));
    let mut windows = three_ranks(&rig);
    let patient = windows.group.clone();
    windows.group = patient.with_deadline(Duration::from_millis(20));
    let release = hold(&rig, &rig.chips()[1]);
    for collective in Collective::KINDS {
        let (loaded, _) = windows.load_noise(collective, PART, 1);
        let task = loaded.submit();
        assert_says(&failure(task.wait(), Code::DeadlineExceeded), &["rank 1 (chip 1) is queued"]);
        eventually("every rank has ended", || task.is_finished());
        assert_no_result(collective, &loaded);
        // The held rank still has a claim on the old ones.
        windows = Windows::new(windows.group, PART);
    }
    release.set(1).unwrap();
    windows.group = patient;
    windows.check(Collective::AllReduce(ReduceOp::Max), PART, 2);
}
