"""Having a worker's standby import what the worker imports.

The worker records each import as it begins, with the search path and the environment of that
moment. So the standby imports in the same order, and modules see the same settings.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import marshal
import os
import sys
from collections.abc import Callable

from . import _native
from ._changes import is_importing
from ._environment import Variables, environment
from ._errors import Error
from ._patterns import Patterns


class Follower:
    """A finder that finds nothing. Python asks it only for modules that it has yet to import."""

    def __init__(self) -> None:
        self.follows: Callable[[str], bool] = lambda package: True
        """Whether the modules of a top-level package are recorded."""
        self._is_standby = False
        self._patterns: Patterns | None = None
        self._path, self._environment = list(sys.path), dict(os.environb)
        # With the length of the search path, since a longer one may find what was missing.
        self._attempted: set[tuple[str, int]] = set()

    def record(self) -> None:
        """From now on this process is a worker, and records its imports."""
        self._install(is_standby=False)

    def _install(self, *, is_standby: bool) -> Patterns:
        self._is_standby = is_standby
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self._patterns = self._patterns or Patterns(self._on_compiled)
        return self._patterns

    def _on_compiled(self, pattern: str | bytes, flags: int) -> None:
        if not self._is_standby:
            with contextlib.suppress(Error):
                _native.record_step(marshal.dumps(("pattern", pattern, flags), 2))

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if not is_importing():
            return
        attempt = name, len(sys.path)
        is_new = attempt not in self._attempted
        self._attempted.add(attempt)
        if self._is_standby:
            _native.give_way()
        elif is_new and self.follows(name.partition(".")[0]):
            # The import goes on, even if its step is too long to record.
            with contextlib.suppress(Error, TypeError, ValueError):
                _native.record_step(self._step(name))

    def _step(self, name: str) -> bytes:
        path = [] if sys.path == self._path else [os.fspath(entry) for entry in sys.path]
        now, first = dict(os.environb), self._environment
        keys = sorted({key for key, _ in now.items() ^ first.items()})
        # In this version of the format, equal values give equal bytes.
        return marshal.dumps(("import", name, path, {key: now.get(key) for key in keys}), 2)

    def repeat(self, step: bytes) -> None:
        """If this raises, the next standby leaves the step out."""
        patterns = self._install(is_standby=True)
        kind, *fields = marshal.loads(step)
        if kind == "pattern":
            patterns.compile(*fields)
        else:
            self._import(*fields)

    def _import(self, name: str, path: list[str], variables: Variables) -> None:
        package = name.rpartition(".")[0]
        # A package that is missing here has been left out, and so are its modules.
        if name in sys.modules or (package and package not in sys.modules):
            return
        sys.path[:] = path + [entry for entry in sys.path if entry not in path]
        if (name, len(sys.path)) in self._attempted:
            return
        importlib.invalidate_caches()
        try:
            with environment(variables):
                importlib.import_module(name)
        except ImportError:
            # Workers try optional modules. Only a package that is half imported does harm.
            if any(other.startswith(f"{name}.") for other in list(sys.modules)):
                raise
        # A collection that visited all that was imported would delay the successor's first task.
        gc.freeze()
