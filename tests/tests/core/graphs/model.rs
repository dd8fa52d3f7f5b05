//! Running a program one step at a time, in plain memory.

use std::collections::BTreeSet;

use super::program::{BUFFERS, LEN, Slice, Step, Work, mix};

/// How a step ended in the runtime.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// With a kernel's value, the elements that were downloaded, or nothing.
    Done(Vec<u32>),
    Failed,
    Cancelled,
    /// With its first cause: the number of a step that failed, or nothing for a cancellation.
    Upstream(Option<usize>),
}

type Causes = BTreeSet<Option<usize>>;

pub struct Model {
    values: [[u32; LEN]; BUFFERS.len()],
    /// For each element, the failures that may be given as the reason why it is invalid.
    causes: [[Causes; LEN]; BUFFERS.len()],
}

impl Model {
    pub fn new() -> Self {
        Self { values: Default::default(), causes: Default::default() }
    }

    /// Runs step `number`, and compares. Only whether a cancellation came in time is taken from `actual`.
    pub fn check(&mut self, number: usize, step: &Step, actual: &Outcome) {
        let (reads, target) = match step {
            Step::Task { work: Work::Update, source, target, .. } => {
                (vec![source, target], Some(target))
            }
            Step::Task { work: Work::Fill, target, .. } => (vec![], Some(target)),
            Step::Task { source, target, .. } => (vec![source], Some(target)),
            Step::Upload(target) | Step::MarkValid(target) => (vec![], Some(target)),
            Step::Download(source) => (vec![source], None),
            Step::Stall(_) | Step::Cancel(_) => (vec![], None),
        };
        let read_causes =
            reads.iter().flat_map(|slice| &self.causes[slice.buffer][slice.range.clone()]);
        let mut causes: Causes = read_causes.flatten().copied().collect();
        match actual {
            Outcome::Cancelled => causes = [None].into(),
            Outcome::Upstream(cause) if causes.contains(cause) => causes = [*cause].into(),
            _ => {
                let what = format!("step {number}, {step:?}");
                assert!(
                    causes.is_empty(),
                    "{what} gave {actual:?}, but reads what {causes:?} spoilt"
                );
                assert_eq!(*actual, self.execute(number as u32, step), "{what}");
                causes.extend((*actual == Outcome::Failed).then_some(Some(number)));
            }
        }
        if let Some(target) = target {
            self.causes[target.buffer][target.range.clone()].fill(causes);
        }
    }

    fn execute(&mut self, salt: u32, step: &Step) -> Outcome {
        match step {
            Step::Task { work: Work::Fill, target, .. } | Step::Upload(target) => {
                self.elements(target).fill(salt);
            }
            Step::Task { work, source, target, fails, .. } => {
                let source = self.elements(source).to_vec();
                if *work == Work::Copy {
                    self.elements(target).copy_from_slice(&source);
                } else {
                    let hash = mix(&source, self.elements(target), *work == Work::Update, salt);
                    return if *fails { Outcome::Failed } else { Outcome::Done(vec![hash]) };
                }
            }
            Step::Download(source) => return Outcome::Done(self.elements(source).to_vec()),
            Step::Stall(_) | Step::Cancel(_) | Step::MarkValid(_) => {}
        }
        Outcome::Done(Vec::new())
    }

    fn elements(&mut self, slice: &Slice) -> &mut [u32] {
        &mut self.values[slice.buffer][slice.range.clone()]
    }
}
