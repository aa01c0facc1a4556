"""Keeps what is slow to make: converted weights, the reference's logits and the peer's divergence."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from bench.harness import Bench


def cached(bench: Bench, name: str, depends_on: list[Path | str], make: Callable[[Path], object]) -> Path:
    """Calls `make` unless the file was made from the same model, files and words."""
    assert bench.peer
    marks = [
        (str(each.resolve()), each.stat().st_mtime_ns) if isinstance(each, Path) else each
        for each in [*sorted(bench.model.glob("*.safetensors")), bench.model / "config.json", *depends_on]
    ]
    path = bench.peer.cache / f"{hashlib.sha256(repr(marks).encode()).hexdigest()[:12]}-{name}"
    if not path.exists():
        print(f"  making {path}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(partial := path.with_name(f"partial-{path.name}"))
        partial.rename(path)
    return path
