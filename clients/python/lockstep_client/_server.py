"""Runs `lockstep serve` for a script."""

import contextlib
import os
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ._client import Client
from ._connection import AnyPath
from ._errors import StartError

STOP_SECONDS = 10
SHOWN_LOG_LINES = 40

# Becomes the server, and leaves a watcher in its process group that waits for the end of standard input. That
# comes however this process ends, SIGKILL included. Two signals stop a server at once.
_WATCHED = """
exec 3<&0
( (trap '' TERM HUP; read -r _ <&3; kill -TERM 0; kill -HUP 0; sleep 1; rm -rf -- "$0"; kill -KILL 0) & )
exec "$@" </dev/null 3<&-
"""


@dataclass(frozen=True)
class Server:
    """A server that `serve` has started."""

    client: Client
    """Has the admin's key. For a server with API keys or TLS, make your own."""
    address: str
    http_url: str
    admin_key: str | None = field(repr=False)
    pid: int
    log_path: Path

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")


def _arguments(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, Mapping):
            yield from (f"{flag}={key}={each}" for key, each in value.items())
        elif isinstance(value, list | tuple):
            yield from (f"{flag}={each}" for each in value)
        elif value is not None and value is not False:
            yield flag if value is True else f"{flag}={value}"


def _banner(process: subprocess.Popen[bytes], folder: Path, seconds: float) -> dict[str, str]:
    """The lines that the server prints when it is ready, by their first word."""
    deadline = time.monotonic() + seconds
    while "\nTry: " not in (output := (folder / "output").read_text(errors="replace")):
        if process.poll() is not None:
            problem = f"exited with status {process.returncode}"
        elif time.monotonic() > deadline:
            problem = f"was not ready within {seconds:g} s"
        else:
            time.sleep(0.02)
            continue
        log = (folder / "log").read_text(errors="replace").splitlines()[-SHOWN_LOG_LINES:]
        raise StartError("\n".join([f"lockstep serve {problem}. Its log:", *log]))
    return dict(re.findall(r"^  (\w+) +(.*)$", output, re.MULTILINE))


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        process.send_signal(signal.SIGHUP)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The watcher has kept the group's id from being reused.
        process.wait()


@contextlib.contextmanager
def serve(
    model: AnyPath,
    *,
    program: AnyPath = "lockstep",
    env: Mapping[str, str] | None = None,
    start_seconds: float = 1800,
    **flags: Any,
) -> Iterator[Server]:
    """Serves a folder or a model of the hub on free loopback ports, for the length of a `with` block.

    `flags` are those of `lockstep serve`: `dtype="f32"`, `no_prefix_cache=True`, `lora_modules={name: path}`.
    Uploads go to a private folder, and need a key that is made here; None drops `spool_dir` or
    `admin_key_file`. `env` is added to the environment, as in `{"CUDA_VISIBLE_DEVICES": "1"}`.
    """
    if not (found := shutil.which(os.fspath(program))):
        raise StartError(f"cannot find the program {program}: put it on PATH, or give its path as `program`")
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="lockstep-client-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        (folder / "spool").mkdir()
        defaults = {"grpc_listen": "127.0.0.1:0", "http_listen": "127.0.0.1:0", "spool_dir": folder / "spool"}
        flags = {"model": os.fspath(model)} | defaults | flags
        admin_key = None
        if "admin_key_file" not in flags and (flags["spool_dir"] or flags.get("weights_dir")):
            admin_key, flags["admin_key_file"] = secrets.token_hex(32), folder / "admin-key"
            (folder / "admin-key").write_text(admin_key)

        command = ["/bin/sh", "-c", _WATCHED, str(folder), found, "serve", *_arguments(flags)]
        with (folder / "output").open("wb") as output, (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=log,
                env={**os.environ, **(env or {})},
                start_new_session=True,  # So that an interrupt in a terminal or a notebook is the script's.
            )
        stack.enter_context(process)
        stack.callback(_stop, process)
        banner = _banner(process, folder, start_seconds)
        client = stack.enter_context(Client(banner["gRPC"], admin_key=admin_key))
        yield Server(client, banner["gRPC"], banner["HTTP"], admin_key, process.pid, folder / "log")
