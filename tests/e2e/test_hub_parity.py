"""`lockstep pull` beside huggingface_hub, each against the same mock of the hub."""

import contextlib
import errno
import json
import os
import re
import subprocess
import sys
import threading
import types
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import errors, hf_hub_download, scan_cache_dir, try_to_load_from_cache

from support import ROOT
from support.command import Command, finish
from support.mock_hub import Fault, MockHub, Storage, send_body
from support.server import wait_until

NAME = "maker/model"
TOKEN = "hf_made_up_for_this_test"
WEIGHTS = bytes(range(250)) * 1200
CONFIG = {"config.json": b"{}"}
TOKENIZER = {"tokenizer.json": b"[1]", "chat_template.jinja": b"{{ x }}"}
SAFETENSORS = {"model.safetensors": WEIGHTS}
FILES = CONFIG | TOKENIZER | SAFETENSORS
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with Storage() as storage, MockHub(storage) as server:
        server.publish(NAME, FILES)
        yield server


@pytest.fixture(scope="module")
def odd_system(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "odd_system.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/odd_system.c"], check=True)
    return str(library)


@pytest.fixture
def lockstep(bin_dir, hub, tmp_path, odd_system):
    """Sees none of the user's settings, and tells of each wait instead of waiting."""
    env = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
    env["ASAN_OPTIONS"] = env.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    return Command(bin_dir, env | {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "LD_PRELOAD": odd_system})


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


@pytest.fixture
def their_waits(monkeypatch):
    waits = []
    for module in "utils._http", "file_download":
        monkeypatch.setattr(f"huggingface_hub.{module}.time", types.SimpleNamespace(sleep=waits.append))
    return waits


@pytest.fixture
def theirs(hub, tmp_path, their_waits):
    """Downloads one file with huggingface_hub, into a cache of its own unless told otherwise."""

    def download(name, **options):
        defaults = {"cache_dir": tmp_path / "theirs", "endpoint": hub.url, "token": False}
        return Path(hf_hub_download(NAME, name, **(defaults | options)))

    return download


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def pulled(result):
    assert result.status == 0, result.err
    return contents(Path(result.out.strip()))


def waits(result):
    return [int(seconds) for seconds in re.findall(r"^slept (\d+)$", result.err, re.MULTILINE)]


def absent(cache):
    return {str(Path(*path.parts[-2:])) for path in cache.glob("*/.no_exist/*/*")}


@pytest.mark.parametrize(
    ("status", "times"), [(0, 6), (0, 7), (408, 1), (429, 6), (500, 2), (502, 3), (503, 7), (504, 4)]
)
def test_a_question_is_retried_as_often_and_as_slowly(lockstep, hub, theirs, their_waits, status, times):
    hub.faults = [Fault("HEAD .*/config.json", status, times=times)]
    with pytest.raises(errors.LocalEntryNotFoundError) if times == 7 else contextlib.nullcontext():
        theirs("config.json")
    hub.faults[0].times = times
    result = lockstep("pull", NAME)
    assert (result.status, waits(result)) == (3 if times == 7 else 0, their_waits)


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {}),
        (429, {"Retry-After": 30}),
        (408, {"Retry-After": 0}),
        (429, {"Retry-After": "Wed, 21 Oct 2099 07:28:00 GMT"}),
        (429, {"Retry-After": -5}),
        (429, {"RateLimit": '"resolvers";r=0;t=55', "Retry-After": 3}),
        (429, {"RateLimit": '"resolvers" ; r = 0 ; t = 7'}),
        (429, {"RateLimit": '"resolvers";r=9;t=55', "Retry-After": 3}),
        (408, {"RateLimit": '"resolvers";r=0;t=55'}),
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_the_hub_says_how_long_to_wait(lockstep, hub, theirs, their_waits, method, status, headers):
    """Where huggingface_hub spends a first question on learning that it must retry, so does this test."""
    faults = (hub if method == "HEAD" else hub.storage).faults

    def arrange(first):
        faults[:] = [Fault(method, 503, times=first), Fault(method, status, headers, times=2)]

    arrange(method == "HEAD")
    theirs("model.safetensors")
    arrange(1)
    result = lockstep("pull", NAME)
    assert (pulled(result), waits(result)) == (FILES, their_waits)
    assert len(their_waits) == 2


