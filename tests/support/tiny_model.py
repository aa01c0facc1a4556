"""Seeded model folders of every family, laid out as transformers saves them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from support import seeded
from support.files import Tensors, write_json, write_tensors
from support.tiny_tokenizer import BOS_ID, EOS_ID, VOCABULARY, write_tokenizer

LOGIT_SPREAD = 3.0  # Gives the likeliest token about a third of the probability.
QUERY_KEY_GAIN = 1.3  # Makes attention uneven, so that each earlier token and its position matter.


class Family(NamedTuple):
    architecture: str  # The class in transformers.
    model_type: str
    tied: bool = False
    rope: dict[str, Any] | None = None
    config: dict[str, Any] | None = None


_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# Published Qwen2 models name a window that they do not use.
_UNUSED_WINDOW = {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 1}

FAMILIES = {
    "llama2": Family("LlamaForCausalLM", "llama"),
    "llama3": Family("LlamaForCausalLM", "llama", rope=_LLAMA3_ROPE),
    "mistral": Family("MistralForCausalLM", "mistral", config={"sliding_window": 24}),
    "qwen2": Family("Qwen2ForCausalLM", "qwen2", rope={"rope_theta": 1e6}, config=_UNUSED_WINDOW),
    "qwen2.5": Family("Qwen2ForCausalLM", "qwen2", True, {"rope_theta": 1e6}, {"rms_norm_eps": 1e-6}),
    "qwen3": Family("Qwen3ForCausalLM", "qwen3", True, {"rope_theta": 1e6}, {"rms_norm_eps": 1e-6}),
    "smollm2": Family("LlamaForCausalLM", "llama", True, {"rope_theta": 1e5}),
    "gpt2": Family("GPT2LMHeadModel", "gpt2", True),
}


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    spread: float
    mean: float = 0.0


@dataclass(frozen=True)
class TinyModel:
    family: str = "llama2"
    layers: int = 2
    hidden: int = 64
    heads: int = 4
    kv_heads: int = 2  # GPT-2 ignores this and head_size.
    head_size: int = 16
    intermediate: int = 128
    vocabulary: int = VOCABULARY  # Any more is padding, which the tokenizer lacks.
    context: int = 1024
    dtype: str = "bfloat16"
    shards: int = 1
    tied: bool | None = None  # Default: as the family's published models.
    seed: int = 0
    blur: float = 0.0  # Noise on every weight, as a share of its spread.

    def draft(self, blur: float = 0.04) -> Self:
        """A model that often, but not always, picks the token that this one picks."""
        return replace(self, blur=blur)

    def write(self, folder: Path) -> Path:
        self.write_weights(self.write_without_weights(folder))
        return folder

    def write_without_weights(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "config.json", self.config())
        write_json(folder / "generation_config.json", {"bos_token_id": BOS_ID, "eos_token_id": EOS_ID})
        write_tokenizer(folder)
        return folder

    def write_weights(self, folder: Path) -> None:
        write_tensors(folder, self.tensors(), self.shards)

    def config(self) -> dict[str, Any]:
        family = FAMILIES[self.family]
        return {
            "architectures": [family.architecture],
            "model_type": family.model_type,
            "dtype": self.dtype,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self._is_tied(),
            "bos_token_id": BOS_ID,
            "eos_token_id": EOS_ID,
            **(self._gpt2_config() if self.family == "gpt2" else self._llama_config()),
            **(family.config or {}),
        }

    def weights(self) -> Iterator[Weight]:
        yield from self._gpt2_weights() if self.family == "gpt2" else self._llama_weights()
        if not self._is_tied():
            yield self._embedding("lm_head.weight", self.vocabulary)

    def tensors(self) -> Tensors:
        return {weight.name: self._draw(weight) for weight in self.weights()}

    def _is_tied(self) -> bool:
        return FAMILIES[self.family].tied if self.tied is None else self.tied

    def _draw(self, weight: Weight) -> Any:
        values = seeded.noise(f"{self.seed} {weight.name}", weight.shape)
        if self.blur:
            values += self.blur * seeded.noise(f"{self.seed} {weight.name} blur", weight.shape)
        return (weight.mean + weight.spread * values).astype(np.float32).astype(self.dtype)

    def _embedding(self, name: str, rows: int) -> Weight:
        return Weight(name, (rows, self.hidden), LOGIT_SPREAD / self.hidden**0.5)

    def _last_gain(self, name: str) -> Weight:
        # Gains of both signs keep a tied head from repeating its input.
        return Weight(name, (self.hidden,), 1.0)

    def _llama_config(self) -> dict[str, Any]:
        rope = {"rope_type": "default", "rope_theta": 10000.0} | (FAMILIES[self.family].rope or {})
        return {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "intermediate_size": self.intermediate,
            "hidden_act": "silu",
            "max_position_embeddings": self.context,
            "rms_norm_eps": 1e-5,
            "rope_parameters": rope,
        }

    def _llama_weights(self) -> Iterator[Weight]:
        yield self._embedding("model.embed_tokens.weight", self.vocabulary)
        for layer in range(self.layers):
            for weight in self._llama_layer():
                yield weight._replace(name=f"model.layers.{layer}.{weight.name}")
        yield self._last_gain("model.norm.weight")

    def _llama_layer(self) -> Iterator[Weight]:
        model_type = FAMILIES[self.family].model_type
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        for name, outputs, inputs, gain in [
            ("self_attn.q_proj", queries, self.hidden, QUERY_KEY_GAIN),
            ("self_attn.k_proj", keys, self.hidden, QUERY_KEY_GAIN),
            ("self_attn.v_proj", keys, self.hidden, 1.0),
            ("self_attn.o_proj", self.hidden, queries, 0.5),
            ("mlp.gate_proj", self.intermediate, self.hidden, 1.0),
            ("mlp.up_proj", self.intermediate, self.hidden, 1.0),
            ("mlp.down_proj", self.hidden, self.intermediate, 1.0),
        ]:
            yield Weight(f"{name}.weight", (outputs, inputs), gain / inputs**0.5)
            if model_type == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")):
                yield Weight(f"{name}.bias", (outputs,), 0.2)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            yield Weight(f"{norm}.weight", (self.hidden,), 0.2, mean=1.0)
        if model_type == "qwen3":
            for norm in ("q_norm", "k_norm"):
                yield Weight(f"self_attn.{norm}.weight", (self.head_size,), 0.2, mean=QUERY_KEY_GAIN)

    def _gpt2_config(self) -> dict[str, Any]:
        return {
            "n_layer": self.layers,
            "n_embd": self.hidden,
            "n_head": self.heads,
            "n_inner": self.intermediate,
            "n_positions": self.context,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
        }

    def _gpt2_weights(self) -> Iterator[Weight]:
        yield self._embedding("transformer.wte.weight", self.vocabulary)
        yield self._embedding("transformer.wpe.weight", self.context)
        for layer in range(self.layers):
            for weight in self._gpt2_layer():
                yield weight._replace(name=f"transformer.h.{layer}.{weight.name}")
        yield self._last_gain("transformer.ln_f.weight")
        yield Weight("transformer.ln_f.bias", (self.hidden,), 0.1)

    def _gpt2_layer(self) -> Iterator[Weight]:
        for name, inputs, outputs, gain in [
            ("attn.c_attn", self.hidden, 3 * self.hidden, QUERY_KEY_GAIN),
            ("attn.c_proj", self.hidden, self.hidden, 0.4),
            ("mlp.c_fc", self.hidden, self.intermediate, 1.0),
            ("mlp.c_proj", self.intermediate, self.hidden, 1.0),
        ]:
            yield Weight(f"{name}.weight", (inputs, outputs), gain / inputs**0.5)
            yield Weight(f"{name}.bias", (outputs,), 0.05)
        for norm in ("ln_1", "ln_2"):
            yield Weight(f"{norm}.weight", (self.hidden,), 0.2, mean=1.0)
            yield Weight(f"{norm}.bias", (self.hidden,), 0.1)
