"""What the Helm chart renders and refuses, and what a real API server makes of it."""

import json

import pytest
import yaml

from support.command import Command
from support.kubernetes import CHART, Kubernetes

pytestmark = pytest.mark.full

CLAIM = {"persistentVolumeClaim": {"claimName": "models"}}
EVERYTHING = {
    "image": {"tag": "cuda", "pullSecrets": ["registry"]},
    "model": {"name": "maker/model", "draft": "maker/draft", "volume": CLAIM, "hubTokenSecret": "hub"},
    "flags": {
        "kv-cache-tokens": 2_000_000,
        "no-prefix-cache": True,
        "draft-low-bit": False,
        "model-name": "a: b",
    },
    "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
    "workers": {"gpus": 4, "resources": {"limits": {"memory": "64Gi"}}},
    "apiKeysSecret": "keys",
    "tls": {"secret": "server", "clientCaSecret": "clients", "probeSecret": "probe"},
    "newWeights": {"volume": {"persistentVolumeClaim": {"claimName": "steps"}}, "adminKeysSecret": "admin"},
    "spool": {"enabled": True, "sizeMiB": 2_000_000},
    "adapters": {"sql: v1": "maker/sql", "own": "/models/own"},
    "drain": {"seconds": 600},
    "service": {"headless": True, "annotations": {"a": "1"}},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "autoscaling": {"enabled": True},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "pod": {
        "annotations": {"proxy.istio.io/config": "terminationDrainDuration: 615s"},
        "labels": {"team": "evaluation"},
        "nodeSelector": {"gpu": "true"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    },
}
VARIANTS = {
    "default": {},
    "tls": {"tls": {"secret": "server"}, "model": {"name": "/models/a", "volume": CLAIM}},
    "everything": EVERYTHING,
}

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


@pytest.fixture
def offline(tmp_path):
    return Kubernetes(tmp_path)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    kubernetes = Kubernetes(tmp_path_factory.mktemp("cluster"))
    with kubernetes.api_server():
        kubernetes.kubectl("apply", "-f-", stdin=SERVICE_MONITORS)
        kubernetes.kubectl("wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        kubernetes.kubectl("label", "namespace", "default", *levels)
        kubernetes.kubectl("create", "serviceaccount", "default")
        yield kubernetes


def admit(cluster, *objects):
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    cluster.kubectl("create", *flags, "-f-", stdin=yaml.safe_dump_all(objects))


def pod_of(objects):
    """Pod Security only warns about a Deployment; it is enforced on the pods."""
    template = objects["Deployment"]["spec"]["template"]
    return template | {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": "pod"}}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_api_server_accepts_the_chart_as_restricted(cluster, variant):
    cluster.helm("lint", "--strict", CHART, values=VARIANTS[variant])
    objects = cluster.render(VARIANTS[variant])
    admit(cluster, *objects.values(), pod_of(objects))


def test_the_api_server_refuses_planted_faults(cluster):
    as_root = pod_of(cluster.render({"pod": {"securityContext": {"runAsUser": 0}}}))
    with pytest.raises(AssertionError, match='is forbidden: violates PodSecurity "restricted'):
        admit(cluster, as_root)
    misspelt = cluster.render({"router": {"resources": {"limit": {"cpu": 1}}}})
    with pytest.raises(AssertionError, match="unknown field"):
        admit(cluster, misspelt["Deployment"])


def test_a_release_installs_upgrades_and_selects_its_own_pods(cluster):
    assert "port-forward service/chat-lockstep" in cluster.helm("install", "chat", CHART, values={})
    cluster.helm("upgrade", "chat", CHART, values=EVERYTHING | {"service": {}})
    kinds = "deployment,service,poddisruptionbudget,horizontalpodautoscaler,servicemonitor"
    listed = cluster.kubectl("get", kinds, "-ojson", "--selector=app.kubernetes.io/instance=chat")
    deployment, service, pods, budget, autoscaler, monitor = json.loads(listed)["items"]
    pod_labels = deployment["spec"]["template"]["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod_labels
    assert pods["spec"]["selector"] == service["spec"]["selector"]
    assert budget["spec"]["selector"]["matchLabels"].items() <= pod_labels
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert autoscaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]


def test_only_the_workers_get_gpus_and_only_those_who_need_a_secret_get_it(offline):
    objects = offline.render(EVERYTHING)
    pod = pod_of(objects)["spec"]
    router, workers = pod["containers"]
    assert workers["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/gpu": 4}
    assert {"--device=cuda", "--tensor-parallel=4", "--kv-cache-tokens=2000000"} <= set(workers["args"])
    assert {"--tensor-parallel=4", "--no-prefix-cache", "--model-name=a: b"} <= set(router["args"])
    assert "--draft-low-bit" not in workers["args"]
    mounted = {mount["mountPath"] for mount in workers["volumeMounts"]}
    assert mounted == {"/run/lockstep", "/models", "/weights", "/spool", "/dev/shm"}
    for container in *pod["initContainers"], router, workers:
        names = {variable["name"] for variable in container["env"]}
        assert ("NVIDIA_VISIBLE_DEVICES" in names) == (container is not workers)
        assert ("HF_TOKEN" in names) == (container in pod["initContainers"])
    assert pod["terminationGracePeriodSeconds"] > 605
    assert "replicas" not in objects["Deployment"]["spec"]
    assert [port["appProtocol"] for port in objects["Service"]["spec"]["ports"]] == ["tls", "https"]


def test_a_trainer_finds_the_pods_that_are_not_ready_too(offline):
    objects = offline.render(EVERYTHING)
    pods = objects["Pods"]["spec"]
    assert (pods["clusterIP"], pods["publishNotReadyAddresses"]) == ("None", True)
    assert "publishNotReadyAddresses" not in objects["Service"]["spec"]
    (scraped,) = objects["ServiceMonitor"]["spec"]["endpoints"]
    assert scraped["port"] not in [port["name"] for port in pods["ports"]]
    assert "Pods" not in offline.render({})


def test_the_spool_is_asked_for_and_fills_before_the_kubelet_would_evict_the_pod(offline):
    assert "spool" not in json.dumps(offline.render({}))
    objects = offline.render({"spool": {"enabled": True, "sizeMiB": 2_000_000}})
    pod = pod_of(objects)["spec"]
    router, workers = pod["containers"]
    assert {"name": "spool", "emptyDir": {"sizeLimit": "2000000Mi"}} in pod["volumes"]
    assert {"--spool-dir=/spool", "--max-spool-mib=1980000"} <= set(router["args"])
    assert {"name": "spool", "mountPath": "/spool", "readOnly": True} in workers["volumeMounts"]
    assert "Pods" in objects


def test_only_adapters_of_the_hub_are_downloaded(offline):
    pod = pod_of(offline.render(EVERYTHING))["spec"]
    assert {each["args"][-1] for each in pod["initContainers"]} == {"maker/model", "maker/draft", "maker/sql"}
    for container in pod["containers"]:
        assert {"--lora-modules=sql: v1=maker/sql", "--lora-modules=own=/models/own"} <= set(
            container["args"]
        )


def workers_of(objects):
    return pod_of(objects)["spec"]["containers"][1]


def values_of(container, name):
    return [variable["value"] for variable in container["env"] if variable["name"] == name]


@pytest.mark.parametrize(("workers", "size"), [({}, "1Gi"), ({"sharedMemory": "4Gi"}, "4Gi")])
def test_several_gpus_share_memory_without_a_capability(offline, workers, size):
    objects = offline.render({"workers": workers | {"gpus": 2}})
    container = workers_of(objects)
    (mount,) = (mount for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    (volume,) = (volume for volume in pod_of(objects)["spec"]["volumes"] if volume["name"] == mount["name"])
    assert volume["emptyDir"] == {"medium": "Memory", "sizeLimit": size}
    assert not mount.get("readOnly")
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert values_of(container, "NCCL_CUMEM_HOST_ENABLE") == ["0"]


def test_a_variable_of_the_users_replaces_the_charts(offline):
    """Server-side apply refuses a name that stands twice."""
    env = [{"name": "NCCL_CUMEM_HOST_ENABLE", "value": "1"}]
    container = workers_of(offline.render({"workers": {"gpus": 2}, "env": env}))
    assert values_of(container, "NCCL_CUMEM_HOST_ENABLE") == ["1"]
    assert values_of(container, "HF_HUB_CACHE") == ["/models"]


def test_the_chart_has_the_programs_version(bin_dir):
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert Command(bin_dir)("--version").out == f"lockstep {chart['appVersion']}\n"


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replica": 2}, "replica"),
        ({"workers": {"gpus": 17}}, "gpus"),
        ({"workers": {"gpu": 1}}, "gpu"),
        ({"drain": {"seconds": "2m"}}, "seconds"),
        ({"model": {"name": "/elsewhere"}}, "name"),
        ({"model": {"name": "/models/a"}}, "model.volume: required"),
        ({"flags": {"grpc-listen": "127.0.0.1:1"}}, "grpc-listen"),
        ({"flags": {"tensor-parallel": 2}, "workers": {"gpus": 4}}, "flags.tensor-parallel: "),
        ({"tls": {"secret": "a", "clientCaSecret": "b"}}, "tls.clientCaSecret: needs"),
        ({"newWeights": {"volume": CLAIM}, "apiKeysSecret": "a"}, "adminKeysSecret: required"),
        ({"spool": {"enabled": True}, "apiKeysSecret": "a"}, "adminKeysSecret: required"),
        ({"flags": {"spool-dir": "/tmp"}}, "spool-dir"),
        ({"adapters": {"own": "/models/own"}}, "model.volume: required .* adapters.own"),
        ({"autoscaling": {"minReplicas": 5}}, "autoscaling.minReplicas: "),
    ],
)
def test_wrong_values_are_refused_by_name(offline, values, named):
    with pytest.raises(AssertionError, match=rf"(?s)Error: .*{named}"):
        offline.render(values)
