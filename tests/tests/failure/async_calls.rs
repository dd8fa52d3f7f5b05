//! The calls that async code awaits in place of blocking. What a future waits for is released by the
//! thread that polls it, so a poll that blocked would never return.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use chipfork::{Access, Buffer, Code, Context, Event, Out, RestartPolicy, Result, Stream};
use chipfork_tests::process::{self, Signal};
use chipfork_tests::{Gate, GateKey, Rig, failure};

use crate::executor::Executor;
use crate::support::{BRIEF, fill_across_gate, freeze, incarnation, rig_with, sum};

const SLOTS: usize = 8;

/// The output of a `future` that is pending until `release`.
#[track_caller]
fn released<T>(future: impl Future<Output = T> + Send, release: impl FnOnce()) -> T {
    Executor::new().after(pin!(future), |_| release())
}

fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    Executor::new().block_on(pin!(future))
}

/// A `future` that has been polled, and is pending.
#[track_caller]
fn begun<F: Future + Send>(executor: &Executor, future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(executor.poll(&mut future).is_pending());
    future
}

/// One of each backing, which chip 0 can use.
fn buffers(rig: &Rig, len: usize) -> [Buffer<u32>; 4] {
    let chip = &rig.chips()[0];
    let window = chip.vmm_window(len, &[]).map(|window| Buffer::clone(&window));
    [rig.fork_shm(len), rig.posix_shm(len), chip.device_malloc(len), window].map(Result::unwrap)
}

/// Queues a kernel on chip 0 that fills `buffer` with `value`, once the returned gate is open.
fn gated_fill(rig: &Rig, buffer: &Buffer<u32>, value: u32) -> Gate {
    let (gate, fill) = (Gate::new(rig), rig.kernel(fill_across_gate).unwrap());
    rig.chips()[0].submit(&fill, (buffer, value, gate.key())).unwrap();
    gate
}

/// Fills the ring of an idle `stream` behind a kernel that waits at `gate`.
fn fill_ring(rig: &Rig, stream: &Stream, gate: &Gate) {
    gate.hold(stream);
    let nothing = rig.kernel(|| ()).unwrap();
    (1..SLOTS).for_each(|_| drop(stream.submit(&nothing, ()).unwrap()));
}

#[test]
fn transfers_and_views_await_earlier_tasks_on_every_backing() {
    let rig = Rig::new(0, 1);
    for buffer in buffers(&rig, 4) {
        let gate = gated_fill(&rig, &buffer, 1);
        assert_eq!(released(buffer.to_vec_async(), || gate.open()).unwrap(), [1; 4]);

        let (gate, middle) = (gated_fill(&rig, &buffer, 2), buffer.slice(1..3).unwrap());
        released(middle.upload_async(&[8, 9]), || gate.open()).unwrap();
        let mut elements = [0; 4];
        block_on(buffer.download_async(&mut elements)).unwrap();
        assert_eq!(elements, [2, 8, 9, 2]);

        let gate = gated_fill(&rig, &buffer, 3);
        released(buffer.ready(Access::Read), || gate.open()).unwrap();
        buffer.wait_timeout(Access::Read, Duration::ZERO).unwrap();

        failure(block_on(buffer.upload_async(&[1])), Code::InvalidArgument);
        failure(block_on(middle.download_async(&mut elements)), Code::InvalidArgument);
    }
    for empty in buffers(&rig, 0) {
        block_on(empty.upload_async(&[])).unwrap();
        assert!(block_on(empty.to_vec_async()).unwrap().is_empty());
    }
    let viewed = rig.fork_shm::<u32>(1).unwrap();
    let view = viewed.write().unwrap();
    failure(block_on(viewed.to_vec_async()), Code::BufferBusy);
    drop(view);
    rig.close().unwrap();
    assert_eq!(block_on(viewed.to_vec_async()).unwrap(), [0]);
}

