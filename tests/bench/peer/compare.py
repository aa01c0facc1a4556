"""Gives each load to Lockstep and its peers in turn, while the others are idle."""

import contextlib
import json
import statistics
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from bench import prompts, turns
from bench.harness import Bench, seconds_of, show
from bench.peer import ik, same_model, vllm
from bench.peer.loads import FEW_STREAMS, LOADS, Load
from bench.peer.modes import MODES, VLLM, VLLM_16_BIT, Mode, numbers_of
from bench.peer.results import Results
from bench.peer.server import Peer
from bench.peer.tables import over_fastest_peer, spell_tables
from support.server import Server

SPARE_SLOT_TOKENS = 256  # For a chat's prompt, and for the check.
MOST_REPEATED_TOKENS = 32  # Of a first turn, in the second. More would show that a cache is set up badly.


def chat_text(server: Server, question: str) -> str:
    return server.detokenize(server.tokenize({"chat": {"messages": [{"role": "user", "content": question}]}}))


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


def second_turn_rates(ours: Server, server: Peer) -> Iterator[float]:
    """One for each round, of a new chat. A peer is spared the template: it gets the ids."""

    def ask(turn: turns.Turn) -> int:
        if server.url == ours.http_url:
            reply = server.call("/v1/chat/completions", {"messages": turn.messages, "max_tokens": 1})
        else:
            reply = server.call("/v1/completions", {"prompt": turn.ids, "max_tokens": 1})
        return int(reply["usage"]["prompt_tokens_details"]["cached_tokens"])

    def rate(chat: turns.Chat) -> float:
        ask(chat.first)
        cached = []
        seconds = seconds_of(lambda: cached.append(ask(chat.second)))
        server.wait_until_idle()
        if cached[0] < chat.shared_tokens - MOST_REPEATED_TOKENS:
            raise SystemExit(f"{server.url} had {cached[0]} of {chat.shared_tokens} tokens in its cache")
        return chat.new_tokens / seconds

    return (rate(turns.make_chat(ours, seed)) for seed in count())


def take_turns(bench: Bench, load: Load, ours: Server, servers: dict[str, Peer]) -> dict[str, list[float]]:
    """After a whole round that does not count: vLLM compiles each shape when it first meets it."""
    # With more streams, the check's prompt would stay in a slot, and lengthen the others' attention.
    if load.streams == 1 and not bench.cost().state_bytes:
        same_model.check_copying(servers)
    if load.second_turn:  # Each first turn is a warm-up.
        sides = [second_turn_rates(ours, server) for server in servers.values()]
    else:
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
                slot_tokens = load.tokens + SPARE_SLOT_TOKENS
                started = ik.serve(bench, numbers_of(name), load.streams, slot_tokens, load.second_turn)
                servers[name] = stack.enter_context(started)
        measured = take_turns(bench, load, ours, servers)
        return {
            name: {"tokens_per_second": measured[name], "peak_bytes": server.peak_resident_bytes()}
            for name, server in servers.items()
        }


def peers_of(mode: Mode, load: Load) -> tuple[str, ...]:
    if load.second_turn:  # vLLM runs without its cache.
        return mode.peers[:1]
    return (mode.chat_peer,) if load.chats else mode.peers


def compare_load(bench: Bench, load_name: str, running: dict[str, Peer], results: Results) -> None:
    assert bench.peer
    load, chosen = LOADS[load_name], [MODES[name] for name in bench.peer.modes]
    has_targets = bench.cost().is_plain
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
    if is_hybrid := bench.cost().state_bytes > 0:
        same_model.check_logprobs(bench)
    with contextlib.ExitStack() as stack:
        if bench.peer.vllm and VLLM_16_BIT in peers:
            running[VLLM_16_BIT] = stack.enter_context(vllm.serve(bench))
            results.versions[VLLM] = running[VLLM_16_BIT].call("/version")["version"]
        for name in bench.peer.loads:
            print(f" {LOADS[name].title}", flush=True)
            if is_hybrid and LOADS[name].streams > FEW_STREAMS:
                print("  skipped: the peer's graph overflows, and it aborts; use --load small-batch")
            else:
                compare_load(bench, name, running, results)
    print(f"\n{spell_tables(results.saved)}")
