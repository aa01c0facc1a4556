"""The models of tests/families, served through the CUDA back end on the emulator."""

import numpy as np
import pytest

import families
from golden import family_cases
from golden.cases import FOLDER
from golden.routing import count_flips, most_flips, routing_of, score_with_routing
from support.examples import GREEDY, SAMPLED, changed, draft_counts, endless_request
from support.files import read_json
from support.tiny_tokenizer import prompt_ids

FLAGS = {
    "device": "cuda",
    "max_context": 160,
    "kv_cache_tokens": 512,
    "max_sequences": 2,
    "frozen_seconds": 600,
}
PLAIN = {"draft": "none", "no_prefix_cache": True, "no_cuda_graphs": True}
BF16 = read_json(FOLDER / "cuda_errors.json")["families"]

# They have sizes of heads that no family's MODEL has.
HEAD_VARIANTS = ["gemma4_text/largest_heads", "gemma4_text/global_key_heads_need_k_eq_v"]


def quick_only(quick, names):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.full) for name in names]


@pytest.fixture
def start(start_server, emulated_dir, tiny):
    def go(name, **flags):
        model = families.model(name)
        return start_server(tiny(model), bin_dir=emulated_dir, **(FLAGS | dict(model.flags) | flags))

    return go


@pytest.mark.parametrize(
    "family", quick_only(["gemma4_text", "glm4_moe", "gpt_oss", "qwen3_5_text", "qwen3_5_moe_text"], BF16)
)
def test_the_median_error_and_the_flips_are_within_those_of_transformers_in_bf16(start, family):
    fp32, bf16 = family_cases.expected(family), BF16[family]
    assert bf16["digest"] == fp32["digest"], "the model changed: run golden.cuda_errors"
    logprobs, routing = score_with_routing(start(family, **PLAIN), fp32["ids"])
    assert np.median(np.abs(np.subtract(logprobs, fp32["logprobs"]))) <= bf16["median_nats"]
    assert bool(routing) == ("flips" in bf16)
    if routing:
        assert count_flips(routing.experts, routing_of(fp32)) <= most_flips(bf16["flips"])


@pytest.mark.full
@pytest.mark.parametrize("name", [*families.NAMES, *HEAD_VARIANTS])
def test_with_the_routing_replayed_every_error_is_within_that_of_transformers_in_bf16(start, tiny, name):
    from golden import bf16_errors

    ids = prompt_ids(family_cases.MODEL_TOKENS)
    logprobs, routing = score_with_routing(start(name, **PLAIN), ids)
    figures = bf16_errors.measure(tiny(families.model(name)), ids, logprobs, routing)
    print(name, figures)
    assert bf16_errors.is_no_worse(figures)


@pytest.mark.parametrize("name", quick_only(["gpt_oss"], [*families.NAMES, *HEAD_VARIANTS]))
def test_drafts_graphs_the_cache_and_ranks_beyond_the_key_heads_change_no_bit(start, name):
    plain = start(name, **PLAIN)
    routed, prompt = plain.get_model().HasField("experts"), prompt_ids(37, seed=1)
    fields = {"sampling": SAMPLED, "logprobs": {"top": 3}, "return_routed_experts": routed}
    requests = [
        endless_request(prompt, 8, **fields),
        endless_request(prompt_ids(2), 12, sampling=GREEDY, return_routed_experts=routed),
    ]
    expected = [plain.run(request) for request in requests]
    assert plain.score(prompt, expected[0].only.ids, **fields).only.tokens == expected[0].only.tokens

    model = families.model(name)
    for ranks in 1, min(model.kv_heads + 1, model.heads):
        server = start(name, draft="self", draft_tokens=3, tensor_parallel=ranks, max_batch_tokens=24)
        replies = server.run_together(requests)
        assert replies == expected
        assert draft_counts(replies)[0] > 0
        # Positions that report their experts would run again.
        cached = server.run(changed(requests[0], routed_experts_prompt_start=32 if routed else 0))
        assert cached.only == expected[0].only
        assert cached.usage.cached_prompt_tokens > 0
