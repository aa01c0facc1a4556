"""The containers that the Helm chart renders, run to an answer and through a pod's life."""

import contextlib
import shutil
import signal
import threading
from dataclasses import replace

import grpc
import pytest
import zmq

from support.adapters import write_adapter
from support.admin import upload
from support.api import pb, rpc
from support.certificates import make_identity
from support.client import Client
from support.command import Command
from support.examples import endless_request
from support.faults import LONG_REQUEST, WIDE_MODEL, begin
from support.kubernetes import Kubernetes
from support.kv_events import open_socket
from support.mock_hub import MockHub, Storage
from support.pod import Pod
from support.reply import gather
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids
from support.tools import free_ports

pytestmark = pytest.mark.full

PROBES = "startupProbe", "livenessProbe", "readinessProbe"
FROM_CLAIM = {"name": "/models", "volume": {"persistentVolumeClaim": {"claimName": "model"}}}
GENERATE = "generate", "Hi", "--seed=1", "--max-tokens=8", "--json"


@pytest.fixture
def model(tiny):
    return tiny(WIDE_MODEL)


def render(folder, values):
    grpc_port, http_port = free_ports(2)
    usual = {
        "listen": {"host": "127.0.0.1", "grpcPort": grpc_port, "httpPort": http_port},
        "model": FROM_CLAIM,
        "flags": {"tensor-parallel": 2, "threads": 1},
        "drain": {"delaySeconds": 1},
    }
    return Kubernetes(folder).render(usual | values)


@pytest.fixture
def make_pod(bin_dir, model, tmp_path):
    with contextlib.ExitStack() as stack:

        def make(values, sources=None):
            spec = render(tmp_path, values)["Deployment"]["spec"]["template"]["spec"]
            return stack.enter_context(Pod(spec, tmp_path, {"model": model} | (sources or {}), bin_dir))

        yield make


@pytest.fixture
def make_secret(tmp_path_factory):
    def make(files):
        folder = tmp_path_factory.mktemp("secret")
        for name, content in files.items():
            (folder / name).write_text(content if isinstance(content, str) else content.read_text())
        return folder

    return make


@pytest.fixture
def hub():
    with Storage() as storage, MockHub(storage) as server:
        yield server


def from_hub(hub, folders, **model):
    for name, folder in folders.items():
        hub.publish(name, {path.name: path.read_bytes() for path in folder.iterdir()})
    return {"model": {"name": "maker/model", **model}, "env": [{"name": "HF_ENDPOINT", "value": hub.url}]}


def client_of(pod):
    return contextlib.closing(Client(f"127.0.0.1:{pod.port('grpc')}"))


def kill(pod, name):
    pod.first_process(name).kill()
    pod.wait(name)
    wait_until(lambda: not pod.probe("readinessProbe"), "readiness to fail")


def test_a_pod_downloads_a_gated_model_and_its_drafter_and_answers(make_pod, make_secret, hub, tiny, plain):
    hub.token = "hf_made_up_for_this_test"
    folders = {"maker/model": tiny(), "maker/draft": tiny(TinyModel().draft())}
    values = from_hub(hub, folders, draft="maker/draft", hubTokenSecret="hub")
    pod = make_pod(values, {"hub": make_secret({"token": hub.token + "\n"})})
    pod.start_all()
    request = endless_request(prompt_ids(5), 20)
    with client_of(pod) as client:
        assert client.get_model().model == "maker/model"
        assert client.run(request) == plain.run(request)
    assert "maker/draft" in pod.log("router")


def test_a_pod_downloads_the_revision_that_it_serves(make_pod, hub, tiny, plain):
    values = from_hub(hub, {"maker/model": tiny(family="gpt2")})
    hub.publish("maker/model", {path.name: path.read_bytes() for path in tiny().iterdir()}, branch="v2")
    pod = make_pod(values | {"flags": values.get("flags", {}) | {"revision": "v2"}})
    pod.start_all()
    with client_of(pod) as client:
        assert client.get_model().fingerprint == plain.get_model().fingerprint


def test_a_download_stops_at_sigterm(make_pod, hub, tiny):
    asked, done = threading.Event(), threading.Event()
    hub.storage.send = lambda *_: (asked.set(), done.wait(120))
    pod = make_pod(from_hub(hub, {"maker/model": tiny()}))
    pod.start("download-model", init=True)
    assert asked.wait(60)
    pod.first_process("download-model").terminate()
    status = pod.wait("download-model")
    done.set()
    assert status == 128 + signal.SIGTERM


