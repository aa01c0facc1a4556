"""Runs a rendered pod's own command lines and probes, in place of a kubelet.

Each container gets its mounts, its variables, its user, a read-only root, no capabilities and a PID namespace
of which it is the first process. The network is the host's, and resources are not limited."""

import contextlib
import http.client
import re
import signal
import ssl
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.server import wait_until
from support.tools import output_of, running, tool

SYSTEM_PATHS = ["usr", "bin", "lib", "lib64", "etc/ld.so.cache", "etc/hosts", "etc/ssl/certs"]
PROBE_SECONDS = 60  # The probe's own timeout would be flaky on a loaded machine.


class Pod:
    def __init__(
        self,
        spec: Any,
        folder: Path,
        sources: Mapping[str, Path],
        bin_dir: Path | None,
        root: Path = Path("/"),
    ) -> None:
        """`sources` has folders by the name of a Secret, ConfigMap or claim. `bin_dir` is laid on `root`."""
        self._spec, self._folder, self._sources, self._bin_dir, self._root = (
            spec,
            folder,
            sources,
            bin_dir,
            root,
        )
        self._volumes = {volume["name"]: self._volume_folder(volume) for volume in spec["volumes"]}
        self._containers = {container["name"]: container for container in spec["containers"]}
        self._sandboxes: dict[str, subprocess.Popen[bytes]] = {}
        self._stack = contextlib.ExitStack()

    def _volume_folder(self, volume: Any) -> Path:
        if "secret" in volume:
            return self._sources[volume["secret"]["secretName"]]
        if "configMap" in volume:
            return self._sources[volume["configMap"]["name"]]
        if "persistentVolumeClaim" in volume:
            return self._sources[volume["persistentVolumeClaim"]["claimName"]]
        assert "emptyDir" in volume
        folder: Path = self._folder / volume["name"]
        folder.mkdir()
        return folder

    def _value(self, variable: Any) -> str:
        if "value" in variable:
            return str(variable["value"])
        if "fieldRef" in variable["valueFrom"]:
            return {"status.podIP": "127.0.0.1"}[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        reference = variable["valueFrom"]["secretKeyRef"]
        return str((self._sources[reference["name"]] / reference["key"]).read_text())

    def _sandbox(self, container: Any) -> list[str]:
        user = self._spec["securityContext"] | container["securityContext"]
        words: list[object] = [
            tool("bwrap"),
            "--die-with-parent",
            "--unshare-user",
            "--unshare-ipc",
            "--unshare-pid",
        ]
        words += ["--as-pid-1", "--uid", user["runAsUser"], "--gid", user["runAsGroup"], "--cap-drop", "ALL"]
        words += ["--proc", "/proc", "--dev", "/dev", "--clearenv", "--setenv", "PATH", "/opt/bin:/usr/bin"]
        for path in SYSTEM_PATHS:
            words += ["--ro-bind-try", self._root / path, f"/{path}"]
        if self._bin_dir:
            words += ["--ro-bind", self._bin_dir, "/opt/bin"]
        for mount in container["volumeMounts"]:
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            words += [kind, self._volumes[mount["name"]], mount["mountPath"]]
        for variable in container["env"]:
            words += ["--setenv", variable["name"], self._value(variable)]
        return [*map(str, words), "--remount-ro", "/"]

    def _command(self, container: Any) -> list[str]:
        values = {variable["name"]: self._value(variable) for variable in container["env"]}
        words = [re.sub(r"\$\((\w+)\)", lambda name: values[name[1]], word) for word in container["args"]]
        return [*self._sandbox(container), *container["command"], *words]

    def initialise(self) -> None:
        for container in self._spec.get("initContainers", []):
            output_of(*self._command(container))

    def start(self, name: str, *, init: bool = False) -> None:
        (container,) = (
            each for each in self._spec["initContainers" if init else "containers"] if each["name"] == name
        )
        log = self._folder / f"{name}.log"
        self._sandboxes[name] = self._stack.enter_context(running(log, *self._command(container)))

    def start_all(self) -> None:
        self.initialise()
        for name in self._containers:
            self.start(name)
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        wait_until(lambda: self._has_ended() or self.probe("readinessProbe"), "readiness", seconds=120)
        assert not self._has_ended(), "a container ended"

    def _has_ended(self) -> bool:
        return any(sandbox.poll() is not None for sandbox in self._sandboxes.values())

    def log(self, name: str) -> str:
        return (self._folder / f"{name}.log").read_text()

    def first_process(self, name: str) -> psutil.Process:
        (process,) = psutil.Process(self._sandboxes[name].pid).children()
        return process

    def wait(self, name: str) -> int:
        return self._sandboxes[name].wait(120)

    def delete(self) -> None:
        """Each container gets SIGTERM as soon as its own preStop hook has ended."""
        for name, container in sorted(self._containers.items(), key=lambda item: "lifecycle" in item[1]):
            if "lifecycle" in container:
                output_of(*self._sandbox(container), *container["lifecycle"]["preStop"]["exec"]["command"])
            self.first_process(name).send_signal(signal.SIGTERM)

    def port(self, name: str) -> int:
        ports = {port["name"]: port["containerPort"] for port in self._containers["router"]["ports"]}
        return int(ports[name])

    def probe(self, kind: str) -> bool:
        """Whether the router passes its startupProbe, livenessProbe or readinessProbe."""
        router = self._containers["router"]
        probe = router[kind]
        if "grpc" in probe:
            return is_serving(probe["grpc"]["port"])
        if "httpGet" in probe:
            get = probe["httpGet"]
            return answers_get(get["scheme"], self.port(get["port"]), get["path"])
        command = [*self._sandbox(router), *probe["exec"]["command"]]
        return (
            subprocess.run(command, capture_output=True, timeout=PROBE_SECONDS, check=False).returncode == 0
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def is_serving(port: int) -> bool:
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), PROBE_SECONDS)
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


def answers_get(scheme: str, port: int, path: str) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PROBE_SECONDS)
    if scheme == "HTTPS":
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=PROBE_SECONDS, context=trusting)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("GET", path)
        return 200 <= connection.getresponse().status < 400
    return False
