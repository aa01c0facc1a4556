"""After LoadWeights, a server gives the bits and the fingerprint of one that was started on the folder."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import numpy as np
import pytest

from support.admin import load, start_load, status_of
from support.examples import changed, draft_counts, endless_request, mixed_requests, refused
from support.faults import LONG_REQUEST, NOT_SERVING, SERVING, WIDE_MODEL, begin, watch_health
from support.files import drop_a_merge, edit_json, read_tensors, write_tensors
from support.http_api import connect, exchange, post
from support.marks import full
from support.observing import metrics, wait_for_metric
from support.reply import gather
from support.server import wait_until, wait_until_idle
from support.tiny_head import TinyHead
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID, prompt_ids

OLD, NEW = WIDE_MODEL, replace(WIDE_MODEL, seed=1)
REQUEST = endless_request(prompt_ids(40), 6)
Code = grpc.StatusCode


def start_held_load(server, folder, **fields):
    """Starts a load that something holds up, and waits until new requests wait for it."""
    call = start_load(server, folder, **fields)
    wait_for_metric(server, "loading_weights", 1)
    return call


def assert_same(reply, expected):
    assert (reply, reply.fingerprint) == (expected, expected.fingerprint)


def assert_serves(server, fresh):
    assert_same(server.run(REQUEST), fresh.run(REQUEST))
    assert server.get_model().fingerprint == fresh.get_model().fingerprint


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.fixture
def start(start_server, root):
    return lambda model, **flags: start_server(model, **({"weights_dir": root} | flags))


@pytest.fixture
def old(serve, tiny):
    return serve(tiny(OLD), draft="none")


@pytest.fixture
def new(serve, tiny):
    return serve(tiny(NEW), draft="none")


# ---- The bits


@pytest.mark.parametrize(
    ("model", "ranks", "draft"),
    [
        (TinyModel(), 1, "self"),
        (TinyModel("qwen2.5", dtype="float16"), 2, "self"),
        full(TinyModel("gpt2", dtype="float32"), 2, "model"),
        (TinyModel("qwen3"), 1, "eagle"),
    ],
    ids=["llama", "qwen2.5", "gpt2", "qwen3"],
)
def test_bits_and_drafts_are_those_of_a_fresh_server(
    start, start_server, tiny, tmp_path, model, ranks, draft
):
    successor = replace(model, seed=1, shards=3)
    flags = {"draft": draft, "draft_tokens": 3}
    if draft == "model":
        flags["draft"] = tiny(successor.draft())
    if draft == "eagle":  # With a low-bit copy of the model's own head.
        flags |= {"draft": TinyHead().write(tmp_path), "draft_low_bit": True}
    server = start(tiny(model), tensor_parallel=ranks, **flags)
    fresh = start_server(tiny(successor), **flags)
    requests = mixed_requests()
    before = server.run_together(requests)

    assert load(server, tiny(successor)) == fresh.get_model().fingerprint != before[0].fingerprint
    assert metrics(server.http_url)["kv_cached_blocks"] == 0
    for request in requests:
        reply, expected = server.run(request), fresh.run(request)
        assert_same(reply, expected)
        assert reply.usage.cached_prompt_tokens == 0
        assert draft_counts([reply]) == draft_counts([expected])

    assert load(server, tiny(model)) == before[0].fingerprint
    assert server.run_together(requests) == before
    assert metrics(server.http_url)["weight_loads_total"] == 2


def test_http_route_and_a_folder_of_weights_alone(start, tiny, new, tmp_path):
    NEW.write(tmp_path / "step-1")
    for path in (tmp_path / "step-1").glob("tokenizer*"):
        path.unlink()
    server = start(tiny(OLD), weights_dir=tmp_path)
    fingerprint = new.get_model().fingerprint
    assert post(server, "/admin/weights", folder="step-1", drain_seconds=5) == {
        "system_fingerprint": fingerprint,
        "rounded_values": 0,
    }
    assert exchange(server, "/v1/models")[1]["data"][0]["system_fingerprint"] == fingerprint
    body = {"prompt": "Hi", "seed": 1, "logprobs": 2}
    reply = post(server, "/v1/completions", **body)
    assert reply["choices"] == post(new, "/v1/completions", **body)["choices"]
    assert reply["system_fingerprint"] == fingerprint
    for body, status, param in [
        ({}, 400, "folder"),
        ({"folder": "step-2"}, 404, "folder"),
        ({"folder": "step-1", "drain_seconds": -1}, 400, "drain_seconds"),
        ({"folder": "step-1", "force": True}, 400, "force"),
    ]:
        answer = exchange(server, "/admin/weights", body)
        assert (answer[0], answer[1]["error"]["param"]) == (status, param)


# ---- Who gets which weights


@pytest.mark.parametrize("ranks", [full(1), 2])
def test_running_streams_finish_on_the_old_weights_and_new_calls_wait(start, tiny, old, new, ranks):
    server = start(tiny(OLD), tensor_parallel=ranks)
    statuses, running = watch_health(server), begin(server)
    call = start_held_load(server, tiny(NEW))
    waiting, leaving = server.start(REQUEST), server.start(REQUEST)
    for_old = server.start(changed(REQUEST, fingerprint=old.get_model().fingerprint))
    for_new = server.start(changed(REQUEST, fingerprint=new.get_model().fingerprint))
    with ThreadPoolExecutor() as threads:
        batch = threads.submit(post, server, "/v1/completions", prompt=["a", "b"], seed=1, logprobs=1)
        wait_for_metric(server, "open_requests", 7)
        leaving.cancel()
        wait_for_metric(server, 'requests_total{outcome="cancelled"}', 1)
        assert status_of(lambda: load(server, tiny(OLD))) == (
            Code.UNAVAILABLE,
            "another call is loading weights",
        )
        wait_until_idle(server)
        assert not any(each.done() for each in (call, waiting, for_old, for_new, batch))
        assert server.get_model().fingerprint == old.get_model().fingerprint

        assert_same(gather(running), old.run(LONG_REQUEST))
    assert call.result().fingerprint == batch.result()["system_fingerprint"] == new.get_model().fingerprint
    assert (
        batch.result()["choices"]
        == post(new, "/v1/completions", prompt=["a", "b"], seed=1, logprobs=1)["choices"]
    )
    for stream in waiting, for_new:
        assert_same(gather(stream), new.run(REQUEST))
    with refused("fingerprint", Code.FAILED_PRECONDITION):
        list(for_old)
    server.process.terminate()
    assert next(statuses) == NOT_SERVING  # Its first change.
    assert server.process.wait(60) == 0


def test_no_reply_mixes_weights_under_load(start, serve, tiny):
    folders = [tiny(), tiny(seed=1)]
    body = {"prompt": [prompt_ids(20, seed) for seed in range(24)], "seed": 1, "logprobs": 1, "max_tokens": 3}
    fresh = [post(serve(folder, draft="none"), "/v1/completions", **body) for folder in folders]
    expected = {reply["system_fingerprint"]: reply["choices"] for reply in fresh}
    server = start(folders[0], plan_ahead="always")

    def ask(_):
        reply = post(server, "/v1/completions", **body)
        assert reply["choices"] == expected[reply["system_fingerprint"]]
        return reply["system_fingerprint"]

    with ThreadPoolExecutor(4) as threads:
        replies = [threads.submit(ask, number) for number in range(120)]
        while not replies[-1].done():
            for folder in folders:
                load(server, folder)
    assert {reply.result() for reply in replies} == set(expected)


@pytest.mark.parametrize(("flags", "fields"), [full({"drain_seconds": 1}, {}), ({}, {"drain_seconds": 0})])
def test_a_client_that_does_not_read_is_cut_off(start, tiny, old, new, flags, fields):
    server = start(tiny(OLD), **flags)
    stalled = begin(server)
    assert load(server, tiny(NEW), **fields) == new.get_model().fingerprint
    received = []
    code, message = status_of(lambda: [received.extend(each.tokens) for each in stalled])
    assert (code, "the weights were replaced" in message) == (Code.UNAVAILABLE, True)
    assert received == [token for each in old.start(LONG_REQUEST) for token in each.tokens][: len(received)]
    assert_serves(server, new)


def test_a_cancelled_call_lets_the_waiting_run_on_the_old_weights(start, tiny, faults, old, new):
    server = start(tiny(OLD), **faults.flags)
    running = begin(server)
    faults.stop_at("read")
    call = start_held_load(server, tiny(NEW))
    waiting = server.start(REQUEST)
    faults.wait_at("read")
    assert_same(gather(running), old.run(LONG_REQUEST))  # A slow disk holds up no step.
    call.cancel()
    assert_same(gather(waiting), old.run(REQUEST))
    running = begin(server)
    retry = start_held_load(server, tiny(NEW))
    assert_same(
        gather(running), old.run(LONG_REQUEST)
    )  # Nor does a retry, which waits for the first reading.
    faults.go_on("read")
    retry.result()
    assert_serves(server, new)


def test_a_drain_finishes_the_call_and_those_that_wait_for_it(start, tiny, new):
    server = start(tiny(OLD))
    statuses, running = watch_health(server), begin(server)
    call, waiting = start_held_load(server, tiny(NEW)), server.start(REQUEST)
    wait_for_metric(server, "open_requests", 2)
    server.process.terminate()
    assert next(statuses) == NOT_SERVING
    assert status_of(lambda: load(server, tiny(OLD)))[0] == Code.UNAVAILABLE  # That port has closed.
    status, reply = exchange(server, "/admin/weights", {"folder": str(tiny(OLD))})
    assert (status, reply["error"]["message"]) == (503, "the server is shutting down")
    gather(running)
    assert call.result().fingerprint == new.get_model().fingerprint
    assert_same(gather(waiting), new.run(REQUEST))
    assert server.process.wait(60) == 0


# ---- Bad folders


def edit_tensor(name, edit):
    def spoil(folder):
        tensors = read_tensors(folder)
        write_tensors(folder, tensors | {name: edit(tensors[name])})

    return spoil


def with_last(value):
    """Only the last rank reads this number."""

    def edit(tensor):
        tensor.flat[-1] = value
        return tensor

    return edit


def drop_a_tensor(folder):
    write_tensors(folder, {name: each for name, each in read_tensors(folder).items() if name != DOWN})


DOWN = "model.layers.1.mlp.down_proj.weight"
SPOILERS = {
    "config.json": lambda folder: (folder / "config.json").write_text("{"),
    "model.safetensors: missing": lambda folder: (folder / "model.safetensors").unlink(),
    "truncated": lambda folder: os.truncate(folder / "model.safetensors", 100_000),
    f"{DOWN}: missing": drop_a_tensor,
    "its shape is [32, 128]": edit_tensor(DOWN, lambda tensor: tensor[:32]),
    f"{DOWN}: holds 3.4e+38, which is too large for BF16": edit_tensor(
        DOWN, lambda tensor: with_last(3.4e38)(tensor.astype(np.float32))
    ),
    f"{DOWN}: holds NaN or infinity": edit_tensor(DOWN, with_last(np.nan)),
    "model.norm.weight: holds NaN or infinity": edit_tensor("model.norm.weight", with_last(-np.inf)),
    "num_hidden_layers: 3, but the served model has 2": TinyModel(layers=3).write,
    "rms_norm_eps: 1e-06, but the served model has 1e-05": lambda folder: edit_json(
        folder / "config.json", rms_norm_eps=1e-6
    ),
    "max_position_embeddings: 512, but the served model has 1024": TinyModel(context=512).write,
    "mamba": lambda folder: edit_json(folder / "config.json", model_type="mamba"),
    "tie_word_embeddings: true, but the served model has false": TinyModel(tied=True).write,
    f"eos_token_id: [{EOS_ID}, 9], but the served model has {EOS_ID};": lambda folder: edit_json(
        folder / "generation_config.json", eos_token_id=[EOS_ID, 9]
    ),
    "its tokenizer differs": drop_a_merge,
    "its chat template": lambda folder: edit_json(folder / "tokenizer_config.json", chat_template="{{ 1 }}"),
}


@pytest.mark.parametrize("ranks", [full(1), 2])
def test_a_bad_folder_leaves_the_old_weights_and_their_cache(start, tiny, plain, tmp_path, ranks):
    server = start(tiny(), tensor_parallel=ranks)
    workers = server.workers
    server.run(REQUEST)
    for number, (cause, spoil) in enumerate(SPOILERS.items()):
        folder = shutil.copytree(tiny(seed=1), tmp_path / str(number))
        spoil(folder)
        code, message = status_of(lambda folder=folder: load(server, folder))
        assert code in (Code.INVALID_ARGUMENT, Code.NOT_FOUND), message
        assert message.startswith("folder: ")
        assert cause in message
        assert server.run(REQUEST).usage.cached_prompt_tokens > 0
        assert_same(server.run(changed(REQUEST, cache_salt=str(number))), plain.run(REQUEST))
    assert server.workers == workers
    assert metrics(server.http_url)["failed_weight_loads_total"] == len(SPOILERS)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_largest_number_passes_and_infinity_does_not(start, tiny, tmp_path, dtype):
    server = start(tiny(dtype=dtype))
    TinyModel(dtype=dtype).write(tmp_path)
    edit_tensor(DOWN, with_last(np.finfo(dtype).min))(tmp_path)
    load(server, tmp_path)
    edit_tensor(DOWN, with_last(np.inf))(tmp_path)
    assert "holds NaN or infinity" in status_of(lambda: load(server, tmp_path))[1]


def overwrite(folder, source):
    """As a trainer that saves to the same file."""
    with (folder / "model.safetensors").open("r+b") as file:
        file.write((source / "model.safetensors").read_bytes())


def test_a_file_that_is_written_while_it_is_read_is_refused(start, tiny, faults, old, tmp_path):
    server = start(tiny(OLD), tensor_parallel=2, **faults.flags)
    faults.stop_at("read", 1)
    call = start_load(server, NEW.write(tmp_path))
    faults.wait_at("read", 1)
    overwrite(tmp_path, tiny(OLD))
    faults.go_on("read", 1)
    code, message = status_of(call.result)
    assert (code, "changed while it was read" in message) == (Code.UNAVAILABLE, True)
    assert_serves(server, old)


# ---- Crashes


@pytest.mark.full
def test_restarted_workers_load_the_new_folder(start, tiny, new, tmp_path):
    server = start(OLD.write(tmp_path / "0"), tensor_parallel=2)
    (tmp_path / "latest").symlink_to(tiny(NEW))
    load(server, tmp_path / "latest")
    shutil.rmtree(tmp_path / "0")
    (tmp_path / "latest").unlink()
    running = begin(server)
    server.workers[0].kill()
    assert_same(gather(running), new.run(LONG_REQUEST))
    assert metrics(server.http_url)["worker_restarts_total"] == 1


@pytest.mark.parametrize("point", ["read", full("drain"), "switch"])
def test_a_rank_that_dies_during_the_call_mixes_nothing(start, tiny, faults, old, new, point):
    server = start(tiny(OLD), tensor_parallel=2, **faults.flags)
    running = begin(server)
    faults.stop_at("read", 1)
    call, waiting = start_held_load(server, tiny(NEW)), server.start(REQUEST)
    wait_for_metric(server, "open_requests", 2)
    faults.wait_at("read", 1)
    if point != "read":
        faults.go_on("read", 1)
        wait_until_idle(server)
    if point == "switch":
        faults.crash_at("switch", 1)
    else:
        server.workers[1].kill()
    assert_same(gather(running), old.run(LONG_REQUEST))
    assert call.result().fingerprint == new.get_model().fingerprint
    assert_same(gather(waiting), new.run(REQUEST))
    assert metrics(server.http_url)["worker_restarts_total"] == 1


def test_a_call_that_keeps_ending_workers_fails(start, tiny, faults, old):
    server = start(tiny(OLD), **faults.flags)
    faults.crash_at("stage", times=3)
    call = start_load(server, tiny(NEW))
    assert status_of(call.result) == (Code.INTERNAL, "the workers failed 3 times during this call")
    wait_for_metric(server, "ready", 1)
    assert_serves(server, old)


def test_a_trainer_may_overwrite_the_served_folder(start, tiny, old, new, tmp_path):
    server = start(OLD.write(tmp_path), tensor_parallel=2)
    overwrite(tmp_path, tiny(NEW))
    assert_serves(server, old)
    load(server, tmp_path)
    assert_serves(server, new)

    # A crash between the next write and its call loses the weights. Nothing runs on those that nobody named.
    statuses, running = watch_health(server), begin(server)
    overwrite(tmp_path, tiny(OLD))
    server.workers[0].kill()
    assert next(statuses) == NOT_SERVING
    wait_until(lambda: "the folder has other weights now" in server.log, "the workers to come back")
    assert status_of(lambda: list(running))[0] == status_of(server.get_model)[0] == Code.UNAVAILABLE
    load(server, tmp_path)
    assert next(statuses) == SERVING
    assert_serves(server, old)


# ---- Who may call


def test_it_is_off_by_default(plain, tiny):
    code, message = status_of(lambda: load(plain, tiny()))
    assert (code, "--weights-dir" in message) == (Code.UNIMPLEMENTED, True)
    status, reply = exchange(plain, "/admin/weights", {"folder": str(tiny())})
    assert (status, reply["error"]["message"]) == (400, message)


def test_only_folders_within_weights_dir_are_read(start, tiny, tmp_path):
    allowed = tmp_path / "run"
    allowed.mkdir()
    beside = TinyModel().write(tmp_path / "run-2")
    (allowed / "link").symlink_to(beside)
    (allowed / "file").touch()
    server = start(tiny(), weights_dir=allowed)
    for folder in beside, "../run-2", "link", "..", "absent", "file":
        with refused("folder", Code.NOT_FOUND):
            load(server, folder)
    for folder in "", "a\0b", "a" * 4096:
        with refused("folder"):
            load(server, folder)
    assert metrics(server.http_url)["failed_weight_loads_total"] == 0


def test_only_an_admin_key_loads_weights(start, failed_start, tiny, root, tmp_path):
    for name in "user", "admin":
        (tmp_path / name).write_text(f"made-up-{name}-key\n")
    assert "--admin-key-file must say" in failed_start(
        tiny(), weights_dir=root, api_key_file=tmp_path / "user"
    )
    assert "needs --weights-dir" in failed_start(tiny(), admin_key_file=tmp_path / "admin")
    assert "no such folder" in failed_start(tiny(), weights_dir=tmp_path / "absent")
    server = start(tiny(), api_key_file=tmp_path / "user", admin_key_file=tmp_path / "admin")

    for name, code, status in [
        ("no", Code.UNAUTHENTICATED, 401),
        ("user", Code.UNAUTHENTICATED, 401),
        ("admin", Code.OK, 200),
    ]:
        headers = {} if name == "no" else {"authorization": f"Bearer made-up-{name}-key"}
        assert start_load(server, tiny(seed=1), list(headers.items())).code() == code
        connection = connect(server)
        connection.request("POST", "/admin/weights", json.dumps({"folder": str(tiny())}), headers)
        assert connection.getresponse().status == status
        connection.close()
    as_admin = server.stub.Generate(REQUEST, metadata=list(headers.items()))
    assert as_admin.code() == Code.UNAUTHENTICATED
    assert metrics(server.http_url)["weight_loads_total"] == 2
    assert "made-up" not in server.log
