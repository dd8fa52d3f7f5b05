//! Building kernels, and launching them wrongly.

use chipfork::{Code, Grid, LaunchArg, Program, Result, Runtime};
use chipfork_tests::{assert_says, failure};

use crate::support::{Mode, SOURCE, assert_works, start};

fn one() -> Grid {
    Grid::covering(1, 1)
}

fn run(runtime: &Runtime, program: &Program, grid: Grid, args: &[LaunchArg]) -> Result<()> {
    // SAFETY: each launch here either fits its kernel, or is refused.
    unsafe { runtime.chips()[0].launch(&runtime.device_kernel(program)?, grid, args) }?.wait()
}

#[test]
fn a_build_failure_carries_the_compiler_s_log_and_options_reach_the_compiler() {
    let Some(rig) = start(Mode::InPlace) else { return };
    let program = Program::source("kernel void set(global int *x) { *x = ANSWER; }", "set");
    let answer = rig.fork_shm::<i32>(1).unwrap();
    let args = [LaunchArg::write(&answer)];

    let error = failure(run(&rig, &program, one(), &args), Code::KernelCompileFailed);
    assert!(error.facts().log.as_ref().unwrap().contains("ANSWER"), "{error}");
    assert_eq!(error.facts().driver_code, Some(-11));
    let unknown = program.clone().option("--no-such-option");
    failure(run(&rig, &unknown, one(), &args), Code::KernelCompileFailed);
    let junk = Program::module(*b"this is no binary for any device", "set");
    let error = failure(run(&rig, &junk, one(), &args), Code::KernelCompileFailed);
    assert_says(&error, &["CL_INVALID_BINARY"]);
    for (source, words) in [(SOURCE, "\"increase\""), ("", "empty")] {
        let absent = run(&rig, &Program::source(source, "absent"), one(), &[]);
        assert_says(&failure(absent, Code::KernelCompileFailed), &[words]);
    }

    run(&rig, &program.option("-DANSWER=42"), one(), &args).unwrap();
    assert_eq!(answer.to_vec().unwrap(), [42]);
}

#[test]
fn a_launch_that_does_not_fit_its_kernel_is_refused_and_the_worker_lives() {
    let Some(rig) = start(Mode::InPlace) else { return };
    let (pid, values) = (rig.chips()[0].pid().unwrap(), rig.fork_shm::<u32>(1).unwrap());
    let (buffer, number) = (LaunchArg::read(&values), LaunchArg::value(&1u32));
    let wide = LaunchArg::value(&1u64);
    for (entry, args, words) in [
        ("increase", &[buffer][..], ["takes 2 arguments", "got 1"]),
        ("increase", &[buffer, number, number], ["takes 2 arguments", "got 3"]),
        ("increase", &[wide, number], ["parameter 0", "takes a buffer, not a value"]),
        ("increase", &[buffer, buffer], ["parameter 1", "takes a value, not a buffer"]),
        ("increase", &[buffer, wide], ["8 bytes as parameter 1", "CL_INVALID_ARG_SIZE"]),
        ("reverse", &[buffer, buffer], ["parameter 1", "shared bytes"]),
    ] {
        let refused = run(&rig, &Program::source(SOURCE, entry), one(), args);
        assert_says(&failure(refused, Code::InvalidProgram), &words);
    }

    let reverse = Program::source(SOURCE, "reverse");
    let crowded = Grid::covering(1, 1 << 20).with_shared_bytes(4);
    let error = failure(run(&rig, &reverse, crowded, &[buffer]), Code::DispatchFailed);
    assert!(matches!(error.facts().driver_code, Some(-54 | -55)), "{error}");
    failure(run(&rig, &reverse, one().with_shared_bytes(u32::MAX), &[buffer]), Code::LimitExceeded);

    assert_works(&rig, 0);
    assert_eq!(rig.chips()[0].pid().unwrap(), pid);
}

#[test]
fn a_grid_has_three_axes_and_local_memory() {
    let Some(rig) = start(Mode::InPlace) else { return };
    let numbers = rig.fork_shm::<u32>(48).unwrap();
    let grid = Grid::new([2, 1, 3], [4, 2, 1]).with_shared_bytes(32);
    run(&rig, &Program::source(SOURCE, "reverse"), grid, &[LaunchArg::write(&numbers)]).unwrap();
    assert_eq!(numbers.to_vec().unwrap(), Vec::from_iter((0..48).map(|number| number ^ 7)));
}
