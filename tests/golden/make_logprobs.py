"""Writes logprobs/*.json from transformers in fp32. After `scripts/setup --full`, run:

PYTHONPATH=tests build/venv/bin/python -m golden.make_logprobs [NAME...]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

from golden.cases import FOLDER, PUBLISHED_MODELS, TINY_MODELS, TOP, expected_path, weights_digest
from support import published
from support.files import read_json, read_tensors
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

PUBLISHED_TOKENS = 600  # At most: a large vocabulary gives the passage a few less.
TINY_TOKENS = 130
PROMPT_LENGTHS = (1, 2, 3, 15, 16, 17, 33, 64, 65, 129, 257, 511, 513, 600)
GREEDY_AFTER = 20
GREEDY_TOKENS = 16


def load(folder: Path, dtype: str = "float32", exact: bool = False) -> Any:
    """With `exact`, the folder must hold no tensor that the model leaves unused."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], report
    assert not (exact and report["unexpected_keys"]), report
    return model


def logits_of(model: Any, ids: list[int]) -> Any:
    with torch.no_grad():
        return model(torch.tensor([ids], device=model.device)).logits[0].double()


def rounded(values: Any) -> Any:
    return values.round(decimals=5).tolist()


def next_token(logprobs: Any, after: int) -> dict[str, Any]:
    row = logprobs[after - 1]
    values, ids = row.topk(TOP)
    entropy = -(row.exp() * row).sum()
    return {"after": after, "ids": ids.tolist(), "logprobs": rounded(values), "entropy": rounded(entropy)}


def greedy_output(model: Any, prompt: list[int]) -> dict[str, Any]:
    ids: list[int] = []
    rows = []
    for _ in range(GREEDY_TOKENS):
        rows.append(logits_of(model, prompt + ids)[-1])
        ids.append(int(rows[-1].argmax()))
    logits = torch.stack(rows)
    return {
        "after": len(prompt),
        "ids": ids,
        "logprobs": rounded(logits.log_softmax(-1).amax(-1)),
        "logits": rounded(logits.amax(-1)),
    }


def expected_values(model: Any, ids: list[int]) -> dict[str, Any]:
    logprobs = logits_of(model, ids).log_softmax(-1)
    return {
        "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}, float32",
        "ids": ids,
        "logprobs": rounded(logprobs[range(len(ids) - 1), ids[1:]]),
        "next_tokens": [next_token(logprobs, length) for length in PROMPT_LENGTHS if length <= len(ids)],
        "greedy": greedy_output(model, ids[:GREEDY_AFTER]),
    }


def published_case(name: str) -> dict[str, Any]:
    folder = published.folder(name)
    passage = (FOLDER / "passage.txt").read_text(encoding="utf-8")
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(passage).ids
    assert len(ids) > 0.9 * PUBLISHED_TOKENS, len(ids)
    return expected_values(load(folder), ids[:PUBLISHED_TOKENS])


def tiny_case(model: TinyModel) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = model.write(Path(scratch, "ours")), Path(scratch, "theirs")
        load(ours, model.dtype).save_pretrained(theirs)
        assert read_tensors(ours).keys() == read_tensors(theirs).keys()
        saved = {"config": read_json(theirs / "config.json"), "weights_sha256": weights_digest(model)}
        return saved | expected_values(load(theirs), prompt_ids(TINY_TOKENS))


def main() -> None:
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or [*TINY_MODELS, *PUBLISHED_MODELS]:
        case = tiny_case(TINY_MODELS[name]) if name in TINY_MODELS else published_case(PUBLISHED_MODELS[name])
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in case.items())
        expected_path(name).write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
