"""A gateway can tell a replica's load from its gauges, and what it has cached from its KV events."""

import random
import socket
import time

import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from golden import eagle
from support import hybrids
from support.adapters import write_adapter
from support.admin import load, load_adapter, unload_adapter
from support.examples import endless_request
from support.faults import kill_workers, wait_until_ready
from support.files import edit_json
from support.http_api import post
from support.kv_events import FULL, STATES, Index, Subscriber, endpoint_of, open_socket, replay
from support.observing import metrics, metrics_text
from support.reply import gather
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

PROMPT = prompt_ids(70, "gateway")  # Four full blocks.
ODD_NAME = 'team/a "b" \\ é'
SMALL_CACHE = {"max_context": 256, "kv_cache_tokens": 512, "max_sequences": 4}


def gateway_gauges(http_url):
    """The labels and the value of each metric that begins with `vllm:`, by the rest of its name."""
    families = text_string_to_metric_families(metrics_text(http_url))
    return {
        sample.name.removeprefix("vllm:"): (sample.labels, sample.value)
        for family in families
        if family.name.startswith("vllm:") and family.type == "gauge"
        for sample in family.samples
    }


@pytest.fixture
def subscriber():
    with Subscriber() as opened:
        yield opened


@pytest.fixture
def start(start_server, tiny, subscriber, tmp_path_factory):
    usual = subscriber.flags | {"weights_dir": tmp_path_factory.getbasetemp()}
    return lambda folder=None, **flags: start_server(folder or tiny(), **(usual | flags))


@pytest.fixture
def hit(subscriber):
    """Runs a request whose hit the subscriber must foretell, and gives that."""

    def run(server, prompt=PROMPT, adapter=None, salt=None, tokens=1, **fields):
        subscriber.catch_up(server)
        predicted = subscriber.predict(prompt, adapter, salt)
        reply = server.run(endless_request(prompt, tokens, model=adapter, cache_salt=salt, **fields))
        assert reply.usage.cached_prompt_tokens == predicted
        return predicted

    return run


# ---- Gauges


def test_gauges_show_the_load(start_server, tiny):
    folder = tiny(TinyModel(context=2048))
    server = start_server(folder, model_name=ODD_NAME, max_sequences=1, kv_cache_tokens=4096, draft="none")

    def load_shown():
        gauges = gateway_gauges(server.http_url)
        shown = [
            gauges[name] for name in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")
        ]
        assert [labels for labels, _ in shown] == [{"model_name": ODD_NAME}] * 3
        return [value for _, value in shown]

    calls = [server.start(endless_request(prompt_ids(40), None, n=128)) for _ in range(3)]
    wait_until(lambda: (shown := load_shown())[:2] == [2, 1] and 3 / 256 <= shown[2] <= 1, "a queue")
    for call in calls:
        call.cancel()
    server.run(endless_request(PROMPT, 1))
    wait_until(lambda: load_shown() == [0, 0, 0], "the end")
    assert metrics(server.http_url)["kv_cached_blocks"] >= 4
    shape = {"block_size": "16", "num_gpu_blocks": "256", "enable_prefix_caching": "True"}
    assert gateway_gauges(server.http_url)["cache_config_info"] == (shape, 1)


def test_gauge_names_the_adapters_that_are_ready(start, tmp_path):
    server = start(max_loras=5)

    def ready():
        labels, seconds = gateway_gauges(server.http_url)["lora_requests_info"]
        assert abs(seconds - time.time()) < 600
        assert (labels["max_lora"], labels["waiting_lora_adapters"]) == ("5", "")
        return labels["running_lora_adapters"]

    assert ready() == ""
    for seed, name in enumerate(["a", ODD_NAME, "b,c", "lost"]):
        load_adapter(server, name, write_adapter(tmp_path / str(seed), TinyModel(), seed=seed))
    assert ready() == f"a,{ODD_NAME},lost"
    unload_adapter(server, "a")
    (tmp_path / "3").rename(tmp_path / "gone")
    kill_workers(server)
    wait_until(lambda: ready() == ODD_NAME, "the lost adapter to leave the list")


