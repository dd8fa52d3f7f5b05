//! Treating `ulimit -f` like a full disk.
#![allow(unsafe_code)]

use std::io;

use nix::sys::signal::{SigHandler, Signal, signal};

/// Makes a write past the file size limit fail with `EFBIG`, instead of killing this process.
pub fn survive_size_limit() -> io::Result<()> {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn) }?;
    Ok(())
}
