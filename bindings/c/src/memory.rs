//! Buffers of every backing, and ranges of them.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use chipfork::{Access, Arg, Backing, Buffer, BufferId, Error, Grant, Pod, Result, Window};

use crate::boundary::{bytes, bytes_mut, c_string, duration, required, text, unknown};
use crate::element::{
    CHIPFORK_NO_ACCESS, CHIPFORK_READ, CHIPFORK_READ_WRITE, access_mode, chipfork_access,
    chipfork_element, element_type,
};
use crate::error::guard;
use crate::output::{create, describe, release};
use crate::runtime::{chip_of, chipfork_runtime, runtime_of};
use crate::status::chipfork_status;

/// Bytes in memory of any backing. What the runtime allocates reads as zero at first.
pub struct chipfork_buffer {
    id: BufferId,
    name: Option<CString>,
    capacity: usize,
    /// The range that is mapped so far. It has its own lock, because `window`'s is held during waits.
    whole: Mutex<Buffer<u8>>,
    window: Option<Mutex<Window<u8>>>,
}

/// Some bytes of a buffer. Tasks on disjoint ranges run in parallel.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct chipfork_range<'a> {
    /// The buffer.
    pub buffer: Option<&'a chipfork_buffer>,
    /// Where the range starts, in bytes.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
}

/// A buffer argument of a kernel.
#[repr(C)]
pub struct chipfork_arg<'a> {
    /// Its bytes.
    pub range: chipfork_range<'a>,
    /// The type that the task sees them as.
    pub element: chipfork_element,
    /// What the task does with them. Tasks are ordered by this.
    pub access: chipfork_access,
}

/// The kind of memory behind a buffer.
pub type chipfork_backing = u32;

/// Host memory that the application and all workers share, at one address.
pub const CHIPFORK_FORK_SHM: chipfork_backing = 1;
/// A named object, which other programs can open too.
pub const CHIPFORK_POSIX_SHM: chipfork_backing = 2;
/// Memory private to one chip, and lost with its worker.
pub const CHIPFORK_DEVICE_MALLOC: chipfork_backing = 3;
/// One chip's memory that peers can be granted. It outlives the chip's worker.
pub const CHIPFORK_VMM_WINDOW: chipfork_backing = 4;

/// What a buffer is. Its pointers live as long as its handle.
#[repr(C)]
pub struct chipfork_buffer_info {
    /// `sizeof(chipfork_buffer_info)`.
    pub size: usize,
    /// Its length.
    pub bytes: u64,
    /// The length that it can grow to.
    pub capacity: u64,
    /// The first byte of a host backing, or NULL. See `chipfork_range_wait`.
    pub host: *mut c_void,
    /// For `POSIX_SHM`, the name that `shm_open` takes; else NULL.
    pub name: *const c_char,
    /// The kind of memory.
    pub backing: chipfork_backing,
    /// The chip that owns it, or -1.
    pub owner: i32,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl chipfork_buffer {
    pub(crate) fn new(buffer: Buffer<u8>) -> Self {
        let (id, name, capacity) = (buffer.id(), buffer.name().map(c_string), buffer.len());
        Self { id, name, capacity, whole: Mutex::new(buffer), window: None }
    }

    fn window(&self) -> Result<MutexGuard<'_, Window<u8>>> {
        let window = self.window.as_ref().map(lock);
        window.ok_or_else(|| Error::invalid(format!("{:?} is no window", lock(&self.whole))))
    }
}

impl chipfork_range<'_> {
    pub(crate) fn slice<T: Pod>(self, name: &str) -> Result<Buffer<T>> {
        let buffer = required(self.buffer, "buffer").map_err(|error| error.within(name))?;
        let end = self.offset.saturating_add(self.bytes);
        lock(&buffer.whole).slice(self.offset as usize..end as usize)?.cast()
    }

    /// The runtime checks the range when it is used.
    #[inline]
    pub(crate) fn arg(self, element: chipfork_element, access: Result<Access>) -> Result<Arg> {
        let (element, access) = (element_type(element)?, access?);
        Ok(Arg::new(required(self.buffer, "buffer")?.id, self.offset, self.bytes, element, access))
    }
}