# ---- Events


def sliding(folder, model, **changes):
    edit_json(model.write(folder) / "config.json", **changes)
    return folder


LAYERS = ["sliding_attention", "full_attention", "sliding_attention"]
MODELS = {
    "full": lambda tiny, _: (tiny(), {}),
    "some layers slide": lambda _, folder: (
        sliding(
            folder, TinyModel("qwen2", 3), use_sliding_window=True, sliding_window=34, layer_types=LAYERS
        ),
        {},
    ),
    "all layers slide": lambda _, folder: (sliding(folder, TinyModel("mistral"), sliding_window=17), {}),
    "recurrent": lambda tiny, _: (tiny(hybrids.MODEL), {}),
    "EAGLE": lambda tiny, _: (
        tiny(eagle.TARGET),
        {"draft": eagle.FOLDER / next(iter(eagle.FITTED)), "draft_tokens": eagle.DRAFT_TOKENS},
    ),
}


@pytest.mark.usefixtures("no_lost_worker")
@pytest.mark.parametrize("model", MODELS)
def test_events_foretell_every_hit_in_a_cache_that_is_too_small(
    start, subscriber, hit, tiny, tmp_path, model
):
    folder, flags = MODELS[model](tiny, tmp_path)
    server = start(folder, **SMALL_CACHE, **flags)
    chance, texts, hits = random.Random(model), [PROMPT], []

    def branch_off():
        text = chance.choice(texts[-6:])
        kept = text[: chance.choice([0, chance.randrange(150), 150, 150])]
        return kept + prompt_ids(chance.randrange(2, 60), chance.random())

    for _ in range(20):
        # Requests that share steps compute some blocks twice, and preempt each other.
        prompts = [branch_off() for _ in range(3)]
        replies = server.run_together(endless_request(each, 36, n=chance.choice([1, 2])) for each in prompts)
        texts += [prompt + reply.branches[0].ids for prompt, reply in zip(prompts, replies, strict=True)]
        hits += [hit(server, branch_off(), tokens=18) for _ in range(3)]
    assert 0 in hits
    assert len(set(hits)) > 4
    assert subscriber.tags["BlockRemoved"] > 10
    assert bool(subscriber.window) == ("slide" in model)
    assert bool(subscriber.count(STATES)) == (model == "recurrent")


def test_salts_set_prefixes_apart(start, subscriber, hit):
    server = start(model_name="org/model")
    assert [hit(server, salt=salt) for salt in ("a", None, "é\n", "a", None)] == [0, 0, 0, 64, 64]
    assert subscriber.topic == f"kv@{socket.gethostname()}@org/model"
    post(server, "/v1/completions", prompt=PROMPT, max_tokens=1, cache_salt="by HTTP")
    assert hit(server, salt="by HTTP") == 64


def test_callers_store_one_hash_once_each(start, subscriber, tmp_path):
    (tmp_path / "keys").write_text("the-key-of-one-team\nthe-key-of-another\n")
    server = start(api_key_file=tmp_path / "keys", weights_dir=None)
    for key in (tmp_path / "keys").read_text().split():
        call = server.stub.Generate(endless_request(PROMPT, 1), metadata=[("authorization", f"Bearer {key}")])
        assert gather(call).usage.cached_prompt_tokens == 0
    subscriber.catch_up(server)
    assert (len(subscriber.prefixes), subscriber.count()) == (4, 8)


