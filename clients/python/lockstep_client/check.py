"""Finds out why a trainer's logprobs differ from the server's.

Scoring gives the bits that generating gave, so each guess at what the trainer computes can be put to the
server, and is right if the gap closes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ._client import Client
from ._errors import InvalidRequest, checking
from ._experiments import Experiments, Reading, Rows, differences, largest, spread
from ._options import ScoreOptions
from ._prompts import Ids, Prompts, id_list, listed, plain
from ._results import ModelInfo

if TYPE_CHECKING:
    from typing_extensions import Unpack

Cause = Literal[
    "mode", "temperature", "tokenization", "shift", "stale_weights", "rounded_weights", "precision", "unknown"
]

# A guess that leaves a gap counts if it divides the gap's root mean square by this much.
CONVINCING = 3
# Of guesses that fit about equally well, the first is the simpler.
ABOUT_EQUAL = 1.25
# A guess that leaves a root mean square above this, in nats, explains nothing.
MOST_LEFT = 2.0


@dataclass(frozen=True)
class Finding:
    cause: Cause
    evidence: str
    remedy: str
    is_proven: bool = True
    """False if the cause is present, but no experiment showed that it makes this gap."""

    def __str__(self) -> str:
        doubt = "" if self.is_proven or self.cause == "unknown" else ", probably"
        return f"{self.cause}{doubt}: {self.evidence} {self.remedy}"


@dataclass(frozen=True)
class Report:
    gap: float
    """The largest |log ratio| of any token. Infinite if the two sides' counts of tokens differ."""
    mean_gap: float
    tokens: int
    findings: list[Finding]
    """Empty exactly if the gap is within the tolerance."""
    temperature: float | None = None
    """With that cause: the one that fits."""

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def causes(self) -> list[Cause]:
        return [finding.cause for finding in self.findings]

    def __str__(self) -> str:
        head = f"The |log ratio| of {self.tokens} tokens is up to {self.gap:.2g}, mean {self.mean_gap:.2g}."
        if math.isinf(self.gap):
            head = "The two sides differ in their counts of tokens, or in which tokens are possible."
        return "\n- ".join([head + (" They agree." if self.ok else ""), *map(str, self.findings)])


def check(
    client: Client,
    prompts: Prompts,
    completions: Iterable[Ids],
    logprobs: Iterable[Any],
    *,
    sampled: Iterable[Any] | None = None,
    trainer_ids: Iterable[Ids] | None = None,
    push: Callable[[], object] | None = None,
    tolerance: float = 1e-3,
    **options: Unpack[ScoreOptions],
) -> Report:
    """Compares a trainer's `logprobs` of `completions` with the server's, and names the cause of a gap.

    prompts, completions, options: as `Client.score` takes them, with the options of the rollouts.
    logprobs: a row for each completion, with a number for each of its tokens and no padding.
    sampled: the logprobs that you kept from the rollouts. Default: the server's `unfiltered_logprobs`.
    trainer_ids: the ids that the trainer ran for each completion, its prompt's first, without padding.
    push: sends the trainer's weights to the server. It is called only if nothing else explains the gap, and
        is the experiment that tells stale weights from rounded ones. Without it, the server is left as it is.
    fingerprint: that of your last push. Another is a finding here, not an error.
    """
    with checking("completions"):
        completion_ids = [id_list(ids) for ids in listed(completions)]
    theirs = _rows("logprobs", logprobs, len(completion_ids))
    kept = None if sampled is None else _rows("sampled", sampled, len(completion_ids))
    if not tolerance >= 0:
        raise InvalidRequest("tolerance: must be 0 or more")
    experiments = Experiments(client, prompts, completion_ids, options)

    errors = differences(theirs, experiments.usual().rows if kept is None else kept)
    inquiry = _Inquiry(experiments, theirs, tolerance)
    if largest(errors) > tolerance:
        inquiry.run(kept, trainer_ids, push, options.get("fingerprint"))
    tokens = sum(map(len, theirs))
    return Report(largest(errors), float(errors.mean()), tokens, inquiry.findings, inquiry.temperature)


