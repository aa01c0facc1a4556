"""A client for jobs of many requests. It keeps to one fingerprint, and waits while the server restarts."""

import sys
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

import grpc
from lockstep.v1 import inference_pb2 as pb
from lockstep.v1.inference_pb2_grpc import InferenceServiceStub

CONNECT_SECONDS = 2
PATIENCE_SECONDS = 60
LOST = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED}

Result = TypeVar("Result")


def patiently(call: Callable[[], Result]) -> Result:
    """A request that is sent again gives the same bits, if it has a seed or needs none."""
    deadline = None
    while True:
        try:
            return call()
        except grpc.RpcError as failure:
            if failure.code() == grpc.StatusCode.FAILED_PRECONDITION:
                sys.exit(f"Stopping, so as not to mix the results of two models: {failure.details()}")
            if failure.code() not in LOST:
                raise
            if deadline is None:
                deadline = time.monotonic() + PATIENCE_SECONDS
                print(f"{failure.details()}; trying again for up to {PATIENCE_SECONDS} s", file=sys.stderr)
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)


class PinnedClient:
    def __init__(self, address: str) -> None:
        self._channel = grpc.insecure_channel(address, [("grpc.max_reconnect_backoff_ms", 200)])
        self._stub = InferenceServiceStub(self._channel)
        try:
            grpc.channel_ready_future(self._channel).result(CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            print(f"No server answers at {address}", file=sys.stderr)
            sys.exit(3)
        self.fingerprint = patiently(lambda: self._stub.GetModel(pb.GetModelRequest())).fingerprint

    def _gather(self, method: Callable[[Any], Any], request: Any) -> list[Any]:
        request.fingerprint = self.fingerprint
        return patiently(lambda: list(method(request)))

    def generate(self, request: pb.GenerateRequest) -> list[pb.GenerateResponse]:
        return self._gather(self._stub.Generate, request)

    def score(self, request: pb.ScoreRequest) -> list[pb.ScoreResponse]:
        return self._gather(self._stub.Score, request)

    def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        return patiently(lambda: self._stub.Tokenize(request))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
