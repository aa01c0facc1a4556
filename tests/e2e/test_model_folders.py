"""A folder whose meaning is clear loads, however it was saved. Any other stops the start and says why."""

import codecs
import json

import numpy as np
import pytest

from golden import cases
from support.api import pb
from support.examples import endless_request
from support.files import edit_json, read_json, read_tensors, write_json, write_tensors
from support.tiny_model import TinyModel
from support.tiny_tokenizer import CHAT_TEMPLATE, EOS_ID, prompt_ids

CHAT = {"chat": {"messages": [{"role": "user", "content": "the cat sat on the mat"}]}}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 269060552\n"
SHARD = "model-00002-of-00003.safetensors"


def config(*removed, **changed):
    return lambda folder: edit_json(folder / "config.json", *removed, **changed)


def tensors(edit):
    return lambda folder: write_tensors(folder, edit(read_tensors(folder)))


def without(name):
    return tensors(lambda all_: {key: tensor for key, tensor in all_.items() if key != name})


def rewrite(name, edit):
    return lambda folder: (folder / name).write_bytes(edit((folder / name).read_bytes()))


def delete(name):
    return lambda folder: (folder / name).unlink()


def older_rope_layout(type_key):
    def edit(folder):
        scaling = read_json(folder / "config.json")["rope_parameters"]
        theta, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
        scaling = None if kind == "default" else scaling | {type_key: kind}
        config("rope_parameters", rope_theta=theta, rope_scaling=scaling)(folder)

    return edit


def published_gpt2_names(all_):
    mask = {"h.0.attn.bias": np.ones((1, 1, 8, 8), np.float32)}
    return {name.removeprefix("transformer."): tensor for name, tensor in all_.items()} | mask


SAME_VALUES = {
    "rope_scaling": ("llama3", older_rope_layout("rope_type")),
    "rope_scaling with type": ("llama3", older_rope_layout("type")),
    "rope_theta": ("smollm2", older_rope_layout("rope_type")),
    "defaults left out": ("llama2", config("head_dim", "num_key_value_heads", "rope_parameters", "dtype")),
    "window named but unused": ("qwen2", config("layer_types", sliding_window=8)),
    "GPT-2 without prefix": ("gpt2", tensors(published_gpt2_names)),
    "GPT-2 tied by default": ("gpt2", config("tie_word_embeddings")),
    "tied with a copy of the head": (
        "smollm2",
        tensors(lambda all_: all_ | {"lm_head.weight": all_["model.embed_tokens.weight"]}),
    ),
    "mixed number formats": (
        "qwen3",
        tensors(
            lambda all_: {
                name: each.astype(np.float32) if "k_" in name else each for name, each in all_.items()
            }
        ),
    ),
}


@pytest.mark.parametrize("case", SAME_VALUES)
def test_other_spelling_agrees_with_transformers(start_server, tmp_path, case):
    family, edit = SAME_VALUES[case]
    edit(cases.write_tiny_model(family, tmp_path))
    cases.check_scoring(start_server(tmp_path, draft="none"), read_json(cases.expected_path(family)))


def merges_as_strings(folder):
    tokenizer = read_json(folder / "tokenizer.json")
    tokenizer["model"]["merges"] = [" ".join(pair) for pair in tokenizer["model"]["merges"]]
    write_json(folder / "tokenizer.json", tokenizer)


def template_in_its_own_file(folder):
    edit_json(folder / "tokenizer_config.json", "chat_template")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def template_in_both_places(folder):
    template_in_its_own_file(folder)
    edit_json(folder / "tokenizer_config.json", chat_template="stale")


def saved_on_windows(folder):
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))


SAME_BITS = {
    "merges as strings": merges_as_strings,
    "chat_template.jinja": template_in_its_own_file,
    "chat_template.jinja wins": template_in_both_places,
    "BOM and CRLF": saved_on_windows,
    "shards": lambda folder: write_tensors(folder, read_tensors(folder), shards=4),
    "widened to float32": tensors(
        lambda all_: {name: each.astype(np.float32) for name, each in all_.items()}
    ),
    "no generation_config.json": delete("generation_config.json"),
    "tied, with a head of its own": config(tie_word_embeddings=True),
    "untied by default": config("tie_word_embeddings"),
    "UTF-16": rewrite("config.json", lambda data: data.decode().encode("utf-16")),
    "an end id that cannot occur": lambda folder: edit_json(
        folder / "generation_config.json", eos_token_id=[EOS_ID, 9999]
    ),
}


