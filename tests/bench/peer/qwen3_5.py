"""What a GGUF file of a Qwen3.5 text model has beyond a Llama's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from support.files import read_tensors

MODEL_TYPE = "qwen3_5_text"
# The peer ends an output at these too, in spite of ignore_eos, and seeded weights do choose them.
HIDDEN_PIECES = ("<|endoftext|>", "<reponame>")


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    rope = config["rope_parameters"]
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def peer_tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, config["num_hidden_layers"])
    for name, stored in read_tensors(folder).items():
        tensor = stored.astype(np.float32)
        if name.endswith("A_log"):
            tensor = -np.exp(tensor)
        elif name.endswith("conv1d.weight"):
            tensor = tensor.squeeze(1)
        elif name.endswith("norm.weight") and ".linear_attn." not in name:
            tensor += 1
        peer_name = names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        assert peer_name, name
        yield peer_name, tensor
