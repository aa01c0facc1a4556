"""Helm and kubectl with settings of their own, and an API server on loopback. It has no nodes."""

import contextlib
import json
import secrets
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from support import ROOT
from support.certificates import make_identity
from support.server import wait_until
from support.tools import free_ports, output_of, running, tool

CHART = ROOT / "deploy/helm/lockstep"


class Kubernetes:
    """Sees none of the user's clusters. Until `api_server` runs, it has none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = folder / "kubeconfig"
        self._config.touch(0o600)
        self._env = {"HOME": str(folder), "KUBECONFIG": str(self._config)}

    def helm(self, *arguments: object, values: Mapping[str, Any]) -> str:
        return output_of(tool("helm"), *arguments, "--values=-", input=json.dumps(values), env=self._env)

    def kubectl(self, *arguments: object, stdin: str = "") -> str:
        return output_of(tool("kubectl"), *arguments, input=stdin, env=self._env)

    def render(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The chart's objects by kind. The Service for trainers is "Pods"."""
        text = self.helm("template", "lockstep", CHART, values=values)
        return {
            "Pods" if each["metadata"]["name"].endswith("-pods") else each["kind"]: each
            for each in yaml.safe_load_all(text)
        }

    def _is_ready(self, server: "subprocess.Popen[bytes]") -> bool:
        assert server.poll() is None, "kube-apiserver ended"
        command = [tool("kubectl"), "get", "--raw=/readyz"]
        return subprocess.run(command, env=self._env, capture_output=True, check=False).returncode == 0

    def _configure(self, port: int, authority: Path, token: str) -> None:
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.write_text(json.dumps(config))

    @contextlib.contextmanager
    def api_server(self) -> Iterator[None]:
        folder, token = self._folder, secrets.token_hex()
        port, *etcd_ports = free_ports(3)
        store, peer = (f"http://127.0.0.1:{each}" for each in etcd_ports)
        identity = make_identity(folder, "api-server")
        (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
        self._configure(port, identity.certificate, token)
        etcd = [
            tool("etcd"),
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ]
        api_server = [
            tool("kube-apiserver"),
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=192.0.2.0/24",
            f"--tls-cert-file={identity.certificate}",
            f"--tls-private-key-file={identity.key}",
            f"--token-auth-file={folder}/tokens",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://127.0.0.1:{port}",
            f"--service-account-key-file={identity.certificate}",
            f"--service-account-signing-key-file={identity.key}",
        ]
        with running(folder / "etcd.log", *etcd), running(folder / "api.log", *api_server) as server:
            wait_until(lambda: self._is_ready(server), "kube-apiserver", seconds=300)
            yield
