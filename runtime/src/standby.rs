//! Warming up a [standby](crate::Builder::standby): a worker's successor, forked ahead.
//!
//! A worker [`record`]s each *step* that its successor could take ahead, such as loading a library.
//! Its standby passes those in order to the function of [`Builder::warm_up`](crate::Builder::warm_up),
//! on the thread that will run its kernels. A step that fails, crashes, initialises a driver, or
//! hangs for the start timeout ends that standby, and later ones leave it out.

use std::time::{Duration, Instant};

use chipfork_protocol::Header;

#[doc(hidden)]
pub use chipfork_worker::process::give_way;
pub use chipfork_worker::process::record;

use crate::engine::after;
use crate::{Code, Error, Result, Worker, interrupt};

const POLL_INTERVAL: Duration = Duration::from_millis(2);

impl Worker {
    /// Waits until its standby is warm: it has taken every step that was recorded so far, other than
    /// those that fail. Returns the standby's pid.
    ///
    /// # Errors
    /// `DEADLINE_EXCEEDED` after `timeout`; `WORKER_DIED` if the worker has died and is not replaced;
    /// `INVALID_ARGUMENT` if the runtime has no standbys.
    pub fn wait_standby(&self, timeout: Duration) -> Result<u32> {
        let deadline = after(timeout);
        loop {
            self.core.await_ready(self.number, deadline)?;
            if self.core.plane.get(Header::Standbys) == 0 {
                return Err(Error::invalid(
                    "the runtime has no standbys; set the option `standby`",
                ));
            }
            if let Some((pid, true)) = self.core.plane.standby(self.number).get() {
                return Ok(pid);
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| deadline <= now) {
                let message =
                    format!("the timeout passed while waiting for the standby of {}", self.id());
                return Err(Error::new(Code::DeadlineExceeded, message));
            }
            if interrupt::due().is_some_and(|due| due <= now) {
                interrupt::poll()?;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
