"""A scheme that is not supported, or tensors that do not fit theirs, stop the start and are named."""

import shutil

import numpy as np
import pytest

from support import quantized
from support.files import edit_json
from support.quantized.folder import editing
from support.quantized.stored import Stored, rounded

DOWN = "model.layers.1.mlp.down_proj"
EXPERT = "model.layers.1.mlp.experts.3.up_proj"
STACK = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda name: shutil.copytree(tiny(quantized.MODELS[name]), tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("fp8_tensor", {"quant_method": "modelopt"}, "modelopt"),
        ("fp8_block", {"fmt": "e5m2"}, "e5m2"),
        ("fp8_block", {"weight_block_size": [128]}, "weight_block_size"),
        ("fp8_block", {"weight_block_size": [64, 128]}, "weight_scale_inv"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"bits": 8}, "bits"),
        ("gptq", {"bits": 3}, "bits"),
        ("gptq", {"bits": 8}, "qweight"),
        ("gptq", {"group_size": 16}, "group_size"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("ct_int4", {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        ("ct_int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct_int4", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
    ],
    ids=str,
)
def test_a_setting_is_refused_by_name(failed_start, copy_of, name, changes, words):
    folder = copy_of(name)
    edit_json(folder / "config.json", quantization_config=quantized.MODELS[name].quantization() | changes)
    assert words in failed_start(folder)


@pytest.mark.parametrize("name", ["fp8_block", "gptq", "mxfp4"])
def test_codes_without_a_scheme_are_refused(failed_start, copy_of, name):
    folder = copy_of(name)
    edit_json(folder / "config.json", "quantization_config")
    assert "quantization_config" in failed_start(folder)


def missing(tensor):
    return None


def one_row_short(tensor):
    return tensor.holding(tensor.data[:-1])


def transposed(tensor):
    return tensor.holding(tensor.data.T)


def as_e5m2(tensor):
    return Stored("F8_E5M2", tensor.data)


def ending_in(value):
    def change(tensor):
        tensor.data.flat[-1] = value
        return tensor

    change.__name__ = f"ending_in_{value}"
    return change


def all_in_one_group(tensor):
    return tensor.holding(np.zeros_like(tensor.data))


@pytest.mark.parametrize(
    ("name", "key", "change"),
    [
        ("fp8_block", f"{DOWN}.weight_scale_inv", missing),
        ("fp8_block", f"{DOWN}.weight_scale_inv", transposed),
        ("fp8_block", f"{DOWN}.weight_scale_inv", ending_in(np.nan)),
        ("fp8_block", f"{DOWN}.weight", as_e5m2),
        ("fp8_block/experts", f"{EXPERT}.weight_scale_inv", one_row_short),
        ("ct_fp8_channel", f"{DOWN}.weight_scale", one_row_short),
        ("ct_w8a8", f"{DOWN}.weight_scale", missing),
        ("ct_int4_zeros", f"{DOWN}.weight_zero_point", missing),
        ("ct_int4_zeros", f"{DOWN}.weight_scale", transposed),
        ("ct_int4_zeros", f"{DOWN}.weight_shape", ending_in(383)),
        ("ct_int4_zeros_actorder", f"{DOWN}.weight_g_idx", missing),
        ("awq", f"{DOWN}.qzeros", one_row_short),
        ("awq", f"{DOWN}.scales", ending_in(np.inf)),
        ("gptq_desc_act", f"{DOWN}.g_idx", missing),
        ("gptq_desc_act", f"{DOWN}.g_idx", one_row_short),
        ("gptq_desc_act", f"{DOWN}.g_idx", ending_in(-1)),
        ("gptq_desc_act", f"{DOWN}.g_idx", ending_in(12)),
        ("gptq_desc_act/experts", f"{EXPERT}.g_idx", all_in_one_group),
        ("mxfp4", f"{STACK}_scales", missing),
        ("mxfp4", f"{STACK}_scales", one_row_short),
        ("mxfp4", f"{STACK}_scales", ending_in(255)),
        ("mxfp4", f"{STACK}_scales", ending_in(254)),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(failed_start, copy_of, name, key, change):
    folder = copy_of(name)
    with editing(folder) as tensors:
        if changed := change(tensors.pop(key)):
            tensors[key] = changed
    assert key in failed_start(folder)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("fp8_block/plain_parts", "model.layers.0.self_attn.k_proj.weight_scale_inv"),
        ("fp8_block/experts", "model.layers.1.mlp.gate.weight_scale_inv"),
        ("fp8_block", f"{DOWN}.weight_scale"),  # Beside weight_scale_inv.
        ("ct_fp8_channel", f"{DOWN}.weight_global_scale"),
        ("gptq", "lm_head.scales"),
        ("ct_int4_zeros", f"{DOWN}.weight_chan_scale"),
    ],
)
def test_a_scale_that_nothing_uses_is_refused(failed_start, copy_of, name, key):
    """Even by Llama, which only warns of other tensors that it does not expect."""
    folder = copy_of(name)
    with editing(folder) as tensors:
        tensors[key] = rounded("F32", np.ones((1, 1)))
    assert key in failed_start(folder)


def test_a_quantised_checkpoint_is_not_quantised_again(failed_start, tiny):
    log = failed_start(tiny(quantized.MODELS["fp8_block"]), quantize="int4")
    assert "--quantize" in log
    assert "fp8" in log
