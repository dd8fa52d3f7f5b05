//! The communicator, on Python's arrays.
#![allow(unsafe_code)]

use std::sync::{Mutex, OnceLock, PoisonError};

use chipfork::backend::Span;
use chipfork::{Call, Code, Communicator, Error, Received, WorkerInfo};
use pyo3::prelude::*;

use crate::array::{Array, nothing};
use crate::element::reduce_op;
use crate::error::{OrRaise, blocking, duration, invalid};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

static OF_THIS_WORKER: OnceLock<Communicator> = OnceLock::new();

/// Keeps the worker's communicator where every thread finds it.
pub(crate) fn keep(worker: &WorkerInfo) {
    OF_THIS_WORKER.get_or_init(|| worker.comm());
}

fn whole<T: TryFrom<i64>>(number: i64, what: &str) -> PyResult<T> {
    T::try_from(number).map_err(|_| invalid(format!("{number} cannot be a {what}"))).or_raise()
}

fn sender(rank: Option<i64>) -> PyResult<Option<usize>> {
    rank.map(|rank| whole(rank, "rank")).transpose()
}

/// The sender, and the number of the caller's elements.
fn summary(received: Received, width: usize) -> (usize, usize) {
    (received.source, received.count / width)
}

#[pyclass(frozen, module = "chipfork._native")]
pub(crate) struct Comm(Communicator);

impl Comm {
    /// Makes a collective call, with `array` as the one that it may write.
    fn run(&self, py: Python<'_>, call: Call<'_>, array: Array) -> PyResult<()> {
        let element = array.element;
        // SAFETY: the callers hold the spans' arrays. As with any library that releases the GIL,
        // keeping other threads off them is left to the program.
        blocking(py, || unsafe { self.0.call(call, element) })?;
        array.finish(py)
    }

    /// The root's rank, and whether it is this one.
    fn root(&self, root: i64) -> PyResult<(usize, bool)> {
        let root = whole(root, "root")?;
        Ok((root, self.0.rank().or_raise()? == root))
    }
}

fn pair(source: Object<'_, '_>, destination: Object<'_, '_>) -> PyResult<(Array, Array)> {
    let (source, destination) = (Array::of(source, false)?, Array::of(destination, true)?);
    source.check_matches(&destination).or_raise()?;
    Ok((source, destination))
}

fn spans(source: &Array, destination: &Array) -> (Span, Span) {
    (source.span, destination.span)
}

#[pymethods]
impl Comm {
    #[new]
    fn new() -> PyResult<Self> {
        let missing = || Error::new(Code::InvalidProgram, "only a worker has a communicator");
        OF_THIS_WORKER.get().cloned().map(Self).ok_or_else(missing).or_raise()
    }

    fn rank(&self) -> PyResult<usize> {
        self.0.rank().or_raise()
    }

    fn size(&self) -> PyResult<usize> {
        self.0.size().or_raise()
    }

    fn subset(&self, ranks: Vec<i64>) -> PyResult<Self> {
        let ranks: PyResult<Vec<usize>> = ranks.into_iter().map(|it| whole(it, "rank")).collect();
        self.0.subset(&ranks?).map(Self).or_raise()
    }

    fn channel(&self, channel: i64) -> PyResult<Self> {
        Ok(Self(self.0.channel(whole(channel, "channel")?)))
    }

    fn with_timeout(&self, seconds: f64) -> PyResult<Self> {
        Ok(Self(self.0.with_timeout(duration(Some(seconds))?)))
    }

