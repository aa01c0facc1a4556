"""response_format and structured_outputs give over HTTP what Constraint gives over gRPC."""

import json
import re
from typing import Literal

import pydantic
import pytest

from support.api import pb
from support.http_api import exchange, openai_client, post
from support.http_chats import CHAT, COMPLETIONS, check_equals_grpc, refusal, spelled_bits, whole_and_streamed

MESSAGES = [{"role": "user", "content": "Which?"}]
VALID = {CHAT: {"messages": MESSAGES}, COMPLETIONS: {"prompt": "x"}}
FIXED = {"disable_any_whitespace": True}


class Verdict(pydantic.BaseModel, extra="forbid"):
    verdict: Literal["yes", "no", "é"]
    sure: bool
    score: int = pydantic.Field(ge=1, le=5)


SCHEMA = Verdict.model_json_schema()
SCHEMA_JSON = json.dumps(SCHEMA)
EBNF = 'root ::= "a" [0-9] "/" ("b" | "c")'


def formatted(schema, **more):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, **more}}
    }


def outputs(**members):
    return {"structured_outputs": members}


# The members of a body, the Constraint that they stand for, and what its output must match.
FIELDS = r'\s*\{\s*"verdict".*"sure".*"score".*\}\s*'
KINDS = {
    "json_object": ({"response_format": {"type": "json_object"}}, {"json_object": True}, r"\s*\{.*"),
    "schema": (formatted(SCHEMA, strict=False, description="d"), {"json_schema": SCHEMA_JSON}, FIELDS),
    "fixed": (
        formatted(SCHEMA) | outputs(**FIXED),
        {"json_schema": SCHEMA_JSON, "fixed_whitespace": True},
        r'\{"verdict": "\w+", "sure": \w+, "score": [1-5]\}',
    ),
    "json": (outputs(json=SCHEMA, regex=None, json_object=False), {"json_schema": SCHEMA_JSON}, FIELDS),
    "json_text": (outputs(json=SCHEMA_JSON), {"json_schema": SCHEMA_JSON}, FIELDS),
    "object": (outputs(json_object=True, **FIXED), {"json_object": True, "fixed_whitespace": True}, r"\{.*"),
    "regex": (outputs(regex=r"\d{3}/é"), {"regex": r"\d{3}/é"}, r"\d{3}/é"),
    "choice": (outputs(choice=["up", "a\0b"]), {"choice": {"texts": ["up", "a\0b"]}}, "up|a\0b"),
    "grammar": (
        outputs(grammar=EBNF, disable_additional_properties=False) | {"response_format": {"type": "text"}},
        {"grammar": EBNF},
        r"a\d/[bc]",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_chat_has_the_bits_of_grpc_whole_and_streamed(speculating, plain, kind):
    members, constraint, pattern = KINDS[kind]
    shown = {
        "logprobs": True,
        "top_logprobs": 3,
        "logprobs_mode": "processed_logprobs",
        "return_token_ids": True,
    }
    whole = whole_and_streamed(
        speculating, messages=MESSAGES, max_tokens=200, seed=5, n=2, **shown, **members
    )
    logprobs = {"top": 3, "pieces": True, "mode": pb.LOGPROB_MODE_PROCESSED_LOGPROBS}
    expected = plain.generate(
        {"chat": {"messages": MESSAGES}}, 200, seed=5, n=2, constraint=constraint, logprobs=logprobs
    )
    check_equals_grpc(whole, expected, has_grammar=True)
    for choice in whole["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"], re.DOTALL)
        assert choice["logprobs"]["content"][0]["allowed_log_mass"] < 0


@pytest.mark.parametrize("kind", ["schema", "regex"])
@pytest.mark.parametrize("echo", [False, True])
def test_batch_of_completions_has_the_bits_of_grpc(speculating, plain, kind, echo):
    members, constraint, _ = KINDS[kind]
    prompts, shared = ["one", "two é"], {"seed": 5, "n": 2}
    whole = whole_and_streamed(
        speculating, COMPLETIONS, prompt=prompts, max_tokens=200, logprobs=1, echo=echo, **shared, **members
    )
    for choice in whole["choices"]:
        prompt = prompts[choice["index"] // 2]
        expected = plain.generate(prompt, 200, constraint=constraint, logprobs={}, **shared)
        branch, echoed = expected.branches[choice["index"] % 2], echo * expected.usage.prompt_tokens
        values, masses = (choice["logprobs"][name] for name in ("token_logprobs", "allowed_log_mass"))
        assert (choice["text"], choice["finish_reason"]) == (echo * prompt + branch.text, "stop")
        assert masses[:echoed] == [None] * echoed
        assert spelled_bits(values[echoed:]) == spelled_bits(each.logprobs.raw for each in branch.tokens)
        assert spelled_bits(masses[echoed:]) == spelled_bits(
            each.logprobs.allowed_log_mass for each in branch.tokens
        )


def test_official_client_parses_and_streams_a_model(speculating):
    client = openai_client(speculating)
    request = {
        "model": "",
        "messages": MESSAGES,
        "response_format": Verdict,
        "seed": 1,
        "n": 3,
        "logprobs": True,
    }
    whole = client.chat.completions.parse(**request)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert one.message.parsed == other.message.parsed == Verdict.model_validate_json(one.message.content)
        assert one.logprobs.content == other.logprobs.content
    sent_back = [*MESSAGES, whole.choices[0].message.model_dump(), *MESSAGES]
    written = [*MESSAGES, {"role": "assistant", "content": whole.choices[0].message.content}, *MESSAGES]
    assert post(speculating, "/tokenize", messages=sent_back)["tokens"] == speculating.tokenize(
        {"chat": {"messages": written}}
    )


def test_schema_keeps_its_order_and_its_numbers(plain):
    """A double holds neither integer."""
    values = {"z": 2**53 + 1, "a/b": -(2**53) - 1, "m": 0.1}
    schema = {
        "type": "object",
        "properties": {key: {"const": value} for key, value in values.items()},
        "required": list(values),
        "additionalProperties": False,
    }
    reply = post(plain, COMPLETIONS, prompt="x", max_tokens=200, **outputs(json=schema, **FIXED))
    assert list(json.loads(reply["choices"][0]["text"]).items()) == list(values.items())


def test_reply_without_a_constraint_has_no_new_member(plain):
    idle = {
        "response_format": {"type": "text"},
        "structured_outputs": {},
        "guided_json": None,
        "max_tokens": 2,
    }
    (chat,) = post(plain, CHAT, messages=MESSAGES, logprobs=True, **idle)["choices"]
    (text,) = post(plain, COMPLETIONS, prompt="x", logprobs=0, parse_output=False, **idle)["choices"]
    assert list(chat["message"]) == ["role", "content"]
    assert list(chat["logprobs"]) == ["refusal", "content"]
    assert list(chat["logprobs"]["content"][0]) == ["token", "logprob", "bytes", "top_logprobs"]
    assert list(text["logprobs"]) == ["tokens", "token_logprobs", "top_logprobs", "text_offset"]


UNENFORCED = {"type": "array", "uniqueItems": True}
REFUSALS = [
    ({"response_format": "json"}, "response_format", "an object"),
    ({"response_format": {"type": "structural_tag"}}, "response_format.type", "json_schema"),
    (
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        "response_format.schema",
        "not supported",
    ),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "an object"),
    (formatted(None), "response_format.json_schema.schema", "required"),
    (formatted(SCHEMA, strict="yes"), "response_format.json_schema.strict", "true or false"),
    (formatted(UNENFORCED), "response_format.json_schema.schema", "uniqueItems"),
    (formatted(UNENFORCED) | outputs(**FIXED), "response_format.json_schema.schema", "uniqueItems"),
    (formatted(SCHEMA) | outputs(regex="a"), "structured_outputs.regex", "response_format"),
    (formatted(SCHEMA) | {"min_tokens": 3}, "min_tokens", "constraint"),
    (outputs(json=UNENFORCED), "structured_outputs.json", "uniqueItems"),
    (outputs(json="{"), "structured_outputs.json", "JSON"),
    (outputs(regex="("), "structured_outputs.regex", ""),
    (outputs(regex=1), "structured_outputs.regex", "a string"),
    (outputs(grammar="root ::= other"), "structured_outputs.grammar", "other"),
    (outputs(choice=[]), "structured_outputs.choice", ""),
    (outputs(choice="a"), "structured_outputs.choice", "a list of strings"),
    (outputs(regex="a", choice=["a"]), "structured_outputs.choice", "regex"),
    (outputs(regex="a", **FIXED), "structured_outputs.disable_any_whitespace", "JSON"),
    (outputs(**FIXED), "structured_outputs", "needs one of"),
    (outputs(json={}, whitespace_pattern=" "), "structured_outputs.whitespace_pattern", "not supported"),
    (outputs(structural_tag="{}"), "structured_outputs.structural_tag", "not supported"),
    (
        outputs(json={}, disable_additional_properties=True),
        "structured_outputs.disable_additional_properties",
        "not supported",
    ),
    ({"guided_choice": ["a"]}, "guided_choice", '"structured_outputs": {"choice"'),
    ({"constraint": {"regex": "a"}}, "constraint", "response_format"),
]


@pytest.mark.parametrize(("members", "param", "words"), REFUSALS, ids=[each[1] for each in REFUSALS])
def test_bad_constraint_is_refused_by_its_member(plain, members, param, words):
    for path, body in VALID.items():
        error = refusal(plain, path, **body, **members)
        assert error["param"] == param
        assert words in error["message"].removeprefix(param)


@pytest.mark.parametrize(
    "member", [{"parse_output": True}, {"tools": [{"type": "function", "function": {"name": "f"}}]}]
)
def test_completion_is_never_split(plain, member):
    _, reply = exchange(plain, COMPLETIONS, VALID[COMPLETIONS] | member)
    assert ([reply["error"]["param"]], reply["error"]["code"]) == (list(member), "unsupported_parameter")
