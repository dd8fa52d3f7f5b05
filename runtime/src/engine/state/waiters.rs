//! The futures that wait for something other than one task's outcome or items.

use std::collections::BTreeMap;
use std::task::Waker;

use chipfork_protocol::TaskId;

/// What a future must wait for before it looks again. Whatever wakes the waiting threads wakes it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Awaited {
    /// Only such a change: a failure, a death, the end of a transfer.
    Change,
    /// A task leaves its ring.
    Task(TaskId),
    /// A pool's task with this number is sent or ends.
    PoolTask(u64),
    /// The signal with this index reaches a value.
    Signal(u32, u64),
}

/// One future's entry.
pub(crate) type WaiterKey = (Awaited, u64);

#[derive(Default)]
pub(crate) struct Waiters {
    /// Without a waker from being woken until the next poll.
    entries: BTreeMap<WaiterKey, Option<Waker>>,
    last: u64,
}

impl Waiters {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn new_key(&mut self, awaited: Awaited) -> WaiterKey {
        self.last += 1;
        (awaited, self.last)
    }

    /// Returns the waker that it replaces.
    pub(crate) fn insert(&mut self, key: WaiterKey, waker: Option<Waker>) -> Option<Waker> {
        self.entries.insert(key, waker).flatten()
    }

    pub(crate) fn remove(&mut self, key: WaiterKey) -> Option<Waker> {
        self.entries.remove(&key).flatten()
    }

    pub(crate) fn take_all(&mut self) -> impl Iterator<Item = Waker> {
        self.entries.values_mut().filter_map(Option::take)
    }

    pub(crate) fn take_for(&mut self, awaited: Awaited) -> impl Iterator<Item = Waker> {
        self.entries
            .range_mut((awaited, 0)..=(awaited, u64::MAX))
            .filter_map(|(_, waker)| waker.take())
    }

    /// The wakers of those whose signal `has_reached` their value.
    pub(crate) fn take_for_signals(
        &mut self,
        has_reached: impl Fn(u32, u64) -> bool,
    ) -> impl Iterator<Item = Waker> {
        self.entries.range_mut((Awaited::Signal(0, 0), 0)..).filter_map(move |(key, waker)| {
            waker.take_if(
                |_| matches!(key.0, Awaited::Signal(index, value) if has_reached(index, value)),
            )
        })
    }
}
