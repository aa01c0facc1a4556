"""The HTTP calls of trainers, with the bodies that their source sends."""

import contextlib
import json
from http import HTTPStatus
from pathlib import Path
from typing import Any

from support.files import strict_json
from support.http_api import connect
from support.server import Server
from support.tiny_tokenizer import EOS_ID

TOKENS = "/inference/v1/generate"
PAUSE = "/pause?mode=keep&clear_cache=false"


def call(server: Server, path: str, body: Any = None, method: str = "POST", key: str = "") -> tuple[int, Any]:
    """Returns the status, and the reply's JSON or its plain text. A POST may lack a body."""
    with contextlib.closing(connect(server)) as connection:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        text = response.read()
        is_json = response.getheader("Content-Type") == "application/json"
        return response.status, strict_json(text) if is_json else text.decode()


def succeed(server: Server, path: str, body: Any = None, method: str = "POST") -> Any:
    status, reply = call(server, path, body, method)
    assert status == HTTPStatus.OK, reply
    return reply


def get(server: Server, path: str) -> Any:
    return succeed(server, path, method="GET")


def load_adapter(server: Server, name: str, folder: Path) -> Any:
    body = {"lora_name": name, "lora_path": str(folder), "load_inplace": False}
    return succeed(server, "/v1/load_lora_adapter", body)


def trl_rollout(model: str, prompt: list[int]) -> dict[str, Any]:
    """What the rollout worker of TRL 1.20's AsyncGRPOTrainer sends to /v1/completions."""
    return {
        "model": model,
        "prompt": prompt,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "cache_salt": "v1",
        "max_tokens": 12,
        "temperature": 0.7,
        "top_p": 1.0,
        "top_k": 0,
        "repetition_penalty": 1.0,
        "n": 1,
        "logprobs": 8,
        "stop_token_ids": [EOS_ID],
        "seed": 2**63 - 5,
    }


def prime_rollout(model: str, prompt: list[int], **changes: Any) -> dict[str, Any]:
    """What prime-rl sends to TOKENS, through verifiers and renderers. The seed is added."""
    parameters = {
        "top_k": -1,
        "min_p": 0.0,
        "return_token_ids": True,
        "cache_salt": "3",
        "temperature": 0.7,
        "top_p": 1.0,
        "max_tokens": 12,
        "logprobs": 1,
        "stop_token_ids": [EOS_ID],
        "skip_special_tokens": False,
        "seed": 5,
    }
    return {"model": model, "token_ids": prompt, "sampling_params": parameters | changes}
