"""No large request or reply stalls the others, or holds memory that the server does not count."""

import contextlib
import http.client
import json
import re
import ssl
import time
from http import HTTPStatus

import grpc
import numpy as np
import pytest

from support.api import pb, rpc
from support.certificates import make_identity
from support.client import score_request
from support.examples import endless_request
from support.faults import steps_held
from support.http2 import BareCall
from support.http_api import connect, exchange, post
from support.observing import metrics, wait_for_metric
from support.reply import gather
from support.server import wait_until, wait_until_idle
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

MODEL = TinyModel("mistral", layers=1, vocabulary=2048, context=8192)
MIB = 1 << 20
BUDGET_MIB = 64
WIDE = {"echo": True, "logprobs": 1024, "max_tokens": 1, "seed": 1}  # 2 MB for a prompt of 100 ids.
SENTENCE = "The quick brown fox jumps over the lazy dog. "
CANCELLED = 'requests_total{outcome="cancelled"}'


@pytest.fixture
def server(serve, tiny):
    shared = serve(tiny(MODEL), draft="none")
    yield shared
    wait_until_empty(shared)


@pytest.fixture
def tight(serve, tiny):
    shared = serve(tiny(MODEL), draft="none", max_open_mib=BUDGET_MIB)
    yield shared
    wait_until_empty(shared)


def metric(server, name):
    return metrics(server.http_url)[name]


def wait_until_empty(server):
    wait_for_metric(server, "memory_budget_used_bytes", 0)
    assert metric(server, "reply_bytes") == 0


def batch(prompts, tokens):
    return [prompt_ids(tokens, index) for index in range(prompts)]


def send(server, body, path="/v1/completions"):
    connection = connect(server)
    connection.request("POST", path, json.dumps(body))
    return contextlib.closing(connection)


def refusal(server, body, path="/v1/completions"):
    status, reply = exchange(server, path, body)
    return status, reply["error"]["message"]


def complete_one(server):
    assert post(server, "/v1/completions", prompt="x", max_tokens=2, ignore_eos=True)["choices"]


def without_index(choice):
    return {name: value for name, value in choice.items() if name != "index"}


# ---- Building replies


def test_others_are_served_while_large_replies_are_built(server):
    """More of them than any lane has threads, and each of over 300 MB."""
    body = {"prompt": prompt_ids(10), "n": 4, "max_tokens": 4000, "ignore_eos": True, "logprobs": 1024}
    before = metric(server, CANCELLED)
    with contextlib.ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(send(server, body))
        wait_for_metric(server, "open_requests", 6)
        complete_one(server)
        assert len(post(server, "/v1/completions", prompt=prompt_ids(20), **WIDE)["choices"]) == 1
        assert len(server.run(endless_request("x", 3, logprobs={"row": True})).only.tokens) == 3
        assert metric(server, "open_requests") >= 6
    wait_for_metric(server, CANCELLED, before + 6)


def test_large_reply_has_the_choices_of_its_prompts_alone_streamed_or_not(server):
    """Its lists span several blocks, and all but the last choice get a copy of the prompt's."""
    fields = WIDE | {"n": 3, "max_tokens": 2, "prompt_logprobs": 300, "return_token_ids": True}
    prompts = batch(2, 30)
    choices = post(server, "/v1/completions", prompt=prompts, **fields)["choices"]
    assert [choice["index"] for choice in choices] == list(range(6))
    for place, prompt in enumerate(prompts):
        rows = server.run(endless_request(prompt, 0, logprobs={"top": 1024, "prompt_from": 0}))
        expected = [list(token.logprobs.top.values) for token in rows.prompt_tokens[1:]]
        for choice in choices[3 * place : 3 * place + 3]:
            listed = [list(row.values())[:1024] for row in choice["logprobs"]["top_logprobs"][1:30]]
            assert np.array_equal(np.float32(listed), np.float32(expected))
            assert choice["prompt_token_ids"] == prompt
            assert choice["prompt_logprobs"] == choices[3 * place]["prompt_logprobs"]
    streamed = [[] for _ in choices]
    for event in post(server, "/v1/completions", prompt=prompts, stream=True, **fields):
        (choice,) = event["choices"]
        streamed[choice["index"]] += choice["logprobs"]["top_logprobs"]
    assert streamed == [choice["logprobs"]["top_logprobs"] for choice in choices]


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_reply_sent_in_pieces_has_its_length_and_keeps_the_connection(serve, tiny, tmp_path, secure):
    own = make_identity(tmp_path, "server")
    flags = {"tls_cert": own.certificate, "tls_key": own.key} if secure else {}
    address = serve(tiny(MODEL), draft="none", **flags).http_url.split("//")[1]
    if secure:
        context = ssl.create_default_context(cafile=own.certificate)
        connection = http.client.HTTPSConnection(address, context=context)
    else:
        connection = http.client.HTTPConnection(address)
    prompt = prompt_ids(8000)
    body = json.dumps({"prompt": prompt, "n": 64, "max_tokens": 0, "return_token_ids": True})
    with contextlib.closing(connection):
        for _ in range(2):
            connection.request("POST", "/v1/completions", body)
            response = connection.getresponse()
            text = response.read()
            assert len(text) == int(response.getheader("Content-Length")) > MIB
            assert not response.will_close
            assert [choice["prompt_token_ids"] for choice in json.loads(text)["choices"]] == [prompt] * 64


