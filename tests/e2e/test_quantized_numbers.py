"""A quantised checkpoint gives the numbers of its dequantised twin, as a library unpacks it."""

import pytest

from golden.quantized import cases
from support import quantized
from support.examples import endless_request
from support.marks import full_unless
from support.quantized.folder import WEIGHTS_FILE
from support.quantized.stored import read_stored
from support.tiny_tokenizer import prompt_ids

REQUEST = endless_request(prompt_ids(40), 8, logprobs={"prompt_from": 1, "top": 3})
ALONE = {"draft": "none", "no_prefix_cache": True}
# These differ from others only in their sizes or their family.
SLOW = ("ct_int4_channel", "ct_int8", "gptq_v2_int8", "gptq_v2_desc_act", "ct_int4_actorder", "awq/phi3")
SLOW += ("ct_w8a8/experts", "ct_fp8_channel/experts", "gptq/experts", "awq/experts", "fp8_block", "gptq_v2")
WRITTEN = full_unless(lambda name: name not in SLOW, quantized.MODELS)


@pytest.mark.parametrize("name", cases.SOURCES)
def test_a_folder_that_a_library_packed(start_server, tmp_path, name):
    cases.check(start_server(cases.write_library_folder(name, tmp_path), **ALONE), name)


@pytest.mark.parametrize("name", WRITTEN)
def test_the_libraries_unpack_our_folders_to_our_twins(tiny, name):
    twin = read_stored(tiny(quantized.MODELS[name].twin()) / WEIGHTS_FILE)
    digest = cases.digest({key: tensor.data for key, tensor in twin.items()})
    assert digest == cases.expected(name)["digest"], "if the model changed, run golden.quantized.make"


@pytest.mark.parametrize("name", WRITTEN)
def test_a_folder_agrees_with_transformers_and_has_its_twins_bits(start_server, tiny, name):
    model = quantized.MODELS[name]
    server = start_server(tiny(model), **ALONE)
    cases.check(server, name)
    if not quantized.is_reordered(name):
        assert server.run(REQUEST) == start_server(tiny(model.twin()), **ALONE).run(REQUEST)


@pytest.mark.parametrize(
    "names",
    [
        ("gptq_v2/extreme_zeros", "awq/extreme_zeros", "ct_int4/extreme_zeros"),
        ("gptq/extreme_zeros", "gptq_v2/extreme_zeros_but_0"),
    ],
    ids=["0, 1, 8, 15", "1, 8, 15"],
)
def test_the_folders_with_extreme_zero_points_have_one_twin(names):
    """Each has its twin's bits, as the test above shows, so all unpack alike."""
    assert len({cases.expected(name)["digest"] for name in names}) == 1