impl chipfork_arg<'_> {
    pub(crate) fn convert(&self, position: usize) -> Result<Arg> {
        self.range.arg(self.element, access_mode(self.access)).map_err(|error| {
            let error = error.within(format_args!("buffer argument {position}"));
            error.with(|facts| facts.argument = Some(position))
        })
    }
}

/// Allocates host memory, at one address in the application and every worker. Gives `OUT_OF_MEMORY`
/// if the arena is full.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_fork_shm(
    runtime: Option<&chipfork_runtime>,
    bytes: u64,
    buffer: Option<&mut *mut chipfork_buffer>,
) -> chipfork_status {
    let make = || runtime_of(runtime)?.fork_shm(bytes as usize);
    create(buffer, "buffer", || make().map(chipfork_buffer::new))
}

/// Creates a named object, which other programs can open until it is freed. Gives `OUT_OF_MEMORY`
/// if /dev/shm is full.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_posix_shm(
    runtime: Option<&chipfork_runtime>,
    bytes: u64,
    buffer: Option<&mut *mut chipfork_buffer>,
) -> chipfork_status {
    let make = || runtime_of(runtime)?.posix_shm(bytes as usize);
    create(buffer, "buffer", || make().map(chipfork_buffer::new))
}

/// Makes a `POSIX_SHM` buffer of an existing named object, which must not shrink. Gives `IO` if it
/// cannot be opened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_attach(
    runtime: Option<&chipfork_runtime>,
    name: *const c_char,
    buffer: Option<&mut *mut chipfork_buffer>,
) -> chipfork_status {
    // SAFETY: the API's contract; and how the object is shared is the caller's to get right.
    let make = || unsafe { runtime_of(runtime)?.attach(text(name, "name")?) };
    create(buffer, "buffer", || make().map(chipfork_buffer::new))
}

/// Allocates memory that only `chip` can reach. It is lost if that worker dies. Gives
/// `OUT_OF_MEMORY` if the chip is full.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_device_malloc(
    runtime: Option<&chipfork_runtime>,
    chip: u32,
    bytes: u64,
    buffer: Option<&mut *mut chipfork_buffer>,
) -> chipfork_status {
    let make = || chip_of(runtime, chip)?.device_malloc(bytes as usize);
    create(buffer, "buffer", || make().map(chipfork_buffer::new))
}

/// Allocates a window on `chip`, with no grants. It can grow to `capacity`; if that is 0, not at
/// all. Gives `OUT_OF_MEMORY` if the chip is full, `LIMIT_EXCEEDED` past 16 TiB or if no descriptor
/// is free, `OUT_OF_BOUNDS` if `bytes` is more than `capacity`, and `NOT_SUPPORTED` without windows.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_vmm_window(
    runtime: Option<&chipfork_runtime>,
    chip: u32,
    bytes: u64,
    capacity: u64,
    buffer: Option<&mut *mut chipfork_buffer>,
) -> chipfork_status {
    create(buffer, "buffer", || {
        let capacity = if capacity == 0 { bytes } else { capacity } as usize;
        let mut window = chip_of(runtime, chip)?.reserve_window(capacity, &[])?;
        window.grow(bytes as usize)?;
        let plain = chipfork_buffer::new(Buffer::clone(&window));
        Ok(chipfork_buffer { capacity, window: Some(Mutex::new(window)), ..plain })
    })
}

/// Grows a window in place. Addresses and contents stay, and tasks go on. Gives `OUT_OF_BOUNDS`
/// past its capacity, `INVALID_ARGUMENT` if it would shrink, and `OUT_OF_MEMORY` if the chip is full.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_window_grow(
    buffer: Option<&chipfork_buffer>,
    bytes: u64,
) -> chipfork_status {
    guard(|| {
        let buffer = required(buffer, "buffer")?;
        let mut window = buffer.window()?;
        window.grow(bytes as usize)?;
        *lock(&buffer.whole) = Buffer::clone(&window);
        Ok(())
    })
}

