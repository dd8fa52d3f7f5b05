//! Calls about one worker: waiting for it, its bindings, and requests on its service stream.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Instant;

use chipfork_protocol::{
    Arg, ChipInfo, Endpoint, Lane, Op, Result, Service, WorkerRow, WorkerStatus, codec,
};
use serde::de::DeserializeOwned;

use super::receipt::Receipt;
use crate::engine::core::{Core, WaitMode};
use crate::engine::job::Job;
use crate::engine::reply::Reply;
use crate::engine::scheduler::Scheduler;
use crate::engine::state::Awaited;
use crate::engine::time::{has_passed, timed_out};
use crate::interrupt;

impl Scheduler {
    /// Sends a worker what it has yet to hear, as far as its service stream has room.
    pub(super) fn look_at_requests(&mut self, worker: usize) -> ControlFlow<(), Awaited> {
        self.send_service_requests_to(worker)
            .map_or(Break(()), |task| Continue(Awaited::Task(task)))
    }
}

impl Core {
    /// Waits until a worker, or its replacement, takes tasks.
    pub(crate) fn await_ready(
        &self,
        worker: usize,
        deadline: Option<Instant>,
    ) -> Result<WorkerRow> {
        let mut locked = self.lock()?;
        loop {
            locked.check_open()?;
            locked.check_alive(worker)?;
            if locked.takes_tasks(worker) {
                return Ok(self.plane.worker(worker));
            }
            if has_passed(deadline) {
                return Err(timed_out(format_args!(
                    "{} to start",
                    self.plane.layout.worker_id(worker)
                )));
            }
            locked = locked.wait(None, deadline, WaitMode::Eager)?;
        }
    }

    /// As [`Self::await_ready`], for a future.
    pub(crate) async fn until_ready(&self, worker: usize) -> Result<()> {
        self.until(|scheduler| {
            scheduler.check_open()?;
            scheduler.check_alive(worker)?;
            Ok(if scheduler.takes_tasks(worker) { Break(()) } else { Continue(Awaited::Change) })
        })
        .await
    }

    /// Has `workers` killed together and replaced, and waits until their tasks have ended.
    pub(crate) fn restart(&self, workers: &[usize], as_group: bool) -> Result<()> {
        let mut locked = self.lock()?;
        locked.check_open()?;
        workers.iter().try_for_each(|worker| locked.check_alive(*worker))?;
        let id = locked.begin_restart(workers, as_group, None);
        locked.order_restart(id, "the application asked for a restart".into());
        while locked.restarts.get(id).is_some() {
            locked = locked.wait(None, None, WaitMode::Eager)?;
            locked.check_open()?;
        }
        // One may have died for good before the order arrived.
        workers.iter().try_for_each(|worker| locked.check_alive(*worker))
    }

    pub(crate) fn chip_info(&self, worker: usize) -> ChipInfo {
        self.lock()
            .ok()
            .and_then(|locked| locked.workers[worker].chip().cloned())
            .unwrap_or_default()
    }

    /// The least busy host worker; one that is starting only if no other is ready.
    pub(crate) fn idlest_host(&self) -> Result<Option<usize>> {
        let mut locked = self.lock()?;
        let load = |host| {
            let stream = self.plane.layout.stream(host, Lane::MAIN);
            locked.retire(stream);
            let (status, streams) = (self.plane.worker(host).status, &locked.streams);
            let unavailable = (status == WorkerStatus::Gone, status != WorkerStatus::Ready);
            (unavailable, streams.backlog(stream), streams.last(stream).number(), host)
        };
        Ok((0..self.plane.layout.hosts).map(load).min().map(|(.., host)| host))
    }

    /// Has a worker serve `request`, after it has heard of all frees so far.
    pub(crate) fn serve<R: DeserializeOwned>(
        self: &Arc<Self>,
        worker: usize,
        request: &Service,
    ) -> Result<R> {
        self.await_ready(worker, None)?;
        let mut locked = self.lock()?;
        locked.reclaim();
        // A finished task that nobody waits for may hold offers.
        locked.retire(self.plane.layout.stream(worker, Lane::MAIN));
        let stream = locked.service_stream(worker);
        while let Some(task) = locked.send_service_requests_to(worker) {
            locked = locked.wait(Some(task), None, WaitMode::Eager)?;
        }
        drop(locked);
        let job =
            Job { stream, op: Op::Service, payload: &codec::encode(request)?, ..Job::default() };
        let (mut receipt, mut reply) = (self.submit(&job, None)?, Reply::default());
        // The application must learn of all memory that the worker makes.
        interrupt::suspended(|| receipt.take(&mut reply))?;
        codec::decode(&reply.bytes())
    }

    /// Submits `request` as [`Self::serve`] does. It is served even if the receipt is dropped.
    pub(crate) async fn request(
        self: &Arc<Self>,
        worker: usize,
        request: &Service,
    ) -> Result<Receipt> {
        let (stream, payload) =
            (self.plane.layout.stream(worker, Lane::Service), &codec::encode(request)?);
        self.submit_own(|scheduler| {
            scheduler.reclaim();
            scheduler.retire(self.plane.layout.stream(worker, Lane::MAIN));
            let job = Job { stream, op: Op::Service, payload, ..Job::default() };
            Ok(scheduler.look_at_requests(worker).map_break(|()| job))
        })
        .await
    }

    /// Binds `arg` as `name`, in place of whatever was.
    pub(crate) fn bind(&self, worker: usize, incarnation: u32, name: &str, arg: Arg) -> Result<()> {
        let mut locked = self.lock()?;
        locked.check_open()?;
        locked.check_incarnation(worker, incarnation)?;
        locked.buffers.check(Endpoint::Worker(self.plane.layout.worker_id(worker)), &arg)?;
        locked.dirty_bindings(worker);
        let replaced = locked.workers[worker].bindings.bind(name, arg)?;
        locked.buffers.bind(arg.buffer.slot);
        replaced.into_iter().for_each(|arg| locked.drop_reference(arg.buffer.slot));
        Ok(())
    }

    /// Returns whether anything was bound as `name`.
    pub(crate) fn unbind(&self, worker: usize, incarnation: u32, name: &str) -> Result<bool> {
        let mut locked = self.lock()?;
        locked.check_incarnation(worker, incarnation)?;
        locked.dirty_bindings(worker);
        let unbound = locked.workers[worker].bindings.unbind(name);
        Ok(unbound.inspect(|arg| locked.drop_reference(arg.buffer.slot)).is_some())
    }
}
