"""Each choice of --quantize and --activations has its own fingerprint, and keeps the whole promise."""

import itertools
import re

import numpy as np
import pytest

import families
from golden import eagle, family_cases
from golden.cases import FOLDER
from support import quantized
from support.admin import load, start_load
from support.client import score_request
from support.command import Command
from support.examples import (
    GREEDY,
    PENALISED,
    REPETITIVE,
    SAMPLED,
    assert_accepted_and_rejected,
    assert_same_model,
    bits,
    draft_counts,
    endless_request,
)
from support.faults import kill_workers, steps_held, wait_until_ready
from support.files import read_json, write_tensors
from support.http_api import exchange, post
from support.marks import full, full_unless
from support.modes import FASTEST, KERNEL_SETS, MODES, PRESENT_SETS, flags_of
from support.observing import wait_for_metric
from support.reply import gather
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

MODELS = {
    # Ranks cannot share its three groups of 32 columns evenly, and four ranks cannot have one each.
    "dense": TinyModel(hidden=96, dtype="float32", tied=True),
    "experts": families.model("qwen3_moe"),
    # No size fills a whole number of groups or vectors.
    "ragged": TinyModel(hidden=100, heads=6, kv_heads=2, head_size=20, intermediate=150, dtype="float16"),
    "gpt2": TinyModel("gpt2"),
    **{name: families.model(name) for name in ("gemma4_text", "gpt_oss", "glm4_moe")},
}
REQUESTS = [
    endless_request(prompt_ids(1), 24, sampling=GREEDY),
    endless_request(prompt_ids(37, 1), 24, n=2, sampling=SAMPLED, logprobs={"row": True}),
    score_request(prompt_ids(70, 2), prompt_ids(9, 3), logprobs={"prompt_from": 1, "top": 3}),
    endless_request(prompt_ids(250, 4), 24, sampling=REPETITIVE),  # Crosses a segment of 256 keys.
]
ALONE = {"draft": "none", "no_prefix_cache": True}
BUSY = {"draft": "self", "draft_tokens": 3, "max_batch_tokens": 48}

# int4+int8 has every kind of product: 4 bits in the layers, 8 in the head, and bf16 in attention.
each_fastest_mode = pytest.mark.parametrize("mode", full_unless(lambda mode: mode == "int4+int8", FASTEST))


def flags_with_cache(mode, **flags):
    return {"kv_cache_type": "f16"} | flags_of(mode) | flags


@pytest.fixture
def start(start_server, tiny):
    return lambda model, mode, **flags: start_server(tiny(model), **flags_with_cache(mode, **flags))


@pytest.fixture
def alone(serve, tiny):
    """The server that others must equal."""
    return lambda model, mode, **flags: serve(tiny(model), **flags_with_cache(mode, **ALONE, **flags))


def assert_same_replies(server, plain, requests=REQUESTS):
    replies = server.run_together(requests)
    assert replies == [plain.run(request) for request in requests]
    assert server.get_model().fingerprint == plain.get_model().fingerprint
    return replies


# ---- Fingerprints, and what a server says of its mode


def test_each_mode_has_its_own_bits_and_fingerprint_and_names_itself(start, plain):
    replies = {}
    for mode in ("none+f32", *MODES):
        server, flags = start(TinyModel(), mode, kv_cache_type=None, **ALONE), flags_of(mode)
        replies[mode] = server.run(REQUESTS[0])
        model, (listed,) = server.get_model(), exchange(server, "/v1/models")[1]["data"]
        assert {"quantize": model.quantize, "activations": model.activations} == flags
        assert flags.items() <= listed.items()
        assert (model.stored_codes, listed.get("stored_codes")) == ("", None)
        assert server.banner["mode"] == "quantize {quantize}, activations {activations}".format(**flags)
    assert len({reply.fingerprint for reply in replies.values()}) == len(replies)
    assert len({tuple(reply.only.tokens) for reply in replies.values()}) == len(replies)
    default = plain.run(REQUESTS[0])
    assert (replies["none+f32"], replies["none+f32"].fingerprint) == (default, default.fingerprint)


