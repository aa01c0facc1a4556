"""Every kind of client at once, through a restart and a drain. `scripts/test router` adds sanitizers."""

import contextlib
import functools
import itertools
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.adapters import make_adapter, save_adapter
from support.admin import load_adapter, pause, resume, unload_adapter, upload, upload_adapter
from support.callers import HEADER, named
from support.classifiers import Classifier, bits_of, classify, classify_request, logits_of
from support.client import Client, generate_request, score_request
from support.examples import changed, endless_request
from support.http_api import connect, exchange
from support.kv_events import Subscriber, endpoint_of
from support.marks import full
from support.observing import metrics, wait_for_metric
from support.random_requests import CONSTRAINTS
from support.reply import gather
from support.server import wait_until
from support.tiny_hybrid import Hybrid
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids
from support.uploads import GrpcUploads, HttpUpload, message_prefix

MODEL = TinyModel(vocabulary=1024)
HYBRID = Hybrid("qwen3_5_text", hidden=64, vocabulary=1024)
TURNS = 2  # Of each client, before the restart and again after it.
GENERATE = endless_request(prompt_ids(40), 12, n=2)
SCORE = score_request(prompt_ids(40), [5, 6], [7])
CONSTRAINED = [
    generate_request(prompt_ids(40), 12, seed=1, n=2, logprobs={}, constraint=each) for each in CONSTRAINTS
]
LARGE = endless_request(prompt_ids(20), 200, logprobs={"row": True})  # More than a stream holds back.
COMPLETION = {"prompt": ["x", "y"], "max_tokens": 12, "seed": 1}
CHAT = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 12, "seed": 1, "stream": True}
ADAPTERS = [make_adapter(MODEL, seed=seed) for seed in range(2)]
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
    with GrpcUploads(server) as calls, HttpUpload(server) as body:
        calls.send(calls.begin(), message_prefix(1 << 20) + bytes(1 << 17))
        body.begin({"Content-Length": 1 << 20})
        body.send(bytes(1 << 17))
        assert calls.call(bytes(1 << 17)).code != grpc.StatusCode.OK


def observe(server):
    watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest())
    next(watch)
    watch.cancel()
    assert "ready" in metrics(server.http_url)
    return served(server, "/v1/models")["data"][0]["id"]


def follow_events(server):
    with Subscriber(endpoint_of(server, "published")) as newcomer:
        newcomer.await_clear()


def call_by_name(server):
    return [named(server, name).run(GENERATE) for name in ("first", "second")]


def replace_an_adapter(server, successor):
    load_adapter(server, "a", "adapter")
    running = server.start(changed(LARGE, model="a"))
    first = next(running)
    upload_adapter(server, "a", *successor)
    later = server.run(changed(GENERATE, model="a"))
    unload_adapter(server, "a")
    return gather(itertools.chain([first], running)), later


def pause_and_resume(server):
    pause(server)
    held = server.start(GENERATE)
    served(server, "/resume", {})
    return gather(held)


CLIENTS = [
    generate_and_score,
    constrain_and_cancel,
    read_grpc_slowly,
    cancel_grpc,
    complete_and_chat,
    leave_http,
    abandon_uploads,
    observe,
    follow_events,
    call_by_name,
    pause_and_resume,
]


@pytest.mark.parametrize("model", [MODEL, full(HYBRID)], ids=["attention", "hybrid"])
def test_clients_get_what_they_get_alone_through_a_restart_and_a_drain(start_server, tiny, tmp_path, model):
    save_adapter(tmp_path / "adapter", *make_adapter(model))
    clients = [*CLIENTS, functools.partial(replace_an_adapter, successor=make_adapter(model, seed=1))]
    callers = tmp_path / "callers.json"
    callers.write_text("{}")
    server = start_server(
        tiny(model),
        draft="ngram",
        weights_dir=tmp_path,
        spool_dir=tmp_path / "spool",
        caller_header=HEADER,
        callers_file=callers,
        max_connection_seconds=1,
        kv_events_endpoint="tcp://*:0",
        kv_events_replay_endpoint="tcp://127.0.0.1:0",
    )
    alone = {client: client(server) for client in clients}
    turns, told_to_drain, ended = Counter(), threading.Event(), threading.Event()

    def keep_calling(client):
        while not ended.wait(0.01):
            try:
                assert client(server) == alone[client]
                turns[client] += 1
            except NotServing:
                pass
            except ConnectionRefusedError:  # A drain closes the gRPC port.
                assert told_to_drain.is_set()
            except grpc.RpcError as failure:
                if failure.code() != grpc.StatusCode.UNAVAILABLE and not ended.is_set():
                    raise

    def await_turns():
        turns.clear()
        wait_until(
            lambda: all(turns[client] >= TURNS for client in clients) or any(each.done() for each in running),
            "every client's turns",
            seconds=240,
        )

    with ThreadPoolExecutor(len(clients)) as threads:
        running = [threads.submit(keep_calling, client) for client in clients]
        try:
            callers.write_text(json.dumps({"default": {"weight": 2, "tokens_per_minute": 10**9}}))
            await_turns()
            server.workers[0].kill()
            wait_for_metric(server, "worker_restarts_total", 1)
            await_turns()
            wait_until(lambda: "--callers-file: reloaded" in server.log, "the reload")
            held = server.start(endless_request("x", 1000, n=4, logprobs={"row": True}))
            first = next(held)  # It keeps the drain from ending while the others go on calling.
            told_to_drain.set()
            server.process.terminate()
            wait_until(lambda: exchange(server, "/health")[0] == 503, "the drain")
        finally:
            ended.set()
        for each in running:
            each.result()
    assert sum(len(message.tokens) for message in itertools.chain([first], held)) == 4000
    assert server.process.wait(60) == 0


def test_a_classified_batch_has_one_version_while_weights_and_adapters_change(start_server, tmp_path):
    weights = [Classifier(MODEL, seed=seed).tensors() for seed in range(2)]
    server = start_server(Classifier(MODEL).write(tmp_path / "model"), spool_dir=tmp_path / "spool")
    prompts = [prompt_ids(20, seed) for seed in range(20)]
    changes = [
        lambda: upload(server, weights[1]),
        lambda: upload_adapter(server, "a", *ADAPTERS[1]),
        lambda: upload(server, {"score.weight": weights[0]["score.weight"]}, partial=True),
        lambda: upload_adapter(server, "a", *ADAPTERS[0]),
    ]
    alone = {}
    changes[-1]()
    for change in changes:
        change()
        reply = classify(server, *prompts, model="a")
        alone[reply.fingerprint] = reply
    assert len({bits_of(reply)[0] for reply in alone.values()}) == len(changes)
    ended = threading.Event()

    def over_grpc():
        server.stub.Classify.future(classify_request(*prompts)).cancel()
        reply = classify(server, *prompts, model="a")
        assert bits_of(reply) == bits_of(alone[reply.fingerprint])

    def over_http():
        reply = served(server, "/classify", {"model": "a", "input": prompts})
        logits = np.float32([item["logits"] for item in reply["data"]])
        assert np.array_equal(logits, logits_of(alone[reply["system_fingerprint"]]))

    def keep_calling(client):
        client()
        while not ended.is_set():
            client()

    with ThreadPoolExecutor(2) as threads:
        running = [threads.submit(keep_calling, client) for client in (over_grpc, over_http)]
        try:
            for change in changes:
                change()
            for change in changes:
                pause(server, "wait")
                change()
                resume(server)
        finally:
            ended.set()
        for each in running:
            each.result()
