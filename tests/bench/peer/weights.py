"""Writes a model folder like SmolLM2, Granite with experts or Qwen3.5-0.8B as a GGUF file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers.decoders import ByteLevel

from bench.peer import qwen3_5
from support.files import read_json, read_tensors

FILE_TYPES = {"F16": gguf.LlamaFileType.MOSTLY_F16, "BF16": gguf.LlamaFileType.MOSTLY_BF16}
# The peer gets Granite's residual sum wrong, and writes nonsense. Without its multipliers, Granite is
# ERNIE 4.5 without a shared expert, which the peer runs well.
ARCHITECTURES = {"llama": "llama", "granitemoe": "ernie4_5-moe", qwen3_5.MODEL_TYPE: "qwen35"}
TENSOR_NAMES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}
WIDE_MATRICES = ("ffn_gate_inp.weight", "ssm_conv1d.weight")  # The peer wants these in F32.


def best_16_bit_numbers() -> str:
    """The peer multiplies BF16 faster than F16 only where the CPU has instructions for it."""
    return "BF16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "F16"


def can_convert(folder: Path) -> bool:
    config, tokenizer = read_json(folder / "config.json"), read_json(folder / "tokenizer.json")
    known = config["model_type"] in ARCHITECTURES and not config.get("rope_scaling")
    # The peer wants value heads that share a key head in another order.
    shares_keys = config.get("linear_num_key_heads") != config.get("linear_num_value_heads")
    return known and not shares_keys and tokenizer["decoder"]["type"] == "ByteLevel"


def head_size_of(config: dict[str, Any]) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"] / config.get("residual_multiplier", 1) ** 2)
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_experts(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["intermediate_size"])
    writer.add_interleave_moe_layer_step(1)
    writer.add_leading_dense_block_count(0)


def folded_multiplier(name: str, config: dict[str, Any]) -> float:
    """Granite's multipliers, moved into its tensors. The residual stream is divided by its own."""
    if config["model_type"] != "granitemoe":
        return 1
    embedding = config["embedding_multiplier"] / config["residual_multiplier"]
    factors = {
        "embed_tokens": embedding,
        "model.norm": 1 / config["logits_scaling"] / (embedding if config["tie_word_embeddings"] else 1),
        "q_proj": config["attention_multiplier"] * head_size_of(config) ** 0.5,
    }
    return float(next((factor for part, factor in factors.items() if part in name), 1))


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], hidden: tuple[str, ...]) -> None:
    """The peer answers 500 to half a character, so such pieces are renamed. ASCII is tokenized as ever."""
    special = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    pieces = {number: piece for piece, number in tokenizer["model"]["vocab"].items()} | special
    decoder = ByteLevel()
    for number, piece in pieces.items():
        if piece in hidden or "\N{REPLACEMENT CHARACTER}" in decoder.decode([piece]):
            pieces[number] = f"<piece{number}>"
    numbers = range(len(pieces))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2" if tokenizer["pre_tokenizer"]["type"] == "ByteLevel" else "smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list([pieces[number] for number in numbers])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if number in special else gguf.TokenType.NORMAL for number in numbers]
    )
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])


def pair_neighbours(matrix: NDArray[Any], head_size: int) -> NDArray[Any]:
    """The peer rotates a head's numbers 2i and 2i + 1 together; transformers, i and i + head_size / 2."""
    return matrix.reshape(-1, 2, head_size // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def peer_tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    names = gguf.get_tensor_name_map(TENSOR_NAMES[config["model_type"]], config["num_hidden_layers"])
    for name, stored in read_tensors(folder).items():
        tensor = stored.astype(np.float32)
        tensor *= folded_multiplier(name, config)
        if fused := re.search(r"\.(\d+)\.block_sparse_moe\.input_linear\.", name):
            gate, up = np.split(tensor, 2, axis=1)
            yield f"blk.{fused[1]}.ffn_gate_exps.weight", np.ascontiguousarray(gate)
            yield f"blk.{fused[1]}.ffn_up_exps.weight", np.ascontiguousarray(up)
            continue
        if re.search(r"\.[qk]_proj\.weight$", name):
            tensor = pair_neighbours(tensor, head_size_of(config))
        yield names[name.removesuffix(".weight")] + ".weight", tensor


def write_gguf(folder: Path, number_type: str, path: Path) -> None:
    config = read_json(folder / "config.json")
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config["model_type"]])
    writer.add_file_type(FILE_TYPES[number_type])
    add_shape(writer, config)
    if config["model_type"] == "granitemoe":
        add_experts(writer, config)
    if is_hybrid := config["model_type"] == qwen3_5.MODEL_TYPE:
        qwen3_5.add_shape(writer, config)
    add_vocabulary(writer, read_json(folder / "tokenizer.json"), qwen3_5.HIDDEN_PIECES if is_hybrid else ())
    for name, tensor in (qwen3_5.peer_tensors if is_hybrid else peer_tensors)(folder, config):
        stays_wide = tensor.ndim == 1 or name.endswith(WIDE_MATRICES)
        kind = gguf.GGMLQuantizationType["F32" if stays_wide else number_type]
        writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def describe_gguf(path: Path) -> dict[str, Any]:
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    return {
        "weight_bytes": sum(int(each.n_bytes) for each in tensors.values()),
        "head": head.tensor_type.name,
    }
