//! Deadlines stop the work: first by a flag, then by a kill.

use std::time::{Duration, Instant};

use chipfork::{Code, Context, Error, Out, RestartPolicy, Result, Task, Worker};
use chipfork_tests::{Gate, Rig, assert_says, eventually, failure, process};

use crate::support::{
    AGES, BRIEF, cut_short, first_cause, freeze, hang, incarnation, next_death, outcome, rig_with,
    serving, sum, touch,
};

/// The error of a task that misses its deadline while it runs. On a busy machine the deadline may
/// come before the start, and is then doubled. Also returns the deadline.
pub fn overrun(mut attempt: impl FnMut(Duration) -> Result<()>) -> (Error, Duration) {
    let mut deadline = BRIEF;
    loop {
        let began = Instant::now();
        let error = failure(attempt(deadline), Code::DeadlineExceeded);
        assert!(began.elapsed() >= deadline);
        if error.facts().started == Some(true) {
            return (error, deadline);
        }
        deadline *= 2;
    }
}

fn hang_past_deadline(rig: &Rig, worker: &Worker) -> Error {
    let hang = rig.kernel(hang).unwrap();
    overrun(|deadline| outcome(&worker.with_deadline(deadline).submit(&hang, ())?)).0
}

#[test]
fn a_kernel_that_heeds_the_flag_fails_and_its_worker_lives() {
    fn heed(context: &Context<'_>, mut output: Out<u32>) {
        eventually("the flag is raised", || context.should_stop());
        output.fill(1);
    }
    let rig = rig_with(1, 0, |rig| rig.stop_grace(AGES));
    let (host, heed) = (rig.host(0).unwrap(), rig.kernel(heed).unwrap());
    let output = rig.fork_shm::<u32>(1).unwrap();
    let (error, deadline) =
        overrun(|deadline| outcome(&host.with_deadline(deadline).submit(&heed, (&output,))?));

    assert_says(&error, &["heed", "host", &format!("{deadline:?}")]);
    assert_eq!(error.facts().signal, None);
    assert_eq!(first_cause(output.to_vec()).code(), Code::DeadlineExceeded);
    let flag = host.submit(&rig.kernel(|context: &Context<'_>| context.should_stop()).unwrap(), ());
    assert!(!outcome(&flag.unwrap()).unwrap(), "the flag was for one task only");
    assert_eq!(serving(&rig, host), 0);
}

#[test]
fn a_kernel_that_ignores_the_flag_is_killed_after_the_grace() {
    let grace = Duration::from_millis(300);
    let rig = rig_with(0, 1, |rig| rig.stop_grace(grace));
    let (chip, events) = (rig.chip(0).unwrap(), rig.events().unwrap());
    let (pid, began) = (chip.pid().unwrap(), Instant::now());
    let error = hang_past_deadline(&rig, chip);

    assert!(began.elapsed() >= BRIEF + grace);
    assert_eq!(process::state(pid), None, "the error comes once the work has stopped");
    assert_eq!(error.facts().signal, Some(libc::SIGKILL));
    assert_says(&error, &["hang", "chip 0", "did not stop within 300ms"]);
    assert_says(&next_death(&events).error, &["hang", "deadline"]);
    assert_eq!(serving(&rig, chip), 1);
    rig.close().unwrap();
}

#[test]
fn kills_for_deadlines_spend_no_budget_and_earn_no_back_off() {
    let policy = RestartPolicy::worker().budget(1, AGES).backoff(AGES, AGES);
    let rig = rig_with(1, 0, |rig| rig.restart(policy).stop_grace(Duration::ZERO));
    for incarnation in 1..=3 {
        hang_past_deadline(&rig, rig.host(0).unwrap());
        assert_eq!(serving(&rig, rig.host(0).unwrap()), incarnation);
    }
}

#[test]
fn a_deadline_is_enforced_while_nobody_waits() {
    let rig = rig_with(1, 0, |rig| rig.stop_grace(BRIEF));
    let (host, events) = (rig.host(0).unwrap(), rig.events().unwrap());
    let hang = rig.kernel(hang).unwrap();
    overrun(|deadline| {
        let task = host.with_deadline(deadline).submit(&hang, ())?;
        // Polls no task, so only the runtime's own thread can act.
        match events.next_timeout(deadline + Duration::from_secs(1)) {
            Ok(_) => assert!(task.is_finished()),
            Err(_) => assert_eq!(outcome(&task).unwrap_err().facts().started, Some(false)),
        }
        outcome(&task)
    });
}

#[test]
fn a_queued_task_that_misses_its_deadline_never_runs_and_harms_only_its_readers() {
    let rig = rig_with(2, 0, |rig| rig.stop_grace(Duration::ZERO));
    let [host, other] = rig.hosts() else { unreachable!() };
    let (gate, buffer) = (Gate::new(&rig), rig.fork_shm::<u32>(2).unwrap());
    let running = gate.hold(host);
    let late = host.with_deadline(BRIEF).fill(&buffer, 1).unwrap();
    let reader = other.submit(&rig.kernel(sum).unwrap(), (&buffer,)).unwrap();

    assert_says(&cut_short(&late, Code::DeadlineExceeded, false), &["fill", "never started"]);
    assert_eq!(first_cause(outcome(&reader)).code(), Code::DeadlineExceeded);
    gate.open();
    outcome(&running).unwrap();
    assert_eq!(serving(&rig, host), 0);
    buffer.mark_valid().unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [0, 0]);
}

#[test]
fn a_deadline_ends_a_wait_for_a_producer_or_signal_and_the_stream_goes_on() {
    let rig = Rig::new(2, 0);
    let [producer, host] = rig.hosts() else { unreachable!() };
    let (gate, buffer) = (Gate::new(&rig), rig.fork_shm::<u32>(1).unwrap());
    gate.hold(producer);
    producer.fill(&buffer, 1).unwrap();

    let hurried = host.with_deadline(BRIEF);
    let reader = hurried.submit(&rig.kernel(sum).unwrap(), (&buffer,)).unwrap();
    cut_short(&reader, Code::DeadlineExceeded, false);
    let waiter = hurried.wait_value(&rig.signal().unwrap(), 1).unwrap();
    cut_short(&waiter, Code::DeadlineExceeded, false);
    assert_eq!(serving(&rig, host), 0);
}

#[test]
fn a_deadline_ends_a_submit_that_waits_for_a_full_ring() {
    let rig = rig_with(1, 0, |rig| rig.ring_slots(2));
    let (host, gate, runs) = (rig.host(0).unwrap(), Gate::new(&rig), Gate::new(&rig));
    let touch = rig.kernel(touch).unwrap();
    gate.hold(host);
    host.submit(&touch, (runs.key(),)).unwrap();

    let refused = host.with_deadline(BRIEF).submit(&touch, (runs.key(),));
    let error = failure(refused, Code::DeadlineExceeded);
    assert_says(&error, &["touch", "ring"]);
    assert_eq!(error.facts().started, Some(false));
    gate.open();
    rig.sync().unwrap();
    assert_eq!(runs.arrivals(), 1);
}

#[test]
fn a_deadline_ends_a_task_for_a_stopped_worker() {
    let rig = Rig::new(1, 0);
    let (host, runs) = (rig.host(0).unwrap(), Gate::new(&rig));
    let pid = freeze(host);
    let task = host.with_deadline(BRIEF).submit(&rig.kernel(touch).unwrap(), (runs.key(),));
    cut_short(&task.unwrap(), Code::DeadlineExceeded, false);
    process::signal(pid, process::Signal::CONT);
    assert_eq!((serving(&rig, host), runs.arrivals()), (0, 0));
}

#[test]
fn a_deadline_that_was_met_does_not_strike_a_later_task_in_the_same_slot() {
    let rig = rig_with(1, 0, |rig| rig.ring_slots(1).stop_grace(Duration::ZERO));
    let (host, gate) = (rig.host(0).unwrap(), Gate::new(&rig));
    let incarnation = rig.kernel(incarnation).unwrap();
    let submit = |deadline| host.with_deadline(deadline).submit(&incarnation, ());
    assert_eq!(submit(Duration::MAX).and_then(Task::wait).unwrap(), 0);
    let mut deadline = BRIEF;
    while submit(deadline).and_then(Task::wait).is_err() {
        deadline *= 2;
    }
    let later = gate.hold(host);
    failure(later.wait_timeout(3 * deadline), Code::DeadlineExceeded);
    gate.open();
    outcome(&later).unwrap();
}
