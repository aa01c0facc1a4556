"""Runs the real `lockstep serve` on free ports."""

import contextlib
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import psutil

from support.client import Client

START_SECONDS = 300  # Enough to download a model.
STOP_SECONDS = 20

DEFAULT_FLAGS = {"grpc_listen": "127.0.0.1:0", "http_listen": "127.0.0.1:0", "device": "cpu", "threads": 1}

# Replaces itself with the server, which then ends even if the test run is killed.
ENDING_WITH_PARENT = ["setpriv", "--pdeathsig", "TERM"]


class StartError(Exception):
    """The server ended before it was ready."""

    def __init__(self, status: int, log: str) -> None:
        super().__init__(f"lockstep serve exited with status {status}:\n{log}")
        self.status = status
        self.log = log


def has_ended(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def wait_until(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.005)


def serve_arguments(model: str | Path, **flags: Any) -> tuple[str, ...]:
    """Spells max_context=64 as --max-context 64. True gives a switch; None and False drop a flag."""
    arguments = ["serve", "--model", str(model)]
    for name, value in sorted((DEFAULT_FLAGS | flags).items()):
        if value is None or value is False:
            continue
        arguments.append("--" + name.replace("_", "-"))
        if value is not True:
            arguments.append(str(value))
    return tuple(arguments)


class ServerProcess:
    """A `lockstep serve` in its own process group, ready or not. It ends with the thread that made it."""

    def __init__(
        self, bin_dir: Path, log_dir: Path, arguments: tuple[str, ...], env: Mapping[str, str] | None = None
    ) -> None:
        self.command = [str(bin_dir / "lockstep"), *arguments]
        self._folder = Path(tempfile.mkdtemp(prefix="server-", dir=log_dir))
        self._descendants: set[psutil.Process] = set()
        with (self._folder / "stdout").open("wb") as out, (self._folder / "stderr").open("wb") as err:
            self.process = subprocess.Popen(
                [*ENDING_WITH_PARENT, *self.command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=env,
                process_group=0,
            )

    @property
    def output(self) -> str:
        return (self._folder / "stdout").read_text(errors="replace")

    @property
    def log(self) -> str:
        return (self._folder / "stderr").read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def children(self, program: str = "") -> list[psutil.Process]:
        """The live children whose program's name ends with `program`, oldest first."""
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children() if self.running else []:
                self._descendants.add(child)
                with contextlib.suppress(psutil.NoSuchProcess):
                    if child.status() != psutil.STATUS_ZOMBIE and child.name().endswith(program):
                        found.append(child)
        return sorted(found, key=lambda child: child.pid)

    @property
    def router(self) -> psutil.Process:
        (router,) = self.children("lockstep-router")
        return router

    @property
    def workers(self) -> list[psutil.Process]:
        return self.children("lockstep-worker")

    @property
    def is_sanitized(self) -> bool:
        """Whether the router runs under a sanitizer, whose own memory hides the router's."""
        return bool(re.search(r"/lib[at]san\.so", Path(f"/proc/{self.router.pid}/maps").read_text()))

    def resident_bytes(self) -> int:
        return sum(each.memory_info().rss for each in [psutil.Process(self.process.pid), *self.children()])

    def peak_resident_bytes(self) -> int:
        """The sum of each process's own peak, which is at least the peak of their sum."""
        pids = [self.process.pid, *(child.pid for child in self.children())]
        statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return sum(int(kib) for kib in re.findall(r"VmHWM:\s*(\d+)", statuses)) * 1024

    def wait_for_banner(self) -> dict[str, str]:
        """Returns the banner's lines by their first word. Raises StartError if the server ends first."""
        wait_until(lambda: "\nTry: " in self.output or not self.running, "the banner", START_SECONDS)
        if not self.running:
            raise StartError(self.process.returncode, self.log)
        return dict(re.findall(r"^  (\w+) +(.*)$", self.output, re.MULTILINE))

    def stop(self) -> int:
        """Asks the server to end, kills whatever is left of it, and returns its exit status."""
        self.children()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS)
        self.process.kill()
        for descendant in self._descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        return self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Server(ServerProcess, Client):
    """A server that is ready, and a client of it."""

    def __init__(
        self, bin_dir: Path, log_dir: Path, arguments: tuple[str, ...], env: Mapping[str, str] | None = None
    ) -> None:
        ServerProcess.__init__(self, bin_dir, log_dir, arguments, env)
        try:
            self.banner = self.wait_for_banner()
        except BaseException:
            ServerProcess.stop(self)
            raise
        self.grpc_address = self.banner["gRPC"]
        self.http_url = self.banner.get("HTTP", "")
        self.children()  # Remembers them, so that stop() finds them even if they lose their parent.
        Client.__init__(self, self.grpc_address)

    def stop(self) -> int:
        self.close()  # Cancels open streams, which the server would otherwise wait for.
        return super().stop()


def wait_until_idle(server: ServerProcess) -> None:
    """Waits until the workers use no CPU time, which shows that no request is running."""

    def worker_seconds() -> float:
        return sum(sum(worker.cpu_times()[:2]) for worker in server.workers)

    def is_idle() -> bool:
        before = worker_seconds()
        time.sleep(0.2)
        return worker_seconds() == before

    wait_until(is_idle, "the workers to go idle", seconds=15)