def faster_flags(server):
    (line,) = re.findall(r"faster on this CPU, each with its own fingerprint: (.*)", server.log) or [""]
    return line.split("; ") if line else []


@pytest.mark.parametrize("kernels", dict.fromkeys(PRESENT_SETS[:2] + PRESENT_SETS[-1:]))
def test_the_log_names_faster_flags_once(start_server, tiny, kernels):
    expected = ["--activations bf16"] if kernels == "avx512-bf16" else []
    if kernels != "portable":
        expected += ["--quantize int8 --activations int8", "--quantize int4 --activations int8"]
        expected += ["--kv-cache-type f16, at long contexts"]
    server = start_server(tiny(), cpu_kernels=kernels, tensor_parallel=2)
    assert faster_flags(server) == expected


def test_the_fastest_mode_logs_no_faster_flags(start):
    assert "faster" not in start(TinyModel(), "int4+int8").log


# ---- The same bits

QUICK = [
    ("dense", "none+bf16", 2),
    ("dense", "int8+int8", 4),
    ("dense", "int4+int8", 2),
    ("dense", "int8+f32", 3),
    ("dense", "int4+bf16", 3),
    ("experts", "none+bf16", 4),
    ("experts", "int8+int8", 1),
    ("experts", "int4+int8", 2),
    ("ragged", "int4+int8", 3),
]


@pytest.mark.parametrize(
    ("name", "mode", "ranks"),
    [
        (name, mode, ranks) if (name, mode, ranks) in QUICK else full(name, mode, ranks)
        for name, mode, ranks in [
            *itertools.product(["dense", "experts"], FASTEST, [1, 2, 4]),
            *itertools.product(["dense", "experts"], [mode for mode in MODES if mode not in FASTEST], [3]),
            *itertools.product(list(MODELS)[2:], ["none+bf16", "int4+int8"], [3]),
        ]
    ],
)
def test_batches_drafts_the_cache_ranks_and_scoring_change_no_bit(start, alone, name, mode, ranks):
    server = start(MODELS[name], mode, tensor_parallel=ranks, **BUSY)
    replies = assert_same_replies(server, alone(MODELS[name], mode))
    assert draft_counts(replies)[0] > 0
    again = server.run(REQUESTS[1])
    assert again == replies[1]
    assert again.usage.cached_prompt_tokens > 0
    scored = server.score(prompt_ids(1), replies[0].only.ids, sampling=GREEDY, logprobs={"top": 3})
    assert scored.only.tokens == replies[0].only.tokens


@each_fastest_mode
def test_a_cache_of_floats_keeps_the_promise_too(start, alone, mode):
    model = MODELS["experts"]
    plain = alone(model, mode, kv_cache_type="f32")
    assert_same_replies(start(model, mode, kv_cache_type="f32", tensor_parallel=2, **BUSY), plain)
    assert plain.get_model().fingerprint != alone(model, mode).get_model().fingerprint


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("ragged", mode) if mode in FASTEST else full("ragged", mode) for mode in MODES),
        *(full("experts", mode) for mode in FASTEST),
    ],
)
def test_kernels_and_threads_change_no_bit(start, alone, name, mode, kernels):
    if kernels not in PRESENT_SETS:
        pytest.skip(f"this CPU lacks {kernels}")
    server = start(MODELS[name], mode, cpu_kernels=kernels, threads=2, draft="none")
    assert_same_replies(
        server, alone(MODELS[name], mode), REQUESTS[:3] if kernels == "portable" else REQUESTS
    )


@each_fastest_mode
def test_preemption_changes_no_bit(start, alone, mode):
    # All fit the cache at first, and each grows to fill nearly all of it.
    requests = [endless_request(prompt_ids(5, seed), 100, seed=seed, sampling=PENALISED) for seed in range(4)]
    server = start(TinyModel(), mode, kv_cache_tokens=128, **BUSY)
    assert run_in_one_batch(server, requests) == [alone(TinyModel(), mode).run(each) for each in requests]


