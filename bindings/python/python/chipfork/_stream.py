"""Streams, and the workers and chips whose main streams take kernels."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from . import _layout, _native
from ._buffer import Buffer, Grant, Window, Written, access_of, as_buffer, copy_ends, is_writable
from ._dtypes import dtype_of
from ._errors import WorkerId, error, expect, invalid, worker_id
from ._layout import ShapeLike, count
from ._messages import index_of
from ._persistent import check_name
from ._recording import Input
from ._session import Session
from ._sharing import WindowHandle
from ._task import Task
from ._waits import wait_in_slices

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ._dtypes import DTypeLike


T = TypeVar("T")
Path = str | os.PathLike[str]


class Signal:
    """A 64-bit word that streams and the application write and wait for, outside inferred order."""

    def __init__(self, native: _native.Signal) -> None:
        self._native = native

    def get(self) -> int:
        """Its value now."""
        return self._native.get()

    def set(self, value: int) -> None:
        """Writes `value` now, and releases the streams that wait for it or less."""
        self._native.set(count(value, "a signal's value"))

    def wait(self, value: int, timeout: float | None = None) -> int:
        """Waits until it is `value` or more, and returns what it is then."""
        wanted = count(value, "a signal's value")
        return wait_in_slices(
            lambda seconds: self._native.wait(wanted, seconds), timeout, "the signal"
        )


class DeviceKernel:
    """Source or a compiled module, from `Runtime.device_kernel`, for `Stream.launch`."""

    def __init__(self, native: _native.DeviceKernel) -> None:
        self._native = native


class Stream:
    """An in-order queue of tasks on one worker.

    A task also waits for earlier tasks on any stream whose bytes it reads or writes. Submitting
    returns at once unless the stream is full. It raises, and nothing runs, if a rule is broken:
    `UNSUPPORTED_ENDPOINT_RELATION` for a buffer that the worker cannot reach, `ACCESS_DENIED` for a
    write that is not granted, `ALIASED_WRITE` if a written range overlaps another argument,
    `BACKING_LOST` for memory that died with its worker, `FOREIGN_RUNTIME` for another runtime's
    handle, and `WORKER_DIED` if the worker is gone for good.
    """

    def __init__(self, session: Session, native: _native.Stream) -> None:
        self._session, self._native = session, native

    def with_deadline(self, seconds: float) -> Self:
        """The same, giving each task so long from its submission.

        A kernel that is late sees `context().should_stop()`; if it goes on, its worker is killed.
        """
        limited = copy.copy(self)
        limited._native = self._native.with_deadline(seconds)
        return limited

    def with_label(self, label: str) -> Self:
        """The same, giving each task a label for its errors, `inspect` and the timeline.

        Raises `LIMIT_EXCEEDED` past 256 bytes of UTF-8.
        """
        labelled = copy.copy(self)
        labelled._native = self._native.with_label(label)
        return labelled

    def copy(self, source: Buffer, destination: Buffer) -> Task[None]:
        """Copies between two buffers that this worker can reach.

        Raises `TYPE_MISMATCH` if their dtypes differ, and `INVALID_ARGUMENT` if their sizes do.
        """
        return Task(self._session, self._native.copy(*copy_ends(source, destination)))

    def fill(self, destination: Buffer, value: complex) -> Task[None]:
        """Sets every element to `value`. Raises `TYPE_MISMATCH` if the dtype cannot hold it."""
        element = as_buffer(destination)._elements(value)
        if element.size != 1:
            raise invalid(f"a fill takes one value, not {element.size}")
        return Task(self._session, self._native.fill(destination._native, element.tobytes()))

    def inject(self, destination: Buffer, values: ArrayLike) -> Task[None]:
        """Writes a few values at the start of `destination`. They travel in the task itself.

        Raises `OUT_OF_BOUNDS` if they do not fit, `TYPE_MISMATCH` if the dtype cannot hold them, and
        `NOT_SUPPORTED` if they are too many for a task.
        """
        payload = as_buffer(destination)._elements(values)
        if payload.nbytes > destination.nbytes:
            raise error("OUT_OF_BOUNDS", f"{payload.size} values do not fit in {destination!r}")
        return Task(self._session, self._native.inject(destination._native, payload.tobytes()))

    def read_file(
        self, path: Path, destination: Buffer, *, offset: int = 0, buffered: bool = False
    ) -> Task[int]:
        """Fills `destination` from a file. Its value is the bytes read: fewer at the file's end.

        With `buffered` it never uses direct I/O. The task fails with `IO` if the file does.
        """
        return self._transfer(destination, path, offset, buffered, False)

    def write_file(
        self, source: Buffer, path: Path, *, offset: int = 0, buffered: bool = False
    ) -> Task[int]:
        """As `read_file`, to a file that is created if need be and never truncated."""
        return self._transfer(source, path, offset, buffered, True)

    def wait_value(self, signal: Signal, value: int) -> Task[None]:
        """Holds this stream until `signal` is `value` or more."""
        return Task(
            self._session,
            self._native.wait_value(expect(Signal, signal)._native, count(value, "a value")),
        )

    def write_value(self, signal: Signal, value: int) -> Task[None]:
        """Writes `value` to `signal` once the stream's earlier tasks have ended, well or not."""
        handle = self._native.write_value(expect(Signal, signal)._native, count(value, "a value"))
        return Task(self._session, handle)

    def launch(
        self,
        kernel: DeviceKernel,
        /,
        *args: object,
        blocks: int | Sequence[int],
        threads: int | Sequence[int],
        shared_bytes: int = 0,
    ) -> Task[None]:
        """Runs a device kernel on buffers, NumPy scalars, `bytes` and a graph's inputs.

        Nothing can check that it takes just these arguments and stays within them. Raises
        `INVALID_ARGUMENT` for any other, and `NOT_SUPPORTED` if the chip cannot run it. The task
        fails with `KERNEL_COMPILE_FAILED` and a `log`, or `DISPATCH_FAILED` if the driver refuses it.
        """
        grid = _extent(blocks), _extent(threads), count(shared_bytes, "shared_bytes", 2**32)
        handle = self._native.launch(
            expect(DeviceKernel, kernel)._native, grid, list(map(_parameter, args))
        )
        return Task(self._session, handle)

    def _transfer(
        self, buffer: Buffer, path: Path, offset: int, buffered: bool, is_write: bool
    ) -> Task[int]:
        file = os.fsdecode(path), count(offset, "an offset"), buffered
        return Task(self._session, self._native.transfer(as_buffer(buffer)._native, file, is_write))


