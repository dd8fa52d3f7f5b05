"""Handles to objects that live in chips' workers."""

from __future__ import annotations

import contextlib
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from . import _native, _objects
from ._buffer import DURABLE, Buffer, Written, access_of
from ._errors import Error, invalid
from ._outcome import thread_for
from ._pickling import send_by_value_unless_importable
from ._recording import keep, recordings, unrecorded
from ._recovery import Recovery, is_in_event_loop
from ._result_rank import ResultRank, position, submit
from ._session import Session
from ._task import GroupTask
from ._wire import PerRank, pack_ranks

_keys = itertools.count()
# A constructor that kills its worker must not use up the restart budget.
_RECOVERY_ATTEMPTS = 3
_LONE_RANK_ADVICE = (
    "`recover` runs the constructor only on the ranks that were replaced; if it needs the others, "
    'call `rebuild`, or start the runtime with restart="group"'
)


class Binding(NamedTuple):
    buffer: _native.Buffer
    access: int
    shape: tuple[int, ...]
    dtype: str


class WorkerResources:
    """An object's instances and bindings in its workers. They are cleared after its last handle."""

    def __init__(self, runtime: _native.Runtime, chips: list[int], drop: _native.Kernel) -> None:
        self.key = next(_keys)
        self.rank_groups = [runtime.group([chip]) for chip in chips]
        self.states: list[_native.State] = []
        self.bindings: dict[tuple[int, str], Binding] = {}
        """By rank and attribute."""
        self._runtime, self._drop = runtime, drop

    def unbind_all(self, states: Mapping[int, _native.State] | None = None) -> None:
        """Ends its bindings to these ranks' `states`, or else to its own."""
        states = dict(enumerate(self.states)) if states is None else states
        for rank, attribute in self.bindings:
            # A worker that has died has no bindings.
            with contextlib.suppress(Error):
                if rank in states:
                    states[rank].unbind(_objects.binding_name(self.key, attribute))

    def clear(self) -> None:
        self.unbind_all()
        self.bindings.clear()
        self.states = []
        packets = pack_ranks((self.key,), {}, 1)
        for group in self.rank_groups:
            with contextlib.suppress(Error):
                unrecorded(self._runtime, group.submit, self._drop, packets, None)


