//! The calls and handles by which the rest of the crate uses the engine. Each takes the lock itself.

mod allocation;
mod close;
mod graphs;
mod hold;
mod persistent;
mod pool;
mod queries;
mod reader;
mod receipt;
mod room;
mod submit;
mod task_pool;
mod transfer;
mod until;
mod workers;

pub(crate) use allocation::Allocation;
pub(crate) use hold::Hold;
#[cfg(feature = "testing")]
pub(crate) use pool::INJECTED_POOL;
pub(crate) use pool::Pool;
pub(crate) use reader::Reader;
pub(crate) use receipt::Receipt;
pub(crate) use room::Slots;
pub(crate) use task_pool::{PoolHandle, PoolReceipt};
pub(crate) use transfer::Route;