#[test]
fn a_pending_transfer_blocks_no_submit_or_allocation_and_later_tasks_do_not_starve_it() {
    let (rig, executor) = (Rig::new(0, 1), Executor::new());
    let chip = &rig.chips()[0];
    for buffer in buffers(&rig, 4) {
        let first = gated_fill(&rig, &buffer, 1);
        let mut download = begun(&executor, buffer.to_vec_async());
        let second = gated_fill(&rig, &buffer, 2);
        first.open();
        second.await_arrivals(1);
        // It finds another writer, and takes its place behind that one.
        assert!(executor.poll(&mut download).is_pending());
        let third = gated_fill(&rig, &buffer, 3);
        chip.device_malloc::<u8>(1).unwrap();
        second.open();
        assert_eq!(executor.block_on(download).unwrap(), [2; 4]);

        let mut upload = begun(&executor, buffer.upload_async(&[5; 4]));
        let fourth = gated_fill(&rig, &buffer, 4);
        third.open();
        fourth.await_arrivals(1);
        assert!(executor.poll(&mut upload).is_pending());
        let total = chip.submit(&rig.kernel(sum).unwrap(), (&buffer,)).unwrap();
        fourth.open();
        executor.block_on(upload).unwrap();
        assert_eq!(total.wait().unwrap(), 20);
    }
}

#[test]
fn transfers_and_sync_await_a_pools_tasks() {
    let rig = Rig::new(1, 0);
    let (pool, fill) = (rig.pool(rig.hosts()).unwrap(), rig.kernel(fill_across_gate).unwrap());
    let buffer = rig.fork_shm::<u32>(2).unwrap();
    let queue_two = |last: u32| {
        let gate = Gate::new(&rig);
        ([0, last].map(|it| pool.submit(&fill, (&buffer, it, gate.key())).unwrap()), gate)
    };
    let (_tasks, gate) = queue_two(1);
    assert_eq!(released(buffer.to_vec_async(), || gate.open()).unwrap(), [1; 2]);
    let (tasks, gate) = queue_two(2);
    released(rig.sync_async(), || gate.open()).unwrap();
    assert!(tasks.iter().all(|task| task.is_finished()));
}

#[test]
fn futures_that_are_dropped_half_way_leave_nothing_behind() {
    let (rig, executor) = (Rig::new(0, 1), Executor::new());
    let chip = &rig.chips()[0];
    let buffer = chip.device_malloc::<u32>(1 << 16).unwrap();
    let (free, mut destination) = (chip.memory().unwrap().free, vec![7; buffer.len()]);

    let pid = freeze(chip);
    drop(begun(&executor, buffer.upload_async(&vec![1; buffer.len()])));
    drop(begun(&executor, buffer.download_async(&mut destination)));
    drop(begun(&executor, chip.device_malloc_async::<u8>(1 << 20)));
    drop(begun(&executor, rig.sync_async()));
    released(rig.sync_async(), || process::signal(pid, Signal::CONT)).unwrap();

    assert!(destination.iter().all(|element| *element == 7));
    assert!(buffer.to_vec().unwrap().iter().all(|element| *element == 1));
    assert_eq!(chip.memory().unwrap().free, free);
    drop(buffer);
    block_on(rig.sync_async()).unwrap();
    assert_eq!(chipfork::testing::resources(chip).unwrap().buffers, []);
}

#[test]
fn allocations_await_the_memory_of_dropped_buffers() {
    const LEN: usize = 3 << 20;
    let rig = rig_with(0, 1, |it| it.arena_bytes(16 << 20).chip_memory(16 << 20));
    let chip = &rig.chips()[0];

    let gate = gated_fill(&rig, &rig.fork_shm(LEN).unwrap(), 1);
    let host = released(rig.fork_shm_async::<u32>(LEN), || gate.open()).unwrap();
    failure(block_on(rig.fork_shm_async::<u32>(LEN)), Code::OutOfMemory);

    let gate = gated_fill(&rig, &chip.device_malloc(LEN).unwrap(), 1);
    let (executor, mut allocation) = (Executor::new(), pin!(chip.device_malloc_async::<u32>(LEN)));
    for _ in 0..3 {
        assert!(executor.poll(&mut allocation).is_pending());
        // The worker answers in order, so it has refused any request by now.
        chip.memory().unwrap();
    }
    gate.open();
    let device = executor.block_on(allocation).unwrap();
    failure(block_on(chip.device_malloc_async::<u32>(LEN)), Code::OutOfMemory);

    failure(block_on(device.to_vec_async()), Code::OutOfMemory);
    drop(host);
    assert_eq!(block_on(device.to_vec_async()).unwrap().len(), LEN);
}

