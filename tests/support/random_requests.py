"""Requests for a tiny model that use every field at random."""

import json
from random import Random
from typing import Any

from support.api import MODES
from support.client import generate_request
from support.tiny_tokenizer import EOS_ID, PIECES, VOCABULARY, prompt_ids

LONGEST_PROMPT = 100
LONGEST_OUTPUT = 40

_RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "seasons": {"type": "array", "items": {"enum": ["summer", "autumn"]}, "maxItems": 3},
        "count": {"type": "integer"},
    },
    "required": ["name", "seasons", "count"],
    "additionalProperties": False,
}
CONSTRAINTS: list[dict[str, Any]] = [
    {"json_schema": json.dumps(_RECORD)},
    {"json_schema": json.dumps(_RECORD), "fixed_whitespace": True},
    {"json_object": True},
    {"regex": "([a-z]{2,9} ){3,8}[0-9]+"},
    {"choice": {"texts": ["the stone", "the storm is near", "th", "é😀"]}},
    {"grammar": 'root ::= "(" (root | [a-m]+) ("," root)* ")"'},
]


def some_of(draw: Random, **fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if draw.random() < 0.4}


def without(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def some_ids(draw: Random, most: int) -> list[int]:
    return draw.sample(range(VOCABULARY), draw.randint(1, most))


def random_sampling(draw: Random, max_tokens: int) -> dict[str, Any]:
    return some_of(
        draw,
        logit_bias={id_: draw.uniform(-10, 10) for id_ in [EOS_ID, *some_ids(draw, 9)]},
        repetition_penalty=draw.uniform(0.5, 2),
        presence_penalty=draw.uniform(-2, 2),
        frequency_penalty=draw.uniform(-2, 2),
        min_tokens=draw.randint(0, max_tokens),
        allowed_token_ids=draw.sample(range(VOCABULARY), draw.choice([50, 300])),
        bad_words=["".join(draw.choices("etaoin", k=draw.randint(1, 4))) for _ in range(10)],
        temperature=draw.choice([0, 0.3, draw.uniform(0, 2)]),
        top_k=draw.choice([1, 2, 40, 1000]),
        top_p=draw.uniform(0.1, 1),
        min_p=draw.uniform(0, 0.3),
    )


def random_request(draw: Random, has_experts: bool = False) -> Any:
    # Few seeds, so that prompts share their beginnings.
    prompt = prompt_ids(draw.randint(1, LONGEST_PROMPT), seed=draw.randrange(3))
    max_tokens = draw.randint(1, LONGEST_OUTPUT)
    stopping = some_of(
        draw,
        strings=["".join(draw.choices("etaoin ", k=draw.randint(1, 3))) for _ in range(3)],
        token_ids=some_ids(draw, 20),
        ignore_eos=True,
        include_match=True,
    )
    logprobs = {"mode": draw.choice(MODES)} | some_of(
        draw,
        top=draw.choice([1, 5, 20, VOCABULARY]),
        selected_ids=some_ids(draw, 5),
        row=True,
        prompt_from=draw.randint(0, len(prompt)),
        pieces=True,
    )
    options = some_of(draw, n=draw.randint(2, 4), first_index=draw.randrange(2**31), cache_salt="salt")
    if draw.random() < 0.15 and "row" not in logprobs:
        options["best_of"] = 5
    if draw.random() < 0.85:
        options["logprobs"] = logprobs
    if has_experts and draw.random() < 0.7:
        start = draw.choice([0, draw.randint(0, len(prompt)), len(prompt) - 1, len(prompt)])
        options |= {"return_routed_experts": True, "routed_experts_prompt_start": start}
    sampling = random_sampling(draw, max_tokens)
    seed = draw.getrandbits(64)
    if draw.random() < 0.3:
        options |= {"constraint": draw.choice(CONSTRAINTS), "parse_output": False}
        sampling = without(sampling, "min_tokens", "allowed_token_ids", "bad_words")
        # An ending id cannot spell text, and the grammar may need any single byte.
        pairs = [id_ for id_ in stopping.get("token_ids", []) if len(PIECES[id_]) > 1]
        stopping = without(stopping, "ignore_eos") | {"token_ids": pairs}
    return generate_request(prompt, max_tokens, seed=seed, sampling=sampling, stopping=stopping, **options)
