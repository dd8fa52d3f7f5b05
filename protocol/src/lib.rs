//! What the application, the supervisor and the workers agree on. Not a public API.

mod arg;
mod arrival;
mod channel;
mod chip;
mod claim;
pub mod codec;
mod comm_status;
mod command;
mod control;
mod cpus;
mod decision;
mod descriptor;
mod element;
mod error;
mod fault;
mod identity;
mod io_error;
mod label;
mod launch;
mod layout;
mod link;
mod mark;
mod message;
mod persistent;
mod plane;
mod polling;
mod program;
mod ranks;
mod reduction;
mod replay;
mod request;
mod restart;
pub mod rules;
mod stacks;
mod stamp;
mod standby;
mod stream;
mod strict;
mod sync;
mod table;
mod task;

pub use arg::{Arg, EncodedArgs};
pub use channel::{
    ChannelPlane, ChannelUpdate, ITEM_WINDOW, MessageHeader, MessageKind, heap_tag, item_cost,
};
pub use chip::{Capabilities, ChipInfo};
pub use claim::Claims;
pub use comm_status::{CommStatus, STAGING_BYTES, Stall, WaitReport};
pub use command::{
    BODY_WORDS, Command, Draft, INJECT_LIMIT, MAX_ARGS, MAX_CARRIERS, SHORT_WORDS, SLOT_WORDS,
    binding_key,
};
pub use control::{Death, Notice, Order};
pub use cpus::Cpus;
pub use decision::Launches;
pub use descriptor::{Descriptor, DescriptorTable};
pub use element::ElementType;
pub use error::{Code, Error, Facts, Result};
pub use fault::{Arming, KillPoint, Site};
pub use identity::{Access, Backing, BufferId, Endpoint, Grant, WorkerId};
pub use label::{Labels, MAX_LABEL_BYTES};
pub use launch::LaunchPayload;
pub use layout::{Lane, Layout};
pub use link::Link;
pub use mark::{MAX_STEPS, Mark};
pub use message::{Chunk, LogRecord, LogValue, Report, StoreReply, StoreRequest};
pub use persistent::{
    MAX_PERSISTENT, PersistentReply, PersistentRequest, PersistentRow, PersistentTable,
    check_persistent_name, check_persistent_size,
};
pub use plane::{Header, MAX_SIGNALS, Plane, PlaneFiles, SignalCell, WorkerRow, WorkerStatus};
pub use polling::Poller;
pub use program::{Grid, Program};
pub use ranks::Ranks;
pub use reduction::{REDUCE_OPS, REDUCIBLE, ReduceOp, can_reduce};
pub use replay::{ReplayPayload, Splice, Step};
pub use request::{Collective, FileRequest, MemoryInfo, Offer, Resources, Service};
pub use restart::{History, RestartPolicy, Scope};
pub use stacks::{
    MAX_ERROR_STACK_BYTES, MAX_STACK_BYTES, STACK_TIMEOUT, StackPlane, StackRequest, StackText,
    stack_for_error,
};
pub use stamp::{Moment, Stamp, Stretch, trace_clock};
pub use standby::{StandbyCell, StandbyOrder, StandbyReport};
pub use stream::StreamPlane;
pub use table::{BufferEntry, BufferTable, KernelSource, KernelTable, MAX_BUFFERS, MAX_KERNELS};
pub use task::{Op, Status, TaskId, Wait};
