"""An upload that breaks or passes a limit changes nothing, and leaves nothing in the spool."""

import itertools
import resource
import time
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest

from support.admin import (
    OpenUpload,
    load,
    pause,
    resume,
    start_pause,
    start_upload,
    status_of,
    upload,
    upload_messages,
)
from support.api import pb
from support.certificates import make_identity
from support.client import TIMEOUT_SECONDS
from support.examples import endless_request
from support.faults import WIDE_MODEL, begin
from support.observing import wait_for_metric
from support.reply import gather
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

OLD, NEW = TinyModel(), TinyModel(seed=1)
TENSORS = NEW.tensors()
HEADER, *DATA = upload_messages(TENSORS, piece_bytes=50_000)
REQUEST = endless_request(prompt_ids(20), 6)
NORM = "model.norm.weight"
MIB = 1 << 20
OWN_CONNECTION = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
Code = grpc.StatusCode


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def start(start_server, tiny, spool):
    return lambda **flags: start_server(tiny(OLD), **({"spool_dir": spool, "draft": "none"} | flags))


def uploads_in(spool):
    return list(spool.glob("lockstep-spool-*/[0-9]*"))


def wait_for_uploads(spool, count):
    wait_until(lambda: len(uploads_in(spool)) == count, f"{count} uploads in the spool")


def listing(*tensors, **header):
    listed = [{"name": NORM, "dtype": "F32", "shape": [64]} | tensor for tensor in tensors]
    return [pb.UploadWeightsRequest(header={"tensors": listed, **header})]


def with_spare(mib):
    """The model, and a tensor that it passes over."""
    return TENSORS | {"v_head.spare": np.zeros(mib * MIB, np.uint8)}


def broken_uploads():
    norm, extra = TENSORS[NORM], pb.UploadWeightsRequest(data=b"\0")
    yield [], "none was sent"
    yield DATA, "header: the first message must have one"
    yield [HEADER, HEADER, *DATA], "header: only the first"
    yield [HEADER, *DATA[:-1]], "data: ends after"
    yield [HEADER, *DATA, extra], "data: more than the"
    yield listing(), "header.tensors: 0 are listed"
    yield listing(*[{"name": f"t{n}"} for n in range(100_001)]), "must be 1 to 100000"
    yield listing(*[{"name": f"{n:0500}"} for n in range(40_000)]), "bytes to list"
    yield listing({}, {}), "is listed twice"
    for name in ("", "a" * 513, "a\0b", "__metadata__"):
        yield listing({}, {"name": name}), "header.tensors[1].name"
    yield listing({"dtype": "float32"}), "dtype"
    yield listing({"shape": [1] * 9}), "dimensions"
    yield listing({"shape": [1 << 32, 1 << 32]}), "shape: makes over"
    yield listing({}, adapter="a"), "adapter_config_json"
    yield listing({}, adapter="a", adapter_config_json="{}", partial=True), "partial"
    yield listing({}, adapter_config_json="{}"), "needs a name"
    yield listing({"name": "base_model.model.q_proj.lora_A.weight"}), "belongs to a LoRA adapter"
    yield upload_messages({NORM: norm}), "missing; send the whole model, or set partial"
    yield upload_messages({NORM: norm, f"module.{NORM}": norm}, partial=True), "keep one of the two"
    yield [*listing({"dtype": "F8_E4M3"}, partial=True), pb.UploadWeightsRequest(data=bytes(64))], "F8_E4M3"
    for partial in (False, True):
        for name in ("model.layers.2.input_layernorm.weight", '../"\\é'):
            yield upload_messages(TENSORS | {name: norm}, partial=partial), f"tensors: {name}: the served"
        yield upload_messages(TENSORS | {NORM: norm[1:]}, partial=partial), f"tensors: {NORM}: its shape"
        yield upload_messages(TENSORS | {NORM: np.full(64, np.nan)}, partial=partial), NORM


