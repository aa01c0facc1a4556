"""One group across hosts gives the bits of one host, refuses a host that differs, and outlives a lost one."""

import codecs
import contextlib
import http
import os
import secrets
import shutil
import socket
import subprocess

import grpc
import psutil
import pytest

from support import hybrids
from support.adapters import write_adapter
from support.admin import load, load_adapter
from support.client import Client, score_request
from support.command import Command
from support.examples import assert_same_model, changed, endless_request
from support.faults import (
    LONG_REQUEST,
    NOT_SERVING,
    SERVING,
    WIDE_MODEL,
    begin,
    kill_workers,
    wait_until_ready,
    watch_health,
)
from support.files import edit_json, write_tensors
from support.hosts import Hosts, NoNamespacesError
from support.http_api import exchange
from support.marks import full
from support.observing import metrics
from support.reply import gather
from support.server import wait_until, wait_until_idle
from support.tiny_head import TinyHead
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

FROZEN_SECONDS = 2
SHORT_REQUEST = endless_request(prompt_ids(20), 1, logprobs={"row": True})
REQUESTS = [
    endless_request(prompt_ids(37, 1), 24, n=2, sampling={"top_p": 0.9}, logprobs={"row": True}),
    score_request(prompt_ids(70, 2), prompt_ids(9, 3), logprobs={"prompt_from": 1, "top": 3}),
]


@pytest.fixture
def make_hosts(bin_dir, tmp_path_factory, tiny, log_starts):
    with contextlib.ExitStack() as stack:

        def make(model=None, count=2, **flags):
            try:
                hosts = Hosts(bin_dir, tmp_path_factory.mktemp("hosts"), tiny(model), count, **flags)
            except NoNamespacesError as failure:
                pytest.skip(str(failure))
            stack.enter_context(hosts)
            stack.callback(lambda: log_starts.update(dict.fromkeys(hosts.started, 0)))
            return hosts

        yield make


@pytest.fixture
def expected(serve, tiny):
    return serve(tiny(WIDE_MODEL), draft="none").run(LONG_REQUEST)


def client_of(leader):
    return contextlib.closing(Client(leader.wait_for_banner()["gRPC"]))


def why_not_ready(hosts):
    with contextlib.suppress(ConnectionError):
        status, body = exchange(hosts, "/health")
        return "" if status == http.HTTPStatus.OK else body["error"]["message"]
    return ""


def with_one_weight_changed(folder, model):
    """In the last row of a matrix, which no rank of host 0 computes with."""
    tensors = model.tensors()
    tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] *= 2
    write_tensors(model.write_without_weights(folder), tensors)
    return folder


# ---- The same bits


def test_hosts_change_no_bit(make_hosts, plain, tiny, tmp_path):
    """The second host has other kernels, its own drafter's folder, and a key that was saved on Windows."""
    drafter = tiny(TinyModel().draft())
    hosts = make_hosts(tensor_parallel=4, draft=drafter, draft_tokens=3)
    key = tmp_path / "key"
    key.write_bytes(codecs.BOM_UTF8 + hosts.flags["link_key_file"].read_bytes().replace(b"\n", b"\r\n"))
    own = {"draft": shutil.copytree(drafter, tmp_path / "draft"), "link_key_file": key}
    other, leader = hosts.start(1, cpu_kernels="portable", **own), hosts.lead()
    replies = leader.run_together(REQUESTS)
    assert replies == [plain.run(request) for request in REQUESTS]
    assert replies[0].usage.accepted_draft_tokens > 0
    assert leader.get_model().fingerprint == plain.get_model().fingerprint
    assert (len(leader.workers), len(other.workers), other.children("router")) == (2, 2, [])


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "count", "draft"),
    [(TinyModel(layers=7), 4, "eagle3"), (hybrids.MODEL, 2, "self")],
    ids=["dense", "hybrid"],
)
def test_hosts_in_namespaces_change_no_bit(make_hosts, serve, tiny, model, count, draft):
    drafter = draft if draft == "self" else tiny(TinyHead(draft))
    # Only a resolver takes this for 10.0.0.1, so the leader listens as it does for a name.
    hosts = make_hosts(model, count, apart=True, leader="10.1:50052", draft=drafter, draft_tokens=2)
    leader, _ = hosts.start_all()
    alone = serve(tiny(model), **hybrids.COLD)
    assert leader.run_together(REQUESTS) == [alone.run(request) for request in REQUESTS]
    assert leader.get_model().fingerprint == alone.get_model().fingerprint


