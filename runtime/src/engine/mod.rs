//! The application's half of dispatch: it orders tasks, learns how they ended, and reacts to deaths.
//!
//! All bookkeeping is one `Scheduler` behind one lock, which nobody holds while waiting and nobody
//! outside the engine takes. Tasks are *retired* lazily, by whichever thread needs to know; the
//! monitor thread does so when none asks.
//!
//! Each layer uses only those below it:
//!
//! 1. `monitor` and `handles`: the calls that the rest of the crate makes.
//! 2. `core`: the lock, waiting, and running the `effects` that were collected under it.
//! 3. `pooling`, `submit`, `recover`, `persistent`, `stop`, `restart`, `peers`, `streaming`, `retire`,
//!    `futures`, `heap`: what spans the scheduler's parts.
//! 4. `scheduler` and its parts, in `state`.

mod background;
mod clean_args;
mod core;
mod effects;
mod failure;
mod futures;
mod graph;
mod handles;
mod heap;
mod host_limit;
mod job;
mod memory;
mod monitor;
mod peers;
mod persistent;
mod pooling;
mod progress;
mod reclaimer;
mod recover;
mod reply;
mod restart;
mod retire;
mod scheduler;
mod stacks;
mod state;
mod stop;
mod streaming;
mod submit;
mod time;
mod trace;
mod tracker;

pub(crate) use self::core::Core;
pub(crate) use graph::Plan;
#[cfg(feature = "testing")]
pub(crate) use handles::INJECTED_POOL;
pub(crate) use handles::{
    Allocation, Hold, Pool, PoolHandle, PoolReceipt, Reader, Receipt, Route, Slots,
};
pub(crate) use host_limit::HostLimit;
pub(crate) use job::{Attachment, InputId, InputUse, Job, Sources, Terms};
pub(crate) use memory::{Carrier, Memory, allocate_block};
pub(crate) use monitor::Monitor;
pub(crate) use reply::Reply;
pub(crate) use scheduler::{Settings, publish_level};
pub use state::Event;
pub(crate) use state::{HoldKind, PoolJob, SignalLease, Subscription};
pub(crate) use time::{after, has_passed};
pub(crate) use trace::TraceFile;
