"""A pause holds new requests without failing them. They get the weights and adapters of its end."""

import grpc
import pytest

from support.admin import (
    load,
    load_adapter,
    pause,
    resume,
    start_load,
    start_pause,
    status_of,
    unload_adapter,
)
from support.api import pb, rpc
from support.examples import changed, endless_request, refused
from support.faults import LONG_REQUEST, begin, kill_workers, wait_until_ready
from support.http_api import exchange
from support.life_cycle import NEW, OLD, REQUEST, assert_same, reply_on, write_versions
from support.observing import metrics, wait_for_metric
from support.reply import gather

Code = grpc.StatusCode


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.fixture
def server(start_server, tiny, root):
    return start_server(tiny(OLD), weights_dir=root)


@pytest.fixture
def calm(serve, tiny, root):
    return lambda model: serve(tiny(model), weights_dir=root, draft="none", no_prefix_cache=True)


def hold(server, *requests):
    waiting = metrics(server.http_url)["waiting_requests"]
    streams = [server.start(request) for request in requests]
    wait_for_metric(server, "waiting_requests", waiting + len(requests))
    return streams


def test_held_requests_get_what_is_loaded_at_resume(server, tiny, calm, tmp_path):
    versions = write_versions(tmp_path, 2)
    expected = reply_on(calm(NEW), versions[1])
    for name in "ab":
        load_adapter(server, name, versions[0])
    for _ in range(2):
        pause(server)
    on_base, on_a, on_b, leaving = hold(
        server,
        REQUEST,
        changed(REQUEST, model="a", fingerprint=expected.fingerprint),
        changed(REQUEST, model="b"),
        REQUEST,
    )
    leaving.cancel()
    load_adapter(server, "a", versions[1])
    unload_adapter(server, "b")
    load(server, tiny(NEW))
    kill_workers(server)
    wait_until_ready(server)
    wait_for_metric(server, "waiting_requests", 3)
    now = metrics(server.http_url)
    assert (now["paused"], now["steps_total"], server.get_model().paused) == (1, 0, True)
    assert exchange(server, "/health")[0] == 200

    for _ in range(2):
        resume(server)
    assert (metrics(server.http_url)["paused"], server.get_model().paused) == (0, False)
    assert_same(gather(on_base), reply_on(calm(NEW), None))
    assert_same(gather(on_a), expected)
    with refused("model", Code.NOT_FOUND):
        list(on_b)


def test_no_key_of_the_old_weights_outlives_an_update_during_a_pause(server, tiny, calm):
    running = begin(server)
    pause(server, "keep")
    (held,) = hold(server, REQUEST)
    update = start_load(server, tiny(NEW))
    wait_for_metric(server, "loading_weights", 1)
    resume(server)
    reply = gather(running)
    assert_same(reply, calm(OLD).run(LONG_REQUEST))
    update.result()
    assert_same(gather(held), calm(NEW).run(REQUEST))
    prompt = list(LONG_REQUEST.prompt.token_ids.ids)
    for request in [endless_request(prompt + reply.branches[0].ids, 4), endless_request(prompt, 4)]:
        assert_same(server.run(request), calm(NEW).run(request))


def test_a_pause_can_wait_for_earlier_requests_or_end_them(server, calm):
    with refused("mode"):
        rpc.AdminServiceStub(server.channel).Pause(pb.PauseRequest(mode=9))
    running = begin(server)
    overtaken = start_pause(server, "wait")
    wait_for_metric(server, "paused", 1)
    resume(server)
    assert overtaken.code() == Code.UNAVAILABLE

    waiting = start_pause(server, "wait")
    wait_for_metric(server, "paused", 1)
    (held,) = hold(server, LONG_REQUEST)
    assert not waiting.done()
    assert_same(gather(running), calm(OLD).run(LONG_REQUEST))
    waiting.result()
    resume(server)
    next(held)

    pause(server)
    (later,) = hold(server, REQUEST)
    pause(server, "abort")
    code, message = status_of(lambda: list(held))
    assert (code, "paused" in message) == (Code.UNAVAILABLE, True)
    resume(server)
    assert_same(gather(later), calm(OLD).run(REQUEST))


def test_a_drain_ends_the_pause(server, calm):
    pause(server)
    (held,) = hold(server, REQUEST)
    server.process.terminate()
    assert_same(gather(held), calm(OLD).run(REQUEST))
    assert server.process.wait(60) == 0
