"""Seeded models of any size, written at the speed of the disk."""

import functools
import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kit.host import Host
from kit.results import Skipped
from support import seeded
from support.files import read_json
from support.tiny_model import TinyModel

POOL_NUMBERS = 1_000_003  # A prime, so that no two rows of a matrix start at the same place in it.
NUMBER_BYTES = 2


@functools.cache
def _pool(seed: int, blur: float, mean: float, spread: float) -> NDArray[np.uint16]:
    """In bf16, which is the upper half of an f32."""
    values = seeded.noise(f"pool {seed}", (POOL_NUMBERS,)) + blur * seeded.noise("blur", (POOL_NUMBERS,))
    return np.array((mean + spread * values).astype("<f4").view("<u4") >> 16, dtype="<u2")


@dataclass(frozen=True)
class SeededModel(TinyModel):
    """Each tensor goes round one pool of numbers, from a place of its own, so none is ever held whole."""

    def write_weights(self, folder: Path) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for weight in self.weights():
            start, end = end, end + NUMBER_BYTES * math.prod(weight.shape)
            header[weight.name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for weight in self.weights():
                place = int(seeded.words(weight.name, 1)[0])
                pool = np.roll(_pool(self.seed, self.blur, weight.mean, weight.spread), place)
                for left in range(math.prod(weight.shape), 0, -POOL_NUMBERS):
                    file.write(pool[:left].data)


# EAGLE-3 needs seven layers. The full size has the heads and the vocabulary of Llama 3.
SMALL_MODELS = {
    "full": SeededModel("llama3", 8, 1024, 8, 2, 128, 3584, vocabulary=128_256, context=131_072),
    "tiny": SeededModel("llama3", 7, 64, 2, 2, 64, 64, context=131_072),
}


def folder_of(host: Host, model: SeededModel) -> Path:
    """Writes the model the first time, unless --model takes its place."""
    if host.model:
        return host.model
    folder = host.scratch / f"{model.family}-{hashlib.sha256(repr(model).encode()).hexdigest()[:8]}"
    if not folder.exists():
        model.write(folder.with_suffix(".part")).rename(folder)
    return folder


def context_of(folder: Path) -> int:
    config = read_json(folder / "config.json")
    return int(config.get("max_position_embeddings") or config["n_positions"])


def need_context(folder: Path, tokens: int) -> None:
    if tokens > context_of(folder):
        raise Skipped(f"needs a context of {tokens} tokens, but the model has {context_of(folder)}")
