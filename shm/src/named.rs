//! POSIX shared-memory objects, and the lease that tells live ones from leftovers.
//!
//! A runtime's objects are all called `chipfork-<family>-<suffix>`. While the runtime lives,
//! somebody holds a lock on `chipfork-<family>.lock`, made before its first object and removed
//! after its last. Objects whose lock is free or gone belong to nobody.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use rustix::fs::{FallocateFlags, FlockOperation, Mode, fallocate, flock, fstat};
use rustix::io::Errno;
use rustix::shm;
use shared_memory::{Shmem, ShmemConf, ShmemError};

use crate::{Mapping, Protection, above_stdio};

/// Where Linux keeps named objects.
pub const DIRECTORY: &str = "/dev/shm";
const PREFIX: &str = "chipfork-";
/// A signal undoes a whole `fallocate`, so a frequent timer would starve one large call.
const RESERVE_STEP: u64 = 4 << 20;

/// The name of one of `family`'s objects.
pub fn object_name(family: u64, suffix: u64) -> String {
    format!("/{PREFIX}{family:016x}-{suffix:x}")
}

fn lock_name(family: u64) -> String {
    format!("/{PREFIX}{family:016x}.lock")
}

/// The bytes that new objects can still take.
pub fn available_bytes() -> io::Result<u64> {
    let space = rustix::fs::statvfs(DIRECTORY)?;
    // A tmpfs without a limit reports no blocks at all.
    Ok(if space.f_blocks == 0 { u64::MAX } else { space.f_bavail.saturating_mul(space.f_frsize) })
}

/// Creates an object of `len` bytes with all its pages reserved, so using it never raises SIGBUS.
/// An empty object has no mapping.
pub fn create(name: &str, len: u64) -> io::Result<Option<Mapping>> {
    if len > available_bytes()? {
        return Err(Errno::NOSPC.into());
    }
    crate::descriptor::check_file_size(len.max(1))?;
    // `shared_memory` refuses a length of zero.
    let conf = ShmemConf::new().os_id(name).size(len.max(1) as usize);
    let mut object = beside_stdio(|| conf.create()).map_err(cause)?;
    object.set_owner(false);
    let reserved = reserve(name, len).and_then(|()| keep_mapping(&object, name, len));
    reserved.inspect_err(|_| unlink(name))
}

/// Runs `open` with descriptors 0 to 2 taken. `shared_memory` would use a closed one, and never
/// closes a descriptor 0.
fn beside_stdio<T>(open: impl FnOnce() -> T) -> T {
    static PLUGGING: Mutex<()> = Mutex::new(());
    let _turn = PLUGGING.lock().unwrap_or_else(PoisonError::into_inner);
    let plug = || std::fs::File::open("/dev/null").ok().filter(|null| null.as_raw_fd() <= 2);
    let _plugs: Vec<_> = std::iter::from_fn(plug).collect();
    open()
}

fn reserve(name: &str, len: u64) -> io::Result<()> {
    let file = open_file(name)?;
    rustix::fs::ftruncate(&file, len)?;
    for offset in (0..len).step_by(RESERVE_STEP as usize) {
        let step = RESERVE_STEP.min(len - offset);
        rustix::io::retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), offset, step))?;
    }
    Ok(())
}

/// Maps the first `len` bytes of an object by name.
pub fn open(name: &str, len: u64) -> io::Result<Option<Mapping>> {
    let object = match ShmemConf::new().os_id(name).open().map_err(cause) {
        // `shared_memory` cannot open an object of no bytes.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            return map_file(open_file(name)?, len);
        }
        object => object?,
    };
    check_len(object.len() as u64, len)?;
    keep_mapping(&object, name, len)
}

/// Opens an object without mapping it.
pub fn open_file(name: &str) -> io::Result<OwnedFd> {
    above_stdio(shm::open(name, shm::OFlags::RDWR, Mode::empty())?)
}

/// Maps the first `len` bytes of an open object.
pub fn map_file(file: impl AsFd, len: u64) -> io::Result<Option<Mapping>> {
    check_len(fstat(&file)?.st_size as u64, len)?;
    (len > 0).then(|| Mapping::of_file(file, len as usize, Protection::ReadWrite)).transpose()
}

