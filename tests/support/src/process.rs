//! Signalling and examining the processes that a test has started.

use std::fmt::Display;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use crate::eventually;

/// Sends `signal` to a process of this test's.
#[track_caller]
pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).expect("a real pid"), signal)
        .expect("the process exists");
}

/// Kills a process of this test's with SIGKILL.
#[track_caller]
pub fn kill(pid: u32) {
    signal(pid, Signal::KILL);
}

/// Stops a process of this test's with SIGSTOP, and waits until that has taken hold.
#[track_caller]
pub fn stop(pid: u32) {
    signal(pid, Signal::STOP);
    eventually("all threads have stopped", || all_threads_are(pid, 'T'));
}

/// Whether every thread of a process is in the state `wanted`.
pub fn all_threads_are(pid: u32, wanted: char) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).expect("the process exists");
    let ids = threads.flatten().filter_map(|thread| thread.file_name().to_str()?.parse().ok());
    ids.filter_map(state).all(|state| state == wanted)
}

/// A field of the `status` file in a `directory` of `/proc`.
pub fn status_field(directory: impl Display, field: &str) -> String {
    let status = std::fs::read_to_string(format!("/proc/{directory}/status")).expect("it exists");
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.expect("a field of this name").trim().into()
}

/// How much of its resident memory is its own, in KiB.
pub fn private_kib(pid: u32) -> u64 {
    status_field(pid, "RssAnon").trim_end_matches(" kB").parse().expect("a size")
}

/// The letter for its state in `/proc`, such as `S` or `T`, unless it is gone.
pub fn state(pid: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

/// Whether it has not exited. An orphan may stay a zombie where nobody reaps it.
pub fn is_running(pid: u32) -> bool {
    state(pid).is_some_and(|state| !matches!(state, 'Z' | 'X'))
}

/// How many descriptors it holds. Files in `/proc` and `/sys` do not count: any thread may be reading
/// one just now, as a process's first wait does to learn its cores.
pub fn descriptors(pid: u32) -> usize {
    let entries = std::fs::read_dir(format!("/proc/{pid}/fd")).expect("the process exists");
    let targets = entries.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    targets.filter(|target| !target.starts_with("/proc") && !target.starts_with("/sys")).count()
}
