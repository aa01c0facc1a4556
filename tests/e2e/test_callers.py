"""A caller has a name, limits of its own, and its usage in the metrics and the log."""

import contextlib
import http.client
import json
import re
import ssl

import grpc
import openai
import pytest

from support.api import pb, rpc
from support.callers import HEADER, Caller, named, used, wait_for_open, with_key
from support.certificates import make_identity
from support.client import score_request
from support.examples import endless_request
from support.faults import steps_held
from support.http_api import connect
from support.observing import metrics, metrics_text, request_records
from support.reply import gather
from support.tiny_tokenizer import prompt_ids

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Says openai of /v1/completions.

REQUEST = endless_request(prompt_ids(5), 4)
KEYS = 'old-key\nfirst-key caller=team\n  second-key\tcaller=team \ncaller=odd#"key\nold-key\n'
CALLERS = {
    "default": {"open_requests": 3},
    "callers": {
        "single": {"open_requests": 1},
        "unbounded": {"open_requests": None, "weight": 5},
        "seldom": {"requests_per_minute": 2},
        "seldom-grpc": {"requests_per_minute": 1},
        "terse": {"tokens_per_minute": 30},
        "Zoë": {"requests_per_minute": 1},
    },
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callers")
    (folder / "keys").write_text(KEYS)
    text = json.dumps(CALLERS, indent=2, ensure_ascii=False)
    (folder / "callers.json").write_text(text, "utf-8-sig", newline="\r\n")
    return folder


@pytest.fixture
def keyed(serve, tiny, files):
    return serve(tiny(), api_key_file=files / "keys", caller_header=HEADER, log_format="json")


@pytest.fixture
def server(serve, tiny, files):
    return serve(tiny(), callers_file=files / "callers.json", caller_header="X-Caller", log_format="json")


def last_callers(server, count):
    return [record.get("caller") for record in request_records(server)[-count:]]


def logged_name(caller):
    """The same on both ports."""
    caller.run(REQUEST)
    assert caller.status() == 200
    over_grpc, over_http = last_callers(caller.server, 2)
    assert over_grpc == over_http
    return over_http


def cached_tokens(caller, prompt):
    return caller.run(endless_request(prompt, 1)).usage.cached_prompt_tokens


# ---- Names


def test_a_key_names_its_caller_or_else_its_line_does(keyed):
    keys = ["first-key", "second-key", 'caller=odd#"key', "old-key"]
    assert [logged_name(with_key(keyed, key)) for key in keys] == ["team", "team", "key-line-4", "key-line-5"]
    assert with_key(keyed, "first-key caller=team").status() == with_key(keyed, "team").status() == 401
    assert not re.search("-key|odd", keyed.log + metrics_text(keyed.http_url).replace("--api-key", ""))


def test_the_header_comes_before_the_key_but_is_none(keyed):
    assert logged_name(Caller(keyed, {"authorization": "Bearer first-key", HEADER: "guest"})) == "guest"
    assert named(keyed, "team").status() == 401


def test_the_header_means_nothing_without_its_flag(serve, tiny):
    assert logged_name(named(serve(tiny(), log_format="json"), "guest")) is None


def test_only_one_caller_shares_a_cached_prefix(keyed):
    prompt = prompt_ids(40, "a team's")
    guest = Caller(keyed, {"authorization": "Bearer first-key", HEADER: "guest"})
    callers = [with_key(keyed, "first-key"), guest, with_key(keyed, "old-key"), with_key(keyed, "second-key")]
    assert [cached_tokens(caller, prompt) for caller in callers] == [0, 0, 0, 32]


def test_the_last_of_two_headers_counts(server):
    gather(server.stub.Generate(REQUEST, metadata=[(HEADER, "claimed"), (HEADER, "vouched")]))
    with contextlib.closing(connect(server)) as connection:
        body = b'{"prompt": "x", "max_tokens": 1}'
        connection.putrequest("POST", "/v1/completions")
        for name, value in [(HEADER, "claimed"), (HEADER.upper(), "vouched"), ("Content-Length", len(body))]:
            connection.putheader(name, value)
        connection.endheaders(body)
        assert connection.getresponse().status == 200
    assert last_callers(server, 2) == ["vouched"] * 2


def test_long_names_stay_apart_and_odd_ones_stay_text(start_server, tiny):
    server = start_server(tiny(), caller_header=HEADER, log_format="json")
    first, second = (logged_name(named(server, "x" * 3000 + end)) for end in "ab")
    assert first != second
    assert len(first) == len(second) == 255
    assert named(server, 'a"b\\c\x01\xff').status() == 200
    assert last_callers(server, 1) == ['a"b\\c\\x01\\xff']
    assert 'requests_total{caller="a\\"b\\\\c\\\\x01\\\\xff"} 1\n' in metrics_text(server.http_url)


def test_envoys_header_gives_the_nearest_clients_uri(serve, tiny):
    server = serve(tiny(), caller_header="x-forwarded-client-cert", log_format="json")
    uri = "spiffe://cluster.local/ns/search/sa/default"
    nearest = f'By=spiffe://cluster.local/ns/llm/sa/lockstep;Hash=00ff;Subject="";URI={uri}'
    for value, name in {
        nearest: uri,
        f"By=a;Hash=11;URI=spiffe://earlier,{nearest};DNS=search": uri,
        f'URI=spiffe://earlier;Subject=",{nearest}': uri,
        f'Hash=22;Subject="CN=x,O=\\"y\\";URI=z";uri="{uri}"': uri,
        'URI=spiffe://earlier,Hash=33;Subject="CN=x"': 'Hash=33;Subject="CN=x"',
    }.items():
        assert logged_name(Caller(server, {"x-forwarded-client-cert": value})) == name


def test_a_certificate_names_its_caller(start_server, tiny, tmp_path):
    root = make_identity(tmp_path, "root", signs=True)
    own = make_identity(tmp_path, "server", root)
    tls = {"tls_cert": own.certificate, "tls_key": own.key, "tls_client_ca": root.certificate}
    server = start_server(tiny(), log_format="json", **tls)
    long_uri = "spiffe://example.org/" + "x" * 230
    prompt = prompt_ids(40)
    for name, fields in {
        "client": {},
        long_uri: {"other_names": f"DNS:client.example,URI:{long_uri}"},
        "client.example": {"subject": "/O=Example", "other_names": "DNS:client.example"},
        "Zoë": {"subject": "/CN=Users/CN=Zoë", "other_names": "DNS:client.example"},
        "[0-9a-f]{64}": {"subject": "/O=Example"},
    }.items():
        client = make_identity(tmp_path, "client", root, **fields)
        pems = (path.read_bytes() for path in (root.certificate, client.key, client.certificate))
        credentials = grpc.ssl_channel_credentials(*pems)
        with grpc.secure_channel(
            server.grpc_address, credentials, [("grpc.enable_http_proxy", 0)]
        ) as channel:
            call = rpc.InferenceServiceStub(channel).Generate
            made_up = [("lockstep-ticket", "0" * 10 + b"admin".hex())]
            assert gather(call(endless_request(prompt, 1), metadata=made_up)).usage.cached_prompt_tokens == 0
        context = ssl.create_default_context(cafile=root.certificate)
        context.load_cert_chain(client.certificate, client.key)
        connection = http.client.HTTPSConnection(server.http_url.removeprefix("https://"), context=context)
        with contextlib.closing(connection):
            connection.request("POST", "/v1/completions", json.dumps({"prompt": prompt, "max_tokens": 1}))
            assert (
                json.load(connection.getresponse())["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
            )
        assert all(re.fullmatch(name, logged) for logged in last_callers(server, 2))


# ---- Limits


def refusal_of(caller, request=REQUEST):
    with pytest.raises(grpc.RpcError) as refusal:
        caller.run(request)
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    return refusal.value.details(), dict(refusal.value.trailing_metadata())


def test_open_requests_are_limited_on_every_route(server):
    caller, message = named(server, "single"), "this caller is at its limit of 1 open requests"
    with steps_held(server):
        stream = caller.start(REQUEST)
        wait_for_open(server, "single", 1)
        assert refusal_of(caller)[0] == refusal_of(caller, score_request("x", "y"))[0] == message
        for path, body in {
            "/v1/completions": {"prompt": "x", "stream": True},
            "/v1/chat/completions": {"messages": [{"role": "user", "content": "x"}]},
            "/v1/responses": {"input": "x"},
            "/inference/v1/generate": {"token_ids": [5], "sampling_params": {}},
        }.items():
            response, reply = caller.post(path, **body)
            assert (response.status, response.getheader("Retry-After")) == (429, "1")
            assert response.getheader("X-Should-Retry") is None
            assert (reply["error"]["code"], reply["error"]["message"]) == ("rate_limit_exceeded", message)
        assert caller.post("/tokenize", prompt="x")[0].status == 200
        assert [record["outcome"] for record in request_records(server)[-6:]] == ["limited"] * 6
        assert used(server, "refused_requests_total", "single") == 6
    expected = gather(stream)
    for _ in range(20):  # Each has its place as soon as the last has ended.
        assert caller.run(REQUEST) == expected
        assert caller.status() == 200


def test_a_batch_passes_a_limit_whole_or_not_at_all(server):
    caller = named(server, "unlisted")
    response, reply = caller.post(prompt=["x"] * 4)
    assert response.status == 400
    assert reply["error"]["message"].endswith("4 prompts, but this caller's limit on open requests is 3")
    with steps_held(server):
        stream = caller.start(REQUEST)
        wait_for_open(server, "unlisted", 1)
        assert caller.status(prompt=["x"] * 3) == 429
    gather(stream)
    assert used(server, "requests_total", "unlisted") == 3
    assert caller.status(prompt=["x"] * 3) == named(server, "unbounded").status(prompt=["x"] * 4) == 200
    assert Caller(server, {}).status(prompt=["x"] * 4) == 400


def test_requests_a_minute_are_limited(server):
    headers = {HEADER: "seldom"}
    client = openai.OpenAI(
        base_url=f"{server.http_url}/v1", api_key="-", default_headers=headers, max_retries=0
    )
    client.completions.create(model="", prompt=["x"] * 3, max_tokens=1)  # One more than it has.
    with pytest.raises(openai.RateLimitError, match="limit of 2 requests a minute") as refusal:
        client.completions.create(model="", prompt="x", max_tokens=1)
    assert 30 < int(refusal.value.response.headers["Retry-After"]) <= 60

    caller = named(server, "seldom-grpc")
    caller.run(REQUEST)
    _, trailers = refusal_of(caller)
    assert 30 < int(trailers["retry-after"]) == int(trailers["grpc-retry-pushback-ms"]) / 1000 <= 60
    accented = named(server, "Zoë".encode().decode("latin-1"))
    assert [accented.status(), accented.status(), named(server, "unbounded").status()] == [200, 429, 200]


def test_tokens_of_prompts_and_outputs_are_limited_but_no_stream_is_cut(server):
    caller = named(server, "terse")
    assert len(caller.run(endless_request(prompt_ids(100), 200)).only.tokens) == 200
    message, trailers = refusal_of(caller)
    assert message == "this caller is past its limit of 30 tokens a minute"
    assert 480 < int(trailers["retry-after"]) <= (300 - 29) * 2


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("callers_file", "team: {weight: 2}", "--callers-file: "),
        ("callers_file", '{"team": {}}', 'only the members "default" and "callers"'),
        ("callers_file", '{"callers": ["team"]}', "callers: must be an object"),
        (
            "callers_file",
            '{"callers": {"team": {"weight": 1001}}}',
            "team: weight: must be an integer from 1 to",
        ),
        ("callers_file", '{"callers": {"team": {"wieght": 1}}}', "team: wieght: not weight"),
        ("callers_file", '{"default": {"open_requests": 0}}', "default: open_requests: must be an integer"),
        ("api_key_file", "made-up made-up", "only caller=NAME may follow"),
        ("callers_file", '{"callers": {"team ": {}}}', '"team ": a name begins or ends with a space'),
        ("api_key_file", 'made-up caller="a"', "line 1: write a caller's name without quotes"),
        ("api_key_file", "made-up caller='a'", "line 1: write a caller's name without quotes"),
        ("api_key_file", "made-up caller=", "line 1: a caller's name is 1 to 255"),
        ("api_key_file", "made-up caller=a # b", "line 1: a caller's name is 1 to 255"),
        ("api_key_file", "made-up caller=a\nmade-up", "lines 1 and 2 give one key to two callers"),
    ],
)
def test_bad_file_stops_the_server(failed_start, tiny, tmp_path, flag, text, cause):
    (tmp_path / "file").write_text(text)
    log = failed_start(tiny(), **{flag: tmp_path / "file"})
    assert cause in log
    assert "made-up" not in log


