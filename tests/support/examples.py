"""Requests and settings that several test files use, and the checks that go with them."""

import contextlib
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import grpc
import numpy as np

from support.api import pb
from support.client import Client, generate_request
from support.reply import Reply
from support.tiny_tokenizer import PIECES, VOCABULARY, prompt_ids

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.95}
PENALISED = {
    "logit_bias": {7: 4.0, 300: -3.0},
    "repetition_penalty": 1.2,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.4,
    "temperature": 0.7,
    "min_p": 0.02,
}
# So few tokens that the output often comes to the last one of a word.
RESTRICTED: dict[str, Any] = {
    "allowed_token_ids": [PIECES.index(piece) for piece in (b"x", b"y", b"z", b"q", b" ", b"th")],
    "bad_words": ["q", "xx", "yz", "zyx", "thth"],
    "temperature": 2,
}
SAMPLINGS = {"greedy": GREEDY, "sampled": SAMPLED, "penalised": PENALISED, "restricted": RESTRICTED}
# Draws two ids about equally often, so that look-up in the output is right half of the time.
REPETITIVE = {"logit_bias": {50: 100.0, 51: 100.0}, "temperature": 5}

# No end-of-sequence token cuts the output short.
ENDLESS = {"ignore_eos": True}

LOGPROB_OPTIONS: list[dict[str, Any] | None] = [
    None,
    {},
    {"top": 20, "mode": pb.LOGPROB_MODE_PROCESSED_LOGPROBS},
    {"selected_ids": [5, 400, 5], "mode": pb.LOGPROB_MODE_RAW_LOGITS, "pieces": True},
    {"top": 2, "prompt_from": 0},
    {"row": True, "mode": pb.LOGPROB_MODE_PROCESSED_LOGITS},
]


def endless_request(prompt: Any, max_tokens: int | None, **fields: Any) -> Any:
    """A seeded request that ends by its length and reports three alternatives, unless told otherwise."""
    defaults = {"seed": 1, "stopping": ENDLESS, "logprobs": {"top": 3}}
    return generate_request(prompt, max_tokens, **(defaults | fields))


def mixed_requests() -> list[Any]:
    """Requests for a tiny model that differ in length, sampling and what they report."""
    lengths = (1, 15, 16, 17, 33, 140, 262)
    samplings = [*SAMPLINGS.values(), REPETITIVE]
    return [
        endless_request(
            prompt_ids(length, seed=length),
            24 + place,
            seed=place,
            sampling=samplings[place % len(samplings)],
            logprobs=LOGPROB_OPTIONS[(place + 1) % len(LOGPROB_OPTIONS)],
        )
        for place, length in enumerate(lengths)
    ]


def changed(request: Any, **fields: Any) -> Any:
    """A copy of the request with these top-level fields replaced."""
    present = {descriptor.name: value for descriptor, value in request.ListFields()}
    return type(request)(**(present | fields))


def predicting(request: Any, ids: list[int], wrong_at: int | None = None) -> Any:
    guess = [(id_ + 1) % VOCABULARY if place == wrong_at else id_ for place, id_ in enumerate(ids)]
    return changed(request, prediction={"token_ids": {"ids": guess}})


def draft_counts(replies: Iterable[Reply]) -> tuple[int, int]:
    """How many draft tokens were accepted, and how many rejected."""
    usages = [reply.usage for reply in replies]
    accepted = sum(usage.accepted_draft_tokens for usage in usages)
    return accepted, sum(usage.drafted_tokens for usage in usages) - accepted


def assert_accepted_and_rejected(replies: Iterable[Reply]) -> None:
    accepted, rejected = draft_counts(replies)
    assert accepted > 0, "no draft token was accepted"
    assert rejected > 0, "no draft token was rejected"


def assert_same_model(server: Client, expected: Client) -> None:
    request = endless_request(prompt_ids(40), 8, logprobs={"prompt_from": 0})
    assert server.run(request) == expected.run(request)
    assert server.get_model().fingerprint == expected.get_model().fingerprint


def bits(values: Iterable[float]) -> list[str]:
    return [struct.pack(">f", value).hex() for value in values]


def flipped(value: float) -> float:
    """With its last bit changed."""
    return float((np.float32(value).view(np.uint32) ^ np.uint32(1)).view(np.float32))


@contextlib.contextmanager
def refused(path: str, code: Any = grpc.StatusCode.INVALID_ARGUMENT) -> Iterator[None]:
    """Expects a call to fail with this status and a message that begins with the field's path."""
    import pytest  # The GPU kit uses the rest of this file without it.

    with pytest.raises(grpc.RpcError) as failure:
        yield
    assert failure.value.code() == code, failure.value.details()
    assert failure.value.details().startswith(f"{path}: "), failure.value.details()
