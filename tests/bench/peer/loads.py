"""The loads that every server gets, as flags of `lockstep bench`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bench import turns
from bench.harness import Figures

STREAMS, FEW_STREAMS = 16, 8


def after_first_token(figures: Figures) -> float:
    return float(1000 / figures["time_per_output_token_ms"]["median"])


def until_first_token(figures: Figures) -> float:
    tokens = figures["prompt_tokens"] / figures["requests"]
    return float(1000 * tokens / figures["time_to_first_token_ms"]["median"])


def all_output(figures: Figures) -> float:
    return float(figures["output_tokens_per_second"])


@dataclass(frozen=True)
class Load:
    title: str
    flags: dict[str, float]
    rate: Callable[[Figures], float]  # In tokens a second.
    serve_flags: dict[str, Any] = field(default_factory=dict)
    chats: bool = False  # Real questions take the place of random ids.
    second_turn: bool = False  # Sent by the comparison itself, with the servers' caches on.

    @property
    def streams(self) -> int:
        return int(self.flags.get("streams", 1))

    @property
    def tokens(self) -> int:
        return int(self.flags.get("prompt_tokens", 0) + self.flags["output_tokens"])


def prefill(tokens: int, requests: int) -> Load:
    flags: dict[str, float] = {"prompt_tokens": tokens, "output_tokens": 1, "requests": requests}
    return Load(f"{tokens:,}-token prompt", flags, until_first_token)


LOADS = {
    "stream": Load(
        "One stream", {"prompt_tokens": 16, "output_tokens": 64, "requests": 1}, after_first_token
    ),
    "prompt": prefill(512, 3),
    "batch": Load(
        f"{STREAMS} streams, top-20",
        {
            "prompt_tokens": 4,
            "output_tokens": 48,
            "requests": STREAMS,
            "streams": STREAMS,
            "top_logprobs": 20,
        },
        all_output,
    ),
    "small-batch": Load(
        f"{FEW_STREAMS} streams",
        {"prompt_tokens": 4, "output_tokens": 48, "requests": FEW_STREAMS, "streams": FEW_STREAMS},
        all_output,
    ),
    "long-prompt": prefill(4096, 1),
    "turn": Load(
        "Second turn's new tokens",
        {"prompt_tokens": turns.FIRST_TOKENS, "output_tokens": 1},
        until_first_token,
        {"no_prefix_cache": False},
        second_turn=True,
    ),
    "chat": Load(
        "Chat with speculation",
        {"output_tokens": 96, "temperature": 0.7},
        after_first_token,
        {"draft": None},
        chats=True,
    ),
}
USUAL_LOADS = ["stream", "prompt", "batch", "long-prompt"]
