"""The calls. AsyncClient has the implementation, and Client runs its coroutines without a loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec

import numpy as np

from . import _reading as reading
from ._connection import AnyPath, Connection, Patience, Tls
from ._errors import InvalidRequest, checking
from ._loop import Result, finish, submit
from ._options import (
    ClassifyOptions,
    GenerateOptions,
    ScoreOptions,
    StreamOptions,
    Template,
    TokenizeOptions,
    seeds_of,
)
from ._prompts import (
    Continuation,
    Ids,
    Prompt,
    Prompts,
    continuation_message,
    id_list,
    listed,
    plain,
    prompt_message,
    prompt_messages,
)
from ._results import Batch, Classification, Completion, Experts, Integers, Item, Loaded, ModelInfo, Score
from ._schema import enum_number, pb
from ._streams import Generation, Pin, Scoring
from ._tensors import Weights
from ._uploads import adapter_entries, model_entries, upload

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Arguments = ParamSpec("Arguments")

QUEUED_PARTS = 64  # Of a stream. Past them, the server pauses the request until the caller reads on.


class AsyncClient:
    """A client for asyncio, which any number of tasks and loops may share. It connects at its first call.

    address: HOST:PORT of the server's gRPC port.
    api_key: for generating, scoring and the like.
    admin_key: for new weights, adapters and pausing.
    tls: True to trust the public authorities, or the files of a Tls.
    concurrency: the most prompts that all calls together have open at the server. Streams do not count.
    patience: for how many seconds without progress a request bears with a restarting or busy server.
    timeout: the most seconds to wait for a call's result, a stream's next part or an upload's next message.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        tls: bool | Tls = False,
        concurrency: int = 256,
        patience: float = 60,
        timeout: float | None = None,
    ) -> None:
        self._connection = Connection(
            address,
            api_key=api_key,
            admin_key=admin_key,
            tls=tls,
            concurrency=concurrency,
            patience=patience,
            timeout=timeout,
        )

    async def generate(
        self,
        prompts: Prompts,
        *,
        seed: int | Ids | None = None,
        mixed_fingerprints: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Batch[Completion]:
        """Gives `n` choices for each prompt, which is text, token ids or a list of messages.

        The first prompt gets `seed`, and each other a seed derived from that and its place, so that samples
        are independent and the call can be repeated. A list gives each prompt its own.

        If the weights change during the call, it raises FingerprintChanged. With `mixed_fingerprints`, each
        prompt runs on the weights that it begins with, and its results say which those were.
        """
        template = Template(pb.GenerateRequest, GenerateOptions, options)
        messages = prompt_messages(prompts)
        seeds = seeds_of(seed, len(messages))

        async def run(index: int, pin: Pin, experts: Experts | None) -> tuple[list[Completion], Any]:
            request = template.request(messages[index], seed=seeds[index])
            generation = Generation(self._connection, request, pin, experts)
            return await generation.completions(), generation.usage

        return await self._batch(template, len(messages), mixed_fingerprints, run)

    async def stream(
        self, prompt: Prompt, *, seed: int | None = None, **options: Unpack[StreamOptions]
    ) -> AsyncGenerator[Completion, None]:
        """Yields the parts of one prompt's choices as they arrive. Closing it cancels the request."""
        template = Template(pb.GenerateRequest, StreamOptions, options)
        with checking("prompt"):
            message = prompt_message(prompt)
        request = template.request(message, seed=seeds_of(seed, 1)[0])
        pin, experts = Pin(request.fingerprint), await self._experts(template)
        parts: asyncio.Queue[Completion | None] = asyncio.Queue()
        room = asyncio.Semaphore(QUEUED_PARTS)

        async def give(part: Completion) -> None:
            await room.acquire()
            parts.put_nowait(part)

        async def produce() -> None:
            try:
                await Generation(self._connection, request, pin, experts).stream(give)
            finally:
                parts.put_nowait(None)

        async def take() -> Completion | None:
            if (part := await parts.get()) is None:
                await asyncio.wrap_future(producer)
            room.release()
            return part

        producer = submit(produce())
        try:
            while part := await self._connection.run(take()):
                yield part
        finally:
            producer.cancel()

    async def score(
        self,
        prompts: Prompts,
        continuations: Continuation | Iterable[Continuation] | None = None,
        *,
        selected_ids: Sequence[Any] | None = None,
        mixed_fingerprints: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Batch[Score]:
        """Gives the logprobs of known continuations: the bits that `generate` gives with the same options.

        Each prompt has the same number of continuations, in the order of `generate`'s results, and is
        computed once for them. Without any, each result has only its `prompt`, scored from its start.
        `selected_ids` has for each continuation a list of ids for each token, such as a student's top ids.
        """
        template = Template(pb.ScoreRequest, ScoreOptions, options)
        messages = prompt_messages(prompts)
        items = _score_items(continuations, selected_ids)
        each, over = divmod(len(items), len(messages) or 1)
        if continuations is None:
            template.shared.logprobs.prompt_from = options.get("prompt_logprobs_from") or 0
        elif over or bool(items) != bool(messages):
            raise InvalidRequest(f"continuations: {len(items)} cannot be shared by {len(messages)} prompts")

        async def run(index: int, pin: Pin, experts: Experts | None) -> tuple[list[Score], Any]:
            request = template.request(messages[index], items=items[index * each : (index + 1) * each])
            scoring = Scoring(self._connection, request, pin, experts)
            return await scoring.scores(), scoring.usage

        return await self._batch(template, len(messages), mixed_fingerprints, run)

    async def classify(
        self, prompts: Prompts, *, bare: bool | None = None, **options: Unpack[ClassifyOptions]
    ) -> Classification:
        """Gives the outputs of a reward model or a classifier for each prompt, all from the same weights.

        `bare` is as for `tokenize`. By default a chat is bare, as reward models are trained, and text is not.
        """
        template = Template(pb.ScoreRequest, ClassifyOptions, options)  # Which has these fields too.
        messages, shared = prompt_messages(prompts), template.shared
        pin = Pin(shared.fingerprint)

        async def run(index: int) -> Any:
            request = pb.ClassifyRequest(
                model=shared.model,
                fingerprint=pin.fingerprint,
                prompts=[template.request(messages[index]).prompt],
                cache_salt=shared.cache_salt,
                priority=shared.priority,
                bare=bare,
                tools=shared.tools if shared.HasField("tools") else None,
            )
            try:
                response = await self._connection.call("Classify", request)
            except InvalidRequest as error:
                raise InvalidRequest(str(error).replace("prompts[0]", "prompt", 1)) from None
            pin.check(response.fingerprint)
            return response.results[0]

        results = await self._connection.run(self._connection.for_prompts(len(messages), run))
        shape = len(results), len(results[0].logits if results else (await self.model_info()).labels)
        return Classification(
            logits=np.array([each.logits[:] for each in results], np.float32).reshape(shape),
            probabilities=np.array([each.probabilities[:] for each in results], np.float32).reshape(shape),
            prompt_tokens=np.array([each.prompt_tokens for each in results], np.int64),
            fingerprint=pin.fingerprint,
            time_unix_seconds=template.time_unix_seconds,
        )

    async def tokenize(
        self, prompts: Prompts, *, bare: bool = False, **options: Unpack[TokenizeOptions]
    ) -> list[Integers]:
        """Gives each prompt's ids. `bare` adds no special token to text, nor a chat's generation prompt."""
        template = Template(pb.TokenizeRequest, TokenizeOptions, options)
        messages = prompt_messages(prompts)

        async def run(index: int) -> Integers:
            response = await self._connection.call("Tokenize", template.request(messages[index], bare=bare))
            return np.array(response.token_ids[:], np.int64)

        return await self._connection.run(self._connection.for_prompts(len(messages), run))

    async def detokenize(self, token_ids: Ids, *, skip_special_tokens: bool = False) -> str:
        """Gives the text of one list of ids."""
        with checking("token_ids"):
            ids = id_list(token_ids)
        response = await self._call("Detokenize", token_ids=ids, skip_special_tokens=skip_special_tokens)
        return str(response.text)

    async def model_info(self, model: str | None = None) -> ModelInfo:
        """Describes the served model. With an adapter's name, it has that adapter's fingerprint."""
        return reading.model_info(await self._call("GetModel", model=model))

    async def wait_until_ready(self, seconds: float = 600) -> ModelInfo:
        """Waits for a server that may not even listen yet, as when a job starts both it and the trainer."""
        call = self._connection.call("GetModel", pb.GetModelRequest(), Patience(self._connection, seconds))
        return reading.model_info(await self._connection.run(call))

    async def push_weights(
        self, weights: Weights, *, partial: bool = False, drain_seconds: int | None = None
    ) -> Loaded:
        """Replaces the model's weights with those of a module, a state_dict or pairs of names and tensors.

        They take effect together or not at all. With `partial`, the tensors that are left out keep their
        values. Earlier requests get `drain_seconds` to finish. If any is a DTensor, see `join_push`.
        """
        with contextlib.ExitStack() as files:
            entries = model_entries(weights, partial, files)
            response = await upload(self._connection, entries, partial=partial, drain_seconds=drain_seconds)
        return reading.record(Loaded, response)

    async def push_adapter(
        self, name: str, adapter: Weights | AnyPath, config: Any = None, *, drain_seconds: int | None = None
    ) -> Loaded:
        """Serves a LoRA adapter to the calls that give `model=name`, in place of any that had this name.

        It is a PeftModel's active adapter, a folder on this machine, or tensors with a `config`: a
        LoraConfig, or adapter_config.json as a dict or as text.
        """
        if not name:
            raise InvalidRequest("name: must not be empty")  # The upload would be the model's own weights.
        with contextlib.ExitStack() as files:
            entries, text = adapter_entries(adapter, config, files)
            terms = {"adapter": name, "adapter_config_json": text, "drain_seconds": drain_seconds}
            return reading.record(Loaded, await upload(self._connection, entries, **terms))

    async def load_weights(self, folder: AnyPath, *, drain_seconds: int | None = None) -> Loaded:
        """Replaces the model's weights with those of a folder within the server's --weights-dir."""
        response = await self._call("LoadWeights", folder=os.fspath(folder), drain_seconds=drain_seconds)
        return reading.record(Loaded, response)

    async def load_adapter(self, name: str, folder: AnyPath, *, drain_seconds: int | None = None) -> Loaded:
        """Serves the adapter in a folder within the server's --weights-dir under this name."""
        fields = {"name": name, "folder": os.fspath(folder), "drain_seconds": drain_seconds}
        return reading.record(Loaded, await self._call("LoadAdapter", **fields))

    async def unload_adapter(self, name: str) -> None:
        """Its running requests finish, and later ones raise NotFound."""
        await self._call("UnloadAdapter", name=name)

    async def pause(self, mode: Literal["keep", "wait", "abort"] = "keep") -> None:
        """Holds new requests until `resume`. Running ones go on, are waited for, or are broken off."""
        with checking("mode"):
            number = enum_number("PauseMode", mode)
        await self._call("Pause", mode=number)

    async def resume(self) -> None:
        """Lets the requests that `pause` held run, on the weights of now."""
        await self._call("Resume")

    async def close(self) -> None:
        """Cancels all open calls."""
        await self._connection.run(self._connection.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: str, **fields: Any) -> Any:
        request = getattr(pb, f"{method}Request")()
        for name, value in fields.items():
            with checking(name):
                request.MergeFrom(type(request)(**{name: value}))
        return await self._connection.run(self._connection.call(method, request))

    async def _experts(self, template: Template) -> Experts | None:
        return (await self.model_info()).experts if template.shared.return_routed_experts else None

    async def _batch(
        self,
        template: Template,
        count: int,
        mixed_fingerprints: bool,
        run: Callable[[int, Pin, Experts | None], Coroutine[Any, Any, tuple[list[Item], Any]]],
    ) -> Batch[Item]:
        demanded, experts = template.shared.fingerprint, await self._experts(template)
        pin = Pin(demanded)
        work = self._connection.for_prompts(
            count, lambda index: run(index, Pin(demanded) if mixed_fingerprints else pin, experts)
        )
        replies = await self._connection.run(work)
        usage = reading.total_usage([usage for _, usage in replies])
        return Batch([item for items, _ in replies for item in items], usage, template.time_unix_seconds)


def _score_items(continuations: Any, selected_ids: Sequence[Any] | None) -> list[Any]:
    items = []
    with checking("continuations"):
        given = [] if continuations is None else listed(continuations)
    for index, continuation in enumerate(given):
        with checking(f"continuations[{index}]"):
            items.append(pb.ScoreItem(continuation=continuation_message(continuation)))
    if selected_ids is not None:
        with checking("selected_ids"):
            if len(selected_ids) != len(items):
                raise ValueError(f"{len(selected_ids)} entries for {len(items)} continuations")
            for item, lists in zip(items, selected_ids, strict=True):
                item.selected_ids.extend(pb.TokenIds(ids=id_list(ids)) for ids in plain(lists))
    return items


def _blocking(
    method: Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate[Client, Arguments], Result]:
    @functools.wraps(method)
    def call(self: Client, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return finish(method(self._calls, *args, **kwargs))

    return call


class Client:
    """A client whose calls block, which any number of threads may share. AsyncClient has the arguments."""

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        tls: bool | Tls = False,
        concurrency: int = 256,
        patience: float = 60,
        timeout: float | None = None,
    ) -> None:
        self._calls = AsyncClient(
            address,
            api_key=api_key,
            admin_key=admin_key,
            tls=tls,
            concurrency=concurrency,
            patience=patience,
            timeout=timeout,
        )
        self._calls._connection.is_blocking = True

    generate = _blocking(AsyncClient.generate)
    score = _blocking(AsyncClient.score)
    classify = _blocking(AsyncClient.classify)
    tokenize = _blocking(AsyncClient.tokenize)
    detokenize = _blocking(AsyncClient.detokenize)
    model_info = _blocking(AsyncClient.model_info)
    wait_until_ready = _blocking(AsyncClient.wait_until_ready)
    push_weights = _blocking(AsyncClient.push_weights)
    push_adapter = _blocking(AsyncClient.push_adapter)
    load_weights = _blocking(AsyncClient.load_weights)
    load_adapter = _blocking(AsyncClient.load_adapter)
    unload_adapter = _blocking(AsyncClient.unload_adapter)
    pause = _blocking(AsyncClient.pause)
    resume = _blocking(AsyncClient.resume)
    close = _blocking(AsyncClient.close)

    def stream(
        self, prompt: Prompt, *, seed: int | None = None, **options: Unpack[StreamOptions]
    ) -> Generator[Completion, None, None]:
        """Yields the parts of one prompt's choices as they arrive. Closing it cancels the request."""
        parts = self._calls.stream(prompt, seed=seed, **options)
        try:
            while part := finish(anext(parts, None)):
                yield part
        finally:
            finish(parts.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
