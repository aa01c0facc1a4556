"""The figures for a model in which most layers keep a state of a fixed size in place of keys and values."""

from dataclasses import replace
from itertools import count

import numpy as np

from bench import hybrid_model, rates, turns
from bench.harness import Bench, decode_rate, seconds_of, show, some_ids

SHORT_CONTEXT_TOKENS = 16
# A small difference shows best in many short runs.
RUNS_PER_ROUND, RUN_TOKENS = 3, 17


def context(bench: Bench) -> None:
    """Both prompts come from the prefix cache, after their first run."""
    short, long = some_ids(SHORT_CONTEXT_TOKENS, "short"), some_ids(rates.LONG_CONTEXT_TOKENS)
    with bench.serve(no_prefix_cache=False) as server:
        for prompt in (short, long):
            server.generate(prompt, RUN_TOKENS)
        early, late, limit = replace(bench, rounds=bench.rounds * RUNS_PER_ROUND).interleave(
            lambda: 1000 / decode_rate(server, short, RUN_TOKENS),
            lambda: 1000 / decode_rate(server, long, RUN_TOKENS),
            lambda: bench.machine_limits().read_bytes_per_second,
        )
    kv_bytes = bench.cost().kv_bytes(len(long) - len(short), bench.flags.get("kv_cache_type", "f32").upper())
    reading = 1000 * kv_bytes / limit
    show(f"a token after {len(short):,}", early, "ms", 2)
    show(f"a token after {len(long):,}", late, "ms", 2)
    show("added", late - early, "ms", 2)
    show("further keys and values", kv_bytes / 1e6, "MB")
    show("reading them at the memory limit", reading, "ms", 2)
    show("long over short", late / early, "times", 3)
    show("the same if reading were all", 1 + reading / early, "times", 3)


def second_turn(bench: Bench) -> None:
    """Each round has a new chat."""
    seeds, first, second, computed = count(), [], [], []
    with bench.serve(no_prefix_cache=False) as server:

        def ask(turn: turns.Turn) -> None:
            usage = server.generate(turn.prompt, 1).usage
            computed.append(usage.prompt_tokens - usage.cached_prompt_tokens)

        def take_turns() -> float:
            chat = turns.make_chat(server, next(seeds))
            first.append(seconds_of(lambda: ask(chat.first)))
            second.append(seconds_of(lambda: ask(chat.second)))
            return second[-1] / first[-1]

        server.generate(some_ids(rates.PREFILL_TOKENS), 1)
        (share,) = bench.interleave(take_turns)
    show("first turn", np.array(first), "s", 2)
    show("its tokens computed", np.array(computed[::2]), "", 0)
    show("second turn", np.array(second), "s", 2)
    show("its tokens computed", np.array(computed[1::2]), "", 0)
    show("second over first", share, "times", 3)


TARGETS = {
    "One stream; the target is 80% of the limit": rates.decode,
    "A prompt of 512 tokens; the target is 65% of the limit": rates.prefill,
    "The time for a token; only the attention layers should make it grow": context,
    "A chat's second turn, to its first token; the target is under 0.1 times the first": second_turn,
}


def hybrid(bench: Bench) -> None:
    """Recurrent layers: on seeded weights of Qwen3.5-0.8B's shape, unless --model has such layers."""
    if not bench.cost().state_bytes:
        bench = replace(bench, model=hybrid_model.folder())
    for title, part in TARGETS.items():
        print(f" {title}", flush=True)
        part(bench)
