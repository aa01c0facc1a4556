from support.tiny_decoder import ABSENT, FULL, SLIDING, Decoder, Weights, rope, yarn
from support.tiny_model import Weight


class Gemma3(Decoder):
    tied_by_default = True

    def norm(self, name: str, width: int | None = None, mean: float = 1.0) -> Weight:
        """The stored weight is one less than the factor."""
        return super().norm(name, width, mean)._replace(mean=mean - 1)

    def last_norm(self) -> Weight:
        return super().last_norm()._replace(mean=-1.0)

    def attention(self, layer: int) -> Weights:
        yield from super().attention(layer)
        yield from self.head_norms()

    def layer_norms(self) -> Weights:
        yield from super().layer_norms()
        yield self.norm("pre_feedforward_layernorm")
        yield self.norm("post_feedforward_layernorm")


LOCAL_ROPE = rope(rope_theta=500.0)
MODEL = Gemma3("gemma3_text", layers=3).having(
    sliding_window=8,
    layer_types=[SLIDING, FULL, SLIDING],
    query_pre_attn_scalar=48,
    rope_parameters={SLIDING: LOCAL_ROPE, FULL: rope("linear", factor=8.0, rope_theta=2e4)},
)

VARIANTS = {
    "defaults": MODEL.bare()
    .sized(layers=7, kv_heads=4, head_size=256)
    .having(head_dim=ABSENT, num_key_value_heads=ABSENT),
    "default_pattern": MODEL.sized(layers=7).having(layer_types=ABSENT),
    "every_layer_full": MODEL.having(layer_types=ABSENT, sliding_window_pattern=1),
    "every_layer_slides": MODEL.having(layer_types=[SLIDING] * 3),
    "softcapping": MODEL.having(final_logit_softcapping=5.0),
    "bias_untied_silu": MODEL.sized(tied=False).having(attention_bias=True, hidden_activation="silu"),
    "yarn": MODEL.having(rope_parameters={SLIDING: LOCAL_ROPE, FULL: yarn()}, rms_norm_eps=1e-2),
    # transformers looks for `truncate` beside the layer types, and so misses this one.
    "yarn_is_always_truncated": MODEL.having(
        rope_parameters={SLIDING: LOCAL_ROPE, FULL: yarn(truncate=False)}
    ),
    "default_thetas": MODEL.having(
        rope_parameters={SLIDING: {"rope_type": "linear", "factor": 2.0}, FULL: {"rope_type": "default"}}
    ),
}

SPELLINGS = {
    "published": MODEL.having(
        rope_parameters=ABSENT,
        rope_theta=2e4,
        rope_local_base_freq=500.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        layer_types=ABSENT,
        sliding_window_pattern=2,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        cache_implementation="hybrid",
    ),
    "layer_types_beat_the_pattern": MODEL.having(sliding_window_pattern=3, _sliding_window_pattern=3),
    "keys_of_other_families": MODEL.having(hidden_act="silu"),
}

REFUSED = {
    "attn_logit_softcapping": MODEL.having(attn_logit_softcapping=50.0),
    "use_bidirectional_attention": MODEL.having(use_bidirectional_attention=True),
    "hidden_activation": MODEL.having(hidden_activation="gelu"),
    "layer_types": MODEL.having(layer_types=[SLIDING, FULL]),
}
