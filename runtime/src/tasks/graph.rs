//! Graphs: tasks that are recorded once, and launched many times at one message per stream.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::label::Label;
use super::permit::Permit;
use crate::engine::{Core, InputId, Plan};
use crate::{Error, GroupTask, Input, InputValue, Result, Runtime};

impl Runtime {
    /// Begins a graph. Until the recording is finished or dropped, this thread's kernels, launches,
    /// copies, fills, injects and collectives are recorded and do not run.
    ///
    /// ```
    /// # use chipfork::{Cpu, Runtime};
    /// # fn main() -> chipfork::Result<()> {
    /// let rt = Runtime::builder().chips(Cpu, 1).start()?;
    /// let add = rt.kernel(|x: &mut [u32], amount: u32| x[0] += amount)?;
    /// let x = rt.chip(0)?.device_malloc::<u32>(1)?;
    ///
    /// let mut recording = rt.record()?;
    /// let amount = recording.input::<u32>();
    /// rt.chip(0)?.submit(&add, (&x, amount))?;
    /// rt.chip(0)?.submit(&add, (&x, 100))?;
    /// let graph = recording.finish()?;
    ///
    /// graph.launch(&[amount.set(&1)])?;
    /// graph.launch(&[amount.set(&2)])?;
    /// assert_eq!(x.to_vec()?, [203]);
    /// # rt.close() }
    /// ```
    ///
    /// Allocations, uploads, downloads and views still happen at once. Signals, files, deadlines, a
    /// cluster's collectives and other graphs cannot be recorded, and give `NOT_SUPPORTED`. Waiting
    /// for a recorded task gives `INVALID_ARGUMENT`. Do not `.await` while recording: an executor's
    /// other tasks would be recorded, and this one might go on in another thread.
    ///
    /// A graph holds up to 1,000,000 steps; one more gives `LIMIT_EXCEEDED`.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if this thread is recording already.
    pub fn record(&self) -> Result<Recording> {
        let id = self.core.begin_recording()?;
        Ok(Recording { core: self.core.clone(), id, inputs: 0 })
    }

    /// Runs `work`, whose tasks run at once even if this thread is recording: for a library's own
    /// tasks, which are no part of its caller's graph.
    #[doc(hidden)]
    pub fn unrecorded<T>(&self, work: impl FnOnce() -> T) -> T {
        self.core.unrecorded(work)
    }
}

/// A graph that is being recorded, from [`Runtime::record`]. Dropping it discards what was recorded.
#[derive(Debug)]
#[must_use = "tasks are recorded only while this lives"]
pub struct Recording {
    core: Arc<Core>,
    id: u64,
    inputs: u32,
}

impl Recording {
    /// A parameter that each launch sets. Pass it in slot of a kernel's value.
    pub fn input<T: ?Sized>(&mut self) -> Input<T> {
        let id = InputId { recording: self.id, index: self.inputs };
        self.inputs = self.inputs.saturating_add(1);
        Input::new(id)
    }

    /// Ends the recording.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if nothing was recorded; `OUT_OF_MEMORY` if the arena has no room for it.
    pub fn finish(self) -> Result<Graph> {
        let plan = Arc::new(self.core.finish_recording(self.id)?);
        let (core, recording, inputs) = (self.core.clone(), self.id, self.inputs as usize);
        Ok(Graph { core, plan, recording, inputs, deadline: None, label: Label::default() })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.core.discard_recording(self.id);
    }
}

/// Recorded tasks, with the order that their ranges imply. It does not keep their buffers alive.
#[derive(Clone, Debug)]
pub struct Graph {
    core: Arc<Core>,
    plan: Arc<Plan>,
    recording: u64,
    inputs: usize,
    deadline: Option<Duration>,
    label: Label,
}

impl Graph {
    /// The same graph, giving each launch `deadline` as
    /// [`Stream::with_deadline`](crate::Stream::with_deadline) does.
    #[must_use]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        let mut graph = self.clone();
        graph.deadline = Some(deadline);
        graph
    }

    /// The same graph, giving each launch `label` as
    /// [`Stream::with_label`](crate::Stream::with_label) does.
    ///
    /// # Errors
    /// As that function.
    pub fn with_label(&self, label: &str) -> Result<Self> {
        let mut graph = self.clone();
        graph.label = Label::new(label)?;
        Ok(graph)
    }

    /// As [`Stream::ready`](crate::Stream::ready), for one launch.
    ///
    /// # Errors
    /// As that function.
    pub async fn ready(&self) -> Result<Permit<'_, Self>> {
        Ok(Permit::new(self, self.core.until_room_for(&self.plan).await?))
    }

    /// Runs its tasks again, after the earlier tasks that conflict with them, with one value for each
    /// of its inputs. The result has one rank for each stream; kernels' own results are dropped.
    ///
    /// Workers validate every step of every launch. The first step to fail fails the whole launch,
    /// and all that the graph writes is then invalid.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` unless each input is set once. `STALE_HANDLE` if a buffer has been freed,
    /// or a state has died or been given another binding; `BACKING_LOST` if a buffer died with its
    /// worker; else those of [any submit](crate::Stream#errors).
    pub fn launch(&self, inputs: &[InputValue]) -> Result<GroupTask<()>> {
        let mut values = SmallVec::<[Option<&[u8]>; 8]>::from_elem(None, self.inputs);
        for InputValue { id, bytes } in inputs {
            let slot = values.get_mut(id.index as usize).filter(|_| id.recording == self.recording);
            let slot = slot.ok_or_else(|| Error::invalid("an input belongs to another graph"))?;
            if slot.replace(bytes.as_deref().map_err(Error::clone)?).is_some() {
                return Err(Error::invalid(format!("input {} is set twice", id.index)));
            }
        }
        if let Some(index) = values.iter().position(Option::is_none) {
            return Err(Error::invalid(format!("input {index} of the graph is not set")));
        }
        let values = values.into_iter().flatten().collect();
        self.core.launch(&self.plan, values, self.deadline, self.label.get()).map(GroupTask::new)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // The steps are in shared memory, so a drop in a fork would free them for the parent too.
        if self.core.check_process().is_err() {
            std::mem::forget(self.plan.clone());
        }
    }
}
