//! Memory that Python can use, through the buffer protocol and DLPack.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::{BorrowedFd, RawFd};

use chipfork::backend::Span;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use rustix::mm::{MapFlags, ProtFlags};

use crate::dlpack;

/// Whatever keeps a range mapped.
pub(crate) type MappingGuard = Box<dyn Send + Sync>;

/// A range of bytes that stays mapped for as long as this lives. Every array has one as its base.
#[pyclass(frozen, module = "chipfork._native")]
pub(crate) struct Memory {
    /// A host address, a device pointer or a `cl_mem`.
    pub(crate) base: u64,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) on_host: bool,
    #[pyo3(get)]
    pub(crate) writable: bool,
    pub(crate) _guard: MappingGuard,
}

impl Memory {
    pub(crate) fn of_host(start: *const u8, len: u64, writable: bool, guard: MappingGuard) -> Self {
        Self { base: start as u64, offset: 0, len, on_host: true, writable, _guard: guard }
    }

    pub(crate) fn of_span(span: Span, writable: bool, guard: MappingGuard) -> Self {
        let Span { region, offset, len, .. } = span;
        match span.host_pointer() {
            Ok(start) => Self::of_host(start, len, writable, guard),
            Err(_) => {
                Self { base: region.device, offset, len, on_host: false, writable, _guard: guard }
            }
        }
    }
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { base, len, on_host, writable, .. } = *this.get();
        if !on_host {
            return Err(PyBufferError::new_err("the CPU cannot address this chip's memory"));
        }
        let read_only = c_int::from(!writable);
        // SAFETY: Python passes a view to fill. That holds `this`, and so keeps the range mapped.
        check(this.py(), unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), base as _, len as _, read_only, flags)
        })
    }

    /// A DLPack capsule of all its bytes, as a C-contiguous tensor.
    fn dlpack<'py>(
        this: Bound<'py, Self>,
        shape: Vec<i64>,
        dtype: (u8, u8),
        device: (i32, i32),
        versioned: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Self { base, offset, writable, .. } = *this.get();
        dlpack::export(this.into_any(), (base, offset), writable, shape, dtype, device, versioned)
    }
}

struct FileMapping {
    address: usize,
    len: usize,
}

impl Drop for FileMapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own, and each view of it keeps this value alive.
        let _ = unsafe { rustix::mm::munmap(self.address as _, self.len) };
    }
}

/// Maps the start of an open file, shared. Unlike the module `mmap`, it keeps no descriptor.
#[pyfunction]
pub(crate) fn map_file(descriptor: RawFd, len: usize) -> io::Result<Memory> {
    if descriptor < 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the caller keeps the file open during the call, and Linux chooses a free range.
    let start = unsafe {
        let file = BorrowedFd::borrow_raw(descriptor);
        rustix::mm::mmap(std::ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0)?
    };
    let guard = Box::new(FileMapping { address: start as usize, len });
    Ok(Memory::of_host(start.cast::<u8>(), len as u64, true, guard))
}

/// Gives a Python class the buffer protocol of what its `numpy` method returns.
#[pyclass(frozen, subclass, module = "chipfork._native")]
pub(crate) struct Exporter;

#[pymethods]
impl Exporter {
    #[new]
    #[pyo3(signature = (*_arguments))]
    fn new(_arguments: &Bound<'_, PyAny>) -> Self {
        Self
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let array = crate::gil::call0(&this.getattr("numpy")?)?;
        // SAFETY: Python passes a view to fill. That holds the array, and is released through it.
        check(this.py(), unsafe { ffi::PyObject_GetBuffer(array.as_ptr(), view, flags) })
    }
}

fn check(py: Python<'_>, status: c_int) -> PyResult<()> {
    if status == 0 { Ok(()) } else { Err(PyErr::fetch(py)) }
}
