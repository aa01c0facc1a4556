"""A mask is a step of sampling, so nothing but the request decides a constrained reply's bits."""

import re

import grpc
import numpy as np
import pytest

from golden import eagle
from support.api import MODES, pb, rpc
from support.client import generate_request, score_request
from support.examples import (
    GREEDY,
    LOGPROB_OPTIONS,
    PENALISED,
    REPETITIVE,
    SAMPLED,
    assert_accepted_and_rejected,
    bits,
    changed,
    draft_counts,
    mixed_requests,
    predicting,
)
from support.faults import WIDE_MODEL, begin, kill_workers, steps_held
from support.observing import metrics, wait_for_metric
from support.random_requests import CONSTRAINTS
from support.reply import Token, gather
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID, PIECES, SPECIAL_TOKENS, prompt_ids

PROMPT = prompt_ids(13)
SCHEMA, FIXED_SCHEMA = CONSTRAINTS[:2]
# It forces no text, so every draft is the drafter's. It refuses a third of the ids, by two masks in turn.
LOOSE = {"regex": "([ -~][ -z]){150,}"}
# Few enough states to follow in Python.
WORDS = "[a-m]{3,6}( [0-9]{2})?"
SPECIAL_ID = 1


def request_for(constraint, max_tokens=40, prompt=PROMPT, **fields):
    defaults = {"seed": 1, "logprobs": {"top": 3}, "parse_output": False}
    return generate_request(prompt, max_tokens, constraint=constraint, **(defaults | fields))


def scoring(request, *items, **fields):
    shared = {name: getattr(request, name) for name in ("sampling", "stopping", "logprobs", "constraint")}
    return score_request(list(request.prompt.token_ids.ids), *items, **(shared | fields))


def varied_requests():
    samplings = [SAMPLED, PENALISED, GREEDY, {}]
    return [
        request_for(
            constraint,
            prompt=prompt_ids(1 + 11 * place, place),
            seed=place,
            sampling=samplings[place % len(samplings)],
            logprobs=LOGPROB_OPTIONS[place % len(LOGPROB_OPTIONS)],
            n=1 + place % 3,
            best_of=4 * (place == 1),
        )
        for place, constraint in enumerate([*CONSTRAINTS, LOOSE])
    ]


def run_at_once(server, requests):
    with steps_held(server):
        streams = [server.start(request) for request in requests]
        wait_for_metric(server, "open_requests", len(requests))
    return [gather(stream) for stream in streams]


SERVERS = {
    "default": {},
    "ahead": {"draft": "none", "plan_ahead": "always"},
    "ahead with drafts on two ranks": {"draft": "ngram", "plan_ahead": "always", "tensor_parallel": 2},
    "small steps": {"draft": "self", "max_batch_tokens": 5, "max_sequences": 3},
}


@pytest.mark.parametrize("flags", SERVERS.values(), ids=SERVERS)
def test_alone_and_in_a_crowd(plain, start_server, tiny, flags):
    requests = varied_requests() + mixed_requests()
    expected = [plain.run(request) for request in requests]
    server = start_server(tiny(), **flags)
    assert run_at_once(server, requests) == expected
    again = [server.run(request) for request in varied_requests()]
    assert again == expected[: len(again)]
    assert again[-1].usage.cached_prompt_tokens > 0
    assert "plan_ahead" not in flags or metrics(server.http_url)["steps_planned_ahead_total"] > 0


