"""Whatever one caller sends, another's request is taken, and starts within a few steps."""

import contextlib
import json
from pathlib import Path

import pytest

from support.adapters import write_adapter
from support.admin import load_adapter
from support.callers import COMPLETIONS, HEADER, Caller, named, used, wait_for_open, with_key
from support.client import score_request
from support.examples import changed, endless_request
from support.faults import steps_held
from support.http_api import connect
from support.observing import metrics, wait_for_metric
from support.reply import gather
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids
from support.uploads import HttpUpload

MIB = 1 << 20
MOST_STEPS = 8
MODEL = TinyModel(layers=1, context=4096)
SHORT = endless_request(prompt_ids(20, "short"), 4)
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text("first-key\nsecond-key\n")
    return tmp_path / "keys"


class Stepper:
    """Lets the worker take one step at a time. Between them it waits with the next plan in its hands."""

    def __init__(self, faults):
        self.faults = faults
        faults.stop_at("step")

    def step(self):
        """Returns when the next has been planned."""
        self.faults.wait_at("step")
        (Path(self.faults.flags["env"]["FAULTS"]) / "step-0.wait").touch()
        self.faults.go_on("step")
        self.faults.wait_at("step")


# Each starts a flood, and returns how many requests it has opened.


def two_batches(caller, stack, **fields):
    for seed in range(2):
        prompts = [prompt_ids(8, f"{seed} {index}") for index in range(2048)]
        stack.enter_context(caller.send(prompt=prompts, **ENDLESS, **fields))
    return 4096


def urgent_batches(caller, stack):
    return two_batches(caller, stack, priority=-1000)


def start_all(caller, stack, requests):
    for request in requests:
        stack.callback(caller.start(request).cancel)
    return len(requests)


def single_requests(caller, stack):
    return start_all(caller, stack, [endless_request(prompt_ids(8, seed), None) for seed in range(600)])


def many_choices(caller, stack):
    return start_all(caller, stack, [endless_request(prompt_ids(8, seed), None, n=128) for seed in range(8)])


def long_prompts(caller, stack):
    return start_all(caller, stack, [endless_request(prompt_ids(4000, seed), None) for seed in range(16)])


def scored_items(caller, stack):
    items = [prompt_ids(100, seed) for seed in range(1000)]
    return start_all(caller, stack, [score_request(prompt_ids(8, seed), *items) for seed in range(2)])


def assert_starts_within_8_steps(server, faults, stack, flood, short):
    first, second = with_key(server, "first-key"), with_key(server, "second-key")
    stepper = Stepper(faults)
    wait_for_open(server, "key-line-1", flood(first, stack))
    for _ in range(12):  # It has taken all the slots and blocks that it can.
        stepper.step()

    before = metrics(server.http_url)["steps_total"]
    stream = second.start(short)
    wait_for_open(server, "key-line-2", 1)
    for _ in range(MOST_STEPS):
        stepper.step()
    wait_for_metric(server, "steps_total", before + MOST_STEPS)
    wait_until(lambda: used(server, "completion_tokens_total", "key-line-2") > 0, "its first token", 10)

    stack.close()
    faults.go_on("step")
    assert gather(stream) == first.run(short)


