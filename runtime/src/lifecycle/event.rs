//! A subscription to deaths and replacements.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::RecvTimeoutError;

use crate::engine::{Core, Event, Subscription};
use crate::{Code, Error, Result};

/// A subscription, from [`Runtime::events`](crate::Runtime::events). As an iterator it waits for
/// each event, and ends with the runtime.
#[derive(Debug)]
pub struct Events {
    pub(crate) core: Arc<Core>,
    pub(crate) subscription: Subscription,
}

impl Events {
    /// As [`Iterator::next`], for async code. Dropping the future loses no event.
    pub async fn recv(&self) -> Option<Event> {
        self.core.next_event(&self.subscription).await
    }

    /// The next event.
    ///
    /// # Errors
    /// `DEADLINE_EXCEEDED` if none comes within `timeout`; `CLOSED` if none ever will.
    pub fn next_timeout(&self, timeout: Duration) -> Result<Event> {
        self.core.check_process()?;
        self.subscription.receiver.recv_timeout(timeout).map_err(|cause| match cause {
            RecvTimeoutError::Timeout => {
                Error::new(Code::DeadlineExceeded, format!("no event came within {timeout:?}"))
            }
            RecvTimeoutError::Disconnected => Error::new(Code::Closed, "the runtime has ended"),
        })
    }
}

impl Iterator for Events {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        self.next_timeout(Duration::MAX).ok()
    }
}
