"""Folders as fine-tuning tools leave them, and settings in each spelling that transformers honours."""

import shutil
from dataclasses import replace

import grpc
import numpy as np
import pytest

from golden import cases
from support.admin import load
from support.examples import assert_same_model, draft_counts, endless_request
from support.faults import kill_workers, wait_until_ready
from support.files import edit_json, read_json, read_tensors, write_json, write_tensors
from support.tiny_model import FAMILIES, TinyModel
from support.tiny_tokenizer import EOS_ID, prompt_ids

REQUEST = endless_request(prompt_ids(40), 4, logprobs={"prompt_from": 0})
LLAMA, LLAMA3, GPT2 = TinyModel(), TinyModel("llama3"), TinyModel("gpt2")
LLAMA3_ROPE = FAMILIES["llama3"].rope
ORIGINAL = "original_max_position_embeddings"
SLIDING, FULL = "sliding_attention", "full_attention"
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 32}
Q = "model.layers.0.self_attn.q_proj"


def config(*removed, **changed):
    return lambda folder: edit_json(folder / "config.json", *removed, **changed)


def renamed(rename):
    return lambda folder: write_tensors(
        folder, {rename(name): each for name, each in read_tensors(folder).items()}, shards=2
    )


def with_tensors(extra):
    return lambda folder: write_tensors(folder, read_tensors(folder) | extra)


def each_of(*edits):
    return lambda folder: [edit(folder) for edit in edits]


def touched(*names):
    return lambda folder: [(folder / name).write_text("{}") for name in names]


def named_weights(name, shards=1):
    """Other weights take the usual name."""

    def edit(folder):
        (folder / "ema").mkdir()
        write_tensors(folder / "ema", read_tensors(folder), shards)
        replace(LLAMA, seed=1).write_weights(folder)
        if shards == 1:
            (folder / "ema/model.safetensors").rename(folder / name)
        else:
            places = read_json(folder / "ema/model.safetensors.index.json")["weight_map"]
            index = {"metadata": {}, "weight_map": {key: f"ema/{file}" for key, file in places.items()}}
            write_json(folder / name, index)
        config(transformers_weights=name)(folder)

    return edit


def versioned_config(folder):
    shutil.copy(folder / "config.json", folder / "config.4.0.0.json")
    config(rms_norm_eps=0.5, configuration_files=["config.4.0.0.json", "config.99.0.0.json"])(folder)


def wrapped_layers(name):
    name = name.replace("layers.1.", "layers.1._fsdp_wrapped_module._checkpoint_wrapped_module.")
    return "module." + name.replace("layers.0.", "layers.0._orig_mod.")


# Each means the model that it started as.
SAME_MODEL = {
    "torch.compile": (LLAMA, renamed(lambda name: f"_orig_mod.{name}")),
    "torch.compile, tied": (GPT2, renamed(lambda name: f"_orig_mod.{name}")),
    "DDP, FSDP and checkpointing": (LLAMA, renamed(wrapped_layers)),
    "merged PEFT": (LLAMA, renamed(lambda name: f"base_model.model.{name}")),
    "a prefix too many": (LLAMA, renamed(lambda name: f"model.{name}")),
    "a wrapped twin": (LLAMA, with_tensors({"module.model.norm.weight": np.ones(64, np.float32)})),
    "FSDP's class": (LLAMA, config(architectures=["FSDPLlamaForCausalLM"])),
    "named weights": (LLAMA, named_weights("ema.safetensors")),
    "named weights in a subfolder": (LLAMA, named_weights("ema/last.safetensors")),
    "a named index": (LLAMA, named_weights("ema.safetensors.index.json", shards=2)),
    "safetensors before pickles": (LLAMA, touched("pytorch_model.bin", "pytorch_model.bin.index.json")),
    "a versioned config": (LLAMA, versioned_config),
    "null and empty": (LLAMA, config(head_dim=None, transformers_weights=None, per_layer_config={})),
    "another family's settings": (LLAMA, config(scale_attn_weights=False, sliding_window=8, n_head=1)),
    "an empty rope_scaling": (LLAMA3, config(rope_scaling={})),
    "the original length outside": (
        LLAMA3,
        config(rope_parameters=LLAMA3_ROPE | {ORIGINAL: 512}, **{ORIGINAL: LLAMA3_ROPE[ORIGINAL]}),
    ),
    "GPT-2 under Llama's names": (
        GPT2,
        config("n_embd", "n_positions", hidden_size=64, max_position_embeddings=1024, num_hidden_layers=2),
    ),
    "Mistral saved as Ministral": (
        TinyModel("mistral"),
        config(model_type="ministral", architectures=["MinistralForCausalLM"], layer_types=[SLIDING] * 2),
    ),
    "GPT-2's alias wins": (GPT2, config(n_head=2, num_attention_heads=4)),
    "GPT-2 has no key heads": (GPT2, config(num_key_value_heads=1, activation_function="gelu_fast")),
}


