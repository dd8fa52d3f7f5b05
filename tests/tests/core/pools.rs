//! Pools: one queue, from which a free worker takes the next task.

use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::time::Duration;

use chipfork::{Code, Context, RestartPolicy, WorkerInfo};
use chipfork_tests::{Gate, GateKey, PATIENCE, Rig, builder, eventually, failure};

fn pid() -> u32 {
    std::process::id()
}

fn double(x: u64) -> u64 {
    2 * x
}

fn pass(gate: GateKey) {
    gate.pass();
}

fn touch(gate: GateKey) {
    gate.touch();
}

fn crash(gate: GateKey) {
    gate.pass();
    let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
}

#[test]
fn short_tasks_never_stay_behind_a_long_one_even_if_nobody_waits() {
    let rig = Rig::start(builder(2, 0).ring_slots(64));
    let pool = rig.pool(rig.hosts()).unwrap();
    let (pass, touch) = (rig.kernel(pass).unwrap(), rig.kernel(touch).unwrap());
    for _ in 0..5 {
        let (long, counter) = (Gate::new(&rig), Gate::new(&rig));
        let mut tasks: Vec<_> = (0..300).map(|_| pool.submit(&touch, (counter.key(),))).collect();
        let held = pool.submit(&pass, (long.key(),)).unwrap();
        tasks.extend((0..300).map(|_| pool.submit(&touch, (counter.key(),))));
        counter.await_arrivals(600);
        long.await_arrivals(1);
        assert!(held.is_running() && !held.cancel());
        long.open();
        pool.wait_idle(PATIENCE).unwrap();
        assert_eq!(counter.arrivals(), 600);
        tasks.into_iter().for_each(|task| task.unwrap().wait().unwrap());
    }
    rig.close().unwrap();
}

#[test]
fn submitting_never_waits_and_queued_tasks_can_be_cancelled() {
    let rig = Rig::start(builder(1, 0).ring_slots(4));
    let (pool, gate) = (rig.pool(rig.hosts()).unwrap(), Gate::new(&rig));
    let (held, double) = (gate.hold(rig.host(0).unwrap()), rig.kernel(double).unwrap());
    let submit = |x| pool.submit(&double, (x,)).unwrap();
    let dropped: Vec<_> = (0..1000).map(submit).collect();
    assert!(dropped[5].cancel() && !dropped[5].cancel() && !dropped[0].is_running());
    failure(dropped[0].wait_timeout(Duration::ZERO), Code::DeadlineExceeded);
    assert_eq!(pool.cancel_queued(), 999);
    failure(dropped[999].wait(), Code::Cancelled);
    let kept: Vec<_> = (0..1000).map(submit).collect();
    gate.open();
    rig.sync().unwrap();
    assert!(held.is_finished() && kept[999].is_finished());
    assert!(kept.iter().zip(0..).all(|(task, x)| task.wait().unwrap() == 2 * x));
}

#[test]
fn a_crash_fails_only_its_task_and_is_outside_the_budget() {
    let rig = Rig::start(builder(0, 2).restart(RestartPolicy::worker().budget(0, PATIENCE)));
    let (pool, gate) = (rig.pool(rig.chips()).unwrap(), Gate::new(&rig));
    let (crash, double) = (rig.kernel(crash).unwrap(), rig.kernel(double).unwrap());
    gate.open();
    let round = |_| {
        let others: Vec<_> = (0..50).map(|x| pool.submit(&double, (x,)).unwrap()).collect();
        (others, pool.submit(&crash, (gate.key(),)).unwrap())
    };
    for (others, crashed) in (0..6).map(round).collect::<Vec<_>>() {
        assert_eq!(failure(crashed.wait(), Code::WorkerDied).facts().started, Some(true));
        assert!(others.iter().zip(0..).all(|(task, x)| task.wait().unwrap() == 2 * x));
    }
    assert_eq!(gate.arrivals(), 6);

    drop(pool.with_retries(2).submit(&crash, (gate.key(),)).unwrap());
    failure(rig.sync(), Code::WorkerDied);
    assert_eq!(gate.arrivals(), 9);
    rig.close().unwrap();
}

