"""Downloads, against a mock of the hub."""

import hashlib
import json
import os
import random
import ssl
import subprocess
import threading
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download

from support.command import Command, finish
from support.mock_hub import MockHub, Storage, send_body
from support.server import wait_until

NAME = "maker/model"
TOKEN = "hf_made_up_for_this_test"
WEIGHTS = random.Random(0).randbytes(300_000)
SMALL_FILES = {"config.json": b"{}", "tokenizer.json": b"[1]", "chat_template.jinja": b"{{ x }}"}
NEEDED = SMALL_FILES | {"model.safetensors": WEIGHTS}
UNNEEDED = {"README.md": b"A model.", "pytorch_model.bin": b"old", "onnx/model.onnx": b"other"}


@pytest.fixture
def storage():
    with Storage() as server:
        yield server


@pytest.fixture
def hub(storage):
    with MockHub(storage) as server:
        server.publish(NAME, NEEDED | UNNEEDED)
        yield server


@pytest.fixture
def lockstep(bin_dir, hub, tmp_path):
    """Sees none of the user's settings: no real hub, cache, token or proxy."""
    sanitizers = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
    return Command(bin_dir, sanitizers | {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url})


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


def pulled(result):
    assert result.status == 0, result.err
    folder = Path(result.out.strip())
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sizes_of_partial_files(cache):
    return [path.stat().st_size for path in cache.rglob("*.incomplete")]


