"""Gives the bytes of torch's tensors, NumPy's arrays and safetensors files. It never imports torch."""

import contextlib
import functools
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from ._errors import InvalidRequest, checking

CHUNK_BYTES = 2 << 20  # Smaller messages cost more round trips, and larger ones more page faults.
MAX_HEADER_BYTES = 100_000_000  # As in the safetensors library.

# By the name in torch, NumPy and ml_dtypes: safetensors' name, and the size of a value.
_DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "bool": ("BOOL", 1),
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}

# What torch.compile, activation checkpointing and FSDP put into names.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_HEAD = "lm_head.weight"


class Module(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


Weights = Module | Mapping[str, Any] | Iterable[tuple[str, Any]]


@dataclass(frozen=True)
class Entry:
    """A tensor whose bytes are fetched when its turn comes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterator[Any]]
    is_sharded: bool = False  # Then `chunks` is a collective, which every rank calls exactly once.


def _is_a(value: Any, module: str, name: str) -> bool:
    """Whoever has such a value has imported its module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def _state(weights: Any) -> Any:
    return weights.state_dict() if hasattr(weights, "state_dict") else weights


def without_tied_head(weights: Any) -> Any:
    """As save_pretrained leaves it out. It can be a fifth of a small model."""
    state = _state(weights)
    head: Any = state.get(_HEAD) if isinstance(state, dict) else None
    if not _is_a(head, "torch", "Tensor") or is_sharded(head):
        return state
    rest = {name: tensor for name, tensor in state.items() if name != _HEAD}
    peers = (each for each in rest.values() if type(each) is type(head) and each.shape == head.shape)
    return (
        rest
        if any(each.device == head.device and each.data_ptr() == head.data_ptr() for each in peers)
        else state
    )


def named_tensors(weights: Any) -> Iterable[tuple[str, Any]]:
    weights = _state(weights)
    if isinstance(weights, str | bytes | Path):
        raise TypeError("expected tensors; load_weights takes a folder on the server")
    pairs: Iterable[tuple[str, Any]] = weights.items() if isinstance(weights, Mapping) else weights
    return pairs


def _served_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS).removeprefix("module.")


def _layout(tensor: Any) -> tuple[str, tuple[int, ...]]:
    if _is_a(tensor, "torch", "Tensor"):
        if tensor.is_meta:
            raise ValueError("has no values, since it is on the meta device")
        dtype = str(tensor.dtype).removeprefix("torch.")
    elif isinstance(tensor, np.ndarray | np.generic) or hasattr(tensor, "__array_namespace__"):
        dtype = tensor.dtype.name
    else:
        raise TypeError(f"expected a tensor or an array, not {type(tensor).__name__}")
    if dtype not in _DTYPES:
        raise TypeError(f"cannot send the type {dtype}")
    return dtype, tuple(tensor.shape)


def _host_bytes(tensor: Any) -> memoryview:
    """Row by row and little-endian. What lies so on the host already is not copied."""
    if _is_a(tensor, "torch", "Tensor"):
        tensor = tensor.detach()
        whole = tensor.full_tensor() if is_sharded(tensor) else tensor
        # A plain view(-1) would keep the stride of a lone value, which a view as bytes refuses.
        flat = whole.contiguous().cpu().as_strided([whole.numel()], [1])
        return memoryview(flat.view(sys.modules["torch"].uint8).numpy())
    array = np.asarray(tensor)
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _tensor_entry(name: str, fetch: Callable[[], Any]) -> Entry:
    with checking(name):
        dtype, shape = _layout(tensor := fetch())

    def chunks() -> Iterator[Any]:
        data = _host_bytes(fetch())
        if len(data) != math.prod(shape) * _DTYPES[dtype][1]:
            raise InvalidRequest(f"{name}: has changed its size since it was listed; yield its .data instead")
        return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))

    return Entry(_served_name(name), _DTYPES[dtype][0], shape, chunks, is_sharded(tensor))


def _file_chunks(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    for at in range(start, end, CHUNK_BYTES):
        yield file.read(min(CHUNK_BYTES, end - at))


def _set_aside(entry: Entry, file: IO[bytes]) -> Entry:
    start = file.tell()
    file.writelines(entry.chunks())
    chunks = functools.partial(_file_chunks, file, start, file.tell())
    return Entry(entry.name, entry.dtype, entry.shape, chunks)


def _returning(value: Any) -> Callable[[], Any]:
    return lambda: value


def tensor_entries(weights: Weights, files: contextlib.ExitStack) -> list[Entry]:
    """An upload lists all its tensors before it sends one.

    An iterator may make each tensor anew or reuse a buffer, so what it gives waits in a temporary file,
    unless it is a model's own parameter or shard.
    """
    with checking("weights"):
        source = _state(weights)
        pairs = iter(named_tensors(source))
    if isinstance(source, Mapping):  # It may read each tensor when asked, as an .npz file does.
        return [_tensor_entry(name, functools.partial(source.__getitem__, name)) for name in source]
    spill = functools.cache(lambda: files.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
    entries = []
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise InvalidRequest("weights: expected pairs of a name and a tensor")
        entry = _tensor_entry(pair[0], _returning(pair[1]))
        stays = (
            isinstance(source, list | tuple) or entry.is_sharded or _is_a(pair[1], "torch.nn", "Parameter")
        )
        entries.append(entry if stays else _set_aside(entry, spill()))
        del pair, entry  # Before the iterator makes the next.
    return entries


def file_entries(path: Path, files: contextlib.ExitStack) -> list[Entry]:
    entries = []
    with checking(str(path), OSError):
        file = files.enter_context(path.open("rb"))
        header_bytes, file_bytes = int.from_bytes(file.read(8), "little"), path.stat().st_size
        if header_bytes > min(MAX_HEADER_BYTES, file_bytes - 8):
            raise ValueError("is not a safetensors file")
        for name, tensor in json.loads(file.read(header_bytes)).items():
            if name == "__metadata__":
                continue
            start, end = (8 + header_bytes + offset for offset in tensor["data_offsets"])
            if end > file_bytes:
                raise ValueError(f"ends before {name} does")
            chunks = functools.partial(_file_chunks, file, start, end)
            entries.append(Entry(name, tensor["dtype"], tuple(tensor["shape"]), chunks))
    return entries
