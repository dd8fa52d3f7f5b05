//! The fake driver reports each broken rule, so its silence in the other tests means something.
#![allow(unsafe_code)]

use std::os::fd::{FromRawFd, OwnedFd};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use rustix::param::page_size;

use crate::calls::*;
use crate::rig::{CUDA, Driver, HIP, Machine, hip};

/// A multiple of both vendors' granularity.
const CHUNK: u64 = 2 << 20;
/// Pinned memory on device 0, to be shared by descriptor.
static PROPERTIES: [u32; 8] = [1, 1, 1, 0, 0, 0, 0, 0];

fn chunk(calls: Calls) -> u64 {
    calls.make(CREATE, &[CHUNK, address(&PROPERTIES)])
}

fn exported(calls: Calls) -> u64 {
    calls.make(EXPORT, &[chunk(calls), 1])
}

fn close(descriptor: u64) {
    // SAFETY: an export hands its descriptor to the caller.
    drop(unsafe { OwnedFd::from_raw_fd(descriptor as i32) });
}

fn mapped(calls: Calls, handle: u64) -> u64 {
    let start = calls.make(RESERVE, &[2 * CHUNK]);
    calls.ok(MAP, &[start, CHUNK, 0, handle]);
    start
}

fn set_access(calls: Calls, start: u64, device: u32, flags: u32) -> i32 {
    calls.status(SET_ACCESS, &[start, CHUNK, address(&[1, device, flags]), 1])
}

fn opened(calls: Calls, device: u32, flags: u32) -> u64 {
    let start = mapped(calls, chunk(calls));
    assert_eq!(set_access(calls, start, device, flags), 0);
    start
}

/// The first of two shared pages.
fn registered(calls: Calls) -> u64 {
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping.
    let start = unsafe {
        mmap_anonymous(std::ptr::null_mut(), 2 * page_size(), protection, MapFlags::SHARED)
    };
    let start = start.unwrap() as u64;
    calls.ok(REGISTER, &[start, page_size() as u64, 2]);
    start
}

fn fill(calls: Calls, start: u64) -> i32 {
    calls.status(SET_WORDS, &[start, 0, 1])
}

fn busy(calls: Calls, start: u64) -> u64 {
    assert_eq!(fill(calls, start), 0);
    start
}

fn init_in_a_child(calls: Calls) -> i32 {
    let mut status = 0;
    // SAFETY: the child only calls the driver, whose allocator is safe after a fork, and exits.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(calls.status(INIT, &[])),
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    libc::WEXITSTATUS(status)
}

fn allocate_on_a_new_thread(calls: Calls) -> i32 {
    std::thread::spawn(move || calls.try_make(ALLOCATE, &[1]).0).join().unwrap()
}

