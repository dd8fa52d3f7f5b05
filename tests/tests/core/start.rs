//! The default start, from a test thread with other threads around it.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use chipfork::{
    Buffer, Builder, Chip, Code, Error, Group, Runtime, State, Stream, Task, Window, Worker,
    WorkerId, WorkerInfo, WorkerStatus,
};
use chipfork_tests::{Gate, Rig, assert_says, builder, deadline, failure};

use crate::support::{add, set_after, sum};

fn family() -> (u32, u32) {
    (std::process::id(), std::os::unix::process::parent_id())
}

#[test]
fn the_supervisor_forks_a_process_for_every_worker() -> chipfork::Result<()> {
    let rt = Rig::new(2, 3);
    let (kernel, supervisor) = (rt.kernel(family)?, rt.supervisor_pid()?);
    let workers: Vec<_> = rt.hosts().iter().chain(rt.chips().iter().map(|chip| &**chip)).collect();
    let mut pids = HashSet::from([std::process::id(), supervisor]);
    for worker in &workers {
        assert_eq!(worker.status(), WorkerStatus::Ready);
        assert_eq!(worker.submit(&kernel, ())?.wait()?, (worker.pid()?, supervisor));
        pids.insert(worker.pid()?);
    }
    assert_eq!(pids.len(), 7);
    use WorkerId::{Chip, Host};
    let ids: Vec<_> = workers.iter().map(|worker| worker.id()).collect();
    assert_eq!(ids, [Host(0), Host(1), Chip(0), Chip(1), Chip(2)]);
    rt.close()
}

#[test]
fn statics_start_fresh_in_workers() -> chipfork::Result<()> {
    static MARK: AtomicU32 = AtomicU32::new(1);
    MARK.store(2, Ordering::Relaxed);
    let rt = Rig::new(1, 0);
    let mark = rt.kernel(|| MARK.load(Ordering::Relaxed))?;
    assert_eq!(rt.host(0)?.submit(&mark, ())?.wait()?, 1);
    Ok(())
}

#[test]
fn it_starts_under_tokio_and_its_tasks_are_futures() -> chipfork::Result<()> {
    let _deadline = deadline::start();
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    let job = async {
        let rt = Arc::new(builder(0, 2).start()?);
        let (add, sum) = (rt.kernel(add)?, rt.kernel(sum)?);
        let spawn = |job: usize| {
            let rt = rt.clone();
            tokio::spawn(async move {
                let (chip, values) = (rt.chip(job % 2)?, rt.fork_shm_from(&[job as u32; 4])?);
                chip.submit(&add, (&values, 1))?.await?;
                chip.submit(&sum, (&values,))?.await
            })
        };
        for (job, total) in (0..16).map(spawn).collect::<Vec<_>>().into_iter().enumerate() {
            assert_eq!(total.await.unwrap()?, 4 * (job as u32 + 1));
        }
        rt.close()
    };
    tokio.block_on(tokio.spawn(job)).unwrap()
}

#[test]
fn awaiting_a_task_leaves_the_executor_free() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let (gate, values) = (Arc::new(Gate::new(&rt)), rt.fork_shm::<u32>(1)?);
    let task = rt.host(0)?.submit(&rt.kernel(set_after)?, (gate.key(), &values, 5))?;
    let tokio = tokio::runtime::Builder::new_current_thread().build().unwrap();
    // On one thread, this runs only once the task's future has said that it is pending.
    tokio.spawn(async move { gate.open() });
    tokio.block_on(task)?;
    assert_eq!(values.to_vec()?, [5]);
    Ok(())
}

#[test]
fn every_handle_can_be_used_from_another_thread() -> chipfork::Result<()> {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Runtime, Worker, Chip, Stream, Group, Error)>();
    // State stays in its worker, so the handle asks nothing of its type.
    shareable::<(Buffer<f32>, Window<f32>, Task<u32>, State<std::rc::Rc<u32>>)>();

    let rt = Rig::new(1, 1);
    let (add, counter) = (rt.kernel(add)?, rt.fork_shm::<u32>(1)?);
    std::thread::scope(|scope| {
        for worker in [rt.host(0).unwrap(), rt.chip(0).unwrap()].repeat(2) {
            scope.spawn(|| {
                (0..100).for_each(|_| worker.submit(&add, (&counter, 1)).unwrap().wait().unwrap())
            });
        }
    });
    assert_eq!(counter.to_vec()?, [400]);
    Ok(())
}

