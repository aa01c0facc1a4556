"""What lockstep_client pushes is served as the same weights or adapter from a folder are."""

import asyncio
import itertools
import json
import subprocess
import sys
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lockstep_client as lc
from lockstep_client import _tensors, _uploads
from support import ROOT
from support.adapters import CONFIG, WEIGHTS, read_adapter, write_adapter
from support.files import read_tensors
from support.python_client import CLIENTS
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

IDS = prompt_ids(20)
OLD = TinyModel()
NEW = TinyModel(seed=1)
# Its embedding and its head take several messages each.
LARGE = TinyModel(vocabulary=32768, dtype="float32")
NORM = "model.norm.weight"


def sample(client, **options):
    return client.generate(IDS, seed=1, max_tokens=8, **options)


def sample_of(server):
    with lc.Client(server.grpc_address) as client:
        return sample(client)


@pytest.fixture(scope="module")
def trained(bin_dir, tiny, tmp_path_factory):
    flags = {"device": "cpu", "threads": 1, "weights_dir": tmp_path_factory.getbasetemp()}
    with lc.serve(tiny(OLD), program=bin_dir / "lockstep", **flags) as server:
        yield server


@pytest.fixture
def client(trained, tiny):
    trained.client.load_weights(tiny(OLD))
    return trained.client


@pytest.fixture(params=CLIENTS)
def either(request, trained, client):
    own = CLIENTS[request.param](trained.address, admin_key=trained.admin_key)
    yield own
    own.close()


def test_a_state_dict_is_served_as_its_folder_is(either, serve, tiny):
    expected = sample_of(serve(tiny(NEW)))
    assert either.push_weights(NEW.tensors()) == lc.Loaded(expected.fingerprint, rounded_values=0)
    assert sample(either) == expected


def in_one_buffer(tensors):
    buffer = np.empty(max(tensor.size for tensor in tensors.values()), np.float32)
    for name, tensor in tensors.items():
        buffer[: tensor.size] = tensor.ravel()
        yield name, buffer[: tensor.size].reshape(tensor.shape)


def each(change):
    return lambda tensors: {name: change(tensor) for name, tensor in tensors.items()}


