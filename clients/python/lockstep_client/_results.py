"""What calls give. Every float is the server's own float32, and `==` compares bits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from ._errors import FingerprintChanged

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


class _Exact:
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Exact) and self._contents() == other._contents()

    def _contents(self: Any) -> list[Any]:
        values = (getattr(self, each.name) for each in fields(self) if each.compare)
        return [(each.shape, each.tobytes()) if isinstance(each, np.ndarray) else each for each in values]


@dataclass(frozen=True, eq=False)
class Tokens(_Exact):
    """Arrays with a row for each token. Where the server reports no number, as at position 0, it is NaN."""

    token_ids: Integers
    pieces: list[bytes] = field(repr=False)
    """Each token's own bytes, which need not be whole characters."""
    positions: Integers = field(repr=False)
    """Counted from the prompt's first token."""
    raw_logprobs: Floats = field(repr=False)
    """The model's own, whatever the options of sampling."""
    processed_logprobs: Floats = field(repr=False)
    """Of the distribution that the token was drawn from: after every option and any constraint."""
    kept: Integers = field(repr=False)
    """How many tokens sampling kept."""
    kept_log_mass: Floats = field(repr=False)
    """The logarithm of the share of probability that top_k, top_p and min_p kept."""
    allowed_log_mass: Floats = field(repr=False)
    """The same for a constraint."""
    entropies: Floats = field(repr=False)
    """Of the raw distribution, like `ranks`, where 1 is the most likely."""
    ranks: Integers = field(repr=False)
    values: Floats = field(repr=False)
    """In `logprobs_mode`, like all values below."""
    top_ids: Integers = field(repr=False)
    """[tokens, top_logprobs], most likely first."""
    top_values: Floats = field(repr=False)
    top_pieces: list[list[bytes]] = field(repr=False)
    """With `return_pieces`, like `selected_pieces`."""
    selected_values: Floats = field(repr=False)
    """[tokens, ids], for `logprob_token_ids` or `selected_ids` in their order."""
    selected_pieces: list[list[bytes]] = field(repr=False)
    rows: Floats = field(repr=False)
    """[tokens, vocabulary], with `return_rows`."""
    routed_experts: NDArray[np.uint16] = field(repr=False)
    """[tokens, layers that have experts, top k]. A prompt's first tokens have none, and are left out."""

    @property
    def unfiltered_logprobs(self) -> Floats:
        """With temperature and penalties, but no filter or constraint: what most trainers compute."""
        return self.processed_logprobs + self.kept_log_mass + self.allowed_log_mass

    if not TYPE_CHECKING:  # Which should go on reporting that there is none.

        @property
        def logprobs(self):
            raise AttributeError(
                "logprobs: pick a kind. raw_logprobs ignore the temperature, processed_logprobs come after "
                "top_k and top_p, and most trainers compute unfiltered_logprobs"
            )


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True, eq=False)
class Completion(Tokens):
    """One choice for one prompt. From `stream`, the part of it that has just arrived."""

    text: str
    finish_reason: Literal["length", "end_of_sequence", "stop_token", "stop_string", "tool_calls"] | None
    """None in all but a streamed choice's last part."""
    index: int
    seed: int = field(repr=False)
    """With `index` as `first_index`, it gives this choice again."""
    fingerprint: str = field(repr=False)
    reasoning: str = field(repr=False)
    tool_calls: list[ToolCall] = field(repr=False)
    is_reasoning: NDArray[np.bool_] = field(repr=False)
    """Which tokens are reasoning or its markers. A stream does not wait to learn that of a marker's start."""
    prompt: Tokens = field(repr=False)
    """Empty without `prompt_logprobs_from` or `return_routed_experts`."""

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, for the chat's next turn."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: more[key] for key in more if more[key]}


@dataclass(frozen=True, eq=False)
class Score(Tokens):
    """One continuation of one prompt."""

    logprob: float
    """The sum of `raw_logprobs`, in double precision."""
    is_greedy: bool
    fingerprint: str = field(repr=False)
    prompt: Tokens = field(repr=False)
    """As in a Completion."""


