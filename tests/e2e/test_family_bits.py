"""Each family keeps the promise: batches, drafts, the cache and ranks change no bit."""

import re

import numpy as np
import pytest

import families
from golden import family_cases
from support.client import score_request
from support.examples import GREEDY, SAMPLED, assert_same_model, endless_request, refused
from support.files import write_tensors
from support.marks import full
from support.tiny_tokenizer import prompt_ids

ROUTING = ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "glm4_moe", "gemma4_text"]
QUICK = ["granitemoe", "gpt_oss", "glm4_moe", "gemma4_text", "phi3", "qwen3_5_text", "qwen3_next"]
REQUESTS = [
    endless_request(prompt_ids(1), 24, sampling=GREEDY),
    endless_request(prompt_ids(37, 1), 24, n=2, sampling=SAMPLED, logprobs={"row": True}),
    score_request(prompt_ids(70, 2), prompt_ids(9, 3), logprobs={"prompt_from": 1, "top": 3}),
]
BUSY = {"draft": "self", "draft_tokens": 3, "max_batch_tokens": 48}


def assert_same_replies(server, alone):
    expected = [alone.run(request) for request in REQUESTS]
    replies = server.run_together(REQUESTS)
    assert replies == expected
    assert server.get_model().fingerprint == alone.get_model().fingerprint
    return replies


@pytest.fixture
def alone(start_server):
    return lambda folder, **flags: start_server(folder, draft="none", no_prefix_cache=True, **flags)


# The models have 4 query heads and 2 key heads, so from 3 ranks on some ranks hold the same keys.
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((family, 3) if family in QUICK else full(family, 3) for family in families.NAMES),
        *(full(family, ranks) for family in families.NAMES for ranks in (1, 2, 4)),
        *(
            case
            for name in ("olmo2/one_large_key_head", "gpt_oss/large_down_biases")
            for case in (full(name, 2), (name, 4))
        ),
        *(full(name, 2) for name in families.names_in("VARIANTS") if "/heads_of" in name),
        *(full(name, 5) for name in families.names_in("VARIANTS") if name.endswith("/ragged")),
        full("gemma4_text/largest_heads", 2),
        full("glm4_moe/two_shared_experts", 4),
    ],
)
def test_batches_drafts_the_cache_and_ranks_change_no_bit(alone, start_server, tiny, name, ranks):
    folder = tiny(families.model(name))
    server = start_server(folder, tensor_parallel=ranks, **BUSY)
    replies = assert_same_replies(server, alone(folder))
    assert replies[0].usage.accepted_draft_tokens > 0
    again = server.run(REQUESTS[1])
    assert again == replies[1]
    assert again.usage.cached_prompt_tokens > 0


@pytest.mark.parametrize(
    ("family", "heads", "kv_heads", "ranks"),
    [
        ("qwen3_moe", 8, 4, 8),
        full("qwen3_moe", 16, 4, 16),
        full("gemma4_text", 16, 2, 16),
        full("olmo2", 12, 3, 7),
        full("phi3", 8, 2, 5),
        full("gpt_oss", 8, 1, 6),
    ],
)
def test_many_ranks_share_few_key_heads(alone, start_server, tiny, family, heads, kv_heads, ranks):
    model = families.model(family).sized(heads=heads, kv_heads=kv_heads, head_size=16)
    folder = tiny(model.having(head_dim=16))
    server = start_server(folder, tensor_parallel=ranks, **BUSY)
    assert len(server.workers) == ranks
    assert_same_replies(server, alone(folder))


@pytest.mark.parametrize(
    ("family", "draft", "flags"),
    [
        ("gpt_oss", "gpt_oss", {}),
        full("gemma4_text", "gemma4_text", {"tensor_parallel": 2, "draft_low_bit": True}),
        full("glm4_moe", "phi3", {"tensor_parallel": 3}),
        full("llama", "granitemoe", {"draft_low_bit": True}),
    ],
)
def test_any_family_may_draft(alone, start_server, tiny, family, draft, flags):
    folder = tiny(families.model(family))
    server = start_server(folder, draft=tiny(families.model(draft).draft()), draft_tokens=3, **flags)
    usage = assert_same_replies(server, alone(folder))[0].usage
    assert (usage.accepted_draft_tokens if draft == family else usage.drafted_tokens) > 0


