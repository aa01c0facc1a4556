"""How each scheme stores a matrix, and what it says in config.json."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from support.quantized import rounding
from support.quantized.rounding import Grid, packed
from support.quantized.stored import Floats, StoredTensors, rounded, stored

INPUT_SCALE = 0.0123  # Far too small: a server that used it would clip its activations.
BY_TENSOR, BY_CHANNEL = (0, 0), (1, 0)


class Packed(NamedTuple):
    tensors: StoredTensors  # By what follows the module's name.
    weights: Floats  # What they stand for.


class Scheme(Protocol):
    def config(self, skipped: list[str]) -> dict[str, Any]: ...
    def pack(self, module: str, matrix: Floats) -> Packed: ...


@dataclass(frozen=True)
class Fp8:
    """As transformers and DeepSeek store it."""

    block: tuple[int, int] = (128, 128)
    scale_type: str = "F32"
    choose: rounding.ScaleChoice = field(default=rounding.scattered)

    def config(self, skipped: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if self.block == BY_TENSOR else "dynamic",
            "weight_block_size": None if self.block == BY_TENSOR else list(self.block),
            "modules_to_not_convert": skipped,
        } | ({"scale_fmt": "ue8m0"} if self.scale_type in ("U8", "F8_E8M0") else {})

    def pack(self, module: str, matrix: Floats) -> Packed:
        coded = rounding.to_floats(module, matrix, rounding.E4M3, self.block, self.scale_type, self.choose)
        tensors = {".weight": stored("F8_E4M3", coded.codes), ".weight_scale_inv": coded.scales}
        if self.block == BY_TENSOR:
            tensors[".weight_scale_inv"] = coded.scales.holding(coded.scales.data[0, 0])
            tensors[".activation_scale"] = rounded(self.scale_type, INPUT_SCALE)
        return Packed(tensors, coded.weights)


@dataclass(frozen=True)
class AutoFp8:
    """One scale for a tensor."""

    def config(self, skipped: list[str]) -> dict[str, Any]:
        return {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": skipped}

    def pack(self, module: str, matrix: Floats) -> Packed:
        tensors, weights = Fp8(BY_TENSOR).pack(module, matrix)
        names = {".weight_scale_inv": ".weight_scale", ".activation_scale": ".input_scale"}
        return Packed({names.get(name, name): tensor for name, tensor in tensors.items()}, weights)


@dataclass(frozen=True)
class FbgemmFp8:
    """One scale for each output."""

    def config(self, skipped: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "fbgemm_fp8",
            "activation_scale_ub": 1200.0,
            "modules_to_not_convert": skipped,
        }

    def pack(self, module: str, matrix: Floats) -> Packed:
        tensors, weights = Fp8(BY_CHANNEL).pack(module, matrix)
        return Packed({".weight": tensors[".weight"], ".weight_scale": tensors[".weight_scale_inv"]}, weights)


def _compressed_config(form: str, groups: list[dict[str, Any]], skipped: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {f"group_{place}": group for place, group in enumerate(groups)},
        "ignore": skipped,
        "kv_cache_scheme": None,
    }


@dataclass(frozen=True)
class CompressedFp8:
    block: tuple[int, int] = BY_CHANNEL
    scale_type: str = "BF16"

    def config(self, skipped: list[str]) -> dict[str, Any]:
        strategy = {BY_TENSOR: "tensor", BY_CHANNEL: "channel"}.get(self.block, "block")
        common = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": strategy}
        group = {
            "targets": ["Linear"],
            "weights": common | {"block_structure": list(self.block) if strategy == "block" else None},
            "input_activations": common
            | ({} if strategy == "tensor" else {"strategy": "token", "dynamic": True}),
        }
        return _compressed_config("float-quantized", [group], skipped)

    def pack(self, module: str, matrix: Floats) -> Packed:
        coded = rounding.to_floats(
            module, matrix, rounding.E4M3, self.block, self.scale_type, rounding.scattered
        )
        tensors = {".weight": stored("F8_E4M3", coded.codes), ".weight_scale": coded.scales}
        if self.block == BY_TENSOR:
            tensors[".weight_scale"] = coded.scales.holding(coded.scales.data[0])
            tensors[".input_scale"] = rounded(self.scale_type, [INPUT_SCALE])
        return Packed(tensors, coded.weights)


@dataclass(frozen=True)
class CompressedInt:
    grid: Grid
    form: str = "pack-quantized"  # Or "int-quantized", which has a signed byte for each code.
    scale_type: str = "BF16"

    def config(self, skipped: list[str]) -> dict[str, Any]:
        weights = {
            "num_bits": self.grid.bits,
            "type": "int",
            "symmetric": self.grid.symmetric,
            "strategy": "group" if self.grid.group else "channel",
            "group_size": self.grid.group or None,
            "actorder": "group" if self.grid.shuffled else None,
            "dynamic": False,
        }
        inputs = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True}
        group = {"targets": ["Linear"], "weights": weights}
        return _compressed_config(
            self.form,
            [group | {"input_activations": inputs if self.form == "int-quantized" else None}],
            skipped,
        )

    def pack(self, module: str, matrix: Floats) -> Packed:
        coded, bits = rounding.to_integers(module, matrix, self.grid, self.scale_type), self.grid.bits
        if self.form == "int-quantized":
            tensors = {".weight": stored("I8", coded.codes - (1 << bits - 1))}
            zeros = stored("I8", coded.zeros - (1 << bits - 1))
        else:
            tensors = {".weight_packed": stored("I32", packed(coded.codes, bits))}
            tensors[".weight_shape"] = stored("I64", matrix.shape)
            zeros = stored("I32", packed(coded.zeros.T, bits).T)
        tensors[".weight_scale"] = coded.scales
        if not self.grid.symmetric:
            tensors[".weight_zero_point"] = zeros
        if self.grid.shuffled:
            tensors[".weight_g_idx"] = stored("I32", coded.groups)
        return Packed(tensors, coded.weights)


@dataclass(frozen=True)
class CompressedMixture:
    """Each module takes the scheme whose pattern matches its name."""

    parts: tuple[tuple[str, CompressedFp8 | CompressedInt], ...]

    def config(self, skipped: list[str]) -> dict[str, Any]:
        groups = []
        for pattern, scheme in self.parts:
            alone = scheme.config(skipped)
            own = {"targets": [f"re:{pattern}"], "format": alone["format"]}
            groups.append(alone["config_groups"]["group_0"] | own)
        return _compressed_config("mixed-precision", groups, skipped)

    def pack(self, module: str, matrix: Floats) -> Packed:
        (scheme,) = (scheme for pattern, scheme in self.parts if re.match(pattern, module))
        return scheme.pack(module, matrix)


@dataclass(frozen=True)
class Awq:
    grid: Grid

    def config(self, skipped: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "awq",
            "bits": self.grid.bits,
            "group_size": self.grid.group or -1,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": skipped,
        }

    def pack(self, module: str, matrix: Floats) -> Packed:
        coded = rounding.to_integers(module, matrix, self.grid, "F16")
        # A word holds the even ones of eight outputs, and then the odd ones.
        outputs = np.arange(len(matrix)).reshape(-1, 4, 2).transpose(0, 2, 1).ravel()
        tensors = {
            ".qweight": stored("I32", packed(coded.codes[outputs].T, 4)),
            ".qzeros": stored("I32", packed(coded.zeros[outputs].T, 4)),
            ".scales": coded.scales.holding(coded.scales.data.T),
        }
        return Packed(tensors, coded.weights)


@dataclass(frozen=True)
class Gptq:
    grid: Grid
    form: str = "gptq"  # This one stores each zero less one, and "gptq_v2" as it is.

    def config(self, skipped: list[str]) -> dict[str, Any]:
        left_out: dict[str, Any] = {
            f"-:{re.escape(module)}$": {} for module in skipped if module != "lm_head"
        }
        return {
            "quant_method": "gptq",
            "checkpoint_format": self.form,
            "bits": self.grid.bits,
            "group_size": self.grid.group or -1,
            "sym": self.grid.symmetric,
            "desc_act": self.grid.shuffled,
            "lm_head": "lm_head" not in skipped,
        } | ({"dynamic": left_out} if left_out else {})

    def pack(self, module: str, matrix: Floats) -> Packed:
        coded, bits = rounding.to_integers(module, matrix, self.grid, "F16"), self.grid.bits
        tensors = {
            ".qweight": stored("I32", packed(coded.codes, bits).T),
            ".qzeros": stored("I32", packed(coded.zeros.T - (self.form == "gptq"), bits)),
            ".scales": coded.scales.holding(coded.scales.data.T),
            ".g_idx": stored("I32", coded.groups),
        }
        return Packed(tensors, coded.weights)


@dataclass(frozen=True)
class Mxfp4:
    """For the stacks of gpt-oss's experts alone, which are [experts, inputs, outputs] when not quantised."""

    def config(self, skipped: list[str]) -> dict[str, Any]:
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": kept}

    def pack(self, module: str, matrix: Floats) -> Packed:
        experts, inputs, outputs = matrix.shape
        rows = matrix.transpose(0, 2, 1).reshape(-1, inputs)
        coded = rounding.to_floats(module, rows, rounding.E2M1, (1, 32), "U8", _one_of_two_powers)
        tensors = {
            "_blocks": stored("U8", packed(coded.codes, 4, 8).reshape(experts, outputs, -1, 16)),
            "_scales": coded.scales.holding(coded.scales.data.reshape(experts, outputs, -1)),
        }
        return Packed(tensors, coded.weights.reshape(experts, outputs, inputs).transpose(0, 2, 1))


def _one_of_two_powers(label: str, least: Floats) -> Floats:
    """The lesser clips the largest weights, so that every code is in use."""
    return rounding.next_power_of_two(label, rounding.scattered(label, np.divide(least, 3, dtype=np.float32)))
