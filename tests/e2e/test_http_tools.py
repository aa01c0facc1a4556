"""Tools and reasoning over HTTP: what a template is given, and how calls and reasoning come back."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from support import chat_reference
from support.api import pb
from support.files import edit_json
from support.format_models import (
    DIALECTS,
    chat_template,
    marker_ids,
    write_format_model,
    write_marked_tokenizer,
)
from support.http_api import openai_client, post
from support.http_chats import CHAT, COMPLETIONS, check_equals_grpc, refusal, whole_and_streamed
from support.scripted_model import write_scripted_model
from support.tiny_tokenizer import EOS_ID, PIECES, VOCABULARY

MESSAGES = [{"role": "user", "content": "Warm?"}]
SHOWN = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}
GRPC_SHOWN = {"logprobs": {"top": 2, "pieces": True}}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Nîmes"]
    exact: bool


class Clock(pydantic.BaseModel):
    zone: Literal["UTC"]


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]
LOOSE_TOOLS = [{"type": "function", "function": {"name": "Weather", "parameters": {"type": "object"}}}]
ARGUMENTS = {"city": "Nîmes", "exact": True}


def function(name, **members):
    return {"type": "function", "function": {"name": name, **members}}


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def grpc_tools(tools, **fields):
    return {"functions": [{"definition_json": json.dumps(tool)} for tool in tools], **fields}


def write_speaker(folder, dialect, script):
    """After the script's first piece, a greedy output is the rest. A piece that is no token becomes one."""
    special, plain = DIALECTS[dialect].special.split(), DIALECTS[dialect].plain.split()
    plain += [piece for piece in script if piece.encode() not in PIECES and piece not in special + plain]
    pieces = PIECES + [marker.encode() for marker in special + plain]
    write_scripted_model(folder, [*(pieces.index(piece.encode()) for piece in script), EOS_ID], len(pieces))
    return write_marked_tokenizer(folder, chat_template(dialect), special, plain)


CALL = ["<tool_call>", '\n{"name": "Weather", "arguments": ', json.dumps(ARGUMENTS), "}\n", "</tool_call>"]
THOUGHT = ["<think>", "H", "m", "</think>"]
SPELLED = ["<", "th", "in", "k", ">", "Hm</think>", "Y"]  # For a format whose markers are plain text.


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "random": write_format_model(new("random")),
        "caller": write_speaker(new("caller"), "hermes", ["\n", *THOUGHT, *CALL]),
        "speller": write_speaker(new("speller"), "granite-think", ["<|end_of_role|>", *SPELLED]),
    }


@pytest.fixture
def random(serve, folders):
    return serve(folders["random"], draft="ngram")


@pytest.fixture
def caller(serve, folders):
    return serve(folders["caller"], draft="none")


# ---- Replies


def test_reasoning_and_a_call_come_apart(caller):
    whole = whole_and_streamed(caller, messages=MESSAGES, tools=LOOSE_TOOLS, temperature=0, n=2, **SHOWN)
    expected = caller.generate(
        {"chat": {"messages": MESSAGES}},
        n=2,
        sampling={"temperature": 0},
        tools=grpc_tools(LOOSE_TOOLS),
        **GRPC_SHOWN,
    )
    check_equals_grpc(whole, expected, has_grammar=False)
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2 * len(THOUGHT)
    for choice in whole["choices"]:
        message, logprobs = choice["message"], choice["logprobs"]
        (call,) = message["tool_calls"]
        assert (message["content"], message["reasoning_content"]) == (None, "Hm")
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("Weather", ARGUMENTS)
        assert choice["finish_reason"] == "tool_calls"
        assert [entry["token"] for entry in logprobs["reasoning_content"]] == THOUGHT
        assert [entry["token"] for entry in logprobs["content"]] == [*CALL, "<|im_end|>"]


