"""Through gRPC, a model with random weights calls tools in each format, and reasons before a constraint."""

import functools
import json

import grpc
import jsonschema
import pytest

from support.api import pb
from support.client import generate_request
from support.format_models import DIALECTS, marker_ids, write_format_model
from support.marks import full_unless
from support.tiny_tokenizer import EOS_ID, PIECES

PARAMETERS = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "F"]},
        "city": {"type": "string", "maxLength": 3},
        "hot": {"type": "boolean"},
    },
    "required": ["unit", "city", "hot"],
    "additionalProperties": False,
}
FUNCTIONS = [
    {"name": "weather", "parameters_json": json.dumps(PARAMETERS), "strict": True},
    {"name": "time", "strict": True},
]
DRAFT_TOKENS = 4


def chat(**arguments):
    messages = [{"role": "user", "content": "Is it hot?"}]
    return {"chat": {"messages": messages, "template_arguments_json": json.dumps(arguments)}}


def closing_soon(name):
    """Random weights would reason for hundreds of tokens."""
    closers = ("</think>", "[/THINK]", "<channel|>", "<|end|>")
    return {
        "temperature": 1,
        "logit_bias": {marker_ids(name)[m]: 4.5 for m in closers if m in marker_ids(name)},
    }


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: write_format_model(tmp_path_factory.mktemp("model"), name))


@pytest.mark.parametrize(
    "name",
    full_unless({"hermes", "glm", "gpt-oss"}.__contains__, [name for name in DIALECTS if name != "think"]),
)
def test_a_named_tool_is_called_and_scoring_gives_the_same_bits(serve, folders, name):
    client = serve(folders(name), draft="none")
    assert client.get_model().output_format == name
    reasons = bool(DIALECTS[name].reasoning) and name != "granite-think"  # No bias can close its reasoning.
    prompt = chat(enable_thinking=reasons)
    fields = {
        "tools": {"functions": FUNCTIONS, "required_name": "weather"},
        "sampling": closing_soon(name),
        "logprobs": {"mode": pb.LOGPROB_MODE_PROCESSED_LOGPROBS},
    }
    choices = client.generate(prompt, 1500, n=4, seed=1, **fields).branches.values()
    for choice in choices:
        (call,) = choice.tool_calls
        assert (call.name, choice.text, choice.finish_reason) == ("weather", "", pb.FINISH_REASON_TOOL_CALLS)
        jsonschema.validate(json.loads(call.arguments_json), PARAMETERS)
        scored = client.score(prompt, choice.ids, **fields).only
        assert [token.logprobs for token in scored.tokens] == [token.logprobs for token in choice.tokens]
    assert any(choice.reasoning for choice in choices) == reasons


@pytest.mark.parametrize(
    "rule",
    [
        {"constraint": {"json_schema": json.dumps(PARAMETERS)}},
        {"tools": {"functions": FUNCTIONS, "required_name": "weather"}},
    ],
    ids=["constraint", "tool"],
)
def test_reasoning_may_end_at_any_place_of_an_accepted_draft(serve, folders, rule):
    folder, close = folders("hermes"), marker_ids("hermes")["</think>"]
    fields = {"sampling": closing_soon("hermes"), "logprobs": {"top": 2}, **rule}
    requests = [generate_request(chat(enable_thinking=True), 1500, seed=seed, **fields) for seed in range(30)]
    plain = serve(folder, draft="none").run_together(requests)
    drafted = serve(folder, draft=folder, draft_tokens=DRAFT_TOKENS).run_together(requests)
    assert drafted == plain
    places = set()
    for reply in drafted:
        choice, closed_at = reply.only, reply.only.ids.index(close)
        answer = choice.tool_calls[0].arguments_json if choice.tool_calls else choice.text
        jsonschema.validate(json.loads(answer), PARAMETERS)
        assert pb.TOKEN_PART_ANSWER not in {token.part for token in choice.tokens[: closed_at + 1]}
        # The model drafts for itself, so each step of the free reasoning accepts its whole draft.
        assert reply.usage.accepted_draft_tokens >= (closed_at - 1) // (DRAFT_TOKENS + 1) * DRAFT_TOKENS
        places |= {closed_at % (DRAFT_TOKENS + 1)} if closed_at > 0 else set()
    assert len(places) == DRAFT_TOKENS + 1


