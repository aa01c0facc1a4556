"""Every family loads quantised, and so do the rarer ways to store a quantised module."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

import families
from support import quantized
from support.admin import load, status_of
from support.examples import endless_request
from support.files import edit_json, read_json, write_json
from support.marks import full_unless
from support.quantized import SCHEMES, QuantizedModel
from support.quantized.folder import editing
from support.quantized.rounding import Grid
from support.quantized.schemes import CompressedInt, CompressedMixture, Fp8, Gptq, Packed, Scheme
from support.quantized.stored import rounded
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

REQUEST = endless_request(prompt_ids(20), 8, logprobs={"prompt_from": 1, "top": 3})
GPTQ = Gptq(Grid(4, 32))


@pytest.fixture
def assert_has_its_twins_bits(start_server, tiny):
    def check(model, folder=None):
        server = start_server(folder or tiny(model), tensor_parallel=2, draft="self")
        assert server.run(REQUEST) == start_server(tiny(model.twin()), draft="none").run(REQUEST)
        return server

    return check


@pytest.mark.parametrize("family", full_unless(lambda name: name in ("gemma4_text", "olmo2"), families.NAMES))
def test_a_family_with_parts_that_run_apart(assert_has_its_twins_bits, family):
    assert_has_its_twins_bits(
        QuantizedModel(families.model(family), GPTQ, r"lm_head|k_proj|\.gate_proj|w3|_bias")
    )


@dataclass(frozen=True)
class Conv1d:
    """GPTQ packs GPT-2's matrices of [inputs, outputs] as it would a linear layer's."""

    scheme: Scheme

    def config(self, skipped):
        return self.scheme.config(skipped)

    def pack(self, module, matrix):
        tensors, weights = self.scheme.pack(module, matrix.T)
        return Packed(tensors, weights.T)


@pytest.mark.parametrize("scheme", [Conv1d(GPTQ), Fp8((32, 32))], ids=["gptq", "fp8"])
def test_gpt2(assert_has_its_twins_bits, scheme):
    assert_has_its_twins_bits(QuantizedModel(TinyModel("gpt2"), scheme, "wte|wpe"))


def test_experts_that_are_quantised_unalike_are_dequantised_with_a_warning(assert_has_its_twins_bits):
    scheme = CompressedMixture(
        ((r".*experts\.2\.", SCHEMES["ct_int8"]), (r"(?!.*experts\.2\.)", CompressedInt(Grid(4, 32))))
    )
    model = QuantizedModel(quantized.EXPERTS, scheme, r"lm_head|experts\.1\.up_proj")
    assert "the experts are not quantised alike" in assert_has_its_twins_bits(model).log


def test_experts_whose_codes_and_scales_are_fused_into_stacks(assert_has_its_twins_bits, tmp_path):
    model = QuantizedModel(quantized.EXPERTS, Fp8((64, 64)))
    scope = "model.layers.1.mlp.experts"
    with editing(model.write(tmp_path)) as tensors:
        for stack, parts in [("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))]:
            for ending in ("", "_scale_inv"):
                each = [
                    [tensors.pop(f"{scope}.{i}.{part}.weight{ending}") for part in parts] for i in range(4)
                ]
                joined = [np.concatenate([part.data for part in expert]) for expert in each]
                tensors[f"{scope}.{stack}{ending}"] = each[0][0].holding(joined)
    assert_has_its_twins_bits(model, tmp_path)


@pytest.mark.parametrize("inside", [False, True], ids=["outside", "in text_config"])
def test_a_wrappers_quantization_config(assert_has_its_twins_bits, tmp_path, inside):
    model = QuantizedModel(TinyModel(), GPTQ)
    text = read_json(model.write(tmp_path) / "config.json")
    outer = {} if inside else {"quantization_config": text.pop("quantization_config")}
    write_json(tmp_path / "config.json", {"model_type": "llava", "text_config": text} | outer)
    assert_has_its_twins_bits(model, tmp_path)


def test_the_key_that_compressed_tensors_used_to_write(assert_has_its_twins_bits, tmp_path):
    model = quantized.MODELS["ct_fp8_channel"]
    config = model.write(tmp_path) / "config.json"
    edit_json(config, "quantization_config", compression_config=model.quantization())
    assert_has_its_twins_bits(model, tmp_path)


def test_a_dequantised_folder_that_kept_its_config_is_plain(start_server, tiny, tmp_path):
    model = quantized.MODELS["fp8_block"]
    edit_json(model.twin().write(tmp_path) / "config.json", quantization_config=model.quantization())
    servers = [start_server(folder, quantize="int8") for folder in (tmp_path, tiny(model.twin()))]
    assert servers[0].run(REQUEST) == servers[1].run(REQUEST)


def test_glms_layer_for_a_second_token_may_be_packed_whole(assert_has_its_twins_bits, tmp_path):
    model = QuantizedModel(families.model("glm4_moe"), GPTQ)
    with editing(model.write(tmp_path)) as tensors:
        parts = GPTQ.pack("", np.ones((32, 64), np.float32)).tensors
        module = f"model.layers.{model.model.layers}.eh_proj"
        tensors |= {module + ending: part for ending, part in parts.items()}
    assert_has_its_twins_bits(model, tmp_path)


def test_a_quantised_head_is_used_in_spite_of_tying(assert_has_its_twins_bits, tmp_path):
    model = quantized.MODELS["ct_int4/head"]
    edit_json(model.write(tmp_path) / "config.json", tie_word_embeddings=True)
    assert_has_its_twins_bits(model, tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantised_embedding_is_refused(failed_start, tmp_path, tied):
    model = QuantizedModel(TinyModel(tied=tied, dtype="float32"), SCHEMES["ct_fp8_channel"])
    with editing(model.write(tmp_path)) as tensors:
        parts = model.scheme.pack("", tensors.pop("model.embed_tokens.weight").data).tensors
        tensors |= {f"model.embed_tokens{ending}": part for ending, part in parts.items()}
    assert "model.embed_tokens: a quantised embedding is not supported" in failed_start(tmp_path)


def test_only_a_bias_of_zeros_is_passed_over(assert_has_its_twins_bits, failed_start, tmp_path):
    """AutoGPTQ gives one to every module."""
    model, name = QuantizedModel(quantized.EXPERTS, GPTQ), "model.layers.0.mlp.up_proj.bias"
    for folder, last in [("zeros", 0), ("other", 1)]:
        with editing(model.write(tmp_path / folder)) as tensors:
            tensors[name] = rounded("F16", [0] * 255 + [last])
    assert "warning" not in assert_has_its_twins_bits(model, tmp_path / "zeros").log
    assert name in failed_start(tmp_path / "other")


def test_dtype_casts_only_what_is_plain(start_server, tiny):
    """The scales are f32, and the rest is bf16 already."""
    folder = tiny(quantized.MODELS["fp8_tensor"])
    plain, cast = (start_server(folder, draft="none", dtype=dtype) for dtype in ("auto", "bf16"))
    assert cast.get_model().fingerprint == plain.get_model().fingerprint
    assert cast.run(REQUEST) == plain.run(REQUEST)
    assert cast.log.count("are not applied") == 1


def test_new_weights_must_be_quantised_in_the_same_places(start_server, tiny, tmp_path_factory):
    served = QuantizedModel(TinyModel(), GPTQ, "lm_head|up_proj")
    server = start_server(tiny(served), weights_dir=tmp_path_factory.getbasetemp())
    before = server.run(REQUEST)
    for other in [
        replace(served, skipped="lm_head"),
        replace(served, skipped="lm_head|up_proj|o_proj"),
        replace(served, scheme=Gptq(Grid(4, 32, symmetric=True))),
    ]:
        message = status_of(lambda other=other: load(server, tiny(other)))[1]
        assert re.search(r"_proj\.weight: not quantised as the served model", message)
    assert server.run(REQUEST) == before
