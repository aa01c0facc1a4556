"""A client of tests/unit/formats/format_driver.c, which enforces and reads outputs without a server."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from support.files import strict_json
from support.tiny_tokenizer import EOS_ID


class Output(NamedTuple):
    ids: list[int]
    accepted: int  # How many of them the grammar took.
    may_end: bool
    content: str
    reasoning: str
    calls: list[tuple[str, Any]]


class Trial(NamedTuple):
    name: str
    identity: str
    grammar: Any
    outputs: list[Output]


class FormatError(Exception):
    """The format or the rules were refused."""


def _output(fields: dict[str, Any]) -> Output:
    calls = [(name, strict_json(arguments)) for name, arguments in fields.get("calls", [])]
    return Output(**{"content": "", "reasoning": "", **fields, "calls": calls})


class FormatDriver:
    def __init__(self, bin_dir: Path) -> None:
        program = bin_dir.parent / "tests/bin/format_driver"
        self._process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(
        self, folder: Path, tools: Sequence[dict[str, Any]] = (), answer: Any = None, **request: Any
    ) -> Trial:
        """`tools` are OpenAI's functions, and `choice` may name one. `answer` is a schema or a regex."""
        assert self._process.stdin
        assert self._process.stdout
        request = {
            "folder": str(folder),
            "format": "auto",
            "choice": "auto",
            "ending_ids": [EOS_ID],
        } | request
        request["tools"] = [
            tool | {"parameters": json.dumps(tool["parameters"]) if "parameters" in tool else ""}
            for tool in tools
        ]
        if isinstance(answer, str):
            request["regex"] = {"type": "regex", "pattern": answer}
        elif answer is not None:
            request["answer"] = json.dumps(answer)
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._process.stdin.flush()
        reply = json.loads(self._process.stdout.readline())
        if "error" in reply:
            raise FormatError(reply["error"])
        return Trial(**reply | {"outputs": [_output(output) for output in reply["outputs"]]})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        assert self._process.returncode == 0
