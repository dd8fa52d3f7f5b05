"""Running a recovery so that one call serves both blocking and asynchronous callers."""

from __future__ import annotations

import sys
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any


def is_in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    if asyncio is None:
        return False
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class Recovery(Future[list[int]]):
    """What `Remote.recover` returns. Its value is the ranks that were rebuilt.

    It can be awaited, and cannot be cancelled.
    """

    _is_awaited = False

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def __await__(self) -> Generator[Any, None, list[int]]:
        import asyncio

        self._is_awaited = True
        return asyncio.wrap_future(self).__await__()
