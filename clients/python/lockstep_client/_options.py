"""The keyword arguments of calls, and the field of the schema that each one sets."""

import difflib
import hashlib
import operator
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from ._errors import InvalidRequest, checking
from ._prompts import Continuation, Ids, as_json, continuation_message, id_list, plain
from ._schema import enum_number, pb

SEED_BITS = 53  # As the server picks them, so that JSON carries them exactly.
GREEDY_BELOW = 1e-5  # The server takes a lower temperature for 0.


class TokenizeOptions(TypedDict, total=False):
    """What shapes a prompt's ids. Here and below, None is the same as leaving an option out."""

    model: str | None
    parse_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    time_unix_seconds: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    allowed_tools: Sequence[str] | None


class ClassifyOptions(TokenizeOptions, total=False):
    fingerprint: str | None
    cache_salt: str | None
    priority: int | None


class ScoreOptions(ClassifyOptions, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    min_tokens: int | None
    allowed_token_ids: Ids | None
    bad_words: Sequence[str] | None

    max_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Ids | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None

    logprobs_mode: Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"] | None
    top_logprobs: int | None
    logprob_token_ids: Ids | None
    return_rows: bool | None
    return_pieces: bool | None
    prompt_logprobs_from: int | None
    return_routed_experts: bool | None
    routed_experts_prompt_start: int | None

    json_object: bool | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    fixed_whitespace: bool | None


class StreamOptions(ScoreOptions, total=False):
    n: int | None
    first_index: int | None
    max_draft_tokens: int | None
    prediction: Continuation | None
    parse_output: bool | None


class GenerateOptions(StreamOptions, total=False):
    best_of: int | None


def _within(message: str, *names: str) -> dict[str, str]:
    return {name: f"{message}.{name}" for name in names}


_CONSTRAINTS = ("json_object", "json_schema", "regex", "choice", "grammar")

# Any other option is a field of the request itself.
PATHS = {
    **_within("prompt", "parse_special_tokens", "truncate_prompt_tokens", "truncation_side"),
    **_within("prompt.chat", "continue_final_message", "reasoning_effort", "time_unix_seconds"),
    "chat_template_kwargs": "prompt.chat.template_arguments_json",
    "tools": "tools.functions",
    "tool_choice": "tools",
    "parallel_tool_calls": "tools.parallel_calls",
    "allowed_tools": "tools.allowed_names",
    **_within("sampling", *pb.Sampling.DESCRIPTOR.fields_by_name),
    **_within("stopping", "max_tokens", "ignore_eos", "skip_special_tokens"),
    "stop": "stopping.strings",
    "stop_token_ids": "stopping.token_ids",
    "include_stop_str_in_output": "stopping.include_match",
    "logprobs_mode": "logprobs.mode",
    "top_logprobs": "logprobs.top",
    "logprob_token_ids": "logprobs.selected_ids",
    "return_rows": "logprobs.row",
    "return_pieces": "logprobs.pieces",
    "prompt_logprobs_from": "logprobs.prompt_from",
    **_within("constraint", *_CONSTRAINTS, "fixed_whitespace"),
}


def _texts(texts: str | Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _tool(tool: Mapping[str, Any]) -> Any:
    if not isinstance(tool, Mapping):
        raise TypeError(f"expected a function's definition as a dict, not {type(tool).__name__}")
    whole = tool if "function" in tool else {"type": "function", "function": tool}
    return pb.Tool(definition_json=as_json(whole))


def _tool_choice(choice: str | Mapping[str, Any]) -> Any:
    if isinstance(choice, str):
        return pb.Tools(choice=enum_number("ToolChoice", choice))
    return pb.Tools(required_name=choice.get("function", choice)["name"])


def _allowed_ids(ids: Ids) -> list[int]:
    if not (allowed := id_list(ids)):
        raise ValueError("allows no token")  # The schema could not tell this from no restriction.
    return allowed


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "continue_final_message": lambda wanted: wanted or None,
    "chat_template_kwargs": lambda variables: as_json(variables) if variables else None,
    "tools": lambda tools: [_tool(tool) for tool in tools] or None,
    "tool_choice": _tool_choice,
    "allowed_tools": _texts,
    "top_k": lambda count: 0 if count == -1 else count,
    "logit_bias": lambda biases: {int(id_): float(bias) for id_, bias in biases.items()},
    "allowed_token_ids": _allowed_ids,
    "bad_words": _texts,
    "stop": _texts,
    "logprobs_mode": lambda mode: enum_number("LogprobMode", mode),
    "json_object": lambda wanted: wanted or None,
    "json_schema": as_json,
    "choice": lambda texts: pb.Texts(texts=_texts(texts)),
    "fixed_whitespace": lambda wanted: wanted or None,
    "prediction": continuation_message,
}


def _with_option(kind: Any, name: str, value: Any) -> Any:
    value = _CONVERSIONS.get(name, lambda same: same)(plain(value))
    if value is None:
        return kind()
    for field in reversed(PATHS.get(name, name).split(".")):
        value = {field: value}
    return kind(**value)


class Template:
    """What the requests of one call have in common."""

    def __init__(self, kind: Any, accepted: Any, options: Mapping[str, Any]) -> None:
        if unknown := [name for name in options if name not in accepted.__annotations__]:
            near = difflib.get_close_matches(unknown[0], accepted.__annotations__)
            advice = f"; did you mean {' or '.join(near)}?" if near else ""
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}{advice}")
        self.shared = kind()
        constraints, self._chat_options = [], []
        for name, value in options.items():
            if value is None:
                continue
            with checking(name):
                self.shared.MergeFrom(part := _with_option(kind, name, value))
            if name in _CONSTRAINTS and part.HasField("constraint"):
                constraints.append(name)
            if part.prompt.HasField("chat") and name != "time_unix_seconds":
                self._chat_options.append(name)
        if len(constraints) > 1:
            raise InvalidRequest(f"{constraints[1]}: not with {constraints[0]}")

        # One time for all chats, which a request that is sent again has too.
        if not self.shared.prompt.chat.HasField("time_unix_seconds"):
            self.shared.prompt.chat.time_unix_seconds = int(time.time())
        self.time_unix_seconds: int = self.shared.prompt.chat.time_unix_seconds

    def request(self, prompt: Any, **fields: Any) -> Any:
        if self._chat_options and not prompt.HasField("chat"):
            raise InvalidRequest(f"{self._chat_options[0]}: needs a list of messages as the prompt")
        request = type(self.shared)(**fields)
        request.MergeFrom(self.shared)
        request.prompt.MergeFrom(prompt)
        return request


def seeds_of(seed: int | Ids | None, count: int) -> list[int]:
    """One for each prompt. Equal seeds share their noise, as would neighbouring calls with `seed + index`."""
    with checking("seed"):
        given: Any = secrets.randbits(SEED_BITS) if seed is None else plain(seed)
        seeds = [operator.index(each) for each in (given if isinstance(given, Iterable) else [given])]
        if not all(0 <= each < 2**64 for each in seeds):
            raise ValueError("must be from 0 to 2**64 - 1")
        if isinstance(given, int):
            return [_derived_seed(given, index) if index else given for index in range(count)]
        if len(seeds) != count:
            raise ValueError(f"{len(seeds)} seeds for {count} prompts")
        return seeds


def _derived_seed(seed: int, index: int) -> int:
    digest = hashlib.sha256(f"{seed} {index}".encode()).digest()
    return int.from_bytes(digest[:8], "big") >> (64 - SEED_BITS)
