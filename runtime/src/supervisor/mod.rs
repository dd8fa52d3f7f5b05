//! The supervisor: one thread that forks, reaps and replaces workers, and never carries a task.
//!
//! `launch` runs in the application; `entry` and `boot` make a supervisor of the new process;
//! `watch` is its loop.

mod boot;
mod child;
pub(crate) mod control;
mod entry;
mod launch;
mod lifeline;
mod obituary;
mod places;
pub(crate) mod poll;
mod process;
mod spawn;
mod strays;
mod vault;
mod watch;

use control::Inheritance;
pub use entry::run_supervisor;
pub(crate) use launch::{Connection, Start, launch};
