"""Turns the schema's messages into results. A float32 passes through Python's float unchanged."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._results import Adapter, Completion, Experts, Limits, ModelInfo, Score, Tokens, ToolCall, Usage
from ._schema import enum_number, enum_words, pb

Record = TypeVar("Record")

_FINISH_REASONS: dict[int, Any] = enum_words("FinishReason")
_REASONING, _UNDECIDED = (enum_number("TokenPart", word) for word in ("reasoning", "undecided"))
_FLOATS = {
    "raw_logprobs": "raw",
    "processed_logprobs": "processed",
    "values": "value",
    "entropies": "entropy",
    "kept_log_mass": "kept_log_mass",
    "allowed_log_mass": "allowed_log_mass",
}
_UNREPORTED = pb.Logprobs(**dict.fromkeys(_FLOATS.values(), np.nan))


def record(kind: type[Record], message: Any, **given: Any) -> Record:
    """A dataclass from the message's fields of the same names."""
    described: Any = kind
    return kind(**{each.name: getattr(message, each.name) for each in fields(described)} | given)


def model_info(message: Any) -> ModelInfo:
    unset = [name for name in ("bos_token_id", "experts", "rounded_values") if not message.HasField(name)]
    parts = {
        "eos_token_ids": list(message.eos_token_ids),
        "labels": list(message.labels),
        "limits": record(Limits, message.limits),
        "experts": record(Experts, message.experts, layers=list(message.experts.layers)),
        "adapters": [record(Adapter, adapter) for adapter in message.adapters],
    }
    return record(ModelInfo, message, **parts | dict.fromkeys(unset))


def total_usage(usages: Sequence[Any]) -> Usage:
    return Usage(**{each.name: sum(getattr(usage, each.name) for usage in usages) for each in fields(Usage)})


def _table(rows: Sequence[Any], dtype: Any, fill: float) -> NDArray[Any]:
    table = np.full((len(rows), max(map(len, rows), default=0)), fill, dtype)
    if table.size:
        for out, row in zip(table, rows, strict=True):
            out[: len(row)] = row[:]
    return table


def _arrays(tokens: Sequence[Any], experts: Experts | None) -> dict[str, Any]:
    reports = [token.logprobs if token.HasField("logprobs") else _UNREPORTED for token in tokens]
    tops, selections = [each.top for each in reports], [each.selected for each in reports]
    rows = [each.row for each in reports]
    routing = np.frombuffer(bytearray().join(token.routed_experts for token in tokens), "<u2")
    return {
        "token_ids": np.array([token.id for token in tokens], np.int64),
        "pieces": [token.piece for token in tokens],
        "positions": np.array([token.position for token in tokens], np.int64),
        **{
            name: np.array([getattr(each, source) for each in reports], np.float32)
            for name, source in _FLOATS.items()
        },
        "kept": np.array([each.kept for each in reports], np.int64),
        "ranks": np.array([each.rank for each in reports], np.int64),
        "top_ids": _table([top.ids for top in tops], np.int64, -1),
        "top_values": _table([top.values for top in tops], np.float32, np.nan),
        "top_pieces": _pieces(tops),
        "selected_values": _table([each.values for each in selections], np.float32, np.nan),
        "selected_pieces": _pieces(selections),
        "rows": _table([np.frombuffer(row, "<f4") if row else () for row in rows], np.float32, np.nan),
        "routed_experts": routing.reshape((-1, len(experts.layers), experts.top_k) if experts else (0, 0, 0)),
    }


def _pieces(candidates: Sequence[Any]) -> list[list[bytes]]:
    return [each.pieces[:] for each in candidates] if any(each.pieces for each in candidates) else []


def _tokens_of(messages: Iterable[Any]) -> list[Any]:
    return [token for message in messages for token in message.tokens]


def _is_reasoning(tokens: Sequence[Any]) -> NDArray[np.bool_]:
    parts = [token.part for token in tokens]
    for place in reversed(range(len(parts) - 1)):
        if parts[place] == _UNDECIDED:
            parts[place] = parts[place + 1]
    return np.array([part == _REASONING for part in parts], bool)


def prompt_tokens(tokens: Sequence[Any], experts: Experts | None) -> Tokens:
    return Tokens(**_arrays(tokens, experts))


def completion(messages: Sequence[Any], experts: Experts | None, **known: Any) -> Completion:
    tokens = _tokens_of(messages)
    calls = [call for message in messages for call in message.tool_calls]
    return Completion(
        **_arrays(tokens, experts),
        text="".join(message.text for message in messages),
        finish_reason=_FINISH_REASONS.get(messages[-1].finish_reason),
        index=messages[0].index,
        reasoning="".join(message.reasoning for message in messages),
        tool_calls=[ToolCall(call.id, call.name, call.arguments_json) for call in calls],
        is_reasoning=_is_reasoning(tokens),
        **known,
    )


def score(messages: Sequence[Any], experts: Experts | None, **known: Any) -> Score:
    total = messages[-1].total if messages else pb.ScoreTotal(greedy=True)
    return Score(
        **_arrays(_tokens_of(messages), experts), logprob=total.logprob, is_greedy=total.greedy, **known
    )
