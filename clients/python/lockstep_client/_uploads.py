"""Sends weights and adapters. Tensors are touched only in the caller's thread, which has their device."""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ._connection import Connection, Patience
from ._errors import InvalidRequest, Unavailable, checking
from ._loop import submit
from ._schema import pb
from ._tensors import CHUNK_BYTES, Entry, Weights, file_entries, is_sharded, named_tensors, tensor_entries

QUEUED_MESSAGES = 4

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
    return json.dumps(members, default=sorted)  # PEFT keeps target_modules as a set.


def adapter_entries(adapter: Any, config: Any, files: contextlib.ExitStack) -> tuple[list[Entry], str]:
    """The tensors, and the text of adapter_config.json."""
    if isinstance(adapter, str | os.PathLike):
        own = Path(adapter, "adapter_config.json").read_text("utf-8-sig") if config is None else None
        entries = file_entries(Path(adapter, "adapter_model.safetensors"), files)
    else:
        tensors, own = _active_adapter(adapter) if _is_peft_model(adapter) else (adapter, None)
        if config is None and own is None:
            raise InvalidRequest("config: an adapter's tensors need their LoraConfig, or that as a dict")
        entries = tensor_entries(tensors, files)
    with checking("config"):
        return entries, _config_json(own if config is None else config)


def model_entries(weights: Weights, files: contextlib.ExitStack) -> list[Entry]:
    if _is_peft_model(weights):
        raise InvalidRequest(
            "weights: the model has an adapter; use push_adapter, or merge_and_unload() first"
        )
    return tensor_entries(weights, files)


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


class _Upload:
    """One attempt, on the package's loop. It sends while the caller prepares the next messages."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._queue: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._room = asyncio.Event()
        self._has_ended = False
        self.outcome = submit(self._send())

    async def _send(self) -> Any:
        try:
            call = self._connection.start("UploadWeights")
            with self._connection.translating(call):
                # Only this ends the stream in good order, so a failure of the caller's commits nothing.
                with contextlib.suppress(asyncio.InvalidStateError):  # The status says why it has ended.
                    while (message := await self._queue.get()) is not None:
                        self._room.set()
                        await call.write(message)
                    await call.done_writing()
                return await call
        finally:
            self._has_ended = True
            self._room.set()

    async def put(self, message: bytes) -> None:
        self._queue.put_nowait(message)
        while self._queue.qsize() >= QUEUED_MESSAGES and not self._has_ended:
            self._room.clear()
            await self._room.wait()

    async def finish(self) -> Any:
        self._queue.put_nowait(None)
        return await asyncio.wrap_future(self.outcome)


async def _attempt(connection: Connection, header: Any, entries: Iterable[Entry]) -> Any:
    upload = _Upload(connection)
    try:
        await connection.run(upload.put(pb.UploadWeightsRequest(header=header).SerializeToString()))
        for message in _data_messages(entries):
            if upload.outcome.done():
                break
            await connection.run(upload.put(message))
        return await connection.run(upload.finish())
    finally:
        upload.outcome.cancel()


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
