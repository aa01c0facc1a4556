"""Sampling as docs/logprobs.md specifies it, in numpy. It shares no code with the server."""

import functools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from support.tiny_tokenizer import tokenizer_json

Floats = NDArray[np.float32]

GREEDY_BELOW = np.float32(1e-5)
LOW_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Any], key: Sequence[int]) -> NDArray[np.uint64]:
    """Philox4x32-10. The counter's words may be arrays; a block's words lie along the result's last axis."""
    a, b, c, d = np.broadcast_arrays(*(np.array(word, np.uint64, ndmin=1) for word in counter))
    key_0, key_1 = key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            (second >> 32) ^ b ^ key_0,
            second & LOW_WORD,
            (first >> 32) ^ d ^ key_1,
            first & LOW_WORD,
        )
        key_0, key_1 = (key_0 + 0x9E3779B9) & LOW_WORD, (key_1 + 0xBB67AE85) & LOW_WORD
    return np.stack([a, b, c, d], axis=-1)


def noise_words(count: int, seed: int, choice: int, position: int) -> NDArray[np.uint64]:
    groups = np.arange((count + 3) // 4)
    return philox([groups, position, choice, 0], [seed & LOW_WORD, seed >> 32]).ravel()[:count]


def uniforms(words: NDArray[np.uint64]) -> Floats:
    return np.minimum(
        (words.astype(np.float32) + np.float32(0.5)) / np.float32(2**32), np.float32(1 - 2**-24)
    )


@dataclass
class Distribution:
    logits: Floats  # After bias, penalties and removals.
    temperature: np.float32
    order: NDArray[np.intp]  # Of all ids, most likely first.
    kept: int

    @property
    def scaled(self) -> Floats:
        scaled: Floats = (self.logits - self.logits.max()) / self.temperature
        return scaled

    def without_removed(self, values: NDArray[Any]) -> NDArray[Any]:
        result = values.copy()
        result[self.order[self.kept :]] = -np.inf
        return result

    def _log_mass(self, count: int) -> float:
        return float(np.log1p(np.exp(self.scaled[self.order[1:count]].astype(np.float64)).sum()))

    @property
    def logprobs(self) -> NDArray[np.float64]:
        return self.without_removed(self.scaled.astype(np.float64) - self._log_mass(self.kept))

    @property
    def kept_log_mass(self) -> float:
        return self._log_mass(self.kept) - self._log_mass(len(self.order))

    def scores(self, seed: int, choice: int, position: int) -> Floats:
        uniform = uniforms(noise_words(len(self.logits), seed, choice, position))
        return self.without_removed(self.scaled - np.log(-np.log1p(-uniform)))

    def draw(self, seed: int, choice: int, position: int) -> int:
        return int(self.scores(seed, choice, position).argmax())


def _adjust(raw: Floats, sampling: Mapping[str, Any], prompt: Sequence[int], output: Sequence[int]) -> Floats:
    logits = raw.copy()
    for id_, bias in sampling.get("logit_bias", {}).items():
        logits[id_] += np.float32(bias)
    penalty = np.float32(sampling.get("repetition_penalty", 1))
    for id_ in {*prompt, *output}:
        logits[id_] = logits[id_] / penalty if logits[id_] > 0 else logits[id_] * penalty
    for id_, count in Counter(output).items():
        logits[id_] -= np.float32(sampling.get("presence_penalty", 0))
        logits[id_] -= np.float32(sampling.get("frequency_penalty", 0)) * np.float32(count)
    return logits


@functools.cache
def spellings(word: str) -> list[list[int]]:
    """The ids of a bad word in the tiny tokenizer, without a space before it and with one."""
    tokenizer = Tokenizer.from_str(json.dumps(tokenizer_json()))
    return [tokenizer.encode(space + word.lstrip(), add_special_tokens=False).ids for space in ("", " ")]


def _remove(logits: Floats, sampling: Mapping[str, Any], output: Sequence[int]) -> None:
    if allowed := sampling.get("allowed_token_ids"):
        logits[np.setdiff1d(np.arange(len(logits)), allowed)] = -np.inf
    for word in sampling.get("bad_words", ()):
        for *before, last in spellings(word):
            if not before or list(output[-len(before) :]) == before:
                logits[last] = -np.inf


def _filter(distribution: Distribution, sampling: Mapping[str, Any]) -> None:
    kept = min(distribution.kept, sampling.get("top_k") or distribution.kept)
    weights = np.exp(distribution.scaled[distribution.order[:kept]].astype(np.float64))
    if (top_p := np.float32(sampling.get("top_p", 1))) < 1:
        held = weights.cumsum()
        weights = weights[: np.searchsorted(held, top_p * held[-1]) + 1]
    distribution.kept = int((weights >= np.float32(sampling.get("min_p", 0))).sum())


def process(
    raw: Floats,
    sampling: Mapping[str, Any],
    prompt: Sequence[int] = (),
    output: Sequence[int] = (),
    ending_ids: Sequence[int] = (),
) -> Distribution:
    """The distribution of the token that follows `output`. `sampling` holds the fields of a Sampling."""
    logits = _adjust(raw, sampling, prompt, output)
    _remove(logits, sampling, output)
    if len(output) < sampling.get("min_tokens", 0):
        logits[list(ending_ids)] = -np.inf
    temperature = np.float32(sampling.get("temperature", 1))
    if temperature < GREEDY_BELOW:
        temperature, sampling = np.float32(1), {"top_k": 1}
    order = np.argsort(-logits, kind="stable")
    distribution = Distribution(logits, temperature, order, int(np.isfinite(logits).sum()))
    _filter(distribution, sampling)
    return distribution
