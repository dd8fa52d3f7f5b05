"""A call that runs on the worker's event loop, and its hold on the kernel's thread.

Buffers, barriers and the communicator are a task's only until its kernel returns. So the kernel's
thread waits until the call first suspends, or until it ends if it has needed any of them by then.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ._errors import Error
from ._native import Answer, Call

T = TypeVar("T")

_STOP_CHECK_SECONDS = 0.02
_LEFT_STREAM = (
    "this call gave up its stream at its first `await` or `yield`, and other tasks run there now; "
    "take `context().comm` before then, and it keeps the stream until it ends"
)


class AsyncCall:
    def __init__(self, *, has_buffers: bool) -> None:
        self.answer: Answer = Call.answer_later()
        self.group = Call.group()
        self.must_stop = False
        self._needs_stream, self._has_stream, self._has_ended = has_buffers, True, False
        self._lock = threading.Lock()
        self._requests: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    @property
    def has_stream(self) -> bool:
        return self._has_stream

    def should_stop(self) -> bool:
        return self.must_stop or (not self._has_ended and self.answer.should_stop())

    def serve(self, on_stop: Callable[[], object]) -> None:
        """On the kernel's thread: does what the call asks of it, until that gives up the stream."""
        while True:
            try:
                request = self._requests.get(timeout=_STOP_CHECK_SECONDS)
            except Empty:
                # A peer's failure cancels only a call that keeps its stream.
                if self._needs_stream and Call.should_stop():
                    on_stop()
                continue
            if request is None:
                return
            request()

    def keep_stream(self) -> None:
        with self._lock:
            # What an ended call has left running is no different from any other thread.
            if not self._has_stream and not self._has_ended:
                raise Error("INVALID_PROGRAM", _LEFT_STREAM)
            self._needs_stream = True

    def leave_stream_unless_needed(self) -> None:
        with self._lock:
            if self._has_stream and not self._needs_stream:
                self._has_stream = False
                self._requests.put(None)

    def on_kernel_thread(self, function: Callable[..., T], *args: Any) -> T:
        outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def request() -> None:
            try:
                outcomes.put((function(*args), None))
            except BaseException as raised:
                outcomes.put((None, raised))

        with self._lock:
            if not self._has_stream:
                raise Error("INVALID_PROGRAM", _LEFT_STREAM)
            self._needs_stream = True
            self._requests.put(request)
        value, raised = outcomes.get()
        if raised:
            raise raised
        return value  # type: ignore[no-any-return]

    def end(self, outcome: bytes | BaseException) -> None:
        def fail() -> None:
            raise outcome  # type: ignore[misc]

        with self._lock:
            had_stream, self._has_stream, self._has_ended = self._has_stream, False, True
        if isinstance(outcome, bytes):
            self.answer.send(outcome)
        elif had_stream:
            # The kernel itself fails, so that what it should have written is invalid.
            self._requests.put(fail)
        else:
            self.answer.fail(outcome)
        self._requests.put(None)


current_call: ContextVar[AsyncCall | None] = ContextVar("current_call", default=None)


def keep_stream() -> None:
    """Has an asynchronous caller keep its stream until it ends."""
    if call := current_call.get():
        call.keep_stream()


def in_task(function: Callable[..., T], *args: Any) -> T:
    """Calls a native function that works only on the kernel's thread."""
    call = current_call.get()
    return function(*args) if call is None else call.on_kernel_thread(function, *args)