@pytest.mark.full
def test_a_gather_may_be_longer_than_any_frame_that_a_rank_takes(make_hosts, serve, tiny):
    model, request = TinyModel(layers=1, intermediate=65536), endless_request(prompt_ids(200), 2)
    leader, _ = make_hosts(model).start_all()
    assert leader.run(request) == serve(tiny(model)).run(request)


@pytest.mark.parametrize("name", ["localhost", full("[::1]")])
def test_a_leader_in_two_parts_waits_for_a_host_and_says_so(make_hosts, plain, tmp_path_factory, name):
    hosts = make_hosts()
    hosts.flags["leader"] = hosts.flags["leader"].replace("127.0.0.1", name)
    link_dir = tmp_path_factory.mktemp("l") / "k"
    _, router = (hosts.start(0, part=part, link_dir=link_dir) for part in ("workers", "router"))
    wait_until(lambda: f"waiting for host 1 at {name}:" in why_not_ready(hosts), "the reason")
    hosts.start(1, part="workers")
    with client_of(router) as client:
        assert_same_model(client, plain)


@pytest.mark.full
def test_nccl_meets_over_the_link_on_each_hosts_own_gpus(make_hosts, start_server, emulated_dir, tiny):
    model = TinyModel(layers=1, hidden=128, heads=4, kv_heads=2, head_size=64, intermediate=128)
    flags = {"device": "cuda", "draft": "none", "max_context": 64, "max_sequences": 1, "frozen_seconds": 600}
    flags |= {"max_batch_tokens": 64, "bin_dir": emulated_dir}
    hosts = make_hosts(model, tensor_parallel=4)
    other = hosts.start(1, os.environ | {"NCCL_HOSTID": "1"}, **flags)
    leader = hosts.lead(os.environ | {"NCCL_HOSTID": "0"}, **flags)
    assert "rank 2 has GPU 0 of host 1" in other.log
    assert "rank 3 has GPU 1 of host 1" in other.log
    request = endless_request(prompt_ids(5), 3)
    assert leader.run(request) == start_server(tiny(model), **flags).run(request)


# ---- Hosts that differ


@pytest.fixture
def differences(tmp_path, tiny, faults):
    """For each: what the wrong host has, and what both logs must say."""
    (tmp_path / "key").write_text(secrets.token_hex(32))
    edit_json(TinyModel().write(tmp_path / "config") / "config.json", rms_norm_eps=1e-3)
    old_version = faults.flags["env"] | {"FAULTY_VERSION": "0.1.9"}
    return {
        "weights": (
            {"model": with_one_weight_changed(tmp_path / "weights", TinyModel())},
            "its weights differ from host 0's",
        ),
        "version": (faults.flags | {"env": old_version}, "a worker has version 0.1.9, and the router "),
        "flag": ({"quantize": "int8"}, "--quantize: int8, but none on host 0"),
        "key": ({"link_key_file": tmp_path / "key"}, "another secret"),
        "ranks": ({"tensor_parallel": 4}, "--tensor-parallel: 4 for a worker, and 2 for the router"),
        "config": ({"model": tmp_path / "config"}, "its config.json differs from host 0's"),
        "drafter": ({"draft": tiny(TinyModel().draft(0.05))}, "--draft: its files differ from host 0's"),
        "no drafter": ({"draft": "none"}, "--draft: none, but a model on host 0"),
        "no weights": ({"model": TinyModel().write_without_weights(tmp_path / "empty")}, "safetensors"),
    }


