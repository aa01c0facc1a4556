"""Checks that the peer was given the model that Lockstep runs."""

import numpy as np

from bench import prompts
from bench.harness import Bench, show, some_ids
from bench.peer import ik
from bench.peer.server import Peer
from bench.peer.weights import best_16_bit_numbers

COPIED_TOKENS = 16
PROMPT_TOKENS, OUTPUT_TOKENS, ALTERNATIVES = 200, 8, 10
MOST_NATS = 0.15  # On average. The peer rounds its activations to 16 bits.


def check_copying(servers: dict[str, Peer]) -> None:
    """Copying leaves so little doubt that rounding changes no token, but it needs every weight in place."""
    texts = {name: server.greedy_text(prompts.COPYING, COPIED_TOKENS) for name, server in servers.items()}
    if len(set(texts.values())) > 1:
        raise SystemExit(f"the servers do not run the same model; they say {texts}")


def check_logprobs(bench: Bench) -> None:
    """For seeded weights, which cannot copy. Lockstep scores the peer's output and alternatives."""
    prompt = some_ids(PROMPT_TOKENS)
    request = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "logprobs": ALTERNATIVES, "temperature": 0}
    with ik.serve(bench, best_16_bit_numbers(), 1, 2 * PROMPT_TOKENS) as peer:
        steps = peer.call("/v1/completions", request)["choices"][0]["logprobs"]["content"]
    with bench.serve() as server:
        tokens = server.score(prompt, [step["id"] for step in steps], logprobs={"row": True}).only.tokens
    differences = np.array(
        [
            [token.row[each["id"]] - each["logprob"] for each in step["top_logprobs"]]
            for token, step in zip(tokens, steps, strict=True)
        ]
    )
    # The peer's softmax counts the tokens that it does not list twice, which shifts a position's logprobs.
    differences = np.abs(differences - differences.mean(axis=1, keepdims=True))
    show("the peer's logprobs differ by", differences, "nats", 3)
    if not np.mean(differences) <= MOST_NATS:
        raise SystemExit("the servers do not run the same model")