    fn pinned(&self) -> PyResult<Self> {
        self.0.pinned().map(Self).or_raise()
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.barrier())
    }

    fn all_reduce(&self, data: Object<'_, '_>, op: &str) -> PyResult<()> {
        let (op, array) = (reduce_op(op).or_raise()?, Array::of(data, true)?);
        array.check_reducible().or_raise()?;
        self.run(data.py(), Call::AllReduce { data: array.span, op }, array)
    }

    fn reduce(&self, data: Object<'_, '_>, op: &str, root: i64) -> PyResult<()> {
        let (op, (root, is_root)) = (reduce_op(op).or_raise()?, self.root(root)?);
        let array = Array::of(data, is_root)?;
        array.check_reducible().or_raise()?;
        self.run(data.py(), Call::Reduce { data: array.span, op, root }, array)
    }

    fn broadcast(&self, data: Object<'_, '_>, root: i64) -> PyResult<()> {
        let (root, is_root) = self.root(root)?;
        let array = Array::of(data, !is_root)?;
        self.run(data.py(), Call::Broadcast { data: array.span, root }, array)
    }

    fn gather(&self, source: Object<'_, '_>, whole: Object<'_, '_>, root: i64) -> PyResult<()> {
        let (py, (root, is_root)) = (source.py(), self.root(root)?);
        if !is_root {
            let own = Array::of(source, false)?;
            return self.run(
                py,
                Call::Gather { source: own.span, destination: nothing(), root },
                own,
            );
        }
        let (from, to) = pair(source, whole)?;
        let (source, destination) = spans(&from, &to);
        self.run(py, Call::Gather { source, destination, root }, to)
    }

    fn scatter(&self, whole: Object<'_, '_>, part: Object<'_, '_>, root: i64) -> PyResult<()> {
        let (py, (root, is_root)) = (part.py(), self.root(root)?);
        if !is_root {
            let own = Array::of(part, true)?;
            return self.run(
                py,
                Call::Scatter { source: nothing(), destination: own.span, root },
                own,
            );
        }
        let (from, to) = pair(whole, part)?;
        let (source, destination) = spans(&from, &to);
        self.run(py, Call::Scatter { source, destination, root }, to)
    }

    fn all_gather(&self, part: Object<'_, '_>, whole: Object<'_, '_>) -> PyResult<()> {
        let (from, to) = pair(part, whole)?;
        let (source, destination) = spans(&from, &to);
        self.run(part.py(), Call::AllGather { source, destination }, to)
    }

    fn reduce_scatter(
        &self,
        whole: Object<'_, '_>,
        part: Object<'_, '_>,
        op: &str,
    ) -> PyResult<()> {
        let (op, (from, to)) = (reduce_op(op).or_raise()?, pair(whole, part)?);
        from.check_reducible().or_raise()?;
        let (source, destination) = spans(&from, &to);
        self.run(part.py(), Call::ReduceScatter { source, destination, op }, to)
    }

    fn all_to_all(
        &self,
        sent: Object<'_, '_>,
        received: Object<'_, '_>,
        source_counts: Option<Vec<i64>>,
        destination_counts: Option<Vec<i64>>,
    ) -> PyResult<()> {
        let (from, to) = pair(sent, received)?;
        let ((source, destination), width) = (spans(&from, &to), from.width());
        if source_counts.is_none() && destination_counts.is_none() && width == 1 {
            return self.run(sent.py(), Call::AllToAll { source, destination }, to);
        }
        let (ranks, item_size) = (self.size()?, from.element.size() as usize * width);
        let counts = |given: Option<Vec<i64>>, span: Span| -> PyResult<Vec<usize>> {
            let len = span.len as usize / item_size;
            match given {
                Some(given) => (given.into_iter())
                    .map(|count| Ok(whole::<usize>(count, "count")?.saturating_mul(width)))
                    .collect(),
                None if len.is_multiple_of(ranks) => Ok(vec![len / ranks * width; ranks]),
                None => {
                    let message = format!("{len} elements cannot be cut into {ranks} equal parts");
                    Err(invalid(message)).or_raise()
                }
            }
        };
        let source_counts = &counts(source_counts, source)?;
        let destination_counts = &counts(destination_counts, destination)?;
        let call = Call::AllToAllUneven { source, source_counts, destination, destination_counts };
        self.run(sent.py(), call, to)
    }

    fn send(&self, data: Object<'_, '_>, to: i64, tag: i64) -> PyResult<()> {
        let (to, tag, array) = (whole(to, "rank")?, whole(tag, "tag")?, Array::of(data, false)?);
        // SAFETY: as in `run`.
        blocking(data.py(), || unsafe { self.0.send_span(array.span, array.element, to, tag) })
    }

    fn recv(&self, data: Object<'_, '_>, rank: Option<i64>, tag: i64) -> PyResult<(usize, usize)> {
        let (from, tag, array) = (sender(rank)?, whole(tag, "tag")?, Array::of(data, true)?);
        // SAFETY: as in `run`.
        let receive = || unsafe { self.0.recv_span(array.span, array.element, from, tag) };
        let received = summary(blocking(data.py(), receive)?, array.width());
        array.finish(data.py()).map(|()| received)
    }

    fn isend(&self, data: Object<'_, '_>, to: i64, tag: i64) -> PyResult<Request> {
        let (to, tag, array) = (whole(to, "rank")?, whole(tag, "tag")?, Array::of(data, false)?);
        // SAFETY: as in `run`; the request holds the array.
        Request::start(data.py(), array, |array| unsafe {
            self.0.isend_span(array.span, array.element, to, tag, array)
        })
    }

    fn irecv(&self, data: Object<'_, '_>, rank: Option<i64>, tag: i64) -> PyResult<Request> {
        let (from, tag, array) = (sender(rank)?, whole(tag, "tag")?, Array::of(data, true)?);
        // SAFETY: as in `run`; the request holds the array.
        Request::start(data.py(), array, |array| unsafe {
            self.0.irecv_span(array.span, array.element, from, tag, array)
        })
    }
}

#[pyclass(frozen, module = "chipfork._native")]
pub(crate) struct Request {
    inner: chipfork::Request<Array>,
    width: usize,
    write_back: Mutex<Option<Py<PyAny>>>,
}

impl Request {
    fn start(
        py: Python<'_>,
        mut array: Array,
        start: impl FnOnce(Array) -> chipfork::Result<chipfork::Request<Array>> + Send,
    ) -> PyResult<Self> {
        let (width, write_back) = (array.width(), Mutex::new(array.write_back.take()));
        Ok(Self { inner: blocking(py, || start(array))?, width, write_back })
    }

    fn finish(&self, py: Python<'_>, received: Received) -> PyResult<(usize, usize)> {
        let write_back = self.write_back.lock().unwrap_or_else(PoisonError::into_inner).take();
        write_back.map(|write_back| crate::gil::call0(write_back.bind(py))).transpose()?;
        Ok(summary(received, self.width))
    }
}

#[pymethods]
impl Request {
    fn wait(&self, py: Python<'_>) -> PyResult<(usize, usize)> {
        self.finish(py, blocking(py, || self.inner.wait())?)
    }

    fn wait_timeout(&self, py: Python<'_>, seconds: f64) -> PyResult<(usize, usize)> {
        let timeout = duration(Some(seconds))?;
        self.finish(py, blocking(py, || self.inner.wait_timeout(timeout))?)
    }

    fn test(&self, py: Python<'_>) -> PyResult<Option<(usize, usize)>> {
        blocking(py, || self.inner.test())?.map(|received| self.finish(py, received)).transpose()
    }
}
