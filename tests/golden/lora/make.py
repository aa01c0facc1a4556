"""Writes expected.json from PEFT in fp32. After `scripts/setup --full`, run:

PYTHONPATH=tests build/venv/bin/python -m golden.lora.make
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import peft
import transformers

from golden import cases, lora
from golden.make_logprobs import load, logits_of, rounded
from support import adapters
from support.files import Tensors, read_json

DISTINCT_NATS = 20 * cases.TOLERANCE_NATS


def logprobs_of(model: Any, ids: list[int]) -> Any:
    return logits_of(model, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def check_saved_alike(saved: Tensors, tensors: Tensors) -> None:
    """So PEFT has loaded every tensor, and lays out its own files as ours are."""
    assert saved.keys() == tensors.keys(), saved.keys() ^ tensors.keys()
    for name, tensor in tensors.items():
        assert np.array_equal(saved[name], tensor.astype(np.float32)), name


def canonical(config: dict[str, Any]) -> dict[str, Any]:
    """PEFT writes sets in any order, and the base's path."""
    ordered = {key: sorted(value) if isinstance(value, list) else value for key, value in config.items()}
    return ordered | {"base_model_name_or_path": None}


def reference(case: lora.Case, defaults: dict[str, Any], scratch: Path) -> dict[str, Any]:
    base = case.base()
    model = load(base if isinstance(base, Path) else base.write(scratch / "base"))
    unadapted = logprobs_of(model, lora.IDS)
    config, tensors = case.make()
    model = peft.PeftModel.from_pretrained(model, adapters.save_adapter(scratch / "ours", config, tensors))
    logprobs = logprobs_of(model, lora.IDS)
    assert (logprobs - unadapted).abs().max() > DISTINCT_NATS, "the base would pass for it"
    model.save_pretrained(scratch / "theirs", save_embedding_layers=False)
    saved_config, saved = adapters.read_adapter(scratch / "theirs")
    if not case.options.get("per_expert"):
        check_saved_alike(saved, tensors)
    changed = {key: value for key, value in canonical(saved_config).items() if value != defaults[key]}
    return {
        "digest": lora.digest(tensors),
        "config": {} if case.is_edited else changed,
        "logprobs": rounded(logprobs),
    }


def main() -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        peft.LoraConfig(task_type="CAUSAL_LM", inference_mode=True).save_pretrained(scratch)
        values = {"defaults": read_json(Path(scratch) / adapters.CONFIG)}
        for index, (name, case) in enumerate(lora.CASES.items()):
            print(name)
            values[name] = reference(case, values["defaults"], Path(scratch) / str(index))
    rows = (f'"{name}": {json.dumps(row, separators=(",", ":"))}' for name, row in values.items())
    lora.PATH.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
