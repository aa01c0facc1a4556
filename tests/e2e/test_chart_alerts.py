"""When the alert rules fire and what the autoscaler's queries give, by Prometheus's own engine."""

import json

import pytest

from support import ROOT
from support.kubernetes import Kubernetes
from support.tools import output_of, tool

pytestmark = pytest.mark.full

FIRING = 'count by (alertname, instance) (ALERTS{alertstate="firing"})'
UP, READY = "1x9", "1x9 stale"  # A sample a minute. Prometheus ends a target's series when a scrape fails.


def replica(instance, job="chat-lockstep", **series):
    return {f'{name}{{job="{job}",instance="{instance}"}}': values for name, values in series.items()}


WELL = replica("well", up="1x3000", lockstep_ready="1x3000")
DOWN, LATE = (
    'alertname="LockstepReplicaDown",instance="a"',
    'alertname="LockstepReplicaDoesNotStart",instance="a"',
)
NONE_READY = 'alertname="LockstepNoReplicaReady"'

# The series, and at some minutes all the alerts that fire.
STORIES = {
    "a replica dies": (
        WELL | replica("a", up=f"{UP} 0x3000", lockstep_ready=READY),
        {11: [], 12: [DOWN], 3000: [DOWN]},
    ),
    "a replica dies in a job that other programs share": (
        replica("a", "pods", up=f"{UP} 0x60", lockstep_ready=READY)
        | replica("well", "pods", up="1x60", lockstep_ready="1x60")
        | replica("database", "pods", up="0x60"),
        {60: [DOWN]},
    ),
    "a replica restarts": (
        WELL | replica("a", up=f"{UP} 0 1x20", lockstep_ready=f"{READY} 0 1x19"),
        {10: [], 11: [], 13: []},
    ),
    "a rollout replaces a replica": (
        replica("old", up=f"{UP} 0 stale", lockstep_ready=READY)
        | replica("a", up="0x5 1x60", lockstep_ready="_x6 0 0 1x58"),
        {5: [], 9: [], 13: [], 60: []},
    ),
    "a changed key file is bad": (
        replica("a", lockstep_stale_file="0 1x9 0"),
        {5: [], 6: ['alertname="LockstepStaleFile",instance="a"'], 11: []},
    ),
    "a download never ends": (WELL | replica("a", up="0x60"), {29: [], 30: [LATE]}),
    "the last pod is gone": (
        replica("a", up=READY, lockstep_ready=READY) | replica("b", "other-lockstep", lockstep_ready="1x90"),
        {11: [], 12: [NONE_READY], 71: []},
    ),
}


def check(folder, series, expectations):
    """Each expectation has a query, a minute, and the query's values then by their labels."""
    checks = [
        {
            "expr": query,
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f"{{{labels}}}", "value": value} for labels, value in samples.items()],
        }
        for query, minute, samples in expectations
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    rules = [str(ROOT / "deploy/prometheus-alerts.yaml")]
    (folder / "test.yaml").write_text(json.dumps({"rule_files": rules, "tests": [test]}))
    assert "SUCCESS" in output_of(tool("promtool"), "test", "rules", folder / "test.yaml")


@pytest.mark.parametrize("story", STORIES)
def test_alerts_fire_for_what_is_down_and_for_nothing_else(tmp_path, story):
    series, firing = STORIES[story]
    check(tmp_path, series, [(FIRING, minute, dict.fromkeys(firing[minute], 1)) for minute in firing])


def test_kedas_queries_sum_the_replicas_of_their_own_release(tmp_path):
    keda = {"enabled": True, "keda": {"prometheusUrl": "http://prometheus.example"}}
    objects = Kubernetes(tmp_path).render({"autoscaling": keda, "serviceMonitor": {"enabled": True}}, "chat")
    own = objects["Service"]["metadata"]["name"]
    pods = [("default", own, 1), ("default", own, 2), ("default", "other", 4), ("other", own, 8)]
    series = {
        f'lockstep_{name}_requests{{namespace="{space}",service="{service}",pod="{load}"}}': str(load * scale)
        for space, service, load in pods
        for name, scale in [("waiting", 1), ("open", 100)]
    }
    waiting, open_ = (each["metadata"]["query"] for each in objects["ScaledObject"]["spec"]["triggers"])
    check(tmp_path, series, [(waiting, 0, {"": 3}), (open_, 0, {"": 300})])
