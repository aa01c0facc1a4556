"""The least that a Llama, or a model with experts or recurrent layers, must read, multiply and keep."""

import math
import re
from pathlib import Path

from safetensors import safe_open

from support.files import read_json

NUMBER_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
CODE_BITS = {"int8": 8, "int4": 4}
GROUP_WEIGHTS, SCALE_BYTES = 32, 2
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
NEVER_QUANTIZED = re.compile(r"\.(router|gate|conv1d)\.")
DELTA_RULE_PRODUCTS = 3  # With a head's matrix: by the key, the update, and by the query.
EXPERT = re.compile(r"\.experts\.|\.block_sparse_moe\.(in|out)put_linear\.")


class ModelCost:
    def __init__(self, folder: Path, quantize: str | None = None) -> None:
        """`quantize` is the value of the server's flag."""
        self._counts: dict[str, int] = {}
        self._bytes: dict[str, int] = {}
        self._layer_matrices: list[str] = []
        for path in folder.glob("*.safetensors"):
            file = safe_open(path, "numpy")
            for name in file.offset_keys():
                tensor = file.get_slice(name)
                self._counts[name] = math.prod(tensor.get_shape())
                self._bytes[name] = self._counts[name] * NUMBER_BYTES[tensor.get_dtype()]
                if ".layers." in name and len(tensor.get_shape()) > 1 and not name.endswith("bias"):
                    self._layer_matrices.append(name)
        if quantize in CODE_BITS:
            self._quantize(CODE_BITS[quantize])
        self._config = read_json(folder / "config.json")
        self._hidden: int = self._config["hidden_size"]

    def _quantize(self, layer_bits: int) -> None:
        bits = {name: layer_bits for name in self._layer_matrices if not NEVER_QUANTIZED.search(name)}
        bits |= {name: CODE_BITS["int8"] for name in (EMBEDDING, HEAD) if name in self._counts}
        for name, each in bits.items():
            self._bytes[name] = (
                self._counts[name] * (GROUP_WEIGHTS * each // 8 + SCALE_BYTES) // GROUP_WEIGHTS
            )

    def _active(self, name: str, amount: int) -> int:
        """As much of a tensor's `amount` as one token uses, on average."""
        if not EXPERT.search(name):
            return amount
        keys = ("num_local_experts", "num_experts", "n_routed_experts")
        experts = next(self._config[key] for key in keys if key in self._config)
        return int(amount * self._config["num_experts_per_tok"] // experts)

    @property
    def has_experts(self) -> bool:
        return any(map(EXPERT.search, self._counts))

    @property
    def is_plain(self) -> bool:
        """The usual targets are for a model with neither experts nor recurrent layers."""
        return not self.has_experts and not self.state_bytes

    def _count(self, suffix: str) -> int:
        return sum(count for name, count in self._counts.items() if name.endswith(suffix))

    @property
    def weight_bytes(self) -> int:
        return sum(self._bytes.values())

    @property
    def _state_matrix_numbers(self) -> int:
        """Each value head has one A_log."""
        head = self._config.get("linear_key_head_dim", 0) * self._config.get("linear_value_head_dim", 0)
        return int(self._count("A_log") * head)

    @property
    def state_bytes(self) -> int:
        """What recurrent layers keep of a sequence: matrices, and the convolutions' earlier inputs."""
        taps = self._config.get("linear_conv_kernel_dim", 1)
        windows = self._count("conv1d.weight") // taps * (taps - 1)
        return int(self._state_matrix_numbers + windows) * NUMBER_BYTES["F32"]

    @property
    def decode_bytes(self) -> int:
        """What one token reads: not other experts, nor an embedding that is not the head.

        The state counts once. It is also written, but the limit is one of reading.
        """
        active = sum(self._active(name, size) for name, size in self._bytes.items())
        return active + self.state_bytes - (self._bytes[EMBEDDING] if HEAD in self._bytes else 0)

    def kv_bytes(self, tokens: int, numbers: str = "F32") -> int:
        return tokens * 2 * self._count("k_proj.weight") // self._hidden * NUMBER_BYTES[numbers]

    def prefill_flops(self, tokens: int) -> int:
        """Every layer at every position, causal attention, and the head at the last position only."""
        layers = tokens * sum(self._active(name, self._counts[name]) for name in self._layer_matrices)
        # The queries' matrix may also hold a gate.
        attention = tokens * (tokens + 1) * self._count("o_proj.weight") // self._hidden
        recurrence = tokens * DELTA_RULE_PRODUCTS * self._state_matrix_numbers
        return 2 * (layers + attention + recurrence + self._counts[EMBEDDING])
