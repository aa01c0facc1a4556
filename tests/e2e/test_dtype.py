"""A folder that is cast at load has the bits and the fingerprint of one that was cast and saved."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from support import published
from support.admin import load
from support.examples import assert_same_model, draft_counts, endless_request
from support.files import read_tensors, write_tensors
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

REQUEST = endless_request(prompt_ids(20), 8, logprobs={"prompt_from": 0})
DOWN = "model.layers.1.mlp.down_proj.weight"
# Ties that go down and up, subnormals of both small types, and numbers that become zero.
EDGES = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, -(2**-26), 1e-39, 2**-134]


def write(model, folder, edit):
    write_tensors(model.write(folder), {name: edit(name, each) for name, each in model.tensors().items()})
    return folder


def with_edges(_, tensor):
    tensor.flat[: len(EDGES)] = EDGES
    return tensor


@pytest.mark.parametrize(
    ("model", "flag", "dtype", "ranks"),
    [
        (TinyModel("qwen2.5", dtype="float32"), "bf16", "bfloat16", 2),
        (TinyModel("gpt2", dtype="float32"), "half", "float16", 3),
        (TinyModel("qwen3"), "float32", "float32", 1),
        (TinyModel(dtype="float16"), "bfloat16", "bfloat16", 1),
        (TinyModel(dtype="float64"), "auto", "float32", 2),
    ],
    ids=["f32 to bf16", "f32 to f16", "bf16 to f32", "f16 to bf16", "f64 to f32"],
)
def test_a_cast_at_load_is_that_of_numpy(start_server, tmp_path, model, flag, dtype, ranks):
    stored = write(model, tmp_path / "stored", with_edges)
    saved = write(model, tmp_path / "saved", lambda name, each: with_edges(name, each).astype(dtype))
    flags = {"draft": "self", "draft_tokens": 2}
    server = start_server(stored, dtype=flag, tensor_parallel=ranks, **flags)
    assert_same_model(server, start_server(saved, **flags))
    assert draft_counts([server.run(REQUEST)])[0] > 0


def test_a_number_that_would_become_infinite_is_refused(failed_start, tmp_path):
    def edit(name, tensor):
        tensor.flat[-1] = {DOWN: -65520}.get(name, 65519)
        return tensor

    log = failed_start(write(TinyModel(dtype="float32"), tmp_path, edit), dtype="f16", tensor_parallel=2)
    assert f"{DOWN}: holds -65520, which is too large for F16" in log


def test_a_head_that_rounds_to_the_embedding_is_tied(serve, start_server, tiny, tmp_path):
    model = TinyModel(tied=True)
    tensors = {name: each.astype(np.float32) for name, each in model.tensors().items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * np.float32(1 + 2**-12)
    write_tensors(model.write(tmp_path), tensors)
    assert_same_model(start_server(tmp_path, dtype="bf16"), serve(tiny(model), draft="none"))


def test_a_server_in_f32_takes_new_weights_unrounded(serve, start_server, tiny, tmp_path_factory):
    trained = tiny(dtype="float32", seed=1)
    server = start_server(tiny(), dtype="f32", weights_dir=tmp_path_factory.getbasetemp())
    load(server, trained)
    assert_same_model(server, serve(trained, draft="none"))


def test_new_weights_take_the_type_of_each_served_tensor(start_server, tiny, tmp_path, tmp_path_factory):
    def mixed(name, tensor):
        return tensor.astype("float32" if "norm" in name else "float16" if "k_proj" in name else "bfloat16")

    old = TinyModel(dtype="float32")
    new = replace(old, seed=1)
    flags = {"tensor_parallel": 2, "weights_dir": tmp_path_factory.getbasetemp()}
    server = start_server(write(old, tmp_path / "old", mixed), **flags)
    load(server, tiny(new))
    assert_same_model(server, start_server(write(new, tmp_path / "new", mixed)))


def test_cuda_casts_to_bf16_and_refuses_other_types(start_server, failed_start, emulated_dir, tiny):
    model = TinyModel(hidden=64, heads=1, kv_heads=1, head_size=64, layers=1, dtype="float32")
    flags = {"bin_dir": emulated_dir, "device": "cuda", "draft": "none", "frozen_seconds": 600}
    flags |= {"kv_cache_tokens": 64, "max_context": 64, "max_sequences": 1}
    assert "--dtype: f32 is not supported on CUDA" in failed_start(tiny(model), dtype="float", **flags)
    assert_same_model(
        start_server(tiny(model), dtype="bf16", **flags), start_server(tiny(model, dtype="bfloat16"), **flags)
    )


@pytest.mark.full
@pytest.mark.parametrize("stored", ["float32", "float64"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_cast_at_load_is_that_of_torch(start_server, tmp_path, stored, dtype):
    import torch
    from safetensors.torch import save_file

    def edit(name, tensor):
        # Just above a tie, by less than a float can hold.
        tensor.flat[-2:] = [1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40]
        tensor.flat[20:60] *= np.logspace(0, -44, 40)
        return with_edges(name, tensor)

    folder = write(TinyModel(dtype=stored), tmp_path / "stored", edit)
    saved = shutil.copytree(folder, tmp_path / "saved")
    cast = {name: torch.tensor(each).to(getattr(torch, dtype)) for name, each in read_tensors(folder).items()}
    save_file(cast, saved / "model.safetensors")
    assert_same_model(start_server(folder, dtype=dtype), start_server(saved))


@pytest.mark.full
def test_a_published_model_saved_in_fp32_keeps_its_fingerprint(start_server, tmp_path):
    from transformers import AutoModelForCausalLM

    folder = published.folder(published.SMOL_135M_INSTRUCT)
    AutoModelForCausalLM.from_pretrained(folder, dtype="float32").save_pretrained(tmp_path)
    server = start_server(folder, weights_dir=tmp_path)
    before = server.run(REQUEST)
    assert load(server, tmp_path) == before.fingerprint
    assert server.run(REQUEST) == before
    (tmp_path / "model.safetensors").unlink()
