//! Compiles each file in `cases/`, and compares the errors with the `.stderr` file beside it.

use std::process::Command;
use std::time::Duration;

use chipfork_test_support::{command, deadline, skip};

#[test]
fn the_usual_mistakes_are_explained() {
    let rustc = std::env::var_os("RUSTC").unwrap_or("rustc".into());
    let version = command::run(Command::new(rustc).arg("--version")).stdout;
    let (version, pinned) = (String::from_utf8_lossy(&version), env!("CARGO_PKG_RUST_VERSION"));
    if !version.starts_with(&format!("rustc {pinned}.")) {
        return skip(format!("the messages are those of Rust {pinned}, not {}", version.trim()));
    }
    // The first run checks chipfork and all its dependencies.
    let _deadline = deadline::start_with(Duration::from_secs(1200));
    trybuild::TestCases::new().compile_fail("cases/*.rs");
}
