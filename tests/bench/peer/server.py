"""A running server, Lockstep or another, as the comparison sees it: an OpenAI API and some processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from support.client import TIMEOUT_SECONDS
from support.server import ENDING_WITH_PARENT, wait_until
from support.tools import free_ports

START_SECONDS = 1200  # vLLM compiles the model at its first start.
IDLE_SECONDS, IDLE_SHARE = 0.2, 0.1


@dataclass(frozen=True)
class Peer:
    url: str
    pid: int

    def call(self, path: str, body: Any = None) -> Any:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers)
        with opener.open(request, timeout=TIMEOUT_SECONDS) as response:
            return json.loads(response.read() or "null")

    def is_ready(self) -> bool:
        try:
            self.call("/health")
        except OSError:
            time.sleep(0.1)
            return False
        return True

    def greedy_text(self, prompt: str, tokens: int) -> str:
        reply = self.call("/v1/completions", {"prompt": prompt, "max_tokens": tokens, "temperature": 0})
        return str(reply["choices"][0]["text"])

    def _processes(self) -> list[psutil.Process]:
        first = psutil.Process(self.pid)
        return [first, *first.children(recursive=True)]

    def peak_resident_bytes(self) -> int:
        """The sum of each process's own peak."""
        statuses = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in self._processes())
        return sum(int(kib) for kib in re.findall(r"VmHWM:\s*(\d+)", statuses)) * 1024

    def wait_until_idle(self) -> None:
        """Threads that spin after their work would slow the next server."""

        def processor_seconds() -> float:
            return sum(sum(each.cpu_times()[:2]) for each in self._processes())

        def is_idle() -> bool:
            before = processor_seconds()
            time.sleep(IDLE_SECONDS)
            return processor_seconds() - before < IDLE_SHARE * IDLE_SECONDS

        wait_until(is_idle, f"{self.url} to go idle")


@contextlib.contextmanager
def serve_peer(command: Sequence[object], environment: dict[str, str], log: Path) -> Iterator[Peer]:
    port = free_ports(1)[0]
    with log.open("wb") as out:
        process = subprocess.Popen(
            [*ENDING_WITH_PARENT, *map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=out,
            cwd=log.parent,
            env=os.environ | environment,
            process_group=0,
        )
    try:
        peer = Peer(f"http://127.0.0.1:{port}", process.pid)
        wait_until(lambda: process.poll() is not None or peer.is_ready(), "the peer", START_SECONDS)
        if process.poll() is not None:
            raise SystemExit(f"the peer ended at its start:\n{log.read_text(errors='replace')[-4000:]}")
        yield peer
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
