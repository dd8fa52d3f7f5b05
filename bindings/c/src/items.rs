//! Reading the items that a task streams.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use chipfork::Items;

use crate::boundary::{duration, required};
use crate::output::{answer, create, release};
use crate::status::chipfork_status;
use crate::task::chipfork_task;

/// A reader of the items that a kernel emits. It outlives its task's handle, and is for one thread at
/// a time.
pub struct chipfork_items(Mutex<Reader>);

struct Reader {
    items: Items<Vec<u8>>,
    /// Kept so that C can borrow it.
    last: Option<Vec<u8>>,
}

/// A reader of one rank's items. Outside a group, `rank` is 0.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_task_items(
    task: Option<&chipfork_task>,
    rank: u32,
    items: Option<&mut *mut chipfork_items>,
) -> chipfork_status {
    create(items, "items", || {
        let items = required(task, "task")?.items(rank as usize)?;
        Ok(chipfork_items(Mutex::new(Reader { items, last: None })))
    })
}

/// Waits for the next item, and lends it until the next call. The bytes may be unaligned. After the
/// last item, `data` is NULL; a task that has failed first gives its error, once. After the timeout
/// it gives `DEADLINE_EXCEEDED`, and the task goes on.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_items_next(
    items: Option<&chipfork_items>,
    timeout_ns: u64,
    data: Option<&mut *const c_void>,
    bytes: Option<&mut usize>,
) -> chipfork_status {
    answer(data, "data", || {
        let (items, bytes) = (required(items, "items")?, required(bytes, "bytes")?);
        let mut reader = items.0.lock().unwrap_or_else(PoisonError::into_inner);
        reader.last = reader.items.next_timeout(duration(timeout_ns))?;
        *bytes = reader.last.as_ref().map_or(0, Vec::len);
        Ok(reader.last.as_ref().map_or(std::ptr::null(), |item| item.as_ptr().cast()))
    })
}

/// Frees the handle. Before the end, that tells the kernel to stop; its worker is not killed.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_items_release(items: Option<Box<chipfork_items>>) -> chipfork_status {
    release(items, "items")
}
