//! Each way to die gives one error that names worker, cause and kernel.

use std::hint::black_box;

use chipfork::{Code, Error, Kernel, WorkerId};
use chipfork_tests::process::{self, Signal};
use chipfork_tests::{Gate, Rig, assert_says, failure};
use rustix::process::Resource;

use crate::support::{cut_short, forbid_core_files, outcome, segfault, serving, set_limit};

/// Runs a fatal kernel on a host worker and on a chip. Checks what all deaths have in common, and
/// returns both errors.
fn die_of(name: &str, register: impl Fn(&Rig) -> chipfork::Result<Kernel<(), ()>>) -> [Error; 2] {
    let rig = Rig::new(1, 2);
    let kernel = register(&rig).unwrap();
    let errors = [rig.host(0).unwrap(), rig.chip(1).unwrap()].map(|worker| {
        let pid = worker.pid().unwrap();
        let error = cut_short(&worker.submit(&kernel, ()).unwrap(), Code::WorkerDied, true);
        assert_eq!(error.facts().worker, Some(worker.id()));
        assert_eq!(error.facts().task.as_deref(), Some(name));
        assert_says(&error, &[name, &worker.id().to_string(), &pid.to_string()]);
        assert_eq!(process::state(pid), None, "it has been reaped");
        assert_eq!(serving(&rig, worker), 1);
        error
    });
    assert_eq!(serving(&rig, rig.chip(0).unwrap()), 0);
    rig.close().unwrap();
    errors
}

#[track_caller]
fn assert_signalled(error: &Error, signal: i32, words: &[&str]) {
    assert_eq!((error.facts().signal, error.facts().status), (Some(signal), None), "{error}");
    assert_says(error, words);
}

#[test]
fn a_segmentation_fault_is_reported_as_that_and_no_overflow() {
    for error in die_of("segfault", |rig| rig.kernel(segfault)) {
        assert_signalled(&error, libc::SIGSEGV, &["SIGSEGV"]);
        assert!(!error.message().contains("overflow"), "{error}");
    }
}

#[test]
fn an_abort_is_reported_with_its_signal() {
    fn give_up() {
        forbid_core_files();
        std::process::abort();
    }
    for error in die_of("give_up", |rig| rig.kernel(give_up)) {
        assert_signalled(&error, libc::SIGABRT, &["SIGABRT"]);
    }
}

#[test]
fn an_exit_is_a_death_whatever_its_status() {
    fn leave<const STATUS: i32>() {
        std::process::exit(STATUS);
    }
    for (status, errors) in [
        (0, die_of("leave<0>", |rig| rig.kernel(leave::<0>))),
        (42, die_of("leave<42>", |rig| rig.kernel(leave::<42>))),
    ] {
        for error in errors {
            assert_eq!((error.facts().signal, error.facts().status), (None, Some(status)));
            assert_says(&error, &[&format!("status {status}")]);
        }
    }
}

fn overflow() {
    fn descend(depth: u64) -> u64 {
        let frame = black_box([depth; 64]);
        if depth == u64::MAX { 0 } else { descend(depth + 1) ^ black_box(&frame)[7] }
    }
    forbid_core_files();
    black_box(descend(0));
}

#[test]
fn a_stack_overflow_is_named() {
    for error in die_of("overflow", |rig| rig.kernel(overflow)) {
        assert_signalled(&error, libc::SIGSEGV, &["stack overflowed"]);
    }
}

#[test]
fn a_replacement_is_not_blamed_for_its_predecessors_overflow() {
    let rig = Rig::new(1, 0);
    let [first, second] = [rig.kernel(overflow), rig.kernel(segfault)].map(|kernel| {
        let task = rig.host(0).unwrap().submit(&kernel.unwrap(), ()).unwrap();
        cut_short(&task, Code::WorkerDied, true).message().contains("stack overflowed")
    });
    assert!(first && !second);
}

#[test]
fn a_failed_allocation_under_an_address_space_limit_is_an_abort() {
    fn hoard() {
        forbid_core_files();
        set_limit(Resource::As, 1 << 30);
        black_box(Vec::<u8>::with_capacity(2 << 30));
    }
    for error in die_of("hoard", |rig| rig.kernel(hoard)) {
        assert_signalled(&error, libc::SIGABRT, &["SIGABRT"]);
    }
}

#[test]
fn a_signal_from_outside_is_reported_by_name() {
    let rig = Rig::new(0, 1);
    let (chip, gate) = (rig.chip(0).unwrap(), Gate::new(&rig));
    let signals = [
        (Signal::KILL, "SIGKILL"),
        (Signal::TERM, "SIGTERM"),
        (Signal::INT, "SIGINT"),
        (Signal::HUP, "SIGHUP"),
        (Signal::USR1, "SIGUSR1"),
    ];
    for (signal, name) in signals {
        let task = gate.hold(chip);
        process::signal(chip.pid().unwrap(), signal);
        let error = cut_short(&task, Code::WorkerDied, true);
        assert_signalled(&error, signal.as_raw(), &[name, "held", "chip 0"]);
        assert_eq!(error.facts().worker, Some(WorkerId::Chip(0)));
    }
}

#[test]
fn a_panic_fails_its_task_and_the_worker_lives() {
    fn panics() {
        panic!("no such layer");
    }
    let rig = Rig::new(1, 0);
    let host = rig.host(0).unwrap();
    let task = host.submit(&rig.kernel(panics).unwrap(), ()).unwrap();
    assert_says(&failure(outcome(&task), Code::KernelFailed), &["panics", "no such layer"]);
    assert_eq!(serving(&rig, host), 0);
}
