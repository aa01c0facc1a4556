"""Every model of tests/families agrees with transformers in fp32. `-k mixtral` tests one family."""

import numpy as np
import pytest

import families
from golden import cases, family_cases
from support.examples import assert_same_model, endless_request
from support.files import write_tensors
from support.tiny_tokenizer import prompt_ids, write_tokenizer

# These only warn of a tensor that they do not expect.
LENIENT = ("llama", "qwen3")


@pytest.fixture(scope="module")
def fingerprints():
    """The name of each model that has been served, by its fingerprint."""
    return {}


@pytest.mark.parametrize("name", [*families.NAMES, *families.names_in("VARIANTS")])
def test_agrees_with_transformers(start_server, tiny, fingerprints, name):
    model = families.model(name)
    server = start_server(tiny(model), draft="none", no_prefix_cache=True, **dict(model.flags))
    family_cases.check(server, name)

    generated = server.run(endless_request(prompt_ids(5), 20)).only
    assert server.score(prompt_ids(5), generated.ids, logprobs={"top": 3}).only.tokens == generated.tokens
    assert fingerprints.setdefault(server.get_model().fingerprint, name) == name


@pytest.mark.parametrize("name", families.names_in("SPELLINGS"))
def test_another_spelling_is_the_same_model(serve, start_server, tiny, name):
    server = start_server(tiny(families.model(name)), draft="none")
    assert_same_model(server, serve(tiny(families.model(name.partition("/")[0])), draft="none"))


@pytest.mark.parametrize("name", families.names_in("REFUSED"))
def test_a_setting_is_refused_by_name(failed_start, tiny, name):
    family, _, words = name.partition("/")
    model = families.table(family, "REFUSED")[words]
    assert words in failed_start(tiny(model), **dict(model.flags))


@pytest.mark.parametrize("family", [name for name in families.NAMES if name not in LENIENT])
def test_an_unexpected_tensor_stops_the_start(failed_start, tmp_path, family):
    model, name = families.model(family), "model.layers.1.self_attn.gate_proj.weight"
    write_tensors(model.write(tmp_path), model.tensors() | {name: np.ones((8, 8), np.float32)})
    assert name in failed_start(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("family", families.NAMES)
def test_folder_straight_from_save_pretrained(start_server, tiny, tmp_path, family, as_published):
    from golden.make_logprobs import load

    model = load(tiny(families.model(family)))
    model.save_pretrained(tmp_path, max_shard_size="900KB", save_original_format=as_published)
    write_tokenizer(tmp_path)
    cases.check_all(start_server(tmp_path), family_cases.expected(family))
