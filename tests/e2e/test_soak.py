"""10,000 random requests, amid cancels, kills, pauses, new weights and adapters, lose and alter nothing."""

import collections
import contextlib
import http
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from support.adapters import write_adapter
from support.admin import load_adapter, pause, resume, start_load, unload_adapter
from support.examples import changed
from support.http_api import connect, exchange, post
from support.observing import metrics
from support.random_requests import random_request
from support.reply import Token, gather
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

REQUESTS, WARM_UP_REQUESTS, CALM_REQUESTS = 10_000, 1500, 2000  # The calm ones come last, and kill nobody.
DISTINCT_REQUESTS, CLIENTS = 200, 12
CANCELLED_SHARE, HTTP_SHARE = 0.15, 0.15
SECONDS_BETWEEN_KILLS = 3.5  # Any fewer, and `serve` would give up.
MODELS = ["", "", "a", "b"]
SLACK_BYTES = 4 << 20  # For the allocator. A leak of 420 bytes a request would exceed it.


class Soak:
    def __init__(self, server, folders, adapters, plains):
        self.server, self.folders, self.adapters = server, folders, adapters
        self.counts, self.lock = collections.Counter(), threading.Lock()
        draw = random.Random(0)
        self.requests = [random_request(draw) for _ in range(DISTINCT_REQUESTS)]
        self.bodies = [
            {"prompt": [prompt_ids(n, 1), prompt_ids(n, 2)], "seed": n, "logprobs": 2} for n in range(1, 30)
        ]
        self.replies, self.answers = {}, {}  # By fingerprint.
        self.bases = {plain.get_model().fingerprint for plain in plains}
        for plain in plains:
            self.learn(plain, "")
            for folder in adapters:
                load_adapter(plain, "a", folder)
                self.learn(plain, "a")
        for name in "ab":
            load_adapter(server, name, adapters[0])

    def learn(self, plain, model):
        fingerprint = plain.get_model(model=model).fingerprint
        self.replies[fingerprint] = [plain.run(changed(each, model=model)) for each in self.requests]
        self.answers[fingerprint] = [
            post(plain, "/v1/completions", model=model, **each) for each in self.bodies
        ]

    def count(self, event):
        with self.lock:
            self.counts[event] += 1

    def over_grpc(self, draw, model, cancels):
        number = draw.randrange(len(self.requests))
        stream, messages = self.server.start(changed(self.requests[number], model=model)), []
        wanted = draw.randrange(4) if cancels else None
        try:
            while len(messages) != wanted and (message := next(stream, None)) is not None:
                messages.append(message)
        except grpc.RpcError as error:
            if not messages and error.details() == "the server is restarting its workers":
                return False
            raise
        if not cancels:
            reply = gather(messages)
            assert reply == self.replies[reply.fingerprint][number]
            assert (reply.fingerprint in self.bases) == (not model)
            return True
        time.sleep(draw.random() / 200)
        stream.cancel()
        for index in {message.index for message in messages if message.tokens}:
            tokens = [Token(token) for each in messages if each.index == index for token in each.tokens]
            assert (
                tokens == self.replies[messages[0].fingerprint][number].branches[index].tokens[: len(tokens)]
            )
        return True

    def over_http(self, draw, model, cancels):
        number = draw.randrange(len(self.bodies))
        body = self.bodies[number] | {"model": model}
        if cancels:
            with contextlib.closing(connect(self.server)) as connection:
                connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
                time.sleep(draw.random() / 100)
            return True
        status, answer = exchange(self.server, "/v1/completions", body)
        if status != http.HTTPStatus.OK:
            assert answer["error"]["message"] == "the server is restarting its workers"
            return False
        assert answer["choices"] == self.answers[answer["system_fingerprint"]][number]["choices"]
        return True

    def ask(self, seed):
        draw = random.Random(seed)
        send = self.over_http if draw.random() < HTTP_SHARE else self.over_grpc
        cancels = draw.random() < CANCELLED_SHARE
        while not send(draw, draw.choice(MODELS), cancels):
            self.count("refused during a restart")
            time.sleep(0.05)
        self.count("cancelled" if cancels else "finished")

    def disturb(self, done, kills):
        draw = random.Random(1)
        while not done.wait(SECONDS_BETWEEN_KILLS):
            if draw.random() < 0.5:
                pause(self.server)
            load = start_load(self.server, draw.choice(self.folders))
            time.sleep(draw.expovariate(5))  # So that some kills fall within the call.
            if kills and (workers := self.server.workers):
                draw.choice(workers).kill()
                self.count("kills")
            assert load.result().fingerprint in self.replies
            resume(self.server)
            self.count("loads")

    def reload_adapters(self, done):
        draw = random.Random(2)
        while not done.wait(draw.expovariate(20)):
            name = draw.choice("abc")
            load_adapter(self.server, name, draw.choice(self.adapters))
            if name == "c":
                unload_adapter(self.server, name)
            self.count("adapters")

    def run(self, seeds, kills):
        done = threading.Event()
        with ThreadPoolExecutor(CLIENTS + 2) as threads:
            disturbing = [
                threads.submit(self.disturb, done, kills),
                threads.submit(self.reload_adapters, done),
            ]
            try:
                list(threads.map(self.ask, seeds))
            finally:
                done.set()
                threads.shutdown(cancel_futures=True)
        for each in disturbing:
            each.result()

    def footprint(self):
        """Each program's memory and descriptors, once nothing is open."""

        def is_quiet():
            now = metrics(self.server.http_url)
            return (now["ready"], now["open_requests"], now["kv_used_blocks"]) == (1, 0, 0)

        wait_until(is_quiet, "all requests and blocks to be released")
        time.sleep(2)  # For the connections that clients have closed.
        processes = {"serve": psutil.Process(self.server.process.pid), "router": self.server.router}
        for worker in self.server.workers:
            processes[next(word for word in worker.cmdline() if word.startswith("--rank"))] = worker
        return {name: (each.memory_info().rss, each.num_fds()) for name, each in processes.items()}


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_soak(serve, start_server, tiny, tmp_path, tmp_path_factory):
    folders, root = [tiny(), tiny(seed=1)], tmp_path_factory.getbasetemp()
    adapters = [write_adapter(tmp_path / str(rank), TinyModel(), rank=rank, seed=rank) for rank in (2, 8)]
    plains = [serve(folder, draft="none", no_prefix_cache=True, weights_dir=root) for folder in folders]
    limits = {
        "max_sequences": 12,
        "kv_cache_tokens": 1024,
        "max_batch_tokens": 96,
    }  # Requests wait and are preempted.
    server = start_server(
        folders[0],
        draft=tiny(TinyModel().draft()),
        tensor_parallel=2,
        weights_dir=root,
        max_loras=3,
        **limits,
    )
    soak = Soak(server, folders, adapters, plains)
    soak.run(range(REQUESTS, REQUESTS + WARM_UP_REQUESTS), kills=False)
    before = soak.footprint()
    soak.counts.clear()
    soak.run(range(CALM_REQUESTS, REQUESTS), kills=True)
    soak.run(range(CALM_REQUESTS), kills=False)
    after = soak.footprint()

    totals = metrics(server.http_url)
    print(dict(soak.counts), f"restarts {totals['worker_restarts_total']}", before, after, sep="\n")
    assert soak.counts["finished"] + soak.counts["cancelled"] == REQUESTS
    assert 0 < totals["worker_restarts_total"] <= soak.counts["kills"]
    assert totals['requests_total{outcome="failed"}'] == 0
    for name, (resident_bytes, descriptors) in before.items():
        assert after[name][1] == descriptors, name
        assert after[name][0] < resident_bytes + SLACK_BYTES, name
    assert server.stop() == 0
