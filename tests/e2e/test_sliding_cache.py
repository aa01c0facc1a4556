"""Sliding layers keep only their window in the cache, which changes what fits and nothing else."""

import functools

import pytest

import families
from golden import eagle
from support.admin import load
from support.client import score_request
from support.examples import (
    PENALISED,
    assert_accepted_and_rejected,
    draft_counts,
    endless_request,
    mixed_requests,
    predicting,
)
from support.faults import kill_workers, steps_held, wait_until_ready
from support.files import edit_json
from support.observing import metrics, wait_for_metric
from support.reply import gather
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

BLOCK = 16
SLIDING, FULL = "sliding_attention", "full_attention"


def with_layers(*layer_types, window=8):
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": list(layer_types)}


MODELS = {
    "all slide": (TinyModel("mistral"), {"sliding_window": 8}),
    "one in four is full": (TinyModel("qwen2", layers=4), with_layers(SLIDING, FULL, SLIDING, SLIDING)),
    "a wide window": (TinyModel("qwen2", layers=3), with_layers(SLIDING, SLIDING, FULL, window=34)),
    "uneven ranks": (TinyModel("qwen2", heads=6, kv_heads=3), with_layers(FULL, SLIDING, window=17)),
    "padded": (TinyModel("qwen2", layers=19, head_size=64), with_layers(FULL, *[SLIDING] * 18)),
    "for CUDA": (TinyModel("qwen2", heads=2, kv_heads=1, head_size=64), with_layers(SLIDING, FULL)),
    "for EAGLE": (TinyModel("mistral", layers=8), {"sliding_window": 8}),
}
NARROW = ["all slide", "one in four is full"]
SLIDING_MODELS = [*NARROW, "a wide window"]


