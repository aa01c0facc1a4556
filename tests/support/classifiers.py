"""Tiny seeded ...ForSequenceClassification folders, and calls of Classify."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support import seeded
from support.api import pb
from support.client import TIMEOUT_SECONDS, Client, Input, input_fields
from support.files import Tensors, edit_json, write_tensors
from support.tiny_model import LOGIT_SPREAD, TinyModel
from support.tiny_tokenizer import EOS_ID


@dataclass(frozen=True)
class Classifier:
    decoder: TinyModel = TinyModel()  # noqa: RUF009
    labels: int = 3
    prefix: str = "Llama"  # Of its class in transformers.
    seed: int = 0

    def tensors(self) -> Tensors:
        hidden = self.decoder.hidden
        score = seeded.noise(f"{self.seed} score", (self.labels, hidden)) * LOGIT_SPREAD / hidden**0.5
        body = {name: tensor for name, tensor in self.decoder.tensors().items() if name != "lm_head.weight"}
        return body | {"score.weight": score.astype(np.float32).astype(self.decoder.dtype)}

    def write(self, folder: Path, *removed: str, **settings: Any) -> Path:
        """As trainers often do, it pads with the token that ends a sequence."""
        write_tensors(self.decoder.write_without_weights(folder), self.tensors())
        (folder / "generation_config.json").unlink()
        usual = {
            "architectures": [f"{self.prefix}ForSequenceClassification"],
            "id2label": {str(label): f"class {label}" for label in range(self.labels)},
            "pad_token_id": EOS_ID,
        }
        edit_json(folder / "config.json", **(usual | settings))
        edit_json(folder / "config.json", *removed)
        return folder


def classify_request(*prompts: Input, **fields: Any) -> Any:
    return pb.ClassifyRequest(prompts=[input_fields(prompt) for prompt in prompts], **fields)


def classify(client: Client, *prompts: Input, **fields: Any) -> Any:
    return client.stub.Classify(classify_request(*prompts, **fields), timeout=TIMEOUT_SECONDS)


def logits_of(reply: Any) -> NDArray[np.float32]:
    return np.array([result.logits for result in reply.results], np.float32)


def bits_of(reply: Any) -> list[bytes]:
    """For each prompt."""
    return [result.SerializeToString() for result in reply.results]
