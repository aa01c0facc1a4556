"""EAGLE heads compute what PyTorch does, are accepted once fitted, and change no bit."""

import re
from dataclasses import replace

import numpy as np
import pytest

from golden import eagle
from golden.cases import weights_digest
from support.examples import (
    GREEDY,
    REPETITIVE,
    SAMPLED,
    assert_accepted_and_rejected,
    draft_counts,
    endless_request,
    mixed_requests,
)
from support.faults import steps_held
from support.files import read_json
from support.observing import wait_for_metric
from support.reply import gather
from support.tiny_tokenizer import VOCABULARY, prompt_ids

EXPECTED = read_json(eagle.EXPECTED_PATH)
TOLERANCE = 1e-3  # The logits spread over several units, and are recorded to four decimals.
BF16_TOLERANCE = 0.1
ABSENT = -1e9  # The logit of an id that a head cannot guess.
HEADS = [*eagle.SEEDED, *eagle.FITTED]


@pytest.fixture
def start(start_server, tiny):
    """Starts the target with a head, which is a TinyHead or has a name in golden.eagle."""

    def run(head, **flags):
        folder = eagle.FOLDER / head if head in eagle.FITTED else tiny(eagle.SEEDED.get(head, head))
        return start_server(
            tiny(eagle.TARGET), draft=folder, **({"draft_tokens": eagle.DRAFT_TOKENS} | flags)
        )

    return run


@pytest.fixture
def spy(start, bin_dir):
    """Starts a server that logs its head's logits: see tests/draft_spy."""
    assert EXPECTED["weights_sha256"] == weights_digest(eagle.TARGET), (
        "the weights changed: run golden.eagle.make"
    )
    return lambda head, **flags: start(head, bin_dir=bin_dir.parent / "tests/spying", **flags)


def golden_request(known_tokens=0, **fields):
    """The recorded greedy sequence, with some of its output moved to the prompt."""
    prompt = eagle.PROMPT + EXPECTED["output"][:known_tokens]
    return endless_request(prompt, eagle.OUTPUT_TOKENS - known_tokens, sampling=GREEDY, **fields)


def check_guesses(server, head, *requests, tolerance=TOLERANCE):
    """Runs golden requests, compares every guess that they cause with PyTorch's, and gives the replies."""
    log_start = len(server.log)
    with steps_held(server):
        streams = [server.start(request) for request in requests]
        wait_for_metric(server, "open_requests", len(requests))
    replies = [gather(stream) for stream in streams]
    depths = set()
    for position, depth, logits in re.findall(
        r"^guess (\d+) (\d+) (.*)$", server.log[log_start:], re.MULTILINE
    ):
        expected = EXPECTED[head][str(int(position) - int(depth))][int(depth)]
        np.testing.assert_allclose(
            np.array(logits.split(), dtype=float)[eagle.RECORDED_IDS],
            [ABSENT if logit is None else logit for logit in expected],
            rtol=0,
            atol=tolerance,
            err_msg=f"guess {depth} of its step, at position {position}",
        )
        depths.add(int(depth))
    assert depths == set(range(eagle.DRAFT_TOKENS))
    for request, reply in zip(requests, replies, strict=True):
        known_tokens = len(request.prompt.token_ids.ids) - len(eagle.PROMPT)
        for branch in reply.branches.values():
            assert branch.ids == EXPECTED["output"][known_tokens:][: request.stopping.max_tokens]
    return replies


@pytest.mark.parametrize("head", HEADS)
def test_logits_agree_with_pytorch_after_rejections_and_cache_hits(spy, head):
    server = spy(head)
    accepted, rejected = draft_counts(check_guesses(server, head, golden_request()))
    assert rejected > 0
    assert accepted > 0 or head in eagle.SEEDED
    # These resume after blocks of the prompt, and after blocks that were written among rejected guesses.
    for known_tokens, cached_tokens in [(0, 32), (12, 48), (30, 64)]:
        (reply,) = check_guesses(server, head, golden_request(known_tokens))
        assert reply.usage.cached_prompt_tokens == cached_tokens


@pytest.mark.parametrize("head", eagle.FITTED)
def test_logits_after_blocks_that_another_sequence_left(spy, head):
    server = spy(head, kv_cache_tokens=96, max_context=96)
    server.run(endless_request(prompt_ids(70, seed=1), 20))  # Leaves rows of other tokens in every block.
    server.score(eagle.PROMPT[:32], prompt_ids(9, seed=2))  # Goes on differently, and never runs the head.
    (reply,) = check_guesses(server, head, golden_request())
    assert reply.usage.cached_prompt_tokens == 32


