"""Two replicas behind HAProxy, with the settings of deploy/haproxy.cfg."""

import contextlib
import json
import urllib.request
from types import SimpleNamespace

import grpc
import pytest

from support.client import Client
from support.command import Command, finish
from support.examples import changed
from support.faults import LONG_REQUEST, WIDE_MODEL, begin
from support.fleet import haproxy
from support.observing import metrics
from support.reply import Token, gather
from support.server import wait_until

pytestmark = pytest.mark.full


@pytest.fixture
def proxy(start_server, tiny, tmp_path):
    """The replicas differ in all that must not matter."""
    model = tiny(WIDE_MODEL)
    replicas = [start_server(model, draft="none"), start_server(model, draft="ngram", tensor_parallel=2)]
    with haproxy(replicas, tmp_path) as started, contextlib.closing(Client(started.grpc_address)) as client:
        yield SimpleNamespace(client=client, replicas=replicas, **vars(started))


def open_requests(replica):
    return metrics(replica.http_url)["open_requests"]


def busy_and_idle(proxy):
    assert sorted(map(open_requests, proxy.replicas)) == [0, 1]
    return sorted(proxy.replicas, key=open_requests, reverse=True)


def test_a_stream_resumes_on_the_other_replica_with_the_same_bits(proxy):
    stream = proxy.client.start(LONG_REQUEST)
    received = [next(stream) for _ in range(3)]
    busy, idle = busy_and_idle(proxy)
    busy.router.kill()
    with pytest.raises(grpc.RpcError):
        received.extend(stream)
    before = [Token(token) for message in received for token in message.tokens]
    assert 0 < len(before) < LONG_REQUEST.stopping.max_tokens
    ids, fingerprint = [token.id for token in before], received[0].fingerprint
    after = proxy.client.run(changed(LONG_REQUEST, resume_token_ids=ids, fingerprint=fingerprint))
    expected = idle.run(LONG_REQUEST).only
    assert before + after.only.tokens == expected.tokens
    assert "".join(message.text for message in received) + after.only.text == expected.text


def test_generate_resumes_through_the_proxy_by_itself(proxy, bin_dir):
    lockstep = Command(bin_dir)
    arguments = ["generate", "Hi", "--seed=3", "--max-tokens=900", "--json", "--server"]
    process = lockstep.start(*arguments, proxy.grpc_address)

    def generated(replica):
        return metrics(replica.http_url)["generated_tokens_total"]

    wait_until(lambda: sum(map(generated, proxy.replicas)) > 5, "the first tokens")
    busy, idle = busy_and_idle(proxy)
    busy.router.kill()
    resumed = finish(process)
    expected = lockstep(*arguments, idle.grpc_address).object
    assert resumed.object["tokens"] == expected["tokens"]
    assert "trying again" in resumed.err
    assert len(expected["tokens"]) < generated(idle) < 2 * len(expected["tokens"])


def test_a_draining_replica_finishes_its_stream_while_the_other_takes_new_calls(proxy):
    stream = begin(proxy.client)
    busy, idle = busy_and_idle(proxy)
    busy.process.terminate()
    wait_until(lambda: proxy.log.read_text().count("is DOWN") == 2, "the proxy to notice")
    assert [len(proxy.client.generate("Hi", 1).only.tokens) for _ in range(4)] == [1] * 4
    body = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(4):
        with opener.open(f"{proxy.http_url}/v1/completions", body, timeout=60) as reply:
            assert json.load(reply)["usage"]["completion_tokens"] == 1
    assert gather(stream) == idle.run(LONG_REQUEST)
    assert busy.process.wait(60) == 0


def test_a_cancel_passes_through(proxy):
    stream = proxy.client.start(LONG_REQUEST)
    next(stream)
    busy, _ = busy_and_idle(proxy)
    stream.cancel()
    wait_until(lambda: open_requests(busy) == 0, "the request to end")
    assert metrics(busy.http_url)['requests_total{outcome="cancelled"}'] == 1
