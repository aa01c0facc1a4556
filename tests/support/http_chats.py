"""Checks that a chat gives the same over HTTP, whole and streamed, as over gRPC."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from support.api import pb
from support.http_api import exchange, post
from support.reply import Reply, Token
from support.server import Server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def spelled_bits(values: Iterable[float]) -> bytes:
    return np.nan_to_num(np.array(list(values), dtype=np.float32), neginf=-9999).tobytes()


def refusal(server: Server, path: str, **body: Any) -> Any:
    status, reply = exchange(server, path, body)
    assert status == 400, reply
    assert reply["error"]["message"].startswith(f"{reply['error']['param']}: ")
    return reply["error"]


def joined(parts: list[Any]) -> Any:
    """Puts the pieces of one streamed choice together."""
    given = [part for part in parts if part is not None]
    if given and isinstance(given[0], dict):
        return {key: joined([part.get(key) for part in given]) for each in given for key in each}
    if given and isinstance(given[0], list):
        return [item for part in given for item in part]
    return "".join(given) if given and isinstance(given[0], str) else next(iter(given), None)


def whole_and_streamed(server: Server, path: str = CHAT, **body: Any) -> Any:
    """Returns the whole reply, once the stream has been found to add up to it."""
    whole = post(server, path, **body)
    *events, last = post(server, path, stream=True, stream_options={"include_usage": True}, **body)
    for choice in whole["choices"]:
        streamed = joined(
            [each for one in events for each in one["choices"] if each["index"] == choice["index"]]
        )
        if path == CHAT:
            streamed["message"] = streamed.pop("delta")
            calls = streamed["message"].get("tool_calls", [])
            assert [call.pop("index") for call in calls] == list(range(len(calls)))
        assert streamed == choice
    counts = [
        (usage["completion_tokens"], usage["completion_tokens_details"]["reasoning_tokens"])
        for usage in (whole["usage"], last["usage"])
    ]
    assert counts[0] == counts[1]
    return whole


def _tokens_by_list(tokens: list[Token]) -> dict[str, list[Token]]:
    lists: dict[str, list[Token]] = {"content": [], "reasoning_content": []}
    for place, token in enumerate(tokens):
        part = next(later.part for later in tokens[place:] if later.part != pb.TOKEN_PART_UNDECIDED)
        lists["reasoning_content" if part == pb.TOKEN_PART_REASONING else "content"].append(token)
    return lists


def _check_logprobs(entries: list[Any], tokens: list[Token], has_grammar: bool) -> None:
    for entry, token in zip(entries, tokens, strict=True):
        assert bytes(entry["bytes"]) == token.piece
        assert ("allowed_log_mass" in entry) == has_grammar
        top = [each["logprob"] for each in entry["top_logprobs"]]
        assert spelled_bits([entry["logprob"], entry.get("allowed_log_mass", 0), *top]) == spelled_bits(
            [token.logprobs.value, token.logprobs.allowed_log_mass, *token.logprobs.top.values]
        )


def check_equals_grpc(whole: Any, expected: Reply, has_grammar: bool) -> None:
    """Of a chat with logprobs and token ids, whose gRPC reply has pieces."""
    reasons = {pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_TOOL_CALLS: "tool_calls"}
    assert len(whole["choices"]) == len(expected.branches)
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] == expected.usage.reasoning_tokens
    for choice in whole["choices"]:
        branch, message = expected.branches[choice["index"]], choice["message"]
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments_json},
            }
            for call in branch.tool_calls
        ]
        assert choice["token_ids"] == branch.ids
        assert choice["finish_reason"] == reasons.get(branch.finish_reason, "stop")
        assert message["content"] == (None if calls and not branch.text else branch.text)
        assert message.get("reasoning_content") == (branch.reasoning or None)
        assert message.get("tool_calls") == (calls or None)
        for name, tokens in _tokens_by_list(branch.tokens).items():
            _check_logprobs(choice["logprobs"].get(name) or [], tokens, has_grammar)
