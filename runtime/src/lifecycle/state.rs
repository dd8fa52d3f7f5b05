//! Workers' state, and the buffers bound to it.

use std::marker::PhantomData;

use crate::kernel::StateClaim;
use crate::{Access, Arg, Buffer, Pod, Result, Worker};

/// What one incarnation's init hook returned. Pass it for a kernel's `&mut S` parameter.
///
/// After that worker's death it gives `STALE_HANDLE`, and its bindings are gone.
pub struct State<S> {
    worker: Worker,
    incarnation: u32,
    state: PhantomData<fn() -> S>,
}

impl Worker {
    /// A handle to its state. While a replacement starts, this waits for it.
    ///
    /// If the hook made no `S`, kernels that take one fail with `TYPE_MISMATCH`. Without a hook, the
    /// state is `()`.
    ///
    /// # Errors
    /// `WORKER_DIED` if it has died and is not replaced.
    pub fn state<S: 'static>(&self) -> Result<State<S>> {
        let incarnation = self.core.lock()?.await_ready(self.number, None)?.incarnation;
        Ok(State { worker: self.clone(), incarnation, state: PhantomData })
    }
}

impl<S> State<S> {
    /// The incarnation whose state this is.
    pub fn incarnation(&self) -> u32 {
        self.incarnation
    }

    /// Binds `buffer` as `name`, for [`Context::bound`](crate::Context::bound), in place of whatever was.
    ///
    /// Until it is unbound it stays alive, keeps its address, and is read by every call on this state.
    ///
    /// # Errors
    /// `STALE_HANDLE` if the state has died; `LIMIT_EXCEEDED` past 4,096 bindings; and as [a
    /// submit](crate::Stream#errors), if the worker may not use the buffer so.
    pub fn bind<T: Pod>(&self, name: &str, buffer: &Buffer<T>) -> Result<()> {
        self.bind_arg(name, buffer.arg(Access::Read))
    }

    /// As [`Self::bind`], for [`Context::bound_mut`](crate::Context::bound_mut): every call also writes it.
    ///
    /// # Errors
    /// As [`Self::bind`].
    pub fn bind_mut<T: Pod>(&self, name: &str, buffer: &Buffer<T>) -> Result<()> {
        self.bind_arg(name, buffer.arg(Access::ReadWrite))
    }

    /// As [`Self::bind`], in the dynamic form. The buffer must have a handle now.
    ///
    /// # Errors
    /// As [`Self::bind`].
    pub fn bind_arg(&self, name: &str, arg: Arg) -> Result<()> {
        self.worker.core.lock()?.bind(self.worker.number, self.incarnation, name, arg)
    }

    /// Ends a binding, for calls submitted from now on. Returns whether there was one.
    ///
    /// # Errors
    /// `STALE_HANDLE` if the state has died.
    pub fn unbind(&self, name: &str) -> Result<bool> {
        self.worker.core.lock()?.unbind(self.worker.number, self.incarnation, name)
    }

    pub(crate) fn claim(&self) -> StateClaim {
        StateClaim {
            token: self.worker.core.token,
            worker: self.worker.number,
            incarnation: self.incarnation,
        }
    }
}

impl<S> Clone for State<S> {
    fn clone(&self) -> Self {
        Self { worker: self.worker.clone(), ..*self }
    }
}

impl<S> std::fmt::Debug for State<S> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "State({}, incarnation {})", self.worker.id(), self.incarnation)
    }
}