@pytest.mark.parametrize(
    ("drafter", "ranks"),
    [("ngram", 1), ("self", 1), ("model", 1), ("model", 2), ("fitted-eagle", 1), ("fitted-eagle3", 2)],
)
def test_every_drafter_goes_on_drafting(serve, start_server, tiny, drafter, ranks):
    model = tiny(eagle.TARGET if drafter in eagle.FITTED else None)
    folders = {"model": tiny(TinyModel().draft())} | {name: eagle.FOLDER / name for name in eagle.FITTED}
    loose = [request_for(LOOSE, seed=1, sampling=each) for each in (GREEDY, SAMPLED, REPETITIVE)]
    requests = loose + varied_requests() + mixed_requests()[:3]
    expected = serve(model, draft="none", no_prefix_cache=True).run_together(requests)
    server = start_server(model, draft=folders.get(drafter, drafter), draft_tokens=4, tensor_parallel=ranks)
    replies = server.run_together(requests)
    assert replies == expected
    assert_accepted_and_rejected(replies[: len(loose)])


def test_a_prediction_may_miss_or_break_the_grammar_at_any_token(plain, speculating):
    request = request_for(LOOSE, 12, sampling=SAMPLED)
    expected = plain.run(request)
    ids = expected.only.ids
    guesses = [
        [*ids[:place], wrong, *ids[place + 1 :]]
        for place in range(len(ids))
        for wrong in (PIECES.index(b"!"), PIECES.index(b"\n"), SPECIAL_ID, EOS_ID)
    ]
    replies = speculating.run_together(predicting(request, guess) for guess in [ids, *guesses])
    assert replies == [expected] * len(replies)
    assert draft_counts(replies[:1]) == (8, 0)
    assert_accepted_and_rejected(replies[1:])


