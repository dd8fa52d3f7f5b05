"""Pickling for a worker: the same interpreter, with the same search path."""

from __future__ import annotations

import functools
import io
import marshal
import os
import sys
from types import CodeType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle may drop the file's name, which a traceback needs.
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value, 2),)
        return super().reducer_override(value)


def pickle_definition(definition: object) -> bytes:
    send_by_value_unless_importable(definition)
    file = io.BytesIO()
    Pickler(file).dump(definition)
    return file.getvalue()


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def send_by_value_unless_importable(definition: object) -> None:
    """A worker cannot import a module that was loaded from a path, as test runners do."""
    name = getattr(definition, "__module__", None) or "__main__"
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None) or ""
    if name != "__main__" and file.endswith(".py") and not _is_importable(name, file):
        cloudpickle.register_pickle_by_value(module)


@functools.cache
def _is_importable(name: str, file: str) -> bool:
    spec, parts = None, name.split(".")
    for depth in range(1, len(parts) + 1):
        path = list(spec.submodule_search_locations or ()) if spec else None
        specs = (finder.find_spec(".".join(parts[:depth]), path) for finder in sys.meta_path)
        spec = next(filter(None, specs), None)
        if spec is None:
            return False
    origin = spec.origin if spec and spec.has_location else None
    return os.path.realpath(origin or file) == os.path.realpath(file)
