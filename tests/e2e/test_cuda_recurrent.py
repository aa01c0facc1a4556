"""Models with recurrent layers through the CUDA back end, on the emulator of tests/cuda.

test_cuda_families.py compares each family with transformers.
"""

import pytest

import families
from golden.routing import score_with_routing
from support.examples import SAMPLED, assert_accepted_and_rejected, endless_request, predicting
from support.tiny_tokenizer import prompt_ids

SMALL = {"hidden": 64, "heads": 2, "kv_heads": 1, "value_size": 32}
DENSE = families.model("qwen3_5_text").sized(**SMALL, intermediate=64)
MIXTURE = families.model("qwen3_5_moe_text").sized(**SMALL, layers=2)
FLAGS = {"max_context": 160, "kv_cache_tokens": 512, "max_sequences": 3, "frozen_seconds": 600}
PLAIN = {"draft": "none", "no_prefix_cache": True, "no_cuda_graphs": True}

# The first reaches beyond the rows that a span's own blocks convolve. The second is shorter than the window.
PROMPTS = [prompt_ids(length, seed=length) for length in (70, 1, 13)]
REQUESTS = [endless_request(prompt, 12, sampling=SAMPLED) for prompt in PROMPTS]


@pytest.fixture
def start(start_server, emulated_dir, tiny):
    return lambda model, **flags: start_server(
        tiny(model), bin_dir=emulated_dir, device="cuda", **FLAGS, **flags
    )


@pytest.mark.parametrize(
    ("model", "ranks"),
    [
        pytest.param(DENSE, 2, id="dense-2"),
        pytest.param(MIXTURE, 1, id="experts-1"),
        pytest.param(DENSE, 1, id="dense-1", marks=pytest.mark.full),
        pytest.param(MIXTURE, 2, id="experts-2", marks=pytest.mark.full),
    ],
)
def test_batches_drafts_snapshots_scoring_and_ranks_change_no_bit(start, model, ranks):
    plain = start(model, **PLAIN)
    expected = [plain.run(request) for request in REQUESTS]
    first = expected[0].only
    next_turn = endless_request(PROMPTS[0] + first.ids + prompt_ids(3), 4, sampling=SAMPLED)

    server = start(model, draft="self", draft_tokens=3, tensor_parallel=ranks, max_batch_tokens=45)
    drafted = server.run_together(REQUESTS)
    assert drafted == expected
    assert_accepted_and_rejected(drafted)

    cached = server.run(next_turn)
    assert cached == plain.run(next_turn)
    assert cached.usage.cached_prompt_tokens == 80  # A snapshot within the output.

    guessed = server.run(predicting(REQUESTS[0], first.ids, wrong_at=3))
    assert guessed == expected[0]
    assert guessed.usage.cached_prompt_tokens == 64
    assert_accepted_and_rejected([guessed])

    assert (
        server.score(PROMPTS[0], first.ids, sampling=SAMPLED, logprobs={"top": 3}).only.tokens == first.tokens
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("heads", "kv_heads", "served"), [(8, 2, 1), (16, 2, 2), (16, 4, 2), (24, 4, 3), (32, 2, 4)]
)
def test_the_published_heads_are_as_near_to_fp32_as_transformers_in_bf16(
    start, tiny, heads, kv_heads, served
):
    """Only the recurrent layer has fewer key heads. Each serves the published number of value heads."""
    from golden import bf16_errors

    model = DENSE.sized(layers=2, heads=heads, kv_heads=kv_heads, head_size=256)
    model = model.sized(value_heads=2 * served, key_size=128, value_size=128)
    ids = prompt_ids(40)
    logprobs, routing = score_with_routing(start(model, **PLAIN), ids)
    figures = bf16_errors.measure(tiny(model), ids, logprobs, routing)
    assert bf16_errors.is_no_worse(figures), figures


def test_a_key_size_that_the_kernels_lack_is_refused(failed_start, emulated_dir, tiny):
    log = failed_start(tiny(DENSE.sized(key_size=160)), bin_dir=emulated_dir, device="cuda", **FLAGS)
    assert "key size 160 of a recurrent layer" in log
    assert "--device cpu" in log
