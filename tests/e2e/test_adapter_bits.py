"""Nothing but the request and its adapter decides a bit, and requests without one are as they were."""

import re
import shutil
import time

import grpc
import numpy as np
import pytest

import families
from golden import eagle
from support import quantized
from support.adapters import EXPERTS, HEAD, WEIGHTS, everything, write_adapter
from support.admin import load, load_adapter, start_load_adapter, status_of, unload_adapter
from support.client import generate_request, score_request
from support.examples import GREEDY, SAMPLED, changed, draft_counts, endless_request, predicting
from support.faults import LONG_REQUEST, WIDE_MODEL, begin, kill_workers, steps_held, wait_until_ready
from support.files import write_tensors
from support.marks import full
from support.observing import metrics, wait_for_metric
from support.reply import gather
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

ALONE = {"draft": "none", "no_prefix_cache": True}
BUSY = {"draft": "self", "draft_tokens": 3, "max_batch_tokens": 48}
PROMPT = prompt_ids(37, 1)
GENERATING = endless_request(PROMPT, 12, sampling=GREEDY)
CONSTRAINED = generate_request(prompt_ids(5), 8, seed=1, logprobs={}, constraint={"regex": "[a-m ]{200}"})
REQUESTS = [
    GENERATING,
    endless_request(prompt_ids(1), 10, n=2, sampling=SAMPLED, logprobs={"row": True}),
    score_request(prompt_ids(50, 2), prompt_ids(9, 3), logprobs={"prompt_from": 1, "top": 3}),
    CONSTRAINED,
]


@pytest.fixture
def start(start_server, tmp_path):
    """Starts a server, and loads the adapters, each under its folder's name."""

    def run(folder, *adapters, **flags):
        server = start_server(folder, weights_dir=tmp_path, **flags)
        for adapter in adapters:
            load_adapter(server, adapter.name, adapter)
        return server

    return run


def under(adapter, request=GENERATING):
    return changed(request, model=adapter.name) if adapter else request


def run_at_once(server, requests):
    with steps_held(server):
        streams = [server.start(request) for request in requests]
        wait_for_metric(server, "open_requests", len(requests))
    return [gather(stream) for stream in streams]


def assert_scoring_repeats(server, adapter):
    generated = server.run(under(adapter)).only
    scoring = score_request(PROMPT, generated.ids, sampling=GREEDY, logprobs={"top": 3})
    assert server.run(under(adapter, scoring)).only.tokens == generated.tokens


@pytest.fixture
def compare(start, start_server, tmp_path):
    """Runs requests with and without adapters alone, and then all at once on each of the `busy` servers."""

    def run(folder, adapters, *busy, requests=REQUESTS, **flags):
        alone, plain = start(folder, *adapters, **ALONE, **flags), start_server(folder, **ALONE, **flags)
        named = [under(adapter, request) for request in requests for adapter in [*adapters, None]]
        expected = [(alone if request.model else plain).run(request) for request in named]
        first = expected[: len(adapters) + 1]
        assert len({tuple(reply.only.tokens) for reply in first}) == len(first), "an adapter changed nothing"
        assert_scoring_repeats(alone, adapters[0])
        for more in busy:
            server = start(folder, *reversed(adapters), **flags, **more)
            replies = run_at_once(server, named)
            assert replies == expected, more
            assert [reply.fingerprint for reply in replies] == [reply.fingerprint for reply in expected]
            assert sum(draft_counts(replies)) > 0
            server.stop()

    return run


@pytest.fixture
def two_adapters(tmp_path):
    """One for every matrix, with a rank that fills no vector, and one for a single module."""

    def write(model):
        return [
            write_adapter(tmp_path / "all", model, rank=3, modules=everything(model)),
            write_adapter(tmp_path / "few", model, rank=16, modules=["o_proj", "attn.c_proj"], seed=1),
        ]

    return write


def on_ranks(*counts):
    return [BUSY | {"tensor_parallel": count} for count in counts]


# Mistral and gpt-oss have sliding windows. Gemma 4 has per-layer inputs, and shares keys between layers.
QUICK = {"phi3": (1, 2, 4), "qwen3_moe/fused": (4,), "gpt_oss": (2,), "gemma4_text": (3,), "gpt2": (2,)}


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *QUICK.items(),
        *(full(name, (2 + place % 3,)) for place, name in enumerate(families.NAMES) if name not in QUICK),
        full("gemma4_text/largest_heads", (2,)),
        full("gemma4_text/keys_as_values", (4,)),
        full("qwen3_moe/ragged", (5,)),
    ],
    ids=str,
)
def test_batches_drafts_ranks_and_scoring_change_no_bit(compare, two_adapters, tiny, name, ranks):
    model = TinyModel(name) if name == "gpt2" else families.model(name)
    compare(tiny(model), two_adapters(model), *on_ranks(*ranks))


