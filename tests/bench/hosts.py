"""What the all-gathers cost on one host, and between two."""

import contextlib
import functools
import tempfile
from pathlib import Path

from bench.harness import Bench, decode_rate, seconds_of, show, some_ids
from support.files import read_json
from support.hosts import Hosts, NoNamespacesError
from support.server import Server

RANKS = 2
DECODE_TOKENS = 32
PREFILL_TOKENS = 128


def decode_seconds(server: Server) -> float:
    return 1 / decode_rate(server, some_ids(1), DECODE_TOKENS)


def prefill_seconds(server: Server) -> float:
    return seconds_of(lambda: server.generate(some_ids(PREFILL_TOKENS), 1))


def gathers(bench: Bench) -> None:
    """Two ranks in two network namespaces, beside two on one host, and one with the threads of both."""
    threads = max(1, bench.thread_count // RANKS)
    flags = {"draft": "none", "no_prefix_cache": True, "max_context": 1024, "kv_cache_tokens": 1024}
    flags |= bench.flags | {"threads": threads}
    # As in a model like Llama: four in a layer, the embedding's and the logits'.
    count = 4 * read_json(bench.model / "config.json")["num_hidden_layers"] + 2
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(dir=bench.log_dir))
        try:
            hosts = stack.enter_context(Hosts(bench.bin_dir, folder, bench.model, RANKS, apart=True, **flags))
        except NoNamespacesError as failure:
            print(f"  skipped: {failure}")
            return
        assert hosts.network
        hosts.start(1, model=bench.model)
        apart = hosts.lead(model=bench.model)
        together = stack.enter_context(bench.serve(tensor_parallel=RANKS, **flags))
        alone = stack.enter_context(bench.serve(**(flags | {"threads": RANKS * threads})))
        servers = alone, together, apart
        replies = [server.generate(some_ids(8), 8, seed=1, logprobs={"top": 3}) for server in servers]
        if any(reply != replies[0] for reply in replies):
            raise SystemExit("the servers differ in their bits")

        for name, measure, steps in (
            ("decode", decode_seconds, DECODE_TOKENS),
            ("prefill", prefill_seconds, 1),
        ):
            before = hosts.network.sent_bytes(1)
            one, near, far = bench.interleave(*(functools.partial(measure, server) for server in servers))
            sent_bytes = (hosts.network.sent_bytes(1) - before) / (bench.rounds * steps)
            for label, seconds in ("one rank", one), ("two on a host", near), ("two hosts", far):
                show(f"{name} step, {label}", 1e3 * seconds, "ms")
            show(f"each of {count} gathers, on a host", 1e6 * (near - one) / count, "us more", 0)
            show(f"each of {count} gathers, two hosts", 1e6 * (far - one) / count, "us more", 0)
            show("sent by host 1 in a step", sent_bytes / 1e6, "MB", 2)
