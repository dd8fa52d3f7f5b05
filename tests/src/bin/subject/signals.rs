//! The application's signals and children.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use chipfork::{Code, Runtime};
use chipfork_tests::process::status_field;
use chipfork_tests::{Gate, builder, eventually, failure, process};
use rustix::process::{Pid, Signal, WaitOptions};
use tracing::subscriber::set_global_default;

use crate::copies::Listener;
use crate::support::{Start, compute, exercise, fork_copy, in_worker, replace};

crate::scenario::scenarios![
    handlers_masks_and_dispositions_are_unchanged,
    the_runtimes_threads_take_no_signals,
    workers_have_default_signal_state,
    sigchld_may_be_ignored,
    the_application_may_reap_any_child,
    the_applications_children_are_never_reaped,
    a_dead_supervisor_raises_no_sigpipe,
    a_fast_interval_timer_disturbs_nothing,
    signals_to_the_applications_group_never_reach_a_starting_runtime,
    a_handled_ctrl_c_leaves_a_long_wait_alone,
    the_starting_thread_may_exit,
];

static CAUGHT: AtomicU32 = AtomicU32::new(0);
static APPLICATION: AtomicU32 = AtomicU32::new(0);

extern "C" fn count(_: c_int) {
    if std::process::id() != APPLICATION.load(SeqCst) {
        let _ = rustix::io::write(rustix::stdio::stderr(), b"a handler ran in another process\n");
    }
    CAUGHT.fetch_add(1, SeqCst);
}

/// Without `SA_RESTART`, so that every system call can be interrupted.
fn set_action(signal: c_int, handler: libc::sighandler_t) {
    // SAFETY: zeroes are a valid action, and `count` does only what a handler may.
    unsafe {
        let action = libc::sigaction { sa_sigaction: handler, ..std::mem::zeroed() };
        assert_eq!(libc::sigaction(signal, &raw const action, std::ptr::null_mut()), 0);
    }
}

fn catch(signal: c_int) {
    APPLICATION.store(std::process::id(), SeqCst);
    set_action(signal, count as *const () as libc::sighandler_t);
}

fn change_mask(how: c_int, signal: c_int) {
    // SAFETY: zeroes are an empty set.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&raw mut set, signal);
        assert_eq!(libc::pthread_sigmask(how, &raw const set, std::ptr::null_mut()), 0);
    }
}

fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// A set of signals from `/proc`, without those that the C library keeps for itself.
fn signal_set(directory: &str, field: &str) -> u64 {
    let reserved: u64 = (32..libc::SIGRTMIN()).map(bit).sum();
    u64::from_str_radix(&status_field(directory, field), 16).unwrap() & !reserved
}

/// The signals that this thread blocks, ignores and catches.
fn signal_sets() -> [u64; 3] {
    ["SigBlk", "SigIgn", "SigCgt"].map(|field| signal_set("thread-self", field))
}

fn actions() -> Vec<(libc::sighandler_t, c_int)> {
    // SAFETY: zeroes are a valid action, and nothing is changed.
    let action = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        (action.sa_sigaction, action.sa_flags)
    };
    (1..=libc::SIGRTMAX()).map(action).collect()
}

fn set_unusual_signal_state() {
    [libc::SIGINT, libc::SIGCHLD, libc::SIGUSR1, libc::SIGRTMAX()].into_iter().for_each(catch);
    set_action(libc::SIGTERM, libc::SIG_IGN);
    set_action(libc::SIGPIPE, libc::SIG_DFL);
    change_mask(libc::SIG_BLOCK, libc::SIGUSR2);
    change_mask(libc::SIG_BLOCK, libc::SIGHUP);
}

fn handlers_masks_and_dispositions_are_unchanged(start: Start) {
    set_unusual_signal_state();
    let before = (signal_sets(), actions());
    let runtime = start.runtime();
    assert_eq!((signal_sets(), actions()), before);
    exercise(&runtime);
    assert_eq!((signal_sets(), actions()), before);
}

fn the_runtimes_threads_take_no_signals(start: Start) {
    static HEARD: AtomicBool = AtomicBool::new(false);
    set_global_default(Listener(|| HEARD.store(true, SeqCst))).unwrap();
    catch(libc::SIGUSR1);
    let runtime = start.runtime();
    in_worker!(runtime, || tracing::warn!("this starts the thread for logs"));
    eventually("the event arrives", || HEARD.load(SeqCst));

    let unblockable = bit(libc::SIGKILL) | bit(libc::SIGSTOP);
    let all: u64 = (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX()).map(bit).sum();
    let threads = std::fs::read_dir("/proc/self/task").unwrap();
    let mut threads: Vec<_> = threads.map(|task| task.unwrap().file_name()).collect();
    threads.retain(|thread| **thread != *std::process::id().to_string());
    assert_eq!(threads.len(), 2);
    for thread in threads {
        assert_eq!(
            signal_set(&format!("self/task/{}", thread.display()), "SigBlk"),
            all - unblockable
        );
    }

    change_mask(libc::SIG_BLOCK, libc::SIGUSR1);
    process::signal(std::process::id(), Signal::USR1);
    exercise(&runtime);
    assert_eq!(CAUGHT.load(SeqCst), 0);
    change_mask(libc::SIG_UNBLOCK, libc::SIGUSR1);
    assert_eq!(CAUGHT.load(SeqCst), 1);
}

