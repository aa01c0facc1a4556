"""/v1/responses gives what a chat completion gives, in the shapes that the official client expects."""

import base64
import functools
import io
import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

import families
from support.format_models import marker_ids, write_format_model
from support.http_api import exchange, openai_client, post
from support.observing import metrics
from support.responses import (
    RESPONSES,
    final_response,
    gathered,
    lasting,
    payload,
    respond,
    stream,
    write_speaker,
)
from support.tiny_tokenizer import EOS_ID, PIECES

CHAT = "/v1/chat/completions"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Is it <wet> & cold, café or not?", "parameters": CITY}
TOOLS = [{"type": "function", **FUNCTION}]
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
REPLAYABLE = {"seed": 5, "time_unix_seconds": 0, "return_token_ids": True, "top_logprobs": 2}
ASKED = {"input": "Oslo or Bern?", "tools": TOOLS, "temperature": 0, **REPLAYABLE}

THOUGHT = ("<think>\n", "Two cities,", ' so two "calls".', "\n</think>")
WORDS = ("\n\nUn moment, caf", b"\xc3", b"\xa9", " first.")
OSLO = ('\n<tool_call>\n{"name": "weather", ', '"arguments": {"city": "Oslo"}}\n</tool_call>')
BERN = ('\n<tool_call>\n{"name": "weather",', ' "arguments": {"city": "Bern"}}\n</tool_call>')
TURN = THOUGHT + WORDS + OSLO + BERN


@pytest.fixture(scope="module")
def speaker_folder(tmp_path_factory):
    return functools.cache(lambda script: write_speaker(tmp_path_factory.mktemp("speaker"), script))


@pytest.fixture
def speaker(serve, speaker_folder):
    return serve(speaker_folder(TURN), draft="none")


@pytest.fixture(scope="module")
def random_folder(tmp_path_factory):
    return write_format_model(tmp_path_factory.mktemp("hermes"))


@pytest.fixture
def babbler(serve, random_folder):
    return serve(random_folder)


def outline(response):
    return [(item["type"], payload(item).get("text", item.get("arguments"))) for item in response["output"]]


def both_ways(server, **body):
    response = respond(server, **body)
    assert lasting(final_response(stream(server, **body))) == lasting(response)
    return response


def chat_prompt(server, messages, **body):
    return post(server, CHAT, messages=messages, max_tokens=0, return_token_ids=True, **body)[
        "prompt_token_ids"
    ]


def prompt_of(server, **body):
    return respond(server, max_output_tokens=0, return_token_ids=True, **body)["prompt_token_ids"]


# ---- Output


