"""Calls of AdminService. Those named start_... give a future."""

import json
import queue
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc
import pytest

from support.api import pb, rpc
from support.client import TIMEOUT_SECONDS, Client
from support.files import Tensors
from support.quantized.stored import Stored, StoredTensors


def _start(client: Client, method: str, request: Any, metadata: Sequence[Any]) -> Any:
    call = getattr(rpc.AdminServiceStub(client.channel), method)
    return call.future(request, timeout=TIMEOUT_SECONDS, metadata=metadata)


def start_load(client: Client, folder: Path | str, metadata: Sequence[Any] = (), **fields: Any) -> Any:
    return _start(client, "LoadWeights", pb.LoadWeightsRequest(folder=str(folder), **fields), metadata)


def load(client: Client, folder: Path | str, **fields: Any) -> str:
    """Gives the new fingerprint."""
    return str(start_load(client, folder, **fields).result().fingerprint)


def start_load_adapter(
    client: Client, name: str, folder: Path | str, metadata: Sequence[Any] = (), **fields: Any
) -> Any:
    request = pb.LoadAdapterRequest(name=name, folder=str(folder), **fields)
    return _start(client, "LoadAdapter", request, metadata)


def load_adapter(client: Client, name: str, folder: Path | str, **fields: Any) -> str:
    """Gives the adapter's fingerprint."""
    return str(start_load_adapter(client, name, folder, **fields).result().fingerprint)


def unload_adapter(client: Client, name: str, metadata: Sequence[Any] = ()) -> None:
    _start(client, "UnloadAdapter", pb.UnloadAdapterRequest(name=name), metadata).result()


def start_pause(client: Client, mode: str = "keep", metadata: Sequence[Any] = ()) -> Any:
    return _start(client, "Pause", pb.PauseRequest(mode=f"PAUSE_MODE_{mode.upper()}"), metadata)


def pause(client: Client, mode: str = "keep", metadata: Sequence[Any] = ()) -> None:
    start_pause(client, mode, metadata).result()


def resume(client: Client, metadata: Sequence[Any] = ()) -> None:
    _start(client, "Resume", pb.ResumeRequest(), metadata).result()


def _as_stored(tensor: Any) -> Stored:
    if isinstance(tensor, Stored):
        return tensor
    is_bf16 = tensor.dtype.name == "bfloat16"
    return Stored("BF16" if is_bf16 else f"{tensor.dtype.kind.upper()}{8 * tensor.itemsize}", tensor)


def upload_messages(tensors: Tensors | StoredTensors, piece_bytes: int = 100_003, **header: Any) -> list[Any]:
    """The header, and then the tensors' bytes in pieces that heed no tensor's end."""
    stored = {name: _as_stored(tensor) for name, tensor in tensors.items()}
    listed = [{"name": name, "dtype": dtype, "shape": data.shape} for name, (dtype, data) in stored.items()]
    data = b"".join(tensor.data.tobytes() for tensor in stored.values())
    pieces = [data[at : at + piece_bytes] for at in range(0, len(data), piece_bytes)]
    return [
        pb.UploadWeightsRequest(header={"tensors": listed, **header}),
        *(pb.UploadWeightsRequest(data=piece) for piece in pieces),
    ]


def start_upload(client: Client, messages: Iterable[Any], metadata: Sequence[Any] = ()) -> Any:
    return _start(client, "UploadWeights", iter(messages), metadata)


def upload(
    client: Client, tensors: Tensors | StoredTensors, metadata: Sequence[Any] = (), **header: Any
) -> str:
    """Gives the new fingerprint."""
    return str(start_upload(client, upload_messages(tensors, **header), metadata).result().fingerprint)


def upload_adapter(client: Client, name: str, config: Mapping[str, Any], tensors: Tensors) -> str:
    return upload(client, tensors, adapter=name, adapter_config_json=json.dumps(config))


class OpenUpload:
    """An upload whose messages the test sends as it goes."""

    def __init__(self, client: Client, *messages: Any) -> None:
        self._messages: queue.Queue[Any] = queue.Queue()
        self.send(*messages)
        sent: Iterator[Any] = iter(self._messages.get, None)
        self.call = start_upload(client, sent)
        self.call.add_done_callback(lambda _: self._messages.put(None))

    def send(self, *messages: Any) -> None:
        for message in messages:
            self._messages.put(message)

    def finish(self, *messages: Any) -> str:
        self.send(*messages, None)
        return str(self.call.result().fingerprint)


def status_of(call: Callable[[], object]) -> tuple[Any, str]:
    """The code and the message of a call that must fail."""
    with pytest.raises(grpc.RpcError) as failure:
        call()
    return failure.value.code(), failure.value.details()
