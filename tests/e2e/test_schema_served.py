"""What a model with random weights writes under a schema, through the server and its parser of calls."""

import json

import pytest

from support.format_models import marker_ids, write_format_model
from support.http_api import openai_client, post
from support.http_chats import CHAT
from support.schemas import PYDANTIC, read_document, validator_of
from support.tiny_tokenizer import PIECES

MESSAGES = [{"role": "user", "content": "Go on."}]
REQUEST = {"messages": MESSAGES, "seed": 1, "n": 8, "max_tokens": 600}


def favouring(characters, bias):
    """Random weights would seldom close a string, an array or an object."""
    return {str(PIECES.index(character.encode())): bias for character in characters}


@pytest.mark.parametrize("instance", PYDANTIC, ids=lambda instance: type(instance).__name__)
def test_replies_meet_their_schema(speculating, instance):
    schema = type(instance).model_json_schema()
    response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    bias = favouring('"', 5) | favouring(",]}:", 2)
    reply = post(speculating, CHAT, response_format=response_format, logit_bias=bias, **REQUEST)
    texts = [choice["message"]["content"] for choice in reply["choices"] if choice["finish_reason"] == "stop"]
    assert len(texts) >= 4
    for text in texts:
        validator_of(schema).validate(read_document(text))


ARGUMENTS = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "minLength": 2, "maxLength": 6},
        "spaces": {"type": "string", "pattern": "^[ \n]{2,3}$"},
        "digits": {"type": "string", "pattern": "^[0-9]{1,2}$"},
        "either": {"type": ["integer", "string"], "minimum": 500, "maximum": 999, "pattern": "^[0-9a]{2}$"},
        "mode": {"enum": ["true", "on", None]},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {"type": "string", "maxLength": 3}]},
        "a b": {"type": "number", "exclusiveMinimum": 0, "maximum": 1, "multipleOf": 0.25},
    },
    "required": ["note", "spaces", "digits", "either", "mode", "pair", "a b"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "glm", "deepseek-v3.2", "gemma4"])
def test_the_parsed_arguments_of_a_strict_tool_meet_its_schema(serve, tmp_path_factory, name):
    server = serve(write_format_model(tmp_path_factory.mktemp("model"), name))
    openings = [id_ for marker, id_ in marker_ids(name).items() if marker in ("<think>", "<|channel>")]
    reply = openai_client(server).chat.completions.create(
        model="",
        tools=[{"type": "function", "function": {"name": "f", "parameters": ARGUMENTS, "strict": True}}],
        tool_choice={"type": "function", "function": {"name": "f"}},
        logit_bias={str(id_): -100 for id_ in openings},
        **REQUEST | {"n": 16, "max_tokens": 1000},
    )
    for choice in reply.choices:
        (call,) = choice.message.tool_calls
        validator_of(ARGUMENTS).validate(json.loads(call.function.arguments))
