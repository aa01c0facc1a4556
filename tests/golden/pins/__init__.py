"""What earlier releases answered, bit for bit. Unlike the rest of this folder, the right values are our own.

A pin holds for every later release, so neither the requests nor the digest may change. A new request gets
a new name, and golden.pins.record then adds its pins.
"""

import hashlib
import itertools
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import families
from golden import cases
from support import adapters, published, quantized
from support.api import pb
from support.client import Client, generate_request, score_request
from support.files import read_json
from support.modes import MODES, flags_of
from support.reply import Reply, Token
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

PATH = Path(__file__).with_name("pins.json")
KV_TYPES = ("f32", "f16")

# No size fills a whole number of vectors.
RAGGED = TinyModel(hidden=100, heads=6, kv_heads=2, head_size=20, intermediate=150)
FAMILY_MODELS = (
    "gemma3_text",
    "gemma4_text",
    "glm4_moe",
    "gpt_oss",
    "granitemoe",
    "mixtral",
    "olmo2",
    "phi3",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
    "qwen3_next",
    "smollm3",
)
TINY_MODELS = (*cases.TINY_MODELS, "ragged", *FAMILY_MODELS)
PUBLISHED_MODELS = (published.SMOL_135M_INSTRUCT, published.SMOL_360M_INSTRUCT, published.GPT2)
# One for each kind of code, with zero points and an order of inputs among them.
QUANTIZED_MODELS = ("fp8_block", "ct_int8_zeros", "gptq_desc_act/experts", "mxfp4")
# Each is served as an adapter of every matrix of the model before the "+".
ADAPTED_MODELS = ("ragged+adapter", "gpt_oss+adapter", "qwen3_moe+adapter")


class Case(NamedTuple):
    model: str
    kv_type: str
    mode: str = ""  # As support.modes spells it, or empty for the default.

    def __str__(self) -> str:
        return " ".join(filter(None, self))

    @property
    def flags(self) -> dict[str, str]:
        return {"draft": "none", "kv_cache_type": self.kv_type, **(flags_of(self.mode) if self.mode else {})}


def cases_of(models: Iterable[str], modes: Iterable[str] = ("",)) -> list[Case]:
    return [Case(*each) for each in itertools.product(models, KV_TYPES, modes)]


TINY_CASES, PUBLISHED_CASES = cases_of(TINY_MODELS), cases_of(PUBLISHED_MODELS)
MODE_CASES = [
    *cases_of(("ragged", "qwen3_moe"), MODES),
    *(Case(model, "f32") for model in QUANTIZED_MODELS),
    *(Case(model, "f16", "none+bf16") for model in QUANTIZED_MODELS),
    *(Case(model, "f16", "none+int8") for model in QUANTIZED_MODELS if "fp8" not in model),
]
ADAPTER_CASES = [
    *(Case(model, "f32") for model in ADAPTED_MODELS),
    Case(ADAPTED_MODELS[0], "f16", "none+bf16"),
]


def source(model: str, scratch: Path) -> str | Path:
    """What to give --model. A tiny model is written to `scratch`."""
    if model in PUBLISHED_MODELS:
        return model
    if model in ADAPTED_MODELS:
        base = Path(source(model.partition("+")[0], scratch / "base"))
        options: dict[str, Any] = {
            "rank": 19,
            "use_rslora": True,
            "lora_alpha": 5,
            "rank_pattern": {"k_proj": 3},
        }
        return adapters.write_adapter(scratch / "adapter", base, modules=adapters.everything(base), **options)
    if model in QUANTIZED_MODELS:
        return quantized.MODELS[model].write(scratch)
    if model in FAMILY_MODELS:
        return families.model(model).write(scratch)
    return RAGGED.write(scratch) if model == "ragged" else cases.write_tiny_model(model, scratch)


def requests(model: str) -> dict[str, Any]:
    # The CPU's attention takes keys 256 at a time. Each long prompt ends just short of such a boundary, and
    # its output crosses it. A tiny model's also takes more than one step.
    long_tokens, output_tokens = (250, 10) if model in PUBLISHED_MODELS else (760, 24)
    short, text = prompt_ids(9, "pins"), "The lock keeper opened the gates, and the boat"

    def generate(prompt: Any, sampling: dict[str, Any], logprobs: dict[str, Any], **fields: Any) -> Any:
        fields |= {"seed": 20240229, "stopping": {"ignore_eos": True}}
        return generate_request(prompt, output_tokens, sampling=sampling, logprobs=logprobs, **fields)

    filters = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01}
    penalties = {
        "logit_bias": {5: 4.5, 260: -2.25},
        "repetition_penalty": 1.3,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.3,
        "min_tokens": 3,
        "temperature": 1.2,
    }
    processed = {"mode": pb.LOGPROB_MODE_PROCESSED_LOGPROBS, "top": 8, "selected_ids": [3, 5, 260]}
    return {
        "greedy": generate(text, {"temperature": 0}, {"top": 5, "prompt_from": 1}),
        "sampled": generate(short, {}, {"mode": pb.LOGPROB_MODE_RAW_LOGITS, "row": True}, n=2),
        "filtered": generate(text, filters, processed),
        "nucleus": generate(short, {"temperature": 1.5, "top_p": 0.95}, processed),
        "penalised": generate(short, penalties, {"mode": pb.LOGPROB_MODE_PROCESSED_LOGITS, "row": True}),
        "scored": score_request(text, short, " went in", sampling=filters, logprobs=processed),
        "long": generate(prompt_ids(long_tokens, "pins"), {}, {"top": 2, "prompt_from": long_tokens // 2}),
    }


def _array(code: str, values: Iterable[float]) -> bytes:
    items = list(values)
    return struct.pack(f"<I{len(items)}{code}", len(items), *items)


def _token_bytes(token: Token) -> Iterator[bytes]:
    yield _array("I", [token.id, token.position])
    if (numbers := token.logprobs) is None:
        return
    yield _array("f", [numbers.raw, numbers.processed, numbers.value, numbers.entropy, numbers.kept_log_mass])
    yield _array("I", [numbers.rank, numbers.kept, len(numbers.row)])
    yield numbers.row
    for candidates in (numbers.top, numbers.selected):
        yield _array("I", candidates.ids)
        yield _array("f", candidates.values)


def _reply_bytes(reply: Reply) -> Iterator[bytes]:
    """Field by field, since a message's encoding changes when a release adds to it."""
    for token in reply.prompt_tokens:
        yield from _token_bytes(token)
    for index, branch in sorted(reply.branches.items()):
        yield _array("I", [index, len(branch.tokens)])
        for token in branch.tokens:
            yield from _token_bytes(token)
        if branch.total is not None:
            yield _array("d", [branch.total.logprob])


def digest(reply: Reply) -> str:
    return hashlib.sha256(b"".join(_reply_bytes(reply))).hexdigest()[:32]


def observe(client: Client, model: str) -> dict[str, str]:
    """The fingerprint, and the digest of each request's reply."""
    named = requests(model)
    digests = map(digest, client.run_together(named.values()))
    return {"fingerprint": client.get_model().fingerprint, **dict(zip(named, digests, strict=True))}


def pinned(case: Case) -> dict[str, str]:
    """What `observe` must give. The file keeps each pin under the release that it was recorded from."""
    by_release = read_json(PATH).values() if PATH.exists() else []
    return {name: value for release in by_release for name, value in release.get(str(case), {}).items()}
