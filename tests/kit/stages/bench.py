"""Kernels alone, in the shapes of published models. A ratio is our speed over the other's."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

from bench.harness import seconds_of
from kit.host import Host
from kit.results import Skipped


class Size(NamedTuple):
    """As in tests/bench/gpu/main.c."""

    heads: int
    kv_heads: int
    uncached_bytes: int
    loads: list[str]  # SEQUENCESxROWSxKEYS, with one row or as many as keys.


DECODING = [
    "1x1x1024",
    "1x1x8192",
    "1x1x32768",
    "64x1x1024",
    "64x1x8192",
    "16x1x32768",
    "128x1x256+1x1x32768",
]
SIZES = {
    "full": Size(32, 8, 1 << 29, [*DECODING, "1x2048x2048", "1x8192x8192", "1x32768x32768"]),
    "tiny": Size(2, 1, 1 << 15, ["2x1x40+1x1x300", "1x40x40"]),
}
HEAD_SIZE = 128
MOST_CACHES = 32
TRIALS = 5


def need_torch(device: str) -> None:
    if not importlib.util.find_spec("torch"):
        raise Skipped("needs torch")
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise Skipped("needs a torch that can use the card")


def best_seconds(work: Callable[[], object], device: str) -> float:
    """On a card the work is replayed as a graph, as ours is."""
    import torch

    work()
    if device != "cuda":
        return min(seconds_of(work) for _ in range(TRIALS))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return min(seconds_of(lambda: (graph.replay(), torch.cuda.synchronize())) for _ in range(TRIALS))


def pytorch_attention_us(size: Size, load: str, device: str) -> float:
    """One call for each length. It goes round several caches, so that keys come from memory."""
    import torch

    def random(*shape: int) -> Any:
        return torch.randn(*shape, HEAD_SIZE, dtype=torch.bfloat16, device=device)

    groups = [tuple(map(int, group.split("x"))) for group in load.split("+")]
    cache_bytes = sum(count * keys for count, _, keys in groups) * size.kv_heads * HEAD_SIZE * 4
    caches = min(-(-size.uncached_bytes // cache_bytes), MOST_CACHES)
    queries = [random(count, size.heads, rows) for count, rows, _ in groups]
    calls = [
        (query, *random(2, count, size.kv_heads, keys), rows > 1)
        for _ in range(caches)
        for query, (count, rows, keys) in zip(queries, groups, strict=True)
    ]

    def attend() -> None:
        for *tensors, causal in calls:
            torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal, enable_gqa=True)

    return best_seconds(attend, device) / caches * 1e6


def time_attention(host: Host) -> None:
    size, ours = SIZES[host.size], {}
    with host.results.guard("our attention"):
        host.need_card()
        loads = [f"--load={load}" for load in size.loads]
        for record in host.records("bench_gpu", f"--size={host.size}", "--part=attention", *loads):
            ours[record["check"]] = record.get("us")
            host.results.add(**record)
    need_torch(host.device)
    for load in size.loads:
        name = f"attention {load}"
        with host.results.guard(f"{name} beside PyTorch's"):
            theirs = pytorch_attention_us(size, load, host.device)
            ratio = {"ratio": theirs / us} if (us := ours.get(name)) else {}
            host.results.add(f"{name} beside PyTorch's", "measured", pytorch_us=theirs, **ratio)


def run(host: Host) -> None:
    for part in ("matmuls", "adapters", "recurrent"):
        with host.results.guard(part):
            host.need_card()
            for record in host.records("bench_gpu", f"--size={host.size}", f"--part={part}"):
                host.results.add(**record)
    with host.results.guard("attention beside PyTorch's"):
        time_attention(host)
    for part in ("sampler", "model"):
        with host.results.guard(part):
            host.need_card()
            lines = host.lines("bench_gpu", f"--size={host.size}", f"--part={part}")
            host.results.add(part, note="\n".join(line for line in lines if not line.startswith("{")))
