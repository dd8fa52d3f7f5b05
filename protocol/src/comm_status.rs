//! What a chip's communicator tells its peers, the application and `inspect` about itself.
//!
//! A *session* is one group task, one group step of a graph, or one run of the chips' hooks. Its
//! ranks derive the same random key for it. Words are stored with that key added, so that what an
//! earlier session left never passes for this one's, and nothing has to be cleared.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use chipfork_shm::{Carver, Doorbell, SharedSlice};

/// The size of each chip's staging memory.
pub const STAGING_BYTES: usize = 8 << 20;

const CALL_WORDS: usize = 64;
const VERDICT_WORDS: usize = 512;

const RETURNED: u64 = 1;
const HAS_VERDICT: u64 = 2;

/// The call in which a rank has been waiting for a while.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WaitReport {
    /// The call, in words.
    pub call: String,
    /// The chips that it waits for, one bit each.
    pub missing: u64,
}

impl WaitReport {
    /// In place of a task's number, for the init hook.
    pub const HOOK: u64 = u64::MAX;
    /// The phase in the facts of a call's `UPSTREAM_FAILED`, which tells it from a barrier's.
    pub const PHASE: &str = "communicating";
}

/// A rank that has looked at all that its peers have published, and still cannot go on.
#[derive(Clone, Copy, Debug)]
pub struct Stall {
    /// The ranks that it waits for, one bit each.
    pub awaited: u64,
    /// Whether no other thread of its worker can make a call either.
    pub is_certain: bool,
}

/// One chip's words. Only its worker writes them, but for the bell and the request to report.
#[derive(Clone, Debug)]
pub struct CommStatus {
    bell: SharedSlice<Doorbell>,
    /// The session, how it ended, the hook's state, and the task that is asked to report.
    state: SharedSlice<[AtomicU64; 4]>,
    activity: SharedSlice<AtomicU64>,
    /// The version at which it holds, the awaited ranks, and whether it is certain.
    stall: SharedSlice<[AtomicU64; 3]>,
    /// The task, and the missing chips.
    wait: SharedSlice<[AtomicU64; 2]>,
    call: SharedSlice<AtomicU64>,
    verdict: SharedSlice<AtomicU64>,
}

impl CommStatus {
    /// The most that [`Self::carve`] takes.
    pub(crate) const BYTES: usize = (CALL_WORDS + VERDICT_WORDS) * 8 + 1024;

    pub(crate) fn carve(progress: &mut Carver) -> Self {
        Self {
            bell: progress.new_line().take(1),
            state: progress.new_line().take(1),
            activity: progress.new_line().take(1),
            stall: progress.new_line().take(1),
            wait: progress.take(1),
            call: progress.take(CALL_WORDS),
            verdict: progress.take(VERDICT_WORDS),
        }
    }

    /// Where the chip's calls sleep. A ring with 1 wakes them all; one with 0 only long waits.
    #[inline]
    pub fn bell(&self) -> &Doorbell {
        &self.bell[0]
    }

    /// Gives the chip's staging memory to session `key`. Comes before the first write there.
    pub fn begin(&self, key: u64) {
        self.state[0][0].store(key, Ordering::Relaxed);
        // Pairs with the fence in `is_in`.
        fence(Ordering::Release);
    }

    /// Whether all that the caller has read of the chip's staging memory was session `key`'s.
    #[inline]
    pub fn is_in(&self, key: u64) -> bool {
        fence(Ordering::Acquire);
        self.state[0][0].load(Ordering::Relaxed) == key
    }

    /// Says that the rank will publish nothing more in session `key`.
    pub fn set_returned(&self, key: u64) {
        self.state[0][1].store(key.wrapping_add(RETURNED), Ordering::Release);
    }

    /// Whether it has said so.
    pub fn has_returned(&self, key: u64) -> bool {
        self.state[0][1].load(Ordering::Acquire) == key.wrapping_add(RETURNED)
    }

    /// Says how the ranks of session `key` disagree.
    pub fn set_verdict(&self, key: u64, text: &str) {
        self.state[0][1].store(0, Ordering::Relaxed);
        store_text(&self.verdict, text);
        self.state[0][1].store(key.wrapping_add(HAS_VERDICT), Ordering::Release);
    }

    /// Whether it has said so.
    pub fn has_verdict(&self, key: u64) -> bool {
        self.state[0][1].load(Ordering::Acquire) == key.wrapping_add(HAS_VERDICT)
    }