def hold_second_half(storage):
    """Makes the first download stall halfway, until the returned event is set."""
    release = threading.Event()

    def send(exchange, body):
        storage.send = send_body
        send_body(exchange, body[: len(body) // 2])
        if release.wait(60):
            send_body(exchange, body[len(body) // 2 :])

    storage.send = send
    return release


def test_only_the_needed_files_are_downloaded(lockstep):
    assert pulled(lockstep("pull", NAME)) == NEEDED


def test_huggingface_hub_reads_our_cache(lockstep, cache):
    folder = lockstep("pull", NAME).out.strip()
    assert snapshot_download(NAME, cache_dir=cache, local_files_only=True) == folder
    report = scan_cache_dir(cache)
    assert not report.warnings
    assert report.size_on_disk == sum(map(len, NEEDED.values()))


def test_we_read_the_cache_of_huggingface_hub(lockstep, hub, storage, cache):
    for name in NEEDED:
        hf_hub_download(NAME, name, cache_dir=cache, endpoint=hub.url, token=False)
    hub.seen.clear()
    assert pulled(lockstep("pull", NAME, env={"HF_HUB_OFFLINE": "1"})) == NEEDED
    assert not hub.seen
    assert pulled(lockstep("pull", NAME)) == NEEDED
    assert {seen.method for seen in hub.seen if "/resolve/" in seen.path} == {"HEAD"}


@pytest.mark.parametrize(
    ("variable", "below"), [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")]
)
def test_the_environment_chooses_the_cache(lockstep, tmp_path, variable, below):
    folder = Path(lockstep("pull", NAME, env={variable: "~/my models"}).out.strip())
    assert folder.parent == tmp_path / "my models" / below / "models--maker--model/snapshots"


def test_shards_are_found_through_their_index(lockstep, hub):
    shards = {"a.safetensors": b"first", "parts/b.safetensors": b"second"}
    index = {"weight_map": {"x": "a.safetensors", "y": "parts/b.safetensors", "z": "a.safetensors"}}
    files = SMALL_FILES | shards | {"model.safetensors.index.json": json.dumps(index).encode()}
    hub.publish(NAME, files | {"consolidated.safetensors": b"again"})
    assert pulled(lockstep("pull", NAME)) == files


def test_a_draft_needs_no_tokenizer(lockstep, hub):
    files = {"config.json": b"{}", "pytorch_model.bin": WEIGHTS}
    hub.publish(NAME, files)
    assert "no tokenizer.json" in lockstep("pull", NAME).err
    assert pulled(lockstep("pull", "--draft", NAME)) == files
    hub.publish(NAME, SMALL_FILES)
    assert "the model has no weights" in lockstep("pull", NAME).err


def test_an_adapter_comes_along_so_that_the_loader_sees_it(lockstep, hub):
    files = NEEDED | {"adapter_config.json": b"{}", "adapter_model.bin": b"adapter"}
    hub.publish(NAME, files)
    assert pulled(lockstep("pull", NAME)) == files


def test_names_from_the_hub_stay_inside_the_cache(lockstep, hub, tmp_path):
    index = json.dumps({"weight_map": {"x": "../../../outside.safetensors"}}).encode()
    hub.publish(NAME, SMALL_FILES | {"model.safetensors.index.json": index})
    assert "not a plain file name" in lockstep("pull", NAME).err
    hub.etag = "../../outside"
    assert "lacks a valid commit, ETag or size" in lockstep("pull", NAME).err
    assert not list(tmp_path.rglob("outside*"))


def test_an_update_fetches_only_what_changed_and_takes_effect_when_whole(lockstep, hub, storage):
    lockstep("pull", NAME)
    hub.publish(NAME, {"config.json": b"{ }"})
    assert lockstep("pull", NAME).status == 1
    assert pulled(lockstep("pull", NAME, env={"HF_HUB_OFFLINE": "yes"})) == NEEDED
    hub.publish(NAME, NEEDED | {"config.json": b"{ }"})
    assert pulled(lockstep("pull", NAME))["config.json"] == b"{ }"
    assert len(storage.seen) == 1


def test_a_connection_that_keeps_breaking_is_resumed(lockstep, storage):
    storage.send = lambda exchange, body: send_body(exchange, body[:70_000])
    assert pulled(lockstep("pull", NAME)) == NEEDED
    starts = [seen.headers["Range"] for seen in storage.seen]
    assert starts == [None, "bytes=70000-", "bytes=140000-", "bytes=210000-", "bytes=280000-"]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_killed_download_leaves_no_half_file_and_goes_on(lockstep, storage, cache, ranges):
    release = hold_second_half(storage)
    with lockstep.start("pull", NAME) as process:
        wait_until(lambda: storage.seen and sizes_of_partial_files(cache) == [150_000], "half of the weights")
        process.kill()
    release.set()
    assert not list(cache.rglob("model.safetensors"))
    assert "HF_HUB_OFFLINE" in lockstep("pull", NAME, env={"HF_HUB_OFFLINE": "1"}).err
    storage.ranges = ranges
    assert pulled(lockstep("pull", NAME)) == NEEDED
    assert storage.seen[-1].headers["Range"] == "bytes=150000-"
    assert not sizes_of_partial_files(cache)


def test_two_downloads_at_once_fetch_a_file_once(lockstep, storage):
    release = hold_second_half(storage)
    first = lockstep.start("pull", NAME)
    wait_until(lambda: storage.seen, "the first download")
    second = lockstep.start("pull", NAME)
    assert b"waiting for another process" in second.stderr.readline()
    release.set()
    assert pulled(finish(first)) == pulled(finish(second)) == NEEDED
    assert len(storage.seen) == 1


@pytest.mark.parametrize(
    ("served", "message"),
    [(WEIGHTS[:-1] + b"x", "wrong SHA-256"), (WEIGHTS + b"x", "more than the 300000 bytes")],
    ids=["altered", "longer"],
)
def test_wrong_bytes_are_discarded(lockstep, storage, cache, served, message):
    storage.blobs[hashlib.sha256(WEIGHTS).hexdigest()] = served
    result = lockstep("pull", NAME)
    assert result.status == 1
    assert message in result.err
    assert not list(cache.rglob("model.safetensors"))
    storage.blobs.clear()
    assert pulled(lockstep("pull", NAME)) == NEEDED


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(lockstep, hub, storage, cache, source):
    hub.token = TOKEN
    assert "set HF_TOKEN" in lockstep("pull", NAME).err
    if source == "file":
        cache.parent.mkdir(parents=True)
        (cache.parent / "token").write_text(TOKEN + "\r\n", encoding="utf-16")
    result = lockstep("pull", NAME, env={"HF_TOKEN": TOKEN if source == "variable" else ""})
    assert pulled(result) == NEEDED
    assert [seen.headers["Authorization"] for seen in storage.seen] == [None]
    assert TOKEN not in result.err


@pytest.mark.parametrize("token", [TOKEN + "x", TOKEN + "\nX-Other: 1"])
def test_a_bad_token_is_not_repeated(lockstep, hub, token):
    hub.token = TOKEN
    result = lockstep("pull", NAME, env={"HF_TOKEN": token})
    assert result.status != 0
    assert "token" in result.err
    assert TOKEN not in result.err


def test_a_private_certificate_is_trusted_only_when_named(lockstep, storage, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with MockHub(storage, tls) as hub:
        hub.publish(NAME, NEEDED)
        assert "set REQUESTS_CA_BUNDLE" in lockstep("pull", NAME, env={"HF_ENDPOINT": hub.url}).err
        for variable in "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE":
            env = {"HF_ENDPOINT": hub.url + "/", variable: str(certificate)}
            assert pulled(lockstep("pull", NAME, env=env)) == NEEDED


def test_the_progress_bar_is_for_terminals(lockstep):
    assert "/0.3 MB" in lockstep.screen("pull", NAME)
    assert "\r" not in lockstep("pull", NAME, env={"HF_HOME": "~/other"}).err


@pytest.mark.parametrize("name", ["./modle", "/no/such/folder", "a/b/c", "my model", "models/", "../x", ""])
def test_a_mistyped_folder_is_not_looked_for_on_the_hub(lockstep, hub, name):
    result = lockstep("serve", "--model", name)
    assert result.status == 1
    assert f"--model: {name}: no such folder" in result.err
    assert not hub.seen


def test_a_name_that_the_hub_lacks_may_be_a_mistyped_folder(lockstep, cache):
    result = lockstep("serve", "--model", "models/gtp2")
    assert result.status == 1
    assert "not a folder here" in result.err
    assert "the hub has no such model" in result.err
    assert not cache.exists()


def test_serve_downloads_once_and_then_asks_the_hub_nothing(lockstep, hub, start_server, tiny):
    hub.publish(NAME, {path.name: path.read_bytes() for path in tiny().iterdir()})
    model = start_server(NAME, draft=NAME, env=lockstep.env).get_model()
    assert model.model == NAME
    assert NAME in model.draft
    hub.seen.clear()
    assert start_server(NAME, env=lockstep.env).get_model().fingerprint == model.fingerprint
    assert not hub.seen


def test_serve_starts_from_the_cache_of_huggingface_hub_when_the_hub_is_down(
    lockstep, hub, cache, start_server, tiny
):
    files = {path.name: path.read_bytes() for path in tiny().iterdir()}
    hub.publish(NAME, files)
    for name in files:
        hf_hub_download(NAME, name, cache_dir=cache, endpoint=hub.url, token=False)
    hub.answer = lambda exchange: None  # Hangs up.
    assert "using the cached files" in start_server(NAME, env=lockstep.env).log


def test_serve_starts_from_a_whole_cache_that_cannot_take_a_further_file(
    lockstep, hub, cache, start_server, tiny
):
    files = {path.name: path.read_bytes() for path in tiny().iterdir()}
    further = {"added_tokens.json": b"{}"}
    hub.publish(NAME, files | further)
    for name in files:
        hf_hub_download(NAME, name, cache_dir=cache, endpoint=hub.url, token=False)
    (blobs,) = cache.glob("*/blobs")
    (blobs / hashlib.sha1(b"blob 2\0{}").hexdigest()).mkdir()  # Unlike a mode, it stops root too.
    assert "using the cached files, without added_tokens.json" in start_server(NAME, env=lockstep.env).log
    assert lockstep("pull", NAME).status == 1
