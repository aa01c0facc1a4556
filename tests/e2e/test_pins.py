"""Every release gives the fingerprints, tokens and logprob bits of those before it, on every CPU."""

import platform

import pytest

from golden import pins
from support.examples import flipped
from support.reply import gather
from support.server import StartError

VECTOR_SETS = {"x86_64": ["avx2", "avx512"], "aarch64": ["neon"]}.get(platform.machine(), ["portable"])

each_kv_type = pytest.mark.parametrize("kv_type", pins.KV_TYPES)
each_vector_set = pytest.mark.parametrize("kernels", VECTOR_SETS)


@pytest.fixture
def check_pins(start_server, tmp_path):
    def check(model, kv_type, kernels):
        source = pins.source(model, tmp_path)
        try:
            server = start_server(source, draft="none", kv_cache_type=kv_type, cpu_kernels=kernels)
        except StartError as failure:
            if f'this CPU has no "{kernels}" kernels' in failure.log:
                pytest.skip(f"this CPU lacks {kernels}")
            raise
        assert pins.observe(server, model) == pins.pinned(model, kv_type)

    return check


@each_vector_set
@each_kv_type
@pytest.mark.parametrize("model", pins.TINY_MODELS)
def test_a_tiny_model_keeps_its_bits(check_pins, model, kv_type, kernels):
    check_pins(model, kv_type, kernels)


# They would take minutes for a published model.
@pytest.mark.full
@each_kv_type
@pytest.mark.parametrize("model", pins.TINY_MODELS)
def test_a_tiny_model_keeps_its_bits_with_the_portable_kernels(check_pins, model, kv_type):
    check_pins(model, kv_type, "portable")


@each_kv_type
@pytest.mark.parametrize("model", pins.PUBLISHED_MODELS)
def test_a_published_model_keeps_its_bits(check_pins, model, kv_type):
    check_pins(model, kv_type, "auto")


@pytest.mark.full
@each_vector_set
@each_kv_type
@pytest.mark.parametrize("model", pins.PUBLISHED_MODELS)
def test_a_published_model_keeps_its_bits_with_each_vector_set(check_pins, model, kv_type, kernels):
    check_pins(model, kv_type, kernels)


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
