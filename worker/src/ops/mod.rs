//! What validated tasks do.

mod collective;
mod copy;
mod file;
mod kernel;
mod launch;
mod service;

use chipfork_backends::Queue;
use chipfork_backends::host::HostQueue;
use chipfork_protocol::{Command, Error, Offer, Op, Result, codec};

pub(crate) use kernel::Kernels;

use crate::running::Running;
use crate::state::Worker;

/// What one stream needs to run tasks.
pub(crate) struct Operations {
    pub(crate) queue: Box<dyn Queue>,
    /// Only a main stream has them.
    kernels: Option<Kernels>,
    programs: launch::ProgramCache,
    /// What the last kernel offered. The executor takes them when it knows how the task ended.
    pub(crate) offers: Vec<Offer>,
    /// Its channel, if it has streamed or will answer later. The executor takes that too.
    pub(crate) channel: Option<std::sync::Arc<crate::channel::Channel>>,
}

impl Operations {
    pub(crate) fn new(worker: &Worker, kernels: Option<Kernels>) -> Result<Self> {
        let queue = match worker.chip() {
            Ok(chip) if kernels.is_some() => chip.device.main_queue()?,
            Ok(chip) => chip.device.side_queue()?,
            Err(_) => Box::new(HostQueue),
        };
        Ok(Self {
            queue,
            kernels,
            programs: launch::ProgramCache::default(),
            offers: Vec::new(),
            channel: None,
        })
    }

    /// Whether dispatching `command` may have to compile or load a program first, which is slow.
    #[inline]
    pub(crate) fn may_load_program(&self, command: &Command<'_>) -> bool {
        command.op == Op::Launch && !self.programs.contains(command.operand)
    }

    /// Does the task's work. Some of it may still be in the queue afterwards, even after an error.
    #[inline]
    pub(crate) fn dispatch(&mut self, task: &Running<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let queue = &mut *self.queue;
        match task.command.op {
            Op::Kernel => match &mut self.kernels {
                Some(kernels) => {
                    kernels.call(task, queue, reply, &mut self.offers, &mut self.channel)
                }
                None => Err(Error::unsupported(
                    "kernels on other streams",
                    "only a main stream runs kernels",
                )),
            },
            Op::Launch => launch::launch(task, queue, &mut self.programs),
            Op::Copy => copy::copy(task, queue),
            Op::Fill => copy::fill(task, queue),
            Op::Inject => copy::inject(task, queue),
            // The executor has waited already, while the task could still be withdrawn.
            Op::WaitValue => Ok(()),
            Op::WriteValue => write_value(task),
            Op::ReadFile | Op::WriteFile => {
                file::transfer(task, queue).and_then(|moved| codec::encode_into(&moved, reply))
            }
            Op::Collective => collective::run(task, queue),
            Op::Service => service::serve(task, reply),
            Op::Replay => Err(Error::malformed("graph")),
        }
    }

    /// Waits for the queue. If that fails, the chip may still be using the buffers, so the worker
    /// must die before any other task gets them.
    #[inline]
    pub(crate) fn finish(&mut self, worker: &Worker) {
        self.queue.finish().unwrap_or_else(|error| worker.abort(&error));
    }
}

fn write_value(task: &Running<'_>) -> Result<()> {
    let signal =
        task.worker.plane.signal(task.command.operand).ok_or_else(|| Error::malformed("signal"))?;
    signal.set(task.command.signal_value()?);
    if signal.take_watch() {
        task.worker.notifier.notify();
    }
    Ok(())
}
