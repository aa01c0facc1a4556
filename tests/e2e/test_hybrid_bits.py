"""Whatever happens to a sequence's recurrent state, its reply has the bits of one that ran alone."""

import itertools
import re

import pytest

import families
from support.adapters import write_adapter
from support.admin import load, load_adapter, pause, resume
from support.client import score_request
from support.command import Command
from support.examples import (
    REPETITIVE,
    assert_accepted_and_rejected,
    changed,
    endless_request,
    mixed_requests,
    predicting,
)
from support.faults import begin, kill_workers, wait_until_ready
from support.hybrids import (
    BLOCK,
    COLD,
    DRAFT_TOKENS,
    LARGE_STATES,
    MODEL,
    SCRIPTED,
    fresh_salt,
    hit_of,
    run_at_once,
    state_count,
    steps,
    wait_until_released,
)
from support.marks import full
from support.observing import metrics
from support.reply import gather
from support.server import wait_until_idle
from support.tiny_tokenizer import VOCABULARY, prompt_ids

pytestmark = pytest.mark.usefixtures("no_lost_worker")

# Its rows fill every buffer, so a stream of them stands still until it is read.
WIDE = MODEL.sized(vocabulary=32768, hidden=32)
LONG_REQUEST = endless_request(prompt_ids(20), 200, logprobs={"row": True})
VARIED = {"temperature": 3}  # Few tokens come twice, so a prediction is followed from where it was.


@pytest.fixture
def cold(serve, tiny):
    return serve(tiny(MODEL), **COLD)


@pytest.fixture
def scripted(serve, tiny):
    return serve(tiny(MODEL), **SCRIPTED)


# ---- Chunks


@pytest.mark.parametrize("rows", [1, 64])
def test_a_first_chunk_of_one_token_reads_nothing_of_the_last_owner(start_server, serve, tiny, rows):
    server = start_server(tiny(LARGE_STATES), state_memory_mib=1, max_batch_tokens=rows, **COLD)
    assert state_count(server) == 1
    short = [endless_request(prompt_ids(length, seed=length), 4) for length in (1, 2, 9)]
    fresh = server.run(short[0])
    for request in short:
        server.run(endless_request(prompt_ids(70), 10))
        assert server.run(request) == serve(tiny(LARGE_STATES), **COLD).run(request)
    assert server.run(short[0]) == fresh


@pytest.mark.parametrize("rows", [1, 7, 63, 64, 65])
def test_scoring_in_chunks_gives_the_bits_of_generating(start_server, tiny, cold, rows):
    generated = cold.run(endless_request(prompt_ids(5), 200)).only
    server = start_server(tiny(MODEL), max_batch_tokens=rows, draft="none")
    assert server.score(prompt_ids(5), generated.ids, logprobs={"top": 3}).only.tokens == generated.tokens
    assert steps(server) >= 204 / rows


def test_a_stream_has_the_same_bits_while_prompts_arrive(scripted, cold):
    stream = endless_request(prompt_ids(5), 200)
    requests = [stream, *(endless_request(prompt_ids(20 + 31 * seed, seed), 2) for seed in range(1, 7))]
    assert run_at_once(scripted, requests) == [cold.run(request) for request in requests]


@pytest.mark.parametrize("middle", [1, 2, 3, *(full(rows) for rows in range(4, 11))])
def test_a_prompt_may_be_cut_into_pieces_shorter_than_the_convolution(start_server, tiny, cold, middle):
    """The second item begins where the shared prompt ends, and a step cuts it `middle` tokens later."""
    text, server = prompt_ids(12), start_server(tiny(MODEL), max_batch_tokens=middle, max_sequences=1, **COLD)
    whole = cold.score(text, logprobs={"prompt_from": 0, "top": 3}).prompt_tokens
    for cut in range(1, 12):
        reply = server.score(text[:cut], text[cut:], text[cut:], logprobs={"top": 3})
        for item in reply.branches.values():
            assert [token.logprobs for token in item.tokens] == [token.logprobs for token in whole[cut:]]


# ---- Drafts


def script(ids, accepted_counts, draft_tokens):
    """A prediction of which each step accepts so many tokens, and which ends with the last step's draft."""
    prediction, drawn = list(ids), 1
    for accepted in accepted_counts:
        end = drawn + draft_tokens
        if accepted < draft_tokens:
            prediction[drawn + accepted] = next(id_ for id_ in range(3, VOCABULARY) if id_ not in ids)
        drawn += accepted + 1
    return {"token_ids": {"ids": prediction[:end]}}, drawn


