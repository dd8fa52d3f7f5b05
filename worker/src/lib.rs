//! The worker's half of chipfork, and the protocol that both halves speak. Not a public API.
//!
//! A task's way through a worker: `executor` takes it from its ring and waits for the tasks that
//! it follows, `validate` applies the [`rules`] and has the `registry` find the memory, and one of
//! the `ops` does the work, on a [`backend`].

pub mod backend;
mod barrier;
pub mod codec;
pub mod context;
mod element;
mod error;
mod executor;
pub mod fault;
mod identity;
pub mod image;
mod in_flight;
mod ops;
mod post;
pub mod process;
pub mod protocol;
mod registry;
mod replay;
pub mod rules;
mod validate;

pub use element::ElementType;
pub use error::{Code, Error, Facts, Result};
pub use identity::{Access, Arg, Backing, BufferId, Endpoint, Grant, WorkerId};
