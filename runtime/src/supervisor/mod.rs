//! The supervisor: one thread that forks, reaps and replaces workers, and never carries a task.
//!
//! `launch` runs in the application. `entry` and `boot` turn the new process into the supervisor, and
//! `watch` is its main loop.

mod affinity;
mod boot;
mod child;
pub(crate) mod control;
mod descriptor_store;
mod drivers;
mod entry;
mod exit;
mod launch;
mod leaked_fds;
#[cfg(target_env = "gnu")]
mod malloc;
pub(crate) mod output;
mod parent_death;
pub(crate) mod poll;
mod process;
mod signals;
mod spawn;
mod stacks;
mod standby;
mod steps;
mod terminal;
mod watch;
mod worker_table;

pub(crate) use affinity::Affinity;
pub(crate) use boot::inherited_heap;
use control::Inheritance;
pub(crate) use drivers::explain_start_failure;
pub use drivers::initialised_driver;
pub use entry::{run_supervisor, supervise};
pub(crate) use launch::{Connection, Start, launch};
pub(crate) use signals::IgnoredSignals;