def test_broken_uploads_are_refused_by_their_cause(start, spool, plain):
    server = start(tensor_parallel=2)
    for messages, words in broken_uploads():
        code, message = status_of(start_upload(server, messages).result)
        assert (code, words in message, str(spool) in message) == (Code.INVALID_ARGUMENT, True, False), (
            message
        )
        assert not uploads_in(spool)
    reply, expected = server.run(REQUEST), plain.run(REQUEST)
    assert (reply, reply.fingerprint) == (expected, expected.fingerprint)


def test_an_open_upload_holds_no_request_and_a_cancelled_one_is_gone(start, spool, plain):
    server = start()
    for sent in (DATA[:1], DATA):
        opened = OpenUpload(server, HEADER, *sent)
        wait_for_uploads(spool, 1)
        assert server.run(REQUEST) == plain.run(REQUEST)
        opened.call.cancel()
        wait_for_uploads(spool, 0)
        assert server.run(REQUEST) == plain.run(REQUEST)
    opened = OpenUpload(server, HEADER, *DATA)
    wait_for_uploads(spool, 1)
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert status_of(opened.call.result)[0] in (Code.UNAVAILABLE, Code.CANCELLED)
    assert not any(spool.iterdir())


def test_only_an_upload_that_stalls_runs_out_of_time(start, spool):
    server = start(receive_seconds=2)
    stalled, moving = OpenUpload(server, HEADER, DATA[0]), OpenUpload(server, HEADER)
    pieces = iter(upload_messages(TENSORS, piece_bytes=100)[1:])
    while not stalled.call.done():
        moving.send(next(pieces))
        time.sleep(0.1)
    assert stalled.call.code() == Code.DEADLINE_EXCEEDED
    for piece in itertools.islice(pieces, 5):
        moving.send(piece)
        time.sleep(0.1)
    wait_for_uploads(spool, 1)
    last = pb.UploadWeightsRequest(data=b"".join(piece.data for piece in pieces))
    assert moving.finish(last) == server.get_model().fingerprint


def test_the_limits_on_arriving_bytes_are_those_of_each_message(start):
    server = start(max_arriving_mib=80)
    before = server.peak_resident_bytes()
    assert upload(server, with_spare(100), piece_bytes=MIB) == upload(server, TENSORS)
    assert server.is_sanitized or server.peak_resident_bytes() - before < 32 * MIB
    code, message = status_of(lambda: upload(start(), with_spare(65), piece_bytes=66 * MIB))
    assert (code, f"the limit is {64 * MIB}" in message) == (Code.INVALID_ARGUMENT, True)


def test_the_spool_has_a_size_and_a_number_of_open_uploads(start, spool):
    server = start(max_spool_mib=4)
    code, message = status_of(lambda: upload(server, with_spare(4)))
    assert (code, message) == (Code.INVALID_ARGUMENT, "the upload needs 5 MiB, but --max-spool-mib is 4")
    for _ in range(4):  # Only two fit, so each waits for the removal of the last but one.
        upload(server, with_spare(1))
    code, message = status_of(lambda: upload(server, with_spare(3)))
    assert (code, "served or arriving take 2" in message) == (Code.UNAVAILABLE, True)

    opened = [OpenUpload(server, *listing({}, partial=True)) for _ in range(8)]
    wait_for_uploads(spool, 9)
    assert status_of(lambda: upload(server, TENSORS)) == (
        Code.UNAVAILABLE,
        "the server is full: 8 uploads are open",
    )
    for each in opened:
        each.call.cancel()
    wait_for_uploads(spool, 1)
    upload(server, TENSORS)


def test_a_disk_without_room_refuses_the_upload(start, spool):
    server = start(max_spool_mib=1 << 24)
    too_many = psutil.disk_usage(str(spool)).total + MIB
    code, message = status_of(start_upload(server, listing({"dtype": "U8", "shape": [too_many]})).result)
    assert (code, "the disk of --spool-dir has" in message) == (Code.UNAVAILABLE, True)

    opened = OpenUpload(server, HEADER)
    wait_until(lambda: any(spool.rglob("generation_config.json")), "the upload's files")
    server.router.rlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    for failing in (lambda: opened.finish(*DATA), lambda: upload(server, TENSORS)):
        assert status_of(failing) == (Code.UNAVAILABLE, "--spool-dir: cannot be written to: File too large")
    assert not uploads_in(spool)
    server.router.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    upload(server, TENSORS)


