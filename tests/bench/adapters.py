"""What LoRA adapters cost: while they are used, and when they are loaded."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import Bench, seconds_of, show, some_ids
from support.adapters import write_adapter
from support.api import pb, rpc
from support.client import TIMEOUT_SECONDS
from support.examples import endless_request
from support.server import Server

RANK, ADAPTERS, STREAMS = 16, 4, 16
OUTPUT_TOKENS, PROMPT_TOKENS = 64, 512
QUIET_SECONDS = 0.5


def write_adapters(bench: Bench) -> Path:
    """Folders named 0, 1 and so on, on all the layers' matrices."""
    folder = bench.log_dir / "adapters"
    for index in range(0 if folder.exists() else ADAPTERS):
        write_adapter(folder / str(index), bench.model, rank=RANK, seed=index)
    return folder


def load(server: Server, name: str, index: int) -> None:
    request = pb.LoadAdapterRequest(name=name, folder=str(index))
    rpc.AdminServiceStub(server.channel).LoadAdapter(request, timeout=TIMEOUT_SECONDS)


def request_for(name: str, prompt_tokens: int, tokens: int, seed: int = 1) -> Any:
    return endless_request(some_ids(prompt_tokens), tokens, model=name, seed=seed, logprobs=None)


def batch_rate(server: Server, names: list[str], streams: int) -> float:
    """Tokens a second while all streams decode. They take the names in turn."""

    def arrivals(call: Any) -> list[float]:
        return [time.perf_counter() for message in call for _ in message.tokens]

    requests = [request_for(names[index % len(names)], 4, OUTPUT_TOKENS, index) for index in range(streams)]
    with ThreadPoolExecutor(streams) as readers:
        times = np.array(list(readers.map(arrivals, [server.start(request) for request in requests])))
    first, last = times[:, 0].max(), times[:, -1].min()
    return float(((times > first) & (times <= last)).sum() / (last - first))


def prompt_rate(server: Server, name: str) -> float:
    return PROMPT_TOKENS / seconds_of(lambda: server.run(request_for(name, PROMPT_TOKENS, 1)))


def compare(bench: Bench, title: str, measure: Any) -> None:
    """`measure` takes the names of the models to ask."""
    names = [f"adapter {index}" for index in range(ADAPTERS)]
    measure(names)
    base, adapted = bench.interleave(lambda: measure([""]), lambda: measure(names))
    print(f" {title}")
    show("base", base, "tokens/s")
    show("with adapters", adapted, "tokens/s")
    show("share of the base's rate", 100 * adapted / base, "%")


def adapter_rate(bench: Bench) -> None:
    """16 streams over 4 adapters of rank 16, one stream and a prompt, each beside the base."""
    with bench.serve(weights_dir=write_adapters(bench)) as server:
        for index in range(ADAPTERS):
            load(server, f"adapter {index}", index)
        compare(bench, "16 streams; the target is 85%", lambda names: batch_rate(server, names, STREAMS))
        compare(bench, "One stream", lambda names: batch_rate(server, names, 1))
        compare(bench, "A prompt of 512 tokens", lambda names: prompt_rate(server, names[0]))


def load_beside_a_stream(server: Server, index: int) -> tuple[float, float, float, float]:
    """The load's time; the stream's median and longest gap before it; and its longest gap meanwhile."""
    call, done = server.start(request_for("", 4, 2000)), threading.Event()
    next(call)

    def read() -> list[float]:
        arrivals = []
        for _ in call:
            is_last = done.is_set()
            arrivals.append(time.perf_counter())
            if is_last:
                call.cancel()
                return arrivals
        raise SystemExit("the stream ended before the adapter was loaded; use a larger model")

    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(read)
        try:
            time.sleep(QUIET_SECONDS)
            sent = time.perf_counter()
            seconds = seconds_of(lambda: load(server, "policy", index))
        finally:
            done.set()
        arrivals = np.array(reading.result())
    gaps, before = np.diff(arrivals), arrivals[1:] < sent
    return seconds, float(np.median(gaps[before])), gaps[before].max(), gaps[~before].max()


def adapter_load(bench: Bench) -> None:
    """Loading an adapter of rank 16 under a name in use, as a trainer does, alone and beside a stream."""
    turns = itertools.cycle(range(ADAPTERS))
    with bench.serve(weights_dir=write_adapters(bench)) as server:
        show("the first", 1000 * seconds_of(lambda: load(server, "policy", next(turns))), "ms")
        (idle,) = bench.interleave(lambda: seconds_of(lambda: load(server, "policy", next(turns))))
        rounds = [load_beside_a_stream(server, next(turns)) for _ in range(bench.rounds)]
    busy, usual, longest_before, longest = 1000 * np.transpose(rounds)
    show("on an idle server", 1000 * idle, "ms")
    show("target", 100, "ms")
    show("beside a stream", busy, "ms")
    show("its usual gap", usual, "ms")
    show("its longest gap before", longest_before, "ms")
    show("its longest gap meanwhile", longest, "ms")
