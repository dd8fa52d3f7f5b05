"""The state that a runtime's handles share. The runtime closes when the last handle is freed."""

from __future__ import annotations

import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from . import _native, _translation  # noqa: F401 (the native module needs it, even at the exit)
from ._errors import Error, invalid
from ._filters import FilterPublisher
from ._functions import Functions
from ._messages import Inbox
from ._outcome import thread_for
from ._pickling import ResultUnpickler
from ._transport import load
from ._unread import UnreadFailures
from ._watcher import Watcher

_FINALIZER_GRACE = 1.0

receiving: ContextVar[Session] = ContextVar("receiving")
"""The session whose result is being unpickled."""


class _Parts(NamedTuple):
    """What closing needs. A finalizer holds this, since it must not hold the session."""

    owner_pid: int
    native: _native.Runtime
    functions: Functions
    watcher: Watcher
    unread: UnreadFailures
    inbox: Inbox

    def close(self, grace: float) -> None:
        # A forked copy that leaves a `with` block, or exits, has nothing of its own to close.
        if os.getpid() != self.owner_pid:
            return
        try:
            self.native.close(grace)
        finally:
            self.watcher.stop()
            self.functions.clear()
            self.inbox.finish()
            error = self.unread.take_first()
        if error:
            raise error

    def close_on_finalize(self) -> None:
        try:
            self.close(_FINALIZER_GRACE)
        except Error as unseen:
            message = f"a runtime was not closed, and had a failure that nobody saw: {unseen}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


class Session:
    def __init__(self, native: _native.Runtime, inbox: Inbox, filters: FilterPublisher) -> None:
        """The inbox's handlers must not refer to the session."""
        self.native, self.inbox = native, inbox
        self.has_messages = inbox.board.is_used
        self.functions = Functions(native, filters)
        self.watcher = Watcher()
        self.unread = UnreadFailures()
        self.deferred: deque[Callable[[], object]] = deque()
        """Cleanup that a later call runs, because it may block and a finalizer must not."""
        self._parts = _Parts(os.getpid(), native, self.functions, self.watcher, self.unread, inbox)
        self._finalizer = weakref.finalize(self, self._parts.close_on_finalize)

    def sync(self, timeout: float | None) -> None:
        self.run_deferred()
        self.functions.forget_dropped()
        try:
            self.native.sync(timeout)
        except Error as failure:
            self.inbox.wait(None, timeout, failure)
            raise
        self.inbox.wait(None, timeout)
        if error := self.unread.take_first():
            raise error

    def close(self, grace: float) -> None:
        """Ctrl-C ends the wait, and the closing goes on."""
        closed: Future[None] = Future()

        def close() -> None:
            self._parts.close(grace)
            self._finalizer.detach()

        self.deferred.clear()
        thread = thread_for(closed, close, "chipfork-close")
        try:
            thread.start()
        except RuntimeError:
            close()
        else:
            thread.join()
        closed.result()

    def run_deferred(self) -> None:
        while self.deferred:
            try:
                cleanup = self.deferred.popleft()
            except IndexError:
                return
            cleanup()

    def decode(self, reply: bytes) -> Any:
        """A kernel's result or item."""
        value = _native.try_load_plain(reply)
        return self._unpickle(reply) if value is NotImplemented else value

    def _unpickle(self, reply: bytes) -> Any:
        token = receiving.set(self)
        try:
            return load(reply, ResultUnpickler)
        except Error:
            raise
        except MemoryError as raised:
            raise Error("OUT_OF_MEMORY", "this process has no memory for the result") from raised
        except Exception as raised:
            message = f"the result cannot be unpickled here: {type(raised).__name__}: {raised}"
            raise Error("DISPATCH_FAILED", message) from raised
        finally:
            receiving.reset(token)

    def __reduce__(self) -> NoReturn:
        raise invalid("a runtime's handles work only in the application, and cannot be pickled")
