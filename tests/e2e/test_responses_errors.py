"""What /v1/responses refuses, and how it ends when the client, the memory or the limit gives out."""

import contextlib
import json

import openai
import pytest

from support.format_models import write_format_model
from support.http_api import connect, exchange, openai_client
from support.observing import metrics, wait_for_metric
from support.responses import RESPONSES, final_response, gathered, read_events, respond, stream
from support.server import wait_until_idle
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID

USER = {"role": "user", "content": "Hi"}
CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
TOOL = {"type": "function", "name": "f"}
ALLOWED = {"type": "allowed_tools", "mode": "auto", "tools": [TOOL]}
SCHEMA = {"type": "json_schema", "name": "n"}

REFUSALS = [
    ("previous_response_id", {"previous_response_id": "resp_1"}),
    ("conversation", {"conversation": {"id": "conv_1"}}),
    ("prompt", {"prompt": {"id": "pmpt_1"}}),
    ("background", {"background": True}),
    ("store", {"store": True}),
    ("context_management", {"context_management": [{"type": "compaction"}]}),
    ("messages", {"messages": [USER]}),
    ("max_tokens", {"max_tokens": 3}),
    ("response_format", {"response_format": {"type": "json_object"}}),
    ("n", {"n": 2}),
    ("parse_output", {"parse_output": False}),
    ("include_reasoning", {"include_reasoning": False}),
    ("include", {"include": "message.output_text.logprobs"}),
    ("include[0]", {"include": ["everything"]}),
    ("top_logprobs", {"top_logprobs": 5000}),
    ("top_logprobs", {"top_logprobs": True}),
    ("max_output_tokens", {"max_output_tokens": -1}),
    ("temperature", {"temperature": -1}),
    ("metadata", {"metadata": "x"}),
    ("instructions", {"instructions": [USER]}),
    ("truncation", {"truncation": "left"}),
    ("truncation", {"truncation": "auto", "prefix_token_ids": [5]}),
    ("stream_options.continuous_usage_stats", {"stream_options": {"continuous_usage_stats": True}}),
    ("reasoning.effort", {"reasoning": {"effort": "high"}}),
    ("reasoning.summary", {"reasoning": {"summary": "detailed"}}),
    ("text.verbosity", {"text": {"verbosity": "low"}}),
    ("text.format.type", {"text": {"format": {"type": "yaml"}}}),
    ("text.format.schema", {"text": {"format": SCHEMA}}),
    ("text.format.schema", {"text": {"format": SCHEMA | {"schema": {"type": "array", "uniqueItems": True}}}}),
    ("text.format.json_schema", {"text": {"format": SCHEMA | {"json_schema": {"schema": {}}}}}),
    ("tools", {"tools": TOOL}),
    ("tools[0].type", {"tools": [7]}),
    ("tools[1].type", {"tools": [TOOL, {"type": "web_search"}]}),
    ("tools[1].name", {"tools": [TOOL, TOOL]}),
    ("tools[0].name", {"tools": [TOOL | {"name": "a b"}]}),
    ("tools[0].parameters", {"tools": [TOOL | {"parameters": 3}]}),
    ("tools[0].function", {"tools": [{"type": "function", "function": {"name": "f"}}]}),
    ("tools[0].defer_loading", {"tools": [TOOL | {"defer_loading": True}]}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tools": [TOOL], "tool_choice": "any"}),
    ("tool_choice", {"tools": [TOOL], "tool_choice": TOOL | {"name": "g"}}),
    ("tool_choice.name", {"tools": [TOOL], "tool_choice": {"type": "function"}}),
    ("tool_choice.type", {"tools": [TOOL], "tool_choice": {"type": "file_search"}}),
    ("tool_choice", {"tool_choice": ALLOWED}),
    ("tool_choice.mode", {"tools": [TOOL], "tool_choice": ALLOWED | {"mode": None}}),
    ("tool_choice.tools", {"tools": [TOOL], "tool_choice": ALLOWED | {"tools": None}}),
    ("tool_choice.tools[0].type", {"tools": [TOOL], "tool_choice": ALLOWED | {"tools": [{"type": "mcp"}]}}),
    (
        "tool_choice.tools[0].name",
        {"tools": [TOOL], "tool_choice": ALLOWED | {"tools": [{"type": "function"}]}},
    ),
    ("input", {"input": None}),
    ("input", {"input": []}),
    ("input[1]", {"input": [USER, "Hi"]}),
    ("input[0].role", {"input": [USER | {"role": "tool"}]}),
    ("input[0].content", {"input": [{"role": "user"}]}),
    ("input[0].tool_calls", {"input": [{"role": "assistant", "content": "", "tool_calls": [CALL]}]}),
    (
        "input[0].content[0].type",
        {"input": [USER | {"content": [{"type": "input_image", "image_url": "x"}]}]},
    ),
    ("input[0].content[0].type", {"input": [USER | {"content": [{"type": "input_file", "file_id": "x"}]}]}),
    ("input[0].content[0].text", {"input": [USER | {"content": [{"type": "input_text"}]}]}),
    ("input[0].type", {"input": [{"id": "msg_1"}]}),
    ("input[0].type", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
    ("input[0].type", {"input": [{"type": "web_search_call", "id": "ws_1"}]}),
    ("input[0].encrypted_content", {"input": [{"type": "reasoning", "encrypted_content": "x"}]}),
    ("input[0].call_id", {"input": [{"type": "function_call_output", "output": "x"}]}),
    ("input[1].arguments", {"input": [USER, CALL | {"arguments": {}}]}),
    # Validation finds this one, in the second call of a chat's third message.
    (
        "input[3].name",
        {"instructions": "x", "input": [USER, CALL, USER | {"role": "assistant"}, CALL | {"name": ""}]},
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_format_model(tmp_path_factory.mktemp("hermes"))


@pytest.mark.parametrize(("name", "members"), REFUSALS, ids=[name for name, _ in REFUSALS])
def test_member_is_refused_by_its_own_name(serve, folder, name, members):
    body = {"input": "Hi", "max_output_tokens": 1, "stream": True} | members
    status, reply = exchange(serve(folder), RESPONSES, body)
    assert status == 400, reply
    assert reply["error"]["param"] == name, reply


WIDE_MODEL = TinyModel(vocabulary=1024, context=16384)
# Each token takes 60 KB. The bias keeps it going, and the server cannot count on that.
WIDE = {"input": "Hi", "top_logprobs": 1024, "logit_bias": {EOS_ID: -100}, "seed": 1}


def test_response_that_is_sure_to_be_too_large_is_refused_at_once(serve, tiny):
    server = serve(tiny(WIDE_MODEL), draft="none")
    status, reply = exchange(server, RESPONSES, WIDE | {"ignore_eos": True, "stream": True})
    assert status == 400
    assert "512 MiB" in reply["error"]["message"]


def test_long_items_survive_being_copied(serve, tiny):
    events = stream(serve(tiny(WIDE_MODEL), draft="none"), **WIDE, max_output_tokens=5)
    assert [len(entry["top_logprobs"]) for entry in gathered(final_response(events), "logprobs")] == [
        1024
    ] * 5


def test_client_that_stops_reading_pauses_its_stream_and_by_leaving_cancels_it(start_server, tiny):
    server = start_server(tiny(WIDE_MODEL), draft="none")
    with contextlib.closing(connect(server)) as connection:
        connection.request("POST", RESPONSES, json.dumps(WIDE | {"stream": True}))
        assert connection.getresponse().status == 200
        wait_until_idle(server)
        assert respond(server, input="Hi", max_output_tokens=1)["usage"]["output_tokens"] == 1
        assert metrics(server.http_url)["open_requests"] == 1
        assert server.is_sanitized or server.router.memory_info().rss < 100 << 20
    wait_for_metric(server, "open_requests", 0)


def test_failure_in_mid_stream_is_its_last_two_events(serve, tiny):
    server = serve(tiny(WIDE_MODEL), draft="none", max_open_mib=16)
    # There is room for the deltas, but not for the events that repeat them.
    body = WIDE | {"max_output_tokens": 90}
    with contextlib.closing(connect(server)) as connection:
        connection.request("POST", RESPONSES, json.dumps(body | {"stream": True}))
        created, *_, delta, error, failed = read_events(connection.getresponse().read())
    assert delta["type"] == "response.output_text.delta"
    openai.types.responses.ResponseErrorEvent.model_validate(error, strict=True)
    response = openai.types.responses.ResponseFailedEvent.model_validate(failed, strict=True).response
    assert (response.id, response.status) == (created["response"]["id"], "failed")
    assert response.error.message == error["message"] == error["error"]["message"]
    with pytest.raises(openai.APIError, match="MiB"):
        list(openai_client(server).responses.create(stream=True, extra_body=body))
    wait_for_metric(server, "open_requests", 0)
