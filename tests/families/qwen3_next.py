from support.tiny_decoder import ABSENT, rope, yarn
from support.tiny_hybrid import Hybrid

MODEL = Hybrid("qwen3_next", wide=False).having(
    num_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=64,
    shared_expert_intermediate_size=96,
    rope_parameters=rope(rope_theta=1e7, partial_rotary_factor=0.25),
)

VARIANTS = {
    "defaults": MODEL.bare().sized(layers=2, hidden=32).having(moe_intermediate_size=8),
    "weights_not_normalised": MODEL.having(norm_topk_prob=False),
    "sparse_step": MODEL.sized(layers=4).having(decoder_sparse_step=2, mlp_only_layers=[3]),
    "no_experts": MODEL.having(num_experts=0),
    "yarn": MODEL.having(rope_parameters=yarn()),
    # Its fused projection is loaded in several pieces, which end within heads.
    "heads_of_128": MODEL.sized(layers=2, key_heads=8, value_heads=24, key_size=128, value_size=128),
    "ragged": MODEL.sized(hidden=100, heads=6, head_size=24, value_heads=6, key_size=20, value_size=36),
}

SPELLINGS = {
    "fused": MODEL.sized(fused=True),
    "published": MODEL.sized(shards=3).having(
        rope_parameters=ABSENT,
        rope_theta=1e7,
        rope_scaling=None,
        partial_rotary_factor=0.25,
        decoder_sparse_step=1,
        mlp_only_layers=[],
        norm_topk_prob=True,
        use_sliding_window=False,
    ),
}

REFUSED = {
    "decoder_sparse_step": MODEL.having(decoder_sparse_step=-1),
}