@pytest.mark.parametrize(
    "names",
    [("weights", "version", "flag", "key"), full(("ranks", "config", "drafter", "no drafter", "no weights"))],
    ids=["quick", "more"],
)
def test_a_host_that_differs_is_refused_by_name(make_hosts, plain, tiny, differences, names):
    hosts = make_hosts(draft=tiny(TinyModel().draft()))
    leader = hosts.start(0)
    for name in names:
        flags, cause = differences[name]
        wrong = hosts.start(1, **flags)
        assert wrong.process.wait(60) == 1
        assert cause in wrong.log
        wait_until(lambda cause=cause: cause in why_not_ready(hosts), f"health to name the {name}")
        assert cause in leader.log
    hosts.start(1)
    with client_of(leader) as client:
        assert_same_model(client, plain)


# ZeroMQ's RFC 23. A command of any length may follow, before the key is asked for.
CURVE_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"CURVE".ljust(52, b"\0")
# Replies of step.proto, and how the Order that answers each begins.
END, REFUSE = b"\x08\x05", b"\x08\x09"
NONSENSE = [
    ([b"\xff"], END),  # No Reply at all.
    ([b"\x08\x01"], END),  # Of no kind.
    ([b"\x08\x63\x12\x00"], END),  # Rank 99's Hello.
    ([b"\x2a\x00"], END),  # Staged, for a rank of host 0.
    ([b"\x22\x00"], REFUSE),  # A Question that claims to be host 0's.
    ([b"\x08\x01\x4a\x00", b"", b"more", b"\xff"], END),  # A Beat with frames to spare.
    ([b"\x22\x00"], REFUSE),
]


def test_newcomers_and_stray_connections_leave_a_serving_group_alone(make_hosts, plain, differences):
    hosts = make_hosts()
    leader, (other,) = hosts.start_all()
    workers = leader.workers + other.workers
    assert hosts.start(1, **differences["version"][0]).process.wait(60) == 1
    twin = hosts.start(1)
    wait_until(lambda: "another host has joined as 1" in leader.log, "the twin to be refused")
    assert twin.stop() == 0
    link_port = int(hosts.flags["leader"].rpartition(":")[2])
    (rank_port,) = (
        each.laddr.port for each in workers[0].net_connections() if each.status == psutil.CONN_LISTEN
    )
    for port in link_port, rank_port:
        with (
            socket.create_connection(("127.0.0.1", port)) as probe,
            contextlib.suppress(ConnectionResetError),
        ):
            probe.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            while probe.recv(1024):
                pass
        with socket.create_connection(("127.0.0.1", port)) as stranger, pytest.raises(ConnectionError):
            stranger.sendall(CURVE_GREETING + b"\x06" + (1 << 30).to_bytes(8) + bytes(64 << 20))
    with hosts.connect() as peer:
        for frames, answer in NONSENSE:
            peer.send_multipart(frames)
            assert peer.recv_multipart()[1].startswith(answer), frames
    assert "refused a message from another host that makes no sense" in leader.log
    assert_same_model(leader, plain)
    assert leader.workers + other.workers == workers


@pytest.mark.full
def test_a_host_that_comes_back_with_other_weights_strands_the_server(make_hosts, plain, tmp_path):
    hosts = make_hosts()
    leader, (other,) = hosts.start_all()
    assert other.stop() == 0
    wrong = hosts.start(1, model=with_one_weight_changed(tmp_path, TinyModel()))
    wait_until(lambda: "host 1: its weights differ from host 0's" in why_not_ready(hosts), "the reason")
    assert "its weights differ" in wrong.log
    TinyModel().write_weights(tmp_path)
    wait_until_ready(leader)
    assert_same_model(leader, plain)


