//! What inspection says about workers, tasks and buffers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use chipfork::inspect::TaskState;
use chipfork::{Code, Context, Error, RestartPolicy, Runtime, WorkerId};
use chipfork_tests::{Gate, GateKey, PATIENCE, Rig, builder, eventually, failure, process};
use serde_json::{Value, json};

use crate::support::{assert_holds, inspect, inspect_text};

fn idle() {}

fn refuse(_: &mut [u32]) -> chipfork::Result<()> {
    Err(Error::new(Code::KernelFailed, "as asked"))
}

fn produce(_: &mut [u32], gate: GateKey) {
    gate.pass();
}

fn consume(_: &[u32], _ballast: Vec<u8>) {}

fn meet(context: &Context<'_>, gate: Option<GateKey>) -> chipfork::Result<()> {
    context.barrier()?;
    gate.inspect(|gate| gate.pass());
    context.barrier()
}

/// Through the command. Other tests have runtimes in this process too.
fn seen(rt: &Runtime) -> Value {
    inspect(rt.supervisor_pid().unwrap())
}

fn text(rt: &Runtime) -> String {
    inspect_text(rt.supervisor_pid().unwrap())
}

fn main_stream(rt: &Runtime, worker: usize) -> Value {
    seen(rt)["workers"][worker]["streams"][0].take()
}

fn recent_states(stream: &Value) -> Vec<&str> {
    let recent = stream["recent"].as_array().unwrap();
    recent.iter().map(|task| task["state"].as_str().unwrap()).collect()
}

fn current_state(rt: &Runtime, worker: usize) -> Option<TaskState> {
    Some(rt.inspect().unwrap().workers[worker].streams[0].current.take()?.state)
}

#[test]
fn hung_worker_shows_its_task_its_queue_and_who_waits_for_it() {
    let rt = Rig::new(1, 1);
    let (gate, data) = (Gate::new(&rt), rt.fork_shm::<u32>(2).unwrap());
    let (host, chip) = (rt.host(0).unwrap(), rt.chip(0).unwrap());
    host.submit(&rt.kernel(produce).unwrap(), (&data, gate.key())).unwrap();
    (0..3).for_each(|_| drop(host.submit(&rt.kernel(idle).unwrap(), ()).unwrap()));
    chip.stream(2).unwrap().fill(&data, 1).unwrap();
    gate.await_arrivals(1);

    let seen = seen(&rt);
    let current = json!({"number": 1, "name": "produce", "state": "running"});
    assert_eq!(
        seen["workers"][0]["streams"][0],
        json!({"index": 0, "ended": 0, "current": current, "queued": 3, "recent": []})
    );
    assert_eq!(
        seen["workers"][1]["streams"][2]["current"],
        json!({"number": 1, "name": "fill", "state": "waits_for_task",
               "worker": {"host": 0}, "stream": 0, "task": 1, "task_name": "produce"})
    );
    assert_eq!(seen, serde_json::to_value(rt.inspect().unwrap()).unwrap());

    let (us, supervisor) = (std::process::id(), rt.supervisor_pid().unwrap());
    let (host, chip) = (host.pid().unwrap(), chip.pid().unwrap());
    let expected = format!(
        "application pid {us}, supervisor pid {supervisor}
host worker 0: ready, pid {host}, incarnation 0
  stream 0: 0 ended, 3 queued
    > #1 `produce`: running
chip 0: ready, pid {chip}, incarnation 0
  stream 2: 0 ended, 0 queued
    > #1 `fill`: waits for #1 `produce` on host worker 0, stream 0
buffers
  FORK_SHM: 2 buffers, 16 bytes
"
    );
    assert_eq!(text(&rt), expected);
}

#[test]
fn signal_wait_shows_the_value_wanted_and_the_value_now() {
    let rt = Rig::new(1, 0);
    let (_first, signal) = (rt.signal().unwrap(), rt.signal().unwrap());
    signal.set(3).unwrap();
    rt.host(0).unwrap().wait_value(&signal, 9).unwrap();
    assert_eq!(
        main_stream(&rt, 0)["current"],
        json!({"number": 1, "name": "wait_value", "state": "waits_for_signal",
               "signal": 1, "wanted": 9, "value": 3})
    );
    assert_holds(&text(&rt), &["waits for signal 1 to reach 9; it is 3"]);
}