FORMS = {
    "pairs": lambda tensors: list(tensors.items())[::-1],
    "iterator": lambda tensors: iter(tensors.items()),
    "reused-buffer": in_one_buffer,
    "float64": each(lambda tensor: tensor.astype(np.float64)),
    "big-endian": each(lambda tensor: tensor.astype(">f4")),
    "by-columns": each(np.asfortranarray),
    "strided": each(lambda tensor: np.repeat(tensor, 2, axis=-1)[..., ::2]),
    "wrapped": lambda tensors: {f"module._orig_mod.{name}": tensor for name, tensor in tensors.items()},
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_the_tensors_does_not_matter(client, serve, tiny, form):
    fingerprint = serve(tiny(NEW)).get_model().fingerprint
    assert client.push_weights(FORMS[form](NEW.tensors())) == lc.Loaded(fingerprint, rounded_values=0)


def test_some_tensors_are_pushed_and_rounding_is_counted(client):
    norm = NEW.tensors()[NORM].astype(np.float32)
    norm[:5] *= 1 + 2**-12
    partial = client.push_weights({NORM: norm}, partial=True)
    assert partial.rounded_values == 5
    assert partial.fingerprint == client.push_weights(OLD.tensors() | {NORM: NEW.tensors()[NORM]}).fingerprint


class Fetching(dict):
    """Makes each tensor when it is asked for, as a copy from a GPU does."""

    def __init__(self, tensors, on_fetch):
        super().__init__(tensors)
        self.on_fetch = on_fetch

    def __getitem__(self, name):
        tensor = super().__getitem__(name).copy()
        self.on_fetch(tensor)
        return tensor


def test_a_push_that_fails_changes_nothing(either):
    before, tensors = sample(either), NEW.tensors()
    fetches = itertools.count(1)

    def fail_at_the_last(_):
        if next(fetches) == 2 * len(tensors):
            raise MemoryError

    for weights, error, message in [
        (Fetching(tensors, fail_at_the_last), MemoryError, None),
        ({NORM: tensors[NORM]}, lc.InvalidRequest, "missing; send the whole model"),
        (tensors | {NORM: np.full(64, np.nan)}, lc.InvalidRequest, NORM),
        (
            tensors | {NORM: np.zeros(64, complex)},
            lc.InvalidRequest,
            f"{NORM}: cannot send the type complex128",
        ),
        (tensors | {NORM: [1.0] * 64}, lc.InvalidRequest, f"{NORM}: expected a tensor"),
        (tensors.values(), lc.InvalidRequest, "weights: expected pairs"),
        ("step-1", lc.InvalidRequest, "load_weights takes a folder"),
    ]:
        with pytest.raises(error, match=message):
            either.push_weights(weights)
        assert sample(either) == before


def test_a_large_push_holds_one_tensor_at_a_time_and_waits_for_a_restart(
    start_server, tiny, tmp_path, monkeypatch
):
    server = start_server(tiny(LARGE), spool_dir=tmp_path)
    tensors, alive = read_tensors(tiny(LARGE)), []

    def note(tensor):
        assert not any(reference() is not None for reference in alive)
        alive.append(weakref.ref(tensor))

    with lc.Client(server.grpc_address) as client:
        fingerprint = client.model_info().fingerprint
        assert client.push_weights(Fetching(tensors, note)).fingerprint == fingerprint
        for module in (
            _tensors,
            _uploads,
        ):  # So that a tensor is far larger than a message, as real ones are.
            monkeypatch.setattr(module, "CHUNK_BYTES", 256 << 10)
        tracemalloc.start()
        assert client.push_weights(tensors).fingerprint == fingerprint
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak_bytes < tensors["lm_head.weight"].nbytes / 4

        server.router.kill()
        server.process.wait()
        start_server(tiny(LARGE), spool_dir=tmp_path, grpc_listen=server.grpc_address, wait=False)
        assert client.push_weights(iter(tensors.items())).fingerprint == fingerprint


def test_pushes_that_meet_take_turns(client, trained):
    async def main():
        async with lc.AsyncClient(trained.address, admin_key=trained.admin_key) as shared:
            return await asyncio.gather(*(shared.push_weights(TinyModel(seed=s).tensors()) for s in range(3)))

    fingerprints = {loaded.fingerprint for loaded in asyncio.run(main())}
    assert len(fingerprints) == 3
    assert client.model_info().fingerprint in fingerprints


@pytest.mark.parametrize("kind", CLIENTS)
def test_a_refusal_that_races_with_the_sending_keeps_its_reason(trained, kind):
    stranger = CLIENTS[kind](trained.address, patience=0)
    for _ in range(20):
        with pytest.raises(lc.Unauthenticated):
            stranger.push_weights({"lm_head.weight": np.zeros((2048, 2048))})
    stranger.close()


def test_an_adapter_is_pushed_or_loaded_and_picked_by_model(either, tmp_path):
    folder = write_adapter(tmp_path, OLD)
    config, tensors = read_adapter(folder)
    base, loaded = sample(either), either.load_adapter("loaded", folder)
    expected = sample(either, model="loaded")
    assert expected.fingerprint == loaded.fingerprint == either.model_info("loaded").fingerprint
    assert expected[0].raw_logprobs[0] != base[0].raw_logprobs[0]

    (folder / CONFIG).write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    as_peft_has_it = config | {"target_modules": set(config["target_modules"])}
    for source in [
        (folder,),
        (str(folder),),
        (tensors, as_peft_has_it),
        (iter(tensors.items()), json.dumps(config)),
    ]:
        assert either.push_adapter("pushed", *source) == loaded
        assert sample(either, model="pushed") == expected
    assert {(each.name, each.rank) for each in either.model_info().adapters} == {("loaded", 4), ("pushed", 4)}

    for name in ("loaded", "pushed"):
        either.unload_adapter(name)
        with pytest.raises(lc.NotFound):
            sample(either, model=name)
    assert sample(either) == base


def test_an_adapter_that_cannot_be_pushed_is_refused_by_name(client, tmp_path):
    config, tensors = read_adapter(write_adapter(tmp_path, OLD))
    with pytest.raises(lc.InvalidRequest, match="config: "):
        client.push_adapter("a", tensors)
    with pytest.raises(lc.InvalidRequest, match="name: "):
        client.push_adapter("", tensors, config)
    with pytest.raises(lc.LockstepError, match="use_dora"):
        client.push_adapter("a", tensors, config | {"use_dora": True})
    wrapped = {name.replace("lora_A", "base_layer"): each for name, each in tensors.items()}
    with pytest.raises(lc.InvalidRequest, match="pass the PeftModel"):
        client.push_adapter("a", tensors | wrapped, config)
    with pytest.raises(lc.InvalidRequest, match=r"pick one of \['default'\]"):
        client.push_adapter("a", tensors, {"default": types.SimpleNamespace(**config)})
    with pytest.raises(lc.InvalidRequest, match=CONFIG):
        client.push_adapter("a", tmp_path / "absent")
    whole = (tmp_path / WEIGHTS).read_bytes()
    for content in (whole[:-1], whole[:100], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        (tmp_path / WEIGHTS).write_bytes(content)
        with pytest.raises(lc.InvalidRequest, match=WEIGHTS):
            client.push_adapter("a", tmp_path)
    assert client.model_info().adapters == []


def test_a_paused_call_gets_the_weights_of_the_resume(either):
    either.pause("wait")
    assert either.model_info().paused
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(sample, either)
        try:
            loaded = either.push_weights(NEW.tensors())
            assert not held.done()
        finally:
            either.resume()
        assert held.result().fingerprint == loaded.fingerprint


@pytest.mark.full
def test_torch_and_peft_and_a_model_sharded_over_two_ranks(start_server, tiny, serve, tmp_path):
    """Processes of their own, since FSDP needs them. The script asserts the rest."""
    script = Path(__file__).with_name("pushing_rank.py")
    (tmp_path / "key").write_text("the-key")
    flags = {"spool_dir": tmp_path / "spool", "weights_dir": tmp_path, "admin_key_file": tmp_path / "key"}
    flags["spool_dir"].mkdir()
    server, folder = start_server(tiny(OLD, tied=True), **flags), tiny(NEW, tied=True)
    arguments = [server.grpc_address, "the-key", folder, serve(folder).get_model().fingerprint, tmp_path]
    env = {"PYTHONPATH": str(ROOT / "clients/python"), "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    ranks = [subprocess.Popen([sys.executable, script, str(rank), *arguments], env=env) for rank in range(2)]
    try:
        wait_until(
            lambda: any(r.poll() for r in ranks) or all(r.poll() == 0 for r in ranks), "the ranks", 500
        )
        assert [rank.poll() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
