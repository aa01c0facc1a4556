"""Fixtures that run the real programs. Flags are keywords: `serve(tiny(), draft="ngram", draft_tokens=4)`."""

import contextlib
import dataclasses
import functools
import re
from pathlib import Path

import pytest

from support import ROOT
from support.faults import Faults
from support.pool import ServerPool
from support.server import Server, ServerProcess, StartError, serve_arguments
from support.text_driver import TextDriver
from support.tiny_model import TinyModel


def pytest_addoption(parser):
    parser.addoption("--bin-dir", type=Path, default=ROOT / "build/bin", help="where the programs are")
    parser.addoption("--full", action="store_true", help="also run the tests that need PyTorch or take long")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    for item in items:
        if item.get_closest_marker("full"):
            item.add_marker(pytest.mark.skip(reason="needs --full"))


@pytest.fixture(scope="session")
def bin_dir(pytestconfig):
    return pytestconfig.getoption("--bin-dir").resolve()


@pytest.fixture(scope="session")
def emulated_dir(bin_dir):
    folder = bin_dir.parent / "tests/emulated"
    if not (folder / "lockstep").exists():
        pytest.skip("this build has no CUDA emulator")
    return folder


@pytest.fixture(scope="module")
def driver(bin_dir):
    with TextDriver(bin_dir) as started:
        yield started


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the shared, read-only folder of a TinyModel: `tiny()`, `tiny(family="gpt2")`, `tiny(model)`."""
    write = functools.cache(lambda model: model.write(tmp_path_factory.mktemp("model")))
    return lambda model=None, **changes: write(dataclasses.replace(model or TinyModel(), **changes))


@pytest.fixture(scope="session")
def server_pool(bin_dir, tmp_path_factory):
    pool = ServerPool(bin_dir, tmp_path_factory.mktemp("logs"))
    yield pool
    pool.trim(0)


def show_logs(log_starts):
    """Prints what servers logged during a test; pytest shows it if the test fails."""
    for server, start in log_starts.items():
        print("$", *server.command)
        print(server.log[start:])


@pytest.fixture
def log_starts():
    """The servers that the test has used, and where its part of each one's log begins."""
    starts = {}
    yield starts
    show_logs(starts)


@pytest.fixture
def no_lost_worker(log_starts):
    """Streams outlive a worker that crashes or refuses a plan, so their bits would not show that."""
    yield
    for server, start in log_starts.items():
        assert not re.findall(r"worker \d+ (?!was killed by signal 9 ).*; restarting", server.log[start:])


@pytest.fixture
def serve(server_pool, log_starts):
    """Gives a ready Server that other tests share: do not signal it, or count on an empty cache."""

    def get(model, **flags):
        server = server_pool.get(serve_arguments(model, **flags))
        log_starts.setdefault(server, len(server.log))
        return server

    yield get
    server_pool.trim()


@pytest.fixture
def start_server(bin_dir, tmp_path_factory, log_starts):
    """Gives a Server of the test's own, or with wait=False a ServerProcess. It ends with the test."""
    with contextlib.ExitStack() as stack:

        def start(model, *, wait=True, env=None, bin_dir=bin_dir, **flags):
            kind = Server if wait else ServerProcess
            server = kind(bin_dir, tmp_path_factory.mktemp("logs"), serve_arguments(model, **flags), env)
            log_starts[server] = 0
            return stack.enter_context(server)

        yield start


@pytest.fixture
def failed_start(start_server):
    """Starts a server that must exit with status 1 before it is ready, and gives its log."""

    def start(model, **flags):
        with pytest.raises(StartError) as failure:
            start_server(model, **flags)
        assert failure.value.status == 1
        return failure.value.log

    return start


@pytest.fixture
def faults(bin_dir, tmp_path_factory):
    """`start_server(model, **faults.flags)` gives a server whose workers fail when they are told to."""
    return Faults(bin_dir, tmp_path_factory.mktemp("faults"))


@pytest.fixture
def plain(serve, tiny):
    """The default tiny model with no speculation and no prefix cache: the run that others must equal."""
    return serve(tiny(), draft="none", no_prefix_cache=True)


@pytest.fixture
def speculating(serve, tiny):
    """The default tiny model, with a draft model that guesses four tokens a step."""
    return serve(tiny(), draft=tiny(TinyModel().draft()), draft_tokens=4)
