"""Real text, in equal parts, from what `scripts/setup --full` leaves on the machine.

- Isaac Newton's Opticks, which is in the public domain, as the Go distribution ships it.
- The Python Language Reference, and `pdb.py`, both by the Python Software Foundation, under its licence.
"""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

SKIPPED_CHARACTERS = 8000  # Titles, prefaces and imports.
READ_CHARACTERS = 40_000


def sources() -> list[str]:
    opticks = next(Path("/usr/share").glob("go*/src/testdata/Isaac.Newton-Opticks.txt"), None)
    if not opticks:
        raise SystemExit("Newton's Opticks comes with Go; run scripts/setup --full")
    code = Path(sysconfig.get_path("stdlib")) / "pdb.py"
    return [opticks.read_text("utf-8"), topics["specialnames"], code.read_text("utf-8")]


def real_text(tokenizer: Tokenizer, tokens: int) -> str:
    """A little more than `tokens`, in ASCII, which the peer's vocabulary splits as the model's does."""
    texts, parts = sources(), []
    for text in texts:
        plain = text.replace("’", "'").encode("ascii", "ignore").decode()
        start = plain.index("\n\n", SKIPPED_CHARACTERS) + 2
        ids = tokenizer.encode(plain[start : start + READ_CHARACTERS], add_special_tokens=False).ids
        parts.append(tokenizer.decode(ids[: tokens // len(texts) + 8]))
    return "\n\n".join(parts)
