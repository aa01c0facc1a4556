"""A client of /v1/responses that checks every reply against the openai package's types, and a model whose
turn is known."""

import contextlib
import functools
import http
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from support.files import strict_json
from support.format_models import chat_template, write_marked_tokenizer
from support.http_api import connect, post
from support.scripted_model import write_scripted_model
from support.server import Server
from support.tiny_tokenizer import EOS_ID, PIECES, VOCABULARY

RESPONSES = "/v1/responses"


def write_speaker(folder: Path, script: Sequence[str | bytes]) -> Path:
    """A model of the Hermes format that answers every chat with these tokens, and then ends. A string becomes
    a token of its own, and bytes must be one already."""
    phrases = [piece for piece in script if isinstance(piece, str)]
    ids = [
        VOCABULARY + phrases.index(each) if isinstance(each, str) else PIECES.index(each) for each in script
    ]
    write_scripted_model(folder, [PIECES.index(b"\n"), *ids, EOS_ID], VOCABULARY + len(phrases))
    return write_marked_tokenizer(folder, chat_template("hermes"), [], phrases)


def respond(server: Server, **body: Any) -> Any:
    response = post(server, RESPONSES, **body)
    Response.model_validate(response, strict=True)
    return response


@functools.cache
def _event_type() -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(ResponseStreamEvent)


def read_events(text: bytes) -> list[Any]:
    *blocks, rest = text.split(b"\n\n")
    assert rest == b""
    events = []
    for number, block in enumerate(blocks):
        name, data = block.split(b"\n")
        event = strict_json(data.removeprefix(b"data: "))
        assert (name.decode(), event["sequence_number"]) == (f"event: {event['type']}", number)
        events.append(event)
    return events


def stream(server: Server, **body: Any) -> list[Any]:
    with contextlib.closing(connect(server)) as connection:
        connection.request("POST", RESPONSES, json.dumps(body | {"stream": True}))
        reply = connection.getresponse()
        text = reply.read()
    assert (reply.status, reply.getheader("Content-Type")) == (http.HTTPStatus.OK, "text/event-stream"), text
    events = read_events(text)
    for event in events:
        _event_type().validate_python(event, strict=True)
    return events


def payload(item: Any) -> Any:
    """What holds an item's logprobs and token ids."""
    if item["type"] == "function_call":
        return item
    (part,) = item["content"]
    return part


def gathered(response: Any, member: str) -> list[Any]:
    return [entry for item in response["output"] for entry in payload(item)[member]]


_TEXT_EVENTS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
}


def _check_item_events(events: list[Any], item: Any) -> None:
    added, *inner, done = events
    assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
    assert (added["item"]["id"], added["item"]["status"]) == (item["id"], "in_progress")
    assert added["item"].get("call_id") == item.get("call_id")
    assert done["item"] == item
    assert {event["item_id"] for event in inner} == {item["id"]}
    stem, key = _TEXT_EVENTS[item["type"]]
    whole = payload(item)
    if whole is not item:
        opened, *inner, closed = inner
        assert (opened["type"], opened["part"]["text"]) == ("response.content_part.added", "")
        assert (closed["type"], closed["part"]) == ("response.content_part.done", whole)
    *deltas, text = inner
    assert [event["type"] for event in inner] == [f"{stem}.delta"] * len(deltas) + [f"{stem}.done"]
    assert "".join(event["delta"] for event in deltas) == text[key] == whole[key]
    for member in {"logprobs", "token_ids"} & whole.keys():
        assert [entry for event in deltas for entry in event[member]] == text[member] == whole[member]


def final_response(events: list[Any]) -> Any:
    """Checks that the events come in OpenAI's order, and add up to the response in the last one."""
    created, begun, *inner, last = events
    response = last["response"]
    assert (created["type"], begun["type"]) == ("response.created", "response.in_progress")
    assert created["response"] == begun["response"]
    assert (created["response"]["id"], created["response"]["output"]) == (response["id"], [])
    assert last["type"] == f"response.{response['status']}"
    places = [event["output_index"] for event in inner]
    assert places == sorted(places)
    assert len({item["id"] for item in response["output"]}) == len(set(places)) == len(response["output"])
    for place, item in enumerate(response["output"]):
        _check_item_events([event for event in inner if event["output_index"] == place], item)
    return response


def lasting(value: Any) -> Any:
    """Without the members in which two runs of one request may differ."""
    passing = {"id", "item_id", "created_at", "completed_at", "cached_tokens"}
    if isinstance(value, dict):
        return {key: lasting(each) for key, each in value.items() if key not in passing}
    return [lasting(each) for each in value] if isinstance(value, list) else value
