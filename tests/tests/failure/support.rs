//! Kernels and checks that several topics need.
#![allow(unsafe_code)]

use std::fmt::Debug;
use std::time::Duration;

use chipfork::{
    Builder, Code, Context, Error, Event, Events, Out, Result, Runtime, Task, Worker, WorkerId,
};
use chipfork_tests::{GateKey, PATIENCE, Rig, builder, eventually, failure, process};
use rustix::process::{Resource, Rlimit, setrlimit};

/// A deadline or timeout that is meant to pass.
pub const BRIEF: Duration = Duration::from_millis(20);
/// A deadline, grace or back-off that is meant not to.
pub const AGES: Duration = Duration::from_secs(3600);

/// So many host workers and chips, with one more setting.
pub fn rig_with(hosts: usize, chips: usize, set: impl FnOnce(Builder) -> Builder) -> Rig {
    Rig::start(set(builder(hosts, chips)))
}

pub fn set_limit(resource: Resource, value: u64) {
    setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) }).unwrap();
}

pub fn forbid_core_files() {
    set_limit(Resource::Core, 0);
}

pub fn segfault() {
    forbid_core_files();
    // SAFETY: nothing is mapped there, so the process ends before anything can follow.
    unsafe { std::ptr::dangling_mut::<u64>().write_volatile(1) };
}

pub fn hang() {
    loop {
        std::thread::park();
    }
}

/// Counts its runs at `gate`.
pub fn touch(gate: GateKey) {
    gate.touch();
}

/// Writes the first half of `output`, and the rest once the gate is open.
pub fn fill_across_gate(mut output: Out<u32>, value: u32, gate: GateKey) {
    let middle = output.len() / 2;
    output[..middle].fill(value);
    gate.pass();
    output[middle..].fill(value);
}

pub fn sum(input: &[u32]) -> u32 {
    input.iter().sum()
}

/// Too long for a timeline, from a few dozen bytes on.
pub fn repeat(byte: u8, len: usize) -> Vec<u8> {
    vec![byte; len]
}

pub fn incarnation(context: &Context<'_>) -> u32 {
    context.worker().incarnation
}

/// The incarnation that runs a task submitted now.
#[track_caller]
pub fn serving(runtime: &Runtime, worker: &Worker) -> u32 {
    outcome(&worker.submit(&runtime.kernel(incarnation).unwrap(), ()).unwrap()).unwrap()
}

/// How `task` ends, as opposed to how a wait for it times out.
#[track_caller]
pub fn outcome<R>(task: &Task<R>) -> Result<R> {
    let outcome = task.wait_timeout(PATIENCE);
    assert!(task.is_finished(), "the task never ended: {:?}", outcome.err());
    outcome
}

/// The error of a task that must be ended from outside, before or after it has `started`.
#[track_caller]
pub fn cut_short<R: Debug>(task: &Task<R>, code: Code, started: bool) -> Error {
    let error = failure(outcome(task), code);
    assert_eq!(error.facts().started, Some(started), "{error}");
    error
}

/// The first cause behind `result`, which must be `UPSTREAM_FAILED`.
#[track_caller]
pub fn first_cause<T: Debug>(result: Result<T>) -> Error {
    failure(result, Code::UpstreamFailed).cause().expect("it has a cause").clone()
}

#[derive(Debug)]
pub struct Death {
    pub worker: WorkerId,
    pub incarnation: u32,
    pub pid: u32,
    pub error: Error,
    pub will_be_replaced: bool,
}

/// The next death among `events`, past any replacements.
#[track_caller]
pub fn next_death(events: &Events) -> Death {
    loop {
        if let Event::Died { worker, incarnation, pid, error, will_be_replaced, .. } =
            events.next_timeout(PATIENCE).unwrap()
        {
            return Death { worker, incarnation, pid, error, will_be_replaced };
        }
    }
}

/// Kills `worker`, and returns once the application knows.
#[track_caller]
pub fn kill(runtime: &Runtime, worker: &Worker) -> Death {
    let events = runtime.events().unwrap();
    process::kill(worker.pid().unwrap());
    next_death(&events)
}

/// Stops `worker` with SIGSTOP, and returns its pid once that has taken hold.
pub fn freeze(worker: &Worker) -> u32 {
    let pid = worker.pid().unwrap();
    process::stop(pid);
    pid
}

/// Runs `call` on another thread, and `release` once that thread sleeps in it.
pub fn while_blocked<T: Send>(call: impl FnOnce() -> T + Send, release: impl FnOnce()) -> T {
    std::thread::scope(|scope| {
        let (sender, receiver) = std::sync::mpsc::channel();
        let caller = scope.spawn(move || {
            sender.send(rustix::thread::gettid().as_raw_pid() as u32).unwrap();
            call()
        });
        let id = receiver.recv().unwrap();
        eventually("the call blocks", || process::state(id) == Some('S') || caller.is_finished());
        assert!(!caller.is_finished(), "the call did not block");
        release();
        caller.join().unwrap()
    })
}
