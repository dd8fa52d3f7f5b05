//! The barrier of a group task. It ends when every rank has arrived, or one never will.

use std::cell::Cell;

use chipfork_shm::{Completion, wait_until};

use crate::executor::Running;
use crate::fault::KillPoint;
use crate::protocol::Status;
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

    pub(crate) fn enter(&self, task: &Running<'_>) -> Result<()> {
        let result = self.broken.take().map_or_else(|| self.meet(task), Err);
        self.broken.set(result.clone().err());
        result
    }

    fn meet(&self, task: &Running<'_>) -> Result<()> {
        task.worker.faults.reach(&KillPoint::Barrier);
        let count = self.entered.get() + 1;
        self.entered.set(count);
        task.stream.arrive(task.number, count);
        for (rank, peer) in task.command.group().enumerate() {
            let stream = task
                .worker
                .plane
                .streams
                .get(peer.stream())
                .ok_or_else(|| Error::malformed("rank"))?;
            let number = peer.number();
            let arrived = || stream.barriers_entered(number) >= count;
            let never_will =
                || stream.timeline.reached(number) || stream.claims.is_withdrawn(number);
            wait_until(stream.timeline.bell(), number, None, || {
                arrived() || never_will() || task.should_stop()
            });
            if arrived() {
                continue;
            }
            task.check_stop()?;
            let who = format!("rank {rank} ({})", task.worker.plane.worker_of(peer.stream()));
            return Err(match stream.timeline.completion(number) {
                Completion::Finished(status) if status == Status::Done as u8 => Error::new(
                    Code::InvalidProgram,
                    format!(
                        "{who} returned without entering barrier {count}; every rank must enter every barrier"
                    ),
                ),
                _ => {
                    Error::new(Code::UpstreamFailed, format!("{who} failed before barrier {count}"))
                }
            });
        }
        Ok(())
    }
}
