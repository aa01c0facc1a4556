"""A passage's logprobs are no further from those of transformers in fp32 than its own in bf16 are."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any

from golden.routing import score_with_routing
from kit.host import KIT, Host
from kit.models import SMALL_MODELS, SeededModel, context_of, folder_of, models_of
from kit.results import Skipped, require
from kit.servers import serve
from support.files import read_json

PASSAGE = KIT / "python/golden/passage.txt"
TOKENS = {"full": 2048, "tiny": 96}
OTHER_FAMILIES = ("qwen3", "qwen2.5", "mistral", "gpt2")


def models_for(size: str) -> list[SeededModel]:
    """The others have heads of 64, as GPT-2 must."""
    model = SMALL_MODELS[size]
    other = replace(
        model, layers=2, heads=model.hidden // 64, kv_heads=1, head_size=64, context=TOKENS[size] + 1
    )
    return [model, *(replace(other, family=family) for family in OTHER_FAMILIES)]


def compare(host: Host, folder: Path) -> dict[str, Any]:
    import transformers

    from golden import bf16_errors

    if (model_type := read_json(folder / "config.json")["model_type"]) not in transformers.CONFIG_MAPPING:
        raise Skipped(f"needs a transformers that has {model_type}")
    count = min(TOKENS[host.size], context_of(folder) - 1)
    with serve(host, folder, count + 1) as server:
        ids = server.tokenize(PASSAGE.read_text(encoding="utf-8"))[:count]
        logprobs, routing = score_with_routing(server, ids)
    figures = bf16_errors.measure(folder, ids, logprobs, routing)
    require(bf16_errors.is_no_worse(figures), f"worse than transformers in bf16: {figures}")
    return figures


def run(host: Host) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise Skipped("needs torch and transformers")
    dense = models_for(host.size)[: 1 if host.model else None]
    for model in (
        *dense,
        *models_of(host, "gpt_oss", "gemma4_text", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    ):
        with host.results.check(host.model.name if host.model else model.family) as figures:
            figures |= compare(host, folder_of(host, model))
