//! What the scenarios share.
#![allow(unsafe_code)]

use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio};

use chipfork::{Builder, Event, Grant, Result, Runtime, Worker};
use chipfork_tests::{PATIENCE, builder, process};
use rustix::process::{Pid, WaitOptions, waitpid};

/// The status by which a scenario says that it cannot run here.
const SKIPPED: i32 = 77;

/// One of the two ways to start a runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Exec,
    Fork,
}

impl Start {
    pub fn try_with(self, builder: Builder) -> Result<Runtime> {
        match self {
            Self::Exec => builder.start(),
            // SAFETY: no scenario has a driver or a shared mapping of its own.
            Self::Fork => unsafe { builder.fork() },
        }
    }

    /// A runtime with one host worker and two chips.
    pub fn runtime(self) -> Runtime {
        self.try_with(builder(1, 2)).expect("the runtime starts")
    }
}

/// What follows the start on the command line.
pub fn argument() -> String {
    std::env::args().nth(3).expect("the scenario's argument")
}

pub fn skip(why: &str) -> ! {
    eprintln!("{why}");
    std::process::exit(SKIPPED)
}

/// Runs a kernel without parameters on host worker 0, and gives its value.
macro_rules! in_worker {
    ($runtime:expr, $kernel:expr) => {{
        let kernel = $runtime.kernel($kernel).unwrap();
        $runtime.host(0).unwrap().submit(&kernel, ()).unwrap().wait().unwrap()
    }};
}
pub(crate) use in_worker;

pub fn increment(from: &[u32], to: &mut [u32]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = from + 1);
}

/// Passes numbers through every backing and every worker of [`Start::runtime`].
pub fn compute(runtime: &Runtime) -> Result<()> {
    let (host, first, second) = (runtime.host(0)?, runtime.chip(0)?, runtime.chip(1)?);
    let increment = runtime.kernel(increment)?;
    let (input, named) = (runtime.fork_shm_from(&[1u32, 2, 3])?, runtime.posix_shm::<u32>(3)?);
    let window = first.vmm_window::<u32>(3, &[(1, Grant::Read)])?;
    let private = second.device_malloc::<u32>(3)?;
    host.submit(&increment, (&input, &named))?;
    first.submit(&increment, (&named, &window))?;
    second.submit(&increment, (&window, &private))?;
    assert_eq!(private.to_vec()?, [4, 5, 6]);
    Ok(())
}

/// Kills an idle worker, and waits for its replacement.
pub fn replace(runtime: &Runtime, worker: &Worker) {
    let events = runtime.events().unwrap();
    process::kill(worker.pid().unwrap());
    let Event::Died { error, .. } = events.next_timeout(PATIENCE).unwrap() else {
        panic!("a death comes first")
    };
    assert_eq!(error.facts().signal, Some(libc::SIGKILL), "{error}");
    assert!(matches!(events.next_timeout(PATIENCE), Ok(Event::Replaced { .. })));
}

/// The rest of a runtime's life: work, a replacement, more work, and a clean close.
pub fn exercise(runtime: &Runtime) {
    compute(runtime).unwrap();
    replace(runtime, runtime.chip(0).unwrap());
    compute(runtime).unwrap();
    runtime.close().unwrap();
}

/// Forks. The copy runs `life` and exits, with 0 unless it panics; the original keeps `state`.
pub fn fork_copy<T>(state: T, life: impl FnOnce(T)) -> (Pid, T) {
    // SAFETY: the C library keeps its allocator usable, and no other thread of a scenario prints.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "cannot fork");
    match Pid::from_raw(pid) {
        Some(copy) => (copy, state),
        None => std::process::exit(catch_unwind(AssertUnwindSafe(|| life(state))).is_err().into()),
    }
}

/// Waits for a child, which must exit with 0.
#[track_caller]
pub fn await_success(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
}

/// Starts a program that only SIGKILL ends, and returns once it runs.
#[expect(clippy::zombie_processes, reason = "the runtime must end it")]
pub fn start_lingerer() {
    let mut command = Command::new("/proc/self/exe");
    let child = command.arg("linger").stdout(Stdio::piped()).spawn().unwrap();
    child.stdout.unwrap().read_to_end(&mut Vec::new()).unwrap();
}

/// Keeps no descriptor of its parent's, like a child of Python's `subprocess`.
pub fn linger() -> ! {
    // SAFETY: this process uses no descriptor from here on, and neither action runs any code.
    unsafe {
        libc::signal(libc::SIGHUP, libc::SIG_IGN);
        libc::signal(libc::SIGTERM, libc::SIG_IGN);
        for fd in (0..1024).rev() {
            libc::close(fd);
        }
    }
    rest()
}

/// Waits to be killed. It gives up long after its test has.
pub fn rest() -> ! {
    std::thread::sleep(4 * PATIENCE);
    std::process::exit(1)
}

/// Whether the named object exists.
pub fn exists(name: &str) -> bool {
    std::fs::exists(format!("/dev/shm{name}")).unwrap()
}
