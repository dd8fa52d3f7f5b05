//! Hearing of deaths and replacements.
#![allow(unsafe_code)]

use std::sync::{Mutex, PoisonError};

use chipfork::{Event, Events};

use crate::boundary::{duration, required};
use crate::error::chipfork_error;
use crate::output::{create, describe, release};
use crate::runtime::{chipfork_runtime, runtime_of};
use crate::status::chipfork_status;
use crate::worker_id::chipfork_worker_id;

/// A subscription to a runtime's events, for one thread at a time.
pub struct chipfork_events {
    inner: Events,
    /// The error that the last event lends.
    lent: Mutex<Option<Box<chipfork_error>>>,
}

/// What happened to a worker. Later versions may add kinds.
pub type chipfork_event_kind = u32;

/// It has died. Its tasks have failed by now, but for those that are handed over.
pub const CHIPFORK_EVENT_DIED: chipfork_event_kind = 1;
/// A replacement has run its init hook, and takes tasks.
pub const CHIPFORK_EVENT_REPLACED: chipfork_event_kind = 2;

/// Something that happened to a worker, busy or idle.
#[repr(C)]
pub struct chipfork_event {
    /// `sizeof(chipfork_event)`.
    pub size: usize,
    /// What happened.
    pub kind: chipfork_event_kind,
    /// To whom.
    pub worker: chipfork_worker_id,
    /// How many workers held that place before it.
    pub incarnation: u32,
    /// Its process.
    pub pid: u32,
    /// After a death, 1 if a replacement is on its way.
    pub will_be_replaced: u32,
    /// How it died, or NULL. It lives until the subscription's next event or its release.
    pub error: *const chipfork_error,
}

/// Subscribes to deaths and replacements from now on.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_events_create(
    runtime: Option<&chipfork_runtime>,
    events: Option<&mut *mut chipfork_events>,
) -> chipfork_status {
    create(events, "events", || {
        Ok(chipfork_events { inner: runtime_of(runtime)?.events()?, lent: Mutex::default() })
    })
}

/// Waits for the next event. Gives `DEADLINE_EXCEEDED` after the timeout, and
/// `CLOSED` if none will ever come.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_events_next(
    events: Option<&chipfork_events>,
    timeout_ns: u64,
    event: *mut chipfork_event,
) -> chipfork_status {
    let compute = || {
        let events = required(events, "events")?;
        let (kind, worker, incarnation, pid, will_be_replaced, error) = loop {
            match events.inner.next_timeout(duration(timeout_ns))? {
                Event::Died { worker, incarnation, pid, error, will_be_replaced, .. } => {
                    break (
                        CHIPFORK_EVENT_DIED,
                        worker,
                        incarnation,
                        pid,
                        will_be_replaced,
                        Some(error),
                    );
                }
                Event::Replaced { worker, incarnation, pid, .. } => {
                    break (CHIPFORK_EVENT_REPLACED, worker, incarnation, pid, false, None);
                }
                _ => {}
            }
        };
        let mut lent = events.lent.lock().unwrap_or_else(PoisonError::into_inner);
        *lent = error.as_ref().map(chipfork_error::new);
        Ok(chipfork_event {
            size: size_of::<chipfork_event>(),
            kind,
            worker: worker.into(),
            incarnation,
            pid,
            will_be_replaced: will_be_replaced.into(),
            error: lent.as_deref().map_or(std::ptr::null(), std::ptr::from_ref),
        })
    };
    // SAFETY: the API's contract.
    unsafe { describe(event, "event", compute) }
}

/// Ends the subscription.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_events_release(events: Option<Box<chipfork_events>>) -> chipfork_status {
    release(events, "events")
}
