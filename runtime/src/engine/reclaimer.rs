//! Memory that is being freed outside the scheduler's lock, and waiting until it has been.

use std::any::Any;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Values to drop.
#[derive(Default)]
pub(super) struct Garbage {
    values: Vec<Box<dyn Any + Send>>,
    registration: Option<(Arc<Reclaimer>, u64)>,
}

impl Garbage {
    pub(super) fn push(&mut self, value: impl Any + Send) {
        self.values.push(Box::new(value));
    }
}

impl Drop for Garbage {
    fn drop(&mut self) {
        self.values.clear();
        if let Some((reclaimer, number)) = &self.registration {
            let mut state = reclaimer.state();
            state.running.retain(|running| running != number);
            if state.waiters > 0 {
                reclaimer.finished.notify_all();
            }
            if let Some(wake) = state.wake_futures.take() {
                drop(state);
                wake();
            }
        }
    }
}

/// Knows which [`Garbage`] has not been dropped yet.
#[derive(Default)]
pub(super) struct Reclaimer {
    state: Mutex<State>,
    finished: Condvar,
}

#[derive(Default)]
struct State {
    registered: u64,
    /// In rising order.
    running: Vec<u64>,
    waiters: usize,
    wake_futures: Option<Box<dyn FnOnce() + Send>>,
}

impl Reclaimer {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Call it under the scheduler's lock, so that whoever finds a buffer gone can wait for its memory.
    pub(super) fn register(self: &Arc<Self>, garbage: &mut Garbage) {
        let mut state = self.state();
        let number = state.registered;
        state.registered += 1;
        state.running.push(number);
        garbage.registration = Some((self.clone(), number));
    }

    /// How much garbage has been dropped so far.
    pub(super) fn completed(&self) -> u64 {
        let state = self.state();
        state.registered - state.running.len() as u64
    }

    /// How much garbage there has been so far.
    pub(super) fn registered(&self) -> u64 {
        self.state().registered
    }

    /// Whether the first `count` have been dropped. If not, the next drop calls `wake_futures`, which
    /// does the same for every caller.
    pub(super) fn has_freed(
        &self,
        count: u64,
        wake_futures: impl FnOnce() + Send + 'static,
    ) -> bool {
        let mut state = self.state();
        let has_freed = state.running.first().is_none_or(|first| *first >= count);
        if !has_freed {
            state.wake_futures.get_or_insert_with(|| Box::new(wake_futures));
        }
        has_freed
    }

    /// Waits for all garbage so far. Returns false if `deadline` came first.
    pub(super) fn wait(&self, deadline: Option<Instant>) -> bool {
        let mut state = self.state();
        let end = state.registered;
        let timeout = deadline.map_or(Duration::MAX, |at| at.duration_since(Instant::now()));
        state.waiters += 1;
        let is_running = |state: &mut State| state.running.first().is_some_and(|it| *it < end);
        let waited = self.finished.wait_timeout_while(state, timeout, is_running);
        let (mut state, result) = waited.unwrap_or_else(PoisonError::into_inner);
        state.waiters -= 1;
        !result.timed_out()
    }
}
