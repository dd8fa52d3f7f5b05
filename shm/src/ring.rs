//! A ring of fixed slots with one writer and one reader. Messages are numbered from 1.
//!
//! The reader never writes here, so it can map the ring read-only. The writer learns that a slot
//! is free again from the reader's [`Timeline`](crate::Timeline).

use crate::sync::{AtomicU64, Ordering, SharedSlice, fence};

/// Slots of `slot_words` words: a message's number, then its body.
#[derive(Clone, Debug)]
pub struct Ring {
    words: SharedSlice<AtomicU64>,
    slot_words: usize,
    mask: u64,
}

impl Ring {
    /// Lays a ring over `words`, which must hold a power of two of slots.
    pub fn new(words: SharedSlice<AtomicU64>, slot_words: usize) -> Self {
        let slots = words.len() / slot_words;
        assert!(slots.is_power_of_two(), "a ring of {slots} slots");
        Self { words, slot_words, mask: slots as u64 - 1 }
    }

    #[inline]
    fn slot(&self, number: u64) -> &[AtomicU64] {
        let start = (number & self.mask) as usize * self.slot_words;
        &self.words[start..start + self.slot_words]
    }

    /// Writes message `number`. The reader must have finished the slot's last message.
    #[inline]
    pub fn publish(&self, number: u64, body: &[u64]) {
        let slot = self.slot(number);
        // Backwards, so that the cache line which the reader polls is taken from it only once.
        for (word, value) in slot[1..=body.len()].iter().zip(body).rev() {
            word.store(*value, Ordering::Relaxed);
        }
        // Release: pairs with the fence in `body`.
        slot[0].store(number, Ordering::Release);
    }

    /// The number of the message that stands where message `number` would.
    #[inline]
    pub fn occupant(&self, number: u64) -> u64 {
        self.slot(number)[0].load(Ordering::Relaxed)
    }

    /// The body of message `number`, once it is published.
    #[inline]
    pub fn body(&self, number: u64) -> Option<&[AtomicU64]> {
        // Only relaxed loads are promised to work on read-only pages; hence the fence.
        (self.occupant(number) == number).then(|| {
            fence(Ordering::Acquire);
            &self.slot(number)[1..]
        })
    }
}