def test_flags_that_cannot_work_are_refused(bin_dir, tiny, tmp_path):
    (tmp_path / "key").write_text(secrets.token_hex(32))
    (tmp_path / "short").write_text("hunter2\n")
    good = {"hosts": 2, "tensor-parallel": 2, "leader": "127.0.0.1:1", "link-key-file": tmp_path / "key"}
    for changes, message in [
        ({"hosts": None, "host-index": 1}, "--host-index: needs --hosts"),
        ({"host-index": 2}, "--host-index: 2 hosts are numbered from 0 to 1"),
        ({"tensor-parallel": 3}, "3 must be a multiple of --hosts"),
        ({"leader": None}, "--leader: --hosts needs it"),
        ({"leader": "localhost"}, '--leader: "localhost" is not HOST:PORT'),
        ({"leader": "localhost:0"}, "--leader: the other hosts could not find port 0"),
        ({"link-key-file": None}, "--link-key-file: --hosts needs it"),
        ({"link-key-file": tmp_path / "none"}, "No such file"),
        ({"link-key-file": tmp_path / "short"}, "fewer than 32 characters"),
        ({"host-index": 1, "part": "router"}, "--part: only host 0 has a router"),
        ({"spool-dir": tmp_path}, "--spool-dir: uploads do not reach other hosts"),
    ]:
        flags = [f"--{name}={value}" for name, value in (good | changes).items() if value is not None]
        result = Command(bin_dir)("serve", "--model", tiny(), *flags)
        assert (result.status, message in result.err, "hunter2" in result.err) == (2, True, False), result.err


# ---- Weights and adapters


def test_each_host_loads_weights_and_adapters_from_its_own_folders(make_hosts, start_server, tiny, tmp_path):
    new, roots = TinyModel(seed=1), [tmp_path / "a", tmp_path / "b"]
    for index, root in enumerate(roots):
        for name, seed in ("first", 1), ("later", 2), ("unlike", 3 + index):
            write_adapter(root / name, TinyModel(), seed=seed)
        new.write(root / "step-1")
    new.write(roots[0] / "step-2")
    with_one_weight_changed(roots[1] / "step-2", new)
    new.write(roots[0] / "step-3")
    own = [
        {"weights_dir": root, "lora_modules": f"first={(root / 'first').rename(f'{root}-first')}"}
        for root in roots
    ]
    hosts = make_hosts(tensor_parallel=4, dtype="f16")
    other, leader = hosts.start(1, **own[1]), hosts.lead(**own[0])
    alone = start_server(tiny(), dtype="f16", **own[0])

    for action, cause in [
        (lambda: load(leader, "step-2"), "host 1: its weights differ from host 0's"),
        (lambda: load(leader, "step-3"), f"host 1: {roots[1]}/step-3"),
        (lambda: load_adapter(leader, "unlike", "unlike"), "host 1: its adapter differs from host 0's"),
    ]:
        with pytest.raises(grpc.RpcError) as failure:
            action()
        assert cause in failure.value.details()
    assert load(leader, "step-1") == load(alone, "step-1")
    assert load_adapter(leader, "later", "later") == load_adapter(alone, "later", "later")
    assert leader.get_model().rounded_values == alone.get_model().rounded_values
    requests = [changed(REQUESTS[0], model=name) for name in ("", "first", "later")]
    replies = [alone.run(request) for request in requests]
    assert leader.run_together(requests) == replies
    kill_workers(leader, other)
    wait_until_ready(leader)
    assert leader.run_together(requests) == replies


@pytest.mark.full
def test_an_adapter_is_served_on_its_base(make_hosts, serve, tiny, tmp_path):
    def adapter(name):
        base = shutil.copytree(tiny(), tmp_path / f"{name}-base")
        folder = write_adapter(tmp_path / name, TinyModel())
        edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
        return folder

    hosts, other = make_hosts(), adapter("other")
    hosts.start(1, model=other)
    leader = hosts.lead(model=adapter("first"))
    assert_same_model(leader, serve(other))


# ---- Hosts that go


def test_streams_outlive_a_killed_host(make_hosts, expected, tmp_path_factory):
    """The leader must also listen anew for its own ranks, since a cleaner has been at its sockets."""
    hosts, link_dir = make_hosts(WIDE_MODEL), tmp_path_factory.mktemp("l") / "k"
    other, leader = hosts.start(1), hosts.lead(link_dir=link_dir)
    statuses, stream = watch_health(leader), begin(leader)
    (link_dir / "router").unlink()
    other.process.kill()
    assert next(statuses) == NOT_SERVING
    hosts.start(1)
    assert next(statuses) == SERVING
    assert gather(stream) == expected
    assert metrics(leader.http_url)["worker_restarts_total"] == 1


