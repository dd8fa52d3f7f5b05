//! The application's own access to buffers, ordered with tasks.

use std::time::Instant;

use chipfork_protocol::{
    Access, Arg, BufferId, Code, ElementType, Endpoint, Error, Grant, Result, WorkerId, trace_clock,
};

use super::allocation::Allocation;
use crate::engine::core::{Locked, WaitMode};
use crate::engine::scheduler::Scheduler;
use crate::engine::state::HoldKind;
use crate::engine::time::{has_passed, timed_out};
use crate::engine::tracker::Conflicts;

impl Scheduler {
    pub(super) fn conflicts(&mut self, arg: &Arg) -> Conflicts {
        self.dirty_conflicting(arg);
        let mut conflicts = Conflicts::default();
        self.buffers.at(arg.buffer.slot).find_conflicts(
            arg,
            self.streams.retired(),
            &mut conflicts,
        );
        conflicts.reduce(None);
        self.name_ranks(&mut conflicts, None);
        conflicts
    }

    /// Whether a transfer is in the way of `arg`. A view that is in the way is an error.
    #[inline]
    pub(super) fn is_held(&mut self, arg: &Arg) -> Result<bool> {
        Ok(arg.len > 0 && !self.buffers.at(arg.buffer.slot).holds().admit(arg)?)
    }

    /// Fails if the `conflicts` of `arg` say that it would read what is invalid.
    #[inline]
    pub(super) fn check_valid(&mut self, arg: &Arg, conflicts: &mut Conflicts) -> Result<()> {
        let Some(cause) = conflicts.invalid.take() else { return Ok(()) };
        let (bytes, buffer) = (arg.bytes(), arg.buffer);
        let what = format!(
            "bytes {bytes:?} of {buffer} are invalid, since a task that should have written them failed"
        );
        let error = self.outcomes.show(&cause.upstream(what));
        Err(error.with(|facts| facts.buffer = Some(buffer)))
    }
}

impl Locked<'_> {
    /// Waits for the tasks so far that conflict with `arg`, whose buffer has a handle.
    ///
    /// # Errors
    /// `UPSTREAM_FAILED`, as soon as something that it reads is invalid.
    fn await_conflicts(mut self, arg: &Arg, deadline: Option<Instant>) -> Result<Self> {
        let mut conflicts = self.conflicts(arg);
        let (mut awaited, mut failures) =
            (std::mem::take(&mut conflicts.waits), self.outcomes.failures());
        loop {
            self.check_valid(arg, &mut conflicts)?;
            while awaited.pop_if(|wait| self.streams.is_retired(wait.task)).is_some() {}
            let Some(task) = awaited.last().map(|wait| wait.task) else { return Ok(self) };
            self = self.wait(Some(task), deadline, WaitMode::Eager)?;
            if std::mem::replace(&mut failures, self.outcomes.failures()) != failures {
                conflicts = self.conflicts(arg);
            } else if !self.streams.is_retired(task) && has_passed(deadline) {
                return Err(timed_out(self.describe(task)));
            }
        }
    }

    /// Waits for a worker's tasks so far on a buffer. Returns whether there were any.
    fn await_uses(mut self, buffer: BufferId, worker: usize) -> Result<(Self, bool)> {
        self.dirty_on(buffer.slot, |_| true);
        let mut uses = self.last_uses(buffer.slot);
        uses.retain(|task| {
            self.worker_of(task.stream()) == worker && !self.streams.is_retired(*task)
        });
        let any = !uses.is_empty();
        Ok((self.await_retired(uses, None)?, any))
    }
}

/// While this lives, no task and no other hold conflicts with a range. The holder's own copies, on
/// service streams, are let through.
pub(crate) struct Hold<'a> {
    allocation: &'a Allocation,
    arg: Arg,
    kind: HoldKind,
    /// When a transfer began, for a trace.
    since: Option<u64>,
}

