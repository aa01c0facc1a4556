"""Quantised checkpoints keep the promise, and work with drafters, modes and new weights."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from golden import eagle
from golden.quantized import cases
from support import quantized
from support.admin import load, status_of
from support.client import score_request
from support.examples import GREEDY, SAMPLED, assert_same_model, draft_counts, endless_request
from support.files import edit_json
from support.marks import full
from support.quantized import SCHEMES, QuantizedModel
from support.quantized.folder import WEIGHTS_FILE, editing
from support.quantized.stored import rounded, stored, write_stored
from support.tiny_tokenizer import prompt_ids

REQUESTS = [
    endless_request(prompt_ids(1), 16, sampling=GREEDY),
    endless_request(prompt_ids(37, 1), 12, n=2, sampling=SAMPLED, logprobs={"row": True}),
    score_request(prompt_ids(70, 2), prompt_ids(9, 3), logprobs={"prompt_from": 1, "top": 3}),
]
ALONE = {"draft": "none", "no_prefix_cache": True}
BUSY = {"draft": "self", "draft_tokens": 3, "max_batch_tokens": 48}
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture
def folder_of(tiny, tmp_path):
    def write(name):
        if name in cases.SOURCES:
            return cases.write_library_folder(name, tmp_path)
        return tiny(quantized.MODELS[name])

    return write


def assert_keeps_the_promise(start_server, folder, ranks, **flags):
    """Gives the server that ran each request alone."""
    alone = start_server(folder, **ALONE, **flags)
    expected = [alone.run(request) for request in REQUESTS]
    scored = alone.score(prompt_ids(1), expected[0].only.ids, sampling=GREEDY, logprobs={"top": 3})
    assert scored.only.tokens == expected[0].only.tokens
    for count in ranks:
        server = start_server(folder, tensor_parallel=count, **BUSY, **flags)
        replies = server.run_together(REQUESTS)
        assert replies == expected, f"{count} ranks"
        assert server.get_model().fingerprint == alone.get_model().fingerprint
        assert draft_counts(replies)[0] > 0
        server.stop()
    return alone


QUICK = {
    "fp8_block/experts": (1, 2, 4),
    "gptq_desc_act/experts": (1, 2),
    "mxfp4/five_blocks": (1, 2, 4),
    "awq/mixtral": (3,),
    "fp8_tensor/phi3": (2,),
    "ct_mixed": (3,),
    "gptq_desc_act/head": (2,),
    "compressed_tensors/w4a16_actorder": (2,),
}


def _other_ranks(place, name):
    """The models take turns at 2, 3 and 4 ranks. Those of the libraries have two heads."""
    return (2,) if name in cases.SOURCES else (2 + place % 3,)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *QUICK.items(),
        *(
            full(name, _other_ranks(place, name))
            for place, name in enumerate([*quantized.MODELS, *cases.SOURCES])
            if name not in QUICK
        ),
    ],
    ids=str,
)
def test_batches_drafts_ranks_and_scoring_change_no_bit(start_server, folder_of, name, ranks):
    assert_keeps_the_promise(start_server, folder_of(name), ranks)


# ---- Faster activations


@pytest.mark.parametrize("name", ["fp8_block/plain_parts", full("awq/experts"), full("mxfp4/five_blocks")])
def test_with_bf16_activations_a_folder_still_has_its_twins_bits(start_server, tiny, name):
    model = quantized.MODELS[name]
    alone = assert_keeps_the_promise(start_server, tiny(model), [2], activations="bf16")
    twin = start_server(tiny(model.twin()), activations="bf16", **ALONE)
    assert alone.run(REQUESTS[2]) == twin.run(REQUESTS[2])


@pytest.mark.parametrize(
    ("name", "activations"),
    [
        ("gptq_desc_act", "int8"),
        ("mxfp4/five_blocks", "int8"),
        full("gptq_desc_act/plain_parts", "bf16"),
        *(full(name, "int8") for name in ("ct_mixed", "ct_w8a8_zeros", "awq/extreme_zeros", "gptq/experts")),
    ],
)
def test_rounded_activations_cost_no_more_than_in_transformers(start_server, folder_of, name, activations):
    """A median of 63 errors varies by 15%, so 1.65 is three standard deviations of the ratio of two."""
    alone = assert_keeps_the_promise(start_server, folder_of(name), [2], activations=activations)
    expected = cases.expected(name)
    tokens = alone.score(expected["ids"], logprobs={"prompt_from": 1}).prompt_tokens
    error = np.median(np.abs(np.subtract([token.logprobs.raw for token in tokens], expected["logprobs"])))
    print("median nats:", error, "in transformers:", expected["int8_median_nats"])
    assert 1e-4 < error < 1.65 * expected["int8_median_nats"]


# ---- Drafters


def acceptance(server):
    requests = [endless_request(prompt_ids(8, seed), 40, seed=seed, sampling=GREEDY) for seed in range(12)]
    accepted, rejected = draft_counts(server.run_together(requests))
    return accepted / (accepted + rejected)


@pytest.mark.parametrize(
    "name",
    [
        "gptq_int8_desc_act",
        *map(
            full,
            ["fp8_block/shared_experts", "fp8_tensor/far_apart", "ct_mixed", "mxfp4", "awq/extreme_zeros"],
        ),
    ],
)
def test_the_self_drafter_is_accepted_as_often_as_the_twins(start_server, tiny, name):
    model = quantized.MODELS[name]
    coded, plain = (
        acceptance(start_server(tiny(each), draft="self", draft_tokens=1)) for each in (model, model.twin())
    )
    print("acceptance:", coded, "of the twin:", plain)
    assert coded > 0.8 * plain > 0.2


@pytest.mark.parametrize("head", eagle.FITTED)
def test_a_plain_head_keeps_its_acceptance_on_a_quantised_target(start_server, tiny, head):
    flags = {"draft": eagle.FOLDER / head, "draft_tokens": 1}
    target = QuantizedModel(eagle.TARGET, SCHEMES["gptq_v2_int8"])
    plain = acceptance(start_server(tiny(eagle.TARGET), **flags))
    assert acceptance(start_server(tiny(target), **flags)) > 0.8 * plain > 0.05


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["fp8_block", "gptq_v2_int8"])
@pytest.mark.parametrize("head", eagle.FITTED)
def test_a_quantised_head_keeps_its_acceptance_on_a_plain_target(start_server, tiny, tmp_path, head, scheme):
    import torch

    tensors = {}
    for name, tensor in torch.load(eagle.FOLDER / head / "pytorch_model.bin").items():
        module = name.removesuffix(".weight")
        if tensor.ndim == 2:
            parts = SCHEMES[scheme].pack(module, tensor.float().numpy()).tensors
            tensors |= {module + ending: part for ending, part in parts.items()}
        elif name != "t2d":
            tensors[name] = stored("I64", tensor.numpy()) if name == "d2t" else rounded("F16", tensor.numpy())
    write_stored(tmp_path / WEIGHTS_FILE, tensors)
    shutil.copy(eagle.FOLDER / head / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=SCHEMES[scheme].config([]))
    plain, coded = (
        acceptance(start_server(tiny(eagle.TARGET), draft=folder, draft_tokens=1))
        for folder in (eagle.FOLDER / head, tmp_path)
    )
    assert coded > 0.8 * plain > 0.05


@pytest.mark.parametrize("low_bit", [False, full(True)])
def test_a_quantised_draft_model_guesses_its_twin(start_server, tiny, low_bit):
    model = quantized.MODELS["gptq_desc_act"]
    server = start_server(tiny(model.twin()), draft=tiny(model), draft_tokens=1, draft_low_bit=low_bit)
    assert acceptance(server) > (0.5 if low_bit else 0.99)


# ---- New weights and fingerprints


@pytest.fixture
def start(start_server, tmp_path_factory):
    return lambda folder, **flags: start_server(folder, weights_dir=tmp_path_factory.getbasetemp(), **flags)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("gptq_desc_act/experts", 2),
        ("fp8_block/experts", 1),
        full("mxfp4/five_blocks", 3),
        full("ct_mixed", 2),
    ],
)
def test_new_weights_give_the_bits_and_drafts_of_a_cold_start(start, tiny, name, ranks):
    """The two have other scales, zeros and orders as well as other codes."""
    old = quantized.MODELS[name]
    old = replace(old, model=old.model.sized(tied=True))
    new = replace(old, model=old.model.sized(seed=1), seed=1)
    server = start(tiny(old), tensor_parallel=ranks, **BUSY)
    for model in (new, old):
        fresh = start(tiny(model), **BUSY)
        assert load(server, tiny(model)) == fresh.get_model().fingerprint
        for request in REQUESTS:
            reply, expected = server.run(request), fresh.run(request)
            assert (reply, draft_counts([reply])) == (expected, draft_counts([expected]))


def test_new_weights_that_do_not_fit_are_refused_and_change_nothing(start, tiny, tmp_path):
    model = quantized.MODELS["fp8_block"]
    with editing(model.write(tmp_path / "no scale")) as tensors:
        del tensors[f"{DOWN}.weight_scale_inv"]
    with editing(replace(model, seed=1).write(tmp_path / "nan")) as tensors:
        tensors[f"{DOWN}.weight"].data[-1, -1] = 0x7F
    server = start(tiny(model), tensor_parallel=2)
    for folder, words in [
        (tmp_path / "no scale", f"{DOWN}.weight_scale_inv"),
        (tmp_path / "nan", f"{DOWN}.weight"),
        (tiny(model.model), "quantization_config"),
        (tiny(quantized.MODELS["ct_int4"]), "quantization_config"),
    ]:
        assert words in status_of(lambda folder=folder: load(server, folder))[1]
    assert_same_model(server, start(tiny(model)))


def flip_a_bit(data):
    data.view(f"u{data.itemsize}").flat[-1] ^= 1


def swap_two_groups(data):
    other = np.flatnonzero(data != data[0])[0]
    data[[0, other]] = data[[other, 0]]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gptq_desc_act", {f"{DOWN}.{end}": flip_a_bit for end in ("qweight", "qzeros", "scales")}),
        ("gptq_desc_act", {f"{DOWN}.g_idx": swap_two_groups}),
        ("fp8_block/experts", {"model.layers.1.mlp.experts.3.up_proj.weight_scale_inv": flip_a_bit}),
        ("mxfp4", {"model.layers.1.mlp.experts.gate_up_proj_scales": flip_a_bit}),
        full(
            "ct_int4_zeros_actorder",
            {f"{DOWN}.weight_zero_point": flip_a_bit, f"{DOWN}.weight_g_idx": swap_two_groups},
        ),
    ],
)
def test_the_fingerprint_covers_each_part_of_a_matrix(start, tiny, tmp_path, name, changes):
    folder = tiny(quantized.MODELS[name])
    server = start(folder, draft="none")
    fingerprints = [server.get_model().fingerprint]
    for key, change in changes.items():
        with editing(shutil.copytree(folder, tmp_path / key)) as tensors:
            change(tensors[key].data)
        fingerprints.append(load(server, tmp_path / key))
    assert len(set(fingerprints)) == len(fingerprints)
    assert load(server, folder) == fingerprints[0]


def test_the_fingerprint_tells_gptqs_two_formats_apart(start_server, tiny, tmp_path):
    """The same tensors mean zero points that differ by one."""
    model = quantized.MODELS["gptq_zeros"]
    other = model.quantization() | {"checkpoint_format": "gptq_v2"}
    edit_json(model.write(tmp_path) / "config.json", quantization_config=other)
    one, two = (start_server(folder, **ALONE).run(REQUESTS[2]) for folder in (tiny(model), tmp_path))
    assert one != two
    assert one.fingerprint != two.fingerprint
