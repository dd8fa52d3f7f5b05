//! Buffers and windows, as bytes.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use chipfork::{Access, Arg, Grant, Window};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyList;
use smallvec::SmallVec;

use crate::error::{OrRaise, blocking, duration, invalid};
use crate::memory::Memory;
use crate::sharing::WindowHandle;

#[pyclass(frozen, module = "chipfork._native")]
pub(crate) struct Buffer {
    pub(crate) bytes: chipfork::Buffer<u8>,
    window: Option<Arc<Mutex<Window<u8>>>>,
}

/// A buffer, and 1 if a task reads it, 2 if it writes it, 3 for both, or 4 for both durably.
pub(crate) type Use<'py> = (Bound<'py, Buffer>, u8);
/// The buffers that a task uses.
pub(crate) type Uses<'py> = SmallVec<[Use<'py>; 4]>;

/// Faster than extracting a `Vec`, which takes any sequence.
pub(crate) fn uses_in<'py>(list: &Bound<'py, PyList>) -> PyResult<Uses<'py>> {
    let mut uses = Uses::new();
    for each in list {
        uses.push(each.extract()?);
    }
    Ok(uses)
}

pub(crate) fn arg((buffer, access): &Use<'_>) -> Arg {
    buffer.get().bytes.arg(match access {
        1 => Access::Read,
        2 => Access::Write,
        4 => Access::ReadWriteDurable,
        _ => Access::ReadWrite,
    })
}

/// Evaluates `$body` with `$type` as some type of `$width` bytes, the size of a dtype.
macro_rules! with_width {
    ($width:expr, $type:ident => $body:expr) => {
        $crate::buffer::with_width!($width, $type => $body; 1 u8, 2 u16, 4 u32, 8 [u32; 2], _ [u64; 2])
    };
    ($width:expr, $type:ident => $body:expr; $($bytes:tt $each:ty),*) => {
        match $width {
            $($bytes => {
                type $type = $each;
                $body
            })*
        }
    };
}
pub(crate) use with_width;

fn grant(writable: bool) -> Grant {
    if writable { Grant::ReadWrite } else { Grant::Read }
}

/// `peers` are chips, each with whether it may write.
pub(crate) fn grants(peers: Vec<(usize, bool)>) -> Vec<(usize, Grant)> {
    peers.into_iter().map(|(peer, writable)| (peer, grant(writable))).collect()
}

impl From<chipfork::Buffer<u8>> for Buffer {
    fn from(bytes: chipfork::Buffer<u8>) -> Self {
        Self { bytes, window: None }
    }
}

impl From<Window<u8>> for Buffer {
    fn from(window: Window<u8>) -> Self {
        Self { bytes: window.as_ref().clone(), window: Some(Arc::new(Mutex::new(window))) }
    }
}

impl Buffer {
    /// Whether an array of these bytes is a view of this very buffer.
    fn overlaps(&self, start: usize, len: usize) -> bool {
        let own = self.bytes.as_ptr().map(|own| own as usize);
        own.is_some_and(|own| own < start + len && start < own + self.bytes.len())
    }

    fn window(&self) -> chipfork::Result<MutexGuard<'_, Window<u8>>> {
        let window = self.window.as_ref().ok_or_else(|| invalid("it is not a whole window"))?;
        Ok(window.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// The start and length of an array's bytes.
fn extent(array: &PyBuffer<u8>, is_written: bool) -> PyResult<(usize, usize)> {
    if !array.is_c_contiguous() || is_written && array.readonly() {
        return Err(invalid("the array must be contiguous, and writable if written")).or_raise();
    }
    Ok(((array.buf_ptr() as usize).max(1), array.len_bytes()))
}

#[pymethods]
impl Buffer {
    #[getter]
    fn backing(&self) -> String {
        self.bytes.backing().to_string()
    }

    #[getter]
    fn owner(&self) -> Option<usize> {
        self.bytes.owner()
    }

    #[getter]
    fn name(&self) -> Option<&str> {
        self.bytes.name()
    }

    fn __len__(&self) -> usize {
        self.bytes.len()
    }

    fn __str__(&self) -> String {
        self.bytes.id().to_string()
    }

    fn slice(&self, start: usize, end: usize) -> PyResult<Self> {
        self.bytes.slice(start..end).map(Self::from).or_raise()
    }

    fn mark_valid(&self) -> PyResult<()> {
        self.bytes.mark_valid().or_raise()
    }

    /// Waits for the tasks that use it, and returns its memory.
    fn view(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Memory> {
        let timeout = duration(timeout)?;
        blocking(py, || match self.bytes.backing().is_host() {
            true => self.bytes.wait_timeout(Access::ReadWrite, timeout),
            // This fails for a chip's memory, with the runtime's own error.
            false => self.bytes.read().map(drop),
        })?;
        let start = self.bytes.as_ptr().ok_or_else(|| invalid("it is device memory")).or_raise()?;
        let guard = Box::new(self.bytes.clone());
        Ok(Memory::of_host(start, self.bytes.len() as u64, true, guard))
    }

    fn download(&self, py: Python<'_>, array: PyBuffer<u8>) -> PyResult<()> {
        let (start, len) = extent(&array, true)?;
        let copy = self.overlaps(start, len).then(|| blocking(py, || self.bytes.to_vec()));
        // SAFETY: `array` holds these bytes in place, and no reference to the buffer's covers them.
        let destination = unsafe { std::slice::from_raw_parts_mut(start as _, len) };
        match copy.transpose()? {
            Some(copy) if copy.len() == len => {
                destination.copy_from_slice(&copy);
                Ok(())
            }
            Some(_) => Err(invalid("the array has another size than the buffer")).or_raise(),
            None => blocking(py, || self.bytes.download(destination)),
        }
    }

    fn upload(&self, py: Python<'_>, array: PyBuffer<u8>) -> PyResult<()> {
        let (start, len) = extent(&array, false)?;
        // SAFETY: `array` holds these bytes in place.
        let source = unsafe { std::slice::from_raw_parts(start as *const u8, len) };
        if self.overlaps(start, len) {
            return blocking(py, || self.bytes.upload(&Vec::from(source)));
        }
        blocking(py, || self.bytes.upload(source))
    }

    /// Grows a window to `len` bytes, and returns all of it.
    fn grow(&self, py: Python<'_>, len: usize) -> PyResult<Self> {
        blocking(py, || {
            let mut window = self.window()?;
            window.grow(len)?;
            Ok(Self { bytes: window.as_ref().clone(), window: self.window.clone() })
        })
    }

    fn set_grant(&self, py: Python<'_>, peer: usize, writable: Option<bool>) -> PyResult<()> {
        blocking(py, || self.window()?.set_grant(peer, writable.map(grant)))
    }

    fn export(&self, py: Python<'_>) -> PyResult<WindowHandle> {
        // SAFETY: Python's `export` passes this contract on to its caller.
        blocking(py, || unsafe { self.window()?.export() }.map(WindowHandle))
    }
}
