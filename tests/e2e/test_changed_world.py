"""Restarted workers serve the same weights, or the server says why not, until the files or a call mend it."""

import contextlib
import os
import shutil
import types
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support import published
from support.admin import load, start_load, status_of
from support.api import pb
from support.client import Client
from support.examples import changed, draft_counts, endless_request
from support.faults import LONG_REQUEST, NOT_SERVING, WIDE_MODEL, begin, kill_workers, wait_until_ready
from support.files import edit_json, read_tensors, write_tensors
from support.http_api import exchange, post
from support.marks import full
from support.mock_hub import MockHub, Storage
from support.observing import metrics, wait_for_metric
from support.reply import gather
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID, prompt_ids

OLD, NEW = WIDE_MODEL, replace(WIDE_MODEL, seed=1)
REQUEST = endless_request(prompt_ids(40), 6)
WIDE_REQUEST = endless_request(prompt_ids(20), 80, logprobs={"row": True})  # 10 MiB fill the buffers.
DOWN = "model.layers.1.mlp.down_proj.weight"
Code = grpc.StatusCode


def health_message(server):
    status, reply = exchange(server, "/health")
    return "" if status == 200 else reply["error"]["message"]


def wait_for_cause(server, cause):
    wait_until(lambda: cause in health_message(server), f"/health to say {cause}")
    return health_message(server)


def assert_serves(server, reference):
    wait_until_ready(server)
    reply, expected = server.run(REQUEST), reference.run(REQUEST)
    assert (reply, reply.fingerprint) == (expected, expected.fingerprint)


def assert_rides_out_a_restart(server, reference, supervisor=None):
    stream = begin(server, WIDE_REQUEST)
    kill_workers(server, supervisor)
    assert gather(stream) == reference.run(WIDE_REQUEST)
    assert_serves(server, reference)


def repoint(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    return link


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda model, name: shutil.copytree(tiny(model), tmp_path / name, dirs_exist_ok=True)


@pytest.fixture
def old(serve, tiny):
    return serve(tiny(OLD), draft="none")


@pytest.fixture
def new(serve, tiny):
    return serve(tiny(NEW), draft="none")


# ---- The model's files


@pytest.mark.parametrize("ranks", [1, full(2)])
def test_a_repointed_link_changes_nothing(start_server, copy, tiny, old, tmp_path, ranks):
    link = repoint(tmp_path / "current", copy(OLD, "a"))
    server = start_server(link, tensor_parallel=ranks)
    repoint(link, tiny(NEW))
    assert_rides_out_a_restart(server, old)

    # But a link that follows the files is followed.
    repoint(link, (tmp_path / "a").rename(tmp_path / "b"))
    assert_rides_out_a_restart(server, old)
    link.unlink()
    assert_rides_out_a_restart(server, old)


CHANGES = {
    "config.json: No such file": lambda folder: folder.rename(folder.with_name("renamed")),
    "the folder has other weights now": NEW.write_weights,
    "truncated": lambda folder: os.truncate(folder / "model.safetensors", 100_000),
    "rms_norm_eps: 0.25, but": lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.25),
}


@pytest.mark.parametrize(
    ("ranks", "takes_weights"), [(2, False), full(1, False), full(1, True), full(2, True)]
)
def test_changed_files_are_named_and_served_again_once_they_are_back(
    start_server, copy, old, root, ranks, takes_weights
):
    folder = copy(OLD, "model")
    server = start_server(folder, tensor_parallel=ranks, weights_dir=root if takes_weights else None)
    health = health_pb2_grpc.HealthStub(server.channel)
    for cause, change in CHANGES.items():
        stream = begin(server)
        change(folder)
        kill_workers(server)
        message = wait_for_cause(server, cause)
        assert str(folder) in message
        assert ("POST /admin/weights" if takes_weights else "would need --weights-dir") in message
        assert message in server.log
        assert status_of(lambda stream=stream: list(stream)) == (Code.UNAVAILABLE, message)
        assert status_of(lambda: server.run(REQUEST)) == (Code.UNAVAILABLE, message)
        response, call = health.Check.with_call(health_pb2.HealthCheckRequest(), timeout=60)
        assert (response.status, dict(call.trailing_metadata())["x-reason"]) == (NOT_SERVING, message)
        assert metrics(server.http_url)["stranded"] == 1

        copy(OLD, "model")
        assert_serves(server, old)
        assert metrics(server.http_url)["stranded"] == 0


