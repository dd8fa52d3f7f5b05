"""What is imported ahead of a script: only that which the script cannot tell from its own import."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import os
import re
import site
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_BACKEND = "chipfork.torch"
_HARMLESS = sys.stdlib_module_names | {"chipfork", "numpy"}
_IMPORTS_COMPILER = re.compile(r"\boptim\b|DistributedDataParallel")
_COMPILER_VARIABLE = re.compile(r"TORCH(?!ELASTIC)|TRITON")


def _source_of(script: str, is_module: bool) -> str | None:
    if not is_module:
        return script
    path: Sequence[str] | None = [os.getcwd(), *sys.path]
    # Nothing of the script's may run in the launcher, as its packages would for `import`.
    for name in [*script.split("."), "__main__"]:
        if not path or not (spec := PathFinder.find_spec(name, path)):
            return None
        path = spec.submodule_search_locations
        if path is None:
            return spec.origin
        if spec.origin and _statements(spec.origin):
            return spec.origin
        path = list(path)
    return None


def _statements(file: str) -> list[ast.stmt]:
    """Those at the top level, less docstrings."""
    with open(file, "rb") as source, warnings.catch_warnings(action="ignore"):
        body = ast.parse(source.read()).body
    return [it for it in body if not isinstance(it, ast.Expr) or type(it.value) is not ast.Constant]


def safe_preloads(script: str, is_module: bool) -> list[str]:
    """The parts of PyTorch that the script imports before it could set a variable that they read."""
    try:
        file = _source_of(script, is_module)
        statements = _statements(file) if file and os.path.isfile(file) else []
    except (KeyError, OSError, RecursionError, SyntaxError, ValueError):
        return []
    if not _starts_with_torch(statements) or not importlib.util.find_spec("torch"):
        return []
    return ["torch", "torch._dynamo"] if _only_uses_compiler(statements) else ["torch"]


def _packages(node: ast.AST) -> list[str]:
    """Those that it imports. A relative import has the name `""`."""
    if isinstance(node, ast.ImportFrom):
        return ["" if node.level else (node.module or "").partition(".")[0]]
    return [it.name.partition(".")[0] for it in node.names] if isinstance(node, ast.Import) else []


def _only_uses_compiler(statements: list[ast.stmt]) -> bool:
    """Whether it imports the compiler, as optimizers and DDP do, and has no code to configure it."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    packages = {package for node in nodes for package in _packages(node)} - _HARMLESS
    text = ast.unparse(ast.Module(statements, []))
    return (
        bool(_IMPORTS_COMPILER.search(text))
        and not _COMPILER_VARIABLE.search(text)
        and all(package and is_library(package) for package in packages)
    )


def _starts_with_torch(statements: list[ast.stmt]) -> bool:
    for statement in statements:
        for package in _packages(statement) or [""]:
            if package not in _HARMLESS:
                return package == "torch"
    return False


@functools.cache
def is_library(package: str) -> bool:
    """The script's own modules may do anything as they are imported, so no standby imports them."""
    if package in _HARMLESS and package in sys.modules:
        return True
    if not (spec := PathFinder.find_spec(package)):
        return False
    file = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    folders = [os.path.dirname(os.__file__), site.getusersitepackages(), *site.getsitepackages()]
    return file.startswith(tuple(os.path.join(folder, "") for folder in folders))


def register_backend() -> None:
    """Makes `init_process_group("chipfork")` work, now or once the script has imported PyTorch."""
    if "torch" in sys.modules:
        _import_backend()
    else:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _AfterTorch())


def _import_backend() -> None:
    distributed = getattr(sys.modules["torch"], "distributed", None)
    if distributed and distributed.is_available():
        importlib.import_module(_BACKEND)


class _AfterTorch:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            loader, execute = spec.loader, spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                execute(module)
                # If the backend is what imports PyTorch, it registers itself in a moment.
                if _BACKEND not in sys.modules:
                    _import_backend()

            vars(loader)["exec_module"] = execute_and_register
        return spec