def test_limits_for_a_label_that_is_no_name_get_a_warning(start_server, tiny, tmp_path):
    (tmp_path / "file").write_text('{"callers": {"key-line-2": {}, "anonymous": {}, "team": {}}}')
    log = start_server(tiny(), callers_file=tmp_path / "file").log
    assert re.findall(r'warning: --callers-file: "(.*?)"', log) == ["key-line-2", "anonymous"]


def test_bad_header_stops_the_server(failed_start, tiny):
    assert "--caller-header: a header's name has only" in failed_start(tiny(), caller_header="x-caller:")
    assert "Authorization holds a secret" in failed_start(tiny(), caller_header="Authorization")


# ---- Priority and usage


def test_priority_reaches_the_engine_and_changes_no_bit(server, plain):
    assert server.run(endless_request(prompt_ids(5), 4, priority=-7)) == plain.run(REQUEST)
    server.score("x", "y", priority=1)
    caller = named(server, "unbounded")
    for path, body in {
        "/v1/completions": {"prompt": "x", "max_tokens": 1, "priority": 2},
        "/v1/responses": {"input": "x", "max_output_tokens": 1, "priority": 3},
        "/inference/v1/generate": {"token_ids": [5], "sampling_params": {"max_tokens": 1}, "priority": 4},
    }.items():
        assert caller.post(path, **body)[0].status == 200
    assert [record["priority"] for record in request_records(server)[-5:]] == [-7, 1, 2, 3, 4]
    assert [caller.status(priority=each) for each in (-(2**63), 2**63 - 1, 1.5, "high")] == [
        200,
        200,
        400,
        400,
    ]


def test_usage_is_counted_under_a_bounded_number_of_labels(start_server, tiny, files):
    server = start_server(tiny(), callers_file=files / "callers.json", caller_header=HEADER)
    for number in range(130):
        assert named(server, f"user-{number}").status() == 200
    listed = named(server, "unbounded")
    for _ in range(2):
        listed.run(endless_request(prompt_ids(40), 3))
    listed.run(score_request([5], [6, 7]))
    listed.start(pb.TokenizeRequest(prompt={"text": "x"}))
    assert Caller(server, {}).status() == 200

    samples = metrics(server.http_url)
    counts = {name.split('"')[1]: count for name, count in samples.items() if "caller_requests_total" in name}
    assert counts == {f"user-{number}": 1 for number in range(100)} | {
        "other": 30,
        "unbounded": 3,
        "anonymous": 1,
    }
    series = ["prompt_tokens_total", "cached_prompt_tokens_total", "completion_tokens_total", "open_requests"]
    assert [used(server, each, "unbounded") for each in series] == [81, 32, 8, 0]