impl<'a> Hold<'a> {
    /// For a range that `endpoint` must reach, once the tasks that conflict with it have ended.
    pub(crate) fn take(
        allocation: &'a Allocation,
        endpoint: Endpoint,
        arg: Arg,
        kind: HoldKind,
    ) -> Result<Self> {
        let mut locked = allocation.core.lock()?;
        locked
            .buffers
            .check(endpoint, &arg)
            .map(drop)
            .inspect_err(|error| locked.trace_refusal(error))?;
        locked = locked.await_pooled_conflicts(&arg, None)?;
        // Later uses wait for a transfer, and the tasks that it waits for may be waiting for those.
        if kind == HoldKind::Transfer {
            locked = locked.await_conflicts(&arg, None)?;
        }
        let (hold, locked) = Self::insert(allocation, locked, arg, kind)?;
        locked.await_conflicts(&arg, None).map(drop).map(|()| hold)
    }

    /// Keeps new conflicting uses away, whatever tasks there are already. Unlock before dropping it.
    fn insert(
        allocation: &'a Allocation,
        mut locked: Locked<'a>,
        arg: Arg,
        kind: HoldKind,
    ) -> Result<(Self, Locked<'a>)> {
        while locked.is_held(&arg)? {
            locked = locked.wait(None, None, WaitMode::Eager)?;
        }
        Ok((Self::admitted(allocation, &mut locked, arg, kind), locked))
    }

    /// As [`Self::insert`], once no other hold is in the way.
    #[inline]
    pub(super) fn admitted(
        allocation: &'a Allocation,
        scheduler: &mut Scheduler,
        arg: Arg,
        kind: HoldKind,
    ) -> Self {
        if arg.len > 0 {
            scheduler.dirty_conflicting(&arg);
            scheduler.buffers.at(arg.buffer.slot).holds().insert(&arg, kind);
        }
        let since = (scheduler.tracer.is_some() && kind == HoldKind::Transfer).then(trace_clock);
        Self { allocation, arg, kind, since }
    }

    /// The first byte.
    pub(crate) fn start(&self) -> *mut u8 {
        (self.allocation.address + self.arg.offset as usize) as *mut u8
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let Ok(mut locked) = self.allocation.core.lock() else { return };
        if let Some((since, tracer)) = self.since.zip(locked.trace()) {
            let verb = if self.arg.access.writes() { "write" } else { "read" };
            tracer.record_thread_slice("copy", &format!("{verb} {}", self.arg.buffer), since);
        }
        if locked.buffers.at(self.arg.buffer.slot).holds().remove(&self.arg, self.kind) {
            locked.effects.wake_waiters();
        }
    }
}

impl Allocation {
    /// Waits for the tasks so far that conflict with `arg`, which `endpoint` must reach.
    pub(crate) fn await_conflicts(
        &self,
        endpoint: Endpoint,
        arg: &Arg,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let mut locked = self.core.lock()?;
        locked.buffers.check(endpoint, arg)?;
        locked = locked.await_pooled_conflicts(arg, deadline)?;
        locked.await_conflicts(arg, deadline)?.buffers.check(endpoint, arg).map(drop)
    }

    /// Changes what chip `peer` may do with this window, once its earlier tasks on it have ended.
    pub(crate) fn set_grant(&self, peer: usize, grant: Option<Grant>) -> Result<()> {
        let (window, worker) =
            (self.id, self.core.plane.layout.worker_number(WorkerId::Chip(peer)));
        let (locked, _) = self.core.lock()?.await_uses(window, worker)?;
        // Another thread may have submitted more meanwhile, and could go on for ever.
        let whole = Arg::new(window, 0, u64::MAX, ElementType::U8, Access::Write);
        let (_hold, mut locked) = Hold::insert(self, locked, whole, HoldKind::Transfer)?;
        let mut is_in_use = true;
        while is_in_use {
            (locked, is_in_use) = locked.await_uses(window, worker)?;
        }
        locked.check_open()?;
        let is_denied = |arg: &Arg| {
            arg.buffer == window
                && (grant.is_none() || arg.access.writes() && grant == Some(Grant::Read))
        };
        if locked.workers[worker].bindings.args().iter().any(is_denied) {
            let message = format!(
                "{window} is bound to the state of chip {peer}, which needs its grant; unbind it first"
            );
            return Err(
                Error::new(Code::BufferBusy, message).with(|facts| facts.buffer = Some(window))
            );
        }
        locked.update_buffer(window, worker, |entry| entry.set_grant(peer, grant));
        Ok(())
    }
}