@pytest.mark.parametrize(
    "idle",
    [
        {},
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "include_reasoning": True},
        {"tool_choice": "none", "response_format": {"type": "text"}, "prefix_token_ids": []},
        {"chat_template_kwargs": {"tools": LOOSE_TOOLS}},
        {"tools": LOOSE_TOOLS, "parse_output": False},
    ],
)
def test_output_stays_whole_unless_asked(caller, idle):
    reply = whole_and_streamed(caller, messages=MESSAGES, temperature=0, **idle)
    (choice,) = reply["choices"]
    assert choice["message"] == {"role": "assistant", "content": "".join(THOUGHT + CALL)}
    assert (choice["finish_reason"], reply["usage"]["completion_tokens_details"]["reasoning_tokens"]) == (
        "stop",
        0,
    )


def test_completion_keeps_the_reasoning_before_its_constraint(caller):
    prompt, text = caller.tokenize({"chat": {"messages": MESSAGES}}), "".join(THOUGHT) + "No"
    reply = post(caller, COMPLETIONS, prompt=prompt, temperature=0, structured_outputs={"choice": ["No"]})
    assert "".join(reply["choices"][0]["text"].split()) == text


@pytest.mark.parametrize("asking", [{"parse_output": True}, {"tools": LOOSE_TOOLS, "tool_choice": "none"}])
def test_call_that_is_not_wanted_is_content(caller, asking):
    (choice,) = whole_and_streamed(caller, messages=MESSAGES, temperature=0, **asking)["choices"]
    assert choice["message"] == {"role": "assistant", "content": "".join(CALL), "reasoning_content": "Hm"}


def test_output_without_text_or_call_has_empty_content(caller):
    for limit in 0, 2:
        reply = whole_and_streamed(
            caller, messages=MESSAGES, temperature=0, tools=LOOSE_TOOLS, max_tokens=limit
        )
        assert reply["choices"][0]["message"]["content"] == ""


def test_token_that_may_begin_a_marker_has_one_entry(serve, folders):
    server, chat = serve(folders["speller"], draft="none"), {"chat": {"messages": MESSAGES}}
    body = {"messages": MESSAGES, "temperature": 0, **SHOWN}
    for limit in range(1, len(SPELLED) + 2):
        whole = whole_and_streamed(server, max_tokens=limit, parse_output=True, **body)
        expected = server.generate(chat, limit, sampling={"temperature": 0}, parse_output=True, **GRPC_SHOWN)
        check_equals_grpc(whole, expected, has_grammar=False)
        (shown,), (hidden,) = (
            whole["choices"],
            whole_and_streamed(server, max_tokens=limit, include_reasoning=False, **body)["choices"],
        )
        shown["message"]["reasoning_content"] = shown["logprobs"]["reasoning_content"] = None
        assert hidden == shown
    assert pb.TOKEN_PART_UNDECIDED in [token.part for token in expected.only.tokens]
    assert (expected.only.reasoning, expected.only.text) == ("Hm", "Y")


def test_running_usage_counts_the_reasoning(caller):
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    events = post(caller, CHAT, messages=MESSAGES, temperature=0, parse_output=True, **options)
    for usage in (event["usage"] for event in events):
        assert usage["completion_tokens_details"]["reasoning_tokens"] == min(
            usage["completion_tokens"], len(THOUGHT)
        )


# ---- Calls that a grammar enforces

# Random weights would think for ever, and seldom make a second call.
FORCED = {"messages": MESSAGES, "tools": TOOLS, "reasoning_effort": "none", "seed": 3}
CHOICES = {
    "required": ({"tool_choice": "required"}, {"choice": pb.TOOL_CHOICE_REQUIRED}),
    "single": (
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"choice": pb.TOOL_CHOICE_REQUIRED, "parallel_calls": False},
    ),
    "named": ({"tool_choice": function("Clock")}, {"required_name": "Clock"}),
    "allowed": (
        {"tool_choice": allowed("required", function("Clock"))},
        {"choice": pb.TOOL_CHOICE_REQUIRED, "allowed_names": ["Clock"]},
    ),
}


