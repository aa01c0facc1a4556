"""Every kind of client at once, through a restart and a drain. `scripts/test router` adds sanitizers."""

import contextlib
import itertools
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.client import Client, generate_request, score_request
from support.examples import endless_request
from support.http_api import connect, exchange
from support.observing import metrics, wait_for_metric
from support.random_requests import CONSTRAINTS
from support.reply import gather
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids
from support.uploads import GrpcUploads, HttpUpload, message_prefix

MODEL = TinyModel(vocabulary=1024)
TURNS = 2  # Of each client, before the restart and again after it.
GENERATE = endless_request(prompt_ids(40), 12, n=2)
SCORE = score_request(prompt_ids(40), [5, 6], [7])
CONSTRAINED = [
    generate_request(prompt_ids(40), 12, seed=1, n=2, logprobs={}, constraint=each) for each in CONSTRAINTS
]
LARGE = endless_request(prompt_ids(20), 200, logprobs={"row": True})  # More than a stream holds back.
COMPLETION = {"prompt": ["x", "y"], "max_tokens": 12, "seed": 1}
CHAT = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 12, "seed": 1, "stream": True}
ENDLESS = {"prompt": "x", "n": 8, "max_tokens": 1000, "ignore_eos": True, "logprobs": 1024, "stream": True}


class NotServing(Exception):
    pass


def served(server, path, body=None):
    status, reply = exchange(server, path, body)
    if status == 503:
        raise NotServing
    assert status == 200, reply
    return reply


def generate_and_score(server):
    with contextlib.closing(Client(server.grpc_address)) as client:
        return client.run(GENERATE), client.run(SCORE), client.tokenize("some text")


def constrain_and_cancel(server):
    cancelled = server.start(generate_request("x", n=4, constraint={"regex": "[a-z]{900}"}))
    next(cancelled)
    cancelled.cancel()
    return server.run_together(CONSTRAINED)


def read_grpc_slowly(server):
    stream = server.start(LARGE)
    first = next(stream)
    time.sleep(0.1)
    return gather(itertools.chain([first], stream))


def cancel_grpc(server):
    for messages in range(4):
        stream = server.start(endless_request(prompt_ids(40), None, n=4))
        list(itertools.islice(stream, messages))
        stream.cancel()


def complete_and_chat(server):
    pieces = (
        each["delta"].get("content", "")
        for event in served(server, "/v1/chat/completions", CHAT)
        for each in event["choices"]
    )
    return "".join(pieces), served(server, "/v1/completions", COMPLETION)["choices"]


def leave_http(server):
    for seconds in (0, 0.002, 0.1):
        with contextlib.closing(connect(server)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(ENDLESS))
            time.sleep(seconds)


def abandon_uploads(server):
    with GrpcUploads(server) as calls, HttpUpload(server) as upload:
        calls.send(calls.begin(), message_prefix(1 << 20) + bytes(1 << 17))
        upload.begin({"Content-Length": 1 << 20})
        upload.send(bytes(1 << 17))
        assert calls.call(bytes(1 << 17)).code != grpc.StatusCode.OK


def observe(server):
    watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest())
    next(watch)
    watch.cancel()
    assert "ready" in metrics(server.http_url)
    return served(server, "/v1/models")["data"][0]["id"]


CLIENTS = [
    generate_and_score,
    constrain_and_cancel,
    read_grpc_slowly,
    cancel_grpc,
    complete_and_chat,
    leave_http,
    abandon_uploads,
    observe,
]


def test_clients_get_what_they_get_alone_through_a_restart_and_a_drain(start_server, tiny):
    server = start_server(tiny(MODEL), draft="ngram")
    alone = {client: client(server) for client in CLIENTS}
    turns, ended = Counter(), threading.Event()

    def keep_calling(client):
        while not ended.wait(0.01):
            try:
                assert client(server) == alone[client]
                turns[client] += 1
            except NotServing:
                pass
            except grpc.RpcError as failure:
                if failure.code() != grpc.StatusCode.UNAVAILABLE and not ended.is_set():
                    raise

    def await_turns():
        turns.clear()
        wait_until(
            lambda: all(turns[client] >= TURNS for client in CLIENTS) or any(each.done() for each in running),
            "every client's turns",
            seconds=240,
        )

    with ThreadPoolExecutor(len(CLIENTS)) as threads:
        running = [threads.submit(keep_calling, client) for client in CLIENTS]
        try:
            await_turns()
            server.workers[0].kill()
            wait_for_metric(server, "worker_restarts_total", 1)
            await_turns()
            held = server.start(endless_request("x", 1000, n=4, logprobs={"row": True}))
            first = next(held)  # It keeps the drain from ending while the others go on calling.
            server.process.terminate()
            wait_until(lambda: exchange(server, "/health")[0] == 503, "the drain")
        finally:
            ended.set()
        for each in running:
            each.result()
    assert sum(len(message.tokens) for message in itertools.chain([first], held)) == 4000
    assert server.process.wait(60) == 0