def test_the_first_answer_may_ask_for_a_wait_but_not_for_hours(lockstep, hub):
    hub.faults = [Fault("HEAD", 429, {"Retry-After": "9" * 30}, times=1)]
    result = lockstep("pull", NAME)
    assert (result.status, waits(result)) == (3, [])
    hub.faults = [Fault("HEAD", 503, {"Retry-After": 2}, times=1)]
    assert waits(lockstep("pull", NAME)) == [3]


def test_a_download_that_gets_no_further_is_given_up(lockstep, hub, cache, theirs, their_waits):
    hub.storage.ranges = False
    hub.storage.send = lambda exchange, body: send_body(exchange, body[:70_000])
    with pytest.raises(Exception, match="peer closed"):
        theirs("model.safetensors")
    result = lockstep("pull", NAME)
    assert (result.status, waits(result)) == (3, their_waits)
    assert not list(cache.rglob("model.safetensors"))


@pytest.mark.parametrize("status", [0, 401, 403, 404, 429, 503])
@pytest.mark.parametrize("filled_by_us", [True, False])
def test_a_whole_cache_stands_in_at_once(lockstep, hub, cache, theirs, their_waits, status, filled_by_us):
    if filled_by_us:
        lockstep("pull", NAME)
    for name in FILES:
        theirs(name, cache_dir=cache)
    hub.faults = [Fault("", status)]
    folder = theirs("config.json", cache_dir=cache).parent
    result = lockstep("pull", NAME)
    assert (result.status, result.out, waits(result)) == (0, f"{folder}\n", their_waits)
    assert "using the cached files" in result.err


@pytest.mark.parametrize(
    ("status", "headers", "their_error", "ours"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, errors.GatedRepoError, "is gated; ask for access"),
        (403, {"X-Error-Code": "GatedRepo"}, errors.GatedRepoError, "is gated; ask for access"),
        (401, {"X-Error-Code": "RepoNotFound"}, errors.RepositoryNotFoundError, "no such model"),
        (404, {"X-Error-Code": "RevisionNotFound"}, errors.RevisionNotFoundError, "no such revision"),
        (403, {"X-Error-Code": "EgressLimitReached"}, errors.EgressLimitError, "limit on downloaded"),
        (
            403,
            {"X-Error-Message": "Access to this resource is disabled."},
            errors.DisabledRepoError,
            "has disabled",
        ),
        (
            401,
            {"X-Error-Message": "Invalid credentials in Authorization header"},
            errors.HfHubHTTPError,
            "your token",
        ),
        (400, {}, errors.BadRequestError, "HTTP 400"),
    ],
)
def test_a_refusal_gives_its_cause_and_the_hubs_words(
    lockstep, hub, theirs, status, headers, their_error, ours
):
    headers = {"X-Error-Message": "Ask Ada, 100%s.", "X-Request-Id": "Root=1-abc"} | headers
    hub.faults = [Fault("", status, headers)]
    with pytest.raises((errors.HfHubHTTPError, errors.LocalEntryNotFoundError)) as raised:
        theirs("config.json")
    cause = raised.value if isinstance(raised.value, their_error) else raised.value.__cause__
    assert isinstance(cause, their_error)
    hub.seen.clear()
    result = lockstep("pull", NAME)
    assert (result.status, len(hub.seen)) == (1, 1)
    for words in ours, cause.server_message, "Root=1-abc":
        assert words in result.err


@pytest.mark.parametrize("body", [b'{"error": "Link expired"}', b"Link expired\n"])
def test_a_refused_download_is_quoted(lockstep, hub, body):
    hub.storage.faults = [Fault("GET", 403, body=body)]
    assert "(HTTP 403: Link expired)" in lockstep("pull", NAME).err


