"""Arrays, tensors and numbers as a buffer's elements. PyTorch is used only if it is imported."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._dtypes import (
    DLPACK_DTYPES,
    NARROW_FLOATS,
    cannot_convert,
    from_bits,
    is_stand_in,
    name_of,
    numpy,
)
from ._errors import Error, invalid
from ._layout import bytes_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.") if is_tensor(array) else name_of(array.dtype)


def check_dense(tensor: Any) -> None:
    is_strided = tensor.layout == sys.modules["torch"].strided
    if not is_strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        message = "a sparse, quantized, nested or meta tensor cannot be sent; pass a dense one"
        raise Error("NOT_SUPPORTED", message)


def elements(values: Any, dtype: np.dtype[Any], holder: object) -> NDArray[Any]:
    """`values` as a C-contiguous array of `dtype`, unless that would change their kind."""
    np, name = numpy(), name_of(dtype)
    if is_tensor(values):
        values = _array_of(values)
    given = np.asarray(memoryview(values) if isinstance(values, bytes) else values)
    if is_stand_in(given.dtype) and given.dtype != dtype:
        given = _array_of(_tensor_of(given).float())
    is_whole = given.dtype.kind in "iu" and dtype.kind in "iu"
    is_narrowing = name in NARROW_FLOATS and given.dtype != dtype
    if is_narrowing and (not given.size or np.can_cast(given.dtype, "float32", "same_kind")):
        given = _narrowed(given, dtype)
    if is_whole or not given.size or _keeps_kind(given.dtype, dtype):
        array: NDArray[Any] = np.asarray(given, dtype, order="C")
        if not is_whole or given.dtype == dtype or (array == given).all():
            return array
    raise Error("TYPE_MISMATCH", f"{holder!r} cannot hold these values of {given.dtype}")


def _keeps_kind(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    if source == target or name_of(target) in NARROW_FLOATS:
        return source == target
    # A narrow float goes wherever any other float does.
    kind = "float32" if name_of(source) in NARROW_FLOATS else source
    return bool(numpy().can_cast(kind, target, "same_kind"))


def _narrowed(array: Any, dtype: np.dtype[Any]) -> Any:
    if not is_stand_in(dtype):
        # Not every pair of narrow floats has a cast.
        is_narrow = name_of(array.dtype) in NARROW_FLOATS
        return (array.astype("float32") if is_narrow else array).astype(dtype)
    torch = _torch_for(dtype)
    return _array_of(torch.from_numpy(array.astype("float32")).to(getattr(torch, name_of(dtype))))


def _torch_for(stand_in: np.dtype[Any]) -> Any:
    if not hasattr(torch := sys.modules.get("torch"), name_of(stand_in)):
        raise cannot_convert(stand_in)
    return torch


def _tensor_of(array: Any) -> Any:
    torch = _torch_for(array.dtype)
    bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    return bits.view(getattr(torch, name_of(array.dtype)))


def _array_of(tensor: Any) -> Any:
    """A tensor's values. Unlike `Tensor.numpy`, this leaves its storage resizable."""
    check_dense(tensor)
    torch, name = sys.modules["torch"], dtype_name(tensor)
    if name not in DLPACK_DTYPES:
        raise Error("TYPE_MISMATCH", f"no buffer can hold values of {tensor.dtype}")
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    if name not in NARROW_FLOATS:
        return numpy().from_dlpack(plain)
    bits = plain.view(getattr(torch, f"int{NARROW_FLOATS[name][1]}"))
    return numpy().asarray(from_bits(numpy().from_dlpack(bits), name))


def check_apart(writes: bool, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    repeats = any(length > 1 and not stride for length, stride in zip(shape, strides, strict=True))
    if writes and repeats and 0 not in shape:
        raise invalid("the array's elements share memory, and the call writes them; pass a copy")


def overwrite(out: Any, write: Callable[[Any], None]) -> None:
    """Has `write` fill the bytes of an array or tensor, or those of a copy if it has gaps."""
    np = numpy()
    check_apart(True, out.shape, out.stride() if is_tensor(out) else out.strides)
    if is_tensor(out):
        _overwrite_tensor(out.detach(), write)
    elif not out.flags.writeable:
        raise Error("ACCESS_DENIED", "the array is read-only, and the call writes it")
    elif out.flags.c_contiguous:
        write(bytes_of(np.asarray(out)))
    else:
        copy = np.empty(out.shape, out.dtype)
        write(bytes_of(copy))
        np.copyto(out, copy)


def _overwrite_tensor(out: Any, write: Callable[[Any], None]) -> None:
    torch = sys.modules["torch"]
    is_direct = out.is_cpu and out.is_contiguous() and not (out.is_conj() or out.is_neg())
    # Fake and distributed tensors have no memory of their own.
    is_direct = is_direct and type(out) is torch.Tensor
    target = out if is_direct else torch.empty(out.shape, dtype=out.dtype, device="cpu")
    memory = (ctypes.c_char * target.nbytes).from_address(target.data_ptr() or 1)
    write(numpy().frombuffer(memory, "uint8"))
    # Only this mode may write a tensor that was made in it.
    with torch.inference_mode(out.is_inference()):
        if not is_direct:
            out.copy_(target)
        elif not out.is_inference():
            # Autograd, and functions that have captured it, must see the change.
            torch.autograd.graph.increment_version(out)
