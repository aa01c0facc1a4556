"""A classifier of each family that transformers has one for, and the prompts that it was asked."""

from typing import Any

import families
from golden import cases
from support.classifiers import Classifier
from support.files import read_json
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID, prompt_ids

PATH = cases.FOLDER / "classifiers.json"

MODELS = {
    "gpt2": Classifier(TinyModel("gpt2"), 2, "GPT2"),
    "llama": Classifier(families.model("llama"), 3, "Llama"),
    "reward": Classifier(TinyModel("smollm2"), 1, "Llama"),
    "mistral": Classifier(TinyModel("mistral"), 70, "Mistral"),
    "qwen2": Classifier(TinyModel("qwen2.5"), 1, "Qwen2"),
    "qwen3": Classifier(families.model("qwen3"), 1, "Qwen3"),
    "qwen3_moe": Classifier(families.model("qwen3_moe"), 3, "Qwen3Moe"),
    # The cap is on a language model's logits alone.
    "gemma3_text": Classifier(families.model("gemma3_text/softcapping"), 3, "Gemma3Text"),
    "gpt_oss": Classifier(families.model("gpt_oss"), 3, "GptOss"),
    "mixtral": Classifier(families.model("mixtral"), 3, "Mixtral"),
    "olmo2": Classifier(families.model("olmo2"), 3, "Olmo2"),
    "phi3": Classifier(families.model("phi3"), 3, "Phi3"),
    "smollm3": Classifier(families.model("smollm3"), 3, "SmolLM3"),
    "qwen3_5_text": Classifier(families.model("qwen3_5_text"), 3, "Qwen3_5Text"),
    "qwen3_next": Classifier(families.model("qwen3_next"), 3, "Qwen3Next"),
}

PROMPTS = [
    prompt_ids(1),
    prompt_ids(7),
    prompt_ids(30),
    [*prompt_ids(7), EOS_ID, EOS_ID],
    [*prompt_ids(4), EOS_ID, *prompt_ids(3)],
    [EOS_ID] * 3,
]


def expected(name: str) -> Any:
    """The logits of each prompt, from golden.make_classifiers."""
    return read_json(PATH)[name]
