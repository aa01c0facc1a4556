"""What transformers gave for the models of tests/families, and the check of a server against it."""

import functools
from pathlib import Path
from typing import Any

import families
from golden import cases
from support.client import Client
from support.files import read_json
from support.tiny_tokenizer import prompt_ids

MODEL_TOKENS = 130


def expected_path(family: str) -> Path:
    return cases.FOLDER / "variants" / f"{family}.json"


def input_ids(name: str) -> list[int]:
    return prompt_ids(families.model(name).compared_tokens if "/" in name else MODEL_TOKENS)


@functools.cache
def expected(name: str) -> dict[str, Any]:
    """Takes "mixtral" or "mixtral/window". Gives "ids", and the "logprobs" of all but the first.

    A family's MODEL also has "next_tokens", "greedy" and, if it routes, "routed_experts": for each layer that
    has experts, by its number as a string, each token's experts, the best first.
    """
    family = name.partition("/")[0]
    stored = read_json(expected_path(family)).get(name, {})
    assert stored.get("digest") == digest(name), f"{name} changed: run golden.make_families {family}"
    return {"ids": input_ids(name), **stored}


def digest(name: str) -> str:
    return cases.weights_digest(families.model(name))[:12]


def check(client: Client, name: str) -> None:
    (cases.check_scoring if "/" in name else cases.check_all)(client, expected(name))