@pytest.mark.parametrize("head", eagle.FITTED)
@pytest.mark.parametrize(
    "flags", [{"max_batch_tokens": 7}, {"max_sequences": 1}, {"tensor_parallel": 2}], ids=str
)
def test_logits_after_block_copies(spy, head, flags):
    """Each choice but the first starts from a copy of the prompt's last block, in which the first goes on."""
    server = spy(head, **flags)
    check_guesses(server, head, golden_request(n=3))
    assert server.log.count("start\n") == 1


@pytest.mark.parametrize("head", eagle.FITTED)
def test_logits_after_a_preemption(spy, head):
    server = spy(head, kv_cache_tokens=128, max_context=128, no_prefix_cache=True)
    requests = [golden_request()] * 4
    check_guesses(server, head, *requests)
    assert server.log.count("start\n") > len(requests)


def share_accepted(server, sampling):
    requests = [endless_request(prompt_ids(8, seed), 40, seed=seed, sampling=sampling) for seed in range(12)]
    accepted, rejected = draft_counts(server.run_together(requests))
    return accepted / (accepted + rejected)


@pytest.mark.parametrize("head", eagle.FITTED)
def test_a_fitted_head_is_accepted_far_more_often_than_chance(start, head):
    unfitted = start(eagle.FITTED[head], draft_tokens=1)
    fitted = [start(head, draft_tokens=1, draft_low_bit=low_bit) for low_bit in (False, True)]
    for sampling in (GREEDY, SAMPLED):
        shares = [share_accepted(server, sampling) for server in fitted]
        unfitted_share = share_accepted(unfitted, sampling)
        print(head, sampling, "exact and low-bit:", shares, "unfitted:", unfitted_share)
        assert min(shares) > max(50 / VOCABULARY, 5 * unfitted_share)


@pytest.mark.parametrize("head", eagle.FITTED)
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"draft_tokens": 15, "max_batch_tokens": 19, "kv_cache_tokens": 320},
        {"tensor_parallel": 2},
        {"tensor_parallel": 2, "draft_low_bit": True},
    ],
    ids=str,
)
def test_a_head_changes_no_bit(serve, start, tiny, head, flags):
    requests = mixed_requests()
    expected = serve(tiny(eagle.TARGET), draft="none", no_prefix_cache=True).run_together(requests)
    server = start(head, **flags)
    batched = server.run_together(requests)
    assert batched == expected
    assert_accepted_and_rejected(batched)
    assert [server.run(request) for request in requests] == expected
    assert batched[0].fingerprint == expected[0].fingerprint


@pytest.mark.parametrize("low_bit", [False, True])
def test_a_head_shares_a_tied_embedding(start_server, tiny, low_bit):
    target, request = tiny(replace(eagle.TARGET, tied=True, layers=1)), golden_request()
    reply = start_server(
        target, draft=eagle.FOLDER / "fitted-eagle", draft_tokens=2, draft_low_bit=low_bit
    ).run(request)
    assert reply == start_server(target, draft="none").run(request)
    assert reply.usage.drafted_tokens > 0


@pytest.fixture
def on_cuda(bin_dir):
    if not (bin_dir.parent / "tests/emulated/lockstep").exists():
        pytest.skip("this build has no CUDA emulator")
    return {"device": "cuda", "max_context": 64, "kv_cache_tokens": 128, "max_sequences": 2}


@pytest.mark.parametrize("head", eagle.FITTED)
def test_logits_on_the_cuda_emulator(spy, on_cuda, head):
    server = spy(head, no_cuda_graphs=True, **on_cuda)
    request = endless_request(eagle.PROMPT, 2 + eagle.DRAFT_TOKENS, sampling=GREEDY)
    check_guesses(server, head, request, tolerance=BF16_TOLERANCE)


@pytest.mark.parametrize(("head", "ranks"), [("fitted-eagle", 2), ("fitted-eagle3", 1)])
def test_graphs_on_the_cuda_emulator_change_no_bit_and_no_guess(
    start, start_server, tiny, bin_dir, on_cuda, head, ranks
):
    flags = on_cuda | {"bin_dir": bin_dir.parent / "tests/emulated"}
    request = endless_request(prompt_ids(3), 12, sampling=REPETITIVE | {"temperature": 2})
    expected = start_server(tiny(eagle.TARGET), draft="none", no_cuda_graphs=True, **flags).run(request)
    launched = start(head, no_cuda_graphs=True, **flags).run(request)
    replayed = start(head, tensor_parallel=ranks, **flags).run(request)
    assert replayed == launched == expected
    assert draft_counts([replayed]) == draft_counts([launched])
    assert_accepted_and_rejected([replayed])
