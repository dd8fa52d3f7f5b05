"""Tasks as futures. No lock is shared between tasks, since decoding runs the application's code."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import time
from _thread import TIMEOUT_MAX, RLock
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native
from ._async import wake
from ._errors import Error, error
from ._future import WatchedFuture
from ._interrupts import as_decoding_error
from ._items import Items
from ._session import Session

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_UNSET: Any = object()
# However short its timeout, a wait gives another thread this long to decode the same task.
_DECODING_SECONDS = 0.5
# These modules call `exception` for their own purposes, which shows the application nothing.
_STANDARD_CALLERS = "concurrent.futures._base", "asyncio.futures"


class Task(WatchedFuture[T]):
    """Work that ends exactly once, with a value or a `chipfork.Error`. It can be awaited.

    Dropping it leaves it running. Its failure is seen once `result`, `exception`, `errors` or
    `await` has given it. Until then, the runtime's next `sync` or `close` raises it.
    """

    _error: Error | None = None
    _is_cancelled = False
    _is_stopped = False
    _is_read = False
    _is_peeked = False
    _cancelling: RLock | None = None

    def __init__(
        self,
        session: Session,
        handle: _native.TaskHandle,
        senders: Sequence[int] | None = (),
        result_rank: int | None = None,
    ) -> None:
        """Its outcome follows the messages of `senders`: indices on the board, or `None` for all."""
        self._session = session
        self._handle = handle
        self._senders = senders
        self._result_rank = result_rank
        self._value: Any = _UNSET

    def result(self, timeout: float | None = None) -> T:
        """Waits for its value, or raises its error. After a timeout the task goes on."""
        if self._value is _UNSET:
            # As `_wait`, without its call.
            self._take_outcome(timeout)
            if self._listeners is not None:
                self._call_back_here(self._listeners)
        if self._error is None:
            return self._value  # type: ignore[no-any-return]
        self._mark_read()
        try:
            raise self._error
        finally:
            # The traceback holds this frame, which would make a cycle.
            self = None  # type: ignore[assignment]  # noqa: PLW0642

    def exception(self, timeout: float | None = None) -> Error | None:
        """As `result`, but returns its error, or `None`. It raises only `CANCELLED` and a timeout."""
        if sys._getframe(1).f_globals.get("__name__") in _STANDARD_CALLERS:
            return self._exception_for(sys._getframe(1))
        if self._value is _UNSET:
            self._wait(timeout)
        self._mark_read()
        if isinstance(self._error, CancelledError):
            raise self._error
        return self._error

    def items(self, timeout: float | None = None) -> Items:
        """What its generator yields, as it comes. For a group, a list by rank for each step.

        Waiting more than `timeout` for one item raises `DEADLINE_EXCEEDED`, and the task goes on.
        """
        return Items(self, self._handle.items(self._result_rank), timeout)

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._value is not _UNSET or self._handle.is_ready()

    def cancel(self) -> bool:
        """Fails it with `CANCELLED` unless it has started. What it would write is then invalid."""
        # Under the lock, so that the watcher cannot publish it as finished in between.
        with self._lock("_cancelling"):
            self._is_cancelled = self._is_cancelled or self._try_cancel()
        if self._is_cancelled:
            self._wait(None)
        return self.cancelled()

    def stop(self) -> None:
        """Ends it with `CANCELLED`, started or not, unless it succeeds first. This does not wait.

        A running kernel sees `context().should_stop()`; if it goes on, its worker is replaced. The
        task fails once it has really stopped, which `sync` and `close` do not raise.
        """
        self._is_stopped = True
        self._handle.stop()

    def cancelled(self) -> bool:
        """Whether `cancel` or `stop` has ended it."""
        if self._is_stopped:
            # Otherwise a coroutine that awaits it would seem to have been cancelled itself.
            if sys._getframe(1).f_globals.get("__name__") == "asyncio.futures":
                return self._is_cancelled
            if self._value is _UNSET and self.done():
                self._peek()
        return self._is_cancelled or isinstance(self._error, CancelledError)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        decoded = asyncio.get_running_loop().create_future()
        try:
            if self._value is _UNSET:
                self._call_on_watcher(functools.partial(_decode_and_wake, decoded))
                yield from decoded
            else:
                yield from asyncio.sleep(0).__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._is_cancelled:
            raise asyncio.CancelledError
        try:
            return self.result()
        finally:
            self = None  # type: ignore[assignment]  # noqa: PLW0642

    def __repr__(self) -> str:
        state = self._error.code if self._error else "done" if self.done() else "pending"
        return f"<chipfork.{type(self).__name__} {state}>"

    def _has_value(self) -> bool:
        return self._value is not _UNSET

    def _try_cancel(self) -> bool:
        return self._handle.cancel()

    def _lock(self, name: str) -> RLock:
        """One of its own locks, which are made on first use."""
        return vars(self).setdefault(name, RLock())  # type: ignore[no-any-return]

    def _watch(self) -> None:
        self._session.watcher.watch(self._handle, self._publish)

    def _ended_cancelled(self) -> bool:
        with self._cancelling or contextlib.nullcontext():
            return self.cancelled()

    def _wait(self, timeout: float | None) -> None:
        self._take_outcome(timeout)
        if self._listeners is not None:
            self._call_back_here(self._listeners)

    def _take_outcome(self, timeout: float | None) -> None:
        """After this the runtime counts its failure as seen."""
        value = self._handle.wait_plain(timeout, self._result_rank)
        if value is NotImplemented:
            self._decode_outcome(timeout)
            return
        if self._session.has_messages[0]:
            self._session.inbox.wait(self._senders, timeout)
        # No other thread runs between these two lines, so all get one object.
        if self._value is _UNSET:
            self._value = value

    def _decode_outcome(self, timeout: float | None) -> None:
        reply = self._handle.wait(timeout)
        if self._session.has_messages[0]:
            self._session.inbox.wait(self._senders, timeout, reply)
        # Decoding may claim buffers, which can be done only once.
        decoding = self._lock("_decoding")
        try:
            if not decoding.acquire(False):
                seconds = math.inf if timeout is None else max(timeout, _DECODING_SECONDS)
                if not decoding.acquire(timeout=min(seconds, TIMEOUT_MAX)):
                    message = "the timeout passed while another thread was decoding the result"
                    raise error("DEADLINE_EXCEEDED", message)
            if self._value is _UNSET:
                self._keep(reply)
        finally:
            # Ctrl-C can arrive after any call, so no other may come before this one.
            try:
                decoding.release()
            except RuntimeError:
                pass

    def _mark_read(self) -> None:
        if self._error:
            self._is_read = True
            self._session.unread.discard(self._error)
            self._session.unread.end_taking(self._handle)

    def _peek(self) -> Error | None:
        """The error of a task that is ready. `sync` and `close` still raise it."""
        unread = self._session.unread
        if self._value is _UNSET:
            if not self._is_stopped and self._cancelling is None:
                unread.begin_taking(self._handle)
                if self._is_read:
                    unread.end_taking(self._handle)
            try:
                self._take_outcome(None)
            except Exception as unusable:
                # The runtime itself has failed. Raising here would leave waiters asleep.
                self._error, self._value = as_decoding_error(unusable), None
        if self._error and not self._is_peeked and not self.cancelled():
            self._is_peeked = True
            unread.add(self._error, self._handle)
            # Checked afterwards, because another thread may be reading it now.
            if self._is_read:
                self._mark_read()
        unread.end_taking(self._handle)
        return self._error

    def _exception_for(self, caller: FrameType) -> Error | None:
        """`exception` for the standard library, which calls it only on a task that is ready."""
        error = self._peek()
        if error and caller.f_globals["__name__"] == "asyncio.futures":
            # asyncio is copying the error to its own future, `dest`, where it may be read instead.
            was_read, destination = self._is_read, caller.f_locals.get("dest")
            self._mark_read()
            if not was_read and destination is not None and not self.cancelled():
                self._session.unread.add_asyncio(error, destination)
        return error

    def _get_snapshot(self) -> tuple[bool, bool, Any, Error | None]:
        """Newer versions of asyncio call this in place of `cancelled`, `exception` and `result`."""
        if not self.done():
            return False, False, None, None
        error = self._exception_for(sys._getframe(1))
        return True, self._is_cancelled, self._value, None if self._is_cancelled else error

    def _keep(self, reply: object) -> None:
        if isinstance(reply, Error):
            self._error, self._value = reply, None
            return
        try:
            value = self._decode(reply)
            # Another thread may have read a plain one meanwhile, without the lock.
            if self._value is _UNSET:
                self._value = value
        except BaseException as raised:
            self._error, self._value = as_decoding_error(raised), None
        self._handle.release_blocks()

    def _decode(self, reply: object) -> Any:
        return self._session.decode(reply) if type(reply) is bytes else reply


def _decode_and_wake(decoded: asyncio.Future[None], task: Task[Any]) -> None:
    """On the watcher's thread, so that a slow result does not hold up the event loop."""
    try:
        if not decoded.cancelled():
            task._peek()
    finally:
        wake(decoded)