@pytest.mark.full
def test_four_fused_experts_at_rank_3_on_any_ranks(compare, tiny, tmp_path):
    model = quantized.EXPERTS.sized(fused=True)
    adapters = [write_adapter(tmp_path / name, model, rank=3, modules=[name]) for name in EXPERTS]
    compare(tiny(model), adapters, *on_ranks(1, 2, 4))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ct_mixed", {"activations": "int8"}),  # Its fused matrices run apart.
        full("ct_mixed", {}),
        full("gptq_desc_act/experts", {"activations": "bf16"}),
        full("gptq_desc_act/head", {"activations": "int8"}),
        full("fp8_block/plain_parts", {}),
        full("fp8_tensor/phi3", {"activations": "bf16"}),
        full("mxfp4/five_blocks", {"activations": "int8"}),
    ],
    ids=str,
)
def test_on_a_quantised_checkpoint(compare, two_adapters, tiny, name, flags):
    model = quantized.MODELS[name]
    compare(tiny(model), two_adapters(model.model), *on_ranks(2), **flags)


@pytest.mark.parametrize("name", ["ct_mixed", full("fp8_block/plain_parts"), full("awq/experts")])
def test_a_quantised_checkpoint_has_the_bits_of_its_twin(start, two_adapters, tiny, name):
    """The twin's matrices are fused, whatever the checkpoint's are."""
    model = quantized.MODELS[name]
    adapter, _ = two_adapters(model.model)
    coded, twin = (start(tiny(each), adapter, activations="f32", **ALONE) for each in (model, model.twin()))
    assert coded.run(under(adapter)) == twin.run(under(adapter))


@pytest.mark.parametrize(
    ("quantize", "activations"),
    [("int4", "int8"), full("int8", "f32"), full("int8", "bf16"), full("int8", "int8"), full(None, "bf16")],
)
def test_on_weights_that_the_server_quantises(compare, two_adapters, tiny, quantize, activations):
    model = TinyModel("smollm2")
    compare(tiny(model), two_adapters(model), *on_ranks(2), quantize=quantize, activations=activations)


def on_the_grid(tensor):
    """Each 32 inputs become whole multiples of a power of two, up to 127 of it, so int8 loses nothing."""
    if tensor.ndim == 1:
        return tensor
    groups = tensor.astype(np.float32).reshape(-1, 32)
    largest = np.abs(groups).max(axis=1, keepdims=True)
    codes = np.rint(127 * groups / largest)
    return (codes * 2 ** np.rint(np.log2(largest / 127))).reshape(tensor.shape).astype(tensor.dtype)


@pytest.mark.parametrize("family", ["qwen3_moe", full("llama")])
def test_weights_that_the_server_quantises_without_loss_give_the_same_bits(
    start, two_adapters, tmp_path, family
):
    model = families.model(family)
    folder = model.write(tmp_path / "base")
    write_tensors(folder, {name: on_the_grid(each) for name, each in model.tensors().items()})
    adapter, _ = two_adapters(model)
    coded, plain = (
        start(folder, adapter, quantize=each, activations="f32", **ALONE) for each in ("int8", None)
    )
    assert coded.run(under(adapter)) == plain.run(under(adapter)) != plain.run(GENERATING)


@pytest.mark.parametrize("name", ["llama", full("gpt_oss"), full("gemma4_text")])
def test_on_cuda_with_and_without_graphs(start, two_adapters, tiny, emulated_dir, name):
    model = TinyModel(heads=2, kv_heads=1, head_size=64) if name == "llama" else families.model(name)
    adapters = two_adapters(model)
    flags = {"bin_dir": emulated_dir, "device": "cuda", "frozen_seconds": 600, "max_lora_rank": 16}
    flags |= {"max_context": 32, "kv_cache_tokens": 128, "max_sequences": 3, "max_batch_tokens": 8}
    request = endless_request(prompt_ids(3), 4, sampling=GREEDY)
    requests = [under(adapter, request) for adapter in [*adapters, None]]
    alone = start(tiny(model), *adapters, no_cuda_graphs=True, **ALONE, **flags)
    expected = [alone.run(request) for request in requests]
    assert len({tuple(reply.only.tokens) for reply in expected}) == len(expected)
    replaying = start(tiny(model), *adapters, draft="self", draft_tokens=2, **flags)
    assert run_at_once(replaying, requests) == expected


