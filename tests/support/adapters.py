"""Seeded LoRA adapters, laid out as PEFT saves them, whose B is not zero."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from support import seeded
from support.files import Tensors, read_json, write_json
from support.tiny_model import TinyModel

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HEAD = "lm_head"
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "c_attn", "attn.c_proj")
EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
ROUTERS = ("gate", "router", "router.proj")

Base = TinyModel | Path
Shapes = dict[str, tuple[int, ...]]

_NO_MATRICES = re.compile(r"(embed_tokens\w*|wte|wpe|conv1d)\.weight$")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
_IN_MEMORY = {
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer.weight": "router.weight",
}


class Module(NamedTuple):
    name: str  # In transformers' memory, without ".weight".
    outputs: int
    inputs: int
    experts: int = 0

    def is_among(self, endings: Iterable[str]) -> bool:
        return any(f".{self.name}".endswith(f".{ending}") for ending in endings)

    def is_parameter(self) -> bool:
        """Whether PEFT reaches it by target_parameters, since it is no Linear."""
        return self.experts > 0 or self.is_among(["gate", "router"])

    def key(self) -> str:
        """What PEFT matches against its patterns."""
        return f"{self.name}.weight" if self.is_parameter() and not self.experts else self.name


def _describe(base: Base) -> tuple[dict[str, Any], Shapes]:
    if isinstance(base, TinyModel):
        return base.config(), {weight.name: weight.shape for weight in base.weights()}
    shapes: Shapes = {}
    for path in base.glob("model*.safetensors"):
        with safe_open(path, "numpy") as file:
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in list(file.keys())}
    return read_json(base / "config.json"), shapes


def _in_memory(shapes: Shapes, model_type: str) -> Shapes:
    result: Shapes = {}
    for name, shape in shapes.items():
        if model_type == "mixtral":
            name = name.replace("block_sparse_moe", "mlp")
        for stored, usual in _IN_MEMORY.items():
            name = name.replace(stored, usual)
        if expert := _ONE_EXPERT.fullmatch(name):
            is_down = expert[3] in ("down_proj", "w2")
            name = f"{expert[1]}.{'down_proj' if is_down else 'gate_up_proj'}"
            count = max(int(expert[2]) + 1, result.get(name, (0,))[0])
            shape = (count, shape[0] * (1 if is_down else 2), shape[1])
        result[name] = shape
    return result


def modules_of(base: Base) -> list[Module]:
    """Every matrix that an adapter can change, the head last."""
    config, shapes = _describe(base)
    model_type, found = config["model_type"], []
    for name, shape in sorted(_in_memory(shapes, model_type).items()):
        if len(shape) in (2, 3) and not name.endswith("bias") and not _NO_MATRICES.search(name):
            is_transposed = model_type == "gpt2" or (model_type == "gpt_oss" and len(shape) == 3)
            outputs, inputs = shape[:-3:-1] if is_transposed else shape[-2:]
            found.append(Module(name.removesuffix(".weight"), outputs, inputs, *shape[:-2]))
    head = Module(HEAD, config["vocab_size"], config.get("hidden_size") or config["n_embd"])
    return [module for module in found if module.name != HEAD] + [head]


def everything(base: Base) -> list[str]:
    """For `modules`: the routers and the head too."""
    return sorted({_within_layer(module.name) for module in modules_of(base)})


def _within_layer(name: str) -> str:
    return re.sub(r".*?\.\d+\.", "", name, count=1)


def _apart(module: Module, model_type: str) -> list[Module]:
    """A stack as transformers 4 had it."""
    name, parts = module.name, ["gate_proj", "up_proj", "down_proj"]
    if model_type == "mixtral":
        name, parts = name.replace(".mlp.", ".block_sparse_moe."), ["w1", "w3", "w2"]
    if not module.experts:
        return [module._replace(name=name)]
    block, _, stack = name.rpartition(".")
    parts = parts[2:] if stack == "down_proj" else parts[:2]
    return [
        Module(f"{block}.{expert}.{part}", module.outputs // len(parts), module.inputs)
        for expert in range(module.experts)
        for part in parts
    ]


def _stored_name(module: Module, chosen: list[Module]) -> str:
    """PEFT wraps the experts' module once for each of its parameters, gate_up_proj first."""
    if not module.experts:
        return module.name
    block, _, stack = module.name.rpartition(".")
    is_inner = stack == "gate_up_proj" and any(other.name == f"{block}.down_proj" for other in chosen)
    return f"{block}.base_layer" if is_inner else block


