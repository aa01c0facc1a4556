"""lockstep_client carries on after a broken stream with the same bits, and knows when it cannot."""

import asyncio
import itertools
import logging
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import families
import lockstep_client as lc
from support.examples import ENDLESS, SAMPLED
from support.faults import POISON_SEED, WIDE_MODEL, kill_workers, steps_held
from support.format_models import write_format_model
from support.observing import metrics, wait_for_metric
from support.python_client import CLIENTS
from support.relay import Relay
from support.server import wait_until
from support.tiny_tokenizer import prompt_ids

IDS = prompt_ids(20)
CHAT = [{"role": "user", "content": "Is it hot?"}]
UNAVAILABLE = grpc.StatusCode.UNAVAILABLE
# Its rows fill every buffer, so it cannot end before it is read.
LONG = {"seed": 1, "max_tokens": 300, "return_rows": True} | ENDLESS


def cutting(lengths, code=UNAVAILABLE):
    """Ends each stream after the next of these numbers of messages; with no code, as if all were well."""
    lengths = iter(lengths)

    def alter(request, responses, context):
        yield from itertools.islice(responses, next(lengths, None))
        if code and next(responses, None) is not None:
            context.abort(code, "cut")

    return alter


def through(server, alter, call, kind="sync", **settings):
    """Gives the call's result through a relay, which must change nothing, and the relay's requests."""
    with Relay(server, alter) as relay, lc.Client(server.grpc_address) as direct:
        client = CLIENTS[kind](relay.address, **settings)
        try:
            result, expected = call(client), call(direct)
        finally:
            client.close()
    assert result == expected
    if isinstance(result, lc.Batch):
        assert result.usage.prompt_tokens == expected.usage.prompt_tokens
        assert result.usage.completion_tokens == expected.usage.completion_tokens
    return result, relay.requests


def joined(parts):
    """What a stream's choices come to, however it was cut into parts."""
    parts = sorted(parts, key=lambda part: part.index)
    arrays = [np.concatenate([getattr(part, name) for part in parts]) for name in ("token_ids", "rows")]
    endings = [(part.index, part.finish_reason) for part in parts if part.finish_reason]
    return [each.tobytes() for each in arrays], "".join(part.text for part in parts), endings


@pytest.mark.parametrize("kind", CLIENTS)
@pytest.mark.parametrize("code", [UNAVAILABLE, grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL, None])
def test_every_choice_of_every_prompt_is_picked_up(plain, kind, code):
    options = {"n": 3, "first_index": 2, "max_tokens": 14, "stop": ["the", "an"], "prompt_logprobs_from": 1}

    def call(client):
        return client.generate([IDS, CHAT], seed=1, top_logprobs=2, **options | SAMPLED)

    _, requests = through(plain, cutting(itertools.cycle([0, 1, 2, 7, 4]), code), call, kind)
    assert {request.first_index for request in requests if request.resume_token_ids} == {2, 3, 4}


def test_a_resumed_request_has_the_seed_time_and_fingerprint_of_the_first(plain):
    with Relay(plain, cutting([3, 3])) as relay, lc.Client(relay.address) as client:
        batch = client.generate(CHAT, max_tokens=12, **ENDLESS)
    first, *later = relay.requests
    assert first.prompt.chat.time_unix_seconds == batch.time_unix_seconds > 0
    assert len(later) == 2
    for request in later:
        assert (request.seed, request.fingerprint) == (first.seed, batch.fingerprint)
        assert request.prompt == first.prompt


@pytest.mark.parametrize("kind", CLIENTS)
def test_a_stream_neither_repeats_nor_skips(plain, kind):
    def call(client):
        return joined(client.stream(IDS, n=2, seed=1, max_tokens=16, return_rows=True))

    through(plain, cutting(itertools.repeat(5)), call, kind)


def test_a_prompts_rows_that_are_cut_midway_come_once(serve, tiny):
    def call(client):
        return client.generate(IDS, n=2, seed=1, max_tokens=3, return_rows=True, prompt_logprobs_from=0)

    batch, requests = through(serve(tiny(WIDE_MODEL), draft="none"), cutting([1, 2, 1]), call)
    assert batch[0].prompt.rows.shape == (len(IDS), WIDE_MODEL.vocabulary)
    assert [request.n for request in requests] == [2] * 4


def test_experts_and_tool_calls_survive(serve, tiny, tmp_path):
    def route(client):
        return client.generate(IDS, n=2, seed=1, max_tokens=9, return_routed_experts=True)

    def call_tool(client):
        options = {"tools": [{"name": "time", "strict": True}], "tool_choice": {"name": "time"}}
        return client.generate(CHAT, seed=1, chat_template_kwargs={"enable_thinking": False}, **options)

    sparse = serve(tiny(families.model("glm4_moe")), draft="none", no_prefix_cache=True)
    through(sparse, cutting([2, 3, 3]), route)
    batch, requests = through(serve(write_format_model(tmp_path), draft="none"), cutting([4] * 4), call_tool)
    assert (batch[0].tool_calls[0].name, len(requests)) == ("time", 5)


def test_best_of_begins_again(plain):
    _, requests = through(
        plain, cutting([1, 1]), lambda c: c.generate(IDS, n=3, best_of=6, seed=1, max_tokens=5)
    )
    assert [request.best_of for request in requests] == [6] * 3


def test_scoring_asks_again_for_the_items_that_are_left(plain):
    items = [prompt_ids(3 + length, seed=length) for length in range(8)]
    _, requests = through(plain, cutting(itertools.repeat(3)), lambda client: client.score(IDS, items))
    counts = [len(request.items) for request in requests]
    assert counts[0] == 8 > counts[-1]

    def cut_to_fit(client):
        return client.score(prompt_ids(1100), items[::-1], truncate_prompt_tokens=-1)

    _, requests = through(plain, cutting([6]), cut_to_fit)
    assert [len(request.items) for request in requests] == [8, 8]


