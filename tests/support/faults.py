"""Sets off the faults of tests/faulty_worker, and watches what a server makes of them."""

import contextlib
import ctypes
import http
import itertools
import os
import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.client import Client
from support.examples import endless_request
from support.http_api import exchange
from support.observing import metrics
from support.server import Server, ServerProcess, wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING
POISON_SEED = 666

# The request's rows, 30 MiB on this model, fill every buffer: it cannot end before it is read.
WIDE_MODEL = TinyModel(vocabulary=32768)
LONG_REQUEST = endless_request(prompt_ids(20), 240, logprobs={"row": True})


class Faults:
    """The points are "start", "stage", "read", "adapter", "step", "switch", and with a constraint "draft"."""

    def __init__(self, bin_dir: Path, folder: Path) -> None:
        self._folder = folder
        self.flags = {"bin_dir": bin_dir.parent / "tests/faulty", "env": os.environ | {"FAULTS": str(folder)}}

    def crash_at(self, point: str, rank: int = 0, times: int = 1) -> None:
        (self._folder / f"{point}-{rank}.crash").write_bytes(bytes(times))

    def set_free_memory(self, size_bytes: int) -> None:
        with (self._folder / "free-memory").open("ab") as file:
            file.truncate(size_bytes)

    def stop_at(self, point: str, rank: int = 0) -> None:
        (self._folder / f"{point}-{rank}.waiting").unlink(missing_ok=True)
        (self._folder / f"{point}-{rank}.wait").touch()

    def wait_at(self, point: str, rank: int = 0) -> None:
        wait_until((self._folder / f"{point}-{rank}.waiting").exists, f"rank {rank} to reach {point}")

    def go_on(self, point: str, rank: int = 0) -> None:
        (self._folder / f"{point}-{rank}.waiting").unlink()


def freeze_thread(process: psutil.Process, name: str) -> None:
    """Stops the first thread with this name, as a debugger would, and leaves the others running."""
    seize, interrupt, all_threads = 0x4206, 0x4207, 0x40000000
    names = {
        int(task.name): (task / "comm").read_text() for task in Path(f"/proc/{process.pid}/task").iterdir()
    }
    thread = min((id_ != process.pid, id_) for id_, found in names.items() if found.startswith(name))[1]
    held: queue.Queue[bool] = queue.Queue()

    def hold() -> None:
        ptrace = ctypes.CDLL(None).ptrace
        stopped = all(ptrace(request, thread, None, None) == 0 for request in (seize, interrupt))
        held.put(stopped and os.WIFSTOPPED(os.waitpid(thread, all_threads)[1]))
        if stopped:
            os.waitpid(thread, all_threads)  # Until then, its parent could not learn of its end.

    threading.Thread(target=hold, daemon=True).start()
    if not held.get():
        pytest.skip("this system does not allow ptrace")


def begin(client: Client, request: Any = LONG_REQUEST) -> Iterator[Any]:
    """Starts a stream, and waits for its first message."""
    stream = client.start(request)
    return itertools.chain([next(stream)], stream)


@contextlib.contextmanager
def steps_held(server: Server) -> Iterator[None]:
    """No step ends within the block, so requests meet in the router however slowly they are sent."""
    worker = server.workers[0]
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def kill_workers(server: Server, supervisor: ServerProcess | None = None) -> None:
    """Returns once the router has noticed. From then until it is ready, it refuses new requests."""
    restarts = metrics(server.http_url)["worker_restarts_total"]
    (supervisor or server).workers[-1].kill()
    wait_until(lambda: metrics(server.http_url)["worker_restarts_total"] > restarts, "the loss to be noticed")


def wait_until_ready(server: Server) -> None:
    wait_until(lambda: exchange(server, "/health")[0] == http.HTTPStatus.OK, "the server to be ready")


def watch_health(client: Client) -> Iterator[int]:
    """The changes from now on, of a server that is serving."""
    stream = health_pb2_grpc.HealthStub(client.channel).Watch(health_pb2.HealthCheckRequest(), timeout=120)
    statuses = (response.status for response in stream)
    assert next(statuses) == SERVING
    return statuses
