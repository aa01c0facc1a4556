"""Quantised folders and --quantize, served through the CUDA back end on the emulator."""

import numpy as np
import pytest

from support import quantized
from support.examples import SAMPLED, draft_counts, endless_request
from support.tiny_tokenizer import prompt_ids

FLAGS = {
    "device": "cuda",
    "max_context": 64,
    "kv_cache_tokens": 256,
    "max_sequences": 2,
    "frozen_seconds": 600,
}
PLAIN = {"draft": "none", "no_prefix_cache": True, "no_cuda_graphs": True}
# Its prompt runs in pieces that are streamed, where the plain server's is tiled.
BUSY = {"draft": "self", "draft_tokens": 2, "tensor_parallel": 2, "max_batch_tokens": 24}
PROMPT = prompt_ids(37, seed=1)
REQUEST = endless_request(PROMPT, 5, sampling=SAMPLED, logprobs={"top": 3, "prompt_from": 1})

QUICK = ["gptq_desc_act/experts", "mxfp4/five_blocks"]
FOLDERS = [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in quantized.MODELS]


@pytest.fixture
def start(start_server, emulated_dir, tiny):
    return lambda model, **flags: start_server(tiny(model), bin_dir=emulated_dir, **(FLAGS | flags))


def prompt_logprobs(reply):
    return np.array([token.logprobs.raw for token in reply.prompt_tokens])


def distance(reply, other):
    """The median passes over the positions at which two experts nearly tie."""
    return np.median(np.abs(prompt_logprobs(reply) - prompt_logprobs(other)))


def assert_same_when_busy(server, expected):
    reply = server.run(REQUEST)
    assert reply == expected
    assert draft_counts([reply])[0] > 0


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_gives_the_numbers_of_its_twin_at_one_rank_and_two(start, start_server, tiny, name):
    model = quantized.MODELS[name]
    reply, twin = start(model, **PLAIN).run(REQUEST), start(model.twin(), **PLAIN).run(REQUEST)
    if quantized.is_reordered(name):
        # Its sums take another order, which may cost as much as bf16 does.
        exact = start_server(tiny(model.twin()), draft="none").run(REQUEST)
        assert distance(reply, exact) <= 2 * distance(twin, exact)
    else:
        assert (reply.prompt_tokens, reply.only) == (twin.prompt_tokens, twin.only)
    assert_same_when_busy(start(model, **BUSY), reply)


@pytest.mark.parametrize(
    ("model", "quantize"),
    [
        pytest.param(quantized.DENSE, "int8", id="dense-int8", marks=pytest.mark.full),
        pytest.param(quantized.DENSE, "int4", id="dense-int4", marks=pytest.mark.full),
        pytest.param(quantized.EXPERTS, "int8", id="experts-int8", marks=pytest.mark.full),
        pytest.param(quantized.EXPERTS, "int4", id="experts-int4"),
    ],
)
def test_rounding_at_load_costs_what_it_does_on_a_cpu_and_keeps_its_bits(
    start, start_server, tiny, model, quantize
):
    plain = start(model, **PLAIN).run(REQUEST)
    reply = start(model, quantize=quantize, **PLAIN).run(REQUEST)
    assert reply.fingerprint != plain.fingerprint
    exact, on_cpu = (
        start_server(tiny(model), draft="none", quantize=q).run(REQUEST) for q in ("none", quantize)
    )
    assert 0 < distance(reply, plain) <= 2 * (distance(on_cpu, exact) + distance(plain, exact))
    assert_same_when_busy(start(model, quantize=quantize, **BUSY), reply)