@pytest.mark.parametrize("draft_tokens", [None, 6])
def test_forced_text_is_a_draft(plain, start_server, tiny, draft_tokens):
    text = "QWJZ-7319_XKVB+2840/PYGF"  # Each is a token, which look-up has never seen.
    request = request_for({"regex": f"[ab]{re.escape(text)}"}, prompt=[PIECES.index(b"x")])
    expected = plain.run(request)
    assert expected.only.text[1:] == text
    assert expected.usage.drafted_tokens == 0
    server = start_server(tiny(), draft="ngram", draft_tokens=draft_tokens)
    reply, without = server.run(request), server.run(changed(request, max_draft_tokens=0))
    assert [reply, without] == [expected] * 2
    assert (
        reply.usage.accepted_draft_tokens
        == reply.usage.drafted_tokens
        > (len(text) // 2 if draft_tokens else 0)
    )
    assert without.usage.drafted_tokens == 0


@pytest.mark.parametrize(
    "flags",
    [{"draft": "self", "draft_tokens": 4}, {"draft": "none", "plan_ahead": "always"}],
    ids=["drafts", "ahead"],
)
def test_preemption(plain, start_server, tiny, flags):
    # All fit the cache at first, and each grows to fill most of it.
    requests = [
        request_for(LOOSE, 100, prompt_ids(5 + seed, seed), seed=seed, n=1 + seed % 2) for seed in range(4)
    ]
    expected = [plain.run(request) for request in requests]
    assert [reply.usage.completion_tokens for reply in expected] == [100, 200, 100, 200]
    server = start_server(tiny(), kv_cache_tokens=160, max_batch_tokens=24, **flags)
    *replies, scored = run_at_once(server, [*requests, scoring(requests[0], expected[0].only.ids)])
    assert replies == expected
    assert scored.only.tokens == expected[0].only.tokens


@pytest.mark.parametrize(
    "constraint", [SCHEMA, FIXED_SCHEMA, {"regex": WORDS}], ids=["schema", "fixed", "regex"]
)
def test_resuming_at_every_token(plain, speculating, constraint):
    request = request_for(constraint, 80, sampling={"logit_bias": {PIECES.index(b"}"): 10}})
    whole = plain.run(request).only
    assert whole.finish_reason == pb.FINISH_REASON_END_OF_SEQUENCE
    cuts = range(len(whole.ids) + 1)
    replies = speculating.run_together(changed(request, resume_token_ids=whole.ids[:cut]) for cut in cuts)
    assert [reply.only.tokens for reply in replies] == [whole.tokens[cut:] for cut in cuts]
    assert {reply.only.finish_reason for reply in replies} == {whole.finish_reason}


@pytest.mark.parametrize(
    "flags",
    [{"draft": "self", "tensor_parallel": 2}, {"draft": "none", "plan_ahead": "always"}],
    ids=["drafts", "ahead"],
)
def test_a_stream_outlives_a_cancelled_neighbour_and_a_lost_worker(serve, start_server, tiny, flags):
    # Its rows fill every buffer, so it cannot end before it is read.
    request = request_for({"regex": "([ -~][ -z]){250,}"}, 240, logprobs={"row": True})
    expected = serve(tiny(WIDE_MODEL), draft="none").run(request)
    assert len(expected.only.ids) == 240
    server = start_server(tiny(WIDE_MODEL), **flags)
    stream, neighbour = begin(server, request), server.start(changed(request, seed=2))
    next(neighbour)
    neighbour.cancel()
    kill_workers(server)
    assert gather(stream) == expected


def test_new_weights_are_read_and_switched_to_beside_masks(serve, start_server, tiny, tmp_path_factory):
    requests = [request_for(LOOSE, 140, seed=seed) for seed in range(4)]
    old, new = (
        serve(tiny(seed=seed), draft="none", no_prefix_cache=True).run_together(requests) for seed in (0, 1)
    )
    server = start_server(tiny(), draft="self", weights_dir=tmp_path_factory.getbasetemp())
    with steps_held(server):
        streams = [server.start(request) for request in requests]
        wait_for_metric(server, "open_requests", len(requests))
        load = rpc.AdminServiceStub(server.channel).LoadWeights.future(
            pb.LoadWeightsRequest(folder=str(tiny(seed=1)))
        )
        wait_for_metric(server, "loading_weights", 1)
    assert [gather(stream) for stream in streams] == old
    load.result()
    assert server.run_together(requests) == new


@pytest.mark.parametrize("drafted", [False, True])
def test_a_dead_end_fails_its_request_alone_and_at_one_token(plain, speculating, drafted):
    # An ending id spells no text, and no other token has this letter.
    request = request_for({"regex": "[0-9]{7}Q"}, stopping={"token_ids": [PIECES.index(b"Q")]})
    neighbour = request_for(LOOSE)
    server = speculating if drafted else plain
    with steps_held(server):
        failing, other = server.start(request), server.start(neighbour)
        wait_for_metric(server, "open_requests", 2)
    tokens = []
    with pytest.raises(grpc.RpcError, match="allows no token after the first 7"):
        tokens.extend(Token(token) for message in failing for token in message.tokens)
    assert tokens == plain.run(request_for({"regex": "[0-9]{8}"}, 7)).only.tokens
    assert gather(other) == plain.run(neighbour)


@pytest.mark.parametrize("mode", MODES)
def test_scoring_gives_every_number_that_generating_gave(plain, speculating, mode):
    options = {"mode": mode, "top": 4, "selected_ids": [EOS_ID, 50], "row": True, "prompt_from": 1}
    requests = [request_for(each, sampling=PENALISED, logprobs=options, n=2) for each in CONSTRAINTS]
    for request, reply in zip(requests, speculating.run_together(requests), strict=True):
        choices = [reply.branches[index] for index in range(2)]
        scored = plain.run(scoring(request, *(choice.ids for choice in choices)))
        assert [scored.branches[index].tokens for index in range(2)] == [choice.tokens for choice in choices]
        assert scored.prompt_tokens == reply.prompt_tokens
        assert min(token.logprobs.allowed_log_mass for token in choices[0].tokens) < 0


def test_raw_numbers_and_the_prompt_know_nothing_of_the_constraint(plain, speculating):
    request = request_for(SCHEMA, sampling=SAMPLED, logprobs={"top": 4, "row": True, "prompt_from": 1})
    reply = speculating.run(request)
    free = plain.run(scoring(request, reply.only.ids, constraint=None))
    assert reply.prompt_tokens == free.prompt_tokens

    def raw_numbers(token):
        numbers = token.logprobs
        return bits([numbers.raw, numbers.value]), numbers.rank, numbers.top, numbers.row

    assert [raw_numbers(token) for token in reply.only.tokens] == [
        raw_numbers(token) for token in free.only.tokens
    ]
    assert set(bits(token.logprobs.allowed_log_mass for token in free.only.tokens)) == set(bits([0.0]))


@pytest.mark.parametrize("stray", [PIECES.index(b"\n"), SPECIAL_ID, EOS_ID])
def test_a_scored_token_that_breaks_the_grammar_has_its_mask_and_later_ones_have_none(
    plain, serve, tiny, stray
):
    request = request_for(LOOSE, 9)
    drawn = plain.run(request).only
    items = [[*drawn.ids[:place], stray, *drawn.ids[place:]] for place in range(len(drawn.ids))]
    scored = serve(tiny(), max_batch_tokens=4, plan_ahead="always").run(scoring(request, *items))
    free = plain.run(scoring(request, *items, constraint=None))
    for place, token in enumerate(drawn.tokens):
        tokens = scored.branches[place].tokens
        assert tokens[:place] == drawn.tokens[:place]
        assert tokens[place].logprobs.processed == -np.inf
        assert tokens[place].logprobs.allowed_log_mass == token.logprobs.allowed_log_mass < 0
        assert tokens[place + 1 :] == free.branches[place].tokens[place + 1 :]


def test_scored_tokens_after_an_ending_id_have_no_mask(plain):
    request = request_for({"regex": WORDS})
    drawn = plain.run(request).only
    assert drawn.ids[-1] == EOS_ID
    scored, free = (
        plain.run(scoring(request, drawn.ids * 2, **each)).only for each in ({}, {"constraint": None})
    )
    assert scored.tokens == drawn.tokens + free.tokens[len(drawn.ids) :]


def mask_after(text):
    """The ids that WORDS allows next. Whatever can be completed at all can be by one of a few endings."""

    def matches(whole):
        return re.fullmatch(WORDS.encode(), whole) is not None

    endings = (b"", b"a", b"aa", b"0", b"00")
    mask = np.array([any(matches(text + piece + ending) for ending in endings) for piece in PIECES])
    mask[: len(SPECIAL_TOKENS)] = False
    mask[EOS_ID] = matches(text)
    return mask


def test_processed_numbers_follow_from_the_raw_row_and_the_regex(speculating):
    temperature, top_k = 1.3, 5
    request = request_for({"regex": WORDS}, n=12, sampling={"temperature": temperature, "top_k": top_k})
    raw, processed = (
        speculating.run(changed(request, logprobs={"row": True, "mode": mode}))
        for mode in (pb.LOGPROB_MODE_RAW_LOGITS, pb.LOGPROB_MODE_PROCESSED_LOGPROBS)
    )
    assert {" " in choice.text for choice in raw.branches.values()} == {False, True}
    for index, choice in raw.branches.items():
        text = b""
        for token, twin in zip(choice.tokens, processed.branches[index].tokens, strict=True):
            logits = token.row.astype(np.float64) / temperature
            allowed = np.where(mask_after(text), logits, -np.inf)
            kept = np.where(allowed >= np.sort(allowed)[-top_k], allowed, -np.inf)
            whole_mass, allowed_mass, kept_mass = (
                np.logaddexp.reduce(each) for each in (logits, allowed, kept)
            )
            numbers = token.logprobs
            np.testing.assert_allclose(twin.row, kept - kept_mass, rtol=0, atol=1e-5)
            np.testing.assert_allclose(
                [numbers.processed, numbers.allowed_log_mass, numbers.kept_log_mass],
                [kept[token.id] - kept_mass, allowed_mass - whole_mass, kept_mass - allowed_mass],
                rtol=0,
                atol=1e-5,
            )
            text += PIECES[token.id]
