//! A recorded graph, and launching it.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use chipfork::{Error, Graph, Input, Result};

use crate::boundary::{array, bytes, duration, required, text};
use crate::callbacks::Callbacks;
use crate::output::{create, release};
use crate::recording::chipfork_recording;
use crate::status::chipfork_status;
use crate::task::{AnyTask, Submitter, chipfork_task, submit};

/// Recorded tasks, with the order that their ranges imply. It does not keep their buffers alive.
pub struct chipfork_graph {
    inner: Graph,
    inputs: Vec<Input<[u8]>>,
    callbacks: Arc<Callbacks>,
}

/// The value of one of a graph's inputs, for one launch.
#[repr(C)]
pub struct chipfork_input_value {
    /// Its bytes, which are copied.
    pub data: *const c_void,
    /// Their number.
    pub bytes: usize,
}

impl chipfork_graph {
    fn with(&self, inner: Graph) -> Self {
        Self { inner, inputs: self.inputs.clone(), callbacks: self.callbacks.clone() }
    }
}

impl Submitter for chipfork_graph {
    fn callbacks(&self) -> &Arc<Callbacks> {
        &self.callbacks
    }
}

/// Ends the recording, also if this fails, and makes its graph. The recording's handle must still be
/// released. Gives `INVALID_ARGUMENT` if nothing was recorded, and `OUT_OF_MEMORY` if the arena is full.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_recording_finish(
    recording: Option<&chipfork_recording>,
    graph: Option<&mut *mut chipfork_graph>,
) -> chipfork_status {
    create(graph, "graph", || {
        let recording = required(recording, "recording")?;
        let (inner, inputs) = recording.finish()?;
        Ok(chipfork_graph { inner, inputs, callbacks: recording.callbacks.clone() })
    })
}

/// Takes another handle to the same graph, which gives each launch a deadline from its submission.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_graph_with_deadline(
    graph: Option<&chipfork_graph>,
    deadline_ns: u64,
    timed: Option<&mut *mut chipfork_graph>,
) -> chipfork_status {
    create(timed, "timed", || {
        required(graph, "graph").map(|it| it.with(it.inner.with_deadline(duration(deadline_ns))))
    })
}

/// As `chipfork_stream_with_label`, for a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_graph_with_label(
    graph: Option<&chipfork_graph>,
    label: *const c_char,
    labelled: Option<&mut *mut chipfork_graph>,
) -> chipfork_status {
    create(labelled, "labelled", || {
        let graph = required(graph, "graph")?;
        // SAFETY: the API's contract.
        Ok(graph.with(graph.inner.with_label(unsafe { text(label, "label") }?)?))
    })
}

/// Runs its tasks again, as one task with a rank for each stream. `values` has one for each input,
/// in their order. The first step to fail fails the launch, and all that the graph writes is then
/// invalid. Gives `STALE_HANDLE` if one of its buffers has been freed, or one of its states has died
/// or got another binding.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_graph_launch(
    graph: Option<&chipfork_graph>,
    values: *const chipfork_input_value,
    count: usize,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    // SAFETY: the API's contract.
    submit(graph, task, || unsafe {
        let (graph, values) = (required(graph, "graph")?, array(values, count, "values")?);
        if count != graph.inputs.len() {
            let inputs = graph.inputs.len();
            return Err(Error::invalid(format!("{count} values were given for {inputs} inputs")));
        }
        let set = |(input, value): (&Input<[u8]>, &chipfork_input_value)| {
            bytes(value.data, value.bytes, "values.data").map(|bytes| input.set_bytes(bytes))
        };
        let values = graph.inputs.iter().zip(values).map(set).collect::<Result<Vec<_>>>()?;
        graph.inner.launch(&values).map(AnyTask::Collective)
    })
}

/// Frees the handle. Its launches go on.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_graph_release(graph: Option<Box<chipfork_graph>>) -> chipfork_status {
    release(graph, "graph")
}
