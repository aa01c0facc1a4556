"""Seeded weights of Qwen3.5-0.8B's shape. What weights hold does not affect the time without speculation."""

import hashlib
from pathlib import Path

from bench import vocabulary
from support import ROOT, published
from support.files import edit_json, read_json, write_json
from support.tiny_decoder import rope
from support.tiny_hybrid import Hybrid

NAME = "qwen3.5-0.8b-seeded"
MODEL = Hybrid(
    "qwen3_5_text",
    layers=24,
    interval=4,
    hidden=1024,
    intermediate=3584,
    heads=8,
    kv_heads=2,
    head_size=256,
    key_heads=16,
    value_heads=16,
    key_size=128,
    value_size=128,
    taps=4,
    vocabulary=248_320,
    context=262_144,
    tied=True,
).having(
    rms_norm_eps=1e-6,
    rope_parameters=rope(
        rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True
    ),
)

# As in Qwen3.5's, a reply begins with a token that later prompts leave out.
THINK = "<think>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n" + THINK + "\\n' }}{% endif %}"
)


def write(model: Hybrid, path: Path) -> None:
    """Its tokenizer is SmolLM2's, grown to have a piece for every id."""
    model.write(path)
    tokenizer = read_json(published.folder(published.SMOL_135M_INSTRUCT) / "tokenizer.json")
    think = {"id": len(tokenizer["model"]["vocab"]), "content": THINK, "special": False}
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | think)
    vocabulary.grow(tokenizer, model.vocabulary)
    write_json(path / "tokenizer.json", tokenizer)
    edit_json(path / "tokenizer_config.json", chat_template=CHAT_TEMPLATE)


def folder() -> Path:
    """Makes it unless the cache has it. That takes about 8 GB of memory."""
    marks = repr([MODEL.config(), *MODEL.weights(), CHAT_TEMPLATE])
    path = ROOT / ".cache/models" / f"{hashlib.sha256(marks.encode()).hexdigest()[:12]}-{NAME}"
    if not path.exists():
        print(f"  making {path}", flush=True)
        write(MODEL, partial := path.with_name(f"partial-{path.name}"))
        partial.rename(path)
    return path