/// Words of the rule, and a sequence whose last call alone breaks it.
type Case = (Driver, &'static str, fn(Calls) -> i32);

/// Each starts in a new process.
const FRESH: &[Case] = &[
    (CUDA, "cuInit must come first", |calls| calls.try_make(RETAIN, &[0]).0),
    (HIP, "a current context", |calls| allocate_on_a_new_thread(calls.on_device(1))),
];

/// Each starts in a new process, on device 0.
const ON_A_DEVICE: &[Case] = &[
    (CUDA, "parent's init", init_in_a_child),
    (HIP, "parent's init", init_in_a_child),
    (CUDA, "a current context", allocate_on_a_new_thread),
    (CUDA, "must not be empty", |calls| calls.try_make(ALLOCATE, &[0]).0),
    (CUDA, "a live allocation", |calls| calls.status(FREE, &[calls.make(ALLOCATE, &[8]) + 4])),
    (CUDA, "live device memory", |calls| fill(calls, calls.make(ALLOCATE, &[3]))),
    (CUDA, "aligned for its value", |calls| fill(calls, calls.make(ALLOCATE, &[8]) + 2)),
    (CUDA, "its own device", |calls| {
        let start = calls.make(ALLOCATE, &[4]);
        fill(calls.on_device(1), start)
    }),
    (CUDA, "its queued work", |calls| {
        calls.status(FREE, &[busy(calls, calls.make(ALLOCATE, &[4]))])
    }),
    (CUDA, "its queued work", |calls| {
        calls.status(UNMAP, &[busy(calls, opened(calls, 0, 3)), CHUNK])
    }),
    (CUDA, "a stream must be live", |calls| calls.status(WAIT, &[12345])),
    (CUDA, "must not overlap", |calls| calls.status(REGISTER, &[registered(calls) + 64, 64, 2])),
    (CUDA, "start of a registration", |calls| calls.status(UNREGISTER, &[registered(calls) + 64])),
    (CUDA, "must end in it", |calls| {
        let len = page_size() as u64 + 1;
        calls.status(DOWNLOAD, &[registered(calls), calls.make(ALLOCATE, &[len]), len])
    }),
    (CUDA, "pageable source", |calls| {
        let (start, mut word) = (calls.make(ALLOCATE, &[4]), 0_u32);
        calls.ok(DOWNLOAD, &[address(&raw mut word), start, 4]);
        calls.ok(UPLOAD, &[start, address(&raw mut word), 4]);
        calls.status(WAIT, &[])
    }),
    (CUDA, "punched out", |calls| {
        let start = registered(calls);
        // SAFETY: nothing refers to the page.
        unsafe { madvise(start as *mut _, page_size(), Advice::LinuxRemove) }.unwrap();
        calls.status(UNREGISTER, &[start])
    }),
    (CUDA, "granularity", |calls| calls.try_make(CREATE, &[CHUNK / 2, address(&PROPERTIES)]).0),
    (CUDA, "granularity", |calls| calls.try_make(RESERVE, &[4096]).0),
    (CUDA, "pinned device memory", |calls| {
        calls.try_make(CREATE, &[CHUNK, address(&[0_u32; 8])]).0
    }),
    (CUDA, "within a reservation", |calls| calls.status(MAP, &[CHUNK, CHUNK, 0, chunk(calls)])),
    (CUDA, "must not overlap", |calls| {
        calls.status(MAP, &[opened(calls, 0, 3), CHUNK, 0, chunk(calls)])
    }),
    (CUDA, "whole mappings", |calls| set_access(calls, calls.make(RESERVE, &[CHUNK]), 0, 3)),
    (CUDA, "whole mappings", |calls| calls.status(UNMAP, &[opened(calls, 0, 3), CHUNK / 2])),
    (CUDA, "unmapped before", |calls| calls.status(UNRESERVE, &[opened(calls, 0, 3), 2 * CHUNK])),
    (CUDA, "mapped before use", |calls| fill(calls, opened(calls, 0, 3) + CHUNK)),
    (CUDA, "access must allow", |calls| fill(calls, mapped(calls, chunk(calls)))),
    (CUDA, "access must allow", |calls| fill(calls, opened(calls, 0, 1))),
    (CUDA, "access must allow", |calls| fill(calls, opened(calls, 1, 3))),
    (CUDA, "handle must be live", |calls| {
        let handle = chunk(calls);
        calls.ok(RELEASE, &[handle]);
        calls.status(RELEASE, &[handle])
    }),
    (CUDA, "open, exported descriptor", |calls| {
        let descriptor = exported(calls);
        close(descriptor);
        calls.try_make(IMPORT, &[descriptor, 1]).0
    }),
    (hip(7, 0), "through a pointer", |calls| calls.try_make(IMPORT, &[exported(calls), 1]).0),
    (HIP, "descriptor's value", |calls| calls.try_make(IMPORT, &[address(&exported(calls)), 1]).0),
    (HIP, "just once", |calls| {
        let handle = chunk(calls);
        calls.make(EXPORT, &[handle, 1]);
        calls.try_make(EXPORT, &[handle, 1]).0
    }),
    (hip(7, 14), "descriptor open", |calls| {
        let descriptor = exported(calls);
        let start = mapped(calls, calls.make(IMPORT, &[descriptor, 1]));
        close(descriptor);
        set_access(calls, start, 0, 3)
    }),
    (hip(5, 7), "another layout", |calls| calls.try_make(CREATE, &[CHUNK, address(&PROPERTIES)]).0),
];

fn run_case(index: usize) -> i32 {
    match index.checked_sub(FRESH.len()) {
        None => FRESH[index].2(Calls::in_worker()),
        Some(index) => ON_A_DEVICE[index].2(Calls::in_worker().on_device(0)),
    }
}

#[test]
fn each_broken_rule_fails_its_call_and_is_reported() {
    for (index, (driver, rule, _)) in FRESH.iter().chain(ON_A_DEVICE).enumerate() {
        let machine = Machine::new(*driver);
        let runtime = machine.builder().hosts(1).start().unwrap();
        let task = runtime.hosts()[0].submit(&runtime.kernel(run_case).unwrap(), (index,));
        let (status, log) = (task.unwrap().wait().unwrap(), machine.take_log());
        let is_reported = log.lines().count() == 1 && log.contains(rule);
        assert!(status != 0 && is_reported, "case {index}, {rule:?}: status {status}, log {log:?}");
    }
}
