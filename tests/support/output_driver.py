"""A client of tests/unit/output/output_driver.c, which parses a model's output without a model."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self


class Message(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: Sequence[tuple[str, str]] = []  # Each has a name, and its arguments as JSON.


class Parsed(NamedTuple):
    opening: str
    steps: list[list[list[str]]]  # What each piece released, and then the end.
    parts: list[str]  # Likewise.

    @property
    def message(self) -> Message:
        events = [event for step in self.steps for event in step]
        return Message(
            "".join(event[1] for event in events if event[0] == "content"),
            "".join(event[1] for event in events if event[0] == "reasoning"),
            [(event[1], event[2]) for event in events if event[0] == "call"],
        )


class TemplateError(Exception):
    """The response_template was refused."""


class OutputDriver:
    def __init__(self, bin_dir: Path) -> None:
        program = bin_dir.parent / "tests/bin/output_driver"
        self._process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def parse(self, folder: Path, template: Any, tools: Sequence[Any] = (), **request: Any) -> Parsed:
        """`tools` are in OpenAI's form."""
        assert self._process.stdin
        assert self._process.stdout
        functions = [tool["function"] for tool in tools]
        request["tools"] = [
            {"name": function["name"], "parameters_json": json.dumps(function.get("parameters", {}))}
            for function in functions
        ]
        line = json.dumps({"folder": str(folder), "template": template, **request}, ensure_ascii=False)
        self._process.stdin.write(line.encode() + b"\n")
        self._process.stdin.flush()
        reply = json.loads(self._process.stdout.readline())
        if "error" in reply:
            raise TemplateError(reply["error"])
        steps = reply["steps"]
        return Parsed(reply["opening"], [step[:-1] for step in steps], [step[-1] for step in steps])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        assert self._process.returncode == 0
