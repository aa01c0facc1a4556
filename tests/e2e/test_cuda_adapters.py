"""Adapters through the CUDA back end, on the emulator of tests/cuda. Graphs are on unless a test says so."""

import numpy as np
import pytest

import families
from support import adapters
from support.admin import load_adapter, unload_adapter
from support.examples import SAMPLED, assert_accepted_and_rejected, changed, endless_request, predicting
from support.reply import gather
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

# Two ranks share neither its key heads nor its vocabulary evenly.
DENSE = TinyModel(layers=1, hidden=64, heads=3, kv_heads=3, head_size=64, intermediate=96)
MIXTURE = families.model("qwen3_moe").sized(layers=1, hidden=64, heads=2, kv_heads=1)
FLAGS = {"max_context": 64, "kv_cache_tokens": 512, "max_sequences": 4, "max_batch_tokens": 40}
FLAGS |= {"draft": "none", "frozen_seconds": 600}

PLAIN = endless_request(prompt_ids(19), 6, sampling=SAMPLED)
REQUESTS = [changed(PLAIN, model=name) for name in ("wide", "", "narrow")]


@pytest.fixture
def start(start_server, emulated_dir, tiny, tmp_path):
    """The server's --weights-dir has the adapters `wide` and `narrow`."""

    def go(model, device="cuda", **flags):
        adapters.write_adapter(tmp_path / "wide", model, rank=9, modules=adapters.everything(model))
        adapters.write_adapter(tmp_path / "narrow", model, rank=2, modules=["v_proj"], seed=1)
        flags = {"weights_dir": tmp_path} | FLAGS | flags
        return start_server(tiny(model), bin_dir=emulated_dir, device=device, **flags)

    return go


def with_both(server):
    for name in ("wide", "narrow"):
        load_adapter(server, name, name)
    return server


@pytest.mark.parametrize(
    ("model", "ranks"),
    [(DENSE, 2), (MIXTURE, 1), pytest.param(MIXTURE, 2, marks=pytest.mark.full)],
    ids=["dense-2", "experts-1", "experts-2"],
)
def test_batches_drafts_ranks_and_graphs_change_no_bit(start, model, ranks):
    plain = with_both(start(model, no_cuda_graphs=True, no_prefix_cache=True))
    expected = [plain.run(request) for request in REQUESTS]
    assert expected[0] != expected[1] != expected[2] != expected[0]

    server = with_both(start(model, tensor_parallel=ranks))
    guessing = [predicting(each, reply.only.ids, 3) for each, reply in zip(REQUESTS, expected, strict=True)]
    together = server.run_together(guessing)
    assert together == expected
    assert_accepted_and_rejected(together)
    scored = server.score(
        prompt_ids(19), expected[0].only.ids, model="wide", sampling=SAMPLED, logprobs={"top": 3}
    )
    assert scored.only.tokens == expected[0].only.tokens


def test_recorded_graphs_follow_a_load_and_a_reload_beside_a_stream(start):
    long = endless_request(prompt_ids(3), 40)
    without = start(DENSE, weights_dir=None).run(long)
    server = start(DENSE)
    stream = server.start(long)
    first = next(stream)
    wide, _, narrow = with_both(server).run_together(REQUESTS)
    assert gather([first, *stream]) == without

    stream = server.start(REQUESTS[0])
    first = next(stream)
    load_adapter(server, "wide", "narrow")
    assert server.run(REQUESTS[0]) == narrow != wide
    assert gather([first, *stream]) == wide

    unload_adapter(server, "wide")
    load_adapter(server, "narrow", "wide")  # Into a place that another has had.
    assert server.run(REQUESTS[2]) == wide


def test_an_adapter_adds_no_error_to_that_of_bf16(start):
    """The CPU, which computes in fp32, is compared with PEFT elsewhere."""

    def logprobs(server):
        replies = [
            server.score(prompt_ids(60), logprobs={"prompt_from": 1}, model=name) for name in ("", "wide")
        ]
        return np.array([[token.logprobs.raw for token in reply.prompt_tokens] for reply in replies])

    exact, ours = (logprobs(with_both(start(DENSE, device))) for device in ("cpu", "cuda"))
    base_error, adapter_error = np.sqrt(np.mean((ours - exact) ** 2, axis=1))
    assert adapter_error < 1.5 * base_error < np.std(exact[1] - exact[0]) / 10
