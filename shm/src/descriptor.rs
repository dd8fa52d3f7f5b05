//! Small tools made of one descriptor or one system call.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use memfd::{FileSeal, MemfdOptions};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{SealFlags, fcntl_add_seals};
use rustix::rand::{GetRandomFlags, getrandom};

/// Moves `fd` off 0, 1 and 2. In a process that closed those, a stray print would land in it.
pub fn above_stdio(fd: OwnedFd) -> io::Result<OwnedFd> {
    if fd.as_raw_fd() > 2 { Ok(fd) } else { Ok(rustix::io::fcntl_dupfd_cloexec(&fd, 3)?) }
}

/// The size of the largest file that this process may make, in memory too.
pub fn file_size_limit() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Refuses a size that the kernel would answer with SIGXFSZ.
pub fn check_file_size(len: u64) -> io::Result<()> {
    let limit = file_size_limit();
    if len <= limit {
        return Ok(());
    }
    let message =
        format!("it needs a file of {len} bytes, and the limit is {limit}; raise `ulimit -f`");
    Err(io::Error::new(io::ErrorKind::FileTooLarge, message))
}

/// An anonymous, sparse file whose size nobody can change, so its mappings never fault.
pub fn sealed_file(name: &str, len: u64) -> io::Result<OwnedFd> {
    check_file_size(len)?;
    let memfd = MemfdOptions::new().allow_sealing(true).create(name).map_err(memfd_cause)?;
    memfd.as_file().set_len(len)?;
    memfd.add_seals(&[FileSeal::SealShrink, FileSeal::SealGrow]).map_err(memfd_cause)?;
    above_stdio(memfd.into_file().into())
}

fn memfd_cause(error: memfd::Error) -> io::Error {
    match error {
        memfd::Error::Create(cause)
        | memfd::Error::AddSeals(cause)
        | memfd::Error::GetSeals(cause) => cause,
    }
}

/// From now on `file` can be written only through the mappings that exist already.
pub fn seal_future_writes(file: impl AsFd) -> io::Result<()> {
    Ok(fcntl_add_seals(file, SealFlags::FUTURE_WRITE | SealFlags::SEAL)?)
}

/// Random bits from the kernel, never from state that a fork would copy.
pub fn random_u64() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Wakes a thread that sleeps in `poll`, from any process. Never blocks.
#[derive(Debug)]
pub struct Notifier(OwnedFd);

impl Notifier {
    /// Makes a notifier that has not been notified.
    pub fn new() -> io::Result<Self> {
        above_stdio(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?).map(Self)
    }

    /// Makes the descriptor readable.
    pub fn notify(&self) {
        // Fails only when the count is full, and then it is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Forgets all notifications so far.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl From<OwnedFd> for Notifier {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