@pytest.mark.parametrize("longest", [DRAFT_TOKENS, full(15)])
def test_every_pair_of_accepted_counts_leaves_the_state_of_those_rows(serve, tiny, cold, longest):
    server = serve(tiny(MODEL), **SCRIPTED | {"draft_tokens": longest})
    request = endless_request(prompt_ids(11), 3 * longest + 8, sampling=VARIED)
    expected = cold.run(request)
    for counts in itertools.product(range(longest + 1), repeat=2):
        prediction, drawn = script(expected.only.ids, counts, longest)
        reply = server.run(changed(request, prediction=prediction))
        assert reply == expected, counts
        left_over = max(0, len(prediction["token_ids"]["ids"]) - drawn)  # For a third draft.
        assert reply.usage.accepted_draft_tokens == sum(counts) + left_over, counts


def test_drafts_go_on_after_steps_that_had_none(scripted, cold):
    request = endless_request(prompt_ids(11), 60, sampling=VARIED)
    expected = cold.run(request)
    ids = expected.only.ids
    for gap in range(1, 6):
        # Look-up comes to the end of the second part, and finds the first once the output has reached it.
        reply = scripted.run(predicting(request, ids[25 + gap :] + ids[:25]))
        assert reply == expected
        assert 30 < reply.usage.accepted_draft_tokens < 48


# ---- Too little room


@pytest.mark.parametrize("no_prefix_cache", [False, True])
def test_a_preempted_request_starts_again_from_no_state_or_a_right_one(
    start_server, tiny, cold, no_prefix_cache
):
    server = start_server(tiny(MODEL), kv_cache_tokens=9 * BLOCK, no_prefix_cache=no_prefix_cache, **SCRIPTED)
    requests = [endless_request(prompt_ids(20, seed), 100, seed=seed) for seed in range(3)]
    expected = [cold.run(request) for request in requests]
    requests[2] = predicting(requests[2], expected[2].only.ids, wrong_at=9)
    assert run_at_once(server, requests) == expected
    assert steps(server) > 150, "all had room to run together"
    wait_until_released(server)


def crowd():
    shared = [endless_request(prompt_ids(50) + prompt_ids(25, seed), 20, n=3) for seed in range(1, 4)]
    scored = score_request(prompt_ids(70), prompt_ids(20, 1), [5], prompt_ids(3, 2), logprobs={"top": 2})
    return [*mixed_requests(), *shared, scored]


@pytest.mark.parametrize(
    ("mib", "flags"),
    [
        (1, {"draft": "ngram"}),
        (2, {"draft": "self", "draft_tokens": 3, "max_batch_tokens": 37}),
        (3, {"draft": "none", "plan_ahead": "always", "kv_cache_tokens": 20 * BLOCK}),
        full(1, {"plan_ahead": "always", "no_prefix_cache": True, "draft": "none"}),
        full(2, {"draft": "ngram", "no_prefix_cache": True}),
        full(2, {"draft": "self", "draft_tokens": 15, "tensor_parallel": 2}),
        full(4, {"draft": "ngram", "max_sequences": 2, "plan_ahead": "always"}),
    ],
    ids=str,
)
def test_a_crowd_shares_one_state_or_a_few(start_server, serve, tiny, mib, flags):
    server, requests = start_server(tiny(LARGE_STATES), state_memory_mib=mib, **flags), crowd()
    count = state_count(server)
    assert 1 <= count < 2 * mib * flags.get("tensor_parallel", 1)
    expected = serve(tiny(LARGE_STATES), **COLD).run_together(requests)
    assert server.run_together(requests) == expected
    assert server.run_together(reversed(requests)) == expected[::-1]
    wait_until_released(server)
    assert state_count(server) == count


@pytest.mark.parametrize("flags", [{}, {"max_sequences": 1}], ids=["roomy", "one slot"])
def test_a_slow_reader_goes_on_after_others_have_run(start_server, serve, tiny, flags):
    server, cold = start_server(tiny(WIDE), **SCRIPTED, **flags), serve(tiny(WIDE), **COLD)
    expected = cold.run(LONG_REQUEST)
    stalled = begin(server, predicting(LONG_REQUEST, expected.only.ids, wrong_at=7))
    wait_until_idle(server)
    assert metrics(server.http_url)["generated_tokens_total"] < 200
    other = endless_request(prompt_ids(40, "other"), 20)
    assert server.run(other) == cold.run(other)
    assert gather(stalled) == expected


# ---- Interruptions


def test_a_stream_outlives_a_pause_and_a_killed_worker(start_server, serve, tiny, tmp_path):
    server, cold = start_server(tiny(WIDE), weights_dir=tmp_path, **SCRIPTED), serve(tiny(WIDE), **COLD)
    expected, short = cold.run(LONG_REQUEST), endless_request(prompt_ids(40, "other"), 4, n=2)
    assert [hit_of(server, cold, short) for _ in range(2)] == [0, 32]
    stream = begin(server, predicting(LONG_REQUEST, expected.only.ids, wrong_at=7))
    pause(server)
    resume(server)
    wait_until_idle(server)
    assert metrics(server.http_url)["open_requests"] == 1
    kill_workers(server)
    assert gather(stream) == expected
    wait_until_ready(server)
    assert [hit_of(server, cold, short) for _ in range(2)] == [0, 32], "the lost snapshots are not forgotten"
    wait_until_released(server)


