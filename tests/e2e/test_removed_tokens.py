"""allowed_token_ids and bad_words. test_sampling.py holds their numbers to the specification, and the tests
of same bits run them among their other settings."""

import numpy as np
import pytest

from support.api import pb
from support.examples import GREEDY, RESTRICTED, bits, endless_request, refused
from support.http_api import exchange, post
from support.sampler import spellings
from support.scripted_model import write_scripted_model
from support.tiny_tokenizer import EOS_ID, PIECES, VOCABULARY, prompt_ids

X, Y, Z = (PIECES.index(letter) for letter in (b"x", b"y", b"z"))
PROCESSED_ROWS = {"mode": pb.LOGPROB_MODE_PROCESSED_LOGITS, "row": True}


@pytest.fixture(scope="module")
def spelling_model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"), [PIECES.index(b">"), X, Y, Z, EOS_ID])


@pytest.mark.parametrize(
    ("prompt", "word", "begins"),
    [(">", "xyz", "xy"), (">", "  yz", "xy"), (">", "y", "x"), (">x", "xyz", "yz"), (">", "xz", "xyz")],
)
def test_word_is_never_completed_within_the_output(serve, spelling_model, prompt, word, begins):
    server = serve(spelling_model, draft="ngram", draft_tokens=6)
    prediction = {"text": "xyz".removeprefix(prompt[1:])}
    reply = server.generate(prompt, 3, sampling=GREEDY | {"bad_words": [word]}, prediction=prediction)
    assert reply.only.text.startswith(begins)
    assert word.strip() not in reply.only.text


def test_word_is_removed_with_and_without_its_space(plain):
    row = plain.score("x", [X], sampling={"bad_words": ["e", "<|im_end|>"]}, logprobs=PROCESSED_ROWS)
    removed = np.flatnonzero(np.isinf(row.only.tokens[0].row)).tolist()
    assert removed == [EOS_ID, PIECES.index(b"e"), PIECES.index(b" e")]


def test_prompt_rows_and_raw_numbers_are_untouched(plain):
    prompt, ids = prompt_ids(9), prompt_ids(5, seed=1)
    options = {"prompt_from": 0, "top": 3}
    free = plain.score(prompt, ids, logprobs=options)
    held = plain.score(prompt, ids, logprobs=options, sampling={"allowed_token_ids": [X], "bad_words": ["y"]})
    assert held.prompt_tokens == free.prompt_tokens
    assert bits(t.logprobs.raw for t in held.only.tokens) == bits(t.logprobs.raw for t in free.only.tokens)
    assert [(t.logprobs.processed, t.logprobs.kept) for t in held.only.tokens] == [(-np.inf, 1)] * 5


def test_slot_forgets_the_lists_of_its_last_request(serve, tiny, plain):
    server = serve(tiny(), draft="none", max_sequences=1)
    requests = [
        endless_request("x", 20, sampling=each) for each in (RESTRICTED, {"allowed_token_ids": [3, 4]}, {})
    ]
    assert [server.run(request) for request in requests] == [plain.run(request) for request in requests]


def test_http_gives_the_bits_of_grpc(speculating, plain):
    body = {"prompt": "x", "max_tokens": 30, "seed": 1, "ignore_eos": True, "logprobs": 0} | RESTRICTED
    (choice,) = post(speculating, "/v1/completions", logprobs_mode="processed_logprobs", **body)["choices"]
    expected = plain.run(endless_request("x", 30, sampling=RESTRICTED)).only
    assert choice["text"] == expected.text
    assert bits(choice["logprobs"]["token_logprobs"]) == bits(t.logprobs.processed for t in expected.tokens)


@pytest.mark.parametrize(
    ("sampling", "field"),
    [
        ({"allowed_token_ids": [VOCABULARY]}, "allowed_token_ids"),
        ({"allowed_token_ids": [EOS_ID], "min_tokens": 1}, "min_tokens"),
        ({"allowed_token_ids": [X], "bad_words": ["x"]}, "bad_words"),
        ({"allowed_token_ids": [X, Y], "bad_words": ["yx", "xyy"]}, "bad_words"),
        ({"allowed_token_ids": [X, EOS_ID], "bad_words": ["xx"], "min_tokens": 2}, "bad_words"),
        ({"bad_words": [""]}, "bad_words"),
        ({"bad_words": ["x"] * 3000}, "bad_words"),
        ({"bad_words": ["x" * (1 << 20)]}, "bad_words"),
    ],
)
def test_bad_lists_are_refused_by_name(plain, sampling, field):
    with refused(f"sampling.{field}"):
        plain.generate("x", 4, sampling=sampling)
    status, reply = exchange(plain, "/v1/completions", {"prompt": "x"} | sampling)
    assert (status, reply["error"]["param"]) == (400, field)


def test_words_that_always_leave_a_token_are_taken(plain):
    reply = plain.generate("x", 8, sampling={"allowed_token_ids": [X, Y], "bad_words": ["xx", "yy"]})
    assert reply.only.text in ("xy" * 4, "yx" * 4)


@pytest.mark.full
def test_the_same_tokens_are_removed_as_in_transformers(plain):
    import torch
    from transformers import NoBadWordsLogitsProcessor, PrefixConstrainedLogitsProcessor

    allowed, words = RESTRICTED["allowed_token_ids"], RESTRICTED["bad_words"]
    processors = [
        NoBadWordsLogitsProcessor([ids for word in words for ids in spellings(word)]),
        PrefixConstrainedLogitsProcessor(lambda *_: allowed, num_beams=1),
    ]
    ids = plain.run(
        endless_request([5], 200, sampling={"allowed_token_ids": allowed, "temperature": 9})
    ).only.ids
    raw = plain.score([5], ids, logprobs=PROCESSED_ROWS).only.tokens
    sampling = {"allowed_token_ids": allowed, "bad_words": words}
    processed = plain.score([5], ids, sampling=sampling, logprobs=PROCESSED_ROWS).only.tokens
    for place, (before, after) in enumerate(zip(raw, processed, strict=True)):
        scores = torch.tensor(before.row)[None]
        for processor in processors:
            scores = processor(torch.tensor([[5, *ids[:place]]]), scores)
        assert bits(after.row) == bits(scores[0].tolist())
    assert len({token.logprobs.kept for token in processed}) > 1
