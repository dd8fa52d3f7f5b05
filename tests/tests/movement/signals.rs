//! Wait-value and write-value, and the three ways out of a wait that nobody ends.

use std::time::Duration;

use chipfork::Code;
use chipfork_tests::{Gate, PATIENCE, Rig, assert_says, eventually, failure};

use crate::support::{forgiving, hold, replace};

#[test]
fn a_wait_holds_its_stream_alone_until_the_value_is_reached() {
    let rig = Rig::new(0, 1);
    let [held, free] = [1, 2].map(|index| rig.chips()[0].stream(index).unwrap());
    let (signal, buffer) = (rig.signal().unwrap(), rig.fork_shm::<u8>(1).unwrap());
    assert_eq!(signal.get().unwrap(), 0);
    held.wait_value(&signal, 0).unwrap().wait().unwrap();

    // Values that a 32-bit or a signed comparison would get wrong.
    for (wanted, too_little, enough) in
        [(5, 4, 5), (1 << 32, 9, (1 << 32) + 1), (1 << 63, 7, u64::MAX)]
    {
        let wait = held.wait_value(&signal, wanted).unwrap();
        let behind = held.fill(&buffer, 1).unwrap();
        free.write_value(&signal, too_little).unwrap();
        free.wait_value(&signal, too_little).unwrap().wait().unwrap();
        assert_eq!(signal.get().unwrap(), too_little);
        assert!(!wait.is_finished() && !behind.is_finished());
        free.write_value(&signal, enough).unwrap();
        wait.wait().and(behind.wait()).unwrap();
    }
}

#[test]
fn two_workers_take_turns_with_no_help_from_the_application() {
    let rig = Rig::new(1, 1);
    let (host, chip, turn) = (&rig.hosts()[0], &rig.chips()[0], rig.signal().unwrap());
    // All of one side first, so every wait points forwards.
    for (stream, first) in [(&**host, 1), (&***chip, 2)] {
        for value in (first..=400).step_by(2) {
            stream.wait_value(&turn, value).unwrap();
            stream.write_value(&turn, value + 1).unwrap();
        }
    }
    assert_eq!(turn.get().unwrap(), 0);
    turn.set(1).unwrap();
    rig.sync().unwrap();
    assert_eq!(turn.get().unwrap(), 401);
}

#[test]
fn a_write_follows_earlier_tasks_even_if_they_fail() {
    let rig = Rig::new(0, 1);
    let (chip, done) = (&rig.chips()[0], rig.signal().unwrap());
    let release = hold(&rig, chip);
    let failing = chip.submit(&rig.kernel(|| Err::<(), _>("no")).unwrap(), ()).unwrap();
    let write = chip.write_value(&done, 3).unwrap();
    assert_eq!(done.get().unwrap(), 0);
    release.set(1).unwrap();
    write.wait().unwrap();
    assert_eq!(done.get().unwrap(), 3);
    failure(failing.wait(), Code::KernelFailed);
}

#[test]
fn a_cancelled_wait_lets_its_stream_go_on() {
    let rig = Rig::new(0, 1);
    let (chip, signal) = (&rig.chips()[0], rig.signal().unwrap());
    for round in 1..100 {
        let before = chip.write_value(&signal, round).unwrap();
        let wait = chip.wait_value(&signal, u64::MAX).unwrap();
        let behind = chip.wait_value(&signal, round).unwrap();
        before.wait().unwrap();
        assert!(wait.cancel());
        failure(wait.wait(), Code::Cancelled);
        behind.wait().unwrap();
    }
    rig.close().unwrap();
}

#[test]
fn a_wait_past_its_deadline_fails_and_the_worker_lives() {
    let rig = Rig::new(0, 1);
    let (chip, signal) = (&rig.chips()[0], rig.signal().unwrap());
    let pid = chip.pid().unwrap();
    let wait = chip.with_deadline(Duration::from_millis(20)).wait_value(&signal, 9).unwrap();
    let behind = chip.write_value(&signal, 1).unwrap();
    assert_says(&failure(wait.wait(), Code::DeadlineExceeded), &["wait_value", "chip 0", "20ms"]);
    behind.wait().unwrap();
    assert_eq!((signal.get().unwrap(), chip.pid().unwrap()), (1, pid));
}

