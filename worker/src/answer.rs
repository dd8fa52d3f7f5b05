//! A task's answer, to be given after its kernel has returned.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;

use chipfork_protocol::{Code, Error, Result, codec};
use serde::Serialize;

use crate::channel::Channel;
use crate::running::MAX_SCRATCH_BYTES;

/// The way to end a task whose kernel has returned, with a `T`: from
/// [`Context::answer_later`](crate::context::Context::answer_later). An `Answer<[u8]>` is for the
/// dynamic form. Any thread of the worker can use it.
///
/// Only the first answer counts. Dropping it without one fails the task with `KERNEL_FAILED`.
#[must_use = "the task fails if it is dropped without an answer"]
pub struct Answer<T: ?Sized> {
    channel: Arc<Channel>,
    value: PhantomData<fn(&T)>,
}

/// Calls `send` with the encoding of `item`.
#[inline]
pub(crate) fn with_encoded<T: Serialize + ?Sized>(
    item: &T,
    send: impl FnOnce(&[u8]) -> Result<()>,
) -> Result<()> {
    thread_local! {
        /// Reused, so that an item costs no allocation.
        static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    }
    let mut bytes = SCRATCH.try_with(Cell::take).unwrap_or_default();
    let result = codec::encode_into(item, &mut bytes).and_then(|()| send(&bytes));
    if bytes.capacity() <= MAX_SCRATCH_BYTES {
        bytes.clear();
        let _ = SCRATCH.try_with(|scratch| scratch.set(bytes));
    }
    result
}

impl<T: Serialize> Answer<T> {
    /// Ends the task with this value or error. After a stop or a deadline it fails either way.
    pub fn send(&self, outcome: Result<T>) {
        let bytes = outcome.and_then(|value| codec::encode(&value));
        self.channel.answer(bytes.as_deref().map_err(Error::clone));
    }
}

impl Answer<[u8]> {
    /// As [`Answer::send`], with the bytes of the reply.
    pub fn send_bytes(&self, outcome: Result<&[u8]>) {
        self.channel.answer(outcome);
    }
}

impl<T: ?Sized> Answer<T> {
    pub(crate) fn new(channel: Arc<Channel>) -> Self {
        Self { channel, value: PhantomData }
    }

    /// As [`Context::emit`](crate::context::Context::emit).
    ///
    /// # Errors
    /// As that; `CANCELLED` also after the answer.
    pub fn emit<I: Serialize + ?Sized>(&self, item: &I) -> Result<()> {
        with_encoded(item, |bytes| self.channel.emit(bytes))
    }

    /// As [`Self::emit`], in the dynamic form.
    ///
    /// # Errors
    /// As [`Self::emit`].
    pub fn emit_bytes(&self, item: &[u8]) -> Result<()> {
        self.channel.emit(item)
    }

    /// As [`Self::emit_bytes`], for an event loop: while the reader is too far behind, it sends nothing
    /// and returns false.
    ///
    /// # Errors
    /// As [`Self::emit`].
    #[doc(hidden)]
    pub fn try_emit_bytes(&self, item: &[u8]) -> Result<bool> {
        self.channel.try_emit(item)
    }

    /// As [`Self::on_stop`], and also when [`Self::try_emit_bytes`] would send an item.
    #[doc(hidden)]
    pub fn on_room(&self, callback: impl FnOnce() + Send + 'static) {
        self.channel.on_room(Box::new(callback));
    }

    /// Whether the task was stopped, has missed its deadline, has failed or has lost its reader, or
    /// the runtime is closing. After a stop or a deadline, answer within the grace, or the worker is killed.
    ///
    /// It is also true once another rank has failed. This rank then keeps its own outcome.
    pub fn should_stop(&self) -> bool {
        self.channel.should_stop() || self.channel.has_peer_failed()
    }

    /// Calls `callback` once the task should stop, other than for the close or another rank's failure;
    /// at once if it should now. It runs on a thread that serves allocations, so it must be brief. The
    /// answer drops it uncalled.
    pub fn on_stop(&self, callback: impl FnOnce() + Send + 'static) {
        self.channel.on_stop(Box::new(callback));
    }
}

impl<T: ?Sized> Drop for Answer<T> {
    fn drop(&mut self) {
        let why = if std::thread::panicking() {
            "the thread that held its late answer panicked"
        } else {
            "its late answer was dropped without being sent"
        };
        self.channel.answer(Err(Error::new(Code::KernelFailed, why)));
    }
}

impl<T: ?Sized> std::fmt::Debug for Answer<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Answer").finish_non_exhaustive()
    }
}