@pytest.mark.parametrize("header", ["X-Error-Message", "X-HF-Warning", "X-Request-Id"])
def test_the_hubs_words_cannot_control_the_terminal(lockstep, hub, header):
    hub.faults = [Fault("", 403, {header: "a\x1b[2J\x07\x9bz" + "." * 2000})]
    assert r"a\x1b[2J\x07\x9bz" in lockstep("pull", NAME).err


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7", "team/step 100#é", "commit", "short"])
def test_each_tool_reads_the_others_revisions(lockstep, hub, cache, tmp_path, theirs, revision):
    files = FILES | {"model.safetensors": b"tuned"}
    commit = hub.publish(NAME, files, branch=revision)
    revision = {"commit": commit, "short": commit[:7]}.get(revision, revision)
    assert pulled(lockstep("pull", NAME, "--revision", revision)) == files
    assert lockstep("pull", NAME, env=OFFLINE).status == 1
    for name, body in files.items():
        assert theirs(name, revision=revision, cache_dir=cache, local_files_only=True).read_bytes() == body
        theirs(name, revision=revision)
    for part in "refs", "blobs", "snapshots":
        below = f"models--maker--model/{part}"
        assert contents(cache / below) == contents(tmp_path / "theirs" / below)
    assert not scan_cache_dir(cache).warnings
    hub.seen.clear()
    assert (
        pulled(lockstep("pull", NAME, "--revision", revision, env=OFFLINE | {"HF_HUB_CACHE": "~/theirs"}))
        == files
    )
    assert pulled(lockstep("pull", NAME, "--revision", commit)) == files
    assert not hub.seen
    assert pulled(lockstep("pull", NAME)) == FILES


@pytest.mark.parametrize("revision", ["nowhere", "0" * 40])
def test_an_unknown_revision_is_named_and_main_does_not_stand_in(lockstep, revision):
    lockstep("pull", NAME)
    result = lockstep("pull", NAME, "--revision", revision)
    assert (result.status, result.out) == (1, "")
    assert f"revision {revision}: " in result.err
    assert "no such revision" in result.err


@pytest.mark.parametrize("revision", ["", "../../x", "/main", "a/", "a\nb"])
def test_a_revision_stays_inside_the_cache(lockstep, hub, revision):
    result = lockstep("pull", NAME, "--revision", revision)
    assert (result.status, hub.seen) == (2, [])
    assert "is not a branch, tag or commit" in result.err


def test_a_mirror_that_ignores_the_commit_is_refused(lockstep, hub):
    headers = {"X-Repo-Commit": "1" * 40, "ETag": '"a"'}
    hub.faults = [Fault("HEAD", 200, headers)]
    assert "the hub answered for commit 1111" in lockstep("pull", NAME, "--revision", "2" * 40).err


def test_serve_takes_a_revision_for_the_model_and_main_for_its_draft(
    lockstep, hub, start_server, plain, tiny
):
    hub.publish(NAME, contents(tiny()), branch="refs/pr/1")
    hub.publish("maker/draft", contents(tiny()))
    server = start_server(NAME, revision="refs/pr/1", draft="maker/draft", env=lockstep.env)
    assert server.get_model().fingerprint == plain.get_model().fingerprint
    result = lockstep("serve", "--model", tiny(), "--revision", "main")
    assert result.status == 2
    assert "a folder, but --revision is for a model on the hub" in result.err


def test_serve_starts_on_a_repository_of_the_older_files(lockstep, hub, start_server, tiny):
    """What a download leaves out must not change the model that the whole folder gives."""
    files = contents(tiny(family="gpt2"))
    model = json.loads(files.pop("tokenizer.json"))["model"]
    merges = [each if isinstance(each, str) else " ".join(each) for each in model["merges"]]
    files |= {"vocab.json": json.dumps(model["vocab"]).encode(), "merges.txt": "\n".join(merges).encode()}
    settings = json.loads(files["tokenizer_config.json"]) | {"tokenizer_class": "GPT2Tokenizer"}
    config = json.loads(files["config.json"]) | {"transformers_weights": "ema.safetensors"}
    files |= {
        "tokenizer_config.json": json.dumps(settings).encode(),
        "config.json": json.dumps(config).encode(),
    }
    files["ema.safetensors"] = files.pop("model.safetensors")
    hub.publish(NAME, files)
    folder = Path(lockstep.env["HOME"]) / "whole"
    folder.mkdir()
    for name, body in files.items():
        (folder / name).write_bytes(body)
    downloaded = start_server(NAME, env=lockstep.env).get_model()
    assert downloaded.fingerprint == start_server(folder).get_model().fingerprint