def run_in_one_batch(server, requests):
    with steps_held(server):
        streams = [server.start(request) for request in requests]
        wait_for_metric(server, "open_requests", len(requests))
    return [gather(stream) for stream in streams]


@each_fastest_mode
@pytest.mark.parametrize("name", ["dense", "experts"])
def test_a_rows_scales_are_its_own(start_server, tmp_path, name, mode):
    """One token's embedding is zero, and so are its first blocks. Another gives huge inputs to down_proj."""
    model, zero, huge = MODELS[name], 7, 8
    tensors = model.tensors()
    embedding = tensors["model.embed_tokens.weight"]
    # Only `huge` has anything in the first column, which the norm before the feed-forward block magnifies.
    embedding[:, 0], embedding[zero], embedding[huge, 0] = 0, 0, 1
    tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
    tensors["model.layers.0.post_attention_layernorm.weight"][0] = 2**20
    write_tensors(model.write(tmp_path), tensors)
    prompts = [zero] * 3 + prompt_ids(20), prompt_ids(9, 1), [huge] * 30
    requests = [score_request(ids, logprobs={"prompt_from": 1, "row": True}) for ids in prompts]
    requests.append(endless_request([zero], 8, logprobs={"row": True}))

    server = start_server(tmp_path, **flags_with_cache(mode, **ALONE))
    expected = [server.run(request) for request in requests]
    assert run_in_one_batch(server, requests) == expected
    assert [server.run(request) for request in requests] == expected  # Now after the huge rows' leavings.
    rows = [token.row for reply in expected[:-1] for token in reply.prompt_tokens]
    assert np.isfinite(rows + [token.row for token in expected[-1].only.tokens]).all()


@each_fastest_mode
def test_http_and_verify_get_the_same_bits(start, alone, bin_dir, mode):
    server, prompt = start(MODELS["experts"], mode, **BUSY), prompt_ids(20)
    expected = alone(MODELS["experts"], mode).generate(prompt, 16, seed=3, logprobs={})
    reply = post(server, "/v1/completions", prompt=prompt, max_tokens=16, seed=3, logprobs=0)
    assert reply["system_fingerprint"] == expected.fingerprint
    logprobs = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert bits(logprobs) == bits(token.logprobs.raw for token in expected.only.tokens)

    result = Command(bin_dir)("verify", "--server", server.grpc_address, "--seed", 1, "--tokens", 16)
    assert result.status == 0, result.out
    assert f"mode         {server.banner['mode']}\n" in result.out
    assert re.search(r"^speculated .* same ", result.out, re.MULTILINE)


# ---- Quantised checkpoints


@pytest.mark.parametrize(
    ("name", "mode", "codes", "faster"),
    [
        ("mxfp4/five_blocks", "none+int8", "fp4", []),
        ("ct_mixed", "none+bf16", "int8+int4+fp8", ["--activations int8"]),
        full("fp8_block/experts", "none+bf16", "fp8", []),
        full("gptq_desc_act/experts", "none+int8", "int4", []),
    ],
)
def test_a_quantised_checkpoint_keeps_the_promise_in_a_mode(start, alone, name, mode, codes, faster):
    model = quantized.MODELS[name]
    server = start(model, mode, tensor_parallel=3, **BUSY)
    assert draft_counts(assert_same_replies(server, alone(model, mode)))[0] > 0
    assert_same_model(start(model, mode, cpu_kernels=PRESENT_SETS[:2][-1]), server)
    assert server.get_model().stored_codes == codes
    assert exchange(server, "/v1/models")[1]["data"][0]["stored_codes"] == codes
    assert server.banner["mode"].endswith(f", {codes} checkpoint")
    assert faster_flags(server) == (faster if PRESENT_SETS[1:] else [])


# ---- Drafters

