"""While a rank waits for a step's masks, it does all that it does between steps."""

import contextlib
import time

import pytest

from support.admin import start_load
from support.client import Client, generate_request
from support.observing import metrics, wait_for_metric
from support.reply import gather
from support.server import wait_until
from support.tiny_tokenizer import prompt_ids

FROZEN_SECONDS = 2
DRAFTING = {"draft": "self", "draft_tokens": 3}
REQUEST = generate_request(prompt_ids(20), 12, seed=1, logprobs={}, constraint={"regex": "[a-m ]{200}"})


@pytest.fixture
def expected(plain):
    return plain.run(REQUEST)


def start_held_before_drafting(client, faults, request=REQUEST):
    faults.stop_at("draft")
    stream = client.start(request)
    faults.wait_at("draft")
    return stream


def test_late_masks_do_not_make_a_rank_frozen(start_server, tiny, faults, expected):
    server = start_server(
        tiny(), tensor_parallel=2, frozen_seconds=FROZEN_SECONDS, **DRAFTING, **faults.flags
    )
    workers, router = server.workers, server.router
    stream = start_held_before_drafting(server, faults)
    router.suspend()
    faults.go_on("draft")
    time.sleep(1.5 * FROZEN_SECONDS)
    router.resume()
    assert gather(stream) == expected
    assert server.workers == workers


def test_new_weights_are_read_meanwhile(start_server, tiny, faults, expected):
    folder = tiny(seed=1)
    server = start_server(tiny(), weights_dir=folder, **DRAFTING, **faults.flags)
    stream = start_held_before_drafting(server, faults)
    steps = metrics(server.http_url)["steps_total"]
    faults.stop_at("stage")
    call = start_load(server, folder)
    wait_for_metric(server, "loading_weights", 1)
    time.sleep(0.3)  # The router checks the folder before it sends the order, and nothing shows when it has.
    faults.go_on("draft")
    faults.wait_at("stage")
    assert metrics(server.http_url)["steps_total"] == steps
    faults.go_on("stage")
    assert gather(stream) == expected
    assert call.result().fingerprint != expected.fingerprint
    assert server.run(REQUEST) != expected


def hold_the_next_step(faults):
    for here, there in ("draft", "step"), ("step", "draft"):
        faults.stop_at(there)
        faults.go_on(here)
        faults.wait_at(there)


def test_a_switch_waits_for_the_step_of_a_request_that_has_gone(start_server, serve, tiny, faults):
    folder = tiny(seed=1)
    server = start_server(tiny(), weights_dir=folder, **DRAFTING, **faults.flags)
    long = generate_request(prompt_ids(20), 200, seed=1, constraint={"regex": "[a-m ]{2000}"})
    workers, stream = server.workers, start_held_before_drafting(server, faults, long)
    call = start_load(server, folder)
    for _ in range(8):  # Nothing shows that the weights have been read. If not, the test proves less.
        time.sleep(0.05)
        hold_the_next_step(faults)
    stream.cancel()
    wait_for_metric(server, "open_requests", 0)
    assert metrics(server.http_url)["weight_loads_total"] == 0
    faults.go_on("draft")
    call.result()
    assert server.run(REQUEST) == serve(folder, draft="none").run(REQUEST)
    assert server.workers == workers


def test_a_lost_router_is_noticed(start_server, tiny, faults, tmp_path_factory):
    flags = {"wait": False, "link_dir": tmp_path_factory.mktemp("l") / "k", **DRAFTING, **faults.flags}
    router, workers = (start_server(tiny(), part=part, **flags) for part in ("router", "workers"))
    with contextlib.closing(Client(router.wait_for_banner()["gRPC"])) as client:
        (rank,), stream = workers.workers, start_held_before_drafting(client, faults)
        process = router.router
        process.suspend()
        faults.go_on("draft")
        process.kill()
        wait_until(lambda: rank not in workers.workers, "the rank to end itself")
        stream.cancel()
    assert "frozen" not in workers.log
    assert "error" not in workers.log
