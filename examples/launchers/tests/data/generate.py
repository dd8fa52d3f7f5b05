"""Rewrite the matrix fixtures beside this file. Needs numpy, safetensors and transformers."""

import io
import pickle
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors
import torch
from safetensors.numpy import save_file
from transformers import GPT2Config, GPT2LMHeadModel

OUT = Path(__file__).parent / "matrix"

# Exact in every float type, bfloat16 included. The tests compute the same values.
MATRIX = (np.arange(15).reshape(5, 3) - 4) / 4


def save_npy_layouts():
    for size in (2, 4, 8):
        for endian, mark in (("le", "<"), ("be", ">")):
            for order in "CF":
                name = f"f{size * 8}-{endian}-{order.lower()}.npy"
                np.save(OUT / name, MATRIX.astype(f"{mark}f{size}", order=order))
    for major in (2, 3):
        with open(OUT / f"version-{major}.npy", "wb") as file:
            np.lib.format.write_array(file, MATRIX.astype("<f4"), version=(major, 0))
    with open(OUT / "appended.npy", "wb") as file:
        np.save(file, MATRIX)
        np.save(file, np.arange(2))


def save_npy_extremes():
    scales = [1e300, 1e-300, 2.0**1021, 5e-324, 1e30, 1e-30]
    rows = [[3 * scale, -4 * scale, 0] for scale in scales]
    rows += [[3, -4, 0], [0, 0, 0], [np.nan, -np.inf, 1e300]]
    np.save(OUT / "extremes-c.npy", np.array(rows))
    np.save(OUT / "extremes-f.npy", np.array(rows, order="F"))


def save_refused():
    arrays = {
        "0d": np.float32(1),
        "1d": MATRIX.ravel(),
        "3d": MATRIX.reshape(5, 3, 1),
        "no-rows": MATRIX[:0],
        "no-columns": MATRIX[:, :0],
        "bool": MATRIX > 0,
        "complex64": MATRIX.astype("<c8"),
        "object": MATRIX.astype(object),
        "structured": np.zeros((2, 2), dtype=[("é", "<f4"), ("y", "<f4")]),
    }
    for name, array in arrays.items():
        np.save(OUT / f"{name}.npy", array)
    torch.save(torch.zeros(1), OUT / "checkpoint.pt")
    (OUT / "list.pickle").write_bytes(pickle.dumps(MATRIX.tolist(), protocol=4))


def save_integers():
    arrays = {}
    for kind in (f"{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)):
        limits = np.iinfo(kind)
        values = [[limits.min, limits.max, 1], [2, 3, 4]]
        for mark in "<>":
            for order in "CF":
                arrays[f"{mark}{kind}{order}"] = np.array(values, mark + kind, order=order)
    np.savez_compressed(OUT / "integers.npz", **arrays)
    plain = {name: array for name, array in arrays.items() if name[0] + name[-1] == "<C"}
    save_file(plain, OUT / "integers.safetensors")
    np.save(OUT / "int64.npy", (4 * MATRIX).astype("<i8"))


class Pipe(io.BytesIO):
    """Without seeking, a zip's sizes follow its data."""

    def seek(self, *_):
        raise OSError


def save_npz():
    single = MATRIX.astype("<f4")
    np.savez(OUT / "archive.npz", matrix=MATRIX)
    np.savez(OUT / "stored.npz", single)
    np.savez_compressed(OUT / "compressed.npz", single)
    # As it is written beyond 4 GiB.
    with mock.patch.object(zipfile, "ZIP64_LIMIT", 0):
        np.savez(OUT / "zip64.npz", first=np.arange(2), matrix=np.asfortranarray(MATRIX))
    np.savez_compressed(pipe := Pipe(), MATRIX.astype(">f2"))
    (OUT / "piped.npz").write_bytes(pipe.getvalue())
    np.savez_compressed(
        OUT / "one-matrix.npz",
        dates=np.zeros((2, 2), "datetime64[ns]"),
        empty=MATRIX[:0],
        ids=np.arange(5),
        labels=np.array([["a", "é"]]),
        mask=MATRIX > 0,
        matrix=MATRIX,
        records=np.zeros((2, 2), dtype=[("é", "<f4", (2,)), ("y", "<f4")]),
        settings={"seed": 1},
    )


def save_sharded():
    torch.manual_seed(0)
    sizes = {"vocab_size": 5, "n_embd": 3, "n_head": 1, "n_layer": 1, "n_positions": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, n_inner=1, bos_token_id=0, eos_token_id=0))
    model.transformer.wte.weight.data = torch.tensor(MATRIX, dtype=torch.float32)
    model.save_pretrained(OUT / "sharded", max_shard_size=250)
    for name in ("config.json", "generation_config.json"):
        (OUT / "sharded" / name).unlink()


def save_safetensors():
    single = MATRIX.astype("<f4")
    for size in (2, 4, 8):
        path = OUT / f"f{size * 8}.safetensors"
        save_file({"matrix": MATRIX.astype(f"<f{size}")}, path)

    # NumPy has no bfloat16, which is the upper half of a float32.
    upper = (single.view("<u4") >> 16).astype("<u2")
    spec = safetensors.TensorSpec(
        dtype="bfloat16",
        shape=upper.shape,
        data_ptr=upper.ctypes.data,
        data_len=upper.nbytes,
    )
    (OUT / "bf16.safetensors").write_bytes(safetensors.serialize({"matrix": spec}))

    others = {"steps": np.arange(3), "mask": np.ones((1, 2, 2), dtype=bool)}
    save_file(others, OUT / "no-matrix.safetensors")
    save_file(
        {"matrix": single, "empty": single[:0], "flags": single > 0, **others},
        OUT / "one-matrix.safetensors",
        metadata={"format": "np"},
    )
    layers = {f"layer.{n}": np.full((1, 2), n, dtype="<f4") for n in range(10)}
    rest = {
        "bias": single[0],
        "ids": np.ones((2, 2), dtype="<i4"),
        "empty": single[:0],
        "mask": single > 0,
    }
    save_file({"wte": single, **layers, **rest}, OUT / "model.safetensors")


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    save_npy_layouts()
    save_npy_extremes()
    save_refused()
    save_integers()
    save_npz()
    save_sharded()
    save_safetensors()