DRAFT_REQUESTS = [endless_request(prompt_ids(8, seed), 40, sampling=GREEDY) for seed in range(8)]
DRAFTERS = {
    "model": {"draft": eagle.TARGET.draft()},
    "low-bit model": {"draft": eagle.TARGET.draft(), "draft_low_bit": True},
    "self": {"draft": "self"},
    "eagle": {"draft": eagle.FOLDER / "fitted-eagle"},
    "low-bit eagle": {"draft": eagle.FOLDER / "fitted-eagle", "draft_low_bit": True},
    "eagle3": {"draft": eagle.FOLDER / "fitted-eagle3", "tensor_parallel": 2},
}


def share_accepted(replies):
    accepted, rejected = draft_counts(replies)
    return accepted / (accepted + rejected)


@pytest.mark.parametrize("drafter", full_unless(lambda name: name in ("model", "eagle"), DRAFTERS))
@each_fastest_mode
def test_a_drafter_changes_no_bit_and_keeps_its_acceptance(serve, start, alone, tiny, drafter, mode):
    flags = DRAFTERS[drafter] | {"draft_tokens": 1}
    if isinstance(flags["draft"], TinyModel):
        flags["draft"] = tiny(flags["draft"])
    replies = assert_same_replies(
        start(eagle.TARGET, mode, **flags), alone(eagle.TARGET, mode), DRAFT_REQUESTS
    )
    usual = share_accepted(serve(tiny(eagle.TARGET), **flags).run_together(DRAFT_REQUESTS))
    print(drafter, mode, share_accepted(replies), usual)
    # A drafter that misread the target's scales would have next to none. 4 bits move the target itself.
    assert share_accepted(replies) > 0.7 * usual


@each_fastest_mode
def test_look_up_changes_no_bit(start, alone, mode):
    server = start(TinyModel(), mode, draft="ngram", draft_tokens=3)
    assert_accepted_and_rejected(assert_same_replies(server, alone(TinyModel(), mode)))


# ---- New weights, restarts and --dtype


@each_fastest_mode
def test_new_weights_and_restarts_give_the_bits_and_drafts_of_a_cold_start(
    start, tiny, tmp_path_factory, mode
):
    old = MODELS["experts"].sized(tied=True)
    server = start(old, mode, tensor_parallel=2, weights_dir=tmp_path_factory.getbasetemp(), **BUSY)
    fresh, before = start(old.sized(seed=1), mode, **BUSY), server.run(REQUESTS[0])

    assert load(server, tiny(old, seed=1, dtype="float32", fused=True)) != before.fingerprint
    assert draft_counts([server.run(REQUESTS[0])]) == draft_counts([fresh.run(REQUESTS[0])])
    assert_same_model(server, fresh)
    kill_workers(server)
    wait_until_ready(server)
    assert_same_model(server, fresh)
    assert server.log.count("faster on this CPU") <= 1
    assert load(server, tiny(old)) == before.fingerprint
    assert server.run(REQUESTS[0]) == before


def test_bf16_activations_round_wider_weights_and_new_weights_count_that(start_server, tmp_path):
    model = TinyModel(dtype="float32", tied=True)
    tensors = model.tensors()
    rounded = {name: each.astype("bfloat16") if each.ndim == 2 else each for name, each in tensors.items()}
    write_tensors(model.write(tmp_path / "rounded"), rounded)
    server = start_server(model.write(tmp_path / "wide"), activations="bf16", weights_dir=tmp_path)
    assert server.run(REQUESTS[2]) == start_server(tmp_path / "rounded", activations="bf16").run(REQUESTS[2])
    changed = sum(int((rounded[name].astype("float32") != each).sum()) for name, each in tensors.items())
    assert start_load(server, "wide").result().rounded_values == changed


def test_new_weights_do_not_count_what_quantize_rounds(start_server, tmp_path):
    folder = TinyModel(dtype="float32").write(tmp_path / "wide")
    server = start_server(folder, quantize="int8", activations="int8", weights_dir=tmp_path)
    assert start_load(server, "wide").result().rounded_values == 0


def test_dtype_casts_before_quantising(start):
    cast = start(TinyModel(dtype="float32"), "int4+int8", dtype="bf16")
    assert_same_model(cast, start(TinyModel(), "int4+int8"))


