"""Every release gives the fingerprints, tokens and logprob bits of those before it, on every CPU."""

import itertools

import pytest

from golden import pins
from support.examples import flipped
from support.marks import full
from support.modes import FASTEST, PRESENT_SETS
from support.reply import gather

VECTOR_SETS = PRESENT_SETS[1:] or ["portable"]
PLAINEST, BEST = VECTOR_SETS[0], VECTOR_SETS[-1]


def in_turn(cases, kernel_sets):
    return list(zip(cases, itertools.cycle(kernel_sets), strict=False))


@pytest.fixture
def check_pins(start_server, tmp_path):
    def check(case, kernels):
        expected = pins.pinned(case)
        assert expected, f"{case} has no pins: run golden.pins.record"
        server = start_server(pins.source(case.model, tmp_path), cpu_kernels=kernels, **case.flags)
        assert pins.observe(server, case.model) == expected

    return check


# The sets between the plainest and the best share their floats' code with the best, so a few cases do.
@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        *itertools.product(pins.TINY_CASES, dict.fromkeys([PLAINEST, BEST])),
        *itertools.product(pins.cases_of(["ragged", "gpt_oss"]), VECTOR_SETS[1:-1]),
    ],
    ids=str,
)
def test_a_tiny_model_keeps_its_bits(check_pins, case, kernels):
    check_pins(case, kernels)


# They would take minutes for a published model.
@pytest.mark.full
@pytest.mark.parametrize("case", pins.TINY_CASES, ids=str)
def test_a_tiny_model_keeps_its_bits_with_the_portable_kernels(check_pins, case):
    check_pins(case, "portable")


@pytest.mark.parametrize("case", pins.PUBLISHED_CASES, ids=str)
def test_a_published_model_keeps_its_bits(check_pins, case):
    check_pins(case, "auto")


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "kernels"),
    [*in_turn(pins.PUBLISHED_CASES, [PLAINEST]), *in_turn(pins.PUBLISHED_CASES, VECTOR_SETS[1:-1])],
    ids=str,
)
def test_a_published_model_keeps_its_bits_with_the_other_vector_sets(check_pins, case, kernels):
    check_pins(case, kernels)


# test_modes.py compares the sets with one another.
@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        (case, kernels)
        if not case.mode or (case.mode in FASTEST and case.kv_type == "f16")
        else full(case, kernels)
        for case, kernels in in_turn(pins.MODE_CASES, VECTOR_SETS)
    ],
    ids=str,
)
def test_a_mode_or_a_quantised_checkpoint_keeps_its_bits(check_pins, case, kernels):
    check_pins(case, kernels)


@pytest.mark.parametrize(("case", "kernels"), in_turn(pins.ADAPTER_CASES, [BEST, PLAINEST]), ids=str)
def test_an_adapter_keeps_its_bits(check_pins, case, kernels):
    check_pins(case, kernels)


def test_the_digest_notices_the_last_bit_of_each_number(plain):
    request = pins.requests("llama2")["filtered"]
    request.logprobs.row = True
    messages = plain.run(request).messages
    numbers = next(message for message in messages if message.tokens).tokens[0].logprobs
    digests = [pins.digest(gather(messages))]
    for field in ("raw", "processed", "value", "entropy", "kept_log_mass"):
        setattr(numbers, field, flipped(getattr(numbers, field)))
        digests.append(pins.digest(gather(messages)))
    numbers.top.values[0] = flipped(numbers.top.values[0])
    digests.append(pins.digest(gather(messages)))
    numbers.row = bytes([numbers.row[0] ^ 1]) + numbers.row[1:]
    digests.append(pins.digest(gather(messages)))
    assert len(set(digests)) == len(digests)
