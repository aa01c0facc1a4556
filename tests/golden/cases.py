"""The models that have expected values in logprobs/, and the check of a server against them."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from support import published
from support.api import pb
from support.client import Client, generate_request
from support.files import read_json, write_json
from support.tiny_model import TinyModel

FOLDER = Path(__file__).parent
TOLERANCE_NATS = 1e-3
TOP = 5

PUBLISHED_MODELS = {
    "smollm2-135m-instruct": published.SMOL_135M_INSTRUCT,
    "gpt2-124m": published.GPT2,
    "granite-3.1-1b-a400m-instruct": published.GRANITE_MOE,
    "olmo-2-1b-instruct": published.OLMO2,
}


def _tiny(family: str, **changes: Any) -> TinyModel:
    # The CUDA kernels need heads of at least this size.
    shape: dict[str, Any] = {"hidden": 128, "heads": 2, "kv_heads": 1, "head_size": 64, "intermediate": 192}
    return TinyModel(family, **(shape | changes))


TINY_MODELS = {
    "llama2": _tiny("llama2", kv_heads=2, dtype="float16"),
    "llama3": _tiny("llama3", shards=3),
    "mistral": _tiny("mistral"),
    "qwen2": _tiny("qwen2", vocabulary=512),
    "qwen2.5": _tiny("qwen2.5", vocabulary=512),
    "qwen3": _tiny("qwen3", heads=4, kv_heads=2),
    "smollm2": _tiny("smollm2", hidden=192, heads=3),
    "gpt2": _tiny("gpt2", dtype="float32"),
}


def expected_path(name: str) -> Path:
    return FOLDER / "logprobs" / f"{name}.json"


def weights_digest(model: TinyModel) -> str:
    return hashlib.sha256(b"".join(tensor.tobytes() for tensor in model.tensors().values())).hexdigest()


def write_tiny_model(name: str, folder: Path) -> Path:
    """Writes the model with the config.json that transformers saved for it."""
    model, expected = TINY_MODELS[name], read_json(expected_path(name))
    assert weights_digest(model) == expected["weights_sha256"], (
        "the weights changed: run golden.make_logprobs"
    )
    write_json(model.write(folder) / "config.json", expected["config"])
    return folder


def assert_close(actual: Any, expected: Any, tolerance: float = TOLERANCE_NATS) -> None:
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def check_scoring(client: Client, expected: Any, tolerance: float = TOLERANCE_NATS) -> None:
    reply = client.score(expected["ids"], logprobs={"prompt_from": 1})
    assert_close([token.logprobs.raw for token in reply.prompt_tokens], expected["logprobs"], tolerance)


def check_next_tokens(client: Client, expected: Any) -> None:
    rows = expected["next_tokens"]
    options = {"logprobs": {"top": TOP}, "sampling": {"temperature": 0}}
    replies = client.run_together(
        generate_request(expected["ids"][: row["after"]], 1, **options) for row in rows
    )
    for row, reply in zip(rows, replies, strict=True):
        logprobs = reply.only.tokens[0].logprobs
        assert list(logprobs.top.ids) == row["ids"]
        assert_close(logprobs.top.values, row["logprobs"])
        assert_close(logprobs.entropy, row["entropy"])


def check_greedy(client: Client, expected: Any) -> None:
    greedy = expected["greedy"]
    choice = client.generate(
        expected["ids"][: greedy["after"]],
        len(greedy["ids"]),
        sampling={"temperature": 0},
        stopping={"ignore_eos": True},
        logprobs={"mode": pb.LOGPROB_MODE_RAW_LOGITS},
    ).only
    assert choice.ids == greedy["ids"]
    assert_close([token.logprobs.raw for token in choice.tokens], greedy["logprobs"])
    assert_close([token.logprobs.value for token in choice.tokens], greedy["logits"])


def check_all(client: Client, expected: Any) -> None:
    check_scoring(client, expected)
    check_next_tokens(client, expected)
    check_greedy(client, expected)
