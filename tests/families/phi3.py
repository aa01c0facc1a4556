from typing import Any

from support.tiny_decoder import ABSENT, Decoder, Weights, linear, rope
from support.tiny_model import QUERY_KEY_GAIN


class Phi3(Decoder):
    def attention(self, layer: int) -> Weights:
        outputs = (self.heads + 2 * self.kv_heads) * self.head_size
        yield from linear("qkv_proj", outputs, self.hidden, QUERY_KEY_GAIN)
        yield from linear("o_proj", self.hidden, self.heads * self.head_size, 0.4)

    def feed_forward(self, layer: int) -> Weights:
        yield from linear("mlp.gate_up_proj", 2 * self.intermediate, self.hidden)
        yield from linear("mlp.down_proj", self.hidden, self.intermediate)


def factors(pairs: int) -> dict[str, Any]:
    return {
        "short_factor": [1 + pair / 16 for pair in range(pairs)],
        "long_factor": [1.5 + pair for pair in range(pairs)],
    }


MODEL = Phi3("phi3", hidden=256).having(head_dim=ABSENT, rope_parameters=rope(partial_rotary_factor=0.75))
PUBLISHED = MODEL.having(rope_parameters=ABSENT, rope_theta=1e4, partial_rotary_factor=0.75)
SHORT = PUBLISHED.having(
    original_max_position_embeddings=64, rope_scaling={"type": "longrope", **factors(24)}
)
# transformers uses the long factors at every position of an input that is longer than the original context.
LONG = SHORT.having(original_max_position_embeddings=32).sized(flags=(("longrope", "long"),))

VARIANTS = {
    "defaults": MODEL.bare().sized(kv_heads=4).having(head_dim=ABSENT, num_key_value_heads=ABSENT),
    "window": MODEL.having(sliding_window=8),
    "tied_gelu": MODEL.sized(tied=True).having(hidden_act="gelu_new", rms_norm_eps=1e-2),
    "heads_of_96": MODEL.sized(hidden=192, heads=2, head_size=96).having(rope_parameters=rope()),
    "heads_of_80": MODEL.sized(head_size=80).having(
        head_dim=80, rope_parameters=rope(partial_rotary_factor=0.4)
    ),
    "short_factors": SHORT,
    "long_factors": LONG,
    "longrope_factor": LONG.having(rope_scaling={"rope_type": "longrope", "factor": 4.0, **factors(24)}),
    "longrope_attention_factor": SHORT.having(
        rope_scaling=ABSENT, rope_parameters=rope("longrope", attention_factor=0.8, **factors(24))
    ),
    # Here "yarn" is an old name of longrope.
    "longrope_as_yarn": SHORT.sized(seed=1).having(rope_scaling={"type": "yarn", **factors(24)}),
    # The default of the outer key, 4096, replaces the inner one.
    "default_original_context": SHORT.sized(context=8192).having(
        original_max_position_embeddings=ABSENT,
        rope_scaling={"type": "longrope", "original_max_position_embeddings": 16, **factors(24)},
    ),
}

SPELLINGS = {"published": PUBLISHED.having(rope_scaling=None, sliding_window=262144, attention_bias=False)}

REFUSED = {
    "short_factor": SHORT.having(rope_scaling={"type": "longrope", **factors(24), "short_factor": [1.0]}),
    "long_factor": LONG.having(rope_scaling={"type": "longrope", **factors(24), "long_factor": [0] * 24}),
}
