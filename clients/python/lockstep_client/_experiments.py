"""The guesses of `check` at what a trainer computes, each worked out by the server."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ._client import Client
from ._errors import InvalidRequest, checking
from ._options import GREEDY_BELOW, ScoreOptions, TokenizeOptions
from ._prompts import Ids, Prompts, id_list

Rows = list[NDArray[np.float64]]
IdRows = list[list[int]]

FEWEST_TOKENS_TO_FIT = 8  # Some temperature would fit one or two, whatever the cause.
FIT_ROUNDS = 12

# The options besides the temperature that `unfiltered_logprobs` leaves in.
_ALTERING = {
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("min_tokens", "stop_token_ids", "ignore_eos", "allowed_token_ids", "bad_words"),
}
# These shape both a chat's ids and, by their grammar, the processed logprobs.
_TOOL_OPTIONS = {"tools", "tool_choice", "parallel_tool_calls", "allowed_tools"}

_SHIFT_REMEDY = "The logits at position p predict the token at p + 1: pair logits[:-1] with ids[1:]."


@dataclass(frozen=True)
class Reading:
    """One kind of number for each token. NaN stands where it has none to compare."""

    cause: Literal["mode", "temperature", "tokenization", "shift"]
    description: str
    remedy: str
    options: Mapping[str, Any]
    rows: Rows
    fitted_temperature: float | None = None


def differences(rows: Rows, reference: Rows) -> NDArray[np.float64]:
    """The absolute ones of all tokens. Rows that cannot be compared differ infinitely."""
    if [len(row) for row in rows] != [len(row) for row in reference]:
        return np.array([np.inf])
    one, other = np.concatenate(rows), np.concatenate(reference)
    errors = np.abs(np.subtract(one, other, out=np.zeros_like(one), where=one != other))[~np.isnan(other)]
    return errors if len(errors) else np.array([np.inf])


def largest(errors: NDArray[np.float64]) -> float:
    return float(errors.max())


def spread(rows: Rows, reference: Rows) -> float:
    return float(np.sqrt(np.mean(differences(rows, reference) ** 2)))


class Experiments:
    """Scores one batch in many ways, all on one fingerprint."""

    def __init__(
        self, client: Client, prompts: Prompts, completions: IdRows, options: Mapping[str, Any]
    ) -> None:
        for name in options.keys() - ScoreOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {name!r}")
        given = {name: value for name, value in options.items() if value is not None}
        self._client, self.model, self._completions = client, given.get("model"), completions
        self.server = client.model_info(self.model)

        shaping = {name: given[name] for name in given.keys() & TokenizeOptions.__annotations__.keys()}
        if shaping.get("truncate_prompt_tokens") == -1:  # Tokenize knows of no output to leave room for.
            shaping["truncate_prompt_tokens"] = self.server.limits.context_tokens - given.get("max_tokens", 1)
        ids = [each.tolist() for each in client.tokenize(prompts, **shaping)]
        if not ids or len(completions) % len(ids):
            raise InvalidRequest(f"completions: {len(completions)} cannot be shared by {len(ids)} prompts")
        self._prompts: IdRows = [each for each in ids for _ in range(len(completions) // len(ids))]

        spent = shaping.keys() - _TOOL_OPTIONS | {"fingerprint"}
        self._all_options = {name: value for name, value in given.items() if name not in spent}
        temperature = given.get("temperature", 1)
        self._temperature = 1 if 0 <= temperature < GREEDY_BELOW else temperature
        self._usual: Reading | None = None

    def refresh(self) -> bool:
        """Moves to the weights that the server has now. Returns whether they are others."""
        before, self.server, self._usual = self.server, self._client.model_info(self.model), None
        return before.fingerprint != self.server.fingerprint

    def adopt(self, trainer_ids: Iterable[Ids], theirs: Rows) -> str | None:
        """Moves to the ids that the trainer ran. If they are others, says where they first differ."""
        with checking("trainer_ids"):
            pairs = list(zip(map(id_list, trainer_ids), map(len, theirs), strict=True))
            if any(len(ids) <= count for ids, count in pairs):
                raise ValueError("each row needs its prompt's ids, and one for each logprob")
        own = [prompt + ids for prompt, ids in zip(self._prompts, self._completions, strict=True)]
        for row, (ours, (ids, _)) in enumerate(zip(own, pairs, strict=True)):
            if ours != ids:
                self._prompts = [ids[:-count] for ids, count in pairs]
                self._completions, self._usual = [ids[-count:] for ids, count in pairs], None
                at = next(at for at in range(len(ours) + 1) if ours[at : at + 1] != ids[at : at + 1])
                ran, scored = ids[at : at + 4], ours[at : at + 4]
                return f"From position {at} of row {row}, the trainer ran {ran} and the server {scored}."
        return None

    def repeat(self, reading: Reading) -> Reading:
        """The same distribution, after `refresh` or `adopt`."""
        return replace(reading, rows=self._score(reading.options))

    def usual(self) -> Reading:
        if self._usual is None:
            options = {name: self._all_options[name] for name in self._all_options.keys() & _ALTERING}
            self._usual = self._mode(
                "the unfiltered ones (with the temperature, but no top_k, top_p or min_p)",
                "Take `unfiltered_logprobs`, or processed + kept_log_mass.",
                options | {"temperature": self._temperature},
            )
        return self._usual

    def distributions(self, rows: Rows) -> Iterator[Reading]:
        """The modes, and the temperature that suits `rows` best."""
        usual, tempered = self.usual(), {"temperature": self._temperature}
        yield usual
        if usual.options != {"temperature": 1}:
            remedy = "Take `raw_logprobs`, or divide the trainer's logits by the temperature."
            yield self._mode("the raw ones", remedy, {})
        if usual.options != tempered:
            remedy = "Score the completions again with the temperature alone."
            yield self._mode("those with the temperature, but without penalties", remedy, tempered)
        if self._all_options:
            remedy = "Take `processed_logprobs`."
            yield self._mode("the processed ones (after all filters)", remedy, self._all_options)
        if sum(map(len, rows)) >= FEWEST_TOKENS_TO_FIT and np.isfinite(spread(rows, usual.rows)):
            yield self._fit_temperature(rows)

    def guesses(self, rows: Rows, ours: Reading) -> Iterator[Reading]:
        """All, the cheapest first. Those at the ids' alignment are in the distribution of `ours`."""
        yield from self._shifts(ours)
        yield from self.distributions(rows)
        yield from self._tokenizations(ours.options)
        yield self._unshifted_labels(ours.options)

    def _scores(self, options: Mapping[str, Any], prompts: IdRows, completions: IdRows, **more: Any) -> Any:
        pinned = {"model": self.model, "fingerprint": self.server.fingerprint}
        return self._client.score(prompts, completions, **{**options, **pinned, **more})

    def _score(
        self, options: Mapping[str, Any], prompts: IdRows | None = None, completions: IdRows | None = None
    ) -> Rows:
        scores = self._scores(options, prompts or self._prompts, completions or self._completions)
        return [each.processed_logprobs.astype(np.float64) for each in scores]

    def _mode(self, description: str, remedy: str, options: Mapping[str, Any]) -> Reading:
        return Reading("mode", description, remedy, options, self._score(options))

    def _fit_temperature(self, rows: Rows) -> Reading:
        """Least squares by secants. A logprob is nearly linear in the temperature's inverse."""

        def scored(inverse: float) -> NDArray[np.float64]:
            return np.concatenate(self._score({"temperature": 1 / inverse}))

        target = np.concatenate(rows)
        earlier, inverse = 1 / self._temperature, 1.1 / self._temperature
        earlier_values = scored(earlier)
        for _ in range(FIT_ROUNDS):
            values = scored(inverse)
            slope = (values - earlier_values) / (inverse - earlier)
            step = float(slope @ (target - values) / (slope @ slope)) if slope.any() else 0.0
            earlier, earlier_values = inverse, values
            inverse = float(np.clip(np.clip(inverse + step, inverse / 3, inverse * 3), 0.01, 100))
            if abs(inverse - earlier) < 1e-5 * inverse:
                break
        temperature = float(f"{1 / inverse:.5g}")
        options = {"temperature": temperature}
        description, remedy = (
            f"those at temperature {temperature:.3g}",
            "Give both sides the same temperature.",
        )
        return Reading("temperature", description, remedy, options, self._score(options), temperature)

    def _shifts(self, ours: Reading) -> Iterator[Reading]:
        moves: list[tuple[str, Callable[[Any], Any]]] = [
            ("each that of the token before its own", lambda row: np.append(np.nan, row[:-1])),
            ("each that of the token after its own", lambda row: np.append(row[1:], np.nan)),
            ("ours without each completion's first", lambda row: row[1:]),
            ("ours without each completion's last", lambda row: row[:-1]),
        ]
        for description, move in moves:
            yield Reading("shift", description, _SHIFT_REMEDY, ours.options, [move(row) for row in ours.rows])

    def _unshifted_labels(self, options: Mapping[str, Any]) -> Reading:
        previous = [[[id_] for id_ in ids[:1] + ids[:-1]] for ids in self._completions]
        more = {"selected_ids": previous, "logprobs_mode": "processed_logprobs", "logprob_token_ids": None}
        scores = self._scores(options, self._prompts, self._completions, **more)
        rows = [np.append(each.selected_values[1:, 0], np.nan) for each in scores]
        description = "read from the logits at each token's own position"
        return Reading("shift", description, _SHIFT_REMEDY, options, rows)

    def _tokenizations(self, options: Mapping[str, Any]) -> Iterator[Reading]:
        def reading(description: str, prompts: IdRows | None, completions: IdRows | None) -> Reading:
            remedy = "Give both sides the same ids, and never tokenize a completion's text again."
            rows = self._score(options, prompts, completions)
            return Reading("tokenization", description, remedy, options, rows)

        if all(len(ids) > 1 for ids in self._prompts):
            shorter = [ids[1:] for ids in self._prompts]
            yield reading("those of prompts that lack their first token", shorter, None)
        if (first := self.server.bos_token_id) is not None and self._has_room(self._completions, 1):
            longer = [[first, *ids] for ids in self._prompts]
            yield reading(f"those of prompts with the id {first} before them", longer, None)
        for skips in (False, True):
            texts = [self._client.detokenize(ids, skip_special_tokens=skips) for ids in self._completions]
            again = [ids.tolist() for ids in self._client.tokenize(texts, bare=True)]
            if again != self._completions and all(again) and self._has_room(again, 0):
                yield reading("those of the completions' texts, tokenized again", None, again)

    def _has_room(self, completions: IdRows, more: int) -> bool:
        longest = max(len(prompt) + len(ids) for prompt, ids in zip(self._prompts, completions, strict=True))
        return longest + more <= self.server.limits.context_tokens
