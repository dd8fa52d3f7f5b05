"""An executor's calls, in the worker. An exception travels as a result, so it arrives unchanged."""

from __future__ import annotations

import logging
import operator
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from . import _exceptions, _globals, _handles, _script
from ._native import Call
from ._pickling import reduce_function
from ._results import Packed
from ._wire import REPLY, pack_value

_MOST_EXCEPTION_BYTES = 1 << 30
_SCALARS = frozenset([type(None), bool, int, float])

_initialized: dict[int, Packed | None] = {}
"""By executor: the reply to all its tasks, if its initializer has failed."""


class Raised(NamedTuple):
    packed: bytes
    traceback: str
    by_initializer: bool


def _reply(value: object) -> Packed:
    """Whatever it is, it is pickled: no generator streams, and nothing is awaited."""
    token = reduce_function.set(_handles.reduce)
    try:
        return Packed(pack_value(value, REPLY))
    finally:
        reduce_function.reset(token)


def _failure(raised: BaseException, *, by_initializer: bool = False) -> Packed:
    text = "".join(traceback.format_exception(raised))
    return _reply(Raised(_exceptions.pack(raised, _MOST_EXCEPTION_BYTES), text, by_initializer))


def answer_ctrl_c(_: object) -> None:
    """The init hook of an executor's own workers."""
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt_task)


def _interrupt_task(number: int, frame: FrameType | None) -> None:
    """Raises only during a task: in a worker that is exiting, it would cut the clean-up short."""
    if Call.is_running():
        raise KeyboardInterrupt


def initialize(
    executor: int, script: _script.Location | None, pickled: bytes, is_own_worker: bool
) -> Packed | None:
    """Runs when one of the executor's functions is unpickled, so a call pays nothing for it."""
    if executor not in _initialized:
        try:
            if script:
                _globals.adopt(executor, _script.run(script))
            if pickled:
                initializer, initargs = pickle.loads(pickled)
                initializer(*initargs)
            _initialized[executor] = None
        except BaseException as raised:
            logger = logging.getLogger("concurrent.futures")
            logger.critical("Exception in initializer:", exc_info=raised)
            _initialized[executor] = _failure(raised, by_initializer=True)
            if is_own_worker:
                # As at a child's exit, what it has put in queues is sent before its failure shows.
                from multiprocessing import util

                util._run_finalizers()  # type: ignore[attr-defined]
    return _initialized[executor]


def find_in_script(failure: Packed | None, name: str) -> object:
    return failure or operator.attrgetter(name)(sys.modules["__main__"])


def call(failure: Packed | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if failure:
        return failure
    try:
        result = function(*args, **kwargs)
        if type(result) in _SCALARS:
            return result
        return _reply(result)
    except BaseException as raised:
        return _failure(raised)


def call_each(function: Callable[..., Any], chunk: list[tuple[Any, ...]]) -> list[Any]:
    return [function(*args) for args in chunk]
