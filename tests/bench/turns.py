"""A long chat, whose second prompt parts from its first just before that one's end."""

import random
from dataclasses import dataclass
from typing import Any

from support.server import Server

FIRST_TOKENS = 4096
ANSWER_WORDS, QUESTION_WORDS = 64, 32
# Each is one token in an English vocabulary.
WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "on", "be", "by", "at"]


@dataclass(frozen=True)
class Turn:
    messages: list[dict[str, str]]
    ids: list[int]

    @property
    def prompt(self) -> dict[str, Any]:
        return {"chat": {"messages": self.messages}}


@dataclass(frozen=True)
class Chat:
    first: Turn
    second: Turn

    @property
    def shared_tokens(self) -> int:
        pairs = zip(self.first.ids, self.second.ids, strict=False)
        return next((place for place, (a, b) in enumerate(pairs) if a != b), len(self.first.ids))

    @property
    def new_tokens(self) -> int:
        """Those of the second turn that no cache can have."""
        return len(self.second.ids) - self.shared_tokens


def make_chat(server: Server, seed: int) -> Chat:
    """Chats of different seeds share next to nothing. The answer is made up, so that all servers get one."""
    draw = random.Random(seed)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=words))}

    def turn(*messages: dict[str, str]) -> Turn:
        return Turn([*messages], server.tokenize({"chat": {"messages": messages}}))

    template_tokens = len(turn(message("user", 1)).ids) - 1
    opening = message("user", FIRST_TOKENS - template_tokens)
    rest = message("assistant", ANSWER_WORDS), message("user", QUESTION_WORDS)
    return Chat(turn(opening), turn(opening, *rest))
