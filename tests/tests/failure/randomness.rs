//! Workers are forks of one process, and still draw different numbers.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::process::Command;

use chipfork::Runtime;
use chipfork_tests::{PATIENCE, Rig, builder, deadline};

use crate::support::{kill, outcome};

/// One number from each generator that a fork would copy: std's, a thread-local crate's, and C's.
fn draw() -> [u64; 4] {
    // SAFETY: no other thread uses C's generators.
    let (rand, rand48) = unsafe { (libc::rand(), libc::lrand48()) };
    [RandomState::new().hash_one(0), fastrand::u64(..), rand as u64, rand48 as u64]
}

fn assert_all_draw_differently(runtime: &Runtime) {
    let (kernel, mut draws) = (runtime.kernel(draw).unwrap(), Vec::new());
    for _incarnation in 0..3 {
        for host in runtime.hosts() {
            draws.push(outcome(&host.submit(&kernel, ()).unwrap()).unwrap());
            kill(runtime, host);
        }
    }
    for generator in 0..4 {
        let numbers: HashSet<_> = draws.iter().map(|draw| draw[generator]).collect();
        assert_eq!(numbers.len(), draws.len(), "generator {generator} repeats: {draws:?}");
    }
}

#[test]
fn workers_and_incarnations_draw_different_numbers() {
    assert_all_draw_differently(&Rig::new(3, 0));
}

/// Runs `subject` in a process with one thread, as a Fork start needs.
fn run_single_threaded(subject: fn()) {
    const MARKER: &str = "CHIPFORK_TEST_RUNS_ALONE";
    if std::env::var_os(MARKER).is_none() {
        let (_deadline, test) = (deadline::start(), std::thread::current());
        let mut alone = Command::new(std::env::current_exe().unwrap());
        alone.args(["--exact", test.name().unwrap(), "--nocapture"]).env(MARKER, "1");
        let output = alone.output().unwrap();
        let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
        return assert!(passed, "{}", String::from_utf8_lossy(&output.stderr));
    }
    let mut status = -1;
    // SAFETY: the only other thread is the test runner's, which waits for this one.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(2 * PATIENCE.as_secs() as u32);
            libc::_exit(std::panic::catch_unwind(subject).is_err().into());
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    assert_eq!(status, 0);
}

#[test]
fn generators_seeded_before_a_fork_start_repeat_in_no_worker_id_or_name() {
    fn start_seeded() -> Runtime {
        fastrand::seed(7);
        // SAFETY: the process has one thread, no driver and no shared mapping of its own.
        unsafe {
            libc::srand(7);
            libc::srand48(7);
            draw();
            builder(3, 0).fork().unwrap()
        }
    }
    run_single_threaded(|| {
        let [first, second] = [(); 2].map(|()| {
            let runtime = start_seeded();
            assert_all_draw_differently(&runtime);
            let buffer = runtime.posix_shm::<u8>(1).unwrap();
            (buffer.id(), buffer.name().unwrap().to_owned())
        });
        assert!(first.0 != second.0 && first.1 != second.1, "{first:?} and {second:?}");
    });
}
