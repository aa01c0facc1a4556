"""Answers each question with its most likely choice. Usage: multiple_choice.py HOST:PORT QUESTIONS.jsonl"""

import json
import sys
from pathlib import Path

from lockstep_client import Client


def main(address: str, path: Path) -> None:
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    right = 0
    with Client(address) as client:
        fingerprint = client.model_info().fingerprint
        for row in rows:
            endings = [" " + choice for choice in row["choices"]]
            scores = client.score(row["question"], endings, fingerprint=fingerprint)
            best = max(range(len(scores)), key=lambda index: scores[index].logprob)
            right += best == row["answer"]
            print(f"{scores[best].logprob:.4f} {row['question']} {row['choices'][best]}")
    print(f"{right} of {len(rows)} right")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