@pytest.mark.parametrize("revision", ["main", "commit"])
@pytest.mark.parametrize("headers", [{}, {"X-Repo-Commit": "0" * 40}], ids=["bare", "with_commit"])
def test_a_404_without_the_hubs_code_is_an_error_and_no_record(lockstep, hub, cache, headers, revision):
    pull = ["pull", NAME, "--revision", hub.publish(NAME, FILES) if revision == "commit" else revision]
    hub.faults = [Fault("chat_template.jinja", 404, headers)]
    for _ in range(2):
        result = lockstep(*pull)
        assert (result.status, result.out) == (1, "")
        assert "chat_template.jinja: not found, but the answer lacks the hub's X-Error-Code" in result.err
    assert not list(cache.rglob("chat_template.jinja"))
    assert lockstep(*pull, env=OFFLINE).status == 1
    hub.faults = []
    assert pulled(lockstep(*pull)) == FILES


def test_a_mirrors_bare_404_counts_only_if_its_listing_bears_it_out(lockstep, hub, cache):
    hub.faults = [Fault(r"HEAD .*(_config|_map|_tokens)\.json", 404)]
    for status, body in (403, b""), (200, b"[]"):
        hub.faults[1:] = [Fault("/tree/", status, body=body)]
        assert lockstep("pull", NAME).status == 1
    del hub.faults[1:]
    assert pulled(lockstep("pull", NAME)) == FILES
    assert not absent(cache)
    hub.seen.clear()
    assert pulled(lockstep("pull", NAME, "--revision", hub.publish(NAME, FILES))) == FILES
    assert not hub.seen


def test_the_same_files_are_recorded_as_missing(lockstep, hub, cache, tmp_path, theirs):
    hub.faults = [Fault("generation_config", 404, {"X-Error-Code": "EntryNotFound"})]  # It names no commit.
    assert pulled(lockstep("pull", NAME)) == FILES
    for name in {seen.path.rsplit("/", 1)[1] for seen in hub.seen if seen.method == "HEAD"} - set(FILES):
        with pytest.raises(errors.EntryNotFoundError):
            theirs(name)
    assert absent(cache) == absent(tmp_path / "theirs") != set()


def test_pull_mends_a_wrong_record(lockstep, hub, cache):
    headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.publish(NAME, FILES)}
    hub.faults = [Fault("chat_template.jinja", 404, headers, times=1)]
    lockstep("pull", NAME)
    assert try_to_load_from_cache(NAME, "chat_template.jinja", cache) is huggingface_hub._CACHED_NO_EXIST
    assert pulled(lockstep("pull", NAME)) == FILES
    assert isinstance(try_to_load_from_cache(NAME, "chat_template.jinja", cache), str)


def index(*shards):
    return json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}).encode()


OLD_TOKENIZER = {"vocab.json": b"{ }", "merges.txt": b"a b"}
SENTENCEPIECE = {"tokenizer.model": b"pieces"}
ADDED_TOKENS = {"added_tokens.json": b'{"x": 1}'}
SETTINGS = {"tokenizer_config.json": b'{"added_tokens_decoder": {}}'}
TEMPLATES = {f"additional_chat_templates/{name}.jinja": name.encode() for name in ["rag", "tool use #2"]}
VERSIONED = {
    "config.json": b'{"configuration_files": ["config.4.0.0.json", "README.md", 1]}',
    "config.4.0.0.json": b"{ }",
}
NAMED = {"config.json": b'{"transformers_weights": "ema/w.safetensors.index.json"}'}


