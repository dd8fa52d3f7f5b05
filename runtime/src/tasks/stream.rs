//! Submitting kernels. Other files add copies, files and signals.

use std::sync::Arc;
use std::time::Duration;

use chipfork_protocol::{Lane, Op};
use serde::de::DeserializeOwned;

use super::label::Label;
use super::permit::Permit;
use crate::engine::{Attachment, Core, Job};
use crate::kernel::{Packet, StateClaim};
use crate::param::Arguments;
use crate::{Arg, DynamicKernel, Error, Kernel, Result, State, Task};

/// An in-order queue of tasks on one worker.
///
/// A task also waits for earlier tasks on any stream whose bytes it reads or writes. Submitting
/// returns at once unless the stream's ring is full. Async code can await [room](Self::ready) first.
///
/// # Errors
/// Any submit can be refused, and then nothing runs. Besides the errors of [any call](crate::Runtime#errors):
///
/// | Code | When |
/// |---|---|
/// | `UNSUPPORTED_ENDPOINT_RELATION` | The worker cannot reach a buffer |
/// | `ACCESS_DENIED` | It would write a window that it may only read |
/// | `ALIASED_WRITE` | A written range overlaps another argument |
/// | `OUT_OF_BOUNDS`, `MISALIGNED`, `TYPE_MISMATCH` | An [`Arg`] does not fit its buffer |
/// | `STALE_HANDLE`, `BACKING_LOST` | A buffer was freed; a state or buffer died with its worker |
/// | `BUFFER_BUSY` | The application holds a view that is in the way |
/// | `LIMIT_EXCEEDED` | There are more than 4,096 buffers, or 1 GiB of parameters |
/// | `OUT_OF_MEMORY` | The task outgrows its ring slot, and the arena has no room for the rest |
/// | `DEADLINE_EXCEEDED` | The deadline passed while the ring was full |
///
/// Without [`Builder::check_on_submit`](crate::Builder::check_on_submit), the first five rows come
/// from the [`Task`](Task#errors) instead. See also [`Runtime::record`](crate::Runtime::record).
#[derive(Clone, Debug)]
pub struct Stream {
    pub(crate) core: Arc<Core>,
    pub(super) index: usize,
    deadline: Option<Duration>,
    label: Label,
}

impl Stream {
    pub(crate) fn new(core: Arc<Core>, worker: usize, lane: Lane) -> Self {
        let index = core.plane.layout.stream(worker, lane);
        Self { core, index, deadline: None, label: Label::default() }
    }

    /// The same stream, giving each task `deadline` from its submission.
    ///
    /// A task that has not started by then never does. One that runs sees
    /// [`Context::should_stop`](crate::Context::should_stop), and its worker is killed if it goes on
    /// for [`Builder::stop_grace`](crate::Builder::stop_grace). It fails with `DEADLINE_EXCEEDED`
    /// once it has really stopped.
    #[must_use]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    /// The same stream, giving each task `label`. It shows in the task's errors, in `inspect` and in
    /// the timeline. An empty label is none, and a recorded task keeps none: label the graph.
    ///
    /// # Errors
    /// `LIMIT_EXCEEDED` if it is longer than 256 bytes.
    pub fn with_label(&self, label: &str) -> Result<Self> {
        Ok(Self { label: Label::new(label)?, ..self.clone() })
    }

    /// Awaits room for one task, and the worker's replacement if one is starting. Futures get room
    /// in the order in which they asked.
    ///
    /// # Errors
    /// `WORKER_DIED` if the worker has died and is not replaced.
    pub async fn ready(&self) -> Result<Permit<'_, Self>> {
        Ok(Permit::new(self, self.core.until_room(&mut [self.index], false).await?))
    }

    /// Runs `kernel` with a tuple of `arguments`, one for each of its parameters.
    ///
    /// # Errors
    /// `NOT_SUPPORTED` on another stream than a main one; `INVALID_ARGUMENT` for a value that
    /// cannot be encoded, or another worker's state. Else those of [any
    /// submit](crate::Stream#errors).
    #[inline(always)]
    pub fn submit<P, R: DeserializeOwned>(
        &self,
        kernel: &Kernel<P, R>,
        arguments: impl Arguments<P>,
    ) -> Result<Task<R>> {
        let mut packet = Packet::new();
        arguments.pack(&mut packet)?;
        self.push(self.packet_job(kernel.dynamic(), &packet)?)
    }

    /// Runs `kernel` with any buffer arguments and parameter bytes. The task's value is its reply.
    ///
    /// # Errors
    /// As [`Self::submit`].
    pub fn submit_dynamic(
        &self,
        kernel: &DynamicKernel,
        args: &[Arg],
        parameters: &[u8],
    ) -> Result<Task<Vec<u8>>> {
        self.push(self.kernel_job(*kernel, args, parameters, None)?).map(Task::<()>::raw)
    }

    /// As [`Self::submit_dynamic`], as a call on this worker's `state`.
    ///
    /// # Errors
    /// As [`Self::submit`].
    pub fn submit_dynamic_on<S>(
        &self,
        state: &State<S>,
        kernel: &DynamicKernel,
        args: &[Arg],
        parameters: &[u8],
    ) -> Result<Task<Vec<u8>>> {
        self.push(self.kernel_job(*kernel, args, parameters, Some(state.claim()))?)
            .map(Task::<()>::raw)
    }

    #[inline(always)]
    pub(crate) fn packet_job<'a>(
        &self,
        kernel: DynamicKernel,
        packet: &'a Packet,
    ) -> Result<Job<'a>> {
        let job = self.kernel_job(kernel, &packet.args, &packet.payload, packet.state)?;
        Ok(Job { attachment: Attachment::inputs(&packet.inputs), ..job })
    }

    #[inline(always)]
    pub(crate) fn kernel_job<'a>(
        &self,
        kernel: DynamicKernel,
        args: &'a [Arg],
        payload: &'a [u8],
        state: Option<StateClaim>,
    ) -> Result<Job<'a>> {
        kernel.check_runtime(&self.core)?;
        chipfork_protocol::codec::check_size(payload.len())?;
        let stream = &self.core.plane.streams[self.index];
        if stream.lane != Lane::MAIN {
            return Err(Error::unsupported(
                "kernels on other streams",
                "only a main stream runs kernels; submit to the chip itself",
            ));
        }
        let state =
            state.map(|claim| claim.incarnation_on(&self.core, stream.worker)).transpose()?;
        Ok(Job { operand: kernel.index, payload, state, ..self.job(Op::Kernel, args) })
    }

    #[inline]
    pub(crate) fn job<'a>(&self, op: Op, args: &'a [Arg]) -> Job<'a> {
        Job { stream: self.index, op, args, ..Job::default() }
    }

    #[inline(always)]
    pub(crate) fn push<R: DeserializeOwned>(&self, job: Job<'_>) -> Result<Task<R>> {
        self.core.submit(&Job { label: self.label.get(), ..job }, self.deadline).map(Task::new)
    }
}
