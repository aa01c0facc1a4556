"""Random requests on randomly set servers equal the plain run. A test's seed replays it."""

import random

import pytest

import families
from support.client import score_request
from support.examples import changed, predicting
from support.expected_text import expected_outcome, outcome_of
from support.marks import full
from support.random_requests import LONGEST_OUTPUT, LONGEST_PROMPT, random_request, some_of
from support.tiny_model import FAMILIES, TinyModel


def random_flags(draw, draft_model):
    return {"draft": draw.choice([draft_model, draft_model, "ngram", "self", "auto"])} | some_of(
        draw,
        draft_tokens=draw.randint(1, 15),
        max_batch_tokens=draw.randint(1, 80),
        max_sequences=draw.randint(1, 6),
        kv_cache_tokens=draw.randint(LONGEST_PROMPT + LONGEST_OUTPUT + 16, 400),
        no_prefix_cache=True,
        threads=draw.randint(2, 3),
        cpu_kernels="portable",
        tensor_parallel=2,
    )


def with_random_drafting(draw, request, ids):
    if draw.random() < 0.3:
        request = predicting(request, ids, wrong_at=draw.randrange(len(ids) + 1))
    return changed(request, **some_of(draw, max_draft_tokens=draw.randint(0, 5)))


def scoring(request, ids):
    names = ("sampling", "stopping", "logprobs", "return_routed_experts", "routed_experts_prompt_start")
    shared = {name: getattr(request, name) for name in names}
    if request.HasField("constraint"):
        shared["constraint"] = request.constraint
    return score_request(list(request.prompt.token_ids.ids), ids, **shared)


def resuming(request, choice, cut):
    return changed(request, n=1, best_of=0, first_index=choice.index, resume_token_ids=choice.ids[:cut])


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(16, 200))]
)
def test_random_requests_equal_the_plain_run(serve, start_server, tiny, seed):
    check_random_requests(serve, start_server, tiny, TinyModel(list(FAMILIES)[seed % len(FAMILIES)]), seed)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 15))])
def test_random_requests_with_experts_equal_the_plain_run(serve, start_server, tiny, seed):
    names = ["glm4_moe", "gpt_oss", "qwen3_moe", "granitemoe", "mixtral"]
    check_random_requests(serve, start_server, tiny, families.model(names[seed % len(names)]), seed)


# None of these seeds draws the portable kernels, which are slow.
@pytest.mark.parametrize("seed", [8, *map(full, (0, 3, 7, 18, 20))])
@pytest.mark.usefixtures("no_lost_worker")
def test_random_requests_with_recurrent_layers_equal_the_plain_run(serve, start_server, tiny, seed):
    names = ["qwen3_5_text", "qwen3_next", "qwen3_5_moe_text"]
    check_random_requests(serve, start_server, tiny, families.model(names[seed % len(names)]), seed)


def check_random_requests(serve, start_server, tiny, model, seed):
    draw = random.Random(seed)
    plain = serve(tiny(model), draft="none", no_prefix_cache=True)
    server = start_server(tiny(model), **random_flags(draw, tiny(model.draft())))

    has_experts = plain.get_model().HasField("experts")
    requests = [random_request(draw, has_experts) for _ in range(16)]
    expected = [plain.run(request) for request in requests]
    choices = [
        draw.choice(sorted(reply.branches.values(), key=lambda each: each.index)) for reply in expected
    ]
    pairs = list(zip(requests, choices, strict=True))
    for request, choice in pairs:
        assert outcome_of(choice) == expected_outcome(request, choice.ids)

    cuts = [draw.randrange(len(choice.tokens)) for choice in choices]
    replies = server.run_together(
        each
        for (request, choice), cut in zip(pairs, cuts, strict=True)
        for each in (
            with_random_drafting(draw, request, choice.ids),
            scoring(request, choice.ids),
            resuming(request, choice, cut),
        )
    )
    assert replies[0::3] == expected
    for (request, choice), cut, scored, resumed in zip(
        pairs, cuts, replies[1::3], replies[2::3], strict=True
    ):
        assert resumed.only.tokens == choice.tokens[cut:]
        if request.HasField("logprobs"):
            assert scored.only.tokens == choice.tokens
