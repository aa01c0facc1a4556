"""What it takes to have a server at all."""

import time

from bench.harness import Bench, seconds_of, show, some_ids
from support import published
from support.server import Server, serve_arguments

STREAMS = 4
PROMPT_TOKENS = 512
OUTPUT_TOKENS = 32


def peak_bytes(bench: Bench, draft: str) -> int:
    with bench.serve(draft=draft) as server:
        fields = {"stopping": {"ignore_eos": True}, "logprobs": {"top": 20, "prompt_from": 1}}
        server.generate(some_ids(PROMPT_TOKENS), OUTPUT_TOKENS, n=STREAMS, **fields)
        return server.peak_resident_bytes()


def memory(bench: Bench) -> None:
    """The peak of all processes while four choices follow a prompt of 512 tokens; measured once."""
    peak = peak_bytes(bench, "none")
    cost = bench.cost()
    kv = cost.kv_bytes(
        PROMPT_TOKENS + STREAMS * OUTPUT_TOKENS, bench.flags.get("kv_cache_type", "f32").upper()
    )
    show("peak resident", peak / 1e6, "MB", 0)
    show("weights", cost.weight_bytes / 1e6, "MB", 0)
    show("KV cache in use", kv / 1e6, "MB", 0)
    show("all the rest", (peak - cost.weight_bytes - kv) / 1e6, "MB", 0)
    show(
        "--draft self adds, of the weights", 100 * (peak_bytes(bench, "self") - peak) / cost.weight_bytes, "%"
    )


def start(bench: Bench) -> None:
    """From the command to the banner, beside one plain read of the weights; both from the page cache."""

    def until_ready(draft: str | None) -> float:
        started = time.perf_counter()
        with bench.serve(draft=draft):
            return time.perf_counter() - started

    def read_weights() -> None:
        for path in bench.model.glob("*.safetensors"):
            path.read_bytes()

    read_weights()
    plain, default, read = bench.interleave(
        lambda: until_ready("none"), lambda: until_ready(None), lambda: seconds_of(read_weights)
    )
    show("ready with --draft none", plain, "s", 2)
    show("ready with the default drafter", default, "s", 2)
    show("added for each GB of weights", (default - plain) * 1e9 / bench.cost().weight_bytes, "s", 2)
    show("reading the weights into memory", read, "s", 2)


def ready(bench: Bench) -> None:
    """From `lockstep serve` to its banner, with the default model and flags but for free ports."""
    arguments = serve_arguments(published.SMOL_135M_INSTRUCT, device=None, threads=None)

    def until_ready() -> float:
        started = time.perf_counter()
        with Server(bench.bin_dir, bench.log_dir, arguments):
            return time.perf_counter() - started

    until_ready()  # Downloads it, and fills the page cache.
    (seconds,) = bench.interleave(until_ready)
    show("ready", seconds, "s", 2)
