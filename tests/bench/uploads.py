"""What it costs to send weights over the wire, and not by a shared disk."""

import functools
import re
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from bench.harness import Bench, seconds_of, show
from lockstep_client import Client, Loaded
from support.files import read_tensors

# A virtual machine may soon give freed pages back to its host, and they then cost more to touch. So a call
# that follows another at once and one that follows a training step are measured apart.
REST_SECONDS = 4


def seconds_after(before: Callable[[], object], action: Callable[[], object]) -> float:
    before()
    return seconds_of(action)


def peak_bytes(process: psutil.Process) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])


def upload(bench: Bench) -> None:
    """The whole model pushed by the Python client, beside LoadWeights of its folder from the page cache."""
    tensors = read_tensors(bench.model)
    size = sum(tensor.nbytes for tensor in tensors.values())
    with (
        bench.serve(weights_dir=bench.model) as loading,
        bench.serve(spool_dir=bench.log_dir / "spool") as receiving,
        Client(loading.grpc_address) as loader,
        Client(receiving.grpc_address) as sender,
    ):
        load: Callable[[], Loaded] = functools.partial(loader.load_weights, bench.model)
        push: Callable[[], Loaded] = functools.partial(sender.push_weights, tensors)
        if load().fingerprint != push().fingerprint:
            raise SystemExit("the uploaded weights have another fingerprint")
        rest: Callable[[], object] = functools.partial(time.sleep, REST_SECONDS)
        for when, before in [("after a rest", (rest, rest)), ("repeated at once", (load, push))]:
            loaded, pushed = bench.interleave(
                functools.partial(seconds_after, before[0], load),
                functools.partial(seconds_after, before[1], push),
            )
            show(f"LoadWeights, {when}", loaded, "s", 2)
            show(f"UploadWeights, {when}", pushed, "s", 2)
            show("uploading, of loading", pushed / loaded, "times", 2)
        show("weights", size / 1e6, "MB", 0)
        for name, server in [("loading", loading), ("uploading", receiving)]:
            show(f"router's peak, {name}", peak_bytes(server.router) / 1e6, "MB", 0)
            show(f"workers' peak, {name}", sum(map(peak_bytes, server.workers)) / 1e6, "MB", 0)
