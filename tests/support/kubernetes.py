"""Helm and kubectl with settings of their own, and an API server on loopback. It has no nodes."""

import contextlib
import json
import os
import secrets
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest
import yaml

from support import ROOT
from support.certificates import make_identity
from support.server import wait_until
from support.tools import free_ports, output_of, running, tool

CHART = ROOT / "deploy/helm/lockstep"
DEFINITIONS_VARIABLE = (
    "LOCKSTEP_CRDS"  # A folder with other projects' CustomResourceDefinitions, as YAML files.
)

# Stands in for the Prometheus Operator's definition, and checks no field.
SERVICE_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  names: {kind: ServiceMonitor, plural: servicemonitors}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def by_kind(manifest: str) -> dict[str, Any]:
    """The Service for trainers is "Pods"."""
    return {
        "Pods" if each["metadata"]["name"].endswith("-pods") else each["kind"]: each
        for each in yaml.safe_load_all(manifest)
        if each
    }


def pod_from(template: Any) -> Any:
    """Pod Security only warns about a template; it is enforced on the pods."""
    return template | {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": "pod"}}


class Kubernetes:
    """Sees none of the user's clusters. Until `api_server` runs, it has none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = folder / "kubeconfig"
        self._config.touch(0o600)
        self._env = {"HOME": str(folder), "KUBECONFIG": str(self._config)}
        self._defined: list[str] = []

    def helm(self, *arguments: object, values: Mapping[str, Any]) -> str:
        return output_of(tool("helm"), *arguments, "--values=-", input=json.dumps(values), env=self._env)

    def kubectl(self, *arguments: object, stdin: str = "") -> str:
        return output_of(tool("kubectl"), *arguments, input=stdin, env=self._env)

    def render(self, values: Mapping[str, Any], release: str = "lockstep") -> dict[str, Any]:
        return by_kind(self.helm("template", release, CHART, values=values))

    def admit(self, *objects: Any) -> None:
        flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        self.kubectl("create", *flags, "-f-", stdin=yaml.safe_dump_all(objects))

    def need(self, *kinds: str) -> None:
        """Skips the test unless their own projects' definitions of these kinds are installed."""
        missing = [kind for kind in kinds if kind not in self._defined]
        if missing:
            pytest.skip(f"needs the definition of {', '.join(missing)} in the folder ${DEFINITIONS_VARIABLE}")

    def _prepare(self) -> None:
        if folder := os.environ.get(DEFINITIONS_VARIABLE):
            self.kubectl("create", "--filename", folder)
            self._defined = self.kubectl("get", "crd", "-ojsonpath={..spec.names.kind}").split()
        if "ServiceMonitor" not in self._defined:
            self.kubectl("create", "-f-", stdin=SERVICE_MONITORS)
        self.kubectl("wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        self.kubectl("label", "namespace", "default", *levels)
        self.kubectl("create", "serviceaccount", "default")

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
        """Its namespace `default` enforces the restricted level of Pod Security."""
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
            self._prepare()
            yield
