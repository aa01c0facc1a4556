"""AWQ, rounded and packed by AutoAWQ, without its search for scales that fold into the norms."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm

from golden.quantized.libraries import pack_each

PACKAGES = ["autoawq"]
SCALES = (".scales",)
_GROUP = 32


def _pack_projection(name: str, weight: Any) -> dict[str, Any]:
    settings = SimpleNamespace(w_bit=4, group_size=_GROUP, zero_point=True)
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, weight)
    packed = WQLinear_GEMM.from_linear(linear, 4, _GROUP, scales=scales.T, zeros=zeros.T)
    return {name.removesuffix("weight") + key: part for key, part in packed.state_dict().items()}


def pack(case: str, source: Path, made: Path) -> None:
    config = AwqConfig(
        q_group_size=_GROUP, modules_to_not_convert=["mlp.gate"] if "experts" in case else None
    )
    pack_each(source, made, config.to_transformers_dict(), _pack_projection)


def unpack(config: dict[str, Any], module: str, parts: dict[str, Any]) -> Any:
    return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], 4, config["group_size"]).T
