"""Writes cuda_errors.json: how far transformers in bf16 is from fp32 on the tiny models, which the CUDA
back end must not exceed. After `scripts/setup --full`, run:

PYTHONPATH=tests build/venv/bin/python -m golden.cuda_errors
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import families
from golden import family_cases
from golden.bf16_errors import logprobs_of
from golden.cases import FOLDER, TINY_MODELS, expected_path, write_tiny_model
from golden.make_families import chosen
from golden.make_logprobs import load, logits_of
from golden.routing import count_flips, routing_of
from support.files import read_json


def bf16_errors(name: str) -> dict[str, Any]:
    expected = read_json(expected_path(name))
    ids = expected["ids"]
    with tempfile.TemporaryDirectory() as scratch:
        logprobs = logits_of(load(write_tiny_model(name, Path(scratch)), "bfloat16"), ids).log_softmax(-1)
    errors = logprobs[range(len(ids) - 1), ids[1:]] - torch.tensor(expected["logprobs"])
    return {
        "weights_sha256": expected["weights_sha256"],
        "root_mean_square_nats": round(float(errors.square().mean().sqrt()), 5),
        "greatest_nats": round(float(errors.abs().max()), 5),
    }


def family_errors(family: str) -> dict[str, Any]:
    """The median, which a flipped expert does not move, and the flips by themselves."""
    expected, picks = family_cases.expected(family), []
    with tempfile.TemporaryDirectory() as scratch:
        model = load(families.model(family).write(Path(scratch)), "bfloat16")
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda _, __, output: picks.append(chosen(output).numpy()))
    errors = logprobs_of(model, expected["ids"]) - expected["logprobs"]
    figures = {"digest": expected["digest"], "median_nats": round(float(np.median(np.abs(errors))), 5)}
    if picks:
        figures["flips"] = count_flips(np.stack(picks, axis=1), routing_of(expected))
    return figures


def main() -> None:
    transformers.logging.disable_progress_bar()
    made_with = f"transformers {transformers.__version__}, torch {torch.__version__}, bfloat16 on a CPU"
    errors: dict[str, Any] = {"made_with": made_with} | {name: bf16_errors(name) for name in TINY_MODELS}
    errors["families"] = {family: family_errors(family) for family in families.NAMES}
    (FOLDER / "cuda_errors.json").write_text(json.dumps(errors, indent=2) + "\n")


if __name__ == "__main__":
    main()
