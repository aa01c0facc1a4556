"""Clients that leave, run out of time or stop reading cost the others nothing."""

import contextlib
import itertools
import json
import os
import random
import shlex
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.client import Client, score_request
from support.examples import endless_request
from support.http2 import BareCall
from support.http_api import connect
from support.observing import wait_for_metric
from support.reply import gather
from support.server import wait_until, wait_until_idle
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids
from support.tools import free_ports

OPEN_REQUESTS = 4096  # The most that a server holds.
MODEL = TinyModel(context=2048)
WIDE_MODEL = TinyModel(vocabulary=32768)  # A row takes 128 KiB.


@pytest.fixture
def narrow(serve, tiny):
    """Runs one sequence at a time, in a cache that one full context fills."""
    limits = {"max_sequences": 1, "max_batch_tokens": 8, "kv_cache_tokens": MODEL.context}
    return serve(tiny(MODEL), draft=tiny(MODEL.draft()), draft_tokens=4, **limits)


def long_job(**fields):
    """A quarter of a million tokens: far more than a test waits for."""
    return endless_request(prompt_ids(20), None, n=128, **fields)


def assert_all_is_released(server):
    wait_until_idle(server)
    reply = server.run(endless_request(prompt_ids(MODEL.context - 4, "every block"), None))
    assert len(reply.only.tokens) == 4


def test_cancel_while_decoding(narrow):
    stream = narrow.start(long_job())
    assert len(list(itertools.islice(stream, 5))) == 5
    stream.cancel()
    assert_all_is_released(narrow)


def test_cancel_while_queued(narrow):
    running = narrow.start(long_job())
    next(running)
    queued = [narrow.start(long_job(seed=seed)) for seed in range(8)]
    narrow.get_model()  # Follows them on the connection.
    for stream in [*queued, running]:
        stream.cancel()
    assert_all_is_released(narrow)


def test_cancel_in_prefill(narrow):
    stream = narrow.start(
        score_request(prompt_ids(1000), *[prompt_ids(1000, 1)] * 500, logprobs={"prompt_from": 0})
    )
    next(message for message in stream if message.prompt_tokens)
    stream.cancel()
    assert_all_is_released(narrow)


def test_dropped_connection_cancels(narrow):
    with contextlib.closing(BareCall(narrow.grpc_address, "Generate", long_job())) as call:
        assert call.first_headers()[":status"] == "200"
    assert_all_is_released(narrow)


def test_deadline_ends_the_work(narrow):
    with pytest.raises(grpc.RpcError) as failure:
        list(narrow.start(long_job(), timeout=0.3))
    assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert_all_is_released(narrow)


def test_cancels_at_any_moment_leave_a_neighbour_alone(speculating, plain):
    request = endless_request(prompt_ids(40), 600)
    workers = speculating.workers
    neighbour = speculating.start(request)
    for delay in range(60):
        stream = speculating.start(endless_request(prompt_ids(40 + 9 * delay), None, n=1 + delay % 3))
        time.sleep(delay % 10 / 2000)
        stream.cancel()
    assert gather(neighbour) == plain.run(request)
    assert speculating.workers == workers


