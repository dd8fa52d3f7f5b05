//! Random task graphs over overlapping slices, against running their steps one by one.

mod model;
mod program;
mod replayed;
mod run;

use std::cell::Cell;

use chipfork_tests::{Rig, builder, property};
use proptest::collection::vec;

use model::{Model, Outcome};

/// Runs so many `cases` of up to `steps` steps, and returns how many steps were cancelled or skipped.
fn check(ring_slots: usize, cases: u32, steps: usize, with_failures: bool) -> [usize; 2] {
    let rt = Rig::start(builder(2, 2).ring_slots(ring_slots));
    let (kernels, counts) = (run::Kernels::new(&rt), Cell::new([0; 2]));
    property::check(cases, vec(program::step(with_failures), 1..=steps), |mut program| {
        program.extend(program::read_everything());
        let outcomes = run::run(&rt, &kernels, ring_slots, &program).unwrap();
        let mut model = Model::new();
        for (number, (step, outcome)) in program.iter().zip(&outcomes).enumerate() {
            model.check(number, step, outcome);
            let [cancelled, skipped] = counts.get();
            counts.set(match outcome {
                Outcome::Cancelled => [cancelled + 1, skipped],
                Outcome::Upstream(_) => [cancelled, skipped + 1],
                _ => [cancelled, skipped],
            });
        }
    });
    rt.close().unwrap();
    counts.get()
}

#[test]
fn graphs_give_what_running_them_one_by_one_gives() {
    assert_eq!(check(1024, 64, 100, false), [0, 0]);
}

#[test]
fn graphs_on_tiny_rings_give_the_same() {
    for slots in [1, 4] {
        assert_eq!(check(slots, 24, 100, false), [0, 0]);
    }
}

#[test]
fn failures_and_cancellations_invalidate_exactly_what_depends_on_them() {
    for slots in [1024, 4] {
        let counts = check(slots, 48, 100, true);
        assert!(counts.iter().all(|count| *count > 0), "too tame a test: {counts:?}");
    }
}

/// Long enough for rings to wrap, and for the runtime to compact what it knows of each buffer.
#[test]
fn long_graphs_stay_right() {
    check(64, 2, 12_000, true);
}
