//! The ring slots that are promised to futures, and the futures that queue for one.

use std::collections::BTreeMap;
use std::task::Waker;

use rustc_hash::FxHashMap;

#[derive(Default)]
struct Queue {
    granted: u64,
    /// By their numbers, which rise. A request that is not here has been granted.
    waiting: BTreeMap<u64, Option<Waker>>,
}

#[derive(Default)]
pub(crate) struct Permits {
    /// By stream.
    queues: FxHashMap<usize, Queue>,
    waiting: usize,
    last: u64,
}

impl Permits {
    #[inline]
    pub(crate) fn has_waiters(&self) -> bool {
        self.waiting > 0
    }

    pub(crate) fn is_awaited(&self, stream: usize) -> bool {
        self.queues.get(&stream).is_some_and(|queue| !queue.waiting.is_empty())
    }

    /// Queues a request, and returns its number.
    pub(crate) fn request(&mut self, stream: usize) -> u64 {
        (self.last, self.waiting) = (self.last + 1, self.waiting + 1);
        self.queues.entry(stream).or_default().waiting.insert(self.last, None);
        self.last
    }

    /// The place for a request's waker, until it is granted.
    pub(crate) fn waker(&mut self, stream: usize, request: u64) -> Option<&mut Option<Waker>> {
        self.queues.get_mut(&stream)?.waiting.get_mut(&request)
    }

    /// Grants the oldest requests, as long as fewer than `free` are granted.
    pub(crate) fn grant(&mut self, stream: usize, free: u64, mut wake: impl FnMut(Waker)) {
        let Some(queue) = self.queues.get_mut(&stream) else { return };
        while queue.granted < free
            && let Some((_, waker)) = queue.waiting.pop_first()
        {
            (queue.granted, self.waiting) = (queue.granted + 1, self.waiting - 1);
            waker.into_iter().for_each(&mut wake);
        }
    }

    /// Ends a request, granted or not. Returns its waker.
    pub(crate) fn release(&mut self, stream: usize, request: u64) -> Option<Waker> {
        let queue = self.queues.get_mut(&stream)?;
        let entry = queue.waiting.remove(&request);
        match entry {
            Some(_) => self.waiting -= 1,
            None => queue.granted -= 1,
        }
        entry.flatten()
    }
}
