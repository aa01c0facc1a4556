"""The prefix cache of a model with recurrent layers hits where it should, and a hit changes no bit."""

import pytest

from support.api import pb
from support.client import score_request
from support.examples import changed, endless_request, predicting
from support.faults import steps_held
from support.http_api import post
from support.hybrids import (
    BLOCK,
    COLD,
    DRAFT_TOKENS,
    LARGE_STATES,
    MODEL,
    SCRIPTED,
    boundary,
    fresh_salt,
    hit_of,
    run_at_once,
    state_count,
    steps,
    wait_until_released,
)
from support.observing import wait_for_metric
from support.reply import gather
from support.tiny_tokenizer import EOS_ID, PIECES, VOCABULARY, prompt_ids

pytestmark = pytest.mark.usefixtures("no_lost_worker")

ROWS = 23  # Of a step, so that few chunks end at a boundary.
LETTER_PAIRS = {"allowed_token_ids": list(range(PIECES.index(b"ee"), VOCABULARY)), "temperature": 3}
QUESTION = prompt_ids(21, "question")


@pytest.fixture
def cold(serve, tiny):
    return serve(tiny(MODEL), **COLD)


@pytest.fixture
def server(serve, tiny):
    return serve(tiny(MODEL), **SCRIPTED)


@pytest.fixture
def narrow(serve, tiny):
    return serve(tiny(MODEL), max_batch_tokens=ROWS, **SCRIPTED)


@pytest.fixture
def salt():
    return fresh_salt()


# ---- Where snapshots are taken


def test_a_prompt_of_any_length_hits_its_own_end(server, cold):
    for length in [1, 2, *range(BLOCK, 2 * BLOCK + 3)]:
        request, salt = endless_request(prompt_ids(length), 20), fresh_salt()
        assert [hit_of(server, cold, request, salt) for _ in range(2)] == [0, boundary(length - 1)], length


def test_a_prompt_whose_last_eight_tokens_changed_hits_before_them(narrow, cold):
    for length in range(2 * BLOCK, 3 * BLOCK):
        text, salt = prompt_ids(length), fresh_salt()
        hit_of(narrow, cold, endless_request(text, 2), salt)
        assert hit_of(narrow, cold, endless_request(text[:-8] + QUESTION, 2), salt) == boundary(length - 8)


@pytest.mark.parametrize(
    "flags", [SCRIPTED, {"draft": "none", "plan_ahead": "always"}], ids=["drafts", "ahead"]
)
def test_a_next_turn_hits_at_the_end_of_the_output(serve, tiny, cold, flags):
    server = serve(tiny(MODEL), **flags)
    for length in range(30, 30 + BLOCK):
        request, salt = endless_request(prompt_ids(20), length), fresh_salt()
        output = cold.run(request).only.ids
        if flags == SCRIPTED:
            request = predicting(request, output, wrong_at=length - 12)
        hit_of(server, cold, request, salt)
        following = endless_request(prompt_ids(20) + output + QUESTION, 3)
        assert hit_of(server, cold, following, salt) == boundary(20 + length - 1), length


def test_each_choice_can_be_continued(server, cold, salt):
    reply = server.run(endless_request(prompt_ids(20), 40, n=3, cache_salt=salt))
    for choice in reply.branches.values():
        assert hit_of(server, cold, endless_request(prompt_ids(20) + choice.ids + QUESTION, 3), salt) == 48


def test_a_system_prompt_is_hit_once_requests_have_parted_after_it(server, cold, salt):
    requests = [endless_request(prompt_ids(100) + prompt_ids(50, seed), 3) for seed in range(1, 5)]
    assert [hit_of(server, cold, request, salt) for request in requests] == [0, 0, 96, 96]


def test_salts_share_no_snapshot(server, cold):
    request, salts = endless_request(prompt_ids(40), 3), [fresh_salt(), fresh_salt()]
    assert [hit_of(server, cold, request, salt) for salt in salts * 2] == [0, 0, 32, 32]


