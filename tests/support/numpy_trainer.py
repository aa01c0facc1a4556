"""A stand-in for a trainer: the forward pass of a Llama-like TinyModel, in NumPy and double precision."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from support.files import Tensors
from support.tiny_model import TinyModel


class NumpyTrainer:
    def __init__(self, model: TinyModel, tensors: Tensors | None = None) -> None:
        self._model, self.config = model, model.config()
        self.tensors = tensors or model.tensors()

    def logits(self, ids: Sequence[int]) -> Any:
        """[positions, vocabulary]"""
        x = self._weight("model.embed_tokens")[list(ids)]
        for layer in (f"model.layers.{index}" for index in range(self._model.layers)):
            x = x + self._attention(f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm", x))
            x = x + self._mlp(f"{layer}.mlp", self._norm(f"{layer}.post_attention_layernorm", x))
        return self._linear("lm_head", self._norm("model.norm", x))

    def logprobs(self, prompt: Sequence[int], completion: Sequence[int], temperature: float = 1) -> Any:
        rows = log_softmax(self.logits([*prompt, *completion])[len(prompt) - 1 : -1] / temperature)
        return rows[np.arange(len(completion)), completion]

    def _weight(self, name: str) -> Any:
        return self.tensors[f"{name}.weight"].astype(np.float64)

    def _linear(self, name: str, x: Any) -> Any:
        return x @ self._weight(name).T

    def _norm(self, name: str, x: Any) -> Any:
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * self._weight(name)

    def _mlp(self, name: str, x: Any) -> Any:
        gate, up = self._linear(f"{name}.gate_proj", x), self._linear(f"{name}.up_proj", x)
        return self._linear(f"{name}.down_proj", gate / (1 + np.exp(-gate)) * up)

    def _rotate(self, x: Any) -> Any:
        half = self._model.head_size // 2
        frequencies = self.config["rope_parameters"]["rope_theta"] ** (-np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * np.outer(range(x.shape[1]), frequencies))
        return np.concatenate([turned.real, turned.imag], -1)

    def _attention(self, name: str, x: Any) -> Any:
        def heads(kind: str) -> Any:
            own = self._linear(f"{name}.{kind}_proj", x).reshape(len(x), -1, self._model.head_size)
            return own.repeat(self._model.heads // own.shape[1], axis=1).swapaxes(0, 1)

        scores = self._rotate(heads("q")) @ self._rotate(heads("k")).swapaxes(1, 2)
        scores = np.where(np.tri(len(x), dtype=bool), scores / self._model.head_size**0.5, -np.inf)
        mixed = np.exp(log_softmax(scores)) @ heads("v")
        return self._linear(f"{name}.o_proj", mixed.swapaxes(0, 1).reshape(len(x), -1))


def log_softmax(x: Any) -> Any:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