@pytest.mark.parametrize(
    ("flood", "flags"),
    [
        (two_batches, {}),
        (urgent_batches, {}),
        (single_requests, {}),
        (single_requests, {"kv_cache_tokens": 4096}),
        (many_choices, {}),
        (long_prompts, {}),
        (scored_items, {}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or ("small cache" if value else "default"),
)
def test_short_request_starts_within_8_steps(start_server, tiny, faults, keys, stack, flood, flags):
    server = start_server(tiny(MODEL), api_key_file=keys, **faults.flags, **flags)
    assert_starts_within_8_steps(server, faults, stack, flood, SHORT)


def test_short_request_on_an_adapter_starts_beside_a_flood_on_adapters(
    start_server, tiny, faults, keys, stack, tmp_path
):
    names = [f"adapter-{seed}" for seed in range(4)]

    def on_adapters(caller, stack):
        requests = [endless_request(prompt_ids(8, seed), None, model=names[seed % 3]) for seed in range(600)]
        return start_all(caller, stack, requests)

    (admin := tmp_path / "admin").write_text("admin-key\n")
    flags = {"api_key_file": keys, "admin_key_file": admin, "weights_dir": tmp_path}
    server = start_server(tiny(MODEL), **flags, **faults.flags)
    for seed, name in enumerate(names):
        folder = write_adapter(tmp_path / name, MODEL, seed=seed)
        load_adapter(server, name, folder, metadata=[("authorization", "Bearer admin-key")])
    assert_starts_within_8_steps(server, faults, stack, on_adapters, changed(SHORT, model=names[3]))


def test_floods_that_have_filled_the_queue_leave_room_for_another_caller(start_server, tiny, stack):
    server = start_server(tiny(MODEL), caller_header=HEADER)
    batch = ENDLESS | {"prompt": [[5]] * 2048}
    with steps_held(server):
        for name, batches in {"first": 2, "second": 1, "third": 1}.items():
            for _ in range(batches):
                stack.enter_context(named(server, name).send(**batch))
            wait_for_open(server, name, 2048 * batches)
            assert named(server, name).status(**batch) == 503
        assert named(server, "first").status() == 503
        stream = named(server, "fourth").start(SHORT)
        wait_for_open(server, "fourth", 1)
        stack.close()
    assert len(gather(stream).only.tokens) == 4


def test_calls_past_one_completion_queue_get_the_same_bits_and_let_the_server_stop(start_server, tiny):
    server = start_server(tiny(MODEL), caller_header=HEADER)
    callers = [named(server, f"caller-{number}") for number in range(26)]
    with steps_held(server):
        streams = [caller.start(SHORT) for caller in callers for _ in range(100)]
        wait_for_metric(server, "open_requests", len(streams))
    alone = server.run(SHORT).only.tokens
    assert all(gather(stream).only.tokens == alone for stream in streams)
    assert server.stop() == 0


def test_flood_that_has_taken_the_memory_leaves_room_for_another_caller(start_server, tiny, stack):
    server = start_server(tiny(MODEL), caller_header=HEADER, max_open_mib=64)
    wide = endless_request("x", 4000, logprobs={"row": True})
    first = named(server, "first")

    def refusals():
        return used(server, "refused_requests_total", "first")

    with steps_held(server):
        count = start_all(first, stack, [wide] * 100)
        wait_until(lambda: used(server, "open_requests", "first") + refusals() == count, "all of them")
        assert 0 < refusals() < count
        taken = metrics(server.http_url)["memory_budget_used_bytes"]
        assert 64 * MIB - taken < taken / (count - refusals())
        start_all(named(server, "second"), stack, [wide])
        wait_for_open(server, "second", 1)
        stack.close()
    wait_for_metric(server, "memory_budget_used_bytes", 0)


def is_all_read(upload):
    """Whether the kernel holds nothing at either end of its connection."""
    port = f":{upload.socket.getsockname()[1]:04X}"
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return all(row[4] == "00000000:00000000" for row in rows if port in row[1] + row[2])


def test_large_requests_that_are_arriving_leave_room_for_a_long_prompt(start_server, tiny, stack):
    server = start_server(tiny(MODEL), caller_header=HEADER, max_arriving_mib=80)
    for _ in range(2):
        upload = stack.enter_context(HttpUpload(server))
        upload.begin({HEADER: "first", "Content-Length": 41 * MIB})
        upload.send(b" " * 40 * MIB)
        wait_until(lambda upload=upload: is_all_read(upload), "the server to read it")
    second = named(server, "second")
    assert second.status(user="x" * 3 * MIB) == 503
    assert second.status(user="x" * MIB) == 200


def test_refused_requests_do_not_keep_the_last_connections(start_server, tiny, tmp_path, stack):
    (tmp_path / "callers").write_text(json.dumps({"callers": {"first": {"requests_per_minute": 1}}}))
    server = start_server(
        tiny(MODEL), caller_header=HEADER, callers_file=tmp_path / "callers", max_connections=8
    )
    first = named(server, "first")
    assert first.status(prompt=["x"] * 100) == 200
    for _ in range(16):
        with stack.enter_context(first.send(prompt="x")).getresponse() as response:
            assert (response.status, json.load(response)["error"]["type"]) == (429, "rate_limit_error")
    assert named(server, "second").status() == 200


def test_a_pool_that_a_flood_has_grown_does_not_keep_the_last_connections(start_server, tiny, stack):
    server = start_server(tiny(MODEL), max_connections=8)
    pool = [stack.enter_context(contextlib.closing(connect(server))) for _ in range(8)]
    for connection in pool:
        connection.request("POST", COMPLETIONS, json.dumps({"prompt": [5], "max_tokens": 1}))
        with connection.getresponse() as response:
            assert (response.status, len(json.load(response)["choices"])) == (200, 1)
    assert sum(connection.sock is not None for connection in pool) == 6
    assert Caller(server, {}).status() == 200


def test_each_caller_may_run_a_few_requests_on_a_full_port(start_server, tiny, tmp_path, stack):
    (tmp_path / "keys").write_text("".join(f"key-{number}\n" for number in range(1, 10)))
    server = start_server(tiny(MODEL), api_key_file=tmp_path / "keys", max_connections=1)
    stack.enter_context(HttpUpload(server))
    *others, last = [with_key(server, f"key-{number}") for number in range(1, 10)]
    taken = []
    assert with_key(server, "no-key").status() == 503
    with steps_held(server):
        for line, caller in enumerate(others, 1):
            taken += [stack.enter_context(caller.send(prompt=[5], max_tokens=1)) for _ in range(4)]
            wait_for_open(server, f"key-line-{line}", 4)
            assert caller.status() == 503
        assert last.status() == 503
    for connection in taken:
        with connection.getresponse() as response:
            assert (response.status, len(json.load(response)["choices"])) == (200, 1)
    assert last.status() == 200
