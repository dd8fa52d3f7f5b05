//! Limits on how long a test may take.

use std::io::Write;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

/// How long a test waits for something that should happen at once, on a machine that may be busy.
pub const PATIENCE: Duration = Duration::from_secs(30);

const LIMIT: Duration = Duration::from_secs(120);

/// Ends the whole test program, naming the test, unless the result is dropped in time.
#[must_use]
pub fn start() -> Sender<()> {
    start_with(LIMIT)
}

/// [`start`], for a test that needs another `limit`.
#[must_use]
pub fn start_with(limit: Duration) -> Sender<()> {
    let test = std::thread::current();
    let (guard, dropped) = channel();
    std::thread::spawn(move || {
        if dropped.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            // Not `eprintln!`, whose output the test runner would capture and lose.
            let name = test.name().unwrap_or("a test");
            let line = format!("{name} did not end within {limit:?}\n");
            let _ = std::io::stderr().write_all(line.as_bytes());
            std::process::exit(1);
        }
    });
    guard
}

/// Polls until `holds`, for what offers nothing to wait on, such as `/proc`.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "it never came about that {what}");
        std::thread::park_timeout(Duration::from_micros(200));
    }
}
