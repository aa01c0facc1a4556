"""Each request runs on the version of its adapter that was there when it came, whatever happens meanwhile."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support.adapters import CONFIG, HEAD, WEIGHTS, write_adapter
from support.admin import (
    load,
    load_adapter,
    pause,
    resume,
    start_load,
    start_load_adapter,
    status_of,
    unload_adapter,
)
from support.examples import changed, endless_request, refused
from support.faults import LONG_REQUEST, begin, kill_workers, steps_held, wait_until_ready
from support.files import drop_a_merge, edit_json
from support.http_api import exchange, post
from support.life_cycle import NEW, OLD, REQUEST, assert_same, reply_on, write_versions
from support.marks import full
from support.observing import metrics, request_records, wait_for_metric
from support.reply import gather
from support.server import wait_until
from support.tiny_tokenizer import prompt_ids

Code = grpc.StatusCode
ON_A, ON_B = changed(REQUEST, model="a"), changed(REQUEST, model="b")
LONG_ON_A, LONG_ON_B = changed(LONG_REQUEST, model="a"), changed(LONG_REQUEST, model="b")


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.fixture
def start(start_server, tiny, root):
    return lambda **flags: start_server(tiny(OLD), **({"weights_dir": root} | flags))


@pytest.fixture
def calm(serve, tiny, root):
    return serve(tiny(OLD), weights_dir=root, draft="none", no_prefix_cache=True)


@pytest.fixture
def versions(tmp_path):
    return write_versions(tmp_path)


def listed(server):
    return {adapter.name: adapter.fingerprint for adapter in server.get_model().adapters}


def copy_tokenizer(model_folder, folder):
    for path in model_folder.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


def based_on(base, folder):
    edit_json(folder / CONFIG, base_model_name_or_path=str(base))
    return folder


# ---- Who gets which version


@pytest.mark.parametrize("ranks", [full(1), 2])
def test_loading_and_unloading_wait_for_no_stream(start, calm, versions, ranks):
    server = start(tensor_parallel=ranks, log_format="json")
    first = load_adapter(server, "a", versions[0])
    on_first = begin(server, LONG_ON_A)
    second = load_adapter(server, "a", versions[1])
    on_second = begin(server, LONG_ON_A)
    assert listed(server) == {"a": second}
    assert len({first, second, server.get_model().fingerprint}) == 3
    assert_same(server.run(changed(ON_A, fingerprint=second)), reply_on(calm, versions[1]))
    with refused("fingerprint", Code.FAILED_PRECONDITION):
        server.run(changed(ON_A, fingerprint=first))

    assert "and the adapters that" in status_of(lambda: server.run(ON_B))[1]
    unload_adapter(server, "a")
    assert listed(server) == {}
    with refused("model", Code.NOT_FOUND):
        server.run(ON_A)
    now = metrics(server.http_url)
    assert (now["adapters"], now["retiring_adapters"], now["adapter_loads_total"]) == (0, 2, 2)
    assert_same(gather(on_first), reply_on(calm, versions[0], LONG_REQUEST))
    assert_same(gather(on_second), reply_on(calm, versions[1], LONG_REQUEST))
    assert_same(server.run(REQUEST), reply_on(calm, None))
    wait_for_metric(server, "retiring_adapters", 0)
    names = [record.get("adapter") for record in request_records(server) if record["outcome"] == "ok"]
    assert names == ["a", "a", "a", None]


def test_each_version_has_its_own_prefixes_and_keeps_them(start, calm, versions):
    server = start()
    load_adapter(server, "a", versions[0])
    first_turn = endless_request(prompt_ids(20), 40)
    for name in ["", "a"]:
        reply = server.run(changed(first_turn, model=name))
        assert reply.usage.cached_prompt_tokens == 0
    second_turn = endless_request(prompt_ids(20) + reply.branches[0].ids, 4)
    assert load_adapter(server, "b", versions[0]) == listed(server)["a"]
    load_adapter(server, "a", versions[1])
    for name, version, cached in [("a", versions[1], 0), ("b", versions[0], 48), ("", None, 16)]:
        reply = server.run(changed(second_turn, model=name))
        assert_same(reply, reply_on(calm, version, second_turn))
        assert reply.usage.cached_prompt_tokens == cached


def test_adapters_follow_a_switch_of_the_weights(start, serve, tiny, root, calm, versions):
    server, fresh = start(), serve(tiny(NEW), weights_dir=root, draft="none", no_prefix_cache=True)
    before = load_adapter(server, "a", versions[0])
    running = begin(server, LONG_ON_A)
    switch = start_load(server, tiny(NEW))
    wait_for_metric(server, "loading_weights", 1)
    waiting = server.start(ON_A)
    wait_for_metric(server, "waiting_requests", 1)
    load_adapter(server, "b", versions[1])
    unload_adapter(server, "a")
    assert_same(gather(running), reply_on(calm, versions[0], LONG_REQUEST))
    switch.result()
    reply = gather(waiting)
    assert_same(reply, reply_on(fresh, versions[0]))
    assert reply.fingerprint != before
    assert_same(server.run(ON_B), reply_on(fresh, versions[1]))
    assert listed(server) == {"b": reply_on(fresh, versions[1]).fingerprint}
    assert (calm.get_model().HasField("rounded_values"), server.get_model().rounded_values) == (False, 0)


def test_no_batch_mixes_versions_under_load(start, calm, versions):
    body = {"prompt": [prompt_ids(20, seed) for seed in range(24)], "seed": 1, "logprobs": 1, "max_tokens": 1}
    expected = {
        load_adapter(calm, "a", folder): post(calm, "/v1/completions", model="a", **body)["choices"]
        for folder in versions
    }
    server = start(plan_ahead="always", max_loras=1)
    load_adapter(server, "a", versions[0])

    def ask(_):
        reply = post(server, "/v1/completions", model="a", **body)
        assert reply["choices"] == expected[reply["system_fingerprint"]]
        return reply["system_fingerprint"]

    with ThreadPoolExecutor(4) as threads:
        replies = [threads.submit(ask, number) for number in range(40)]
        while not replies[-1].done():
            for folder in versions:
                load_adapter(server, "a", folder)
    assert len({reply.result() for reply in replies}) > 1


# ---- Room


def ask_for(server, fingerprint):
    """Gives a request that waits for a load. Those that overtake the call are refused."""
    while True:
        stream = server.start(changed(ON_A, fingerprint=fingerprint))
        wait_until(lambda now=stream: now.done() or metrics(server.http_url)["waiting_requests"], "a verdict")
        if not stream.done():
            return stream
        assert stream.code() == Code.FAILED_PRECONDITION


@pytest.mark.parametrize("flags", [{"max_loras": 1}, full({"lora_memory_mib": 5})], ids=["places", "memory"])
def test_a_load_waits_for_the_room_of_a_retiring_version(start, calm, tmp_path, flags):
    versions = write_versions(tmp_path, rank=16, modules=[HEAD])  # A little over 2 MiB each.
    server = start(**flags)
    load_adapter(server, "a", versions[0])
    oldest = begin(server, LONG_ON_A)
    load_adapter(server, "a", versions[1])
    older = begin(server, LONG_ON_A)

    coming = reply_on(calm, versions[2]).fingerprint
    loading = start_load_adapter(server, "a", versions[2])
    asking = ask_for(server, coming)
    assert_same(server.run(REQUEST), reply_on(calm, None))
    loading.cancel()
    with refused("fingerprint", Code.FAILED_PRECONDITION):
        list(asking)

    loading = start_load_adapter(server, "a", versions[2])
    asking = ask_for(server, coming)
    assert not loading.done()
    assert_same(gather(oldest), reply_on(calm, versions[0], LONG_REQUEST))
    assert loading.result().fingerprint == coming
    assert_same(gather(asking), reply_on(calm, versions[2]))

    load_adapter(server, "a", versions[0], drain_seconds=0)
    code, message = status_of(lambda: list(older))
    assert (code, "adapter was replaced" in message) == (Code.UNAVAILABLE, True)
    assert_same(server.run(ON_A), reply_on(calm, versions[0]))


def test_calls_that_wait_together_all_take_effect(start, calm, versions):
    server = start()
    with steps_held(server):
        calls = [start_load_adapter(server, f"n{number}", versions[number % 3]) for number in range(9)]
    expected = [reply_on(calm, folder).fingerprint for folder in versions] * 3
    assert [each.result().fingerprint for each in calls] == expected == list(listed(server).values())


# ---- Refusals


def test_a_refused_call_changes_nothing(start, tiny, calm, versions, tmp_path):
    server = start(max_loras=2, model_name="base", weights_dir=tmp_path)
    odd_name = 'a "é"/b=c'
    before = {
        "a": load_adapter(server, "a", versions[0]),
        odd_name: load_adapter(server, odd_name, versions[1].name),
    }
    server.run(ON_A)
    for name in ["", "x" * 257, "a\nb", "a\0", "a\x85", "base", "third"]:
        with refused("name"):
            load_adapter(server, name, versions[0])
    for name, code in [("base", Code.INVALID_ARGUMENT), ("", Code.INVALID_ARGUMENT), ("b", Code.NOT_FOUND)]:
        with refused("name", code):
            unload_adapter(server, name)

    drop_a_merge(copy_tokenizer(tiny(OLD), versions[2]))
    (write_adapter(tmp_path / "cut", OLD) / WEIGHTS).write_bytes(bytes(9))
    for folder, code, cause in [
        (tiny(OLD), Code.NOT_FOUND, "within --weights-dir"),
        (tmp_path, Code.NOT_FOUND, "adapter_config.json"),
        (tmp_path / "cut", Code.INVALID_ARGUMENT, WEIGHTS),
        (versions[2], Code.INVALID_ARGUMENT, "its tokenizer differs"),
    ]:
        answer = status_of(lambda folder=folder: load_adapter(server, "a", folder))
        assert (answer[0], answer[1].startswith("folder: "), cause in answer[1]) == (code, True, True)
        assert cause in server.log
    assert listed(server) == before
    reply = server.run(ON_A)
    assert_same(reply, reply_on(calm, versions[0]))
    assert reply.usage.cached_prompt_tokens > 0
    assert load_adapter(server, "a", copy_tokenizer(tiny(OLD), versions[1])) == before[odd_name]


def test_the_calls_are_off_by_default(plain, versions):
    for call in [
        lambda: load_adapter(plain, "a", versions[0]),
        lambda: unload_adapter(plain, "a"),
        lambda: pause(plain),
        lambda: resume(plain),
    ]:
        assert status_of(call)[0] == Code.UNIMPLEMENTED


# ---- At the start


def test_lora_modules_serve_from_the_start(start, calm, versions):
    server = start(lora_modules=f"a={versions[0]}", weights_dir=None)
    expected = reply_on(calm, versions[0])
    assert server.banner["adapter"] == f"a (rank 4, fingerprint {expected.fingerprint})"
    assert_same(server.run(ON_A), expected)


def test_a_faulty_adapter_ends_the_start(failed_start, tiny, versions):
    edit_json(versions[0] / CONFIG, use_dora=True)
    log = failed_start(tiny(OLD), lora_modules=f"a={versions[0]}")
    assert f"--lora-modules: a: {versions[0]}/adapter_config.json: use_dora" in log
    log = failed_start(tiny(OLD), lora_modules=f"base={versions[1]}", model_name="base")
    assert '--lora-modules: name: "base" is the model\'s own' in log


def test_an_adapter_may_have_the_models_name(start_server, root, tiny, calm, versions):
    server = start_server(based_on(tiny(OLD), versions[0]), weights_dir=root, model_name="tuned")
    expected = reply_on(calm, versions[0])
    for name in ["", "tuned"]:
        assert_same(server.run(changed(REQUEST, model=name)), expected)
    assert (server.get_model().fingerprint, listed(server)) == (expected.fingerprint, {})
    with refused("name"):
        unload_adapter(server, "tuned")
    assert load_adapter(server, "tuned", versions[1]) == server.get_model().fingerprint
    assert load(server, tiny(OLD)) == server.get_model().fingerprint
    kill_workers(server)
    wait_until_ready(server)
    assert_same(server.run(REQUEST), reply_on(calm, versions[1]))


def test_that_adapters_folder_gives_the_template(start_server, tiny, versions):
    edit_json(copy_tokenizer(tiny(OLD), versions[0]) / "tokenizer_config.json", chat_template="Hi")
    server = start_server(based_on(tiny(OLD), versions[0]))
    assert server.detokenize(server.tokenize({"chat": {"messages": [{"role": "user"}]}})) == "Hi"


def test_an_adapters_tokenizer_need_not_bring_a_template(start_server, tiny, root, versions):
    edit_json(copy_tokenizer(tiny(OLD), versions[0]) / "tokenizer_config.json", "chat_template")
    server = start_server(based_on(tiny(OLD), versions[0]), weights_dir=root, model_name="tuned")
    assert server.tokenize({"chat": {"messages": [{"role": "user", "content": "x"}]}})
    served = server.get_model().fingerprint
    assert [load_adapter(server, name, versions[0]) for name in ["tuned", "a"]] == [served, served]
    edit_json(versions[0] / "tokenizer_config.json", chat_template="Hi")
    assert "its chat template differs" in status_of(lambda: load_adapter(server, "a", versions[0]))[1]


# ---- Lost workers


def test_a_load_outlives_a_rank_but_not_three(start, faults, calm, versions):
    server = start(tensor_parallel=2, **faults.flags)
    load_adapter(server, "b", versions[0])
    faults.stop_at("adapter", rank=1)
    loading = start_load_adapter(server, "b", versions[1])
    faults.wait_at("adapter", rank=1)
    waiting = server.start(ON_B)
    assert_same(server.run(REQUEST), reply_on(calm, None))  # A slow disk holds up no step.
    wait_for_metric(server, "waiting_requests", 1)
    kill_workers(server)
    assert loading.result().fingerprint == reply_on(calm, versions[1]).fingerprint
    assert_same(gather(waiting), reply_on(calm, versions[1]))

    unload_adapter(server, "b")
    faults.crash_at("adapter", times=3)
    with refused("folder", Code.INTERNAL):
        load_adapter(server, "a", versions[0])
    wait_until_ready(server)
    assert listed(server) == {}
    assert_same(server.run(REQUEST), reply_on(calm, None))


@pytest.mark.parametrize("ranks", [1, full(2)])
def test_streams_on_every_version_outlive_the_workers(start, calm, versions, ranks):
    server = start(tensor_parallel=ranks)
    streams = []
    for folder in versions[:2]:
        load_adapter(server, "a", folder)
        streams.append(begin(server, LONG_ON_A))
    kill_workers(server)
    for stream, folder in zip(streams, versions, strict=False):
        assert_same(gather(stream), reply_on(calm, folder, LONG_REQUEST))


@pytest.mark.parametrize("remedy", ["load", full("undo")])
def test_a_changed_folder_loses_only_its_adapter(start, calm, versions, tmp_path, remedy):
    server, folder = start(), shutil.copytree(versions[0], tmp_path / "latest")
    load_adapter(server, "a", folder)
    load_adapter(server, "b", versions[1])
    losing, other = begin(server, LONG_ON_A), begin(server, LONG_ON_B)
    shutil.copy(versions[2] / WEIGHTS, folder)
    kill_workers(server)
    wait_until_ready(server)
    assert metrics(server.http_url)["lost_adapters"] == 1
    assert f'the adapter "a" is lost: {folder}: the folder has another adapter now' in server.log
    assert_same(gather(other), reply_on(calm, versions[1], LONG_REQUEST))
    for stream in [losing, server.start(ON_A)]:
        with refused("model", Code.UNAVAILABLE):
            list(stream)
    assert exchange(server, "/health")[0] == 200

    if remedy == "load":
        load_adapter(server, "a", folder)
    else:
        shutil.copy(versions[0] / WEIGHTS, folder)
    wait_for_metric(server, "lost_adapters", 0)
    assert_same(server.run(ON_A), reply_on(calm, folder))


def test_a_server_that_has_lost_the_adapter_of_its_own_name_is_not_ready(start_server, tiny, root, versions):
    server = start_server(based_on(tiny(OLD), versions[0]), weights_dir=root, model_name="tuned")
    (versions[0] / WEIGHTS).unlink()
    kill_workers(server)
    wait_for_metric(server, "lost_adapters", 1)
    status, reply = exchange(server, "/health")
    assert (status, metrics(server.http_url)["ready"]) == (503, 0)
    assert "LoadAdapter" in reply["error"]["message"]
    fingerprint = load_adapter(server, "tuned", versions[1])
    assert exchange(server, "/health")[0] == 200
    assert server.run(REQUEST).fingerprint == fingerprint
