"""Commands of many requests keep to one fingerprint, and ride out a restart."""

import json
import socket
import subprocess
import threading

import grpc
import pytest

from support.command import Command, finish
from support.mock_http import MockServer
from support.relay import Relay

LINES = "".join(json.dumps({"text": f"Line {i}: " + "the cat " * (1 + i % 7)}) + "\n" for i in range(12))
BENCH = ["bench", "--requests=6", "--streams=2", "--prompt-tokens=8", "--output-tokens=3", "--json"]
VERIFY = ["verify", "--requests=2", "--tokens=4", "--seed=1", "--json"]
CHANGED = "the model changed during the run"


@pytest.fixture
def lockstep(bin_dir):
    return Command(bin_dir)


@pytest.fixture
def score(tmp_path):
    (tmp_path / "data.jsonl").write_text(LINES)
    return ["score", "--file", tmp_path / "data.jsonl", "--streams=3", "--json"]


@pytest.fixture
def commands(score):
    return {"score": score, "verify": VERIFY, "bench": BENCH}


def switching(first, second, after):
    """A Relay whose weights change after so many requests."""

    def alter(request, responses, context):
        if len(relay.requests) >= after:
            relay.upstream = second
        return responses

    relay = Relay(first, alter)
    return relay


def losing(server, *numbers):
    """A Relay that cuts the requests with these numbers after their first message."""
    lock, seen = threading.Lock(), []

    def alter(request, responses, context):
        with lock:
            seen.append(request)
            lost = len(seen) in numbers
        if lost:
            first = next(responses)
            first.ClearField("usage")
            yield first
            context.abort(grpc.StatusCode.UNAVAILABLE, "the workers were restarted")
        yield from responses

    return Relay(server, alter)


@pytest.fixture
def other(serve, tiny):
    return serve(tiny(family="gpt2"))


@pytest.mark.parametrize("name", ["score", "verify", "bench"])
def test_a_run_stops_when_the_weights_change(lockstep, plain, other, commands, name):
    with switching(plain, other, after=4) as relay:
        result = lockstep(*commands[name], "--server", relay.address)
    assert result.status == 1
    assert CHANGED in result.err
    assert other.get_model().fingerprint not in result.out
    assert "perplexity" not in result.err
    assert "tokens_per_second" not in result.out


def test_a_conversation_keeps_to_one_model_until_it_is_cleared(lockstep, plain, other):
    with (
        Relay(plain) as relay,
        lockstep.on_terminal("chat", "--max-tokens=2", "--server", relay.address) as terminal,
    ):
        for keys in "one\n", "/clear\n":
            terminal.answer("\n> ", keys)
        relay.upstream = other
        terminal.answer("\n> ", "two\n")
        terminal.answer("\n> ", "")
        relay.upstream = plain
        terminal.type("three\n")
        assert CHANGED in terminal.finish(status=1)
    assert [request.fingerprint for request in relay.requests] == ["", "", other.get_model().fingerprint]


def test_score_sends_lost_requests_again_and_counts_each_once(lockstep, plain, score):
    expected = lockstep(*score, "--server", plain.grpc_address)
    with losing(plain, 1, 5, 6, 7, 8, 16) as relay:
        result = lockstep(*score, "--server", relay.address)
    assert result.objects == expected.objects
    assert result.err.endswith(expected.err)
    assert len(relay.requests) == 12 + 6


def test_verify_sends_lost_requests_again(lockstep, plain):
    def summary(result):
        return [(row["run"], row["tokens"], row["numbers"], "difference" in row) for row in result.objects]

    with losing(plain, 2, 4, 7, 19) as relay:
        result = lockstep(*VERIFY, "--server", relay.address)
    assert summary(result) == summary(lockstep(*VERIFY, "--server", plain.grpc_address))


def test_bench_measures_again_but_not_for_ever(lockstep, plain):
    with losing(plain, 1, 5) as relay:
        result = lockstep(*BENCH, "--server", relay.address)
    assert result.object["output_tokens"] == 18
    assert result.err.count("measuring again from the start") == 1
    with losing(plain, *range(2, 11, 2)) as relay:
        result = lockstep(*BENCH, "--streams=1", "--server", relay.address)
    assert (result.status, result.out) == (3, "")


@pytest.mark.parametrize("name", ["score", "verify", "bench"])
def test_a_run_gives_up_when_told_to(lockstep, plain, commands, name):
    with losing(plain, *range(2, 1000)) as relay:
        result = lockstep(
            *commands[name], "--server", relay.address, "--resume-seconds", int(name == "score")
        )
    assert result.status == 3
    assert "perplexity" not in result.err


def test_runs_that_begin_while_the_workers_restart_wait(
    lockstep, start_server, tiny, faults, commands, score
):
    server = start_server(tiny(), draft="none", no_prefix_cache=True, **faults.flags)
    expected = lockstep(*score, "--server", server.grpc_address).objects
    faults.stop_at("start")
    server.workers[0].kill()
    faults.wait_at("start")
    runs = [lockstep.start(*each, "--server", server.grpc_address) for each in commands.values()]
    runs.append(lockstep.start(*BENCH, "--url", server.http_url))
    for run in runs:
        assert b"trying again" in run.stderr.readline()
    faults.go_on("start")
    results = [finish(run).objects for run in runs]
    assert results[0] == expected


def test_score_outlasts_the_whole_server(lockstep, start_server, plain, tiny, tmp_path):
    (tmp_path / "long.jsonl").write_text(LINES * 40)
    score = ["score", "--file", tmp_path / "long.jsonl", "--json", "--server"]
    flags = {"draft": "none", "no_prefix_cache": True}
    server = start_server(tiny(), **flags)
    with lockstep.start(*score, server.grpc_address, bufsize=0) as run:
        first = run.stdout.readline()  # The rest fills the pipe, and so holds the run up.
        server.router.kill()
        server.stop()
        start_server(tiny(), grpc_listen=server.grpc_address, wait=False, **flags)
        result = finish(run)
    assert [json.loads(first), *result.objects] == lockstep(*score, plain.grpc_address).objects


def test_a_run_may_begin_just_before_its_server_listens(lockstep, plain, score):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    run = lockstep.start(*score, "--server", address)
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(0.3)
    with Relay(plain, address=address):
        assert len(finish(run).objects) == 12


class ChangingServer(MockServer):
    """An OpenAI-compatible server. Each request takes the next status and fingerprint, until the last."""

    def __init__(self, *script):
        super().__init__()
        self.script = list(script)

    def answer(self, exchange):
        exchange.rfile.read(int(exchange.headers["Content-Length"]))
        status, fingerprint = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        chunk = {
            "choices": [{"text": "x"}],
            "usage": {"completion_tokens": 3},
            "system_fingerprint": fingerprint,
        }
        exchange.begin_reply(status)
        exchange.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


def test_bench_over_http_does_the_same(lockstep):
    arguments = [*BENCH, "--streams=1", "--model=m", "--url"]
    with ChangingServer((503, ""), (200, "a"), (200, "a"), (502, ""), (200, "a")) as server:
        assert lockstep(*arguments, server.url).object["output_tokens"] == 18
    with ChangingServer((200, "a"), (200, "a"), (200, "b")) as server:
        result = lockstep(*arguments, server.url)
    assert (result.status, result.out) == (1, "")
    assert CHANGED in result.err
