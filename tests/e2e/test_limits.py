"""Past a limit on connections, calls, time or arriving bytes, the refusal is clear and others are served."""

import contextlib
import itertools
import json
import resource
import ssl
import subprocess
import time

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.admin import status_of
from support.api import pb
from support.certificates import make_identity
from support.examples import endless_request
from support.faults import LONG_REQUEST, WIDE_MODEL, begin
from support.http_api import connect, exchange, post
from support.observing import metrics, wait_for_metric
from support.reply import Token, gather
from support.server import serve_arguments, wait_until
from support.tiny_model import TinyModel
from support.uploads import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    HEADERS,
    GrpcUploads,
    HttpUpload,
    Status,
    message_prefix,
    open_socket,
)

MIB = 1 << 20
SPARE_CONNECTIONS = 64
OK, UNAVAILABLE = Status(grpc.StatusCode.OK, ""), grpc.StatusCode.UNAVAILABLE
SMALL_CALL = pb.TokenizeRequest(prompt={"text": "x"}).SerializeToString()
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
REFLECTION = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture(scope="module")
def identity(tmp_path_factory):
    return make_identity(tmp_path_factory.mktemp("certificates"), "server")


@pytest.fixture(params=["plain text", pytest.param("TLS", marks=pytest.mark.full)])
def start_either(request, start_server, tiny, identity):
    """Gives a server of the test's own, and what its clients need for TLS."""

    def start(**flags):
        if request.param == "plain text":
            return start_server(tiny(), **flags), None
        tls = ssl.create_default_context(cafile=identity.certificate)
        return start_server(tiny(), tls_cert=identity.certificate, tls_key=identity.key, **flags), tls

    return start


def assert_both_ports_serve(server, tls=None):
    with GrpcUploads(server, tls) as calls, HttpUpload(server, tls) as upload:
        assert calls.call(SMALL_CALL) == OK
        assert upload.get("/v1/models")[0] == 200


def test_http_connection_over_the_limit_gets_only_health(start_either, stack):
    server, tls = start_either(max_connections=2)
    first, second = (stack.enter_context(HttpUpload(server, tls)) for _ in range(2))
    for _ in range(2 * SPARE_CONNECTIONS):
        with HttpUpload(server, tls) as spare:
            assert (
                spare.get("/v1/models")[1]["error"]["message"] == "the server is full: 2 connections are open"
            )
    with HttpUpload(server, tls) as spare:
        spare.begin({"Content-Length": MIB})
        assert spare.refusal() == (503, "the server is full: 2 connections are open")
    with HttpUpload(server, tls) as probe:
        assert probe.get("/health")[0] == 200
    assert first.get("/v1/models")[0] == second.get("/v1/models")[0] == 200

    def is_served():
        with HttpUpload(server, tls) as later:
            return later.get("/v1/models")[0] == 200

    first.socket.close()
    wait_until(is_served, "the freed place")


def test_grpc_connection_over_the_limit_gets_only_health(start_either, stack):
    server, tls = start_either(max_connections=1)

    def call_once(message=SMALL_CALL, **path):
        with GrpcUploads(server, tls) as calls:
            return calls.call(message, **path)

    with GrpcUploads(server, tls) as first:
        for _ in range(2 * SPARE_CONNECTIONS):
            assert call_once() == Status(UNAVAILABLE, "the server is full: 1 connections are open")
        with GrpcUploads(server, tls) as halting:
            halting.send_frame(HEADERS, 0, 1)
            time.sleep(0.1)
            halting.send_frame(CONTINUATION, END_HEADERS, 1, halting.headers(HEALTH_CHECK))
            halting.send_frame(DATA, END_STREAM, 1, message_prefix(0))
            assert halting.status(1) == OK
        assert call_once(b"", path=HEALTH_CHECK) == first.call(SMALL_CALL) == OK
    wait_until(lambda: call_once() == OK, "the freed place")


