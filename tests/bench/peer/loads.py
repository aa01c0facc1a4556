"""The loads that both servers get, as flags of `lockstep bench`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bench.harness import Figures, Limits
from bench.model_cost import ModelCost
from bench.peer.weights import best_16_bit_numbers

STREAMS = 16


def after_first_token(figures: Figures) -> float:
    return float(1000 / figures["time_per_output_token_ms"]["median"])


def until_first_token(figures: Figures) -> float:
    tokens = figures["prompt_tokens"] / figures["requests"]
    return float(1000 * tokens / figures["time_to_first_token_ms"]["median"])


def all_output(figures: Figures) -> float:
    return float(figures["output_tokens_per_second"])


def decode_limit(cost: ModelCost, limits: Limits, streams: int = 1) -> float:
    by_memory = streams * limits.read_bytes_per_second / cost.decode_bytes
    return min(by_memory, limits.flops_per_second / cost.prefill_flops(1))


@dataclass(frozen=True)
class Load:
    title: str
    target: float | None  # Lockstep's rate over the peer's, for a model without experts.
    flags: dict[str, float]
    rate: Callable[[Figures], float]  # This and the next are in tokens a second.
    limit: Callable[[ModelCost, Limits], float] | None
    serve_flags: dict[str, Any] = field(default_factory=dict)
    peer_numbers: str = field(default_factory=best_16_bit_numbers)
    chats: bool = False  # Real questions take the place of random ids.


def prefill(tokens: int, target: float, **serve_flags: Any) -> Load:
    return Load(
        f"Prompt of {tokens:,} tokens",
        target,
        {"prompt_tokens": tokens, "output_tokens": 1, "requests": 1},
        until_first_token,
        lambda cost, limits: tokens * limits.flops_per_second / cost.prefill_flops(tokens),
        serve_flags,
    )


LOADS = {
    "stream": Load(
        "One stream, no speculation",
        1.5,
        {"prompt_tokens": 16, "output_tokens": 64, "requests": 1},
        after_first_token,
        decode_limit,
    ),
    "prompt": prefill(512, 1.4),
    "batch": Load(
        f"{STREAMS} streams, top-20 logprobs",
        1.9,
        {
            "prompt_tokens": 4,
            "output_tokens": 48,
            "requests": STREAMS,
            "streams": STREAMS,
            "top_logprobs": 20,
        },
        all_output,
        lambda cost, limits: decode_limit(cost, limits, STREAMS),
    ),
    "chat": Load(
        "Chat with speculation; peer at 8 bits",
        1.1,
        {"output_tokens": 96, "temperature": 0.7},
        after_first_token,
        None,
        {"draft": None},
        peer_numbers="Q8_0",
        chats=True,
    ),
    "long-prompt": prefill(4096, 1, kv_cache_type="f16"),
}