#[test]
fn streams_groups_and_graphs_await_room() {
    let rig = rig_with(0, 2, |it| it.ring_slots(SLOTS));
    let (chip, group) = (&rig.chips()[1], rig.group([1, 0]).unwrap());
    let kernel = rig.kernel(incarnation).unwrap();
    let recording = rig.record().unwrap();
    group.submit(&kernel, [(), ()]).unwrap();
    let graph = recording.finish().unwrap();
    let full = || {
        let gate = Gate::new(&rig);
        fill_ring(&rig, chip, &gate);
        gate
    };

    let gate = full();
    let task = released(chip.ready(), || gate.open()).unwrap().submit(&kernel, ());
    task.unwrap().wait().unwrap();
    let gate = full();
    let task = released(group.ready(), || gate.open()).unwrap().submit(&kernel, [(), ()]);
    task.unwrap().wait().unwrap();
    let gate = full();
    released(graph.ready(), || gate.open()).unwrap().launch(&[]).unwrap().wait().unwrap();
}

#[test]
fn permits_never_exceed_the_room_and_go_out_in_order() {
    let (rig, executor) = (rig_with(1, 0, |it| it.ring_slots(SLOTS)), Executor::new());
    let host = &rig.hosts()[0];
    let mut permits: Vec<_> = (0..SLOTS).map(|_| block_on(host.ready()).unwrap()).collect();
    let [first, dropped, mut last] = [(); 3].map(|()| begun(&executor, host.ready()));
    drop(dropped);
    permits.pop();
    assert!(executor.poll(&mut last).is_pending());
    // Its room, which it has not taken yet, goes to the next.
    Executor::new().after(last, |_| drop(first)).unwrap();
}

#[test]
fn waiting_for_a_kernel_whose_items_nobody_reads_lets_it_go_on() {
    fn chatter(context: &Context<'_>, mut output: Out<u32>, gate: GateKey) -> Result<()> {
        gate.pass();
        output.fill(1);
        (0..3000).try_for_each(|item: u32| context.emit(&item))
    }
    let rig = rig_with(1, 0, |it| it.ring_slots(SLOTS));
    let (host, buffer) = (&rig.hosts()[0], rig.fork_shm::<u32>(1).unwrap());
    let (chatter, nothing) = (rig.kernel(chatter).unwrap(), rig.kernel(|| ()).unwrap());

    let gate = Gate::new(&rig);
    let _task = host.submit(&chatter, (&buffer, gate.key())).unwrap();
    assert_eq!(released(buffer.to_vec_async(), || gate.open()).unwrap(), [1]);

    let gate = Gate::new(&rig);
    let _task = host.submit(&chatter, (&buffer, gate.key())).unwrap();
    (1..SLOTS).for_each(|_| drop(host.submit(&nothing, ()).unwrap()));
    released(host.ready(), || gate.open()).unwrap();
}

#[test]
fn signals_wake_futures_whoever_writes_them() {
    let (rig, executor) = (Rig::new(1, 0), Executor::new());
    let (host, signal) = (&rig.hosts()[0], rig.signal().unwrap());
    let last = begun(&executor, signal.ready(200));
    assert_eq!(released(signal.ready(1), || signal.set(2).unwrap()).unwrap(), 2);
    for value in 3..=200 {
        let write = || drop(host.write_value(&signal, value).unwrap());
        assert_eq!(released(signal.ready(value), write).unwrap(), value);
    }
    assert_eq!(executor.block_on(last).unwrap(), 200);
}

#[test]
fn events_and_the_replacement_are_awaited_and_no_event_is_lost() {
    let (rig, executor) = (Rig::new(1, 0), Executor::new());
    let (host, events, others) = (&rig.hosts()[0], rig.events().unwrap(), rig.events().unwrap());
    let dropped = begun(&executor, events.recv());
    let death = released(others.recv(), || process::kill(host.pid().unwrap()));
    assert!(matches!(death, Some(Event::Died { .. })), "{death:?}");
    drop(dropped);

    block_on(host.ready()).unwrap();
    assert_eq!(host.wait_ready(Duration::ZERO).unwrap(), 1);
    assert!(matches!(block_on(events.recv()), Some(Event::Died { .. })));
    assert!(matches!(block_on(events.recv()), Some(Event::Replaced { .. })));
    assert!(released(events.recv(), || rig.close().unwrap()).is_none());
}