def _rows(name: str, given: Iterable[Any], count: int) -> Rows:
    with checking(name):
        rows = [np.array(plain(row), np.float64) for row in given]
        if len(rows) != count or not rows or any(row.ndim != 1 or not len(row) for row in rows):
            raise ValueError(
                f"expected a row of numbers for each of the {count} completions, and at least one"
            )
        if any(np.isnan(row).any() for row in rows):
            raise ValueError("has NaN")
    return rows


class _Inquiry:
    def __init__(self, experiments: Experiments, theirs: Rows, tolerance: float) -> None:
        self._experiments, self._theirs, self._tolerance = experiments, theirs, tolerance
        self.findings: list[Finding] = []
        self.temperature: float | None = None

    def run(
        self,
        kept: Rows | None,
        trainer_ids: Iterable[Ids] | None,
        push: Callable[[], object] | None,
        last_push: str | None,
    ) -> None:
        ours = self._identify_ours(kept)
        if trainer_ids is not None and (evidence := self._experiments.adopt(trainer_ids, self._theirs)):
            self.findings.append(Finding("tokenization", evidence, "Give both sides the same ids."))
            ours = self._experiments.repeat(ours)
        best = self._best(self._theirs, ours, self._experiments.guesses(self._theirs, ours))

        is_replaced = bool(last_push) and last_push != self._experiments.server.fingerprint
        is_fresh = False
        if push and not self._fits(self._theirs, best):
            ours, best = self._try_pushing(push, ours, best)
            is_fresh = True
        if best is not ours:
            self._name_difference(ours, best)
        if not self._fits(self._theirs, best) and is_replaced and not is_fresh:
            self.findings.append(_other_weights(self._experiments.server, last_push))
        elif not self._fits(self._theirs, best):
            self._blame_numbers(best, is_fresh)
        elif not self.findings:
            evidence = "Each side is within the tolerance of the server's numbers, but not of the other."
            self._suspect("unknown", evidence, "The tolerance may be too tight.")

    def _fits(self, rows: Rows, reading: Reading) -> bool:
        return largest(differences(rows, reading.rows)) <= self._tolerance

    def _best(self, rows: Rows, default: Reading, guesses: Iterator[Reading]) -> Reading:
        """Runs no more experiments than it must."""
        if self._fits(rows, default):
            return default
        tried = []
        for guess in guesses:
            if self._fits(rows, guess):
                return guess
            tried.append((spread(rows, guess.rows), guess))
        least = min((left for left, _ in tried), default=math.inf)
        if least > MOST_LEFT or least * CONVINCING >= spread(rows, default.rows):
            return default
        return next(guess for left, guess in tried if left <= least * ABOUT_EQUAL)

    def _identify_ours(self, kept: Rows | None) -> Reading:
        usual = self._experiments.usual()
        if kept is None:
            return usual
        if any(len(row) != len(own) for row, own in zip(kept, usual.rows, strict=True)):
            raise InvalidRequest("sampled: each row must have a number for each token of its completion")
        best = self._best(kept, usual, self._experiments.distributions(kept))
        if not self._fits(kept, best):
            evidence = (
                "Scoring gives a rollout's own bits, but no mode or temperature gives the sampled logprobs. "
                "So they came from other weights than the server has now, or from other prompts or options."
            )
            remedy = "Sample after each push, and give generate that push's fingerprint."
            self._suspect("stale_weights", evidence, remedy)
        return best

    def _try_pushing(
        self, push: Callable[[], object], ours: Reading, best: Reading
    ) -> tuple[Reading, Reading]:
        push()
        if not self._experiments.refresh():
            return ours, best
        before = spread(self._theirs, best.rows)
        ours = self._experiments.repeat(ours)
        best = self._best(self._theirs, ours, self._experiments.guesses(self._theirs, ours))
        if self._fits(self._theirs, best) or spread(self._theirs, best.rows) * ABOUT_EQUAL < before:
            left = largest(differences(self._theirs, best.rows))
            evidence = f"A push changed the server's fingerprint, and left a gap of {left:.2g}."
            self.findings = [each for each in self.findings if each.cause != "stale_weights"]
            self.findings.append(Finding("stale_weights", evidence, _PUSH_REMEDY))
        return ours, best

    def _name_difference(self, ours: Reading, theirs: Reading) -> None:
        left = largest(differences(self._theirs, theirs.rows))
        evidence = f"To within {left:.2g}, the trainer's logprobs are {theirs.description}."
        culprit = ours if ours.cause == "temperature" and theirs.cause == "mode" else theirs
        if culprit.cause in ("mode", "temperature"):
            evidence += f" They were compared with {ours.description}."
        self.temperature = culprit.fitted_temperature
        self.findings.append(Finding(culprit.cause, evidence, culprit.remedy))

    def _blame_numbers(self, best: Reading, is_fresh: bool) -> None:
        """No gap is too large for rounding, which can swallow the optimizer's steps whole."""
        server, usual = self._experiments.server, self._experiments.usual()
        gap = largest(differences(self._theirs, best.rows))
        if math.isinf(gap):
            evidence = "The counts of tokens differ, or one side rules a token out, and no guess explains it."
            self._suspect("unknown", evidence, "Strip any padding, and give `trainer_ids`.")
            return
        if best.cause == "mode" and spread(self._theirs, usual.rows) < spread(self._theirs, best.rows):
            evidence = (
                f"The logprobs were compared with {best.description}, but the unfiltered ones are closer."
            )
            self._suspect("mode", evidence, usual.remedy)
        roundings = list(_roundings(server))
        untested = "" if is_fresh else " Give `push` to rule out stale weights."
        for cause, evidence, remedy in roundings:
            self._suspect(cause, evidence, remedy + untested)
        if not roundings:
            evidence = f"No mode, temperature, shift or tokenization explains a gap of {gap:.2g}."
            self._suspect(
                "unknown", evidence, " ".join(_next_steps(server, self._experiments.model, is_fresh))
            )

    def _suspect(self, cause: Cause, evidence: str, remedy: str) -> None:
        self.findings.append(Finding(cause, evidence, remedy, is_proven=False))