#[test]
fn a_pool_without_workers_fails_its_queue() {
    let rig = Rig::start(builder(1, 0).restart(RestartPolicy::never()));
    let (pool, gate) = (rig.pool(rig.hosts()).unwrap(), Gate::new(&rig));
    let pid = rig.kernel(pid).unwrap();
    let crashed = pool.submit(&rig.kernel(crash).unwrap(), (gate.key(),)).unwrap();
    let queued = pool.submit(&pid, ()).unwrap();
    gate.open();
    failure(queued.wait(), Code::WorkerDied);
    failure(crashed.wait(), Code::WorkerDied);
    failure(pool.submit(&pid, ()), Code::WorkerDied);
}

#[test]
fn a_spent_worker_drops_its_state_and_is_replaced() {
    struct Parting(Option<GateKey>);
    impl Drop for Parting {
        fn drop(&mut self) {
            self.0.inspect(|gate| gate.touch());
        }
    }
    let start = |_: &WorkerInfo, (): ()| Ok::<_, String>(Parting(None));
    let rig = Rig::start(builder(1, 0).init(start, ()));
    let (pool, exits) = (rig.pool(rig.hosts()).unwrap(), Gate::new(&rig));
    let state = rig.host(0).unwrap().state::<Parting>().unwrap();
    let kernel = rig.kernel(|state: &mut Parting, gate: GateKey| {
        state.0 = Some(gate);
        pid()
    });
    let kernel = kernel.unwrap();
    pool.replace_workers_after(2).unwrap();
    let tasks: Vec<_> =
        (0..6).map(|_| pool.submit(&kernel, (&state, exits.key())).unwrap()).collect();
    let pids: Vec<_> = tasks.iter().map(|task| task.wait().unwrap()).collect();
    assert_eq!(pids.chunk_by(|a, b| a == b).map(<[_]>::len).collect::<Vec<_>>(), [2, 2, 2]);
    exits.await_arrivals(3);
    rig.close().unwrap();
}

#[test]
fn buffers_order_queued_tasks_and_the_application() {
    let rig = Rig::new(0, 2);
    let pool = rig.pool(rig.chips()).unwrap();
    let step = rig.kernel(|x: &mut [u64], y: u64| x[0] = x[0].wrapping_mul(3) ^ y).unwrap();
    let x = rig.fork_shm::<u64>(1).unwrap();
    (0..200).for_each(|y| drop(pool.submit(&step, (&x, y)).unwrap()));
    assert_eq!(x.to_vec().unwrap(), [(0..200).fold(0u64, |x, y| x.wrapping_mul(3) ^ y)]);
    pool.submit(&step, (&x, 0)).map(|task| (drop(x), task.wait().unwrap())).unwrap();

    let own = rig.chip(0).unwrap().device_malloc::<u64>(1).unwrap();
    failure(pool.submit(&step, (&own, 0)), Code::UnsupportedEndpointRelation);
    failure(rig.pool(rig.hosts()), Code::InvalidArgument);
    failure(rig.pool([&rig.chips()[0], &rig.chips()[0]]), Code::InvalidArgument);
    failure(Rig::new(1, 0).pool(rig.chips()), Code::ForeignRuntime);
}

#[test]
fn a_kernel_that_streams_is_not_held_back() {
    let rig = Rig::new(1, 0);
    let kernel = rig
        .kernel(|context: &Context<'_>| (0..5000).try_for_each(|_| context.emit_bytes(&[0; 1000])));
    let task = rig.pool(rig.hosts()).unwrap().submit(&kernel.unwrap(), ()).unwrap();
    eventually("it ends", || task.is_finished());
    task.wait().unwrap();
}

#[test]
fn the_close_gives_the_queue_its_grace_and_then_ends_it() {
    struct Tell(mpsc::Sender<()>);
    impl Wake for Tell {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    for is_held in [false, true] {
        let rig = Rig::new(1, 0);
        let (pool, gate) = (rig.pool(rig.hosts()).unwrap(), Gate::new(&rig));
        let pass = rig.kernel(pass).unwrap();
        let tasks: Vec<_> = (0..100).map(|_| pool.submit(&pass, (gate.key(),)).unwrap()).collect();
        let (sender, woken) = mpsc::channel();
        let waker = Waker::from(Arc::new(Tell(sender)));
        assert!(tasks[99].poll_ready(&mut std::task::Context::from_waker(&waker)).is_pending());
        if is_held {
            failure(rig.close_within(Duration::ZERO), Code::Closed);
            failure(tasks[99].wait(), Code::Closed);
        } else {
            gate.open();
            rig.close_within(PATIENCE).unwrap();
            tasks[99].wait().unwrap();
        }
        woken.recv_timeout(PATIENCE).unwrap();
    }
}
