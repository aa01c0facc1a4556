"""The part of the Hugging Face hub that downloads use. Weights are redirected to a second server."""

import hashlib
import json
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from support.mock_http import Exchange, MockServer


@dataclass
class Seen:
    method: str
    path: str
    headers: Any


@dataclass
class Fault:
    """An answer in place of the real one, to so many requests that match "METHOD PATH". Status 0 hangs up."""

    pattern: str
    status: int
    headers: Mapping[str, object] | None = None
    times: float = float("inf")
    body: bytes = b""


def send_fault(faults: list[Fault], exchange: Exchange) -> bool:
    for fault in faults:
        if fault.times > 0 and re.search(fault.pattern, f"{exchange.command} {exchange.path}"):
            fault.times -= 1
            if fault.status:
                exchange.begin_reply(
                    fault.status, {"Content-Length": len(fault.body), **(fault.headers or {})}
                )
            if exchange.command == "GET":
                send_body(exchange, fault.body)
            return True
    return False


def send_body(exchange: Exchange, body: bytes) -> None:
    exchange.wfile.write(body)


class Storage(MockServer):
    """Serves large files by their SHA-256. A test may replace `send`, or turn `ranges` off."""

    def __init__(self) -> None:
        super().__init__()
        self.blobs: dict[str, bytes] = {}
        self.seen: list[Seen] = []
        self.faults: list[Fault] = []
        self.ranges = True
        self.send: Callable[[Exchange, bytes], None] = send_body

    def answer(self, exchange: Exchange) -> None:
        self.seen.append(Seen(exchange.command, exchange.path, exchange.headers))
        if send_fault(self.faults, exchange):
            return
        blob = self.blobs[exchange.path[1:]]
        start = int(exchange.headers.get("Range", "bytes=0-")[6:-1]) if self.ranges else 0
        part = {"Content-Range": f"bytes {start}-{len(blob) - 1}/{len(blob)}"} if start else {}
        exchange.begin_reply(206 if start else 200, {"Content-Length": len(blob) - start, **part})
        self.send(exchange, blob[start:])


class MockHub(MockServer):
    def __init__(self, storage: Storage, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(tls)
        self.storage = storage
        self.seen: list[Seen] = []
        self.token: str | None = None  # If set, every model is private.
        self.etag: str | None = None  # If set, every small file claims it.
        self.faults: list[Fault] = []
        self._models: dict[str, dict[str, tuple[str, Mapping[str, bytes]]]] = {}

    def publish(self, name: str, files: Mapping[str, bytes], branch: str = "main") -> str:
        """Makes a new commit on the branch, and returns it."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        for revision in branch, commit, commit[:7]:
            self._models.setdefault(name, {})[revision] = commit, files
        return commit

    def answer(self, exchange: Exchange) -> None:
        self.seen.append(Seen(exchange.command, exchange.path, exchange.headers))
        if send_fault(self.faults, exchange):
            return None
        if self.token and exchange.headers["Authorization"] != f"Bearer {self.token}":
            return exchange.begin_reply(401)
        route = r"(?:/api/resolve-cache|/api/models)?/(.+?)/(resolve|tree)/([^/]+)/?(.*)"
        match = re.fullmatch(route, urlsplit(exchange.path).path)
        if not match or match[1] not in self._models:
            return exchange.begin_reply(404, {"X-Error-Code": "RepoNotFound"})
        model, kind, revision, name = map(unquote, match.groups())
        if revision not in self._models[model]:
            return exchange.begin_reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = self._models[model][revision]
        if kind == "tree":
            return self._answer_listing(exchange, name, files)
        return self._answer_file(exchange, commit, name, files.get(name))

    def _answer_listing(self, exchange: Exchange, folder: str, files: Mapping[str, bytes]) -> None:
        """Each entry is a page."""
        paths = [path for path in files if path.rpartition("/")[0] == folder]
        if not paths:
            return exchange.begin_reply(404, {"X-Error-Code": "EntryNotFound"})
        route, _, query = exchange.path.partition("?")
        page = int(query.partition("cursor=")[2] or 0)
        link = {"Link": f'<{self.url}{route}?cursor={page + 1}>; rel="next"'}
        exchange.begin_reply(200, link if page + 1 < len(paths) else {})
        entry = {"type": "file", "oid": "0" * 40, "size": len(files[paths[page]]), "path": paths[page]}
        return send_body(exchange, json.dumps([entry]).encode())

    def _answer_file(self, exchange: Exchange, commit: str, name: str, body: bytes | None) -> None:
        headers: dict[str, object] = {"X-Repo-Commit": commit}
        if body is None:
            exchange.begin_reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        elif name.endswith((".safetensors", ".bin")):
            digest = hashlib.sha256(body).hexdigest()
            self.storage.blobs.setdefault(digest, body)
            headers |= {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(body)}
            exchange.begin_reply(302, headers | {"Location": f"{self.storage.url}/{digest}"})
        elif "/api/resolve-cache/" not in exchange.path:
            exchange.begin_reply(
                307, headers | {"Location": f"/api/resolve-cache{urlsplit(exchange.path).path}"}
            )
        else:
            etag = self.etag or hashlib.sha1(b"blob %d\0%s" % (len(body), body)).hexdigest()
            exchange.begin_reply(200, headers | {"ETag": f'W/"{etag}"', "Content-Length": len(body)})
            if exchange.command == "GET":
                send_body(exchange, body)
