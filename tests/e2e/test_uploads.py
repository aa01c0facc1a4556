"""After UploadWeights, a server gives the bits and the fingerprint of one started on the same tensors."""

import os
import shutil
from dataclasses import replace

import grpc
import numpy as np
import pytest

from families import qwen3_moe
from support import quantized
from support.adapters import make_adapter, save_adapter
from support.admin import load, start_upload, status_of, upload, upload_adapter, upload_messages
from support.examples import endless_request
from support.faults import kill_workers, wait_until_ready
from support.files import write_tensors
from support.marks import full
from support.observing import wait_for_metric
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

OLD, NEW = TinyModel(), TinyModel(seed=1)
EXPERTS = qwen3_moe.MODEL.having(num_experts=4, num_experts_per_tok=2)
REQUEST = endless_request(prompt_ids(20), 6)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"
Code = grpc.StatusCode


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def start(start_server, spool):
    return lambda model, **flags: start_server(model, spool_dir=spool, **({"draft": "none"} | flags))


@pytest.fixture
def cold(serve, tmp_path_factory):
    """A server that was started on a folder with these tensors."""

    def start_on(model, tensors):
        folder = model.write_without_weights(tmp_path_factory.mktemp("cold"))
        write_tensors(folder, tensors)
        return serve(folder, draft="none")

    return start_on


def assert_serves(server, fresh):
    reply, expected = server.run(REQUEST), fresh.run(REQUEST)
    assert (reply, reply.fingerprint) == (expected, expected.fingerprint)


def restart_workers(server):
    kill_workers(server)
    wait_until_ready(server)


def some(tensors, *names):
    return {name: tensors[name] for name in names}


