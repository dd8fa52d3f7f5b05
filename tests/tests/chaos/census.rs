//! Counting the processes, descriptors and memory of a runtime that has no buffers.

use chipfork::{Runtime, Worker, testing};
use chipfork_tests::process;

use crate::configuration::ARENA_BYTES;

/// Allocators keep some of what is freed, and new threads get heaps of their own.
const HEAP_SLACK_KIB: u64 = 1024;

#[derive(Debug)]
pub struct Census {
    workers: usize,
    /// Of the application, the supervisor and each worker.
    descriptors: Vec<usize>,
    /// Of the application and the supervisor.
    heap_kib: [u64; 2],
}

pub fn workers(runtime: &Runtime) -> impl Iterator<Item = &Worker> {
    runtime.hosts().iter().chain(runtime.chips().iter().map(|chip| &**chip))
}

pub fn parent_of(pid: u32) -> Option<u32> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
}

/// Zombies included.
pub fn children(parent: u32) -> Vec<u32> {
    let entries = std::fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| parent_of(*pid) == Some(parent)).collect()
}

/// Every kind of buffer memory is free again, in all of `processes`.
fn assert_no_buffer_memory(runtime: &Runtime, processes: &[u32]) {
    assert_eq!(testing::allocations(runtime).unwrap(), []);
    for chip in runtime.chips() {
        let memory = chip.memory().unwrap();
        assert_eq!(memory.free, memory.total, "chip {}", chip.index());
    }
    for worker in workers(runtime) {
        assert_eq!(testing::resources(worker).unwrap().buffers, [], "{}", worker.id());
    }
    for pid in processes {
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        assert!(!maps.contains("chipfork-window") && !maps.contains("/dev/shm/"), "{maps}");
    }
    let arena = runtime.fork_shm::<u8>(ARENA_BYTES).expect("the whole arena is free");
    assert!(arena.read().unwrap().iter().all(|byte| *byte == 0), "freed memory was written");

    let sample = runtime.posix_shm::<u8>(1).unwrap();
    let (family, _) = sample.name().unwrap()[1..].rsplit_once('-').unwrap();
    let names = std::fs::read_dir("/dev/shm").unwrap().flatten().map(|entry| entry.file_name());
    let names = names.filter(|name| name.to_string_lossy().starts_with(&format!("{family}-")));
    assert_eq!(names.count(), 1, "named objects besides the sample are left");
}

impl Census {
    pub fn take(runtime: &Runtime) -> Self {
        runtime.sync().unwrap();
        let (application, supervisor) = (std::process::id(), runtime.supervisor_pid().unwrap());
        let mut processes = vec![application, supervisor];
        processes.extend(workers(runtime).map(|worker| worker.pid().unwrap()));
        assert_no_buffer_memory(runtime, &processes);
        assert_eq!(children(application), [supervisor]);
        Self {
            workers: children(supervisor).len(),
            descriptors: processes.into_iter().map(process::descriptors).collect(),
            heap_kib: [application, supervisor].map(process::private_kib),
        }
    }

    /// Asserts that nothing has leaked, and returns by how many KiB the heaps have grown.
    pub fn growth_since(&self, before: &Self) -> [u64; 2] {
        assert_eq!((self.workers, &self.descriptors), (before.workers, &before.descriptors));
        for (now, then) in self.heap_kib.into_iter().zip(before.heap_kib) {
            assert!(now <= then + HEAP_SLACK_KIB, "a heap grew from {then} KiB to {now} KiB");
        }
        [0, 1].map(|process| self.heap_kib[process].saturating_sub(before.heap_kib[process]))
    }
}