def test_turn_becomes_items_that_share_out_its_tokens(speaker):
    response = both_ways(speaker, **ASKED)
    assert outline(response) == [
        ("reasoning", 'Two cities, so two "calls".'),
        ("message", "Un moment, café first."),
        ("function_call", '{"city": "Oslo"}'),
        ("function_call", '{"city": "Bern"}'),
    ]
    assert (response["status"], response["incomplete_details"]) == ("completed", None)
    assert {item["status"] for item in response["output"]} == {"completed"}
    assert [len(payload(item)["token_ids"]) for item in response["output"]] == [4, 4, 2, 3]
    assert gathered(response, "token_ids") == response["token_ids"]
    assert response["token_ids"][-1] == EOS_ID
    usage = response["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (len(response["prompt_token_ids"]), 13)
    assert usage["total_tokens"] == usage["input_tokens"] + 13
    assert usage["output_tokens_details"] == {"reasoning_tokens": 4}


def test_plain_request_gets_no_extensions_and_its_settings_back(speaker):
    settings = {
        "instructions": "Be\0brief/",
        "metadata": {"run": "7"},
        "top_p": 0.5,
        "tools": TOOLS,
        "user": "a",
    }
    response = both_ways(speaker, input="x", seed=1, time_unix_seconds=0, **settings)
    assert response.items() >= settings.items()
    assert (response["tool_choice"], response["store"], response["temperature"]) == ("auto", False, 1)
    assert payload(response["output"][1])["logprobs"] == []
    assert "token_ids" not in json.dumps(response)


@pytest.mark.parametrize(
    ("script", "kinds"),
    [
        ((), ["message"]),
        (THOUGHT, ["reasoning", "message"]),
        (OSLO, ["function_call"]),
        ((*OSLO, "And then", *BERN, "Done."), ["function_call", "message", "function_call", "message"]),
    ],
    ids=["nothing", "only-reasoning", "only-a-call", "interleaved"],
)
def test_items_keep_the_models_order_however_steps_group_the_tokens(serve, speaker_folder, script, kinds):
    folder = speaker_folder(script)
    server = serve(folder, draft=folder, draft_tokens=8)
    events = stream(server, **ASKED, max_draft_tokens=0)
    response = final_response(events)
    assert [item["type"] for item in response["output"]] == kinds
    assert gathered(response, "token_ids") == response["token_ids"]
    assert lasting(stream(server, **ASKED)) == lasting(events)
    assert not script or metrics(server.http_url)["accepted_draft_tokens_total"] > 0


@pytest.mark.parametrize("name", ["gpt-oss", "mistral-list", "qwen-xml"])
def test_forced_calls_of_other_formats_are_a_chats(serve, tmp_path, name):
    server = serve(write_format_model(tmp_path, name))
    function = {"name": "f", "parameters": Verdict.model_json_schema(), "strict": True}
    shared = {"tool_choice": "required", **REPLAYABLE, "chat_template_kwargs": {"enable_thinking": False}}
    response = both_ways(server, input="Hi", tools=[{"type": "function", **function}], **shared)
    tools = [{"type": "function", "function": function}]
    chat = post(
        server, CHAT, messages=[{"role": "user", "content": "Hi"}], tools=tools, logprobs=True, **shared
    )
    (choice,) = chat["choices"]
    calls = [(item["call_id"], item["arguments"]) for item in response["output"] if "call_id" in item]
    assert calls == [(call["id"], call["function"]["arguments"]) for call in choice["message"]["tool_calls"]]
    assert gathered(response, "token_ids") == choice["token_ids"]


@pytest.mark.parametrize("limit", range(len(TURN) + 1))
def test_response_that_the_limit_cuts_is_incomplete(speaker, limit):
    whole = respond(speaker, **ASKED)
    response = both_ways(speaker, **ASKED, max_output_tokens=limit)
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert gathered(response, "logprobs") == gathered(whole, "logprobs")[:limit]
    calls = [item for item in response["output"] if item["type"] == "function_call"]
    assert [call["arguments"] for call in calls] == [call["arguments"] for call in whole["output"][2:]][
        : (limit >= 10) + (limit >= 12)
    ]
    if limit in {9, 11}:
        assert '<tool_call>\n{"name": "weather",' in outline(response)[-1][1]
    if limit not in {0, 10, 12}:
        assert response["output"][-1]["status"] == "incomplete"


@pytest.mark.parametrize(
    ("own", "of_chat"),
    [
        ({}, {}),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        (
            {"text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}},
        ),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "name": "weather"}},
            {"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        ),
        ({"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}),
        ({"chat_template_kwargs": {"enable_thinking": True}},) * 2,
    ],
    ids=["text", "json", "schema", "named-tool", "no-thinking", "thinking"],
)
def test_bits_are_a_chats(babbler, own, of_chat):
    shared = {"temperature": 0.9, "top_k": 40, "logprobs_mode": "processed_logprobs", **REPLAYABLE}
    response = both_ways(babbler, instructions="Be brief.", input="Hi", max_output_tokens=30, **shared, **own)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    chat = post(
        babbler, CHAT, messages=messages, max_tokens=30, logprobs=True, parse_output=True, **shared, **of_chat
    )
    (choice,) = chat["choices"]
    assert (response["prompt_token_ids"], response["token_ids"]) == (
        chat["prompt_token_ids"],
        choice["token_ids"],
    )
    logprobs = choice["logprobs"]
    assert gathered(response, "logprobs") == (logprobs.get("reasoning_content") or []) + logprobs["content"]
    for kind, member in [("message", "content"), ("reasoning", "reasoning_content")]:
        assert "".join(text for each, text in outline(response) if each == kind) == (
            choice["message"][member] or ""
        )


def test_response_tells_what_replays_it(babbler):
    body = {"input": "Hi", "max_output_tokens": 12, "include": ["message.output_text.logprobs"]}
    events = stream(babbler, **body)
    replay = {
        name: events[0]["response"][name] for name in ("seed", "system_fingerprint", "time_unix_seconds")
    }
    response = respond(babbler, **body, **replay)
    assert lasting(response) == lasting(final_response(events))
    assert len(gathered(response, "logprobs")) == response["usage"]["output_tokens"]
    assert exchange(babbler, RESPONSES, body | {"system_fingerprint": "other"})[0] == 409


@pytest.mark.parametrize("thinking", [{}, {"reasoning": {"effort": "none"}}], ids=["unset", "off"])
def test_format_holds_whether_or_not_the_model_reasons(babbler, thinking):
    text = {"format": {"type": "json_schema", "name": "only", "schema": {"enum": ["this"]}}}
    brief = {marker_ids("hermes")["</think>"]: 6}  # Random weights may reason until the context is full.
    for seed in range(5):
        response = respond(babbler, input="Hi", text=text, seed=seed, logit_bias=brief, **thinking)
        assert (response["status"], outline(response)[-1]) == ("completed", ("message", '"this"'))


def test_prompt_logprobs_and_routed_experts_are_a_chats(serve, tiny):
    server = serve(tiny(families.model("qwen3_moe")))
    shared = {"prompt_logprobs": 1, "return_routed_experts": True, **REPLAYABLE}
    response = both_ways(server, input="Hi", max_output_tokens=9, **shared)
    chat = post(
        server, CHAT, messages=[{"role": "user", "content": "Hi"}], max_tokens=9, logprobs=True, **shared
    )
    assert response["prompt_logprobs"] == chat["prompt_logprobs"]
    assert response["routed_experts"] == chat["choices"][0]["routed_experts"]
    routing = np.load(io.BytesIO(base64.b64decode(response["routed_experts"])))
    assert len(routing) == response["usage"]["total_tokens"] - 1


# ---- Input


def results_for(output):
    calls = [item for item in output if item["type"] == "function_call"]
    return [{"type": "function_call_output", "call_id": call["call_id"], "output": "rain"} for call in calls]


def test_turn_sent_back_gives_a_chats_prompt(speaker):
    question = {"role": "user", "content": ASKED["input"]}
    output = final_response(stream(speaker, **ASKED))["output"]
    chat = post(speaker, CHAT, messages=[question], tools=CHAT_TOOLS, temperature=0)
    message = chat["choices"][0]["message"]
    assert [call["id"] for call in message["tool_calls"]] == [item["call_id"] for item in output[2:]]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "rain"} for call in message["tool_calls"]
    ]
    ids = prompt_of(speaker, input=[question, *output, *results_for(output)], tools=TOOLS)
    assert ids == chat_prompt(speaker, [question, message, *results], tools=CHAT_TOOLS)
    assert speaker.detokenize(ids).count("assistant\n") == 2


def test_next_turn_can_go_on_from_ids(speaker):
    first = respond(speaker, **ASKED)
    prefix = first["prompt_token_ids"] + first["token_ids"]
    items = [{"role": "user", "content": ASKED["input"]}, *first["output"], *results_for(first["output"])]
    ids = prompt_of(speaker, input=items, tools=TOOLS, prefix_token_ids=prefix)
    assert ids[: len(prefix)] == prefix
    assert speaker.detokenize(ids[len(prefix) :]).count("rain") == 2


def test_every_form_of_an_item_is_read(babbler):
    parts = [{"type": "input_text", "text": "a"}, {"type": "input_text", "text": "b"}]
    items = [
        {"role": "developer", "content": "Rules"},
        {"type": "message", "role": "user", "content": parts, "status": "completed"},
        {"role": "assistant", "content": "One turn", "phase": "final_answer"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Another"}]},
        {"role": "user", "content": ""},
        {"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": parts},
    ]
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "First"},
        {"role": "developer", "content": "Rules"},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "One turn"},
        {"role": "assistant", "content": "Another"},
        {"role": "user", "content": ""},
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "a\nb"},
    ]
    assert prompt_of(babbler, instructions="First", input=items) == chat_prompt(babbler, messages)


