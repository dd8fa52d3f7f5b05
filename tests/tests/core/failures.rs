//! How a failure spreads along data, where it stops, and who hears of it.

use std::time::Duration;

use chipfork::{Access, Buffer, Code, Error, Out, Runtime};
use chipfork_tests::{Gate, GateKey, Rig, assert_says, failure, process};

use crate::support::{BACKINGS, add, allocate, assign, set, spoil, sum};

/// Leaves `values` invalid and full of 99, by a failure that has been seen.
fn invalidate(rt: &Runtime, values: &Buffer<u32>) -> chipfork::Result<()> {
    failure(rt.chip(0)?.submit(&rt.kernel(spoil)?, (values, "spoilt"))?.wait(), Code::KernelFailed);
    Ok(())
}

#[track_caller]
fn assert_caused_by(error: &Error, code: Code, words: &str) {
    let cause = error.cause().expect("a first cause");
    assert_eq!(cause.code(), code, "{error}");
    assert_says(cause, &[words]);
    assert_says(error, &[words]);
}

#[test]
fn queued_readers_fail_with_the_first_cause_and_other_tasks_go_on() -> chipfork::Result<()> {
    let rt = Rig::new(1, 2);
    let (gate, entries) = (Gate::new(&rt), Gate::new(&rt));
    let relay = rt.kernel(|entries: GateKey, source: &[u32], destination: Out<u32>| {
        entries.touch();
        assign(source, destination);
    })?;
    let [a, b, c, unrelated] = [(); 4].map(|()| rt.fork_shm_from(&[1u32]).unwrap());
    gate.hold(rt.chip(0)?);
    let first = rt.chip(0)?.submit(&rt.kernel(spoil)?, (&a, "the first cause"))?;
    let readers = [
        rt.chip(1)?.submit(&relay, (entries.key(), &a, &b))?,
        rt.host(0)?.submit(&relay, (entries.key(), &b, &c))?,
        rt.chip(0)?.submit(&relay, (entries.key(), &c, &a))?,
    ];
    rt.chip(1)?.submit(&rt.kernel(add)?, (&unrelated, 1))?;
    gate.open();

    for reader in readers.into_iter().rev() {
        let error = failure(reader.wait(), Code::UpstreamFailed);
        assert_caused_by(&error, Code::KernelFailed, "the first cause");
        assert_eq!(error.facts().started, Some(false));
    }
    failure(first.wait(), Code::KernelFailed);
    assert_eq!(unrelated.to_vec()?, [2]);
    rt.sync()?;
    assert_eq!(entries.arrivals(), 0);
    Ok(())
}

#[test]
fn every_way_of_reading_an_invalid_range_fails_however_late() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    let (chip, add, sum) = (rt.chip(0)?, rt.kernel(add)?, rt.kernel(sum)?);
    for backing in BACKINGS {
        let (values, other) = (allocate::<u32>(&rt, backing, 3)?, rt.fork_shm::<u32>(3)?);
        invalidate(&rt, &values.slice(1..2)?)?;
        // Enough for the failed task's slot to be used again.
        (0..1100).try_for_each(|_| chip.submit(&add, (&other, 1)).map(drop))?;
        assert_eq!([values.slice(..1)?.to_vec()?, values.slice(2..)?.to_vec()?], [[0], [0]]);
        let mut reads = vec![
            values.to_vec().map(drop),
            chip.submit(&sum, (&values,))?.wait().map(drop),
            chip.stream(1)?.copy(&values, &other)?.wait(),
            chip.submit(&add, (&values, 1))?.wait(),
        ];
        if backing.is_host() {
            reads.extend([values.read().map(drop), values.write().map(drop)]);
        }
        for read in reads {
            assert_caused_by(&failure(read, Code::UpstreamFailed), Code::KernelFailed, "spoilt");
        }
    }
    rt.close()
}

#[test]
fn overwriting_or_the_callers_word_makes_just_that_range_valid() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    let (chip, set, sum) = (rt.chip(0)?, rt.kernel(set)?, rt.kernel(sum)?);
    for backing in BACKINGS {
        let values = allocate::<u32>(&rt, backing, 5)?;
        invalidate(&rt, &values)?;
        for index in 0..5 {
            failure(values.to_vec(), Code::UpstreamFailed);
            let element = values.slice(index..=index)?;
            match index {
                0 => drop(chip.submit(&set, (&element, 1))?),
                1 => drop(chip.fill(&element, 2)?),
                2 => drop(chip.copy(&rt.fork_shm_from(&[3])?, &element)?),
                3 => element.upload(&[4])?,
                _ => element.mark_valid()?,
            }
            chip.submit(&sum, (values.slice(..=index)?,))?.wait()?;
        }
        assert_eq!(values.to_vec()?, [1, 2, 3, 4, 99], "{backing}");
    }
    rt.close()
}