@pytest.mark.parametrize("ranks", [full(1), 2])
def test_a_call_rescues_a_server_whose_folder_has_gone(start_server, copy, tiny, old, new, root, ranks):
    server = start_server(copy(OLD, "step-0"), tensor_parallel=ranks, weights_dir=root)
    shutil.rmtree(server.get_model().model)
    kill_workers(server)
    message = wait_for_cause(server, "step-0")

    # A rescue is judged like any other call.
    damaged, unfinite, other = (copy(NEW, name) for name in ("damaged", "unfinite", "other"))
    os.truncate(damaged / "model.safetensors", 100_000)
    tensors = read_tensors(unfinite)
    write_tensors(unfinite, tensors | {DOWN: np.full_like(tensors[DOWN], np.nan)})
    edit_json(other / "config.json", max_position_embeddings=2048)
    for folder, cause in (damaged, "truncated"), (unfinite, "NaN"), (other, "max_position_embeddings: 2048"):
        code, details = status_of(lambda folder=folder: load(server, folder))
        assert (code, details.startswith("folder: "), cause in details) == (Code.INVALID_ARGUMENT, True, True)
        assert health_message(server) == message

    step = copy(NEW, "step-1")
    latest = repoint(step.with_name("latest"), step)
    assert load(server, latest) == new.get_model().fingerprint
    repoint(latest, tiny(OLD))
    assert_rides_out_a_restart(server, new)

    # A trainer removes the last checkpoint, and calls while the workers are dying.
    shutil.rmtree(step)
    server.workers[0].kill()
    assert load(server, latest) == old.get_model().fingerprint
    assert_rides_out_a_restart(server, old)


def test_a_trainer_may_add_the_tokenizer_s_end_id_to_the_configuration(start_server, copy, root):
    folders = [copy(OLD, "model"), copy(OLD, "step")]
    for folder, ids in zip(folders, [0, [EOS_ID, 0]], strict=True):
        for name in "config.json", "generation_config.json":
            edit_json(folder / name, eos_token_id=ids)
    server = start_server(folders[0], weights_dir=root)
    before = server.get_model()
    assert before.eos_token_ids == [0, EOS_ID]
    assert load(server, folders[1]) == before.fingerprint
    kill_workers(server)
    wait_until_ready(server)
    assert server.get_model() == changed(before, rounded_values=0)


def test_a_rescue_outlives_its_workers_and_its_cancellation(start_server, copy, tiny, faults, new, root):
    folder = copy(OLD, "model")
    server = start_server(folder, weights_dir=root, **faults.flags)
    shutil.rmtree(folder)
    kill_workers(server)
    message = wait_for_cause(server, "config.json")
    faults.stop_at("read")
    call = start_load(server, tiny(replace(OLD, seed=2)))
    faults.wait_at("read")
    call.cancel()
    wait_for_metric(server, "failed_weight_loads_total", 1)
    faults.crash_at("stage")
    call = start_load(server, tiny(NEW))
    assert health_message(server) == message
    faults.go_on("read")
    assert call.result().fingerprint == new.get_model().fingerprint
    assert_serves(server, new)


@pytest.mark.full
def test_a_long_wait_fills_no_log_and_ends_no_server(start_server, copy, old):
    folder = copy(OLD, "model")
    server = start_server(folder, tensor_parallel=2)
    shutil.rmtree(folder)
    kill_workers(server)
    message = wait_for_cause(server, "config.json")
    seen = set()
    wait_until(lambda: seen.update(server.workers) or len(seen) > 2 * 22, "more rounds than restarts", 200)
    assert (server.log.count(message), server.log.count("restarting the workers")) == (1, 1)
    copy(OLD, "model")
    assert_serves(server, old)


@pytest.mark.full
def test_a_hub_cache_may_move_on(start_server, tiny, old, new, root, tmp_path):
    with Storage() as storage, MockHub(storage) as hub:
        hub.publish("maker/model", {path.name: path.read_bytes() for path in tiny(OLD).iterdir()})
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HOME": str(tmp_path)}
        server = start_server("maker/model", weights_dir=root, env=os.environ | env)
    (snapshot,) = tmp_path.glob("*/snapshots/*")
    newer = shutil.copytree(tiny(NEW), snapshot.with_name("1" * 40))
    (snapshot.parent.parent / "refs/main").write_text(newer.name)
    assert_rides_out_a_restart(server, old)
    shutil.rmtree(snapshot)
    kill_workers(server)
    wait_for_cause(server, str(snapshot))
    load(server, newer)
    assert_serves(server, new)


