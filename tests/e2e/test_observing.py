"""Metrics and the log say what the server did, and the files under deploy/ read them rightly."""

import contextlib
import datetime
import json
import re
import shutil
import subprocess

import grpc
import psutil
import pytest

from support import ROOT
from support.client import generate_request
from support.examples import endless_request
from support.files import read_json
from support.http_api import connect, exchange, post
from support.observing import log_records, metrics, metrics_text, request_records
from support.reply import gather
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

ALERTS, DASHBOARD = ROOT / "deploy/prometheus-alerts.yaml", ROOT / "deploy/grafana-dashboard.json"
PROMTOOL = shutil.which("promtool") or shutil.which(ROOT / "build/tools/bin/promtool")
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
TRACEPARENT = f"00-{TRACE_ID}-b7ad6b7169203331-01"
USAGE = [
    "prompt_tokens",
    "cached_prompt_tokens",
    "completion_tokens",
    "drafted_tokens",
    "accepted_draft_tokens",
]


@pytest.fixture
def server(serve, tiny):
    return serve(tiny(), draft=tiny(TinyModel().draft()), draft_tokens=4, log_format="json")


@contextlib.contextmanager
def metric_gains(server):
    """Gives a dict, which afterwards holds what each metric gained."""
    before, gains = metrics(server.http_url), {}
    yield gains
    gains.update({name: value - before[name] for name, value in metrics(server.http_url).items()})


def outcomes(samples):
    return {name.split('"')[1]: value for name, value in samples.items() if "outcome=" in name and value}


def unread_request():
    """Its rows are far more than the buffers on the way hold, so it stays open until it is read."""
    return endless_request(prompt_ids(5), 200, n=128, logprobs={"top": 200})


def complete_with_headers(server, headers):
    with contextlib.closing(connect(server)) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "x", "max_tokens": 1}), headers)
        response = connection.getresponse()
        assert response.status == 200
        return response.getheader("x-request-id")


def test_log_line_has_the_usage_and_the_callers_ids(server):
    request = endless_request(prompt_ids(40, "log"), 60)
    server.run(request)
    call = server.stub.Generate(request, metadata=[("x-request-id", "mine"), ("traceparent", TRACEPARENT)])
    usage = gather(call).usage
    assert usage.drafted_tokens > usage.accepted_draft_tokens > 0 < usage.cached_prompt_tokens
    assert dict(call.trailing_metadata())["x-request-id"] == "mine"

    (record,) = (record for record in request_records(server) if record["request_id"] == "mine")
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(record.pop("time"))
    assert 0 <= age.total_seconds() < 600
    assert 0 < record.pop("first_token_ms") <= record.pop("total_ms")
    assert record == {name: getattr(usage, name) for name in USAGE} | {
        "level": "info",
        "program": "lockstep-router",
        "message": "request",
        "outcome": "ok",
        "api": "grpc",
        "kind": "generate",
        "request_id": "mine",
        "trace_id": TRACE_ID,
    }


def test_request_id_stays_text_in_both_formats(server, plain):
    odd = 'a"b\\c=%s'
    for each in (server, plain):
        assert complete_with_headers(each, {"X-Request-ID": odd, "traceparent": TRACEPARENT}) == odd
    assert request_records(server)[-1]["request_id"] == odd
    assert f"request outcome=ok api=http request_id={json.dumps(odd)} trace_id={TRACE_ID} " in plain.log


@pytest.mark.parametrize(
    ("request_id", "traceparent"),
    [
        ("", ""),
        ("x" * 129, TRACEPARENT[:-1]),
        ("two words", TRACEPARENT.upper()),
        ("caf\xe9\x1b[0m", TRACEPARENT.replace(TRACE_ID, "0" * 32)),
    ],
)
def test_bad_ids_are_ignored(server, request_id, traceparent):
    made = complete_with_headers(server, {"x-request-id": request_id, "traceparent": traceparent})
    assert re.fullmatch("[0-9a-f]{16}", made)
    assert request_records(server)[-1]["request_id"] == made
    assert "trace_id" not in request_records(server)[-1]


def test_counters_are_the_sums_of_usage(server):
    prompt = prompt_ids(40, "sums")
    with metric_gains(server) as gains:
        usages = [server.run(endless_request(prompt, 30, n=n)).usage for n in (1, 3)]
        usages.append(server.score(prompt, [5, 6, 7]).usage)
        usages.append(server.generate(prompt, 0).usage)
    sums = {name: sum(getattr(usage, name) for usage in usages) for name in USAGE}
    assert all(sums.values())
    assert sums.pop("completion_tokens") == 123
    assert (gains["generated_tokens_total"], gains["scored_tokens_total"]) == (120, 3)
    assert {name: gains[f"{name}_total"] for name in sums} == sums
    assert outcomes(gains) == {"ok": 4}
    assert (gains["request_duration_seconds_count"], gains["time_to_first_token_seconds_count"]) == (4, 2)


def test_histograms_time_every_step(plain):
    with metric_gains(plain) as gains:
        plain.run(endless_request(prompt_ids(5), 20))
    assert (gains["steps_total"], gains["time_between_tokens_seconds_count"]) == (20, 19)
    assert gains['time_between_tokens_seconds_bucket{le="600"}'] == 19
    parts = gains["time_to_first_token_seconds_sum"] + gains["time_between_tokens_seconds_sum"]
    assert 0 < parts <= gains["request_duration_seconds_sum"] + 1e-5  # Sums are cut to microseconds.