@pytest.mark.parametrize("kind", CHOICES)
def test_forced_calls_have_the_bits_of_grpc(random, kind):
    members, fields = CHOICES[kind]
    whole = whole_and_streamed(random, n=8, max_tokens=400, **FORCED, **SHOWN, **members)
    chat = {"chat": {"messages": MESSAGES, "reasoning_effort": "none"}}
    expected = random.generate(chat, 400, n=8, seed=3, tools=grpc_tools(TOOLS, **fields), **GRPC_SHOWN)
    check_equals_grpc(whole, expected, has_grammar=True)
    calls = [choice["message"]["tool_calls"] for choice in whole["choices"]]
    assert (max(map(len, calls)) > 1) == (kind in {"required", "allowed"})
    names = {call["function"]["name"] for each in calls for call in each}
    assert names == ({"Clock"} if kind in {"named", "allowed"} else {"Clock", "Weather"})


def test_allowed_tools_leave_the_prompt_and_the_choice_to_answer(random):
    tools = [function(name, parameters={"properties": {}, "additionalProperties": False}) for name in "abc"]
    body = FORCED | {"tools": tools, "n": 16, "max_tokens": 150, "temperature": 3, "return_token_ids": True}
    body["logit_bias"] = {marker_ids("hermes")["<tool_call>"]: 15, EOS_ID: 12}
    reply = post(random, CHAT, tool_choice=allowed("auto", function("c"), function("a")), **body)
    calls = [choice["message"].get("tool_calls", []) for choice in reply["choices"]]
    assert {call["function"]["name"] for each in calls for call in each} == {"a", "c"}
    assert {choice["finish_reason"] for choice in reply["choices"]} >= {"stop", "tool_calls"}
    assert reply["prompt_token_ids"] == post(random, CHAT, **body | {"max_tokens": 0})["prompt_token_ids"]


def test_limit_within_a_forced_call_loses_no_text(random):
    body = FORCED | {"tool_choice": function("Clock"), "return_token_ids": True}
    ids = post(random, CHAT, **body)["choices"][0]["token_ids"]
    assert ids[-2:] == [marker_ids("hermes")["</tool_call>"], EOS_ID]
    for limit in range(len(ids)):
        (choice,) = whole_and_streamed(random, max_tokens=limit, **body)["choices"]
        message, is_whole = choice["message"], limit == len(ids) - 1
        assert (choice["finish_reason"], "tool_calls" in message) == ("length", is_whole)
        assert message["content"] == (None if is_whole else random.detokenize(ids[:limit]))


def test_official_client_parses_streams_and_sends_calls_back(random):
    client = openai_client(random)
    request = FORCED | {"model": "", "tool_choice": "required", "n": 8, "logprobs": True}
    whole = client.chat.completions.parse(**request)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    assert max(len(choice.message.tool_calls) for choice in whole.choices) > 1
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        dumps = [choice.message.model_dump() for choice in (one, other)]
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "9"} for call in one.message.tool_calls
        ]
        first, second = (post(random, "/tokenize", messages=[*MESSAGES, dump, *results]) for dump in dumps)
        assert first["tokens"] == second["tokens"]
        for call in dumps[1]["tool_calls"]:
            del call["index"]
        assert (dumps[0], one.logprobs.content) == (dumps[1], other.logprobs.content)
        for call in one.message.tool_calls:
            model = {"Weather": Weather, "Clock": Clock}[call.function.name]
            assert call.function.parsed_arguments == model.model_validate_json(call.function.arguments)


