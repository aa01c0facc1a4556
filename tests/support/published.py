"""Published models. A test may serve one by its name, or read its files from the hub's cache."""

import functools
from pathlib import Path

GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
SMOL_135M = "HuggingFaceTB/SmolLM2-135M"
SMOL_135M_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M_INSTRUCT = "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OLMO2 = "allenai/OLMo-2-0425-1B-Instruct"

FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "chat_template.jinja",
    "model*.safetensors*",
]


@functools.cache
def folder(name: str) -> Path:
    """Downloads the model if the cache lacks it. Do not write to the folder."""
    from huggingface_hub import snapshot_download  # A GPU host may lack it, and needs only the names.

    return Path(snapshot_download(name, allow_patterns=FILES))
