from support.tiny_decoder import ABSENT, FULL, rope
from support.tiny_hybrid import LINEAR, Hybrid

ROPE = rope(rope_theta=1e7, partial_rotary_factor=0.25)

MODEL = Hybrid("qwen3_5_moe_text").having(
    num_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=64,
    shared_expert_intermediate_size=96,
    intermediate_size=ABSENT,
    rope_parameters=ROPE,
)

VARIANTS = {
    "defaults": MODEL.bare().sized(layers=2, hidden=32).having(moe_intermediate_size=8),
    "one_expert_a_token": MODEL.having(num_experts_per_tok=1),
    "ragged": MODEL.sized(hidden=100, heads=6, head_size=24, value_heads=6).having(
        num_experts=7, moe_intermediate_size=50, shared_expert_intermediate_size=70
    ),
}

SPELLINGS = {
    "fused": MODEL.sized(fused=True).having(
        rope_parameters=ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
        layer_types=[LINEAR, FULL, LINEAR],
    ),
    "keys_of_qwen3_next": MODEL.having(norm_topk_prob=False, decoder_sparse_step=2, mlp_only_layers=[1]),
}

REFUSED = {
    "num_experts_per_tok": MODEL.having(num_experts_per_tok=9),
}
