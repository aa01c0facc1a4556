"""Keys, the file of callers and certificates change under a running server."""

import contextlib
import json
import os
import ssl
import threading
import time

import grpc
import pytest

from support.api import pb, rpc
from support.callers import with_key
from support.certificates import make_identity
from support.examples import endless_request
from support.faults import LONG_REQUEST, WIDE_MODEL, begin
from support.observing import metrics
from support.reply import gather
from support.server import wait_until
from support.tiny_tokenizer import prompt_ids
from support.uploads import HttpUpload


class Secret:
    """A folder as the kubelet keeps it: each file is a link through ..data, which one rename repoints."""

    def __init__(self, folder, **files):
        self.folder, self.files, self.version = folder, {}, 0
        self.update(**files)
        for name in files:
            (folder / name).symlink_to(f"..data/{name}")

    def update(self, **files):
        self.files |= files
        self.version += 1
        (self.folder / f"..{self.version}").mkdir()
        for name, text in self.files.items():
            (self.folder / f"..{self.version}" / name).write_text(text)
        (self.folder / "..data_tmp").symlink_to(f"..{self.version}")
        (self.folder / "..data_tmp").replace(self.folder / "..data")

    @property
    def flags(self):
        return {name: self.folder / name for name in self.files}


@contextlib.contextmanager
def logged(server, *texts):
    start = len(server.log)
    yield
    wait_until(lambda: all(text in server.log[start:] for text in texts), " and ".join(texts))


def test_keys_and_limits_change_and_each_caller_keeps_its_own_prefixes(start_server, tiny, tmp_path):
    secret = Secret(tmp_path, api_key_file="a\nb\nc caller=team\n", callers_file="{}")
    server = start_server(tiny(WIDE_MODEL), draft="none", **secret.flags)

    def cached_tokens(key, owner):
        return with_key(server, key).run(endless_request(prompt_ids(40, owner), 1)).usage.cached_prompt_tokens

    assert [cached_tokens(key, key) for key in "abc"] == [0, 0, 0]
    stream = begin(with_key(server, "a"))
    with logged(server, "--api-key-file: reloaded", "--callers-file: reloaded"):
        limits = {"callers": {"team": {"requests_per_minute": 1}}}
        secret.update(api_key_file="b\nd\ne caller=team\n", callers_file=json.dumps(limits))
    assert with_key(server, "a").status() == with_key(server, "c").status() == 401
    assert [cached_tokens("b", "a"), cached_tokens("d", "b")] == [0, 0]  # Those who had their lines.
    assert [cached_tokens("b", "b"), cached_tokens("e", "c")] == [32, 32]
    assert with_key(server, "e").status() == 429
    assert gather(stream) == with_key(server, "b").run(LONG_REQUEST)


def test_bad_files_are_reported_once_and_the_old_ones_serve_on(start_server, tiny, tmp_path):
    keys, admins, callers = tmp_path / "keys", tmp_path / "admins", tmp_path / "callers"
    keys.write_text("old")
    admins.write_text("old-admin")
    callers.write_text('{"default": {"open_requests": 1}}')
    flags = {"api_key_file": keys, "admin_key_file": admins, "callers_file": callers}
    server = start_server(tiny(), weights_dir=tmp_path, **flags)

    def stale():
        samples = metrics(server.http_url)
        return [samples[f'stale_file{{flag="--{flag.replace("_", "-")}"}}'] for flag in flags]

    def serves(key):
        caller = with_key(server, key)
        return (
            caller.status(),
            caller.status(prompt=["x"] * 2),
            with_key(server, f"{key}-admin").post("/resume")[0].status,
        )

    assert stale() == [0, 0, 0]
    with logged(server, f"{keys}: line 2: a key is ASCII", f"{admins}: No such file", f"{callers}: "):
        keys.write_text("new\nmade up\n")
        admins.unlink()
        callers.write_text('{"default": {')
    assert (stale(), serves("old"), serves("new")) == ([1, 1, 1], (200, 400, 200), (401, 401, 401))

    with logged(server, "--callers-file: reloaded"):
        callers.write_text("{}")
    assert stale() == [1, 1, 0]
    with logged(server, "--api-key-file: reloaded", "--admin-key-file: reloaded"):
        keys.write_text("new")
        admins.write_text("new-admin")
    assert (stale(), serves("old"), serves("new")) == ([0, 0, 0], (401, 401, 401), (200, 200, 200))
    assert server.log.count("goes on with what it read before") == 3
    assert "made up" not in server.log


def test_keys_from_a_pipe_are_read_once(start_server, tiny, tmp_path):
    os.mkfifo(tmp_path / "keys")
    threading.Thread(target=(tmp_path / "keys").write_text, args=["piped"], daemon=True).start()
    (tmp_path / "callers").write_text("{}")
    server = start_server(tiny(), api_key_file=tmp_path / "keys", callers_file=tmp_path / "callers")
    with logged(server, "--callers-file: reloaded"):
        time.sleep(0.02)  # A file's times have a coarse clock.
        (tmp_path / "callers").write_text("{ }")
    assert with_key(server, "piped").status() == 200
    assert server.stop() == 0


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self.root = make_identity(folder, folder.name, signs=True)
        self.server, self.client = (make_identity(folder, name, self.root) for name in ("server", "client"))
        paths = {"tls_cert": self.server.certificate, "tls_key": self.server.key}
        self.files = {
            flag: path.read_text()
            for flag, path in (paths | {"tls_client_ca": self.root.certificate}).items()
        }

    def context(self, *trusted):
        context = ssl.create_default_context(cadata="".join(each.files["tls_client_ca"] for each in trusted))
        context.load_cert_chain(self.client.certificate, self.client.key)
        return context

    def serves_grpc(self, server, trusted):
        pems = (
            path.read_bytes() for path in (trusted.root.certificate, self.client.key, self.client.certificate)
        )
        credentials = grpc.ssl_channel_credentials(*pems)
        with grpc.secure_channel(
            server.grpc_address, credentials, [("grpc.enable_http_proxy", 0)]
        ) as channel:
            call = rpc.InferenceServiceStub(channel).GetModel.future(pb.GetModelRequest(), timeout=60)
            return call.code() == grpc.StatusCode.OK


def get_health(server, context, session=None):
    """Returns the session, and whether it was resumed."""
    with HttpUpload(server) as connection:
        connection.socket = context.wrap_socket(
            connection.socket, server_hostname="127.0.0.1", session=session
        )
        assert connection.get("/health")[0] == 200
        return connection.socket.session, connection.socket.session_reused


def test_certificates_and_authorities_change_on_both_ports(start_server, tiny, tmp_path):
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    secret = Secret(tmp_path, **old.files)
    server = start_server(tiny(), **secret.flags)
    old_client = old.context(old, new)
    with logged(server, "private key mismatch"):
        secret.update(tls_cert=new.files["tls_cert"])
    session, _ = get_health(server, old_client)
    assert get_health(server, old_client, session)[1]

    with HttpUpload(server, old_client) as earlier:
        assert earlier.get("/health")[0] == 200
        with logged(server, "--tls-cert: reloaded"):
            secret.update(**new.files)
        assert earlier.get("/health")[0] == 200
    new_client = new.context(new)
    assert get_health(server, new_client, get_health(server, new_client)[0])[1]
    assert new.serves_grpc(server, new)
    assert not old.serves_grpc(server, new)
    for resumed in None, session:
        with pytest.raises((ssl.SSLError, ConnectionError)):
            get_health(server, old_client, resumed)