def test_positions_whose_logprobs_are_wanted_run_again_from_an_earlier_snapshot(server, cold, salt):
    for length in (40, 90):
        hit_of(server, cold, endless_request(prompt_ids(length), 1), salt)
    for start, hit in [(90, 80), (81, 80), (33, 32), (32, 0), (0, 0)]:
        request = endless_request(prompt_ids(90), 2, logprobs={"prompt_from": start})
        assert hit <= hit_of(server, cold, request, salt) <= max(0, start - 1), start


def test_few_states_keep_the_latest_snapshots(start_server, serve, tiny):
    server = start_server(tiny(LARGE_STATES), draft="none", state_memory_mib=3, max_sequences=1)
    cold, count = serve(tiny(LARGE_STATES), **COLD), state_count(server)
    requests = [endless_request(prompt_ids(44, seed), 2) for seed in range(count + 1)]
    assert not any(hit_of(server, cold, request) for request in requests)
    assert [hit_of(server, cold, requests[at]) for at in (-1, 0, 0)] == [32, 0, 32]


# ---- A shared prompt is computed once


def test_requests_that_arrive_together_compute_their_prefix_once(narrow, cold, salt):
    requests = [
        endless_request(prompt_ids(150) + prompt_ids(40, seed), 3, cache_salt=salt) for seed in range(1, 5)
    ]
    replies = run_at_once(narrow, requests)
    assert replies == cold.run_together(requests)
    assert sorted(reply.usage.cached_prompt_tokens for reply in replies) == [0, 144, 144, 144]


@pytest.mark.parametrize("rows", ["narrow", "server"])
def test_a_batch_over_http_computes_its_prefix_once(request, cold, salt, rows):
    body = {"prompt": [prompt_ids(150) + prompt_ids(40, seed) for seed in range(1, 5)], "cache_salt": salt}
    body |= {"max_tokens": 3, "seed": 1, "logprobs": 2}
    reply = post(request.getfixturevalue(rows), "/v1/completions", **body)
    assert reply["choices"] == post(cold, "/v1/completions", **body)["choices"]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 3 * 144


@pytest.mark.parametrize(
    "flags", [{}, {"no_prefix_cache": True}, {"no_prefix_cache": True, "max_sequences": 2}], ids=str
)
@pytest.mark.parametrize("length", [8 * ROWS, 12 * BLOCK, 12 * BLOCK + 1])
def test_choices_and_items_compute_their_prompt_once(serve, tiny, cold, flags, length):
    server = serve(tiny(MODEL), max_batch_tokens=ROWS, **SCRIPTED, **flags)
    prompt, items = prompt_ids(length), [prompt_ids(2, seed) for seed in range(4)]
    choices = endless_request(prompt, 2, n=4)
    apart = {
        "choices": (choices, [changed(choices, n=1, first_index=index) for index in range(4)]),
        "items": (score_request(prompt, *items), [score_request(prompt, item) for item in items]),
    }
    for kind, (whole, parts) in apart.items():
        before = steps(server)
        reply = server.run(changed(whole, cache_salt=fresh_salt()))
        wait_until_released(server)
        assert steps(server) - before < 2 * length // ROWS, kind
        for index, part in enumerate(parts):
            assert reply.branches[index].tokens == cold.run(part).only.tokens, kind


# ---- No snapshot stands for other tokens than its own


def test_snapshots_of_concurrent_prompts_are_filed_under_their_own_lengths(narrow, cold, salt):
    prompts = [prompt_ids(length, length) for length in (15, 16, 31, 33, 47, 64, 70, 93)]
    requests = [endless_request(prompt, 30, cache_salt=salt) for prompt in prompts]
    expected = cold.run_together(requests)
    outputs = [reply.only.ids for reply in expected]
    drafted = [predicting(request, ids, wrong_at=11) for request, ids in zip(requests, outputs, strict=True)]
    replies = run_at_once(narrow, drafted)
    assert replies == expected
    assert any(reply.usage.accepted_draft_tokens for reply in replies)
    for prompt, output in zip(prompts, outputs, strict=True):
        for text, computed in [(prompt + output, len(prompt) + 29), (prompt, len(prompt) - 1)]:
            assert hit_of(narrow, cold, endless_request(text + QUESTION, 2), salt) >= boundary(computed)


