"""Whether the router could keep a GPU busy. The worker is tests/bench/idle_worker; all else is real."""

import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.harness import Bench, show
from support.files import read_json
from support.server import Server, serve_arguments
from support.tiny_model import TinyModel

SEQUENCES = 256
STEPS = 250
CONTEXTS = (64, 8192)
# About what an H100 should need for 8 billion 16-bit weights: 5 ms to read them, 15 ms with 256 rows.
DEVICE = {"IDLE_STEP_MICROSECONDS": "5000", "IDLE_ROW_MICROSECONDS": "40"}
# Outputs that repeat their prompts with an edit every ten tokens, so that drafts pay.
COPYING_DEVICE = DEVICE | {"IDLE_COPIED_PERCENT": "90"}
DRAFTERS: dict[str, dict[str, Any]] = {
    "the router's drafts of 3 tokens": {"draft": "ngram", "draft_tokens": 3},
    "the worker's drafts": {"draft": "self"},
}


def write_model(bench: Bench, vocabulary: int | None = None) -> Path:
    """The real tokenizer, with weights that load at once."""
    vocabulary = vocabulary or read_json(bench.model / "config.json")["vocab_size"]
    shape = TinyModel(layers=1, kv_heads=1, vocabulary=vocabulary, context=2 * max(CONTEXTS))
    folder = shape.write(bench.log_dir / "idle-model")
    for path in bench.model.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    return folder


def serve_idle(bench: Bench, model: Path, device: dict[str, str], **flags: Any) -> Server:
    room = SEQUENCES * 3 * max(CONTEXTS) // 2
    arguments = serve_arguments(model, max_batch_tokens=2048, kv_cache_tokens=room, **flags)
    return Server(bench.bin_dir.parent / "tests/idling", bench.log_dir, arguments, os.environ | device)


class Run(NamedTuple):
    """Of the steps with all sequences."""

    median_microseconds: float
    p99_microseconds: float
    drafted_per_step: float
    accepted_per_step: float
    tokens_per_second: float


def run_streams(bench: Bench, server: Server, context: int, with_drafts: bool = False) -> Run:
    """`with_drafts` leaves out the steps that have none."""
    load = {"server": server.grpc_address, "streams": SEQUENCES, "requests": SEQUENCES, "seed": 1}
    load |= {"prompt_tokens": context, "top_logprobs": 5}
    bench.put_load(output_tokens=1, **load)  # Fills the prefix cache, so that all streams begin together.
    earlier = len(server.log)
    figures = bench.put_load(output_tokens=2 * STEPS if with_drafts else STEPS, **load)
    lines = re.findall(rf"^gap (\d+) {SEQUENCES} (\d+) (\d+)$", server.log[earlier:], re.MULTILINE)
    steps = [line for line in lines if int(line[1]) > 0 or not with_drafts]
    nanoseconds, drafted, accepted = np.array(steps or [[np.nan] * 3], float).T
    median, p99 = np.quantile(nanoseconds / 1000, [0.5, 0.99])
    return Run(median, p99, drafted.mean(), accepted.mean(), figures["output_tokens_per_second"])


def show_gaps(
    bench: Bench, server: Server, contexts: tuple[int, ...], note: str = "", with_drafts: bool = False
) -> None:
    rounds = [
        [run_streams(bench, server, each, with_drafts) for each in contexts] for _ in range(bench.rounds)
    ]
    for context, samples in zip(contexts, np.transpose(rounds, (1, 2, 0)), strict=True):
        median, p99, drafted, accepted, rate = samples
        print(f" Prompts of {context:,} tokens{note}")
        show("median gap", median, "us", 0)
        show("p99 gap", p99, "us", 0)
        if with_drafts:
            show("drafted in a step", drafted, "tokens", 0)
            show("accepted in a step", accepted, "tokens", 0)
        show("at the client", rate, "tokens/s", 0)


def gap(bench: Bench) -> None:
    """From a result to the next plan, at a worker without arithmetic: 256 streams with top-5 logprobs."""
    model = write_model(bench)
    with serve_idle(bench, model, DEVICE) as server:
        show_gaps(bench, server, CONTEXTS)
    with serve_idle(bench, model, DEVICE, plan_ahead="never") as server:
        show_gaps(bench, server, CONTEXTS[:1], ", one plan at a time, as with drafts")
    for name, flags in DRAFTERS.items():
        with serve_idle(bench, model, COPYING_DEVICE, **flags) as server:
            show_gaps(bench, server, CONTEXTS[:1], f", {name}", with_drafts=True)
    with serve_idle(bench, model, dict.fromkeys(DEVICE, "0")) as server:
        runs = [run_streams(bench, server, min(CONTEXTS)) for _ in range(bench.rounds)]
    print(" Steps that take no time")
    show("at the client", np.array([run.tokens_per_second for run in runs]), "tokens/s", 0)
