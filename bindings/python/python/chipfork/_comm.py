"""The communicator: how the ranks of a running group task talk to each other."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._call import keep_stream
from ._layout import Op


@dataclass(frozen=True)
class Received:
    """What a finished send or receive moved."""

    source: int
    """The sender's rank."""
    count: int
    """The number of elements."""


class Request:
    """A send or receive in progress. Its array stays alive until it is over, even if this does not.

    Leave the array alone until `wait` or `test` has said that it is over.
    """

    def __init__(self, native: _native.Request) -> None:
        self._native = native

    def wait(self) -> Received:
        """Waits until it is over. Any thread may call this, and more than once."""
        return Received(*self._native.wait())

    def test(self) -> Received | None:
        """As `wait`, but returns `None` at once if it is not over."""
        received = self._native.test()
        return None if received is None else Received(*received)


class Communicator:
    """The ranks of the group task that is running, or all chips in their init hooks.

    It comes from `context().comm`. Any thread may use it, and it may be kept between tasks. Calls
    release the GIL. They take NumPy arrays, PyTorch tensors, device arrays and whatever has the
    buffer protocol, and see each as its elements in C order; shapes do not matter.

    A call raises `INVALID_PROGRAM` outside a group task or if the ranks' calls disagree,
    `UPSTREAM_FAILED` if another rank has failed, and `DEADLINE_EXCEEDED` if the task must stop.
    The task then fails, even if that is caught. Bad arguments are refused before the call begins,
    with `INVALID_ARGUMENT`, `TYPE_MISMATCH`, `ACCESS_DENIED` or `NOT_SUPPORTED`.
    """

    def __init__(self, native: _native.Comm) -> None:
        self._comm = native

    @property
    def _native(self) -> _native.Comm:
        # A coroutine that has left its stream would otherwise join another task's calls.
        keep_stream()
        return self._comm

    @property
    def rank(self) -> int:
        """This worker's rank."""
        return self._native.rank()

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._native.size()

    def subset(self, ranks: Iterable[int]) -> Communicator:
        """The communicator of some of these ranks, numbered in the order given.

        No other rank takes part in this call. Only the ranks in the list can use the result.
        """
        return Communicator(self._native.subset(list(ranks)))

    def channel(self, channel: int) -> Communicator:
        """The same ranks, with calls that are independent of those on any other channel.

        Give one to each thread or library that talks at the same time. The first is 0.
        """
        return Communicator(self._native.channel(channel))

    def barrier(self) -> None:
        """Waits until every rank has come here."""
        self._native.barrier()

    def all_reduce(self, data: Any, op: Op = "sum") -> None:
        """Replaces every rank's `data` with the reduction of them all, in rank order."""
        self._native.all_reduce(data, op)

    def reduce(self, data: Any, op: Op = "sum", root: int = 0) -> None:
        """As `all_reduce`, but only the root's `data` is replaced."""
        self._native.reduce(data, op, root)

    def broadcast(self, data: Any, root: int = 0) -> None:
        """Copies the root's `data` to all the others'."""
        self._native.broadcast(data, root)

    def gather(self, source: Any, destination: Any = None, root: int = 0) -> None:
        """Gives the root all sources, in rank order. Other ranks need no `destination`."""
        self._native.gather(source, destination, root)

    def all_gather(self, source: Any, destination: Any) -> None:
        """Gives every rank all sources, in rank order."""
        self._native.all_gather(source, destination)

    def scatter(self, source: Any, destination: Any, root: int = 0) -> None:
        """Gives rank `r` the `r`th part of the root's `source`. Other ranks may pass `None`."""
        self._native.scatter(source, destination, root)

    def reduce_scatter(self, source: Any, destination: Any, op: Op = "sum") -> None:
        """Gives rank `r` the reduction of every source's `r`th part."""
        self._native.reduce_scatter(source, destination, op)

    def all_to_all(
        self,
        source: Any,
        destination: Any,
        *,
        source_counts: Sequence[int] | None = None,
        destination_counts: Sequence[int] | None = None,
    ) -> None:
        """Gives rank `r` every source's `r`th part, in rank order.

        The parts are equal, unless counts say how many elements go to, or come from, each rank.
        If one rank gives counts, all must.
        """
        self._native.all_to_all(source, destination, source_counts, destination_counts)

    def send(self, data: Any, to: int, tag: int = 0) -> None:
        """Sends `data` to a rank, and returns when it may be changed.

        Messages with one tag between two ranks arrive in order.
        """
        self._native.send(data, to, tag)

    def recv(self, data: Any, source: int | None = None, tag: int = 0) -> Received:
        """Receives a message into the start of `data`: from any rank, if `source` is `None`.

        Raises `INVALID_PROGRAM` if the message is longer, or has another dtype.
        """
        return Received(*self._native.recv(data, source, tag))

    def isend(self, data: Any, to: int, tag: int = 0) -> Request:
        """Starts a `send`, and returns at once."""
        return Request(self._native.isend(data, to, tag))

    def irecv(self, data: Any, source: int | None = None, tag: int = 0) -> Request:
        """Starts a `recv`, and returns at once."""
        return Request(self._native.irecv(data, source, tag))
