//! Calls that wait for no task: kernels, signals, events and accounts.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use chipfork_protocol::{BufferEntry, BufferId, KernelSource, Result};
use crossbeam::channel::TryRecvError;

use super::pool::Pool;
use crate::engine::core::Core;
use crate::engine::memory::allocate_block;
use crate::engine::state::{Awaited, Event, SignalLease, Subscription};
use crate::supervisor::Connection;

impl Core {
    pub(crate) fn check_open(&self) -> Result<()> {
        self.lock()?.check_open()
    }

    /// The way to the supervisor, while the runtime is open.
    pub(crate) fn connection(&self) -> Result<Arc<Connection>> {
        let mut locked = self.lock()?;
        locked.check_open()?;
        Ok(locked.supervisor.orders().expect("connected while open").connection().clone())
    }

    /// The kernel's number in the table.
    pub(crate) fn register_kernel(&self, source: KernelSource, name: &str) -> Result<u32> {
        let mut locked = self.lock()?;
        locked.check_open()?;
        locked.kernels.register(source, name)
    }

    pub(crate) fn register_program(&self, encoded: Vec<u8>, name: &str) -> Result<u32> {
        self.check_open()?;
        if let Some(index) = self.relock().kernels.find_program(&encoded) {
            return Ok(index);
        }
        let mut words = vec![0u64; encoded.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..encoded.len()].copy_from_slice(&encoded);
        let bytes = size_of_val(&words[..]) as u64;
        let mut block = self.allocate(Pool::Arena, None, || allocate_block(&self.arena, bytes))?;
        block.write_words(&words);
        self.relock().kernels.register_program(encoded, block, name)
    }

    /// A signal whose value is 0.
    pub(crate) fn lease_signal(&self) -> Result<SignalLease> {
        let mut locked = self.lock()?;
        locked.check_open()?;
        let lease = locked.signals.lease().or_else(|_| {
            locked.retire_all();
            locked.signals.lease()
        })?;
        self.plane.signal(*lease).inspect(|signal| signal.set(0));
        Ok(lease)
    }

    /// Until a leased signal is `value` or more. Returns what it is then.
    pub(crate) async fn until_signal(&self, index: u32, value: u64) -> Result<u64> {
        self.until(|scheduler| match self.plane.signal(index).map_or(0, |signal| signal.get()) {
            seen if seen >= value => Ok(Break(seen)),
            _ => scheduler.check_open().map(|()| Continue(Awaited::Signal(index, value))),
        })
        .await
    }

    /// The application has set a signal that a future waits for.
    pub(crate) fn on_signal_set(&self) {
        self.relock().wake_futures_of_signals();
    }

    /// A subscriber's next event, unless none will ever come.
    pub(crate) async fn next_event(&self, subscription: &Subscription) -> Option<Event> {
        // Events are sent under the lock, and each comes with a change.
        let look = || match subscription.receiver.try_recv() {
            Err(TryRecvError::Empty) => Continue(Awaited::Change),
            received => Break(received.ok()),
        };
        self.until(|_| Ok(look())).await.ok()?
    }

    /// Events from now on.
    pub(crate) fn subscribe(&self) -> Result<Subscription> {
        Ok(self.lock()?.subscribers.subscribe())
    }

    /// Every buffer that still has its memory.
    pub(crate) fn live_buffers(&self) -> Result<Vec<(BufferId, BufferEntry)>> {
        let mut locked = self.lock()?;
        locked.reclaim();
        Ok(locked.buffers.entries().map(|(id, entry)| (id, *entry)).collect())
    }

    /// Applies the rules, as a submit would.
    #[cfg(feature = "mpi")]
    pub(crate) fn check_arg(
        &self,
        endpoint: chipfork_protocol::Endpoint,
        arg: &chipfork_protocol::Arg,
    ) -> Result<()> {
        self.lock()?.buffers.check(endpoint, arg).map(drop)
    }

    /// Runs `wait`, and draws the time that it takes in this thread's row of a trace.
    pub(crate) fn trace_wait<T>(&self, name: &str, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        let since = self.lock()?.tracer.is_some().then(chipfork_protocol::trace_clock);
        let outcome = wait();
        if let Some(since) = since {
            self.lock()?
                .trace()
                .into_iter()
                .for_each(|it| it.record_thread_slice("wait", name, since));
        }
        outcome
    }

    #[cfg(feature = "testing")]
    pub(crate) fn panic_in_monitor(&self) -> Result<()> {
        let mut locked = self.lock()?;
        locked.panics_in_monitor = true;
        locked.effects.wake_monitor();
        Ok(())
    }
}
