//! C's own pointers and functions, which the library keeps and calls.
#![allow(unsafe_code)]

use std::ffi::c_void;

/// Frees what `data` points to. An exception that leaves it aborts the worker.
pub type chipfork_destroy_fn = Option<unsafe extern "C-unwind" fn(data: *mut c_void)>;

/// A pointer that is only ever handed back to C.
pub(crate) struct UserData(pub(crate) *mut c_void);

// SAFETY: it is never read here, and the header says on which threads C gets it back.
unsafe impl Send for UserData {}

impl UserData {
    /// A closure that used the field would capture only that, which is not `Send`.
    pub(crate) fn pointer(&self) -> *mut c_void {
        self.0
    }
}

/// A pointer of C's, which a drop destroys: a worker's state, or offered memory.
pub(crate) struct Owned {
    pub(crate) data: UserData,
    destroy: chipfork_destroy_fn,
}

impl Owned {
    /// # Safety
    /// It must be sound to call `destroy` with `data` once.
    pub(crate) unsafe fn new(data: *mut c_void, destroy: chipfork_destroy_fn) -> Self {
        Self { data: UserData(data), destroy }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: the promise of `new`.
            without_unwinding(&mut || unsafe { destroy(self.data.pointer()) });
        }
    }
}

/// Calls C. An exception cannot leave an `extern "C"` function: it aborts the process right here.
#[allow(improper_ctypes_definitions)]
pub(crate) extern "C" fn without_unwinding<T>(function: &mut dyn FnMut() -> T) -> T {
    function()
}
