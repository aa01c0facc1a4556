"""The supervisor: with scripts in place of its children, and then with the real programs."""

import itertools
import os
import shutil
import signal
import stat
from pathlib import Path

import grpc
import pytest

from support.client import generate_request
from support.reply import gather
from support.server import has_ended, wait_until
from support.tiny_tokenizer import prompt_ids

IDLE = "while sleep 0.01; do :; done"
READY = 'printf "Lockstep is ready.\\nTry: this\\n"'
ROUTER = f"trap 'exit 0' TERM; {READY}; {IDLE}"


@pytest.fixture
def scripted(bin_dir, tmp_path, start_server):
    """Starts `serve` with shell scripts as its router and workers. A script's folder is $HERE."""
    shutil.copy(bin_dir / "lockstep", tmp_path)

    def start(router=ROUTER, worker=IDLE, env=None, **flags):
        for name, body in {"router": router, "worker": worker}.items():
            script = tmp_path / f"lockstep-{name}"
            script.write_text(f'#!/bin/sh\nHERE=$(dirname "$0")\n{body}\n')
            script.chmod(0o755)
        sockets = {"TMPDIR": str(tmp_path)} | (env or {})
        return start_server(tmp_path, wait=False, bin_dir=tmp_path, env=os.environ | sockets, **flags)

    return start


def all_children(server, workers):
    wait_until(lambda: len(server.workers) == workers and server.children("router"), "the children")
    return server.children()


def flags_of(process):
    return dict(
        argument[2:].partition("=")[::2] for argument in process.cmdline() if argument.startswith("--")
    )


def test_each_child_gets_its_own_flags_and_process_group(scripted, tmp_path):
    server = scripted(
        tensor_parallel=2, no_prefix_cache=True, max_context=64, draft=tmp_path, model_name="-m x"
    )
    children = all_children(server, workers=2)
    router, workers = flags_of(server.router), [flags_of(worker) for worker in server.workers]
    assert (
        router.items() >= {"model-name": "-m x", "draft-name": str(tmp_path), "no-prefix-cache": ""}.items()
    )
    assert "max-context" not in router
    assert sorted(flags["rank"] for flags in workers) == ["0", "1"]
    for flags in workers:
        assert (
            flags.items()
            >= {"model": str(tmp_path), "max-context": "64", "link-dir": router["link-dir"]}.items()
        )
        assert "grpc-listen" not in flags
    assert all(os.getpgid(child.pid) == child.pid for child in children)


def test_the_link_folder_is_private_short_and_removed(scripted, tmp_path):
    long_folder = tmp_path / ("x" * 100)
    long_folder.mkdir()
    server = scripted(env={"TMPDIR": str(long_folder)})
    server.wait_for_banner()
    folder = Path(flags_of(server.router)["link-dir"])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert len(str(folder)) <= 72
    (folder / "socket").touch()
    assert server.stop() == 0
    assert not folder.exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_workers_stay_while_the_router_drains_and_a_second_signal_ends_all(scripted, tmp_path, number):
    server = scripted(router=f"trap 'touch $HERE/draining' TERM; {READY}; {IDLE}")
    server.wait_for_banner()
    children = all_children(server, workers=1)
    os.killpg(server.process.pid, number)
    wait_until((tmp_path / "draining").exists, "the router to get the signal")
    assert server.children() == children
    os.killpg(server.process.pid, number)
    assert server.process.wait(60) == 1
    assert all(map(has_ended, children))


def test_a_signal_during_load_is_a_clean_stop(scripted):
    server = scripted(router=IDLE)
    all_children(server, workers=1)
    assert server.stop() == 0


@pytest.mark.parametrize(
    ("router", "worker", "message", "restarts"),
    [
        ("exit 1", IDLE, "the router could not start", 0),
        (IDLE, "exit 1", "worker 0 could not start", 0),
        (IDLE, "kill -KILL $$", "killed by signal 9 (Killed); giving up", 2),
    ],
    ids=["router", "worker", "crashes"],
)
def test_a_start_that_fails_ends_with_status_1(scripted, router, worker, message, restarts):
    server = scripted(router=router, worker=worker)
    assert server.process.wait(60) == 1
    assert message in server.log
    assert server.log.count("restarting") == restarts


@pytest.mark.parametrize("status", [0, 1, 3])
def test_one_worker_that_exits_later_restarts_the_whole_group(scripted, tmp_path, status):
    server = scripted(
        worker=f"until rm $HERE/fail 2>&-; do sleep 0.01; done; exit {status}", tensor_parallel=3
    )
    server.wait_for_banner()
    all_children(server, workers=3)
    router, old = server.router, server.workers
    (tmp_path / "fail").touch()
    wait_until(lambda: len(set(server.workers) - set(old)) == 3, "new workers")
    assert all(map(has_ended, old))
    assert server.router == router
    assert server.log.count("restarting") == 1


def test_a_missing_program_is_named(bin_dir, tmp_path, failed_start):
    shutil.copy(bin_dir / "lockstep", tmp_path)
    assert "lockstep-router: No such file" in failed_start(tmp_path, bin_dir=tmp_path)


def long_request(seed):
    return generate_request(
        prompt_ids(8, seed), 80, seed=seed, stopping={"ignore_eos": True}, logprobs={"row": True}
    )


def begin_streams(server, count):
    """Starts streams whose rows fill the buffers, so that they cannot end before they are read."""
    streams = [server.start(long_request(seed)) for seed in range(count)]
    return [itertools.chain([next(stream)], stream) for stream in streams]


@pytest.fixture
def wide_model(tiny):
    return tiny(vocabulary=65536)


@pytest.mark.parametrize("victim", ["serve", "router"])
@pytest.mark.parametrize("moment", ["load", "decode"])
def test_no_child_outlives_a_sigkill(start_server, wide_model, victim, moment):
    server = start_server(wide_model, wait=moment == "decode", tensor_parallel=2)
    children = all_children(server, workers=2)
    link_folder = flags_of(server.router)["link-dir"]
    streams = begin_streams(server, 1) if moment == "decode" else []
    (server.process if victim == "serve" else server.router).kill()
    assert server.process.wait(60) == (-signal.SIGKILL if victim == "serve" else 1)
    wait_until(lambda: all(map(has_ended, children)), "the children to end")
    shutil.rmtree(link_folder, ignore_errors=True)
    for stream in streams:
        with pytest.raises(grpc.RpcError):
            list(stream)


def test_streams_keep_their_bits_through_a_killed_worker_and_a_drain(start_server, wide_model):
    server = start_server(wide_model, tensor_parallel=2)
    expected = [server.run(long_request(seed)) for seed in range(2)]
    streams = begin_streams(server, 2)
    old = server.workers
    old[-1].kill()
    os.killpg(server.process.pid, signal.SIGTERM)
    assert [gather(stream) for stream in streams] == expected
    assert server.process.wait(60) == 0
    assert server.log.count("restarting the workers") == 1