@pytest.mark.parametrize("tls", ["none", "server", "mutual"])
def test_probes_tell_a_loading_pod_from_a_dead_one(
    make_pod, make_secret, bin_dir, serve, model, tmp_path, tls
):
    root = make_identity(tmp_path, "root", signs=True)
    server, client = (make_identity(tmp_path, name, root) for name in ("server", "client"))
    sources = {
        "keys": make_secret({"keys": "the-key\n"}),
        "server": make_secret({"tls.crt": server.certificate, "tls.key": server.key}),
        "client": make_secret({"tls.crt": client.certificate, "tls.key": client.key}),
        "root": make_secret({"ca.crt": root.certificate}),
    }
    values, flags = {}, ["--api-key-file", sources["keys"] / "keys"]
    if tls != "none":
        values |= {"secret": "server"}
        flags += ["--tls-ca", root.certificate]
    if tls == "mutual":
        values |= {"clientCaSecret": "root", "probeSecret": "client"}
        flags += ["--tls-cert", client.certificate, "--tls-key", client.key]
    pod = make_pod({"tls": values, "apiKeysSecret": "keys"}, sources)

    assert [pod.probe(kind) for kind in PROBES] == [False, False, False]
    pod.start("router")
    wait_until(lambda: pod.probe("startupProbe"), "the router")
    assert [pod.probe(kind) for kind in PROBES] == [True, True, False]
    pod.start("workers")
    pod.wait_until_ready()

    lockstep, address = Command(bin_dir), f"--server=127.0.0.1:{pod.port('grpc')}"
    expected = lockstep(*GENERATE, "--server", serve(model).grpc_address).object["tokens"]
    assert lockstep(*GENERATE, address, *flags).object["tokens"] == expected
    assert lockstep(*GENERATE, address, *flags[2:]).status == 2
    if tls == "mutual":
        assert lockstep(*GENERATE, address, *flags[:4]).status == 3


def test_a_stream_outlives_the_workers_container_a_frozen_rank_and_the_pods_deletion(make_pod, serve, model):
    expected = serve(model).run(LONG_REQUEST)
    pod = make_pod({})
    pod.start_all()
    with client_of(pod) as client:
        stream = begin(client)
        kill(pod, "workers")
        assert pod.probe("livenessProbe")
        pod.start("workers")
        pod.wait_until_ready()

        pod.delete()
        wait_until(lambda: not pod.probe("readinessProbe"), "the drain")
        frozen = pod.first_process("workers").children()[-1]
        frozen.suspend()
        assert gather(stream) == expected
        assert not frozen.is_running()
    assert (pod.wait("router"), pod.wait("workers")) == (0, 0)


def test_new_weights_outlive_the_workers_container_but_not_the_routers(
    make_pod, make_secret, serve, tiny, model
):
    newer = tiny(WIDE_MODEL, seed=1)
    values = {"volume": {"persistentVolumeClaim": {"claimName": "newer"}}, "adminKeysSecret": "admin"}
    pod = make_pod({"newWeights": values}, {"newer": newer, "admin": make_secret({"keys": "trainer\n"})})
    pod.start_all()
    request, expected = endless_request(prompt_ids(5), 8), {"workers": newer, "router": model}
    with client_of(pod) as client:
        load = rpc.AdminServiceStub(client.channel).LoadWeights
        load(pb.LoadWeightsRequest(folder="/weights"), metadata=[("authorization", "Bearer trainer")])
    for name, folder in expected.items():
        kill(pod, name)
        pod.start(name)
        pod.wait_until_ready()
        with client_of(pod) as client:
            assert client.run(request) == serve(folder).run(request)


def test_uploads_outlive_the_workers_container_and_a_new_router_clears_them(
    make_pod, make_secret, serve, tiny, tmp_path
):
    values = {"spool": {"enabled": True}, "newWeights": {"adminKeysSecret": "admin"}}
    pod = make_pod(values, {"admin": make_secret({"keys": "trainer\n"})})
    pod.start_all()
    request, newer = endless_request(prompt_ids(5), 8), replace(WIDE_MODEL, seed=1)
    with client_of(pod) as client:
        upload(client, newer.tensors(), metadata=[("authorization", "Bearer trainer")])
    for name, served, files in [("workers", newer, 1), ("router", WIDE_MODEL, 0)]:
        kill(pod, name)
        pod.start(name)
        pod.wait_until_ready()
        with client_of(pod) as client:
            assert client.run(request) == serve(tiny(served)).run(request)
        assert len(list((tmp_path / "spool").rglob("*.safetensors"))) == files