class GroupTask(Task[T]):
    """One task on several ranks. It fails as soon as one does, with the first cause.

    `cancel` succeeds if any rank has not started. Ranks that have started run on; see `errors`.
    """

    _ranks: list[_native.TaskHandle] | None = None

    def stop(self) -> None:
        """As `Task.stop`, for all ranks that have not ended."""
        super().stop()
        for rank in self._ranks or ():
            rank.stop()

    def errors(self, timeout: float | None = None) -> dict[int, Error]:
        """Waits until every rank has ended, and returns the error of each that failed, by rank."""
        began = time.monotonic()
        self._handle.wait(timeout)
        self._is_read = True
        self._mark_read()
        with self._lock("_splitting"):
            if self._ranks is None:
                self._ranks = self._handle.split()
        outcomes = (
            rank.wait(None if timeout is None else began + timeout - time.monotonic())
            for rank in self._ranks
        )
        ranks = enumerate(outcomes, (self._result_rank or 0) if len(self._ranks) == 1 else 0)
        errors = {rank: it for rank, it in ranks if isinstance(it, Error)}
        self._session.inbox.wait(self._senders, timeout, next(iter(errors.values()), None))
        return errors

    def _try_cancel(self) -> bool:
        was_done = self.done()
        if super()._try_cancel():
            return True
        # The runtime says false if only some ranks were cancelled, but that fails the task too.
        return not was_done and self.done() and isinstance(self._peek(), CancelledError)

    def _decode(self, reply: object) -> Any:
        decode = super()._decode
        if not isinstance(reply, list):
            return decode(reply)
        return (
            list(map(decode, reply))
            if self._result_rank is None
            else decode(reply[self._result_rank])
        )
