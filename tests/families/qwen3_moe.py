from support.tiny_decoder import ABSENT, ROUTER_GAIN, Decoder, Weights, linear, rope, yarn


class Qwen3Moe(Decoder):
    def attention(self, layer: int) -> Weights:
        yield from super().attention(layer)
        yield from self.head_norms()

    def feed_forward(self, layer: int) -> Weights:
        experts = self.setting("num_experts", self.setting("num_local_experts", 128))
        skipped = (layer + 1) % self.setting("decoder_sparse_step", 1)
        if not experts or skipped or layer in (self.setting("mlp_only_layers") or []):
            yield from self.mlp("mlp", self.intermediate)
            return
        yield from linear("mlp.gate", experts, self.hidden, ROUTER_GAIN)
        for expert in range(experts):
            yield from self.mlp(f"mlp.experts.{expert}", self.setting("moe_intermediate_size"))


MODEL = Qwen3Moe("qwen3_moe").having(
    num_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=96,
    norm_topk_prob=True,
    rope_parameters=rope(rope_theta=1e6),
)

VARIANTS = {
    "defaults": MODEL.bare().having(moe_intermediate_size=32, num_key_value_heads=ABSENT).sized(kv_heads=4),
    "weights_not_normalised": MODEL.having(norm_topk_prob=False),
    "mlp_only_layers": MODEL.sized(layers=3).having(mlp_only_layers=[1]),
    "sparse_step": MODEL.sized(layers=4).having(decoder_sparse_step=2, mlp_only_layers=[3]),
    "no_experts": MODEL.having(num_experts=0),
    "one_expert_a_token": MODEL.having(num_experts_per_tok=1),
    "every_expert": MODEL.having(num_experts=5, num_experts_per_tok=5),
    "bias_tied_gelu": MODEL.sized(tied=True).having(attention_bias=True, hidden_act="gelu_pytorch_tanh"),
    # Unlike qwen3, it has no max_window_layers: every layer slides.
    "window": MODEL.having(use_sliding_window=True, sliding_window=8, max_window_layers=1),
    "yarn": MODEL.having(rope_parameters=yarn(), rms_norm_eps=1e-2),
    "no_head_dim": MODEL.sized(heads=2, kv_heads=1).having(head_dim=ABSENT),
    "ragged": MODEL.sized(hidden=100, heads=6, head_size=20).having(num_experts=7, moe_intermediate_size=50),
}

SPELLINGS = {
    "fused": MODEL.sized(fused=True),
    "num_local_experts": MODEL.having(num_experts=ABSENT, num_local_experts=8),
    "published": MODEL.sized(shards=3).having(
        rope_parameters=ABSENT,
        rope_theta=1e6,
        rope_scaling=None,
        mlp_only_layers=[],
        use_sliding_window=False,
        sliding_window=8,
        output_router_logits=False,
    ),
}

REFUSED = {
    "num_experts_per_tok": MODEL.having(num_experts_per_tok=9),
    "decoder_sparse_step": MODEL.having(decoder_sparse_step=-1),
    "hidden_act": MODEL.having(hidden_act="relu"),
}
