"""One server over several hosts: on loopback, or in network namespaces that are made here."""

import contextlib
import hashlib
import ipaddress
import secrets
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import zmq
from zmq.utils import z85

from support.server import Server, ServerProcess, serve_arguments
from support.tools import free_ports

BENCHMARK_ADDRESSES = ipaddress.ip_network("198.18.0.0/15")  # RFC 2544 keeps them free of real hosts.


class NoNamespacesError(Exception):
    """This user or this system cannot make them."""


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


class Network:
    """A namespace for each host, on one bridge. Only host 0 can be reached from outside, at `front`."""

    def __init__(self, count: int, stack: contextlib.ExitStack) -> None:
        tag = f"ls{secrets.token_hex(4)}"
        self._switch, self.names = f"{tag}-switch", [f"{tag}-{index}" for index in range(count)]
        try:
            for name in self._switch, *self.names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {self._switch} link add name wires up type bridge")
        except (OSError, subprocess.CalledProcessError) as failure:
            raise NoNamespacesError("needs `ip`, and the right to make network namespaces") from failure
        for index, name in enumerate(self.names):
            ip(f"-n {self._switch} link add port{index} up master wires type veth peer eth0 netns {name}")
            ip(f"-n {name} address add {self.address(index)}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        first = 4 * secrets.randbelow(BENCHMARK_ADDRESSES.num_addresses // 4)
        self.front = str(BENCHMARK_ADDRESSES[first + 2])
        ip(f"link add {tag} up type veth peer front netns {self.names[0]}")
        ip(f"address add {BENCHMARK_ADDRESSES[first + 1]}/30 dev {tag}")
        ip(f"-n {self.names[0]} address add {self.front}/30 dev front")
        ip(f"-n {self.names[0]} link set front up")

    @staticmethod
    def address(index: int) -> str:
        return f"10.0.0.{index + 1}"

    def cut(self, index: int) -> None:
        """Its packets vanish, and nobody is told."""
        ip(f"-n {self._switch} link set port{index} nomaster")

    def mend(self, index: int) -> None:
        ip(f"-n {self._switch} link set port{index} master wires")

    def sent_bytes(self, index: int) -> int:
        counter = ["ip", "netns", "exec", self.names[index], "cat", "/sys/class/net/eth0/statistics/tx_bytes"]
        return int(subprocess.check_output(counter))

    def enter(self, index: int, bin_dir: Path, folder: Path) -> Path:
        """Makes `folder` a bin_dir whose `lockstep` runs on that host."""
        command = shlex.join(["ip", "netns", "exec", self.names[index], str(bin_dir / "lockstep")])
        (folder / "lockstep").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / "lockstep").chmod(0o700)
        return folder


def derive_pair(key_file: Path, purpose: str) -> tuple[bytes, bytes]:
    """The public and the secret key, as common/link_key.c has libsodium make them."""
    seed = hashlib.blake2b(
        key_file.read_bytes().strip(), digest_size=32, key=f"lockstep link: {purpose}".encode()
    )
    secret = z85.encode(hashlib.sha512(seed.digest()).digest()[:32])
    return zmq.curve_public(secret), secret


class Hosts:
    """Starts hosts with the same flags, each on a copy of the model. All end with the `with` statement."""

    def __init__(
        self, bin_dir: Path, folder: Path, model: Path, count: int = 2, *, apart: bool = False, **flags: Any
    ) -> None:
        self._bin_dir, self._folder, self._model = bin_dir, folder, model
        self.started: list[ServerProcess] = []
        key = folder / "link.key"
        key.write_text(secrets.token_hex(32) + "\n")
        with contextlib.ExitStack() as stack:
            self.network = Network(count, stack) if apart else None
            self._stack = stack.pop_all()
        front = self.network.front if self.network else "127.0.0.1"
        link_port, http_port = (50052, 8000) if self.network else free_ports(2)
        self.http_url = f"http://{front}:{http_port}"
        self.flags: dict[str, Any] = {
            "hosts": count,
            "tensor_parallel": count,
            "leader": f"{self.network.address(0) if self.network else front}:{link_port}",
            "link_key_file": key,
            "grpc_listen": f"{front}:0",
            "http_listen": f"{front}:{http_port}",
        } | flags

    def _arguments(self, index: int, flags: dict[str, Any]) -> tuple[Path, Path, tuple[str, ...]]:
        folder = Path(tempfile.mkdtemp(prefix=f"host{index}-", dir=self._folder))
        model = flags.pop("model", None) or shutil.copytree(self._model, folder / "model")
        bin_dir = flags.pop("bin_dir", self._bin_dir)
        if self.network:
            bin_dir = self.network.enter(index, bin_dir, folder)
        return bin_dir, folder, serve_arguments(model, **(self.flags | {"host_index": index} | flags))

    def start(self, index: int, env: Mapping[str, str] | None = None, **flags: Any) -> ServerProcess:
        """Does not wait. `flags` may have a `model` and a `bin_dir`."""
        self.started.append(ServerProcess(*self._arguments(index, flags), env))
        return self.started[-1]

    def lead(self, env: Mapping[str, str] | None = None, **flags: Any) -> Server:
        """Starts host 0, and waits until the group is ready."""
        leader = Server(*self._arguments(0, flags), env)
        self.started.append(leader)
        return leader

    def start_all(self) -> tuple[Server, list[ServerProcess]]:
        others = [self.start(index) for index in range(1, self.flags["hosts"])]
        return self.lead(), others

    @contextlib.contextmanager
    def connect(self) -> Iterator[zmq.Socket[bytes]]:
        """To the router, with the key."""
        with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
            peer.linger, peer.rcvtimeo = 0, 60000
            peer.curve_serverkey, _ = derive_pair(self.flags["link_key_file"], "listening")
            peer.curve_publickey, peer.curve_secretkey = derive_pair(
                self.flags["link_key_file"], "connecting"
            )
            peer.connect(f"tcp://{self.flags['leader']}")
            yield peer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for host in reversed(self.started):
                host.stop()