class RemoteObject:
    """An instance on each rank, with the arguments that are needed to rebuild them."""

    def __init__(
        self,
        session: Session,
        group: _native.Group,
        chips: list[int],
        factory: Callable[..., object],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        if not callable(factory):
            raise invalid(f"an object needs a class or function, not a {type(factory).__name__}")
        send_by_value_unless_importable(factory)
        self.session, self.chips, self._group = session, chips, group
        self.name = str(getattr(factory, "__name__", type(factory).__name__))
        self.resources = WorkerResources(
            session.native, chips, session.functions.kernel(_objects.drop)
        )
        args = self.resources.key, factory, *args
        self._build_arguments = unrecorded(
            session.native, pack_ranks, args, kwargs, len(chips), session
        )
        self.recovery: Recovery | None = None
        """The last one that was started in an event loop, until a call has found it ended."""
        self._is_built = False
        self._lock = threading.RLock()
        """Held while instances or bindings change. Calls never take it."""
        self._finalizer = weakref.finalize(self, session.deferred.append, self.resources.clear)

    def states(self) -> list[_native.State]:
        if not self._finalizer.alive:
            raise Error("STALE_HANDLE", f"the {self.name} is closed")
        return self.resources.states

    def is_replaced(self, rank: int) -> bool:
        """Whether a rank has lost its instance, to a death or to a `rebuild` that failed."""
        state = self.states()[rank]
        try:
            incarnation = self.session.native.wait_ready((True, self.chips[rank]), 0)
        except Error as unready:
            if unready.code == "CLOSED":
                raise
            return True
        return incarnation != state.incarnation or not self._is_built

    def replaced_ranks(self) -> list[int]:
        return list(filter(self.is_replaced, range(len(self.chips))))

    def build(self) -> None:
        with self._lock:
            self.states()
            self.session.run_deferred()
            resources, states = self.resources, self._await_states()
            resources.unbind_all()
            resources.states, self._is_built = states, False
            kernel = self.session.functions.kernel(_objects.build, self.name)
            packets = self._build_arguments
            handle = unrecorded(self.session.native, self._group.submit, kernel, packets, states)
            GroupTask(self.session, handle, None).result()
            self._bind_again(dict(enumerate(states)))
            self._is_built = True

    def recover(self) -> list[int]:
        """Builds the replaced ranks, again if a worker dies meanwhile. Returns which it built."""
        rebuilt: set[int] = set()
        with self._lock:
            self.session.run_deferred()
            for attempts_left in reversed(range(_RECOVERY_ATTEMPTS)):
                if not self.replaced_ranks():
                    break
                try:
                    rebuilt.update(self._build_replaced())
                except Error as failure:
                    if not attempts_left or not _follows_a_death(failure):
                        raise
        return sorted(rebuilt)

    def await_recovery(self, ranks: Sequence[int]) -> None:
        """Lets a recovery take effect before a call on `ranks`, though nobody has awaited it."""
        recovery = self.recovery
        if recovery is None:
            return
        is_needed = any(map(self.is_replaced, ranks))
        if is_needed and not (recovery._is_awaited and is_in_event_loop()):
            recovery.exception()
        if not recovery.done():
            return
        is_unseen = not recovery._is_awaited and recovery.exception() is not None
        if self.recovery is recovery and (is_needed or not is_unseen):
            self.recovery = None
        if is_needed and is_unseen:
            recovery.result()

    def _await_states(self) -> list[_native.State]:
        # Asked twice: while the first call waits for one rank, a group restart may replace others.
        self._group.states()
        return self._group.states()

    def _build_replaced(self) -> list[int]:
        """Calls reach the new instances only once all of them are built and bound."""
        states, old = self._await_states(), self.states()
        replaced = {
            rank: state
            for rank, state in enumerate(states)
            if state.incarnation != old[rank].incarnation or not self._is_built
        }
        self._construct(list(replaced))
        try:
            self._bind_again(replaced)
        except BaseException:
            self.resources.unbind_all(replaced)
            raise
        self.resources.states, self._is_built = states, True
        return list(replaced)

    def _construct(self, ranks: list[int]) -> None:
        """Runs the constructor on `ranks`, in a task of the whole group whose other ranks do nothing.

        So each has the rank and group size of its creation, and the runtime itself ends a barrier
        or collective that waits for a rank which has returned.
        """
        kernel = self.session.functions.kernel(_objects.build_if_asked, self.name)
        packets = [
            packet if rank in ranks else (b"", [])
            for rank, packet in enumerate(self._build_arguments)
        ]
        handle = unrecorded(self.session.native, self._group.submit, kernel, packets, None)
        if len(ranks) == len(packets):
            GroupTask(self.session, handle, None).result()
            return
        # The other ranks may be busy for long, so they are not waited for.
        handles = handle.split_now()
        outcomes = [handles[rank].wait(None) for rank in ranks]
        if failures := [it for it in outcomes if isinstance(it, Error)]:
            first = min(failures, key=lambda failure: failure.code == "UPSTREAM_FAILED")
            if first.code == "INVALID_PROGRAM":
                first.message += f"; {_LONE_RANK_ADVICE}"
            raise first

    def _bind_again(self, states: Mapping[int, _native.State]) -> None:
        bindings = self.resources.bindings
        for (rank, attribute), binding in list(bindings.items()):
            try:
                if rank in states:
                    self._bind(rank, states[rank], attribute, binding)
            except Error as refusal:
                if refusal.code != "BACKING_LOST":
                    raise
                del bindings[rank, attribute]
                message = f"{self.name}.{attribute} is not bound again: {refusal}"
                warnings.warn(message, RuntimeWarning, stacklevel=4)

    def bind(self, rank: int, attribute: str, binding: Binding) -> None:
        self.await_recovery([rank])
        with self._lock:
            self._bind(rank, self.states()[rank], attribute, binding)

    def _bind(self, rank: int, state: _native.State, attribute: str, binding: Binding) -> None:
        name = _objects.binding_name(self.resources.key, attribute)
        state.bind(name, (binding.buffer, binding.access))
        try:
            self._run(rank, state, _objects.bind, attribute, binding.shape, binding.dtype)
        except BaseException:
            with contextlib.suppress(Error):
                state.unbind(name)
            raise
        self.resources.bindings[rank, attribute] = binding

    def unbind(self, rank: int, attribute: str) -> None:
        self.await_recovery([rank])
        with self._lock:
            resources, state = self.resources, self.states()[rank]
            if resources.bindings.pop((rank, attribute), None) is None:
                raise invalid(f"no buffer is bound as {self.name}.{attribute}")
            state.unbind(_objects.binding_name(resources.key, attribute))
            self._run(rank, state, _objects.unbind, attribute)

    def _run(
        self, rank: int, state: _native.State, function: Callable[..., None], *args: object
    ) -> None:
        kernel = self.session.functions.kernel(function)
        packets = pack_ranks((self.resources.key, *args), {}, 1)
        group = self.resources.rank_groups[rank]
        handle = unrecorded(self.session.native, group.submit, kernel, packets, [state])
        GroupTask(self.session, handle, None).result()

    def close(self) -> None:
        with self._lock:
            self._finalizer()
            self._build_arguments = []
            self.session.run_deferred()


def _follows_a_death(failure: Error) -> bool:
    codes = failure.code, getattr(failure.__cause__, "code", None)
    return "WORKER_DIED" in codes or failure.code == "STALE_HANDLE"


class Remote:
    """An object on each rank of a group, from `Group.create`. `remote[rank]` is one of them.

    Calls run in the order of their submission. After a worker's death they raise `STALE_HANDLE`,
    until `recover` or `rebuild`.
    """

    def __init__(
        self,
        remote_object: RemoteObject,
        ranks: Sequence[int],
        result_rank: ResultRank | None = None,
        deadline: float | None = None,
        label: str = "",
    ) -> None:
        self._object, self._ranks = remote_object, ranks
        self._result_rank, self._deadline, self._label = result_rank, deadline, label
        self._chips = [remote_object.chips[rank] for rank in ranks]
        self._group = remote_object.session.native.group(self._chips)
        if deadline is not None:
            self._group = self._group.with_deadline(deadline)
        self._group = self._group.with_label(label)

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> GroupTask[Any]:
        """Calls a method on every rank. Its value is a list, unless only one rank answers.

        It raises and fails as `Worker.submit` does.
        """
        if not isinstance(method, str):
            raise invalid(f"a method is given by its name, not as a {type(method).__name__}")
        remote_object, result_rank = self._object, self._result_rank
        if remote_object.recovery is not None:
            remote_object.await_recovery(self._ranks)
        session, states = remote_object.session, remote_object.states()
        if session.deferred:
            session.run_deferred()
        kernel = session.functions.kernel(_objects.call, f"{remote_object.name}.{method}")
        args = remote_object.resources.key, method, *args
        packets = pack_ranks(args, kwargs, len(self._ranks), session)
        if len(states) != len(packets):
            states = [states[rank] for rank in self._ranks]
        task = submit(session, self._group, kernel, packets, states, result_rank, self._chips)
        if recordings:
            keep(remote_object)
        return task

    def with_result_of(self, rank: int, *, wait_for_all: bool = True) -> Remote:
        """The same, where all ranks run a call, but only one's value and items are sent.

        The result waits for all ranks, and any can fail it. With `wait_for_all=False` it waits for
        that rank alone, and `Runtime.sync` or `close` raises a later failure of the others.
        """
        wanted = ResultRank(position(rank, len(self)), wait_for_all)
        return Remote(self._object, self._ranks, wanted, self._deadline, self._label)

    def with_deadline(self, seconds: float) -> Remote:
        """The same, with a deadline for each call, as `Group.with_deadline` has it."""
        return Remote(self._object, self._ranks, self._result_rank, seconds, self._label)

    def with_label(self, label: str) -> Remote:
        """The same, with a label for each call, as `Stream.with_label` has it."""
        return Remote(self._object, self._ranks, self._result_rank, self._deadline, label)

    def bind(self, attribute: str, buffer: Buffer | Written) -> None:
        """Sets an attribute to a buffer's array, which the object may keep between calls.

        Every call in that worker then counts as reading it, or as writing it if it is `inout`.
        Give a `per_rank` for a buffer each. Raises as submitting that buffer would.
        """
        self._bind(attribute, buffer, None)

    def bind_durable(self, attribute: str, buffer: Buffer | Written) -> None:
        """As `bind` with `inout`, for a buffer that stays valid whatever becomes of a call.

        After one has failed, later calls and readers get the bytes as it left them.
        """
        self._bind(attribute, buffer, DURABLE)

    def _bind(self, attribute: str, buffer: Buffer | Written, forced_access: int | None) -> None:
        given = buffer.values if isinstance(buffer, PerRank) else [buffer] * len(self._ranks)
        if len(given) != len(self._ranks):
            raise invalid(f"there are {len(self._ranks)} ranks, but {len(given)} buffers")
        for rank, (each, access) in zip(self._ranks, list(map(access_of, given)), strict=True):
            binding = Binding(each._native, forced_access or access, each._shape, each._dtype_name)
            self._object.bind(rank, attribute, binding)

    def unbind(self, attribute: str) -> None:
        """Ends a binding, and sets the attribute to `None`; `INVALID_ARGUMENT` if there is none."""
        for rank in self._ranks:
            self._object.unbind(rank, attribute)

    def recover(self) -> Recovery:
        """Builds the object anew on the ranks that were replaced, and binds their buffers again.

        It waits for their replacements, and returns a future of those ranks. In an event loop it
        returns at once: await it, or else the next call on a replaced rank waits for it. It covers
        all of the object's ranks, and warns and raises as `rebuild` does. A constructor that waits
        for a rank which was not replaced gives `INVALID_PROGRAM`.
        """
        remote_object, recovery = self._object, Recovery()
        if is_in_event_loop() and remote_object.replaced_ranks():
            thread_for(recovery, remote_object.recover, "chipfork-recover").start()
            remote_object.recovery = recovery
        else:
            recovery.set_result([] if is_in_event_loop() else remote_object.recover())
        return recovery

    def rebuild(self) -> None:
        """Waits for replacements, builds the object anew on all ranks, and binds its buffers.

        It warns of each buffer that died with its worker, and raises as `Group.create` does. On
        one rank's handle it still builds all ranks, and warns if another of them is healthy.
        """
        others = [rank for rank in range(len(self._object.chips)) if rank not in self._ranks]
        if healthy := [rank for rank in others if not self._object.is_replaced(rank)]:
            message = (
                f"`rebuild` on one rank of {self._object.name} also wipes the healthy ranks "
                f"{healthy}; `recover` builds only those that were replaced"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._object.build()

    def close(self) -> None:
        """Drops the object on all ranks, after the calls so far. So does losing every handle."""
        self._object.close()

    def __getitem__(self, rank: int) -> Remote:
        """One rank alone, whose calls give its own value. Raises `OUT_OF_BOUNDS` past the last."""
        ranks = [self._ranks[position(rank, len(self))]]
        return Remote(self._object, ranks, ResultRank(0), self._deadline, self._label)

    def __len__(self) -> int:
        return len(self._ranks)

    def __repr__(self) -> str:
        chips = [self._object.chips[rank] for rank in self._ranks]
        return f"<{self._object.name} on chips {chips}>"