def test_events_follow_the_names_of_adapters(start, subscriber, hit, tmp_path):
    server = start()
    old, new = (write_adapter(tmp_path / str(seed), TinyModel(), seed=seed) for seed in (1, 2))
    load_adapter(server, "a", old)
    assert [hit(server, adapter=name) for name in ("a", None, "a")] == [0, 0, 64]
    load_adapter(server, ODD_NAME, old)
    assert hit(server, adapter=ODD_NAME) == 64
    load_adapter(server, "a", new)
    assert [hit(server, adapter=name) for name in ("a", ODD_NAME)] == [0, 64]
    unload_adapter(server, ODD_NAME)
    subscriber.catch_up(server)
    assert (subscriber.predict(PROMPT, ODD_NAME), subscriber.count()) == (0, 8)
    load_adapter(server, "a", old)
    assert hit(server, adapter="a") == 64


def test_a_clear_comes_with_no_request_after_a_restart_new_weights_and_the_end(start, subscriber, hit, tiny):
    server = start()

    def restart_workers():
        kill_workers(server)
        wait_until_ready(server)

    for change in (restart_workers, lambda: load(server, tiny(seed=1)), server.stop):
        assert [hit(server), hit(server)] == [0, 64]
        change()
        subscriber.await_clear()
        assert subscriber.count() == 0


def test_a_server_that_replaces_a_killed_one_clears_its_blocks(start, subscriber, hit):
    server = start()
    assert [hit(server), hit(server)] == [0, 64]
    server.router.kill()
    server.stop()
    subscriber.next_number = None
    start()
    subscriber.await_clear()
    assert subscriber.count() == 0


def test_a_late_subscriber_learns_everything_with_or_without_a_replay(start, tiny):
    server = start(tiny(hybrids.MODEL), kv_events_endpoint="tcp://*:0", kv_events_topic="kv@pod:8000@m")
    server.run(endless_request(PROMPT, 40))
    replayed = Index()
    for payload in replay(server):
        replayed.apply(payload)
    assert (replayed.count(FULL), replayed.predict(PROMPT)) == (6, 64)
    with Subscriber(endpoint_of(server, "published")) as late:
        late.await_clear()
        assert (late.topic, +late.held) == ("kv@pod:8000@m", +replayed.held)


def test_malformed_requests_for_a_replay_are_ignored(start, hit):
    server = start()
    with open_socket(zmq.DEALER) as dealer:
        dealer.connect(endpoint_of(server, "replayed"))
        for frames in ([b""], [bytes(8)], [b"", b"short"], [b"", bytes(9)], [b"", bytes(8), bytes(8)]):
            dealer.send_multipart(frames)
        dealer.send_multipart([b"", b"\xff" * 8])
        assert dealer.recv_multipart() == [b"", b"", b"\xff" * 8, b""]
    assert [hit(server), hit(server)] == [0, 64]


def test_events_change_no_bit_and_need_no_subscriber(start, subscriber, plain):
    server = start()
    subscriber.socket.close()
    request = endless_request(PROMPT, 40)
    assert server.run(request) == plain.run(request)
    assert server.stop() == 0


def test_events_are_off_by_default(plain):
    listening = [each for each in plain.router.net_connections() if each.status == "LISTEN"]
    assert len(listening) == 2
    assert "KV events" not in plain.log


def test_bad_flags_are_refused_by_name(failed_start, tiny, subscriber):
    taken = subscriber.flags["kv_events_endpoint"]
    for flags, message in [
        ({"kv_events_endpoint": "*:5557"}, '--kv-events-endpoint: "*:5557" is not tcp://HOST:PORT'),
        ({"kv_events_endpoint": "tcp://127.0.0.1:0"}, "--kv-events-endpoint: cannot connect to port 0"),
        ({"kv_events_topic": "kv@a@b"}, "--kv-events-topic: needs --kv-events-endpoint"),
        ({"kv_events_replay_endpoint": taken}, "--kv-events-replay-endpoint: needs --kv-events-endpoint"),
        (subscriber.flags | {"no_prefix_cache": True}, "there are none with --no-prefix-cache"),
        (
            subscriber.flags | {"kv_events_replay_endpoint": taken},
            f"replay-endpoint: cannot listen at {taken}",
        ),
    ]:
        assert message in failed_start(tiny(), **flags)
