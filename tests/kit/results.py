"""results.jsonl has a line for each check, and log.txt what the programs said. Both only grow."""

import contextlib
import json
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]  # "stage", "check" and "verdict", then perhaps "note", and figures.

# A figure that misses its target is "measured", like any other.
VERDICTS = ("passed", "measured", "skipped", "failed")
NOTE_CHARACTERS = 400


class Skipped(Exception):
    """Something that the check needs is missing."""


class Failed(Exception):
    """The check found a fault."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


def describe(result: Result) -> str:
    figures = (
        f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in result.items()
        if name not in ("stage", "check", "verdict", "note")
    )
    details = ", ".join(filter(None, [*figures, result.get("note")]))
    return f"{result['verdict']:9}{result['stage']}: {result['check']}" + (f": {details}" if details else "")


@dataclass(frozen=True)
class Results:
    folder: Path
    stage: str

    def read(self) -> list[Result]:
        """Of every stage."""
        return [json.loads(line) for line in (self.folder / "results.jsonl").read_bytes().splitlines()]

    def add(self, check: str, verdict: str = "measured", **figures: Any) -> None:
        result = {"stage": self.stage, "check": check, "verdict": verdict, **figures}
        self._append("results.jsonl", json.dumps(result))
        print(describe(result) + "\n", end="", flush=True)  # One write, since threads share it.

    def log(self, text: str) -> None:
        self._append("log.txt", text.rstrip("\n"))

    @contextlib.contextmanager
    def guard(self, check: str) -> Iterator[None]:
        """Records an exception as the check's result, so that the next check still runs."""
        try:
            yield
        except Skipped as reason:
            self.add(check, "skipped", note=str(reason))
        except Exception as error:
            self.log(f"---- {check}\n{traceback.format_exc()}")
            note = str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
            self.add(check, "failed", note=" ".join(note.split())[-NOTE_CHARACTERS:])

    @contextlib.contextmanager
    def check(self, check: str) -> Iterator[dict[str, Any]]:
        """Passes unless the block raises. What the block puts in the dict joins the result."""
        figures: dict[str, Any] = {}
        started = time.monotonic()
        with self.guard(check):
            yield figures
            self.add(check, "passed", **figures, seconds=round(time.monotonic() - started, 1))

    def _append(self, name: str, line: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(line + "\n")