def test_a_pod_downloads_an_adapter_and_serves_it(make_pod, hub, serve, tiny, tmp_path_factory):
    adapter = write_adapter(
        tmp_path_factory.mktemp("adapter"), TinyModel(), base_model_name_or_path="maker/model"
    )
    values = from_hub(hub, {"maker/model": tiny(), "maker/sql": adapter})
    pod = make_pod(values | {"adapters": {"sql": "maker/sql"}})
    pod.start_all()
    request = endless_request(prompt_ids(5), 8, model="sql")
    with client_of(pod) as client:
        assert client.run(request) == serve(tiny(), lora_modules=f"sql={adapter}").run(request)


def test_a_pod_whose_weights_have_gone_stays_alive_for_its_rescue(
    make_pod, serve, tiny, model, tmp_path_factory
):
    own, newer = shutil.copytree(model, tmp_path_factory.mktemp("claim") / "model"), tiny(WIDE_MODEL, seed=1)
    values = {"volume": {"persistentVolumeClaim": {"claimName": "newer"}}}
    pod = make_pod({"newWeights": values}, {"model": own, "newer": newer})
    pod.start_all()
    (own / "model.safetensors").unlink()
    kill(pod, "workers")
    pod.start("workers")
    wait_until(lambda: "cannot load its weights again" in pod.log("router"), "the router to say why")
    assert [pod.probe(kind) for kind in PROBES] == [True, True, False]
    request = endless_request(prompt_ids(5), 8)
    with client_of(pod) as client:
        rpc.AdminServiceStub(client.channel).LoadWeights(pb.LoadWeightsRequest(folder="/weights"), timeout=60)
        pod.wait_until_ready()
        assert client.run(request) == serve(newer).run(request)


def test_a_pod_publishes_kv_events_under_its_address_and_the_name_that_clients_send(make_pod):
    port, replay_port = free_ports(2)
    events = {"enabled": True, "port": port, "replayPort": replay_port}
    pod = make_pod({"kvEvents": events, "flags": {"model-name": "chat"}, "router": {"memoryMiB": 512}})
    pod.start_all()
    with open_socket(zmq.SUB) as subscriber:
        subscriber.subscribe("kv@")
        subscriber.connect(f"tcp://127.0.0.1:{port}")
        assert subscriber.recv_multipart()[0].decode() == f"kv@127.0.0.1:{pod.port('http')}@chat"


def test_the_router_heeds_the_callers_that_the_chart_writes(make_pod, make_secret, tmp_path):
    callers = {
        "default": {"requests_per_minute": 1},
        "named": {"chat": {"weight": 4, "requests_per_minute": None, "tokens_per_minute": 20_000_000}},
        "header": "x-team",
    }
    config = render(tmp_path, {"callers": callers})["ConfigMap"]
    pod = make_pod({"callers": callers}, {config["metadata"]["name"]: make_secret(config["data"])})
    pod.start_all()
    with client_of(pod) as client:

        def ask(team):
            request = endless_request(prompt_ids(5), 1)
            return gather(client.stub.Generate(request, metadata=[("x-team", team)]))

        assert ask("chat") == ask("chat") == ask("other")
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            ask("other")


def as_member(template, index):
    """Adds the variables that LeaderWorkerSet's webhook does."""
    added = {"LWS_LEADER_ADDRESS": "127.0.0.1", "LWS_WORKER_INDEX": str(index)}
    for container in template["spec"]["containers"]:
        container["env"] += [{"name": name, "value": value} for name, value in added.items()]
    return template["spec"]


def test_a_stream_outlives_a_groups_other_pod(make_secret, bin_dir, serve, model, tmp_path, tmp_path_factory):
    values = {"enabled": True, "linkKeySecret": "link", "linkPort": free_ports(1)[0]}
    rendered = render(tmp_path, {"leaderWorkerSet": values, "flags": {"threads": 1}})
    group = rendered["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    specs = as_member(group["leaderTemplate"], 0), as_member(group["workerTemplate"], 1)
    sources = {"model": model, "link": make_secret({"key": "0123456789abcdef" * 4})}
    leader, other, successor = (
        Pod(spec, tmp_path_factory.mktemp("pod"), sources, bin_dir) for spec in (*specs, specs[1])
    )
    with leader, other, successor:
        other.start("workers")
        leader.start_all()
        with client_of(leader) as client:
            stream = begin(client)
            other.first_process("workers").kill()
            wait_until(lambda: not leader.probe("readinessProbe"), "readiness to fail")
            assert leader.probe("livenessProbe")
            successor.start("workers")
            assert gather(stream) == serve(model).run(LONG_REQUEST)
        leader.delete()
        assert (leader.wait("router"), leader.wait("workers")) == (0, 0)
        successor.delete()
        assert successor.wait("workers") == 0
