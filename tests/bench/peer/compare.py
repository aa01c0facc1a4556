"""Gives each load to Lockstep and its peers in turn, while the others are idle."""

import contextlib
import json
import statistics
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from bench import prompts
from bench.harness import Bench, show
from bench.peer import ik, vllm
from bench.peer.loads import LOADS, Load
from bench.peer.modes import MODES, VLLM, VLLM_16_BIT, Mode, numbers_of
from bench.peer.results import Results
from bench.peer.server import Peer
from bench.peer.tables import over_fastest_peer, spell_tables
from support.server import Server

CHECKED_TOKENS = 16
SPARE_SLOT_TOKENS = 256  # For a chat's prompt, and for the check.


def chat_text(server: Server, question: str) -> str:
    return server.detokenize(server.tokenize({"chat": {"messages": [{"role": "user", "content": question}]}}))


def check_same_model(servers: dict[str, Peer]) -> None:
    """Copying leaves so little doubt that rounding changes no token, but it needs every weight in place."""
    texts = {name: server.greedy_text(prompts.COPYING, CHECKED_TOKENS) for name, server in servers.items()}
    if len(set(texts.values())) > 1:
        raise SystemExit(f"the servers do not run the same model; they say {texts}")


def prompt_flags(bench: Bench, server: Server, load: Load) -> list[dict[str, Path]]:
    """One for each run of `lockstep bench` in a round. Chats share a beginning, so each has its own run."""
    if not load.chats:
        return [{}]
    paths = [bench.log_dir / f"chat-{number}.jsonl" for number in range(len(prompts.CHAT))]
    for path, question in zip(paths, prompts.CHAT, strict=True):
        path.write_text(json.dumps({"text": chat_text(server, question)}) + "\n")
    return [{"file": path} for path in paths]


def rates(bench: Bench, load: Load, runs: list[dict[str, Path]], server: Peer) -> Iterator[float]:
    """One for each round, whose number is its seed."""

    def rate(**flags: Any) -> float:
        figures = bench.put_load(url=server.url, **load.flags, **flags)
        server.wait_until_idle()
        # Random prompts can begin with the same id.
        cache_helped = figures["cached_prompt_tokens"] > figures["requests"]
        asked = {name: figures["requests"] * size for name, size in load.flags.items() if "_tokens" in name}
        if cache_helped or not asked.items() <= figures.items():
            raise SystemExit(f"{server.url} did not do the work that was asked for: {figures}")
        return load.rate(figures)

    return (statistics.harmonic_mean([rate(seed=seed, **run) for run in runs]) for seed in count())


def take_turns(bench: Bench, load: Load, ours: Server, servers: dict[str, Peer]) -> dict[str, list[float]]:
    """After a whole round that does not count: vLLM compiles each shape when it first meets it."""
    if load.streams == 1:  # Or the check's prompt would stay in a slot, and lengthen the others' attention.
        check_same_model(servers)
    runs = prompt_flags(bench, ours, load)
    sides = [rates(bench, load, runs, server) for server in servers.values()]
    for side in sides:
        next(side)
    samples = bench.interleave(*(side.__next__ for side in sides))
    return {name: each.round(2).tolist() for name, each in zip(servers, samples, strict=True)}


def measure(bench: Bench, modes: list[Mode], load: Load, running: dict[str, Peer]) -> dict[str, Any]:
    """For modes that have the same peers. Those that are `running` take too long to start for each load."""
    with contextlib.ExitStack() as stack:
        servers = {}
        for mode in modes:
            ours = stack.enter_context(bench.serve(kv_cache_type="f16", **mode.flags, **load.serve_flags))
            servers[mode.server] = Peer(ours.http_url, ours.process.pid)
        for name in peers_of(modes[0], load):
            if name in running:
                servers[name] = running[name]
            elif name != VLLM_16_BIT:
                started = ik.serve(bench, numbers_of(name), load.streams, load.tokens + SPARE_SLOT_TOKENS)
                servers[name] = stack.enter_context(started)
        measured = take_turns(bench, load, ours, servers)
        return {
            name: {"tokens_per_second": measured[name], "peak_bytes": server.peak_resident_bytes()}
            for name, server in servers.items()
        }


def peers_of(mode: Mode, load: Load) -> tuple[str, ...]:
    return (mode.chat_peer,) if load.chats else mode.peers


def compare_load(bench: Bench, load_name: str, running: dict[str, Peer], results: Results) -> None:
    assert bench.peer
    load, chosen = LOADS[load_name], [MODES[name] for name in bench.peer.modes]
    has_targets = not bench.cost().has_experts
    for peers in dict.fromkeys(peers_of(mode, load) for mode in chosen):
        modes = [mode for mode in chosen if peers_of(mode, load) == peers]
        measured = measure(bench, modes, load, running)
        for name, figures in measured.items():
            show(name, figures["tokens_per_second"], "tokens/s")
        for mode in modes:
            target = mode.targets.get(load_name) if has_targets else None
            beside = {name: measured[name] for name in peers if name in measured}
            entry = {"target": target, "lockstep": measured[mode.server], "peers": beside}
            results.speed.setdefault(mode.name, {})[load_name] = entry
            label = f"{mode.name} over the peer" + (f"; target {target}" if target else "")
            show(label, over_fastest_peer(entry), "times", 2)
        results.save()


def compare(bench: Bench) -> None:
    """Lockstep's modes beside the servers of --peer and --vllm, under the same loads."""
    assert bench.peer
    results, running = Results(bench), {}
    peers = {
        peer
        for mode in bench.peer.modes
        for load in bench.peer.loads
        for peer in peers_of(MODES[mode], LOADS[load])
    }
    with contextlib.ExitStack() as stack:
        if bench.peer.vllm and VLLM_16_BIT in peers:
            running[VLLM_16_BIT] = stack.enter_context(vllm.serve(bench))
            results.versions[VLLM] = running[VLLM_16_BIT].call("/version")["version"]
        for name in bench.peer.loads:
            print(f" {LOADS[name].title}", flush=True)
            compare_load(bench, name, running, results)
    print(f"\n{spell_tables(results.saved)}")
