"""Every model of tests/families agrees with transformers in fp32. `-k mixtral` tests one family."""

import functools

import numpy as np
import pytest
from transformers import AutoConfig

import families
from golden import cases, family_cases
from support.admin import load, status_of
from support.examples import assert_same_model, endless_request
from support.files import edit_json, write_tensors
from support.marks import full_unless
from support.tiny_decoder import ABSENT
from support.tiny_tokenizer import prompt_ids, write_tokenizer

# These only warn of a tensor that they do not expect.
LENIENT = ("llama", "qwen3")


def is_quick(name):
    """Whether a variant or a spelling runs without --full."""
    return name.endswith(
        ("/defaults", "_factors", "/largest_heads", "/small_norm_weights", "/published", "/fused")
    )


@pytest.fixture(scope="module")
def fingerprints():
    """The name of each model that has been served, by its fingerprint."""
    return {}


@pytest.mark.parametrize("name", [*families.NAMES, *full_unless(is_quick, families.names_in("VARIANTS"))])
def test_agrees_with_transformers(start_server, tiny, fingerprints, name):
    model = families.model(name)
    server = start_server(tiny(model), draft="none", no_prefix_cache=True, **dict(model.flags))
    family_cases.check(server, name)

    generated = server.run(endless_request(prompt_ids(5), 20)).only
    assert server.score(prompt_ids(5), generated.ids, logprobs={"top": 3}).only.tokens == generated.tokens
    assert fingerprints.setdefault(server.get_model().fingerprint, name) == name


@pytest.mark.parametrize("name", full_unless(is_quick, families.names_in("SPELLINGS")))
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
    from golden import make_logprobs

    model = make_logprobs.load(tiny(families.model(family)))
    model.save_pretrained(tmp_path, max_shard_size="900KB", save_original_format=as_published)
    write_tokenizer(tmp_path)
    cases.check_all(start_server(tmp_path), family_cases.expected(family))


@pytest.mark.full
@pytest.mark.parametrize("name", families.names_in("VARIANTS"))
def test_config_means_the_same_when_transformers_spells_it_out(start_server, tmp_path, name):
    """This reaches defaults that a short text does not, such as a window of 4096."""
    model = families.model(name)
    if name.endswith("/defaults"):
        model = model.having(max_position_embeddings=ABSENT)
    server = start_server(model.write(tmp_path / "ours"), weights_dir=tmp_path, **dict(model.flags))
    AutoConfig.from_pretrained(tmp_path / "ours").save_pretrained(model.write(tmp_path / "theirs"))
    fingerprint = server.get_model().fingerprint
    assert load(server, tmp_path / "theirs") == fingerprint


@pytest.mark.full
@pytest.mark.parametrize("family", families.NAMES)
def test_sizes_default_as_in_transformers(start_server, tmp_path, family):
    """No tiny model has these sizes, but the refusal of new weights says what was read."""
    # With these settings, every size is in use and none is bound by another.
    unbound = {"mlp_only_layers": [0], "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    model = families.model(family).having(**unbound)
    server = start_server(model.write(tmp_path / "served"), weights_dir=tmp_path)
    defaults = AutoConfig.for_model(family)
    for key in ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"):
        if not hasattr(defaults, key):
            continue
        folder = model.write(tmp_path / key)
        edit_json(folder / "config.json", key, "layer_types", "no_rope_layers")
        _, message = status_of(functools.partial(load, server, folder))
        assert f"{key}: {getattr(defaults, key)}, but" in message
