//! Kernels that fault, or never end.

use std::time::Duration;

use chipfork::{Code, Grant, LaunchArg};
use chipfork_tests::{Rig, failure, process};

use crate::support::{Mode, assert_works, in_both_modes, increase, kernel, launch, pocl, start};

#[test]
fn a_kernel_that_faults_costs_one_worker() {
    in_both_modes(|runtime, _| {
        let [victim, neighbour] = runtime.chips() else { panic!("two chips") };
        let pids = (victim.pid().unwrap(), neighbour.pid().unwrap());
        let [lost, kept] = [victim, neighbour].map(|chip| chip.device_malloc::<u32>(1).unwrap());
        increase(runtime, neighbour, &kept, 5);

        let args = [LaunchArg::read_write(&lost), LaunchArg::value(&(1i64 << 58))];
        let error =
            failure(launch(victim, &kernel(runtime, "poke"), 1, &args).wait(), Code::WorkerDied);
        assert_eq!(error.facts().signal, Some(libc::SIGSEGV));

        assert_works(runtime, 0);
        assert_ne!(victim.pid().unwrap(), pids.0);
        assert_eq!((neighbour.pid().unwrap(), kept.to_vec().unwrap()), (pids.1, vec![5]));
    });
}

#[test]
fn a_write_to_a_read_only_window_faults_and_leaves_it_intact() {
    let Some(rig) = start(Mode::InPlace) else { return };
    let window = rig.chips()[0].vmm_window::<u32>(2, &[(1, Grant::Read)]).unwrap();
    window.upload(&[20, 30]).unwrap();
    let (peer, read, sum) = (&rig.chips()[1], LaunchArg::read(&window), rig.fork_shm(2).unwrap());
    launch(peer, &kernel(&rig, "add"), 2, &[read, read, LaunchArg::write::<u32>(&sum)]);
    assert_eq!(sum.to_vec().unwrap(), [40, 60]);

    let writing = launch(peer, &kernel(&rig, "poke"), 1, &[read, LaunchArg::value(&0i64)]);
    assert_eq!(failure(writing.wait(), Code::WorkerDied).facts().signal, Some(libc::SIGSEGV));
    assert_eq!(window.to_vec().unwrap(), [20, 30]);
}

#[test]
fn a_deadline_ends_an_endless_kernel() {
    let Some(builder) = pocl(Mode::InPlace) else { return };
    let rig = Rig::start(builder.stop_grace(Duration::from_millis(50)));
    let (chip, spin) = (&rig.chips()[0], kernel(&rig, "spin_while_zero"));
    let [one, zero] = [1u32, 0].map(|word| rig.fork_shm_from(&[word]).unwrap());
    // Compiled first, so that the deadline finds it running.
    launch(chip, &spin, 1, &[LaunchArg::read(&one)]).wait().unwrap();
    let hurried = chip.with_deadline(Duration::from_millis(300));
    failure(launch(&hurried, &spin, 1, &[LaunchArg::read(&zero)]).wait(), Code::DeadlineExceeded);
    assert_works(&rig, 0);
}

#[test]
fn a_launch_ends_while_the_next_one_is_still_running() {
    in_both_modes(|runtime, _| {
        let (chip, go) = (&runtime.chips()[0], runtime.signal().unwrap());
        let [values, zero] = [(); 2].map(|()| runtime.fork_shm::<u32>(1).unwrap());
        // Held back until both are there, so that they are in flight together.
        chip.wait_value(&go, 1).unwrap();
        let first = increase(runtime, chip, &values, 3);
        let endless =
            launch(chip, &kernel(runtime, "spin_while_zero"), 1, &[LaunchArg::read(&zero)]);
        go.set(1).unwrap();

        first.wait().unwrap();
        assert_eq!((values.to_vec().unwrap(), endless.is_finished()), (vec![3], false));
        process::kill(chip.pid().unwrap());
        failure(endless.wait(), Code::WorkerDied);
    });
}
