"""Reads a server's metrics and its JSON log."""

import contextlib
import http.client
import re
from typing import Any

from support.client import TIMEOUT_SECONDS
from support.files import strict_json
from support.server import Server, wait_until


def metrics_text(http_url: str) -> str:
    connection = http.client.HTTPConnection(http_url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)
    with contextlib.closing(connection):
        connection.request("GET", "/metrics")
        response = connection.getresponse()
        assert response.status == http.HTTPStatus.OK
        assert response.getheader("Content-Type") == "text/plain; version=0.0.4; charset=utf-8"
        return response.read().decode()


def metrics(http_url: str) -> dict[str, float]:
    """The samples that begin with `lockstep_`, by the rest of their name and their labels."""
    samples = re.findall(r"^lockstep_(.*) (\S+)$", metrics_text(http_url), re.MULTILINE)
    return {name: float(value) for name, value in samples}


def wait_for_metric(server: Server, name: str, value: float) -> None:
    wait_until(lambda: metrics(server.http_url)[name] == value, f"{name} to be {value}")


def log_records(server: Server) -> list[Any]:
    """Of a server with --log-format json."""
    return [strict_json(line) for line in server.log.splitlines()]


def request_records(server: Server) -> list[Any]:
    return [record for record in log_records(server) if record["message"] == "request"]
