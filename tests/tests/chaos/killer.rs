//! A thread that kills a runtime's workers: busy, idle or still starting.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use chipfork::Runtime;
use chipfork_tests::eventually;
use fastrand::Rng;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::census::{children, parent_of, workers};

/// More victims than can still be dying, and far fewer than it takes for a pid to come round again.
const REMEMBERED: usize = 16;

pub struct Killer {
    orders: SyncSender<()>,
    kills: Arc<AtomicU64>,
    thread: JoinHandle<VecDeque<u32>>,
}

impl Killer {
    pub fn start(runtime: &Runtime, mut random: Rng) -> Self {
        let supervisor = runtime.supervisor_pid().unwrap();
        let ((orders, ordered), kills) = (sync_channel(2), Arc::new(AtomicU64::new(0)));
        let count = kills.clone();
        let thread = std::thread::spawn(move || {
            let mut victims = VecDeque::new();
            for () in ordered {
                let mut living = children(supervisor);
                living.retain(|pid| !victims.contains(pid));
                std::thread::sleep(Duration::from_micros(random.u64(..500)));
                if let Some(victim) = random.choice(living).filter(|pid| kill(*pid, supervisor)) {
                    victims.push_front(victim);
                    victims.truncate(REMEMBERED);
                    count.fetch_add(1, Ordering::Relaxed);
                }
            }
            victims
        });
        Self { orders, kills, thread }
    }

    /// Has a worker killed soon. Orders keep pace with the work, however busy the machine is.
    pub fn order(&self) {
        self.orders.send(()).unwrap();
    }

    pub fn kills(&self) -> u64 {
        self.kills.load(Ordering::Relaxed)
    }

    /// Waits until every victim is replaced, and returns their number.
    pub fn finish(self, runtime: &Runtime) -> u64 {
        drop(self.orders);
        let victims = self.thread.join().unwrap();
        eventually("every victim is replaced", || {
            workers(runtime).all(|worker| !victims.contains(&worker.pid().unwrap()))
        });
        self.kills.load(Ordering::Relaxed)
    }
}

/// The supervisor may have reaped `pid` by now, so it is pinned before its parent is checked.
fn kill(pid: u32, supervisor: u32) -> bool {
    pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()).is_ok_and(|process| {
        parent_of(pid) == Some(supervisor) && pidfd_send_signal(process, Signal::KILL).is_ok()
    })
}
