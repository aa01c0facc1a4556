"""Stops and text, on a model that follows a script, with and without a draft that runs past them."""

import itertools
import random

import pytest

from support.api import pb
from support.client import generate_request
from support.examples import GREEDY, changed, draft_counts, predicting
from support.expected_text import expected_outcome, outcome_of, text_bytes
from support.scripted_model import write_scripted_model
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID, PIECES, prompt_ids

EMOJI_BYTES = [bytes([byte]) for byte in "🦆".encode()]
OUTPUT_PIECES = [
    *(b"th", b"e", b" c", b"at", b" s", b"a", b"t", b" o", b"n", b" m"),
    *EMOJI_BYTES,
    *(b"\0", b"<|im_start|>", b"\xff", b"\xe2", b"\x82", b"!", b"<|im_end|>", b"or", b"."),
]
START = PIECES.index(b">")
SCRIPT = [PIECES.index(piece) for piece in OUTPUT_PIECES]
TEXT = "the cat sat on m🦆\0\ufffd\ufffd!"


@pytest.fixture(scope="module")
def scripted_model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"), [START, *SCRIPT])


@pytest.fixture
def server(serve, scripted_model):
    return serve(scripted_model, draft="ngram", draft_tokens=6)


def scripted(max_tokens=None, min_tokens=0, **stopping):
    sampling = GREEDY | {"min_tokens": min_tokens}
    fields = {"sampling": sampling, "stopping": stopping, "logprobs": {}}
    return generate_request([START], max_tokens or len(SCRIPT), **fields)


def run_both_ways(server, request):
    """Token by token and in spans, which must agree with each other and with the rules."""
    stepped, drafted = server.run_together(
        [changed(request, max_draft_tokens=0), predicting(request, SCRIPT)]
    )
    assert drafted == stepped
    assert outcome_of(stepped.only) == expected_outcome(request, SCRIPT)
    assert drafted.usage.completion_tokens == len(drafted.only.tokens)
    return drafted


def test_text_is_whole_characters_and_pieces_are_the_tokens_own_bytes(server):
    choice = run_both_ways(server, scripted()).only
    assert (choice.text, choice.finish_reason) == (TEXT, pb.FINISH_REASON_END_OF_SEQUENCE)
    assert [token.piece for token in choice.tokens] == OUTPUT_PIECES[:-2]


def test_ignore_eos_makes_it_an_ordinary_token(server):
    choice = run_both_ways(server, scripted(ignore_eos=True)).only
    assert (choice.text, choice.finish_reason) == (TEXT + "or.", pb.FINISH_REASON_LENGTH)


@pytest.mark.parametrize("kind", ["token", "string", "end of sequence"])
def test_every_pair_of_stop_position_and_length(server, kind):
    accepted = 0
    for stop_count, max_tokens in itertools.product(range(1, 11), repeat=2):
        script = SCRIPT
        if kind == "token":
            request = scripted(max_tokens, token_ids=[SCRIPT[stop_count - 1]])
        elif kind == "string":
            request = scripted(max_tokens, strings=[text_bytes(SCRIPT[:stop_count])[-5:].decode()])
        else:
            first = SCRIPT.index(EOS_ID) + 1 - stop_count
            script = SCRIPT[first:]
            request = changed(scripted(max_tokens), prompt={"token_ids": {"ids": [SCRIPT[first - 1]]}})
        reply = server.run(predicting(request, script))
        assert outcome_of(reply.only) == expected_outcome(request, script)
        assert len(reply.only.tokens) == reply.usage.completion_tokens == min(stop_count, max_tokens)
        assert (reply.only.finish_reason == pb.FINISH_REASON_LENGTH) == (max_tokens < stop_count)
        accepted += draft_counts([reply])[0]
    assert accepted > 100


@pytest.mark.parametrize(
    ("stopping", "text", "token_count"),
    [
        pytest.param({"strings": ["cat"]}, "the ", 4, id="across tokens"),
        pytest.param({"strings": ["ca"]}, "the ", 4, id="ends inside a token"),
        pytest.param({"strings": ["ca"], "include_match": True}, "the ca", 4, id="included"),
        pytest.param({"strings": ["th"]}, "", 1, id="at the very start"),
        pytest.param({"strings": ["the cat", "a"]}, "the c", 4, id="first to end wins"),
        pytest.param({"strings": ["t s", "cat s"]}, "the ", 5, id="then the longest"),
        pytest.param({"strings": ["at on"]}, "the cat s", 9, id="after a false start"),
        pytest.param({"strings": ["🦆"]}, "the cat sat on m", 14, id="a character of four tokens"),
        pytest.param({"strings": ["\0"]}, "the cat sat on m🦆", 15, id="NUL"),
        pytest.param({"strings": ["at"], "min_tokens": 4}, "the cat s", 7, id="not within min_tokens"),
        pytest.param({"strings": ["at"], "min_tokens": 3}, "the c", 4, id="just after min_tokens"),
    ],
)
def test_stop_string(server, stopping, text, token_count):
    choice = run_both_ways(server, scripted(**stopping)).only
    assert outcome_of(choice) == (SCRIPT[:token_count], text, pb.FINISH_REASON_STOP_STRING)