    /// What it has said.
    pub fn verdict(&self, key: u64) -> Option<String> {
        self.has_verdict(key).then(|| load_text(&self.verdict)).filter(|_| self.has_verdict(key))
    }

    /// Records that the chip's hook of `epoch` has begun, or `is_over`.
    pub fn set_hook(&self, epoch: u32, is_over: bool) {
        let word = (u64::from(epoch) + 1) << 1 | u64::from(is_over);
        self.state[0][2].store(word, Ordering::Release);
    }

    /// What was last recorded, by any incarnation.
    pub fn hook(&self) -> Option<(u32, bool)> {
        let word = self.state[0][2].load(Ordering::Acquire);
        Some(((word >> 1).checked_sub(1)? as u32, word & 1 == 1))
    }

    /// Asks task `number` to report its waits at barriers as the communicator does its own. No task is 0.
    pub fn ask_to_report(&self, number: u64) {
        self.state[0][3].store(number, Ordering::Relaxed);
    }

    /// Whether a peer has asked that of task `number`.
    #[inline]
    pub fn is_asked_to_report(&self, number: u64) -> bool {
        self.state[0][3].load(Ordering::Relaxed) == number
    }

    /// Counts something that the rank has just published, and that may end a wait.
    #[inline]
    pub fn count_activity(&self) {
        self.activity[0].fetch_add(1, Ordering::SeqCst);
    }

    /// That count.
    pub fn activity(&self) -> u64 {
        self.activity[0].load(Ordering::SeqCst)
    }

    /// Publishes a stall. It holds at `version`: the session's key plus all its ranks' activity.
    pub fn set_stall(&self, version: u64, stall: Stall) {
        let [at, awaited, is_certain] = &self.stall[0];
        at.store(0, Ordering::SeqCst);
        awaited.store(stall.awaited, Ordering::SeqCst);
        is_certain.store(stall.is_certain.into(), Ordering::SeqCst);
        at.store(version, Ordering::SeqCst);
    }

    /// Withdraws it.
    pub fn clear_stall(&self) {
        self.stall[0][0].store(0, Ordering::SeqCst);
    }

    /// The rank's stall, if it holds at `version`.
    pub fn stall(&self, version: u64) -> Option<Stall> {
        let read = |index: usize| self.stall[0][index].load(Ordering::SeqCst);
        let stall =
            (read(0) == version).then(|| Stall { awaited: read(1), is_certain: read(2) != 0 });
        stall.filter(|_| read(0) == version)
    }

    /// Says where task `number` waits.
    pub fn set_wait(&self, number: u64, report: &WaitReport) {
        self.clear_wait();
        store_text(&self.call, &report.call);
        self.wait[0][1].store(report.missing, Ordering::Relaxed);
        self.wait[0][0].store(number, Ordering::Release);
    }

    /// Says that nothing waits.
    pub fn clear_wait(&self) {
        self.wait[0][0].store(0, Ordering::Relaxed);
    }

    /// Where task `number` waits. The text may mix two calls if the rank has just moved on.
    pub fn wait(&self, number: u64) -> Option<WaitReport> {
        let [task, missing] = &self.wait[0];
        let is_waiting = || {
            let is_waiting = task.load(Ordering::Relaxed) == number;
            fence(Ordering::Acquire);
            is_waiting
        };
        let read =
            || WaitReport { missing: missing.load(Ordering::Relaxed), call: load_text(&self.call) };
        is_waiting().then(read).filter(|_| is_waiting())
    }
}

/// Stores as much of `text` as fits, ended by a zero byte.
fn store_text(words: &[AtomicU64], text: &str) {
    let mut bytes = text[..text.floor_char_boundary(words.len() * 8 - 1)].bytes();
    fence(Ordering::Release);
    for word in words.iter().take(bytes.len() / 8 + 1) {
        let next = std::array::from_fn(|_| bytes.next().unwrap_or(0));
        word.store(u64::from_ne_bytes(next), Ordering::Relaxed);
    }
}

/// Any worker may have overwritten the words, so control characters are left out.
fn load_text(words: &[AtomicU64]) -> String {
    let bytes = words.iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes());
    let bytes: Vec<u8> = bytes.take_while(|byte| *byte != 0).collect();
    fence(Ordering::Acquire);
    String::from_utf8_lossy(&bytes).replace(char::is_control, "")
}