#[test]
fn barrier_shows_who_is_missing() {
    let rt = Rig::new(0, 3);
    let gate = Gate::new(&rt);
    let ranks = [(None,), (None,), (Some(gate.key()),)];
    let task = rt.group([2, 0, 1]).unwrap().submit(&rt.kernel(meet).unwrap(), ranks).unwrap();
    gate.await_arrivals(1);
    let is_held_up = |chip| {
        matches!(current_state(&rt, chip), Some(TaskState::WaitsAtBarrier { barrier: 2, missing, .. })
            if missing == [WorkerId::Chip(1)])
    };
    eventually("two ranks wait for the third", || is_held_up(0) && is_held_up(2));
    assert_eq!(main_stream(&rt, 0)["current"]["missing"], json!([{"chip": 1}]));
    assert_eq!(main_stream(&rt, 1)["current"]["state"], "running");
    assert_holds(&text(&rt), &["`meet`: waits at barrier 2 for chip 1"]);

    process::kill(rt.chip(1).unwrap().pid().unwrap());
    task.into_ranks().into_iter().for_each(|rank| assert!(rank.wait().is_err()));
    assert_eq!(recent_states(&main_stream(&rt, 0)), ["aborted"]);
}

#[test]
fn task_too_large_for_its_slot_shows_what_it_follows() {
    let rt = Rig::new(2, 0);
    let (gate, data) = (Gate::new(&rt), rt.fork_shm::<u32>(2).unwrap());
    rt.host(0).unwrap().submit(&rt.kernel(produce).unwrap(), (&data, gate.key())).unwrap();
    rt.host(1).unwrap().submit(&rt.kernel(consume).unwrap(), (&data, vec![0; 4096])).unwrap();
    assert!(matches!(
        current_state(&rt, 1),
        Some(TaskState::WaitsForTask { worker: WorkerId::Host(0), task: 1, .. })
    ));
    assert_eq!(main_stream(&rt, 1)["current"]["task_name"], "produce");
}

#[test]
fn recent_tasks_show_how_they_ended() {
    let rt = Rig::new(1, 0);
    let (host, gate, data) = (rt.host(0).unwrap(), Gate::new(&rt), rt.fork_shm::<u32>(2).unwrap());
    host.submit(&rt.kernel(idle).unwrap(), ()).unwrap();
    host.submit(&rt.kernel(refuse).unwrap(), (&data,)).unwrap();
    host.submit(&rt.kernel(consume).unwrap(), (&data, vec![])).unwrap();
    let held = gate.hold(host);
    process::kill(host.pid().unwrap());
    failure(held.wait(), Code::WorkerDied);
    let pid = host.pid().unwrap();

    let worker = seen(&rt)["workers"][0].take();
    assert_eq!(recent_states(&worker["streams"][0]), ["lost", "skipped", "failed", "done"]);
    assert_eq!((&worker["incarnation"], &worker["process"]["pid"]), (&json!(1), &json!(pid)));
    assert_holds(&text(&rt), &["#4 `held`: lost with its worker", "#2 `refuse`: failed"]);
}

#[test]
fn task_that_outlives_its_deadline_shows_as_stopping_and_then_stopped() {
    let rt = Rig::start(builder(1, 0).stop_grace(PATIENCE));
    let (gate, data) = (Gate::new(&rt), rt.fork_shm::<u32>(2).unwrap());
    let (mut deadline, kernel) = (Duration::from_millis(20), rt.kernel(produce).unwrap());
    // On a busy machine the deadline may pass before the task starts.
    let task = loop {
        deadline *= 2;
        data.mark_valid().unwrap();
        let stream = rt.host(0).unwrap().with_deadline(deadline);
        let task = stream.submit(&kernel, (&data, gate.key())).unwrap();
        let is_stopping = || current_state(&rt, 0) == Some(TaskState::Stopping);
        eventually("the deadline passes", || is_stopping() || task.is_finished());
        if is_stopping() {
            break task;
        }
    };
    assert_holds(&text(&rt), &["running, though asked to stop"]);
    gate.open();
    failure(task.wait(), Code::DeadlineExceeded);
    assert_eq!(recent_states(&main_stream(&rt, 0))[0], "stopped");
}

