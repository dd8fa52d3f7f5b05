"""The one exception type."""

from __future__ import annotations

from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class WorkerId:
    """Names a worker in its runtime. A replacement has the id of the worker that it replaced."""

    kind: Literal["chip", "host"]
    index: int
    """Its index in `Runtime.chips` or `Runtime.hosts`."""

    def __str__(self) -> str:
        return f"chip {self.index}" if self.kind == "chip" else f"host worker {self.index}"


def worker_id(is_chip: bool, index: int) -> WorkerId:
    return WorkerId("chip" if is_chip else "host", index)


def worker_from_json(worker: dict[str, int]) -> WorkerId:
    [(kind, index)] = worker.items()
    return worker_id(kind == "chip", index)


class Error(Exception):
    """Anything that goes wrong in chipfork.

    `DEADLINE_EXCEEDED` is also a `TimeoutError`, `OUT_OF_BOUNDS` an `IndexError`, and `CANCELLED` a
    `concurrent.futures.CancelledError`. A kernel that raises one fails its task with that code, if
    it is one of chipfork's.

    If a kernel or init hook raised, it is also an instance of that exception's class, with its
    attributes. Where that would mislead, or cannot be, that exception is its `__cause__`.
    """

    __module__ = "chipfork"

    code: str
    """A stable name, such as `"WORKER_DIED"`."""
    message: str
    """What it says after its code. `str` adds the fact `stack`, if there is one."""
    facts: dict[str, Any]
    """Those that apply of `worker` (a `WorkerId`), `task`, `requested`, `signal`, `stack` and more."""
    type_name: str | None = None
    """The name of the exception that a kernel or init hook raised."""
    remote_message: str | None = None
    """That exception's own message."""
    traceback: str | None = None
    """Its traceback, in the worker."""
    original: BaseException | None = None
    """A copy of that exception itself, or of its nearest base class that can be loaded here."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message, self.facts = code, message, {}

    def __str__(self) -> str:
        stack = self.facts.get("stack")
        return f"{self.code}: {self.message}" + (f"\n{stack}" if stack else "")


class DeadlineExceeded(Error, TimeoutError):
    pass


class OutOfBounds(Error, IndexError):
    pass


class Cancelled(Error, CancelledError):
    pass


_CLASSES = {
    "DEADLINE_EXCEEDED": DeadlineExceeded,
    "OUT_OF_BOUNDS": OutOfBounds,
    "CANCELLED": Cancelled,
}


def error(code: str, message: str) -> Error:
    return _CLASSES.get(code, Error)(code, message)


def invalid(message: str) -> Error:
    return Error("INVALID_ARGUMENT", message)


def expect(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise invalid(f"a chipfork.{kind.__name__} is needed here, not a {type(value).__name__}")
    return value