def test_sinks_count_once_far_past_the_window(alone, start_server, tiny):
    name = "gpt_oss/large_sinks"
    folder, prompt = tiny(families.model(name)), family_cases.input_ids(name)
    request = endless_request(prompt, 24, sampling=GREEDY)
    plain = alone(folder)
    decoded = plain.run(request)
    assert start_server(folder, **BUSY).run(request) == decoded
    scored = plain.score(prompt, decoded.only.ids, sampling=GREEDY, logprobs={"top": 3})
    assert scored.only.tokens == decoded.only.tokens


# ---- Ties in the router


def tied_router(family, group):
    """Three experts a token, and routers that cannot tell the experts of each `group` apart.

    Logits are far from 0, and where the router has a bias, all are very negative.
    """
    model = families.model(family).sized(fused=True).having(num_experts_per_tok=3)
    tensors = model.tensors()
    routers = [
        name for name in tensors if re.search(r"\.(gate|router|router\.proj)\.\w*(weight|bias)$", name)
    ]
    assert routers
    for name in routers:
        copies = tensors[name][np.arange(len(tensors[name])) // group * group]
        tensors[name] = (copies * 64 if name.endswith("weight") else copies - 512).astype(copies.dtype)
    return model, tensors


@pytest.mark.parametrize("family", ROUTING)
def test_a_tie_goes_to_the_lower_expert(alone, start_server, tmp_path, family):
    model, tensors = tied_router(family, group=100)
    write_tensors(model.write(tmp_path / "tied"), tensors)
    for name in tensors:
        if ".experts." in name:
            tensors[name][3:] *= -1
    write_tensors(model.write(tmp_path / "others changed"), tensors)
    expected = [alone(tmp_path / "tied").run(REQUESTS[2])]
    assert np.isfinite([token.logprobs.raw for token in expected[0].prompt_tokens]).all()
    assert [start_server(tmp_path / "others changed", tensor_parallel=2).run(REQUESTS[2])] == expected


@pytest.mark.full
@pytest.mark.parametrize("family", ROUTING)
def test_a_tie_across_the_cut_changes_no_bit(alone, start_server, tmp_path, family):
    model, tensors = tied_router(family, group=2)
    write_tensors(model.write(tmp_path), tensors)
    replies = assert_same_replies(start_server(tmp_path, tensor_parallel=2, **BUSY), alone(tmp_path))
    assert np.isfinite([token.row for token in replies[1].branches[0].tokens]).all()


# ---- longrope. The original context is 32, and the whole one 1024.

LONGROPE = families.model("phi3/long_factors")


def test_longrope_keeps_to_the_original_context_by_default(start_server, failed_start, tiny):
    short, long = start_server(tiny(LONGROPE)), start_server(tiny(LONGROPE), longrope="long")
    assert [server.get_model().limits.context_tokens for server in (short, long)] == [32, 1024]
    assert short.get_model().fingerprint != long.get_model().fingerprint
    request = endless_request(prompt_ids(8), 8)
    assert short.run(request) != long.run(request)
    assert start_server(tiny(LONGROPE), longrope="short").run(request) == short.run(request)
    with refused("prompt"):
        short.score(prompt_ids(33), logprobs={"prompt_from": 1})
    assert "--longrope" in failed_start(tiny(LONGROPE), max_context=33)


def test_long_factors_hold_at_every_position(alone, start_server, tiny):
    prompt = prompt_ids(24)
    server = start_server(tiny(LONGROPE), longrope="long", **BUSY)
    generated = server.run(endless_request(prompt, 24, logprobs={"top": 3, "prompt_from": 1}))
    tokens = generated.prompt_tokens + generated.only.tokens
    cached = server.run(endless_request(prompt, 24))
    assert cached.only == generated.only
    assert cached.usage.cached_prompt_tokens > 0
    for context in (24, 48):
        other = alone(tiny(LONGROPE), longrope="long", max_context=context)
        ids = (prompt + generated.only.ids)[:context]
        assert other.score(ids, logprobs={"top": 3, "prompt_from": 1}).prompt_tokens == tokens[: context - 1]


# ---- --dtype


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "gpt_oss", full("qwen3_moe/fused"), full("granitemoe"), full("gemma4_text")]
)
@pytest.mark.parametrize("dtype", ["bfloat16", full("float16")])
def test_experts_are_cast_at_load(start_server, tiny, name, dtype):
    model = families.model(name)
    cast = start_server(tiny(model, dtype="float32"), dtype=dtype, tensor_parallel=2)
    assert_same_model(cast, start_server(tiny(model, dtype=dtype)))


def test_a_cast_spares_glms_correction_as_in_transformers(start_server, tiny):
    model = families.model("glm4_moe")
    family_cases.check(start_server(tiny(model, dtype="float32"), dtype="bf16"), "glm4_moe")