@pytest.mark.parametrize("case", SAME_BITS)
def test_other_spelling_gives_the_same_bits(plain, start_server, tmp_path, case):
    folder = TinyModel().write(tmp_path / "a módel's folder")
    SAME_BITS[case](folder)
    server = start_server(folder)
    request = endless_request(CHAT, 8, logprobs={"prompt_from": 0})
    assert server.run(request) == plain.run(request)
    assert server.get_model().eos_token_ids == [EOS_ID]


def test_each_of_several_end_of_sequence_ids_stops(start_server, tmp_path):
    edit_json(TinyModel().write(tmp_path) / "generation_config.json", eos_token_id=[EOS_ID, 0, 300])
    server = start_server(tmp_path)
    assert sorted(server.get_model().eos_token_ids) == [0, EOS_ID, 300]
    for id_ in (EOS_ID, 0, 300):
        choice = server.generate(prompt_ids(5), 9, sampling={"logit_bias": {id_: 100}}).only
        assert (choice.ids, choice.text, choice.finish_reason) == (
            [id_],
            "",
            pb.FINISH_REASON_END_OF_SEQUENCE,
        )


def rope(kind):
    return {"rope_type": kind, "rope_theta": 10000.0, "factor": 2.0}


def int8_head(all_):
    return all_ | {"lm_head.weight": all_["lm_head.weight"].astype(np.int8)}


def shard_outside(folder):
    index = read_json(folder / "model.safetensors.index.json")
    (folder / SHARD).rename(folder.parent / SHARD)
    moved = json.dumps(index).replace(SHARD, f"../{SHARD}")
    (folder / "model.safetensors.index.json").write_text(moved)


# What is done to the folder, and the words that the message must hold.
BROKEN = {
    "no config": (delete("config.json"), ["config.json"]),
    "config cut short": (rewrite("config.json", lambda data: data[:50]), ["config.json"]),
    "architecture": (
        config(architectures=["MambaForCausalLM"], model_type="mamba"),
        ["config.json", "mamba"],
    ),
    "quantised": (config(quantization_config={"quant_method": "hqq"}), ["config.json", "hqq"]),
    "activation": (config(hidden_act="relu2"), ["config.json", "relu2"]),
    "dynamic rope": (config("rope_parameters", rope_scaling=rope("dynamic")), ["config.json", "dynamic"]),
    "unknown rope": (config(rope_parameters=rope("spiral")), ["config.json", "spiral"]),
    "size as text": (config(hidden_size="64"), ["config.json", "hidden_size"]),
    "no heads": (config(num_attention_heads=0), ["config.json", "num_attention_heads"]),
    "uneven heads": (config(num_key_value_heads=3), ["config.json", "num_key_value_heads"]),
    "wrong shape": (config(intermediate_size=96), [".safetensors", "mlp."]),
    "too many layers": (config(num_hidden_layers=3), ["layers.2"]),
    "untied with no head": (without("lm_head.weight"), ["lm_head.weight", "tie_word_embeddings"]),
    "missing tensor": (without("model.norm.weight"), ["model.norm.weight"]),
    "integer tensor": (tensors(int8_head), ["model.safetensors", "lm_head.weight", "I8"]),
    "missing shard": (delete(SHARD), [SHARD]),
    "short shard": (rewrite(SHARD, lambda data: data[:-1]), [SHARD]),
    "empty shard": (rewrite(SHARD, lambda data: b""), [SHARD]),
    "header too long": (rewrite(SHARD, lambda data: b"\xff" * 8 + data[8:]), [SHARD]),
    "shard outside the folder": (shard_outside, ["model.safetensors.index.json"]),
    "weights not fetched": (rewrite(SHARD, lambda data: LFS_POINTER.encode()), [SHARD, "LFS"]),
    "no weights": (lambda folder: [path.unlink() for path in folder.glob("model*")], ["safetensors"]),
    "no tokenizer": (delete("tokenizer.json"), ["tokenizer.json"]),
    "tokenizer not fetched": (
        rewrite("tokenizer.json", lambda data: LFS_POINTER.encode()),
        ["tokenizer.json", "LFS"],
    ),
}


@pytest.mark.parametrize("case", BROKEN)
def test_broken_folder_stops_the_start_with_the_cause(failed_start, tmp_path_factory, case):
    edit, words = BROKEN[case]
    folder = TinyModel(shards=3).write(tmp_path_factory.mktemp("folder") / "model")
    edit(folder)
    log = failed_start(folder).lower()
    assert [word for word in words if word.lower() not in log] == []
