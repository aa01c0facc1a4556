"""No server setting changes a bit, whether a request runs alone or in a batch."""

from dataclasses import replace

import pytest

from support.examples import assert_accepted_and_rejected, draft_counts, mixed_requests
from support.modes import PRESENT_SETS
from support.tiny_model import FAMILIES, TinyModel

# No size here is a multiple of a vector's 16 lanes.
RAGGED = TinyModel(hidden=72, heads=3, kv_heads=1, head_size=24, intermediate=100)

# The other sets add only products of bf16 and of integers, which test_modes.py covers.
INSTRUCTION_SETS = ["portable", "avx2", "avx512", "neon"]


@pytest.fixture
def check(serve, start_server, tiny):
    """Compares a server that has the given flags with the plain one, and gives its replies."""

    def run(model, **flags):
        requests = mixed_requests()
        plain = serve(tiny(model), draft="none", no_prefix_cache=True)
        expected = [plain.run(request) for request in requests]
        assert draft_counts(expected) == (0, 0)
        server = start_server(tiny(model), **flags)
        batched = server.run_together(requests)
        assert batched == expected
        alone = [server.run(request) for request in requests]
        assert alone == expected
        return batched + alone

    return run


@pytest.mark.parametrize("draft_tokens", [1, 2, 7, 15])
def test_draft_length(check, tiny, draft_tokens):
    assert_accepted_and_rejected(
        check(TinyModel(), draft=tiny(TinyModel().draft()), draft_tokens=draft_tokens)
    )


@pytest.mark.parametrize("drafter", ["ngram", "self", "auto"])
def test_built_in_drafter(check, drafter):
    assert_accepted_and_rejected(check(TinyModel("gpt2"), draft=drafter, draft_tokens=3))


# Whether drafting pays depends on timings, so the counts may be anything.
@pytest.mark.parametrize("drafter", ["ngram", "self", "auto", None])
def test_adaptive_draft_length(check, tiny, drafter):
    check(TinyModel(), draft=drafter or tiny(TinyModel().draft()))


def test_16_bit_cache_has_its_own_fingerprint_and_keeps_the_promise(plain, start_server, tiny):
    narrow = start_server(tiny(), kv_cache_type="f16", draft="none", no_prefix_cache=True)
    assert narrow.get_model().fingerprint != plain.get_model().fingerprint
    flags = {"draft_tokens": 4, "max_batch_tokens": 19, "cpu_kernels": "portable"}
    server = start_server(tiny(), kv_cache_type="f16", draft=tiny(TinyModel().draft()), **flags)
    replies = server.run_together(mixed_requests())
    assert replies == [narrow.run(request) for request in mixed_requests()]
    assert replies != plain.run_together(mixed_requests())
    assert_accepted_and_rejected(replies)


def test_low_bit_draft_model(check, tiny):
    draft = tiny(TinyModel().draft())
    assert_accepted_and_rejected(check(TinyModel(), draft=draft, draft_low_bit=True, draft_tokens=3))


def test_draft_model_that_knows_nothing(check, tiny):
    stranger = TinyModel("gpt2", layers=1, hidden=32, heads=1, context=64, seed=9)
    accepted, rejected = draft_counts(check(TinyModel(), draft=tiny(stranger), draft_tokens=3))
    assert rejected > accepted


@pytest.mark.parametrize("tokens", [1, 2, 15, 16, 33, 4096])
def test_chunk_size(check, tiny, tokens):
    check(TinyModel(), draft=tiny(TinyModel().draft()), draft_tokens=4, max_batch_tokens=tokens)


@pytest.mark.parametrize("sequences", [1, 3])
def test_batch_size(check, sequences):
    check(TinyModel(), draft="ngram", max_sequences=sequences)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_thread_count(check, threads):
    check(replace(RAGGED, hidden=200, intermediate=520, vocabulary=9001), draft="none", threads=threads)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    "model",
    [
        RAGGED,
        replace(RAGGED, family="qwen3", dtype="float16"),
        replace(RAGGED, family="gpt2", dtype="float32"),
    ],
    ids=lambda model: model.dtype,
)
def test_instruction_set(check, model, kernels):
    if kernels not in PRESENT_SETS:
        pytest.skip(f"this CPU lacks {kernels}")
    check(model, draft="none", cpu_kernels=kernels)


@pytest.mark.parametrize("family", FAMILIES)
def test_family_with_everything_on(check, tiny, family):
    model = TinyModel(family)
    flags = {"draft_tokens": 5, "max_batch_tokens": 19, "kv_cache_tokens": 320}
    assert_accepted_and_rejected(check(model, draft=tiny(model.draft()), **flags))
