"""Drafters and recurrent layers. A drafter's wrong state changes no bit, and shows only in its guesses."""

import re
from dataclasses import replace

import pytest

from support.examples import (
    REPETITIVE,
    SAMPLED,
    assert_accepted_and_rejected,
    draft_counts,
    endless_request,
    mixed_requests,
)
from support.faults import kill_workers
from support.observing import metrics, wait_for_metric
from support.reply import gather
from support.tiny_head import TinyHead
from support.tiny_hybrid import Hybrid
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

HYBRID = Hybrid("qwen3_5_text")
# Two recurrent layers of 16 heads of 128 x 128 floats: a little over 2 MiB a state.
LARGE_STATES = replace(HYBRID, value_heads=16, key_size=128, value_size=128)
STATES_LINE = r"states may take (\d+) MiB, at ([\d.]+) MiB each: (\d+) for sequences(.*), and (\d+) for snap"


@pytest.fixture
def undrafted(serve, tiny):
    return lambda model, **flags: serve(tiny(model), draft="none", no_prefix_cache=True, **flags)


def check_bits(server, reference):
    """Runs requests together, and again from the cache. Gives the replies."""
    requests = mixed_requests()
    expected = reference.run_together(requests)
    replies = server.run_together(requests) + server.run_together(requests)
    assert replies == 2 * expected
    assert replies[-1].usage.cached_prompt_tokens > 0
    return replies


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"tensor_parallel": 2, "max_batch_tokens": 23},
        {"kv_cache_tokens": 400, "max_context": 400, "state_memory_mib": 1, "draft_tokens": 15},
    ],
    ids=["plain", "ranks", "cramped"],
)
def test_a_model_that_drafts_for_itself_is_always_right(start_server, tiny, undrafted, flags):
    server = start_server(tiny(HYBRID), draft=tiny(HYBRID), **({"draft_tokens": 4} | flags))
    requests = mixed_requests()
    requests += [endless_request(prompt_ids(70), 30, n=3, sampling=SAMPLED)]
    expected = undrafted(HYBRID).run_together(requests)
    for _ in range(2):
        replies = server.run_together(requests)
        assert replies == expected
        accepted, rejected = draft_counts(replies)
        assert (accepted > 150, rejected) == (True, 0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_self_drafter_is_mostly_right(start_server, tiny, undrafted, ranks):
    mode = {"quantize": "int4", "activations": "int8"}  # Then only the drafter's head is rounded further.
    server = start_server(tiny(HYBRID), draft="self", draft_tokens=3, tensor_parallel=ranks, **mode)
    accepted, rejected = draft_counts(check_bits(server, undrafted(HYBRID, **mode)))
    assert 0 < 3 * rejected < accepted


def expected_counts(drafter, prompt, output, sampling, length):
    """What is accepted and rejected if each draft is what the drafter generates when it is served itself."""
    accepted, drafted, done = 0, 0, 1  # The step that ends a prompt has no draft.
    while done < len(output) - 1:
        count = min(length, len(output) - done - 1)
        guesses = drafter.run(endless_request(prompt + output[:done], count, sampling=sampling)).only.ids
        right = next((i for i, guess in enumerate(guesses) if guess != output[done + i]), count)
        accepted, drafted, done = accepted + right, drafted + count, done + right + 1
    return accepted, drafted - accepted


@pytest.mark.parametrize(
    ("target", "drafter", "sampling"),
    [
        (HYBRID, HYBRID.draft(), SAMPLED),
        (TinyModel("mistral"), HYBRID, REPETITIVE | {"temperature": 2}),
        (HYBRID, TinyModel(), REPETITIVE | {"temperature": 2}),
    ],
    ids=["hybrid-for-hybrid", "hybrid-for-sliding", "dense-for-hybrid"],
)
def test_a_draft_model_guesses_what_it_would_generate(
    start_server, tiny, undrafted, target, drafter, sampling
):
    server = start_server(tiny(target), draft=tiny(drafter), draft_tokens=3)
    prompt = prompt_ids(70)
    for turn in range(2):
        request = endless_request(prompt, 60, sampling=sampling)
        reply = server.run(request)
        assert reply == undrafted(target).run(request)
        assert (reply.usage.cached_prompt_tokens > 0) == (turn > 0)
        assert_accepted_and_rejected([reply])
        assert draft_counts([reply]) == expected_counts(
            undrafted(drafter), prompt, reply.only.ids, sampling, 3
        )
        prompt = prompt[:-4] + reply.only.ids + prompt_ids(9, seed=turn)
    check_bits(server, undrafted(target))


def test_a_low_bit_draft_model_guesses_alike_on_all_ranks(start_server, tiny, undrafted):
    server = start_server(tiny(), draft=tiny(HYBRID), draft_low_bit=True, draft_tokens=3, tensor_parallel=2)
    assert_accepted_and_rejected(check_bits(server, undrafted(TinyModel())))


@pytest.mark.parametrize(("kind", "layers"), [("eagle", 3), ("eagle3", 7)])
def test_an_eagle_head_changes_no_bit(start_server, tiny, undrafted, kind, layers):
    target = replace(HYBRID, layers=layers)
    server = start_server(tiny(target), draft=tiny(TinyHead(kind, hidden=target.hidden)), draft_tokens=3)
    assert_accepted_and_rejected(check_bits(server, undrafted(target)))


# ---- Memory


def logged_states(server):
    """Sequences, snapshots, and what the line says of --max-sequences. It must be one that adds up."""
    mib, each, sequences, remark, snapshots = re.findall(STATES_LINE, server.log)[-1]
    assert int(mib) >= float(each) * (int(sequences) + int(snapshots))
    return int(sequences), int(snapshots), remark


def test_the_default_gives_every_sequence_a_state(start_server, tiny):
    server = start_server(tiny(HYBRID), max_sequences=20)
    assert logged_states(server) == (20, 60, "")
    assert metrics(server.http_url)["states"] == 80


def test_the_least_budget_serves_one_sequence_and_less_is_refused(
    start_server, failed_start, tiny, undrafted
):
    folder = tiny(LARGE_STATES)
    assert "--state-memory-mib: 2 is too little, since one sequence needs 3 MiB" in failed_start(
        folder, state_memory_mib=2
    )
    assert "one sequence needs 5 MiB" in failed_start(folder, draft=folder, state_memory_mib=3)
    server = start_server(folder, state_memory_mib=3, draft="self")
    assert logged_states(server) == (1, 0, ", which lowers --max-sequences from 256")
    requests = [endless_request(prompt_ids(length), 5, n=2) for length in (40, 1)]
    assert server.run_together(requests) == undrafted(LARGE_STATES).run_together(requests)


def test_a_model_without_states_ignores_the_flag(start_server, tiny):
    assert "recurrent" not in start_server(tiny(), state_memory_mib=1 << 20).log


def test_a_budget_past_the_free_memory_is_refused_only_at_the_first_start(
    start_server, failed_start, tiny, undrafted, faults
):
    flags = {"state_memory_mib": 64, "draft": "none"} | faults.flags
    faults.set_free_memory(1 << 30)
    server = start_server(tiny(HYBRID), **flags)
    sequences = logged_states(server)[0]
    faults.set_free_memory(4 << 20)
    assert "--state-memory-mib: 64 is more than the 4 MiB that are free" in failed_start(
        tiny(HYBRID), **flags
    )

    requests = [endless_request(prompt_ids(20, seed=seed), 30) for seed in range(12)]
    faults.stop_at("step")
    streams = [server.start(request) for request in requests]
    faults.wait_at("step")
    wait_for_metric(server, "open_requests", len(requests))
    kill_workers(server)
    assert [gather(stream) for stream in streams] == undrafted(HYBRID).run_together(requests)
    assert logged_states(server)[0] < len(requests) < sequences
