//! Awaiting room in rings.

use std::future::poll_fn;
use std::ops::ControlFlow::{Break, Continue};
use std::task::{Poll, Waker};

use chipfork_protocol::Result;
use smallvec::SmallVec;

use super::until::Look;
use crate::engine::core::Core;
use crate::engine::graph::Plan;
use crate::engine::scheduler::Scheduler;
use crate::engine::state::Awaited;
use crate::engine::submit::Obstacle;

/// A request for one slot of a ring. Once it is granted, no other request gets that slot while this lives.
#[derive(Debug)]
pub(crate) struct Slot<'a> {
    core: &'a Core,
    stream: usize,
    request: u64,
}

/// One for each stream of a task.
pub(crate) type Slots<'a> = SmallVec<[Slot<'a>; 2]>;

impl<'a> Slot<'a> {
    /// Requests are granted in their order.
    pub(super) async fn acquire(core: &'a Core, stream: usize) -> Result<Self> {
        let request = core.lock()?.permits.request(stream);
        let slot = Self { core, stream, request };
        poll_fn(|context| slot.poll(context.waker())).await?;
        Ok(slot)
    }

    fn poll(&self, waker: &Waker) -> Poll<Result<()>> {
        // Made before the lock is taken and dropped after it: both run the executor's code.
        let mut waker = Some(waker.clone());
        let mut locked = self.core.lock()?;
        locked.retire(self.stream);
        locked.grant_permits(self.stream);
        let Some(place) = locked.permits.waker(self.stream, self.request) else {
            return Poll::Ready(Ok(()));
        };
        std::mem::swap(place, &mut waker);
        if let Some(first) =
            locked.streams.head(self.stream).filter(|_| !locked.channels.is_empty())
        {
            locked.release_held_back(first, false);
        }
        Poll::Pending
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let Ok(mut locked) = self.core.lock() else { return };
        let waker = locked.permits.release(self.stream, self.request);
        locked.grant_permits(self.stream);
        drop(locked);
        drop(waker);
    }
}

impl Core {
    /// Until a task on all of `streams`, which differ, could be submitted at once.
    pub(crate) async fn until_room(
        &self,
        streams: &mut [usize],
        is_group: bool,
    ) -> Result<Slots<'_>> {
        // In one order for all, so that no two groups each hold a slot that the other waits for.
        streams.sort_unstable();
        let mut slots = Slots::new();
        for &stream in &*streams {
            slots.push(Slot::acquire(self, stream).await?);
        }
        self.until(|scheduler| scheduler.look_for_room(streams, is_group)).await?;
        Ok(slots)
    }

    /// As [`Self::until_room`], for a graph's launch.
    pub(crate) async fn until_room_for(&self, plan: &Plan) -> Result<Slots<'_>> {
        let mut streams: SmallVec<[_; 4]> = plan.parts.iter().map(|part| part.stream).collect();
        self.until_room(&mut streams, true).await
    }
}

impl Scheduler {
    /// A submit without a permit may have taken a slot that was promised.
    fn look_for_room(&mut self, streams: &[usize], is_group: bool) -> Look<()> {
        self.check_open()?;
        streams.iter().try_for_each(|stream| self.check_alive(self.worker_of(*stream)))?;
        for &stream in streams {
            if !self.takes_tasks(self.worker_of(stream)) {
                return Ok(Continue(Awaited::Change));
            }
            while let Some(Obstacle::Full(task) | Obstacle::Task(task)) =
                self.find_room(stream, is_group)
            {
                if let Continue(awaited) = self.look_at(task) {
                    return Ok(Continue(awaited));
                }
            }
        }
        Ok(Break(()))
    }
}