def test_a_start_removes_only_what_dead_routers_have_left(start, tiny, spool):
    killed, living = start(), start()
    upload(living, TENSORS)
    (kept,) = uploads_in(spool)
    upload(killed, {NORM: TENSORS[NORM]}, partial=True)  # It has a link to the model's folder.
    killed.router.kill()
    killed.process.wait(60)
    others = [spool / "notes.txt", spool / "lockstep-spool-mybest/model.safetensors"]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert len(uploads_in(spool)) == 2
    start()
    assert uploads_in(spool) == [kept]
    assert all(path.exists() for path in [*others, tiny(OLD) / "model.safetensors"])


def test_each_flag_allows_its_own_calls(start, plain, failed_start, tiny, tmp_path):
    code, message = status_of(lambda: upload(plain, TENSORS))
    assert (code, "--spool-dir" in message) == (Code.UNIMPLEMENTED, True)
    assert status_of(lambda: load(start(), tiny(NEW)))[0] == Code.UNIMPLEMENTED
    assert "--spool-dir: " in failed_start(tiny(), spool_dir=tmp_path / "no/such")
    assert "--max-spool-mib: needs --spool-dir" in failed_start(tiny(), max_spool_mib=1)


def test_uploading_and_pausing_take_the_admins_keys(start, failed_start, tiny, spool, tmp_path):
    for name in ("user", "admin"):
        (tmp_path / name).write_text(f"{name}-key")
    assert "--admin-key-file must say" in failed_start(
        tiny(), spool_dir=spool, api_key_file=tmp_path / "user"
    )
    server = start(api_key_file=tmp_path / "user", admin_key_file=tmp_path / "admin")
    user, admin = ([("authorization", f"Bearer {name}-key")] for name in ("user", "admin"))
    for call in (lambda keys: upload(server, TENSORS, keys), lambda keys: pause(server, metadata=keys)):
        assert status_of(lambda call=call: call(user))[0] == Code.UNAUTHENTICATED
        call(admin)


def test_a_long_upload_passes_through_tls(start, serve, tiny, tmp_path):
    identity = make_identity(tmp_path, "server")
    server = start(tls_cert=identity.certificate, tls_key=identity.key)
    trust = grpc.ssl_channel_credentials(identity.certificate.read_bytes())
    with grpc.secure_channel(server.grpc_address, trust, OWN_CONNECTION) as channel:
        fingerprint = upload(SimpleNamespace(channel=channel), with_spare(10), piece_bytes=4 * MIB)
    assert fingerprint == serve(tiny(NEW), draft="none").get_model().fingerprint


def test_a_full_server_can_be_resumed_but_takes_no_upload(start, plain):
    server = start(max_connections=1)
    pause(server)
    held = server.start(REQUEST)
    with grpc.insecure_channel(server.grpc_address, OWN_CONNECTION) as channel:
        code, message = status_of(lambda: upload(SimpleNamespace(channel=channel), TENSORS))
    assert (code, "connections are open" in message) == (Code.UNAVAILABLE, True)
    with grpc.insecure_channel(server.grpc_address, OWN_CONNECTION) as channel:
        resume(SimpleNamespace(channel=channel))
    assert gather(held) == plain.run(REQUEST)


def test_the_admins_call_outlasts_the_time_of_a_spare_connection(start_server, tiny, spool):
    server = start_server(tiny(WIDE_MODEL), spool_dir=spool, draft="none", max_connections=1)
    unread = begin(server)
    with (
        grpc.insecure_channel(server.grpc_address, OWN_CONNECTION) as admin,
        grpc.insecure_channel(server.grpc_address, OWN_CONNECTION) as stranger,
    ):
        pausing = start_pause(SimpleNamespace(channel=admin), "wait")
        wait_for_metric(server, "paused", 1)
        watch = stranger.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=TIMEOUT_SECONDS)
        assert status_of(lambda: list(watch))[0] == Code.UNAVAILABLE
        assert not pausing.done()
        gather(unread)
        pausing.result()