fn workers_have_default_signal_state(start: Start) {
    set_unusual_signal_state();
    let runtime = start.runtime();
    for _first_and_replacement in 0..2 {
        // As in any Rust program, SIGPIPE is ignored. A crash is caught, to record its stack.
        let crashes = [libc::SIGSEGV, libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGILL];
        let caught = crashes.map(bit).iter().sum();
        assert_eq!(in_worker!(runtime, signal_sets), [0, bit(libc::SIGPIPE), caught]);
        replace(&runtime, runtime.host(0).unwrap());
    }
}

/// Kills the supervisor under a running task, which must fail.
fn lose_supervisor(runtime: &Runtime) {
    let gate = Gate::new(runtime);
    let task = gate.hold(runtime.host(0).unwrap());
    process::kill(runtime.supervisor_pid().unwrap());
    failure(task.wait(), Code::WorkerDied);
    runtime.close().unwrap();
}

fn sigchld_may_be_ignored(start: Start) {
    set_action(libc::SIGCHLD, libc::SIG_IGN);
    let runtime = start.runtime();
    let status = in_worker!(runtime, || Command::new("false").status().map(|status| status.code()));
    assert_eq!(status, Some(1), "a kernel can wait for its own child");
    exercise(&runtime);
    lose_supervisor(&start.runtime());
}

fn the_application_may_reap_any_child(start: Start) {
    let (closed, killed) = (start.runtime(), start.runtime());
    let reaper =
        std::thread::spawn(|| while rustix::process::wait(WaitOptions::empty()).is_ok() {});
    exercise(&closed);
    lose_supervisor(&killed);
    // It ends when there is no child left.
    reaper.join().unwrap();
}

fn the_applications_children_are_never_reaped(start: Start) {
    let mut child = Command::new("false").spawn().unwrap();
    eventually("the child exits", || process::state(child.id()) == Some('Z'));
    exercise(&start.runtime());
    lose_supervisor(&start.runtime());
    assert_eq!(child.wait().unwrap().code(), Some(1));
    let rest = rustix::process::wait(WaitOptions::NOHANG);
    assert_eq!(rest.unwrap_err(), rustix::io::Errno::CHILD, "the runtime reaps its own");
}

fn a_dead_supervisor_raises_no_sigpipe(start: Start) {
    set_action(libc::SIGPIPE, libc::SIG_DFL);
    let runtime = start.runtime();
    let window = runtime.chip(0).unwrap().vmm_window::<u8>(1, &[]).unwrap();
    process::kill(runtime.supervisor_pid().unwrap());
    // Each of these writes to the supervisor, until the runtime knows that it is gone.
    let error = loop {
        // SAFETY: nobody uses the handle.
        if let Err(error) = unsafe { window.export() } {
            break error;
        }
    };
    assert_eq!(error.code(), Code::WorkerDied, "{error}");
    // This also reports the death, unless `export` failed only after the runtime knew of it.
    assert!(runtime.close().err().is_none_or(|error| error.code() == Code::WorkerDied));
}

fn a_fast_interval_timer_disturbs_nothing(start: Start) {
    catch(libc::SIGALRM);
    let interval = libc::timeval { tv_sec: 0, tv_usec: 200 };
    let timer = libc::itimerval { it_interval: interval, it_value: interval };
    // SAFETY: both pointers are as setitimer(2) wants them.
    unsafe {
        libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &raw const timer, 0usize);
    }
    let runtime = start.runtime();
    runtime.posix_shm::<u8>(16 << 20).unwrap();
    let gate = Gate::new(&runtime);
    let task = gate.hold(runtime.host(0).unwrap());
    failure(task.wait_timeout(Duration::from_millis(20)), Code::DeadlineExceeded);
    gate.open();
    task.wait().unwrap();
    exercise(&runtime);
    assert!(CAUGHT.load(SeqCst) > 0);
}

/// A new process is in the application's group for a moment, and after a fork has its handlers.
fn signals_to_the_applications_group_never_reach_a_starting_runtime(start: Start) {
    set_action(libc::SIGINT, libc::SIG_IGN);
    let (sender, ()) = fork_copy((), |()| {
        let application = rustix::process::getppid();
        while rustix::process::getppid() == application {
            rustix::process::kill_current_process_group(Signal::INT).unwrap();
            std::thread::sleep(Duration::from_micros(20));
        }
    });
    catch(libc::SIGINT);
    for _ in 0..40 {
        start.try_with(builder(1, 0)).unwrap().close().unwrap();
    }
    assert!(CAUGHT.load(SeqCst) > 0);
    process::kill(Pid::as_raw(Some(sender)) as u32);
}

fn a_handled_ctrl_c_leaves_a_long_wait_alone(start: Start) {
    catch(libc::SIGINT);
    let runtime = start.runtime();
    let (gate, events) = (Gate::new(&runtime), runtime.events().unwrap());
    let task = gate.hold(runtime.host(0).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            change_mask(libc::SIG_BLOCK, libc::SIGINT);
            eventually("the application waits", || process::state(std::process::id()) == Some('S'));
            rustix::process::kill_current_process_group(Signal::INT).unwrap();
            eventually("the handler runs", || CAUGHT.load(SeqCst) == 1);
            gate.open();
        });
        task.wait().unwrap();
    });
    compute(&runtime).unwrap();
    runtime.close().unwrap();
    assert_eq!(events.count(), 0);
}

fn the_starting_thread_may_exit(start: Start) {
    let starter = std::thread::spawn(move || (start.runtime(), rustix::thread::gettid()));
    let (runtime, thread) = starter.join().unwrap();
    eventually("the thread is gone", || process::state(thread.as_raw_pid() as u32).is_none());
    exercise(&runtime);
}
