"""A worker that dies or freezes fails readiness, and costs no stream a bit."""

import contextlib
import http
import time

import grpc
import pytest

from support.client import Client
from support.examples import endless_request
from support.faults import (
    LONG_REQUEST,
    NOT_SERVING,
    POISON_SEED,
    SERVING,
    WIDE_MODEL,
    begin,
    freeze_thread,
    watch_health,
)
from support.http_api import exchange
from support.observing import metrics, wait_for_metric
from support.reply import gather
from support.server import wait_until, wait_until_idle
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

FROZEN_SECONDS = 2


@pytest.fixture
def expected(serve, tiny):
    return serve(tiny(WIDE_MODEL), draft="none").run(LONG_REQUEST)


@pytest.mark.parametrize(("ranks", "victim"), [(1, 0), pytest.param(2, 0, marks=pytest.mark.full), (2, 1)])
def test_rank_dies_within_a_step(start_server, tiny, faults, expected, ranks, victim):
    server = start_server(tiny(WIDE_MODEL), tensor_parallel=ranks, **faults.flags)
    statuses, streams = watch_health(server), [begin(server), begin(server)]
    wait_until_idle(server)
    faults.stop_at("start")
    faults.crash_at("step", victim)
    short = server.start(endless_request(prompt_ids(20), 1, logprobs={"row": True}))
    assert next(statuses) == NOT_SERVING
    assert exchange(server, "/health")[0] == http.HTTPStatus.SERVICE_UNAVAILABLE
    faults.wait_at("start")
    faults.go_on("start")
    assert next(statuses) == SERVING
    assert [gather(stream) for stream in streams] == [expected, expected]
    assert gather(short).only.tokens == expected.only.tokens[:1]
    assert metrics(server.http_url)["worker_restarts_total"] == 1


def test_ranks_that_read_different_files_start_again(start_server, serve, tiny, faults, tmp_path):
    faults.stop_at("start", 1)
    server = start_server(TinyModel().write(tmp_path), wait=False, tensor_parallel=2, **faults.flags)
    faults.wait_at("start", 1)
    wait_until(
        lambda: any(
            file.path.endswith(".safetensors") for each in server.workers for file in each.open_files()
        ),
        "rank 0 to open the weights",
    )
    TinyModel(seed=1).write(tmp_path)
    faults.go_on("start", 1)
    assert serve(tiny(seed=1), draft="none").get_model().fingerprint in server.wait_for_banner()["model"]
    assert "changed while the ranks read them" in server.log


FREEZES = {
    "process": lambda worker, faults, rank: worker.suspend(),
    "step": lambda worker, faults, rank: faults.stop_at("step", rank),
    "idle thread": lambda worker, faults, rank: freeze_thread(worker, "lockstep-worker"),
    "connection": lambda worker, faults, rank: freeze_thread(worker, "ZMQbg/IO"),
}


@pytest.mark.parametrize(
    ("how", "ranks", "frozen_seconds"),
    [
        ("step", 2, FROZEN_SECONDS),
        ("idle thread", 1, FROZEN_SECONDS),
        *(pytest.param(how, ranks, None, marks=pytest.mark.full) for how in FREEZES for ranks in (1, 2)),
    ],
)
def test_frozen_rank_is_replaced(start_server, tiny, faults, expected, how, ranks, frozen_seconds):
    server = start_server(
        tiny(WIDE_MODEL), tensor_parallel=ranks, frozen_seconds=frozen_seconds, **faults.flags
    )
    statuses, old, stream = watch_health(server), server.workers, begin(server)
    wait_until_idle(server)
    faults.stop_at("start")
    FREEZES[how](old[-1], faults, ranks - 1)
    frozen_at = time.monotonic()
    short = server.start(endless_request(prompt_ids(20), 1, logprobs={"row": True}))

    assert next(statuses) == NOT_SERVING
    assert time.monotonic() - frozen_at < 15
    faults.wait_at("start")
    faults.go_on("start")
    assert next(statuses) == SERVING
    assert gather(stream) == expected
    assert gather(short).only.tokens == expected.only.tokens[:1]
    assert not set(old) & set(server.workers)
    assert ("given this group up" if how == "connection" else "frozen") in server.log


def test_router_notices_a_frozen_rank_that_nobody_ends(start_server, tiny, expected, tmp_path_factory):
    """As in a pod whose container of workers is frozen whole."""
    flags = {"wait": False, "link_dir": tmp_path_factory.mktemp("l") / "k", "frozen_seconds": FROZEN_SECONDS}
    router, workers = (start_server(tiny(WIDE_MODEL), part=part, **flags) for part in ("router", "workers"))
    with contextlib.closing(Client(router.wait_for_banner()["gRPC"])) as client:
        statuses, stream, (rank,) = watch_health(client), begin(client), workers.workers
        frozen = [rank.parent(), rank]
        for process in frozen:
            process.suspend()
        assert next(statuses) == NOT_SERVING
        assert "worker 0 is frozen" in router.log
        rank.resume()  # It has been given up, and must know that.
        wait_until(lambda: not workers.workers, "the rank to end itself")
        frozen[0].resume()
        assert gather(stream) == expected
    router.stop()  # The workers wait for that.


def test_a_step_longer_than_the_limit_is_not_taken_for_a_frozen_rank(start_server, tiny):
    """Nearly all of the step is one call of the attention kernel."""
    model = TinyModel(layers=1, heads=32, kv_heads=1, head_size=64, context=1 << 16)
    flags = {"max_batch_tokens": model.context, "kv_cache_tokens": model.context, "max_sequences": 1}
    server = start_server(
        tiny(model), draft="none", no_prefix_cache=True, frozen_seconds=FROZEN_SECONDS, **flags
    )
    workers, length, seconds = server.workers, 2048, 0
    while seconds < 1.5 * FROZEN_SECONDS:
        steps, started = metrics(server.http_url)["steps_total"], time.monotonic()
        assert len(server.run(endless_request(prompt_ids(length), 1)).only.tokens) == 1
        seconds = time.monotonic() - started
        assert metrics(server.http_url)["steps_total"] == steps + 1
        length = int(length * max(1.2, (1.8 * FROZEN_SECONDS / seconds) ** 0.5))
    assert server.workers == workers


def test_request_that_keeps_crashing_workers_fails_alone(start_server, tiny, faults, expected):
    server = start_server(tiny(WIDE_MODEL), tensor_parallel=2, **faults.flags)
    neighbour = begin(server)
    faults.stop_at("step")  # So that they all meet in the next step.
    others = [server.start(endless_request(prompt_ids(20), 100, logprobs={"row": True})) for _ in range(2)]
    poisoned = server.start(endless_request(prompt_ids(20), 8, seed=POISON_SEED))
    wait_for_metric(server, "open_requests", 4)
    faults.wait_at("step")
    faults.go_on("step")
    with pytest.raises(grpc.RpcError) as failure:
        list(poisoned)
    assert failure.value.code() == grpc.StatusCode.INTERNAL
    assert [gather(stream).only.tokens for stream in others] == [expected.only.tokens[:100]] * 2
    assert gather(neighbour) == expected
    assert metrics(server.http_url)["worker_restarts_total"] == 3
