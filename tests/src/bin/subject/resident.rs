//! An application that its test kills, or tells what to do, one line of standard input at a time.

use std::collections::VecDeque;
use std::os::unix::process::CommandExt;
use std::process::Command;

use chipfork::{Result, Runtime, Task, WorkerInfo};
use chipfork_tests::{Gate, GateKey, builder};
use rustix::process::{Signal, WaitOptions, kill_process, wait};

use crate::support::{Start, argument, compute, exists, fork_copy, rest, start_lingerer};

crate::scenario::scenarios![resident, forking];

fn spin() {
    loop {
        std::hint::spin_loop();
    }
}

fn hook(_: &WorkerInfo, stays: bool) -> Result<()> {
    start_lingerer();
    if stays {
        println!("in the hook");
        rest();
    }
    Ok(())
}

fn looping(gate: GateKey) {
    gate.touch();
    spin();
}

/// Its argument says what the workers do: `starting`, `idle` or `looping`. Each has a child.
fn resident(start: Start) {
    let phase = argument();
    println!("starting");
    let runtime = start.try_with(builder(1, 2).init(hook, phase == "starting"));
    report("start", runtime.and_then(|runtime| live(&runtime, phase == "looping")));
    // Whatever is gone by now was not ended by this process's exit.
    std::io::stdin().lines().for_each(drop);
}

/// Its workers never finish starting: their hooks fork one child after another.
fn forking(start: Start) {
    report("start", start.try_with(builder(2, 0).init(fork_forever, ())).map(drop));
    std::io::stdin().lines().for_each(drop);
}

fn fork_forever(_: &WorkerInfo, (): ()) -> Result<()> {
    // A signal takes longer to reach a large group, so more forks overlap it.
    const CHILDREN: usize = 24;
    let fork = || fork_copy((), |()| rest()).0;
    let mut children: VecDeque<_> = (0..CHILDREN).map(|_| fork()).collect();
    println!("forking");
    while let Some(oldest) = children.pop_front() {
        kill_process(oldest, Signal::KILL).unwrap();
        children.push_back(fork());
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
    }
    Ok(())
}

fn report(what: &str, outcome: Result<()>) {
    println!("{what}: {}", outcome.map_or_else(|error| error.to_string(), |()| "ok".into()));
}

fn live(runtime: &Runtime, loops: bool) -> Result<()> {
    let named = runtime.posix_shm::<u32>(1024)?;
    let _window = runtime.chip(0)?.vmm_window::<u32>(1024, &[])?;
    let name = named.name().expect("a named object");
    println!("object: {name}");
    let mut tasks = if loops { start_looping(runtime)? } else { Vec::new() };
    println!("ready");
    for order in std::io::stdin().lines().map(|line| line.expect("an order")) {
        match &*order {
            "compute" => report(&order, compute(runtime).map(|()| assert!(exists(name)))),
            "wait" => {
                println!("waiting");
                report(&order, tasks.drain(..).try_for_each(Task::wait));
            }
            "close" => report(&order, runtime.close_within(std::time::Duration::ZERO)),
            "copy" => println!("copy: {}", fork_copy((), |()| rest()).0),
            "exit" => std::process::exit(42),
            "exec" => panic!("{}", Command::new("/proc/self/exe").arg("linger").exec()),
            _ => panic!("no such order: {order}"),
        }
    }
    Ok(())
}

fn start_looping(runtime: &Runtime) -> Result<Vec<Task<()>>> {
    let (gate, looping) = (Gate::new(runtime), runtime.kernel(looping)?);
    let workers = runtime.hosts().iter().chain(runtime.chips().iter().map(|chip| &**chip));
    let tasks: Vec<_> =
        workers.map(|worker| worker.submit(&looping, (gate.key(),))).collect::<Result<_>>()?;
    gate.await_arrivals(tasks.len() as u32);
    Ok(tasks)
}
