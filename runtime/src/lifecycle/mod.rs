//! Starting and closing a runtime, and the handles to its workers as they die and are replaced.

mod builder;
mod event;
pub(crate) mod restart;
mod runtime;
mod state;
mod worker;

pub use builder::Builder;
pub use event::{Event, Events};
pub use restart::RestartPolicy;
pub use runtime::Runtime;
pub use state::State;
pub use worker::{Chip, Worker};
