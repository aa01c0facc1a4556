"""What the Helm chart renders and refuses, and what a real API server makes of it."""

import json
import re
import shutil

import pytest
import yaml

from support import ROOT
from support.command import Command
from support.kubernetes import CHART, Kubernetes, by_kind, pod_from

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

GROUP = {"leaderWorkerSet": {"enabled": True, "linkKeySecret": "link"}}
POOL = {"enabled": True, "endpointPicker": {"service": "picker"}}
KEDA = {"enabled": True, "keda": {"prometheusUrl": "http://prometheus.example:9090"}}
FLEET = EVERYTHING | {
    "leaderWorkerSet": GROUP["leaderWorkerSet"] | {"hosts": 4, "annotations": {"a": "1"}},
    "spool": {},
    "flags": {"model-name": "chat"},
    "model": EVERYTHING["model"] | {"downloadUser": 1337},
    "router": {"memoryMiB": 2048},
    "workers": {"gpus": 4, "memoryMiB": 2_000_000},
    "callers": {"named": {"chat": {"weight": 4}}, "header": "x-team"},
    "kvEvents": {"enabled": True},
    "inferencePool": POOL | {"route": {"parentRefs": [{"name": "gateway"}], "hostnames": ["chat.example"]}},
    "autoscaling": KEDA,
}
FLEET_KINDS = "LeaderWorkerSet", "InferencePool", "HTTPRoute", "ScaledObject", "ServiceMonitor"

# The values.yaml of a chart that has been in use, and what that chart rendered for some users' values.
EARLIER = json.loads((ROOT / "tests/golden/earlier_chart.json").read_text())


@pytest.fixture
def offline(tmp_path):
    return Kubernetes(tmp_path)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    kubernetes = Kubernetes(tmp_path_factory.mktemp("cluster"))
    with kubernetes.api_server():
        yield kubernetes


def pod_of(objects):
    return pod_from(objects["Deployment"]["spec"]["template"])


