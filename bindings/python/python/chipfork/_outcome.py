"""Handing the outcome of work on another thread to a future."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def thread_for(future: Future[T], work: Callable[[], T], name: str) -> threading.Thread:
    """A daemon thread, not yet started, that ends `future` with what `work` returns or raises."""

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as raised:
            future.set_exception(raised)

    return threading.Thread(target=run, name=name, daemon=True)
