"""Prints the probability that each review is positive. Usage: classify.py HOST:PORT REVIEW..."""

import math
import sys

from lockstep.v1 import inference_pb2 as pb
from pinned import PinnedClient

# All prompts begin alike, so the prefix cache spares most of the work.
PROMPT = """\
Review: A waste of money.
Positive? No

Review: Works perfectly, I love it.
Positive? Yes

Review: Excellent quality.
Positive? Yes

Review: It broke in a day.
Positive? No

Review: {review}
Positive?"""


def token_id(client: PinnedClient, label: str) -> int:
    ids: list[int] = client.tokenize(pb.TokenizeRequest(prompt=pb.Prompt(text=label), bare=True)).token_ids
    if len(ids) != 1:
        raise ValueError(f"{label!r} is not one token; score the labels as multiple_choice.py does")
    return ids[0]


def probability_of_yes(client: PinnedClient, prompt: str, yes_id: int, no_id: int) -> float:
    request = pb.GenerateRequest(
        prompt=pb.Prompt(text=prompt, parse_special_tokens=False),
        stopping=pb.Stopping(max_tokens=1),
        logprobs=pb.LogprobOptions(selected_ids=[yes_id, no_id]),
    )
    (token,) = [token for reply in client.generate(request) for token in reply.tokens]
    yes, no = token.logprobs.selected.values
    return 1 / (1 + math.exp(no - yes))


def main(address: str, reviews: list[str]) -> None:
    with PinnedClient(address) as client:
        yes_id, no_id = token_id(client, " Yes"), token_id(client, " No")
        for review in reviews:
            print(f"{probability_of_yes(client, PROMPT.format(review=review), yes_id, no_id):.3f} {review}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
