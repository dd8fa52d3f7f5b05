//! A limit on how long a test may take.

use std::io::Write;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

const LIMIT: Duration = Duration::from_secs(120);

/// Ends the whole test program, naming the test, unless the result is dropped in time.
#[must_use]
pub fn start() -> Sender<()> {
    let test = std::thread::current();
    let (guard, dropped) = channel();
    std::thread::spawn(move || {
        if dropped.recv_timeout(LIMIT) == Err(RecvTimeoutError::Timeout) {
            // Not `eprintln!`, whose output the test runner would capture and lose.
            let name = test.name().unwrap_or("a test");
            let _ = writeln!(std::io::stderr(), "{name} did not end within {LIMIT:?}");
            std::process::exit(1);
        }
    });
    guard
}
