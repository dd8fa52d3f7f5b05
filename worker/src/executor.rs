//! The loop behind one stream: take a task, wait for its turn, validate it, run it, say so.

use chipfork_shm::{Completion, INLINE_BYTES, wait_until};

use crate::barrier::Barriers;
use crate::fault::{KillPoint, Site};
use crate::ops::Operations;
use crate::process::Worker;
use crate::protocol::{Command, Lane, Op, Status, StreamPlane};
use crate::validate::{Checked, Validator};
use crate::{Code, Error, Result, codec};

/// Buffers that one large task has grown past this are given back.
const KEPT_BYTES: usize = 1 << 20;

/// A task that has been validated and has started.
pub(crate) struct Running<'a> {
    pub(crate) worker: &'a Worker,
    pub(crate) stream: &'a StreamPlane,
    pub(crate) number: u64,
    pub(crate) command: &'a Command<'a>,
    pub(crate) args: &'a [Checked],
    pub(crate) barriers: Barriers,
}

impl Running<'_> {
    #[inline]
    pub(crate) fn should_stop(&self) -> bool {
        self.stream.claims.is_stopping(self.number) || self.worker.plane.is_closing()
    }

    pub(crate) fn check_stop(&self) -> Result<()> {
        if self.should_stop() {
            Err(Error::new(Code::DeadlineExceeded, "the task was asked to stop"))
        } else {
            Ok(())
        }
    }
}

pub(crate) struct Executor<'a> {
    worker: &'a Worker,
    stream: &'a StreamPlane,
    operations: Operations,
    validator: Validator,
    reply: Vec<u8>,
}

impl<'a> Executor<'a> {
    pub(crate) fn new(worker: &'a Worker, stream: usize, operations: Operations) -> Self {
        Self {
            worker,
            stream: &worker.plane.streams[stream],
            operations,
            validator: Validator::default(),
            reply: Vec::new(),
        }
    }

    /// Runs the stream's tasks until the runtime closes.
    pub(crate) fn run(mut self) {
        let (plane, stream) = (&self.worker.plane, self.stream);
        let mut words = Vec::new();
        for number in stream.first_task().. {
            wait_until(stream.ring_bell(), number, None, || {
                stream.ring.occupant(number) == number || plane.is_closing()
            });
            let Some(body) = stream.ring.body(number).filter(|_| !plane.is_closing()) else {
                return;
            };
            self.reply.clear();
            let fetched = Command::fetch(body, &self.worker.arena, &mut words);
            let status =
                match fetched.and_then(|()| self.execute(number, &Command::decode(&words)?)) {
                    Ok(status) => status,
                    Err(error) => self.reply_with(&error, Status::Failed),
                };
            self.finish(number, status);
            if words.capacity() * 8 + self.reply.capacity() > KEPT_BYTES {
                (words, self.reply) = (Vec::new(), Vec::new());
            }
        }
    }

    #[inline]
    fn execute(&mut self, number: u64, command: &Command<'_>) -> Result<Status> {
        let (worker, stream) = (self.worker, self.stream);
        self.reach(&KillPoint::TaskReceived);
        if !(self.await_turn(number, command)? && stream.claims.start(number)) {
            return Ok(Status::Skipped);
        }
        let args = self.validator.validate(worker, command)?;
        if stream.lane != Lane::Service {
            worker.faults.pass(Site::Dispatch)?;
            worker.faults.reach(&KillPoint::BeforeDispatch);
        }
        let task = Running { worker, stream, number, command, args, barriers: Barriers::default() };
        let result = self.operations.dispatch(&task, &mut self.reply);
        let (stopped, broken_barrier) = (task.should_stop(), task.barriers.take_error());
        self.reach(&KillPoint::AfterDispatch);
        match broken_barrier {
            _ if stopped => {
                self.reply.clear();
                Ok(Status::Stopped)
            }
            Some(error) if error.code() == Code::UpstreamFailed => {
                Ok(self.reply_with(&error, Status::Aborted))
            }
            Some(error) => Err(error),
            None => result.map(|()| Status::Done),
        }
    }

    /// Waits for the tasks and the signal that this task follows. Returns whether it should run.
    #[inline]
    fn await_turn(&self, number: u64, command: &Command<'_>) -> Result<bool> {
        let plane = &self.worker.plane;
        let called_off = || self.stream.claims.is_withdrawn(number) || plane.is_closing();
        for wait in command.waits() {
            let stream =
                plane.streams.get(wait.task.stream()).ok_or_else(|| Error::malformed("wait"))?;
            let (timeline, awaited) = (&stream.timeline, wait.task.number());
            wait_until(timeline.bell(), awaited, None, || {
                timeline.reached(awaited) || called_off()
            });
            match timeline.completion(awaited) {
                Completion::Pending => return Ok(false),
                Completion::Finished(status) if wait.for_data && status != Status::Done as u8 => {
                    return Ok(false);
                }
                // Before the application reuses a failed task's cell, it withdraws the readers.
                Completion::Finished(_) | Completion::Overwritten => {}
            }
        }
        if command.op == Op::WaitValue {
            let signal = plane.signal(command.operand).ok_or_else(|| Error::malformed("signal"))?;
            let (value, mut reached) = (command.signal_value()?, false);
            wait_until(signal.bell, value, None, || {
                reached |= signal.get() >= value;
                reached || called_off()
            });
            return Ok(reached);
        }
        Ok(true)
    }

    #[cold]
    fn reply_with(&mut self, error: &Error, status: Status) -> Status {
        self.reply =
            codec::encode(error).or_else(|too_long| codec::encode(&too_long)).unwrap_or_default();
        status
    }

    #[inline]
    fn finish(&self, number: u64, status: Status) {
        if self.reply.len() > INLINE_BYTES {
            self.send_long_reply();
        }
        let watched = self.stream.timeline.finish(number, status as u8, &self.reply);
        // The application must hear of a failure even if nobody waits, to withdraw what depends on it.
        if watched || !matches!(status, Status::Done | Status::Skipped) {
            self.worker.notifier.notify();
        }
    }

    fn send_long_reply(&self) {
        let (pipe, plane) = (&self.stream.replies, &self.worker.plane);
        let mut rest = pipe.write(&self.reply);
        self.reach(&KillPoint::MidReply);
        while !rest.is_empty() && !plane.is_closing() {
            self.worker.notifier.notify();
            wait_until(self.stream.ring_bell(), u64::MAX, None, || {
                pipe.has_room() || plane.is_closing()
            });
            rest = pipe.write(rest);
        }
    }

    /// Kill points are about the application's tasks, not the runtime's own.
    #[inline]
    fn reach(&self, point: &KillPoint) {
        if self.stream.lane != Lane::Service {
            self.worker.faults.reach(point);
        }
    }
}
