"""Turns texts, ids and chats into the schema's messages."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol

from ._errors import checking
from ._schema import pb


class Array(Protocol):
    """A NumPy array or a torch tensor."""

    def tolist(self) -> Any: ...


Ids = Sequence[int] | Array
Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Chat:
    """A chat's later turn. The ids of its earlier turns are used as given, not rendered and tokenized again.

    `prefix_token_ids` are the prompt's and the output's ids of the turn that gave the last assistant message.
    """

    messages: Messages
    prefix_token_ids: Ids


Prompt = str | Ids | Messages | Chat
Prompts = Prompt | Iterable[Prompt]
Continuation = str | Ids


def plain(value: Any) -> Any:
    """Arrays and their scalars as Python's own, which every version of protobuf takes."""
    return value.tolist() if hasattr(value, "tolist") else value


def id_list(ids: Any) -> list[int]:
    if isinstance(ids, str | bytes | Mapping):
        raise TypeError(f"expected token ids, not {type(ids).__name__}")
    return list(plain(ids))


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)


def listed(inputs: Any) -> list[Any]:
    """Tells one text, list of ids or chat from many."""
    if isinstance(inputs, str | bytes | Mapping | Chat):
        return [inputs]
    items = list(plain(inputs))
    is_message = items and isinstance(items[0], Mapping) and "role" in items[0]
    return [items] if is_message or (items and isinstance(items[0], Integral)) else items


def continuation_message(value: Continuation) -> Any:
    if isinstance(value, str):
        return pb.Continuation(text=value)
    return pb.Continuation(token_ids=pb.TokenIds(ids=id_list(value)))


def prompt_message(value: Any) -> Any:
    if isinstance(value, str):
        return pb.Prompt(text=value)
    if isinstance(value, Chat):
        return _chat(value.messages, id_list(value.prefix_token_ids))
    if isinstance(value, bytes | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"expected text, token ids or a list of messages, not {type(value).__name__}")
    items = list(plain(value))
    if items and isinstance(items[0], Mapping):
        return _chat(items, [])
    return pb.Prompt(token_ids=pb.TokenIds(ids=items))


def prompt_messages(prompts: Prompts) -> list[Any]:
    with checking("prompts"):
        items = listed(prompts)
    messages = []
    for index, prompt in enumerate(items):
        with checking(f"prompts[{index}]"):
            messages.append(prompt_message(prompt))
    return messages


def _chat(messages: Messages, prefix_token_ids: list[int]) -> Any:
    return pb.Prompt(chat=pb.Chat(messages=map(_chat_message, messages), prefix_token_ids=prefix_token_ids))


def _chat_message(message: Mapping[str, Any]) -> Any:
    # A data set's table gives every message the members of any, as None.
    members = {name: value for name, value in message.items() if value is not None}
    known = pb.ChatMessage(
        role=members.pop("role"),
        content=_content(members.pop("content", "")),
        tool_calls=map(_tool_call, members.pop("tool_calls", ())),
        reasoning_content=members.pop("reasoning_content", ""),
        tool_call_id=members.pop("tool_call_id", ""),
    )
    if members:
        known.members_json = as_json(members)
    return known


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part["type"] != "text":
            raise ValueError(f"content of type {part['type']!r} is not supported")
    return "\n".join(part["text"] for part in content)


def _tool_call(call: Mapping[str, Any]) -> Any:
    function = call.get("function", call)
    arguments = as_json(function.get("arguments") or {})
    return pb.ToolCall(id=call.get("id"), name=function["name"], arguments_json=arguments)
