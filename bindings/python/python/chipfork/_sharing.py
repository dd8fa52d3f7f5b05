"""Passing a window to another runtime, through a Unix socket or `multiprocessing`."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent import futures
from functools import partial
from multiprocessing.reduction import ForkingPickler
from multiprocessing.resource_sharer import DupFd
from typing import Any, NoReturn, TypeVar

from . import _native
from ._errors import Error, error, invalid
from ._waits import wait_in_slices

T = TypeVar("T")


class WindowHandle:
    """A window's bytes, apart from any runtime, for `Chip.import_window`. It keeps them alive.

    `multiprocessing` passes it as it passes a socket: the sender must live until it has arrived.
    """

    def __init__(self, native: _native.WindowHandle) -> None:
        self._native = native

    def send(self, connection: socket.socket) -> None:
        """Sends it through a Unix stream socket, to a Python or a Rust program.

        Raises `IO` if the socket closes first, and `DEADLINE_EXCEEDED` after the socket's timeout.
        A timeout or an interruption shuts the socket down, since half a handle may have passed.
        No other thread may use the socket meanwhile.
        """
        _transfer(connection, self._native.send)

    @staticmethod
    def receive(connection: socket.socket) -> WindowHandle:
        """Receives what `send` sent. Raises as that does, or `INVALID_ARGUMENT` for other data."""
        return WindowHandle(_transfer(connection, _native.WindowHandle.receive))

    def __reduce__(self) -> NoReturn:
        raise invalid("a window's handle travels only by its `send`, or through `multiprocessing`")


def _transfer(connection: socket.socket, call: Callable[[int], T]) -> T:
    """Runs `call` on a thread, since it needs a blocking socket and ignores signals."""
    is_socket = isinstance(connection, socket.socket)
    if not is_socket or (connection.family, connection.type) != (
        socket.AF_UNIX,
        socket.SOCK_STREAM,
    ):
        raise invalid(f"a window's handle needs a Unix stream socket, not {connection!r}")
    timeout = connection.gettimeout()
    if connection.fileno() < 0 or timeout == 0:
        raise invalid("a window's handle cannot pass through a closed or non-blocking socket")
    connection.settimeout(None)
    try:
        with futures.ThreadPoolExecutor(1, "chipfork-window") as thread:
            try:
                outcome = thread.submit(call, connection.fileno())
                wait_in_slices(partial(_wait, outcome), timeout, "a window's handle to pass")
            except BaseException:
                connection.shutdown(socket.SHUT_RDWR)
                raise
        return outcome.result()
    finally:
        connection.settimeout(timeout)


def _wait(outcome: futures.Future[Any], seconds: float) -> None:
    if not futures.wait([outcome], seconds).done:
        raise error("DEADLINE_EXCEEDED", "the handle has not passed yet")


def _reduce(handle: WindowHandle) -> tuple[Any, ...]:
    """Pickles one end of a socket. A thread sends into the other, which may not hold it all."""

    def send() -> None:
        # If this fails, the receiver finds the socket closed.
        with ours, contextlib.suppress(Error):
            handle._native.send(ours.fileno())

    ours, theirs = socket.socketpair()
    with theirs:
        # `socket.setdefaulttimeout` makes new sockets non-blocking.
        ours.settimeout(None)
        threading.Thread(target=send, name="chipfork-window", daemon=True).start()
        return _rebuild, (DupFd(theirs.fileno()),)


def _rebuild(descriptor: Any) -> WindowHandle:
    with socket.socket(fileno=descriptor.detach()) as connection:
        return WindowHandle.receive(connection)


ForkingPickler.register(WindowHandle, _reduce)