def test_long_tokenize_reply_has_the_ids_of_grpc(server):
    text = SENTENCE * 10_000
    reply = post(server, "/tokenize", prompt=text)
    assert reply["tokens"] == server.tokenize(text)
    assert reply["count"] == len(reply["tokens"]) > 1 << 16


# ---- The limit on one reply

STREAM_IT = "the reply would pass the limit of 512 MiB; stream it, ask for less, or use gRPC"
FEWER = "the logprobs of one prompt would pass the limit of 512 MiB; ask for fewer, or use gRPC"
OVERSIZED = {
    "ids": lambda: {"prompt": [[2000] * 8000] * 160, "n": 128, "max_tokens": 0, "return_token_ids": True},
    "echoed text": lambda: {"prompt": ["x" * 5000] * 900, "n": 128, "max_tokens": 0, "echo": True},
    "echoed logprobs": lambda: WIDE | {"prompt": prompt_ids(1000), "n": 128},
    "prompt logprobs": lambda: {"prompt": batch(120, 100), "prompt_logprobs": 1024},
    "output": lambda: {"prompt": "x", "n": 128, "max_tokens": 900, "logprobs": 1024, "ignore_eos": True},
    "least output": lambda: {"prompt": "x", "n": 128, "max_tokens": 900, "logprobs": 1024, "min_tokens": 900},
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_reply_that_must_pass_the_limit_is_refused_before_any_step(server, case):
    wait_for_metric(server, "running_sequences", 0)
    steps = metric(server, "steps_total")
    assert refusal(server, OVERSIZED[case]()) == (HTTPStatus.BAD_REQUEST, STREAM_IT)
    assert metric(server, "steps_total") == steps


@pytest.mark.parametrize("stream", [False, True])
def test_streaming_is_not_advised_where_it_would_not_help(serve, tiny, stream):
    server = serve(tiny(MODEL, context=16384), draft="none")
    body = {"prompt": prompt_ids(12000), "prompt_logprobs": 1024, "stream": stream}
    assert refusal(server, body) == (HTTPStatus.BAD_REQUEST, FEWER)
    assert metric(server, "steps_total") == 0


@pytest.mark.full
def test_reply_that_turns_out_too_large_is_refused_before_its_copies_are_made(start_server, tiny):
    server = start_server(tiny(MODEL), draft="none")
    assert refusal(server, WIDE | {"prompt": prompt_ids(400), "n": 128}) == (400, STREAM_IT)
    assert server.is_sanitized or server.peak_resident_bytes() < 256 * MIB


def test_large_max_tokens_is_no_reason_to_refuse(server):
    stops = list(range(256))
    body = {"prompt": "x", "n": 128, "max_tokens": 8000, "logprobs": 1024, "stop_token_ids": stops}
    assert len(post(server, "/v1/completions", logit_bias={"7": 100}, **body)["choices"]) == 128


@pytest.mark.full
def test_streamed_batch_past_the_limit_is_served_in_little_memory(start_server, tiny):
    server = start_server(tiny(MODEL), draft="none")
    sizes, most_counted = {}, 0
    with send(server, WIDE | {"prompt": batch(300, 100), "stream": True}) as connection:
        for line in connection.getresponse():
            if index := re.search(rb'"choices":\[\{"index":(\d+)', line[:4096]):
                sizes[int(index[1])] = len(line)
                most_counted = max(most_counted, metric(server, "reply_bytes"))
    assert sorted(sizes) == list(range(300))
    assert sum(sizes.values()) > 512 * MIB
    assert MIB < most_counted < 64 * MIB
    assert server.is_sanitized or server.peak_resident_bytes() < 512 * MIB


# ---- The server's budget


def test_stream_that_nobody_reads_stops_being_built(tight):
    with send(tight, WIDE | {"prompt": prompt_ids(100), "n": 128, "stream": True}) as connection:
        response = connection.getresponse()  # 128 events of 2 MB.
        wait_until_idle(tight)
        assert MIB < metric(tight, "reply_bytes") < 16 * MIB
        assert sum(line.startswith(b"data: {") for line in response) == 128


def test_unread_replies_fill_the_budget_and_shut_out_no_small_request(tight):
    body = WIDE | {"prompt": prompt_ids(20), "n": 56}  # 24 MB.
    with contextlib.ExitStack() as stack:
        responses = [stack.enter_context(send(tight, body)).getresponse() for _ in range(4)]
        assert [each.status for each in responses[:2]] == [HTTPStatus.OK] * 2
        assert responses[-1].status == HTTPStatus.SERVICE_UNAVAILABLE
        assert "unread replies" in json.load(responses[-1])["error"]["message"]
        counted = metrics(tight.http_url)
        assert counted["open_requests"] == 0
        assert 24 * MIB < counted["reply_bytes"] == counted["memory_budget_used_bytes"]
        assert counted["reply_bytes"] < counted["memory_budget_bytes"] == BUDGET_MIB * MIB
        complete_one(tight)
        assert len(json.load(responses[0])["choices"]) == 56
        assert metric(tight, "reply_bytes") < counted["reply_bytes"] - 8 * MIB


@pytest.mark.full
def test_memory_of_unread_replies_is_what_is_counted_and_goes_back(start_server, tiny):
    server = start_server(tiny(MODEL), draft="none")
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(send(server, WIDE | {"prompt": prompt_ids(100), "n": 128})) for _ in range(4)
        ]
        assert {stack.enter_context(each.getresponse()).status for each in connections} == {HTTPStatus.OK}
        counted = metric(server, "reply_bytes")
        assert counted > 1024 * MIB
        assert server.is_sanitized or server.router.memory_info().rss < counted + 128 * MIB
    wait_until_empty(server)
    assert server.is_sanitized or server.router.memory_info().rss < 256 * MIB