def test_refusals_are_counted_and_no_text_is_logged(server):
    secret = "swordfish"
    with metric_gains(server) as gains:
        post(server, "/v1/completions", prompt=[secret, secret], max_tokens=2, stop=secret)
        assert secret in str(exchange(server, "/v1/completions", {"prompt": "x", secret: 1}))
        with pytest.raises(grpc.RpcError, match=secret):
            server.run(generate_request("x", model=secret))
        server.tokenize(secret)
    assert outcomes(gains) == {"ok": 2, "invalid": 2}
    last = [(record["api"], record["outcome"]) for record in request_records(server)[-4:]]
    assert last == [("http", "ok"), ("http", "ok"), ("http", "invalid"), ("grpc", "invalid")]
    assert secret not in server.log


def test_gauges_follow_the_queue_and_the_cache(start_server, tiny):
    server = start_server(tiny(TinyModel(context=2048)), max_sequences=1, kv_cache_tokens=4096, draft="none")

    def shows(**wanted):
        return lambda: wanted.items() <= metrics(server.http_url).items()

    calls = [server.start(endless_request(prompt_ids(40), None, n=128)) for _ in range(3)]
    wait_until(shows(open_requests=3, running_sequences=1, waiting_requests=2), "a queue")
    wait_until(lambda: metrics(server.http_url)["generated_tokens_total"], "a prompt to be computed")
    assert metrics(server.http_url)["kv_used_blocks"] >= 3
    for call in calls:
        call.cancel()
    wait_until(shows(open_requests=0, running_sequences=0, waiting_requests=0, kv_used_blocks=0), "the end")
    samples = metrics(server.http_url)
    assert samples["kv_blocks"] == 4096 / 16 >= samples["kv_cached_blocks"] >= 2
    assert outcomes(samples) == {"cancelled": 3}


def test_restart_and_drain_show_and_every_program_writes_json(start_server, tiny):
    server = start_server(tiny(), device="auto", log_format="json")
    assert (metrics(server.http_url)["ready"], metrics(server.http_url)["worker_restarts_total"]) == (1, 0)
    server.workers[0].kill()
    wait_until(
        lambda: "the workers are back" in server.log and metrics(server.http_url)["ready"], "a restart"
    )
    assert metrics(server.http_url)["worker_restarts_total"] == 1

    call = server.start(unread_request())
    next(call)
    server.process.terminate()
    wait_until(lambda: not metrics(server.http_url)["ready"], "the drain")
    assert exchange(server, "/v1/completions", {"prompt": "x"})[0] == 503
    assert outcomes(metrics(server.http_url)) == {"unavailable": 1}
    programs = {record["program"].split()[0] for record in log_records(server)}
    assert programs == {"lockstep", "lockstep-router", "lockstep-worker"}


def test_metrics_are_served_before_any_worker_has_come(bin_dir, tiny, tmp_path_factory):
    host = "127.0.0.2"  # Tells the HTTP port from gRPC's, since there is no banner yet.
    flags = ["--model", tiny(), "--link-dir", tmp_path_factory.mktemp("link"), "--grpc-listen", "127.0.0.1:0"]
    router = psutil.Popen([bin_dir / "lockstep-router", *flags, "--http-listen", f"{host}:0"])

    def ports():
        return [each.laddr.port for each in router.net_connections() if each.laddr.ip == host]

    try:
        wait_until(ports, "the HTTP port")
        assert not any(metrics(f"http://{host}:{ports()[0]}").values())
    finally:
        router.terminate()
    assert router.wait(60) == 0


@pytest.mark.parametrize("path", [ALERTS, DASHBOARD], ids=lambda path: path.name)
def test_deploy_files_name_only_metrics_that_exist(server, path):
    named = set(re.findall(r"lockstep_(\w+)", path.read_text()))
    assert named
    # Some have samples only with a flag, or once a caller has come.
    declared = set(re.findall(r"# TYPE lockstep_(\w+)", metrics_text(server.http_url)))
    assert named <= declared | {name.partition("{")[0] for name in metrics(server.http_url)}


def test_manual_lists_exactly_the_metrics(server):
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("monitoring", "callers", "gateways"))
    listed = re.findall(r"`((?:lockstep_|vllm:)\w+)[`{]", manual)
    assert set(listed) == set(re.findall(r"# TYPE (\S+)", metrics_text(server.http_url)))


@pytest.mark.skipif(not PROMTOOL, reason="needs promtool, which scripts/setup --full installs")
def test_promtool_accepts_the_metrics_the_alerts_and_the_dashboards_queries(server, tmp_path):
    server.run(endless_request(prompt_ids(5), 20))
    # Its only objection to the names that gateways demand is their colon.
    text = metrics_text(server.http_url).replace("vllm:", "vllm_")
    subprocess.run([PROMTOOL, "check", "metrics"], input=text, text=True, check=True)
    queries = [target["expr"] for panel in read_json(DASHBOARD)["panels"] for target in panel["targets"]]
    rules = [
        {"record": f"query:{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(queries)
    ]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run([PROMTOOL, "check", "rules", ALERTS, tmp_path / "rules.yaml"], check=True)
