"""Preparing for the communicator the arrays that the native module cannot use as they are."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from . import _context, _layout
from ._dtypes import name_of
from ._errors import Error, invalid
from ._values import check_apart, check_dense

Prepared = tuple[object, str, int, Callable[[], object] | None]
"""The bytes; their dtype's name and size; and, if they are a copy, how to write them back."""


def prepare(data: Any, writes: bool) -> Prepared:
    if isinstance(data, _context.DeviceArray):
        _check_writable(writes, data._memory.writable)
        return data._memory, _name(data.dtype), data.dtype.itemsize, None
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.Tensor):
        return _tensor(torch, data, writes)
    np = _layout.numpy()
    if isinstance(data, np.ndarray):
        return _array(np.asarray(data), writes)
    if not hasattr(data, "__dlpack__"):
        try:
            view = memoryview(data)
        except TypeError:
            raise invalid(f"a {type(data).__name__} is no array, tensor or buffer") from None
        return _array(np.asarray(view), writes)
    device = data.__dlpack_device__()[0]
    if device == _layout.DLPACK_HOST[0]:
        return _array(np.from_dlpack(data), writes)
    if device != _context._chip_device()[0]:
        message = f"the {type(data).__name__} is neither in host memory nor in this chip's"
        raise Error("UNSUPPORTED_ENDPOINT_RELATION", message)
    return data.__dlpack__(), _name(data.dtype), data.dtype.itemsize, None


def torch_types() -> tuple[type, list[tuple[object, str]]] | None:
    """The class of PyTorch's tensors, and its dtypes with their names, if it has been imported."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    dtypes = {value for value in list(vars(torch).values()) if type(value) is torch.dtype}
    return torch.Tensor, [(dtype, _name(dtype)) for dtype in dtypes]


@functools.lru_cache
def _name(dtype: Any) -> str:
    if getattr(dtype, "names", None) and (name := name_of(dtype)) != dtype.name:
        return name
    return str(dtype).removeprefix("torch.")


def _check_writable(writes: bool, writable: bool) -> None:
    if writes and not writable:
        message = "the array is read-only, and the call writes it; pass a copy, or use `inout`"
        raise Error("ACCESS_DENIED", message)


def _array(array: Any, writes: bool) -> Prepared:
    np, dtype = _layout.numpy(), array.dtype
    if dtype.hasobject:
        raise Error("NOT_SUPPORTED", "an array of Python objects cannot be sent; pickle it")
    if not dtype.isnative:
        message = f"{dtype} is not in this machine's byte order; convert it with `astype`"
        raise Error("NOT_SUPPORTED", message)
    _check_writable(writes, array.flags.writeable)
    write_back = None
    if not (array.flags.c_contiguous and array.flags.aligned):
        check_apart(writes, array.shape, array.strides)
        original, array = array, array.copy()
        write_back = functools.partial(np.copyto, original, array) if writes else None
    return _layout.bytes_of(array), _name(dtype), dtype.itemsize, write_back


def _on_chip(torch: Any, tensor: Any) -> object:
    """The capsule of a tensor that can be used where it lies, in this chip's own memory."""
    if tensor.is_cpu or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    # A subclass that wraps other tensors has no address.
    if not tensor.data_ptr() or tensor.__dlpack_device__() != _context._chip_device():
        return None
    try:
        return _context.finished_capsule(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8))
    except BufferError:
        # PyTorch exports only from the thread's current device.
        return None


def _tensor(torch: Any, tensor: Any, writes: bool) -> Prepared:
    check_dense(tensor)
    check_apart(writes, tensor.shape, tensor.stride())
    original = tensor.detach()
    if (capsule := _on_chip(torch, original)) is not None:
        return capsule, _name(tensor.dtype), tensor.element_size(), None
    # From a GPU, PyTorch's own copies keep the order of its streams.
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(original)

    def write_back() -> None:
        # Only this mode may write a tensor that was made in it.
        with torch.inference_mode(original.is_inference()):
            original.copy_(copy)

    contents = copy.reshape(-1).view(torch.uint8)
    return contents, _name(tensor.dtype), tensor.element_size(), write_back if writes else None
