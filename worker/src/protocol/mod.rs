//! What the application, the supervisor and the workers say to each other, and where.

pub use crate::backend::ChipInfo;

mod claim;
mod command;
mod launch;
mod layout;
mod link;
mod mark;
mod message;
mod plane;
mod replay;
mod request;
mod stamp;
mod stream;
mod table;
mod task;

pub use claim::Claims;
pub use command::{
    BODY_WORDS, Command, Draft, INJECT_LIMIT, MAX_ARGS, Ranks, SHORT_WORDS, SLOT_WORDS, binding_key,
};
pub use launch::LaunchPayload;
pub use layout::{Lane, Layout};
pub use link::Link;
pub use mark::{MAX_STEPS, Mark};
pub use message::{Chunk, LogRecord, LogValue, Report, VaultReply, VaultRequest};
pub use plane::{Header, MAX_SIGNALS, Plane, PlaneFiles, SignalCell, WorkerRow, WorkerStatus};
pub use replay::{ReplayPayload, Splice, Step};
pub use request::{Collective, FileRequest, MemoryInfo, Offer, ReduceOp, Resources, Service};
pub use stamp::{Moment, Stamp, Stretch, trace_clock};
pub use stream::StreamPlane;
pub use table::{BufferEntry, BufferTable, KernelSource, KernelTable, MAX_BUFFERS, MAX_KERNELS};
pub use task::{Op, Status, TaskId, Wait};
