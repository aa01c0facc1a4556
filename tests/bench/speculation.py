"""What each drafter gains, beside the same request to the same server with max_draft_tokens 0."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from bench import prompts
from bench.harness import Bench, Samples, show
from support.client import generate_request
from support.server import Server

TEMPERATURES = (0, 0.7)
# Without speculation every token costs the same, so a few of them give the rate.
PLAIN_TOKENS = 24
DRAFTED_TOKENS = 96
EDITED_TOKENS = 160
STREAMS = 16
STREAM_TOKENS = 24


def chat_request(text: str, tokens: int, sampling: dict[str, float], **fields: Any) -> Any:
    prompt = {"chat": {"messages": [{"role": "user", "content": text}]}}
    return generate_request(prompt, tokens, seed=1, sampling=sampling, **fields)


def timed_run(server: Server, request: Any) -> tuple[float, Any]:
    """Tokens a second from the first message on, which leaves the prompt out; and the usage."""
    arrivals = [(time.perf_counter(), message) for message in server.start(request)]
    tokens = sum(len(message.tokens) for _, message in arrivals[1:])
    return tokens / (arrivals[-1][0] - arrivals[0][0]), arrivals[-1][1].usage


def spell_rates(without: Samples, with_drafts: Samples) -> str:
    return f"from {np.median(without):.1f} to {np.median(with_drafts):.1f} tokens/s"


def compare(
    bench: Bench, server: Server, label: str, texts: Sequence[str], tokens: int, **sampling: float
) -> None:
    plain_texts, drafted_texts = itertools.cycle(texts), itertools.cycle(texts)
    usages = []

    def plain() -> float:
        return timed_run(server, chat_request(next(plain_texts), PLAIN_TOKENS, sampling, max_draft_tokens=0))[
            0
        ]

    def drafted() -> float:
        rate, usage = timed_run(server, chat_request(next(drafted_texts), tokens, sampling))
        usages.append((usage.accepted_draft_tokens, usage.drafted_tokens))
        return rate

    without, with_drafts = bench.interleave(plain, drafted)
    accepted, drafts = np.sum(usages, axis=0)
    show(f"{label}, temperature {sampling['temperature']}", with_drafts / without, "times", 2)
    print(f"    {spell_rates(without, with_drafts)}; accepted {accepted} of {drafts} draft tokens")


def self_drafter(bench: Bench) -> None:
    """Chat and code with --draft self."""
    with bench.serve(draft="self", no_prefix_cache=False) as server:
        for temperature in TEMPERATURES:
            compare(bench, server, "chat", prompts.CHAT, DRAFTED_TOKENS, temperature=temperature)
            compare(bench, server, "code", prompts.CODE, DRAFTED_TOKENS, temperature=temperature)


def ngram(bench: Bench) -> None:
    """Editing with --draft ngram."""
    with bench.serve(draft="ngram", no_prefix_cache=False) as server:
        for temperature in TEMPERATURES:
            compare(bench, server, "editing", prompts.EDITING, EDITED_TOKENS, temperature=temperature)


def auto(bench: Bench) -> None:
    """Chat and editing with the default, --draft auto."""
    with bench.serve(draft="auto", no_prefix_cache=False) as server:
        compare(bench, server, "chat", prompts.CHAT, DRAFTED_TOKENS, temperature=0.7)
        compare(bench, server, "editing", prompts.EDITING, EDITED_TOKENS, temperature=0.7)


def rate_together(server: Server, requests: Sequence[Any]) -> float:
    """Tokens a second of all streams together."""

    def arrivals(request: Any) -> list[tuple[float, int]]:
        return [(time.perf_counter(), len(message.tokens)) for message in server.start(request)]

    with ThreadPoolExecutor(len(requests)) as readers:
        streams = list(readers.map(arrivals, requests))
    # From when the last stream has begun, so that no prompt is timed.
    start, end = max(stream[0][0] for stream in streams), max(stream[-1][0] for stream in streams)
    return sum(count for stream in streams for at, count in stream if at > start + 1e-3) / (end - start)


def streams_rate(server: Server, **fields: Any) -> float:
    requests = [
        chat_request(
            text,
            STREAM_TOKENS,
            {"temperature": 0.7},
            first_index=index,
            stopping={"ignore_eos": True},
            **fields,
        )
        for index, text in enumerate(itertools.islice(itertools.cycle(prompts.CHAT), STREAMS))
    ]
    return rate_together(server, requests)


def floor(bench: Bench) -> None:
    """Where --draft auto can gain little, and must not lose: gibberish, and 16 streams."""
    with bench.serve(draft="auto", no_prefix_cache=False) as server:
        # Greedy, since at a high temperature the shared noise decides and every draft is accepted.
        gibberish = {"temperature": 0, "repetition_penalty": 100}
        compare(bench, server, "gibberish", prompts.GIBBERISH, 2 * PLAIN_TOKENS, **gibberish)
        for text in prompts.CHAT:
            server.run(chat_request(text, 1, {}))
        without, with_drafts = bench.interleave(
            lambda: streams_rate(server, max_draft_tokens=0), lambda: streams_rate(server)
        )
    show(f"{STREAMS} streams", with_drafts / without, "times", 2)
    print(f"    {spell_rates(without, with_drafts)}")
