//! A graph that is being recorded, and its inputs.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use chipfork::{Error, Graph, Input, Recording, Result};

use crate::boundary::required;
use crate::callbacks::Callbacks;
use crate::output::{answer, create, release};
use crate::runtime::chipfork_runtime;
use crate::status::chipfork_status;

/// A graph that is being recorded.
pub struct chipfork_recording {
    open: Mutex<Option<Open>>,
    pub(crate) callbacks: Arc<Callbacks>,
}

struct Open {
    recording: Recording,
    inputs: Vec<Input<[u8]>>,
}

fn has_ended() -> Error {
    Error::invalid("the recording has ended")
}

impl chipfork_recording {
    fn open(&self) -> MutexGuard<'_, Option<Open>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn input(&self, index: usize) -> Result<Input<[u8]>> {
        let open = self.open();
        let inputs = &open.as_ref().ok_or_else(has_ended)?.inputs;
        inputs.get(index).copied().ok_or_else(|| {
            Error::invalid(format!("there is no input {index}: the graph has {}", inputs.len()))
        })
    }

    pub(crate) fn finish(&self) -> Result<(Graph, Vec<Input<[u8]>>)> {
        let Open { recording, inputs } = self.open().take().ok_or_else(has_ended)?;
        Ok((recording.finish()?, inputs))
    }
}

/// Begins a graph. Until the recording is finished or released, this thread's functions, launches,
/// copies, fills, injects and collectives are recorded and do not run. Allocations, uploads and
/// downloads still happen at once. Gives `INVALID_ARGUMENT` if this thread is recording already.
///
/// Signals, files, deadlines and other graphs cannot be recorded, and give `NOT_SUPPORTED`. A step
/// past 1,000,000 gives `LIMIT_EXCEEDED`. Waiting for a recorded task gives `INVALID_ARGUMENT`, and
/// its reply is dropped.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_record(
    runtime: Option<&chipfork_runtime>,
    recording: Option<&mut *mut chipfork_recording>,
) -> chipfork_status {
    create(recording, "recording", || {
        let runtime = required(runtime, "runtime")?;
        let open = Open { recording: runtime.inner.record()?, inputs: Vec::new() };
        Ok(chipfork_recording { open: Some(open).into(), callbacks: runtime.callbacks.0.clone() })
    })
}

/// Adds an input: bytes that each launch sets. Inputs are numbered from 0. A function reads one with
/// `chipfork_context_input`, and a device kernel takes it as `chipfork_input_arg`.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_recording_input(
    recording: Option<&chipfork_recording>,
    index: Option<&mut u32>,
) -> chipfork_status {
    answer(index, "index", || {
        let mut open = required(recording, "recording")?.open();
        let Open { recording, inputs } = open.as_mut().ok_or_else(has_ended)?;
        let input = recording.input();
        inputs.push(input);
        Ok(input.index() as u32)
    })
}

/// Frees the handle. If the recording is not finished, it is discarded, and tasks run again.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_recording_release(
    recording: Option<Box<chipfork_recording>>,
) -> chipfork_status {
    release(recording, "recording")
}
