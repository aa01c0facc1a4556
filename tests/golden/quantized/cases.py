"""Quantised checkpoints, and what transformers gave in fp32 once a library had unpacked each.

There are two kinds: those of support.quantized, packed with numpy, and those in folders/, named
LIBRARY/CASE, which that library packed. Of these, only what differs from the seeded model is kept.
"""

import functools
import hashlib
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from families import gpt_oss, llama, qwen3_moe
from golden import cases
from support.client import Client
from support.files import read_json
from support.quantized.folder import WEIGHTS_FILE
from support.quantized.stored import Floats, read_stored, write_stored
from support.tiny_decoder import Decoder, rope
from support.tiny_tokenizer import prompt_ids

FOLDERS = Path(__file__).parent / "folders"
EXPECTED = Path(__file__).parent / "expected"
UNCHANGED_FILE = "unchanged.json"  # The names of the tensors that the library only copied.
INPUT_IDS = prompt_ids(64)

_SMALL: dict[str, Any] = {"layers": 1, "hidden": 64, "heads": 2, "kv_heads": 1, "intermediate": 128}
DENSE = llama.MODEL.sized(**_SMALL).having(
    architectures=["LlamaForCausalLM"], rope_parameters=rope(), attention_bias=True
)
EXPERTS = qwen3_moe.MODEL.sized(**_SMALL).having(
    architectures=["Qwen3MoeForCausalLM"], num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
)
WIDE = DENSE.sized(hidden=128, kv_heads=2, intermediate=256)  # For blocks and groups of 128.

SOURCES: dict[str, Decoder] = {
    "transformers/fp8_block": WIDE,
    "transformers/fp8_block_e8m0": EXPERTS,
    "transformers/mxfp4": gpt_oss.MODEL.sized(**_SMALL).having(
        num_local_experts=4, num_experts_per_tok=2, layer_types=["sliding_attention"]
    ),
    "llmcompressor/fp8_tensor": DENSE,
    "llmcompressor/fp8_channel": EXPERTS,
    "llmcompressor/fp8_block": WIDE,
    "llmcompressor/w8a8": DENSE,
    "llmcompressor/w8a16": DENSE,
    "llmcompressor/w4a16": WIDE,
    "llmcompressor/w4a16_zeros": EXPERTS,
    "compressed_tensors/w4a16_actorder": EXPERTS,
    "autoawq/awq": DENSE.sized(dtype="float16"),
    "autoawq/awq_experts": EXPERTS.sized(dtype="float16"),
    "gptqmodel/gptq": DENSE.sized(dtype="float16"),
    "gptqmodel/gptq_desc_act": EXPERTS,
    "gptqmodel/gptq_int8": DENSE,
    "gptqmodel/gptq_v2": DENSE,
}


def write_library_folder(name: str, folder: Path) -> Path:
    seeded = read_stored(SOURCES[name].write(folder) / WEIGHTS_FILE)
    unchanged = {key: seeded[key] for key in read_json(FOLDERS / name / UNCHANGED_FILE)}
    write_stored(folder / WEIGHTS_FILE, unchanged | read_stored(FOLDERS / name / WEIGHTS_FILE))
    shutil.copyfile(FOLDERS / name / "config.json", folder / "config.json")
    return folder


def digest(weights: dict[str, Floats]) -> str:
    """Both zeros count as one."""
    content = (name.encode() + (weights[name] + np.float32(0)).tobytes() for name in sorted(weights))
    return hashlib.sha256(b"".join(content)).hexdigest()[:16]


@functools.cache
def expected(name: str) -> dict[str, Any]:
    """The "digest" of what the library unpacked, and the "logprobs" of all "ids" but the first.

    "int8_median_nats" is how far those move in transformers when its activations are rounded to bytes.
    """
    (found,) = (rows[name] for rows in map(read_json, EXPECTED.glob("*.json")) if name in rows)
    return {"ids": INPUT_IDS, **found}


def check(client: Client, name: str) -> None:
    cases.check_scoring(client, expected(name))