def ending_at(place, kind, request, ids):
    """The request, with an output whose last token is at `place`."""
    if kind == "eos":
        sampling = {"temperature": 3, "logit_bias": {EOS_ID: 100}, "min_tokens": place}
        return changed(request, sampling=sampling, stopping={"max_tokens": len(ids)})
    if kind == "string":
        text = b"".join(PIECES[id_] for id_ in ids[place - 1 : place + 1]).decode()
        return changed(request, stopping={"max_tokens": len(ids), "strings": [text]})
    return changed(request, stopping={"max_tokens": place + 1})


@pytest.mark.parametrize("kind", ["eos", "string", "length"])
def test_an_ending_within_a_draft_leaves_no_state_that_is_ahead_of_the_reply(server, cold, kind):
    """The prompt's length moves the drafts against the boundary at 48, and the ending goes round that."""
    for length in range(20, 21 + DRAFT_TOKENS):
        prompt = prompt_ids(length)
        endless = endless_request(prompt, 40, sampling=LETTER_PAIRS)
        ids = cold.run(endless).only.ids
        for total in range(48 - DRAFT_TOKENS + 1, 51):
            request, salt = ending_at(total - length - 1, kind, endless, ids), fresh_salt()
            expected = cold.run(request)
            output = expected.only.ids
            assert length + len(output) == total
            assert (expected.only.finish_reason == pb.FINISH_REASON_LENGTH) == (kind == "length")
            predicted = output + [EOS_ID] * BLOCK if kind == "eos" else ids
            reply = server.run(predicting(changed(request, cache_salt=salt), predicted))
            assert reply == expected
            assert reply.usage.accepted_draft_tokens > len(output) // 2
            for text in (output, predicted)[:: 1 if total % 2 else -1]:
                hit = hit_of(server, cold, endless_request(prompt + text + QUESTION, 1), salt)
                assert hit >= boundary(total - 1), (length, total)


def test_twins_in_one_step_read_no_snapshot_before_it_is_written(server, cold, salt):
    blocker = endless_request(prompt_ids(3, "blocker"), 1)  # The others come while its step is held.
    requests = [endless_request(prompt_ids(length), 3, cache_salt=salt) for length in (70, 70, 65, 90, 33)]
    assert run_at_once(server, [blocker, *requests])[1:] == cold.run_together(requests)


@pytest.mark.parametrize("flags", [{}, {"plan_ahead": "always"}], ids=["one plan", "two plans"])
def test_a_retry_after_a_cancelled_prompt_reads_no_unwritten_snapshot(serve, tiny, cold, flags):
    server = serve(tiny(MODEL), max_batch_tokens=ROWS, **SCRIPTED, **flags)
    for length in (20, 40, 300):
        request = endless_request(prompt_ids(length), 3, cache_salt=fresh_salt())
        wait_for_metric(server, "open_requests", 0)
        with steps_held(server):
            cancelled = server.start(request)
            wait_for_metric(server, "running_sequences", 1)
            cancelled.cancel()
            wait_for_metric(server, "running_sequences", 0)
            retry = server.start(request)
            wait_for_metric(server, "open_requests", 1)
        assert gather(retry) == cold.run(request)
        assert hit_of(server, cold, request, request.cache_salt) == boundary(length - 1)
    for chunks in range(1, 6):
        request = endless_request(prompt_ids(300), 3, cache_salt=fresh_salt())
        cancelled = server.start(changed(request, logprobs={"prompt_from": 1}))
        for _ in zip(range(chunks), cancelled, strict=False):
            pass
        cancelled.cancel()
        hit_of(server, cold, request, request.cache_salt)
    wait_until_released(server)
