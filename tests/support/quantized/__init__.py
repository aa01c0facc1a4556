"""Tiny quantised checkpoints, by name, packed with numpy.

    model = quantized.MODELS["awq/experts"]
    model.write(folder), model.twin().write(other)      # In a test: tiny(model), tiny(model.twin())

SCHEMES has the schemes, and MODELS a dense model of each under the same name. `golden.quantized` has what
the formats' own libraries make of each.
"""

import numpy as np

from families import glm4_moe, gpt_oss, llama, mixtral, phi3, qwen3_moe
from support.quantized import rounding
from support.quantized.folder import QuantizedModel
from support.quantized.rounding import Grid
from support.quantized.schemes import (
    BY_CHANNEL,
    BY_TENSOR,
    AutoFp8,
    Awq,
    CompressedFp8,
    CompressedInt,
    CompressedMixture,
    FbgemmFp8,
    Fp8,
    Gptq,
    Mxfp4,
    Scheme,
)
from support.quantized.stored import Floats
from support.tiny_decoder import rope

SCHEMES: dict[str, Scheme] = {
    "fp8_tensor": AutoFp8(),
    "fp8_tensor_inv": Fp8(BY_TENSOR, "BF16"),
    "fp8_channel": FbgemmFp8(),
    "fp8_block": Fp8(),
    "fp8_block_near_powers": Fp8(choose=rounding.just_over_a_power_of_two),
    "fp8_block_u8": Fp8((1, 32), "U8", rounding.scattered_power_of_two),
    "fp8_block_e8m0": Fp8((128, 128), "F8_E8M0", rounding.scattered_power_of_two),
    "ct_fp8_tensor": CompressedFp8(BY_TENSOR),
    "ct_fp8_channel": CompressedFp8(BY_CHANNEL),
    "ct_fp8_block": CompressedFp8((128, 128)),
    "ct_w8a8": CompressedInt(Grid(8, 0, symmetric=True), "int-quantized"),
    "ct_w8a8_zeros": CompressedInt(Grid(8, 0), "int-quantized", "F32"),
    "ct_int8": CompressedInt(Grid(8, 128, symmetric=True)),
    "ct_int8_zeros": CompressedInt(Grid(8, 64), scale_type="F16"),
    "ct_int4": CompressedInt(Grid(4, 128, symmetric=True)),
    "ct_int4_channel": CompressedInt(Grid(4, 0, symmetric=True)),
    "ct_int4_zeros": CompressedInt(Grid(4, 32)),
    "ct_int4_actorder": CompressedInt(Grid(4, 64, symmetric=True, shuffled=True)),
    "ct_int4_zeros_actorder": CompressedInt(Grid(4, 32, shuffled=True)),
    "awq": Awq(Grid(4, 64)),
    "gptq": Gptq(Grid(4, 128, symmetric=True)),
    "gptq_zeros": Gptq(Grid(4, 32)),
    "gptq_desc_act": Gptq(Grid(4, 32, shuffled=True)),
    "gptq_int8": Gptq(Grid(8, 0, symmetric=True)),
    "gptq_int8_desc_act": Gptq(Grid(8, 64, shuffled=True)),
    "gptq_v2": Gptq(Grid(4, 64), "gptq_v2"),
    "gptq_v2_int8": Gptq(Grid(8, 32), "gptq_v2"),
    "gptq_v2_desc_act": Gptq(Grid(4, 64, shuffled=True), "gptq_v2"),
}

DENSE = llama.MODEL.sized(hidden=256, intermediate=384).having(rope_parameters=rope(), attention_bias=True)
# Keys and values have 64 rows each, and an expert 192, so all end inside a block of 128.
EXPERTS = qwen3_moe.MODEL.sized(kv_heads=1, intermediate=256).having(
    num_experts=4, num_experts_per_tok=2, moe_intermediate_size=192, mlp_only_layers=[0]
)
_SHARED_EXPERTS = glm4_moe.MODEL.sized(seed=1)
_MIXTRAL = mixtral.MODEL.sized(intermediate=128, dtype="float16").having(num_local_experts=4)
_PHI3 = phi3.MODEL.sized(intermediate=256)
_GPT_OSS = gpt_oss.MODEL.having(num_local_experts=4, num_experts_per_tok=2)