/// Waits for chip `peer`'s earlier tasks on a window, and sets what it may do with it. Gives
/// `BUFFER_BUSY` if a binding needs the old grant, and `NOT_SUPPORTED` if `peer` cannot reach the owner.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_window_set_grant(
    buffer: Option<&chipfork_buffer>,
    peer: u32,
    access: chipfork_access,
) -> chipfork_status {
    guard(|| {
        let grant = match access {
            CHIPFORK_NO_ACCESS => None,
            CHIPFORK_READ => Some(Grant::Read),
            CHIPFORK_READ_WRITE => Some(Grant::ReadWrite),
            other => return Err(unknown(other, "chipfork_access")),
        };
        required(buffer, "buffer")?.window()?.set_grant(peer as usize, grant)
    })
}

/// Says what a buffer is, and where a host backing lies in this process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_buffer_describe(
    buffer: Option<&chipfork_buffer>,
    info: *mut chipfork_buffer_info,
) -> chipfork_status {
    let compute = || {
        let buffer = required(buffer, "buffer")?;
        let whole = lock(&buffer.whole);
        Ok(chipfork_buffer_info {
            size: size_of::<chipfork_buffer_info>(),
            bytes: whole.len() as u64,
            capacity: buffer.capacity as u64,
            host: whole.as_ptr().unwrap_or_default().cast(),
            name: buffer.name.as_ref().map_or(std::ptr::null(), |name| name.as_ptr()),
            backing: match whole.backing() {
                Backing::ForkShm => CHIPFORK_FORK_SHM,
                Backing::PosixShm => CHIPFORK_POSIX_SHM,
                Backing::DeviceMalloc => CHIPFORK_DEVICE_MALLOC,
                Backing::VmmWindow => CHIPFORK_VMM_WINDOW,
                other => unreachable!("no function here makes {other}"),
            },
            owner: whole.owner().map_or(-1, |chip| chip as i32),
        })
    };
    // SAFETY: the API's contract.
    unsafe { describe(info, "info", compute) }
}

/// Frees the handle, without waiting. The memory stays while a task or a binding uses it.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_buffer_release(buffer: Option<Box<chipfork_buffer>>) -> chipfork_status {
    release(buffer, "buffer")
}

/// Waits for the tasks that use a range of any backing, and overwrites it from `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_upload(
    range: chipfork_range<'_>,
    data: *const c_void,
) -> chipfork_status {
    // SAFETY: the API's contract.
    guard(|| range.slice("`range`")?.upload(unsafe { bytes(data, range.bytes as usize, "data") }?))
}

/// Waits for the tasks that write a range of any backing, and copies it to `data`. Gives
/// `UPSTREAM_FAILED` if one of them has failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_download(
    range: chipfork_range<'_>,
    data: *mut c_void,
) -> chipfork_status {
    guard(|| {
        let source = range.slice("`range`")?;
        // SAFETY: the API's contract.
        source.download(unsafe { bytes_mut(data, source.len(), "data") }?)
    })
}

/// Waits for the earlier tasks that `access` to a range must follow. Nothing else orders the use of
/// a host pointer with tasks. Gives `UPSTREAM_FAILED` if it is to be read, and a task that writes
/// it has failed.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_range_wait(
    range: chipfork_range<'_>,
    access: chipfork_access,
    timeout_ns: u64,
) -> chipfork_status {
    guard(|| range.slice::<u8>("`range`")?.wait_timeout(access_mode(access)?, duration(timeout_ns)))
}

/// Declares a range's contents good as they are, after a task that writes them has failed.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_range_mark_valid(range: chipfork_range<'_>) -> chipfork_status {
    guard(|| range.slice::<u8>("`range`")?.mark_valid())
}
