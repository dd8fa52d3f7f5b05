//! Tasks as futures, under tokio and under an executor made by hand.

use chipfork::{Code, Task};
use chipfork_tests::{Gate, Rig, failure, process};

use crate::executor::Executor;
use crate::support::{BRIEF, incarnation, repeat, segfault};

#[test]
fn a_pending_task_is_woken_by_every_kind_of_end() {
    let rig = Rig::new(1, 0);
    let (host, signal) = (rig.host(0).unwrap(), rig.signal().unwrap());
    let pending = |value| host.wait_value(&signal, value).unwrap();

    Executor::new().after(pending(1), |_| signal.set(1).unwrap()).unwrap();
    failure(Executor::new().after(pending(2), |task| assert!(task.cancel())), Code::Cancelled);
    let kill = |_: &Task<()>| process::kill(host.pid().unwrap());
    failure(Executor::new().after(pending(2), kill), Code::WorkerDied);
    let late = host.with_deadline(BRIEF).wait_value(&signal, 2).unwrap();
    failure(Executor::new().block_on(late), Code::DeadlineExceeded);
    failure(Executor::new().after(pending(2), |_| drop(rig.close())), Code::Closed);
}

#[test]
fn a_task_that_moves_to_another_executor_wakes_that_one() {
    let rig = Rig::new(1, 0);
    let gate = Gate::new(&rig);
    let mut task = gate.hold(rig.host(0).unwrap());
    assert!(Executor::new().poll(&mut task).is_pending());
    Executor::new().after(task, |_| gate.open()).unwrap();
}

#[test]
fn a_bare_executor_gets_short_and_long_replies_without_a_lost_wake_up() {
    let rig = Rig::new(1, 0);
    let (executor, repeat) = (Executor::new(), rig.kernel(repeat).unwrap());
    for len in (0..1000).chain([1 << 20]) {
        let task = rig.host(0).unwrap().submit(&repeat, (len as u8, len)).unwrap();
        assert!(executor.block_on(task).unwrap() == vec![len as u8; len], "{len} bytes");
    }
}

#[test]
fn an_awaited_group_task_ends_with_one_ranks_death_while_another_runs() {
    let rig = Rig::new(0, 2);
    let gate = Gate::new(&rig);
    let kernel = rig.kernel(chipfork_tests::GateKey::pass).unwrap();
    let task = rig.group(0..2).unwrap().submit(&kernel, [(gate.key(),); 2]).unwrap();
    gate.await_arrivals(2);
    let outcome = Executor::new().after(task, |_| process::kill(rig.chips()[1].pid().unwrap()));
    failure(outcome, Code::WorkerDied);
}

#[test]
fn awaiting_does_not_block_a_single_threaded_tokio() {
    let rig = Rig::new(1, 0);
    let gate = Gate::new(&rig);
    let mut task = gate.hold(rig.host(0).unwrap());
    let tokio = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    tokio.block_on(async {
        tokio::time::timeout(BRIEF, &mut task).await.unwrap_err();
        let waiter = tokio::spawn(task);
        tokio::task::yield_now().await;
        gate.open();
        waiter.await.unwrap().unwrap();
    });
}

#[test]
fn concurrent_tokio_tasks_each_see_their_workers_death_and_replacement() {
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(3).build().unwrap();
    tokio.block_on(async {
        let rig = Rig::new(4, 0);
        let (segfault, incarnation) = (rig.kernel(segfault), rig.kernel(incarnation));
        let (segfault, incarnation) = (segfault.unwrap(), incarnation.unwrap());
        let clients = rig.hosts().iter().cloned().map(|host| {
            tokio::spawn(async move {
                for expected in 0..3 {
                    for _ in 0..50 {
                        assert_eq!(host.submit(&incarnation, ()).unwrap().await.unwrap(), expected);
                    }
                    let error =
                        failure(host.submit(&segfault, ()).unwrap().await, Code::WorkerDied);
                    assert_eq!(error.facts().worker, Some(host.id()));
                }
            })
        });
        for client in clients.collect::<Vec<_>>() {
            client.await.unwrap();
        }
        rig.close().unwrap();
    });
}
