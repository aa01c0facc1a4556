"""Has one library of libraries/ pack its folders, and unpack those and the ones of support.quantized.

The libraries need versions that exclude each other, so each goes into a folder of its own, on top of the
environment of `scripts/setup --full`. Its module lists the packages, and expected/ the versions last used:

    build/venv/bin/pip install --no-deps --target build/LIBRARY PACKAGE...
    PYTHONPATH=tests:build/LIBRARY build/venv/bin/python -m golden.quantized.make LIBRARY [--pack]

Without --pack, folders/ stays as it is. No GPU is needed.
"""

import argparse
import importlib
import importlib.metadata
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from golden.make_families import routed_experts
from golden.make_logprobs import load, logits_of, rounded
from golden.quantized import cases
from support import quantized
from support.files import edit_json, read_json, write_json
from support.quantized.folder import WEIGHTS_FILE
from support.quantized.stored import read_stored, write_stored

LEAST_LIKENESS = 0.9  # The cosine between a matrix and what comes back of it.


def unpacker_of(config: dict[str, Any]) -> str:
    if config["quant_method"] == "compressed-tensors":
        orders = [group["weights"].get("actorder") for group in config["config_groups"].values()]
        return "compressed_tensors" if "group" in orders else "llmcompressor"
    return {"awq": "autoawq", "gptq": "gptqmodel"}.get(config["quant_method"], "transformers")


def keep(name: str, source: Path, made: Path) -> None:
    before, after = (read_stored(folder / WEIGHTS_FILE) for folder in (source, made))
    unchanged = [
        key
        for key in sorted(before.keys() & after.keys())
        if (before[key].dtype, before[key].data.tobytes()) == (after[key].dtype, after[key].data.tobytes())
    ]
    kept = cases.FOLDERS / name
    kept.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(made / "config.json", kept / "config.json")
    write_json(kept / cases.UNCHANGED_FILE, unchanged)
    write_stored(kept / WEIGHTS_FILE, {key: tensor for key, tensor in after.items() if key not in unchanged})


def pack(library: Any, name: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, made = (cases.SOURCES[name].write(Path(scratch, each)) for each in ("source", "made"))
        library.pack(name.partition("/")[2], source, made)
        keep(name, source, made)


def dequantize_in_place(library: Any, folder: Path) -> dict[str, Any]:
    """Only the tensors' names say which modules are quantised. Scales are widened first, to round once."""
    config = read_json(folder / "config.json")["quantization_config"]
    tensors = load_file(folder / WEIGHTS_FILE)
    for module in {
        name.removesuffix(end) for name in tensors for end in library.SCALES if name.endswith(end)
    }:
        names = [name for name in tensors if name.startswith(module) and not name.endswith("bias")]
        parts = {name[len(module) + 1 :]: tensors.pop(name) for name in names}
        parts = {
            key: part.float() if part.dtype in (torch.half, torch.bfloat16) else part
            for key, part in parts.items()
        }
        weight = library.unpack(config, module, parts)
        assert weight.dtype == torch.float32
        tensors[module if weight.ndim == 3 else f"{module}.weight"] = weight
    tensors = {name: tensor.float().contiguous() for name, tensor in tensors.items()}
    (folder / WEIGHTS_FILE).unlink()  # Some of the tensors are maps of it.
    save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})
    edit_json(folder / "config.json", "quantization_config")
    return tensors


def assert_like_the_source(name: str, tensors: dict[str, Any]) -> None:
    for key, values in cases.SOURCES[name].tensors().items():
        likeness = torch.cosine_similarity(torch.tensor(values.astype("f")).ravel(), tensors[key].ravel(), 0)
        assert likeness > LEAST_LIKENESS, (name, key, likeness)


class RoundedInputs(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Each 32 inputs of a matrix become bytes with one scale, and attention multiplies in bf16."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function.__name__ in ("linear", "matmul", "__matmul__"):
            left, right, *rest = arguments
            if right.ndim == 2:
                blocks = left.unflatten(-1, (-1, 32))
                scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
                arguments = (((blocks / scales).round() * scales).flatten(-2), right, *rest)
            elif right.ndim == 4:
                arguments = (left.bfloat16().float(), right.bfloat16().float())
        return function(*arguments, **(keywords or {}))


def scored(model: Any) -> Any:
    ids = cases.INPUT_IDS
    return logits_of(model, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def reference(library: Any, name: str) -> dict[str, Any]:
    print(name)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if name in cases.SOURCES:
            tensors = dequantize_in_place(library, cases.write_library_folder(name, folder))
            assert_like_the_source(name, tensors)
        else:
            tensors = dequantize_in_place(library, quantized.MODELS[name].write(folder))
        model = load(folder, exact=True)
        routed_experts(model, cases.INPUT_IDS)  # Refuses a near tie.
        logprobs = scored(model)
        with RoundedInputs():
            errors = (scored(model) - logprobs).abs()
        return {
            "digest": cases.digest({key: tensor.numpy() for key, tensor in tensors.items()}),
            "int8_median_nats": rounded(errors.median()),
            "logprobs": rounded(logprobs),
        }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("library")
    parser.add_argument("--pack", action="store_true")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    library = importlib.import_module(f"golden.quantized.libraries.{options.library}")

    names = [name for name in cases.SOURCES if name.startswith(f"{options.library}/")]
    for name in names if options.pack else []:
        pack(library, name)
    names += [
        name
        for name, model in quantized.MODELS.items()
        if unpacker_of(model.quantization()) == options.library
    ]
    packages = dict.fromkeys([*library.PACKAGES, "transformers", "torch"])
    values = {"made_with": {package: importlib.metadata.version(package) for package in packages}}
    values |= {name: reference(library, name) for name in names}
    rows = (f'"{name}": {json.dumps(row, separators=(",", ":"))}' for name, row in values.items())
    (cases.EXPECTED / f"{options.library}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
