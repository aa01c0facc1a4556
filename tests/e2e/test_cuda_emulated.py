"""Tiny models served through the CUDA back end, on the emulator of tests/cuda."""

import re
import signal
from dataclasses import replace

import numpy as np
import pytest

from golden.cases import FOLDER, TINY_MODELS, expected_path, write_tiny_model
from support.api import pb, rpc
from support.examples import (
    GREEDY,
    PENALISED,
    RESTRICTED,
    SAMPLED,
    assert_accepted_and_rejected,
    draft_counts,
    endless_request,
)
from support.files import read_json
from support.reply import gather
from support.server import Server, serve_arguments
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

# Two ranks share neither its key heads nor its vocabulary evenly.
MODEL = TinyModel(hidden=64, heads=3, kv_heads=3, head_size=64, intermediate=96)
FLAGS = {"device": "cuda", "max_context": 256, "kv_cache_tokens": 512, "max_sequences": 4}
FLAGS["frozen_seconds"] = 600  # An emulated step is slow, and a GPU shows progress only at its end.
PLAIN = {"draft": "none", "no_prefix_cache": True, "no_cuda_graphs": True}

CONSTRAINED = endless_request(
    prompt_ids(6, seed=4),
    8,
    stopping={},
    sampling={"temperature": 0.7},
    constraint={"regex": "([a-z]{3}[0-9] )+[.]{99}"},
    logprobs={"mode": pb.LOGPROB_MODE_RAW_LOGITS, "row": True},
)
REQUESTS = [
    endless_request(prompt_ids(1), 10, sampling=GREEDY, logprobs=None),
    endless_request(prompt_ids(17, seed=1), 12, sampling=SAMPLED, logprobs={"top": 20, "prompt_from": 9}),
    endless_request(prompt_ids(3, seed=3), 12, sampling=RESTRICTED),
    CONSTRAINED,
    endless_request(
        prompt_ids(35, seed=2) * 2,
        9,
        sampling=PENALISED,
        logprobs={"mode": pb.LOGPROB_MODE_PROCESSED_LOGPROBS, "selected_ids": [7, 300], "row": True},
    ),
]


@pytest.fixture
def start(start_server, emulated_dir):
    return lambda model, **flags: start_server(model, bin_dir=emulated_dir, **(FLAGS | flags))


@pytest.fixture(scope="module")
def plain(emulated_dir, tiny, tmp_path_factory):
    arguments = serve_arguments(tiny(MODEL), **FLAGS, **PLAIN)
    with Server(emulated_dir, tmp_path_factory.mktemp("logs"), arguments) as server:
        yield server


@pytest.fixture(scope="module")
def expected(plain):
    replies = [plain.run(request) for request in REQUESTS]
    assert draft_counts(replies) == (0, 0)
    return replies


@pytest.mark.parametrize("name", TINY_MODELS)
def test_error_is_no_larger_than_that_of_transformers_in_bf16(start, tmp_path, name):
    fp32, bf16 = read_json(expected_path(name)), read_json(FOLDER / "cuda_errors.json")[name]
    assert bf16["weights_sha256"] == fp32["weights_sha256"], "the weights changed: run golden.cuda_errors"
    reply = start(write_tiny_model(name, tmp_path), **PLAIN).score(fp32["ids"], logprobs={"prompt_from": 1})
    errors = np.array([token.logprobs.raw for token in reply.prompt_tokens]) - fp32["logprobs"]
    root_mean_square, greatest = np.sqrt(np.mean(errors**2)), np.abs(errors).max()
    print(f"{name}: root mean square {root_mean_square:.5f}, greatest {greatest:.5f}; transformers: {bf16}")
    assert root_mean_square <= bf16["root_mean_square_nats"]
    assert greatest <= bf16["greatest_nats"]


def test_batching_changes_no_bit(plain, expected):
    assert plain.run_together(REQUESTS) == expected


def test_scoring_gives_the_bits_that_generating_gave(plain):
    prompt = prompt_ids(58)
    generated = plain.run(endless_request(prompt, 12)).only
    assert plain.score(prompt, generated.ids, logprobs={"top": 3}).only.tokens == generated.tokens


def test_a_constraint_is_scored_alike_and_tells_what_it_allowed(plain, expected):
    generated = expected[REQUESTS.index(CONSTRAINED)].only
    assert re.match("[a-z]{3}[0-9] ", generated.text)
    fields = {"sampling": CONSTRAINED.sampling, "constraint": CONSTRAINED.constraint}
    prompt = list(CONSTRAINED.prompt.token_ids.ids)
    scored = plain.score(prompt, generated.ids, logprobs=CONSTRAINED.logprobs, **fields).only
    assert [token.logprobs for token in scored.tokens] == [token.logprobs for token in generated.tokens]

    processed = {"mode": pb.LOGPROB_MODE_PROCESSED_LOGPROBS, "row": True}
    masked = plain.score(prompt, generated.ids, logprobs=processed, **fields).only
    for token, with_mask in zip(generated.tokens, masked.tokens, strict=True):
        weights = np.exp(token.row.astype(np.float64) / CONSTRAINED.sampling.temperature)
        share = weights[np.isfinite(with_mask.row)].sum() / weights.sum()
        assert token.logprobs.allowed_log_mass == pytest.approx(np.log(share), rel=1e-5)