# ---- Closeness to transformers


def round_to_nearest(matrix, levels):
    """The plainest scheme: a scale for each 32 inputs, which makes the largest of them `levels`."""
    groups = matrix.astype(np.float32).reshape(-1, 32)
    scales = np.abs(groups).max(axis=1, keepdims=True) / levels
    return (np.rint(groups / scales) * scales).reshape(matrix.shape)


def median_error(server, family):
    """Unlike a mean, it is not moved by a flipped choice of experts."""
    expected = family_cases.expected(family)
    tokens = server.score(expected["ids"], logprobs={"prompt_from": 1}).prompt_tokens
    return np.median(np.abs(np.subtract([token.logprobs.raw for token in tokens], expected["logprobs"])))


def write_rounded_twin(model, folder, levels):
    def rounded(name, tensor):
        if tensor.ndim == 1 or name.endswith("mlp.gate.weight"):
            return tensor
        return round_to_nearest(tensor, levels if ".layers." in name else 127)

    write_tensors(model.write(folder), {name: rounded(name, each) for name, each in model.tensors().items()})
    return folder


@pytest.mark.parametrize("family", [full("olmo2"), "qwen3_moe"])
def test_a_mode_is_as_close_to_transformers_as_its_rounding_allows(start, start_server, tmp_path, family):
    """Each rounding has a yardstick that owes nothing to the mode's kernels, and their squares add up.

    That of bf16 is transformers' own error in bf16. That of integer weights is the error of weights that
    numpy has rounded, in fp32. Activations in 8 bits are rounded as such weights are. A median of 129 errors
    varies by a tenth, so half as much again is over three standard deviations of the ratio of two.
    """
    model = families.model(family)
    yardsticks = {"none": 0, "f32": 0}
    yardsticks["bf16"] = read_json(FOLDER / "cuda_errors.json")["families"][family]["median_nats"]
    for name, levels in ("int8", 127), ("int4", 7):
        twin = start_server(write_rounded_twin(model, tmp_path / name, levels), **ALONE)
        yardsticks[name] = median_error(twin, family)
    for mode in MODES:
        parts = mode.split("+")
        parts += ["bf16"] * (parts[1] == "int8")  # For attention and the routers.
        bound = np.linalg.norm([yardsticks[part] for part in parts]) * (1 if mode == "none+bf16" else 1.5)
        error = median_error(start(model, mode, **ALONE), family)
        print(family, mode, error, bound)
        assert error <= bound, mode


# ---- Refusals


def test_int8_activations_need_integer_weights(failed_start, tiny):
    log = failed_start(tiny(), activations="int8", draft="self")
    assert "--activations: int8 needs integer weights" in log
    assert "add --quantize int8 or int4" in log
    log = failed_start(tiny(quantized.MODELS["fp8_block"]), activations="int8")
    assert "this model has FP8; use --activations bf16" in log


@pytest.mark.parametrize(("flag", "value"), [("--quantize", "fp8"), ("--activations", "int4")])
def test_an_unknown_choice_is_refused(bin_dir, tiny, flag, value):
    result = Command(bin_dir)("serve", "--model", tiny(), flag, value)
    assert result.status == 2
    assert flag in result.err


def test_cuda_has_only_bf16_activations(start_server, failed_start, emulated_dir, tiny):
    folder = tiny(hidden=64, heads=1, kv_heads=1, head_size=64, layers=1)
    flags = {"bin_dir": emulated_dir, "device": "cuda", "draft": "none", "frozen_seconds": 600}
    flags |= {"kv_cache_tokens": 64, "max_context": 64, "max_sequences": 1}
    for activations in "f32", "int8":
        log = failed_start(folder, activations=activations, quantize="int8", **flags)
        assert f"--activations: {activations} is not supported on CUDA" in log
    usual = start_server(folder, **flags)
    assert_same_model(start_server(folder, activations="bf16", **flags), usual)
    assert usual.get_model().activations == "bf16"
    assert "faster" not in usual.log
