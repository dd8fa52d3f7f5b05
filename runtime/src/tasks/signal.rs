//! Signals: the only way to make a task wait for something that comes after it.

use std::sync::Arc;
use std::time::Duration;

use chipfork_protocol::Poller;
use chipfork_protocol::{Op, SignalCell};

use crate::engine::{Attachment, Core, Job, SignalLease, after, has_passed};
use crate::errors::foreign;
use crate::{Code, Error, Result, Runtime, Stream, Task, interrupt};

/// A 64-bit word that streams and the application write and wait for. It takes no part in
/// inferred order.
#[derive(Clone, Debug)]
pub struct Signal {
    core: Arc<Core>,
    lease: SignalLease,
}

impl Runtime {
    /// A new signal, whose value is 0.
    ///
    /// # Errors
    /// `LIMIT_EXCEEDED` if 16,384 are alive.
    pub fn signal(&self) -> Result<Signal> {
        Ok(Signal { lease: self.core.lease_signal()?, core: self.core.clone() })
    }
}

impl Signal {
    fn cell(&self) -> Result<SignalCell<'_>> {
        self.core.check_process()?;
        Ok(self.core.plane.signal(*self.lease).expect("a leased signal exists"))
    }

    /// Its value now.
    ///
    /// # Errors
    /// `CLOSED` in a forked copy of the application.
    pub fn get(&self) -> Result<u64> {
        Ok(self.cell()?.get())
    }

    /// Writes `value` now, and releases the streams that wait for it or less.
    ///
    /// # Errors
    /// `CLOSED` in a forked copy of the application.
    pub fn set(&self, value: u64) -> Result<()> {
        let cell = self.cell()?;
        cell.set(value);
        if cell.take_watch() {
            self.core.on_signal_set();
        }
        Ok(())
    }

    /// As [`Self::wait_timeout`], for async code and without a timeout.
    ///
    /// # Errors
    /// `CLOSED` or `WORKER_DIED` if the runtime ends first.
    pub async fn ready(&self, value: u64) -> Result<u64> {
        self.core.until_signal(*self.lease, value).await
    }

    /// Waits until its value is `value` or more, and returns that.
    ///
    /// # Errors
    /// `DEADLINE_EXCEEDED` after `timeout`; `CLOSED` or `WORKER_DIED` if the runtime ends first.
    pub fn wait_timeout(&self, value: u64, timeout: Duration) -> Result<u64> {
        self.core.trace_wait("wait for a signal", || self.await_value(value, timeout))
    }

    fn await_value(&self, value: u64, timeout: Duration) -> Result<u64> {
        /// The end of the runtime does not wake a signal's waiters, so they poll for it.
        const POLL_INTERVAL: Duration = Duration::from_millis(50);
        let (cell, deadline, mut seen) = (self.cell()?, after(timeout), 0);
        let mut reached = || {
            seen = cell.get();
            seen >= value
        };
        while !self.core.plane.wait_until(
            Poller::Application,
            (cell.bell, value),
            after(POLL_INTERVAL).into_iter().chain(deadline).min(),
            &mut reached,
        ) {
            if has_passed(deadline) {
                let message = format!(
                    "the signal is {}, and did not reach {value} within {timeout:?}",
                    cell.get()
                );
                return Err(Error::new(Code::DeadlineExceeded, message));
            }
            self.core.check_open()?;
            interrupt::poll()?;
        }
        Ok(seen)
    }

    /// Its index in `core`. Fails if it belongs to another runtime.
    pub(crate) fn index_in(&self, core: &Arc<Core>) -> Result<u32> {
        if Arc::ptr_eq(core, &self.core) { Ok(*self.lease) } else { Err(foreign("signal")) }
    }
}

impl Stream {
    /// Holds this stream until `signal` is `value` or more.
    ///
    /// If the task is cancelled or misses its deadline, the stream goes on without it.
    ///
    /// # Errors
    /// Those of [any submit](crate::Stream#errors).
    pub fn wait_value(&self, signal: &Signal, value: u64) -> Result<Task<()>> {
        self.push_signal(Op::WaitValue, signal, value)
    }

    /// Writes `value` to `signal`, once the stream's earlier tasks have ended, well or not.
    /// It is written even if the worker dies first or the task misses its deadline, so that nobody
    /// waits for ever. Only a cancel or the close keeps it from being written.
    ///
    /// # Errors
    /// Those of [any submit](crate::Stream#errors).
    pub fn write_value(&self, signal: &Signal, value: u64) -> Result<Task<()>> {
        self.push_signal(Op::WriteValue, signal, value)
    }

    fn push_signal(&self, op: Op, signal: &Signal, value: u64) -> Result<Task<()>> {
        let (operand, payload) = (signal.index_in(&self.core)?, &value.to_ne_bytes());
        self.push(Job {
            operand,
            payload,
            attachment: Attachment::Signal(&signal.lease, value),
            ..self.job(op, &[])
        })
    }
}
