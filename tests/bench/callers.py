"""What many callers and streams cost the router. The worker is tests/bench/idle_worker; all else is real."""

import contextlib
import json
import re
import resource
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

import grpc
import numpy as np

from bench.harness import Bench, show, some_ids
from bench.router import DEVICE, SEQUENCES, serve_idle, write_model
from bench.scaling import ENDLESS, completion, processor_seconds
from support.api import rpc
from support.client import generate_request
from support.observing import metrics
from support.server import Server

CALLERS, STREAMS = 1000, 10_000
HTTP_STREAMS = 4000  # One caller may have that many, and they need under 20,000 open files.
PROMPT_TOKENS, OUTPUT_TOKENS = 32, 16
STREAMS_PER_CHANNEL = 1000
GAP_SECONDS = 2.5
HEADER = "x-caller"
QUICK_DEVICE = {"IDLE_STEP_MICROSECONDS": "2000", "IDLE_ROW_MICROSECONDS": "10"}
FLAGS = {"caller_header": HEADER, "frozen_seconds": 600, "draft": "none"}

# Opens so many streams of so many callers, and gives what reads them to their ends.
Opener = Callable[[Server, int, int, contextlib.ExitStack], Callable[[], None]]


def prompt(index: int) -> list[int]:
    return some_ids(PROMPT_TOKENS, f"{time.monotonic_ns()} {index}")  # No round finds another's.


def open_grpc(server: Server, callers: int, streams: int, stack: contextlib.ExitStack) -> Callable[[], None]:
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    calls = []
    for index in range(streams):
        if index % STREAMS_PER_CHANNEL == 0:
            stub = rpc.InferenceServiceStub(
                stack.enter_context(grpc.insecure_channel(server.grpc_address, options))
            )
        request = generate_request(prompt(index), OUTPUT_TOKENS, **ENDLESS)
        calls.append(stub.Generate(request, metadata=[(HEADER, f"c{index % callers}")]))

    def read() -> None:
        for call in calls:
            assert sum(len(message.tokens) for message in call) == OUTPUT_TOKENS

    return read


def post_streams(
    server: Server, callers: int, lengths: list[int], stack: contextlib.ExitStack, **fields: int
) -> selectors.BaseSelector:
    """Plain sockets, since the client shares the cores with what is measured."""
    url = urlsplit(server.http_url)
    selector = stack.enter_context(selectors.DefaultSelector())
    for index, length in enumerate(lengths):
        body = json.dumps(completion(prompt=prompt(index), max_tokens=length, stream=True, **fields))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {url.netloc}\r\n{HEADER}: c{index % callers}\r\n"
        connection = stack.enter_context(socket.create_connection((url.hostname, url.port or 80)))
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        selector.register(connection, selectors.EVENT_READ, bytearray())
    return selector


def read_streams(selector: selectors.BaseSelector, until_seconds: float = np.inf) -> None:
    while selector.get_map() and time.monotonic() < until_seconds:
        for key, _ in selector.select():
            assert isinstance(key.fileobj, socket.socket)
            key.data[:] = key.data[-32:] + (received := key.fileobj.recv(1 << 16))
            assert received, "a stream was cut off"
            if key.data.endswith(b"\r\n0\r\n\r\n"):
                assert b"[DONE]" in key.data, key.data
                selector.unregister(key.fileobj)


def open_http(server: Server, callers: int, streams: int, stack: contextlib.ExitStack) -> Callable[[], None]:
    selector = post_streams(server, callers, [OUTPUT_TOKENS] * streams, stack)
    return lambda: read_streams(selector)


def wait_for_open(server: Server, streams: int) -> None:
    """It asks seldom, since that costs the router too."""
    for _ in range(300):
        time.sleep(0.2)
        if metrics(server.http_url)["open_requests"] == streams:
            return
    raise TimeoutError(f"the server never had {streams} open requests")


@contextlib.contextmanager
def held_until_open(server: Server, streams: int) -> Iterator[None]:
    """Keeps the worker still, so that all streams are open at once however slow the client is."""
    (worker,) = server.workers
    worker.suspend()
    try:
        yield
        wait_for_open(server, streams)
    finally:
        worker.resume()


def router_seconds(server: Server, opener: Opener, callers: int, streams: int) -> float:
    before = processor_seconds(server.router.pid)
    with contextlib.ExitStack() as stack:
        with held_until_open(server, streams):
            read = opener(server, callers, streams, stack)
        read()
    wait_for_open(server, 0)
    return processor_seconds(server.router.pid) - before


def show_cost(bench: Bench, server: Server, api: str, opener: Opener, streams: int) -> None:
    small, large = bench.interleave(
        lambda: router_seconds(server, opener, CALLERS // 10, streams // 10),
        lambda: router_seconds(server, opener, CALLERS, streams),
    )
    print(f" {CALLERS:,} callers with {streams:,} open streams over {api}")
    show("the router's processor time", large, "s", 2)
    show("over that of a tenth of each", large / small, "times")


def gap_microseconds(server: Server, callers: int) -> float:
    """Streams end all the time, so most steps start another."""
    lengths = [20 + index * 37 % SEQUENCES for index in range(HTTP_STREAMS)]
    with contextlib.ExitStack() as stack:
        with held_until_open(server, len(lengths)):
            selector = post_streams(server, callers, lengths, stack, logprobs=5)
        earlier = len(server.log)
        read_streams(selector, time.monotonic() + GAP_SECONDS)
        gaps = re.findall(r"^gap (\d+) (\d+) ", server.log[earlier:], re.MULTILINE)
    wait_for_open(server, 0)
    return float(np.median([int(gap) for gap, count in gaps if int(count) > 0.9 * SEQUENCES])) / 1000


def show_gap(bench: Bench, server: Server, note: str) -> None:
    one, many = bench.interleave(
        lambda: gap_microseconds(server, 1), lambda: gap_microseconds(server, CALLERS)
    )
    print(f" The median gap with {HTTP_STREAMS:,} open streams, {note}")
    show("one caller", one, "us", 0)
    show(f"{CALLERS:,} callers", many, "us", 0)
    show("sharing adds", 100 * (many / one - 1), "%")


def allow_open_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def callers(bench: Bench) -> None:
    """The router's processor time for 1,000 callers and 10,000 open streams, and for a tenth of each."""
    allow_open_files()
    with serve_idle(bench, write_model(bench), QUICK_DEVICE, **FLAGS) as server:
        show_cost(bench, server, "gRPC", open_grpc, STREAMS)
        show_cost(bench, server, "HTTP", open_http, HTTP_STREAMS)


def callers_gap(bench: Bench) -> None:
    """What sharing among 1,000 callers adds to the gap, beside the same streams from one."""
    allow_open_files()
    model = write_model(bench)
    for plan_ahead, note in {"auto": "two plans in flight", "never": "one plan at a time"}.items():
        with serve_idle(bench, model, DEVICE, plan_ahead=plan_ahead, **FLAGS) as server:
            show_gap(bench, server, note)
