"""The weights of recurrent layers: their types, their shares among ranks, new ones, adapters and codes."""

import re
from dataclasses import replace

import numpy as np
import pytest

import families
from support.adapters import make_adapter, save_adapter
from support.admin import load, load_adapter, status_of, upload
from support.examples import assert_same_model, changed, endless_request
from support.files import write_tensors
from support.marks import full, full_unless
from support.modes import FASTEST, flags_of
from support.quantized import SCHEMES, QuantizedModel
from support.tiny_tokenizer import prompt_ids

DENSE, SPARSE, NEXT = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"
MODEL = families.model(DENSE)
NET = "model.layers.2.linear_attn"
REQUEST = endless_request(prompt_ids(20), 8, logprobs={"prompt_from": 1, "top": 3})
WORKERS_WARNING = re.compile(r"lockstep-worker.*warning")
# Tensors that no text passes through.
SPARE = dict.fromkeys(
    ["mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight_scale_inv", "model.visual.pos_embed.weight"],
    np.ones((8, 8), np.float32),
) | {"mtp.layers.0.mlp.experts.gate_up_proj": np.ones((2, 8, 8), np.float32)}


def write(folder, model, replaced):
    write_tensors(model.write_without_weights(folder), model.tensors() | replaced)
    return folder


@pytest.mark.parametrize("ending", ["A_log", "norm.weight"])
def test_what_is_stored_in_fp32_beside_bf16_is_not_rounded(serve, start_server, tiny, tmp_path, ending):
    stored = MODEL.tensors()[f"{NET}.{ending}"]
    assert stored.dtype == np.float32
    rounded = write(tmp_path, MODEL, {f"{NET}.{ending}": stored.astype("bfloat16")})
    assert start_server(rounded, draft="none").run(REQUEST) != serve(tiny(MODEL), draft="none").run(REQUEST)


def test_a_convolution_of_another_shape_is_named(failed_start, tmp_path):
    name = f"{NET}.conv1d.weight"
    log = failed_start(write(tmp_path, MODEL, {name: MODEL.tensors()[name].reshape(4, 1, -1)}))
    assert f"{name}: its shape is [4, 1, 384], but config.json makes it [384, 1, 4]" in log


def test_more_ranks_than_value_heads_are_refused(failed_start, tiny):
    log = failed_start(tiny(MODEL.sized(value_heads=2)), tensor_parallel=3)
    assert "which has 2 linear value heads; the sizes that work are 1 to 2" in log


# ---- New weights


def test_each_small_tensor_is_replaced_and_put_back(start_server, tiny, tmp_path):
    server = start_server(tiny(MODEL), tensor_parallel=2, draft="none", spool_dir=tmp_path)
    old, new = MODEL.tensors(), MODEL.sized(seed=1).tensors()
    names = [f"{NET}.{ending}" for ending in ("conv1d.weight", "A_log", "dt_bias", "norm.weight")]
    replies = [server.run(REQUEST)]
    for name in names:
        upload(server, {name: new[name]}, partial=True)
        replies.append(server.run(REQUEST))
        assert replies[-1] != replies[-2], name
    assert_same_model(
        server, start_server(write(tmp_path / "cold", MODEL, {name: new[name] for name in names}))
    )
    assert upload(server, {name: old[name] for name in names}, partial=True) == replies[0].fingerprint
    assert server.run(REQUEST) == replies[0]


def test_the_multi_token_head_and_the_vision_tower_are_left_unloaded(serve, start_server, tiny, tmp_path):
    model = families.model(SPARSE)
    first, second = write(tmp_path / "first", model, SPARE), write(tmp_path / "second", model.draft(), SPARE)
    server = start_server(first, draft="none", weights_dir=tmp_path, spool_dir=tmp_path)
    assert_same_model(server, serve(tiny(model), draft="none"))
    fingerprint = server.get_model().fingerprint
    assert load(server, second) != fingerprint
    assert upload(server, model.tensors() | SPARE) == fingerprint
    assert upload(server, SPARE, partial=True) == fingerprint
    assert not WORKERS_WARNING.search(server.log)


# ---- Adapters. golden.lora has PEFT's numbers for one on every matrix.


