"""Seeded adapters, and what PEFT gave with them on their models."""

import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import families
from golden import cases
from support import adapters, published
from support.adapters import ATTENTION, EXPERTS, HEAD
from support.files import Tensors, read_json
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

PATH = Path(__file__).with_name("expected.json")
IDS = prompt_ids(40, "adapters")
PUBLISHED = published.SMOL_135M_INSTRUCT

MODELS: dict[str, TinyModel] = {
    **{name: cases.TINY_MODELS[name] for name in ("gpt2", "mistral", "qwen2.5")},
    **{name: families.model(name) for name in families.NAMES},
}


class Case(NamedTuple):
    model: str
    options: dict[str, Any]  # Of make_adapter.
    is_edited: bool = False  # Its configuration stays as it is here, and not as PEFT saves it again.

    def base(self) -> adapters.Base:
        return MODELS[self.model] if self.model in MODELS else published.folder(self.model)

    def make(self) -> tuple[dict[str, Any], Tensors]:
        return adapters.make_adapter(self.base(), **self.options)


def _llama(**options: Any) -> Case:
    return Case("llama", options)


_PATTERNS = {
    # The first that matches counts, and one matches only whole parts at a name's end.
    "rank_pattern": {"^model.layers.1.self_attn.k_proj": 7, "k_proj": 2, "proj": 9, "self_attn": 9},
    "alpha_pattern": {r"0\.mlp\.(up|down)_proj": 3.5, "k_proj": 20, "layers.0.self_attn.k_proj": 1},
}
_SECOND_LAYER = ["layers.1.self_attn.q_proj", "layers.1.mlp.up_proj"]
_BY_LAYER = {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 1}

CASES = {
    **{
        name: Case(name, {"rank": 3, "modules": adapters.everything(model)}) for name, model in MODELS.items()
    },
    "llama/rslora": _llama(rank=16, use_rslora=True, lora_alpha=8),
    "llama/patterns": _llama(**_PATTERNS),
    "llama/rslora_patterns": _llama(use_rslora=True, lora_alpha=3, **_PATTERNS),
    "llama/head": _llama(modules=[HEAD]),
    "llama/all_linear": Case("llama", {"target_modules": "all-linear", "seed": 1}, is_edited=True),
    "llama/regex": _llama(modules=["q_proj", "v_proj"], target_modules=r".*\.[qv]_proj"),
    "llama/excluded": _llama(
        modules=_SECOND_LAYER,
        target_modules=["q_proj", "up_proj"],
        exclude_modules=r".*\.0\..*",
        strength=0.3,
    ),
    "llama/layers": _llama(modules=_SECOND_LAYER, seed=1, strength=0.3, **_BY_LAYER),
    "llama/layers_pattern": _llama(modules=_SECOND_LAYER, layers_pattern=["h", "layers"], **_BY_LAYER),
    "llama/parameter": _llama(
        modules=["q_proj"],
        target_modules=[],
        target_parameters=["q_proj.weight"],
        alpha_pattern={"q_proj": 1, "q_proj.weight": 20},
    ),
    "llama/bfloat16": _llama(dtype="bfloat16", seed=2),
    "llama/float16": _llama(dtype="float16", seed=3),
    "phi3/qkv": Case("phi3", {"rank": 3, "modules": ["qkv_proj"]}),
    "gpt2/fan_in_fan_out": Case("gpt2", {"modules": ATTENTION, "fan_in_fan_out": True}),
    "mixtral/gate_up": Case("mixtral", {"modules": EXPERTS[:1]}),
    "mixtral/down": Case("mixtral", {"modules": EXPERTS[1:]}),
    "mixtral/patterns": Case(
        "mixtral",
        {
            "modules": [*EXPERTS, "gate"],
            "use_rslora": True,
            "lora_alpha": 3,
            "rank_pattern": {"experts.gate_up_proj": 2, "gate.weight": 1},
            "alpha_pattern": {"down_proj": 7, "experts": 100, "gate": 100},
        },
    ),
    "gpt_oss/experts": Case("gpt_oss", {"rank": 2, "modules": EXPERTS}),
    **{
        f"{name}/per_expert": Case(
            name, {"per_expert": True, "modules": [*EXPERTS, *ATTENTION, "gate"]}, is_edited=True
        )
        for name in ("mixtral", "qwen3_moe")
    },
    "smollm2": Case(PUBLISHED, {"rank": 16, "strength": 0.03}),
}


def digest(tensors: Tensors) -> str:
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()[:12]


@functools.cache
def _stored() -> Any:
    return read_json(PATH)


def write(name: str, folder: Path) -> list[float]:
    """Writes the adapter with the configuration that PEFT saved. Gives the logprobs of IDS but the first."""
    config, tensors = CASES[name].make()
    stored = _stored()[name]
    assert stored["digest"] == digest(tensors), f"{name} changed: run golden.lora.make"
    saved = _stored()["defaults"] | stored["config"]
    adapters.save_adapter(folder, config if CASES[name].is_edited else saved, tensors)
    return list(stored["logprobs"])
