"""A client of tests/unit/grammar/grammar_driver.c, which compiles and follows grammars without a server.

It holds one tokenizer, one grammar and one matcher at a time:

    driver.load(folder)
    driver.compile({"type": "regex", "pattern": "a+"}, ending_ids=[EOS_ID])
    assert driver.matches("aa")
    assert re.fullmatch("a+", driver.walk(seed=1).text)
"""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

JSON_CLOSERS = ('"', "}", "]", ",", ":")


class GrammarError(Exception):
    """The grammar was refused, or a mask failed."""


class Walk(NamedTuple):
    ids: list[int]  # Without the ending id.
    data: bytes  # Their pieces, those of special tokens too.
    ended: bool

    @property
    def text(self) -> str:
        return self.data.decode()


class GrammarDriver:
    def __init__(self, bin_dir: Path) -> None:
        program = bin_dir.parent / "tests/bin/grammar_driver"
        self.process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.ending_ids: list[int] = []

    def ask(self, command: str, **request: Any) -> Any:
        assert self.process.stdin
        assert self.process.stdout
        self.process.stdin.write(json.dumps({"do": command, **request}, ensure_ascii=False).encode() + b"\n")
        self.process.stdin.flush()
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise GrammarError(reply["error"])
        return reply["result"]

    def load(self, folder: Path, vocabulary_size: int = 0) -> int:
        """Starts over with an empty cache. Gives the vocabulary's size, by default the tokenizer's."""
        return int(self.ask("load", folder=str(folder), vocabulary_size=vocabulary_size))

    def encode(self, text: str, parse_special_tokens: bool = True) -> list[int]:
        return list(self.ask("encode", text=text, parse_special_tokens=int(parse_special_tokens)))

    def spell(self, ids: Sequence[int]) -> bytes:
        return bytes.fromhex(self.ask("spell", ids=list(ids)))

    def compile(self, format_: dict[str, Any] | str, ending_ids: Sequence[int]) -> None:
        """Takes a format for grammars_compile, or its JSON, and makes a matcher for it."""
        self.ending_ids = list(ending_ids)
        text = format_ if isinstance(format_, str) else json.dumps(format_, ensure_ascii=False)
        self.ask("compile", format=text, ending_ids=self.ending_ids)

    def race(self, formats: Sequence[dict[str, Any]], cancel: int = 0) -> list[int | str]:
        """Compiles them at once, and cancels the first `cancel` when the others have finished.

        Gives for each its error, or else the index of the first that got the same grammar.
        """
        return list(self.ask("race", formats=[json.dumps(each) for each in formats], cancel=cancel))

    def schema_format(
        self,
        schema: Any,
        *,
        style: str | None = None,
        tokens: Sequence[tuple[str, int]] = (),
        fixed_whitespace: bool = False,
        is_object: bool = False,
    ) -> dict[str, Any]:
        """Takes a JSON Schema, or its text."""
        text = schema if isinstance(schema, str) else json.dumps(schema)
        flags = {"fixed_whitespace": int(fixed_whitespace), "is_object": int(is_object or style is not None)}
        return dict(self.ask("schema", text=text, style=style, tokens=list(tokens), **flags))

    def regex_format(self, pattern: str) -> dict[str, Any]:
        return dict(self.ask("regex", text=pattern))

    def restart(self) -> None:
        """Makes a new matcher."""
        self.ask("restart")

    def accept(self, ids: Sequence[int]) -> int:
        """Gives how many were accepted before the first refusal."""
        return int(self.ask("accept", ids=list(ids)))

    def roll_back(self, count: int) -> None:
        self.ask("roll_back", count=count)

    def mask(self) -> list[int]:
        """The ids that the mask allows."""
        return list(self.ask("mask"))

    def acceptable(self) -> list[int]:
        """The ids that the matcher would accept, found by trying each."""
        return list(self.ask("acceptable"))

    def forced(self, most: int = 64) -> list[int]:
        return list(self.ask("forced", most=most))

    def matches(self, output: str | Sequence[int]) -> bool:
        """Whether the text or the ids would make the output complete. Leaves the matcher as it was."""
        ids = self.encode(output) if isinstance(output, str) else output
        count = self.accept(ids)
        try:
            return count == len(ids) and self.ending_ids[0] in self.mask()
        finally:
            self.roll_back(count)

    def walk(
        self,
        seed: int,
        closers: Sequence[str | Sequence[int]] = JSON_CLOSERS,
        leisure: int = 40,
        most: int = 2000,
    ) -> Walk:
        """Draws up to `most` ids evenly from the masks, and leaves the matcher as it was.

        Now and then it takes an ending id or one of the closers, which are texts or lists of ids. After
        `leisure` ids it mostly does, and prefers the earlier closers.
        """
        lists = [self.encode(each) if isinstance(each, str) else list(each) for each in closers]
        lists[:0] = [[each] for each in self.ending_ids]
        ids = self.ask("walk", seed=seed, closers=lists, leisure=leisure, most=most)
        ended = bool(ids) and ids[-1] in self.ending_ids
        ids = ids[:-1] if ended else ids
        return Walk(ids, self.spell(ids), ended)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()
        assert self.process.returncode == 0
