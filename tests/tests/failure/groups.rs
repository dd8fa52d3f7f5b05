//! Group tasks in which one rank fails, dies, stops or is late.

use chipfork::{Code, Context, Error, GroupTask, Out, Result, WorkerId, testing};
use chipfork_tests::{Gate, GateKey, PATIENCE, Rig, assert_says, eventually, failure, process};

use crate::deadlines::overrun;
use crate::support::{
    AGES, BRIEF, cut_short, first_cause, freeze, outcome, repeat, rig_with, segfault, serving,
    touch,
};

fn meet(context: &Context<'_>, arrivals: GateKey) -> Result<()> {
    arrivals.touch();
    context.barrier()
}

/// Rank 2 fails once `turn` is open, and the others have gone to the barrier by then.
fn desert(context: &Context<'_>, turn: GateKey, by_dying: bool) -> Result<()> {
    if context.rank() != 2 {
        return meet(context, turn);
    }
    turn.pass();
    if by_dying {
        segfault();
    }
    Err(Error::new(Code::KernelFailed, "the shard is corrupt"))
}

#[test]
fn a_rank_that_fails_before_a_barrier_gives_its_error_and_the_others_point_to_it() {
    for (by_dying, code) in [(false, Code::KernelFailed), (true, Code::WorkerDied)] {
        let rig = Rig::new(0, 4);
        let (group, turn) = (rig.group(0..4).unwrap(), Gate::new(&rig));
        let task = group.submit(&rig.kernel(desert).unwrap(), [(turn.key(), by_dying); 4]).unwrap();
        turn.await_arrivals(4);
        turn.open();

        let error = failure(task.wait_timeout(PATIENCE), code);
        assert_eq!(error.facts().worker, Some(WorkerId::Chip(2)));
        let ranks = task.into_ranks();
        for rank in [0, 1, 3] {
            assert_says(&failure(outcome(&ranks[rank]), Code::UpstreamFailed), &["rank 2"]);
            assert_eq!(first_cause(outcome(&ranks[rank])).to_string(), error.to_string());
            assert_eq!(serving(&rig, &rig.chips()[rank]), 0);
        }
        let next = group.submit(&rig.kernel(meet).unwrap(), [(turn.key(),); 4]).unwrap();
        next.wait_timeout(PATIENCE).unwrap();
        rig.close().unwrap();
    }
}

/// Rank 0 fails at once. Rank 1 writes and answers once the gate is open.
fn straggle(context: &Context<'_>, mut output: Out<u8>, gate: GateKey) -> Result<Vec<u8>> {
    if context.rank() == 0 {
        return Err(Error::new(Code::KernelFailed, "the first rank gave up"));
    }
    gate.pass();
    output.fill(0xaa);
    Ok(vec![0xaa; 1000])
}

#[test]
fn a_late_answer_to_a_failed_task_reaches_neither_the_next_task_nor_its_memory() {
    let rig = Rig::new(0, 2);
    let (group, gate) = (rig.group(0..2).unwrap(), Gate::new(&rig));
    let outputs = [(); 2].map(|()| rig.fork_shm::<u8>(64).unwrap());
    let in_use = outputs[1].id();
    let is_reserved = || testing::allocations(&rig).unwrap().iter().any(|it| it.buffer == in_use);
    let arguments = outputs.iter().map(|output| (output, gate.key()));
    let failed = group.submit(&rig.kernel(straggle).unwrap(), arguments).unwrap();
    assert_says(&failure(failed.wait_timeout(PATIENCE), Code::KernelFailed), &["gave up"]);
    drop((failed, outputs));

    let fresh = [(); 4].map(|()| rig.fork_shm::<u8>(64).unwrap());
    let next = group.submit(&rig.kernel(repeat).unwrap(), [(0xb0, 1000), (0xb1, 1000)]).unwrap();
    assert!(is_reserved());
    gate.open();
    assert_eq!(next.wait_timeout(PATIENCE).unwrap(), [[0xb0; 1000], [0xb1; 1000]]);
    fresh.iter().for_each(|buffer| assert_eq!(buffer.to_vec().unwrap(), [0; 64]));
    assert!(!is_reserved());
    rig.close().unwrap();
}

#[test]
fn a_task_past_its_deadline_keeps_its_buffers_until_it_has_stopped() {
    fn overstay(context: &Context<'_>, _: Out<u8>, gate: GateKey) -> Vec<u8> {
        eventually("the flag is raised", || context.should_stop());
        gate.pass();
        vec![0xaa; 1000]
    }
    let rig = rig_with(0, 1, |rig| rig.stop_grace(AGES));
    let (group, gate) = (rig.group([0]).unwrap(), Gate::new(&rig));
    let (overstay, repeat) = (rig.kernel(overstay).unwrap(), rig.kernel(repeat).unwrap());
    let posix = chipfork::Backing::PosixShm;
    let is_reserved = || testing::allocations(&rig).unwrap().iter().any(|it| it.backing == posix);
    overrun(|deadline| {
        let output = rig.posix_shm::<u8>(64)?;
        let late = group.with_deadline(deadline).submit(&overstay, [(output, gate.key())])?;
        let next = group.submit(&repeat, [(0xbb, 1000)])?;
        eventually("the deadline passes", || gate.arrivals() == 1 || late.is_finished());
        if gate.arrivals() == 1 {
            assert!(is_reserved() && !late.is_finished());
            gate.open();
        }
        assert_eq!(next.wait_timeout(PATIENCE)?, [[0xbb; 1000]]);
        assert!(!is_reserved());
        late.wait().map(drop)
    });
}

