"""Answers each question with its most likely choice. Usage: multiple_choice.py HOST:PORT QUESTIONS.jsonl"""

import json
import sys
from pathlib import Path

from lockstep.v1 import inference_pb2 as pb
from pinned import PinnedClient


def score_choices(client: PinnedClient, question: str, choices: list[str]) -> dict[int, float]:
    """Gives the logprob of each choice, by its index."""
    request = pb.ScoreRequest(
        prompt=pb.Prompt(text=question),
        items=[pb.ScoreItem(continuation=pb.Continuation(text=" " + choice)) for choice in choices],
    )
    return {reply.index: reply.total.logprob for reply in client.score(request) if reply.HasField("total")}


def main(address: str, path: Path) -> None:
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    right = 0
    with PinnedClient(address) as client:
        for row in rows:
            logprobs = score_choices(client, row["question"], row["choices"])
            best = max(range(len(logprobs)), key=lambda index: logprobs[index])
            right += best == row["answer"]
            print(f"{logprobs[best]:.4f} {row['question']} {row['choices'][best]}")
    print(f"{right} of {len(rows)} right")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
