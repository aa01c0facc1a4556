"""Prints the probability that each review is positive. Usage: classify.py HOST:PORT REVIEW..."""

import math
import sys

from lockstep_client import Client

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


def token_id(client: Client, label: str) -> int:
    (ids,) = client.tokenize(label, bare=True)
    if len(ids) != 1:
        raise ValueError(f"{label!r} is not one token; score the labels as multiple_choice.py does")
    return int(ids[0])


def main(address: str, reviews: list[str]) -> None:
    prompts = [PROMPT.format(review=review) for review in reviews]
    with Client(address) as client:
        labels = [token_id(client, " Yes"), token_id(client, " No")]
        answers = client.generate(prompts, max_tokens=1, logprob_token_ids=labels, parse_special_tokens=False)
    for review, answer in zip(reviews, answers, strict=True):
        yes, no = answer.selected_values[0]
        print(f"{1 / (1 + math.exp(no - yes)):.3f} {review}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