def test_patience_ends_unless_tokens_come(plain, caplog):
    through(
        plain, cutting(itertools.repeat(1)), lambda c: c.generate(IDS, seed=1, max_tokens=8), patience=0.01
    )
    with (
        Relay(plain, cutting(itertools.chain([2], itertools.repeat(0)))) as relay,
        lc.Client(relay.address, patience=2.5) as client,
        pytest.raises(lc.Unavailable, match="gave up"),
    ):
        client.generate([IDS] * 4, max_tokens=8, **ENDLESS)
    assert len(relay.requests) < 80
    assert len([record for record in caplog.records if record.levelno == logging.WARNING]) == 1


def test_an_address_where_nothing_listens_is_reported_whatever_the_patience():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with (
            lc.Client(f"127.0.0.1:{bound.getsockname()[1]}", patience=10**6) as client,
            pytest.raises(lc.Unavailable, match=r"no server answers at 127\.0\.0\.1.*refused"),
        ):
            client.generate(IDS)


def test_the_servers_own_failure_is_not_sent_again(start_server, tiny, faults):
    server = start_server(tiny(), **faults.flags)
    with lc.Client(server.grpc_address) as client, pytest.raises(lc.ServerError):
        client.generate(IDS, seed=POISON_SEED, max_tokens=4)
    assert metrics(server.http_url)['requests_total{outcome="failed"}'] == 1


@pytest.mark.parametrize("kind", CLIENTS)
def test_a_stream_outlives_its_worker_and_then_its_server(start_server, tiny, kind):
    server = start_server(tiny(WIDE_MODEL), draft="none")
    client = CLIENTS[kind](server.grpc_address)
    expected = joined(client.stream(IDS, **LONG))
    stream = client.stream(IDS, **LONG)
    parts = [next(stream)]
    kill_workers(server)
    assert client.generate(IDS, seed=1, max_tokens=3)[0].token_ids[0] == parts[0].token_ids[0]

    server.router.kill()
    server.process.wait()
    successor = start_server(tiny(WIDE_MODEL), draft="none", grpc_listen=server.grpc_address, wait=False)
    assert joined([*parts, *stream]) == expected
    assert 0 < metrics(successor.wait_for_banner()["HTTP"])["generated_tokens_total"] < LONG["max_tokens"]
    client.close()


def test_a_successor_with_other_weights_is_an_error_of_its_own(start_server, tiny):
    server = start_server(tiny(WIDE_MODEL), draft="none")
    with lc.Client(server.grpc_address) as client:
        stream = client.stream(IDS, **LONG)
        old = next(stream).fingerprint
        server.router.kill()
        server.process.wait()
        start_server(tiny(WIDE_MODEL, seed=1), draft="none", grpc_listen=server.grpc_address, wait=False)
        with pytest.raises(lc.FingerprintChanged, match=old):
            list(stream)


def test_one_call_has_one_fingerprint_or_says_so(plain, serve, tiny):
    other = serve(tiny(seed=1))
    both = threading.Barrier(2, timeout=60)

    def switch(request, responses, context):
        yield from responses
        relay.upstream = other

    def split(request, responses, context):
        both.wait()  # So neither request can demand the other's fingerprint.
        yield from other.start(request) if request.seed == 1 else responses

    with Relay(plain, switch) as relay, lc.Client(relay.address, concurrency=1) as client:
        with pytest.raises(lc.FingerprintChanged):
            client.generate([IDS] * 2, max_tokens=2)
        relay.upstream = plain
        batch = client.generate([IDS] * 2, max_tokens=2, mixed_fingerprints=True)
    assert [each.fingerprint for each in batch] == [each.get_model().fingerprint for each in (plain, other)]
    with pytest.raises(lc.FingerprintChanged, match="several"):
        batch.fingerprint  # noqa: B018
    with (
        Relay(plain, split) as relay,
        lc.Client(relay.address) as client,
        pytest.raises(lc.FingerprintChanged),
    ):
        client.generate([IDS] * 2, seed=[1, 2], max_tokens=2)


@pytest.fixture
def interruptible():
    """A shell starts a job in the background with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_a_call_that_is_given_up_leaves_no_request_open(start_server, tiny):
    server = start_server(tiny(), draft="none")
    outcome = 'requests_total{outcome="cancelled"}'

    def once_open(action):
        wait_for_metric(server, "open_requests", 3)
        action()

    async def cancel():
        async with lc.AsyncClient(server.grpc_address) as client:
            task = asyncio.create_task(client.generate([IDS] * 3))
            await asyncio.to_thread(once_open, lambda: None)
            task.cancel()
            await asyncio.to_thread(wait_for_metric, server, outcome, 3)

    with steps_held(server), ThreadPoolExecutor(1) as thread:
        asyncio.run(cancel())
        with lc.Client(server.grpc_address) as client:
            thread.submit(once_open, lambda: os.kill(os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                client.generate([IDS] * 3)
            wait_for_metric(server, outcome, 6)
            thread.submit(once_open, client.close)
            with pytest.raises(lc.LockstepError, match="closed"):
                client.generate([IDS] * 3)
            wait_for_metric(server, outcome, 9)
        for kind in CLIENTS.values():
            client = kind(server.grpc_address, timeout=0.3)
            with pytest.raises(lc.Timeout):
                client.generate(IDS)
            wait_until(lambda: metrics(server.http_url)["open_requests"] == 0, "the request to end")
            client.close()
