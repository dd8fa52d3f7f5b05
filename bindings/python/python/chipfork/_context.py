"""What a kernel sees: its worker, its task, and its buffers as arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from . import _layout, _native
from ._buffer import claim
from ._call import current_call, in_task, keep_stream
from ._comm import Communicator
from ._dtypes import DLPACK_DTYPES, name_of
from ._errors import Error, WorkerId, invalid
from ._layout import Shape, ShapeLike
from ._native import Call, Comm, Memory, array_of
from ._persistent import Persistent, check_name

if TYPE_CHECKING:
    import numpy as np

    from ._dtypes import DTypeLike

_DLPACK_DEVICES = {"cuda": 2, "opencl": 4, "hip": 10}
# DLPack's number for the default stream, on the backends that have one.
_DEFAULT_STREAMS = {"cuda": 1, "hip": 0}
_DTYPE_NAMES = {code: name for name, code in DLPACK_DTYPES.items()}


@dataclass(frozen=True)
class WorkerInfo:
    """Who a worker is. Its init hook gets this, and its kernels have it as `context().worker`."""

    id: WorkerId
    rank: int
    """Its index among the workers of its kind."""
    world_size: int
    """How many workers of its kind there are."""
    epoch: int
    """How many times they have been restarted together."""
    incarnation: int
    """How many workers had this id before it."""
    device: int | None = None
    """Its driver's number for its chip's device, as in `torch.device("cuda", worker.device)`."""


class Context:
    """A kernel's view of its worker and its task, from `context()`.

    What concerns the task raises `INVALID_PROGRAM` off the thread that runs the kernel.
    """

    state: Any
    """What the init hook returned."""

    def __init__(self, worker: WorkerInfo, backend: str) -> None:
        self._worker, self._backend, self.state = worker, backend, None
        self._comm = Communicator(Comm())
        self._native_stream: int | None = None

    @property
    def worker(self) -> WorkerInfo:
        """The worker that runs the kernel."""
        return self._worker

    @property
    def rank(self) -> int:
        """This task's rank within its group task; 0 outside one."""
        return _group()[0]

    @property
    def group_size(self) -> int:
        """The number of ranks in its group task; 1 outside one."""
        return _group()[1]

    @property
    def comm(self) -> Communicator:
        """Talks to the other ranks of the running group task, or of the chips' init hooks."""
        keep_stream()
        return self._comm

    @property
    def native_stream(self) -> int:
        """The driver's stream. The task ends only when the work that is queued there is done.

        Raises `NOT_SUPPORTED` on a host worker, or a chip that has none.
        """
        self._native_stream = stream = in_task(Call.native_stream)
        return stream

    def _share_with(self, stream: object) -> None:
        """Has a DLPack consumer's `stream` follow the kernel's work, and tasks end after its own."""
        # The driver keeps the default stream in order with the native one.
        if self._backend in _DEFAULT_STREAMS and stream not in (None, 0, 1, self._native_stream):
            _native.follow_every_stream()
            if self._native_stream is not None:
                _native.finish_library_work()

    def persistent(self, name: str, shape: ShapeLike, dtype: DTypeLike) -> Persistent:
        """This worker's memory called `name`, which starts as zeros. Any thread or hook can ask.

        Whoever asks again, here or in a replacement, gets the same bytes. Raises `TYPE_MISMATCH`
        or `INVALID_ARGUMENT` if the name has another dtype or size, `OUT_OF_MEMORY`, and
        `LIMIT_EXCEEDED` for a name of more than 512 bytes or too many names.
        """
        lengths, element, nbytes = _layout.measure(shape, dtype)
        kind = name_of(element)
        # The runtime knows two of the 8-bit floats, and keeps the others as bytes.
        known = "uint8" if kind.endswith(("fnuz", "fnu")) else kind
        native = _native.Persistent(check_name(name), known, nbytes // element.itemsize)
        return Persistent(name, native, array_of(native.memory(), lengths, kind))

    def free_persistent(self, name: str) -> bool:
        """As `Persistent.free`, by name. Returns whether there was any memory of that name."""
        return _native.Persistent.free_named(check_name(name))

    def should_stop(self) -> bool:
        """Whether the task has been stopped, its deadline has passed, or the runtime is closing.

        It is also true once another rank has failed. This rank then keeps its own outcome, so it
        should raise if it leaves its work undone.
        """
        call = current_call.get()
        return Call.should_stop() if call is None else call.should_stop()

    def barrier(self) -> None:
        """Waits for every rank of the group task.

        Raises `UPSTREAM_FAILED` if another rank has failed, `INVALID_PROGRAM` if it has returned,
        and `DEADLINE_EXCEEDED` if the task must stop. The task then fails, even if that is caught.
        """
        in_task(Call.barrier)


def _group() -> tuple[int, int]:
    call = current_call.get()
    return Call.group() if call is None else call.group


current: Context | None = None
before_return: set[Callable[[], object]] = set()
"""Each is called once, when the running task or hook has succeeded: to finish what that began."""
own_values: list[object] = []
"""This rank's share of its `per_rank` arguments, while they are unpickled."""


def context() -> Context:
    """What a kernel knows of its worker and task. Raises `INVALID_PROGRAM` outside a worker."""
    if current is None:
        raise Error("INVALID_PROGRAM", "only a kernel or an init hook has a context")
    return current


def _chip_device() -> tuple[int, int]:
    kind = _DLPACK_DEVICES.get(context()._backend)
    return (kind, context().worker.device or 0) if kind else _layout.DLPACK_HOST


class DeviceArray:
    """A kernel's argument in memory that the CPU cannot address. Take it with `from_dlpack`.

    On CUDA and HIP the task ends after the work on the default stream, on the stream that the
    consumer names, and on `context().native_stream`. On OpenCL, only the last counts.
    """

    def __init__(self, memory: Memory, shape: Shape, dtype: np.dtype[Any]) -> None:
        self._memory, self._shape, self._dtype = memory, shape, dtype

    @property
    def shape(self) -> Shape:
        """Its buffer's shape."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """Its buffer's dtype."""
        return self._dtype

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        context()._share_with(stream)
        tensor = self._memory, self._shape, name_of(self._dtype), _chip_device()
        return _layout.dlpack(*tensor, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _chip_device()

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise Error("NOT_SUPPORTED", f"the CPU cannot address {self!r}; use `from_dlpack`")

    def __repr__(self) -> str:
        return f"<device array ({self._dtype}, shape {self._shape})>"


def own_value(index: int) -> object:
    return own_values[index]


def _default_stream_for(tensor: Any) -> int | None:
    stream = _DEFAULT_STREAMS.get(context()._backend)
    is_on_chip = stream is not None and tensor.__dlpack_device__()[0] == _chip_device()[0]
    return stream if is_on_chip else None


def finished_capsule(tensor: Any) -> object:
    """The tensor's capsule, once its library has written it, for use before the task ends."""
    if (stream := _default_stream_for(tensor)) is None:
        return tensor.__dlpack__()
    capsule = tensor.__dlpack__(stream=stream)
    _native.finish_library_work()
    return capsule


class _Offered:
    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        made, shape, dtype = in_task(Call.offer, finished_capsule(self.tensor), _chip_device()[0])
        chip = context().worker.rank
        return claim, (chip, made, tuple(shape), _DTYPE_NAMES.get(dtype, dtype))


def offer(tensor: Any) -> Any:
    """Marks a tensor in a kernel's result, which then arrives as a `DEVICE_MALLOC` buffer.

    It is any C-contiguous DLPack tensor in the chip's memory, and is kept alive until that buffer
    is freed. Order covers only tasks that name the buffer; bind it to cover an object's methods.

    Raises `INVALID_ARGUMENT` for what is no tensor. The task fails with `NOT_SUPPORTED` on a host
    worker, and with `UNSUPPORTED_ENDPOINT_RELATION` if the tensor lies elsewhere.
    """
    if not hasattr(tensor, "__dlpack__"):
        raise invalid(f"a {type(tensor).__name__} is no DLPack tensor")
    # By the time that the result is pickled, another stream may be current. Errors come then.
    with contextlib.suppress(Exception):
        if (stream := _default_stream_for(tensor)) is not None:
            tensor.__dlpack__(stream=stream)
    return _Offered(tensor)
