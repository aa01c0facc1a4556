"""A channel with its keys, what its failures mean, and how long to bear with them."""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import os
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from . import _errors as errors
from ._loop import Result, in_order, submit, until_one_is_done
from ._schema import METHODS, pb

logger = logging.getLogger("lockstep_client")

# A server listens before it loads its model, so an address that has never answered is most likely wrong.
UNREACHED_SECONDS = 2
FIRST_DELAY_SECONDS, LONGEST_DELAY_SECONDS = 0.05, 1.0

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 200,
    # Notices a server that has vanished under a silent stream.
    "grpc.keepalive_time_ms": 30000,
    "grpc.http2.max_pings_without_data": 0,
    # A proxy that is set for downloads would otherwise get calls to 127.0.0.1 too.
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
}

_ERRORS: dict[str, type[errors.LockstepError]] = {
    "INVALID_ARGUMENT": errors.InvalidRequest,
    "RESOURCE_EXHAUSTED": errors.InvalidRequest,
    "NOT_FOUND": errors.NotFound,
    "UNIMPLEMENTED": errors.Unsupported,
    "FAILED_PRECONDITION": errors.Unsupported,
    "UNAUTHENTICATED": errors.Unauthenticated,
    "PERMISSION_DENIED": errors.Unauthenticated,
    "DEADLINE_EXCEEDED": errors.Timeout,
    "UNAVAILABLE": errors.Unavailable,
    "CANCELLED": errors.Unavailable,
}

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """PEM files: the authorities to trust in place of the public ones, and for mutual TLS an identity."""

    ca: AnyPath | None = None
    cert: AnyPath | None = None
    key: AnyPath | None = None


def _credentials(tls: Tls) -> Any:
    if (tls.cert is None) != (tls.key is None):
        raise ValueError("cert and key go together")
    files = (None if path is None else Path(path).read_bytes() for path in (tls.ca, tls.key, tls.cert))
    return grpc.ssl_channel_credentials(*files)


def _authorization(name: str, key: str | None) -> tuple[tuple[str, str], ...]:
    key = (key or "").removeprefix("\ufeff").strip()  # As read from a file.
    if not (key.isascii() and key.isprintable()):
        raise errors.InvalidRequest(f"{name}: must be one line of ASCII")
    return (("authorization", f"Bearer {key}"),) if key else ()


def _limit_reached(message: str, retry_after: float) -> errors.LimitReached:
    error = errors.LimitReached(message)
    error.retry_after = retry_after
    return error


