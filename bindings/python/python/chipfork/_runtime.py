"""Starting, using and closing a runtime."""

from __future__ import annotations

import contextlib
import json
import marshal
import math
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from . import _changes, _layout, _logs, _native, _supervisor, _warnings, _wire
from ._async import run_async
from ._board import Board
from ._buffer import Buffer, copy_ends
from ._context import WorkerInfo
from ._errors import Error, WorkerId, error, invalid, worker_from_json, worker_id
from ._executor import Executor
from ._filters import FilterPublisher
from ._graph import Graph
from ._group import Group
from ._inheritance import describe_application
from ._layout import ShapeLike, count
from ._levels import publish_levels
from ._messages import Inbox
from ._pickling import pickle_definition
from ._pool_worker import answer_ctrl_c
from ._script import guarded_script
from ._session import Session
from ._shared import Shared
from ._signals import signal_numbers
from ._stream import Chip, DeviceKernel, Signal, Worker
from ._variables import Variables
from ._vendor_libraries import search_path_for
from ._waits import wait_in_slices

if TYPE_CHECKING:
    from ._dtypes import DTypeLike

T = TypeVar("T")
Environment = Mapping[str, str]


class Runtime:
    """A supervisor, its workers and their buffers. Threads can share it.

    Workers are forks of a fresh interpreter, so the caller's threads, drivers and `__main__` do not
    matter. An option that is `None` has the default of the Rust API.

    Args:
        hosts: The number of host workers.
        chips: The number of chips, each with a worker.
        backend: `"cpu"`, `"opencl"`, `"cuda"` or `"hip"`.
        devices: The number of each chip's device, which also sets `chips`. Chips share a device that
            is repeated, as in `[0, 0]`.
        init: Runs in each worker and replacement, and returns what becomes `context().state`.
        preload: Modules that the supervisor imports once, so that every fork has them.
        run_script: Whether each worker runs the main script before `init`, as spawn's do. That
            happens only if the runtime is made under `if __name__ == "__main__"`.
        env: Variables for all workers, and for preloading.
        chip_env: Variables for each chip, set before its own imports.
        host_env: The same for each host worker.
        chip_cpus: The CPUs that each chip is pinned to, such as `[[0, 1], [2, 3]]`.
        host_cpus: The same for each host worker.
        standby: Whether each worker's successor is forked ahead, and imports what it imports.
        ignore_signals: Signals that workers ignore, such as a job scheduler's `signal.SIGTERM`.
        restart: Who is replaced after a death: the worker, all of its kind, or nobody.
        restart_budget: At most so many restarts in so many seconds.
        restart_backoff: The seconds before the second restart in that period, and the most that
            they double to. The first restart is immediate.
        restart_on_error: Whether a rank's exception in a group task restarts the group before its
            next task. Ranks that use `torch.distributed` need this.
        hand_over_queued: Whether a dead worker's queued tasks go to its replacement, or fail.
        start_timeout: The seconds that a worker has to open its chip and run `init`.
        stop_grace: The seconds that a task may outlast its deadline or a `stop`, before its worker
            is killed.
        spin: The seconds that workers and waiters poll before they sleep, where each has a core.
            Steps that are closer together than this save the time to wake them.
        streams_per_chip: Its main stream included.
        ring_slots: How many tasks a stream holds before submitting waits.
        arena_bytes: The address space for `FORK_SHM`.
        chip_memory: The bytes that each chip may hand out.
        trace: A file for a timeline of every task, which Perfetto opens. It is whole after `close`.
        prefix_output: Whether each line of workers' output starts with its worker: `[chip 0] `.
        output_dir: A folder in which each worker's output is appended to a file, such as
            `chip0.log`. The application's streams then get it only with `prefix_output`.

    Raises `START_FAILED` if a preload, a chip or `init` fails, `LIMIT_EXCEEDED` for too many of
    anything, and `IO` if `trace` or `output_dir` cannot be made.
    """

    def __init__(
        self,
        *,
        hosts: int = 0,
        chips: int = 0,
        backend: str = "cpu",
        devices: Iterable[int] | None = None,
        init: Callable[[WorkerInfo], object] | None = None,
        preload: Iterable[str] = (),
        run_script: bool = False,
        env: Environment | None = None,
        chip_env: Sequence[Environment] = (),
        host_env: Sequence[Environment] = (),
        chip_cpus: Sequence[Iterable[int]] | None = None,
        host_cpus: Sequence[Iterable[int]] | None = None,
        standby: bool = False,
        ignore_signals: Iterable[int] = (),
        restart: Literal["worker", "group", "never"] = "worker",
        restart_budget: tuple[int, float] | None = None,
        restart_backoff: tuple[float, float] | None = None,
        restart_on_error: bool = False,
        hand_over_queued: bool = False,
        start_timeout: float | None = None,
        stop_grace: float | None = None,
        spin: float | None = None,
        streams_per_chip: int | None = None,
        ring_slots: int | None = None,
        arena_bytes: int | None = None,
        chip_memory: int | None = None,
        trace: str | os.PathLike[str] | None = None,
        prefix_output: bool = False,
        output_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if devices is not None:
            devices = [count(number, "a device's number", 2**31) for number in devices]
            if chips not in (0, len(devices)):
                raise invalid(f"`devices` has {len(devices)} numbers for {chips} chips")
            chips = len(devices)
        sizes = {
            "streams_per_chip": streams_per_chip,
            "ring_slots": ring_slots,
            "arena_bytes": arena_bytes,
            "chip_memory": chip_memory,
        }
        script = guarded_script() if run_script else None
        location = tuple(script.location) if script else None
        setup = str(backend), location, _pickled_hook(init), bool(standby), describe_application()
        options: dict[str, Any] = {
            "hosts": count(hosts, "hosts"),
            "chips": count(chips, "chips"),
            "backend": backend,
            "devices": devices,
            "env": [
                *_variables(None, search_path_for(str(backend))),
                *_variables(None, env or {}),
                *(it for rank, own in enumerate(chip_env) for it in _variables((True, rank), own)),
                *(it for rank, own in enumerate(host_env) for it in _variables((False, rank), own)),
            ],
            "cpus": [*_cpus(True, chip_cpus, chips), *_cpus(False, host_cpus, hosts)],
            "standby": bool(standby),
            "ignore_signals": signal_numbers(ignore_signals),
            "restart": restart,
            "restart_budget": restart_budget,
            "restart_backoff": restart_backoff,
            "restart_on_error": restart_on_error,
            "hand_over_queued": hand_over_queued,
            "start_timeout": start_timeout,
            "stop_grace": stop_grace,
            "spin": _spin_seconds(spin),
            "trace": None if trace is None else os.fsdecode(trace),
            "prefix_output": bool(prefix_output),
            "output_dir": None if output_dir is None else os.fsdecode(output_dir),
            **{name: size if size is None else count(size, name) for name, size in sizes.items()},
        }
        modules = [preload] if isinstance(preload, str) else preload
        variables = Variables(options["env"], hosts, chips, dict(options["cpus"]))
        changes = _changes.Changes()
        unbuffered = bool(prefix_output) or output_dir is not None
        with _supervisor.command(modules, variables, changes.started_ns, unbuffered) as command:
            options.update(command=command.words, env=variables.for_workers)
            self._session = _start(options, setup, changes)
        for problem in variables.problems(command.readers):
            warnings.warn(problem, RuntimeWarning, stacklevel=2)
        self._hosts = tuple(Worker(self._session, index) for index in range(hosts))
        self._chips = tuple(Chip(self._session, index) for index in range(chips))

    @property
    def hosts(self) -> tuple[Worker, ...]:
        """Its host workers."""
        return self._hosts

    @property
    def chips(self) -> tuple[Chip, ...]:
        """Its chips."""
        return self._chips

    def any_host(self) -> Worker:
        """The live host worker with the fewest unfinished tasks. Ask again for each task.

        Raises `INVALID_ARGUMENT` if the runtime has none.
        """
        return self._hosts[self._session.native.any_host()]

    def executor(
        self,
        workers: Literal["chips", "hosts"],
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        retries: int = 0,
    ) -> Executor:
        """An `Executor` on all chips or all host workers. Its shutdown leaves the runtime open.

        Raises `INVALID_ARGUMENT` if the runtime has no such workers.
        """
        if workers not in ("chips", "hosts"):
            raise invalid(f'an executor runs on "chips" or "hosts", not on {workers!r}')
        made, are_chips = Executor.__new__(Executor), workers == "chips"
        made._prepare(initializer, initargs, max_tasks_per_child, retries, owns_runtime=False)
        made._attach(self._session, are_chips, len(self._chips if are_chips else self._hosts))
        return made

    def group(self, chips: Iterable[int] | None = None) -> Group:
        """The group of the chips with these indices; by default, of all.

        Raises `INVALID_ARGUMENT` for no chips, an unknown one, or one that is named twice.
        """
        chosen = range(len(self._chips)) if chips is None else chips
        indices = [count(index, "a chip's index") for index in chosen]
        native = self._session.native.group(indices)
        return Group(self._session, native, tuple(self._chips[index] for index in indices))

    def put(self, value: T) -> Shared[T]:
        """Copies `value` to shared memory once, for any number of tasks to take as an argument.

        Raises pickle's own error for what cannot travel, `INVALID_ARGUMENT` for a buffer in it, and
        `OUT_OF_MEMORY`.
        """
        return _wire.put(self._session, value)

    def fork_shm(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """A buffer in host memory that the application and all workers share.

        Raises `OUT_OF_MEMORY` if there is no room, and `NOT_SUPPORTED` for a dtype that is no number.
        """
        shape, dtype, nbytes = _layout.measure(shape, dtype)
        return Buffer(self._session, self._session.native.fork_shm(nbytes), shape, dtype)

    def posix_shm(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """As `fork_shm`, in a named object that other programs can open until it is freed."""
        shape, dtype, nbytes = _layout.measure(shape, dtype)
        return Buffer(self._session, self._session.native.posix_shm(nbytes), shape, dtype)

    def attach(self, name: str, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """The start of another program's named object, as a buffer. It must never shrink.

        Raises `IO` if it cannot be opened, and `OUT_OF_BOUNDS` if it is too small.
        """
        shape, dtype, nbytes = _layout.measure(shape, dtype)
        whole = self._session.native.attach(name)
        if nbytes > len(whole):
            message = f"{shape} of {dtype} takes {nbytes} bytes, and {name!r} has {len(whole)}"
            raise error("OUT_OF_BOUNDS", message)
        return Buffer(self._session, whole.slice(0, nbytes), shape, dtype)

    def copy_staged(self, source: Buffer, destination: Buffer) -> None:
        """As `Stream.copy`, through host memory, and waits: the way between two chips' own buffers."""
        self._session.native.copy_staged(*copy_ends(source, destination))

    def signal(self) -> Signal:
        """A new signal, whose value is 0."""
        return Signal(self._session.native.signal())

    def device_kernel(
        self, code: str | bytes, entry: str, options: Sequence[str] = ()
    ) -> DeviceKernel:
        """The kernel `entry` in source (`str`) or a module (`bytes`). Chips compile it on first use."""
        encoded = code.encode() if isinstance(code, str) else code
        native = self._session.native.device_kernel(encoded, isinstance(code, str), entry, options)
        return DeviceKernel(native)

    def record(self) -> Graph:
        """A graph, which records this thread's tasks in a `with` block."""
        return Graph(self._session)

    def events(self) -> Events:
        """Subscribes to deaths and replacements from now on."""
        return Events(self._session.native.events())

    def persistent(self) -> list[dict[str, Any]]:
        """All workers' persistent memory: its `name`, `worker` (a `WorkerId`), `bytes` and `filled`."""
        pieces: list[dict[str, Any]] = json.loads(self._session.native.persistent())
        for piece in pieces:
            piece["worker"] = worker_from_json(piece["worker"])
        return pieces

    def inspect(self, *, stacks: bool = False) -> dict[str, Any]:
        """What the runtime is doing now, as `chipfork inspect --json` has it.

        With `stacks`, each live worker has a `"stack"`: where all its threads are, even if one holds
        the GIL. Only that waits, for 3 s at most.
        """
        return dict(json.loads(self._session.native.inspect(bool(stacks))))

    def sync(self, timeout: float | None = None) -> None:
        """Waits for all tasks and frees so far, and raises the first failure that nobody has seen."""
        self._session.sync(timeout)

    def close(self, grace: float = 10.0) -> None:
        """Gives the tasks so far `grace` seconds, ends the rest with `CLOSED`, and ends all workers.

        Workers get what is left of the grace, and at least 2 s, to end as programs do.
        It raises the first failure that nobody has seen. Host buffers can still be read.
        """
        if math.isnan(grace):
            raise invalid("NaN is no number of seconds")
        self._session.close(grace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Closes it. After an exception tasks get no time, and their failures do not hide that."""
        if kind is None:
            return self.close()
        with contextlib.suppress(Error):
            self.close(0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """As `__exit__`, while the event loop goes on. `run_async(Runtime, ...)` starts one so."""
        await run_async(self.__exit__, kind)

    def __repr__(self) -> str:
        return f"chipfork.Runtime(hosts={len(self._hosts)}, chips={len(self._chips)})"


def _start(options: dict[str, Any], setup: tuple[Any, ...], changes: _changes.Changes) -> Session:
    """Workers' messages are handled from the first init hook on, even if the start fails."""
    board = Board.create(options["hosts"] + options["chips"])
    filters = FilterPublisher(board.filters)
    publish_levels(board.levels)
    handlers: dict[str, Callable[..., None]] = {
        _changes.MESSAGE: changes.on_imported,
        _logs.MESSAGE: _logs.on_record,
        _warnings.MESSAGE: _warnings.WarningReceiver(board.filters).on_warning,
    }
    inbox = Inbox(board, handlers)
    try:
        options["setup"] = marshal.dumps((*setup, board.address))
        native = _native.Runtime(options, inbox.messages)
    except BaseException:
        inbox.finish()
        raise
    session = Session(native, inbox, filters)
    inbox.wait(None)
    return session


def _start_for_executor(workers: int) -> Session:
    return Runtime(hosts=workers, init=answer_ctrl_c, preload=["chipfork._pool_worker"])._session


# Set here, since each of the two classes makes the other.
Executor._start_runtime = _start_for_executor


def _spin_seconds(spin: object) -> float | None:
    if spin is None:
        return None
    if isinstance(spin, bool) or not isinstance(spin, int | float) or not spin >= 0:
        raise invalid(f"`spin` must be a number of seconds, 0 or more, not {spin!r}")
    return float(min(spin, sys.float_info.max))


def _pickled_hook(init: Callable[[WorkerInfo], object] | None) -> bytes:
    if init is None:
        return b""
    if not callable(init):
        raise invalid(f"`init` must be a function, not a {type(init).__name__}")
    return pickle_definition(init)


def _variables(worker: tuple[bool, int] | None, variables: Environment) -> list[tuple[Any, ...]]:
    if not isinstance(variables, Mapping) or not all(
        isinstance(text, str) for pair in variables.items() for text in pair
    ):
        raise invalid(f"an environment maps strings to strings, unlike {variables!r}")
    return [(worker, key, value) for key, value in variables.items()]


def _cpus(is_chip: bool, lists: Sequence[Iterable[int]] | None, workers: int) -> list[Any]:
    if lists is None:
        return []
    name = "chip_cpus" if is_chip else "host_cpus"
    is_nested = isinstance(lists, Sequence) and all(isinstance(own, Iterable) for own in lists)
    if not is_nested or len(lists) != workers:
        raise invalid(f"`{name}` needs a list of CPUs for each of {workers} workers, not {lists!r}")
    return [
        ((is_chip, rank), [count(cpu, f"a CPU in `{name}`") for cpu in own])
        for rank, own in enumerate(lists)
    ]


@dataclass(frozen=True)
class Event:
    """A worker's death, or its replacement's readiness."""

    kind: Literal["died", "replaced"]
    """Later versions may add kinds."""
    worker: WorkerId
    incarnation: int
    """How many workers had this id before it."""
    pid: int
    error: Error | None
    """How it died."""
    will_be_replaced: bool
    """After a death, whether a replacement is on its way."""


class Events:
    """A subscription. In `for` or `async for` it waits for each event, and ends with the runtime."""

    def __init__(self, native: _native.Events) -> None:
        self._native = native
        self._taken: deque[Event] = deque()
        """Events wait here, so that an interrupted or cancelled wait loses none."""

    def next(self, timeout: float | None = None) -> Event:
        """The next event; `DEADLINE_EXCEEDED` after `timeout`, or `CLOSED` if none can come."""
        while True:
            self._wait(timeout)
            _native.Cancellation.check()
            with contextlib.suppress(IndexError):
                return self._taken.popleft()

    def _wait(self, timeout: float | None) -> None:
        while not self._taken:
            wait_in_slices(self._take, timeout, "an event")

    def _take(self, seconds: float) -> None:
        if not self._taken and (fields := self._native.next(seconds)):
            worker, _, _, death, _ = fields
            kind: Literal["died", "replaced"] = "died" if death else "replaced"
            self._taken.append(Event(kind, worker_id(*worker), *fields[1:]))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            return self.next()
        except Error:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._taken:
            try:
                await run_async(self._wait, None)
            except Error:
                raise StopAsyncIteration from None
        return self._taken.popleft()


def list_chips(backend: str) -> list[dict[str, Any]]:
    """The `Chip.info` of each chip that `backend` finds. Its driver is not loaded in this process.

    Raises `NOT_SUPPORTED` if it has no driver.
    """
    with _supervisor.command() as command:
        env = list(_variables(None, search_path_for(str(backend))))
        return list(json.loads(_native.list_chips(command.words, backend, env)))


def inspect(pid: int, *, stacks: bool = False) -> list[dict[str, Any]]:
    """As `Runtime.inspect`, for each runtime that process `pid` has started or is part of.

    They come in no fixed order. A worker's pid leads to its own runtime.
    Raises `INVALID_ARGUMENT` if there is no such process, or it has no runtime.
    """
    return list(json.loads(_native.inspect_process(count(pid, "a pid", 2**31), bool(stacks))))
