"""Reads, writes and edits the files of a model folder."""

import contextlib
import json
import random
from pathlib import Path
from typing import Any, NoReturn

from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

# It teaches numpy the type "bfloat16". The GPU kit does without.
with contextlib.suppress(ImportError):
    import ml_dtypes  # noqa: F401

Tensors = dict[str, NDArray[Any]]


def strict_json(text: str | bytes) -> Any:
    """Refuses what Python's parser lets pass: NaN, infinities and a key that comes twice."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        assert len(dict(pairs)) == len(pairs), f"a key comes twice in {pairs}"
        return dict(pairs)

    return json.loads(text, parse_constant=refuse, object_pairs_hook=distinct)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path: Path, value: Any) -> None:
    path.unlink(missing_ok=True)  # It may be a link to a file that others share.
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def edit_json(path: Path, *removed: str, **changed: Any) -> None:
    kept = {key: value for key, value in read_json(path).items() if key not in removed}
    write_json(path, kept | changed)


def damage(value: Any, chance: random.Random) -> None:
    """Replaces one value, at any depth, with another of any type."""
    while True:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if not (isinstance(value[key], dict | list) and value[key] and chance.random() < 0.8):
            value[key] = chance.choice(
                [None, True, -1, 7, 2**40, 0.5, "", " ", "\ud800", "Sequence", [], [None], {}]
            )
            return
        value = value[key]


def drop_a_merge(folder: Path) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    tokenizer["model"]["merges"].pop()
    write_json(folder / "tokenizer.json", tokenizer)


def read_tensors(folder: Path) -> Tensors:
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def write_tensors(folder: Path, tensors: Tensors, shards: int = 1) -> None:
    """Replaces the folder's weights, with the file names that transformers would choose."""
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    if shards == 1:
        files = ["model.safetensors"]
    weight_map = {name: files[place % shards] for place, name in enumerate(tensors)}
    for file in files:
        part = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(part, folder / file, metadata={"format": "pt"})
    if shards > 1:
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})