def fused(tensors):
    """As transformers holds experts in memory."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for block in {name.split(".experts.")[0] for name in tensors.keys() - result.keys()}:
        gate, up, down = (
            np.stack([tensors[f"{block}.experts.{expert}.{part}_proj.weight"] for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        result[f"{block}.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        result[f"{block}.experts.down_proj"] = down
    return result


# ---- Whole models


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_whole_model_needs_no_folder_and_outlives_the_workers(start, serve, tiny, tmp_path, spool, ranks):
    server = start(OLD.write(tmp_path / "model"), tensor_parallel=ranks)
    first = server.run(REQUEST)
    shutil.rmtree(tmp_path / "model")
    fresh = serve(tiny(NEW), draft="none")
    assert upload(server, NEW.tensors()) == fresh.get_model().fingerprint != first.fingerprint
    assert_serves(server, fresh)
    restart_workers(server)
    assert_serves(server, fresh)

    assert upload(server, OLD.tensors()) == first.fingerprint
    assert server.run(REQUEST) == first
    wait_until(lambda: len(list(spool.rglob("*.safetensors"))) == 1, "the first upload's removal")
    assert server.stop() == 0
    assert not any(spool.iterdir())


def test_every_float_type_is_cast_as_a_folder_would_be(start, serve, tiny):
    server = start(tiny(OLD))
    for dtype in ("float16", "float32", "float64"):
        model = replace(NEW, dtype=dtype)
        reply = start_upload(server, upload_messages(model.tensors())).result()
        assert reply.fingerprint == serve(tiny(model), draft="none", dtype="bf16").get_model().fingerprint
        values = np.concatenate([tensor.ravel() for tensor in model.tensors().values()])
        assert reply.rounded_values == np.count_nonzero(values.astype("bfloat16").astype(dtype) != values)


def test_names_are_taken_as_a_trainers_state_dict_has_them(start, serve, tiny):
    old = EXPERTS.sized(tied=True)
    new = old.sized(seed=1)
    server, expected = start(tiny(old), tensor_parallel=2), serve(tiny(new)).get_model().fingerprint
    state = fused(new.tensors())
    state |= {HEAD: state[EMBEDDING], "v_head.summary.weight": state[NORM]}
    assert upload(server, {f"_orig_mod.module.{name}": tensor for name, tensor in state.items()}) == expected
    del state[EMBEDDING]
    assert upload(server, state) == expected


def test_messages_may_be_cut_anywhere(start, serve, tiny):
    server = start(tiny(OLD))
    header, first, *rest = upload_messages(NEW.tensors(), piece_bytes=127)
    header.data, first.data = first.data, b""
    last = type(header)(data=b"".join(message.data for message in rest[50:]))
    reply = start_upload(server, [header, first, *rest[:50], last]).result()
    assert reply.fingerprint == serve(tiny(NEW), draft="none").get_model().fingerprint


@pytest.mark.parametrize(("name", "ranks"), [("fp8_block/experts", 2), full("gptq_desc_act/experts", 1)])
def test_a_quantised_model_goes_there_and_back(start, start_server, tiny, name, ranks):
    old = quantized.MODELS[name]
    old = replace(old, model=old.model.sized(tied=True))
    new = replace(old, model=old.model.sized(seed=1), seed=1)
    server = start(tiny(old), tensor_parallel=ranks, draft="self")
    first, tensors = server.run(REQUEST), new.tensors()
    upload(server, tensors)
    assert_serves(server, start_server(tiny(new), draft="none"))

    scales = next(each for each in tensors if ".experts.1." in each and "scale" in each)
    module = [each for each in tensors if each.startswith(scales.rpartition(".")[0] + ".")]
    for names, partial in [(tensors, False), (module, True)]:
        sent = some(tensors, *(each for each in names if each != scales))
        code, message = status_of(lambda sent=sent, partial=partial: upload(server, sent, partial=partial))
        assert code == Code.INVALID_ARGUMENT
        assert scales.rpartition(".")[2] in message

    back = old.tensors()
    assert upload(server, some(back, *module), partial=True) != first.fingerprint
    assert upload(server, some(back, *(back.keys() - module)), partial=True) == first.fingerprint
    assert server.run(REQUEST) == first


def test_an_upload_goes_on_after_a_death_and_mends_a_stranded_server(start, serve, tiny, faults, tmp_path):
    server = start(OLD.write(tmp_path / "model"), tensor_parallel=2, **faults.flags)
    for point, model in [("read", NEW), ("switch", OLD)]:
        faults.crash_at(point, rank=1)
        upload(server, model.tensors())
        wait_for_metric(server, "worker_restarts_total", 1 + (point == "switch"))
        wait_until_ready(server)
        assert_serves(server, serve(tiny(model), draft="none"))

    for each in (tmp_path / "spool").iterdir():
        shutil.rmtree(each)
    shutil.rmtree(tmp_path / "model")
    kill_workers(server)
    wait_for_metric(server, "stranded", 1)
    assert (
        status_of(lambda: upload(server, some(NEW.tensors(), NORM), partial=True))[0]
        == Code.FAILED_PRECONDITION
    )
    upload(server, NEW.tensors())
    assert_serves(server, serve(tiny(NEW), draft="none"))


# ---- Some tensors


@pytest.mark.parametrize(("ranks", "underneath"), [(1, "start"), (2, "upload"), full(2, "load")])
def test_partial_uploads_add_up_and_copy_no_model(
    start, cold, tiny, spool, tmp_path_factory, ranks, underneath
):
    server = start(tiny(OLD), tensor_parallel=ranks, weights_dir=tmp_path_factory.getbasetemp())
    base = OLD if underneath == "start" else replace(OLD, seed=9, shards=2)
    if underneath == "upload":
        upload(server, base.tensors())
    if underneath == "load":
        load(server, tiny(base))
    served = base.tensors()
    for seed, names in enumerate([(DOWN, NORM), (HEAD,), (NORM,), (DOWN,), (NORM,)], start=1):
        sent = some(replace(OLD, seed=seed).tensors(), *names)
        upload(server, sent, partial=True)
        served |= sent
    fresh = cold(OLD, served)
    assert_serves(server, fresh)
    restart_workers(server)
    assert_serves(server, fresh)

    kept = [*some(served, DOWN, NORM, HEAD).values(), *(served.values() if underneath == "upload" else [])]
    files = list(spool.glob("*/*/*.safetensors"))
    assert len(files) == 2 + (underneath == "upload")
    assert sum(path.stat().st_size - 4096 for path in files) == sum(tensor.nbytes for tensor in kept)


def test_the_later_of_two_spellings_wins(start, cold, tiny):
    server, served = start(tiny(EXPERTS)), EXPERTS.tensors()
    block = [name for name in served if "layers.1.mlp.experts." in name]
    one = next(name for name in block if "experts.2.up_proj" in name)
    for seed, names, spell in [
        (1, [one], dict),
        (2, block, fused),
        (3, [one], lambda sent: {f"module.{one.removeprefix('model.')}": sent[one]}),
        (4, [NORM], dict),
    ]:
        sent = some(EXPERTS.sized(seed=seed).tensors(), *names)
        served |= sent
        assert upload(server, spell(sent), partial=True) == cold(EXPERTS, served).get_model().fingerprint


def test_a_shard_of_a_stack_is_not_taken_for_the_first_experts(start, tiny):
    server, stacks = start(tiny(EXPERTS)), fused(EXPERTS.sized(seed=1).tensors())
    before = server.get_model().fingerprint
    for name in (f"model.layers.1.mlp.experts.{part}_proj" for part in ("gate_up", "down")):
        code, message = status_of(lambda name=name: upload(server, {name: stacks[name][2:]}, partial=True))
        assert (code, f"tensors: {name}: holds 2 experts" in message) == (Code.INVALID_ARGUMENT, True)
    assert server.get_model().fingerprint == before


@pytest.mark.parametrize("stored", [[EMBEDDING], [EMBEDDING, HEAD], full([HEAD])])
def test_a_tied_head_follows_its_embedding(start, cold, tmp_path, stored):
    model = replace(OLD, tied=True)
    tensors = model.tensors()
    first, second = tensors.pop(EMBEDDING), NEW.tensors()[EMBEDDING]
    write_tensors(model.write(tmp_path / "model"), tensors | dict.fromkeys(stored, first))
    server = start(tmp_path / "model", tensor_parallel=2)
    before, fresh = server.get_model().fingerprint, cold(model, tensors | {EMBEDDING: second})
    for names in ([EMBEDDING], [HEAD], [HEAD, EMBEDDING]):
        upload(server, dict.fromkeys(names, second), partial=True)
        assert_serves(server, fresh)
        assert upload(server, {EMBEDDING: first}, partial=True) == before
    assert upload(server, some(tensors, NORM), partial=True) == before
    _, message = status_of(lambda: upload(server, {EMBEDDING: first, HEAD: second}, partial=True))
    assert message == f"tensors: {HEAD}: differs from the embedding, to which it is tied"


def test_a_head_that_is_tied_only_in_the_configuration_stays_its_own(start, cold, tmp_path):
    model, sent = replace(OLD, tied=True), some(NEW.tensors(), EMBEDDING)
    write_tensors(model.write(tmp_path / "model"), OLD.tensors())
    server = start(tmp_path / "model")
    upload(server, sent, partial=True)
    assert_serves(server, cold(model, OLD.tensors() | sent))


def test_a_partial_upload_is_not_laid_over_a_folder_that_has_changed(start, cold, tmp_path):
    folder = OLD.write(tmp_path / "model")
    server, sent = start(folder, weights_dir=tmp_path), some(replace(OLD, seed=2).tensors(), NORM)
    before = server.run(REQUEST)
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\0\0")
    for change in (lambda: None, lambda: NEW.write_weights(folder)):
        change()
        code, message = status_of(lambda: upload(server, sent, partial=True))
        assert code == Code.FAILED_PRECONDITION
        assert "have changed since they were loaded" in message
        assert server.run(REQUEST) == before
    load(server, folder)
    upload(server, sent, partial=True)
    assert_serves(server, cold(OLD, NEW.tensors() | sent))


def test_a_partial_upload_is_not_laid_over_what_stranded_workers_have_loaded(start, tmp_path):
    server = start(OLD.write(tmp_path / "model"))
    NEW.write_weights(tmp_path / "model")
    kill_workers(server)
    wait_for_metric(server, "stranded", 1)
    assert (
        status_of(lambda: upload(server, some(NEW.tensors(), NORM), partial=True))[0]
        == Code.FAILED_PRECONDITION
    )


# ---- Adapters


@pytest.mark.parametrize("ranks", [full(1), 2])
def test_an_adapter_equals_its_folder_and_outlives_the_workers(start, serve, tiny, tmp_path, spool, ranks):
    name, adapter = "../a b", make_adapter(OLD)
    fresh = serve(tiny(OLD), draft="none", lora_modules=f"a={save_adapter(tmp_path / 'a', *adapter)}")
    expected = fresh.run(endless_request(prompt_ids(20), 6, model="a"))
    server, request = start(tiny(OLD), tensor_parallel=ranks), endless_request(prompt_ids(20), 6, model=name)
    assert upload_adapter(server, name, *make_adapter(OLD, seed=1)) != expected.fingerprint
    assert upload_adapter(server, name, *adapter) == expected.fingerprint

    code, message = status_of(
        lambda: upload_adapter(server, name, adapter[0] | {"use_dora": True}, adapter[1])
    )
    assert code == Code.INVALID_ARGUMENT
    assert message.startswith("adapter_config_json: use_dora")
    assert server.run(request) == expected
    restart_workers(server)
    assert server.run(request) == expected
    assert len(list(spool.rglob("*.safetensors"))) == 1
