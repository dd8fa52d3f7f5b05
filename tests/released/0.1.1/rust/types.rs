//! The new types' traits, the items that need only compile, and the values that need no runtime.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::future::Future;
use std::io;
use std::ops::Deref;

use chipfork::backend::{Backend, BuiltIn, Device, Devices, Memory, Queue, Span};
use chipfork::conformance::{NotTried, Report};
use chipfork::inspect::{self, Process, Snapshot, StandbySnapshot, TaskSnapshot, TaskState, WorkerSnapshot};
use chipfork::param::{List, Optional, Read, StateRef, Str};
use chipfork::{Call, ChipInfo, Code, ElementType, Error, Facts, Json, Program, ReduceOp, Result, Worker, WorkerId, WorkerInfo};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::support::Checked;

macro_rules! implements {
    ($($type:ty: $($bound:path),*;)*) => {$(
        const _: fn() = || {
            fn check<T: $($bound +)* Debug + Send + Sync>() {}
            check::<$type>();
        };
    )*};
}

implements! {
    Devices: Backend, Clone, DeserializeOwned, From<BuiltIn>, Serialize, Eq;
    NotTried: Clone, Serialize;
    StandbySnapshot: Copy, Eq, Serialize;
    Call<'static>: Copy;
    Json<u8>: Copy, Default, DeserializeOwned, Eq, Serialize, chipfork::Value;
    List<Read<u8>>:; Optional<Read<u8>>:; StateRef<u8>:; Str:;
    chipfork::Answer<u8>:; chipfork::Answer<[u8]>:; chipfork::Later<u8>:; chipfork::Request:;
    chipfork::Chip: AsRef<Worker>;
    Worker: AsRef<Worker>;
    chipfork::Communicator: Clone;
    chipfork::Items<u8>: Iterator<Item = Result<u8>>;
    chipfork::Permit<'static, chipfork::Stream>: Deref<Target = chipfork::Stream>;
    chipfork::Persistent<u8>: Clone;
    chipfork::PersistentInfo: Clone, Display, Eq, Serialize;
    chipfork::Pool: Clone;
    chipfork::PoolTask<u8>: Future<Output = Result<u8>>;
    chipfork::Received: Copy, Eq;
    chipfork::testing::Ranks: Deref<Target = chipfork::Runtime>;
}

fn fields(report: Report, chip: ChipInfo, worker: WorkerSnapshot, task: TaskSnapshot, facts: Facts, info: WorkerInfo) {
    let skipped: &NotTried = &report.not_tried[0];
    let _: (&String, &Vec<&'static str>) = (&skipped.reason, &skipped.checks);
    let _: (Option<usize>, Option<usize>, bool) = (info.device, chip.device, chip.shares_device);
    let _: (Vec<String>, BTreeMap<String, String>) = (chip.unreachable, chip.unavailable);
    let _: [Option<String>; 4] = [worker.stack, task.label, facts.label, facts.stack];
    let _: Option<(Process, bool)> = worker.standby.map(|standby| (standby.process, standby.warm));
    if let Some(TaskState::WaitsInCall { call, missing, .. }) = worker.hook {
        let _: (String, Vec<WorkerId>) = (call, missing);
    }
    let _: fn(u32) -> Result<Vec<Snapshot>> = inspect::process_with_stacks;
    let _: fn(&chipfork::Runtime) -> Result<Snapshot> = chipfork::Runtime::inspect_with_stacks;
    let _: fn(&WorkerInfo) = WorkerInfo::follow_every_stream;
}

fn calls<'a>(data: Span, source: Span, destination: Span, op: ReduceOp, root: usize, counts: &'a [usize]) -> [Call<'a>; 9] {
    [
        Call::AllReduce { data, op },
        Call::Reduce { data, op, root },
        Call::Broadcast { data, root },
        Call::Gather { source, destination, root },
        Call::AllGather { source, destination },
        Call::Scatter { source, destination, root },
        Call::ReduceScatter { source, destination, op },
        Call::AllToAll { source, destination },
        Call::AllToAllUneven { source, source_counts: counts, destination, destination_counts: counts },
    ]
}

struct Toy;

unsafe impl Device for Toy {
    fn info(&self) -> ChipInfo { ChipInfo::default() }
    fn allocate(&self, len: u64) -> Result<Box<dyn Memory>> { chipfork::backend::host::allocate(len) }
    fn queue(&self) -> Result<Box<dyn Queue>> { Ok(Box::new(Toy)) }
    fn main_queue(&self) -> Result<Box<dyn Queue>> { self.queue() }
    fn finish_default_stream(&self) -> Result<()> { Ok(()) }
    fn finish_every_stream(&self) -> Result<()> { Ok(()) }
    fn compile(&self, _: &Program) -> Result<Vec<u8>> { Ok(Vec::new()) }
}

unsafe impl Queue for Toy {
    unsafe fn copy(&mut self, _: Span, _: Span) -> Result<()> { Ok(()) }
    fn finish(&mut self) -> Result<()> { Ok(()) }
    unsafe fn try_reduce(&mut self, _: &[Span], _: Span, _: ElementType, _: ReduceOp) -> Result<bool> { Ok(false) }
}

pub fn values() -> Checked {
    let _: [ElementType; 4] = [ElementType::COMPLEX64, ElementType::COMPLEX128, ElementType::F8E4M3, ElementType::F8E5M2];
    let _: Option<String> = chipfork::initialised_driver();
    assert!(WorkerInfo::current().is_none());

    let error = (|| -> Result<()> { Ok(Err(io::Error::from_raw_os_error(libc::ENOENT))?) })().unwrap_err();
    assert_eq!((error.code(), error.facts().errno), (Code::Io, Some(libc::ENOENT)));
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::NotFound);
    assert_eq!(Error::from(io::Error::from(Error::invalid("wrong"))).code(), Code::InvalidArgument);
    Ok(())
}
