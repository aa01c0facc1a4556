"""vLLM's server for CPUs, with the settings that suit it best."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from bench.harness import Bench
from bench.peer.server import Peer, serve_peer

FLAGS = ["--max-model-len", "4608", "--dtype", "bfloat16", "--no-enable-prefix-caching"]
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}
# It asks for both, to be at its fastest.
PRELOADED = ["libtcmalloc_minimal.so.4", "libiomp5.so"]


def library(folder: Path, name: str) -> Path:
    places = [folder / "lib" / name, *Path("/usr/lib").glob(f"*/{name}")]
    found = next((path for path in places if path.is_file()), None)
    if not found:
        raise SystemExit(f"--vllm: it needs {name}, in {folder / 'lib'} or installed on the system")
    return found


def serve(bench: Bench) -> AbstractContextManager[Peer]:
    assert bench.peer
    assert bench.peer.vllm
    folder = bench.peer.vllm
    cores = sorted(os.sched_getaffinity(0))[: bench.thread_count]
    environment = ENVIRONMENT | {
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "LD_PRELOAD": ":".join(str(library(folder, name)) for name in PRELOADED),
        "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": "",
    }
    command = [folder / "bin/vllm", "serve", bench.model.resolve(), *FLAGS]
    return serve_peer(command, environment, bench.log_dir / "vllm.log")
