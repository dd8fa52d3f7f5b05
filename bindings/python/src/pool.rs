//! A pool, and the handle to one of its tasks.

use std::sync::{Mutex, PoisonError};
use std::task::Context;
use std::time::Duration;

use chipfork::heap::Parcel;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::buffer::uses_in;
use crate::error::{OrRaise, blocking, duration, exception};
use crate::heap;
use crate::runtime::{RawWorkerId, Runtime};
use crate::stream::Kernel;
use crate::watcher::Watcher;

/// No call but a wait gives up the GIL, since none blocks and another thread would keep it for long.
#[pyclass(frozen, module = "chipfork._native")]
pub(crate) struct Pool(chipfork::Pool);

#[pymethods]
impl Pool {
    #[new]
    fn new(
        runtime: &Runtime,
        workers: Vec<RawWorkerId>,
        retries: u32,
        tasks_per_worker: Option<u64>,
    ) -> PyResult<Self> {
        let pool = runtime.pool(workers).or_raise()?;
        tasks_per_worker.map(|tasks| pool.replace_workers_after(tasks)).transpose().or_raise()?;
        Ok(Self(pool.with_retries(retries)))
    }

    fn submit(
        &self,
        kernel: &Kernel,
        payload: &[u8],
        uses: &Bound<'_, PyList>,
    ) -> PyResult<PoolTask> {
        let task = self.0.submit_dynamic(&kernel.kernel, &kernel.args(&uses_in(uses)?), payload);
        Ok(PoolTask(task.or_raise()?, Mutex::default()))
    }

    fn cancel_queued(&self) {
        self.0.cancel_queued();
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.wait_idle(Duration::MAX))
    }
}

/// With the heap's blocks that its reply names, until that has been decoded.
#[pyclass(frozen, module = "chipfork._native")]
pub(crate) struct PoolTask(chipfork::PoolTask<Vec<u8>>, Mutex<Vec<Parcel>>);

#[pymethods]
impl PoolTask {
    /// Returns the reply or the task's error. Raises only the wait's.
    fn wait<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        let timeout = duration(timeout)?;
        match blocking(py, || self.0.wait_ready(timeout).map(|()| self.0.wait()))? {
            Ok(reply) => {
                if let Some(parcel) = heap::hold(&reply) {
                    self.1.lock().unwrap_or_else(PoisonError::into_inner).push(parcel);
                }
                Ok(PyBytes::new(py, &reply).into_any())
            }
            Err(error) => exception(py, &error),
        }
    }

    fn release_blocks(&self) {
        self.1.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }

    fn is_ready(&self) -> bool {
        self.0.is_finished()
    }

    fn is_running(&self) -> bool {
        self.0.is_running()
    }

    fn cancel(&self) -> bool {
        self.0.cancel()
    }

    /// As `is_ready`. If it is not, `watcher` gets `key` when that may have changed.
    fn watch(&self, watcher: &Watcher, key: u64) -> bool {
        self.0.poll_ready(&mut Context::from_waker(&watcher.waker(key))).is_ready()
    }
}
