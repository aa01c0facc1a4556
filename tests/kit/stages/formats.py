"""The speed of 8-bit and 4-bit weights. A ratio is their speed over that of bf16."""

from kit.host import Host
from kit.models import folder_of, need_context
from kit.results import Result
from kit.servers import serve
from kit.stages.serving import SIZES, Loads, cost_of, has_targets, measure_limits

TARGETS = {"int8": 1.6, "int4": 2.3}  # For one stream of Llama-3.1-8B's shape on an H100.


def one_stream(host: Host, limits: Result, quantize: str) -> dict[str, float]:
    size = SIZES[host.size]
    folder, context = folder_of(host, size.model), size.short_prompt + size.output
    need_context(folder, context)
    with serve(host, folder, context, quantize=quantize) as server:
        loads = Loads(host, size, server, limits, cost_of(folder, quantize))
        rate, limit = loads.one_stream_rate(), loads.decode_limit(1)
    return {"tokens_per_second": rate} | ({"share_of_limit": rate / limit} if limit else {})


def time_serving(host: Host) -> None:
    limits = measure_limits(host)
    plain = one_stream(host, limits, "none")
    host.results.add("one stream", "measured", **plain)
    for quantize, target in TARGETS.items():
        name = f"one stream, --quantize {quantize}"
        with host.results.guard(name):
            figures = one_stream(host, limits, quantize)
            figures["ratio"] = figures["tokens_per_second"] / plain["tokens_per_second"]
            if has_targets(host):
                figures["target_ratio"] = target
            host.results.add(name, "measured", **figures)


def run(host: Host) -> None:
    with host.results.guard("one stream"):
        time_serving(host)
    with host.results.guard("matmuls"):
        host.need_card()
        for record in host.records("bench_gpu", f"--size={host.size}", "--part=formats"):
            host.results.add(**record)
