"""Compares the experts that two passes picked."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from support.client import Client
from support.reply import routing


class Routing(NamedTuple):
    expert_count: int
    experts: NDArray[np.int64]  # [positions, layers with experts, top_k]


def score_with_routing(client: Client, ids: list[int]) -> tuple[list[float], Routing | None]:
    """The logprobs of all ids but the first, and if the model has experts, those of all but the last."""
    shape = client.get_model().experts
    reply = client.score(ids, logprobs={"prompt_from": 1}, return_routed_experts=shape.count > 0)
    logprobs = [token.logprobs.raw for token in reply.prompt_tokens]
    if not shape.count:
        return logprobs, None
    return logprobs, Routing(shape.count, routing(reply.prompt_tokens, shape).astype(np.int64))


def routing_of(expected: dict[str, Any]) -> NDArray[np.int64]:
    """Takes a family's expected values, and gives their experts as score_with_routing would."""
    return np.stack(list(expected["routed_experts"].values()), axis=1)[:-1]


def count_flips(one: ArrayLike, other: ArrayLike) -> int:
    """How many choices, one for each position and layer, are of another set of experts."""
    return int((np.sort(one) != np.sort(other)).any(axis=-1).sum())


def most_flips(yardstick: int) -> float:
    """Flips are rare, so a count as good as `yardstick` may pass it by three standard deviations."""
    return yardstick + 3 * math.sqrt(yardstick + 1)
