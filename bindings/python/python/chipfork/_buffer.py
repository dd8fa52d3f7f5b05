"""Buffers, windows, and the marks that say how a task uses one."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from . import _layout, _native, _values
from ._dtypes import array_type, dtype_of, name_of
from ._errors import Error, error, expect, invalid
from ._layout import Shape, ShapeLike
from ._session import Session, receiving
from ._sharing import WindowHandle

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

Grant = Literal["read", "read_write"]
READ, WRITE, READ_WRITE, DURABLE = 1, 2, 3, 4


class Buffer(_native.Exporter):
    """A C-contiguous array in memory of any backing. A new one reads as zero.

    Slices share the memory. It is freed when the last of them, of its views and of its tasks is
    gone. A kernel may only read it, unless it is passed as `out(buffer)` or `inout(buffer)`.

    Reading it raises `UPSTREAM_FAILED` after a task that writes it has failed, and any use raises
    `BACKING_LOST` once it has died with its worker.
    """

    def __init__(
        self, session: Session, native: _native.Buffer, shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        self._session, self._native, self._shape, self._dtype = session, native, shape, dtype
        self._dtype_name = name_of(dtype)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements, as NumPy has it, even if it was given as PyTorch's."""
        return self._dtype

    @property
    def nbytes(self) -> int:
        """Its size in bytes."""
        return len(self._native)

    @property
    def id(self) -> str:
        """What errors call it, and have as their fact `buffer`. Its slices have the same."""
        return str(self._native)

    @property
    def backing(self) -> str:
        """`"FORK_SHM"`, `"POSIX_SHM"`, `"DEVICE_MALLOC"` or `"VMM_WINDOW"`."""
        return self._native.backing

    @property
    def owner(self) -> int | None:
        """The chip that owns it, unless its backing is a host's."""
        return self._native.owner

    @property
    def name(self) -> str | None:
        """For `POSIX_SHM`, the name that `shm_open` takes."""
        return self._native.name

    def numpy(self, timeout: float | None = None) -> NDArray[Any]:
        """Waits for the tasks so far that use it, and returns a view of a host backing.

        The view only keeps the memory mapped, even past `close`: later tasks do not wait for it.
        Raises `UNSUPPORTED_ENDPOINT_RELATION` for a chip's memory.
        """
        memory = self._native.view(timeout)
        array: NDArray[Any] = array_type(self._dtype_name)[0](self._shape, self._dtype, memory)
        return array

    def to_numpy(self) -> NDArray[Any]:
        """Waits for the tasks that write it, and returns a copy. It works on any backing."""
        array: NDArray[Any] = array_type(self._dtype_name)[0](self._shape, self._dtype)
        self._native.download(_layout.bytes_of(array))
        return array

    def download(self, destination: Any) -> None:
        """As `to_numpy`, into a NumPy array or a PyTorch tensor.

        Raises `INVALID_ARGUMENT` for another shape, and `TYPE_MISMATCH` for another dtype.
        """
        if _values.is_tensor(destination):
            _values.check_dense(destination)
        elif not isinstance(destination, _layout.numpy().ndarray):
            raise invalid(f"a {type(destination).__name__} is no NumPy array or PyTorch tensor")
        if destination.shape != self._shape:
            raise invalid(f"{self!r} cannot fill an array of the shape {tuple(destination.shape)}")
        is_native = getattr(destination.dtype, "isnative", True)
        if _values.dtype_name(destination) != self._dtype_name or not is_native:
            raise Error("TYPE_MISMATCH", f"{self!r} cannot fill an array of {destination.dtype}")
        _values.overwrite(destination, self._native.download)

    def upload(self, values: ArrayLike) -> None:
        """Waits for the tasks that use it, and overwrites it with an array, a tensor or a list.

        It works on any backing.

        Raises `INVALID_ARGUMENT` for another shape, and `TYPE_MISMATCH` for values that its dtype
        cannot hold.
        """
        array = self._elements(values)
        if array.shape != self._shape:
            raise invalid(f"{self!r} cannot take values of the shape {array.shape}")
        self._native.upload(_layout.bytes_of(array))

    def mark_valid(self) -> None:
        """Declares the contents good as they are, after a task that writes them has failed."""
        self._native.mark_valid()

    def reshape(self, shape: ShapeLike) -> Buffer:
        """The same memory in another shape. One length may be -1.

        Raises `INVALID_ARGUMENT` if that has another size.
        """
        size = math.prod(self._shape)
        lengths = _layout.completed(shape, size)
        if math.prod(_layout.measure(lengths, self._dtype)[0]) != size:
            raise invalid(f"{self!r} cannot take the shape {shape}")
        return Buffer(self._session, self._native, lengths, self._dtype)

    def __getitem__(self, key: object) -> Buffer:
        """A part, as NumPy would index it.

        Raises `NOT_SUPPORTED` unless that is contiguous, and `OUT_OF_BOUNDS` for a bad index.
        """
        first, shape = _layout.select(self._shape, key)
        size = self._dtype.itemsize
        part = self._native.slice(first * size, (first + math.prod(shape)) * size)
        return Buffer(self._session, part, shape, self._dtype)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a buffer without dimensions has no length")
        return self._shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        return array.astype(dtype or self._dtype, copy=bool(copy))

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        tensor = self._native.view(None), self._shape, self._dtype_name, _layout.DLPACK_HOST
        return _layout.dlpack(*tensor, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _layout.DLPACK_HOST

    def __reduce__(self) -> NoReturn:
        why = "a function cannot capture it, and it cannot be the value of a graph's input"
        raise invalid(f"{self!r} travels only as a task's argument; {why}")

    def __repr__(self) -> str:
        return f"<{self._native} ({self.backing}, {self._dtype_name}, shape {self._shape})>"

    def _elements(self, values: ArrayLike) -> NDArray[Any]:
        """`values` in this dtype, unless that would change their kind."""
        return _values.elements(values, self._dtype, self)


class Window(Buffer):
    """A `VMM_WINDOW`: a chip's memory that peers can be granted, and that outlives its worker."""

    _capacity: int

    @property
    def capacity(self) -> int:
        """The length that its first axis can grow to."""
        return self._capacity

    def grow(self, length: int) -> None:
        """Lengthens its first axis in place. Earlier slices keep their range.

        Raises `OUT_OF_BOUNDS` past its capacity, `INVALID_ARGUMENT` below its length, and
        `OUT_OF_MEMORY` if the chip is full.
        """
        if not self._shape or length < len(self):
            raise invalid(f"{self!r} cannot grow to a length of {length}")
        if length > self._capacity:
            message = f"{self!r} cannot grow to {length}: its `capacity` is {self._capacity}"
            raise error("OUT_OF_BOUNDS", message)
        shape, _, nbytes = _layout.measure((length, *self._shape[1:]), self._dtype)
        self._native, self._shape = self._native.grow(nbytes), shape

    def set_grant(self, peer: int, grant: Grant | None) -> None:
        """Changes what chip `peer` may do with it, after that chip's earlier tasks on it.

        Raises `INVALID_ARGUMENT` for its owner, or a chip that there is not.
        """
        writable = None if grant is None else is_writable(grant)
        self._native.set_grant(_layout.count(peer, "a peer"), writable)

    def export(self) -> WindowHandle:
        """A handle to its present length, for `Chip.import_window`. It waits for no task.

        Runtimes do not order each other's tasks: while a task uses a range, no other holder may
        write it, nor read it if it is being written. Raises `LIMIT_EXCEEDED` if no descriptor is free.
        """
        return WindowHandle(self._native.export())


def claim(chip: int, offer: str, shape: Shape, dtype: str) -> Buffer:
    """Unpickles a tensor that a kernel has offered, as a buffer."""
    session = receiving.get()
    return Buffer(session, session.native.claim(chip, offer), shape, dtype_of(dtype))


def is_writable(grant: str) -> bool:
    if grant not in ("read", "read_write"):
        raise invalid(f'a grant is "read" or "read_write", not {grant!r}')
    return grant == "read_write"


class Written:
    """A buffer that a task writes."""

    __slots__ = ("access", "buffer")

    def __init__(self, buffer: Buffer, access: int) -> None:
        self.buffer = buffer if isinstance(buffer, Buffer) else as_buffer(buffer)
        self.access = access

    def __repr__(self) -> str:
        return f"{'out' if self.access == WRITE else 'inout'}({self.buffer!r})"


def out(buffer: Buffer) -> Written:
    """Marks an argument that the task writes in full, whatever it held."""
    return Written(buffer, WRITE)


def inout(buffer: Buffer) -> Written:
    """Marks an argument that the task reads and writes."""
    return Written(buffer, READ_WRITE)


def as_buffer(value: object) -> Buffer:
    return expect(Buffer, value)


def access_of(value: Buffer | Written) -> tuple[Buffer, int]:
    return (value.buffer, value.access) if isinstance(value, Written) else (as_buffer(value), READ)


def natives(*buffers: Buffer) -> list[_native.Buffer]:
    """The bytes of buffers that must all have one dtype."""
    for buffer in buffers:
        if as_buffer(buffer).dtype != buffers[0].dtype:
            raise Error("TYPE_MISMATCH", f"{buffers[0]!r} and {buffer!r} differ in dtype")
    return [buffer._native for buffer in buffers]


def copy_ends(source: Buffer, destination: Buffer) -> list[_native.Buffer]:
    ends = natives(source, destination)
    if source.nbytes != destination.nbytes:
        raise invalid(f"{source!r} and {destination!r} differ in size; slice the larger one")
    return ends
