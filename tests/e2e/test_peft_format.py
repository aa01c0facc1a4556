"""An adapter's folder means what it means to PEFT, or is refused by name."""

import itertools
import math
import re

import grpc
import numpy as np
import pytest

import families
from golden import cases, classifier_cases, lora
from support import adapters
from support.adapters import ATTENTION, EXPERTS, HEAD, make_adapter, save_adapter
from support.admin import load, start_load_adapter, status_of, upload
from support.classifiers import classify, logits_of
from support.faults import kill_workers, wait_until_ready
from support.marks import full
from support.tiny_model import TinyModel

LLAMA = TinyModel()
Q = "base_model.model.model.layers.0.self_attn.q_proj"
Q_A, Q_B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
HEAD_COPY = "base_model.model.lm_head.base_layer.weight"


def loaded(server, folder):
    return start_load_adapter(server, "tuned", folder).result()


def scored(server):
    reply = server.score(lora.IDS, model="tuned", logprobs={"prompt_from": 1})
    return [token.logprobs.raw for token in reply.prompt_tokens]


@pytest.fixture
def server_of(serve, tiny, tmp_path_factory):
    def get(model):
        source = tiny(model) if isinstance(model, TinyModel) else model
        return serve(source, weights_dir=tmp_path_factory.getbasetemp(), draft="none", max_lora_rank=64)

    return get


