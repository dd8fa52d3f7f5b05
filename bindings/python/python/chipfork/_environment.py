"""Setting environment variables for a block of code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

Variables = dict[bytes, bytes | None]
"""`None` is a variable that is not set."""


@contextlib.contextmanager
def environment(variables: Variables) -> Iterator[None]:
    """Sets variables for a block. Those that the block itself changes stay changed."""
    before = {key: os.environb.get(key) for key in variables}
    _set(variables)
    try:
        yield
    finally:
        _set({key: old for key, old in before.items() if os.environb.get(key) == variables[key]})


def _set(variables: Variables) -> None:
    for key, value in variables.items():
        if value is None:
            os.environb.pop(key, None)
        else:
            os.environb[key] = value