def test_what_clients_send_by_habit_changes_nothing(speaker):
    habits = {
        "store": False,
        "background": False,
        "previous_response_id": None,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto", "effort": None},
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
        "tools": [dict(reversed(TOOLS[0].items())) | {"strict": None, "defer_loading": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "truncation": "auto",
        "stream_options": {"include_obfuscation": False},
        "service_tier": "auto",
        "prompt_cache_key": "k",
        "max_tool_calls": 3,
    }
    plain, habitual = respond(speaker, **ASKED), respond(speaker, **ASKED | habits)
    assert habitual["prompt_token_ids"] == plain["prompt_token_ids"]
    assert lasting(habitual["output"]) == lasting(plain["output"])


def test_schema_that_cannot_be_enforced_is_refused_only_if_strict(speaker):
    tool = TOOLS[0] | {"parameters": {"type": "object", "properties": {"city": {"not": {"pattern": "a+b"}}}}}
    assert len(respond(speaker, **ASKED | {"tools": [tool]})["output"]) == 4
    status, reply = exchange(speaker, RESPONSES, ASKED | {"tools": [tool | {"strict": True}]})
    assert (status, reply["error"]["param"]) == (400, "tools[0].parameters")


def test_truncation_drops_the_fewest_whole_turns(serve, tiny):
    server = serve(tiny())
    turns = [
        [{"role": "user", "content": f"{turn}?" * 30}, {"role": "assistant", "content": "!" * 40}]
        for turn in "ABCDEFGHIJKLMNOPQRST"
    ]

    def since(first):
        return [*(item for turn in turns[first:] for item in turn), {"role": "user", "content": "Last"}]

    body = {
        "instructions": "Stay",
        "max_output_tokens": 300,
        "return_token_ids": True,
        "stop": ["e", "t", "a"],
    }
    status, reply = exchange(server, RESPONSES, body | {"input": since(0)})
    assert (status, reply["error"]["param"], reply["error"]["code"]) == (
        400,
        "input",
        "context_length_exceeded",
    )
    prompts = [prompt_of(server, instructions="Stay", input=since(first)) for first in range(13, 20)]
    fitting = [ids for ids in prompts if len(ids) + 300 <= 1024]
    assert 0 < len(fitting) < len(prompts)
    assert respond(server, input=since(0), truncation="auto", **body)["prompt_token_ids"] == fitting[0]
    status, reply = exchange(server, RESPONSES, {"input": "?" * 2000, "truncation": "auto"})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


# ---- The official client


class Verdict(pydantic.BaseModel):
    city: Literal["Oslo", "Bern"]
    wet: bool


# Random weights would spend the output on white space.
TERSE = {"logit_bias": {PIECES.index(space): -100 for space in (b" ", b"\n", b"\t", b"\r")}, "seed": 3}


def test_client_parses_a_format_streamed_or_not(babbler):
    client = openai_client(babbler)
    request = {"model": client.models.list().data[0].id, "input": "Hi", "text_format": Verdict}
    request |= {"reasoning": {"effort": "none"}, "extra_body": TERSE}
    verdict = client.responses.parse(**request).output_parsed
    assert isinstance(verdict, Verdict)
    with client.responses.stream(**request) as events:
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert events.get_final_response().output_parsed == verdict
    assert Verdict.model_validate_json("".join(deltas)) == verdict


def test_client_parses_a_forced_call_and_sends_it_back(babbler):
    client = openai_client(babbler)
    request = {"model": client.models.list().data[0].id, "tools": [openai.pydantic_function_tool(Verdict)]}
    request |= {"reasoning": {"effort": "none"}, "extra_body": TERSE}
    items = [{"role": "user", "content": "Hi"}]
    (call,) = client.responses.parse(
        input=items, tool_choice="required", parallel_tool_calls=False, **request
    ).output
    assert isinstance(call.parsed_arguments, Verdict)
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "noted"}]
    assert client.responses.parse(input=items, max_output_tokens=1, **request).usage.output_tokens == 1


def test_only_an_allowed_tool_is_called(babbler):
    tools = [{"type": "function", "name": name, "parameters": None, "strict": True} for name in "abc"]
    for name in "abc":
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": name}]}
        body = {"input": "Hi", "tools": tools, "reasoning": {"effort": "none"}, **REPLAYABLE}
        response = both_ways(babbler, tool_choice=choice, **body)
        assert ({item["name"] for item in response["output"]}, response["tool_choice"]) == ({name}, choice)


def test_client_streams_a_whole_turn(speaker):
    client = openai_client(speaker)
    request = {"model": client.models.list().data[0].id, "input": "Hi", "tools": TOOLS, "temperature": 0}
    with client.responses.stream(**request) as events:
        arguments = [
            event.snapshot for event in events if event.type == "response.function_call_arguments.delta"
        ]
        streamed = events.get_final_response()
    assert arguments == ['{"city": "Oslo"}', '{"city": "Bern"}']
    assert streamed.output_text == client.responses.create(**request).output_text == "Un moment, café first."
    assert streamed.output[0].content[0].text == 'Two cities, so two "calls".'
