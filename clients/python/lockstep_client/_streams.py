"""Runs one prompt's request to its end, over as many streams as that takes."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from . import _reading as reading
from ._connection import Connection, Patience
from ._errors import FingerprintChanged, Unavailable
from ._loop import together
from ._results import Completion, Experts, Score
from ._schema import pb

Take = Callable[[Any], Awaitable[None]]

_OF_A_BRANCH = {"tokens", "text", "reasoning", "tool_calls", "finish_reason", "total"}


class Pin:
    """Keeps requests to one fingerprint: the one demanded, or else the first that any of them meets."""

    def __init__(self, fingerprint: str) -> None:
        self.fingerprint = fingerprint

    def check(self, found: str) -> None:
        self.fingerprint = self.fingerprint or found
        if found != self.fingerprint:
            raise FingerprintChanged(f'fingerprint: "{self.fingerprint}", but this server\'s is "{found}"')


def _copy(request: Any) -> Any:
    copy = type(request)()
    copy.CopyFrom(request)
    return copy


class _Reply:
    def __init__(self, connection: Connection, request: Any, pin: Pin, experts: Experts | None) -> None:
        self._connection, self._request, self._pin, self._experts = connection, request, pin, experts
        self._request.logprobs.SetInParent()
        self._prompt: list[Any] = []
        self._branches: dict[int, list[Any]] = defaultdict(list)  # The messages of each choice or item.
        self.usage = pb.Usage()

    async def _read(self, method: str, request: Any, patience: Patience, take: Take) -> None:
        """Reads one stream. `take` gets the messages that belong to a choice or an item."""
        request.fingerprint = self._pin.fingerprint
        call = self._connection.start(method, request, "unary_stream")
        has_ended = False
        with self._connection.translating(call):
            async for message in call:
                self._connection.note_progress()
                if message.fingerprint:
                    self._connection.was_reached = True
                    self._pin.check(message.fingerprint)
                if message.prompt_tokens:
                    self._add_to_prompt(message.prompt_tokens, patience)
                if any(field.name in _OF_A_BRANCH for field, _ in message.ListFields()):
                    await take(message)
                if message.HasField("usage"):
                    self._add_usage(message.usage)
                    has_ended = True
        if not has_ended:
            raise Unavailable("the stream was cut short")
        self._connection.pass_place_on()

    def _add_to_prompt(self, tokens: Sequence[Any], patience: Patience) -> None:
        for token in tokens:
            if not self._prompt or token.position > self._prompt[-1].position:  # Else it is sent again.
                self._prompt.append(token)
                patience.renew()

    def _add_usage(self, usage: Any) -> None:
        self.usage.prompt_tokens = usage.prompt_tokens
        self.usage.cached_prompt_tokens = max(self.usage.cached_prompt_tokens, usage.cached_prompt_tokens)
        for name in ("completion_tokens", "drafted_tokens", "accepted_draft_tokens", "reasoning_tokens"):
            setattr(self.usage, name, getattr(self.usage, name) + getattr(usage, name))

    def _known(self, prompt: Sequence[Any]) -> dict[str, Any]:
        return {"fingerprint": self._pin.fingerprint, "prompt": reading.prompt_tokens(prompt, self._experts)}


class Generation(_Reply):
    """Its request must have a seed, and a chat its time, so that any server can pick it up."""

    async def completions(self) -> list[Completion]:
        async def keep(message: Any) -> None:
            self._branches[message.index].append(message)

        if self._request.best_of > max(self._request.n, 1):
            await self._run_best_of(keep)
            order = list(self._branches)
        else:
            await self._run(keep)
            order = sorted(self._branches)
        known = self._known(self._prompt) | {"seed": self._request.seed}
        return [reading.completion(self._branches[index], self._experts, **known) for index in order]

    async def stream(self, give: Callable[[Completion], Awaitable[None]]) -> None:
        known: dict[str, Any] = {}

        async def convert(message: Any) -> None:
            if not known:
                known.update(self._known(self._prompt), seed=self._request.seed)
            await give(reading.completion([message], self._experts, **known))

        await self._run(convert)

    async def _run_best_of(self, take: Take) -> None:
        """No choice can be picked up by itself, since all compete."""
        patience = Patience(self._connection)

        async def attempt() -> None:
            self._branches.clear()
            await self._read("Generate", self._request, patience, take)

        await patience.repeat(attempt)

    async def _run(self, take: Take) -> None:
        ids: dict[int, list[int]] = defaultdict(list)
        ended: set[int] = set()

        async def follow(request: Any) -> None:
            indices = range(request.first_index, request.first_index + max(request.n, 1))
            patience = Patience(self._connection)

            async def note(message: Any) -> None:
                ids[message.index] += [token.id for token in message.tokens]
                if message.finish_reason:
                    ended.add(message.index)
                patience.renew()
                await take(message)

            while True:
                try:
                    return await self._read("Generate", request, patience, note)
                except Unavailable as error:
                    if ended.issuperset(indices):
                        return None  # Only the status is lost.
                    await patience.wait(error)
                if len(indices) == 1:
                    request.resume_token_ids[:] = ids[indices[0]]
                elif ids:  # A request resumes only one choice.
                    return await together(follow(alone(index)) for index in indices if index not in ended)

        def alone(index: int) -> Any:
            request = _copy(self._request)
            request.n, request.best_of, request.first_index = 1, 0, index
            request.resume_token_ids[:] = ids[index]
            return request

        await follow(self._request)
        self.usage.completion_tokens = sum(map(len, ids.values()))


class Scoring(_Reply):
    async def scores(self) -> list[Score]:
        """One for each item, or without items one that has only the prompt."""
        count = len(self._request.items)
        patience = Patience(self._connection)
        done: dict[int, list[Any]] = {}

        async def attempt() -> None:
            request, places = self._rest(done)
            self._branches.clear()

            async def keep(message: Any) -> None:
                self._branches[message.index].append(message)
                if message.HasField("total") and places[message.index] not in done:
                    done[places[message.index]] = self._branches.pop(message.index)
                    patience.renew()

            if places or not count:
                await self._read("Score", request, patience, keep)

        await patience.repeat(attempt)
        known = self._known(self._prompt)
        scores = [reading.score(done.get(place, []), self._experts, **known) for place in range(count or 1)]
        self.usage.completion_tokens = sum(len(score.token_ids) for score in scores)
        return scores

    def _rest(self, done: dict[int, list[Any]]) -> tuple[Any, list[int]]:
        """A request for the items that are left, and their places in the first."""
        places = list(range(len(self._request.items)))
        # With -1 the longest item decides where the prompt is cut, so none may be left out.
        if not done or self._request.prompt.truncate_prompt_tokens == -1:
            return self._request, places
        request, places = _copy(self._request), [place for place in places if place not in done]
        del request.items[:]
        request.items.extend(self._request.items[place] for place in places)
        return request, places
