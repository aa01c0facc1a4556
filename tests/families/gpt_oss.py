from dataclasses import dataclass

from support.tiny_decoder import ABSENT, FULL, ROUTER_GAIN, SLIDING, Decoder, Weights, linear, rope, yarn
from support.tiny_model import Weight

CLAMPED_GAIN = 4.0  # Takes some gates and ups past the limit of 7.


@dataclass(frozen=True)
class GptOss(Decoder):
    sink: float = 2.0
    down_bias: float = 0.3

    def attention(self, layer: int) -> Weights:
        yield from self.projections(self.setting("attention_bias", True))
        yield Weight("sinks", (self.heads,), 1.0, self.sink)

    def feed_forward(self, layer: int) -> Weights:
        experts = self.setting("num_experts", self.setting("num_local_experts", 128))
        hidden, width = self.hidden, self.intermediate
        yield from linear("mlp.router", experts, hidden, ROUTER_GAIN, bias=True)
        yield Weight("mlp.experts.gate_up_proj", (experts, hidden, 2 * width), CLAMPED_GAIN / hidden**0.5)
        yield Weight("mlp.experts.gate_up_proj_bias", (experts, 2 * width), 0.5)
        yield Weight("mlp.experts.down_proj", (experts, width, hidden), 0.08 / width**0.5)
        yield Weight("mlp.experts.down_proj_bias", (experts, hidden), self.down_bias)


MODEL = GptOss("gpt_oss", intermediate=96).having(
    num_local_experts=8,
    num_experts_per_tok=3,
    sliding_window=8,
    layer_types=[SLIDING, FULL],
    rope_parameters=yarn(truncate=False),
)

VARIANTS = {
    "defaults": MODEL.bare().sized(layers=3, intermediate=32).having(head_dim=ABSENT),
    "default_layer_types": MODEL.sized(layers=3).having(layer_types=ABSENT),
    "layer_types": MODEL.sized(layers=4).having(layer_types=[FULL, SLIDING, SLIDING, FULL]),
    "every_layer_slides": MODEL.having(layer_types=[SLIDING, SLIDING]),
    "no_bias_tied": MODEL.sized(tied=True).having(attention_bias=False, rms_norm_eps=1e-2),
    "plain_rope": MODEL.having(rope_parameters=rope()),
    "large_sinks": MODEL.sized(sink=5.0, compared_tokens=600),
    "large_down_biases": MODEL.sized(down_bias=3.0),
    "ragged": MODEL.sized(hidden=100, heads=6, head_size=20, intermediate=50),
}

SPELLINGS = {
    "num_experts": MODEL.having(num_local_experts=ABSENT, num_experts=8),
    "published": MODEL.having(
        rope_parameters=ABSENT,
        rope_theta=10000,
        rope_scaling={key: value for key, value in yarn(truncate=False).items() if key != "rope_theta"},
        experts_per_token=3,
        initial_context_length=128,
        swiglu_limit=7.0,
        hidden_act="silu",
    ),
}

REFUSED = {
    "swiglu_limit": MODEL.having(swiglu_limit=5.0),  # transformers keeps 7, and other engines do not.
    "layer_types": MODEL.having(layer_types=[SLIDING, "chunked_attention"]),
    "quantization_config": MODEL.having(quantization_config={"quant_method": "quark"}),
}