def test_the_working_folder_may_go(start_server, copy, old, new, tmp_path):
    copy(OLD, "model"), copy(NEW, "steps/1")
    (tmp_path / "here").mkdir()
    with contextlib.chdir(tmp_path / "here"):
        server = start_server("../model", weights_dir="../steps", draft="../model")
    (tmp_path / "here").rmdir()
    assert_rides_out_a_restart(server, old)
    load(server, "1")
    assert_rides_out_a_restart(server, new)


# ---- The drafter


@pytest.mark.parametrize("ranks", [1, full(2)])
def test_workers_go_on_without_a_drafter_that_has_changed(start_server, copy, tiny, old, ranks):
    draft = copy(OLD.draft(), "draft")
    server = start_server(tiny(OLD), draft=draft, draft_tokens=3, draft_low_bit=True, tensor_parallel=ranks)
    for change in shutil.rmtree, lambda folder: os.truncate(folder / "model.safetensors", 100_000):
        change(draft)
        assert_rides_out_a_restart(server, old)
        assert (server.get_model().draft, draft_counts([server.run(REQUEST)])) == ("none", (0, 0))

        copy(OLD.draft(), "draft")
        assert_rides_out_a_restart(server, old)
        assert (server.get_model().draft, draft_counts([server.run(REQUEST)])[0] > 0) == (str(draft), True)
    assert server.log.count(f"without their drafter, which changes speed and no bit: --draft: {draft}") == 2


@pytest.mark.full
def test_a_pipe_in_a_folder_holds_up_no_restart(start_server, copy, old):
    draft = copy(NEW, "draft")
    server = start_server(copy(OLD, "a"), draft=draft)
    (draft / "config.json").unlink()
    os.mkfifo(draft / "config.json")
    assert_rides_out_a_restart(server, old)
    assert "config.json: not a regular file" in server.log


@pytest.mark.full
def test_another_model_in_the_drafters_folder_changes_no_bit(start_server, copy, tiny, old):
    draft = copy(OLD.draft(), "draft")
    server = start_server(tiny(OLD), draft=draft, draft_tokens=3)
    for model in TinyModel("gpt2", context=16), TinyModel(vocabulary=65536):
        copy(model, "draft")
        assert_rides_out_a_restart(server, old)


# ---- The sockets


def link_dir_of(process):
    (flag,) = (each for each in process.cmdline() if each.startswith("--link-dir="))
    return Path(flag.partition("=")[2])


def remove_sockets(folder):
    for path in folder.iterdir():
        if path.is_socket():
            path.unlink()


@pytest.mark.parametrize("ranks", [1, full(2)])
def test_the_sockets_may_be_cleaned_away(start_server, tiny, old, new, root, tmp_path_factory, ranks):
    temporary = tmp_path_factory.mktemp("t")
    server = start_server(tiny(OLD), tensor_parallel=ranks, weights_dir=root, link_dir=temporary / "k")
    folder, descriptors = link_dir_of(server.router), server.router.num_fds
    assert_rides_out_a_restart(server, old)
    before = descriptors()
    for clean in remove_sockets, shutil.rmtree, lambda folder: shutil.rmtree(folder.parent):
        clean(folder)
        assert_rides_out_a_restart(server, old)
    assert folder.stat().st_mode & 0o777 == 0o700
    wait_until(lambda: descriptors() <= before, "the old listeners to be closed")
    shutil.rmtree(folder)
    server.workers[0].kill()
    load(server, tiny(NEW))
    assert_serves(server, new)


def test_a_frozen_rank_is_replaced_though_its_heartbeat_has_gone(start_server, tiny, old):
    server = start_server(tiny(OLD), frozen_seconds=2)
    stream, folder = begin(server), link_dir_of(server.router)
    server.workers[0].suspend()
    shutil.rmtree(folder)
    assert gather(stream) == old.run(LONG_REQUEST)
    assert "worker 0 is frozen" in server.log
    assert (server.stop(), folder.exists()) == (0, False)


@pytest.mark.full
def test_a_folder_that_cannot_be_made_again_is_named(start_server, tiny, old, root, tmp_path_factory):
    parent = tmp_path_factory.mktemp("t")
    server = start_server(tiny(OLD), weights_dir=root, link_dir=parent / "k")
    stream = begin(server)
    shutil.rmtree(parent)
    parent.touch()
    kill_workers(server)
    code, message = status_of(lambda: load(server, tiny(NEW)))
    assert (code, message) == (Code.UNAVAILABLE, health_message(server))
    assert f"--link-dir: cannot make {parent}/k again" in message
    parent.unlink()
    assert gather(stream) == old.run(LONG_REQUEST)