def test_an_adapter_on_a_convolution_is_refused_and_one_on_the_tower_left_out(start_server, tiny, tmp_path):
    server = start_server(tiny(MODEL), draft="none", weights_dir=tmp_path)
    config, tensors = make_adapter(MODEL)

    def load_with(module):
        extra = {f"base_model.model.{module}.lora_{half}.weight": SPARE["mtp.fc.weight"] for half in "AB"}
        return load_adapter(server, "a", save_adapter(tmp_path / module, config, tensors | extra))

    assert "conv1d: an adapter on a convolution" in status_of(lambda: load_with(f"{NET}.conv1d"))[1]
    fingerprint = load_with("model.visual.blocks.0.attn.qkv")
    assert load_adapter(server, "b", save_adapter(tmp_path / "text", config, tensors)) == fingerprint


# ---- Quantised weights

# What the published checkpoints leave as it is.
SKIPPED = r"lm_head|in_proj_(a|b|ba)$|shared_expert_gate"
LISTED = (f"{NET}.conv1d", "mtp.fc", "model.visual.merger")


def quantised(family, scheme, skipped=SKIPPED):
    model = families.model(family)
    if family != DENSE:
        model = model.having(num_experts=4, moe_intermediate_size=128, shared_expert_intermediate_size=128)
    return QuantizedModel(model.sized(intermediate=128), SCHEMES[scheme], skipped, LISTED)


# Blocks of 128 outputs span heads, and the queries and keys of a recurrent layer.
QUANTISED = {
    "fp8/next": quantised(NEXT, "fp8_block"),
    "fp8/experts": quantised(SPARSE, "fp8_block"),
    "gptq/only_experts": quantised(SPARSE, "gptq", "lm_head|attn|shared_expert"),
    "gptq/next": quantised(NEXT, "gptq_zeros"),
    "awq/dense": quantised(DENSE, "awq"),
    "awq/plain_z_and_keys": quantised(DENSE, "awq", f"{SKIPPED}|in_proj_z|k_proj"),
    "ct_int4/all": quantised(SPARSE, "ct_int4", "lm_head"),
    "ct_fp8/all": quantised(NEXT, "ct_fp8_channel", "lm_head"),
}


@pytest.mark.parametrize(
    "name", full_unless(lambda name: name in ("fp8/next", "awq/plain_z_and_keys"), QUANTISED)
)
def test_a_quantised_checkpoint_has_the_bits_of_its_twin(start_server, tiny, tmp_path, name):
    model = QUANTISED[name]
    adapter = save_adapter(tmp_path / "adapter", *make_adapter(model.model))
    coded = start_server(tiny(model), tensor_parallel=3, draft="self", weights_dir=tmp_path)
    twin = start_server(tiny(model.twin()), draft="none", weights_dir=tmp_path)
    for server in (coded, twin):
        load_adapter(server, "tuned", adapter)
    for request in (REQUEST, changed(REQUEST, model="tuned")):
        assert coded.run(request) == twin.run(request)
    assert not WORKERS_WARNING.search(coded.log)


@pytest.mark.parametrize(
    ("family", "mode"), [(DENSE, FASTEST[2]), full(NEXT, FASTEST[1]), full(SPARSE, FASTEST[0])]
)
def test_a_mode_has_the_same_bits_with_ranks_and_drafts(start_server, tiny, family, mode):
    folder = tiny(families.model(family))
    busy = start_server(folder, tensor_parallel=3, draft="self", max_batch_tokens=16, **flags_of(mode))
    assert_same_model(busy, start_server(folder, draft="none", **flags_of(mode)))


@pytest.mark.parametrize("module", ["linear_attn.in_proj_a", full("mlp.shared_expert_gate")])
def test_quantize_spares_the_small_projections(start_server, tiny, tmp_path, module):
    """A change of one weight, far below a step of int4, must still be seen."""
    model, name = replace(families.model(SPARSE), dtype="float32"), f"model.layers.0.{module}.weight"
    weights = model.tensors()[name]
    weights[0, np.abs(weights[0]).argmin()] += 1e-4
    folders = tiny(model), write(tmp_path, model, {name: weights})
    one, other = (start_server(folder, quantize="int4", draft="none").run(REQUEST) for folder in folders)
    assert one != other
