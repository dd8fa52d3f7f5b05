//! Each worker's import registry, as it reports itself and as `/proc` shows it.

use chipfork::testing::resources;
use chipfork::{Backing, Buffer, Grant};
use chipfork_tests::{Gate, Rig, eventually, process};

use crate::support::{address, allocate, sum, sum_after};

const IMPORTED: [Backing; 2] = [Backing::PosixShm, Backing::VmmWindow];

/// The permissions, such as `r--s`, of each mapping that `pid` has of the file `name`.
fn mappings(pid: u32, name: &str) -> Vec<String> {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let lines = maps.lines().filter(|line| line.contains(name));
    lines.map(|line| line.split(' ').nth(1).unwrap().to_owned()).collect()
}

/// All windows have one name, so a test has one at a time.
fn name_in_maps(buffer: &Buffer<u32>) -> String {
    buffer.name().unwrap_or("memfd:chipfork-window").to_owned()
}

#[test]
fn a_buffer_is_mapped_once_and_only_where_it_is_used() -> chipfork::Result<()> {
    for backing in IMPORTED {
        let rt = Rig::new(0, 3);
        let (user, bystander, address) = (rt.chip(1)?, rt.chip(2)?, rt.kernel(address)?);
        let values = allocate::<u32>(&rt, backing, 64)?;
        let name = name_in_maps(&values);
        assert_eq!(resources(user)?.imports, 0);

        let start = user.submit(&address, (&values,))?.wait()?;
        for first in 0..64 {
            let tail = values.slice(first..)?;
            user.stream(first % 4)?.fill(&tail, 1)?;
            assert_eq!(user.submit(&address, (&tail,))?.wait()?, start + 4 * first);
        }
        let held = resources(user)?;
        assert_eq!((held.imports, held.buffers), (1, vec![values.id()]), "{backing}");
        assert_eq!(mappings(user.pid()?, &name), ["rw-s"], "{backing}");
        assert_eq!(resources(bystander)?, Default::default());
        assert!(mappings(bystander.pid()?, &name).is_empty());
    }
    Ok(())
}

#[test]
fn fork_shm_needs_no_import() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let values = rt.fork_shm_from(&[4])?;
    assert_eq!(rt.host(0)?.submit(&rt.kernel(sum)?, (&values,))?.wait()?, 4);
    assert_eq!(resources(rt.host(0)?)?, Default::default());
    Ok(())
}

#[test]
fn idle_workers_unmap_a_buffer_when_it_is_freed() -> chipfork::Result<()> {
    let rt = Rig::new(1, 2);
    let (host, chips) = (rt.host(0)?, [&**rt.chip(0)?, rt.chip(1)?]);
    for backing in IMPORTED {
        let values = allocate::<u32>(&rt, backing, 64)?;
        let name = name_in_maps(&values);
        let mut pids = Vec::new();
        for user in chips.into_iter().chain(backing.is_host().then_some(host)) {
            user.submit(&rt.kernel(sum)?, (&values,))?.wait()?;
            let pid = user.pid()?;
            assert_eq!(mappings(pid, &name).len(), 1);
            eventually("the worker sleeps", || process::state(pid) == Some('S'));
            pids.push(pid);
        }
        drop(values);
        // No call into the runtime from here on, which could be what wakes them.
        eventually("all have unmapped it", || {
            pids.iter().all(|pid| mappings(*pid, &name).is_empty())
        });
    }
    for worker in chips.into_iter().chain([host]) {
        assert_eq!(resources(worker)?.buffers, []);
    }
    Ok(())
}

#[test]
fn a_buffer_dropped_during_its_task_is_unmapped_with_nobody_waiting() -> chipfork::Result<()> {
    let rt = Rig::new(0, 2);
    let (peer, pid) = (rt.chip(1)?, rt.chip(1)?.pid()?);
    for backing in IMPORTED {
        let (gate, values) = (Gate::new(&rt), allocate::<u32>(&rt, backing, 64)?);
        let name = name_in_maps(&values);
        peer.submit(&rt.kernel(sum_after)?, (gate.key(), values))?;
        gate.await_arrivals(1);
        assert_eq!(mappings(pid, &name).len(), 1);
        gate.open();
        eventually("it is unmapped", || mappings(pid, &name).is_empty());
    }
    rt.close()
}

#[test]
fn a_worker_that_is_busy_with_something_else_unmaps_too() -> chipfork::Result<()> {
    let rt = Rig::new(0, 2);
    let (peer, gate) = (rt.chip(1)?, Gate::new(&rt));
    let values = allocate::<u32>(&rt, Backing::VmmWindow, 64)?;
    let name = name_in_maps(&values);
    peer.submit(&rt.kernel(sum)?, (&values,))?.wait()?;
    gate.hold(peer);
    drop(values);
    assert_eq!(resources(peer)?.buffers, []);
    assert!(mappings(peer.pid()?, &name).is_empty());
    Ok(())
}

#[test]
fn a_peers_mapping_follows_its_grant() -> chipfork::Result<()> {
    let rt = Rig::new(0, 2);
    let (peer, window) = (rt.chip(1)?, rt.chip(0)?.vmm_window::<u32>(4, &[(1, Grant::Read)])?);
    peer.submit(&rt.kernel(sum)?, (&window,))?;
    let steps: [(_, &[&str]); 4] = [
        (Some(Grant::Read), &["r--s"]),
        (Some(Grant::ReadWrite), &["rw-s"]),
        (Some(Grant::Read), &["r--s"]),
        (None, &[]),
    ];
    for (grant, expected) in steps {
        window.set_grant(1, grant)?;
        rt.sync()?;
        assert_eq!(mappings(peer.pid()?, &name_in_maps(&window)), expected);
    }
    assert_eq!(resources(peer)?.imports, 1);
    Ok(())
}

#[test]
fn freed_buffers_leave_no_descriptor_in_any_process() -> chipfork::Result<()> {
    let rt = Rig::new(0, 2);
    let pids = [rt.supervisor_pid()?, rt.chip(0)?.pid()?, rt.chip(1)?.pid()?];
    let (sum, before) = (rt.kernel(sum)?, pids.map(process::descriptors));
    for backing in IMPORTED.repeat(20) {
        let values = allocate::<u32>(&rt, backing, 4)?;
        rt.chips().iter().try_for_each(|chip| chip.submit(&sum, (&values,)).map(drop))?;
    }
    rt.sync()?;
    assert_eq!(pids.map(process::descriptors), before);
    Ok(())
}
