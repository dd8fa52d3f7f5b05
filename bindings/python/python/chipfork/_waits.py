"""Making a wait end on Ctrl-C, or when its `run_async` is cancelled."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from typing import TypeVar

from . import _native
from ._errors import DeadlineExceeded, error

T = TypeVar("T")

_SLICE_SECONDS = 0.05


def wait_in_slices(wait: Callable[[float], T], timeout: float | None, what: str) -> T:
    """Waits in short steps, for a native wait that does not check for Ctrl-C.

    `wait` raises `DEADLINE_EXCEEDED` after a step. Another `TimeoutError` may be a signal handler's.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        _native.Cancellation.check()
        left = deadline - time.monotonic()
        with contextlib.suppress(DeadlineExceeded):
            return wait(min(left, _SLICE_SECONDS))
        if left <= 0:
            raise error("DEADLINE_EXCEEDED", f"the timeout passed while waiting for {what}")
