"""Starts the kit's server, and compares what it answers."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kit.host import PROGRAMS, Host
from kit.models import context_of
from kit.results import Failed, Result, require
from support.examples import endless_request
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


TOP_FIVE = {"top": 5}
seeded_request = functools.partial(endless_request, logprobs=TOP_FIVE)


def require_same(what: str, actual: list[Token], expected: list[Token]) -> None:
    require(len(actual) == len(expected), f"{what}: {len(actual)} tokens, not {len(expected)}")
    for got, wanted in zip(actual, expected, strict=True):
        require(got == wanted, f"{what}: {got}, not {wanted}")


def verify_rows(host: Host, server: Server, requests: int, tokens: int) -> Iterator[Result]:
    flags = [f"--server={server.grpc_address}", f"--requests={requests}", f"--tokens={tokens}"]
    return host.records("lockstep", "verify", "--json", "--seed=1", *flags)


def judge(rows: Iterator[Result]) -> dict[str, Any]:
    """An untested run is one in which the server did not batch, cache or draft."""
    numbers, untested = 0, []
    for row in rows:
        if row["bits"] == "different":
            raise Failed(f"{row['run']}: {row['difference']}")
        require(row["masked_tokens"], f"{row['run']}: no constraint was applied")
        numbers += row["numbers"]
        untested += [row["run"]] if row["bits"] == "untested" else []
    require(numbers, "nothing was compared")
    return {"numbers": numbers} | ({"untested": " ".join(untested)} if untested else {})
