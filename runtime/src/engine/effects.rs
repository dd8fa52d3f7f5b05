//! The work that a change calls for, and that must wait until the scheduler is unlocked, because it
//! is slow or runs the application's code.

use std::any::Any;
use std::sync::Arc;
use std::task::Waker;

use super::reclaimer::Garbage;
use super::state::Orders;
use super::trace::TraceOutput;

/// Freeing this much takes long enough to be worth another thread.
const LARGE_BYTES: u64 = 1 << 20;

/// What to do after unlocking, in this order.
#[derive(Default)]
pub(super) struct Actions {
    /// Whether every waiting thread must look again, and the streams on which they may sleep.
    pub(super) waiters: Option<Vec<usize>>,
    pub(super) wakes_monitor: bool,
    pub(super) orders: Option<Arc<Orders>>,
    pub(super) trace: Option<Arc<TraceOutput>>,
    pub(super) garbage: Option<Garbage>,
    /// Large memory that this thread merely found to be unused. Another thread frees it.
    pub(super) large_garbage: Option<Garbage>,
    pub(super) wakers: Vec<Waker>,
}

/// Collects [`Actions`] while the scheduler is locked.
#[derive(Default)]
pub(super) struct Effects {
    /// The only field that an unlock reads while there is nothing to do.
    is_pending: bool,
    actions: Option<Box<Actions>>,
}

impl Effects {
    #[inline]
    pub(super) fn is_pending(&self) -> bool {
        self.is_pending
    }

    /// Has the unlock look for service requests, orders and trace events to send.
    #[inline]
    pub(super) fn flush(&mut self) {
        self.is_pending = true;
    }

    #[cold]
    pub(super) fn actions(&mut self) -> &mut Actions {
        self.is_pending = true;
        self.actions.get_or_insert_default()
    }

    /// Has every waiter look again, in this process and in the workers.
    pub(super) fn wake_waiters(&mut self) {
        self.actions().waiters.get_or_insert_default();
    }

    pub(super) fn wakes_waiters(&self) -> bool {
        self.actions.as_ref().is_some_and(|actions| actions.waiters.is_some())
    }

    pub(super) fn wake_monitor(&mut self) {
        self.actions().wakes_monitor = true;
    }

    /// Even dropping a waker can run the application's code, so none is dropped under the lock.
    pub(super) fn wake(&mut self, waker: Waker) {
        self.actions().wakers.push(waker);
    }

    /// Has this thread drop `memory`.
    pub(super) fn free(&mut self, memory: impl Any + Send) {
        self.actions().garbage.get_or_insert_default().push(memory);
    }

    /// Drops `memory` after unlocking: on another thread, if its `bytes` are many.
    pub(super) fn free_without_blocking(&mut self, memory: impl Any + Send, bytes: u64) {
        let actions = self.actions();
        let garbage =
            if bytes < LARGE_BYTES { &mut actions.garbage } else { &mut actions.large_garbage };
        garbage.get_or_insert_default().push(memory);
    }

    /// Returns whether anything has been asked for since the last call.
    pub(super) fn acknowledge(&mut self) -> bool {
        std::mem::take(&mut self.is_pending)
    }

    pub(super) fn take(&mut self) -> Option<Box<Actions>> {
        self.is_pending = false;
        self.actions.take()
    }
}
