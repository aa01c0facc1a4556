"""Runs `lockstep` as a user does: in a pipe, or on a terminal."""

import contextlib
import json
import os
import pty
import re
import select
import subprocess
import termios
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 120
STYLE = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def objects(self) -> list[Any]:
        """The lines of a successful run with --json."""
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.split("\n")[:-1]]

    @property
    def object(self) -> Any:
        (only,) = self.objects
        return only


class Terminal:
    """The user's end of a pseudo-terminal."""

    def __init__(self, descriptor: int, process: "subprocess.Popen[bytes]") -> None:
        self._descriptor = descriptor
        self._bytes = b""
        self.process = process

    @property
    def screen(self) -> str:
        return self._bytes.decode(errors="replace").replace("\r\n", "\n")

    def _read(self) -> bool:
        assert select.select([self._descriptor], [], [], TIMEOUT_SECONDS)[0], f"stuck at {self.screen!r}"
        try:
            self._bytes += os.read(self._descriptor, 1 << 16)
        except OSError:  # The program has closed its end.
            return False
        return True

    def answer(self, prompt: str, keys: str) -> None:
        """Types once new output ends with `prompt`."""
        while True:
            assert self._read(), f"ended at {self.screen!r}"
            if STYLE.sub("", self.screen).endswith(prompt):
                break
        self.type(keys)

    def type(self, keys: str) -> None:
        os.write(self._descriptor, keys.encode())

    def finish(self, status: int = 0) -> str:
        """Reads until the program has ended with this status, and returns all that it showed."""
        while self._read():
            pass
        assert self.process.wait(TIMEOUT_SECONDS) == status, self.screen
        return self.screen


class Command:
    def __init__(self, bin_dir: Path, env: Mapping[str, str] = os.environ) -> None:
        self.program = str(bin_dir / "lockstep")
        self.env = {name: value for name, value in env.items() if name != "NO_COLOR"} | {"TERM": "xterm"}

    def start(self, *arguments: object, env: Mapping[str, str] | None = None, **streams: Any) -> Any:
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams
        return subprocess.Popen(
            [self.program, *map(str, arguments)], env={**self.env, **(env or {})}, **streams
        )

    def __call__(
        self, *arguments: object, stdin: bytes = b"", env: Mapping[str, str] | None = None
    ) -> Result:
        return finish(self.start(*arguments, env=env), stdin)

    @contextlib.contextmanager
    def on_terminal(self, *arguments: object, env: Mapping[str, str] | None = None) -> Iterator[Terminal]:
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(ours, (24, 100))
        process = self.start(*arguments, env=env, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            process.wait()
            os.close(ours)

    def screen(self, *arguments: object, env: Mapping[str, str] | None = None) -> str:
        with self.on_terminal(*arguments, env=env) as terminal:
            return terminal.finish()


def finish(process: Any, stdin: bytes = b"") -> Result:
    """Waits for a process from `Command.start`. Its output must be UTF-8."""
    try:
        out, err = process.communicate(stdin, TIMEOUT_SECONDS)
    finally:
        process.kill()
    return Result(process.returncode, out.decode(), err.decode())