_PUSH_REMEDY = "Push after each step of the optimizer, and give generate that push's fingerprint."


def _other_weights(server: ModelInfo, last_push: str | None) -> Finding:
    for adapter in server.adapters:
        if adapter.fingerprint == last_push:
            evidence = "Your last push is an adapter that was not asked for."
            return Finding("stale_weights", evidence, f"Give generate and check model={adapter.name!r}.")
    evidence = f"The server has the fingerprint {server.fingerprint}, not your last push's."
    return Finding("stale_weights", evidence, _PUSH_REMEDY)


def _roundings(server: ModelInfo) -> Iterator[tuple[Cause, str, str]]:
    if server.rounded_values:
        remedy = "Serve with --dtype f32." if server.dtype != "f32" else "Multiply in f32, on a CPU."
        yield (
            "rounded_weights",
            f"The server rounded {server.rounded_values:,} values of the last push.",
            remedy,
        )
    if server.quantize != "none":
        yield "rounded_weights", f"The server quantises to {server.quantize}.", "Serve without --quantize."
    if server.activations != "f32" or server.kv_cache_type != "f32":
        evidence = f"The server multiplies in {server.activations}, and caches in {server.kv_cache_type}."
        yield "precision", evidence, "Only a CPU with --activations f32 --kv-cache-type f32 is closer."


def _next_steps(server: ModelInfo, model: str | None, is_fresh: bool) -> Iterator[str]:
    if server.adapters and not model:
        yield "If you train one of the server's adapters, give its name as `model`, to generate too."
    if is_fresh:
        yield "The server has the weights that were just pushed."
    elif server.rounded_values is None and server.dtype != "f32":
        yield f"The weights may be stale, or rounded to {server.dtype} at the start: give `push` to find out."
    else:
        yield "The weights may be stale: give `push` to find out."
    yield "Look at the trainer too: its precision, dropout, padding, configuration and an adapter's base."