def test_stock_grpc_client_over_the_limit_is_told_why_and_later_served(start_server, tiny):
    server = start_server(tiny(), max_connections=1)
    with GrpcUploads(server):
        for _ in range(3):
            with pytest.raises(grpc.RpcError, match="1 connections are open") as refusal:
                server.get_model()
            assert refusal.value.code() == UNAVAILABLE

    def is_served():
        with contextlib.suppress(grpc.RpcError):
            return server.get_model()

    wait_until(is_served, "the freed place")


def test_silent_connections_take_no_more_descriptors_than_the_limit(start_server, tiny, stack):
    server = start_server(tiny(), max_connections=2)
    calls, upload = stack.enter_context(GrpcUploads(server)), stack.enter_context(HttpUpload(server))
    assert (calls.call(SMALL_CALL), upload.get("/health")[0]) == (OK, 200)
    before = server.router.num_fds()
    with contextlib.ExitStack() as silent:
        for address in [server.grpc_address, server.http_url] * 300:
            silent.enter_context(open_socket(address))
        assert (calls.call(SMALL_CALL), upload.get("/v1/models")[0]) == (OK, 200)
        assert server.router.num_fds() - before <= 4 * (1 + SPARE_CONNECTIONS)
    wait_until(lambda: server.router.num_fds() <= before, "the descriptors to be closed")


def test_both_ports_accept_again_after_descriptors_have_run_out(start_server, tiny, stack):
    server = start_server(tiny())
    limits = server.router.rlimit(psutil.RLIMIT_NOFILE)
    server.get_model()
    server.router.rlimit(psutil.RLIMIT_NOFILE, (server.router.num_fds(), limits[1]))
    for address in [server.grpc_address, server.http_url] * 8:
        stack.enter_context(open_socket(address))
    wait_until(lambda: server.log.count("cannot accept a connection: Too many open files") >= 2, "warnings")
    assert len(server.run(endless_request("meanwhile", 4)).only.tokens) == 4
    assert server.log.count("cannot accept") < 100  # It does not spin.
    server.router.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert_both_ports_serve(server)