def pods_of_group(objects):
    group = objects["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    return pod_from(group["leaderTemplate"]), pod_from(group["workerTemplate"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_api_server_accepts_the_chart_as_restricted(cluster, variant):
    cluster.helm("lint", "--strict", CHART, values=VARIANTS[variant])
    objects = cluster.render(VARIANTS[variant])
    cluster.admit(*objects.values(), pod_of(objects))


def test_the_api_server_refuses_planted_faults(cluster):
    as_root = pod_of(cluster.render({"pod": {"securityContext": {"runAsUser": 0}}}))
    with pytest.raises(AssertionError, match='is forbidden: violates PodSecurity "restricted'):
        cluster.admit(as_root)
    misspelt = cluster.render({"router": {"resources": {"limit": {"cpu": 1}}}})
    with pytest.raises(AssertionError, match="unknown field"):
        cluster.admit(misspelt["Deployment"])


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


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
@pytest.mark.parametrize("case", EARLIER["cases"])
def test_an_upgrade_that_reuses_values_changes_nothing(cluster, tmp_path, release, case):
    """Helm then takes the defaults of the installed chart, which lack every later value."""
    values, rendered = EARLIER["cases"][case]["values"], EARLIER["cases"][case]["rendered"]
    later = ["spool", "adapters"] if release == "0.1.0" else []
    defaults = {name: value for name, value in EARLIER["defaults"].items() if name not in later}
    (tmp_path / "Chart.yaml").write_text(f"{{apiVersion: v2, name: lockstep, version: {release}}}")
    (tmp_path / "values.yaml").write_text(json.dumps(defaults))
    cluster.helm("install", "lockstep", tmp_path, values=values)
    try:
        flags = ["--reuse-values", "--dry-run=server", "--output=json"]
        upgraded = json.loads(cluster.helm("upgrade", "lockstep", CHART, *flags, values={}))
    finally:
        cluster.kubectl("delete", "secret", "--selector=owner=helm,name=lockstep")
    assert without_version(by_kind(upgraded["manifest"])) == rendered
    assert without_version(cluster.render(values)) == rendered


def without_version(objects):
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    return json.loads(json.dumps(objects).replace(version, "VERSION"))


def test_every_new_feature_can_be_set_on_values_that_are_reused(offline, tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    (chart / "values.yaml").write_text(json.dumps(EARLIER["defaults"]))
    for values in FLEET, GROUP, {"kvEvents": {"enabled": True, "replayPort": 0}}:
        assert by_kind(offline.helm("template", "lockstep", chart, values=values)) == offline.render(values)


def test_the_api_server_accepts_the_pods_of_a_group_as_restricted(cluster):
    cluster.helm("lint", "--strict", CHART, values=FLEET)
    objects = cluster.render(FLEET)
    own = [each for kind, each in objects.items() if kind not in FLEET_KINDS]
    cluster.admit(*own, *pods_of_group(objects))


@pytest.mark.parametrize("kind", FLEET_KINDS)
def test_other_projects_definitions_accept_the_chart_and_refuse_a_planted_fault(cluster, kind):
    cluster.need(kind)
    rendered = cluster.render(FLEET)[kind]
    cluster.admit(rendered)
    with pytest.raises(AssertionError, match=r'unknown field "spec\.planted"'):
        cluster.admit(rendered | {"spec": rendered["spec"] | {"planted": 1}})


def test_the_prometheus_operators_definition_accepts_the_alerts(cluster):
    cluster.need("PrometheusRule")
    rule = {"apiVersion": "monitoring.coreos.com/v1", "kind": "PrometheusRule", "metadata": {"name": "a"}}
    cluster.admit(rule | {"spec": yaml.safe_load((ROOT / "deploy/prometheus-alerts.yaml").read_text())})


def test_the_manuals_values_render(offline):
    examples = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text())
    own = [yaml.safe_load(each) for each in examples if "modelServers" not in each]
    assert own
    for values in own:
        assert offline.render(values) != offline.render({})


def test_a_release_becomes_a_fleet_whose_groups_can_be_scaled(cluster):
    cluster.need(*FLEET_KINDS)
    cluster.helm("install", "fleet", CHART, values={})
    values = FLEET | {"service": {}}
    cluster.helm("upgrade", "fleet", CHART, values=values)
    assert not cluster.kubectl("get", "deployment", "-oname", "--selector=app.kubernetes.io/instance=fleet")
    target = json.loads(cluster.kubectl("get", "scaledobject/fleet-lockstep", "-ojson"))["spec"][
        "scaleTargetRef"
    ]
    name = f"{target['kind']}/{target['name']}"
    cluster.kubectl("scale", name, "--replicas=3")
    cluster.helm("upgrade", "fleet", CHART, values=values | {"logFormat": "text"})
    assert cluster.kubectl("get", name, "-ojsonpath={.spec.replicas}") == "3"


def test_requests_go_only_to_a_groups_leader_and_its_budget_covers_all_hosts(offline):
    objects = offline.render(FLEET)
    leader, other = (pod["metadata"]["labels"] for pod in pods_of_group(objects))
    selectors = [objects[kind]["spec"]["selector"] for kind in ("Service", "Pods", "InferencePool")]
    for selector in selectors:
        wanted = selector.get("matchLabels", selector).items()
        assert (wanted <= leader.items(), wanted <= other.items()) == (True, False)
    budget = objects["PodDisruptionBudget"]["spec"]["selector"]
    (expression,) = budget["matchExpressions"]
    for labels in leader, other:
        assert budget["matchLabels"].items() <= labels.items()
        assert labels[expression["key"]] in expression["values"]
    (backend,) = objects["HTTPRoute"]["spec"]["rules"][0]["backendRefs"]
    assert backend["name"] == objects["InferencePool"]["metadata"]["name"]


def test_a_groups_other_hosts_get_gpus_and_the_links_key_but_no_other_secret(offline):
    leader, other = (pod["spec"] for pod in pods_of_group(offline.render(FLEET)))
    (workers,) = other["containers"]
    assert workers == leader["containers"][1] | {"lifecycle": leader["containers"][0]["lifecycle"]}
    assert {"--hosts=4", "--tensor-parallel=16"} <= set(workers["args"])
    assert workers["resources"]["limits"] == {"memory": "2000000Mi", "nvidia.com/gpu": 4}
    assert [each["secret"]["secretName"] for each in other["volumes"] if "secret" in each] == ["link"]


def test_a_groups_other_hosts_drain_for_as_long_as_its_router(offline):
    leader, other = pods_of_group(offline.render(GROUP | {"drain": {"seconds": 600}}))
    for pod in leader, other:
        assert "--drain-seconds=600" in pod["spec"]["containers"][0]["args"]
        assert pod["spec"]["terminationGracePeriodSeconds"] == 615


def test_groups_have_names_of_their_own_that_leave_room_for_their_pods(offline):
    names = set()
    for release in "chat", "x" * 52 + "a", "x" * 52 + "b":
        objects = offline.render(GROUP | {"autoscaling": {"enabled": True}}, release)
        name = objects["LeaderWorkerSet"]["metadata"]["name"]
        assert name != objects["Service"]["metadata"]["name"]
        assert name == objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"]
        assert len(f"{name}-9999-0123456789") <= 63  # A StatefulSet's controller-revision-hash.
        names.add(name)
    assert len(names) == 3


@pytest.mark.parametrize(
    ("mib", "flags", "budgets"),
    [(8192, {}, (4096, 512)), (512, {}, (256, 80)), (8192, {"max-open-mib": 99}, (99, 512))],
)
def test_the_routers_budgets_follow_its_memory_limit(offline, mib, flags, budgets):
    pod = pod_of(offline.render({"router": {"memoryMiB": mib}, "flags": flags}))
    router, workers = pod["spec"]["containers"]
    memory = {"memory": f"{mib}Mi"}
    assert router["resources"] == {"limits": memory, "requests": memory | {"cpu": "500m"}}
    assert "limits" not in workers["resources"]
    given = [each for each in router["args"] if each.startswith("--max-")]
    assert given == [f"--max-open-mib={budgets[0]}", f"--max-arriving-mib={budgets[1]}"]


def test_null_removes_the_default_requests(offline):
    pod = pod_of(offline.render({"router": {"resources": None}, "workers": {"resources": None}}))
    assert [each["resources"] for each in pod["spec"]["containers"]] == [{}, {}]


def test_only_the_downloads_run_as_the_sidecars_user(offline):
    for pod in pods_of_group(offline.render(FLEET)):
        assert {each["securityContext"]["runAsUser"] for each in pod["spec"]["initContainers"]} == {1337}
        assert not any("runAsUser" in each["securityContext"] for each in pod["spec"]["containers"])


def test_a_change_of_callers_restarts_no_pod(offline):
    callers = {
        "default": {"tokens_per_minute": 20_000_000},
        "named": {'a "b": é': {"tokens_per_minute": None}},
    }
    before, after = (
        offline.render({"callers": each}) for each in (FLEET["callers"] | {"header": ""}, callers)
    )
    assert before["Deployment"] == after["Deployment"]
    written = json.loads(after["ConfigMap"]["data"]["callers.json"], parse_float=str)
    assert written == {"default": callers["default"], "callers": callers["named"]}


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
        ({"flags": {"drain-delay-seconds": 30}}, "drain-delay-seconds"),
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
        ({"autoscaling": KEDA}, "autoscaling.keda.labels: required"),
        ({"listen": {"grpcPort": 8000}}, "listen.httpPort: is the same as listen.grpcPort"),
        ({"kvEvents": {"enabled": True, "port": 8000}}, "kvEvents.port: is the same as listen.httpPort"),
        ({"kvEvents": {"enabled": True}, "flags": {"no-prefix-cache": True}}, "kvEvents.enabled: "),
        ({"leaderWorkerSet": {"enabled": True}}, "linkKeySecret: required"),
        (GROUP | {"workers": {"gpus": 9}}, "leaderWorkerSet.hosts: .* 16 ranks"),
        (GROUP | {"flags": {"tensor-parallel": 3}}, "flags.tensor-parallel: must be a multiple"),
        (GROUP | {"flags": {"host-index": 1}}, "flags.host-index: leaderWorkerSet sets it"),
        (GROUP | {"spool": {"enabled": True}}, "spool.enabled: "),
        ({"inferencePool": {"enabled": True}}, "endpointPicker.service: required"),
        ({"callers": {"default": {"weigth": 2}}}, "weigth"),
        ({"callers": {"default": {"weight": 2}, "configMap": "a"}}, "callers.configMap: "),
        ({"router": {"memoryMiB": 8}}, "memoryMiB"),
        ({"workers": EVERYTHING["workers"] | {"memoryMiB": 4096}}, "workers.memoryMiB: "),
    ],
)
def test_wrong_values_are_refused_by_name(offline, values, named):
    with pytest.raises(AssertionError, match=rf"(?s)Error: .*{named}"):
        offline.render(values)
