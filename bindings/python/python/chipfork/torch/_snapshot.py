"""Pickling training state, with its tensors copied to and from a block of memory."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .._errors import invalid
from ._record import aligned


class _Place(NamedTuple):
    """Where a tensor lies in the block, and what it was."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    requires_grad: bool

    def view(self, data: torch.Tensor) -> torch.Tensor:
        return data[self.offset :].view(self.dtype).as_strided(self.shape, self.strides)


def _dtensor_class() -> Any:
    """Importing it takes long, and whoever has a `DTensor` has done so."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def _mesh_key(mesh: Any) -> str:
    return f"{mesh.device_type} {mesh.mesh.tolist()} {mesh.mesh_dim_names}"


class Snapshot(pickle.Pickler):
    """A state's pickle. Its tensors are read only by `copy_to`."""

    def __init__(self, state: object) -> None:
        file = io.BytesIO()
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.nbytes = 0
        self._tensors: dict[object, tuple[_Place, torch.Tensor]] = {}
        self._dtensor = _dtensor_class()
        self.dump(state)
        self.pickled = file.getvalue()

    def copy_to(self, data: torch.Tensor) -> None:
        data = data[: self.nbytes]
        for place, tensor in self._tensors.values():
            place.view(data).copy_(tensor)

    def persistent_id(self, value: Any) -> object:
        if not isinstance(value, torch.Tensor):
            return None
        if isinstance(value, self._dtensor):
            layout = _mesh_key(value.device_mesh), value.placements, value.shape, value.stride()
            return value.detach().to_local(), *layout
        is_dense = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
        if type(value) is not torch.Tensor or not is_dense or value.is_meta or not value.numel():
            # It pickles itself, mostly in terms of plain tensors.
            return None
        shape, strides = tuple(value.shape), value.stride()
        # Tied weights are kept once.
        signs = value.is_conj(), value.is_neg()
        key = value.device, value.data_ptr(), value.dtype, shape, strides, signs
        if key not in self._tensors:
            if not value.is_contiguous():
                strides = torch.empty_like(value, device="meta").stride()
            place = _Place(
                self.nbytes, value.dtype, shape, strides, value.device, value.requires_grad
            )
            self._tensors[key] = place, value.detach()
            self.nbytes = aligned(self.nbytes + value.nbytes)
        return self._tensors[key][0]


class _Loader(pickle.Unpickler):
    def __init__(self, pickled: bytes, data: torch.Tensor, live: Iterable[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._data = data[: len(data) - len(data) % aligned(1)]
        self._tensors: dict[int, torch.Tensor] = {}
        self._dtensor = _dtensor_class()
        meshes = {it.device_mesh for it in live if isinstance(it, self._dtensor)}
        self._meshes = {_mesh_key(mesh): mesh for mesh in meshes}

    def persistent_load(self, key: Any) -> object:
        if isinstance(key, _Place):
            if key.offset not in self._tensors:
                # An optimizer keeps the tensors that it is given, and would update the checkpoint.
                copy = key.view(self._data).to(key.device, copy=True)
                self._tensors[key.offset] = copy.requires_grad_(key.requires_grad)
            return self._tensors[key.offset]
        local, mesh, placements, shape, stride = key
        if mesh not in self._meshes:
            raise invalid(f"the checkpoint has a DTensor on the mesh {mesh}, which no part uses")
        return self._dtensor.from_local(
            local, self._meshes[mesh], placements, shape=shape, stride=stride
        )


def load(pickled: bytes, data: torch.Tensor, live: Iterable[object]) -> Any:
    """A copy of a snapshot's state. `DTensor`s go on the meshes of the `live` tensors."""
    return _Loader(pickled, data, live).load()
