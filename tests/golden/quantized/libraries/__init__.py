"""What golden.quantized.make needs of each library. A module defines:

PACKAGES                       what to install for it
SCALES                         how the names of its scales end
pack(case, source, made)       quantises the folder `source` into `made`, which starts as a copy
unpack(config, module, parts)  gives a module's weights in fp32, from its tensors
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from support.files import edit_json
from support.quantized.folder import WEIGHTS_FILE
from support.tiny_tokenizer import prompt_ids

CALIBRATION = [{"input_ids": prompt_ids(256, seed), "attention_mask": [1] * 256} for seed in range(1, 5)]


def pack_each(source: Path, made: Path, config: Any, pack: Callable[[str, Any], dict[str, Any]]) -> None:
    """For a library that packs tensors on a CPU, but no model. `pack` gives what replaces a projection."""
    tensors: dict[str, Any] = {}
    for name, tensor in load_file(source / WEIGHTS_FILE).items():
        tensors |= pack(name, tensor) if name.endswith(("_proj.weight", "_proj")) else {name: tensor}
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, made / WEIGHTS_FILE, {"format": "pt"}
    )
    edit_json(made / "config.json", quantization_config=config)
