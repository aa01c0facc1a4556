"""How long other callers wait beside the largest requests and replies."""

import contextlib
import http.client
import json
import multiprocessing
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

from bench.harness import Bench, seconds_of, show, some_ids
from support.api import pb, rpc
from support.client import score_request
from support.http_api import exchange, post
from support.observing import metrics
from support.server import Server
from support.tiny_model import TinyModel

MODEL = TinyModel("mistral", layers=1, vocabulary=2048, context=8192)
SENTENCE = "The quick brown fox jumps over the lazy dog. "
WIDE = {"echo": True, "logprobs": 1024, "max_tokens": 1}

# Takes the server's HTTP and gRPC addresses. It runs in a process of its own, so that the probes do not wait
# for Python's lock.
Load = Callable[[str, str], None]


def batch(prompts: int, tokens: int) -> list[list[int]]:
    return [some_ids(tokens, str(index)) for index in range(prompts)]


def send(address: str, body: Any, path: str = "/v1/completions") -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(address)
    connection.request("POST", path, json.dumps(body))
    return connection


def read_all(connection: http.client.HTTPConnection, status: int = 200) -> None:
    response = connection.getresponse()
    if response.status != status:
        raise SystemExit(f"{response.status}: {response.read(500)!r}")
    while response.read(1 << 20):
        pass


def stub_of(address: str) -> Any:
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    return rpc.InferenceServiceStub(grpc.insecure_channel(address, options))


def echoed_batch(web: str, _: str) -> None:
    """64 prompts of 100 ids, echoed with 1,024 logprobs"""
    read_all(send(web, WIDE | {"prompt": batch(64, 100)}))


def streamed_batch(web: str, _: str) -> None:
    """300 such prompts, streamed"""
    read_all(send(web, WIDE | {"prompt": batch(300, 100), "stream": True}))


def repeated_ids(web: str, _: str) -> None:
    """Prompts of 8,000 ids returned for 128 choices: 160, which are refused, then 128"""
    fields = {"n": 128, "max_tokens": 0, "return_token_ids": True}
    read_all(send(web, fields | {"prompt": batch(160, 8000)}), 400)
    read_all(send(web, fields | {"prompt": batch(128, 8000)}))


def unread_replies(web: str, _: str) -> None:
    """Eight replies of 300 MB that nobody reads, dropped at once"""
    connections = [send(web, WIDE | {"prompt": batch(1, 100), "n": 128}) for _ in range(8)]
    for response in [each.getresponse() for each in connections]:
        response.close()


def abandoned_batch(web: str, _: str) -> None:
    """2,048 prompts with a prediction of 200 kB, and a disconnect"""
    prediction = {"type": "content", "content": SENTENCE * 4500}
    connection = send(web, {"prompt": batch(2048, 20), "prediction": prediction, "max_tokens": 4000})
    time.sleep(0.5)
    connection.close()
    time.sleep(0.5)


def tokenized_text(web: str, address: str) -> None:
    """60 MiB of text tokenized over HTTP, and over gRPC with its pieces"""
    text = SENTENCE * ((60 << 20) // len(SENTENCE))
    connection = send(web, {"prompt": text}, "/tokenize")
    stub_of(address).Tokenize(pb.TokenizeRequest(prompt={"text": text}, pieces=True))
    read_all(connection)


def scored_rows(_: str, address: str) -> None:
    """200 scores of 100 ids over gRPC, with 1,024 logprobs and their pieces"""
    stub, options = stub_of(address), {"top": 1024, "pieces": True, "prompt_from": 0}
    for stream in [stub.Score(score_request(each, logprobs=options)) for each in batch(200, 100)]:
        for _message in stream:
            pass


LOADS: list[Load] = [
    echoed_batch,
    streamed_batch,
    repeated_ids,
    unread_replies,
    abandoned_batch,
    tokenized_text,
    scored_rows,
]


def probes_of(server: Server) -> dict[str, Callable[[], object]]:
    health = health_pb2_grpc.HealthStub(server.channel)
    return {
        "/health": lambda: exchange(server, "/health"),
        "/metrics": lambda: metrics(server.http_url),
        "gRPC's health check": lambda: health.Check(health_pb2.HealthCheckRequest()),
        "a completion of one token": lambda: post(server, "/v1/completions", prompt="x", max_tokens=1),
    }


def longest_waits(server: Server, load: Load) -> dict[str, float]:
    probes = probes_of(server)
    waits = dict.fromkeys(probes, 0.0)
    addresses = [server.http_url.removeprefix("http://"), server.grpc_address]
    client = multiprocessing.get_context("spawn").Process(target=load, args=addresses)
    with contextlib.ExitStack() as stack:
        client.start()
        stack.callback(client.kill)
        while client.is_alive() or metrics(server.http_url)["memory_budget_used_bytes"] > 1 << 20:
            for name, probe in probes.items():
                waits[name] = max(waits[name], seconds_of(probe))
            time.sleep(0.01)
    if client.exitcode:
        raise SystemExit("the load failed")
    return waits


def stalls(bench: Bench) -> None:
    """The longest wait of a probe beside each of the largest requests, on a tiny model."""
    tiny = replace(bench, model=MODEL.write(bench.log_dir / "stalls"), threads=1)
    for load in LOADS:
        with tiny.serve() as server:
            rounds = [longest_waits(server, load) for _ in range(bench.rounds)]
            print(f" {load.__doc__}")
            for name in rounds[0]:
                show(name, np.array([1000 * each[name] for each in rounds]), "ms", 0)
            show("the server's peak memory", server.peak_resident_bytes() / (1 << 20), "MiB", 0)