def _extent(extent: int | Sequence[int]) -> list[int]:
    lengths = [count(length, "a grid's length", 2**32) for length in _layout.dimensions(extent)]
    if not 1 <= len(lengths) <= 3:
        raise invalid(f"a grid has 1 to 3 dimensions, not {len(lengths)}")
    return [*lengths, 1, 1][:3]


def _parameter(value: object) -> tuple[_native.Buffer, int] | _native.Input | bytes:
    if isinstance(value, Buffer | Written):
        buffer, access = access_of(value)
        return buffer._native, access
    return value._in_form(_c_bytes) if isinstance(value, Input) else _c_bytes(value)


def _c_bytes(value: object) -> bytes:
    if isinstance(value, _layout.numpy().generic):
        return bytes(value.tobytes())
    if isinstance(value, bytes):
        return value
    raise invalid(f"{value!r} has no size in C; pass a NumPy scalar such as np.int32(n), or bytes")


class Worker(Stream):
    """A host worker, or a chip's. After a restart it refers to the replacement."""

    def __init__(self, session: Session, index: int) -> None:
        self._raw_id = isinstance(self, Chip), index
        super().__init__(session, session.native.stream(self._raw_id, 0))
        self._senders = [index_of(self.id)]

    @property
    def id(self) -> WorkerId:
        """Its id, as events and errors name it."""
        return worker_id(*self._raw_id)

    @property
    def pid(self) -> int:
        """Its process. It waits for a replacement, and raises `WORKER_DIED` if none is coming."""
        return self._session.native.pid(self._raw_id)

    def wait_ready(self, timeout: float | None = None) -> int:
        """Waits until it, or its replacement, takes tasks. Returns its incarnation.

        Raises `WORKER_DIED` if none is coming.
        """
        return self._session.native.wait_ready(self._raw_id, timeout)

    def wait_standby(self, timeout: float | None = None) -> int:
        """Waits until its standby has imported all that it has so far. Returns the standby's pid.

        Raises `INVALID_ARGUMENT` unless the runtime was started with `standby=True`.
        """
        return self._session.native.wait_standby(self._raw_id, timeout)

    def restart(self) -> None:
        """Kills it, whatever it is doing, and starts a replacement outside the restart budget.

        Under `restart="group"` its whole group restarts. Later tasks go to the replacement. Earlier
        ones fail with `WORKER_DIED`, which `sync` and `close` do not raise. Raises `WORKER_DIED` if
        it is gone for good.
        """
        self._session.native.restart(self._raw_id)

    def free_persistent(self, name: str) -> bool:
        """Frees its persistent memory called `name`, and returns whether there was any.

        The name is free at once. The memory stays while the worker holds an array of it.
        """
        return self._session.native.free_persistent(self._raw_id, check_name(name))

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Task[T]:
        """Runs `function` in this worker. Buffers arrive as arrays, and all else as copies.

        A task among the arguments arrives as its result. Raises pickle's own error for what cannot
        travel. The task fails with `KERNEL_FAILED` if the function raises, with `WORKER_DIED`, or
        with `UPSTREAM_FAILED` if what it reads is invalid, or a task among its arguments has failed.
        """
        session = self._session
        handle = self._native.submit(session, session.functions, function, args, kwargs)
        # With every argument given, Python calls the constructor by a shorter way.
        return Task(session, handle, self._senders, None)

    def __repr__(self) -> str:
        return f"<{self.id}>"


