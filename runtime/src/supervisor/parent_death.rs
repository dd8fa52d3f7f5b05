//! How a worker, and all that it has started, dies with the supervisor.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Pid, Resource, Signal};

/// Linux's number on every architecture that chipfork runs on. The libc crate lacks it.
const F_SETSIG: i32 = 10;

/// What the supervisor holds for a worker with two pipes: their ends, and the worker's socket.
const DESCRIPTORS_PER_WORKER: u64 = 5;

/// Pipes of which the supervisor holds both ends. Whichever end closes first, the kernel signals the
/// owner of the other: the worker's process group.
///
/// This works even if the worker is already dead, and its children have closed their inherited
/// descriptors. The parent-death signal reaches only the worker.
pub(super) struct ParentDeathPipes(Vec<OwnedFd>);

impl ParentDeathPipes {
    /// The pipes for one of this many `workers`, standbys included.
    ///
    /// Unlike kill(2), a pipe's signal can miss a process that is forked at that instant. The second
    /// pipe's signal reaches it. That pipe is left out where descriptors are short.
    pub(super) fn new(workers: usize) -> io::Result<Self> {
        let limit = process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let is_short = workers as u64 * DESCRIPTORS_PER_WORKER > limit / 2;
        let mut ends = Vec::new();
        for _pipe in 0..if is_short { 1 } else { 2 } {
            ends.extend(<[_; 2]>::from(pipe_with(PipeFlags::CLOEXEC)?));
        }
        Ok(Self(ends))
    }

    /// In a new worker, which leads its group: arms every end, and closes its copies of them.
    pub(super) fn arm(self, supervisor: Pid) -> io::Result<()> {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let group = -process::getpid().as_raw_pid();
        // The owner comes last: gVisor signals at once if an end is ready when O_ASYNC is set.
        let settings =
            [(libc::F_SETFL, libc::O_ASYNC), (F_SETSIG, libc::SIGKILL), (libc::F_SETOWN, group)];
        for end in &self.0 {
            for (command, value) in settings {
                // SAFETY: each of these commands takes an integer.
                if unsafe { libc::fcntl(end.as_raw_fd(), command, value) } == -1 {
                    return Err(io::Error::last_os_error());
                }
            }
        }
        if process::getppid() != Some(supervisor) {
            return Err(io::Error::other("the supervisor is gone"));
        }
        Ok(())
    }
}
