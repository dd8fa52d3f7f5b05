//! Steps of a graph that a chip has not finished.
#![allow(unsafe_code)]

use std::time::Duration;

use chipfork::{Code, Grid, Program, Result};
use chipfork_tests::{PATIENCE, failure};

use crate::puppet::Stage;

#[test]
fn a_step_on_another_worker_waits_for_the_chip_and_earlier_steps_are_queued_together() -> Result<()>
{
    let stage = Stage::new();
    let (rig, strings) = (&stage.rig, stage.strings);
    let (sum, copied, recording) = (rig.fork_shm(1)?, rig.fork_shm(1)?, rig.record()?);
    for value in 1..=3 {
        stage.add(rig.chip(0)?, &sum, value);
    }
    rig.host(0)?.copy(&sum, &copied)?;
    strings.hold_from.set(1);
    let launch = recording.finish()?.launch(&[])?;
    strings.awaited.await_value(1);
    assert_eq!(strings.queued.get(), 3);
    strings.hold_from.set(3);
    strings.awaited.await_value(3);
    failure(launch.wait_timeout(Duration::ZERO), Code::DeadlineExceeded);
    strings.hold_from.set(0);
    assert_eq!(copied.to_vec()?, [6]);
    Ok(())
}

#[test]
fn a_long_graph_is_queued_in_parts() -> Result<()> {
    const STEPS: u32 = 1000;
    let stage = Stage::new();
    let (chip, strings) = (stage.rig.chip(0)?, stage.strings);
    let (sum, recording) = (chip.device_malloc(1)?, stage.rig.record()?);
    (0..STEPS).for_each(|_| drop(stage.add(chip, &sum, 1)));
    strings.hold_from.set(1);
    recording.finish()?.launch(&[])?;
    strings.awaited.await_value(1);
    assert_eq!(strings.queued.get(), 256);
    strings.hold_from.set(0);
    assert_eq!(sum.to_vec()?, [STEPS]);
    Ok(())
}

/// Or later tasks would get its buffers while the chip still writes them.
#[test]
fn a_failed_launch_ends_only_when_its_queued_steps_have() -> Result<()> {
    let stage = Stage::new();
    let (rig, chip, strings) = (&stage.rig, stage.rig.chip(0)?, stage.strings);
    let sum = chip.device_malloc(1)?;
    let nonsense = rig.device_kernel(&Program::source("nonsense", "add"))?;
    let recording = rig.record()?;
    stage.add(chip, &sum, 1);
    // SAFETY: it never compiles.
    unsafe { chip.launch(&nonsense, Grid::covering(1, 1), &[]) }?;
    strings.hold_from.set(1);
    let launch = recording.finish()?.launch(&[])?;
    strings.awaited.await_value(1);
    assert!(!launch.is_finished());
    strings.hold_from.set(0);
    failure(launch.wait_timeout(PATIENCE), Code::KernelCompileFailed);
    Ok(())
}
