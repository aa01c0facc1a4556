"""Adapters on the command line: serving them, downloading them, asking for them and verifying them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support.adapters import CONFIG, WEIGHTS, write_adapter
from support.admin import load, status_of
from support.classifiers import Classifier
from support.command import Command
from support.examples import flipped
from support.files import edit_json
from support.mock_hub import MockHub, Storage
from support.relay import Relay
from support.server import Server, serve_arguments
from support.tiny_model import TinyModel

NAMES = [f"a{number}" for number in range(20)]
TEXT = "The boat went in"


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: write_adapter(root / f"lr={name}", tiny(), seed=seed) for seed, name in enumerate(NAMES)}


@pytest.fixture(scope="module")
def server(bin_dir, tiny, folders, tmp_path_factory):
    first, *others = (f"{name}={folder}" for name, folder in folders.items())
    arguments = (*serve_arguments(tiny(), lora_modules=first, draft="ngram"), "--lora-modules", *others)
    with Server(bin_dir, tmp_path_factory.mktemp("logs"), arguments) as started:
        yield started


@pytest.fixture
def lockstep(bin_dir):
    return Command(bin_dir)


def fingerprint_of(server, name=""):
    return server.get_model(model=name).fingerprint


def rows_of(result):
    return {row["run"]: row for row in map(json.loads, result.out.splitlines())}


# ---- serve


def test_lora_modules_may_be_repeated_and_take_several(server):
    listed = server.get_model().adapters
    assert sorted(adapter.name for adapter in listed) == sorted(NAMES)
    assert len({adapter.fingerprint for adapter in listed}) == len(NAMES)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["./adapter"], '"./adapter" is not NAME=PATH'),
        (["a="], "is not NAME=PATH"),
        (['{"name": "a", "path": "lr=1"}'], "is not NAME=PATH"),
        (["a=./one", "a=./two"], 'the name "a" is given twice'),
        (["a=./one", "b=./two", "--max-loras", 1], "2 adapters, but --max-loras is 1"),
    ],
)
def test_wrong_lora_modules_are_refused_before_any_download(lockstep, values, cause):
    result = lockstep("serve", "--lora-modules", *values, env={"HF_HUB_OFFLINE": "1"})
    assert result.status == 2
    assert "--lora-modules: " in result.err
    assert cause in result.err


def test_an_adapter_as_the_model_is_served_on_its_base(server, start_server, folders):
    alone = start_server(folders["a1"])
    assert alone.get_model().model == str(folders["a1"])
    assert fingerprint_of(alone) == fingerprint_of(server, "a1")
    options = {"seed": 1, "logprobs": {}}
    assert alone.generate(TEXT, 8, **options) == server.generate(TEXT, 8, model="a1", **options)


def test_weights_beside_an_adapter_are_its_base(server, start_server, folders, tmp_path):
    folder = shutil.copytree(folders["a1"], TinyModel().write(tmp_path), dirs_exist_ok=True)
    edit_json(folder / CONFIG, base_model_name_or_path="./absent")
    assert fingerprint_of(start_server(folder)) == fingerprint_of(server, "a1")


def test_a_base_that_cannot_be_found_is_explained(lockstep, folders, tmp_path):
    folder = shutil.copytree(folders["a1"], tmp_path / "adapter")
    for base, cause in [
        (None, "not set"),
        ("./absent", "no such folder"),
        (str(folder), "an adapter itself"),
    ]:
        edit_json(folder / CONFIG, base_model_name_or_path=base)
        result = lockstep("serve", "--model", folder, env={"HF_HUB_OFFLINE": "1"})
        assert result.status != 0
        assert all(words in result.err for words in ("base_model_name_or_path", cause, "--lora-modules"))


def test_new_weights_from_an_adapters_folder_point_to_the_other_call(serve, tiny, folders, tmp_path_factory):
    server = serve(tiny(), weights_dir=tmp_path_factory.getbasetemp())
    assert "load it with LoadAdapter" in status_of(lambda: load(server, folders["a1"]))[1]


# ---- The hub


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def hub(tiny, folders):
    """The adapter names a revision of its base that is not main."""
    config = json.loads((folders["a1"] / CONFIG).read_bytes())
    config |= {"base_model_name_or_path": "maker/base", "revision": "v1"}
    files = files_in(folders["a1"]) | {CONFIG: json.dumps(config).encode()}
    with Storage() as storage, MockHub(storage) as mock:
        mock.publish("maker/base", files_in(tiny(seed=1)))
        mock.publish("maker/base", files_in(tiny()), "v1")
        mock.publish("maker/adapter", files | {"README.md": b"An adapter."})
        mock.publish("maker/with-config", files | {"config.json": (tiny() / "config.json").read_bytes()})
        mock.publish("maker/weightless", {CONFIG: files[CONFIG]})
        yield mock


@pytest.fixture
def env(hub, tmp_path):
    sanitizers = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
    return sanitizers | {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "HF_ENDPOINT": hub.url}


@pytest.mark.parametrize("name", ["maker/adapter", "maker/with-config"])
def test_a_pulled_adapter_is_served_offline_on_its_revision_of_the_base(
    bin_dir, server, start_server, env, name
):
    result = Command(bin_dir, env)("pull", name)
    assert files_in(result.out.strip()).keys() - {"config.json"} == {CONFIG, WEIGHTS}, result.err
    offline = start_server(name, env=env | {"HF_HUB_OFFLINE": "1"})
    assert fingerprint_of(offline) == fingerprint_of(server, "a1")


def test_lora_modules_come_from_the_hub_without_their_base(bin_dir, server, start_server, tiny, hub, env):
    started = start_server(tiny(), lora_modules="tuned=maker/adapter", env=env)
    assert fingerprint_of(started, "tuned") == fingerprint_of(server, "a1")
    pull = Command(bin_dir, env)
    assert files_in(pull("pull", "--adapter", "maker/with-config").out.strip()).keys() == {CONFIG, WEIGHTS}
    assert not any("maker/base" in seen.path for seen in hub.seen)
    assert "no adapter_config.json" in pull("pull", "--adapter", "maker/base").err
    assert "no adapter_model.safetensors" in pull("pull", "maker/weightless").err


# ---- Clients


@pytest.mark.parametrize(
    "command",
    [("generate", "--max-tokens", 4), ("chat", "--max-tokens", 4), ("score",)],
    ids=lambda each: each[0],
)
def test_a_client_names_an_adapter(lockstep, server, command):
    flags = (*command, TEXT, "--server", server.grpc_address, "--json", "--model")
    assert lockstep(*flags, "a2").objects[0]["fingerprint"] == fingerprint_of(server, "a2")
    unknown = lockstep(*flags, "absent")
    assert unknown.status == 1
    assert "absent" in unknown.err


def test_bench_names_an_adapter(lockstep, server):
    with Relay(server) as relay:
        result = lockstep("bench", "--server", relay.address, "--model", "a2", "--output-tokens", 4)
    assert result.status == 0, result.err
    assert {(each.model, each.fingerprint) for each in relay.requests} == {
        ("a2", fingerprint_of(server, "a2"))
    }


def test_verify_mixes_adapters_with_the_base(lockstep, server):
    with Relay(server) as relay:
        result = lockstep("verify", "--server", relay.address, "--tokens", 4, "--seed", 19)
    assert result.status == 0, result.out
    names = {request.model for request in relay.requests} - {""}
    assert len(names) == 8
    (line,) = (line for line in result.out.splitlines() if "8 of the server's 20 adapters" in line)
    assert set(line.partition(": ")[2].rstrip(".").split(", ")) == names


def test_verify_names_the_adapter_whose_bit_differs(lockstep, server):
    def spoil(request, responses, context):
        for response in responses:
            if getattr(request, "resume_token_ids", None) and response.tokens:
                response.tokens[-1].logprobs.raw = flipped(response.tokens[-1].logprobs.raw)
            yield response

    with Relay(server, spoil) as relay:
        result = lockstep("verify", "--server", relay.address, "--tokens", 4, "--model", "a3", "--json")
    assert result.status == 1
    assert {request.model for request in relay.requests} == {"a3"}
    assert "of a3): " in rows_of(result)["resumed"]["difference"]


class RelayThatSpoilsBatches(Relay):
    def Classify(self, request, context):
        response = self.upstream.stub.Classify(request)
        if len(request.prompts) > 1:
            response.results[1].logits[2] = flipped(response.results[1].logits[2])
        return response


def test_verify_checks_a_classifier_and_its_adapter(lockstep, start_server, folders, tmp_path):
    server = start_server(Classifier().write(tmp_path), lora_modules=f"tuned={folders['a1']}")
    rows = rows_of(lockstep("verify", "--server", server.grpc_address, "--json"))
    assert {run: (row["bits"], row["numbers"]) for run, row in rows.items()} == dict.fromkeys(
        ["cached", "batched", "combined"], ("same", (4 + 2) * 2 * 3)
    )
    with RelayThatSpoilsBatches(server) as relay:
        result = lockstep("verify", "--server", relay.address)
    assert result.status == 1
    assert "2 of 3 runs gave other bits" in result.err
    assert "request 2 (classified): logits[2]" in result.out
