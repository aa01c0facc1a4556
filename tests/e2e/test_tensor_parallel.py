"""The number of ranks changes no bit, even where nothing divides evenly among them."""

import signal

import pytest

from support.client import generate_request, score_request
from support.reply import gather
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

# Five key-value heads, and a vocabulary that is a prime.
UNEVEN = {"hidden": 160, "heads": 10, "kv_heads": 5, "intermediate": 224, "vocabulary": 523}
MODELS = {
    "qwen2": TinyModel("qwen2", tied=False, shards=3, **UNEVEN),
    "qwen3": TinyModel("qwen3", tied=True, **UNEVEN),
    "gpt2": TinyModel("gpt2", **(UNEVEN | {"heads": 5})),
}
ENDLESS = {"stopping": {"ignore_eos": True}}
REQUESTS = [
    generate_request(prompt_ids(1), 24, seed=1, sampling={"temperature": 0}, logprobs={"top": 5}, **ENDLESS),
    generate_request(
        prompt_ids(37, 1),
        24,
        seed=2,
        n=2,
        sampling={"top_p": 0.9, "frequency_penalty": 0.5},
        logprobs={"row": True},
        **ENDLESS,
    ),
    score_request(prompt_ids(70, 2), prompt_ids(9, 3), logprobs={"prompt_from": 1, "top": 3}),
]


@pytest.mark.parametrize(
    ("family", "ranks", "draft"),
    [
        *(("qwen2", ranks, draft) for ranks in (1, 2, 3, 4) for draft in ("model", "self")),
        ("qwen2", 7, "model"),
        ("qwen3", 3, "self"),
        ("qwen3", 5, "low-bit model"),
        ("gpt2", 2, "model"),
        ("gpt2", 4, "self"),
    ],
)
def test_ranks_and_drafts_change_no_bit(serve, start_server, tiny, family, ranks, draft):
    model = MODELS[family]
    alone = serve(tiny(model), draft="none", no_prefix_cache=True)
    group = start_server(
        tiny(model),
        tensor_parallel=ranks,
        draft="self" if draft == "self" else tiny(model.draft()),
        draft_low_bit=draft == "low-bit model",
        draft_tokens=3,
        max_batch_tokens=48,
    )
    replies = group.run_together(REQUESTS)
    assert replies == [alone.run(request) for request in REQUESTS]
    assert replies[0].usage.accepted_draft_tokens > 0
    assert len(group.workers) == group.get_model().tensor_parallel == ranks
    assert group.get_model().fingerprint == alone.get_model().fingerprint


@pytest.mark.full
@pytest.mark.parametrize("ranks", [6, 8, 9, 10])
def test_every_size_up_to_the_query_heads(serve, start_server, tiny, ranks):
    folder = tiny(MODELS["qwen3"])
    alone = serve(folder, draft="none", no_prefix_cache=True)
    group = start_server(folder, tensor_parallel=ranks, draft="self", draft_tokens=3)
    assert group.run_together(REQUESTS) == [alone.run(request) for request in REQUESTS]


def test_size_that_cannot_work_is_refused_with_those_that_can(failed_start, tiny):
    log = failed_start(tiny(MODELS["qwen2"]), tensor_parallel=11)
    assert "--tensor-parallel" in log
    assert "1 to 10" in log


def test_stream_outlives_a_lost_rank(serve, start_server, tiny):
    model = tiny(MODELS["qwen2"])
    request = generate_request(prompt_ids(5), 400, seed=3, logprobs={"top": 2}, **ENDLESS)
    group = start_server(model, tensor_parallel=3, draft="self", draft_tokens=2)
    victim = group.workers[1]
    stream = group.start(request)
    first = next(stream)
    victim.send_signal(signal.SIGKILL)
    assert gather([first, *stream]) == serve(model, draft="none", no_prefix_cache=True).run(request)
    wait_until(lambda: len(group.workers) == 3 and victim not in group.workers, "a new group")
