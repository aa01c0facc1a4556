"""A tiny model whose greedy output is known beforehand."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from support.files import write_tensors
from support.tiny_model import TinyModel
from support.tiny_tokenizer import VOCABULARY


def write_scripted_model(folder: Path, script: Sequence[int], vocabulary: int = VOCABULARY) -> Path:
    """After each id of the script, the next one is by far the likeliest. No id may come twice."""
    model = TinyModel(layers=1, dtype="float32", tied=False, vocabulary=vocabulary)
    assert len(set(script)) == len(script) <= model.hidden
    tensors = model.tensors()
    # With these zeroed, the layer adds nothing and the head sees the last token's embedding.
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        tensors[f"model.layers.0.{name}.weight"][:] = 0
    tensors["model.norm.weight"][:] = 1
    axes = np.eye(model.hidden)[: len(script) - 1]
    tensors["model.embed_tokens.weight"][list(script[:-1])] = axes
    tensors["lm_head.weight"][list(script[1:])] = 2 * axes
    write_tensors(model.write(folder), tensors)
    return folder
