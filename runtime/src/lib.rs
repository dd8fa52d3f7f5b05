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
//! [`Window`]s. Every failure is an [`Error`] with a [`Code`]. Besides the errors that it lists, a
//! call can give those of [any call](Runtime#errors).
//!
//! Whatever this documentation does not show is not public API, even where the compiler allows it.
#![warn(clippy::missing_errors_doc)]

pub mod backend;
#[cfg(feature = "conformance")]
pub mod conformance;
mod engine;
mod errors;
#[doc(hidden)]
pub mod heap;
pub mod inspect;
mod interrupt;
mod kernel;
mod lifecycle;
mod memory;
#[cfg(feature = "mpi")]
pub mod mpi;
mod procfs;
pub mod standby;
mod supervisor;
mod tasks;
#[cfg(feature = "testing")]
pub mod testing;
mod threads;
mod warning;

pub use bytemuck::{self, Pod};
pub use chipfork_backends::Cpu;
pub use chipfork_protocol::{
    Access, Arg, Backing, BufferId, Code, ElementType, Error, Facts, Grant, Result, WorkerId,
};
pub use chipfork_protocol::{
    Capabilities, ChipInfo, Grid, MemoryInfo, Offer, Program, ReduceOp, RestartPolicy, WorkerStatus,
};
pub use chipfork_worker::comm::{Call, Communicator, Received, Request};
pub use chipfork_worker::context::{Answer, Context, KeptMapping, WorkerInfo};
pub use chipfork_worker::persistent::Persistent;
#[doc(hidden)]
pub use chipfork_worker::stacks::set_dump as set_stack_dump;
pub use engine::Event;
pub use half::{bf16, f16};
pub use interrupt::set_interrupt_check;
pub use kernel::{DeviceMut, DeviceRef, DynamicKernel, Json, Kernel, Later, Out, Value, param};
pub use lifecycle::{Builder, Chip, Events, Runtime, State, Worker};
pub use memory::{Buffer, PersistentInfo, ReadView, Usage, Window, WindowHandle, WriteView};
#[doc(hidden)]
pub use supervisor::supervise;
pub use supervisor::{initialised_driver, run_supervisor};
pub use tasks::{
    DeviceKernel, FilePosition, Graph, Group, GroupTask, Input, InputValue, Items, LaunchArg,
    Permit, Pool, PoolTask, Recording, Segment, Signal, Stream, Task,
};