/// A meeting of four ranks that misses its deadline after all but rank 2 have arrived.
fn meeting_without_rank_2(rig: &Rig) -> (Error, GroupTask<()>) {
    let (group, meet) = (rig.group(0..4).unwrap(), rig.kernel(meet).unwrap());
    let arrivals = Gate::new(rig);
    for deadline in (0..8).map(|doublings| BRIEF * (1 << doublings)) {
        let task = group.with_deadline(deadline).submit(&meet, [(arrivals.key(),); 4]).unwrap();
        let error = failure(task.wait_timeout(PATIENCE), Code::DeadlineExceeded);
        assert!(task.is_finished(), "{error}");
        // On a busy machine the other ranks may be late too.
        let present = "barrier 1: rank 0 (chip 0), rank 1 (chip 1), rank 3 (chip 3); missing";
        if error.message().contains(present) {
            return (error, task);
        }
    }
    panic!("no error listed the ranks that had arrived");
}

#[test]
fn a_stopped_rank_misses_the_deadline_for_the_whole_group_and_close_still_ends_it() {
    let rig = rig_with(0, 4, |rig| rig.stop_grace(AGES));
    let stopped = freeze(&rig.chips()[2]);
    let (error, task) = meeting_without_rank_2(&rig);

    assert_says(&error, &["missing: rank 2 (chip 2)", "its process is stopped"]);
    for (rank, task) in task.into_ranks().iter().enumerate() {
        assert_says(&cut_short(task, Code::DeadlineExceeded, rank != 2), &["missing: rank 2"]);
    }
    [0, 1, 3].iter().for_each(|rank| assert_eq!(serving(&rig, &rig.chips()[*rank]), 0));
    rig.close_within(BRIEF).unwrap();
    assert_eq!(process::state(stopped), None);
}

#[test]
fn a_rank_that_never_arrives_is_named_with_what_holds_it_up_and_is_spared() {
    let rig = rig_with(0, 4, |rig| rig.stop_grace(AGES));
    let gate = Gate::new(&rig);
    let obstacle = gate.hold(&rig.chips()[2]);
    let (error, _) = meeting_without_rank_2(&rig);

    assert_says(&error, &["missing: rank 2 (chip 2) is queued behind `held`"]);
    gate.open();
    outcome(&obstacle).unwrap();
    let next = rig.group(0..4).unwrap().submit(&rig.kernel(meet).unwrap(), [(gate.key(),); 4]);
    next.unwrap().wait_timeout(PATIENCE).unwrap();
}

#[test]
fn a_rank_stopped_in_its_kernel_is_killed_after_the_deadline() {
    fn stop_rank_1(context: &Context<'_>) -> Result<()> {
        if context.rank() == 1 {
            process::signal(std::process::id(), process::Signal::STOP);
            crate::support::hang();
        }
        context.barrier()
    }
    let rig = Rig::new(0, 2);
    let (group, kernel) = (rig.group(0..2).unwrap(), rig.kernel(stop_rank_1).unwrap());
    let (error, _) = overrun(|deadline| {
        let task = group.with_deadline(deadline).submit(&kernel, [(), ()])?;
        failure(task.wait_timeout(PATIENCE), Code::DeadlineExceeded);
        assert!(task.is_finished());
        outcome(&task.into_ranks()[1])
    });
    assert_says(&error, &["rank 1 (chip 1) is running", "SIGKILL"]);
    assert_eq!(serving(&rig, &rig.chips()[1]), 1);
}

#[test]
fn cancelling_a_group_frees_the_ranks_that_wait_at_its_barrier() {
    let rig = Rig::new(0, 2);
    let (gate, arrivals) = (Gate::new(&rig), Gate::new(&rig));
    let group = rig.group(0..2).unwrap();
    gate.hold(&rig.chips()[1]);
    let begun = group.submit(&rig.kernel(meet).unwrap(), [(arrivals.key(),); 2]).unwrap();
    let queued = group.submit(&rig.kernel(touch).unwrap(), [(arrivals.key(),); 2]).unwrap();
    arrivals.await_arrivals(1);

    assert!(queued.cancel());
    assert!(!begun.cancel(), "rank 0 had started");
    failure(queued.wait(), Code::Cancelled);
    failure(begun.wait(), Code::Cancelled);
    assert_eq!(first_cause(outcome(&begun.into_ranks()[0])).code(), Code::Cancelled);
    gate.open();
    rig.sync().unwrap();
    assert_eq!(arrivals.arrivals(), 1);
}

#[test]
fn a_slow_rank_is_not_failed_by_a_barrier_in_its_peers_next_lone_task() {
    let rig = rig_with(0, 2, |rig| rig.ring_slots(1));
    let [slow, quick] = rig.chips() else { unreachable!() };
    let (meet, arrivals) = (rig.kernel(meet).unwrap(), Gate::new(&rig));
    let pid = freeze(quick);
    let task = rig.group(0..2).unwrap().submit(&meet, [(arrivals.key(),); 2]).unwrap();
    arrivals.await_arrivals(1);
    eventually("rank 0 sleeps at the barrier", || {
        process::all_threads_are(slow.pid().unwrap(), 'S')
    });
    let slow_pid = freeze(slow);
    process::signal(pid, process::Signal::CONT);

    // It takes over rank 1's slot before rank 0 has seen that rank 1 was there.
    outcome(&quick.submit(&meet, (arrivals.key(),)).unwrap()).unwrap();
    process::signal(slow_pid, process::Signal::CONT);
    task.wait_timeout(PATIENCE).unwrap();
}
