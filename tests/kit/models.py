"""Seeded models of any size, written at the speed of the disk."""

import functools
import hashlib
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from families import gemma4_text, gpt_oss, qwen3_5_moe_text, qwen3_5_text, qwen3_moe
from kit.host import Host
from kit.results import Skipped
from support import seeded
from support.files import read_json
from support.tiny_decoder import Weights
from support.tiny_hybrid import Hybrid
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


@dataclass(frozen=True)
class SeededGptOss(SeededModel, gpt_oss.GptOss): ...


@dataclass(frozen=True)
class SeededGemma4(SeededModel, gemma4_text.Gemma4): ...


@dataclass(frozen=True)
class SeededQwen3Moe(SeededModel, qwen3_moe.Qwen3Moe): ...


@dataclass(frozen=True)
class SeededHybrid(SeededModel, Hybrid):
    def delta_net(self) -> Weights:
        """Most heads decay slowly, so that a wrong state is not forgotten before it shows."""
        for weight in super().delta_net():
            yield weight._replace(mean=-4.0, spread=2.0) if weight.name == "A_log" else weight


# EAGLE-3 needs seven layers. The full size has the heads and the vocabulary of Llama 3.
SMALL_MODELS = {
    "full": SeededModel("llama3", 8, 1024, 8, 2, 128, 3584, vocabulary=128_256, context=131_072),
    "tiny": SeededModel("llama3", 7, 64, 2, 2, 64, 64, context=131_072),
}

_GPT_OSS = SeededGptOss(**asdict(gpt_oss.MODEL)).sized(context=8192)
_GEMMA4 = SeededGemma4(**asdict(gemma4_text.MODEL)).sized(context=8192)
_QWEN3_MOE = SeededQwen3Moe(**asdict(qwen3_moe.MODEL)).sized(context=8192)
_QWEN3_5 = SeededHybrid(**asdict(qwen3_5_text.MODEL)).sized(context=8192)
_QWEN3_5_MOE = SeededHybrid(**asdict(qwen3_5_moe_text.MODEL)).sized(context=8192)
_FULL_HYBRID = {
    "layers": 4,
    "interval": 4,
    "hidden": 1024,
    "head_size": 256,
    "key_heads": 16,
    "key_size": 128,
    "value_size": 128,
}
_TINY_HYBRID = {
    "layers": 2,
    "hidden": 64,
    "heads": 2,
    "kv_heads": 1,
    "intermediate": 32,
    "value_heads": 2,
    "value_size": 32,
}

# Models with experts, sliding layers or recurrent ones. The full size has the published heads and counts of
# experts.
FAMILIES: dict[str, dict[str, SeededModel]] = {
    "full": {
        "gpt_oss": _GPT_OSS.sized(hidden=960, heads=16, intermediate=960).having(
            num_local_experts=32, num_experts_per_tok=4, sliding_window=128
        ),
        "gemma4_text": _GEMMA4.sized(hidden=704, heads=8, head_size=256).having(
            global_head_dim=512, num_experts=128, top_k_experts=8, sliding_window=128
        ),
        "qwen3_moe": _QWEN3_MOE.sized(hidden=1024, heads=16, head_size=128).having(
            num_experts=128, num_experts_per_tok=8, moe_intermediate_size=384
        ),
        "qwen3_5_text": _QWEN3_5.sized(**_FULL_HYBRID, heads=8, value_heads=16, intermediate=3584),
        "qwen3_5_moe_text": _QWEN3_5_MOE.sized(**_FULL_HYBRID, heads=16, value_heads=32).having(
            num_experts=256, num_experts_per_tok=8, moe_intermediate_size=128
        ),
    },
    "tiny": {
        "gpt_oss": _GPT_OSS.sized(hidden=64, heads=2, kv_heads=1, intermediate=32),
        "gemma4_text": _GEMMA4.sized(hidden=64, heads=2, kv_heads=1, intermediate=32),
        "qwen3_moe": _QWEN3_MOE.sized(hidden=64, heads=2, kv_heads=1),
        "qwen3_5_text": _QWEN3_5.sized(**_TINY_HYBRID),
        "qwen3_5_moe_text": _QWEN3_5_MOE.sized(**_TINY_HYBRID),
    },
}


def models_of(host: Host, *families: str) -> list[SeededModel]:
    """None if --model takes the place of the seeded models."""
    return [] if host.model else [FAMILIES[host.size][family] for family in families]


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
