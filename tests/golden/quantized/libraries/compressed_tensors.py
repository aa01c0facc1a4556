"""compressed-tensors with `actorder: group`, which later versions dropped. Needs version 0.13."""

from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

from golden.quantized.libraries import pack_each
from support import seeded

PACKAGES = ["compressed-tensors", "loguru"]
SCALES = (".weight_scale",)
_GROUP = 32
_WEIGHTS = QuantizationArgs(
    num_bits=4, strategy="group", group_size=_GROUP, symmetric=False, actorder="group"
)


def _pack_projection(name: str, weight: Any) -> dict[str, Any]:
    order = torch.tensor(seeded.words(name, weight.shape[1]).argsort())
    groups = weight[:, order].unflatten(1, (-1, _GROUP))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), _WEIGHTS)
    g_idx = (order.argsort() // _GROUP).int()
    parts = PackedQuantizationCompressor().compress_weight(
        weight, scales, _WEIGHTS, zero_point=zeros, g_idx=g_idx
    )
    parts |= {"weight_scale": scales, "weight_g_idx": g_idx}
    return {name.removesuffix("weight") + key: part for key, part in parts.items()}


def pack(case: str, source: Path, made: Path) -> None:
    config = QuantizationConfig(
        config_groups={"group_0": QuantizationScheme(targets=["Linear"], weights=_WEIGHTS)},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=["lm_head", "re:.*mlp.gate$"],
    )
    pack_each(source, made, config.model_dump(), _pack_projection)


def unpack(config: dict[str, Any], module: str, parts: dict[str, Any]) -> Any:
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    return PackedQuantizationCompressor().decompress_weight(parts, scheme.weights)
