"""Reading and checking the arguments of a process group's methods."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, get_args

import torch.distributed as dist
from torch import Tensor

from .._layout import Op
from ._work import Work

T = TypeVar("T")

_OPS: dict[int, str] = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp, name.replace("bit_", "b").upper()))): name
    for name in get_args(Op)
}
"""An operation's hash is its number, and is far quicker to get than its `op`."""


def op_of(opts: Any) -> str:
    if op := _OPS.get(hash(opts.reduceOp)):
        return op
    raise ValueError(f"the chipfork backend cannot reduce with {opts.reduceOp.op.name}")


def only(items: list[T]) -> T:
    if len(items) != 1:
        raise ValueError(f"the chipfork backend takes one tensor from each rank, not {len(items)}")
    return items[0]


def check_parts(parts: list[Tensor], ranks: int, like: Tensor, same_size: list[Tensor]) -> None:
    """Checks a list with a tensor for each rank. Those in `same_size` must be as long as `like`."""
    if len(parts) != ranks:
        raise ValueError(f"the list needs a tensor for each of {ranks} ranks, and has {len(parts)}")
    for part in parts:
        if part.dtype != like.dtype:
            raise ValueError(f"the tensors need one dtype, and have {like.dtype} and {part.dtype}")
    for part in same_size:
        if part.numel() != like.numel():
            raise ValueError(
                f"the list's tensor has {part.numel()} elements, and needs {like.numel()}"
            )


def element_counts(tensor: Tensor, rows: list[int] | None, ranks: int) -> list[int]:
    """How many elements each rank's `rows` of the tensor are. By default all get as many."""
    length = len(tensor)
    if not rows:
        if length % ranks:
            raise ValueError(f"{length} rows cannot be split equally among {ranks} ranks")
        rows = [length // ranks] * ranks
    if len(rows) != ranks or sum(rows) != length:
        raise ValueError(f"the split sizes {rows} do not share {length} rows among {ranks} ranks")
    width = math.prod(tensor.shape[1:])
    return [count * width for count in rows]


class _Recorder(dist.ProcessGroup):
    """PyTorch turns each overload of a method into a call of its general form, which this keeps."""

    general: tuple[Any, ...]

    def record(self, *args: Any) -> Work:
        self.general = args
        return Work([])


def overloaded(method: Callable[..., Work]) -> Callable[..., Work]:
    """Lets a method that ends in `opts` take its short forms too, as in `broadcast(tensor, 0)`."""
    name = method.__name__
    setattr(_Recorder, name, _Recorder.record)

    @functools.wraps(method)
    def call(self: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Work:
        if not kwargs and args and hasattr(args[-1], "asyncOp"):
            return method(self, *args)
        if kwargs.keys() == {"opts"}:
            return method(self, *args, **kwargs)
        recorder = _Recorder(self.rank(), self.size())  # type: ignore[call-arg]
        getattr(dist.ProcessGroup, name)(recorder, *args, **kwargs)
        return method(self, *recorder.general)

    return call
