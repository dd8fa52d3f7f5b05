//! When buffers are freed, and what is left of a runtime that has closed.

use std::time::Duration;

use chipfork::{Backing, Code, Grant};
use chipfork_tests::{Gate, Rig, builder, failure, process};

use crate::support::{BACKINGS, add, allocate, path_of, sum, sum_after};

#[test]
fn a_buffer_is_freed_with_its_last_clone_or_slice() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    for backing in BACKINGS {
        let values = allocate::<u32>(&rt, backing, 4)?;
        values.upload(&[1, 2, 3, 4])?;
        let (clone, tail) = (values.clone(), values.slice(2..)?);
        drop((values, clone));
        assert_eq!((rt.usage(backing)?.bytes, tail.to_vec()?), (16, vec![3, 4]), "{backing}");
        drop(tail);
        assert_eq!(rt.usage(backing)?, Default::default(), "{backing}");
    }
    Ok(())
}

#[test]
fn a_named_object_goes_with_its_buffer() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let values = rt.posix_shm::<u32>(4)?;
    let path = path_of(&values);
    assert_eq!(path.metadata().unwrap().len(), 16);
    drop(values);
    assert!(!path.exists());
    Ok(())
}

#[test]
fn a_dropped_buffer_lives_until_its_last_task_ends() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    for backing in BACKINGS {
        let (gate, values) = (Gate::new(&rt), allocate::<u32>(&rt, backing, 4)?);
        values.upload(&[1, 2, 3, 4])?;
        let in_use = rt.usage(backing)?.buffers;
        gate.hold(rt.chip(0)?);
        let queued = rt.chip(0)?.submit(&rt.kernel(sum)?, (values,))?;
        allocate::<u32>(&rt, backing, 4)?.upload(&[9; 4])?;
        assert_eq!(rt.usage(backing)?.buffers, in_use, "{backing}");
        gate.open();
        assert_eq!(queued.wait()?, 10, "{backing}");
        assert_eq!(rt.usage(backing)?.buffers, in_use - 1, "{backing}");
    }
    Ok(())
}

#[test]
fn dropping_a_shared_window_waits_for_no_peer() -> chipfork::Result<()> {
    let rt = Rig::new(0, 3);
    let window = rt.chip(0)?.vmm_window::<u32>(2, &[(1, Grant::Read), (2, Grant::Read)])?;
    window.upload(&[1, 2])?;
    let (kernel, gates) = (rt.kernel(sum_after)?, [Gate::new(&rt), Gate::new(&rt)]);
    let mut readers = Vec::new();
    for (peer, gate) in rt.chips()[1..].iter().zip(&gates) {
        readers.push(peer.submit(&kernel, (gate.key(), &window))?);
        gate.await_arrivals(1);
    }
    let collected_late = window.clone();
    drop(window);
    std::thread::spawn(move || drop(collected_late)).join().unwrap();
    for (reader, gate) in readers.into_iter().zip(gates) {
        assert_eq!(rt.usage(Backing::VmmWindow)?.buffers, 1);
        gate.open();
        assert_eq!(reader.wait()?, 3);
    }
    assert_eq!(rt.usage(Backing::VmmWindow)?.buffers, 0);
    Ok(())
}

#[test]
fn dropping_waits_for_no_worker_however_full_its_ring() -> chipfork::Result<()> {
    let rt = Rig::start(builder(0, 1).ring_slots(2));
    let (chip, free) = (rt.chip(0)?, rt.chip(0)?.memory()?.free);
    let buffers = (0..40).map(|index| allocate::<u32>(&rt, BACKINGS[2 + index % 2], 4));
    let buffers = buffers.collect::<chipfork::Result<Vec<_>>>()?;
    let pid = chip.pid()?;
    process::stop(pid);
    drop(buffers);
    process::signal(pid, process::Signal::CONT);
    rt.sync()?;
    assert_eq!(chip.memory()?.free, free);
    Ok(())
}

#[test]
fn close_finishes_queued_tasks_and_host_buffers_stay_readable() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    let (chip, add, sum) = (rt.chip(0)?, rt.kernel(add)?, rt.kernel(sum)?);
    let buffers = BACKINGS.map(|backing| allocate::<u32>(&rt, backing, 1).unwrap());
    for buffer in buffers.iter().cycle().take(400) {
        chip.submit(&add, (buffer, 1))?;
    }
    let last = chip.submit(&sum, (&buffers[3],))?;
    rt.close()?;
    assert_eq!(last.wait()?, 100);
    for buffer in &buffers {
        if buffer.backing().is_host() {
            assert_eq!(buffer.to_vec()?, [100]);
        } else {
            failure(buffer.to_vec(), Code::Closed);
        }
        failure(chip.submit(&add, (buffer, 1)), Code::Closed);
        failure(allocate::<u32>(&rt, buffer.backing(), 1), Code::Closed);
    }
    failure(rt.sync(), Code::Closed);
    rt.close()
}

#[test]
fn close_ends_tasks_that_do_not_finish() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let (gate, pid) = (Gate::new(&rt), rt.host(0)?.pid()?);
    let running = gate.hold(rt.host(0)?);
    let queued = rt.host(0)?.submit(&rt.kernel(|| ())?, ())?;
    failure(rt.close_within(Duration::ZERO), Code::Closed);
    assert!(!process::is_running(pid));
    assert_eq!(failure(running.wait(), Code::Closed).facts().started, Some(true));
    assert_eq!(failure(queued.wait(), Code::Closed).facts().started, Some(false));
    Ok(())
}