@dataclass(frozen=True)
class Usage:
    """A call's totals. All but the first two leave out the work of a stream that broke."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_prompt_tokens: int = 0
    drafted_tokens: int = 0
    accepted_draft_tokens: int = 0
    reasoning_tokens: int = 0


Item = TypeVar("Item", Completion, Score)
Side = Literal["left", "right"]


@dataclass(frozen=True)
class Batch(Sequence[Item]):
    """A call's results in order: with n for each prompt, result j of prompt i is `batch[i * n + j]`."""

    items: list[Item]
    usage: Usage = field(compare=False)
    time_unix_seconds: int = field(compare=False, repr=False)
    """The time that chat templates saw. Some print the date: pass it back to repeat the call another day."""

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        return self.items[index]

    @property
    def fingerprint(self) -> str:
        """That of all results; empty if there are none. Raises if `mixed_fingerprints` let them differ."""
        found = sorted({item.fingerprint for item in self})
        if len(found) > 1:
            raise FingerprintChanged(f"the results have several fingerprints: {', '.join(found)}")
        return "".join(found)

    @property
    def token_ids(self) -> list[Integers]:
        return [item.token_ids for item in self]

    @property
    def texts(self: "Batch[Completion]") -> list[str]:
        return [item.text for item in self]

    def padded(self, name: str, fill: float = 0, side: Side = "right") -> NDArray[Any]:
        """The results' arrays of this name as one, of shape [results, most tokens, ...]."""
        return _padded([getattr(item, name) for item in self], fill, side)

    def mask(self, side: Side = "right") -> NDArray[np.bool_]:
        """True where `padded` has a token."""
        return _padded([np.ones(len(item.token_ids), bool) for item in self], 0, side).astype(bool)


def _padded(arrays: list[NDArray[Any]], fill: float, side: Side) -> NDArray[Any]:
    if side not in ("left", "right"):
        raise ValueError(f"side: {side!r} is not left or right")
    if not arrays:
        return np.zeros((0, 0), np.float32)
    shape = np.max([array.shape for array in arrays], axis=0)
    out = np.full((len(arrays), *shape), fill, arrays[0].dtype)
    for row, array in zip(out, arrays, strict=True):
        start = len(row) - len(array) if side == "left" else 0
        row[start:][tuple(map(slice, array.shape))] = array
    return out


@dataclass(frozen=True, eq=False)
class Classification(_Exact):
    """The outputs of a reward model or a classifier."""

    logits: Floats
    """[prompts, labels], as transformers gives them. A reward model's rewards are `logits[:, 0]`."""
    probabilities: Floats
    prompt_tokens: Integers
    fingerprint: str
    time_unix_seconds: int = field(compare=False, repr=False)
    """As in a Batch."""


@dataclass(frozen=True)
class Loaded:
    """Weights or an adapter that the server has switched to."""

    fingerprint: str
    rounded_values: int
    """How many values changed when they were cast to the served types. With 0, it has the trainer's own."""


@dataclass(frozen=True)
class Limits:
    context_tokens: int
    top_logprobs: int
    selected_ids: int
    choices: int
    score_items: int
    request_bytes: int


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    layers: list[int]
    all_layers: int


@dataclass(frozen=True)
class Adapter:
    name: str
    fingerprint: str
    rank: int


@dataclass(frozen=True)
class ModelInfo:
    """The schema's GetModelResponse, which describes each field."""

    model: str
    fingerprint: str
    vocabulary_size: int
    bos_token_id: int | None
    eos_token_ids: list[int]
    limits: Limits
    device: str
    tensor_parallel: int
    draft: str
    experts: Experts | None
    quantize: str
    activations: str
    stored_codes: str
    output_format: str
    splits_reasoning: bool
    dtype: str
    kv_cache_type: str
    rounded_values: int | None
    adapters: list[Adapter]
    labels: list[str]
    paused: bool
