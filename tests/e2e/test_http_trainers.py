"""The routes by which TRL and prime-rl pause a server, ask about it, and give it adapters and weights."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import grpc
import pytest

from support.adapters import make_adapter, save_adapter, write_adapter
from support.admin import status_of
from support.faults import LONG_REQUEST, WIDE_MODEL, begin, kill_workers, wait_until_ready
from support.files import write_tensors
from support.http_api import connect, post
from support.http_chats import CHAT, COMPLETIONS, spelled_bits
from support.observing import wait_for_metric
from support.reply import gather
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids
from support.trainer_http import PAUSE, TOKENS, call, get, load_adapter, prime_rollout, succeed, trl_rollout

PROMPT = prompt_ids(40)
INFO = "/server_info?config_format=json"
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
NCCL = ["/init_weight_transfer_engine", "/start_weight_update", "/finish_weight_update", "/init_broadcaster"]


@pytest.fixture
def start(start_server, tiny, tmp_path):
    def started(model=None, **flags):
        usual = {"weights_dir": tmp_path, "model_name": "base", "logprobs_mode": "processed_logprobs"}
        return start_server(tiny(model), **(usual | flags))

    return started


@pytest.fixture
def adapters(tmp_path):
    return [write_adapter(tmp_path / f"adapter-{seed}", TinyModel(), seed=seed) for seed in range(2)]


@pytest.fixture
def later():
    """Sends a request that a pause will hold. It stops waiting for none, so a failed test still ends."""
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def rollout(server, model):
    reply = post(server, COMPLETIONS, **trl_rollout(model, PROMPT))
    assert reply["model"] == model
    return reply["system_fingerprint"], reply["choices"]


def fingerprints(server):
    return {card["id"]: card["system_fingerprint"] for card in get(server, "/v1/models")["data"]}


def failure(server, path, body=None, method="POST"):
    status, reply = call(server, path, body, method)
    return status, reply["error"]["param"]


# ---- What a server says of itself


def test_server_info_has_what_trl_reads(start, plain):
    server = start(dtype="f32", tensor_parallel=2, max_loras=7, max_lora_rank=24, max_context=512)
    config = get(server, INFO)["vllm_config"]
    assert config["model_config"] == {
        "served_model_name": "base",
        "dtype": "torch.float32",
        "max_model_len": 512,
        "logprobs_mode": "processed_logprobs",
        "enable_return_routed_experts": False,
        "return_sampling_mask": False,
    }
    assert config["lora_config"] == {"max_loras": 7, "max_lora_rank": 24}
    assert (config["parallel_config"]["data_parallel_size"], config["weight_transfer_config"]) == (1, None)
    assert (
        get(server, "/get_world_size") == get(server, "/get_world_size?include_dp=false") == {"world_size": 2}
    )

    config = get(plain, INFO)["vllm_config"]
    assert config["lora_config"] is None
    assert config["model_config"]["dtype"] == "torch.bfloat16"
    assert config["model_config"]["logprobs_mode"] == "raw_logprobs"
    version = subprocess.check_output([plain.command[0], "--version"], text=True)
    assert get(plain, "/version")["version"] in version.split()
    assert failure(plain, "/server_info?config_format=text", method="GET") == (400, "config_format")


# ---- Adapters


def test_every_route_serves_the_adapter_that_it_names(start, adapters):
    server, name = start(), 'team/"é" 100%'
    assert load_adapter(server, name, adapters[0]) == f"Success: LoRA adapter '{name}' added successfully."
    base, card = get(server, "/v1/models")["data"]
    assert [(each["id"], each["root"], each["parent"]) for each in (base, card)] == [
        ("base", "base", None),
        (name, name, "base"),
    ]
    assert get(server, f"/v1/models/{quote(name)}") == card
    assert card["max_model_len"] == base["max_model_len"]
    assert (
        card["system_fingerprint"] == server.get_model(model=name).fingerprint != base["system_fingerprint"]
    )

    messages = [{"role": "user", "content": "Hello"}]
    ids = post(server, "/tokenize", model=name, messages=messages)["tokens"]
    assert "Hello" in post(server, "/detokenize", model=name, tokens=ids)["prompt"]
    expected, without = (
        server.generate(ids, 6, model=each, seed=1, logprobs={}).only for each in (name, "base")
    )
    bits = spelled_bits(token.logprobs.value for token in expected.tokens)
    assert bits != spelled_bits(token.logprobs.value for token in without.tokens)
    short = {"seed": 1, "max_tokens": 6}
    replies = completion, chat, tokens, response = [
        post(server, COMPLETIONS, model=name, prompt=[ids, ids], logprobs=0, **short),
        post(server, CHAT, model=name, messages=messages, logprobs=True, **short),
        post(server, TOKENS, model=name, token_ids=ids, sampling_params=short | {"logprobs": 0}),
        post(
            server,
            "/v1/responses",
            model=name,
            input="Hello",
            seed=1,
            max_output_tokens=6,
            include=["message.output_text.logprobs"],
        ),
    ]
    events = post(server, CHAT, model=name, messages=messages, stream=True, **short)
    assert {(each["model"], each["system_fingerprint"]) for each in replies + events} == {
        (name, card["system_fingerprint"])
    }
    assert spelled_bits(completion["choices"][1]["logprobs"]["token_logprobs"]) == bits
    for entries in (
        chat["choices"][0]["logprobs"]["content"],
        tokens["choices"][0]["logprobs"]["content"],
        response["output"][0]["content"][0]["logprobs"],
    ):
        assert spelled_bits(entry["logprob"] for entry in entries) == bits

    assert (
        succeed(server, UNLOAD, {"lora_name": name})
        == f"Success: LoRA adapter '{name}' removed successfully."
    )
    assert list(fingerprints(server)) == ["base"]
    assert failure(server, COMPLETIONS, trl_rollout(name, PROMPT)) == (404, "model")
    assert failure(server, f"/v1/models/{quote(name)}", method="GET") == (404, "model")


def test_trl_s_sync_publishes_a_version_while_requests_wait(start, adapters, later):
    server = start()
    load_adapter(server, "policy-v1", adapters[0])
    first = rollout(server, "policy-v1")
    assert succeed(server, PAUSE) == {"status": "paused"}
    held = later(rollout, server, "policy-v1")
    wait_for_metric(server, "open_requests", 1)
    load_adapter(server, "policy-v2", adapters[1])
    assert (get(server, "/is_paused"), held.done()) == ({"is_paused": True}, False)
    assert succeed(server, "/resume") == {"status": "resumed"}
    succeed(server, UNLOAD, {"lora_name": "policy-v1"})
    assert (get(server, "/is_paused"), held.result()) == ({"is_paused": False}, first)
    fingerprint, choices = rollout(server, "policy-v2")
    assert fingerprint == fingerprints(server)["policy-v2"]
    assert choices != first[1]


def test_prime_rl_replaces_an_adapter_under_one_name(start, adapters, tmp_path):
    server = start()
    load_adapter(server, "from-peft", adapters[1])
    load_adapter(server, "policy", adapters[0])
    before = rollout(server, "policy")
    # It writes the folder itself, without PEFT's prefix.
    config, tensors = make_adapter(TinyModel(), seed=1)
    config = {key: config[key] for key in ("peft_type", "task_type", "r")} | {
        "base_model_name_or_path": "base",
        "lora_alpha": float(config["lora_alpha"]),
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": [name.rpartition(".")[2] for name in config["target_modules"]],
        "modules_to_save": None,
    }
    bare = {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}
    folder = save_adapter(tmp_path / "broadcasts/step_2", config, bare)
    (folder / "STABLE").touch()
    reply = succeed(server, "/load_lora_adapter", {"lora_name": "policy", "lora_path": str(folder)})
    assert (reply["status"], reply["system_fingerprint"]) == ("ok", fingerprints(server)["from-peft"])
    assert rollout(server, "policy") == rollout(server, "from-peft") != before


def test_errors_name_the_trainer_s_fields(start, plain, adapters, tiny, tmp_path):
    server, good = start(), {"lora_name": "a", "lora_path": str(adapters[0])}
    cases = [
        (LOAD, good | {"lora_name": ""}, 400, "lora_name"),
        (LOAD, good | {"lora_name": "base"}, 400, "lora_name"),
        (LOAD, good | {"lora_name": "a" * 257}, 400, "lora_name"),
        (LOAD, good | {"lora_path": None}, 400, "lora_path"),
        (LOAD, good | {"lora_path": str(tmp_path / "absent")}, 404, "lora_path"),
        (LOAD, good | {"lora_path": str(tiny())}, 404, "lora_path"),
        (LOAD, good | {"load_inplace": "yes"}, 400, "load_inplace"),
        (LOAD, good | {"base_model_name": "other"}, 400, "base_model_name"),
        (UNLOAD, {}, 400, "lora_name"),
        (UNLOAD, {"lora_name": "absent"}, 404, "lora_name"),
        ("/update_weights", {"weight_dir": None}, 400, "weight_dir"),
        ("/update_weights", {"weight_dir": str(tiny())}, 404, "weight_dir"),
        ("/pause?mode=later", None, 400, "mode"),
        ("/pause?mode=keep", {"mode": "wait"}, 400, "mode"),
        ("/pause?clear_cache=perhaps", None, 400, "clear_cache"),
        ("/pause?timeout=1", None, 400, "timeout"),
        ("/pause?keep", None, 400, None),
    ]
    assert [failure(server, path, body) for path, body, *_ in cases] == [case[2:] for case in cases]
    assert (list(fingerprints(server)), get(server, "/is_paused")) == (["base"], {"is_paused": False})
    for path, body in [(LOAD, good), (UNLOAD, {"lora_name": "a"}), (PAUSE, None), ("/resume", None)]:
        status, reply = call(plain, path, body)
        assert status == 400
        assert "--weights-dir" in reply["error"]["message"]


# ---- Weights


def test_prime_rl_s_update_takes_a_folder_of_tensors_alone(start, tmp_path, later):
    server, fresh = start(), start(TinyModel(seed=1))
    folder = tmp_path / "broadcasts/step_1"
    folder.mkdir(parents=True)
    write_tensors(folder, TinyModel(seed=1).tensors(), shards=2)
    for marker in "STABLE", "NCCL_READY":
        (folder / marker).touch()

    def sample(server):
        reply = post(server, TOKENS, **prime_rollout("base", PROMPT))
        return reply["system_fingerprint"], reply["choices"]

    assert sample(server) != sample(fresh)
    succeed(server, PAUSE)
    held = later(sample, server)
    wait_for_metric(server, "open_requests", 1)
    reply = succeed(server, "/update_weights", {"weight_dir": str(folder)})
    assert reply == {"status": "ok", "system_fingerprint": fingerprints(fresh)["base"], "rounded_values": 0}
    succeed(server, "/resume")
    assert held.result() == sample(fresh)
    kill_workers(server)
    assert get(server, "/liveness") == {"status": "ok"}
    wait_until_ready(server)
    assert sample(server) == sample(fresh)


def test_routes_for_nccl_say_what_to_do_instead(plain):
    for path, body in [*((path, None) for path in NCCL), ("/update_weights", {"update_info": {"names": []}})]:
        status, reply = call(plain, path, body)
        assert status == 400
        assert reply["error"]["message"].startswith(f"{path}: this server takes no weights over NCCL")
        assert reply["error"]["message"].endswith("UploadWeights")


# ---- Pausing


def test_each_mode_of_a_pause_treats_a_running_request_in_its_way(start, later):
    server = start(WIDE_MODEL)
    running = begin(server)
    succeed(server, PAUSE)
    waiting = later(succeed, server, "/pause?mode=wait")
    with pytest.raises(TimeoutError):
        waiting.result(timeout=0.3)
    assert len(gather(running).only.tokens) == LONG_REQUEST.stopping.max_tokens
    assert waiting.result() == {"status": "paused"}
    for path in "/pause?mode=abort", "/pause":
        succeed(server, "/resume")
        running = begin(server)
        succeed(server, path)
        assert status_of(lambda stream=running: gather(stream))[0] == grpc.StatusCode.UNAVAILABLE


def test_held_requests_cannot_keep_the_admin_out(start, adapters):
    server = start(max_connections=2)
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(contextlib.closing(connect(server))) for _ in range(2)]
        for connection in held:
            connection.request("POST", PAUSE)
            assert connection.getresponse().read() == b'{"status":"paused"}'
            connection.request("POST", COMPLETIONS, json.dumps(trl_rollout("base", PROMPT)))
        wait_for_metric(server, "open_requests", 2)
        assert call(server, "/v1/models", method="GET")[0] == 503
        load_adapter(server, "policy", adapters[0])
        succeed(server, "/resume")
        assert [connection.getresponse().status for connection in held] == [200, 200]


# ---- Keys


def test_admin_routes_take_only_the_admin_s_keys(start, tmp_path):
    (tmp_path / "user").write_text("made-up-user-key\nmade-up-key-for-both\n")
    (tmp_path / "admin").write_text("made-up-admin-key\nmade-up-key-for-both\n")
    server = start(api_key_file=tmp_path / "user", admin_key_file=tmp_path / "admin")
    keys = ["", "made-up-user-key", "made-up-admin-key", "made-up-key-for-both"]

    def admitted(path, method):
        return [call(server, path, method=method, key=key)[0] != 401 for key in keys]

    for path in [LOAD, UNLOAD, "/load_lora_adapter", "/update_weights", PAUSE, "/resume", *NCCL]:
        assert admitted(path, "POST") == [False, False, True, True], path
    for path in [INFO, "/get_world_size", "/is_paused"]:
        assert admitted(path, "GET") == [False, False, True, True], path
    assert admitted(TOKENS, "POST") == admitted("/version", "GET") == [False, True, False, True]
    assert admitted("/liveness", "GET") == [True] * 4
