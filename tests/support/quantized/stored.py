"""Tensors as a safetensors file holds them, in types that numpy lacks too."""

import json
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]

# Types that numpy lacks are held as their bits.
_HOLDERS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1", "F8_E5M2": "u1", "F8_E8M0": "u1"}
_HOLDERS |= {"I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1"}
FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class Stored(NamedTuple):
    dtype: str
    data: NDArray[Any]

    def holding(self, data: ArrayLike) -> "Stored":
        return stored(self.dtype, data)


StoredTensors = dict[str, Stored]


def stored(dtype: str, data: ArrayLike) -> Stored:
    return Stored(dtype, np.array(data, dtype=_HOLDERS[dtype], order="C"))


def rounded(dtype: str, values: ArrayLike) -> Stored:
    """To the nearest float of that type. A byte holds the exponent of a power of two."""
    floats = np.asarray(values, np.float32)
    bits = floats.view(np.uint32)
    if dtype == "BF16":
        return stored(dtype, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    if dtype in ("U8", "F8_E8M0"):
        assert not (bits & 0x7FFFFF).any()
        return stored(dtype, bits >> 23)
    return stored(dtype, floats)


def widened(tensor: Stored) -> Floats:
    """Undoes `rounded`."""
    shift = {"BF16": 16, "U8": 23, "F8_E8M0": 23}.get(tensor.dtype)
    if shift is None:
        return tensor.data.astype(np.float32)
    return np.asarray(tensor.data.astype(np.uint32) << shift).view(np.float32)


def write_stored(path: Path, tensors: StoredTensors) -> None:
    ordered = sorted(tensors.items(), key=lambda item: -item[1].data.itemsize)  # So that each is aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, data) in ordered:
        start, end = end, end + data.nbytes
        header[name] = {"dtype": dtype, "shape": data.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(tensor.data.tobytes() for _, tensor in ordered)


def read_stored(path: Path) -> StoredTensors:
    content = path.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    header, body = json.loads(content[8 : 8 + length]), content[8 + length :]
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        data = np.frombuffer(body[slice(*entry["data_offsets"])], _HOLDERS[entry["dtype"]])
        tensors[name] = stored(entry["dtype"], data.reshape(entry["shape"]))
    return tensors
