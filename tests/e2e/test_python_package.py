"""lockstep_client as a script meets it: installed, beside generated stubs, and with a server of its own."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from pathlib import Path

import psutil
import pytest

import lockstep_client as lc
from support import ROOT
from support.server import has_ended, wait_until

PACKAGE = ROOT / "clients/python"
FLAGS = {"device": "cpu", "threads": 1}
OLDEST = ["grpcio==1.56.0", "numpy==1.23.2", "protobuf==4.22.0"]

# Takes the program and a model's folder.
SCRIPT = """
import asyncio, sys
import numpy as np
import lockstep_client as lc

with lc.serve(sys.argv[2], program=sys.argv[1], device="cpu", threads=1) as server:
    batch = server.client.generate(["the", [5, 6]], n=2, seed=1, max_tokens=4, top_logprobs=2)
    scores = asyncio.run(lc.AsyncClient(server.address).score(["the", [5, 6]], batch.token_ids))
    assert scores.padded("raw_logprobs").tobytes() == batch.padded("raw_logprobs").tobytes()
    assert next(server.client.stream("the", seed=1)).token_ids[0] == batch[0].token_ids[0]
    loaded = server.client.push_weights({"model.norm.weight": np.ones(64)}, partial=True)
    assert loaded.fingerprint != batch.fingerprint
assert not {"torch", "lockstep"} & sys.modules.keys()
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def family_of(pid):
    """The server, its children and its watcher."""
    return [each for each in psutil.process_iter() if session_of(each) == pid]


def session_of(process):
    try:
        return os.getsid(process.pid)
    except ProcessLookupError:
        return None


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    """The folder for temporary files, with a name short enough for sockets."""
    tmp_path_factory.getbasetemp()  # Which would otherwise be made within it.
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def test_a_script_runs_from_the_checkout_without_a_word_or_torch(bin_dir, tiny, temporary):
    env = os.environ | {"PYTHONPATH": str(PACKAGE), "http_proxy": "http://127.0.0.1:1"}
    done = run(sys.executable, "-W", "error", "-c", SCRIPT, bin_dir / "lockstep", tiny(), env=env)
    assert done.stdout + done.stderr == ""
    assert not list(temporary.iterdir())


def test_a_script_may_fork_and_may_end_with_all_left_open(serve, tiny):
    script = """
import os, sys, grpc, lockstep_client as lc
client = lc.Client(sys.argv[1])
stream = client.stream("the", max_tokens=1000, ignore_eos=True, return_rows=True)
next(stream)
if (child := os.fork()) == 0:
    try:
        client.model_info()
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
assert os.waitpid(child, 0) == (child, 0)
print(len(client.generate("the", max_tokens=2)))
"""
    env = os.environ | {"PYTHONPATH": str(PACKAGE)}
    env.pop("GRPC_ENABLE_FORK_SUPPORT", None)  # Importing the package has set it in this process.
    done = run(sys.executable, "-c", script, serve(tiny()).grpc_address, env=env, timeout=120)
    assert done.stdout == "gRPC cannot be used after a fork: start processes with the method 'spawn'\n1\n"
    assert done.stderr == "", (
        "gRPC's handlers for a fork, which abort one child in fifteen, say that they ran"
    )


def test_a_server_has_its_flags_and_ends_with_its_block(bin_dir, tiny, temporary):
    flags = FLAGS | {"max_context": 64, "no_prefix_cache": True, "draft": None, "dtype": "f32"}
    with pytest.raises(ZeroDivisionError), lc.serve(tiny(), program=bin_dir / "lockstep", **flags) as server:  # noqa: PT012
        info = server.client.model_info()
        assert (info.limits.context_tokens, info.dtype) == (64, "f32")
        assert (
            urllib.request.build_opener(urllib.request.ProxyHandler({}))
            .open(f"{server.http_url}/health")
            .status
            == 200
        )
        assert server.log_path.parent.stat().st_mode & 0o077 == 0
        processes = family_of(server.pid)
        assert len(processes) >= 4
        assert server.admin_key not in repr(server) + " ".join(psutil.Process(server.pid).cmdline())
        raise ZeroDivisionError
    wait_until(lambda: all(map(has_ended, processes)), "the server's processes to end")
    assert not list(temporary.iterdir())


def test_a_server_that_cannot_start_shows_its_log(bin_dir, tiny, temporary, tmp_path):
    for model, options, message in [
        (tmp_path, {}, r"(?s)status 1\. Its log:.*\.json: No such file"),
        (tiny(), {"max_contxt": 64}, r"(?s)status 2\. Its log:.*--max-contxt"),
        (tiny(), {"start_seconds": 0}, "not ready within 0 s"),
        (tiny(), {"program": "no-such-lockstep"}, "cannot find the program no-such-lockstep"),
    ]:
        with (
            pytest.raises(lc.StartError, match=message),
            lc.serve(model, **{"program": bin_dir / "lockstep"} | FLAGS | options),
        ):
            pass
    assert not list(temporary.glob("lockstep-client-*"))


def test_a_killed_script_leaves_no_server_and_no_spool(bin_dir, tiny, temporary):
    script = (
        "import sys, time, lockstep_client as lc\n"
        "with lc.serve(sys.argv[2], program=sys.argv[1], device='cpu', threads=1) as server:\n"
        "    print(server.pid, flush=True)\n"
        "    time.sleep(600)\n"
    )
    command = [sys.executable, "-c", script, bin_dir / "lockstep", tiny()]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": str(PACKAGE)}
    ) as owner:
        processes = family_of(int(owner.stdout.readline()))
        owner.send_signal(signal.SIGKILL)
    assert len(processes) >= 4
    wait_until(lambda: all(map(has_ended, processes)), "the server's processes to end")
    assert not list(temporary.iterdir())


@pytest.mark.full
def test_pip_installs_an_sdist_a_wheel_and_a_git_url(bin_dir, tiny, tmp_path):
    checkout, python = tmp_path / "checkout", tmp_path / "env/bin/python"
    for part in ("clients", "proto"):
        shutil.copytree(ROOT / part, checkout / part, ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-C", checkout, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *step)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def check_installed():
        run(python, "-c", SCRIPT, bin_dir / "lockstep", tiny(), cwd=tmp_path, env=env)

    run(*pip, "install", "--no-compile", f"git+file://{checkout}#subdirectory=clients/python")
    installed = {line.partition("==")[0] for line in run(*pip, "list", "--format=freeze").stdout.split()}
    assert installed - {"typing_extensions"} == {"grpcio", "lockstep-client", "numpy", "protobuf"}
    check_installed()

    # It makes the sdist, and from that alone the wheel.
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout / "clients/python")
    (wheel,) = (tmp_path / "dist").glob("*-py3-none-any.whl")
    assert wheel.name.split("-")[1] in run(bin_dir / "lockstep", "--version").stdout
    with zipfile.ZipFile(wheel) as archive:
        assert "lockstep_client/py.typed" in archive.namelist()
    oldest = OLDEST if sys.version_info < (3, 12) else []  # They have no wheels for a later Python.
    run(*pip, "install", "--no-compile", "--force-reinstall", wheel, *oldest)
    check_installed()
