//! A task's way back: from its timeline to whoever waits for it, and to the tasks that depend on it.

pub(super) mod failure;
pub(super) mod receipt;
mod retire;
