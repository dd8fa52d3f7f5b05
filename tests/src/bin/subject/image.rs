//! What becomes of the program's `main`, constructors, environment and name in other processes.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::SeqCst};

use chipfork::{Builder, Code};
use chipfork_tests::process::status_field;
use chipfork_tests::{assert_says, builder, failure};
use rustix::fs::{Mode, OFlags};

use crate::support::{Start, exercise, in_worker, replace, rest, skip};

crate::scenario::scenarios![
    main_does_not_run_again,
    constructors_run_once_for_workers,
    a_constructor_may_start_a_thread,
    a_constructor_keeps_its_descriptor,
    the_marker_is_hidden_from_a_kernels_children,
    a_launch_through_the_loader_is_refused,
    processes_have_readable_names_and_their_own_groups,
];

/// Names what the first constructor does, beyond counting.
const DEED: &str = "SUBJECT_CONSTRUCTOR";

static MAIN_RAN: AtomicBool = AtomicBool::new(false);
static RUNS: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];
static LAST_CAME_EARLY: AtomicBool = AtomicBool::new(false);
static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);

/// Comes before chipfork's own, as a shared library's constructors do.
#[used]
#[unsafe(link_section = ".init_array.00200")]
static FIRST: extern "C" fn() = first;

/// lld puts this priority after the constructors that have none, such as chipfork's own.
#[used]
#[unsafe(link_section = ".init_array.99999")]
static LAST: extern "C" fn() = last;

extern "C" fn first() {
    RUNS[0].fetch_add(1, SeqCst);
    match std::env::var(DEED).as_deref() {
        Ok("thread") => drop(std::thread::spawn(|| rest())),
        Ok("open") => {
            let file = rustix::fs::open("/dev/zero", OFlags::RDONLY, Mode::empty()).unwrap();
            DESCRIPTOR.store(std::os::fd::IntoRawFd::into_raw_fd(file), SeqCst);
        }
        _ => {}
    }
}

extern "C" fn last() {
    RUNS[1].fetch_add(1, SeqCst);
    LAST_CAME_EARLY.store(std::env::var_os("CHIPFORK_SUPERVISOR").is_some(), SeqCst);
}

pub fn note_main() {
    MAIN_RAN.store(true, SeqCst);
}

pub fn supervise() -> ! {
    // SAFETY: called first thing in `main`, of the same program as the application.
    unsafe { chipfork::run_supervisor() }
}

pub fn with_supervisor_command(builder: Builder) -> Builder {
    let mut command = Command::new(std::env::args_os().next().unwrap());
    command.arg("supervise");
    // SAFETY: it is this program, and goes straight to `supervise`.
    unsafe { builder.supervisor_command(command) }
}

fn main_does_not_run_again(start: Start) {
    println!("main");
    let runtime = start.runtime();
    assert_eq!(in_worker!(runtime, || MAIN_RAN.load(SeqCst)), start == Start::Fork);
    exercise(&runtime);
}

fn constructors_run_once_for_workers(start: Start) {
    let runtime = start.runtime();
    assert_eq!(in_worker!(runtime, || RUNS.each_ref().map(|runs| runs.load(SeqCst))), [1, 1]);
    if in_worker!(runtime, || LAST_CAME_EARLY.load(SeqCst)) {
        skip("this linker puts no constructor of the subject after chipfork's");
    }
}

fn set_deed(deed: &str) {
    // SAFETY: there is one thread.
    unsafe { std::env::set_var(DEED, deed) };
}

/// As OpenBLAS does. A thread that took SIGCHLD would hide deaths from the supervisor.
fn a_constructor_may_start_a_thread(start: Start) {
    set_deed("thread");
    let runtime = start.runtime();
    assert_eq!(status_field(runtime.supervisor_pid().unwrap(), "Threads"), "2");
    for _ in 0..3 {
        replace(&runtime, runtime.host(0).unwrap());
    }
    exercise(&runtime);
}

fn a_constructor_keeps_its_descriptor(start: Start) {
    set_deed("open");
    let target = || std::fs::read_link(format!("/proc/self/fd/{}", DESCRIPTOR.load(SeqCst)));
    let runtime = start.runtime();
    assert_eq!(in_worker!(runtime, target).as_os_str(), "/dev/zero");
}

fn the_marker_is_hidden_from_a_kernels_children(start: Start) {
    // Names alone, so that a failure prints no values.
    let variables = || {
        let listing = Command::new("env").arg("-0").output().unwrap().stdout;
        let name = |entry: &str| Some(entry.split_once('=')?.0.to_owned());
        String::from_utf8_lossy(&listing).split('\0').filter_map(name).collect::<BTreeSet<_>>()
    };
    let before = variables();
    let runtime = start.runtime();
    assert_eq!(in_worker!(runtime, variables), before);
    assert_eq!(variables(), before);
}

fn a_launch_through_the_loader_is_refused(_: Start) {
    let refusal = failure(builder(1, 2).start(), Code::NotSupported);
    assert_says(&refusal, &["ld.so", "supervisor_command", "Builder::fork"]);
    exercise(&with_supervisor_command(builder(1, 2)).start().unwrap());
    exercise(&Start::Fork.runtime());
}

fn processes_have_readable_names_and_their_own_groups(start: Start) {
    let own_name = status_field("self", "Name");
    let runtime = start.try_with(builder(101, 2).ring_slots(2)).unwrap();
    let processes = [
        (runtime.supervisor_pid(), "chipfork-super"),
        (runtime.hosts()[10].pid(), "chipfork-host10"),
        // A name has room for 15 bytes.
        (runtime.hosts()[100].pid(), "chipfork-h100"),
        (runtime.chips()[1].pid(), "chipfork-chip1"),
    ];
    for (pid, name) in processes {
        let pid = rustix::process::Pid::from_raw(pid.unwrap() as i32).unwrap();
        assert_eq!(status_field(pid, "Name"), name);
        assert_eq!(rustix::process::getpgid(Some(pid)), Ok(pid));
    }
    assert_eq!(status_field("self", "Name"), own_name);
}
