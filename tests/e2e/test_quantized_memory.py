"""A quantised checkpoint takes about its stored size in memory."""

from dataclasses import replace

import pytest

from support import quantized
from support.files import edit_json
from support.marks import full
from support.quantized.folder import WEIGHTS_FILE, editing
from support.tiny_tokenizer import prompt_ids

FLAGS = {"draft": "none", "max_context": 64, "kv_cache_tokens": 64, "max_batch_tokens": 16}
LAYERS = 48
SLACK = 1.25  # Bytes for 4-bit codes, or bf16 for 8-bit ones, would double the size.


def with_copies_of_the_last_layer(model, folder):
    """Rounding so many layers would take far longer."""
    model.write(folder)
    with editing(folder) as tensors:
        last = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}
        for layer in range(2, LAYERS):
            tensors |= {name.replace(".layers.1.", f".layers.{layer}."): each for name, each in last.items()}
    edit_json(folder / "config.json", "layer_types", num_hidden_layers=LAYERS)
    return folder


def held_bytes(start_server, folder):
    """With the pages of any file that the worker still maps."""
    server = start_server(folder, **FLAGS)
    if server.is_sanitized:
        pytest.skip("a sanitizer's own memory hides the weights")
    server.generate(prompt_ids(8), 2)
    (worker,) = server.workers
    return worker.memory_info().rss


@pytest.mark.parametrize(
    "name",
    ["fp8_block", "gptq", "mxfp4", *map(full, ["awq/experts", "ct_w8a8", "ct_int4_zeros", "gptq_desc_act"])],
)
def test_more_layers_take_what_they_take_on_disk(start_server, tiny, tmp_path, name):
    model = quantized.MODELS[name]
    model = replace(model, model=model.model.sized(hidden=512, intermediate=256 if name == "mxfp4" else 512))
    few, many = tiny(model), with_copies_of_the_last_layer(model, tmp_path)
    stored = (many / WEIGHTS_FILE).stat().st_size - (few / WEIGHTS_FILE).stat().st_size
    held = held_bytes(start_server, many) - held_bytes(start_server, few)
    print(f"{held} bytes held for {stored} stored: {held / stored:.3f}")
    assert stored / SLACK < held < stored * SLACK
