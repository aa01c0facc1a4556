"""truncate_prompt_tokens, beside the tokenizers library's own truncation."""

import pytest
from tokenizers import Tokenizer, processors

from support.examples import endless_request, refused
from support.http_api import exchange, post
from support.tiny_model import TinyModel
from support.tiny_tokenizer import BOS_ID, EOS_ID, SPECIAL_TOKENS, prompt_ids

CONTEXT = 64
TEXT = "the cat sat on the mat, and then it slept " * 40
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def framed_model(tmp_path_factory):
    """Its tokenizer puts a token before a text and one after it."""
    folder = TinyModel(context=CONTEXT).write(tmp_path_factory.mktemp("framed"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos, eos = SPECIAL_TOKENS[BOS_ID], SPECIAL_TOKENS[EOS_ID]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A {eos}", special_tokens=[(bos, BOS_ID), (eos, EOS_ID)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def server(serve, framed_model):
    return serve(framed_model, draft="none")


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("kept", [3, 20, 10_000])
@pytest.mark.parametrize("adds", [True, False])
def test_text_is_cut_as_the_library_cuts_it(server, framed_model, side, kept, adds):
    tokenizer = Tokenizer.from_file(str(framed_model / "tokenizer.json"))
    tokenizer.enable_truncation(kept, direction=side or "left")
    expected = tokenizer.encode(TEXT, add_special_tokens=adds).ids
    cut = {"truncate_prompt_tokens": kept, "truncation_side": side}
    assert server.tokenize({"text": TEXT} | cut, bare=not adds) == expected
    assert post(server, "/tokenize", prompt=TEXT, add_special_tokens=adds, **cut)["tokens"] == expected


def test_cut_prompt_gives_the_bits_of_its_ids(server):
    ids = prompt_ids(300)
    prompt = {"token_ids": {"ids": ids}, "truncate_prompt_tokens": 30}
    assert server.run(endless_request(prompt, 9)) == server.run(endless_request(ids[-30:], 9))


def test_chat_keeps_its_end(server):
    whole = server.tokenize({"chat": {"messages": MESSAGES}})
    reply = post(
        server, "/v1/chat/completions", messages=MESSAGES, truncate_prompt_tokens=30, return_token_ids=True
    )
    assert (reply["prompt_token_ids"], reply["usage"]["prompt_tokens"]) == (whole[-30:], 30)


def test_minus_one_leaves_room_for_the_output(server):
    prompt = {"text": TEXT, "truncate_prompt_tokens": -1}
    usages = [
        server.run(endless_request(prompt, 10)).usage,
        server.run(endless_request(prompt, None)).usage,
        server.score(prompt, [5] * 7, [5] * 3).usage,
    ]
    assert [(each.prompt_tokens, each.completion_tokens) for each in usages] == [(54, 10), (63, 1), (57, 10)]


def test_echo_shows_what_was_kept(server):
    cut = {"truncate_prompt_tokens": 4, "add_special_tokens": False}
    reply = post(
        server, "/v1/completions", prompt=["xyzxyzXYZ", "xy"], echo=True, logprobs=0, max_tokens=0, **cut
    )
    assert [choice["text"] for choice in reply["choices"]] == ["zXYZ", "xy"]
    assert reply["choices"][0]["logprobs"]["text_offset"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("cut", "max_tokens", "field"),
    [
        ({"truncate_prompt_tokens": 0}, 1, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": -2}, 1, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": -1}, CONTEXT, "truncate_prompt_tokens"),
        ({"truncation_side": "middle"}, 1, "truncation_side"),
    ],
)
def test_bad_cut_is_refused_by_name(server, cut, max_tokens, field):
    with refused(f"prompt.{field}"):
        server.generate({"text": "x"} | cut, max_tokens)
    status, reply = exchange(server, "/v1/completions", {"prompt": "x", "max_tokens": max_tokens} | cut)
    assert (status, reply["error"]["param"]) == (400, field)


def test_cut_that_is_still_too_long_is_refused(server):
    _, reply = exchange(server, "/v1/completions", {"prompt": TEXT, "truncate_prompt_tokens": CONTEXT + 1})
    assert reply["error"]["code"] == "context_length_exceeded"