#[test]
fn no_future_outlives_its_worker_its_supervisor_or_the_close() {
    type Pending<'a> = Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>>;
    type End = fn(&Rig);
    let ends: [(End, bool); 3] = [
        (|rig| process::kill(rig.chips()[0].pid().unwrap()), false),
        (|rig| process::kill(rig.supervisor_pid().unwrap()), true),
        (|rig| drop(rig.close_within(Duration::ZERO)), true),
    ];
    for (end, ends_runtime) in ends {
        let rig = rig_with(0, 1, |it| {
            it.ring_slots(SLOTS).restart(RestartPolicy::never()).stop_grace(BRIEF)
        });
        let (chip, signal) = (&rig.chips()[0], rig.signal().unwrap());
        let (host, device) = (rig.fork_shm(2).unwrap(), chip.device_malloc(2).unwrap());
        // So that the end of the ring's tasks makes no room.
        let _permits: Vec<_> = (0..SLOTS).map(|_| block_on(chip.ready()).unwrap()).collect();
        let _gates = [&host, &device].map(|buffer| gated_fill(&rig, buffer, 1));
        let mut futures: Vec<Pending<'_>> = vec![
            // First, while nobody has seen the failure.
            Box::pin(rig.sync_async()),
            Box::pin(async { host.to_vec_async().await.map(drop) }),
            Box::pin(device.upload_async(&[1, 2])),
            Box::pin(device.ready(Access::Read)),
        ];
        for _ in 0..SLOTS {
            futures.push(Box::pin(async { chip.ready().await.map(drop) }));
        }
        if ends_runtime {
            futures.push(Box::pin(async { signal.ready(1).await.map(drop) }));
        }
        let executors: Vec<_> = futures.iter().map(|_| Executor::new()).collect();
        for (executor, future) in executors.iter().zip(&mut futures) {
            assert!(executor.poll(future).is_pending());
        }
        end(&rig);
        for (index, (executor, future)) in executors.iter().zip(futures).enumerate() {
            executor.await_wake();
            assert!(executor.block_on(future).is_err(), "future {index}");
        }
    }
}

#[test]
fn one_tokio_thread_serves_more_requests_than_a_ring_holds() {
    let rig = Arc::new(rig_with(0, 1, |it| it.ring_slots(SLOTS)));
    let gate = Gate::new(&rig);
    let double = |x: &mut [u32], gate: GateKey| {
        gate.pass();
        x[0] *= 2;
    };
    let (double, key) = (rig.kernel(double).unwrap(), gate.key());
    let (arrived, arrivals) = std::sync::mpsc::channel();
    let request = |number: u32| {
        let (rig, arrived) = (rig.clone(), arrived.clone());
        async move {
            let chip = rig.chip(0)?;
            let x = chip.device_malloc_async::<u32>(1).await?;
            x.upload_async(&[number]).await?;
            arrived.send(()).unwrap();
            chip.ready().await?.submit(&double, (&x, key))?;
            x.to_vec_async().await
        }
    };
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let requests: Vec<_> = (0..100).map(|number| tokio::spawn(request(number))).collect();
        for _ in &requests {
            while arrivals.try_recv().is_err() {
                tokio::task::yield_now().await;
            }
        }
        gate.open();
        for (number, request) in (0..).zip(requests) {
            assert_eq!(request.await.unwrap().unwrap(), [2 * number]);
        }
        rig.sync_async().await.unwrap();
    });
}

#[test]
fn many_threads_share_rings_and_a_buffer_without_a_lost_wake_up_or_a_torn_copy() {
    let rig = Arc::new(rig_with(0, 2, |it| it.ring_slots(SLOTS)));
    let (group, nothing) = (rig.group(0..2).unwrap(), rig.kernel(|| ()).unwrap());
    let buffers = buffers(&rig, 64);
    let client = |number: u32| {
        let (rig, group, buffer) =
            (rig.clone(), group.clone(), buffers[number as usize % 4].clone());
        async move {
            for round in 0..20 {
                let value = 100 * number + round;
                match (number / 4 + round) % 4 {
                    0 => drop(rig.chip(0)?.ready().await?.fill(&buffer, value)?),
                    1 => buffer.upload_async(&[value; 64]).await?,
                    2 => drop(group.ready().await?.submit(&nothing, [(), ()])?),
                    _ => rig.sync_async().await?,
                }
                let elements = buffer.to_vec_async().await?;
                assert_eq!(elements, [elements[0]; 64]);
            }
            Result::<()>::Ok(())
        }
    };
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(3).build().unwrap();
    for client in (0..32).map(|number| tokio.spawn(client(number))).collect::<Vec<_>>() {
        tokio.block_on(client).unwrap().unwrap();
    }
}
