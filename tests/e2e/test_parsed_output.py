"""A parsed output beside the rest of a request: when it is split, stop strings, limits, resuming, usage."""

import json
import shutil

import grpc
import pytest

from support.admin import load, status_of
from support.api import pb
from support.examples import refused
from support.files import edit_json
from support.format_models import chat_template, write_marked_tokenizer
from support.scripted_model import write_scripted_model
from support.tiny_tokenizer import BOS_ID, EOS_ID, PIECES, VOCABULARY

ANSWER, REASONING, UNDECIDED = pb.TOKEN_PART_ANSWER, pb.TOKEN_PART_REASONING, pb.TOKEN_PART_UNDECIDED
THOUGHT = ["<think>", "Let me", " see.", "</think>"]
CALL = ["<tool_call>", '\n{"name": "add", ', '"arguments": {"a": 1}}\n', "</tool_call>"]
WORDS = [*THOUGHT, "Sure", ", one moment.", *CALL]
WHOLE = "".join(WORDS)
SCRIPT = [*range(VOCABULARY, VOCABULARY + len(WORDS)), EOS_ID]
QUESTION = {"role": "user", "content": "Add."}
CHAT = {"chat": {"messages": [QUESTION], "time_unix_seconds": 0}}
TOOLS = {"functions": [{"name": "add", "parameters_json": '{"type": "object"}'}]}
GREEDY = {"sampling": {"temperature": 0}, "logprobs": {"top": 2}}