class Connection:
    """`wait` and `run` are for the caller's thread. The other coroutines run on the package's loop."""

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None,
        admin_key: str | None,
        tls: bool | Tls,
        concurrency: int,
        patience: float,
        timeout: float | None,
    ) -> None:
        if address.startswith(("http://", "https://")):
            raise errors.InvalidRequest(f"address: give the gRPC port as HOST:PORT, not the URL {address}")
        if concurrency < 1:
            raise errors.InvalidRequest("concurrency: must be at least 1")
        with errors.checking("tls"):
            self._credentials = _credentials(Tls() if tls is True else tls) if tls else None
        self._keys = {
            "InferenceService": _authorization("api_key", api_key),
            "AdminService": _authorization("admin_key", admin_key),
        }
        self.address, self.patience, self.timeout = address, patience, timeout
        self.is_blocking = False
        self.was_reached = False
        self._concurrency, self._slots = concurrency, asyncio.Semaphore(concurrency)
        self._channels: dict[Any, Any] = {}  # By the API, grpc or grpc.aio.
        self._is_closed = False
        self._warned_at = self.progressed_at = -float("inf")
        self._held: dict[asyncio.Event, None] = {}  # Requests that the caller's limit refused, oldest first.

    async def wait(self, *futures: concurrent.futures.Future[Any]) -> None:
        """Until one of them is done."""
        if self.is_blocking:
            concurrent.futures.wait(futures, self.timeout, concurrent.futures.FIRST_COMPLETED)
        else:
            await until_one_is_done(futures, self.timeout)
        if not any(future.done() for future in futures):
            raise errors.Timeout(f"{self.address}: no result within {self.timeout} s")

    async def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Waits for work on the package's loop. An interrupt or a cancellation cancels it there."""
        future = submit(work)
        try:
            await self.wait(future)
            if future.cancelled():
                raise errors.LockstepError("the client is closed")
            if isinstance(error := future.exception(), errors.LockstepError):
                raise error.with_traceback(None)  # The loop's frames would tell the caller nothing.
            return future.result()
        finally:
            future.cancel()

    async def close(self) -> None:
        self._is_closed = True
        if grpc in self._channels:
            self._channels[grpc].close()
        if grpc.aio in self._channels:
            await self._channels[grpc.aio].close()

    def _method(self, api: Any, shape: str, name: str) -> Any:
        if self._is_closed:
            raise errors.LockstepError("the client is closed")
        if api not in self._channels:
            options = list(_CHANNEL_OPTIONS.items())
            if self._credentials:
                self._channels[api] = api.secure_channel(self.address, self._credentials, options)
            else:
                self._channels[api] = api.insecure_channel(self.address, options)
        method = METHODS[name]
        path, response = (
            f"/{method.containing_service.full_name}/{name}",
            getattr(pb, method.output_type.name),
        )
        return getattr(self._channels[api], shape)(path, response_deserializer=response.FromString)

    def start(self, name: str, request: Any, shape: str = "unary_unary") -> Any:
        """Gives gRPC's call."""
        key = self._keys[METHODS[name].containing_service.name]
        return self._method(grpc.aio, shape, name)(request.SerializeToString(), metadata=key)

    async def uploader(self) -> Callable[[Iterator[bytes]], Any]:
        """What starts an upload of encoded messages, which a thread of gRPC's takes, and gives its future.

        In grpc.aio, a write that meets the server's refusal replaces that with an internal error.
        """
        method = self._method(grpc, "stream_unary", "UploadWeights")
        return functools.partial(method.future, metadata=self._keys["AdminService"])

    @contextlib.contextmanager
    def translating(self, call: Any) -> Iterator[None]:
        """Raises our errors for gRPC's, and cancels the call unless it has ended."""
        try:
            yield
        except grpc.RpcError as failure:
            raise self._error_of(failure) from None
        finally:
            call.cancel()

    def _error_of(self, failure: Any) -> errors.LockstepError:
        code, details = failure.code().name, failure.details() or ""
        trailers = dict(tuple(failure.trailing_metadata() or ()))
        is_from_server = "x-request-id" in trailers
        if is_from_server or (
            isinstance(failure, grpc.aio.AioRpcError)
            and self._channels[grpc.aio].get_state() == grpc.ChannelConnectivity.READY
        ):
            self.was_reached = True
        if code == "FAILED_PRECONDITION" and details.startswith("fingerprint: "):
            return errors.FingerprintChanged(details)
        if code == "RESOURCE_EXHAUSTED" and trailers.get("retry-after", "").isdecimal():
            return _limit_reached(details, float(trailers["retry-after"]))
        # A proxy that loses its server resets the stream, or ends it without a status.
        if code in ("INTERNAL", "UNKNOWN") and not is_from_server:
            return errors.Unavailable(f"the call was cut off: {details}")
        return _ERRORS.get(code, errors.ServerError)(details or code)

    async def call(self, name: str, request: Any, patience: "Patience | None" = None) -> Any:
        """A call with one response."""

        async def attempt() -> Any:
            call = self.start(name, request)
            with self.translating(call):
                response = await call
            self.was_reached = True
            self.note_progress()
            self.pass_place_on()
            return response

        return await (patience or Patience(self)).repeat(attempt)

    async def for_prompts(self, count: int, work: Callable[[int], Awaitable[Result]]) -> list[Result]:
        async def in_slot(index: int) -> Result:
            async with self._slots:
                try:
                    return await work(index)
                except errors.LockstepError as error:
                    if count > 1 and isinstance(error, errors.InvalidRequest | errors.ServerError):
                        error.prompt_index = index
                    raise

        return await in_order(count, in_slot, self._concurrency)

    def note_progress(self) -> None:
        self.progressed_at = time.monotonic()

    def pass_place_on(self) -> None:
        """A request has ended, so a limit on open requests has room for another."""
        if turn := next(iter(self._held), None):
            del self._held[turn]
            turn.set()

    async def await_place(self, seconds: float) -> None:
        turn = asyncio.Event()
        self._held[turn] = None
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(turn.wait(), seconds)
        finally:
            self._held.pop(turn, None)

    def warn(self, error: Exception, seconds: float) -> None:
        """Once for all the requests that an outage holds up."""
        if time.monotonic() - self._warned_at > seconds:
            self._warned_at = time.monotonic()
            logger.warning("%s: %s; trying again for up to %g s", self.address, error, seconds)


class Patience:
    """Bears with an unavailable server, for a time that starts anew whenever a request gets further."""

    def __init__(self, connection: Connection, seconds: float | None = None) -> None:
        """With `seconds`, the server is expected to be absent at first."""
        self._connection = connection
        self._expects_absence = seconds is not None
        self._seconds = connection.patience if seconds is None else seconds
        self._since: float | None = None

    def renew(self) -> None:
        self._since = None

    async def wait(self, error: errors.Unavailable) -> None:
        """Returns when it is time for another attempt, or raises."""
        connection, now = self._connection, time.monotonic()
        self._since = now if self._since is None else self._since
        if isinstance(error, errors.LimitReached):
            # It may well be waiting for the client's own requests.
            await self._wait_for_limit(error, now - max(self._since, connection.progressed_at))
            return
        waited = now - self._since
        if not (connection.was_reached or self._expects_absence):
            if waited >= min(self._seconds, UNREACHED_SECONDS):
                raise errors.Unavailable(f"no server answers at {connection.address}: {error}") from None
        elif waited >= self._seconds:
            raise errors.Unavailable(f"{connection.address}: gave up after {waited:.0f} s: {error}") from None
        elif waited > LONGEST_DELAY_SECONDS and not self._expects_absence:
            connection.warn(error, self._seconds)
        delay = min(FIRST_DELAY_SECONDS + waited / 2, LONGEST_DELAY_SECONDS)
        await asyncio.sleep(delay * _jitter.uniform(0.5, 1))

    async def _wait_for_limit(self, error: errors.LimitReached, waited: float) -> None:
        connection = self._connection
        if waited + error.retry_after > self._seconds:
            message = f"{connection.address}: gave up after {waited:.0f} s: {error}"
            raise _limit_reached(message, error.retry_after) from None
        if waited > LONGEST_DELAY_SECONDS or error.retry_after > LONGEST_DELAY_SECONDS:
            connection.warn(error, self._seconds)
        await connection.await_place(error.retry_after + LONGEST_DELAY_SECONDS * _jitter.uniform(0.05, 0.5))

    async def repeat(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        while True:
            try:
                return await attempt()
            except errors.Unavailable as error:
                await self.wait(error)


_jitter = random.Random()  # Not the module's generator, which a trainer has seeded for itself.