@pytest.mark.parametrize("string", [">th", "im_start", "<|im_start|>x", "cat sat on x", "!?"])
def test_string_that_never_completes_in_the_output_loses_no_text(server, string):
    assert run_both_ways(server, scripted(strings=[string])).only.text == TEXT


@pytest.mark.parametrize(
    ("string", "text", "last_piece"),
    [
        ("<|im_start|>", "the cat sat on m🦆\0", b"<|im_start|>"),
        ("🦆\0<|im_start|>", "the cat sat on m", b"<|im_start|>"),
        ("\0<|im_start|>\ufffd", "the cat sat on m🦆", b"\xff"),
    ],
)
@pytest.mark.parametrize("skips", [True, False])
def test_string_that_spells_a_special_token_matches_it(server, string, text, last_piece, skips):
    request = scripted(strings=[string], skip_special_tokens=skips)
    stepped, drafted = server.run_together(
        [changed(request, max_draft_tokens=0), predicting(request, SCRIPT)]
    )
    assert drafted == stepped
    assert outcome_of(stepped.only) == (
        SCRIPT[: OUTPUT_PIECES.index(last_piece) + 1],
        text,
        pb.FINISH_REASON_STOP_STRING,
    )


@pytest.mark.parametrize(
    ("stopping", "count"), [({}, -3), ({"include_match": True}, -2), ({"ignore_eos": True}, None)]
)
def test_special_tokens_can_stay_in_the_text(server, stopping, count):
    choice = server.run(scripted(skip_special_tokens=False, **stopping)).only
    assert choice.text == b"".join(OUTPUT_PIECES[:count]).decode(errors="replace")


def test_text_that_may_begin_a_stop_string_waits(server):
    reply = server.run(changed(scripted(10, strings=["cat sang"]), max_draft_tokens=0))
    released = ["", "th", "the", "the ", "the ", "the ", "the ", "the cat sat"]
    count, text = 0, ""
    for message in reply.messages:
        count, text = count + len(message.tokens), text + message.text
        assert text == (released[count] if count < len(released) else text_bytes(SCRIPT[:count]).decode())


def test_one_token_that_ends_the_output_in_several_ways(server):
    count = SCRIPT.index(EOS_ID) + 1
    for request, reason in [
        (scripted(count, token_ids=[EOS_ID]), pb.FINISH_REASON_END_OF_SEQUENCE),
        (scripted(count, token_ids=[EOS_ID], ignore_eos=True), pb.FINISH_REASON_STOP_TOKEN),
        (scripted(4, token_ids=[SCRIPT[3]], strings=["cat"]), pb.FINISH_REASON_STOP_TOKEN),
        (scripted(4, strings=["cat"]), pb.FINISH_REASON_STOP_STRING),
    ]:
        assert run_both_ways(server, request).only.finish_reason == reason


def test_output_cut_inside_a_character_ends_with_a_replacement(server):
    assert run_both_ways(server, scripted(12)).only.text == "the cat sat on m\ufffd"


def test_random_stops_follow_the_rules_and_resume_at_any_cut(server):
    draw = random.Random(1)
    clean_text = TEXT.partition("\ufffd")[0]
    for _ in range(150):
        starts = draw.choices(range(len(clean_text)), k=draw.randint(1, 3))
        strings = [clean_text[at : at + draw.randint(1, 7)] + draw.choice(["", "x"]) for at in starts]
        max_tokens = draw.randint(4, len(SCRIPT))
        request = scripted(max_tokens, draw.randint(0, 4), strings=strings, include_match=draw.random() < 0.5)
        whole = run_both_ways(server, request).only
        cut = draw.randrange(len(whole.tokens))
        rest = server.run(changed(request, resume_token_ids=whole.ids[:cut], seed=0)).only
        assert (rest.tokens, rest.finish_reason) == (whole.tokens[cut:], whole.finish_reason)
        assert whole.text.endswith(rest.text)


def test_zero_max_tokens_processes_only_the_prompt(plain):
    reply = plain.generate(prompt_ids(9), 0, logprobs={"prompt_from": 0})
    assert outcome_of(reply.only) == ([], "", pb.FINISH_REASON_LENGTH)
    assert [token.id for token in reply.prompt_tokens] == prompt_ids(9)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (9, 0)
    assert plain.generate(prompt_ids(9), 0).only == reply.only


@pytest.mark.parametrize("max_tokens", [None, 2**32 - 1])
@pytest.mark.parametrize("room", [0, 3])
def test_output_ends_when_the_context_is_full(plain, room, max_tokens):
    choice = plain.generate(
        prompt_ids(TinyModel().context - room), max_tokens, stopping={"ignore_eos": True}
    ).only
    assert (len(choice.tokens), choice.finish_reason) == (room, pb.FINISH_REASON_LENGTH)
