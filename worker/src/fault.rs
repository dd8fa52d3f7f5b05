//! Faults on request, for tests. While none is armed, each hook costs one load.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A step in a worker that can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Site {
    /// Allocating a `DEVICE_MALLOC` buffer, or making or growing a window.
    Allocate,
    /// Mapping a named object or window, on the worker's first use of it.
    Import,
    /// Loading a kernel, on the worker's first use of it.
    Compile,
    /// Dispatching a task that has passed validation.
    Dispatch,
}

/// A moment at which a worker can be killed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum KillPoint {
    /// It has taken a task from its ring, and not yet started it.
    TaskReceived,
    /// It has validated a task, and not yet run it.
    BeforeDispatch,
    /// It has run a task, and not yet said so.
    AfterDispatch,
    /// It has written the first part of a reply that is too long for the timeline.
    MidReply,
    /// It is half-way through importing a buffer, and holds the registry's lock.
    Import,
    /// It has allocated memory, and not yet said so.
    Allocate,
    /// It is about to enter a barrier.
    Barrier,
    /// A kernel has reached the point of this name.
    Named(String),
}

/// A fault that waits for its moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Arming {
    /// Fail once.
    Fail(Site, Error),
    /// Die.
    Kill(KillPoint),
    /// Hold every peer copy in mid-transfer: raise one signal, and wait until the other is not 0.
    GatePeerCopies { entered: u32, open: u32 },
    /// Move at most so many bytes in one system call.
    CapFileCalls(u64),
    /// Forget all of the above.
    Disarm,
}

#[derive(Default)]
pub(crate) struct Faults {
    any: AtomicBool,
    armed: Mutex<Vec<Arming>>,
}

impl Faults {
    pub(crate) fn arm(&self, arming: Arming) {
        let mut armed = self.armed.lock().unwrap_or_else(PoisonError::into_inner);
        match arming {
            Arming::Disarm => armed.clear(),
            arming => armed.push(arming),
        }
        self.any.store(!armed.is_empty(), Ordering::Relaxed);
    }

    #[inline]
    fn look<T>(&self, find: impl FnOnce(&mut Vec<Arming>) -> Option<T>) -> Option<T> {
        if !self.any.load(Ordering::Relaxed) {
            return None;
        }
        find(&mut self.armed.lock().unwrap_or_else(PoisonError::into_inner))
    }

    #[inline]
    pub(crate) fn pass(&self, site: Site) -> Result<()> {
        let fault = self.look(|armed| {
            let index = armed
                .iter()
                .position(|arming| matches!(arming, Arming::Fail(other, _) if *other == site))?;
            Some(armed.remove(index))
        });
        if let Some(Arming::Fail(_, error)) = fault { Err(error) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn reach(&self, point: &KillPoint) {
        if self.any.load(Ordering::Relaxed) {
            self.die_if_armed(point);
        }
    }

    #[cold]
    fn die_if_armed(&self, point: &KillPoint) {
        let is_fatal = |arming: &Arming| matches!(arming, Arming::Kill(other) if other == point);
        if self.look(|armed| armed.iter().any(is_fatal).then_some(())).is_some() {
            let _ = rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            );
        }
    }

    pub(crate) fn copy_gate(&self) -> Option<(u32, u32)> {
        self.look(|armed| {
            armed.iter().rev().find_map(|arming| match *arming {
                Arming::GatePeerCopies { entered, open } => Some((entered, open)),
                _ => None,
            })
        })
    }

    pub(crate) fn file_call_cap(&self) -> Option<u64> {
        self.look(|armed| {
            armed.iter().rev().find_map(|arming| match *arming {
                Arming::CapFileCalls(cap) => Some(cap),
                _ => None,
            })
        })
    }
}
