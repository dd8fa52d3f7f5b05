//! Submitting random steps, and collecting how they ended.

use std::time::Duration;

use chipfork::{Code, Error, ReduceOp, Result, Runtime, Stream, Task, Worker, WorkerId};
use chipfork_tests::PATIENCE;
use fastrand::Rng;

use crate::kernels::{self, Ledger};
use crate::model::{Formula, Model, Outcome, Plan, Tally};
use crate::pool::{LEN, Operand, Pool};
use crate::{CHIPS, HOSTS, STEPS_PER_GRAPH, STREAMS};

enum Handle {
    Kernel(Task<Vec<i64>>),
    BuiltIn(Task<()>),
}

impl Handle {
    fn wait(&self, timeout: Duration) -> Outcome {
        match self {
            Self::Kernel(task) => task.wait_timeout(timeout).map(Some),
            Self::BuiltIn(task) => task.wait_timeout(timeout).map(|()| None),
        }
    }
}

/// One task, or every rank of a group task. It is empty if there were no buffers for it.
type Step = Vec<(Plan, Handle)>;

pub struct Graph<'a> {
    runtime: &'a Runtime,
    ledger: Ledger,
    steps: Vec<Step>,
}

fn plan(formula: Formula, inputs: &[Operand], output: Option<&Operand>) -> Plan {
    let span = |operand: &Operand| operand.span.clone();
    Plan {
        formula,
        inputs: inputs.iter().map(span).collect(),
        output: output.map(span),
        runs: None,
    }
}

/// One operand of the same length for each set of workers that must reach it.
fn operands(pool: &Pool<'_>, users: &[&[WorkerId]], random: &mut Rng) -> Option<Vec<Operand>> {
    // Short replies travel in the timeline, and long ones through a pipe.
    let len = if random.bool() { random.usize(1..=4) } else { random.usize(1..=LEN) };
    users.iter().try_fold(Vec::new(), |mut taken, workers| {
        taken.push(pool.pick(workers, len, &taken, random)?);
        Some(taken)
    })
}

impl<'a> Graph<'a> {
    pub fn new(runtime: &'a Runtime) -> Self {
        Self { runtime, ledger: Ledger::new(runtime, STEPS_PER_GRAPH * CHIPS), steps: Vec::new() }
    }

    pub fn add_step(&mut self, pool: &Pool<'_>, random: &mut Rng) {
        let step = match random.u8(..10) {
            0..5 => self.kernel(pool, random),
            5..8 => self.movement(pool, random),
            8 => self.group_kernel(pool, random),
            _ => self.all_reduce(pool, random),
        };
        match step {
            Ok(step) => self.steps.push(step),
            Err(refusal) => assert_eq!(refusal.code(), Code::BackingLost, "{refusal}"),
        }
    }

