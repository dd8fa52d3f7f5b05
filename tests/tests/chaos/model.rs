//! What every buffer must hold, had the tasks run one after another.

use std::collections::HashMap;
use std::ops::Range;

use chipfork::{Backing, BufferId, Code, Error, Result};

use crate::kernels::{Runs, scramble};

/// Some elements of a buffer. It does not keep the buffer alive.
#[derive(Clone, Debug)]
pub struct Span {
    pub buffer: BufferId,
    pub backing: Backing,
    pub range: Range<usize>,
}

/// How a task makes an element of its result from the same element of each input.
#[derive(Clone, Copy, Debug)]
pub enum Formula {
    Constant(i64),
    Same,
    Mix(i64),
    Accumulate,
    Sum,
}

impl Formula {
    fn apply(self, inputs: &[i64]) -> i64 {
        match self {
            Self::Constant(value) => value,
            Self::Same => inputs[0],
            Self::Mix(salt) => scramble(inputs[0], salt),
            Self::Accumulate => scramble(inputs[0], inputs[1]),
            Self::Sum => inputs.iter().copied().fold(0, i64::wrapping_add),
        }
    }
}

/// What one task is meant to do.
#[derive(Debug)]
pub struct Plan {
    pub formula: Formula,
    pub inputs: Vec<Span>,
    pub output: Option<Span>,
    /// For a kernel.
    pub runs: Option<Runs>,
}

/// How a task ended. Only kernels reply.
pub type Outcome = Result<Option<Vec<i64>>>;

/// How many tasks ended in each way.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub succeeded: u64,
    pub died_running: u64,
    pub died_queued: u64,
    pub upstream_failed: u64,
    pub backing_lost: u64,
}

impl Tally {
    /// Whether the kills have hit work at all.
    pub fn has_every_kind(&self) -> bool {
        self.succeeded > 0 && self.died_running > 0 && self.upstream_failed > 0
    }
}

/// Whether a kill alone explains `error`. A replacement that is killed has failed to start.
pub fn is_death(error: &Error) -> bool {
    matches!(error.code(), Code::WorkerDied | Code::StartFailed)
}

/// Each buffer's elements; `None` where a failed task should have written.
#[derive(Default)]
pub struct Model(pub HashMap<BufferId, Vec<Option<i64>>>);

impl Model {
    /// The plan's result, unless it reads something invalid.
    fn evaluate(&self, plan: &Plan) -> Option<Vec<i64>> {
        let len = plan.inputs.iter().chain(&plan.output).next()?.range.len();
        let element = |index: usize| {
            let read = |span: &Span| self.0[&span.buffer][span.range.start + index];
            Some(plan.formula.apply(&plan.inputs.iter().map(read).collect::<Option<Vec<_>>>()?))
        };
        (0..len).map(element).collect()
    }

    /// Checks how one task, or all ranks of a group task, ended; and does what they did.
    pub fn replay(&mut self, ranks: &[(Plan, Outcome)], tally: &mut Tally) {
        let results: Vec<_> = ranks.iter().map(|(plan, _)| self.evaluate(plan)).collect();
        // Not a rank that merely left a barrier, or they could all excuse each other.
        let some_rank_had_to_fail = results.iter().any(Option::is_none)
            || ranks.iter().any(|(_, outcome)| {
                outcome.as_ref().is_err_and(|error| error.code() != Code::UpstreamFailed)
            });
        for ((plan, outcome), result) in ranks.iter().zip(results) {
            let runs = plan.runs.map(Runs::count);
            assert!(runs <= Some(1), "it ran {runs:?} times: {plan:?}");
            match outcome {
                Ok(reply) => {
                    assert!(result.is_some(), "it read what was invalid: {plan:?}");
                    assert!(reply.is_none() || *reply == result, "a wrong value: {plan:?}");
                    assert_ne!(runs, Some(0), "it never ran: {plan:?}");
                    tally.succeeded += 1;
                }
                Err(error) => {
                    let never_started = error.facts().started == Some(false);
                    assert!(!never_started || runs != Some(1), "it did start: {error}");
                    let count = excuse(plan, error, some_rank_had_to_fail, tally);
                    *count.unwrap_or_else(|| panic!("nothing explains {error}, in {ranks:?}")) += 1;
                }
            }
            if let Some(Span { buffer, range, .. }) = &plan.output {
                let written = result.filter(|_| outcome.is_ok());
                let elements = &mut self.0.get_mut(buffer).unwrap()[range.clone()];
                for (index, element) in elements.iter_mut().enumerate() {
                    *element = written.as_ref().map(|values| values[index]);
                }
            }
        }
    }
}

/// The count that `error` belongs to, provided that the task had a reason to fail in this way.
fn excuse<'a>(
    plan: &Plan,
    error: &Error,
    had_to: bool,
    tally: &'a mut Tally,
) -> Option<&'a mut u64> {
    let is_private = |span: &Span| span.backing == Backing::DeviceMalloc;
    let is_first_cause = |cause: &Error| is_death(cause) || cause.code() == Code::BackingLost;
    Some(match (error.code(), error.facts().started) {
        (_, Some(true)) if is_death(error) => &mut tally.died_running,
        (_, Some(false)) if is_death(error) => &mut tally.died_queued,
        (Code::UpstreamFailed, _) if had_to && error.cause().is_some_and(is_first_cause) => {
            &mut tally.upstream_failed
        }
        (Code::BackingLost, _) if plan.inputs.iter().chain(&plan.output).any(is_private) => {
            &mut tally.backing_lost
        }
        _ => return None,
    })
}