# ---- Drafters


@pytest.mark.parametrize("drafter", ["model", *eagle.FITTED])
def test_drafters_that_lack_the_adapter_change_no_bit(compare, two_adapters, tiny, drafter):
    draft = tiny(eagle.TARGET.draft()) if drafter == "model" else eagle.FOLDER / drafter
    busy = {"draft": draft, "draft_tokens": 3}
    compare(tiny(eagle.TARGET), two_adapters(eagle.TARGET), busy, requests=[GENERATING, CONSTRAINED])


def test_the_self_drafter_applies_the_adapter(start, tiny, tmp_path):
    """The adapter is so strong that the base model, as a drafter, is mostly wrong."""
    adapter = write_adapter(tmp_path / "strong", TinyModel(), modules=everything(TinyModel()), strength=0.4)
    requests = [
        under(adapter, endless_request(prompt_ids(8, seed), 40, sampling=GREEDY)) for seed in range(6)
    ]

    def acceptance(draft):
        server = start(tiny(), adapter, draft=draft, draft_tokens=1)
        accepted, rejected = draft_counts(server.run_together(requests))
        return accepted / (accepted + rejected)

    assert acceptance("self") > 0.5
    assert acceptance(tiny()) < 0.2


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_on_the_head_alone_reaches_every_slice_of_logits(start, tiny, tmp_path, tied):
    """The logits of 128 rows exist at once, so a step of these prompts takes three slices."""
    model = TinyModel(vocabulary=32768, tied=tied)
    adapter = write_adapter(tmp_path / "head", model, modules=[HEAD])
    server = start(tiny(model), adapter, draft="ngram", draft_tokens=3)
    generating = [
        under(each, endless_request(PROMPT, 60, sampling=GREEDY)) for each in (None, adapter, None, adapter)
    ]
    expected = [server.run(request) for request in generating]
    assert expected[0] != expected[1]
    outputs = [reply.only.ids for reply in expected]
    drafted = run_at_once(
        server, [predicting(*each, wrong_at=5) for each in zip(generating, outputs, strict=True)]
    )
    assert drafted == expected
    assert min(draft_counts(drafted)) > 0
    scoring = [
        score_request(
            PROMPT, ids, model=request.model, sampling=GREEDY, logprobs={"top": 3, "prompt_from": 1}
        )
        for request, ids in zip(generating, outputs, strict=True)
    ]
    assert [reply.only.tokens for reply in run_at_once(server, scoring)] == [
        reply.only.tokens for reply in expected
    ]


def test_routed_experts_are_those_that_the_adapted_router_picks(compare, start, tiny, tmp_path):
    model = families.model("qwen3_moe")
    adapter = write_adapter(tmp_path / "router", model, modules=["gate"], strength=1)
    request = changed(GENERATING, return_routed_experts=True)
    compare(tiny(model), [adapter], *on_ranks(2), requests=[request])
    server = start(tiny(model), adapter)
    adapted, base = (server.run(under(each, request)).prompt_tokens for each in (adapter, None))
    assert [token.routed_experts for token in adapted] != [token.routed_experts for token in base]


# ---- Places and memory


def test_a_reused_place_shows_nothing_of_its_last_tenant(start, tiny, tmp_path):
    large = write_adapter(tmp_path / "large", TinyModel(), rank=16, modules=everything(TinyModel()))
    small = write_adapter(tmp_path / "small", TinyModel(), rank=4, modules=["q_proj"], seed=1)
    expected = {each: start(tiny(), each).run(under(each)) for each in (large, small)}
    server = start(tiny(), max_loras=1, **BUSY)
    for adapter in (large, small, large):
        for _ in range(2):
            load_adapter(server, adapter.name, adapter)
            assert server.run(under(adapter)) == expected[adapter]
        unload_adapter(server, adapter.name)


