"""A passage's logprobs are no further from those of transformers in fp32 than its own in bf16 are."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kit.host import KIT, Host
from kit.models import SMALL_MODELS, SeededModel, context_of, folder_of
from kit.results import Skipped, require
from kit.servers import serve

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


def their_logprobs(folder: Path, dtype: str, ids: list[int]) -> NDArray[np.float64]:
    import torch
    import transformers

    from golden.make_logprobs import load, logits_of

    transformers.logging.disable_progress_bar()
    model = load(folder, dtype).to("cuda" if torch.cuda.is_available() else "cpu")
    logprobs = logits_of(model, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]].cpu().numpy()
    del model
    torch.cuda.empty_cache()  # For the next server.
    return np.asarray(logprobs)


def compare(host: Host, folder: Path) -> dict[str, Any]:
    count = min(TOKENS[host.size], context_of(folder) - 1)
    with serve(host, folder, count + 1) as server:
        ids = server.tokenize(PASSAGE.read_text(encoding="utf-8"))[:count]
        scored = server.score(ids, logprobs={"prompt_from": 1}).prompt_tokens
    reference = their_logprobs(folder, "float32", ids)
    ours = np.array([token.logprobs.raw for token in scored]) - reference
    theirs = their_logprobs(folder, "bfloat16", ids) - reference
    figures: dict[str, Any] = {"tokens": len(ids)}
    for name, errors in ("", ours), ("bf16_", theirs):
        figures[f"{name}rms_nats"] = float(np.sqrt(np.mean(errors**2)))
        figures[f"{name}greatest_nats"] = float(np.abs(errors).max())
    for name in ("rms_nats", "greatest_nats"):
        require(figures[name] <= figures[f"bf16_{name}"], f"worse than transformers in bf16: {figures}")
    return figures


def run(host: Host) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise Skipped("needs torch and transformers")
    for model in models_for(host.size)[: 1 if host.model else None]:
        with host.results.check(host.model.name if host.model else model.family) as figures:
            figures |= compare(host, folder_of(host, model))
