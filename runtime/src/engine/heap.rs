//! Freeing the heap's blocks that nobody will read, and giving unused pages back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chipfork_protocol::{TaskId, heap_tag};
use chipfork_shm::heap::{Heap, Message};

use super::reply::Reply;
use super::scheduler::Scheduler;
use super::time::{after, has_passed};

/// A free block keeps its pages for one or two of these.
const TIDYING_INTERVAL: Duration = Duration::from_secs(1);

/// Does slow work on a heap when it is dropped, which is after the unlock.
struct Deferred(Arc<Heap>, fn(&Heap));

impl Drop for Deferred {
    fn drop(&mut self) {
        self.1(&self.0);
    }
}

impl Scheduler {
    /// Frees the blocks that `task` has made for its reply, or else for its items, and nobody holds.
    #[cold]
    pub(super) fn discard_blocks(&self, task: TaskId, of_items: bool) {
        self.heap.iter().for_each(|heap| heap.discard(heap_tag(task, of_items)));
    }

    /// Frees the blocks of one item.
    pub(super) fn discard_item(&mut self, item: &Reply) {
        if self.heap.is_some() && item.attached_bytes().is_some() {
            let parcel = Message::decode(&item.bytes()).map(|message| message.hold());
            self.effects.free(parcel);
        }
    }

    /// Has the heap tidied if that is due. Returns when to call this again.
    pub(super) fn tidy_heap(&mut self) -> Option<Instant> {
        let heap = self.heap.as_ref().filter(|heap| heap.needs_tidying())?;
        if has_passed(self.heap_tidying) && heap.take_needs_tidying() {
            self.effects.free_without_blocking(Deferred(heap.clone(), Heap::tidy), u64::MAX);
            self.heap_tidying = None;
        } else if self.heap_tidying.is_none() {
            self.heap_tidying = after(TIDYING_INTERVAL);
        }
        self.heap_tidying
    }

    pub(super) fn close_heap(&mut self) {
        if let Some(heap) = self.heap.clone() {
            self.effects.free(Deferred(heap, Heap::close));
        }
    }
}
