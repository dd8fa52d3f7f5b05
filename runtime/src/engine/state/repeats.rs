//! A list of arguments that a stream may go on repeating.

use chipfork_protocol::{Arg, EncodedArgs, TaskId};

use super::clean_arg::is_chained;

/// How often a task's argument list is made clean, in case later tasks repeat it. Each try costs
/// about as much as a task.
const TASKS_PER_TRY: u32 = 32;

#[derive(Debug, Default)]
pub(crate) struct Repeats {
    args: Vec<Arg>,
    encoded: EncodedArgs,
    is_chained: bool,
    /// While they are clean: the last task that took them.
    last: Option<TaskId>,
    /// The tasks since the last try.
    count: u32,
}

impl Repeats {
    pub(crate) fn args(&self) -> &[Arg] {
        &self.args
    }

    #[inline]
    pub(crate) fn encoded(&self) -> &EncodedArgs {
        &self.encoded
    }

    #[inline]
    pub(crate) fn is_clean(&self) -> bool {
        self.last.is_some()
    }

    /// Whether they are clean, and are `args`.
    #[inline(always)]
    pub(crate) fn is_clean_for(&self, args: &[Arg]) -> bool {
        self.is_clean() && self.args == args
    }

    /// The task whose output the next one reads through them, while they are clean.
    #[inline]
    pub(crate) fn producer(&self) -> Option<TaskId> {
        if self.is_chained { self.last } else { None }
    }

    /// Counts a task while they are dirty. Returns whether it is time for a try.
    #[inline]
    pub(crate) fn count_task(&mut self) -> bool {
        self.count = (self.count + 1) % TASKS_PER_TRY;
        self.count == 0
    }

    /// Replaces them while they are dirty.
    pub(crate) fn set_args(&mut self, args: &[Arg]) {
        args.clone_into(&mut self.args);
        self.encoded.set(args);
        self.is_chained = args.iter().any(is_chained);
    }

    /// Makes them clean, or keeps them so.
    #[inline]
    pub(crate) fn set_last(&mut self, task: TaskId) {
        self.last = Some(task);
    }

    /// If they were clean, returns their last task, which their buffers have yet to record.
    pub(crate) fn mark_dirty(&mut self) -> Option<TaskId> {
        self.last.take()
    }
}
