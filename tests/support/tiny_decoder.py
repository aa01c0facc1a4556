"""What the files of tests/families build on: a Llama-like TinyModel whose parts a subclass replaces."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from support.files import Tensors
from support.tiny_model import QUERY_KEY_GAIN, TinyModel, Weight
from support.tiny_tokenizer import BOS_ID, EOS_ID

SLIDING, FULL = "sliding_attention", "full_attention"
ROUTER_GAIN = 1.5  # Gives the chosen experts unequal weights, none of them negligible.
ABSENT = "<absent>"  # As the value of a setting, leaves its key out of config.json.

Weights = Iterator[Weight]


def linear(name: str, outputs: int, inputs: int, gain: float = 1.0, bias: bool = False) -> Weights:
    yield Weight(f"{name}.weight", (outputs, inputs), gain / inputs**0.5)
    if bias:
        yield Weight(f"{name}.bias", (outputs,), 0.2)


def within(prefix: str, weights: Weights) -> Weights:
    return (weight._replace(name=f"{prefix}.{weight.name}") for weight in weights)


def rope(rope_type: str = "default", **parameters: Any) -> dict[str, Any]:
    return {"rope_type": rope_type, "rope_theta": 10000.0, **parameters}


def yarn(**parameters: Any) -> dict[str, Any]:
    return rope("yarn", **({"factor": 8.0, "original_max_position_embeddings": 128} | parameters))


def fuse_experts(tensors: Tensors, gate: str, up: str, down: str) -> Tensors:
    """Stacks the tensors experts.N.NAME.weight as transformers holds them in memory."""
    fused = {name: tensor for name, tensor in tensors.items() if not re.search(r"\.experts\.\d", name)}
    for block in sorted({name.partition(".experts.")[0] for name in tensors.keys() - fused.keys()}):
        count = sum(name.startswith(f"{block}.experts.") for name in tensors) // 3
        gates, ups, downs = (
            np.stack([tensors[f"{block}.experts.{expert}.{part}.weight"] for expert in range(count)])
            for part in (gate, up, down)
        )
        fused[f"{block}.experts.gate_up_proj"] = np.concatenate([gates, ups], axis=1)
        fused[f"{block}.experts.down_proj"] = downs
    return fused


@dataclass(frozen=True)
class Decoder(TinyModel):
    """`family` is a model_type. Any key but the sizes is absent from config.json until `having` sets it."""

    # Sizes that the CUDA kernels take, also in a low-bit type.
    hidden: int = 128
    head_size: int = 64
    intermediate: int = 192
    settings: str = "{}"  # JSON, since a model is a key of caches.
    flags: tuple[tuple[str, str], ...] = ()  # What the server needs to give the expected numbers.
    compared_tokens: int = 48  # Of a variant, with transformers.
    fused: bool = False  # Stores experts as transformers holds them in memory, not as they are published.

    tied_by_default = False

    def having(self, **settings: Any) -> Self:
        return replace(self, settings=json.dumps(json.loads(self.settings) | settings))

    def sized(self, **fields: Any) -> Self:
        return replace(self, **fields)

    def bare(self, *kept: str) -> Self:
        """Leaves every setting but those named to the family's default."""
        return replace(self, settings=json.dumps({key: self.setting(key) for key in kept}))

    def setting(self, key: str, default: Any = None) -> Any:
        return self.config().get(key, default)

    def config(self) -> dict[str, Any]:
        config = {
            "model_type": self.family,
            "dtype": self.dtype,
            "vocab_size": self.vocabulary,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "intermediate_size": self.intermediate,
            "max_position_embeddings": self.context,
            "tie_word_embeddings": ABSENT if self.tied is None else self.tied,
            "bos_token_id": BOS_ID,
            "eos_token_id": EOS_ID,
            "pad_token_id": BOS_ID,
        } | json.loads(self.settings)
        return {key: value for key, value in config.items() if value != ABSENT}

    def tensors(self) -> Tensors:
        return self.fuse(super().tensors()) if self.fused else super().tensors()

    def fuse(self, tensors: Tensors) -> Tensors:
        return fuse_experts(tensors, "gate_proj", "up_proj", "down_proj")

    def weights(self) -> Weights:
        yield from within("model", self.embeddings())
        for layer in range(self.layers):
            yield from within(f"model.layers.{layer}", self.layer(layer))
        yield self.last_norm()
        if not self.setting("tie_word_embeddings", self.tied_by_default):
            yield self._embedding("lm_head.weight", self.vocabulary)

    def embeddings(self) -> Weights:
        yield self._embedding("embed_tokens.weight", self.vocabulary)

    def last_norm(self) -> Weight:
        return self._last_gain("model.norm.weight")

    def layer(self, layer: int) -> Weights:
        yield from within("self_attn", self.attention(layer))
        yield from self.feed_forward(layer)
        yield from self.layer_norms()

    def attention(self, layer: int) -> Weights:
        yield from self.projections(self.setting("attention_bias", False))

    def feed_forward(self, layer: int) -> Weights:
        yield from self.mlp("mlp", self.intermediate)

    def layer_norms(self) -> Weights:
        yield self.norm("input_layernorm")
        yield self.norm("post_attention_layernorm")

    def norm(self, name: str, width: int | None = None, mean: float = 1.0) -> Weight:
        return Weight(f"{name}.weight", (width or self.hidden,), 0.2 * mean, mean)

    def head_norms(self) -> Weights:
        yield self.norm("q_norm", self.head_size, QUERY_KEY_GAIN)
        yield self.norm("k_norm", self.head_size, QUERY_KEY_GAIN)

    def projections(self, bias: bool, output_bias: bool | None = None) -> Weights:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        yield from linear("q_proj", queries, self.hidden, QUERY_KEY_GAIN, bias)
        yield from linear("k_proj", keys, self.hidden, QUERY_KEY_GAIN, bias)
        yield from linear("v_proj", keys, self.hidden, 1.0, bias)
        yield from linear("o_proj", self.hidden, queries, 0.5, bias if output_bias is None else output_bias)

    def mlp(self, name: str, width: int, bias: bool = False) -> Weights:
        yield from linear(f"{name}.gate_proj", width, self.hidden, bias=bias)
        yield from linear(f"{name}.up_proj", width, self.hidden, bias=bias)
        yield from linear(f"{name}.down_proj", self.hidden, width, bias=bias)
