"""A subscriber that rebuilds a server's prefix cache from its KV events alone, and checks them on the way."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import msgpack
import zmq

from support.client import TIMEOUT_SECONDS
from support.server import ServerProcess

BLOCK = 16
FULL, SLIDING, STATES = range(3)
KINDS = ["full_attention", "sliding_window", "mamba"]
END_OF_REPLAY = [b"", b"\xff" * 8, b""]


class Prefix(NamedTuple):
    adapter: str | None
    salt: str | None
    ids: tuple[int, ...]


class Index:
    def __init__(self) -> None:
        self.prefixes: dict[int, Prefix] = {}  # By hash.
        self.held: Counter[tuple[int, Prefix]] = Counter()  # By group and prefix.
        self.window = 0
        self.has_states = False
        self.tags: Counter[str] = Counter()

    def apply(self, payload: bytes) -> None:
        seconds, events, rank = msgpack.unpackb(payload)
        assert isinstance(seconds, float)
        assert rank == 0
        for tag, *fields in events:
            if tag != "AllBlocksCleared" and not self.tags["AllBlocksCleared"]:
                continue  # A newcomer may hear some news before it is told everything.
            self.tags[tag] += 1
            {"BlockStored": self._store, "BlockRemoved": self._remove, "AllBlocksCleared": self._clear}[tag](
                fields
            )

    def _clear(self, fields: list[Any]) -> None:
        assert not fields
        self.prefixes.clear()
        self.held.clear()

    def _store(self, fields: list[Any]) -> None:
        hashes, parent, ids, size, _, medium, adapter, extra_keys, group, kind, window = fields
        assert (size, len(ids), medium, kind) == (BLOCK, BLOCK * len(hashes), "GPU", KINDS[group])
        assert (window is not None) == (group == SLIDING)
        self.window = window or self.window
        self.has_states |= group == STATES
        if parent is None:
            (salt,), *later = extra_keys or [[None]]
            assert later == [None] * (len(hashes) - 1 if extra_keys else 0)
            prefix = Prefix(adapter, salt, ())
        else:
            prefix = self.prefixes[parent]
            assert self.held[FULL, prefix], "a block came after its parent had gone"
            assert (prefix.adapter, extra_keys) == (adapter, None)
        for place, block_hash in enumerate(hashes):
            prefix = prefix._replace(ids=prefix.ids + tuple(ids[place * BLOCK : (place + 1) * BLOCK]))
            assert self.prefixes.setdefault(block_hash, prefix) == prefix
            self.held[group, prefix] += 1

    def _remove(self, fields: list[Any]) -> None:
        hashes, medium, group = fields
        assert medium == "GPU"
        for block_hash in hashes:
            assert self.held[group, self.prefixes[block_hash]] > 0, "a block went that had not come"
            self.held[group, self.prefixes[block_hash]] -= 1

    def count(self, group: int = FULL) -> int:
        return sum(count for (each, _), count in self.held.items() if each == group)

    def predict(self, prompt: Sequence[int], adapter: str | None = None, salt: str | None = None) -> int:
        """The cached_prompt_tokens of a request. Its last token always runs."""

        def has(group: int, end: int) -> bool:
            return self.held[group, Prefix(adapter, salt, tuple(prompt[:end]))] > 0

        hit = 0
        for end in range(BLOCK, len(prompt), BLOCK):
            if not has(FULL, end):
                break
            window = range(end, max(end - self.window, 0), -BLOCK)
            if all(has(SLIDING, each) for each in window) and (has(STATES, end) or not self.has_states):
                hit = end
        return hit


def endpoint_of(server: ServerProcess, what: str) -> str:
    """`what` is "published" or "replayed". One on every address is given as loopback's."""
    (port,) = re.findall(rf"KV events are {what} at tcp://\S+:(\d+)", server.log)
    return f"tcp://127.0.0.1:{port}"


def open_socket(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.rcvtimeo, socket.linger = TIMEOUT_SECONDS * 1000, 0
    return socket


def replay(server: ServerProcess, first: int = 0) -> list[bytes]:
    """The payloads from that number on. The server first publishes all that has happened so far."""
    payloads: list[bytes] = []
    with open_socket(zmq.DEALER) as socket:
        socket.connect(endpoint_of(server, "replayed"))
        socket.send_multipart([b"", first.to_bytes(8, "big")])
        while (frames := socket.recv_multipart()) != [b"", *END_OF_REPLAY]:
            empty, _, number, payload = frames
            assert (empty, number) == (b"", (first + len(payloads)).to_bytes(8, "big"))
            payloads.append(payload)
    return payloads


class Subscriber(Index):
    """It listens, and a server with its `flags` connects; or it connects to `endpoint`."""

    def __init__(self, endpoint: str | None = None) -> None:
        super().__init__()
        self.socket = open_socket(zmq.SUB)
        self.socket.subscribe("kv@")
        if endpoint:
            self.socket.connect(endpoint)
        else:
            endpoint = f"tcp://127.0.0.1:{self.socket.bind_to_random_port('tcp://127.0.0.1')}"
        self.flags = {"kv_events_endpoint": endpoint, "kv_events_replay_endpoint": "tcp://127.0.0.1:0"}
        self.topic = ""
        self.next_number: int | None = None

    def receive(self) -> None:
        topic, number, payload = self.socket.recv_multipart()
        assert len(number) == 8
        assert self.next_number in (None, int.from_bytes(number, "big"))
        self.topic, self.next_number = topic.decode(), int.from_bytes(number, "big") + 1
        self.apply(payload)

    def await_clear(self) -> None:
        before = self.tags["AllBlocksCleared"]
        while self.tags["AllBlocksCleared"] == before:
            self.receive()

    def catch_up(self, server: ServerProcess) -> None:
        """Reads what has been published. The replay only says how much that is."""
        if self.next_number is None:
            self.await_clear()
        for _ in replay(server, self.next_number or 0):
            self.receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()