    fn any_worker(&self, random: &mut Rng) -> &'a Worker {
        let number = random.usize(..HOSTS + CHIPS);
        self.runtime.hosts().get(number).unwrap_or_else(|| &self.runtime.chips()[number - HOSTS])
    }

    fn kernel(&mut self, pool: &Pool<'_>, random: &mut Rng) -> Result<Step> {
        let (runtime, worker) = (self.runtime, self.any_worker(random));
        let Some(both) = operands(pool, &[&[worker.id()][..]; 2], random) else {
            return Ok(vec![]);
        };
        let (input, output) = (&both[0].slice, &both[1].slice);
        let (salt, runs) = (random.i64(..), self.ledger.issue());
        let (plan, task) = match random.u8(..4) {
            0 => (
                plan(Formula::Same, &both[..1], None),
                worker.submit(&runtime.kernel(kernels::look)?, (input, runs))?,
            ),
            1 => (
                plan(Formula::Accumulate, &both, both.last()),
                worker.submit(&runtime.kernel(kernels::accumulate)?, (input, output, runs))?,
            ),
            _ => (
                plan(Formula::Mix(salt), &both[..1], both.last()),
                worker.submit(&runtime.kernel(kernels::mix)?, (input, output, salt, runs))?,
            ),
        };
        Ok(vec![(Plan { runs: Some(runs), ..plan }, Handle::Kernel(task))])
    }

    fn movement(&self, pool: &Pool<'_>, random: &mut Rng) -> Result<Step> {
        let worker = self.any_worker(random);
        let stream = match worker.id() {
            WorkerId::Chip(chip) => self.runtime.chip(chip)?.stream(random.usize(..STREAMS))?,
            _ => Stream::clone(worker),
        };
        let Some(both) = operands(pool, &[&[worker.id()][..]; 2], random) else {
            return Ok(vec![]);
        };
        let (source, destination, value) = (&both[0].slice, &both[1].slice, random.i64(..));
        let (plan, task) = if random.bool() {
            (plan(Formula::Same, &both[..1], both.last()), stream.copy(source, destination)?)
        } else {
            (plan(Formula::Constant(value), &[], both.last()), stream.fill(destination, value)?)
        };
        Ok(vec![(plan, Handle::BuiltIn(task))])
    }

    /// Two or more chips, in any order.
    fn any_group(&self, random: &mut Rng) -> Result<(chipfork::Group, Vec<WorkerId>)> {
        let mut chips: Vec<_> = (0..CHIPS).collect();
        random.shuffle(&mut chips);
        chips.truncate(random.usize(2..=CHIPS));
        Ok((self.runtime.group(chips.clone())?, chips.into_iter().map(WorkerId::Chip).collect()))
    }

    fn group_kernel(&mut self, pool: &Pool<'_>, random: &mut Rng) -> Result<Step> {
        let (group, ids) = self.any_group(random)?;
        let users: Vec<_> = ids.chunks(1).flat_map(|rank| [rank; 2]).collect();
        let Some(all) = operands(pool, &users, random) else { return Ok(vec![]) };
        let salt = random.i64(..);
        let ranks: Vec<_> = all.chunks(2).map(|both| (both, self.ledger.issue())).collect();
        let arguments =
            ranks.iter().map(|(both, runs)| (&both[0].slice, &both[1].slice, salt, *runs));
        let tasks = group.submit(&self.runtime.kernel(kernels::mix)?, arguments)?.into_ranks();
        let plans = ranks.iter().map(|(both, runs)| Plan {
            runs: Some(*runs),
            ..plan(Formula::Mix(salt), &both[..1], both.last())
        });
        Ok(plans.zip(tasks.into_iter().map(Handle::Kernel)).collect())
    }

    fn all_reduce(&self, pool: &Pool<'_>, random: &mut Rng) -> Result<Step> {
        let (group, ids) = self.any_group(random)?;
        let Some(all) = operands(pool, &vec![&ids[..]; ids.len()], random) else {
            return Ok(vec![]);
        };
        let slices: Vec<_> = all.iter().map(|operand| &operand.slice).collect();
        let tasks = group.all_reduce(&slices, ReduceOp::Sum)?.into_ranks();
        let plans = all.iter().map(|own| plan(Formula::Sum, &all, Some(own)));
        Ok(plans.zip(tasks.into_iter().map(Handle::BuiltIn)).collect())
    }

    /// Waits for every task, and has the model judge them in the order of their submission.
    pub fn check(self, model: &mut Model, tally: &mut Tally) {
        let comparable = |outcome: Outcome| outcome.map_err(|error: Error| error.to_string());
        let tasks = self.steps.iter().flatten();
        let first: Vec<_> = tasks.map(|(_, task)| comparable(task.wait(PATIENCE))).collect();
        let mut first = first.into_iter();
        for step in self.steps {
            let ended = step.into_iter().map(|(plan, task)| {
                let outcome = task.wait(Duration::ZERO);
                assert_eq!(first.next(), Some(comparable(outcome.clone())), "it ended twice");
                (plan, outcome)
            });
            model.replay(&ended.collect::<Vec<_>>(), tally);
        }
    }
}
