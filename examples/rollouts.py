"""Samples a group of rollouts, and shows that scoring gives their bits. Usage: rollouts.py HOST:PORT"""

import sys
from typing import Any

from lockstep_client import Client

CHAT = [{"role": "user", "content": "Name an animal."}]
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9}


def main(address: str) -> None:
    with Client(address) as client:
        group = client.generate(CHAT, n=4, seed=1, max_tokens=8, **SAMPLING)
        for rollout in group:
            policy, unfiltered = rollout.processed_logprobs.sum(), rollout.unfiltered_logprobs.sum()
            print(f"policy {policy:.4f} unfiltered {unfiltered:.4f} {rollout.text!r}")

        scores = client.score(CHAT, group.token_ids, fingerprint=group.fingerprint, **SAMPLING)
        same = scores.padded("processed_logprobs").tobytes() == group.padded("processed_logprobs").tobytes()
        print("Scoring gives the same bits:", same)


if __name__ == "__main__":
    main(sys.argv[1])
