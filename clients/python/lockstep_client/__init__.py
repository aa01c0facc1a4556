"""The client of Lockstep: generate, score and classify into NumPy arrays, and push weights and adapters."""

from ._client import AsyncClient, Client
from ._connection import Tls
from ._errors import (
    FingerprintChanged,
    InvalidRequest,
    LimitReached,
    LockstepError,
    NotFound,
    ServerError,
    StartError,
    Timeout,
    Unauthenticated,
    Unavailable,
    Unsupported,
)
from ._options import ClassifyOptions, GenerateOptions, ScoreOptions, StreamOptions, TokenizeOptions
from ._prompts import Chat, Prompt
from ._results import (
    Adapter,
    Batch,
    Classification,
    Completion,
    Experts,
    Limits,
    Loaded,
    ModelInfo,
    Score,
    Tokens,
    ToolCall,
    Usage,
)
from ._server import Server, serve
from ._uploads import join_push

__all__ = [
    "Adapter",
    "AsyncClient",
    "Batch",
    "Chat",
    "Classification",
    "ClassifyOptions",
    "Client",
    "Completion",
    "Experts",
    "FingerprintChanged",
    "GenerateOptions",
    "InvalidRequest",
    "LimitReached",
    "Limits",
    "Loaded",
    "LockstepError",
    "ModelInfo",
    "NotFound",
    "Prompt",
    "Score",
    "ScoreOptions",
    "Server",
    "ServerError",
    "StartError",
    "StreamOptions",
    "Timeout",
    "Tls",
    "TokenizeOptions",
    "Tokens",
    "ToolCall",
    "Unauthenticated",
    "Unavailable",
    "Unsupported",
    "Usage",
    "join_push",
    "serve",
]
