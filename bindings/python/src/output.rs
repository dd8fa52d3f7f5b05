//! Noticing that a worker has printed, so that a task which has not need flush nothing.
//!
//! Python's streams do not say whether they hold anything. So the `write` of each, and of its
//! buffer, gets a wrapper. That is native, to stay out of tracebacks and debuggers.
#![allow(unsafe_code)]

use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::exceptions::PyTypeError;
use pyo3::ffi::{self, PyObject};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::gil;
use crate::guard::Guard;

/// It is used only under the GIL.
static IS_WRITTEN: AtomicBool = AtomicBool::new(true);
static STREAMS: PyOnceLock<[Stream; 2]> = PyOnceLock::new();

struct Stream {
    in_sys: Guard,
    /// Whoever gives it a `flush` of their own, or removes our `write`, changes their number.
    attributes: Py<PyDict>,
    attribute_count: usize,
}

impl Stream {
    fn watch(py: Python<'_>, name: &str) -> PyResult<Self> {
        let sys = py.import("sys")?;
        let stream = sys.getattr(name)?;
        if !stream.get_type().is(py.import("io")?.getattr("TextIOWrapper")?) {
            return Err(PyTypeError::new_err("only Python's own streams can be watched"));
        }
        note_writes(&stream.getattr("buffer")?)?;
        note_writes(&stream)?;
        let attributes = stream.getattr("__dict__")?.cast_into::<PyDict>()?;
        Ok(Self {
            in_sys: Guard::of_entry(sys.dict(), PyString::intern(py, name).into_any())?,
            attribute_count: attributes.len(),
            attributes: attributes.unbind(),
        })
    }

    fn is_watched(&self, py: Python<'_>) -> bool {
        self.in_sys.holds(py) && self.attributes.bind(py).len() == self.attribute_count
    }
}

/// Gives `file` a built-in method of its own. Like the one that it hides, it is bound to the file,
/// and so is pickled as that file's `write`.
fn note_writes(file: &Bound<'_, PyAny>) -> PyResult<()> {
    static mut WRITE: ffi::PyMethodDef = ffi::PyMethodDef {
        ml_name: c"write".as_ptr(),
        ml_meth: ffi::PyMethodDefPointer { PyCFunction: write },
        ml_flags: ffi::METH_O,
        ml_doc: null(),
    };
    if file.getattr("__dict__")?.contains("write")? || !file.get_type().hasattr("write")? {
        return Err(PyTypeError::new_err("only the `write` of a file's class can be watched"));
    }
    // SAFETY: the definition is static and never written, and the call returns a new reference.
    let method = unsafe {
        let method = ffi::PyCFunction_NewEx(&raw mut WRITE, file.as_ptr(), null_mut());
        Bound::from_owned_ptr_or_err(file.py(), method)?
    };
    file.setattr("write", method)
}

unsafe extern "C" fn write(file: *mut PyObject, data: *mut PyObject) -> *mut PyObject {
    // SAFETY: Python calls a method with the GIL held, and lends it both objects.
    let (py, file, data) = unsafe {
        let py = Python::assume_attached();
        (py, Bound::from_borrowed_ptr(py, file), Bound::from_borrowed_ptr(py, data))
    };
    let count = gil::getattr(&file.get_type(), intern!(py, "write"))
        .and_then(|write| gil::call(&write, &PyTuple::new(py, [file, data])?));
    // Afterwards, since another thread may flush while this one writes.
    mark_output();
    count.map(Bound::into_ptr).unwrap_or_else(|error| {
        error.restore(py);
        null_mut()
    })
}

/// Begins to watch `sys.stdout` and `sys.stderr`. If that fails, they always count as written.
#[pyfunction]
pub(crate) fn watch_output(py: Python<'_>) {
    if let (Ok(out), Ok(err)) = (Stream::watch(py, "stdout"), Stream::watch(py, "stderr")) {
        STREAMS.get_or_init(py, || [out, err]);
    }
}

/// Has the next [`take_output_mark`] say true.
#[pyfunction]
pub(crate) fn mark_output() {
    IS_WRITTEN.store(true, Ordering::Relaxed);
}

/// Whether either stream may have been written since the last call.
pub(crate) fn take_output_mark(py: Python<'_>) -> bool {
    let are_watched = STREAMS.get(py).is_some_and(|both| both.iter().all(|it| it.is_watched(py)));
    // A stream that was replaced is not flushed, so the mark stays until it is back.
    let is_written = IS_WRITTEN.load(Ordering::Relaxed);
    IS_WRITTEN.store(!are_watched, Ordering::Relaxed);
    is_written || !are_watched
}