fn check_len(actual: u64, needed: u64) -> io::Result<()> {
    if actual >= needed {
        return Ok(());
    }
    let message = format!("the object has shrunk to {actual} bytes, from {needed}");
    Err(io::Error::new(io::ErrorKind::UnexpectedEof, message))
}

/// `Shmem` holds a descriptor for as long as it lives. A mapping of our own needs none.
fn keep_mapping(object: &Shmem, name: &str, len: u64) -> io::Result<Option<Mapping>> {
    // SAFETY: `object` is a live shared mapping of at least `len` bytes.
    let duplicate = (len > 0).then(|| unsafe { Mapping::duplicate(object.as_ptr(), len as usize) });
    // Valgrind cannot duplicate a mapping.
    duplicate.transpose().or_else(|_| map_file(open_file(name)?, len))
}

fn cause(error: ShmemError) -> io::Error {
    match error {
        ShmemError::MapCreateFailed(errno)
        | ShmemError::MapOpenFailed(errno)
        | ShmemError::UnknownOsError(errno) => io::Error::from_raw_os_error(errno as i32),
        ShmemError::MappingIdExists => Errno::EXIST.into(),
        other => io::Error::other(other.to_string()),
    }
}

/// Removes a name. Mappings of the object stay valid.
pub fn unlink(name: &str) {
    let _ = shm::unlink(name);
}

/// Proof that a family of objects is in use. Dropping it removes nothing.
#[derive(Debug)]
pub struct Lease {
    _lock: OwnedFd,
}

impl Lease {
    /// Takes the lease on a new family.
    pub fn take(family: u64) -> io::Result<Self> {
        loop {
            let flags = shm::OFlags::RDWR | shm::OFlags::CREATE;
            let lock = above_stdio(shm::open(lock_name(family), flags, Mode::RUSR | Mode::WUSR)?)?;
            rustix::io::retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
            // A sweep may have removed the file before we locked it.
            if fstat(&lock)?.st_nlink > 0 {
                return Ok(Self { _lock: lock });
            }
        }
    }
}

/// Every chipfork name in the directory, with its family.
fn list() -> Vec<(u64, String)> {
    let entries = std::fs::read_dir(DIRECTORY).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter_map(|name| Some((family_of(&name)?, format!("/{name}")))).collect()
}

/// Only names that we could have made have a family, so a user's own are never swept.
fn family_of(name: &str) -> Option<u64> {
    let (family, rest) = name.strip_prefix(PREFIX)?.split_at_checked(16)?;
    let family = u64::from_str_radix(family, 16).ok()?;
    let ours = match rest.strip_prefix('-') {
        Some(suffix) => object_name(family, u64::from_str_radix(suffix, 16).ok()?),
        None => lock_name(family),
    };
    (ours[1..] == *name).then_some(family)
}

/// Removes all of a family's objects, and then its lock.
pub fn remove_family(family: u64) {
    let lock = lock_name(family);
    for (_, name) in list().iter().filter(|(other, name)| *other == family && *name != lock) {
        unlink(name);
    }
    unlink(&lock);
}

/// Removes what runtimes left behind when all their processes were killed at once.
pub fn sweep() {
    for family in list().into_iter().map(|(family, _)| family).collect::<BTreeSet<_>>() {
        match shm::open(lock_name(family), shm::OFlags::RDWR, Mode::empty()) {
            Ok(lock) if is_abandoned(&lock) => remove_family(family),
            // The lock is left alone: its maker may be about to try again.
            Err(Errno::NOENT) => remove_orphans(family),
            _ => {}
        }
    }
}

fn is_abandoned(lock: &OwnedFd) -> bool {
    flock(lock, FlockOperation::NonBlockingLockExclusive).is_ok()
        && fstat(lock).is_ok_and(|stat| stat.st_nlink > 0)
}

fn remove_orphans(family: u64) {
    let lock = lock_name(family);
    let names: Vec<_> =
        list().into_iter().filter(|(other, name)| *other == family && *name != lock).collect();
    // Objects listed before the lock was seen to be missing cannot belong to a live runtime.
    if matches!(shm::open(&lock, shm::OFlags::RDONLY, Mode::empty()), Err(Errno::NOENT)) {
        names.iter().for_each(|(_, name)| unlink(name));
    }
}
