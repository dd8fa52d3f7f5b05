//! Random task graphs on all four backings, while workers are killed at random moments.
//!
//! `CHIPFORK_CHAOS_KILLS` sets the kills under each restart policy, and `CHIPFORK_CHAOS_SEED` the
//! seed. There is one test, because it counts what its process holds.

mod census;
mod graph;
mod kernels;
mod killer;
mod model;
mod pool;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use chipfork::{Event, Events, RestartPolicy, Runtime};
use chipfork_tests::{builder, deadline, process};
use fastrand::Rng;

use census::Census;
use graph::Graph;
use killer::Killer;
use model::Tally;
use pool::Pool;

const HOSTS: usize = 2;
const CHIPS: usize = 3;
const STREAMS: usize = 3;
const ARENA_BYTES: usize = 1 << 20;
const STEPS_PER_GRAPH: usize = 60;
const STEPS_PER_KILL: u32 = 40;
/// How many kills past those asked for it may take until every kind of end has been seen.
const SPARE_KILLS: u64 = 2000;

fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is not a number"));
    std::env::var(name).map_or(default, parse)
}

#[test]
fn every_task_ends_once_with_the_right_value_and_nothing_leaks_while_workers_are_killed() {
    let (kills, seed) = (setting("CHIPFORK_CHAOS_KILLS", 60), setting("CHIPFORK_CHAOS_SEED", 1));
    let mut random = Rng::with_seed(seed);
    for (name, policy) in [
        ("worker", RestartPolicy::worker()),
        ("worker, handing over", RestartPolicy::worker().hand_over_queued(true)),
        ("group", RestartPolicy::group()),
    ] {
        println!("seed {seed}, restart policy: {name}");
        let descriptors = process::descriptors(std::process::id());
        let tireless = policy.budget(u32::MAX, Duration::ZERO);
        let runtime = builder(HOSTS, CHIPS)
            .streams_per_chip(STREAMS)
            .ring_slots(8)
            .arena_bytes(ARENA_BYTES as u64)
            .restart(tireless)
            .start()
            .unwrap();
        run(&runtime, kills, &mut random);
        assert_eq!(census::children(std::process::id()), [0; 0]);
        assert_eq!(process::descriptors(std::process::id()), descriptors);
    }
}

/// Kills at least so many workers, and closes the runtime.
fn run(runtime: &Runtime, kills: u64, random: &mut Rng) {
    let (began, events) = (Instant::now(), runtime.events().unwrap());
    run_calmly(runtime, random);
    let before = Census::take(runtime);

    let (mut pool, mut tally) = (Pool::new(runtime), Tally::default());
    let (killer, mut deaths) = (Killer::start(runtime, random.fork()), Deaths::default());
    while killer.kills() < kills || !tally.has_every_kind() {
        assert!(killer.kills() < kills + SPARE_KILLS, "some kind of end never came: {tally:?}");
        run_graph(&mut pool, random, &mut tally, Some(&killer));
        deaths.count(&events);
    }
    let _deadline = deadline::start();
    let kills = killer.finish(runtime);
    deaths.count(&events);
    assert!(deaths.total() >= kills, "{} deaths were announced for {kills} kills", deaths.total());
    drop(pool);
    // Every failure has been seen through its task, so none is left to report.
    runtime.sync().unwrap();

    run_calmly(runtime, random);
    let after = Census::take(runtime);
    println!("  {kills} kills, {} deaths, {:.1?}\n  {tally:?}", deaths.total(), began.elapsed());
    println!("  before: {before:?}\n  after:  {after:?}");
    after.assert_no_more_than(&before);
    let workers = census::children(runtime.supervisor_pid().unwrap());
    runtime.close().unwrap();
    assert!(workers.iter().all(|pid| process::state(*pid).is_none()));
}

/// Without kills, nothing may fail.
fn run_calmly(runtime: &Runtime, random: &mut Rng) {
    let (mut pool, mut tally) = (Pool::new(runtime), Tally::default());
    (0..5).for_each(|_| run_graph(&mut pool, random, &mut tally, None));
    assert_eq!(tally, Tally { succeeded: tally.succeeded, ..Tally::default() });
}

fn run_graph(pool: &mut Pool<'_>, random: &mut Rng, tally: &mut Tally, killer: Option<&Killer>) {
    let _deadline = deadline::start();
    let mut graph = Graph::new(pool.runtime);
    for _ in 0..STEPS_PER_GRAPH {
        if let Some(killer) = killer.filter(|_| random.u32(..STEPS_PER_KILL) == 0) {
            killer.order();
        }
        pool.churn(random);
        graph.add_step(pool, random);
    }
    graph.check(&mut pool.model, tally);
    pool.audit(random);
}

/// How often each worker has been said to die.
#[derive(Default)]
struct Deaths(HashMap<chipfork::WorkerId, u32>);

impl Deaths {
    /// Each incarnation's death must be announced once, and in order.
    fn count(&mut self, events: &Events) {
        while let Ok(event) = events.next_timeout(Duration::ZERO) {
            if let Event::Died { worker, incarnation, will_be_replaced, .. } = event {
                let deaths = self.0.entry(worker).or_default();
                assert_eq!((incarnation, will_be_replaced), (*deaths, true), "{event:?}");
                *deaths += 1;
            }
        }
    }

    fn total(&self) -> u64 {
        self.0.values().copied().map(u64::from).sum()
    }
}
