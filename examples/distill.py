"""Has a teacher grade a student's own sample. Usage: distill.py TEACHER_HOST:PORT STUDENT_HOST:PORT

The two models must share a tokenizer.
"""

import math
import sys

from lockstep_client import Client

PROMPT = "The best way to learn a language is"


def renormalise(logprobs: list[float]) -> list[float]:
    log_mass = math.log(sum(map(math.exp, logprobs)))
    return [logprob - log_mass for logprob in logprobs]


def reverse_kl(student: list[float], teacher: list[float]) -> float:
    """KL(student || teacher), among the listed tokens alone."""
    pairs = zip(renormalise(student), renormalise(teacher), strict=True)
    return sum(math.exp(own) * (own - target) for own, target in pairs)


def main(teacher_address: str, student_address: str) -> None:
    with Client(teacher_address) as teacher, Client(student_address) as student:
        (sample,) = student.generate(PROMPT, max_tokens=6, top_logprobs=16, seed=1)
        (grades,) = teacher.score(PROMPT, [sample.token_ids], selected_ids=[sample.top_ids])
    for piece, own, target in zip(sample.pieces, sample.top_values, grades.selected_values, strict=True):
        print(f"{reverse_kl(own.tolist(), target.tolist()):.4g} {piece.decode(errors='replace')!r}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