class Chip(Worker):
    """A worker with memory of its own, and more streams."""

    @property
    def index(self) -> int:
        """Its index in `Runtime.chips`."""
        return self._raw_id[1]

    @property
    def info(self) -> dict[str, Any]:
        """What it is and can do: `backend`, `name`, `identity`, `memory`, `capabilities`, ..."""
        return dict(json.loads(self._session.native.chip_info(self.index)))

    def memory(self) -> dict[str, int]:
        """Its `free` and its `total` memory, in bytes."""
        return dict(json.loads(self._session.native.chip_memory(self.index)))

    def stream(self, index: int) -> Stream:
        """One of its streams, which advance independently. Number 0 is the chip's own.

        Raises `INVALID_ARGUMENT` past `streams_per_chip`.
        """
        native = self._session.native.stream(self._raw_id, count(index, "a stream's index"))
        return Stream(self._session, native)

    def device_malloc(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """A buffer that only this chip can reach. It is lost if the chip's worker dies.

        Raises as `Runtime.fork_shm` does.
        """
        shape, dtype, nbytes = _layout.measure(shape, dtype)
        native = self._session.native.device_malloc(self.index, nbytes)
        return Buffer(self._session, native, shape, dtype)

    def vmm_window(
        self,
        shape: ShapeLike,
        dtype: DTypeLike,
        peers: Iterable[int] | Mapping[int, Grant] = (),
        *,
        capacity: int | None = None,
    ) -> Window:
        """A buffer that the chips in `peers` may read; `{1: "read_write"}` lets chip 1 write too.

        Its first axis can `grow` to `capacity`. Raises `NOT_SUPPORTED` if the chip has no windows,
        and otherwise as `Runtime.fork_shm` does.
        """
        shape, dtype, nbytes = _layout.measure(shape, dtype)
        length = shape[0] if shape else 1
        capacity = length if capacity is None else capacity
        if capacity < length:
            raise invalid(f"a capacity of {capacity} is too small for the shape {shape}")
        most = _layout.measure((capacity, *shape[1:]), dtype)[2]
        native = self._session.native.vmm_window(self.index, nbytes, most, _grants(peers))
        window = Window(self._session, native, shape, dtype)
        window._capacity = capacity
        return window

    def import_window(
        self,
        handle: WindowHandle,
        shape: ShapeLike,
        dtype: DTypeLike,
        peers: Iterable[int] | Mapping[int, Grant] = (),
    ) -> Window:
        """The bytes behind `handle` as a window of this chip, which cannot grow. One length may be -1.

        The rule of `Window.export` holds here too, and you must trust the process that exported it.
        Raises `NOT_SUPPORTED` if it is another backend's, and `INVALID_ARGUMENT` for another size.
        """
        exported, dtype = expect(WindowHandle, handle)._native, dtype_of(dtype)
        native = self._session.native.import_window(self.index, exported, _grants(peers))
        lengths = _layout.completed(shape, len(native) // dtype.itemsize)
        if _layout.measure(lengths, dtype)[2] != len(native):
            raise invalid(f"the window's {len(native)} bytes are not {dtype} of the shape {shape}")
        window = Window(self._session, native, lengths, dtype)
        window._capacity = lengths[0] if lengths else 1
        return window


def _grants(peers: Iterable[int] | Mapping[int, Grant]) -> list[tuple[int, bool]]:
    """Each peer, with whether it may write."""
    grants = peers if isinstance(peers, Mapping) else dict.fromkeys(peers, "read")
    return [(count(peer, "a peer"), is_writable(grant)) for peer, grant in grants.items()]
