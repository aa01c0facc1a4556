"""Calls of LoadWeights."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import grpc
import pytest

from support.api import pb, rpc
from support.client import TIMEOUT_SECONDS, Client


def start_load(client: Client, folder: Path | str, metadata: Sequence[Any] = (), **fields: Any) -> Any:
    request = pb.LoadWeightsRequest(folder=str(folder), **fields)
    stub = rpc.AdminServiceStub(client.channel)
    return stub.LoadWeights.future(request, timeout=TIMEOUT_SECONDS, metadata=metadata)


def load(client: Client, folder: Path | str, **fields: Any) -> str:
    """Gives the new fingerprint."""
    return str(start_load(client, folder, **fields).result().fingerprint)


def status_of(call: Callable[[], object]) -> tuple[Any, str]:
    """The code and the message of a call that must fail."""
    with pytest.raises(grpc.RpcError) as failure:
        call()
    return failure.value.code(), failure.value.details()
