from dataclasses import dataclass

from support.tiny_decoder import ABSENT, FULL, SLIDING, Decoder, Weights, rope, yarn


@dataclass(frozen=True)
class SmolLM3(Decoder):
    tied_by_default = True

    def feed_forward(self, layer: int) -> Weights:
        yield from self.mlp("mlp", self.intermediate, self.setting("mlp_bias", False))


# Four layers, so that the default interval leaves one without RoPE.
BASE = SmolLM3("smollm3").sized(layers=4, tied=None)
MODEL = BASE.having(rms_norm_eps=1e-5, rope_parameters=rope(rope_theta=5e6), no_rope_layers=[1, 0, 1, 0])
WINDOWED = MODEL.having(use_sliding_window=True, sliding_window=8)

VARIANTS = {
    "defaults": MODEL.bare(),
    "untied": MODEL.sized(tied=False),
    "attention_bias": MODEL.having(attention_bias=True),
    "mlp_bias": MODEL.having(mlp_bias=True),
    "yarn": MODEL.having(rope_parameters=yarn()),
    "first_without_rope": MODEL.having(no_rope_layers=[0, 1, 1, 1]),
    "all_with_rope": MODEL.having(no_rope_layers=[1, 1, 1, 1]),
    "none_with_rope": MODEL.having(no_rope_layers=ABSENT, no_rope_layer_interval=1),
    "interval": MODEL.having(no_rope_layers=ABSENT, no_rope_layer_interval=3),
    "window": WINDOWED,
    "window_by_interval": WINDOWED.having(no_rope_layers=ABSENT),
    "layer_types": WINDOWED.having(layer_types=[SLIDING, FULL, FULL, SLIDING]),
    "layer_types_without_switch": MODEL.having(
        use_sliding_window=False, sliding_window=8, layer_types=[FULL, SLIDING, SLIDING, FULL]
    ),
}
SPELLINGS = {
    "published": MODEL.having(
        rope_parameters=ABSENT,
        rope_theta=5e6,
        rope_scaling=None,
        no_rope_layer_interval=4,
        use_sliding_window=False,
        sliding_window=None,
        layer_types=[FULL] * 4,
    ),
    "tied": MODEL.sized(tied=True),
    "by_interval": MODEL.having(no_rope_layers=ABSENT, no_rope_layer_interval=2),
    "null_lists": MODEL.having(no_rope_layers=None, no_rope_layer_interval=2, layer_types=None),
    "longer_list": MODEL.having(no_rope_layers=[1, 0, 1, 0, 0, 1]),
    "unused_interval": MODEL.having(no_rope_layer_interval=0),
    "window_without_switch": MODEL.having(sliding_window=8),
    "switch_without_window": MODEL.having(use_sliding_window=True),
    "switch_with_null_window": MODEL.having(use_sliding_window=True, sliding_window=None),
    "only_full_layers": WINDOWED.having(layer_types=[FULL] * 4),
}
REFUSED = {
    "hidden_act": MODEL.having(hidden_act="relu"),
    "no_rope_layers": MODEL.having(no_rope_layers=[1, 0, 1]),
    "no_rope_layer_interval": MODEL.having(no_rope_layers=ABSENT, no_rope_layer_interval=0),
    "sliding_window": MODEL.having(layer_types=[FULL, SLIDING, FULL, SLIDING]),
    "layer_types": WINDOWED.having(layer_types=[FULL, SLIDING]),
}
