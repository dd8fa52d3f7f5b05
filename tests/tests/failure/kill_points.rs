//! Deaths inside ring, timeline and registry operations: the others go on, and what the worker was
//! writing is invalid.

use chipfork::testing::{self, KillPoint};
use chipfork::{Code, Context, Grant, Out, ReduceOp, WorkerId};
use chipfork_tests::{Gate, PATIENCE, Rig, eventually, failure, process};

use crate::support::{cut_short, first_cause, outcome, repeat, serving, sum};

/// Its reply is too long for the timeline, and for the pipe beside it.
fn produce(context: &Context<'_>, mut output: Out<u32>) -> Vec<u8> {
    output[0] = 1;
    testing::kill_point(context, "half-way");
    output[1] = 2;
    repeat(7, 1 << 19)
}

/// Kills chip 0 at `point` of a task that writes a window, while chip 1 waits to read that.
/// `written` is how far the task must have come.
#[track_caller]
fn assert_death_at(point: KillPoint, started: bool, written: [u32; 2]) {
    let rig = Rig::new(0, 2);
    let [victim, peer] = rig.chips() else { unreachable!() };
    let window = peer.vmm_window::<u32>(2, &[(0, Grant::ReadWrite)]).unwrap();
    let (produce, sum) = (rig.kernel(produce).unwrap(), rig.kernel(sum).unwrap());
    let run = || (victim.submit(&produce, (&window,)).unwrap(), peer.submit(&sum, (&window,)));
    testing::kill_at(victim, point).unwrap();

    let (producer, reader) = run();
    let error = cut_short(&producer, Code::WorkerDied, started);
    assert_eq!(error.facts().signal, Some(libc::SIGKILL));
    assert_eq!(first_cause(outcome(&reader.unwrap())).to_string(), error.to_string());
    failure(window.to_vec(), Code::UpstreamFailed);
    window.mark_valid().unwrap();
    assert_eq!(window.to_vec().unwrap(), written);

    let (producer, reader) = run();
    assert!(outcome(&producer).unwrap() == repeat(7, 1 << 19));
    assert_eq!(outcome(&reader.unwrap()).unwrap(), 3);
    assert_eq!([victim, peer].map(|chip| serving(&rig, chip)), [1, 0]);
    rig.close().unwrap();
}

#[test]
fn death_with_a_task_taken_from_the_ring() {
    assert_death_at(KillPoint::TaskReceived, false, [0, 0]);
}

#[test]
fn death_in_an_import_with_the_registry_locked() {
    assert_death_at(KillPoint::Import, true, [0, 0]);
}

#[test]
fn death_between_validation_and_dispatch() {
    assert_death_at(KillPoint::BeforeDispatch, true, [0, 0]);
}

#[test]
fn death_at_a_point_that_the_kernel_names() {
    assert_death_at(KillPoint::Named("half-way".into()), true, [1, 0]);
}

#[test]
fn death_after_the_work_and_before_the_timeline_says_so() {
    assert_death_at(KillPoint::AfterDispatch, true, [1, 2]);
}

#[test]
fn death_half_way_through_a_long_reply() {
    assert_death_at(KillPoint::MidReply, true, [1, 2]);
}

#[test]
fn a_reply_that_was_whole_before_another_was_cut_off_is_delivered() {
    let rig = Rig::new(1, 0);
    let (host, gate) = (rig.host(0).unwrap(), Gate::new(&rig));
    let repeat = rig.kernel(repeat).unwrap();
    let whole = host.submit(&repeat, (1, 1000)).unwrap();
    gate.hold(host);
    let cut_off = host.submit(&repeat, (2, 1000)).unwrap();
    testing::kill_at(host, KillPoint::MidReply).unwrap();
    gate.open();

    cut_short(&cut_off, Code::WorkerDied, true);
    assert_eq!(outcome(&whole).unwrap(), [1; 1000]);
    assert_eq!(outcome(&host.submit(&repeat, (3, 1000)).unwrap()).unwrap(), [3; 1000]);
}

#[test]
fn a_point_of_another_name_is_passed() {
    let rig = Rig::new(1, 0);
    let (host, output) = (rig.host(0).unwrap(), rig.fork_shm::<u32>(2).unwrap());
    testing::kill_at(host, KillPoint::Named("elsewhere".into())).unwrap();
    host.submit(&rig.kernel(produce).unwrap(), (&output,)).unwrap();
    assert_eq!(output.to_vec().unwrap(), [1, 2]);
}

#[test]
fn death_in_an_allocation_leaks_no_memory_or_descriptor() {
    let rig = Rig::new(0, 1);
    let (chip, supervisor) = (rig.chip(0).unwrap(), rig.supervisor_pid().unwrap());
    let descriptors = process::descriptors(supervisor);
    let mut growing = chip.reserve_window::<u8>(1 << 20, &[]).unwrap();
    let calls: [&mut dyn FnMut() -> chipfork::Result<()>; 3] = [
        &mut || chip.device_malloc::<u8>(1000).map(drop),
        &mut || chip.vmm_window::<u8>(1000, &[]).map(drop),
        &mut || growing.grow(1000),
    ];
    for call in calls {
        testing::kill_at(chip, KillPoint::Allocate).unwrap();
        failure(call(), Code::WorkerDied);
        let memory = chip.memory().unwrap();
        assert_eq!(memory.free, memory.total);
        call().unwrap();
    }
    assert_eq!(growing.to_vec().unwrap(), [0; 1000]);
    drop(growing);
    rig.sync().unwrap();
    eventually("the descriptors are closed", || process::descriptors(supervisor) == descriptors);
}

#[test]
fn death_before_a_collectives_barrier_fails_every_rank_and_the_next_one_works() {
    let rig = Rig::new(0, 3);
    let group = rig.group(0..3).unwrap();
    let windows = group.vmm_windows::<i32>(200).unwrap();
    let reduce = || {
        (1..).zip(&windows).for_each(|(value, window)| window.upload(&[value; 200]).unwrap());
        group.all_reduce(&windows, ReduceOp::Sum).unwrap()
    };
    testing::kill_at(&rig.chips()[1], KillPoint::Barrier).unwrap();
    failure(reduce().wait_timeout(PATIENCE), Code::WorkerDied);
    for window in &windows {
        assert_eq!(first_cause(window.to_vec()).facts().worker, Some(WorkerId::Chip(1)));
    }
    reduce().wait_timeout(PATIENCE).unwrap();
    windows.iter().for_each(|window| assert_eq!(window.to_vec().unwrap(), [6; 200]));
}
