"""SmolLM3: Llama with some layers that have no RoPE, and that may have a sliding window instead."""

from dataclasses import dataclass

from support.tiny_decoder import ABSENT, FULL, SLIDING, Decoder, Weights, rope, yarn


@dataclass(frozen=True)
class SmolLM3(Decoder):
    tied_by_default = True

    def feed_forward(self, layer: int) -> Weights:
        yield from self.mlp("mlp", self.intermediate, self.setting("mlp_bias", False))


# Four layers reach the default interval. The default padding token is outside a tiny vocabulary.
MODEL = (
    SmolLM3("smollm3")
    .sized(layers=4, tied=True)
    .having(
        pad_token_id=None,
        rms_norm_eps=1e-5,
        rope_parameters=rope(rope_theta=5e6),
        no_rope_layers=[1, 0, 1, 0],
    )
)
WINDOWED = MODEL.having(use_sliding_window=True, sliding_window=8)

VARIANTS = {
    "defaults": MODEL.bare("pad_token_id").sized(tied=None),
    "untied": MODEL.sized(tied=False),
    "attention_bias": MODEL.having(attention_bias=True),
    "mlp_bias": MODEL.having(mlp_bias=True),
    "yarn": MODEL.having(rope_parameters=yarn()),
    "published_yarn": MODEL.having(
        rope_parameters=ABSENT,
        rope_theta=5e6,
        rope_scaling={"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 65536},
        max_position_embeddings=131072,
    ),
    "default_head_size": MODEL.sized(head_size=32).having(head_dim=ABSENT),
    "default_kv_heads": MODEL.sized(heads=8, kv_heads=4).having(num_key_value_heads=ABSENT),
    "null_kv_heads": MODEL.sized(heads=8, kv_heads=8).having(num_key_value_heads=None),
    "first_without_rope": MODEL.having(no_rope_layers=[0, 1, 1, 1]),
    "all_with_rope": MODEL.having(no_rope_layers=[1, 1, 1, 1]),
    "none_with_rope": MODEL.having(no_rope_layers=ABSENT, no_rope_layer_interval=1),
    "interval": MODEL.having(no_rope_layers=ABSENT, no_rope_layer_interval=3),
    "window": WINDOWED,
    "window_by_interval": WINDOWED.having(no_rope_layers=ABSENT),
    "layer_types": WINDOWED.having(layer_types=[SLIDING, FULL, FULL, SLIDING]),
    "layer_types_without_switch": WINDOWED.having(
        use_sliding_window=False, layer_types=[FULL, SLIDING, SLIDING, FULL]
    ),
}
SPELLINGS = {
    "published": MODEL.having(
        attention_bias=False,
        layer_types=[FULL] * 4,
        max_window_layers=28,
        mlp_bias=False,
        no_rope_layer_interval=4,
        pretraining_tp=2,
        rope_parameters=ABSENT,
        rope_scaling=None,
        rope_theta=5e6,
        sliding_window=None,
        use_sliding_window=False,
    ),
    "tied_by_default": MODEL.sized(tied=None),
    "by_interval": MODEL.having(no_rope_layers=ABSENT, no_rope_layer_interval=2),
    "null_lists": MODEL.having(no_rope_layers=None, no_rope_layer_interval=2, layer_types=None),
    "longer_list": MODEL.having(no_rope_layers=[1, 0, 1, 0, 0, 1]),
    "any_nonzero_has_rope": MODEL.having(no_rope_layers=[2, 0, -1, 0]),
    "unused_interval": MODEL.having(no_rope_layer_interval=0),
    "window_without_switch": MODEL.having(sliding_window=8),
    "switch_without_window": MODEL.having(use_sliding_window=True),
    "window_without_sliding_layers": WINDOWED.having(layer_types=[FULL] * 4),
}
REFUSED = {
    "hidden_act": MODEL.having(hidden_act="relu"),
    "no_rope_layers": MODEL.having(no_rope_layers=[1, 0, 1]),
    "no_rope_layer_interval": MODEL.having(no_rope_layers=ABSENT, no_rope_layer_interval=0),
    "layer_types": WINDOWED.having(layer_types=[FULL, "chunked_attention", FULL, FULL]),
    "sliding_window": MODEL.having(layer_types=[FULL, SLIDING, FULL, SLIDING]),
    "use_sliding_window": WINDOWED.having(use_sliding_window="yes"),
}
