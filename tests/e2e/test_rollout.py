"""Replicas are replaced one by one under load. No client tries a request again, and none fails."""

import contextlib
import functools
import json
import socket

import grpc
import httpx2
import openai
import pytest
import requests

from support.api import rpc
from support.examples import changed, endless_request
from support.faults import LONG_REQUEST, WIDE_MODEL
from support.fleet import haproxy, load, port_of
from support.marks import full
from support.observing import metrics
from support.reply import Token, gather
from support.server import wait_until
from support.tiny_tokenizer import prompt_ids
from support.tools import free_ports

REQUEST = endless_request(prompt_ids(20), 24)
BODY = {"model": "m", "prompt": "the cat", "max_tokens": 24, "seed": 1, "logprobs": 2}
NAME = "replicas.test"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Says the openai package of completions.


@pytest.fixture
def start(start_server, tiny):
    return functools.partial(start_server, tiny(), draft="none", model_name="m", grpc_once_ready=True)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


def padded(request):
    """With an unknown field of 512 KiB: gRPC keeps no copy of so much, so it cannot quietly send it again."""
    return type(request).FromString(request.SerializeToString() + b"\xc2\x3e\x80\x80\x20" + bytes(1 << 19))


def stub_for(stack, target, policy, **config):
    config["loadBalancingConfig"] = [{policy: {}}]
    options = [("grpc.service_config", json.dumps(config)), ("grpc.enable_http_proxy", 0)]
    options.append(("grpc.use_local_subchannel_pool", 1))  # As clients in separate processes have.
    return rpc.InferenceServiceStub(stack.enter_context(grpc.insecure_channel(target, options)))


def target_of(replicas):
    return "ipv4:" + ",".join(replica.grpc_address for replica in replicas)


def grpc_callers(stack, target, policy, **config):
    stub, large = stub_for(stack, target, policy, **config), padded(REQUEST)
    return {
        policy: lambda: gather(stub.Generate(REQUEST, timeout=60)),
        f"{policy}, large": lambda: gather(stub.Generate(large, timeout=60)),
    }


def http_callers(stack, url, padding=0):
    """Each keeps its connections."""
    pooled = stack.enter_context(httpx2.Client(trust_env=False, timeout=60))
    official = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0))
    session = stack.enter_context(requests.Session())
    session.trust_env = False
    body = json.dumps(BODY) + " " * padding

    def choices(response):
        assert response.status_code == 200, response.text
        return response.json()["choices"]

    def stream():
        chunks = official.completions.create(**BODY, stream=True)
        return [value for chunk in chunks for value in chunk.choices[0].logprobs.token_logprobs]

    return {
        "httpx2": lambda: choices(pooled.post(f"{url}/v1/completions", content=body)),
        "requests": lambda: choices(session.post(f"{url}/v1/completions", json=BODY, timeout=60)),
        "openai": stream,
    }


def answered(replica):
    return metrics(replica.http_url).get('requests_total{outcome="ok"}', 0)


def retire(replica):
    replica.process.terminate()
    assert replica.process.wait(60) == 0


def replace_under_load(start, replicas, callers):
    """Each successor takes over the ports."""
    with load(callers) as await_answers:
        for replica in replicas:
            await_answers()
            retire(replica)
            http_address = replica.http_url.removeprefix("http://")
            successor = start(grpc_listen=replica.grpc_address, http_listen=http_address)
            wait_until(functools.partial(answered, successor), "the new replica to get calls")
        await_answers()


def test_grpc_clients_with_a_list_of_addresses(start, stack):
    replicas = [start() for _ in range(3)]
    callers = grpc_callers(stack, target_of(replicas), "pick_first")
    replace_under_load(start, replicas, callers | grpc_callers(stack, target_of(replicas), "round_robin"))


def test_http_clients_with_a_name_for_the_ready_replicas(start, stack, monkeypatch):
    """As with a Kubernetes Service, only new connections heed the list."""
    ready = [start() for _ in range(3)]
    look_up = socket.getaddrinfo

    def look_up_ready(host, port, *rest, **options):
        host, port = ("127.0.0.1", port_of(ready[0].http_url)) if host == NAME else (host, port)
        return look_up(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_ready)
    monkeypatch.setenv("no_proxy", NAME)
    with load(http_callers(stack, f"http://{NAME}")) as await_answers:
        for _ in range(3):
            await_answers()
            leaving = ready.pop(0)
            await_answers()
            assert answered(leaving) > 0
            retire(leaving)
            ready.append(start())
        await_answers()
    assert answered(ready[0]) > 0


@pytest.mark.parametrize(("delay", "padding"), [full(0, 0), full(3, 1 << 19)])
def test_behind_haproxy(start, stack, tmp_path, delay, padding):
    replicas = [start(drain_delay_seconds=delay, max_connection_seconds=1) for _ in range(3)]
    proxy = stack.enter_context(haproxy(replicas, tmp_path))
    callers = grpc_callers(stack, proxy.grpc_address, "pick_first")
    if not padding:
        del callers["pick_first, large"]  # HAProxy could not send it again.
    replace_under_load(start, replicas, callers | http_callers(stack, proxy.http_url, padding))


@pytest.mark.parametrize(
    ("once_ready", "policy", "config"),
    [
        (True, "pick_first", {}),
        (True, "round_robin", {}),
        (False, "round_robin", {"healthCheckConfig": {"serviceName": ""}}),
    ],
)
def test_a_replica_that_is_loading_gets_no_call(start, stack, faults, once_ready, policy, config):
    serving, (port,) = start(), free_ports(1)
    faults.stop_at("start")
    start(wait=False, grpc_listen=f"127.0.0.1:{port}", grpc_once_ready=once_ready, **faults.flags)
    faults.wait_at("start")
    with load(
        grpc_callers(stack, f"ipv4:127.0.0.1:{port},{serving.grpc_address}", policy, **config)
    ) as await_answers:
        await_answers()
    faults.go_on("start")


def test_a_client_finds_a_new_replica_when_its_connection_has_aged(start, stack):
    first, second = start(), start(max_connection_seconds=1)
    retire(first)
    with load(grpc_callers(stack, target_of([first, second]), "pick_first")):
        newcomer = start(grpc_listen=first.grpc_address)
        wait_until(lambda: answered(newcomer), "the new replica to get calls")
    assert answered(second) > 0


@pytest.mark.parametrize("policy", ["pick_first", full("round_robin")])
def test_a_stream_whose_replica_is_killed_resumes_on_another(start_server, tiny, stack, policy):
    replicas = [start_server(tiny(WIDE_MODEL), draft=draft) for draft in ("none", "ngram")]
    stub = stub_for(stack, target_of(replicas), policy)
    stream = stub.Generate(LONG_REQUEST, timeout=60)
    received = [next(stream) for _ in range(3)]
    idle, busy = sorted(replicas, key=lambda replica: metrics(replica.http_url)["open_requests"])
    busy.router.kill()
    with pytest.raises(grpc.RpcError) as failure:
        received.extend(stream)
    assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
    assert busy.process.wait(60) == 1

    before = [Token(token) for message in received for token in message.tokens]
    assert 0 < len(before) < LONG_REQUEST.stopping.max_tokens
    rest = changed(
        LONG_REQUEST, resume_token_ids=[token.id for token in before], fingerprint=received[0].fingerprint
    )
    assert before + gather(stub.Generate(rest, timeout=60)).only.tokens == idle.run(LONG_REQUEST).only.tokens