#[test]
fn runtimes_that_start_together_are_independent() -> chipfork::Result<()> {
    let starting: Vec<_> = (0..4).map(|_| std::thread::spawn(|| Rig::new(1, 1))).collect();
    let mut rigs: Vec<_> = starting.into_iter().map(|start| start.join().unwrap()).collect();
    let mut buffers = Vec::new();
    for (index, rt) in rigs.iter().enumerate() {
        let own = index as u32;
        buffers.push([rt.fork_shm_from(&[own])?, rt.posix_shm(1)?]);
        buffers[index][1].upload(&[own])?;
    }
    while let Some(closing) = rigs.pop() {
        closing.close()?;
        for (index, (rt, buffers)) in rigs.iter().zip(&buffers).enumerate() {
            for buffer in buffers {
                let total = rt.chip(0)?.submit(&rt.kernel(sum)?, (buffer,))?.wait()?;
                assert_eq!(total, index as u32);
            }
        }
    }
    Ok(())
}

#[test]
fn a_bad_configuration_is_refused_with_its_cause() {
    let _deadline = deadline::start();
    let (invalid, limit) = (Code::InvalidArgument, Code::LimitExceeded);
    let one = || builder(1, 1);
    let cases: [(Builder, Code, &[&str]); 15] = [
        (Runtime::builder(), invalid, &["at least one host worker or chip"]),
        (builder(257, 0), limit, &["257 host workers", "256"]),
        (builder(0, 65), limit, &["65 chips", "64"]),
        (builder(usize::MAX, usize::MAX), limit, &["host workers"]),
        (one().streams_per_chip(0), invalid, &["at least one stream"]),
        (one().streams_per_chip(17), limit, &["17 streams", "16"]),
        (one().ring_slots(0), invalid, &["power of two", "0"]),
        (one().ring_slots(3), invalid, &["power of two", "3"]),
        (one().ring_slots(1 << 17), limit, &["131072 ring slots", "65536"]),
        (one().arena_bytes(u64::MAX), limit, &["arena"]),
        (one().copy_engines(0), invalid, &["copy engine"]),
        (one().env("", "value"), invalid, &["needs a name"]),
        (one().env("A=B", "value"), invalid, &["A=B"]),
        (one().env("NAME", "a\0b"), invalid, &["NAME", "NUL"]),
        (one().worker_env(WorkerId::Chip(1), "NAME", ""), invalid, &["chip 1", "does not exist"]),
    ];
    for (builder, code, words) in cases {
        assert_says(&failure(builder.start(), code), words);
    }
}

#[test]
fn asking_for_a_worker_that_is_not_there_is_an_error() -> chipfork::Result<()> {
    let rt = Rig::start(builder(0, 2).streams_per_chip(2));
    assert_says(&failure(rt.chip(2), Code::InvalidArgument), &["chip 2", "has 2"]);
    assert_says(&failure(rt.host(0), Code::InvalidArgument), &["host worker 0", "has 0"]);
    assert_says(&failure(rt.any_host(), Code::InvalidArgument), &["host worker"]);
    assert_says(&failure(rt.chip(0)?.stream(2), Code::InvalidArgument), &["stream 2"]);
    Ok(())
}

#[test]
fn a_closure_that_captures_is_refused_with_the_way_out() {
    let rt = Rig::new(1, 0);
    let captured = std::hint::black_box(5u32);
    let pointer: fn(&[u32]) -> u32 = sum;
    let hook = move |_: &WorkerInfo, (): ()| Ok::<_, String>(captured);
    let mut inheriting = builder(1, 0);
    inheriting.inherit(move || captured);
    let refusals = [
        rt.kernel(move || captured).map(drop),
        rt.kernel(pointer).map(drop),
        rt.dynamic_kernel(move |_| Ok(vec![captured as u8])).map(drop),
        builder(1, 0).init(hook, ()).start().map(drop),
        inheriting.start().map(drop),
    ];
    for refusal in refusals {
        assert_says(&failure(refusal, Code::NotSupported), &["captures", "Builder::fork"]);
    }
}