def test_resuming_from_any_token_gives_the_rest(scripted, cold):
    request = endless_request(prompt_ids(27), 40, cache_salt=fresh_salt())
    whole = cold.run(request).only
    for cut in [*range(1, 40, 2), 38, 22, 20, 6, 4]:  # On the way up it finds no later snapshot.
        reply = scripted.run(changed(request, resume_token_ids=whole.ids[:cut]))
        assert reply.only.tokens == whole.tokens[cut:], cut


def test_new_weights_leave_no_snapshot_of_the_old(start_server, serve, tiny, cold):
    new = tiny(MODEL, seed=1)
    server = start_server(tiny(MODEL), draft="self", draft_tokens=3, weights_dir=new.parent)
    request = endless_request(prompt_ids(50), 20, n=2)
    assert [hit_of(server, cold, request) for _ in range(2)] == [0, 48]
    load(server, new)
    assert metrics(server.http_url)["cached_states"] == 0
    assert [hit_of(server, serve(new, **COLD), request) for _ in range(2)] == [0, 48]


# ---- With the other features


def test_adapters_share_no_snapshot_and_mix_in_a_batch(start_server, tiny, tmp_path):
    server = start_server(tiny(MODEL), draft="self", draft_tokens=3, weights_dir=tmp_path)
    cold = start_server(tiny(MODEL), weights_dir=tmp_path, **COLD)

    def load_on_both(name, seed):
        folder = write_adapter(tmp_path / f"{name}{seed}", MODEL, seed=seed)
        assert load_adapter(server, name, folder) == load_adapter(cold, name, folder)

    load_on_both("a", 1)
    load_on_both("b", 2)
    requests = [endless_request(prompt_ids(50), 20, n=2, model=name) for name in ("", "a", "b")]
    assert [hit_of(server, cold, request) for request in requests * 2] == [0, 0, 0, 48, 48, 48]
    load_on_both("a", 3)
    assert [hit_of(server, cold, request) for request in requests] == [48, 0, 48]
    replies = run_at_once(server, [changed(request, cache_salt="other") for request in requests])
    assert replies == [cold.run(request) for request in requests]
    assert len({reply.branches[0].tokens[0] for reply in replies}) == 3


@pytest.mark.parametrize(
    ("name", "mode", "flags"),
    [
        ("qwen3_5_text", {}, {"draft": "model", "max_batch_tokens": 23}),
        ("qwen3_5_text", {"quantize": "int8"}, {"draft": "self", "max_batch_tokens": 41}),
        ("qwen3_5_moe_text", {}, {"draft": "ngram", "plan_ahead": "always"}),
        full("qwen3_5_text", {"quantize": "int4"}, {"draft": "model", "tensor_parallel": 2}),
        full("qwen3_5_moe_text", {"quantize": "int8"}, {"draft": "self", "tensor_parallel": 2}),
        full("qwen3_next", {}, {"draft": "model", "plan_ahead": "always", "threads": 2}),
    ],
    ids=str,
)
def test_a_busy_server_gives_the_bits_of_a_calm_one(start_server, serve, tiny, name, mode, flags):
    model = MODEL if name == MODEL.family else families.model(name)
    if flags["draft"] == "model":
        flags = flags | {"draft": tiny(model.draft())}
    server = start_server(tiny(model), draft_tokens=3, kv_cache_tokens=24 * BLOCK, **mode, **flags)
    requests = [*crowd(), endless_request(prompt_ids(9), 60, sampling=REPETITIVE)]
    expected = [serve(tiny(model), **COLD, **mode).run(request) for request in requests]
    for _ in range(2):
        replies = server.run_together(requests)
        assert replies == expected
        assert_accepted_and_rejected(replies)
    wait_until_released(server)


def test_verify_passes_and_meets_every_kind_of_cut(start_server, tiny, bin_dir):
    server = start_server(tiny(MODEL), draft="self", draft_tokens=3, max_batch_tokens=48)
    result = Command(bin_dir)("verify", "--server", server.grpc_address, "--seed", 1)
    assert result.status == 0, result.out
    untested = set(re.findall(r"^(\w+) +\d+ +\d+ +untested", result.out, re.MULTILINE))
    assert untested <= {"batched", "combined"}, result.out  # Whether streams overlap is a matter of timing.
    assert re.search(r"^chunked .* same .* chunks seen: ", result.out, re.MULTILINE)
