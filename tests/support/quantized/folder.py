"""A tiny model's folder in a quantised scheme, and the folder of its dequantised twin."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from support.files import edit_json
from support.quantized.schemes import Mxfp4, Packed, Scheme
from support.quantized.stored import (
    FLOAT_TYPES,
    Floats,
    StoredTensors,
    read_stored,
    rounded,
    widened,
    write_stored,
)
from support.tiny_model import TinyModel

WEIGHTS_FILE = "model.safetensors"
ROUTER = r"\.(gate|router|router\.\w+)$"


@dataclass(frozen=True)
class QuantizedModel:
    """The fixture `tiny` takes one. Writing it needs numpy alone, whatever the types."""

    model: TinyModel
    scheme: Scheme
    skipped: str = "^lm_head$"  # Modules in whose names this is found stay as they are, as do routers.
    also_listed: tuple[str, ...] = ()  # On config.json's list of those.
    reshape: Callable[[str, Floats], Floats] | None = None  # Changes a tensor before it is rounded.
    seed: int = 0  # Of the scales, zeros and orders.
    dequantized: bool = False

    def twin(self) -> "QuantizedModel":
        """Has the weights that this one's codes stand for, and every other tensor, in f32."""
        return replace(self, dequantized=True)

    def write(self, folder: Path) -> Path:
        self.model.write_without_weights(folder)
        changes = {"dtype": "float32"} if self.dequantized else {"quantization_config": self.quantization()}
        edit_json(folder / "config.json", **changes)
        write_stored(folder / WEIGHTS_FILE, self.tensors())
        return folder

    def quantization(self) -> dict[str, Any]:
        names = [weight.name for weight in self.model.weights() if len(weight.shape) == 2]
        modules = [name.removesuffix(".weight") for name in names if "embed_tokens" not in name]
        modules = list(dict.fromkeys([*modules, "lm_head"]))
        return self.scheme.config([*filter(self._is_skipped, modules), *self.also_listed])

    def tensors(self) -> StoredTensors:
        tensors = {}
        for name, drawn in replace(self.model, dtype="float32").tensors().items():
            values = self.reshape(name, drawn) if self.reshape else drawn
            module = name.removesuffix(".weight")
            if not self._is_quantized(module, values.ndim):
                plain = rounded("F32" if "correction" in name else FLOAT_TYPES[self.model.dtype], values)
                tensors[name] = rounded("F32", widened(plain)) if self.dequantized else plain
            elif self.dequantized:
                tensors[name] = rounded("F32", self._pack(module, values).weights)
            else:
                parts = self._pack(module, values).tensors
                tensors |= {module + ending: tensor for ending, tensor in parts.items()}
        return tensors

    def _pack(self, module: str, values: Floats) -> Packed:
        return self.scheme.pack("+" * self.seed + module, values)

    def _is_skipped(self, module: str) -> bool:
        return bool(re.search(self.skipped, module) or re.search(ROUTER, module))

    def _is_quantized(self, module: str, dimensions: int) -> bool:
        if isinstance(self.scheme, Mxfp4):
            return dimensions == 3
        return dimensions == 2 and "embed_tokens" not in module and not self._is_skipped(module)


@contextlib.contextmanager
def editing(folder: Path) -> Iterator[StoredTensors]:
    """Gives the folder's tensors, and writes them back."""
    tensors = read_stored(folder / WEIGHTS_FILE)
    yield tensors
    write_stored(folder / WEIGHTS_FILE, tensors)
