"""The figures for a mixture of experts, of which a token reads and multiplies only its own."""

from dataclasses import replace

from bench import footprint, rates
from bench.harness import Bench
from support import published

TARGETS = {
    "One stream; the target is 75% of the limit": rates.decode,
    "A prompt of 512 tokens; the target is 65% of the limit": rates.prefill,
    "Memory; the target for all the rest is at most 200 MB": footprint.memory,
}


def experts(bench: Bench) -> None:
    """decode, prefill and memory on granite-3.1-1b-a400m-instruct, whatever --model says."""
    granite = replace(bench, model=published.folder(published.GRANITE_MOE))
    for title, part in TARGETS.items():
        print(f" {title}", flush=True)
        part(granite)
