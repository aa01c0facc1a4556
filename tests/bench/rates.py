"""Decode and prefill, beside what the machine could do at best."""

from typing import Any

from bench.harness import Bench, decode_rate, seconds_of, show, some_ids

DECODE_TOKENS = 64
PREFILL_TOKENS = 512
LONG_CONTEXT_TOKENS = 4096
DEFAULT_SHARE_PERCENT = 85


def show_target(bench: Bench) -> None:
    """It is for the default arithmetic."""
    if bench.cost().is_plain and not bench.flags.keys() & {"quantize", "activations"}:
        show("target", DEFAULT_SHARE_PERCENT, "%")


def show_decoding(bench: Bench, prompt: list[int], bytes_per_token: int, **flags: Any) -> None:
    with bench.serve(no_prefix_cache=False, **flags) as server:
        server.generate(prompt, 8)
        rate, limit = bench.interleave(
            lambda: decode_rate(server, prompt, DECODE_TOKENS),
            lambda: bench.machine_limits().read_bytes_per_second,
        )
    read = rate * bytes_per_token
    show("decode", rate, "tokens/s")
    show("read", read / 1e9, "GB/s")
    show("memory limit", limit / 1e9, "GB/s")
    show("share of the limit", 100 * read / limit, "%")


def decode(bench: Bench) -> None:
    """One stream without speculation, beside the rate at which memory can be read."""
    show_decoding(bench, some_ids(16), bench.cost().decode_bytes)
    show_target(bench)


def long_decode(bench: Bench) -> None:
    """The same after 4,096 tokens, with the 16-bit KV cache, whose bytes count too."""
    cost = bench.cost()
    kv_bytes = cost.kv_bytes(LONG_CONTEXT_TOKENS + DECODE_TOKENS // 2, "F16")
    show_decoding(bench, some_ids(LONG_CONTEXT_TOKENS), cost.decode_bytes + kv_bytes, kv_cache_type="f16")


def prefill(bench: Bench) -> None:
    """A prompt of 512 tokens, from request to first token, beside the fp32 FMA limit."""
    prompt = some_ids(PREFILL_TOKENS)
    with bench.serve() as server:
        server.generate(prompt, 1)
        seconds, limit = bench.interleave(
            lambda: seconds_of(lambda: server.generate(prompt, 1)),
            lambda: bench.machine_limits().flops_per_second,
        )
    flops = bench.cost().prefill_flops(PREFILL_TOKENS) / seconds
    show("prefill", PREFILL_TOKENS / seconds, "tokens/s")
    show("arithmetic", flops / 1e9, "GFLOP/s")
    show("FMA limit", limit / 1e9, "GFLOP/s")
    show("share of the limit", 100 * flops / limit, "%")
    show_target(bench)
