//! One kernel on several chips: results, errors, barriers, and one order for all ranks.

use std::time::Duration;

use chipfork::{Access, Code, Context, Error, GroupTask, Result, WorkerId};
use chipfork_tests::{Gate, GateKey, PATIENCE, Rig, assert_says, builder, failure};
use serde::{Deserialize, Serialize};

use crate::support::hold;

/// What a rank does in [`act`].
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Role {
    /// Counts its arrival at the gate, and enters the barrier.
    Meet,
    /// The same, but pretends that the barrier held.
    IgnoreBarrier,
    /// Waits at the gate, and enters the barrier.
    MeetLate,
    /// Waits at the gate, and fails.
    FailLate,
    Fail,
    Return,
}

impl chipfork::Value for Role {}

fn act(context: &Context<'_>, role: Role, gate: GateKey) -> Result<usize> {
    match role {
        Role::Meet | Role::IgnoreBarrier => gate.touch(),
        Role::MeetLate | Role::FailLate => gate.pass(),
        Role::Fail | Role::Return => {}
    }
    let rank = context.rank();
    match role {
        Role::Meet | Role::MeetLate => context.barrier()?,
        Role::IgnoreBarrier => drop(context.barrier()),
        Role::Fail | Role::FailLate => {
            return Err(Error::new(Code::KernelFailed, format!("{rank} gave up")));
        }
        Role::Return => {}
    }
    Ok(rank)
}

/// Runs [`act`] on the first chips, one for each role.
fn stage(rig: &Rig, gate: &Gate, roles: &[Role]) -> GroupTask<usize> {
    let arguments = roles.iter().map(|role| (*role, gate.key()));
    rig.group(0..roles.len()).unwrap().submit(&rig.kernel(act).unwrap(), arguments).unwrap()
}

fn assert_group_works(rig: &Rig) {
    let ranks = rig.chips().len();
    let task = stage(rig, &Gate::new(rig), &vec![Role::Meet; ranks]);
    assert_eq!(task.wait().unwrap(), Vec::from_iter(0..ranks));
}

#[test]
fn each_rank_gets_its_own_arguments_and_returns_its_own_result() {
    fn scale(context: &Context<'_>, part: &mut [u32], factor: u32) -> (usize, usize, usize) {
        part.iter_mut().for_each(|element| *element *= factor);
        (context.rank(), context.group_size(), context.worker().id.index())
    }
    let rig = Rig::new(0, 4);
    let (scale, shared) = (rig.kernel(scale).unwrap(), rig.fork_shm_from(&[1, 2, 3, 4]).unwrap());
    let arguments = [(0..1, 10), (1..1, 20), (1..4, 30)];
    let arguments = arguments.map(|(range, factor)| (shared.slice(range).unwrap(), factor));
    let task = rig.group([3, 0, 2]).unwrap().submit(&scale, arguments).unwrap();
    assert_eq!(task.wait().unwrap(), [(0, 3, 3), (1, 3, 0), (2, 3, 2)]);
    assert_eq!(shared.to_vec().unwrap(), [10, 60, 90, 120]);

    let alone = rig.chips()[1].submit(&scale, (&shared, 1)).unwrap();
    assert_eq!(alone.wait().unwrap(), (0, 1, 1));
}

#[test]
fn the_dynamic_form_takes_bytes_and_buffers_for_each_rank() {
    let rig = Rig::new(0, 2);
    let join = rig.dynamic_kernel(|context| Ok([context.read(0)?, context.parameters()].concat()));
    let shared = rig.fork_shm_from(b"rank ").unwrap();
    let args = [shared.arg(Access::Read)];
    let ranks: [(&[_], &[u8]); 2] = [(&args, b"zero"), (&args, b"one")];
    let task = rig.group(0..2).unwrap().submit_dynamic(&join.unwrap(), &ranks).unwrap();
    assert_eq!(task.wait().unwrap(), [&b"rank zero"[..], b"rank one"]);
}