def write_model(folder):
    write_scripted_model(folder, [PIECES.index(b"\n"), *SCRIPT], vocabulary=VOCABULARY + len(WORDS))
    return write_marked_tokenizer(folder, chat_template("hermes"), [], WORDS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def server(serve, folder):
    return serve(folder)


def calls(branch):
    return [(call.name, json.loads(call.arguments_json)) for call in branch.tool_calls]


def settled_parts(tokens):
    parts = [token.part for token in tokens]
    for at in reversed(range(len(parts) - 1)):
        parts[at] = parts[at + 1] if parts[at] == UNDECIDED else parts[at]
    return parts


def numbers(branch):
    return [(token.id, token.logprobs.SerializeToString(deterministic=True)) for token in branch.tokens]


def test_an_output_is_split_and_every_token_keeps_its_numbers(server):
    reply = server.generate(CHAT, tools=TOOLS, **GREEDY)
    choice = reply.only
    assert (choice.reasoning, choice.text) == ("Let me see.", "Sure, one moment.")
    assert calls(choice) == [("add", {"a": 1})]
    assert choice.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert settled_parts(choice.tokens) == [REASONING] * 4 + [ANSWER] * 7
    assert (reply.usage.reasoning_tokens, reply.usage.completion_tokens) == (4, 11)

    whole = server.generate(CHAT, tools=TOOLS, parse_output=False, **GREEDY).only
    assert (whole.text, whole.reasoning, whole.tool_calls) == (WHOLE, "", [])
    assert whole.finish_reason == pb.FINISH_REASON_END_OF_SEQUENCE
    assert whole.ids == SCRIPT
    assert numbers(whole) == numbers(choice)
    assert server.score(CHAT, SCRIPT, tools=TOOLS, **GREEDY).only.tokens == whole.tokens


def test_a_prompt_of_ids_is_parsed_as_its_chat_is(server):
    ids = server.tokenize(CHAT, tools=TOOLS)
    assert server.generate(ids, tools=TOOLS, **GREEDY) == server.generate(CHAT, tools=TOOLS, **GREEDY)


def test_with_no_choice_of_tools_a_call_is_text(server):
    choice = server.generate(CHAT, tools=TOOLS | {"choice": "TOOL_CHOICE_NONE"}, **GREEDY).only
    assert (choice.reasoning, choice.text) == ("Let me see.", "".join(WORDS[4:]))
    assert choice.finish_reason == pb.FINISH_REASON_END_OF_SEQUENCE


def test_a_family_of_the_last_release_keeps_reasoning_in_its_text_unless_asked(serve, server, folder):
    model = server.get_model()
    assert (model.output_format, model.splits_reasoning) == ("hermes", False)
    plain = server.generate(CHAT, 5, **GREEDY)
    assert (plain.only.text, plain.usage.reasoning_tokens) == ("".join(WORDS[:5]), 0)
    assert {token.part for token in plain.only.tokens} == {pb.TOKEN_PART_UNSPECIFIED}

    asked = server.generate(CHAT, 5, parse_output=True, **GREEDY)
    assert (asked.only.reasoning, asked.only.text) == ("Let me see.", "Sure")
    flagged = serve(folder, split_reasoning=True)
    assert flagged.get_model().splits_reasoning
    assert flagged.get_model().fingerprint == model.fingerprint
    assert flagged.generate(CHAT, 5, **GREEDY) == asked
    assert flagged.generate(flagged.tokenize(CHAT), 5, **GREEDY) == plain


def test_a_later_family_splits_it_by_default(start_server, tmp_path):
    folder = write_model(tmp_path)
    edit_json(
        folder / "config.json", model_type="smollm3", architectures=["SmolLM3ForCausalLM"], pad_token_id=None
    )
    choice = start_server(folder).generate(CHAT, 5, **GREEDY).only
    assert (choice.reasoning, choice.text) == ("Let me see.", "Sure")


OWN_TEMPLATE = {"start_anchor": "assistant\n", "fields": {"thinking": {"open": "Let me", "close": " see."}}}


@pytest.mark.parametrize("is_later", [False, True])
def test_a_folders_own_markers_count_in_a_later_family(start_server, tmp_path, is_later):
    plain = write_model(tmp_path / "plain")
    if is_later:
        edit_json(
            plain / "config.json",
            model_type="smollm3",
            architectures=["SmolLM3ForCausalLM"],
            pad_token_id=None,
        )

    def variant(name, **settings):
        folder = shutil.copytree(plain, tmp_path / name)
        edit_json(folder / "tokenizer_config.json", **settings)
        return folder

    server = start_server(variant("own", response_template=OWN_TEMPLATE), weights_dir=tmp_path)
    fingerprint = server.get_model().fingerprint
    assert (start_server(plain).get_model().fingerprint != fingerprint) == is_later
    assert (
        load(server, variant("sorted", response_template=dict(sorted(OWN_TEMPLATE.items())))) == fingerprint
    )
    for other in (plain, variant("listed", response_template=OWN_TEMPLATE, chat_control_tokens=["Sure"])):
        if is_later:
            assert (
                "response_template or chat_control_tokens differ"
                in status_of(lambda f=other: load(server, f))[1]
            )
        else:
            assert load(server, other) == fingerprint
    assert server.log.count("stay in use") == 2 * (not is_later)


@pytest.mark.parametrize("limit", range(1, len(SCRIPT)))
def test_a_limit_loses_nothing_and_reports_no_finished_call(server, limit):
    choice = server.generate(CHAT, limit, tools=TOOLS, **GREEDY).only
    assert choice.finish_reason == pb.FINISH_REASON_LENGTH
    assert choice.tokens[-1].part != UNDECIDED
    assert choice.reasoning == "".join(WORDS[1 : min(limit, 3)])
    closed = limit == len(WORDS)
    assert calls(choice) == [("add", {"a": 1})] * closed
    assert choice.text.rstrip() == "".join(WORDS[4 : 6 if closed else limit]).rstrip()


@pytest.mark.parametrize(
    ("stop", "reasoning", "text", "called"),
    [
        (" see", "Let me", "", False),
        (".</thi", "Let me see", "", False),
        ("ink>Su", "Let me see.</th", "", False),
        ("one", "Let me see.", "Sure,", False),
        ('"a"', "Let me see.", 'Sure, one moment.<tool_call>\n{"name": "add", "arguments": {', False),
        ("see.</think>Sure!", "Let me see.", "Sure, one moment.", True),
        ("</tool_call>!", "Let me see.", "Sure, one moment.", True),
    ],
)
def test_a_stop_string_ends_it_at_the_same_token(server, stop, reasoning, text, called):
    fields = {"tools": TOOLS, "stopping": {"strings": [stop]}, **GREEDY}
    choice = server.generate(CHAT, **fields).only
    assert choice.ids == server.generate(CHAT, parse_output=False, **fields).only.ids
    assert (choice.reasoning, choice.text.rstrip(), bool(choice.tool_calls)) == (reasoning, text, called)


@pytest.mark.parametrize("stops", [[], ["see.</think>Sure!", "</tool_call>!"]])
def test_a_resumed_stream_is_the_rest_of_the_original(serve, folder, stops):
    server = serve(folder, draft="none")
    fields = {"tools": TOOLS, "stopping": {"strings": stops}, **GREEDY}
    whole = server.generate(CHAT, **fields)
    for cut in range(1, len(SCRIPT) + 1):
        rest = server.generate(CHAT, resume_token_ids=SCRIPT[:cut], **fields)
        assert rest.only.tokens == whole.only.tokens[cut:]
        assert rest.only.finish_reason == pb.FINISH_REASON_TOOL_CALLS
        assert rest.usage.reasoning_tokens == whole.usage.reasoning_tokens > 0
        # A message may hold several tokens, so only those that end at the cut tell what came before it.
        sent = [m for m in whole.messages if m.tokens[-1].id in SCRIPT[:cut]]
        if sent and sent[-1].tokens[-1].id == SCRIPT[cut - 1]:
            assert "".join(m.text for m in sent) + rest.only.text == whole.only.text
            assert "".join(m.reasoning for m in sent) + rest.only.reasoning == whole.only.reasoning
            assert [c for m in sent for c in m.tool_calls] + rest.only.tool_calls == whole.only.tool_calls


def test_a_call_has_the_same_id_again_and_another_in_each_choice_and_turn(server):
    def ids(prompt):
        reply = server.generate(prompt, tools=TOOLS, n=3, **GREEDY)
        assert reply.usage.reasoning_tokens == 3 * 4
        return [reply.branches[index].tool_calls[0].id for index in range(3)]

    first = ids(CHAT)
    assert first == ids(CHAT)
    assert all(len(id_) == 9 and id_.isalnum() for id_ in first)
    assert len({*first, *ids({"chat": {"messages": [QUESTION] * 2}})}) == 6


def test_the_next_turn_runs_on_the_ids_of_this_one(server):
    prompt = server.tokenize(CHAT, tools=TOOLS)
    choice = server.generate(CHAT, tools=TOOLS, **GREEDY).only
    messages = [
        QUESTION,
        {"role": "assistant", "content": choice.text, "tool_calls": choice.tool_calls},
        {"role": "tool", "content": "2", "tool_call_id": choice.tool_calls[0].id},
    ]
    chat = {"chat": {"messages": messages, "prefix_token_ids": prompt + choice.ids}}
    reply = server.generate(chat, 1, tools=TOOLS, logprobs={"prompt_from": 0})
    ran = [token.id for token in reply.prompt_tokens]
    assert ran == prompt + SCRIPT + server.tokenize(
        "\n<|im_start|>tool\n2<|im_end|>\n<|im_start|>assistant\n"
    )
    scored = reply.prompt_tokens[len(prompt) :][: len(SCRIPT)]
    assert [token.logprobs.raw for token in scored] == [token.logprobs.raw for token in choice.tokens]


LOOKALIKES = {
    "hermes": (CALL, {"regex": r"[\s\S]*"}),
    "llama3": (['{"name": "add", ', '"parameters": {"a": ', "1}}"], {"json_object": True}),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_an_answer_that_looks_like_a_call_does_not_get_past_a_schema(start_server, tmp_path, name):
    words, constraint = LOOKALIKES[name]
    script = [PIECES.index(b"\n"), *range(VOCABULARY, VOCABULARY + len(words)), EOS_ID]
    write_scripted_model(tmp_path, script, vocabulary=VOCABULARY + len(words))
    server = start_server(write_marked_tokenizer(tmp_path, chat_template(name), [], words))

    def read(tool, kind):
        schema = {"type": "object", "properties": {"a": {"type": kind}}, "required": ["a"]}
        tools = {"functions": [{"name": tool, "parameters_json": json.dumps(schema), "strict": True}]}
        choice = server.generate([script[0]], tools=tools, constraint=constraint, **GREEDY).only
        assert choice.ids == script[1:]
        return choice.text, calls(choice)

    assert read("add", "integer") == ("", [("add", {"a": 1})])
    assert read("add", "string") == read("other", "integer") == ("".join(words), [])


def test_a_stop_string_makes_no_strict_call_that_lacks_an_argument(start_server, tmp_path):
    words = ["<tool_call>", "\n<function=add>\n", "<parameter=a>\n1\n</parameter>\n"]
    script = [PIECES.index(b"\n"), *range(VOCABULARY, VOCABULARY + len(words)), EOS_ID]
    write_scripted_model(tmp_path, script, vocabulary=VOCABULARY + len(words))
    server = start_server(write_marked_tokenizer(tmp_path, chat_template("qwen-xml"), [], words))
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    tools = {"functions": [{"name": "add", "parameters_json": json.dumps(schema), "strict": True}]}
    choice = server.generate([script[0]], tools=tools, stopping={"strings": ["<parameter"]}, **GREEDY).only
    assert (choice.text, calls(choice)) == ("".join(words[:2]), [])
    assert choice.finish_reason == pb.FINISH_REASON_STOP_STRING


REGEX = {"constraint": {"regex": "a+"}}
INVALID = [
    ("constraint", {"constraint": {}}),
    ("constraint.json_object", {"constraint": {"json_object": False}}),
    ("constraint.json_schema", {"constraint": {"json_schema": ""}}),
    ("constraint.json_schema", {"constraint": {"json_schema": "{"}}),
    ("constraint.regex", {"constraint": {"regex": "("}}),
    ("constraint.choice", {"constraint": {"choice": {}}}),
    ("constraint.choice", {"constraint": {"choice": {"texts": ["a"] * 16385}}}),
    ("constraint.grammar", {"constraint": {"grammar": "root ::= missing"}}),
    ("constraint.grammar", {"constraint": {"grammar": " " * (1 << 20) + 'root ::= "a"'}}),
    ("constraint.fixed_whitespace", {"constraint": {"regex": "a", "fixed_whitespace": True}}),
    ("sampling.min_tokens", REGEX | {"sampling": {"min_tokens": 2}}),
    ("sampling.bad_words", REGEX | {"sampling": {"bad_words": ["a"]}}),
    ("sampling.allowed_token_ids", REGEX | {"sampling": {"allowed_token_ids": [5]}}),
    ("stopping.ignore_eos", REGEX | {"stopping": {"ignore_eos": True}}),
    ("sampling.min_tokens", {"tools": TOOLS | {"required_name": "add"}, "sampling": {"min_tokens": 2}}),
]


@pytest.mark.parametrize(("path", "fields"), INVALID, ids=[path for path, _ in INVALID])
def test_a_bad_constraint_is_refused_by_its_path(server, path, fields):
    with refused(path):
        server.generate(CHAT, **fields)
    with refused(path):
        server.score(CHAT, [5], **fields)


def test_a_keyword_that_cannot_be_enforced_is_unimplemented(server):
    with refused("constraint.json_schema", grpc.StatusCode.UNIMPLEMENTED):
        server.generate(CHAT, constraint={"json_schema": '{"not": {"type": "null"}}'})


def test_resumed_tokens_must_fit_the_constraint(server):
    with refused("resume_token_ids"):
        server.generate("Say:", seed=1, resume_token_ids=server.tokenize("ab"), **REGEX)


def test_resumed_tokens_end_where_the_parsed_output_would_have(server):
    """A skipped token breaks a character of a parsed output, which this stop string then matches."""
    ids = [PIECES.index(b"\xc3"), BOS_ID, PIECES.index(b"\xa9"), PIECES.index(b"a")]
    with refused("resume_token_ids"):
        server.generate(CHAT, tools=TOOLS, stopping={"strings": ["\ufffd"]}, resume_token_ids=ids, **GREEDY)
