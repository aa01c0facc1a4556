"""Bad HTTP requests get OpenAI's errors, and clients that leave or stall harm nobody."""

import contextlib
import json
import socket
import subprocess

import pytest

from support.http_api import connect, exchange, post
from support.server import wait_until, wait_until_idle
from support.tiny_model import TinyModel

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": [{"role": "user", "content": "x"}]}, COMPLETIONS: {"prompt": "x"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
ENDLESS = {"prompt": "x", "n": 128, "max_tokens": 1000, "ignore_eos": True}


@pytest.mark.parametrize(
    ("path", "change", "param"),
    [
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        (CHAT, {"tool_choice": "any"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "function", "content": "x"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": None}]}, "messages[0].content"),
        (CHAT, {"messages": [{"content": "x"}]}, "messages[0].role"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["x"]}, "messages[0]"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": 2}, "logprobs"),
        (CHAT, {"chat_template_kwargs": "x"}, "chat_template_kwargs"),
        (CHAT, {"stream_options": {"other": 1}}, "stream_options.other"),
        (COMPLETIONS, {"temprature": 1}, "temprature"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (COMPLETIONS, {"prompt": 1}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, -1]}, "prompt"),
        (COMPLETIONS, {"prompt": [[1], [9999]]}, "prompt"),
        (COMPLETIONS, {"prompt": [1] * 1025}, "prompt"),
        (COMPLETIONS, {"prompt": ["x"] * 2049}, "prompt"),
        (COMPLETIONS, {"prompt": ["x"] * 2048, "max_tokens": 1000, "logprobs": 400}, "prompt"),
        (COMPLETIONS, {"temperature": "hot"}, "temperature"),
        (COMPLETIONS, {"temperature": 1e300}, "temperature"),
        (COMPLETIONS, {"top_p": -0.1}, "top_p"),
        (COMPLETIONS, {"top_k": -2}, "top_k"),
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": 1.5}, "max_tokens"),
        (COMPLETIONS, {"n": 0}, "n"),
        (COMPLETIONS, {"n": 2, "best_of": 1}, "best_of"),
        (COMPLETIONS, {"seed": 0.5}, "seed"),
        (COMPLETIONS, {"logprobs": 2000}, "logprobs"),
        (COMPLETIONS, {"logprobs_mode": "raw"}, "logprobs_mode"),
        (COMPLETIONS, {"logit_bias": {"x": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"9999": 1}}, "logit_bias"),
        (COMPLETIONS, {"stop": [""]}, "stop"),
        (COMPLETIONS, {"stop_token_ids": [9999]}, "stop_token_ids"),
        (COMPLETIONS, {"prediction": "x"}, "prediction"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_parameter_is_refused_by_name(plain, path, change, param, stream):
    status, reply = exchange(plain, path, VALID[path] | change | {"stream": stream})
    assert (status, reply["error"]["param"], reply["error"]["type"]) == (400, param, "invalid_request_error")
    assert reply["error"]["message"].startswith(param + ": ")


def test_parameters_that_ask_for_nothing_pass(plain):
    idle = {
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "audio": None,
        "user": "me",
    }
    assert post(plain, CHAT, max_tokens=1, **VALID[CHAT], **idle)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "ends too early"),
        (b"[]", "not a JSON object"),
        (b'{"prompt": "x", "temperature": NaN}', "NaN"),
        (b'{"prompt": "x", "seed": 18446744073709551616}', "64 bits"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": ' + b"[" * 10000, "deeper"),
        (b'{"prompt": [' + b"{}," * 300000 + b"{}]}", "values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_is_refused_with_the_cause(plain, body, cause):
    status, reply = exchange(plain, COMPLETIONS, body)
    assert status == 400
    assert cause in reply["error"]["message"]


def test_all_64_bits_of_a_seed_count(plain):
    for seed, unsigned in [(2**64 - 1, 2**64 - 1), (-2, 2**64 - 2), (0, 0)]:
        reply = post(plain, COMPLETIONS, prompt="x", seed=seed, return_token_ids=True)
        assert reply["choices"][0]["token_ids"] == plain.generate("x", 16, seed=unsigned).only.ids


@pytest.mark.parametrize(
    ("path", "body", "status", "code"),
    [
        ("/v1/embeddings", {}, 404, "not_found"),
        ("/v1/models/other", None, 404, "model_not_found"),
        (COMPLETIONS, None, 405, "invalid_value"),
        (COMPLETIONS, {"prompt": "x", "model": "other"}, 404, "model_not_found"),
        (COMPLETIONS, {"prompt": "x", "system_fingerprint": "other"}, 409, "other_fingerprint"),
    ],
)
def test_status_fits_the_error(plain, path, body, status, code):
    got, reply = exchange(plain, path, body)
    assert (got, reply["error"]["code"]) == (status, code)


def test_body_over_the_limit_is_refused(plain):
    status, reply = exchange(plain, COMPLETIONS, b" " * ((64 << 20) + 1))
    assert (status, reply["error"]["type"]) == (413, "invalid_request_error")


def raw_request(**body):
    data = json.dumps(body).encode()
    return b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (
        COMPLETIONS.encode(),
        len(data),
        data,
    )


def raw_connection(server):
    host, port = server.http_url.removeprefix("http://").split(":")
    return socket.create_connection((host, int(port)), timeout=60)


@pytest.mark.parametrize("stream", [False, True])
def test_client_that_leaves_cancels_its_request(serve, tiny, stream):
    server = serve(tiny(), draft="none", max_sequences=1)
    for _ in range(5):
        with raw_connection(server) as connection:
            connection.sendall(raw_request(stream=stream, **ENDLESS))
            if stream:
                assert connection.recv(12) == b"HTTP/1.1 200"
            else:
                assert exchange(server, "/health")[0] == 200
    wait_until_idle(server)
    assert post(server, COMPLETIONS, prompt="x", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_pipelined_requests_are_answered_in_order(plain):
    with raw_connection(plain) as connection:
        connection.sendall(raw_request(prompt="x", max_tokens=500, ignore_eos=True))
        assert exchange(plain, "/health")[0] == 200
        connection.sendall(raw_request(prompt="x" * 200000))
        received = b""
        while b'"error"' not in received:
            received += (more := connection.recv(1 << 16))
            assert more
    assert received.index(b'"completion_tokens":500') < received.index(b"HTTP/1.1 400")


def test_client_that_stops_reading_pauses_only_its_own_stream(start_server, tiny):
    server = start_server(tiny(TinyModel(vocabulary=1024)), draft="none")
    body = ENDLESS | {"n": 4, "logprobs": 1024, "stream": True, "return_token_ids": True}  # Over 100 MB.
    before_bytes = server.router.memory_info().rss
    with contextlib.closing(connect(server)) as connection:
        connection.request("POST", COMPLETIONS, json.dumps(body))
        response = connection.getresponse()
        wait_until_idle(server)
        assert post(server, COMPLETIONS, prompt="x", max_tokens=1)["usage"]["completion_tokens"] == 1
        assert server.is_sanitized or server.router.memory_info().rss - before_bytes < 32 << 20
        assert sum(line.count(b'"token_ids"') for line in response) == 4000


def test_draining_server_finishes_its_streams_and_answers_503(start_server, tiny):
    server = start_server(tiny(TinyModel(vocabulary=1024)), draft="none")
    with contextlib.closing(connect(server)) as connection:
        connection.request(
            "POST", COMPLETIONS, json.dumps(ENDLESS | {"n": 1, "logprobs": 1024, "stream": True})
        )
        response = connection.getresponse()
        server.process.terminate()
        wait_until(lambda: exchange(server, "/health")[0] == 503, "readiness to fail")
        assert exchange(server, COMPLETIONS, VALID[COMPLETIONS])[1]["error"]["code"] == "unavailable"
        assert response.read().endswith(b"data: [DONE]\n\n")
    assert server.process.wait(60) == 0


def test_draining_server_waits_until_a_large_reply_has_been_read(start_server, tiny):
    server = start_server(tiny(TinyModel(vocabulary=1024)), draft="none")
    body = ENDLESS | {"n": 1, "max_tokens": 500, "logprobs": 1024}  # More than the sockets' buffers hold.
    with contextlib.closing(connect(server)) as connection:
        connection.request("POST", COMPLETIONS, json.dumps(body))
        response = connection.getresponse()
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.5)
        assert json.load(response)["usage"]["completion_tokens"] == 500
    assert server.process.wait(60) == 0


def send_bytes(server, request):
    """Gives all that comes back until the server closes the connection."""
    with contextlib.closing(connect(server)) as connection:
        connection.send(request.encode())
        with connection.sock.makefile("rb") as reply:
            return reply.read().decode()


def test_head_gets_the_status_of_get_and_no_body(plain):
    reply = send_bytes(plain, "HEAD /health HTTP/1.1\r\nConnection: close\r\n\r\n")
    assert reply.startswith("HTTP/1.1 200 ")
    assert reply.endswith("\r\n\r\n")


def test_stream_over_http_1_0_ends_by_closing(plain):
    body = json.dumps({"prompt": "x", "max_tokens": 3, "stream": True})
    headers = f"Connection: Keep-Alive\r\nContent-Length: {len(body)}"
    reply = send_bytes(plain, f"POST {COMPLETIONS} HTTP/1.0\r\n{headers}\r\n\r\n{body}")
    assert "Content-Length" not in reply
    assert reply.endswith("data: [DONE]\n\n")


def test_a_model_of_the_other_kind_has_its_own_code(plain):
    status, reply = exchange(plain, "/classify", {"input": "a"})
    assert (status, reply["error"]["code"]) == (409, "other_kind_of_model")
