"""A client of tests/unit/text/text_driver.c, which tokenizes and renders without a server."""

import json
import subprocess
from pathlib import Path
from typing import Any, NamedTuple, Self


class Encoded(NamedTuple):
    ids: list[int]
    text: str  # The ids, decoded again.


class LoadError(Exception):
    """The tokenizer or the chat template was refused."""


class EncodeError(Exception):
    """The text or the chat was refused."""


class TextDriver:
    def __init__(self, bin_dir: Path) -> None:
        program = bin_dir.parent / "tests/bin/text_driver"
        self._process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, folder: Path, **request: Any) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        line = json.dumps({"folder": str(folder), **request}, ensure_ascii=False)
        self._process.stdin.write(line.encode() + b"\n")
        self._process.stdin.flush()
        reply = json.loads(self._process.stdout.readline())
        if "error" in reply:
            raise (LoadError if reply["stage"] == "load" else EncodeError)(reply["error"])
        return reply

    def encode(self, folder: Path, **request: Any) -> Encoded:
        reply = self.ask(folder, **request)
        return Encoded(reply["ids"], reply["text"])

    def assert_reads_as(self, folder: Path, reference: Any, texts: list[str]) -> None:
        """`reference` is a tokenizer of transformers."""
        for text in texts:
            ids, reply = reference.encode(text), self.ask(folder, text=text, parse_special_tokens=True)
            assert reply["ids"] == ids, text
            assert reply["text"] == reference.decode(ids), text
            assert reply["without_special"] == reference.decode(ids, skip_special_tokens=True), text

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        assert self._process.returncode == 0
