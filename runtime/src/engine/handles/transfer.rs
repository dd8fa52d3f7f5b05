//! A future's access to a buffer.
//!
//! It keeps no hold across an await: a conflicting submit would block the thread that must poll it.

use std::ops::ControlFlow::{Break, Continue};

use chipfork_protocol::{Arg, Endpoint, Lane, Op, Result, TaskId};
use smallvec::SmallVec;

use super::allocation::Allocation;
use super::hold::Hold;
use super::receipt::Receipt;
use super::room::Slot;
use super::until::Look;
use crate::engine::job::Job;
use crate::engine::scheduler::Scheduler;
use crate::engine::state::{Awaited, HoldKind};

/// How a transfer goes on, once the tasks before it have ended.
pub(crate) enum Route<'a> {
    /// This thread copies the host memory, and drops the hold before it awaits anything.
    InPlace(Hold<'a>),
    /// A task on this stream copies it to or from a staging buffer.
    Staged(usize),
}

impl Scheduler {
    /// The tasks in rings that conflict with `arg`: the last of each stream.
    fn queued_conflicts(&mut self, endpoint: Endpoint, arg: &Arg) -> Result<SmallVec<[TaskId; 4]>> {
        self.retire_all();
        self.buffers.check(endpoint, arg)?;
        let mut conflicts = self.conflicts(arg);
        self.check_valid(arg, &mut conflicts)?;
        let tasks = conflicts.waits.iter().map(|wait| wait.task);
        Ok(tasks.filter(|task| !self.streams.is_retired(*task)).collect())
    }

    /// The stream for a task that copies `arg` now, or nothing if this thread can do so.
    ///
    /// A service stream must not wait for other streams, so the copy queues behind a task that it
    /// conflicts with, if there is one.
    fn stream_for_copy(&mut self, endpoint: Endpoint, arg: &Arg) -> Result<Option<usize>> {
        let (conflicts, plane) = (self.queued_conflicts(endpoint, arg)?, self.plane.clone());
        let streams = || conflicts.iter().map(|task| task.stream());
        let ordinary = || streams().filter(|stream| plane.streams[*stream].lane != Lane::Service);
        let reaches = |stream: &usize| {
            self.buffers.check(Endpoint::Worker(plane.worker_of(*stream)), arg).is_ok()
        };
        let lane = if ordinary().next().is_some() { Lane::MAIN } else { Lane::Service };
        Ok(ordinary().find(reaches).or(match endpoint {
            Endpoint::Worker(owner) => {
                Some(plane.layout.stream(plane.layout.worker_number(owner), lane))
            }
            _ => streams().next(),
        }))
    }
}

impl Allocation {
    /// Until nothing conflicts with `arg`, which `endpoint` must reach.
    pub(crate) async fn until_free(&self, endpoint: Endpoint, arg: &Arg) -> Result<()> {
        let look = |scheduler: &mut Scheduler| -> Look<()> {
            scheduler.buffers.check(endpoint, arg)?;
            let marks = scheduler.pool_marks();
            if let Continue(awaited) = scheduler.look_at_pools(&marks, Some(arg)) {
                return Ok(Continue(awaited));
            }
            Ok(match scheduler.queued_conflicts(endpoint, arg)?.last() {
                Some(task) => Continue(Awaited::Task(*task)),
                None if scheduler.is_held(arg)? => Continue(Awaited::Change),
                None => Break(()),
            })
        };
        self.core.until(look).await
    }

    /// Awaits the tasks so far that conflict with `arg`. Later ones cannot keep it waiting for ever.
    pub(crate) async fn route(&self, endpoint: Endpoint, arg: Arg) -> Result<Route<'_>> {
        let (marks, mut earlier) = (self.core.lock()?.pool_marks(), None);
        let look = |scheduler: &mut Scheduler| {
            if let Continue(awaited) = scheduler.look_at_pools(&marks, Some(&arg)) {
                return Ok(Continue(awaited));
            }
            let conflicts = scheduler.queued_conflicts(endpoint, &arg)?;
            let mut earlier = earlier.get_or_insert(conflicts).iter();
            if let Some(task) = earlier.rfind(|task| !scheduler.streams.is_retired(**task)) {
                return Ok(Continue(Awaited::Task(*task)));
            }
            if scheduler.is_held(&arg)? {
                return Ok(Continue(Awaited::Change));
            }
            Ok(Break(match scheduler.stream_for_copy(endpoint, &arg)? {
                Some(stream) => Route::Staged(stream),
                None => Route::InPlace(Hold::admitted(self, scheduler, arg, HoldKind::Transfer)),
            }))
        };
        self.core.until(look).await
    }

    /// Submits the copy of a [`Route::Staged`] between `arg` and `staging`.
    pub(crate) async fn submit_copy(
        &self,
        (endpoint, arg): (Endpoint, Arg),
        stream: usize,
        staging: Arg,
    ) -> Result<Receipt> {
        let args = &if arg.access.writes() { [staging, arg] } else { [arg, staging] };
        let _slot = Slot::acquire(&self.core, stream).await?;
        let prepare = |scheduler: &mut Scheduler| {
            if scheduler.is_held(&arg)? {
                return Ok(Continue(Awaited::Change));
            }
            // More tasks may have come since the route was chosen.
            let stream = match scheduler.plane.streams[stream].lane {
                Lane::Service => scheduler.stream_for_copy(endpoint, &arg)?.unwrap_or(stream),
                _ => stream,
            };
            Ok(Break(Job { stream, op: Op::Copy, args, ..Job::default() }))
        };
        self.core.submit_own(prepare).await
    }
}