def test_unread_tokenize_reply_is_counted(tight):
    with send(tight, {"prompt": "\x7f" * 4_000_000}, "/tokenize") as connection:
        assert connection.getresponse().status == HTTPStatus.OK
        assert metric(tight, "reply_bytes") > 4 * MIB


def detokenize_request(server, reply_bytes):
    longest = max(range(500), key=lambda token: len(server.detokenize([token])))
    return pb.DetokenizeRequest(token_ids=[longest] * (reply_bytes // len(server.detokenize([longest]))))


def narrow_channel(server):
    """It takes little more of a reply than has been asked for."""
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.http2.bdp_probe", 0),
        ("grpc.max_receive_message_length", -1),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.insecure_channel(server.grpc_address, options)


def test_unread_grpc_replies_are_counted_and_bounded(tight):
    request = detokenize_request(tight, 20 * MIB)
    with narrow_channel(tight) as channel:
        # Called as a stream, its reply waits until it is asked for.
        detokenize = channel.unary_stream("/lockstep.v1.InferenceService/Detokenize")
        unread = [detokenize(request.SerializeToString()) for _ in range(2)]
        wait_until(lambda: metric(tight, "reply_bytes") > 39 * MIB, "both replies")
        with pytest.raises(grpc.RpcError) as failure:
            tight.stub.Detokenize(request)
        assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
        assert len(tight.generate("x", 1).only.tokens) == 1
        for call in unread:
            call.cancel()


def test_unread_replies_may_wait_until_another_is_refused(start_server, tiny):
    server = start_server(tiny(MODEL), draft="none", max_open_mib=BUDGET_MIB, receive_seconds=1)
    rows = endless_request(prompt_ids(500), 1, logprobs={"top": 1024, "prompt_from": 0})
    events = WIDE | {"prompt": prompt_ids(100), "n": 128, "stream": True}
    large = {"prompt": [[2000] * 8000] * 7, "n": 128, "max_tokens": 0, "return_token_ids": True}  # 36 MB.
    with narrow_channel(server) as channel, send(server, events) as connection:
        detokenize = channel.unary_stream("/lockstep.v1.InferenceService/Detokenize")
        unread = [detokenize(detokenize_request(server, 20 * MIB).SerializeToString())]
        unread.append(rpc.InferenceServiceStub(channel).Generate(rows))
        response = connection.getresponse()
        wait_until(lambda: metric(server, "reply_bytes") > 22 * MIB, "the replies")
        wait_until_router_rests(server)
        time.sleep(1.5)
        assert metric(server, "open_requests") == 2
        assert metric(server, "reply_bytes") > 22 * MIB

        assert refusal(server, large)[0] == HTTPStatus.SERVICE_UNAVAILABLE
        wait_until_empty(server)
        assert len(post(server, "/v1/completions", **large)["choices"]) == 7 * 128
        for call in unread:
            with pytest.raises(grpc.RpcError, match="was not being read") as failure:
                list(call)
            assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
        with pytest.raises(http.client.IncompleteRead):
            response.read()


@pytest.mark.full
def test_unread_batches_do_not_keep_every_open_request(start_server, tiny):
    server = start_server(tiny(MODEL), draft="none", receive_seconds=1)
    body = {"prompt": batch(2048, 20), "echo": True, "logprobs": 20, "max_tokens": 1, "stream": True}
    with send(server, body), send(server, body):
        wait_for_metric(server, "generated_tokens_total", 4096)
        wait_until_router_rests(server)
        time.sleep(1.5)
        assert "4096 open requests" in refusal(server, {"prompt": "x"})[1]
        wait_until_empty(server)
        complete_one(server)


def test_unread_grpc_stream_is_counted(tight):
    request = endless_request(prompt_ids(2000), 1, logprobs={"top": 1024, "prompt_from": 0})
    with contextlib.closing(BareCall(tight.grpc_address, "Generate", request)) as call:
        call.first_headers()
        counted = metrics(tight.http_url)
        assert counted["memory_budget_used_bytes"] > MIB
        assert counted["reply_bytes"] > 64 << 10


def test_what_no_empty_server_could_hold_is_not_worth_a_retry(tight):
    status, message = refusal(tight, WIDE | {"prompt": prompt_ids(100), "n": 128})
    assert (status, "--max-open-mib" in message) == (HTTPStatus.BAD_REQUEST, True)
    assert refusal(tight, WIDE | {"prompt": batch(300, 100), "stream": True}) == (
        HTTPStatus.BAD_REQUEST,
        "prompt: the batch is too large; send fewer prompts",
    )


# ---- Admission


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "new"])
def test_prompts_that_share_a_prefix_run_together(serve, tiny, cached):
    limits = {"draft": "none", "kv_cache_tokens": 4096, "max_context": 4096}
    server = serve(tiny(MODEL), **limits)
    prefix = prompt_ids(2300, f"prefix {cached}")
    prompts = [prefix + prompt_ids(8, index) for index in range(16)]
    fields = {"max_tokens": 16, "ignore_eos": True, "seed": 1, "logprobs": 1}
    if cached:
        server.generate(prefix, 1)
    before = metric(server, "steps_total")
    reply = post(server, "/v1/completions", prompt=prompts, **fields)
    assert metric(server, "steps_total") - before < 64  # About 20; one at a time, they take 256.
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == (15 + cached) * 2288
    for index in (0, 15):
        (alone,) = post(server, "/v1/completions", prompt=prompts[index], cache_salt=f"{index}", **fields)[
            "choices"
        ]
        assert without_index(reply["choices"][index]) == without_index(alone)


