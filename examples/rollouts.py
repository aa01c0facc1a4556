"""Samples a group of rollouts, and shows that scoring gives their bits. Usage: rollouts.py HOST:PORT"""

import sys
from collections import defaultdict
from collections.abc import Iterable

from lockstep.v1 import inference_pb2 as pb
from pinned import PinnedClient

PROMPT = pb.Prompt(chat=pb.Chat(messages=[pb.ChatMessage(role="user", content="Name an animal.")]))
SAMPLING = pb.Sampling(temperature=0.8, top_p=0.9)


def collect(replies: Iterable[pb.GenerateResponse | pb.ScoreResponse]) -> list[list[pb.Token]]:
    """Sorts a stream's tokens by their choice or item, since the messages interleave."""
    tokens = defaultdict(list)
    for reply in replies:
        tokens[reply.index].extend(reply.tokens)
    return [tokens[index] for index in sorted(tokens)]


def sample(client: PinnedClient, seed: int) -> list[list[pb.Token]]:
    request = pb.GenerateRequest(
        prompt=PROMPT,
        sampling=SAMPLING,
        stopping=pb.Stopping(max_tokens=8),
        logprobs=pb.LogprobOptions(),
        n=4,
        seed=seed,
    )
    return collect(client.generate(request))


def score(client: PinnedClient, rollouts: list[list[pb.Token]]) -> list[list[pb.Token]]:
    ids = [pb.TokenIds(ids=[token.id for token in rollout]) for rollout in rollouts]
    items = [pb.ScoreItem(continuation=pb.Continuation(token_ids=each)) for each in ids]
    return collect(client.score(pb.ScoreRequest(prompt=PROMPT, sampling=SAMPLING, items=items)))


def main(address: str) -> None:
    with PinnedClient(address) as client:
        rollouts = sample(client, seed=1)
        for rollout in rollouts:
            policy = sum(token.logprobs.processed for token in rollout)
            unfiltered = sum(token.logprobs.processed + token.logprobs.kept_log_mass for token in rollout)
            text = b"".join(token.piece for token in rollout).decode(errors="replace")
            print(f"policy {policy:.4f} unfiltered {unfiltered:.4f} {text!r}")
        print("Scoring gives the same bits:", score(client, rollouts) == rollouts)


if __name__ == "__main__":
    main(sys.argv[1])