@pytest.mark.parametrize(
    ("drafter", "ranks", "graphs"),
    [("model", 1, True), ("self", 1, False), ("model", 2, False), ("self", 2, True), ("model", 3, True)],
)
def test_speculation_ranks_and_graphs_change_no_bit(start, tiny, expected, drafter, ranks, graphs):
    server = start(
        tiny(MODEL),
        draft=tiny(MODEL.draft()) if drafter == "model" else drafter,
        draft_tokens=3,
        tensor_parallel=ranks,
        no_cuda_graphs=not graphs,
        max_batch_tokens=40,
    )
    assert len(server.workers) == ranks
    batched = server.run_together(REQUESTS)
    assert batched == expected
    assert_accepted_and_rejected(batched)
    cached = server.run(REQUESTS[-1])
    assert cached == expected[-1]
    assert cached.usage.cached_prompt_tokens > 0
    assert cached.fingerprint == expected[-1].fingerprint


def test_a_stream_outlives_a_lost_rank(start, tiny, plain):
    request = endless_request(prompt_ids(5), 60)
    server = start(tiny(MODEL), draft="none", tensor_parallel=2)
    stream = server.start(request)
    first = next(stream)
    lost = server.workers[-1]
    lost.send_signal(signal.SIGKILL)
    assert gather([first, *stream]) == plain.run(request)
    assert lost not in server.workers


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_new_weights_reach_recorded_graphs_and_the_low_bit_copy(start, tiny, expected, ranks):
    flags = {"draft": "self", "draft_tokens": 3}
    folder, request = tiny(MODEL), REQUESTS[0]
    server = start(tiny(MODEL, seed=1), weights_dir=folder, tensor_parallel=ranks, **flags)
    assert server.run(request) != expected[0]  # Records the graphs.
    loaded = rpc.AdminServiceStub(server.channel).LoadWeights(pb.LoadWeightsRequest(folder="."), timeout=240)
    reply = server.run(request)
    assert reply == expected[0]
    assert loaded.fingerprint == reply.fingerprint == expected[0].fingerprint
    assert draft_counts([reply]) == draft_counts([start(folder, **flags).run(request)])
    assert reply.usage.accepted_draft_tokens > 0


@pytest.mark.full
def test_a_step_that_waits_after_each_layer_changes_no_bit(start, tiny):
    request = endless_request(prompt_ids(2100), 2)
    flags = {"max_context": 2112, "kv_cache_tokens": 2112, "draft": "none"}
    folder = tiny(MODEL, context=2112, heads=1, kv_heads=1)
    assert start(folder, max_batch_tokens=2112, **flags).run(request) == start(folder, **flags).run(request)


def test_auto_chooses_a_gpu_which_has_its_own_fingerprint(start, tiny, expected):
    automatic = start(tiny(MODEL), device="auto", **PLAIN)
    assert "--device auto chose cuda" in automatic.log
    assert automatic.banner["device"].startswith("cuda (CUDA emulator")
    on_cpu = start(tiny(MODEL), device="cpu", **PLAIN)
    assert on_cpu.run(REQUESTS[0]).fingerprint != expected[0].fingerprint


def test_a_head_size_that_the_kernels_lack_is_refused(failed_start, emulated_dir, tiny):
    log = failed_start(tiny(replace(MODEL, head_size=16)), bin_dir=emulated_dir, **FLAGS)
    assert "head size 16" in log
    assert "--device cpu" in log


def test_more_ranks_than_gpus_are_refused(failed_start, emulated_dir, tiny):
    model = tiny(replace(MODEL, heads=5, kv_heads=5))
    assert "only 4 can be used" in failed_start(model, bin_dir=emulated_dir, tensor_parallel=5, **FLAGS)


def test_auto_warns_when_it_leaves_too_few_gpus_unused(start, tiny):
    server = start(tiny(replace(MODEL, heads=5, kv_heads=5)), device="auto", tensor_parallel=5, **PLAIN)
    assert server.banner["device"].startswith("cpu")
    (line,) = (line for line in server.log.splitlines() if "--device auto" in line)
    assert "warning: --device auto chose cpu, though this machine has an NVIDIA GPU" in line
    assert "only 4 can be used; lower it" in line


def test_the_emulator_is_in_no_program_that_users_get(bin_dir, emulated_dir):
    mark = b"CUDA emulator"
    assert mark in (emulated_dir / "lockstep-worker").read_bytes()
    assert (bin_dir / "lockstep-worker").exists()
    assert not [program.name for program in bin_dir.iterdir() if mark in program.read_bytes()]
    install_scripts = (bin_dir.parent / "tests").rglob("cmake_install.cmake")
    assert not [script for script in install_scripts if "file(INSTALL" in script.read_text()]