@pytest.mark.parametrize(
    ("needed", "unneeded"),
    [
        (CONFIG | OLD_TOKENIZER | ADDED_TOKENS | SAFETENSORS, {"chat_template.json": b"{}"}),
        (CONFIG | {"tokenizer.json": b"[]"} | SETTINGS | SAFETENSORS, OLD_TOKENIZER | ADDED_TOKENS),
        (CONFIG | SENTENCEPIECE | SAFETENSORS, {}),
        (FILES, SENTENCEPIECE),
        (FILES | TEMPLATES, {"additional_chat_templates/README.md": b"notes"}),
        (CONFIG | TOKENIZER | {"pytorch_model.bin": b"old"}, {"training_args.bin": b"no"}),
        (CONFIG | TOKENIZER | {"pytorch_model.bin.index.json": index("a 1.bin"), "a 1.bin": b"a"}, {}),
        (
            NAMED
            | TOKENIZER
            | {"ema/w.safetensors.index.json": index("b.safetensors"), "b.safetensors": b"b"},
            SAFETENSORS,
        ),
        (
            {"config.json": b'{"transformers_weights": "b.safetensors"}', "b.safetensors": b"b"} | TOKENIZER,
            SAFETENSORS,
        ),
        (FILES | VERSIONED, {"README.md": b"notes"}),
    ],
    ids=[
        "old_tokenizer",
        "new_tokenizer",
        "pieces",
        "both",
        "templates",
        "pickle",
        "pickles",
        "index",
        "file",
        "versions",
    ],
)
def test_further_files_come_only_where_they_are_needed(lockstep, hub, needed, unneeded):
    hub.publish(NAME, needed | unneeded)
    assert pulled(lockstep("pull", NAME)) == needed
    assert pulled(lockstep("pull", NAME, env=OFFLINE)) == needed


def test_a_commit_whose_download_broke_off_gets_the_rest_of_its_templates(lockstep, hub):
    pull = ["pull", NAME, "--revision", hub.publish(NAME, FILES | TEMPLATES)]
    hub.faults = [Fault("rag.jinja", 400, times=1)]
    assert lockstep(*pull).status == 1
    assert pulled(lockstep(*pull)) == FILES | TEMPLATES


def test_a_listing_that_the_hub_was_too_busy_for_is_asked_for_again(lockstep, hub):
    commit = hub.publish(NAME, FILES | TEMPLATES)
    hub.faults = [Fault("/tree/", 503)]
    assert pulled(lockstep("pull", NAME)) == FILES
    hub.faults = []
    assert pulled(lockstep("pull", NAME, "--revision", commit)) == FILES | TEMPLATES
    hub.seen.clear()
    assert pulled(lockstep("pull", NAME, "--revision", commit)) == FILES | TEMPLATES
    assert not hub.seen


def test_a_hub_that_turns_busy_fails_a_pull_only_if_it_has_a_newer_commit(lockstep, hub, cache, theirs):
    for name in FILES:
        theirs(name, cache_dir=cache)
    hub.faults = [Fault("HEAD .*/tokenizer_config.json", 429)]
    result = lockstep("pull", NAME)
    assert pulled(result) == FILES
    assert "without tokenizer_config.json" in result.err
    assert not absent(cache)
    hub.publish(NAME, FILES | SETTINGS)
    assert lockstep("pull", NAME).status == 3


def test_the_mocks_listing_is_one_that_huggingface_hub_reads(hub):
    hub.publish(NAME, FILES | TEMPLATES)
    entries = huggingface_hub.HfApi(hub.url, token=False).list_repo_tree(NAME, "additional_chat_templates")
    assert [entry.path for entry in entries] == list(TEMPLATES)


@pytest.mark.parametrize(("status", "body"), [(403, b""), (404, b""), (503, b""), (200, b"<html>")])
def test_a_mirror_need_not_list_folders(lockstep, hub, status, body):
    hub.faults = [Fault("/tree/", status, body=body)]
    result = lockstep("pull", NAME)
    assert pulled(result) == FILES
    assert "cannot list additional_chat_templates/" in result.err


def test_a_listed_name_stays_inside_the_cache(lockstep, hub):
    entry = {"type": "file", "path": "additional_chat_templates/../../x.jinja"}
    hub.faults = [Fault("/tree/", 200, body=json.dumps([entry]).encode())]
    assert "not a plain file name" in lockstep("pull", NAME).err


