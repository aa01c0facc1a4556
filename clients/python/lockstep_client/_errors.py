"""What a call raises."""

import contextlib
from collections.abc import Iterator


class LockstepError(Exception):
    """The base of all. If one of a call's prompts failed, `prompt_index` says which."""

    prompt_index: int | None = None

    def __str__(self) -> str:
        return ("" if self.prompt_index is None else f"prompt {self.prompt_index}: ") + super().__str__()


class InvalidRequest(LockstepError, ValueError):
    """An argument is malformed, out of range or over a limit. The message names it, or its field."""


class NotFound(LockstepError):
    """The server has no such model, adapter or folder."""


class Unsupported(LockstepError):
    """This model, or a server with these flags, cannot do what was asked."""


class Unauthenticated(LockstepError):
    """The server demands a key, or another one."""


class Unavailable(LockstepError):
    """The server stayed out of reach, busy or unready for longer than the client's patience."""


class LimitReached(Unavailable):
    """A limit of this caller's outlasts the client's patience. `retry_after` is the server's advice."""

    retry_after: float = 0  # In seconds.


class Timeout(LockstepError, TimeoutError):
    """The client's `timeout` has passed, or the server's time for a request to arrive."""


class ServerError(LockstepError):
    """The server failed at this request, and may well fail at it again."""


class FingerprintChanged(LockstepError):
    """The server has other weights than the call began with or demanded, or results mix several."""


class StartError(LockstepError):
    """`serve` could not start a server. The message ends with its log."""


@contextlib.contextmanager
def checking(argument: str, *also: type[Exception]) -> Iterator[None]:
    """Names the argument whose conversion fails, which protobuf's own errors do not."""
    faults: tuple[type[Exception], ...] = (AttributeError, OverflowError, TypeError, ValueError, *also)
    try:
        yield
    except KeyError as error:
        raise InvalidRequest(f"{argument}: lacks {error}") from error
    except faults as error:
        raise InvalidRequest(f"{argument}: {error}") from error