def test_what_another_user_puts_in_the_folders_place_is_left_alone(start_server, tiny, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("only root can make a file of another user")
    server = start_server(tiny())
    folder = link_dir_of(server.router)
    (tmp_path / "kept").touch()
    supervisor = psutil.Process(server.process.pid)
    supervisor.suspend()
    shutil.rmtree(folder)
    folder.symlink_to(tmp_path)
    os.lchown(folder, 65534, 65534)
    supervisor.resume()
    wait_until(lambda: "now belongs to another user" in server.log, "the refusal")
    kill_workers(server)
    assert server.stop() == 0
    folder.unlink()
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


# ---- Memory


def test_less_memory_shrinks_the_cache_but_never_the_context(start_server, tiny, faults, old):
    faults.set_free_memory(1 << 30)
    server = start_server(tiny(OLD), draft="none", **faults.flags)
    context_bytes = OLD.context * OLD.layers * 2 * OLD.kv_heads * OLD.head_size * 4
    faults.set_free_memory(context_bytes * 5 // 4)  # A first start would take only half of this.
    assert_rides_out_a_restart(server, old)
    assert (
        metrics(server.http_url)["kv_blocks"] * 16 == server.get_model().limits.context_tokens == OLD.context
    )

    faults.set_free_memory(context_bytes // 2)
    kill_workers(server)
    wait_for_cause(server, f"tokens, not {OLD.context}")
    faults.set_free_memory(1 << 30)
    assert_serves(server, old)


@pytest.mark.full
def test_a_drafter_gives_way_to_the_cache(start_server, tiny, faults, old):
    server = start_server(tiny(OLD), draft=tiny(OLD.draft()), kv_cache_tokens=OLD.context, **faults.flags)
    faults.set_free_memory(OLD.context * OLD.layers * 2 * OLD.kv_heads * OLD.head_size * 4 * 3 // 2)
    assert_rides_out_a_restart(server, old)
    assert server.get_model().draft == "none"


def test_workers_that_keep_dying_as_they_load_hold_up_no_call(start_server, tiny, faults, new, root):
    server = start_server(tiny(OLD), draft="none", weights_dir=root, **faults.flags)
    stream = begin(server)
    faults.crash_at("read", times=5)
    kill_workers(server)
    code, message = status_of(lambda: list(stream))
    assert (code, "keep ending while they load" in message) == (Code.UNAVAILABLE, True)
    load(server, tiny(NEW))
    assert_serves(server, new)


# ---- Separate containers


@pytest.fixture
def start_part(start_server, root, tmp_path_factory):
    link_dir = tmp_path_factory.mktemp("l") / "k"

    with contextlib.ExitStack() as stack:

        def start(part, model, **flags):
            flags |= {"link_dir": link_dir, "tensor_parallel": 2, "weights_dir": root}
            process = start_server(model, wait=False, part=part, **flags)
            if part == "router":
                stack.callback(process.stop)  # First, since the workers' part waits for it.
            return process

        start.link_dir = link_dir
        yield start


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def client_of(router):
            banner = router.wait_for_banner()
            client = stack.enter_context(contextlib.closing(Client(banner["gRPC"])))
            client.http_url = banner["HTTP"]
            return client

        yield client_of


def end_part(part):
    children = part.children()
    part.process.kill()
    part.process.wait()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            wait_until(lambda child=child: child.status() == psutil.STATUS_ZOMBIE, "its children to end")


def test_new_containers_load_what_the_router_serves(start_part, connect, copy, tiny, old, new, tmp_path):
    link, draft = repoint(tmp_path / "current", copy(OLD, "a")), copy(OLD.draft(), "draft")
    router, workers = (start_part(part, link, draft=draft) for part in ("router", "workers"))
    client = connect(router)

    stream = begin(client)
    end_part(workers)
    repoint(link, tiny(NEW))
    shutil.rmtree(draft)
    workers = start_part("workers", link, draft=draft)
    assert gather(stream) == old.run(LONG_REQUEST)
    shutil.rmtree(start_part.link_dir)
    assert_rides_out_a_restart(client, old, workers)

    wait_until(lambda: "made again" in router.log, "the router's claim")
    end_part(workers)
    link.unlink()
    shutil.rmtree(tmp_path / "a")
    call = start_load(client, tiny(NEW))
    workers = start_part("workers", link, draft=draft)
    assert call.result().fingerprint == new.get_model().fingerprint
    assert_serves(client, new)

    # A new router is a new server, and takes the workers with it to where the link leads then.
    repoint(link, tiny(OLD))
    copy(OLD.draft(), "draft")
    end_part(router)
    assert_serves(connect(start_part("router", link, draft=draft)), old)
    assert workers.running


@pytest.mark.full
def test_workers_that_compute_differently_serve_nothing(start_part, connect, tiny, old):
    router, workers = (start_part(part, tiny(OLD)) for part in ("router", "workers"))
    client = connect(router)
    end_part(workers)
    workers = start_part("workers", tiny(OLD), kv_cache_type="f16")
    wait_for_cause(client, "the device changed")
    assert "the device changed" in status_of(lambda: load(client, tiny(NEW)))[1]
    end_part(workers)
    start_part("workers", tiny(OLD))
    assert_serves(client, old)


def test_a_first_start_that_fails_ends_the_workers_part_beside_a_router(start_part, copy):
    folder = copy(OLD, "model")
    (folder / "model.safetensors").unlink()
    _, workers = (start_part(part, folder) for part in ("router", "workers"))
    assert workers.process.wait(60) == 1
    assert "model.safetensors" in workers.log


@pytest.mark.full
def test_a_call_does_not_wait_for_workers_that_never_come(start_part, connect, tiny, old):
    router, workers = (start_part(part, tiny(OLD)) for part in ("router", "workers"))
    client = connect(router)
    stream = begin(client)
    end_part(workers)
    code, message = status_of(lambda: load(client, tiny(NEW)))
    assert (code, message, "--part workers" in message) == (Code.UNAVAILABLE, health_message(client), True)
    start_part("workers", tiny(OLD))
    assert gather(stream) == old.run(LONG_REQUEST)


# ---- Number types


@pytest.mark.parametrize("ranks", [full(1), 2])
def test_the_served_types_outlive_restarts_and_rescues(start_server, copy, old, new, root, ranks):
    first = copy(OLD, "first")
    server = start_server(first, tensor_parallel=ranks, weights_dir=root)
    exact, rounded = copy(OLD, "exact"), copy(NEW, "rounded")
    write_tensors(exact, {name: each.astype(np.float32) for name, each in read_tensors(exact).items()})
    served = read_tensors(rounded)
    trained = {name: each.astype(np.float32) for name, each in served.items()}
    for each in trained.values():
        each.flat[::7] *= np.float32(1 + 2**-12)
    write_tensors(rounded, trained)
    count = sum(np.count_nonzero(each != served[name].astype(np.float32)) for name, each in trained.items())
    assert count > 0

    fingerprint = old.get_model().fingerprint
    reply = post(server, "/admin/weights", folder=str(exact))
    assert reply == {"system_fingerprint": fingerprint, "rounded_values": 0}
    shutil.rmtree(first)
    assert_rides_out_a_restart(server, old)

    shutil.rmtree(exact)
    kill_workers(server)
    wait_for_cause(server, str(exact))
    fingerprint = new.get_model().fingerprint
    assert start_load(server, rounded).result() == pb.LoadWeightsResponse(
        fingerprint=fingerprint, rounded_values=count
    )
    assert_rides_out_a_restart(server, new)
    assert post(server, "/admin/weights", folder=str(rounded))["rounded_values"] == count
    assert f"{fingerprint}; rounding changed {count} values" in server.log


@pytest.mark.full
def test_a_published_model_that_a_trainer_saves_in_fp32(start_server, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = published.folder(published.SMOL_135M_INSTRUCT)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for each in model, AutoTokenizer.from_pretrained(source):
        each.save_pretrained(tmp_path / "step-0")
    server = start_server(source, weights_dir=tmp_path)
    before = server.run(REQUEST)
    reply = post(server, "/admin/weights", folder="step-0")
    assert reply == {"system_fingerprint": before.fingerprint, "rounded_values": 0}
    kill_workers(server)
    assert_serves(server, types.SimpleNamespace(run=lambda _: before))

    with torch.no_grad():
        model.model.layers[3].mlp.up_proj.weight += 1e-3
    model.save_pretrained(tmp_path / "step-1")
    count = sum(int((each != each.bfloat16().float()).sum()) for each in model.parameters())
    reply = post(server, "/admin/weights", folder="step-1")
    assert reply["rounded_values"] == count > 0
    assert reply["system_fingerprint"] != before.fingerprint
