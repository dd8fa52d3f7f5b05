"""Exceptions as the runtime's errors, and back. The native module calls both functions."""

from __future__ import annotations

import binascii
import functools
import json
from concurrent.futures import CancelledError
from traceback import format_exception
from types import TracebackType
from typing import Any

from . import _exceptions
from ._errors import Error, error, worker_from_json
from ._exceptions import if_possible

# Marks the subject of an error that began as a Python exception. Its last line is that exception.
_RAISED = "raised "
# As one of these, an error would pass for a wait's timeout, a cancellation or an iterator's end.
_MISLEADING = TimeoutError, CancelledError, StopIteration, StopAsyncIteration
_OUR_NAMES = tuple(Error.__annotations__)


def describe(
    raised: BaseException, frames: TracebackType | None, most_bytes: int
) -> tuple[str, ...]:
    """In a worker: the code, message, subject and log to fail with."""
    said, log = "(its message cannot be printed)", ""
    with if_possible():
        said = str(raised)
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == "chipfork":
        frames = frames.tb_next
    with if_possible():
        log = "".join(format_exception(type(raised), raised, frames))
    code, original = "KERNEL_FAILED", raised
    if isinstance(raised, Error):
        code, original = raised.code, raised if raised.original is None else raised.original
    packed = binascii.b2a_base64(_exceptions.pack(original, most_bytes), newline=False).decode()
    words = _RAISED + type(raised).__name__
    texts = code, f"{words}: {said}", f"{words}\n{packed}", log
    return tuple(text.encode(errors="backslashreplace").decode() for text in texts)


def translate(
    code: str, message: str, facts: str, buffer: str | None, cause: Error | None
) -> Error:
    """One of the runtime's errors."""
    given = json.loads(facts) | {"buffer": buffer}
    known = {name: fact for name, fact in given.items() if fact is not None}
    if "worker" in known:
        known["worker"] = worker_from_json(known["worker"])
    is_raised = known.get("subject", "").startswith(_RAISED)
    made = _raised_error(code, message, known) if is_raised else error(code, message)
    made.facts = known
    if cause is not None or not is_raised:
        made.__cause__ = cause
    return made


def _raised_error(code: str, message: str, facts: dict[str, Any]) -> Error:
    name, _, packed = facts.pop("subject").removeprefix(_RAISED).rpartition("\n")
    made = _with_original(code, message, binascii.a2b_base64(packed))
    made.type_name = name
    # The message quotes the label first, which may hold the same words.
    words = f"raised {name}: "
    quoted = facts.get("label", "").count(words)
    made.remote_message = "".join(message.split(words, quoted + 1)[quoted + 1 :])
    made.traceback = facts.pop("log")
    facts.pop("stack", None)
    notes = vars(made).get("__notes__")
    note = f"\nIn the worker:\n{made.traceback}".rstrip()
    made.__notes__ = [*notes, note] if isinstance(notes, list) else [note]
    return made


def _with_original(code: str, message: str, packed: bytes) -> Error:
    made, original = error(code, message), _exceptions.unpack(packed)
    if original is None:
        return made
    # A kernel that raises one of our own errors gets just that.
    if type(original) is not type(made):
        made.__cause__ = original
        is_misleading = isinstance(original, _MISLEADING) or not isinstance(original, Exception)
        if type(made) is Error and not is_misleading:
            with if_possible():
                made = _combine(code, message, original)
    made.original = original
    return made


def _combine(code: str, message: str, original: BaseException) -> Error:
    """An error that is also an instance of the class of `original`, with its attributes."""
    group: tuple[Any, ...] = ()
    if isinstance(original, BaseExceptionGroup):
        group = _exceptions.group_message(original), original.exceptions
    kind: type = type(original)
    made = _exceptions.allocate(_combined_class(kind), *group)
    attributes = _exceptions.attributes_of(original)
    _exceptions.fill(made, original.args, attributes)
    vars(made).update(dict.fromkeys(_OUR_NAMES), code=code, message=message, facts={})
    hides_some = any(name in attributes or hasattr(type(original), name) for name in _OUR_NAMES)
    if hides_some:
        made.__cause__ = original
    elif original.__cause__ is not None:
        made.__cause__ = original.__cause__
    return made


class _Combined(Error):
    """Comes before the kernel's class, whose ways must not change how an `Error` behaves."""

    __str__ = Error.__str__
    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __setattr__ = Exception.__setattr__
    __delattr__ = Exception.__delattr__

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{type(self).__qualname__}({self.code!r}, {self.message!r})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # What cannot be pickled is left out of the copy, as it was on the way from the worker.
        assert self.original is not None
        packed = _exceptions.pack(self.original, 2**31)
        theirs = _exceptions.attributes_of(self.original).keys() - {*_OUR_NAMES, "__notes__"}
        left_out = theirs | {"original"}
        state = {name: it for name, it in vars(self).items() if name not in left_out}
        return _with_original, (self.code, self.message, packed), state

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        vars(self).update(state or {})


@functools.lru_cache(256)
def _combined_class(kind: type) -> type[Error]:
    names = {"__module__": "chipfork", "__qualname__": f"Error[{kind.__name__}]"}
    # As plain attributes of the class, our names hide its slots and properties.
    return type("Error", (_Combined, kind), dict.fromkeys(_OUR_NAMES) | names)
