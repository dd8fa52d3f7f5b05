//! The fake driver forgives nothing that a real one need not.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use chipfork::Code;
use chipfork_tests::failure;

use crate::calls::*;
use crate::rig::{CUDA, HIP, Rig};

/// What two downloads hold before any wait, after an event between them, and after the stream.
fn watch_downloads() -> Vec<[u32; 2]> {
    let calls = Calls::in_worker();
    let (start, event) = (calls.make(ALLOCATE, &[4]), calls.make(NEW_EVENT, &[]));
    let mut words = [0_u32; 2];
    let host = address(&raw mut words);
    // SAFETY: `words` is live, and the driver writes it only within a call.
    let look = || unsafe { (host as *const [u32; 2]).read_volatile() };
    calls.ok(DOWNLOAD, &[host, start, 4]);
    calls.ok(RECORD, &[event]);
    calls.ok(SET_WORDS, &[start, 7, 1]);
    calls.ok(DOWNLOAD, &[host + 4, start, 4]);
    let mut seen = vec![look()];
    for (wait, handle) in [(AWAIT_EVENT, event), (WAIT, 0)] {
        calls.ok(wait, &[handle]);
        seen.push(look());
    }
    seen
}

fn errno_of_reading_device_memory() -> Option<i32> {
    let (start, (_reader, writer)) =
        (Calls::in_worker().make(ALLOCATE, &[4]), std::io::pipe().unwrap());
    // SAFETY: the kernel checks the address.
    let written = unsafe { libc::write(writer.as_raw_fd(), start as *const _, 4) };
    std::io::Error::last_os_error().raw_os_error().filter(|_| written < 0)
}

#[test]
fn new_memory_holds_garbage_and_work_runs_only_as_far_as_it_is_awaited() {
    const GARBAGE: u32 = 0xa5a5_a5a5;
    for driver in [CUDA, HIP] {
        let rig = Rig::new(driver);
        let seen = rig.chips()[0].submit(&rig.kernel(watch_downloads).unwrap(), ()).unwrap().wait();
        assert_eq!(seen.unwrap(), [[0, 0], [GARBAGE, 0], [GARBAGE, 7]]);
    }
}

#[test]
fn the_cpu_cannot_read_a_device_address() {
    let rig = Rig::new(CUDA);
    let task = rig.chips()[0].submit(&rig.kernel(errno_of_reading_device_memory).unwrap(), ());
    assert_eq!(task.unwrap().wait().unwrap(), Some(libc::EFAULT));
}

#[test]
fn hip_allocates_no_bytes_as_null() {
    let rig = Rig::new(HIP);
    let kernel = rig.kernel(|| Calls::in_worker().try_make(ALLOCATE, &[0])).unwrap();
    assert_eq!(rig.chips()[0].submit(&kernel, ()).unwrap().wait().unwrap(), (0, 0));
}

#[test]
fn a_broken_rule_that_cannot_be_logged_aborts_the_process() {
    let rig = Rig::with(CUDA, |builder| builder.env("FAKE_DRIVER_LOG", ""));
    let kernel = rig.kernel(|| Calls::in_worker().try_make(ALLOCATE, &[0])).unwrap();
    let death = failure(rig.chips()[0].submit(&kernel, ()).unwrap().wait(), Code::WorkerDied);
    assert_eq!(death.facts().signal, Some(libc::SIGABRT));
}
