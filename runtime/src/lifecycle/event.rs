//! Hearing of deaths and replacements.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError};

use crate::engine::Core;
use crate::{Code, Error, Result, WorkerId};

/// Something that happened to a worker, busy or idle.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A worker has died. Its tasks have failed by now, and new ones wait for its replacement.
    #[non_exhaustive]
    Died {
        /// Its place.
        worker: WorkerId,
        /// How many workers held that place before it.
        incarnation: u32,
        /// The process that it was.
        pid: u32,
        /// How it died.
        error: Error,
        /// Whether a replacement is on its way.
        will_be_replaced: bool,
    },
    /// A replacement has run its init hook, and takes tasks.
    #[non_exhaustive]
    Replaced {
        /// Its place.
        worker: WorkerId,
        /// How many workers held that place before it.
        incarnation: u32,
        /// Its process.
        pid: u32,
    },
}

/// A subscription, from [`Runtime::events`](crate::Runtime::events). As an iterator it waits for
/// each event, and ends with the runtime.
#[derive(Debug)]
pub struct Events {
    pub(crate) core: Arc<Core>,
    pub(crate) receiver: Receiver<Event>,
}

impl Events {
    /// The next event.
    ///
    /// # Errors
    /// `DEADLINE_EXCEEDED` if none comes within `timeout`; `CLOSED` if none ever will.
    pub fn next_timeout(&self, timeout: Duration) -> Result<Event> {
        self.core.check_process()?;
        self.receiver.recv_timeout(timeout).map_err(|cause| match cause {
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