def test_limit_on_connections_must_fit_the_limit_on_open_files(bin_dir, tiny):
    command = [
        "prlimit",
        "--nofile=1024",
        bin_dir / "lockstep",
        *serve_arguments(tiny(), max_connections=129),
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "--max-connections: 129 need 1028 open files, but `ulimit -Hn` allows 1024" in result.stderr


def test_calls_are_limited_on_a_connection_and_in_all(start_server, tiny, stack):
    server = start_server(tiny())
    first, second, third = (stack.enter_context(GrpcUploads(server)) for _ in range(3))
    for calls in (first, second):
        for _ in range(2500):
            calls.begin()
            calls.begin(REFLECTION)
        calls.ping()
    for stream in [first.begin() for _ in range(100)]:
        assert first.status(stream) == Status(UNAVAILABLE, "this connection is full: 5000 calls are open")
    assert len(first.statuses) == 100
    assert third.call(b"", HEALTH_CHECK) == OK
    for _ in range(4):
        third.begin()
    assert third.call(SMALL_CALL) == Status(UNAVAILABLE, "the server is full: 10000 calls are open")
    for stream in range(1, 11, 2):
        first.cancel(stream)
    assert first.call(SMALL_CALL) == third.call(SMALL_CALL) == OK


def test_health_watches_are_limited(start_server, tiny):
    health = health_pb2_grpc.HealthStub(start_server(tiny()).channel)
    request = health_pb2.HealthCheckRequest()
    watches = [health.Watch(request) for _ in range(1024)]
    assert {next(watch).status for watch in watches} == {health.Check(request).status}
    with pytest.raises(grpc.RpcError, match="1024 health watches are open"):
        next(health.Watch(request))
    watches[0].cancel()

    def is_served():
        with contextlib.suppress(grpc.RpcError):
            return next(health.Watch(request))

    wait_until(is_served, "the freed place")


def test_idle_connections_and_slow_requests_time_out(start_either, stack):
    server, tls = start_either(receive_seconds=3)
    silent = [stack.enter_context(open_socket(each)) for each in (server.grpc_address, server.http_url)]
    idle_calls, slow_calls, half_headers = (stack.enter_context(GrpcUploads(server, tls)) for _ in range(3))
    half_headers.send_frame(HEADERS, 0, 1)
    assert idle_calls.call(SMALL_CALL) == OK
    stream = slow_calls.begin()
    slow_calls.send(stream, message_prefix(10000))
    idle, slow_headers, slow_body = (stack.enter_context(HttpUpload(server, tls)) for _ in range(3))
    assert idle.get("/health")[0] == 200
    slow_headers.send(b"POST /tokenize HTTP/1.1\r\nX-Slow: ")
    slow_body.begin({"Content-Length": 10000})

    def trickle():
        slow_calls.send(stream, b"x")
        slow_headers.send(b"x")
        slow_body.send(b"x")
        time.sleep(0.1)
        return server.log.count("outcome=invalid") == 3

    wait_until(trickle, "three refusals")
    late = "did not arrive within 3 seconds"
    assert slow_calls.status(stream) == Status(grpc.StatusCode.DEADLINE_EXCEEDED, f"message: {late}")
    assert slow_headers.refusal() == slow_body.refusal() == (408, f"the request {late}")
    idle_calls.wait(lambda: idle_calls.sent_away)
    while half_headers.read_frame():
        pass
    for each in [*silent, idle.socket]:
        while each.recv(1024):
            pass


@pytest.mark.full
def test_paused_streams_outlast_the_timeout(start_server, tiny):
    server = start_server(tiny(TinyModel(vocabulary=1024)), draft="none", receive_seconds=1)
    stream = server.start(endless_request("x", 1000, n=4, logprobs={"row": True}))
    body = {"prompt": "x", "max_tokens": 600, "ignore_eos": True, "logprobs": 1024, "stream": True}
    with contextlib.closing(connect(server)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        time.sleep(1.5)
        assert response.read().endswith(b"data: [DONE]\n\n")
    assert sum(len(message.tokens) for message in stream) == 4000


def cap_memory(server, more_bytes):
    """Allocation then fails, and ends the router, if it grows by more than that."""
    if not server.is_sanitized:
        cap = server.router.memory_info().data + more_bytes
        server.router.rlimit(psutil.RLIMIT_DATA, (cap, psutil.RLIM_INFINITY))


def lift_cap(server):
    server.router.rlimit(psutil.RLIMIT_DATA, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))


def test_unfinished_grpc_requests_share_a_budget(start_either, stack):
    server, tls = start_either(max_arriving_mib=80)
    calls = stack.enter_context(GrpcUploads(server, tls))
    cap_memory(server, 160 * MIB)
    part = message_prefix(60 * MIB) + bytes(35 * MIB)
    streams = [calls.begin() for _ in range(8)]
    for stream in streams:
        calls.send(stream, part)
    full = Status(UNAVAILABLE, "the server is full: 80 MiB of requests are still arriving")
    assert [calls.status(stream) for stream in streams[2:]] == [full] * 6
    assert calls.call(SMALL_CALL) == OK
    assert_both_ports_serve(server, tls)
    assert not calls.statuses.keys() & streams[:2]

    calls.cancel(streams[0])
    calls.cancel(streams[1])
    endless = calls.begin()
    assert calls.send(endless, message_prefix(2**32 - 1) + bytes(100 * MIB)) < 82 * MIB
    assert calls.status(endless) == Status(
        grpc.StatusCode.RESOURCE_EXHAUSTED, f"message: far over the limit of {64 * MIB} bytes"
    )


@pytest.mark.parametrize(
    "chunked", [False, pytest.param(True, marks=pytest.mark.full)], ids=["with a length", "in chunks"]
)
def test_unfinished_http_requests_share_a_budget(start_either, stack, chunked):
    server, tls = start_either(max_arriving_mib=80)
    cap_memory(server, 160 * MIB)
    part = (b"100000\r\n%s\r\n" % (b" " * MIB) if chunked else b" " * MIB) * 35
    end = b'{"prompt": "x"}'
    uploads = [stack.enter_context(HttpUpload(server, tls)) for _ in range(8)]
    for upload in uploads:
        upload.begin({"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": len(part + end)})
        upload.send(part)
    assert_both_ports_serve(server, tls)
    replies = []
    for upload in reversed(uploads):
        upload.send(b"%x\r\n%s\r\n0\r\n\r\n" % (len(end), end) if chunked else end)
        status, body = upload.reply()
        replies.append(status if status == 200 else (status, body["error"]["message"]))
    assert set(replies) == {200, (503, "the server is full: 80 MiB of requests are still arriving")}

    lift_cap(server)
    with HttpUpload(server, tls) as later:  # It fits only if the others' shares have been given back.
        later.begin({"Content-Length": 64 * MIB})
        later.send(end.ljust(64 * MIB))
        assert later.reply()[0] == 200


def test_stock_grpc_client_far_over_the_size_is_refused(plain):
    with pytest.raises(grpc.RpcError, match="far over the limit") as refusal:
        plain.tokenize("x" * (100 * MIB))
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert plain.tokenize("x")


def test_declared_length_over_the_limit_is_refused_before_the_body(plain):
    with HttpUpload(plain) as upload:
        upload.begin({"Content-Length": 1 << 40, "Expect": "100-continue"})
        assert upload.refusal() == (413, f"the request has {1 << 40} bytes, but the limit is {64 * MIB}")


@pytest.mark.parametrize("before", [b"", b"3\r\n\n\n\n\r\n"])
def test_endless_line_for_a_chunks_size_is_refused(plain, before):
    with HttpUpload(plain) as upload:
        upload.begin({"transfer-encoding": "Chunked "})
        upload.send(before + b"0" * 2000)
        assert upload.refusal() == (400, "the line of a chunk's size is longer than 1024 bytes")


def test_headers_are_limited(plain):
    with HttpUpload(plain) as upload:
        upload.begin({"X-Long": "x" * 60000}, "GET /health")
        assert upload.reply()[0] == 200
        upload.begin({f"X-{index}": "x" * 1000 for index in range(70)}, "GET /health")
        assert upload.socket.recv(12) == b"HTTP/1.1 400"
    for before in (b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"):
        with HttpUpload(plain) as upload:
            upload.send(b"POST /tokenize HTTP/1.1\r\n" + before + b"a:\r\n" * 256)
            assert upload.refusal() == (400, "the headers have more than 256 lines")
    own_connection = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(plain.grpc_address, own_connection) as channel, pytest.raises(grpc.RpcError):
        channel.unary_unary(HEALTH_CHECK)(b"", metadata=[("x-long", "x" * 70000)])
    assert plain.get_model()


def test_no_call_ends_the_others_of_its_connection(serve, tiny):
    """A proxy sends the calls of many callers over one."""
    server = serve(tiny(WIDE_MODEL), draft="none")
    stream = begin(server)
    tokenize = server.channel.unary_unary("/lockstep.v1.InferenceService/Tokenize")
    expected = tokenize(SMALL_CALL)
    for name in "x-long", "x-request-id", "traceparent", "authorization":
        assert tokenize(SMALL_CALL, metadata=[(name, "x" * 60000)]) == expected
    assert tokenize(SMALL_CALL, metadata=[(f"x-{index}", "x" * 500) for index in range(100)]) == expected
    for code, call in {
        "INVALID_ARGUMENT": lambda: tokenize(b"\xff"),
        "RESOURCE_EXHAUSTED": lambda: tokenize(bytes(81 * MIB)),
        "UNIMPLEMENTED": lambda: tokenize(SMALL_CALL * 1000, compression=grpc.Compression.Gzip),
        "NOT_FOUND": lambda: server.get_model(model="\N{SNOWMAN}" * 60000),
    }.items():
        assert status_of(call)[0].name == code
    assert gather(stream) == server.run(LONG_REQUEST)


def test_json_may_have_64_levels(plain):
    def nested(levels):
        metadata = json.loads('{"a":' * (levels - 2) + "{}" + "}" * (levels - 2))
        return exchange(plain, "/v1/completions", {"prompt": "x", "max_tokens": 1, "metadata": metadata})

    assert nested(64)[0] == 200
    assert "deeper" in nested(65)[1]["error"]["message"]


def test_what_is_not_http2_loses_only_its_connection(plain):
    with open_socket(plain.grpc_address) as other, GrpcUploads(plain) as large, GrpcUploads(plain) as endless:
        other.sendall(b"GET / HTTP/1.1\r\n\r\n")
        large.send_frame(DATA, 0, large.begin(), bytes(16385))
        endless.send_frame(HEADERS, 0, 1, b"\x00\x01x\x7f\xff\xff\xff\x7f")  # Begins a value of 256 MiB.
        for _ in range(5):
            endless.send_frame(CONTINUATION, 0, 1, b"x" * 16384)
        while other.recv(1024) or large.read_frame() or endless.read_frame():
            pass
    assert_both_ports_serve(plain)


def test_full_server_answers_503_until_requests_leave(start_server, tiny, stack):
    server = start_server(tiny(), max_sequences=1)
    batch = {"prompt": ["x"] * 2048, "max_tokens": 1000, "ignore_eos": True}
    connections = [stack.enter_context(contextlib.closing(connect(server))) for _ in range(2)]

    def open_requests():
        return metrics(server.http_url)["open_requests"]

    def admitted():
        samples = metrics(server.http_url)
        return samples["open_requests"] + samples['requests_total{outcome="ok"}']

    for connection in connections:
        connection.request("POST", "/v1/completions", json.dumps(batch))
    # Prompts are admitted one by one, so a third batch could take the room of the second's last ones.
    wait_until(lambda: admitted() == 2 * len(batch["prompt"]), "all of both batches")
    status, reply = exchange(server, "/v1/completions", batch)
    assert (status, reply["error"]["code"]) == (503, "unavailable")
    stack.close()
    wait_until(lambda: open_requests() == 0, "the batches to be cancelled")
    assert post(server, "/v1/completions", prompt="x", max_tokens=1)


STREAMS, SEEDS, TOKENS = 1000, 10, 8


@pytest.fixture
def crowded(start_server, tiny):
    """A stream takes far longer than the test to fill this context, so none ends by itself."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    model = tiny(TinyModel(layers=1, context=65536))
    return start_server(
        model, draft="none", max_sequences=STREAMS, max_batch_tokens=2048, kv_cache_tokens=1 << 21
    )


def assert_all_run(server):
    wait_for_metric(server, "running_sequences", STREAMS)


def assert_all_end(server):
    wait_for_metric(server, "open_requests", 0)


def test_a_thousand_grpc_streams_run_at_once(crowded):
    alone = [crowded.run(endless_request("x", TOKENS, seed=seed)).only.tokens for seed in range(SEEDS)]
    streams = [crowded.start(endless_request("x", None, seed=index % SEEDS)) for index in range(STREAMS)]
    assert_all_run(crowded)
    for index, stream in enumerate(streams):
        tokens = itertools.islice((Token(token) for message in stream for token in message.tokens), TOKENS)
        assert list(tokens) == alone[index % SEEDS]
        stream.cancel()
    assert_all_end(crowded)


def test_a_thousand_http_streams_run_at_once(crowded, stack):
    fields = {"prompt": "x", "ignore_eos": True, "return_token_ids": True}
    alone = [
        post(crowded, "/v1/completions", seed=seed, max_tokens=TOKENS, **fields)["choices"][0]["token_ids"]
        for seed in range(SEEDS)
    ]
    connections = [stack.enter_context(contextlib.closing(connect(crowded))) for _ in range(STREAMS)]
    for index, connection in enumerate(connections):
        body = fields | {"seed": index % SEEDS, "max_tokens": 65000, "stream": True}
        connection.request("POST", "/v1/completions", json.dumps(body))
    assert_all_run(crowded)
    for index, connection in enumerate(connections):
        with connection.getresponse() as response:
            events = (json.loads(line.removeprefix(b"data: ")) for line in response if line.strip())
            ids = (id_ for event in events for id_ in event["choices"][0]["token_ids"])
            assert list(itertools.islice(ids, TOKENS)) == alone[index % SEEDS]
        connection.close()
    assert_all_end(crowded)
