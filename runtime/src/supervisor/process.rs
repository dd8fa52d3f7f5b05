//! Forking, and giving a new process a clean start.
#![allow(unsafe_code)]

use std::ffi::{CString, OsString};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::panic::{self, AssertUnwindSafe};

use nix::sys::signal::SigSet;
use nix::unistd::ForkResult;
use rustix::fs::{Mode, OFlags};
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::process::{self, Pid, Signal};

/// Linux's number on every architecture that chipfork runs on. The libc crate lacks it.
const F_SETSIG: i32 = 10;

/// Forks into a new process group. Returns the child's pid in the parent, and `None` in the child.
///
/// # Safety
/// No other thread may hold a lock that the child will need.
pub(super) unsafe fn fork_into_group() -> io::Result<Option<Pid>> {
    flush_output();
    // SAFETY: the caller's promise.
    let child = match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Pid::from_raw(child.as_raw()),
        ForkResult::Child => None,
    };
    // Both sides do this, so that the group exists whichever runs first.
    let _ = process::setpgid(child, child);
    Ok(child)
}

/// Forks a worker.
pub(super) fn fork_supervisor() -> io::Result<Option<Pid>> {
    // SAFETY: the supervisor never starts a thread.
    unsafe { fork_into_group() }
}

/// Buffered output would otherwise be printed twice after a fork, or never after `_exit`.
fn flush_output() {
    let _ = io::stdout().flush();
    // SAFETY: a null stream means all streams.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}

/// Runs `life` and exits, without unwinding into the application's code or running its exit handlers.
pub(super) fn live(life: impl FnOnce() -> i32) -> ! {
    let status = panic::catch_unwind(AssertUnwindSafe(life)).unwrap_or(101);
    // SAFETY: as in `flush_output`; and `_exit` has no requirements.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(status)
    }
}

pub(super) fn set_name(name: &str) {
    if let Ok(name) = CString::new(name) {
        let _ = rustix::thread::set_name(&name);
    }
}

/// Gives every signal its default action, but ignores SIGPIPE as Rust programs do.
pub(super) fn reset_signal_actions() {
    for signal in 1..=libc::SIGRTMAX() {
        let action = if signal == libc::SIGPIPE { libc::SIG_IGN } else { libc::SIG_DFL };
        // SAFETY: neither action runs any code. Signals that cannot be changed are refused.
        unsafe { libc::signal(signal, action) };
    }
}

/// Takes away standard input, which is the application's, and fills any other closed standard stream.
pub(super) fn quieten_stdio() -> io::Result<()> {
    loop {
        let null = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())?;
        if null.as_raw_fd() > 2 {
            return Ok(rustix::stdio::dup2_stdin(&null)?);
        }
        let _ = null.into_raw_fd();
    }
}

/// Closes what came through `exec` by accident, such as the end of a pipe that somebody drains.
pub(super) fn close_inherited_descriptors() {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for fd in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok()) {
        // SAFETY: the descriptor is listed as open. One that survives `exec` is no Rust object's.
        unsafe {
            let flags = fcntl_getfd(std::os::fd::BorrowedFd::borrow_raw(fd));
            if fd > 2 && flags.is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC)) {
                rustix::io::close(fd);
            }
        }
    }
}

/// Makes this worker, and its whole process group, die with the `supervisor`.
///
/// The parent-death signal reaches only the worker. The `lifeline` is a pipe whose other end is the
/// supervisor's: when that closes, the kernel signals the group. Programs that kernels start inherit
/// it, so that it works even if the worker is killed first.
pub(super) fn tie_to(supervisor: Pid, lifeline: OwnedFd) -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    fcntl_setfd(&lifeline, FdFlags::empty())?;
    let (fd, group) = (lifeline.into_raw_fd(), -process::getpid().as_raw_pid());
    for (command, value) in
        [(libc::F_SETOWN, group), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)]
    {
        // SAFETY: each of these commands takes an integer.
        if unsafe { libc::fcntl(fd, command, value) } == -1 {
            return Err(io::Error::last_os_error());
        }
    }
    if process::getppid() != Some(supervisor) {
        return Err(io::Error::other("the supervisor is gone"));
    }
    Ok(())
}

/// The rest of a new worker's clean start, while it has one thread.
pub(super) fn personalise<'a>(
    environment: impl Iterator<Item = (&'a OsString, &'a OsString)>,
) -> io::Result<()> {
    SigSet::empty().thread_set_mask()?;
    let seed = chipfork_shm::random_u64()?;
    // SAFETY: no other thread exists.
    unsafe {
        environment.for_each(|(key, value)| std::env::set_var(key, value));
        libc::srand(seed as u32);
        libc::srand48(seed as i64);
    }
    Ok(())
}

/// A child that has exited. It stays a zombie, so its number and its group's stay taken.
pub(super) fn next_zombie() -> Option<Pid> {
    // SAFETY: zeroes are a valid `siginfo_t`, and waitid(2) leaves its pid 0 if nobody has exited.
    // rustix does not expose that pid, and nix loses it for a death by a real-time signal.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &raw mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        Pid::from_raw(info.si_pid())
    }
}
