"""Noticing that what a function captures has changed, far more cheaply than pickling it again."""

from __future__ import annotations

import dis
import functools
import sys
from collections import deque
from collections.abc import Callable, Collection
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

Guard = Callable[[], bool]
"""Says whether one captured thing is as it was."""

_ABSENT = object()
_FIXED = frozenset([type(None), bool, int, float, complex, str, bytes, range])


def guards_of(function: object) -> list[Guard]:
    """None of them keeps `function` itself alive."""
    guards: list[Guard] = []
    seen: dict[int, object] = {}
    found = [function]
    while found:
        value = found.pop()
        if type(value) not in _FIXED and id(value) not in seen:
            seen[id(value)] = value
            found += _watch(value, function, guards)
    return guards


def _watch(value: Any, root: object, guards: list[Guard]) -> Collection[object]:
    """Adds the guards of `value` itself, and returns what it holds."""
    if isinstance(value, type | ModuleType):
        return ()
    if isinstance(value, FunctionType):
        return () if _is_imported(value) else _watch_function(value, root, guards)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, tuple | frozenset):
        return value
    if isinstance(value, list | set | deque):
        return _watch_items(value, guards)
    if isinstance(value, dict):
        return _watch_items(value.keys(), guards) + _watch_items(value.values(), guards)
    if isinstance(value, bytearray):
        copy = bytes(value)
        guards.append(lambda: value == copy)
    elif isinstance(value, _loaded("numpy", "ndarray")):
        if value.flags.writeable:
            shape, copy = value.shape, value.tobytes()
            guards.append(lambda: value.shape == shape and value.tobytes() == copy)
    elif isinstance(value, _loaded("torch", "Tensor")):
        if not value.is_inference():
            version = value._version
            guards.append(lambda: value._version == version)
    elif hasattr(value, "__dict__") and _is_pickled_by_attributes(type(value)):
        return [vars(value)]
    return ()


def _loaded(module: str, name: str) -> Any:
    """A class for `isinstance`, without importing its module."""
    return getattr(sys.modules.get(module), name, ())


def _is_pickled_by_attributes(kind: type) -> bool:
    hooks = "__reduce_ex__", "__reduce__", "__getstate__"
    is_plain = all(getattr(kind, hook) is getattr(object, hook) for hook in hooks)
    return is_plain or kind.__name__ == "SimpleNamespace"


def _watch_items(items: Collection[object], guards: list[Guard]) -> list[object]:
    copy = list(items)
    guards.append(lambda: len(items) == len(copy) and all(map(is_, items, copy)))
    return copy


def _watch_function(function: FunctionType, root: object, guards: list[Guard]) -> list[object]:
    def watch(read: Callable[[], object]) -> object:
        value = read()
        if value is not root:
            guards.append(lambda: read() is value)
        return value

    names, cells = _global_names(function.__code__), function.__closure__ or ()
    return [
        function.__defaults__,
        function.__kwdefaults__,
        *(watch(functools.partial(function.__globals__.get, name, _ABSENT)) for name in names),
        *(watch(functools.partial(_contents, cell)) for cell in cells),
    ]


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> frozenset[str]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in loads)
    return own.union(*(_global_names(it) for it in code.co_consts if isinstance(it, CodeType)))


def _is_imported(function: FunctionType) -> bool:
    """Whether only its name travels, so that a worker uses its own copy of the module."""
    module = function.__module__ or "__main__"
    by_value = cloudpickle.list_registry_pickle_by_value()
    if module == "__main__" or any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return False
    found: object = sys.modules.get(module)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function
