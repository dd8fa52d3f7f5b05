//! Making `FORK_SHM` and `POSIX_SHM` buffers.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use chipfork_protocol::{BufferEntry, Chunk, Header};
use chipfork_shm::heap::Parcel;
use chipfork_shm::{BASE_ALIGNMENT, Block, Mapping, named};
use rustix::io::Errno;

use super::buffer::{bytes_of, entry_for};
use crate::engine::{Allocation, Carrier, Core, Memory, Pool, allocate_block};
use crate::{Backing, Buffer, Code, ElementType, Error, Pod, Result, Runtime, procfs};

/// It is allocated as bytes, since `T` can be a row that is too long for an element.
/// It waits for dropped buffers' memory until `deadline`.
pub(super) fn staging_shm<T: Pod>(
    core: &Arc<Core>,
    len: usize,
    deadline: Option<Instant>,
) -> Result<Buffer<T>> {
    let bytes = in_arena::<u8>(core, bytes_of::<T>(len)? as usize, deadline, None)?;
    Ok(bytes.retyped(len, ElementType::U8))
}

pub(super) async fn staging_shm_async<T: Pod>(core: &Arc<Core>, len: usize) -> Result<Buffer<T>> {
    let bytes = fork_shm_async::<u8>(core, bytes_of::<T>(len)? as usize).await?;
    Ok(bytes.retyped(len, ElementType::U8))
}

async fn fork_shm_async<T: Pod>(core: &Arc<Core>, len: usize) -> Result<Buffer<T>> {
    let entry = entry_for::<T>(Backing::ForkShm, len)?;
    let attempt = || std::future::ready(allocate_block(&core.arena, entry.len));
    in_block(core, entry, core.allocate_async(Pool::Arena, attempt).await?, len, None)
}

/// The buffer of [`crate::heap::carrier`].
pub(crate) fn carrier(
    core: &Arc<Core>,
    len: usize,
    parcel: Option<Arc<Parcel>>,
) -> Result<Buffer<u8>> {
    in_arena(core, len, None, Some(Carrier { _parcel: parcel }))
}

fn in_arena<T: Pod>(
    core: &Arc<Core>,
    len: usize,
    deadline: Option<Instant>,
    carrier: Option<Carrier>,
) -> Result<Buffer<T>> {
    let entry = entry_for::<T>(Backing::ForkShm, len)?;
    let block = core.allocate(Pool::Arena, deadline, || allocate_block(&core.arena, entry.len))?;
    in_block(core, entry, block, len, carrier)
}

#[inline]
fn in_block<T: Pod>(
    core: &Arc<Core>,
    entry: BufferEntry,
    block: Block,
    len: usize,
    carrier: Option<Carrier>,
) -> Result<Buffer<T>> {
    let allocation =
        Allocation::new(core, BufferEntry { address: block.as_ptr() as u64, ..entry })?;
    allocation.own(Memory { _block: Some(block), _mapping: None, name: None, carrier })?;
    Ok(Buffer::new(allocation, len))
}

