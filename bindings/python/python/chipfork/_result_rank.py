"""Submitting a group task of which only one rank's result may be wanted."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._errors import error
from ._session import Session
from ._task import GroupTask

if TYPE_CHECKING:
    from ._wire import Packet


class ResultRank(NamedTuple):
    rank: int
    waits_for_all: bool = True


def position(rank: int, size: int) -> int:
    """A negative rank counts from the last."""
    if not -size <= rank < size:
        raise error("OUT_OF_BOUNDS", f"there is no rank {rank} among {size}")
    return range(size)[rank]


def submit(
    session: Session,
    group: _native.Group,
    kernel: _native.Kernel,
    packets: list[Packet],
    states: list[_native.State] | None,
    wanted: ResultRank | None,
    senders: list[int],
) -> GroupTask[Any]:
    if wanted is None:
        return GroupTask(session, group.submit(kernel, packets, states), senders, None)
    handle = group.submit(kernel, packets, states, wanted.rank)
    if not wanted.waits_for_all:
        handle.result_of(wanted.rank)
    return GroupTask(session, handle, senders, wanted.rank)