#[test]
fn a_group_needs_distinct_chips_and_one_tuple_for_each() {
    let rig = Rig::new(0, 2);
    for (chips, why) in [(&[][..], "at least one"), (&[1, 1], "twice"), (&[0, 2], "no chip 2")] {
        assert_says(&failure(rig.group(chips.iter().copied()), Code::InvalidArgument), &[why]);
    }
    let (group, kernel) = (rig.group(0..2).unwrap(), rig.kernel(|value: u8| value).unwrap());
    assert_says(
        &failure(group.submit(&kernel, [(1,)]), Code::InvalidArgument),
        &["2 ranks", "only 1"],
    );
    failure(group.submit(&kernel, std::iter::repeat((1,))), Code::InvalidArgument);
}

#[test]
fn every_ranks_own_error_can_be_had() {
    let rig = Rig::new(0, 3);
    let ranks = stage(&rig, &Gate::new(&rig), &[Role::Fail, Role::Return, Role::Fail]).into_ranks();
    for (rank, task) in ranks.into_iter().enumerate() {
        if rank == 1 {
            assert_eq!(task.wait().unwrap(), 1);
            continue;
        }
        let error = failure(task.wait(), Code::KernelFailed);
        assert_says(&error, &[&format!("{rank} gave up")]);
        assert_eq!(error.facts().worker, Some(WorkerId::Chip(rank)));
    }
    rig.close().unwrap();
}

#[test]
fn no_rank_passes_a_barrier_before_all_have_entered_it() {
    /// Each rank counts its arrivals in a file, which lies outside inferred order.
    fn rounds(context: &Context<'_>, tally: std::path::PathBuf) -> Result<Vec<u64>> {
        let mut tally = std::fs::File::options().append(true).open(tally).unwrap();
        let round = |_| {
            std::io::Write::write_all(&mut tally, &[0]).unwrap();
            context.barrier()?;
            let arrivals = tally.metadata().unwrap().len();
            context.barrier().map(|()| arrivals)
        };
        (0..200).map(round).collect()
    }
    let rig = Rig::new(0, 4);
    for ranks in 1..=4 {
        let tally = tempfile::NamedTempFile::new().unwrap();
        let arguments = vec![(tally.path().to_owned(),); ranks];
        let task = rig.group(0..ranks).unwrap().submit(&rig.kernel(rounds).unwrap(), arguments);
        let expected: Vec<u64> = (1..=200).map(|round| round * ranks as u64).collect();
        assert_eq!(task.unwrap().wait().unwrap(), vec![expected; ranks]);
    }
}

#[test]
fn a_rank_that_fails_before_a_barrier_sends_the_others_away_with_its_error() {
    let rig = Rig::new(0, 3);
    let gate = Gate::new(&rig);
    let task = stage(&rig, &gate, &[Role::Meet, Role::IgnoreBarrier, Role::FailLate]);
    gate.await_arrivals(3);
    gate.open();
    assert_says(&failure(task.wait(), Code::KernelFailed), &["chip 2", "2 gave up"]);
    for bystander in task.into_ranks().into_iter().take(2) {
        let error = failure(bystander.wait(), Code::UpstreamFailed);
        assert_says(&error, &["rank 2", "2 gave up"]);
        assert_eq!(error.cause().unwrap().facts().worker, Some(WorkerId::Chip(2)));
    }
    assert_group_works(&rig);
    rig.close().unwrap();
}

#[test]
fn the_first_error_comes_and_the_barrier_aborts_while_another_rank_is_still_on_its_way() {
    let rig = Rig::new(0, 3);
    let gate = Gate::new(&rig);
    let task = stage(&rig, &gate, &[Role::Meet, Role::MeetLate, Role::Fail]);
    failure(task.wait(), Code::KernelFailed);
    failure(task.into_ranks()[0].wait_timeout(PATIENCE), Code::UpstreamFailed);
}

#[test]
fn a_rank_that_returns_without_entering_a_barrier_is_named() {
    let rig = Rig::new(0, 2);
    let task = stage(&rig, &Gate::new(&rig), &[Role::Meet, Role::Return]);
    let error = failure(task.wait(), Code::InvalidProgram);
    assert_says(&error, &["rank 1", "returned without entering barrier 1"]);
    assert_eq!(task.into_ranks().remove(1).wait().unwrap(), 1);
    assert_group_works(&rig);
}

