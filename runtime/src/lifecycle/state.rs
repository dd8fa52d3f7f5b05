//! Workers' state, and the buffers bound to it.

use std::marker::PhantomData;
use std::sync::Arc;

use crate::engine::Core;
use crate::kernel::StateClaim;
use crate::{Access, Arg, Buffer, Pod, Result};

/// What one incarnation's init hook returned. Pass it for a kernel's `&S` or `&mut S` parameter.
///
/// After that worker's death it gives `STALE_HANDLE`, and its bindings are gone.
pub struct State<S> {
    core: Arc<Core>,
    /// The worker's number.
    worker: usize,
    incarnation: u32,
    state: PhantomData<fn() -> S>,
}

impl<S> State<S> {
    pub(super) fn new(core: Arc<Core>, worker: usize, incarnation: u32) -> Self {
        Self { core, worker, incarnation, state: PhantomData }
    }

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

    /// As [`Self::bind`], for [`Context::bound_mut`](crate::Context::bound_mut): every call also writes it,
    /// so one that fails leaves it invalid. See also [`Self::bind_durable`].
    ///
    /// # Errors
    /// As [`Self::bind`].
    pub fn bind_mut<T: Pod>(&self, name: &str, buffer: &Buffer<T>) -> Result<()> {
        self.bind_arg(name, buffer.arg(Access::ReadWrite))
    }

    /// As [`Self::bind_mut`], for a buffer that stays valid whatever becomes of a call, such as a
    /// cache. Calls are still ordered as its writers. After one has failed, later calls and readers
    /// get the bytes as it left them.
    ///
    /// # Errors
    /// As [`Self::bind`].
    pub fn bind_durable<T: Pod>(&self, name: &str, buffer: &Buffer<T>) -> Result<()> {
        self.bind_arg(name, buffer.arg(Access::ReadWriteDurable))
    }

    /// As [`Self::bind`], in the dynamic form. The buffer must have a handle now.
    ///
    /// # Errors
    /// As [`Self::bind`].
    pub fn bind_arg(&self, name: &str, arg: Arg) -> Result<()> {
        self.core.bind(self.worker, self.incarnation, name, arg)
    }

    /// Ends a binding, for calls submitted from now on. Returns whether there was one.
    ///
    /// # Errors
    /// `STALE_HANDLE` if the state has died.
    pub fn unbind(&self, name: &str) -> Result<bool> {
        self.core.unbind(self.worker, self.incarnation, name)
    }

    pub(crate) fn claim(&self) -> StateClaim {
        StateClaim { token: self.core.token, worker: self.worker, incarnation: self.incarnation }
    }
}

impl<S> Clone for State<S> {
    fn clone(&self) -> Self {
        Self { core: self.core.clone(), ..*self }
    }
}

impl<S> std::fmt::Debug for State<S> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let worker = self.core.plane.layout.worker_id(self.worker);
        write!(formatter, "State({worker}, incarnation {})", self.incarnation)
    }
}