def test_a_proxy_need_not_give_a_files_size(lockstep, hub):
    hub.faults = [
        Fault(
            "HEAD .*/tokenizer.json",
            307,
            {"X-Repo-Commit": hub.publish(NAME, FILES), "X-Linked-Etag": '"e"', "Location": "/"},
        )
    ]
    assert pulled(lockstep("pull", NAME)) == FILES


# Prints what huggingface_hub makes of each environment. It reads its variables when it is imported.
ORACLE = """
import importlib, json, os, sys
from huggingface_hub import constants
from huggingface_hub.utils import get_token_to_send
for env in json.load(sys.stdin):
    os.environ.clear()
    os.environ.update(env)
    importlib.reload(constants)
    print(json.dumps([constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE, get_token_to_send(None)]))
"""
ENVIRONMENTS = [
    {},
    *({"HF_HUB_OFFLINE": value} for value in ["1", "On", "YES", "tRue", "0", "y", "2"]),
    *({"TRANSFORMERS_OFFLINE": "1", "HF_HUB_OFFLINE": value} for value in ["", "0"]),
    {"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HOME": "~/home"},
    {"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_CACHE": "~/new"},
    {"HF_HOME": "$HOME/${TEAM}s/$TEAM-a/$UNSET/${UNSET}/${TEAM/$/~", "TEAM": "two words"},
    {"XDG_CACHE_HOME": "~/$TEAM", "TEAM": "lab"},
    {"HF_TOKEN": " first\n", "HUGGING_FACE_HUB_TOKEN": "second"},
    {"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "second"},
    {"HF_TOKEN": " "},
    {"HF_TOKEN_PATH": "${HOME}/secret"},
    {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"},
    {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "true", "HF_TOKEN": "first"},
    {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "0"},
]


def test_variables_mean_what_they_mean_to_huggingface_hub(lockstep, hub, cache, tmp_path):
    cache.parent.mkdir(parents=True)
    (cache.parent / "token").write_text("saved\n")
    (tmp_path / "secret").write_text("elsewhere")
    base = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url}
    question = json.dumps([base | env for env in ENVIRONMENTS])
    answers = subprocess.check_output([sys.executable, "-c", ORACLE], input=question, env=base, text=True)
    for env, answer in zip(ENVIRONMENTS, answers.splitlines(), strict=True):
        offline, folder, token = json.loads(answer)
        hub.seen.clear()
        assert Path(lockstep("pull", NAME, env=env).out).parents[2] == Path(folder), env
        expected = set() if offline else {token and f"Bearer {token}"}
        assert {seen.headers["Authorization"] for seen in hub.seen} == expected, env


def test_messages_name_the_variable_at_fault(lockstep, hub):
    assert "TRANSFORMERS_OFFLINE forbids" in lockstep("pull", NAME, env={"TRANSFORMERS_OFFLINE": "1"}).err
    assert "HF_HUB_ETAG_TIMEOUT: must be" in lockstep("pull", NAME, env={"HF_HUB_ETAG_TIMEOUT": "1s"}).err
    hub.token = TOKEN
    result = lockstep("pull", NAME, env={"HF_TOKEN": TOKEN, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert "unset HF_HUB_DISABLE_IMPLICIT_TOKEN" in result.err


def test_the_time_outs_end_a_silence(lockstep, hub):
    def silent_once(server):
        def answer(exchange):
            del server.answer
            exchange.rfile.read(1)  # Until the client gives up.

        server.answer = answer

    silent_once(hub)
    silent_once(hub.storage)
    result = lockstep("pull", NAME, env={"HF_HUB_ETAG_TIMEOUT": "1", "HF_HUB_DOWNLOAD_TIMEOUT": "1"})
    assert pulled(result) == FILES
    assert re.search(r"timed out after \d{3,4} milliseconds.*the last 1 seconds", result.err, re.DOTALL)


def test_progress_bars_can_be_hidden(lockstep):
    assert "/0.3 MB" not in lockstep.screen("pull", NAME, env={"HF_HUB_DISABLE_PROGRESS_BARS": "1"})


def test_a_proxy_and_an_origin_are_heeded(lockstep, hub):
    with MockHub(hub.storage) as proxy:
        proxy.faults = [Fault("", 403)]
        lockstep("pull", NAME, env={"HTTP_PROXY": proxy.url, "HF_HUB_USER_AGENT_ORIGIN": "lab"})
        assert pulled(lockstep("pull", NAME, env={"HTTP_PROXY": proxy.url, "NO_PROXY": "127.0.0.1"})) == FILES
    (seen,) = proxy.seen
    assert seen.headers["User-Agent"].endswith("; origin/lab")


@pytest.mark.parametrize(
    "env",
    [
        {"HF_HUB_DISABLE_SYMLINKS": "1"},
        {"SYMLINK_ERRNO": str(errno.EPERM)},
        {"SYMLINK_ERRNO": str(errno.EOPNOTSUPP), "LINK_ERRNO": str(errno.EPERM)},
    ],
    ids=str,
)
def test_a_cache_works_without_links(lockstep, cache, theirs, env):
    assert pulled(lockstep("pull", NAME, env=env)) == FILES
    assert not any(path.is_symlink() for path in cache.rglob("*"))
    assert theirs("model.safetensors", cache_dir=cache, local_files_only=True).read_bytes() == WEIGHTS


def hold_first_download(storage, rest=WEIGHTS[150_000:]):
    """Makes it stall halfway, and send `rest` once the returned event is set."""
    release = threading.Event()

    def send(exchange, body):
        storage.send = send_body
        send_body(exchange, body[:150_000])
        if release.wait(60):
            send_body(exchange, rest)

    storage.send = send
    return release


def wait_for_half(cache):
    sizes = lambda: [path.stat().st_size for path in cache.glob("*/blobs/" + "?" * 64 + ".*incomplete")]  # noqa: E731
    wait_until(lambda: sizes() == [150_000], "half of the weights")


def test_we_wait_for_the_lock_of_huggingface_hub(lockstep, hub, cache, theirs):
    release = hold_first_download(hub.storage)
    download = threading.Thread(target=theirs, args=["model.safetensors"], kwargs={"cache_dir": cache})
    download.start()
    wait_until(lambda: hub.storage.seen, "their download")
    process = lockstep.start("pull", NAME, umask=0o077)
    assert any(b"waiting for another process" in line for line in process.stderr)
    release.set()
    download.join()
    assert pulled(finish(process)) == FILES
    assert len(hub.storage.seen) == 1
    assert {path.stat().st_mode & 0o777 for path in cache.glob(".locks/*/*.lock")} == {0o664}


@pytest.mark.parametrize("failure", [0, errno.ENOSYS, errno.ENOLCK])
@pytest.mark.parametrize("rest", [WEIGHTS[150_000:], bytes(150_000)], ids=["sound", "corrupt"])
def test_two_downloads_without_locks_each_check_their_own_file(lockstep, hub, cache, failure, rest):
    env = {"FLOCK_ERRNO": str(failure)}
    release = hold_first_download(hub.storage, rest)
    first = lockstep.start("pull", NAME, env=env)
    wait_for_half(cache)
    assert pulled(lockstep("pull", NAME, env=env)) == FILES
    release.set()
    assert pulled(finish(first)) == FILES
    assert not list(cache.rglob("*.incomplete"))


@pytest.mark.parametrize("spoiled", [False, True])
def test_a_download_goes_on_from_anothers_bytes_if_they_are_sound(lockstep, hub, cache, spoiled):
    release = hold_first_download(hub.storage)
    with lockstep.start("pull", NAME, env={"FLOCK_ERRNO": "0"}) as process:
        wait_for_half(cache)
        process.kill()
    release.set()
    if spoiled:
        next(cache.rglob("*.incomplete")).write_bytes(bytes(150_000))
    assert pulled(lockstep("pull", NAME)) == FILES
    assert [seen.headers["Range"] for seen in hub.storage.seen] == [None, "bytes=150000-"] + [None] * spoiled
    assert not list(cache.rglob("*.incomplete"))
