"""GPTQ, made by GPTQModel's `quantize` and `save`. With two cores, set GPTQMODEL_CPU_WORKERS=2."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from gptqmodel import GPTQModel, QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

from golden.quantized.libraries import CALIBRATION

PACKAGES = ["gptqmodel", "defuser", "device-smi", "logbar", "pillow", "pypcre", "tokenicer", "torchao"]
SCALES = (".scales",)
_SETTINGS: dict[str, dict[str, Any]] = {
    "gptq": {"bits": 4, "group_size": 64},
    "gptq_desc_act": {"bits": 4, "group_size": 32, "sym": False, "desc_act": True},
    "gptq_int8": {"bits": 8, "group_size": -1, "act_group_aware": False},
    "gptq_v2": {
        "bits": 4,
        "group_size": 32,
        "sym": False,
        "format": "gptq_v2",
        "dynamic": {"-:.*k_proj": {}},
    },
}


def pack(case: str, source: Path, made: Path) -> None:
    model = GPTQModel.load(
        str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **_SETTINGS[case])
    )
    with contextlib.chdir(made):  # It leaves logs there.
        model.quantize(CALIBRATION)
        model.save(str(made))


def unpack(config: dict[str, Any], module: str, parts: dict[str, Any]) -> Any:
    settings = {key: config[key] for key in ("bits", "group_size", "sym", "desc_act")}
    linear = TorchLinear(in_features=len(parts["g_idx"]), out_features=parts["scales"].shape[1], **settings)
    linear.load_state_dict({key: part.clone() for key, part in parts.items()}, assign=True)
    if config["checkpoint_format"] == "gptq":
        convert_gptq_v1_to_v2_format_module(linear, config["bits"], torch.int32)
    return linear.dequantize_weight().T