def _rank(module: Module, config: dict[str, Any]) -> int:
    ranks = (
        rank for key, rank in config["rank_pattern"].items() if re.match(rf"(.*\.)?({key})$", module.key())
    )
    return int(next(ranks, config["r"]))


def _targets(chosen: list[Module], endings: list[str], per_expert: bool) -> dict[str, Any]:
    if per_expert:
        return {"target_modules": sorted({module.name.rpartition(".")[2] for module in chosen})}

    def named(is_parameter: bool) -> list[str]:
        keys = (module.key() for module in chosen if module.is_parameter() == is_parameter)
        by_layer = any(re.search(r"\d\.", ending) for ending in endings)
        return sorted({key if by_layer else _within_layer(key) for key in keys})

    return {"target_modules": named(False), "target_parameters": named(True) or None}


def make_adapter(
    base: Base,
    *,
    rank: int = 4,
    modules: Iterable[str] | None = None,
    seed: int = 0,
    strength: float = 0.1,
    dtype: str = "float32",
    per_expert: bool = False,
    **settings: Any,
) -> tuple[dict[str, Any], Tensors]:
    """Gives adapter_config.json and the tensors, for a tiny model or a model's folder.

    `modules` are ends of names, such as "q_proj", "layers.1.mlp.up_proj", HEAD, or those of EXPERTS and
    ROUTERS. The default is all but the routers and the head. `per_expert` gives each expert modules of its
    own, as transformers 4 did. `settings` go into the configuration, where lora_alpha defaults to twice the
    rank. At a scale of 1, a module's outputs change by about `strength` times the size of its inputs.
    """
    endings = list(modules or [])
    chosen = [
        module
        for module in modules_of(base)
        if (module.is_among(endings) if endings else not module.is_among([HEAD, *ROUTERS]))
    ]
    assert chosen, f"the model has none of {endings}"
    if per_expert:
        model_type = _describe(base)[0]["model_type"]
        chosen = [part for module in chosen for part in _apart(module, model_type)]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base) if isinstance(base, Path) else None,
        "r": rank,
        "lora_alpha": 2 * rank,
        "rank_pattern": {},
        **_targets(chosen, endings, per_expert),
        **settings,
    }
    tensors = {}
    for module in chosen:
        own_rank = _rank(module, config)
        packed = own_rank * max(module.experts, 1)
        for half, shape, spread in [
            ("A", (packed, module.inputs), module.inputs**-0.5),
            ("B", (module.outputs, packed), strength * own_rank**-0.5),
        ]:
            values = spread * seeded.noise(f"{seed} {module.name} {half}", shape)
            name = f"base_model.model.{_stored_name(module, chosen)}.lora_{half}.weight"
            tensors[name] = values.astype(np.float32).astype(dtype)
    return config, tensors


def save_adapter(folder: Path, config: dict[str, Any], tensors: Tensors) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / CONFIG, config)
    (folder / WEIGHTS).unlink(missing_ok=True)
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    return folder


def write_adapter(folder: Path, base: Base, **options: Any) -> Path:
    """Takes the options of make_adapter."""
    return save_adapter(folder, *make_adapter(base, **options))


def read_adapter(folder: Path) -> tuple[dict[str, Any], Tensors]:
    return read_json(folder / CONFIG), load_file(folder / WEIGHTS)
