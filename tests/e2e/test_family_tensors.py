"""Which tensors a folder may hold beside the model's, and what is said of one that is missing."""

import re

import numpy as np
import pytest

import families
from support.examples import assert_same_model
from support.files import write_tensors
from support.tiny_model import TinyModel

LAYER = "model.layers.1"
GLM, GEMMA4, QWEN = (families.model(name) for name in ("glm4_moe", "gemma4_text", "qwen3_moe"))
RELEASED = ["llama2", "mistral", "qwen2", "qwen3", "gpt2"]


def ones(*names):
    return dict.fromkeys(names, np.ones(8, np.float32))


def only_in(larger, model):
    names = {weight.name for weight in model.weights()}
    return {name: each for name, each in larger.tensors().items() if name not in names}


def multi_token_layer():
    parts = ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.norm", "shared_head.head")
    own = ones(*(f"model.layers.{GLM.layers}.{part}.weight" for part in parts))
    return only_in(GLM.sized(layers=GLM.layers + 1), GLM) | own


def write(folder, model, extra):
    write_tensors(model.write(folder), model.tensors() | extra)
    return folder


ROPE_TABLES = ones("model.rotary_emb.inv_freq", f"{LAYER}.self_attn.rotary_emb.inv_freq")
HARMLESS = {
    "RoPE tables": (QWEN, lambda: ROPE_TABLES),
    "GLM's layer for a second token": (GLM.having(num_nextn_predict_layers=1), multi_token_layer),
    "keys and values of layers that share": (
        GEMMA4,
        lambda: only_in(GEMMA4.having(num_kv_shared_layers=0), GEMMA4),
    ),
    "a copy of a tied head": (
        GEMMA4,
        lambda: {"lm_head.weight": GEMMA4.tensors()["model.embed_tokens.weight"]},
    ),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_a_harmless_tensor_changes_nothing(serve, start_server, tiny, tmp_path, case):
    model, extra = HARMLESS[case]
    assert extra()
    server = start_server(write(tmp_path, model, extra()), draft="none")
    assert_same_model(server, serve(tiny(model), draft="none"))
    assert "warning" not in server.log


# Each would change the numbers of a model that had a use for it.
UNEXPECTED = {
    f"{LAYER}.self_attn.q_proj.bias": QWEN,
    f"{LAYER}.mlp.experts.8.up_proj.weight": QWEN,
    f"{LAYER}.mlp.experts.0.up_proj.weight_scale_inv": QWEN,
    f"{LAYER}.mlp.shared_expert.up_proj.weight": QWEN,
    "model.layers.2.input_layernorm.weight": QWEN,
    f"{LAYER}.self_attn.o_proj.bias": GLM,
    f"model.layers.{GLM.layers + 1}.input_layernorm.weight": GLM.having(num_nextn_predict_layers=1),
    # A layer after the last is for a second token only if it has the tensors of one.
    f"model.layers.{GLM.layers}.input_layernorm.weight": GLM.having(num_nextn_predict_layers=1),
    f"{LAYER}.self_attn.v_proj.weight": GEMMA4,
    f"{LAYER}.input_layernorm.weight": families.model("olmo2"),
    f"{LAYER}.mlp.experts.down_proj_scales": families.model("gpt_oss"),
}


@pytest.mark.parametrize("name", UNEXPECTED)
def test_a_tensor_that_the_settings_do_not_call_for_stops_the_start(failed_start, tmp_path, name):
    assert name in failed_start(write(tmp_path, UNEXPECTED[name], ones(name)))


def test_experts_that_are_stored_twice_stop_the_start(failed_start, tmp_path):
    assert "also stored as" in failed_start(write(tmp_path, QWEN, QWEN.sized(fused=True).tensors()))


@pytest.mark.parametrize("family", RELEASED)
def test_a_released_family_only_warns(serve, start_server, tiny, tmp_path, family):
    server = start_server(write(tmp_path, TinyModel(family), ones("value_head.weight")), draft="none")
    assert "value_head.weight" in server.log
    assert_same_model(server, serve(tiny(family=family), draft="none"))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama2", f"{LAYER}.mlp.up_proj.weight_scale"),
        ("mistral", f"{LAYER}.mlp.up_proj.scales"),
        ("qwen2", f"{LAYER}.self_attn.q_proj.input_scale"),
        ("qwen3", f"{LAYER}.mlp.down_proj.weight_scale_inv"),
        ("gpt2", "transformer.h.1.mlp.c_fc.SCB"),
    ],
)
def test_a_quantisations_scale_stops_a_released_family_too(failed_start, tmp_path, family, name):
    assert name in failed_start(write(tmp_path, TinyModel(family), ones("a_first.weight", name)))


DAMAGED = {
    "qwen3_moe": f"{LAYER}.mlp.experts.7.down_proj.weight",
    "mixtral": f"{LAYER}.block_sparse_moe.experts.3.w3.weight",
    "granitemoe": f"{LAYER}.block_sparse_moe.output_linear.weight",
    "gpt_oss": f"{LAYER}.mlp.experts.gate_up_proj_bias",
    "glm4_moe": f"{LAYER}.mlp.gate.e_score_correction_bias",
    "gemma4_text": f"{LAYER}.experts.gate_up_proj",
    "phi3": f"{LAYER}.self_attn.qkv_proj.weight",
}


@pytest.mark.parametrize("family", DAMAGED)
def test_a_tensor_that_is_short_long_or_missing_is_named(failed_start, tmp_path, family):
    model, name = families.model(family), DAMAGED[family]
    tensors = model.tensors()
    right = tensors.pop(name)
    for wrong in (right[:-1], np.concatenate([right, right[:1]])):
        assert name in failed_start(write(tmp_path, model, {name: wrong}))
    write_tensors(tmp_path, tensors)
    # A stack that is missing may be asked for in any of its layouts.
    assert re.search(rf"{LAYER}\.\S*{name.split('.')[3]}", failed_start(tmp_path))