def position_bytes(name):
    model, _ = MODELS[name]
    return model.layers * 2 * model.kv_heads * model.head_size * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Gives the folder of one of MODELS. With `blur`, it is a draft model for that."""

    @functools.cache
    def write(name, blur=0.0):
        model, changes = MODELS[name]
        path = model.draft(blur).write(tmp_path_factory.mktemp("model"))
        edit_json(path / "config.json", **changes)
        return path

    return write


@pytest.fixture
def cold(serve, folder):
    return lambda name: serve(folder(name), draft="none", no_prefix_cache=True)


@pytest.mark.parametrize("name", NARROW)
def test_rollbacks_and_hits_at_every_length_lose_no_key(start_server, folder, cold, name):
    server = start_server(folder(name), draft=folder(name, blur=0.3), draft_tokens=5)
    prompt = prompt_ids(3)
    request = endless_request(prompt, 64)
    reply = server.run(request)
    assert reply == cold(name).run(request)
    accepted, rejected = draft_counts([reply])
    assert 0 < accepted < rejected

    text = prompt + reply.only.ids
    for length in range(len(text), 0, -1):
        request = endless_request(text[:length], 7, seed=length)
        reply = server.run(request)
        assert reply == cold(name).run(request)
        assert reply.usage.cached_prompt_tokens == (length - 1) // BLOCK * BLOCK


@pytest.mark.parametrize(("name", "context"), [("all slide", 1024), ("one in four is full", 368)])
def test_a_cache_too_small_for_every_position_serves_long_sequences(
    start_server, folder, cold, name, context
):
    """Of 8 blocks, the window takes 3. What the sliding layers leave of the others goes to the full one."""
    server = start_server(folder(name), draft="ngram", kv_cache_tokens=8 * BLOCK)
    assert server.get_model().limits.context_tokens == context
    assert metrics(server.http_url)["kv_blocks"] == 8
    prompt = prompt_ids(context - 100)
    requests = [
        endless_request(prompt, 100, sampling=PENALISED),
        endless_request(prompt[:21], context - 21, n=2),
        score_request(prompt, prompt_ids(100, 1), prompt_ids(40, 2), logprobs={"prompt_from": 0}),
    ]
    assert server.run_together(requests) == cold(name).run_together(requests)
    wait_for_metric(server, "kv_used_blocks", 0)


@pytest.mark.parametrize("name", ["gemma3_text", "gemma4_text/shared_kv", "gpt_oss"])
def test_a_family_outgrows_the_cache_with_the_bits_of_a_roomy_one(start_server, tiny, name):
    model = tiny(families.model(name))
    server = start_server(model, draft="self", draft_tokens=5, kv_cache_tokens=12 * BLOCK)
    request = endless_request(prompt_ids(12 * BLOCK + 3), 20, n=2)
    first, second = server.run(request), server.run(request)
    assert first == second == start_server(model, draft="none", no_prefix_cache=True).run(request)
    assert second.usage.cached_prompt_tokens == 12 * BLOCK


def test_a_context_that_the_full_layers_cannot_hold_is_refused(failed_start, folder):
    log = failed_start(folder("one in four is full"), draft="none", kv_cache_tokens=128, max_context=369)
    assert "--max-context: 369 tokens, but the KV cache holds 368" in log


def scheduled(server):
    now = metrics(server.http_url)
    return now["waiting_requests"] + now["running_sequences"]


def test_long_streams_run_together_in_the_room_of_their_windows(start_server, folder, cold):
    streams, tokens = 6, 300
    server = start_server(folder("all slide"), draft="none", kv_cache_tokens=streams * 3 * BLOCK)
    requests = [endless_request(prompt_ids(5, seed), tokens, seed=seed) for seed in range(streams)]
    with steps_held(server):
        started = [server.start(request) for request in requests]
        wait_until(lambda: scheduled(server) == streams, "all requests to be scheduled")
    assert [gather(stream) for stream in started] == cold("all slide").run_together(requests)
    assert metrics(server.http_url)["steps_total"] < 1.1 * tokens


@pytest.mark.parametrize("name", SLIDING_MODELS)
def test_a_next_turn_hits_once_the_earlier_windows_have_gone(start_server, folder, cold, name):
    server = start_server(folder(name), draft="none", kv_cache_tokens=12 * BLOCK)
    text, hits = prompt_ids(200), []
    for turn in range(3):
        request = endless_request(text + prompt_ids(9, turn), 40)
        reply = server.run(request)
        assert reply == cold(name).run(request)
        text += prompt_ids(9, turn) + reply.only.ids
        hits.append(reply.usage.cached_prompt_tokens)
    assert hits == [0, 240, 288]
    request = endless_request(text[:70], 4)
    reply = server.run(request)
    assert (reply, reply.usage.cached_prompt_tokens) == (cold(name).run(request), 0)


@pytest.mark.parametrize("name", NARROW)
def test_requests_that_arrive_together_share_their_prefix(start_server, folder, cold, name):
    server = start_server(folder(name), draft="none")
    requests = [endless_request(prompt_ids(160) + prompt_ids(90, seed), 4) for seed in range(1, 5)]
    replies = server.run_together(requests)
    assert replies == cold(name).run_together(requests)
    assert sorted(reply.usage.cached_prompt_tokens for reply in replies) == [0, 160, 160, 160]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("one in four is full", {"draft": "self", "draft_tokens": 15, "max_batch_tokens": 19}),
        ("a wide window", {"draft": "model", "draft_tokens": 4}),
        ("all slide", {"draft": "model", "draft_tokens": 4, "tensor_parallel": 2}),
        ("one in four is full", {"draft": "none", "plan_ahead": "always", "max_batch_tokens": 40}),
        ("uneven ranks", {"draft": "self", "draft_tokens": 3, "tensor_parallel": 2}),
    ],
    ids=str,
)
def test_a_crowded_cache_changes_no_bit(start_server, folder, cold, name, flags):
    if flags["draft"] == "model":
        flags = flags | {"draft": folder(name, blur=0.04)}
    server = start_server(folder(name), kv_cache_tokens=16 * BLOCK, **flags)
    assert server.get_model().limits.context_tokens >= 19 * BLOCK
    requests = [*mixed_requests(), endless_request(prompt_ids(75), 120, n=5)]
    replies = server.run_together(requests)
    assert replies == cold(name).run_together(requests)
    if flags["draft"] != "none":
        assert_accepted_and_rejected(replies)


@pytest.mark.parametrize("name", NARROW)
def test_a_twin_is_always_right_after_a_hit_on_blocks_that_it_never_ran(start_server, folder, name):
    server = start_server(folder(name), draft=folder(name), draft_tokens=3)
    prompt = prompt_ids(150)
    server.score(prompt, [5, 6])
    reply = server.run(endless_request(prompt, 60, n=2))
    assert reply.usage.cached_prompt_tokens == 144
    assert reply.usage.accepted_draft_tokens == reply.usage.drafted_tokens > 0


@pytest.mark.parametrize("head", eagle.SEEDED)
def test_a_head_guesses_alike_from_cached_features(start_server, folder, tiny, cold, head):
    server = start_server(folder("for EAGLE"), draft=tiny(eagle.SEEDED[head]), draft_tokens=3)
    sampling = {"logit_bias": {50: 100.0, 51: 100.0}, "temperature": 2}
    request = endless_request(prompt_ids(150), 80, n=2, sampling=sampling)
    first, second = server.run(request), server.run(request)
    assert first == second == cold("for EAGLE").run(request)
    assert (first.usage.cached_prompt_tokens, second.usage.cached_prompt_tokens) == (0, 144)
    assert draft_counts([first]) == draft_counts([second])
    assert_accepted_and_rejected([first])


def test_a_stream_survives_a_restart_in_a_cache_shorter_than_itself(start_server, folder, cold):
    name = "one in four is full"
    server = start_server(folder(name), draft="ngram", kv_cache_tokens=8 * BLOCK)
    request = endless_request(prompt_ids(200), 100)
    expected = cold(name).run(request)
    server.workers[0].suspend()
    stream = server.start(predicting(request, expected.only.ids, wrong_at=30))
    wait_for_metric(server, "running_sequences", 1)
    kill_workers(server)
    assert gather(stream) == expected
    wait_until_ready(server)
    assert server.get_model().limits.context_tokens == 368


@pytest.mark.parametrize("name", NARROW)
def test_new_weights_leave_no_page_of_the_old(start_server, serve, folder, cold, name):
    new = folder(name, blur=0.3)
    server = start_server(folder(name), draft="ngram", kv_cache_tokens=8 * BLOCK, weights_dir=new.parent)
    request = endless_request(prompt_ids(200), 7, n=2)
    assert server.run(request) == cold(name).run(request)
    load(server, new)
    first, second = server.run(request), server.run(request)
    assert first == second == serve(new, draft="none", no_prefix_cache=True).run(request)
    assert first.branches != cold(name).run(request).branches
    assert (first.usage.cached_prompt_tokens, second.usage.cached_prompt_tokens) == (0, 192)


def test_a_restart_with_less_memory_keeps_the_context(start_server, folder, cold, faults):
    name = "one in four is full"
    server = start_server(folder(name), draft="none", **faults.flags)
    context = server.get_model().limits.context_tokens
    faults.set_free_memory(context * position_bytes(name) * 2 // 5)
    kill_workers(server)
    wait_until_ready(server)
    assert metrics(server.http_url)["kv_blocks"] * BLOCK < context // 3
    request = endless_request(prompt_ids(context - 20), 20, n=2)
    assert server.run(request) == cold(name).run(request)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_cache_that_fits_only_without_padding_is_flat(start_server, folder, cold, faults, ranks):
    name, tokens = "padded", 256
    faults.set_free_memory(tokens * position_bytes(name) * 21 // 20)
    flags = {"draft": "none", "kv_cache_tokens": tokens, "tensor_parallel": ranks}
    server = start_server(folder(name), **flags, **faults.flags)
    assert "sliding layers keep every position" in server.log
    assert server.get_model().limits.context_tokens == tokens
    request = endless_request(prompt_ids(tokens - 20), 20, n=2)
    assert server.run(request) == cold(name).run(request)


def test_graphs_on_the_cuda_emulator_read_each_layers_own_pages(start_server, folder, emulated_dir):
    model = folder("for CUDA")
    flags = {
        "bin_dir": emulated_dir,
        "device": "cuda",
        "draft": "none",
        "max_sequences": 2,
        "max_context": 80,
    }
    request = endless_request(prompt_ids(62), 5, n=2)
    roomy = start_server(model, kv_cache_tokens=512, no_prefix_cache=True, no_cuda_graphs=True, **flags)
    tight = start_server(model, kv_cache_tokens=4 * BLOCK, **flags)
    assert tight.run(request) == roomy.run(request)
