"""For the tests of lockstep_client: its two clients behind one face, and its results beside the schema's."""

import asyncio
from collections.abc import Iterator
from typing import Any

import numpy as np

import lockstep_client
from support.examples import bits
from support.reply import Token


class Awaiting:
    """Makes an AsyncClient block. Each call gets a new loop, which the client must not mind."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._client = lockstep_client.AsyncClient(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: asyncio.run(getattr(self._client, name)(*args, **kwargs))

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[lockstep_client.Completion]:
        async def take() -> lockstep_client.Completion | None:
            return await anext(parts, None)

        with asyncio.Runner() as runner:  # Its end closes the generator.
            parts = self._client.stream(*args, **kwargs)
            while part := runner.run(take()):
                yield part


CLIENTS = {"sync": lockstep_client.Client, "async": Awaiting}

_FLOATS = {
    "raw_logprobs": "raw",
    "processed_logprobs": "processed",
    "values": "value",
    "entropies": "entropy",
    "kept_log_mass": "kept_log_mass",
    "allowed_log_mass": "allowed_log_mass",
}


def assert_same_tokens(result: lockstep_client.Tokens, expected: list[Token]) -> None:
    """`expected` has come through stubs that protoc generated, and has logprobs throughout."""
    reports = [token.logprobs for token in expected]
    assert result.token_ids.tolist() == [token.id for token in expected]
    assert result.pieces == [token.piece for token in expected]
    assert result.positions.tolist() == [token.position for token in expected]
    assert result.ranks.tolist() == [report.rank for report in reports]
    assert result.kept.tolist() == [report.kept for report in reports]
    for name, source in _FLOATS.items():
        assert getattr(result, name).dtype == np.float32
        assert bits(getattr(result, name)) == bits(getattr(report, source) for report in reports)
    assert result.top_ids.tolist() == [list(report.top.ids) for report in reports]
    assert [bits(row) for row in result.top_values] == [bits(report.top.values) for report in reports]
    assert [bits(row) for row in result.selected_values] == [bits(each.selected.values) for each in reports]
    assert [row.tobytes() for row in result.rows] == [report.row for report in reports]
    assert result.routed_experts.tobytes() == b"".join(token.routed_experts for token in expected)