#[test]
fn close_ends_a_hopeless_wait_and_what_stands_behind_it() {
    let rig = Rig::new(0, 1);
    let (chip, buffer) = (&rig.chips()[0], rig.fork_shm::<u8>(2).unwrap());
    let wait = chip.wait_value(&rig.signal().unwrap(), 1).unwrap();
    let behind = chip.fill(&buffer, 1).unwrap();
    // With no end to its grace, only seeing that the wait is hopeless lets it return.
    assert_says(&failure(rig.close_within(Duration::MAX), Code::Closed), &["signal"]);
    failure(wait.wait(), Code::Closed);
    assert_eq!(failure(behind.wait(), Code::Closed).facts().started, Some(false));
}

#[test]
fn close_lets_a_wait_finish_whose_write_is_on_its_way() {
    let rig = Rig::new(0, 2);
    let (signal, buffer) = (rig.signal().unwrap(), rig.fork_shm::<u8>(2).unwrap());
    rig.chips()[0].wait_value(&signal, 1).unwrap();
    rig.chips()[0].fill(&buffer, 1).unwrap();
    let gate = Gate::new(&rig);
    gate.hold(&rig.chips()[1]);
    rig.chips()[1].write_value(&signal, 1).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("it is closing", || rig.signal().is_err());
            gate.open();
        });
        rig.close_within(PATIENCE).unwrap();
    });
    assert_eq!(buffer.to_vec().unwrap(), [1, 1]);
}

#[test]
fn close_ends_two_streams_that_wait_for_each_other_and_runs_nothing_behind_the_waits() {
    for _ in 0..10 {
        let rig = Rig::new(0, 2);
        let signals = [rig.signal().unwrap(), rig.signal().unwrap()];
        for (index, chip) in rig.chips().iter().enumerate() {
            chip.wait_value(&signals[index], 1).unwrap();
            (0..100).for_each(|_| drop(chip.write_value(&signals[1 - index], 1).unwrap()));
        }
        failure(rig.close_within(Duration::from_millis(5)), Code::Closed);
        assert_eq!(signals.map(|signal| signal.get().unwrap()), [0, 0]);
    }
}

#[test]
fn a_wait_dies_with_its_worker_and_the_signal_lives_on() {
    let rig = Rig::start(forgiving(1));
    let (chip, signal) = (&rig.chips()[0], rig.signal().unwrap());
    chip.write_value(&signal, 4).unwrap().wait().unwrap();
    let wait = chip.wait_value(&signal, 5).unwrap();
    replace(chip);
    failure(wait.wait(), Code::WorkerDied);
    chip.wait_value(&signal, 4).unwrap().wait().unwrap();
}

#[test]
fn signals_are_limited_and_a_reused_one_starts_at_zero() {
    let rig = Rig::new(0, 1);
    let mut signals: Vec<_> = (0..16_384).map(|_| rig.signal().unwrap()).collect();
    assert_eq!(failure(rig.signal(), Code::LimitExceeded).facts().available, Some(16_384));

    let last = signals.pop().unwrap();
    last.set(7).unwrap();
    let wait = rig.chips()[0].wait_value(&last, 8).unwrap();
    drop(last);
    failure(rig.signal(), Code::LimitExceeded);
    assert!(wait.cancel());
    rig.sync().unwrap();
    assert_eq!(rig.signal().unwrap().get().unwrap(), 0);
}

#[test]
fn another_runtimes_signal_is_refused() {
    let (rig, other) = (Rig::new(0, 1), Rig::new(0, 1));
    let foreign = other.signal().unwrap();
    failure(rig.chips()[0].wait_value(&foreign, 0), Code::ForeignRuntime);
    failure(rig.chips()[0].write_value(&foreign, 1), Code::ForeignRuntime);
}
