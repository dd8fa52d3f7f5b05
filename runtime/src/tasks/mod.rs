//! Everything that can be submitted. Each call turns its arguments into jobs for the engine.

mod collective;
mod graph;
mod group;
mod input;
mod items;
mod label;
mod launch;
mod movement;
mod permit;
mod pool;
mod signal;
mod stream;
mod task;

pub use graph::{Graph, Recording};
pub use group::Group;
pub use input::{Input, InputValue};
pub use items::Items;
pub use launch::{DeviceKernel, LaunchArg};
pub use movement::{FilePosition, Segment};
pub use permit::Permit;
pub use pool::{Pool, PoolTask};
pub use signal::Signal;
pub use stream::Stream;
pub use task::{GroupTask, Task};
