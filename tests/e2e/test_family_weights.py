"""LoadWeights on each family gives a cold start's bits, and takes no other setting."""

import grpc
import pytest

import families
from support.admin import load, status_of
from support.examples import assert_same_model, draft_counts, endless_request
from support.marks import full_unless
from support.tiny_decoder import FULL, SLIDING, yarn
from support.tiny_tokenizer import prompt_ids

REQUEST = endless_request(prompt_ids(40), 12)
QUICK = ("qwen3_moe", "gpt_oss", "gemma4_text", "qwen3_5_moe_text")


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.mark.parametrize("family", full_unless(lambda name: name in QUICK, families.NAMES))
def test_new_weights_give_the_bits_and_drafts_of_a_cold_start(start_server, tiny, root, family):
    model, flags = families.model(family), {"draft": "self", "draft_tokens": 3}
    # As a trainer leaves it: in fp32, and with its experts as they lie in memory.
    trained = tiny(model, seed=1, dtype="float32", fused=True, shards=3)
    server = start_server(tiny(model), tensor_parallel=3, weights_dir=root, **flags)
    fresh = start_server(tiny(model, seed=1), **flags)
    before = server.run(REQUEST)

    assert load(server, trained) != before.fingerprint
    assert draft_counts([server.run(REQUEST)]) == draft_counts([fresh.run(REQUEST)])
    assert_same_model(server, fresh)
    assert load(server, tiny(model)) == before.fingerprint
    assert server.run(REQUEST) == before


def test_new_weights_keep_the_choice_of_longrope(start_server, tiny, root):
    model = families.model("phi3/long_factors")
    server = start_server(tiny(model), longrope="long", weights_dir=root)
    load(server, tiny(model, seed=1))
    assert_same_model(server, start_server(tiny(model, seed=1), longrope="long"))


# Settings that change the numbers and no tensor, by the name that the refusal must hold.
CHANGES = {
    "qwen3_moe": {"num_experts_per_tok": 2, "norm_topk_prob": False, "hidden_act": "gelu_new"},
    "granitemoe": {
        "embedding_multiplier": 2,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.5,
        "logits_scaling": 2,
    },
    "gpt_oss": {"sliding_window": 9, "layer_types": [FULL, SLIDING]},
    "glm4_moe": {"n_group": 3, "topk_group": 3, "routed_scaling_factor": 2.0},
    "gemma3_text": {"query_pre_attn_scalar": 64, "final_logit_softcapping": 30.0},
    "gemma4_text": {"top_k_experts": 2, "rms_norm_eps": 1e-5},
    "qwen3_next": {"norm_topk_prob": False},
}
ROPE_CHANGES = {"truncate": False, "beta_fast": 8.0, "attention_factor": 1.0, "factor": 4.0}
CHANGED = {
    **{
        (family, key): families.model(family).having(**{key: value})
        for family, changes in CHANGES.items()
        for key, value in changes.items()
    },
    **{
        ("llama", key): families.model("llama").having(rope_parameters=yarn(**{key: value}))
        for key, value in ROPE_CHANGES.items()
    },
    ("phi3", "partial_rotary_factor"): families.model("phi3").having(
        rope_parameters={"partial_rotary_factor": 0.5}
    ),
    ("mixtral", "model_type"): families.model("qwen3_moe"),
}


@pytest.mark.parametrize(("family", "key"), CHANGED)
def test_a_changed_setting_is_refused_by_name(serve, tiny, root, family, key):
    server = serve(tiny(families.model(family)), draft="none", weights_dir=root)
    code, message = status_of(lambda: load(server, tiny(CHANGED[family, key])))
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert key in message


@pytest.mark.full
@pytest.mark.parametrize(("family", "key"), CHANGED)
def test_a_changed_setting_changes_the_fingerprint(serve, start_server, tiny, root, family, key):
    server = serve(tiny(families.model(family)), draft="none", weights_dir=root)
    other = start_server(tiny(CHANGED[family, key]), draft="none")
    assert other.run(REQUEST) != server.run(REQUEST)
    assert other.get_model().fingerprint != server.get_model().fingerprint


@pytest.mark.full
@pytest.mark.parametrize("family", families.NAMES)
def test_no_variant_with_other_settings_passes_for_new_weights(serve, tiny, root, family):
    model = families.model(family)
    server = serve(tiny(model), draft="none", weights_dir=root)
    before = server.run(REQUEST)
    for name, variant in families.table(family, "VARIANTS").items():
        if variant.config() != model.config():
            assert "only the weights" in status_of(lambda variant=variant: load(server, tiny(variant)))[1], (
                name
            )
    after = server.run(REQUEST)
    assert (after, after.fingerprint) == (before, before.fingerprint)
