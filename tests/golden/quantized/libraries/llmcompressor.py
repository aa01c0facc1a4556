"""compressed-tensors, made by `oneshot` and `save_pretrained`. Needs transformers 5.17."""

import re
from pathlib import Path
from typing import Any

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from transformers import AutoModelForCausalLM

from golden.quantized.libraries import CALIBRATION

PACKAGES = ["llmcompressor", "compressed-tensors", "auto-round", "loguru", "nvidia-ml-py", "pillow"]
SCALES = (".weight_scale",)


def _groups_of_32(**weights: Any) -> dict[str, Any]:
    weights |= {"type": "int", "strategy": "group", "group_size": 32}
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


_RECIPES = {
    "fp8_tensor": (QuantizationModifier, {"scheme": "FP8"}),
    "fp8_channel": (QuantizationModifier, {"scheme": "FP8_DYNAMIC"}),
    "fp8_block": (QuantizationModifier, {"scheme": "FP8_BLOCK"}),
    "w8a8": (GPTQModifier, {"scheme": "W8A8"}),
    "w8a16": (QuantizationModifier, _groups_of_32(num_bits=8)),
    "w4a16": (GPTQModifier, {"scheme": "W4A16"}),
    "w4a16_zeros": (QuantizationModifier, _groups_of_32(num_bits=4, symmetric=False)),
}


def pack(case: str, source: Path, made: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    modifier, settings = _RECIPES[case]
    recipe = modifier(ignore=["lm_head", "re:.*mlp.gate$"], **settings)
    oneshot(model=model, recipe=recipe, dataset=Dataset.from_list(CALIBRATION), num_calibration_samples=4)
    model.save_pretrained(made, save_compressed=True)


def unpack(config: dict[str, Any], module: str, parts: dict[str, Any]) -> Any:
    (scheme,) = (
        scheme
        for scheme in QuantizationConfig.model_validate(config).config_groups.values()
        if scheme.targets == ["Linear"] or re.match(scheme.targets[0].removeprefix("re:"), module)
    )
    compressor = BaseCompressor.get_value_from_registry(scheme.format or config["format"])
    return compressor.decompress(parts, scheme)["weight"]