#[test]
fn a_rank_that_is_skipped_or_cancelled_aborts_the_barrier() {
    let rig = Rig::new(0, 2);
    let inputs = [(); 2].map(|()| rig.fork_shm::<u32>(1).unwrap());
    let spoil = rig.kernel(|_: &mut [u32]| Err::<(), _>("spoilt")).unwrap();
    rig.chips()[1].submit(&spoil, (&inputs[1],)).unwrap();
    let meet = rig.kernel(|context: &Context<'_>, _: &[u32]| context.barrier()).unwrap();
    let task = rig.group(0..2).unwrap().submit(&meet, inputs.iter().map(|input| (input,)));
    for rank in task.unwrap().into_ranks() {
        assert_says(&failure(rank.wait(), Code::UpstreamFailed), &["spoilt"]);
    }

    let (gate, release) = (Gate::new(&rig), hold(&rig, &rig.chips()[1]));
    let task = stage(&rig, &gate, &[Role::Meet; 2]);
    gate.await_arrivals(1);
    assert!(!task.cancel(), "rank 0 has started");
    failure(task.wait(), Code::Cancelled);
    let error = failure(task.into_ranks().remove(0).wait(), Code::UpstreamFailed);
    assert_eq!(error.cause().unwrap().code(), Code::Cancelled);
    release.set(1).unwrap();
    assert_group_works(&rig);
}

#[test]
fn a_group_takes_no_slot_while_one_ring_is_full() {
    let rig = Rig::start(builder(0, 2).ring_slots(2));
    let (gate, act) = (Gate::new(&rig), rig.kernel(act).unwrap());
    let release = hold(&rig, &rig.chips()[1]);
    rig.chips()[1].wait_value(&release, 1).unwrap();

    let group = rig.group(0..2).unwrap().with_deadline(Duration::from_millis(20));
    let refusal = group.submit(&act, [(Role::Meet, gate.key()); 2]);
    assert_says(&failure(refusal, Code::DeadlineExceeded), &["ring had room"]);
    release.set(1).unwrap();
    rig.sync().unwrap();
    assert_eq!(gate.arrivals(), 0);
}

#[test]
fn a_group_with_one_refused_rank_runs_on_none() {
    let rig = Rig::new(0, 2);
    let (group, gate) = (rig.group(0..2).unwrap(), Gate::new(&rig));
    let touch = rig.kernel(|_: &[u32], gate: GateKey| gate.touch()).unwrap();
    let private = rig.chips()[0].device_malloc::<u32>(1).unwrap();
    let refusal = group.submit(&touch, [(&private, gate.key()); 2]);
    let error = failure(refusal, Code::UnsupportedEndpointRelation);
    assert_eq!(error.facts().worker, Some(WorkerId::Chip(1)));
    rig.sync().unwrap();
    assert_eq!(gate.arrivals(), 0);
}

/// Were two groups to enter two rings in opposite orders, their barriers would deadlock.
#[test]
fn overlapping_groups_from_many_threads_agree_on_one_order_in_tiny_rings() {
    fn stamp(context: &Context<'_>, clock: &mut [u32]) -> Result<u32> {
        clock[0] += 1;
        context.barrier().map(|()| clock[0])
    }
    let rig = Rig::start(builder(0, 3).ring_slots(2));
    let stamp = rig.kernel(stamp).unwrap();
    let clocks: Vec<_> = rig.chips().iter().map(|chip| chip.device_malloc(1).unwrap()).collect();
    let run = |members: &[usize]| {
        let group = rig.group(members.iter().copied()).unwrap();
        let submit =
            |_| group.submit(&stamp, members.iter().map(|chip| (&clocks[*chip],))).unwrap();
        let tasks: Vec<_> = (0..150).map(submit).collect();
        let stamps: Vec<_> = tasks.iter().map(|task| task.wait().unwrap()[0]).collect();
        assert!(stamps.is_sorted_by(|earlier, later| earlier < later));
    };
    std::thread::scope(|scope| {
        for members in [&[0, 1, 2][..], &[2, 1, 0], &[0, 1], &[1, 2], &[2, 0], &[1]] {
            scope.spawn(|| run(members));
        }
    });
    let counts: Vec<_> = clocks.iter().map(|clock| clock.to_vec().unwrap()[0]).collect();
    assert_eq!(counts, [600, 750, 600]);
}