def test_no_ending_is_drawn_within_reasoning(serve, folders):
    sampling = closing_soon("hermes")
    sampling["logit_bias"] |= {EOS_ID: 100, 40: 100}
    reply = serve(folders("hermes"), draft="none").generate(
        chat(enable_thinking=True),
        n=4,
        seed=1,
        sampling=sampling,
        stopping={"max_tokens": 1500, "token_ids": [40]},
        constraint={"choice": {"texts": ["yes"]}},
    )
    assert [choice.text for choice in reply.branches.values()] == ["yes"] * 4


def test_reasoning_may_end_within_a_character(serve, folders):
    half = PIECES.index("é".encode()[:1])
    reply = serve(folders("gemma4"), draft="none").generate(
        chat(enable_thinking=True),
        200,
        seed=1,
        resume_token_ids=[half, marker_ids("gemma4")["<channel|>"]],
        tools={"functions": FUNCTIONS, "required_name": "time"},
    )
    assert (reply.only.text, [call.name for call in reply.only.tool_calls]) == ("", ["time"])


def test_a_grammar_that_is_kept_serves_only_its_own_request(start_server, folders):
    loose = {"name": "time", "parameters_json": '{"type": "object", "not": {"required": ["a"]}}'}
    other = FUNCTIONS[0] | {"parameters_json": json.dumps(PARAMETERS).replace("unit", "scale")}
    rules = [
        {"tools": {"functions": functions, **choice}, **constraint}
        for functions in (FUNCTIONS, [other, FUNCTIONS[1]], [FUNCTIONS[0], loose])
        for choice in ({}, {"parallel_calls": False}, {"required_name": "time"}, {"required_name": "weather"})
        for constraint in ({}, {"constraint": {"regex": "a+"}}, {"constraint": {"regex": "b+"}})
    ]
    forwards, backwards = (start_server(folders("hermes"), draft="none") for _ in range(2))
    requests = [
        generate_request(prompt, 40, seed=1, sampling=closing_soon("hermes"), **rule)
        for rule in rules
        for prompt in ([5, 6], forwards.tokenize(chat(enable_thinking=True)))
    ]
    expected = [forwards.run(request).only for request in requests]
    assert [backwards.run(request).only for request in reversed(requests)] == expected[::-1]
    assert [forwards.run(request).only for request in requests[-8:]] == expected[-8:]
    with pytest.raises(grpc.RpcError, match="the strict tool time"):
        forwards.generate([5, 6], tools={"functions": [FUNCTIONS[0], loose | {"strict": True}]})


def test_a_template_that_hides_the_tools_gets_a_warning(serve, folders, tiny):
    assert "does not show tools" in serve(tiny(), output_format="hermes").log
    assert "does not show tools" not in serve(folders("hermes"), draft="none").log


@pytest.mark.parametrize("other", [{"required_name": "time"}, {"choice": pb.TOOL_CHOICE_NONE}])
def test_allowed_names_are_refused_beside_a_choice_that_leaves_them_no_say(serve, folders, other):
    tools = {"functions": FUNCTIONS, "allowed_names": ["time"], **other}
    with pytest.raises(grpc.RpcError, match=r"tools.allowed_names: not with"):
        serve(folders("hermes"), draft="none").generate(chat(), 1, tools=tools)


def test_the_flag_gives_a_model_its_format(serve, tiny):
    tools = {"functions": FUNCTIONS, "required_name": "time"}
    with pytest.raises(grpc.RpcError, match=r"tools.functions: .*--output-format"):
        serve(tiny()).generate("Now?", 80, tools=tools)
    reply = serve(tiny(), output_format="hermes").generate("Now?", 200, tools=tools)
    assert [(call.name, json.loads(call.arguments_json)) for call in reply.only.tool_calls] == [("time", {})]
