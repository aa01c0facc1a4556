"""Calls a server as one caller or another."""

import contextlib
import http.client
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from support.client import TIMEOUT_SECONDS
from support.http_api import connect
from support.observing import metrics
from support.reply import Reply, gather
from support.server import Server, wait_until

HEADER = "x-caller"
COMPLETIONS = "/v1/completions"


@dataclass
class Caller:
    server: Server
    headers: Mapping[str, str]

    def start(self, request: Any) -> Any:
        """As Client.start."""
        method = getattr(self.server.stub, type(request).__name__.removesuffix("Request"))
        return method(request, metadata=list(self.headers.items()), timeout=TIMEOUT_SECONDS)

    def run(self, request: Any) -> Reply:
        return gather(self.start(request))

    def send(self, path: str = COMPLETIONS, **body: Any) -> contextlib.closing[http.client.HTTPConnection]:
        connection = connect(self.server)
        connection.request("POST", path, json.dumps(body), dict(self.headers))
        return contextlib.closing(connection)

    def post(self, path: str = COMPLETIONS, **body: Any) -> tuple[http.client.HTTPResponse, Any]:
        with self.send(path, **body) as connection:
            response = connection.getresponse()
            return response, json.load(response)

    def status(self, **body: Any) -> int:
        """Of a short completion, unless `body` says otherwise."""
        return self.post(COMPLETIONS, **({"prompt": [5], "max_tokens": 1} | body))[0].status


def named(server: Server, name: str) -> Caller:
    """For a server with `caller_header=HEADER`."""
    return Caller(server, {HEADER: name})


def with_key(server: Server, key: str) -> Caller:
    return Caller(server, {"authorization": f"Bearer {key}"})


def used(server: Server, series: str, name: str) -> float:
    return metrics(server.http_url).get(f'caller_{series}{{caller="{name}"}}', 0)


def wait_for_open(server: Server, name: str, count: int) -> None:
    wait_until(lambda: used(server, "open_requests", name) == count, f"{count} open requests of {name}")