#[test]
fn stopped_worker_is_marked_and_its_task_is_not_running() {
    let rt = Rig::new(2, 0);
    let pid = rt.host(1).unwrap().pid().unwrap();
    process::stop(pid);
    let task = rt.host(1).unwrap().submit(&rt.kernel(idle).unwrap(), ()).unwrap();
    let workers = seen(&rt)["workers"].take();
    assert_eq!(workers[0]["process"]["stopped"], false);
    assert_eq!(workers[1]["process"], json!({"pid": pid, "stopped": true, "exited": false}));
    assert_eq!(workers[1]["streams"][0]["current"]["state"], "ready");
    assert_holds(&text(&rt), &[&format!("host worker 1: ready, pid {pid} (stopped)")]);
    assert!(task.cancel());
    assert_eq!(current_state(&rt, 1), Some(TaskState::Skipped));
    process::signal(pid, process::Signal::CONT);
}

#[test]
fn buffers_are_counted_by_backing_and_owner_with_lost_ones_apart() {
    let rt = Rig::new(0, 2);
    let (first, second) = (rt.chip(0).unwrap(), rt.chip(1).unwrap());
    let _host = [rt.fork_shm::<u8>(1), rt.fork_shm(2), rt.posix_shm(4)].map(Result::unwrap);
    let _chips = [first.device_malloc::<u8>(8), second.device_malloc(16)].map(Result::unwrap);
    let _window = second.vmm_window::<u8>(32, &[]).unwrap();
    let held = Gate::new(&rt);
    let task = held.hold(second);
    process::kill(second.pid().unwrap());
    failure(task.wait(), Code::WorkerDied);
    let _new = second.device_malloc::<u8>(64).unwrap();
    drop(rt.fork_shm::<u8>(128).unwrap());
    rt.sync().unwrap();

    let expected = "buffers
  FORK_SHM: 3 buffers, 11 bytes
  POSIX_SHM: 1 buffer, 4 bytes
  DEVICE_MALLOC of chip 0: 1 buffer, 8 bytes
  DEVICE_MALLOC of chip 1: 1 buffer, 64 bytes
  VMM_WINDOW of chip 1: 1 buffer, 32 bytes
  DEVICE_MALLOC of chip 1, lost: 1 buffer, 16 bytes
";
    assert_holds(&text(&rt), &[expected]);
    assert_eq!(
        seen(&rt)["buffers"][5],
        json!({"backing": "DEVICE_MALLOC", "owner": 1, "lost": true, "buffers": 1, "bytes": 16})
    );
}

#[test]
fn worker_that_is_not_replaced_and_a_closed_runtime_show_as_gone() {
    let rt = Rig::start(builder(2, 0).restart(RestartPolicy::never()));
    let gate = Gate::new(&rt);
    let task = gate.hold(rt.host(0).unwrap());
    process::kill(rt.host(0).unwrap().pid().unwrap());
    failure(task.wait(), Code::WorkerDied);
    assert_holds(&text(&rt), &["host worker 0: gone, incarnation 1", "host worker 1: ready"]);

    let _ = rt.close();
    let closed = rt.inspect().unwrap();
    assert!(closed.closing && closed.supervisor.exited, "{closed}");
    assert_holds(&closed.to_string(), &["host worker 1: gone", "`held`: lost"]);
}

#[test]
fn busy_stream_never_shows_a_task_under_another_name_or_as_unreadable() {
    const SLOTS: u64 = 4;
    let rt = Rig::start(builder(1, 0).ring_slots(SLOTS as usize));
    let (host, data) = (rt.host(0).unwrap(), rt.fork_shm::<u32>(2).unwrap());
    let (idle, is_over) = (rt.kernel(idle).unwrap(), AtomicBool::new(false));
    let snapshots = std::thread::scope(|scope| {
        // Three is no divisor of the ring's size, so a slot's name changes from lap to lap.
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                host.submit(&idle, ()).unwrap();
                host.submit(&idle, ()).unwrap();
                host.fill(&data, 0).unwrap();
            }
        });
        let mut snapshots = Vec::new();
        eventually("the stream has gone round many times", || {
            let read = |_| rt.inspect().unwrap().workers[0].streams.remove(0);
            snapshots.extend((0..100).map(read));
            snapshots.len() >= 3000 && snapshots[snapshots.len() - 1].ended > 1000
        });
        is_over.store(true, Ordering::Relaxed);
        snapshots
    });
    assert!(snapshots.is_sorted_by_key(|stream| stream.ended));
    for stream in snapshots {
        assert!(stream.queued + stream.current.iter().len() as u64 <= SLOTS, "{stream}");
        assert!(stream.recent.iter().all(|task| task.state == TaskState::Done), "{stream}");
        for task in stream.current.iter().chain(&stream.recent) {
            assert_eq!(task.name, if task.number % 3 == 0 { "fill" } else { "idle" }, "{stream}");
        }
    }
}
