"""Sends weights and adapters. Tensors are touched only in the caller's thread, which has their device."""

import contextlib
import json
import os
import queue
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ._connection import Connection, Patience
from ._errors import InvalidRequest, Unavailable, checking
from ._schema import pb
from ._tensors import (
    CHUNK_BYTES,
    Entry,
    Weights,
    file_entries,
    is_sharded,
    named_tensors,
    tensor_entries,
    without_tied_head,
)

_DATA_TAG = bytes([pb.UploadWeightsRequest.DESCRIPTOR.fields_by_name["data"].number << 3 | 2])


def _is_peft_model(value: Any) -> bool:
    return bool(getattr(value, "peft_config", None))


def _active_adapter(model: Any) -> tuple[Mapping[str, Any], Any]:
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise InvalidRequest(f"adapter: the model must have one active adapter, not {active}")
    # By default PEFT adds the base's embeddings, and asks the hub whether it should.
    tensors = sys.modules["peft"].get_peft_model_state_dict(
        model, adapter_name=active[0], save_embedding_layers=False
    )
    return tensors, model.peft_config[active[0]]


def _config_json(config: Any) -> str:
    if isinstance(config, str):
        return config
    members = config.to_dict() if hasattr(config, "to_dict") else dict(config)
    if any(hasattr(each, "peft_type") for each in members.values()):
        raise ValueError(f"is a model's peft_config; pick one of {list(members)}")
    return json.dumps(members, default=sorted)  # PEFT keeps target_modules as a set.


def adapter_entries(adapter: Any, config: Any, files: contextlib.ExitStack) -> tuple[list[Entry], str]:
    """The tensors, and the text of adapter_config.json."""
    if isinstance(adapter, str | os.PathLike):
        with checking(str(path := Path(adapter, "adapter_config.json")), OSError):
            own = json.dumps(json.loads(path.read_bytes())) if config is None else None
        entries = file_entries(Path(adapter, "adapter_model.safetensors"), files)
    else:
        tensors, own = _active_adapter(adapter) if _is_peft_model(adapter) else (adapter, None)
        if config is None and own is None:
            raise InvalidRequest("config: an adapter's tensors need their LoraConfig, or that as a dict")
        entries = tensor_entries(tensors, files)
    # PEFT itself saves at most the embedding's and the head's.
    if sum(entry.name.endswith(".base_layer.weight") for entry in entries) > 2:
        raise InvalidRequest("adapter: has the base's weights too; pass the PeftModel, not its state_dict()")
    with checking("config"):
        return entries, _config_json(own if config is None else config)


def model_entries(weights: Weights, partial: bool, files: contextlib.ExitStack) -> list[Entry]:
    if _is_peft_model(weights):
        raise InvalidRequest(
            "weights: the model has an adapter; use push_adapter, or merge_and_unload() first"
        )
    return tensor_entries(weights if partial else without_tied_head(weights), files)


def join_push(weights: Weights) -> None:
    """Gathers a sharded model's DTensors for the one rank that pushes it. Every other rank must call this.

    Give it what that rank gives to `push_weights` or `push_adapter`. It needs no connection.
    """
    with checking("weights"):
        is_adapter = _is_peft_model(weights)
        pairs = named_tensors(_active_adapter(weights)[0] if is_adapter else weights)
    for tensor in [tensor for _, tensor in pairs if is_sharded(tensor)]:
        tensor.detach().full_tensor()


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _data_messages(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Encoded here with one copy of the bytes, where protobuf would make three. Small tensors share one."""
    held = bytearray()
    for entry in entries:
        for chunk in entry.chunks():
            if len(held) + len(chunk) < CHUNK_BYTES:
                held += chunk
            else:
                yield b"".join((_DATA_TAG, _varint(len(held) + len(chunk)), held, chunk))
                held.clear()
            del chunk  # It keeps its whole tensor alive.
    if held:
        yield b"".join((_DATA_TAG, _varint(len(held)), held))


async def _attempt(connection: Connection, header: Any, entries: Iterable[Entry]) -> Any:
    """A thread of gRPC's sends one message while the caller prepares the next."""
    queued: queue.SimpleQueue[tuple[bytes, Future[None]] | None] = queue.SimpleQueue()
    ended: Future[None] = Future()

    def take() -> Iterator[bytes]:
        yield pb.UploadWeightsRequest(header=header).SerializeToString()
        for message, taken in iter(queued.get, None):
            taken.set_result(None)
            yield message

    call = (await connection.run(connection.uploader()))(take())
    try:
        with connection.translating(call):
            call.add_done_callback(lambda _: ended.set_result(None))
            for message in _data_messages(entries):
                taken: Future[None] = Future()
                queued.put((message, taken))
                await connection.wait(taken, ended)
                if ended.done():
                    break
            queued.put(None)
            await connection.wait(ended)
            response = call.result()
        connection.was_reached = True
        return response
    finally:
        queued.put(
            None
        )  # Only once the call is cancelled, so that a failure of the caller's commits nothing.


async def upload(connection: Connection, entries: list[Entry], **terms: Any) -> Any:
    """Gives the LoadWeightsResponse."""
    has_shards = any(entry.is_sharded for entry in entries)
    patience = Patience(connection)
    left = iter(entries)
    try:
        with checking("weights"):
            tensors = [{"name": each.name, "dtype": each.dtype, "shape": each.shape} for each in entries]
            header = pb.UploadHeader(tensors=tensors, **terms)
        while True:
            try:
                return await _attempt(connection, header, left)
            except Unavailable as error:
                if has_shards:  # The other ranks gather each only once.
                    raise
                await connection.run(patience.wait(error))
                left = iter(entries)
    except Exception:
        for entry in left:
            if entry.is_sharded:  # The other ranks wait for these.
                entry.chunks()
        raise