def sized_adapter(folder, kib):
    """The default tiny model's layers take 8 KiB for each rank."""
    return write_adapter(folder, TinyModel(), rank=kib // 8, seed=kib)


@pytest.mark.parametrize("ranks", [1, 3])
def test_adapters_fit_whenever_their_sizes_do_and_again_after_a_loss(start, tiny, tmp_path, ranks):
    first, second, third, large, huge = (
        sized_adapter(tmp_path / f"of {kib}", kib) for kib in (296, 304, 312, 704, 1032)
    )
    roomy = start(tiny(), second, large, **ALONE)
    server = start(tiny(), first, second, third, lora_memory_mib=1, tensor_parallel=ranks)
    assert "adapters may take 1 MiB" in server.log
    for adapter, words in [(large, "--lora-memory-mib: .* or unload"), (huge, "raise --lora-memory-mib")]:
        assert re.search(words, status_of(lambda adapter=adapter: load_adapter(server, "new", adapter))[1])
    unload_adapter(server, first.name)
    unload_adapter(server, third.name)
    load_adapter(server, large.name, large)  # Neither hole is large enough.
    requests = [under(second), under(large)]
    expected = [roomy.run(request) for request in requests]
    assert server.run_together(requests) == expected
    kill_workers(server)
    wait_until_ready(server)
    assert server.run_together(requests) == expected


def test_an_adapter_is_read_straight_into_its_place(start, tiny, tmp_path):
    model = TinyModel(layers=8)
    adapter = write_adapter(tmp_path / "large", model, rank=512)
    server = start(tiny(model), **ALONE)
    before = server.peak_resident_bytes()
    load_adapter(server, adapter.name, adapter)
    grown_bytes = server.peak_resident_bytes() - before
    assert server.is_sanitized or grown_bytes < 1.6 * (adapter / WEIGHTS).stat().st_size


def test_a_server_that_can_load_none_has_no_pool(plain):
    assert "adapters may take" not in plain.log


def test_a_pool_that_the_memory_cannot_hold_stops_the_start(failed_start, faults, tiny, tmp_path):
    faults.set_free_memory(64 << 20)
    log = failed_start(tiny(), weights_dir=tmp_path, lora_memory_mib=65, **faults.flags)
    assert "--lora-memory-mib: 65 is more than the 64 MiB" in log


def test_a_stream_goes_on_after_a_loss_though_less_memory_is_free(start, faults, two_adapters, tiny):
    adapters = two_adapters(WIDE_MODEL)
    faults.set_free_memory(256 << 20)
    server = start(tiny(WIDE_MODEL), *adapters, tensor_parallel=2, **BUSY, **faults.flags)
    request = under(adapters[0], LONG_REQUEST)
    expected = server.run(request)
    stream = begin(server, request)
    faults.set_free_memory(64 << 20)
    kill_workers(server)
    assert gather(stream) == expected
    assert re.findall(r"adapters may take (\d+) MiB", server.log) == ["32", "32"]


def test_new_weights_keep_the_adapters(start, two_adapters, tiny, tmp_path):
    adapter, _ = two_adapters(TinyModel())
    server = start(tiny(), adapter, **BUSY)
    before = server.run(under(adapter))
    load(server, shutil.copytree(tiny(seed=1), tmp_path / "new"))
    after, expected = server.run(under(adapter)), start(tiny(seed=1), adapter).run(under(adapter))
    assert (after, after.fingerprint) == (expected, expected.fingerprint)
    assert after != before


# ---- Loading beside steps


def test_steps_go_on_while_one_is_read_and_a_cancelled_load_leaves_nothing(start, faults, two_adapters, tiny):
    slow, other = two_adapters(TinyModel())
    expected = start(tiny(), other).run(under(other))
    server = start(tiny(), tensor_parallel=2, **faults.flags)
    faults.stop_at("adapter", rank=1)
    call = start_load_adapter(server, slow.name, slow)
    faults.wait_at("adapter", rank=1)
    assert server.run(GENERATING).only.tokens
    call.cancel()
    wait_for_metric(server, "failed_adapter_loads_total", 1)
    call = start_load_adapter(server, other.name, other)
    assert server.run(GENERATING).only.tokens
    faults.go_on("adapter", rank=1)
    call.result()
    assert server.run(under(other)) == expected
    assert status_of(lambda: server.run(under(slow)))[0] == grpc.StatusCode.NOT_FOUND
    assert metrics(server.http_url)["worker_restarts_total"] == 0


def test_orders_may_come_between_a_plan_and_its_masks(start, faults, two_adapters, tiny):
    running, new = two_adapters(TinyModel())
    alone = start(tiny(), running, new, **ALONE)
    server = start(tiny(), running, **BUSY, **faults.flags)
    load_adapter(server, "idle", new)
    faults.stop_at("draft")
    stream = server.start(under(running, CONSTRAINED))
    faults.wait_at("draft")
    unload_adapter(server, "idle")
    call = start_load_adapter(server, new.name, new)
    time.sleep(0.3)  # Nothing shows when the router has sent the order.
    faults.go_on("draft")
    assert gather(stream) == alone.run(under(running, CONSTRAINED))
    call.result()
    assert server.run(under(new)) == alone.run(under(new))