def test_official_client_gathers_reasoning_and_goes_on_from_ids(caller):
    client = openai_client(caller)
    request = {"model": "", "tools": LOOSE_TOOLS, "temperature": 0}
    first = client.chat.completions.create(
        messages=MESSAGES, extra_body={"return_token_ids": True}, **request
    )
    with client.chat.completions.stream(messages=MESSAGES, **request) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.content, message.reasoning_content) == (None, "Hm")
    ids = first.prompt_token_ids + first.choices[0].token_ids
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "9"}
    second = client.chat.completions.create(
        messages=[*MESSAGES, message, result],
        extra_body={"return_token_ids": True, "prefix_token_ids": ids},
        **request,
    )
    rest = "\n<|im_start|>tool\n9<|im_end|>\n<|im_start|>assistant\n"
    assert second.prompt_token_ids == ids + caller.tokenize(rest)


# ---- What the template is given


@pytest.fixture(scope="module")
def showing_model(tmp_path_factory):
    folder = write_format_model(tmp_path_factory.mktemp("showing"))
    shown = (
        "{% for m in messages %}{{ m.role == 'developer' }}{{ m.name }}{{ m.tool_call_id }}{{ m.thinking }}"
    )
    shown += "{{ (m.tool_calls or []) | tojson }}{% endfor %}{{ reasoning_effort | default('usual') }}"
    edit_json(folder / "tokenizer_config.json", chat_template=shown + chat_template("hermes"))
    return folder


ODD_TOOL = {
    "function": {
        "parameters": {"properties": {"z": {"maximum": 1e20}, "a": {"const": 2**53 + 1, "default": None}}},
        "name": "f",
        "description": "<a & é/>",
        "mine": 1.0,
    },
    "type": "function",
}


@pytest.mark.parametrize("spell", [json.dumps, dict])
@pytest.mark.parametrize("reasoning", ["reasoning_content", "reasoning", "thinking"])
def test_prompt_is_that_of_transformers(serve, showing_model, spell, reasoning):
    def conversation(arguments, **said):
        call = {"id": "c1"} | function("f", arguments=arguments)
        return [
            {"role": "developer", "content": "Be short."},
            *MESSAGES,
            {"role": "assistant", "content": "So.", reasoning: "Well"},
            *MESSAGES,
            {"role": "assistant", reasoning: "Hm", "tool_calls": [call], **said},
            {"role": "tool", "tool_call_id": "c1", "name": "f", "content": "9"},
        ]

    server, arguments = serve(showing_model, draft="none"), {"z": "<é/&>", "a": [1.5, None]}
    messages = conversation(arguments, content="")
    text = chat_reference.render(
        chat_reference.load(showing_model), messages, tools=[ODD_TOOL], add_generation_prompt=True
    )
    body = {"messages": conversation(spell(arguments), content=None), "tools": [ODD_TOOL]}
    ids = post(server, "/tokenize", **body)["tokens"]
    assert server.detokenize(ids) == text
    assert post(server, CHAT, max_tokens=0, return_token_ids=True, **body)["prompt_token_ids"] == ids


def test_other_name_of_reasoning_changes_no_prompt_without_tools(random):
    said = {"role": "assistant", "content": "So."}
    bare, other, standard = (
        post(random, "/tokenize", messages=[*MESSAGES, said | more])["tokens"]
        for more in ({}, {"reasoning": "Hm"}, {"reasoning_content": "Hm"})
    )
    assert bare == other != standard


def test_reasoning_content_is_not_thinking_without_tools(serve, showing_model):
    server = serve(showing_model, draft="none")
    messages = [*MESSAGES, {"role": "assistant", "content": "So.", "reasoning_content": "Well"}]
    assert server.detokenize(post(server, "/tokenize", messages=messages)["tokens"]).count("Well") == 1


def test_empty_reasoning_effort_reaches_the_template(serve, showing_model):
    server = serve(showing_model, draft="none")
    empty, argument, absent = (
        post(server, "/tokenize", messages=MESSAGES, **members)["tokens"]
        for members in ({"reasoning_effort": ""}, {"chat_template_kwargs": {"reasoning_effort": ""}}, {})
    )
    assert empty == argument != absent


