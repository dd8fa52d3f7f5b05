//! The barrier of a group task. It ends when every rank has arrived, or one never will.

use std::cell::Cell;

use chipfork_shm::{Completion, wait_until};

use crate::executor::Running;
use crate::fault::KillPoint;
use crate::protocol::{Status, TaskId};
use crate::{Code, Error, Result};

/// One rank's progress through its task's barriers.
#[derive(Default)]
pub(crate) struct Barriers {
    entered: Cell<u64>,
    broken: Cell<Option<Error>>,
}

impl Barriers {
    /// The first barrier's error, which fails the task even if the kernel ignored it.
    #[inline]
    pub(crate) fn take_error(&self) -> Option<Error> {
        self.broken.take()
    }

    pub(crate) fn is_broken(&self) -> bool {
        let error = self.broken.take();
        self.broken.set(error.clone());
        error.is_some()
    }

    pub(crate) fn enter(&self, task: &Running<'_>) -> Result<()> {
        let result = self.broken.take().map_or_else(|| self.meet(task), Err);
        self.broken.set(result.clone().err());
        result
    }

    fn meet(&self, task: &Running<'_>) -> Result<()> {
        task.worker.faults.reach(&KillPoint::Barrier);
        // Only group tasks may write a slot's arrivals: an earlier one's peers may still read them.
        if task.command.rank.is_none() {
            return Ok(());
        }
        let count = self.entered.get() + 1;
        self.entered.set(count);
        task.stream.arrive(task.number, count);
        let streams = &task.worker.plane.streams;
        if task.command.group().any(|peer| peer.stream() >= streams.len()) {
            return Err(Error::malformed("rank"));
        }
        let arrived =
            |peer: TaskId| streams[peer.stream()].barriers_entered(peer.number()) >= count;
        let never_will = |peer: TaskId| {
            let stream = &streams[peer.stream()];
            (stream.timeline.reached(peer.number()) || stream.claims.is_withdrawn(peer.number()))
                && !arrived(peer)
        };
        for (rank, peer) in task.command.group().enumerate() {
            let mut absent = None;
            // The application rings this bell when any rank fails, so a slow rank hides no other's failure.
            wait_until(streams[peer.stream()].timeline.bell(), peer.number(), None, || {
                arrived(peer) || task.should_stop() || {
                    absent = task
                        .command
                        .group()
                        .enumerate()
                        .skip(rank)
                        .find(|(_, peer)| never_will(*peer));
                    absent.is_some()
                }
            });
            if absent.is_some() || !arrived(peer) {
                task.check_stop()?;
                let (rank, peer) = absent.unwrap_or((rank, peer));
                return Err(absence(task, rank, peer, count));
            }
        }
        Ok(())
    }
}

#[cold]
fn absence(task: &Running<'_>, rank: usize, peer: TaskId, barrier: u64) -> Error {
    let who = format!("rank {rank} ({})", task.worker.plane.worker_of(peer.stream()));
    match task.worker.plane.streams[peer.stream()].timeline.completion(peer.number()) {
        Completion::Finished(status) if status == Status::Done as u8 => Error::new(
            Code::InvalidProgram,
            format!(
                "{who} returned without entering barrier {barrier}; every rank must enter every barrier"
            ),
        ),
        _ => Error::new(Code::UpstreamFailed, format!("{who} failed before barrier {barrier}")),
    }
}