@pytest.fixture
def fingerprint(server_of, tmp_path):
    """Of the adapter with that configuration and those tensors."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def get(config, tensors, model=LLAMA):
        return loaded(server_of(model), save_adapter(next(folders), config, tensors)).fingerprint

    return get


@pytest.fixture
def refusal(fingerprint):
    def get(*adapter):
        code, message = status_of(lambda: fingerprint(*adapter))
        assert code != grpc.StatusCode.INTERNAL
        return message

    return get


def renamed(tensors, pattern, replacement):
    result = {re.sub(pattern, replacement, name, count=1): tensor for name, tensor in tensors.items()}
    assert result.keys() != tensors.keys()
    return result


BY_MODEL = sorted(lora.CASES, key=lambda name: lora.CASES[name].model)


@pytest.mark.parametrize(
    "name", [name if lora.CASES[name].model in lora.MODELS else full(name) for name in BY_MODEL]
)
def test_logprobs_are_pefts(server_of, tmp_path, name):
    expected = lora.write(name, tmp_path)
    server = server_of(lora.CASES[name].base())
    loaded(server, tmp_path)
    cases.assert_close(scored(server), expected)


# ---- Other spellings of the same adapter

SPELLINGS = {
    "bare": (r"^base_model\.model\.", ""),
    "of_the_decoder": (r"model\.layers", "layers"),
    "named": (r"\.weight$", ".default.weight"),
    "compiled": (r"^", "_orig_mod."),
    "sharded": (r"(layers\.\d\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module."),
    "multimodal": (r"model\.layers", "model.language_model.layers"),
    "older_multimodal": (r"model\.layers", "language_model.model.layers"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_wrappers_in_names_change_nothing(fingerprint, spelling):
    config, tensors = make_adapter(LLAMA)
    assert fingerprint(config, renamed(tensors, *SPELLINGS[spelling])) == fingerprint(config, tensors)


def test_a_vision_towers_adapter_is_left_out(fingerprint, refusal):
    config, tensors = make_adapter(LLAMA)
    tower = renamed(tensors, r"model\.layers", "model.vision_tower.encoder.layers")
    assert fingerprint(config, tensors | tower) == fingerprint(config, tensors)
    assert "no lora_A and lora_B for the text model" in refusal(config, tower)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_equal_numbers_of_any_type_are_one_adapter(fingerprint, dtype):
    config, narrow = make_adapter(LLAMA, dtype=dtype)
    wide = ({name: each.astype(kind) for name, each in narrow.items()} for kind in (np.float32, np.float64))
    assert {fingerprint(config, tensors) for tensors in wide} == {fingerprint(config, narrow)}


def test_doubles_that_are_no_floats_are_counted(server_of, tmp_path):
    config, tensors = make_adapter(LLAMA, dtype="float64")
    tensors[Q_A][0, :3] = 0.1
    assert loaded(server_of(LLAMA), save_adapter(tmp_path, config, tensors)).rounded_values == 3


def test_the_fingerprint_covers_each_number_the_scale_and_the_module(fingerprint):
    config, tensors = make_adapter(LLAMA, modules=["layers.0.self_attn.q_proj"], target_modules="all-linear")
    nudged = [tensors | {name: tensors[name].copy()} for name in (Q_A, Q_B)]
    for each, name in zip(nudged, (Q_A, Q_B), strict=True):
        each[name].view(np.uint32)[-1, -1] ^= 1
    others = [(config, each) for each in (tensors, *nudged, renamed(tensors, "q_proj", "o_proj"))]
    assert len({fingerprint(*each) for each in [*others, (config | {"lora_alpha": 9}, tensors)]}) == 5
    assert fingerprint(config | {"use_rslora": True, "lora_alpha": 4}, tensors) == fingerprint(
        config, tensors
    )


def test_options_that_change_nothing_pass(fingerprint, server_of):
    config, tensors = make_adapter(LLAMA)
    harmless = {
        "lora_dropout": 0.1,
        "init_lora_weights": "gaussian",
        "modules_to_save": [],
        "fan_in_fan_out": True,
        "auto_mapping": {"base_model_class": "LlamaForCausalLM"},
        "option_of_a_later_version": None,
        "use_a_later_variant": False,
        "target_modules": [*config["target_modules"], "lm_head", "of_another_family"],
    }
    assert fingerprint(config | harmless, tensors) == fingerprint(config, tensors)
    assert "no tensors for some targeted modules, such as lm_head" in server_of(LLAMA).log


def test_a_configuration_saved_on_windows_is_read(server_of, tmp_path):
    path = adapters.write_adapter(tmp_path, LLAMA) / adapters.CONFIG
    before = loaded(server_of(LLAMA), tmp_path).fingerprint
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert loaded(server_of(LLAMA), tmp_path).fingerprint == before


def test_a_rank_for_each_module_is_taken(fingerprint):
    ranks = {module.name: 1 + index for index, module in enumerate(adapters.modules_of(LLAMA))}
    filler = {f"other.layers.{layer}.q_proj": 5 for layer in range(2000)}
    config, tensors = make_adapter(LLAMA, rank_pattern=ranks)
    assert fingerprint(config | {"rank_pattern": filler | ranks}, tensors) == fingerprint(config, tensors)


def unpacked(model, packed, rank):
    single = {}
    for layer, (stack, parts) in itertools.product(
        range(model.layers), [("experts.base_layer", ["gate_proj", "up_proj"]), ("experts", ["down_proj"])]
    ):
        a, b = (packed[f"base_model.model.model.layers.{layer}.mlp.{stack}.lora_{x}.weight"] for x in "AB")
        experts = len(a) // rank
        for expert, (half, part) in itertools.product(range(experts), enumerate(parts)):
            name = f"model.layers.{layer}.mlp.experts.{expert}.{part}"
            single[f"{name}.lora_A.weight"] = a[rank * expert : rank * (expert + 1)]
            single[f"{name}.lora_B.weight"] = np.split(b[:, expert::experts], len(parts))[half].copy()
    return single


def test_prime_rls_single_experts_are_the_packed_ones(fingerprint):
    model = families.model("qwen3_moe")
    config, packed = make_adapter(model, rank=3, modules=EXPERTS)
    theirs = {"peft_type": "LORA", "r": 3, "lora_alpha": 6.0, "bias": "none", "target_modules": ["experts"]}
    assert fingerprint(theirs, unpacked(model, packed, 3), model) == fingerprint(config, packed, model)


def test_single_experts_keep_the_scale_of_their_training(fingerprint, server_of):
    model = families.model("qwen3_moe")
    config, packed = make_adapter(
        model, rank=3, modules=EXPERTS, use_rslora=True, alpha_pattern={"gate_up_proj": 5}
    )
    apart = {
        "target_modules": ["gate_proj", "up_proj", "down_proj"],
        "target_parameters": None,
        "alpha_pattern": {"gate_proj": 5, "up_proj": 5},
    }
    assert fingerprint(config | apart, unpacked(model, packed, 3), model) == fingerprint(
        config, packed, model
    )
    assert "PEFT fuses them as it loads them" in server_of(model).log


def test_prime_rl_targets_fused_experts_by_their_module(fingerprint):
    model = families.model("gpt_oss")
    config, tensors = make_adapter(model, modules=EXPERTS)
    theirs = config | {"target_modules": ["experts"], "target_parameters": None}
    assert fingerprint(theirs, tensors, model) == fingerprint(config, tensors, model)


def test_keys_and_values_of_a_layer_that_shares_them_are_left_out(fingerprint):
    model = families.model("gemma4_text")
    config, tensors = make_adapter(model, modules=["k_proj"])
    first = {name: tensor for name, tensor in tensors.items() if ".0." in name}
    spare = renamed(first, r"\.0\.", f".{model.layers - 1}.")
    assert not spare.keys() & tensors.keys()
    assert fingerprint(config, tensors | spare, model) == fingerprint(config, tensors, model)


# ---- The copy of the head that PEFT saves


@pytest.mark.parametrize(
    ("model", "stored", "dtype"),
    [
        (LLAMA, "lm_head.weight", "float32"),
        (cases.TINY_MODELS["gpt2"], "transformer.wte.weight", "bfloat16"),
    ],
    ids=["widened", "tied_and_narrowed"],
)
def test_a_copy_of_the_head_passes_only_if_it_is_the_same(fingerprint, refusal, model, stored, dtype):
    config, tensors = make_adapter(model, modules=[HEAD])
    copy = model.tensors()[stored].astype(dtype)
    assert fingerprint(config, tensors | {HEAD_COPY: copy}, model) == fingerprint(config, tensors, model)
    resized = np.concatenate([copy, copy[:8]])
    copy[-1, -1] *= 1.02
    for other in (copy, resized):
        message = refusal(config, tensors | {HEAD_COPY: other}, model)
        assert "lm_head.base_layer.weight" in message
        assert "save_embedding_layers=False" in message


def test_a_copy_of_the_head_may_be_of_the_new_weights(start_server, tiny, tmp_path, tmp_path_factory):
    server = start_server(tiny(), weights_dir=tmp_path, spool_dir=tmp_path_factory.mktemp("spool"))
    newer = TinyModel(seed=1)
    config, tensors = make_adapter(newer, modules=[HEAD])
    folder = save_adapter(
        tmp_path / "adapter", config, tensors | {HEAD_COPY: newer.tensors()["lm_head.weight"]}
    )
    assert "save_embedding_layers" in status_of(lambda: loaded(server, folder))[1]
    upload(server, {"lm_head.weight": newer.tensors()["lm_head.weight"]}, partial=True)
    assert loaded(server, folder).fingerprint


def test_a_copy_that_has_passed_does_so_after_new_weights_and_a_restart(start_server, tiny, tmp_path):
    server = start_server(tiny(), weights_dir=tmp_path)
    second, third = TinyModel(seed=1), TinyModel(seed=2)
    config, tensors = make_adapter(second, modules=[HEAD])
    load(server, second.write(tmp_path / "second"))
    loaded(
        server,
        save_adapter(tmp_path / "adapter", config, tensors | {HEAD_COPY: second.tensors()["lm_head.weight"]}),
    )
    load(server, third.write(tmp_path / "third"))
    before = scored(server)
    kill_workers(server)
    wait_until_ready(server)
    assert scored(server) == before


# ---- Refusals

REFUSED_SETTINGS = [
    ("use_dora: DoRA", {"use_dora": True}),
    ("modules_to_save", {"modules_to_save": ["lm_head"]}),
    ("lora_bias", {"lora_bias": True}),
    ('bias: "lora_only"', {"bias": "lora_only"}),
    ("trainable_token_indices", {"trainable_token_indices": [0]}),
    ("alora_invocation_tokens", {"alora_invocation_tokens": [5]}),
    ("layer_replication", {"layer_replication": [[0, 2], [1, 2]]}),
    ("use_qalora", {"use_qalora": True}),
    ("use_bdlora", {"use_bdlora": {"nblocks": 2}}),
    ("arrow_config", {"arrow_config": {"top_k": 3}}),
    *(
        (f'init_lora_weights: "{start}"', {"init_lora_weights": start})
        for start in ("pissa", "pissa_niter_4", "OLoRA", "loftq", "corda", "astra", "lora_ga", "later")
    ),
    ('peft_type: "IA3"', {"peft_type": "IA3"}),
    ("peft_type: missing", {"peft_type": None}),
    ("use_later: an unknown option", {"use_later": 1}),
    ("r: must be at least 1", {"r": 0}),
    ("r: must be", {"r": "4"}),
    ("r: a rank of 65, but --max-lora-rank is 64", {"r": 65}),
    ("rank_pattern: a rank of 65", {"rank_pattern": {"down_proj": 65}}),
    ("a rank of 8, from r, make it [8, 128]", {"r": 8}),
    ("a rank of 2, from rank_pattern", {"rank_pattern": {"v_proj": 2}}),
    ("lora_alpha", {"lora_alpha": math.nan}),
    ("lora_alpha", {"lora_alpha": 1e39}),
    ("alpha_pattern: q_proj", {"alpha_pattern": {"q_proj": None}}),
    ('rank_pattern: "[q" is no regular expression', {"rank_pattern": {"[q": 2}}),
    ("rank_pattern: 4097 patterns", {"rank_pattern": {f"m{i}": 2 for i in range(4097)}}),
    ("target_modules: too costly", {"target_modules": r"(.*)*(.*)*\1\2\d"}),
    ("target_modules: missing", {"target_modules": None}),
    ("target_parameters: must be a list", {"target_parameters": "down_proj"}),
    ("0.mlp.down_proj: PEFT would not apply it", {"target_modules": ["proj", "q_proj"]}),
    ("0.mlp.down_proj: PEFT would not apply it", {"target_modules": "down_proj"}),
    ("0.mlp.up_proj: PEFT would not apply it", {"exclude_modules": ["up_proj"]}),
    ("1.mlp.down_proj: PEFT would not apply it", {"layers_to_transform": 0}),
    ("lm_head: missing", {"target_modules": ".*(proj|head)", "init_lora_weights": False}),
]


@pytest.mark.parametrize(
    ("cause", "settings"), REFUSED_SETTINGS, ids=[cause for cause, _ in REFUSED_SETTINGS]
)
def test_a_setting_is_refused_by_name(refusal, cause, settings):
    config, tensors = make_adapter(LLAMA)
    assert cause in refusal(config | settings, tensors)


def ones(*shape, last=1.0, dtype=np.float32):
    tensor = np.ones(shape, dtype)
    tensor.flat[-1:] = last
    return tensor


def pair(module):
    return {f"{module}.lora_A.weight": ones(4, 64), f"{module}.lora_B.weight": ones(64, 4)}


REFUSED_TENSORS = [
    ("lora_embedding_A: an adapter on the embedding", {"model.embed_tokens.lora_embedding_A": ones(4, 9)}),
    ("DoRA", {f"{Q}.lora_magnitude_vector": ones(64)}),
    ("lora_bias", {f"{Q}.lora_B.bias": ones(64)}),
    ("a trained bias", {f"{Q}.base_layer.bias": ones(64)}),
    ("modules_to_save", {"base_model.model.model.norm.weight": ones(64)}),
    ("trainable_token_indices", {"model.embed_tokens.token_adapter.trainable_tokens_delta": ones(2, 64)}),
    ("lora_E: neither", {f"{Q}.lora_E": ones(4, 1)}),
    ("layers.2.self_attn.q_proj: the model has no such", pair(Q.replace("0", "2"))),
    ("q_proj.lora_A.weight: its lora_B is missing", {Q_B: None}),
    ("q_proj.lora_B.weight: its lora_A is missing", {Q_A: None}),
    ("save one adapter alone", {f"{Q}.lora_A.other.weight": ones(4, 64)}),
    ("other tensors are for the same module", pair("layers.0.self_attn.q_proj")),
    ("lora_B: its shape is [4, 64]", {Q_B: ones(4, 64)}),
    ("gather the weights", {Q_A: ones(0)}),
    ("dtype: I32", {Q_A: ones(4, 64, dtype=np.int32)}),
    ("q_proj.lora_A.weight: holds NaN", {Q_A: ones(4, 64, last=math.nan)}),
    ("q_proj.lora_B.weight: holds NaN", {Q_B: ones(64, 4, last=-math.inf, dtype=np.float16)}),
    ("infinite as a float", {Q_B: ones(64, 4, last=1e300, dtype=np.float64)}),
]


@pytest.mark.parametrize(("cause", "changes"), REFUSED_TENSORS, ids=[cause for cause, _ in REFUSED_TENSORS])
def test_a_tensor_is_refused_by_name(refusal, cause, changes):
    config, tensors = make_adapter(LLAMA)
    assert cause in refusal(
        config, {name: each for name, each in (tensors | changes).items() if each is not None}
    )


def test_what_is_unclear_about_experts_is_refused(refusal):
    model = families.model("qwen3_moe")
    config, single = make_adapter(model, per_expert=True)
    assert "no such matrix" in refusal(config, renamed(single, r"experts\.0\.", "experts.99."), model)
    config, packed = make_adapter(model)
    assert "would not apply" in refusal(config | {"target_parameters": None}, packed, model)
    biased = [*config["target_parameters"], "gate_up_proj_bias"]
    assert "on a bias" in refusal(config | {"target_parameters": biased}, packed, model)


def test_missing_and_damaged_files_are_named(server_of, tmp_path):
    def message():
        return status_of(lambda: loaded(server_of(LLAMA), tmp_path))[1]

    weights = adapters.write_adapter(tmp_path, LLAMA) / adapters.WEIGHTS
    weights.write_bytes(weights.read_bytes()[:-4])
    assert "adapter_model.safetensors: " in message()
    weights.unlink()
    assert "adapter_model.safetensors: missing, and so is adapter_model.bin" in message()
    (tmp_path / adapters.CONFIG).unlink()
    assert "adapter_config.json" in message()


# ---- Adapters that PEFT makes and saves as it likes


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "settings", "saving"),
    [
        ("qwen2.5", {"target_modules": ["q_proj", HEAD]}, {}),
        ("llama", {"target_modules": [HEAD], "use_rslora": True}, {"safe_serialization": False}),
        ("llama", {"target_modules": list(ATTENTION)}, {"save_embedding_layers": True}),
        ("gpt2", {}, {"safe_serialization": False}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"], "use_rslora": True}, {}),
        ("granitemoe", {"target_parameters": list(EXPERTS), "rank_pattern": {"down_proj": 2}}, {}),
        *((name, {"target_modules": "all-linear"}, {}) for name in ("glm4_moe", "qwen3_moe", "gemma4_text")),
        *((name, {"target_modules": "all-linear"}, {}) for name in ("qwen3_5_moe_text", "qwen3_next")),
    ],
)
def test_an_adapter_of_pefts_own_making_agrees(server_of, tiny, tmp_path, name, settings, saving):
    import peft
    import torch

    from golden.lora.make import load as load_model
    from golden.lora.make import logprobs_of

    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(load_model(tiny(lora.MODELS[name])), config).eval()
    model.save_pretrained(tmp_path, **saving)
    server = server_of(lora.MODELS[name])
    loaded(server, tmp_path)
    cases.assert_close(scored(server), logprobs_of(model, lora.IDS))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "modules"), [("reward", ["o_proj", "score"]), ("qwen3_moe", "all-linear")])
def test_an_adapter_on_a_classifier_agrees(server_of, tmp_path, name, modules):
    import peft
    import torch

    from golden import make_classifiers

    torch.manual_seed(0)
    base = classifier_cases.MODELS[name].write(tmp_path / "base")
    config = peft.LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, target_modules=modules)
    model = peft.get_peft_model(make_classifiers.load(base), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    expected = make_classifiers.logits_of(model, classifier_cases.PROMPTS)
    server = server_of(base)
    loaded(server, tmp_path / "adapter")
    adapted, bare = (
        logits_of(classify(server, *classifier_cases.PROMPTS, model=each)) for each in ("tuned", "")
    )
    assert np.abs(adapted - expected).max() < cases.TOLERANCE_NATS < np.abs(bare - expected).max()