def test_leaving_at_any_stage_of_a_large_reply_returns_all_its_memory(serve, tiny):
    server = serve(tiny(), draft="none", max_open_mib=32)

    def leave_http(choose):
        body = {
            "prompt": [prompt_ids(choose([2, 40]))] * choose([1, 20, 200]),
            "n": choose([1, 8]),
            "logprobs": choose([1, 400]),
            "stream": choose([False, True]),
            "echo": True,
            "max_tokens": 2,
        }
        with contextlib.closing(connect(server)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            connection.sock.settimeout(choose([0.001, 0.02, 0.2]))
            with contextlib.suppress(TimeoutError), connection.getresponse() as response:
                response.read(choose([1, 1 << 20]))

    def leave_grpc(choose):
        request = endless_request(prompt_ids(600), 50, n=4, logprobs={"top": 400, "prompt_from": 0})
        with contextlib.suppress(grpc.RpcError):
            list(server.start(request, timeout=choose([0.002, 0.02, 0.1])))

    def visit(seed):
        (leave_http if seed % 3 else leave_grpc)(random.Random(seed).choice)

    with ThreadPoolExecutor(6) as visitors:
        list(visitors.map(visit, range(150)))
    wait_for_metric(server, "memory_budget_used_bytes", 0)
    assert len(server.run(endless_request(prompt_ids(5), 3)).only.tokens) == 3


@pytest.mark.parametrize("flags", [{}, {"max_sequences": 1, "kv_cache_tokens": 1024}], ids=["roomy", "tight"])
def test_client_that_stops_reading_pauses_only_its_own_stream(start_server, tiny, flags):
    server = start_server(tiny(WIDE_MODEL), draft="ngram", **flags)
    request = endless_request(prompt_ids(20), 800, logprobs={"row": True})  # 100 MiB in all.
    before_bytes = server.router.memory_info().rss
    stalled = server.start(request)
    first_message = next(stalled)
    wait_until_idle(server)
    assert len(server.run(endless_request(prompt_ids(1000, "other"), 20)).only.tokens) == 20
    assert server.is_sanitized or server.router.memory_info().rss - before_bytes < 48 << 20
    assert gather(itertools.chain([first_message], stalled)) == server.run(request)


def test_full_server_is_unavailable_until_requests_leave(narrow):
    # The long jobs go first, so that no short one ends before the last has been sent.
    streams = [narrow.start(long_job()) for _ in range(16)]
    wait_for_metric(narrow, "open_requests", 16)
    streams += [narrow.start(endless_request([5], None)) for _ in range(OPEN_REQUESTS + 1 - 16)]

    def statuses():
        return {stream.code() for stream in streams if stream.done()}

    wait_until(statuses, "a refusal")
    assert statuses() == {grpc.StatusCode.UNAVAILABLE}
    for stream in streams:
        stream.cancel()
    assert_all_is_released(narrow)


def test_starting_server_is_unavailable_and_not_serving(start_server, bin_dir, tiny, tmp_path):
    # The worker waits for a line from a pipe before it starts.
    for program in ("lockstep", "lockstep-router"):
        shutil.copy(bin_dir / program, tmp_path)
    gate, worker = tmp_path / "gate", tmp_path / "lockstep-worker"
    os.mkfifo(gate)
    quoted_gate, quoted_worker = shlex.quote(str(gate)), shlex.quote(str(bin_dir / worker.name))
    worker.write_text(f'#!/bin/sh\nread _ < {quoted_gate}\nexec {quoted_worker} "$@"\n')
    worker.chmod(0o755)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    server = start_server(tiny(), wait=False, bin_dir=tmp_path, grpc_listen=address)

    with contextlib.closing(Client(address)) as client:
        health = health_pb2_grpc.HealthStub(client.channel)
        watch = health.Watch(health_pb2.HealthCheckRequest(), timeout=60, wait_for_ready=True)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        for call in (client.get_model, lambda: client.generate("early", 1), lambda: client.tokenize("early")):
            with pytest.raises(grpc.RpcError) as failure:
                call()
            assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
        assert server.output == ""
        gate.write_text("\n")
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        assert len(client.run(endless_request("on time", 1)).only.tokens) == 1


def test_drain_cuts_off_a_stream_that_nobody_reads(start_server, tiny):
    server = start_server(tiny(WIDE_MODEL), draft="none", drain_seconds=1)
    stream = server.start(endless_request(prompt_ids(20), 400, logprobs={"row": True}))
    next(stream)
    os.killpg(server.process.pid, signal.SIGTERM)
    assert server.process.wait(60) == 0
    with pytest.raises(grpc.RpcError) as failure:
        list(stream)
    assert failure.value.code() == grpc.StatusCode.UNAVAILABLE  # Which tells a client to resume elsewhere.


def call_with_a_wide_window(server, tokens):
    """Only TCP holds the reply back, as on a slow link."""
    request = endless_request(prompt_ids(20), tokens, logprobs={"row": True})
    call = BareCall(server.grpc_address, "Generate", request, window=1 << 30)
    call.first_headers()
    return contextlib.closing(call)


def test_drain_ends_though_a_client_has_stopped_reading_its_socket(start_server, tiny):
    server = start_server(tiny(WIDE_MODEL), draft="none", drain_seconds=1)
    with call_with_a_wide_window(server, 400):
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_drain_waits_for_a_reply_that_is_still_in_the_socket(start_server, tiny):
    server = start_server(tiny(WIDE_MODEL), draft="none")
    with call_with_a_wide_window(server, 8) as call:
        wait_until_idle(server)
        server.process.terminate()
        time.sleep(2)
        assert server.process.poll() is None
        assert call.trailers()["grpc-status"] == "0"
    assert server.process.wait(60) == 0


def test_draining_server_finishes_its_streams_and_refuses_new_ones(start_server, tiny):
    server = start_server(tiny(WIDE_MODEL), draft="none")
    watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest(), timeout=60)
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    stream = server.start(endless_request(prompt_ids(20), 400, logprobs={"row": True}))
    first_message = next(stream)

    server.process.terminate()
    assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
    with pytest.raises(grpc.RpcError) as failure:
        server.generate("late", 1)
    assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
    assert len(gather(itertools.chain([first_message], stream)).only.tokens) == 400
    assert server.process.wait(60) == 0  # The open watch does not hold it up.
