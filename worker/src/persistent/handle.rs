//! The handle to persistent memory, and the ways to get one.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, RwLockWriteGuard, TryLockError, TryLockResult};

use bytemuck::Pod;
use chipfork_backends::Span;
use chipfork_protocol::{Code, ElementType, Error, Result};

use super::store::{Lease, Mapped, Store};
use crate::context::Context;
use crate::state::WorkerInfo;

/// Memory that outlives its worker, from [`WorkerInfo::persistent`] or [`Context::persistent`].
///
/// Any thread of the worker can use a handle, and the worker's state can hold one. The memory stays
/// in place while a handle lives, even after it is freed. No failure invalidates it.
pub struct Persistent<T> {
    mapped: Arc<Mapped>,
    element: PhantomData<fn() -> T>,
}

impl WorkerInfo {
    /// The worker that this process is, for code that has no [`Context`]. In the application, and
    /// in a worker's fork, there is none.
    pub fn current() -> Option<Self> {
        Store::get().ok().map(|store| store.worker.info)
    }

    /// This worker's persistent memory called `name`: `len` elements, which start as zeros. Whoever
    /// asks again, in this worker or in one that replaces it, gets the same bytes.
    ///
    /// It is a window on a chip that has windows, and otherwise `FORK_SHM`.
    ///
    /// # Errors
    /// `TYPE_MISMATCH` or `INVALID_ARGUMENT` if the name has another type or length;
    /// `OUT_OF_MEMORY` if the chip or the arena has too little; `LIMIT_EXCEEDED` for a name of more
    /// than 512 bytes, past 65,536 names in the runtime, or if no descriptor is free.
    pub fn persistent<T: Pod>(&self, name: &str, len: usize) -> Result<Persistent<T>> {
        Persistent::open(name, ElementType::of::<T>()?, len)
    }

    /// As [`Self::persistent`], for `len` elements of a type that is known only at run time. The
    /// handle shows their bytes.
    ///
    /// # Errors
    /// As [`Self::persistent`].
    pub fn persistent_dynamic(
        &self,
        name: &str,
        element: ElementType,
        len: usize,
    ) -> Result<Persistent<u8>> {
        Persistent::open(name, element, len)
    }

    /// Frees this worker's persistent memory called `name`, and returns whether there was any. The
    /// name is free at once; the memory is given back when its last handle is dropped.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` or `LIMIT_EXCEEDED` for a name that is empty or too long.
    pub fn free_persistent(&self, name: &str) -> Result<bool> {
        Store::get()?.free(name, None)
    }
}

impl Context<'_> {
    /// As [`WorkerInfo::persistent`], for the kernel's worker.
    ///
    /// # Errors
    /// As that function.
    pub fn persistent<T: Pod>(&self, name: &str, len: usize) -> Result<Persistent<T>> {
        self.worker().persistent(name, len)
    }
}

impl<T: Pod> Persistent<T> {
    /// `T` must be `element`, or a byte.
    fn open(name: &str, element: ElementType, len: usize) -> Result<Self> {
        Ok(Self { mapped: Store::get()?.open(name, element, len)?, element: PhantomData })
    }

    /// The name that it was asked for by.
    pub fn name(&self) -> &str {
        &self.mapped.name
    }

    /// Whether this worker or an earlier one has marked it as filled, and not unmarked it since.
    pub fn is_filled(&self) -> bool {
        let Lease { store, row, buffer } = &self.mapped.lease;
        store.worker.plane.persistent.is_filled(*row, *buffer)
    }

    /// Marks it as completely written. On CUDA and HIP it first waits for all of the chip's streams,
    /// and a fault there ends the worker. On another backend, first finish any work on it that you have queued.
    pub fn mark_filled(&self) {
        let worker = self.mapped.lease.store.worker;
        if let Some(chip) = worker.chip.as_ref().filter(|_| worker.fork_guard.is_original()) {
            chip.device.finish_every_stream().unwrap_or_else(|error| worker.abort(&error));
        }
        self.set_filled(true);
    }

    /// Takes that mark away. Call it before an update that a death must not leave half done unnoticed.
    pub fn mark_unfilled(&self) {
        self.set_filled(false);
    }

    fn set_filled(&self, is_filled: bool) {
        let Lease { store, row, buffer } = &self.mapped.lease;
        store.worker.plane.persistent.set_filled(*row, *buffer, is_filled);
    }

    /// Where it lies, for the chip and for the CPU, to hand to a library. It is valid while this
    /// handle lives.
    pub fn span(&self) -> Span {
        self.mapped.span
    }

    /// Its elements, for reading.
    ///
    /// # Errors
    /// `BUFFER_BUSY` while any handle's [`Self::write`] is in use; `NOT_SUPPORTED` if the CPU cannot
    /// address it.
    pub fn read(&self) -> Result<impl Deref<Target = [T]> + '_> {
        let (elements, guard) = (self.elements()?, self.borrow(self.mapped.borrows.try_read())?);
        Ok(Borrowed { elements, _guard: guard })
    }

    /// Its elements, for writing.
    ///
    /// # Errors
    /// `BUFFER_BUSY` while any handle's [`Self::read`] or `write` is in use; `NOT_SUPPORTED` if the
    /// CPU cannot address it.
    pub fn write(&self) -> Result<impl DerefMut<Target = [T]> + '_> {
        let (elements, guard) = (self.elements()?, self.borrow(self.mapped.borrows.try_write())?);
        Ok(Borrowed { elements, _guard: guard })
    }

    /// Frees it, as [`WorkerInfo::free_persistent`] does. If it has been freed already, newer memory
    /// of the same name is left alone.
    ///
    /// # Errors
    /// `CLOSED` in a fork of the worker.
    pub fn free(self) -> Result<()> {
        Store::get()?.free(self.name(), Some(&self.mapped.lease)).map(drop)
    }

    /// They have passed the rules, and are mapped while `self` lives. No task can name them, and
    /// earlier workers are dead, so only this process's handles reach them.
    fn elements(&self) -> Result<*mut [T]> {
        let (span, len) = (self.span(), self.span().len as usize / size_of::<T>());
        Ok(std::ptr::slice_from_raw_parts_mut(span.host_pointer()?.cast(), len))
    }

    fn borrow<G>(&self, tried: TryLockResult<G>) -> Result<G> {
        match tried {
            Ok(guard) => Ok(guard),
            // A kernel's panic is a failure like any other, and does not take the memory away.
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                let message = format!(
                    "persistent memory {:?} is borrowed twice, and once for writing; drop the other slice first",
                    self.name()
                );
                Err(Error::new(Code::BufferBusy, message))
            }
        }
    }
}

impl<T> Clone for Persistent<T> {
    fn clone(&self) -> Self {
        Self { mapped: self.mapped.clone(), element: PhantomData }
    }
}

impl<T> std::fmt::Debug for Persistent<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Persistent({:?}, {} bytes)", self.mapped.name, self.mapped.span.len)
    }
}

/// A slice, and the guard that allows it. A reference here would outlive the guard during a drop.
struct Borrowed<T, G> {
    elements: *mut [T],
    _guard: G,
}

// SAFETY: sharing it gives out only `&[T]`.
unsafe impl<T: Sync, G: Sync> Sync for Borrowed<T, G> {}

impl<T, G> Deref for Borrowed<T, G> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: see `Persistent::elements`; the guard keeps other writers away.
        unsafe { &*self.elements }
    }
}

impl<T> DerefMut for Borrowed<T, RwLockWriteGuard<'_, ()>> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: see `Persistent::elements`; the guard keeps all others away.
        unsafe { &mut *self.elements }
    }
}
