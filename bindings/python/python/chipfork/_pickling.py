"""Pickling for a worker: the same interpreter, with the same search path."""

from __future__ import annotations

import functools
import io
import marshal
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any

import cloudpickle

from . import _array_values

PICKLED = 0x80
"""The first byte of a pickle."""
CACHED = type(functools.cache(int))
# The function of cloudpickle's that sets the attributes of a class that travels by value.
_FILLS_A_CLASS = "_class_setstate"
_IMMUTABLE_TYPE = 1 << 8

reduce_function: ContextVar[Callable[[Any, Any], Any] | None]
reduce_function = ContextVar("reduce_function", default=None)
"""While an executor pickles: takes a value and what `reducer_override` made of it, and changes that."""

_sent_classes: weakref.WeakSet[type] = weakref.WeakSet()


class Pickler(cloudpickle.Pickler, _array_values.Store):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle may drop the file's name, which a traceback needs.
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value, 2),)
        is_array = hasattr(type(value), "__array__")
        if is_array and (reduced := _array_values.reduce(value, self)) is not NotImplemented:
            return reduced
        if type(value) is CACHED and not is_imported(value):
            reduced = _cached, (value.__wrapped__, value.cache_parameters())
        else:
            reduced = super().reducer_override(value)
        if change := reduce_function.get():
            reduced = change(value, reduced)
        if reduced is not NotImplemented and isinstance(value, type):
            _sent_classes.add(value)
        return reduced


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class ResultUnpickler(pickle.Unpickler):
    """Leaves our own classes alone. cloudpickle would overwrite them with the worker's copies."""

    def find_class(self, module: str, name: str, /) -> Any:
        found = super().find_class(module, name)
        if name == _FILLS_A_CLASS:
            return lambda kind, state: kind if kind in _sent_classes else found(kind, state)
        return found


def carries_a_class(pickled: bytes) -> bool:
    return _FILLS_A_CLASS.encode() in pickled


def is_imported(definition: Any) -> bool:
    """Whether only its name travels, so that a worker uses its own copy of the module."""
    if isinstance(definition, type) and definition.__flags__ & _IMMUTABLE_TYPE:
        return True
    module = definition.__module__ or "__main__"
    by_value = cloudpickle.list_registry_pickle_by_value()
    if module == "__main__" or any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return False
    found: object = sys.modules.get(module)
    for name in getattr(definition, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is definition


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
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    for depth in range(1, len(parts) + 1):
        path = list(spec.submodule_search_locations or ()) if spec else None
        specs = (finder.find_spec(".".join(parts[:depth]), path) for finder in finders)
        spec = next(filter(None, specs), None)
        if spec is None:
            return False
    origin = spec.origin if spec and spec.has_location else None
    return os.path.realpath(origin or file) == os.path.realpath(file)
