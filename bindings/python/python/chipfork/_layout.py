"""Shapes and indexing. The native module knows a buffer only as bytes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

from ._dtypes import DLPACK_DTYPES, dtype_of
from ._dtypes import numpy as numpy  # noqa: PLC0414
from ._errors import Error, error, invalid

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from . import _native
    from ._dtypes import DTypeLike

Shape = tuple[int, ...]
ShapeLike = SupportsIndex | Iterable[SupportsIndex]
Op = Literal["sum", "avg", "product", "min", "max", "bit_and", "bit_or", "bit_xor"]

_MAX_BYTES = 2**63 - 1
DLPACK_HOST = (1, 0)


def count(value: SupportsIndex, what: str, limit: int = 2**64) -> int:
    """`value`, if it is a whole number from 0 to below `limit`."""
    number = operator.index(value)
    if not 0 <= number < limit:
        raise invalid(f"{what} must be from 0 to {limit - 1}, not {number}")
    return number


def dimensions(shape: ShapeLike) -> Shape:
    return tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))


def completed(shape: ShapeLike, size: int) -> Shape:
    """`shape`, with a length of -1 replaced by what the others leave of `size` elements."""
    lengths = dimensions(shape)
    if lengths.count(-1) != 1 or 0 in lengths:
        return lengths
    return tuple(size // -math.prod(lengths) if length == -1 else length for length in lengths)


def measure(shape: ShapeLike, dtype: DTypeLike) -> tuple[Shape, np.dtype[Any], int]:
    """The shape, the dtype and the number of bytes."""
    lengths, element = dimensions(shape), dtype_of(dtype)
    if any(length < 0 for length in lengths):
        raise invalid(f"the shape {lengths} has a negative length")
    if math.prod(filter(None, lengths)) * element.itemsize > _MAX_BYTES:
        raise Error("OUT_OF_MEMORY", f"{lengths} of {element} is more than any memory holds")
    return lengths, element, math.prod(lengths) * element.itemsize


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view("uint8")


def select(shape: Shape, key: object) -> tuple[int, Shape]:
    """The first element and the shape of `array[key]`, unless that has gaps."""
    keys: list[Any] = list(key) if isinstance(key, tuple) else [key]
    spare = len(shape) - sum(part is not None and part is not ... for part in keys)
    ellipses = [position for position, part in enumerate(keys) if part is ...]
    if spare < 0 or len(ellipses) > 1:
        raise error("OUT_OF_BOUNDS", f"{key!r} has too many indices for the shape {shape}")
    position = ellipses[0] if ellipses else len(keys)
    keys[position : position + 1] = [slice(None)] * spare

    first, axis, kept = 0, 0, []
    for part in keys:
        if part is None:
            kept.append((1, 0))
            continue
        length, stride = shape[axis], math.prod(shape[axis + 1 :])
        axis += 1
        if isinstance(part, slice):
            chosen = range(length)[part]
            first += chosen.start * stride
            kept.append((len(chosen), chosen.step * stride))
        elif not _is_index(part):
            raise _needs_a_copy(key, shape)
        elif -length <= operator.index(part) < length:
            first += operator.index(part) % length * stride
        else:
            raise error("OUT_OF_BOUNDS", f"there is no index {part} in an axis of {length}")

    lengths = tuple(length for length, _ in kept)
    if 0 in lengths:
        return 0, lengths
    for axis, (length, stride) in enumerate(kept):
        if length > 1 and stride != math.prod(lengths[axis + 1 :]):
            raise _needs_a_copy(key, shape)
    return first, lengths


def _is_index(part: object) -> bool:
    """Booleans and arrays select by other rules."""
    dimensions: int = getattr(part, "ndim", 0)
    return hasattr(part, "__index__") and not isinstance(part, bool) and not dimensions


def _needs_a_copy(key: object, shape: Shape) -> Error:
    return Error(
        "NOT_SUPPORTED",
        f"{key!r} of the shape {shape} is not one contiguous range, and would need a copy; "
        "pass the rows that hold it, and index them in the kernel",
    )


def dlpack(
    memory: _native.Memory,
    shape: Shape,
    dtype: str,
    device: tuple[int, int],
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    if copy or dl_device not in (None, device):
        raise BufferError("chipfork exports its memory where it is, and never copies it")
    versioned = max_version is not None and max_version[0] >= 1
    return memory.dlpack(shape, DLPACK_DTYPES[dtype], device, versioned)
