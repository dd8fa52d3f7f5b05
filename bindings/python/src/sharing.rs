//! A window's memory on its way to another runtime.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;

use chipfork::Error;
use pyo3::prelude::*;

use crate::error::{blocking, invalid};

#[pyclass(frozen, module = "chipfork._native")]
pub(crate) struct WindowHandle(pub(crate) chipfork::WindowHandle);

fn duplicate(socket: RawFd) -> chipfork::Result<UnixStream> {
    if socket < 0 {
        return Err(invalid("the socket is closed"));
    }
    // SAFETY: the caller keeps the socket open during the call.
    let copy = unsafe { BorrowedFd::borrow_raw(socket) }.try_clone_to_owned();
    copy.map(UnixStream::from).map_err(|cause| Error::system("duplicate a socket", cause))
}

#[pymethods]
impl WindowHandle {
    fn send(&self, py: Python<'_>, socket: RawFd) -> PyResult<()> {
        blocking(py, || self.0.send(&duplicate(socket)?))
    }

    #[staticmethod]
    fn receive(py: Python<'_>, socket: RawFd) -> PyResult<Self> {
        blocking(py, || chipfork::WindowHandle::receive(&duplicate(socket)?).map(Self))
    }
}
