"""What a stage is given, and how it runs the kit's programs."""

import json
import shlex
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kit.results import Failed, Result, Results, Skipped

KIT = Path(__file__).resolve().parents[2]  # Once packed, this file is python/kit/host.py.
PROGRAMS = KIT / "bin"


class ProgramFailed(Failed):
    def __init__(self, program: str, status: int, last_line: str) -> None:
        super().__init__(f"{program} ended with status {status} after: {last_line}")
        self.status = status


@dataclass(frozen=True)
class Host:
    device: str  # "cuda" or "cpu"
    size: str  # "full" or "tiny"
    model: Path | None  # Takes the place of the seeded models.
    scratch: Path  # Shared by the stages of a run.
    results: Results

    @property
    def server_logs(self) -> Path:
        return self.scratch / "logs" / self.results.stage

    def need_card(self) -> None:
        if self.device != "cuda":
            raise Skipped("needs a card")

    def lines(self, program: str | Path, *arguments: object) -> Iterator[str]:
        """Yields and logs what a program prints, as it comes. A plain name is one of the kit's programs."""
        command = [str(PROGRAMS / program), *map(str, arguments)]
        self.results.log(f"$ {shlex.join(command)}")
        line = ""
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
        ) as process:
            try:
                for line in process.stdout or ():
                    self.results.log(line)
                    yield line.rstrip()
            except GeneratorExit:
                process.kill()
                raise
        if process.returncode:
            raise ProgramFailed(Path(program).name, process.returncode, line.rstrip())

    def records(self, program: str, *arguments: object) -> Iterator[Result]:
        """The lines that are JSON."""
        return (json.loads(line) for line in self.lines(program, *arguments) if line.startswith("{"))
