"""What it costs to send weights over the wire, and not by a shared disk."""

import functools
import re
from pathlib import Path

import psutil

from bench.harness import Bench, seconds_of, show
from lockstep_client import Client
from support.files import read_tensors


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
        load = functools.partial(loader.load_weights, bench.model)
        push = functools.partial(sender.push_weights, tensors)
        if load().fingerprint != push().fingerprint:
            raise SystemExit("the uploaded weights have another fingerprint")
        loaded, pushed = bench.interleave(lambda: seconds_of(load), lambda: seconds_of(push))
        show("LoadWeights", loaded, "s", 2)
        show("UploadWeights", pushed, "s", 2)
        show("uploading, of loading", pushed / loaded, "times", 2)
        show("weights", size / 1e6, "MB", 0)
        for name, server in [("loading", loading), ("uploading", receiving)]:
            show(f"router's peak, {name}", peak_bytes(server.router) / 1e6, "MB", 0)
            show(f"workers' peak, {name}", sum(map(peak_bytes, server.workers)) / 1e6, "MB", 0)
