"""What the tests of recurrent states share."""

import itertools
from collections.abc import Iterable
from typing import Any

from support.examples import changed
from support.faults import steps_held
from support.observing import metrics, wait_for_metric
from support.reply import Reply, gather
from support.server import Server, wait_until
from support.tiny_hybrid import Hybrid

BLOCK = 16
MODEL = Hybrid("qwen3_5_text")
# Its state takes a little over half a MiB, so that --state-memory-mib can ask for just one.
LARGE_STATES = MODEL.sized(key_size=128, value_size=128)

COLD = {"draft": "none", "no_prefix_cache": True}
DRAFT_TOKENS = 4
# Only a request's prediction drafts, and always so many tokens.
SCRIPTED = {"draft": "none", "draft_tokens": DRAFT_TOKENS}

_salts = itertools.count()


def fresh_salt() -> str:
    """Gives a shared server the cache of a new one."""
    return f"salt {next(_salts)}"


def boundary(positions: int) -> int:
    return positions // BLOCK * BLOCK


def hit_of(server: Server, cold: Server, request: Any, salt: str = "") -> int:
    """How many tokens came from the cache, once the reply has been found to be the cold one."""
    reply = server.run(changed(request, cache_salt=salt))
    assert reply == cold.run(request)
    return int(reply.usage.cached_prompt_tokens)


def state_count(server: Server) -> int:
    return int(metrics(server.http_url)["states"])


def wait_until_released(server: Server) -> None:
    wait_for_metric(server, "used_states", 0)
    wait_for_metric(server, "kv_used_blocks", 0)


def steps(server: Server) -> int:
    return int(metrics(server.http_url)["steps_total"])


def run_at_once(server: Server, requests: Iterable[Any]) -> list[Reply]:
    """No step ends before all have come. The replies must be small."""
    wait_for_metric(server, "open_requests", 0)
    with steps_held(server):
        streams = [server.start(request) for request in requests]
        wait_until(lambda: metrics(server.http_url)["open_requests"] == len(streams), "all requests to come")
    return [gather(stream) for stream in streams]
