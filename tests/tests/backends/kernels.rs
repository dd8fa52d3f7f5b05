//! Loading device kernels, and naming kernels.
#![allow(unsafe_code)]

use chipfork::{Code, Error, Grid, Program};
use chipfork_tests::{Rig, assert_says, failure, process};

use crate::puppet::Stage;

#[test]
fn program_is_compiled_once_per_worker_and_again_after_a_death() {
    let stage = Stage::new();
    let (chips, sum) = (stage.rig.chips(), stage.rig.fork_shm::<u32>(1).unwrap());
    assert_eq!(stage.strings.loads.get(), 0);
    for (chip, stream, loads) in [(0, 0, 1), (0, 0, 1), (0, 2, 1), (1, 1, 2)] {
        stage.add(&chips[chip].stream(stream).unwrap(), &sum, 1).wait().unwrap();
        assert_eq!(stage.strings.loads.get(), loads);
    }
    let events = stage.rig.events().unwrap();
    process::kill(chips[0].pid().unwrap());
    events.next_timeout(chipfork_tests::PATIENCE).unwrap();
    chips.iter().for_each(|chip| stage.add(chip, &sum, 1).wait().unwrap());
    assert_eq!((stage.strings.loads.get(), sum.to_vec().unwrap()), (3, vec![6]));
}

#[test]
fn compile_error_has_the_log_and_spares_the_worker() {
    let stage = Stage::new();
    let (chip, broken) =
        (&stage.rig.chips()[0], stage.rig.device_kernel(&Program::source("?", "broken")).unwrap());
    // SAFETY: it does not compile.
    let task = unsafe { chip.launch(&broken, Grid::covering(1, 1), &[]) }.unwrap();
    let error = failure(task.wait(), Code::KernelCompileFailed);
    assert_eq!(
        (error.facts().log.as_deref(), error.facts().task.as_deref()),
        (Some("line 1"), Some("broken"))
    );
    assert_eq!(chip.wait_ready(chipfork_tests::PATIENCE).unwrap(), 0);
}

#[test]
fn empty_grid_only_loads_and_a_host_worker_launches_nothing() {
    let stage = Stage::new();
    // SAFETY: none of these reaches the kernel.
    let launch =
        |stream: &chipfork::Stream, grid| unsafe { stream.launch(&stage.add, grid, &[]) }?.wait();
    launch(&stage.rig.chips()[0], Grid::covering(0, 1)).unwrap();
    assert_eq!((stage.strings.loads.get(), stage.strings.queued.get()), (1, 0));
    failure(launch(&stage.rig.chips()[0], Grid::covering(1, 0)), Code::InvalidArgument);
    failure(launch(&stage.rig.hosts()[0], Grid::covering(1, 1)), Code::NotSupported);
    failure(stage.rig.device_kernel(&Program::source("", "a\0b")), Code::InvalidArgument);
}

#[test]
fn renamed_kernel_runs_the_same_code_and_fails_under_its_own_name() {
    let rig = Rig::new(1, 0);
    let original = rig.dynamic_kernel(|context| match context.parameters() {
        [] => Err(Error::new(Code::KernelFailed, "nothing to echo")),
        bytes => Ok(bytes.into()),
    });
    let original = original.unwrap();
    let renamed = rig.rename_kernel(&original, "echo").unwrap();
    let call = |kernel, bytes| rig.hosts()[0].submit_dynamic(kernel, &[], bytes).unwrap().wait();
    assert_eq!(call(&renamed, b"hi").unwrap(), b"hi");
    assert_says(&failure(call(&renamed, b""), Code::KernelFailed), &["`echo`"]);
    assert_ne!(
        failure(call(&original, b""), Code::KernelFailed).facts().task.as_deref(),
        Some("echo")
    );
    failure(Rig::new(1, 0).rename_kernel(&original, "echo"), Code::ForeignRuntime);
}