_MIXTURE = CompressedMixture(
    (
        (".*(q|down)_proj$", CompressedInt(Grid(4, 32))),
        (".*(k|gate)_proj$", CompressedInt(Grid(8, 128, symmetric=True))),
        (".*(v|o|up)_proj$", CompressedFp8()),
    )
)
_EXTREME = Grid(zeros=(0, 1, 8, 15))
_EXTREME_BUT_0 = Grid(zeros=(1, 8, 15))


def _far_apart(name: str, values: Floats) -> Floats:
    """The model computes the same, but no two projections that are fused have weights of one size."""
    gains = {"q_proj": 100.0, "k_proj": 0.01, "up_proj": 0.01, "down_proj": 100.0}
    return values * np.float32(gains.get(name.split(".")[-2], 1.0))


def _heavy_last_block(name: str, values: Floats) -> Floats:
    if name.endswith("down_proj"):
        return values * np.where(np.arange(values.shape[1]) < 128, 0.25, 4).astype(np.float32)[:, None]
    return values


def _dense(scheme: Scheme) -> QuantizedModel:
    return QuantizedModel(DENSE.sized(dtype="float16") if isinstance(scheme, Awq | Gptq) else DENSE, scheme)


_WITH_EXPERTS = ["fp8_tensor", "fp8_block", "ct_fp8_channel", "ct_w8a8", "ct_int4_zeros"]
_WITH_EXPERTS += ["ct_int4_actorder", "awq", "gptq", "gptq_desc_act"]

MODELS = {
    **{name: _dense(scheme) for name, scheme in SCHEMES.items()},
    **{f"{name}/experts": QuantizedModel(EXPERTS, SCHEMES[name]) for name in _WITH_EXPERTS},
    "mxfp4": QuantizedModel(_GPT_OSS.sized(intermediate=128), Mxfp4()),
    "mxfp4/five_blocks": QuantizedModel(_GPT_OSS.sized(intermediate=160), Mxfp4(), reshape=_heavy_last_block),
    "fp8_tensor/far_apart": QuantizedModel(DENSE, AutoFp8(), reshape=_far_apart),
    "fp8_block/shared_experts": QuantizedModel(_SHARED_EXPERTS, Fp8()),
    # Layer 0 has no router, but a quantised mlp.gate_proj.
    "fp8_block/gate_listed": QuantizedModel(
        EXPERTS, Fp8(), also_listed=("mlp.gate", "model.layers.0.mlp.gate")
    ),
    "awq/mixtral": QuantizedModel(_MIXTRAL, SCHEMES["awq"]),
    **{
        f"{name}/phi3": QuantizedModel(_PHI3, SCHEMES[name])
        for name in ("fp8_tensor", "fp8_block", "awq", "gptq_desc_act")
    },
    # Projections that would be fused are stored in different ways.
    "fp8_block/plain_parts": QuantizedModel(DENSE, Fp8(), r"lm_head|0\.self_attn\.k_proj|1\.mlp\.gate_proj"),
    "gptq_desc_act/plain_parts": QuantizedModel(DENSE, SCHEMES["gptq_desc_act"], "lm_head|v_proj|up_proj"),
    "awq/plain_attention": QuantizedModel(EXPERTS, SCHEMES["awq"], "lm_head|self_attn"),
    "ct_mixed": QuantizedModel(DENSE, _MIXTURE),
    "ct_int4/head": QuantizedModel(DENSE, SCHEMES["ct_int4"], skipped="^$"),
    "gptq_desc_act/head": QuantizedModel(DENSE.sized(vocabulary=512), SCHEMES["gptq_desc_act"], skipped="^$"),
    # The first three have the same weights, as have the other two.
    "gptq_v2/extreme_zeros": QuantizedModel(DENSE, Gptq(_EXTREME, "gptq_v2")),
    "awq/extreme_zeros": QuantizedModel(DENSE, Awq(_EXTREME)),
    "ct_int4/extreme_zeros": QuantizedModel(DENSE, CompressedInt(_EXTREME, scale_type="F16")),
    "gptq/extreme_zeros": QuantizedModel(DENSE, Gptq(_EXTREME_BUT_0)),
    "gptq_v2/extreme_zeros_but_0": QuantizedModel(DENSE, Gptq(_EXTREME_BUT_0, "gptq_v2")),
}


def is_reordered(name: str) -> bool:
    """Whether its sums run in another order than its twin's. On a CPU, all others give their twins' bits."""
    return "desc_act" in name or "actorder" in name