@pytest.mark.parametrize("tail", [8, 60])
def test_separate_calls_that_share_a_prefix_run_together(serve, tiny, tail):
    server = serve(tiny(MODEL), draft="none", kv_cache_tokens=4096, max_context=4096)
    prefix = prompt_ids(2300, f"prefix {tail}")
    requests = [endless_request(prefix + prompt_ids(tail, index), 16) for index in range(16)]
    server.generate(prefix, 1)
    before = metric(server, "steps_total")
    with steps_held(server):  # So the first has a step to itself, and the others all come during that step.
        streams = [server.start(requests[0])]
        wait_for_metric(server, "running_sequences", 1)
        streams += [server.start(request) for request in requests[1:]]
        wait_for_metric(server, "waiting_requests", 15)
    replies = [gather(stream) for stream in streams]
    assert metric(server, "steps_total") - before <= 24
    assert replies[-1] == server.run(requests[-1])


def test_newcomer_does_not_wait_for_all_of_a_batch(serve, tiny):
    server = serve(tiny(MODEL), draft="none", max_sequences=2)
    with send(server, {"prompt": batch(2048, 4), "max_tokens": 200, "ignore_eos": True}):
        wait_for_metric(server, "open_requests", 2048)
        complete_one(server)
        assert metric(server, "waiting_requests") > 1024
    wait_until(
        lambda: metric(server, "waiting_requests") + metric(server, "running_sequences") == 0, "its end"
    )
    assert metric(server, "generated_tokens_total") < 1024 * 200