@pytest.mark.parametrize("case", SAME_MODEL)
def test_another_spelling_is_the_same_model(serve, start_server, tiny, tmp_path, case):
    model, edit = SAME_MODEL[case]
    edit(model.write(tmp_path))
    server = start_server(tmp_path, draft="none")
    assert_same_model(server, serve(tiny(model), draft="none"))
    assert "warning" not in server.log


def peft_names(name):
    return "base_model.model." + name.replace("q_proj.", "q_proj.base_layer.")


LORA = with_tensors({f"{Q}.lora_A.default.weight": np.ones((2, 64), np.float32)})
REFUSED = {
    "lora_A.default.weight: PEFT adapters": each_of(LORA, renamed(peft_names)),
    "merge_and_unload()": each_of(LORA, renamed(lambda name: f"base_model.model.{name}")),
    "though transformers_weights in config.json": config(transformers_weights="absent.safetensors"),
    "transformers_weights: must name": config(transformers_weights="a/../../model.safetensors"),
    "set vocab_size": with_tensors({"lm_head.weight": np.ones((LLAMA.vocabulary + 8, 64), np.float32)}),
    "gather the weights": with_tensors({f"{Q}.weight": np.ones(0, np.float32)}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_folder_is_refused_at_the_start_and_as_new_weights(
    serve, failed_start, tiny, tmp_path, tmp_path_factory, cause
):
    REFUSED[cause](LLAMA.write(tmp_path))
    assert cause in failed_start(tmp_path)
    with pytest.raises(grpc.RpcError) as refusal:
        load(serve(tiny(), weights_dir=tmp_path_factory.getbasetemp()), tmp_path)
    assert cause in refusal.value.details()


def test_new_weights_may_have_the_special_ids_as_trainer_aligns_them(start_server, tmp_path):
    def write(name, model, **ids):
        edit_json(model.write(tmp_path / name) / "config.json", bos_token_id=None)
        write_json(tmp_path / name / "generation_config.json", ids)
        return tmp_path / name

    old = write("old", LLAMA, bos_token_id=1, eos_token_id=[7, EOS_ID])
    new = write("new", replace(LLAMA, seed=1), eos_token_id=[EOS_ID, 7, EOS_ID])
    expected = start_server(write("same", replace(LLAMA, seed=1), bos_token_id=1, eos_token_id=[7, EOS_ID]))
    server = start_server(old, weights_dir=tmp_path)
    first = server.get_model().fingerprint
    with pytest.raises(grpc.RpcError, match="bos_token_id: 5, but the served model has 1"):
        load(server, write("other", LLAMA, bos_token_id=5, eos_token_id=[7, EOS_ID]))
    load(server, new)
    kill_workers(server)
    wait_until_ready(server)
    assert server.run(REQUEST) == expected.run(REQUEST)
    assert server.get_model().fingerprint == expected.get_model().fingerprint
    assert load(server, old) == first


def test_what_is_left_out_is_said(start_server, tmp_path):
    LLAMA.write(tmp_path)
    with_tensors({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)})(tmp_path)
    config(num_hidden_layers=1, auto_map={"AutoModelForCausalLM": "own.Model"})(tmp_path)
    touched("adapter_config.json")(tmp_path)
    log = start_server(tmp_path).log
    assert "no use for 9 of its tensors, such as model.layers.1." in log
    assert "auto_map: the folder's own code is not run" in log
    assert "adapter_config.json: the adapter's weights are not in the folder" in log


def test_linear_rope_reaches_its_scaled_length(start_server, failed_start, tmp_path):
    """The window is as long as the unscaled context, so only the scaled one has a use for it."""
    folders = {size: TinyModel("mistral", context=size).write(tmp_path / str(size)) for size in (24, 96)}
    for folder in folders.values():
        config(rope_parameters=LINEAR)(folder)
    assert start_server(folders[24]).get_model().limits.context_tokens == 24
    assert "97 is more than the model's context of 96" in failed_start(folders[24], max_context=97)
    server = start_server(
        folders[24], max_context=96, draft=folders[24], draft_tokens=2, weights_dir=tmp_path
    )
    assert_same_model(server, start_server(folders[96]))
    assert draft_counts([server.run(REQUEST)])[0] > 0
    assert load(server, folders[24]) == server.get_model().fingerprint


# ---- Against transformers and torch

OTHER_MODELS = {
    "the original length outside": (LLAMA3, config(**{ORIGINAL: 16})),
    "equal frequency factors": (LLAMA3, config(rope_parameters=LLAMA3_ROPE | {"high_freq_factor": 1.0})),
    "rope_scaling over rope_parameters": (LLAMA3, config(rope_scaling={"type": "linear", "factor": 2})),
    "rope_theta within wins": (LLAMA3, config(rope_theta=100.0)),
    "past the unscaled length": (
        TinyModel("mistral", context=24),
        config(rope_parameters=LINEAR | {"factor": 8.0}),
    ),
    "Mistral's layer_types": (TinyModel("mistral", layers=3), config(layer_types=[SLIDING, FULL, SLIDING])),
    "Qwen's layer_types": (TinyModel("qwen2"), config(use_sliding_window=True, layer_types=[SLIDING, FULL])),
    "Qwen's YaRN": (TinyModel("qwen2", context=32), config(rope_scaling=YARN, rope_theta=1e6)),
    "Mistral's YaRN": (TinyModel("mistral"), config(rope_parameters=YARN | {"truncate": False})),
    "Qwen's later layers": (TinyModel("qwen2"), config(use_sliding_window=True)),
    "heads that do not divide": (TinyModel("qwen2", hidden=66), config("head_dim")),
    "sizes by default": (TinyModel(heads=32, head_size=2), config("num_attention_heads")),
    "GPT-2 unscaled": (GPT2, config(scale_attn_weights=False)),
    "GPT-2 scaled by layer": (
        GPT2,
        config(scale_attn_by_inverse_layer_idx=True, reorder_and_upcast_attn=True),
    ),
    "GPT-2's alias": (GPT2, config(num_attention_heads=2)),
    "gelu_accurate": (GPT2, config(activation_function="gelu_accurate")),
    "gelu_python_tanh": (GPT2, config(activation_function="gelu_python_tanh")),
}
# transformers cannot load these.
WRAPPED = ("torch.compile", "torch.compile, tied", "DDP, FSDP and checkpointing", "merged PEFT")
COMPARED = OTHER_MODELS | {f"same: {name}": case for name, case in SAME_MODEL.items() if name not in WRAPPED}


@pytest.mark.full
@pytest.mark.parametrize("case", COMPARED)
def test_logprobs_are_those_of_transformers(start_server, tmp_path, case):
    from golden import make_logprobs

    model, edit = COMPARED[case]
    edit(model.write(tmp_path))
    expected = make_logprobs.expected_values(make_logprobs.load(tmp_path), prompt_ids(100))
    cases.check_scoring(start_server(tmp_path, max_context=128, tensor_parallel=2), expected)


def as_views(torch, tensors):
    """All lie in one storage, as in a flat parameter. Matrices are transposed, and vectors have gaps."""
    flat, views, start = torch.zeros(sum(2 * each.numel() + 3 for each in tensors.values())), {}, 3
    flat = flat.to(next(iter(tensors.values())).dtype)
    for number, (name, each) in enumerate(tensors.items()):
        strides = (2,) if each.dim() == 1 else (1, len(each)) if number % 3 else (2 * each.shape[1], 1)
        views[name] = flat.as_strided(each.shape, strides, start).copy_(each)
        start += 2 * each.numel()
    return views


def with_attributes(torch, tensors):
    for number, name in enumerate(tensors):
        tensors[name] = torch.nn.Parameter(tensors[name]) if number % 2 else tensors[name]
        tensors[name].notes = {"shape": [1, 2], "rate": 0.5}
    return {"model.norm._extra_state": None} | tensors


@pytest.mark.full
@pytest.mark.parametrize(
    "model", [replace(LLAMA, tied=True), replace(GPT2, dtype="float32")], ids=["llama", "gpt2"]
)
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(("change", "shards"), [(None, 1), (None, 3), (as_views, 2), (with_attributes, 1)])
def test_what_torch_saves_has_the_bits_of_safetensors(
    serve, start_server, tiny, tmp_path, model, zipped, change, shards
):
    import torch

    from golden import make_logprobs

    tensors = make_logprobs.load(model.write(tmp_path), model.dtype).state_dict()
    (tmp_path / "model.safetensors").unlink()
    tensors = change(torch, tensors) if change else tensors
    tensors["transformer.h.0.attn.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.uint8).tril().transpose(2, 3)
    places = {name: f"pytorch_model-{number % shards}.bin" for number, name in enumerate(tensors)}
    if shards == 1:
        torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    else:
        write_json(tmp_path / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": places})
        for file in set(places.values()):
            part = {name: each for name, each in tensors.items() if places[name] == file}
            torch.save(part, tmp_path / file, _use_new_zipfile_serialization=zipped)
    server = start_server(tmp_path, tensor_parallel=2, weights_dir=tmp_path)
    assert_same_model(server, serve(tiny(model), draft="none"))
    assert load(server, tmp_path) == server.get_model().fingerprint
