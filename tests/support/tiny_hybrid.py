"""Seeded models with recurrent layers: Qwen3.5, dense or with experts, and Qwen3-Next."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from support.tiny_decoder import FULL, ROUTER_GAIN, Decoder, Weights, linear, within
from support.tiny_model import QUERY_KEY_GAIN, TinyModel, Weight

LINEAR = "linear_attention"
# About the A_log of the value heads, in turn. The first takes hundreds of tokens to forget a wrong state.
LOG_RATES = (-7.0, -0.5, -5.0, -2.5)


@dataclass(frozen=True)
class Hybrid(Decoder):
    """`family` is qwen3_5_text, qwen3_5_moe_text or qwen3_next. The last two need their experts' settings."""

    layers: int = 3
    interval: int = 2  # Of so many layers the last attends, and the others are recurrent.
    key_heads: int = 2
    value_heads: int = 4
    key_size: int = 32
    value_size: int = 64
    taps: int = 4
    wide: bool = True  # Stores A_log and the gated norm in fp32, as Qwen3.5 is published.
    norm_spread: float | None = None  # If set, the norms that add 1 store weights so near to 0.

    def config(self) -> dict[str, Any]:
        sizes = {
            "full_attention_interval": self.interval,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.key_size,
            "linear_value_head_dim": self.value_size,
            "linear_conv_kernel_dim": self.taps,
        }
        return {key: value for key, value in sizes.items() if f'"{key}"' not in self.settings} | (
            super().config()
        )

    def is_recurrent(self, layer: int) -> bool:
        types = self.setting("layer_types") or []
        return bool(types[layer] != FULL if layer < len(types) else (layer + 1) % self.interval)

    def norm(self, name: str, width: int | None = None, mean: float = 1.0) -> Weight:
        """The stored weight is one less than the factor."""
        weight = super().norm(name, width, mean)._replace(mean=mean - 1)
        return weight._replace(spread=self.norm_spread, mean=0.0) if self.norm_spread else weight

    def last_norm(self) -> Weight:
        return super().last_norm()._replace(mean=-1.0)

    def layer(self, layer: int) -> Weights:
        if self.is_recurrent(layer):
            yield from within("linear_attn", self.delta_net())
        else:
            yield from within("self_attn", self.attention(layer))
        yield from self.feed_forward(layer)
        yield from self.layer_norms()

    def attention(self, layer: int) -> Weights:
        bias = self.setting("attention_bias", False)
        yield from linear("q_proj", 2 * self.heads * self.head_size, self.hidden, QUERY_KEY_GAIN, bias)
        yield from (weight for weight in self.projections(bias) if not weight.name.startswith("q_proj"))
        yield from self.head_norms()

    def delta_net(self) -> Weights:
        values = self.value_heads * self.value_size
        channels = 2 * self.key_heads * self.key_size + values
        if self.family == "qwen3_next":
            outputs = {"qkvz": channels + values, "ba": 2 * self.value_heads}
        else:
            outputs = {"qkv": channels, "z": values, "b": self.value_heads, "a": self.value_heads}
        for name, count in outputs.items():
            yield from linear(f"in_proj_{name}", count, self.hidden)
        yield Weight("conv1d.weight", (channels, 1, self.taps), self.taps**-0.5)
        yield Weight("A_log", (self.value_heads,), 0.3)
        yield Weight("dt_bias", (self.value_heads,), 0.5)
        yield Weight("norm.weight", (self.value_size,), 0.2, 1.0)
        yield from linear("out_proj", self.hidden, values, 0.7)

    def feed_forward(self, layer: int) -> Weights:
        experts = 0 if self.family == "qwen3_5_text" else self.setting("num_experts", self.default_experts())
        if not experts or (self.family == "qwen3_next" and self.skips_experts(layer)):
            yield from self.mlp("mlp", self.intermediate)
            return
        yield from linear("mlp.gate", experts, self.hidden, ROUTER_GAIN)
        for expert in range(experts):
            yield from self.mlp(f"mlp.experts.{expert}", self.setting("moe_intermediate_size", 512))
        yield from self.mlp("mlp.shared_expert", self.setting("shared_expert_intermediate_size", 512))
        yield from linear("mlp.shared_expert_gate", 1, self.hidden)

    def default_experts(self) -> int:
        return 512 if self.family == "qwen3_next" else 256

    def skips_experts(self, layer: int) -> bool:
        listed = layer in (self.setting("mlp_only_layers") or [])
        return bool(listed or (layer + 1) % self.setting("decoder_sparse_step", 1))

    def _draw(self, weight: Weight) -> Any:
        if not weight.name.endswith(("A_log", "linear_attn.norm.weight")):
            return super()._draw(weight)
        values = TinyModel._draw(replace(self, dtype="float32"), weight)
        if weight.name.endswith("A_log"):
            values += np.resize(np.array(LOG_RATES, np.float32), weight.shape)
        return values if self.wide else values.astype(self.dtype)
