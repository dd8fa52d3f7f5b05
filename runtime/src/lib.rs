//! A fork-based multi-process worker runtime: one worker per chip, buffers shared without copies,
//! a check of ownership before every dispatch, and one precise error when something dies.
//!
//! ```
//! use chipfork::{Cpu, Runtime};
//!
//! fn scale(x: &[f32], y: &mut [f32], a: f32) {
//!     y.iter_mut().zip(x).for_each(|(y, x)| *y = a * x);
//! }
//!
//! fn main() -> chipfork::Result<()> {
//!     let rt = Runtime::builder().chips(Cpu, 1).start()?;
//!     let x = rt.fork_shm_from(&[1.0, 2.0, 3.0])?;
//!     let y = rt.chip(0)?.device_malloc::<f32>(3)?;
//!     rt.chip(0)?.submit(&rt.kernel(scale)?, (&x, &y, 2.0))?;
//!     assert_eq!(y.to_vec()?, [2.0, 4.0, 6.0]);
//!     rt.close()
//! }
//! ```
//!
//! Start at [`Runtime`]. Work is submitted to a [`Stream`] or a [`Group`], on [`Buffer`]s and
//! [`Window`]s. Every failure is an [`Error`] with a [`Code`].
//!
//! Whatever this documentation does not show is not public API, even where the compiler allows it.

pub mod backend;
mod builder;
mod collective;
#[cfg(feature = "conformance")]
pub mod conformance;
mod engine;
mod event;
mod graph;
mod group;
pub mod inspect;
mod interrupt;
mod kernel;
mod launch;
mod memory;
mod movement;
#[cfg(feature = "mpi")]
pub mod mpi;
mod procfs;
mod restart;
mod runtime;
mod signal;
mod state;
mod stream;
mod supervisor;
mod task;
#[cfg(feature = "testing")]
pub mod testing;
mod threads;
mod worker;

pub use builder::Builder;
pub use bytemuck::{self, Pod};
pub use chipfork_worker::backend::{Capabilities, Cpu, Grid, Program};
pub use chipfork_worker::context::{Context, KeptMapping, WorkerInfo};
pub use chipfork_worker::protocol::{ChipInfo, MemoryInfo, Offer, ReduceOp, WorkerStatus};
pub use chipfork_worker::{
    Access, Arg, Backing, BufferId, Code, ElementType, Error, Facts, Grant, Result, WorkerId,
};
pub use event::{Event, Events};
pub use graph::{Graph, Input, InputValue, Recording};
pub use group::Group;
pub use half::{bf16, f16};
pub use interrupt::set_interrupt_check;
pub use kernel::{DeviceMut, DeviceRef, DynamicKernel, Kernel, Out, Value, param};
pub use launch::{DeviceKernel, LaunchArg};
pub use memory::{Buffer, ReadView, Usage, Window, WindowHandle, WriteView};
pub use movement::{FilePosition, Segment};
pub use restart::RestartPolicy;
pub use runtime::Runtime;
pub use signal::Signal;
pub use state::State;
pub use stream::Stream;
pub use supervisor::run_supervisor;
pub use task::{GroupTask, Task};
pub use worker::{Chip, Worker};
