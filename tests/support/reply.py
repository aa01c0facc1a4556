"""A stream gathered into a value. `==` compares all that the promise covers, bit for bit."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Token:
    """A Token message. Equal to another only if both have the same encoding, so 0.0 is not -0.0."""

    def __init__(self, message: Any) -> None:
        self.id: int = message.id
        self.piece: bytes = message.piece
        self.position: int = message.position
        self.logprobs: Any = message.logprobs if message.HasField("logprobs") else None
        self.routed_experts: bytes = message.routed_experts
        self.part: int = message.part
        self._encoding: bytes = message.SerializeToString(deterministic=True)

    @property
    def row(self) -> NDArray[np.float32]:
        return np.frombuffer(self.logprobs.row, dtype="<f4")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Token) and self._encoding == other._encoding

    def __hash__(self) -> int:
        return hash(self._encoding)

    def __repr__(self) -> str:
        raw = self.logprobs.raw if self.logprobs else None
        return f"Token({self.id} at {self.position}, raw {raw!r}, hash {hash(self) & 0xFFFF:04x})"


@dataclass
class Branch:
    """A generated choice or a scored item."""

    index: int
    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    finish_reason: int = 0  # Of a choice.
    total: Any = None  # Of an item.
    reasoning: str = ""
    tool_calls: list[Any] = field(default_factory=list)

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason) or self.total is not None


@dataclass
class Reply:
    prompt_tokens: list[Token]
    branches: dict[int, Branch]  # By index, in order of first arrival.
    messages: list[Any] = field(compare=False, repr=False)

    @property
    def only(self) -> Branch:
        (branch,) = self.branches.values()
        return branch

    @property
    def usage(self) -> Any:
        return self.messages[-1].usage

    @property
    def seed(self) -> int:
        return int(self.messages[0].seed)

    @property
    def fingerprint(self) -> str:
        return str(self.messages[0].fingerprint)


def routing(tokens: Iterable[Token], experts: Any) -> NDArray[np.uint16]:
    """[positions, layers that have experts, top_k], given GetModel's `experts`."""
    joined = b"".join(token.routed_experts for token in tokens)
    return np.frombuffer(joined, dtype="<u2").reshape(-1, len(experts.layers), experts.top_k)


def gather(stream: Iterable[Any]) -> Reply:
    """Reads a Generate or Score stream to its end, and checks the order that the schema promises."""
    reply = Reply([], {}, list(stream))
    for message in reply.messages:
        assert not (message.prompt_tokens and reply.branches), "prompt tokens came after other tokens"
        reply.prompt_tokens += map(Token, message.prompt_tokens)
        _add_to_branch(reply.branches, message)
    assert reply.fingerprint, "the first message has no fingerprint"
    assert reply.messages[-1].HasField("usage"), "the last message has no usage"
    assert not any(message.HasField("usage") for message in reply.messages[:-1]), "usage came early"
    assert all(branch.ended for branch in reply.branches.values()), "a choice or an item never ended"
    return reply


def _add_to_branch(branches: dict[int, Branch], message: Any) -> None:
    present = {descriptor.name: value for descriptor, value in message.ListFields()}
    if not present.keys() & {"tokens", "text", "finish_reason", "total"}:
        return
    branch = branches.setdefault(message.index, Branch(message.index))
    assert not branch.ended, f"index {branch.index} went on after its end"
    branch.tokens += map(Token, message.tokens)
    branch.text += present.get("text", "")
    branch.reasoning += present.get("reasoning", "")
    branch.tool_calls += present.get("tool_calls", [])
    branch.finish_reason = present.get("finish_reason", 0)
    branch.total = present.get("total")
