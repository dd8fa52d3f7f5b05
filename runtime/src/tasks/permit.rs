//! Room for one task, for async code.

use std::ops::Deref;

use crate::engine::Slots;

/// Room for one task on a [`Stream`](crate::Stream), [`Group`](crate::Group) or
/// [`Graph`](crate::Graph), from its `ready`. It dereferences to that handle.
///
/// No other permit gets this room until it is dropped, so drop it once the task is submitted. A
/// submit without a permit can still take the room.
#[derive(Debug)]
pub struct Permit<'a, T> {
    handle: &'a T,
    _slots: Slots<'a>,
}

impl<'a, T> Permit<'a, T> {
    pub(super) fn new(handle: &'a T, slots: Slots<'a>) -> Self {
        Self { handle, _slots: slots }
    }
}

impl<T> Deref for Permit<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.handle
    }
}