impl Runtime {
    /// `len` elements of host memory, at one address in the application and every worker.
    ///
    /// # Errors
    /// `OUT_OF_MEMORY` if the arena has no room.
    pub fn fork_shm<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        in_arena(&self.core, len, None, None)
    }

    /// As [`Self::fork_shm`], for async code. Either waits only if the arena is full of dropped
    /// buffers that queued tasks still use.
    ///
    /// # Errors
    /// As [`Self::fork_shm`], but it has no limit on how long it waits for memory.
    pub async fn fork_shm_async<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        fork_shm_async(&self.core, len).await
    }

    /// A `FORK_SHM` buffer that holds a copy of `elements`.
    ///
    /// # Errors
    /// As [`Self::fork_shm`].
    pub fn fork_shm_from<T: Pod>(&self, elements: &[T]) -> Result<Buffer<T>> {
        let buffer = self.fork_shm(elements.len())?;
        buffer.upload(elements).map(|()| buffer)
    }

    /// `len` elements in a named object, which other programs can open by [`Buffer::name`] until it
    /// is freed. All its pages are reserved now.
    ///
    /// # Errors
    /// `OUT_OF_MEMORY` if `/dev/shm` has no room.
    pub fn posix_shm<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let entry = entry_for::<T>(Backing::PosixShm, len)?;
        let allocation = Allocation::new(&self.core, entry)?;
        let name =
            named::object_name(self.core.plane.get(Header::Family), allocation.id.generation);
        let mapping =
            self.core.allocate(Pool::NamedObjects, None, || create_named(&name, entry.len))?;
        named_buffer(allocation, mapping, name, true, len)
    }

    /// All of an existing named object, as a `POSIX_SHM` buffer. Its name stays its creator's to remove.
    ///
    /// # Errors
    /// `IO` if it cannot be opened for writing; `MISALIGNED` unless it holds whole elements.
    ///
    /// # Safety
    /// The object must not shrink. While a task or view uses a range, nothing else may write it,
    /// nor read it if it is being written; that includes another buffer of the same object.
    pub unsafe fn attach<T: Pod>(&self, name: &str) -> Result<Buffer<T>> {
        let connection = self.core.connection()?;
        let name = format!("/{}", name.trim_start_matches('/'));
        let file = named::open_file(&name).map_err(|cause| name_error("open", &name, cause))?;
        let bytes = rustix::fs::fstat(&file)
            .map_err(|cause| name_error("measure", &name, cause.into()))?
            .st_size as usize;
        let len = bytes / size_of::<T>().max(1);
        let entry = BufferEntry { borrowed: true, ..entry_for::<T>(Backing::PosixShm, len)? };
        if entry.len != bytes as u64 {
            return Err(Error::new(
                Code::Misaligned,
                format!(
                    "the {bytes} bytes of {name:?} are not whole elements of {}",
                    entry.element
                ),
            ));
        }
        let mapping =
            named::map_file(&file, entry.len).map_err(|cause| name_error("map", &name, cause))?;
        let allocation = Allocation::new(&self.core, entry)?;
        connection.store.hold(allocation.id, Chunk { offset: 0, len: entry.len }, file)?;
        named_buffer(allocation, mapping, name, false, len)
    }

    /// The `len` elements at `start` as a `FORK_SHM` buffer. They must lie in a shared, writable
    /// mapping that was there before [`Builder::fork`](crate::Builder::fork).
    ///
    /// # Errors
    /// `NOT_SUPPORTED` after another start; `INVALID_ARGUMENT`, with the reason, if workers do not
    /// share that memory or it is adopted already.
    ///
    /// # Safety
    /// The mapping must stay until the buffer is freed. While a task or view uses a range, nothing
    /// else may write it, nor read it if it is being written.
    pub unsafe fn adopt<T: Pod>(&self, start: *mut T, len: usize) -> Result<Buffer<T>> {
        if self.inheritance.is_none() {
            let message = "only workers of a Fork start inherit the caller's mappings; use `Builder::fork`, or `attach` a named object";
            return Err(Error::unsupported("adopting after an Exec start", message));
        }
        let entry = BufferEntry {
            address: start as u64,
            borrowed: true,
            ..entry_for::<T>(Backing::ForkShm, len)?
        };
        if start.is_null() || !start.is_aligned() {
            return Err(Error::new(
                Code::Misaligned,
                format!("{start:?} is no address for elements of {}", entry.element),
            ));
        }
        let range = start as usize..(start as usize).saturating_add(entry.len as usize);
        let refuse = |why: &str| {
            Error::invalid(format!("cannot adopt {} bytes at {start:?}: {why}", entry.len))
        };
        if let Some(why) = why_not_shared(range.clone(), self.supervisor_pid()?)
            .map_err(|cause| Error::system("read mappings from /proc", cause))?
        {
            return Err(refuse(why));
        }
        let overlaps =
            |address: usize, len: usize| address < range.end && range.start < address + len;
        let is_taken = |(_, other): &(_, BufferEntry)| {
            other.backing == Backing::ForkShm
                && overlaps(other.address as usize, other.len as usize)
        };
        if overlaps(self.core.arena.mapping().address(), self.core.arena.mapping().size())
            || self.core.live_buffers()?.iter().any(is_taken)
        {
            return Err(refuse("it overlaps a buffer of this runtime"));
        }
        Ok(Buffer::new(Allocation::new(&self.core, entry)?, len))
    }
}

fn create_named(name: &str, len: u64) -> Result<Option<Mapping>> {
    named::create(name, len).map_err(|cause| match Errno::from_io_error(&cause) {
        Some(Errno::NOSPC | Errno::DQUOT) => {
            let fix = "enlarge it, or use FORK_SHM, which needs none of it";
            Error::out_of_memory(named::DIRECTORY, len, named::available_bytes().unwrap_or(0), fix)
        }
        _ => name_error("create", name, cause),
    })
}

fn name_error(action: &str, name: &str, cause: io::Error) -> Error {
    Error::system(format_args!("{action} the named object {name:?}"), cause)
        .with(|facts| facts.path = Some(format!("{}{name}", named::DIRECTORY)))
}

fn named_buffer<T: Pod>(
    mut allocation: Allocation,
    mapping: Option<Mapping>,
    name: String,
    is_ours: bool,
    len: usize,
) -> Result<Buffer<T>> {
    // An empty object has no mapping, and any aligned address will do.
    allocation.address = mapping.as_ref().map_or(BASE_ALIGNMENT, Mapping::address);
    allocation.own(Memory {
        _block: None,
        _mapping: mapping,
        name: is_ours.then(|| name.clone()),
        carrier: None,
    })?;
    allocation.name = Some(name);
    Ok(Buffer::new(allocation, len))
}

/// The reason, if any, why workers would not see our writes to `range`. They are forks of `supervisor`.
fn why_not_shared(mut range: Range<usize>, supervisor: u32) -> io::Result<Option<&'static str>> {
    let (ours, theirs) = (procfs::areas("self")?, procfs::areas(supervisor)?);
    let first = ours.iter().find(|area| area.addresses.contains(&range.start));
    while !range.is_empty() {
        let holds_start = |area: &&procfs::Area| area.addresses.contains(&range.start);
        range.start = match (ours.iter().find(holds_start), theirs.iter().find(holds_start)) {
            (None, _) => return Ok(Some("it is not mapped")),
            (Some(our), _) if our.permissions.ends_with('p') => {
                return Ok(Some(
                    "it is a private mapping, so each worker would have a copy; map it with MAP_SHARED",
                ));
            }
            (Some(our), _) if first.is_some_and(|first| first.source != our.source) => {
                return Ok(Some("it spans several mappings; adopt each by itself"));
            }
            (Some(our), Some(their)) if our.source == their.source => {
                if [our, their].iter().any(|area| !area.permissions.starts_with("rw")) {
                    return Ok(Some("it is not readable and writable"));
                }
                our.addresses.end.min(their.addresses.end)
            }
            _ => {
                return Ok(Some(
                    "workers did not inherit it: it is marked MADV_DONTFORK, or was mapped after the start",
                ));
            }
        };
    }
    Ok(None)
}