def test_developer_is_system_for_a_template_that_lacks_it(random):
    developer, system = (
        post(random, "/tokenize", messages=[{"role": role, "content": "x"}] * 2)["tokens"]
        for role in ("developer", "system")
    )
    assert developer == system


# ---- Refusals


def after(*calls, role="assistant"):
    return {"messages": [*MESSAGES, {"role": role, "content": "", "tool_calls": list(calls)}]}


UNENFORCED = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
F = function("f")
REFUSALS = [
    ({"tools": F}, "tools"),
    ({"tools": [F, "f"]}, "tools[1]"),
    ({"tools": [F, {"type": "custom", "custom": {"name": "g"}}]}, "tools[1].type"),
    ({"tools": [{"type": "function", "name": "f"}]}, "tools[0].function"),
    ({"tools": [F, function("a b")]}, "tools[1].function.name"),
    ({"tools": [function(f"f{i % 12}") for i in range(13)]}, "tools[12].function.name"),
    ({"tools": [function(f"f{i}") for i in range(1025)]}, "tools"),
    ({"tools": [function("f", description=1)]}, "tools[0].function.description"),
    ({"tools": [function("f", strict=1)]}, "tools[0].function.strict"),
    ({"tools": [function("f", parameters=[])]}, "tools[0].function.parameters"),
    ({"tools": [F, function("g", parameters=UNENFORCED, strict=True)]}, "tools[1].function.parameters"),
    ({"tools": [F], "chat_template_kwargs": {"tools": [F]}}, "chat_template_kwargs"),
    ({"tools": [F], "parallel_tool_calls": 1}, "parallel_tool_calls"),
    ({"tools": [F], "tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": F}, "tool_choice"),
    ({"tools": [F], "tool_choice": function("g")}, "tool_choice"),
    ({"tools": [F], "tool_choice": function("")}, "tool_choice.function.name"),
    ({"tool_choice": allowed("auto", F)}, "tool_choice"),
    ({"tools": [F], "tool_choice": allowed("auto", F, function("g"))}, "tool_choice"),
    ({"tools": [F], "tool_choice": allowed("auto", *[F] * 1025)}, "tool_choice"),
    ({"tools": [F], "tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
    ({"tools": [F], "tool_choice": allowed("none", F)}, "tool_choice.allowed_tools.mode"),
    ({"tools": [F], "tool_choice": allowed("auto")}, "tool_choice.allowed_tools.tools"),
    (
        {"tools": [F], "tool_choice": allowed("auto", {"type": "mcp"})},
        "tool_choice.allowed_tools.tools[0].type",
    ),
    (after(F, function("f", arguments="{")), "messages[1].tool_calls[1].function.arguments"),
    (after(function("f", arguments=[1])), "messages[1].tool_calls[0].function.arguments"),
    (after(function("")), "messages[1].tool_calls[0].function.name"),
    (after(F | {"id": 1}), "messages[1].tool_calls[0].id"),
    (after(F | {"type": "custom"}), "messages[1].tool_calls[0].type"),
    (after(F | {"other": 1}), "messages[1].tool_calls[0].other"),
    (after(F, role="user"), "messages[1].tool_calls"),
    ({"prefix_token_ids": [1]}, "prefix_token_ids"),
    ({"prefix_token_ids": [VOCABULARY + 99]}, "prefix_token_ids"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"parse_output": 1}, "parse_output"),
    ({"parse_output": False, "include_reasoning": False}, "include_reasoning"),
]


@pytest.mark.parametrize(("members", "param"), REFUSALS, ids=[param for _, param in REFUSALS])
def test_bad_member_is_refused_by_name(random, members, param):
    assert refusal(random, CHAT, **{"messages": MESSAGES, "max_tokens": 1} | members)["param"] == param


def test_model_of_no_known_format_refuses_tools_by_name(plain):
    error = refusal(plain, CHAT, messages=MESSAGES, tools=[F])
    assert (error["param"], error["code"]) == ("tools", "unsupported_parameter")
