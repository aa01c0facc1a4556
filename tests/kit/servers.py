"""Starts the kit's server, and compares what it answers."""

from pathlib import Path
from typing import Any

from kit.host import PROGRAMS, Host
from kit.models import context_of
from kit.results import require
from support.client import generate_request
from support.reply import Token
from support.server import Server, serve_arguments


def serve(host: Host, model: Path, context: int, **flags: Any) -> Server:
    """Use it in a `with` statement. Unless told otherwise it neither speculates nor caches prefixes."""
    context = min(context, context_of(model))
    defaults: dict[str, Any] = {"device": host.device, "threads": None}
    defaults |= {"draft": "none", "no_prefix_cache": True}
    defaults |= {"max_context": context, "kv_cache_tokens": context + 4096}
    if host.size == "tiny":  # Which may be on the emulator, whose steps are slow.
        defaults |= {"max_sequences": 8, "max_batch_tokens": 256, "frozen_seconds": 600}
    arguments = serve_arguments(model, **(defaults | flags))
    host.results.log(f"$ lockstep {' '.join(arguments)}")
    return Server(PROGRAMS, host.server_logs, arguments)


def seeded_request(prompt: list[int], tokens: int, **fields: Any) -> Any:
    """Samples that many tokens, each with alternatives."""
    defaults = {"seed": 1, "stopping": {"ignore_eos": True}, "logprobs": {"top": 5}}
    return generate_request(prompt, tokens, **(defaults | fields))


def require_same(what: str, actual: list[Token], expected: list[Token]) -> None:
    require(len(actual) == len(expected), f"{what}: {len(actual)} tokens, not {len(expected)}")
    for got, wanted in zip(actual, expected, strict=True):
        require(got == wanted, f"{what}: {got}, not {wanted}")
