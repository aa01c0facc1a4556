"""What a connection sees when its server drains, or when it has grown old."""

import contextlib
import json
import socket
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.admin import load, status_of
from support.client import Client
from support.examples import endless_request
from support.faults import LONG_REQUEST, NOT_SERVING, WIDE_MODEL, begin, steps_held
from support.fleet import port_of
from support.http2 import BareConnection
from support.http_api import connect, exchange
from support.observing import metrics, wait_for_metric
from support.reply import gather
from support.server import wait_until

REQUEST = endless_request("the cat", 3)
BODY = json.dumps({"prompt": "the cat", "max_tokens": 3}).encode()
NO_CALL_IS_REFUSED = (2**31 - 1, 0)


def start_drain(server):
    server.process.terminate()
    wait_until(lambda: not metrics(server.http_url)["ready"], "the drain")


def outcome(connection):
    """Whether the server closes the connection is the second."""
    response = connection.getresponse()
    response.read()
    return response.status, response.getheader("Connection") == "close"


def complete(connection):
    connection.request("POST", "/v1/completions", BODY)
    return outcome(connection)


def test_a_call_that_crosses_the_goaway_is_served_however_slowly_it_arrives(start_server, tiny):
    server = start_server(tiny())
    with contextlib.closing(BareConnection(server.grpc_address)) as connection:
        call = connection.encode_call("Generate", REQUEST)
        server.process.terminate()
        assert connection.goaway() == NO_CALL_IS_REFUSED
        connection.send(call[:-1])
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port_of(server.grpc_address)))
        time.sleep(1.5)  # Longer than a drain waits for a silent connection.
        connection.send(call[-1:])
        assert connection.status() == "0"
    assert server.process.wait(60) == 0


@pytest.mark.full
def test_a_drain_does_not_wait_for_an_idle_client_that_has_vanished(start_server, tiny):
    server = start_server(tiny())
    with contextlib.closing(BareConnection(server.grpc_address)) as connection:
        connection.send(connection.encode_call("Generate", REQUEST))
        assert connection.status() == "0"
        time.sleep(0.3)  # For its last acknowledgement.
        connection.vanish()
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_requests_on_connections_from_before_the_drain_are_served_and_close_them(start_server, tiny):
    server = start_server(tiny())
    waiting, arriving, kept, idle = connections = [connect(server) for _ in range(4)]
    assert [complete(each) for each in connections] == [(200, False)] * 4
    with steps_held(server):
        waiting.request("POST", "/v1/completions", BODY)
        wait_for_metric(server, "open_requests", 1)
        arriving.request("POST", "/v1/completions", BODY[:-1], {"Content-Length": len(BODY)})
        start_drain(server)
        kept.request("POST", "/v1/completions", BODY)
    assert outcome(waiting) == outcome(kept) == (200, True)
    assert idle.sock.recv(1) == b""
    idle.close()

    # Only the request that is still arriving holds the server up now.
    assert complete(connect(server)) == (503, True)
    assert [exchange(server, path)[0] for path in ("/health", "/liveness", "/version")] == [503, 200, 200]
    arriving.send(BODY[-1:])
    assert outcome(arriving) == (200, True)
    assert server.process.wait(60) == 0


def test_during_the_delay_readiness_fails_and_requests_run(start_server, tiny):
    server = start_server(tiny(), drain_delay_seconds=3600, weights_dir=tiny().parent)
    expected = server.run(REQUEST)
    start_drain(server)
    with (
        contextlib.closing(Client(server.grpc_address)) as client,
        contextlib.closing(connect(server)) as http,
    ):
        health = health_pb2_grpc.HealthStub(client.channel)
        for service in "", "lockstep.v1.AdminService":
            assert health.Check(health_pb2.HealthCheckRequest(service=service)).status == NOT_SERVING
        assert client.run(REQUEST) == expected
        assert complete(http) == (200, False)
    assert exchange(server, "/health")[0] == 503
    refusal = grpc.StatusCode.UNAVAILABLE, "the server is shutting down"
    assert status_of(lambda: load(server, tiny())) == refusal


def test_an_old_connection_is_asked_to_leave_and_loses_nothing(start_server, tiny):
    server = start_server(tiny(WIDE_MODEL), draft="none", max_connection_seconds=1)
    stream = begin(server)
    with contextlib.closing(connect(server)) as http:
        http.connect()
        with contextlib.closing(BareConnection(server.grpc_address)) as connection:
            assert connection.goaway() == NO_CALL_IS_REFUSED
            time.sleep(1.2)  # Past the jitter, and past the time that a drain would allow.
            connection.send(connection.encode_call("Generate", REQUEST))
            assert connection.status() == "0"
        assert complete(http) == (200, True)
        assert complete(http)[0] == 200
    assert server.run(LONG_REQUEST) == gather(stream)


def test_an_age_of_zero_is_no_limit(serve, tiny):
    with contextlib.closing(connect(serve(tiny(), max_connection_seconds=0))) as http:
        assert complete(http) == (200, False)
