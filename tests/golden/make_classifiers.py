"""Writes classifiers.json from transformers in fp32. After `scripts/setup --full`, run:

PYTHONPATH=tests build/venv/bin/python -m golden.make_classifiers
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from golden import classifier_cases


def load(folder: Path) -> Any:
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model.eval()


def logits_of(model: Any, prompts: Sequence[Sequence[int]]) -> list[list[float]]:
    with torch.no_grad():
        return [[round(each, 6) for each in model(torch.tensor([ids])).logits[0].tolist()] for ids in prompts]


def main() -> None:
    transformers.logging.disable_progress_bar()
    rows = []
    for name, classifier in classifier_cases.MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            logits = logits_of(load(classifier.write(Path(scratch))), classifier_cases.PROMPTS)
        rows.append(f'"{name}": {json.dumps(logits, separators=(",", ":"))}')
    classifier_cases.PATH.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