#[test]
fn declaring_a_range_valid_does_not_let_readers_pass_its_writer() -> chipfork::Result<()> {
    let rt = Rig::new(2, 0);
    let (gate, sum, values) = (Gate::new(&rt), rt.kernel(sum)?, rt.fork_shm::<u32>(1)?);
    gate.hold(rt.host(0)?);
    let writer = rt.host(0)?.submit(&rt.kernel(spoil)?, (&values, "spoilt"))?;
    let before = rt.host(0)?.submit(&sum, (&values,))?;
    values.mark_valid()?;
    let after = rt.host(1)?.submit(&sum, (&values,))?;
    failure(values.wait_timeout(Access::Read, Duration::ZERO), Code::DeadlineExceeded);
    gate.open();
    failure(writer.wait(), Code::KernelFailed);
    failure(before.wait(), Code::UpstreamFailed);
    assert_eq!(after.wait()?, 99);
    Ok(())
}

#[test]
fn a_failure_does_not_spread_along_mere_order() -> chipfork::Result<()> {
    let rt = Rig::new(2, 0);
    let (gate, set) = (Gate::new(&rt), rt.kernel(set)?);
    let [read, only_read, written] = [(); 3].map(|()| rt.fork_shm_from(&[1u32]).unwrap());
    let fail = rt.kernel(|_: &[u32], _: &[u32], written: Out<u32>| spoil(written, "no".into()))?;
    gate.hold(rt.host(0)?);
    let failing = rt.host(0)?.submit(&fail, (&read, &only_read, &written))?;
    rt.host(1)?.submit(&set, (&read, 2))?;
    rt.host(1)?.submit(&set, (&written, 3))?;
    gate.open();
    failure(failing.wait(), Code::KernelFailed);
    assert_eq!([only_read.to_vec()?, read.to_vec()?, written.to_vec()?], [[1], [2], [3]]);
    rt.close()
}

#[test]
fn a_cancelled_task_never_runs_and_its_output_is_invalid() -> chipfork::Result<()> {
    let rt = Rig::new(2, 0);
    let (gate, values) = (Gate::new(&rt), rt.fork_shm_from(&[1u32])?);
    let running = gate.hold(rt.host(0)?);
    let queued = rt.host(0)?.submit(&rt.kernel(set)?, (&values, 2))?;
    let reader = rt.host(1)?.submit(&rt.kernel(sum)?, (&values,))?;
    assert!(queued.cancel() && !queued.cancel() && !running.cancel());
    assert_caused_by(&failure(reader.wait(), Code::UpstreamFailed), Code::Cancelled, "set");
    failure(queued.wait(), Code::Cancelled);
    gate.open();
    rt.sync()?;
    values.mark_valid()?;
    assert_eq!(values.to_vec()?, [1]);
    Ok(())
}

#[test]
fn a_failure_that_nobody_saw_surfaces_once_at_sync_or_close() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let (host, spoil, sum) = (rt.host(0)?, rt.kernel(spoil)?, rt.kernel(sum)?);
    let values = rt.fork_shm::<u32>(1)?;
    for surface in [Runtime::sync, Runtime::close] {
        let seen = host.submit(&spoil, (&values, "seen"))?;
        host.submit(&spoil, (&values, "first unseen"))?;
        host.submit(&sum, (&values,))?;
        host.submit(&spoil, (&values, "second unseen"))?;
        failure(seen.wait(), Code::KernelFailed);
        assert_says(&failure(surface(&rt), Code::KernelFailed), &["first unseen"]);
        surface(&rt)?;
    }
    Ok(())
}

#[test]
fn seeing_a_consequence_counts_as_seeing_its_cause() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let values = rt.fork_shm::<u32>(1)?;
    rt.host(0)?.submit(&rt.kernel(spoil)?, (&values, "spoilt"))?;
    failure(values.to_vec(), Code::UpstreamFailed);
    rt.close()
}

#[test]
fn a_dead_worker_fails_its_tasks_and_their_readers() -> chipfork::Result<()> {
    let rt = Rig::new(1, 1);
    let (chip, gate, values) = (rt.chip(0)?, Gate::new(&rt), rt.fork_shm::<u32>(1)?);
    let running = gate.hold(chip);
    let queued = chip.submit(&rt.kernel(set)?, (&values, 1))?;
    let reader = rt.host(0)?.submit(&rt.kernel(sum)?, (&values,))?;
    process::kill(chip.pid()?);
    for (task, started) in [(running, true), (queued, false)] {
        let error = failure(task.wait(), Code::WorkerDied);
        assert_eq!(
            (error.facts().signal, error.facts().started),
            (Some(libc::SIGKILL), Some(started))
        );
    }
    assert_caused_by(&failure(reader.wait(), Code::UpstreamFailed), Code::WorkerDied, "SIGKILL");
    rt.close()
}
