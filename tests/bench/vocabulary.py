"""Tokenizers with as many ids as those of models that are not at hand."""

import random
import re
from typing import Any


def grow(tokenizer: dict[str, Any], size: int) -> int:
    """Each new id is an old one and a few common letters. Returns the size, which may have been larger."""
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    added = {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    stems = [piece for piece in vocab if piece not in added]
    endings = [piece for piece in stems if re.fullmatch("[a-z]{1,3}", piece)][:500]
    vocab |= added
    draw, next_id = random.Random(0), max(vocab.values()) + 1
    while next_id < size:
        stem, ending = draw.choice(stems), draw.choice(endings)
        if vocab.setdefault(stem + ending, next_id) == next_id:
            merges.append(f"{stem} {ending}" if isinstance(merges[0], str) else [stem, ending])
            next_id += 1
    return int(next_id)
