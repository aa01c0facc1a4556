"""Clients of the OpenAI-compatible API: the official one, and plain JSON for what it would hide."""

import http.client
import json
from typing import Any

import openai

from support.client import TIMEOUT_SECONDS
from support.files import strict_json
from support.server import Server


def openai_client(server: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="unused", max_retries=0)


def connect(server: Server) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(server.http_url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)


def exchange(server: Server, path: str, body: Any = None, method: str | None = None) -> tuple[int, Any]:
    """Returns the status and the reply's JSON, or for a stream the list of its events."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection = connect(server)
    connection.request(method or ("GET" if data is None else "POST"), path, data)
    response = connection.getresponse()
    text = response.read()
    connection.close()
    if response.getheader("Content-Type") != "text/event-stream":
        return response.status, strict_json(text)
    *events, done, rest = text.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return response.status, [strict_json(event.removeprefix(b"data: ")) for event in events]


def post(server: Server, path: str, **body: Any) -> Any:
    status, reply = exchange(server, path, body)
    assert status == http.HTTPStatus.OK, reply
    return reply
