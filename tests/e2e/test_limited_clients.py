"""The command line and the Python package wait out a caller's limits, and pass a priority on."""

import json
import time

import grpc
import pytest

import lockstep_client as lc
from support.command import Command
from support.observing import metrics
from support.relay import Relay

TEXTS = [f"Line {i}: " + "the cat " * (1 + i % 7) for i in range(40)]


@pytest.fixture
def lockstep(bin_dir):
    return Command(bin_dir)


@pytest.fixture
def limited(start_server, tiny, tmp_path):
    def start(**limits):
        (tmp_path / "callers.json").write_text(json.dumps({"default": limits}))
        return start_server(
            tiny(), draft="none", no_prefix_cache=True, callers_file=tmp_path / "callers.json"
        )

    return start


def refusals(server):
    return metrics(server.http_url).get('requests_total{outcome="limited"}', 0)


def test_batches_get_through_a_limit_on_open_requests(limited, plain, lockstep, tmp_path):
    server = limited(open_requests=2)
    with lc.Client(server.grpc_address) as client, lc.Client(plain.grpc_address) as free:
        assert client.generate(TEXTS, seed=1, max_tokens=20) == free.generate(TEXTS, seed=1, max_tokens=20)
    of_python = refusals(server)
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    score = ["score", "--file", tmp_path / "data.jsonl", "--json", "--server"]
    assert lockstep(*score, server.grpc_address).objects == lockstep(*score, plain.grpc_address).objects
    assert 0 < of_python < refusals(server)


def test_a_wait_that_outlasts_patience_is_not_begun(limited, lockstep):
    server = limited(requests_per_minute=1)
    with lc.Client(server.grpc_address, patience=2) as client:
        client.generate("the", max_tokens=1)
        with pytest.raises(lc.LimitReached) as failure:
            client.generate("the", max_tokens=1)
    assert 2 < failure.value.retry_after <= 60
    result = lockstep("generate", "the", "--resume-seconds=2", "--server", server.grpc_address)
    assert result.status == 3
    assert "longer than --resume-seconds" in result.err
    assert refusals(server) == 2


@pytest.mark.parametrize("client", ["python", "command"])
def test_no_request_comes_before_the_advised_time(plain, lockstep, client):
    arrivals = []

    def refuse_the_first(request, responses, context):
        arrivals.append(time.monotonic())
        if len(arrivals) == 1:
            context.set_trailing_metadata([("retry-after", "1")])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many")
        return responses

    with Relay(plain, refuse_the_first) as relay, lc.Client(relay.address) as python:
        if client == "python":
            python.generate("the", max_tokens=1)
        else:
            assert lockstep("generate", "the", "--max-tokens=1", "--server", relay.address).status == 0
    first, second = arrivals
    assert second - first >= 1


def test_a_priority_reaches_the_server(plain, lockstep):
    with Relay(plain) as relay, lc.Client(relay.address) as client:
        client.generate("the", max_tokens=1, priority=-(2**63))
        client.score("the", " cat", priority=2)
        lockstep("generate", "the", "--max-tokens=1", "--priority", "-3", "--server", relay.address)
        lockstep("score", "the cat", "--priority=4", "--server", relay.address)
        for wrong in "1.5", "-", "", str(2**63):
            result = lockstep("generate", "the", f"--priority={wrong}", "--server", relay.address)
            assert (result.status, "--priority" in result.err) == (2, True)
    assert [request.priority for request in relay.requests] == [-(2**63), 2, -3, 4]
