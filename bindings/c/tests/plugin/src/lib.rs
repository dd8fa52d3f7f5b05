//! A shared library that holds its own copy of chipfork.
#![allow(unsafe_code)]

use std::process::Command;

use chipfork::{Builder, Cpu, Result, Runtime};

fn sum_on_a_chip(builder: Builder) -> Result<u32> {
    let runtime = builder.chips(Cpu, 1).start()?;
    let sum = runtime.kernel(|terms: &[u32]| terms.iter().sum::<u32>())?;
    let terms = runtime.fork_shm_from(&[1u32, 2, 3])?;
    let total = runtime.chip(0)?.submit(&sum, (&terms,))?.wait()?;
    runtime.close().map(|()| total)
}

/// Prints a sum, or the error.
///
/// # Safety
/// With `has_supervisor`, the program must call [`plugin_supervise`] in this same library when its
/// last argument is `supervise`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plugin_run(has_supervisor: bool) {
    let mut builder = Runtime::builder();
    if has_supervisor {
        let mut command = Command::new("/proc/self/exe");
        command.args(std::env::args_os().skip(1)).arg("supervise");
        // SAFETY: the caller's promise.
        builder = unsafe { builder.supervisor_command(command) };
    }
    println!("{:?}", sum_on_a_chip(builder));
}

/// Becomes the supervisor.
///
/// # Safety
/// As [`chipfork::run_supervisor`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plugin_supervise() -> ! {
    // SAFETY: the caller's promise.
    unsafe { chipfork::run_supervisor() }
}