@pytest.mark.full
@pytest.mark.parametrize("how", ["host", "step"])
def test_streams_outlive_a_frozen_host(make_hosts, faults, expected, how):
    """With its supervisor frozen too, only the link can tell."""
    hosts = make_hosts(WIDE_MODEL, frozen_seconds=FROZEN_SECONDS)
    other, leader = hosts.start(1, **faults.flags), hosts.lead()
    statuses, stream, (rank,) = watch_health(leader), begin(leader), other.workers
    wait_until_idle(other)
    frozen = [rank.parent(), rank] if how == "host" else [rank.parent()]
    for process in frozen:
        process.suspend()
    if how == "step":
        faults.stop_at("step", 1)
    short = leader.start(SHORT_REQUEST)
    assert next(statuses) == NOT_SERVING
    assert "worker 1 on host 1" in leader.log
    for process in frozen:
        process.resume()
    assert gather(stream) == expected
    assert gather(short).only.tokens == expected.only.tokens[:1]


@pytest.mark.parametrize(("count", "victim"), [(2, 1), full(3, 0), full(3, 1)])
def test_streams_outlive_a_host_that_is_cut_off(make_hosts, expected, count, victim):
    hosts = make_hosts(WIDE_MODEL, count, apart=True, frozen_seconds=FROZEN_SECONDS)
    leader, _ = hosts.start_all()
    statuses, stream, old = watch_health(leader), begin(leader), leader.workers
    wait_until_idle(leader)
    hosts.network.cut(victim)
    short = leader.start(SHORT_REQUEST)  # Its step stops in an all-gather.
    assert next(statuses) == NOT_SERVING
    assert "frozen or cut off" in leader.log
    wait_until(lambda: leader.workers not in ([], old), "the leader to replace its rank")
    hosts.network.mend(victim)
    assert next(statuses) == SERVING
    assert gather(stream) == expected
    assert gather(short).only.tokens == expected.only.tokens[:1]


@pytest.mark.full
def test_a_host_that_stays_cut_off_frees_its_memory_and_joins_again(make_hosts, expected):
    hosts = make_hosts(WIDE_MODEL, apart=True)
    leader, (other,) = hosts.start_all()
    stream, old = begin(leader), other.workers
    wait_until_idle(other)
    hosts.network.cut(1)
    wait_until(lambda: other.workers not in ([], old), "the rank to end")
    assert "worker 1 has lost the leader" in other.log
    assert why_not_ready(hosts)
    hosts.network.mend(1)
    assert gather(stream) == expected


@pytest.mark.full
def test_one_host_joins_a_new_leader_and_an_impatient_one_ends(make_hosts, plain):
    hosts = make_hosts(count=3)
    patient, impatient, leader = hosts.start(1), hosts.start(2, leader_seconds=1), hosts.lead()
    leader.process.kill()
    assert impatient.process.wait(60) == 1
    assert "has been gone for 1 seconds" in impatient.log
    hosts.start(2)
    assert_same_model(hosts.lead(), plain)
    assert patient.running


def test_a_host_that_is_told_to_end_finishes_the_streams(make_hosts, expected):
    hosts = make_hosts(WIDE_MODEL, tensor_parallel=4)
    leader, (other,) = hosts.start_all()
    stream = begin(leader)
    other.process.terminate()
    wait_until(lambda: "a host of the server's group is shutting down" in why_not_ready(hosts), "the reason")
    assert gather(stream) == expected
    assert other.process.wait(60) == 0
    assert leader.running


@pytest.mark.full
def test_hosts_that_are_all_told_to_end_serve_through_the_delay(make_hosts, plain):
    leader, (other,) = make_hosts(drain_delay_seconds=5).start_all()
    for host in leader, other:
        host.process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        other.process.wait(1.5)
    assert leader.run(SHORT_REQUEST) == plain.run(SHORT_REQUEST)
    assert [host.process.wait(60) for host in (leader, other)] == [0, 0]
