"""What the tests of adapters' versions and of pauses share."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from support.adapters import write_adapter
from support.admin import load_adapter
from support.client import Client
from support.examples import changed, endless_request
from support.faults import WIDE_MODEL
from support.reply import Reply
from support.tiny_tokenizer import prompt_ids

OLD, NEW = WIDE_MODEL, replace(WIDE_MODEL, seed=1)
REQUEST = endless_request(prompt_ids(40), 6)


def assert_same(reply: Reply, expected: Reply) -> None:
    assert (reply, reply.fingerprint) == (expected, expected.fingerprint)


def write_versions(folder: Path, count: int = 3, **options: Any) -> list[Path]:
    return [write_adapter(folder / f"v{seed}", OLD, seed=seed, **options) for seed in range(count)]


def reply_on(calm: Client, folder: Path | None, request: Any = REQUEST) -> Reply:
    """From a server that runs nothing else, with this adapter or none."""
    if folder:
        load_adapter(calm, "reference", folder)
    return calm.run(changed(request, model="reference" if folder else ""))
