//! Finding out whether another rank's death explains this rank's error.
//!
//! A rank that talks to its peers over sockets sees one close before the application hears of the
//! death. If it reported its error at once, that would count as the group's first cause.

use std::time::{Duration, Instant};

use chipfork_protocol::{Command, Status, TaskId, WorkerStatus};
use chipfork_shm::{Completion, sleep_until, stat_field};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use crate::handle::TaskHandle;

/// No bell is rung when a worker is replaced, so a waiter polls for that.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Whether a peer has died without completing its rank. If one is dying, this first waits until
/// the application knows, or `task` must stop.
#[cold]
pub(crate) fn follows_peer_death(task: TaskHandle<'_>, command: &Command<'_>) -> bool {
    command.group().any(|peer| has_died(task, peer))
}

fn has_died(task: TaskHandle<'_>, peer: TaskId) -> bool {
    let (plane, number) = (&task.worker.plane, peer.number());
    let stream = plane.streams.get(peer.stream()).filter(|it| it.worker != task.stream.worker);
    let Some(stream) = stream else { return false };
    let (timeline, row) = (&stream.timeline, plane.worker(stream.worker));
    let is_dying = is_exiting(row.pid);
    let is_settled = || {
        let now = plane.worker(stream.worker);
        timeline.reached(number)
            || now.incarnation != row.incarnation
            || now.status == WorkerStatus::Gone
            || task.should_stop()
    };
    let soon = || Some(Instant::now() + POLL_INTERVAL);
    while is_dying && !sleep_until(timeline.bell(), number, soon(), is_settled) {}
    // This is false for a task that was only queued, and has been handed to the replacement.
    let is_lost =
        plane.worker(stream.worker).status == WorkerStatus::Gone || stream.first_task() > number;
    match timeline.completion(number) {
        Completion::Pending => is_lost,
        Completion::Finished(status) => !Status::has_outputs(status) && (is_dying || is_lost),
        Completion::Overwritten => false,
    }
}

/// Whether the process has begun to exit, or is gone. False where `/proc` does not tell.
fn is_exiting(pid: u32) -> bool {
    let Some(process) = Pid::from_raw(pid as i32) else { return false };
    let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let flags = stat_field(&stat, 9).and_then(|text| text.parse::<i64>().ok());
    // The flag is set before the process's descriptors are closed, and stays set in a zombie.
    flags.map_or_else(
        || test_kill_process(process) == Err(Errno::SRCH),
        |flags| flags & i64::from(libc::PF_EXITING) != 0,
    )
}
