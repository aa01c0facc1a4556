"""FP8 and MXFP4. transformers' own packer of MXFP4 is fetched from the hub, so torchao's stands in."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from golden.quantized.libraries import pack_each
from support.quantized.schemes import Mxfp4

PACKAGES = ["torchao"]
SCALES = (".weight_scale_inv", ".weight_scale", "_scales")
_FP8: dict[str, dict[str, Any]] = {
    "fp8_block": {},
    "fp8_block_e8m0": {"weight_block_size": (32, 32), "scale_fmt": "ue8m0"},
}


def _pack_mxfp4(name: str, tensor: Any) -> dict[str, Any]:
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    if tensor.ndim != 3:
        return {name: tensor}
    rows = tensor.transpose(1, 2).contiguous()
    scales, blocks = (each.view(torch.uint8) for each in to_mx(rows, torch.float4_e2m1fn_x2, 32))
    return {
        f"{name}_blocks": blocks.reshape(*rows.shape[:2], -1, 16),
        f"{name}_scales": scales.reshape(*rows.shape[:2], -1),
    }


def pack(case: str, source: Path, made: Path) -> None:
    if case == "mxfp4":
        pack_each(source, made, Mxfp4Config(**Mxfp4().config([])).to_dict(), _pack_mxfp4)
        return
    config = FineGrainedFP8Config(**_FP8[case])
    packer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    pack_each(source, made, config.to_dict(), lambda name, tensor: packer.convert({name: tensor}))


def unpack(config: dict[str, Any], module: str, parts: dict[str, Any]) -> Any:
    if config["quant_method"] == "mxfp4":
        return convert_moe_packed_tensors(parts["blocks"], parts["scales"], dtype=torch.float32)
    codes, scales = parts["weight"], parts.get("weight_scale_inv", parts.get("weight_scale"))
    # It takes a block's size from the number of scales, so a last block that is short must be filled up.
    rows, columns = codes.shape
    block = config.get("weight_block_size") or (1, 1)
    whole = torch.nn.functional.pad(codes.float(), (0, -columns % block[1], 0, -rows % block[0]))
    return Fp8Dequantize(None)._dequantize_one(whole.to(codes.dtype), scales, torch.float32)[:rows, :columns]