# ---- Cancelling


def router_seconds(server):
    return sum(server.router.cpu_times()[:2])


def wait_until_router_rests(server):
    def rests():
        before = router_seconds(server)
        time.sleep(0.3)
        return router_seconds(server) - before < 0.02

    wait_until(rests, "the router to go idle")


def slow_score(items):
    """Its last item is wrong, so that all its cost is that of tokenizing."""
    return score_request("x", *[SENTENCE * 100] * items, [MODEL.vocabulary])


@pytest.mark.parametrize("calls", [1, pytest.param(3, marks=pytest.mark.full)], ids=["validated", "queued"])
def test_cancelled_grpc_request_is_not_validated_to_its_end(server, calls):
    """Compares the router's processor time with that for a tenth of the request."""
    began = router_seconds(server)
    with pytest.raises(grpc.RpcError, match=r"items\[1400\]"):
        server.run(slow_score(1400))
    whole_seconds = 10 * calls * (router_seconds(server) - began)
    request, before, began = slow_score(14000), metric(server, CANCELLED), router_seconds(server)
    streams = [server.start(request) for _ in range(calls)]
    wait_until(lambda: router_seconds(server) > began + whole_seconds / 5, "the validation")
    for stream in streams:
        stream.cancel()
    wait_until(lambda: metric(server, CANCELLED) > before, "the cancellation")
    wait_until_router_rests(server)
    assert router_seconds(server) - began < whole_seconds / 2


def test_batch_whose_client_has_gone_is_not_read_to_its_end(server):
    before = metrics(server.http_url)
    body = json.dumps({"prompt": [SENTENCE * 200] * 2048, "max_tokens": 1}).encode()
    for _ in range(3):  # One more than are read at a time.
        with contextlib.closing(connect(server)) as connection:
            connection.request("POST", "/v1/completions", body)
    wait_until(lambda: metric(server, CANCELLED) >= before[CANCELLED] + 3, "the cancellations")
    wait_until_empty(server)
    after = metrics(server.http_url)
    # Each prompt that had reached the engine would count by itself.
    assert after[CANCELLED] == before[CANCELLED] + 3
    assert after["prompt_tokens_total"] == before["prompt_tokens_total"]


# ---- Messages of many parts


def selecting_request(items, tokens):
    """Built as bytes, which takes Python far less time."""
    ids = prompt_ids(tokens)
    lists = [{"ids": [token, 7][: 1 + place % 2]} for place, token in enumerate(ids)]
    one = pb.ScoreRequest(items=[{"continuation": {"token_ids": {"ids": ids}}, "selected_ids": lists}])
    return pb.ScoreRequest.FromString(
        score_request("x").SerializeToString() + one.SerializeToString() * items
    )


def test_score_takes_a_million_short_lists_of_selected_ids(server):
    stream = server.start(selecting_request(2000, 500))
    token = next(stream).tokens[0]
    stream.cancel()
    assert list(token.logprobs.selected.ids) == [token.id]
    assert list(token.logprobs.selected.values) == [token.logprobs.raw]


@pytest.mark.full
def test_score_of_a_million_short_lists_is_served_to_its_end(server):
    (alone,) = [each.total for each in server.start(selecting_request(1, 500)) if each.HasField("total")]
    totals = [each.total for each in server.start(selecting_request(2000, 500)) if each.HasField("total")]
    assert totals == [alone] * 2000


@pytest.mark.full
def test_message_of_too_many_parts_is_refused_by_a_stated_limit(server):
    item = pb.ScoreRequest(items=[{"selected_ids": [{}] * 8000}]).SerializeToString()
    score = server.channel.unary_stream("/lockstep.v1.InferenceService/Score")
    with pytest.raises(grpc.RpcError) as failure:
        list(score(item * 2000))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "over 1024 MiB once unpacked" in failure.value.details()
