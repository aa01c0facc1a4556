"""Speed through gRPC, and its share of what the device's measured bandwidth or arithmetic would allow."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from bench.harness import some_ids
from bench.model_cost import ModelCost
from kit.host import Host
from kit.models import SeededModel, folder_of, need_context
from kit.results import Result, require
from kit.servers import judge, seeded_request, serve, verify_rows
from support.files import read_json
from support.server import Server


class Size(NamedTuple):
    model: SeededModel
    short_prompt: int
    output: int
    streams: int
    prompt: int
    long_prompt: int
    short_streams: int


LLAMA_8B = SeededModel("llama3", 32, 4096, 32, 8, 128, 14336, vocabulary=128_256, context=131_072)
SIZES = {
    "full": Size(LLAMA_8B, 128, 256, streams=64, prompt=8192, long_prompt=32_768, short_streams=128),
    "tiny": Size(SeededModel("llama3", 1, 64, 2, 1, 64, context=16_384), 8, 8, 4, 64, 160, 4),
}
TARGETS = {"one stream": 170, "many streams": 5500, "prompt": 33_000}  # Tokens a second, for that on an H100.
LONG_OUTPUT = 8192  # It must outlast the short ones.


def has_targets(host: Host) -> bool:
    return (host.device, host.size, host.model) == ("cuda", "full", None)


def cost_of(folder: Path, quantize: str | None = None) -> ModelCost | None:
    config = read_json(folder / "config.json")
    return (
        None
        if config["model_type"] == "gpt2" or "quantization_config" in config
        else ModelCost(folder, quantize)
    )


@dataclass(frozen=True)
class Loads:
    host: Host
    size: Size
    server: Server
    limits: Result
    cost: ModelCost | None

    def put(self, streams: int, rounds: int, prompt: int, output: int) -> Result:
        flags = {"server": self.server.grpc_address, "streams": streams, "requests": streams * rounds}
        flags |= {"prompt-tokens": prompt, "output-tokens": output, "seed": 1}
        spelled = [f"--{name}={value}" for name, value in flags.items()]
        (figures,) = self.host.records("lockstep", "bench", "--json", *spelled)
        return figures

    def report(self, name: str, rate: float, limit: float | None, **figures: Any) -> None:
        figures = {"tokens_per_second": rate, **figures} | ({"share_of_limit": rate / limit} if limit else {})
        if has_targets(self.host):
            figures["target"] = TARGETS[name]
        self.host.results.add(name, **figures)

    def decode_limit(self, streams: int) -> float | None:
        """Each step reads the weights once, and each sequence's keys and values."""
        if not self.cost:
            return None
        keys = streams * (self.size.short_prompt + self.size.output // 2)
        step_bytes = self.cost.decode_bytes + self.cost.kv_bytes(
            keys, "BF16" if self.host.device == "cuda" else "F32"
        )
        return float(streams * self.limits["read_bytes_per_second"] / step_bytes)

    def one_stream_rate(self) -> float:
        figures = self.put(1, 3, self.size.short_prompt, self.size.output)
        return float(1e3 / figures["time_per_output_token_ms"]["median"])

    def one_stream(self) -> None:
        self.report("one stream", self.one_stream_rate(), self.decode_limit(1))

    def many_streams(self) -> None:
        """The rate includes the time of the prompts."""
        streams = self.size.streams
        figures = self.put(streams, 2, self.size.short_prompt, self.size.output)
        step_ms = figures["time_between_tokens_ms"]["median"]
        rate = figures["output_tokens_per_second"]
        self.report("many streams", rate, self.decode_limit(streams), streams=streams, step_ms=step_ms)

    def prompt(self) -> None:
        tokens = self.size.prompt
        rate = tokens * 1e3 / self.put(1, 3, tokens, 1)["time_to_first_token_ms"]["median"]
        flops_per_second = self.limits["flops_per_second"]
        limit = tokens * flops_per_second / self.cost.prefill_flops(tokens) if self.cost else None
        self.report("prompt", rate, limit, tokens=tokens)

    def long_among_short(self) -> None:
        """Both kinds of step have as many rows, since one more can mean a larger graph."""

        def step_ms(streams: int) -> float:
            figures = self.put(streams, 1, self.size.short_prompt, self.size.output)
            return float(figures["time_between_tokens_ms"]["median"])

        long, short = self.size.long_prompt, self.size.short_streams
        figures = {"long": long, "short": short, "step_ms_all_short": step_ms(short + 1)}
        with decoding(self.server, long):
            figures["step_ms_with_long"] = step_ms(short)
        self.host.results.add("one long sequence among short ones", "measured", **figures)


@contextlib.contextmanager
def decoding(server: Server, prompt_tokens: int) -> Iterator[None]:
    """Keeps a sequence of that length in every step."""

    def read() -> None:
        with contextlib.suppress(grpc.RpcError):
            for _ in stream:
                pass

    stream = server.start(seeded_request(some_ids(prompt_tokens), LONG_OUTPUT, logprobs=None))
    next(message for message in stream if message.tokens)
    reader = threading.Thread(target=read)
    reader.start()
    try:
        yield
        require(reader.is_alive(), "the long sequence ended before the short ones")
    finally:
        stream.cancel()
        reader.join()


def measure_limits(host: Host) -> Result:
    on_card = ["bench_gpu", f"--size={host.size}", "--part=limits"]
    (limits,) = host.records(*(on_card if host.device == "cuda" else ["lockstep-limits"]))
    limits = {name: limits[name] for name in ("read_bytes_per_second", "flops_per_second")}
    note = {"note": "the arithmetic is that of mma.sync, not wgmma"} if host.device == "cuda" else {}
    host.results.add("limits", "measured", **limits, **note)
    return limits


def run(host: Host) -> None:
    size = SIZES[host.size]
    folder, limits = folder_of(host, size.model), measure_limits(host)
    short, context = size.short_prompt + size.output, size.long_prompt + LONG_OUTPUT
    with serve(host, folder, context, kv_cache_tokens=context + 2 * size.short_streams * short) as server:
        loads = Loads(host, size, server, limits, cost_of(folder))
        for name, measure, tokens in [
            ("one stream", loads.one_stream, short),
            ("many streams", loads.many_streams, short),
            ("prompt", loads.prompt, size.prompt + 1),
            ("one long sequence among short ones", loads.long_among_short, context),
        ]:
            with host.results.guard(name):
                need_context(folder, tokens)
                measure()
        with host.results.check("lockstep verify") as figures:
            figures |= judge(verify_rows(host, server, size.streams, 8))
