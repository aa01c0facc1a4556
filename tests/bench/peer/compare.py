"""Gives Lockstep and the peer each load in turn."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from bench import prompts
from bench.harness import Bench, show
from bench.model_cost import ModelCost
from bench.peer.chart import draw_chart
from bench.peer.loads import LOADS, Load
from bench.peer.server import Peer, serve_peer
from bench.peer.weights import write_gguf
from support.files import write_json
from support.server import Server

CHECKED_TOKENS = 16
SPARE_SLOT_TOKENS = 256  # For a chat's prompt, and for the check.


def chat_text(server: Server, question: str) -> str:
    return server.detokenize(server.tokenize({"chat": {"messages": [{"role": "user", "content": question}]}}))


def check_same_model(server: Server, peer: Peer) -> None:
    """Copying leaves so little doubt that rounding changes no token, but it needs every weight in place."""
    prompt = chat_text(server, prompts.COPYING)
    ours = server.generate(prompt, CHECKED_TOKENS, sampling={"temperature": 0}).only.text
    if ours != (theirs := peer.greedy_text(prompt, CHECKED_TOKENS)):
        raise SystemExit(f"the peer does not run the same model: it says {theirs!r}, and Lockstep {ours!r}")


def prompt_flags(bench: Bench, server: Server, load: Load) -> list[dict[str, Path]]:
    """One for each run of `lockstep bench` in a round. Chats share a beginning, so each has its own run."""
    if not load.chats:
        return [{}]
    paths = [bench.log_dir / f"chat-{number}.jsonl" for number in range(len(prompts.CHAT))]
    for path, question in zip(paths, prompts.CHAT, strict=True):
        path.write_text(json.dumps({"text": chat_text(server, question)}) + "\n")
    return [{"file": path} for path in paths]


def rates(bench: Bench, load: Load, runs: list[dict[str, Path]], **address: str) -> Iterator[float]:
    """One for each round, whose number is its seed."""

    def rate(**flags: Any) -> float:
        figures = bench.put_load(**address, **load.flags, **flags)
        # Random prompts can begin with the same id.
        cache_helped = figures["cached_prompt_tokens"] > figures["requests"]
        if cache_helped or figures["output_tokens"] != figures["requests"] * load.flags["output_tokens"]:
            raise SystemExit(f"{address} did not do the work that was asked for: {figures}")
        return load.rate(figures)

    return (statistics.harmonic_mean([rate(seed=seed, **run) for run in runs]) for seed in count(1))


def measure(bench: Bench, program: Path, load: Load, threads: int) -> dict[str, list[float]]:
    weights = bench.log_dir / f"{load.peer_numbers}.gguf"
    if not weights.exists():
        write_gguf(bench.model, load.peer_numbers, weights)
    slots = int(load.flags.get("streams", 1))
    tokens = int(load.flags.get("prompt_tokens", 0) + load.flags["output_tokens"]) + SPARE_SLOT_TOKENS
    with (
        bench.serve(**load.serve_flags) as server,
        serve_peer(program, weights, threads=threads, slots=slots, slot_tokens=tokens) as peer,
    ):
        if slots == 1:  # Or the check's prompt would stay in a slot, and lengthen the others' attention.
            check_same_model(server, peer)
        runs = prompt_flags(bench, server, load)
        sides = {
            "lockstep": rates(bench, load, runs, server=server.grpc_address),
            "peer": rates(bench, load, runs, url=peer.url),
        }
        if limit := load.limit:
            sides["limit"] = (limit(ModelCost(bench.model), bench.machine_limits()) for _ in count())
        samples = bench.interleave(*(side.__next__ for side in sides.values()))
    ours, theirs, *limits = samples
    show("Lockstep", ours, "tokens/s")
    show(f"the peer, with {load.peer_numbers}", theirs, "tokens/s")
    for most in limits:
        show("the machine's limit", most, "tokens/s")
        show("Lockstep's share of it", 100 * ours / most, "%")
    target = f"; the target is {load.target}" if load.target else ""
    show(f"over the peer{target}", ours / theirs, "times", 2)
    return {name: each.round(2).tolist() for name, each in zip(sides, samples, strict=True)}


def compare(bench: Bench) -> None:
    """Lockstep beside the server given with --peer, under the same loads."""
    assert bench.peer
    threads = bench.machine_limits().threads
    loads = []
    chosen = [LOADS[name] for name in bench.peer.loads]
    if ModelCost(bench.model).has_experts:
        chosen = [replace(load, target=None) for load in chosen]
    for load in chosen:
        print(f" {load.title}", flush=True)
        measured = measure(bench, bench.peer.program, load, threads)
        loads.append({"title": load.title, "target": load.target, "tokens_per_second": measured})
        if stem := bench.peer.save:
            results = {"setting": bench.setting, "threads": threads, "loads": loads}
            write_json(stem.with_suffix(".json"), results)
            stem.with_suffix(".svg").write_text(draw_chart(results))
