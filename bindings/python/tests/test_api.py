"""The public API is kept for good, so every change to it shows in a listing."""

import dataclasses
import inspect
import os
from pathlib import Path

import chipfork
import chipfork.run
import chipfork.torch
from chipfork._launcher import options

LISTING = Path(__file__).parents[3] / "api" / "python.txt"
CONSTRUCTED = (
    chipfork.Runtime,
    chipfork.Executor,
    chipfork.Error,
    chipfork.WorkerId,
    chipfork.torch.Checkpoint,
)
ON_REQUEST = ["run", "torch"]
PROTOCOLS = [
    "aenter",
    "aexit",
    "aiter",
    "anext",
    "array",
    "await",
    "dlpack",
    "dlpack_device",
    "enter",
    "exit",
    "getitem",
    "iter",
    "len",
    "next",
]


def signature(function):
    # Annotations are strings, which would print in quotes.
    text = str(inspect.signature(function))
    for annotation in inspect.get_annotations(function).values():
        text = text.replace(repr(annotation), str(annotation))
    return text


def items(owner, names, prefix):
    """Each public item's line, and its docstring; `True` for what needs none."""
    for name in sorted(names):
        item, path = inspect.getattr_static(owner, name), f"{prefix}.{name}"
        if inspect.ismodule(item):
            yield from items(item, item.__all__, path)
        elif inspect.isclass(item):
            yield from class_items(item, path)
        elif isinstance(item, property):
            yield f"{path} -> {inspect.get_annotations(item.fget)['return']}", item.__doc__
        else:
            yield path + signature(item), item.__doc__ or name.startswith("__")


def class_items(kind, path):
    # A private base stands for its own base.
    bases = [it.__base__ if it.__name__ == "WatchedFuture" else it for it in kind.__bases__]
    bases = [it.__name__ for it in bases]
    bases = [it for it in bases if it in (*chipfork.__all__, "Exception", "Future")]
    frozen = "frozen " if dataclasses.is_dataclass(kind) else ""
    yield f"{frozen}class {path}" + "".join(f"({base})" for base in bases), kind.__doc__
    fields = inspect.get_annotations(kind)
    for name in (name for name in fields if not name.startswith("_")):
        yield f"{path}.{name}: {fields[name]}", True
    special = [*PROTOCOLS, *["init"] * (kind in CONSTRUCTED and not frozen)]
    names = [it for it in vars(kind) if not it.startswith("_") or it[2:-2] in special]
    yield from items(kind, set(names) - set(fields), path)


def public_items():
    return list(items(chipfork, [*chipfork.__all__, *ON_REQUEST], "chipfork"))


def test_the_api_is_as_listed():
    flags = [" ".join(action.option_strings) for action in options._parser()._actions]
    lines = [line for line, _ in public_items()] + [f"chipfork-run {flag}" for flag in flags]
    if "CHIPFORK_WRITE_API" in os.environ:
        LISTING.write_text("".join(f"{line}\n" for line in lines))
    advice = "if this change is meant and breaks no caller, run this test with CHIPFORK_WRITE_API=1"
    assert lines == LISTING.read_text().splitlines(), advice


def test_the_package_shows_nothing_else():
    shown = {name for name in vars(chipfork) if not name.startswith("_")}
    assert shown == {*chipfork.__all__, *ON_REQUEST}


def test_every_item_is_documented():
    assert [line for line, documented in public_items() if not documented] == []
