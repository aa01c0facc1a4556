"""Routed experts are those of transformers, and the same however they are asked for."""

import base64
import io
from http import HTTPStatus

import numpy as np
import pytest

import families
from golden import family_cases
from support.api import pb
from support.client import generate_request, score_request
from support.command import Command
from support.examples import assert_accepted_and_rejected, changed, endless_request, predicting, refused
from support.faults import steps_held
from support.http_api import exchange, openai_client, post
from support.observing import metrics, wait_for_metric
from support.relay import Relay
from support.reply import gather, routing
from support.tiny_tokenizer import VOCABULARY, prompt_ids

# The first of its three layers is dense.
MODEL = families.model("glm4_moe")
# One position is 5 ids of two bytes: no whole number of words, nor of base64's groups.
WIDE_MODEL = (
    families.model("qwen3_moe")
    .sized(layers=1)
    .having(num_experts=300, num_experts_per_tok=5, moe_intermediate_size=8)
)
PROMPT = prompt_ids(50)
ROUTED = {"return_routed_experts": True}
HTTP_ROUTED = ROUTED | {"seed": 1, "ignore_eos": True, "max_tokens": 9}
CHAT = [{"role": "user", "content": "Which experts?"}]


@pytest.fixture
def sparse(serve, tiny):
    return serve(tiny(MODEL), draft="none", no_prefix_cache=True)


@pytest.fixture
def drafting(serve, tiny):
    return serve(tiny(MODEL), draft=tiny(MODEL.draft()), draft_tokens=4)


def routing_of(server, reply, index=0):
    tokens = reply.branches[index].tokens if reply.branches else []
    return routing([*reply.prompt_tokens, *tokens], server.get_model().experts)


def routing_of_ids(server, ids):
    """Of all but the last."""
    return routing_of(server, server.score(ids, **ROUTED))


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


# ---- gRPC


@pytest.mark.parametrize("name", ["gemma4_text", "glm4_moe", "gpt_oss", "granitemoe", "mixtral", "qwen3_moe"])
def test_they_are_the_picks_of_transformers_in_its_order(start_server, tiny, name):
    expected = family_cases.expected(name)
    server = start_server(tiny(families.model(name)), draft="none")
    experts = server.get_model().experts
    assert [str(layer) for layer in experts.layers] == list(expected["routed_experts"])
    assert experts.all_layers == families.model(name).layers
    picks = np.array(list(expected["routed_experts"].values())).transpose(1, 0, 2)
    assert routing_of_ids(server, expected["ids"]).tolist() == picks[:-1].tolist()


def test_the_model_tells_their_shape(sparse, plain):
    shape = {"count": 12, "top_k": 3, "layers": [1, 2], "all_layers": 3}
    assert sparse.get_model().experts == pb.Experts(**shape)
    assert exchange(sparse, "/v1/models")[1]["data"][0]["experts"] == shape
    assert not plain.get_model().HasField("experts")
    assert "experts" not in exchange(plain, "/v1/models")[1]["data"][0]


@pytest.mark.parametrize("model", [MODEL, WIDE_MODEL], ids=["narrow", "wide"])
def test_generating_and_scoring_agree_and_no_other_bit_moves(serve, tiny, model):
    server = serve(tiny(model), draft="none", no_prefix_cache=True)
    request = endless_request(PROMPT, 20, n=2)
    without, reply = server.run(request), server.run(changed(request, **ROUTED))
    assert [token.position for token in reply.prompt_tokens] == list(range(1, len(PROMPT)))
    assert [token.id for token in reply.prompt_tokens] == PROMPT[1:]
    assert not any(token.logprobs for token in reply.prompt_tokens)
    scored = server.score(PROMPT, reply.branches[0].ids, reply.branches[1].ids, logprobs={"top": 3}, **ROUTED)
    assert scored.prompt_tokens == reply.prompt_tokens
    for index, choice in reply.branches.items():
        assert scored.branches[index].tokens == choice.tokens
        assert_same(routing_of(server, reply, index), routing_of_ids(server, PROMPT + choice.ids))
        assert [token.logprobs for token in choice.tokens] == [
            token.logprobs for token in without.branches[index].tokens
        ]
    assert not any(token.routed_experts for token in without.branches[0].tokens)


@pytest.mark.parametrize("prompt_from", [None, 0, 10, 40])
@pytest.mark.parametrize("start", [0, 9, 20, 49, 50])
def test_experts_and_prompt_logprobs_each_have_their_own_start(sparse, start, prompt_from):
    request = endless_request(PROMPT, 3, logprobs={"top": 2, "selected_ids": [7], "prompt_from": prompt_from})
    without = sparse.run(request)
    reply = sparse.run(changed(request, routed_experts_prompt_start=start, **ROUTED))
    assert_same(routing_of(sparse, reply), routing_of_ids(sparse, PROMPT + reply.only.ids)[start:])
    assert [(token.position, token.logprobs) for token in reply.prompt_tokens if token.logprobs] == [
        (token.position, token.logprobs) for token in without.prompt_tokens if token.logprobs
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 0},
        {"max_tokens": 12, "n": 2, "best_of": 5},
        {"max_tokens": 200, "stopping": {"strings": ["e", "t"]}},
        {"max_tokens": 200, "stopping": {"token_ids": range(0, VOCABULARY, 4)}},
        {"max_tokens": 4, "logprobs": {"row": True}},
    ],
    ids=["no output", "best_of", "stop string", "stop token", "whole row"],
)
def test_every_token_that_is_sent_has_them(sparse, drafting, fields):
    reply = drafting.run(generate_request(PROMPT, seed=3, **fields, **ROUTED))
    for index, choice in reply.branches.items():
        assert len(choice.ids) < 200
        assert_same(routing_of(sparse, reply, index), routing_of_ids(sparse, PROMPT + choice.ids))


def test_scored_tokens_that_select_other_ids_have_them(sparse):
    item = {
        "continuation": {"token_ids": {"ids": [5, 6, 7]}},
        "selected_ids": [{"ids": [1, 2]}, {}, {"ids": [3]}],
    }
    reply = sparse.score(PROMPT, items=[item], **ROUTED)
    assert_same(routing_of(sparse, reply), routing_of_ids(sparse, [*PROMPT, 5, 6, 7]))


def test_a_prompt_takes_no_room_for_numbers_that_only_the_output_wants(start_server, tiny):
    """A step's report holds some 64 whole rows of this vocabulary, or 2,048 tokens' selected ids."""
    model = tiny(MODEL.sized(vocabulary=32768), context=4096)
    server = start_server(model, draft="none", max_batch_tokens=4096)
    prompt, logprobs = prompt_ids(2500), {"row": True, "selected_ids": range(1024)}
    item = {"continuation": {"token_ids": {"ids": [5]}}, "selected_ids": [{"ids": [1, 2]}]}
    reply = server.score(prompt, items=[item], logprobs=logprobs, **ROUTED)
    assert metrics(server.http_url)["steps_total"] == 1
    assert_same(routing_of(server, reply), routing_of_ids(server, [*prompt, 5]))
    without = server.score(prompt, items=[item], logprobs=logprobs)
    assert reply.only.tokens[0].logprobs == without.only.tokens[0].logprobs


def test_the_start_counts_in_the_truncated_prompt(sparse):
    prompt = {"token_ids": {"ids": PROMPT}, "truncate_prompt_tokens": 10}
    reply = sparse.generate(prompt, 0, routed_experts_prompt_start=4, **ROUTED)
    assert_same(routing_of(sparse, reply), routing_of_ids(sparse, PROMPT[-10:])[4:])
    with refused("routed_experts_prompt_start"):
        sparse.generate(prompt, 1, routed_experts_prompt_start=11, **ROUTED)


def test_a_resumed_stream_has_those_of_its_own_tokens(sparse):
    request = endless_request(PROMPT, 12, **ROUTED)
    whole = sparse.run(request).only
    resumed = sparse.run(changed(request, resume_token_ids=whole.ids[:5]))
    assert (resumed.prompt_tokens, resumed.only.tokens) == ([], whole.tokens[5:])


def test_only_positions_before_the_start_come_from_the_cache(sparse, drafting):
    request = endless_request(PROMPT, 8, cache_salt="routed")
    drafting.run(request)
    for start, cached in [(0, 0), (31, 16), (32, 32), (49, 48), (50, 48)]:
        routed = changed(request, routed_experts_prompt_start=start, **ROUTED)
        reply = drafting.run(routed)
        assert reply == sparse.run(routed)
        assert reply.usage.cached_prompt_tokens == cached


def varied_requests():
    return [
        endless_request(prompt_ids(length, length), 70, routed_experts_prompt_start=length // 3, **ROUTED)
        for length in (1, 17, 31, 40, 64)
    ] + [score_request(PROMPT, prompt_ids(30), [7], **ROUTED)]


def test_drafts_change_none(sparse, drafting):
    requests = varied_requests()[:3]
    expected = [sparse.run(request) for request in requests]
    replies = drafting.run_together(requests)
    assert replies == expected
    assert_accepted_and_rejected(replies)
    predicted = sparse.run(predicting(requests[0], expected[0].only.ids, wrong_at=2))
    assert predicted == expected[0]
    assert_accepted_and_rejected([predicted])


@pytest.mark.parametrize(
    "flags",
    [
        {"draft": "self", "max_batch_tokens": 7},
        {"draft": "none", "plan_ahead": "always"},
        {"draft": "none", "kv_cache_tokens": 160},  # Four start together, and any two outgrow it.
        {"draft": "self", "tensor_parallel": 2},
    ],
    ids=["chunked", "planned ahead", "preempted", "two ranks"],
)
def test_sharing_steps_changes_none(sparse, start_server, tiny, flags):
    server = start_server(tiny(MODEL), **flags)
    requests = varied_requests()
    with steps_held(server):
        streams = [server.start(request) for request in requests]
        wait_for_metric(server, "open_requests", len(requests))
    assert [gather(stream) for stream in streams] == [sparse.run(request) for request in requests]


def test_a_dense_model_refuses_them(plain):
    with refused("return_routed_experts"):
        plain.generate(PROMPT, 1, **ROUTED)
    with refused("return_routed_experts"):
        plain.score(PROMPT, **ROUTED)
    status, reply = exchange(plain, "/v1/completions", {"prompt": PROMPT, **ROUTED})
    assert (status, reply["error"]["param"]) == (HTTPStatus.BAD_REQUEST, "return_routed_experts")


# ---- HTTP


def decoded(choice):
    stream = io.BytesIO(base64.b64decode(choice["routed_experts"], validate=True))
    array = np.load(stream)
    assert not stream.read()
    return array


def as_vllm(server, ids, start=0):
    experts = server.get_model().experts
    picks = routing_of_ids(server, ids)[start:]
    array = np.zeros((len(picks), experts.all_layers, experts.top_k), "u1" if experts.count <= 256 else "u2")
    array[:, experts.layers] = picks
    return array


@pytest.mark.parametrize("model", [MODEL, WIDE_MODEL], ids=["narrow", "wide"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [PROMPT, PROMPT[:9], PROMPT[:10], [5]], "n": 2}),
        (
            "/v1/completions",
            {"prompt": PROMPT, "echo": True, "logprobs": 2, "routed_experts_prompt_start": 8},
        ),
        ("/v1/completions", {"prompt": PROMPT, "max_tokens": 0}),
        ("/v1/completions", {"prompt": PROMPT, "max_tokens": 1, "routed_experts_prompt_start": 50}),
        ("/v1/completions", {"prompt": PROMPT, "n": 2, "best_of": 4}),
        ("/v1/chat/completions", {"messages": CHAT, "n": 3, "prompt_logprobs": 1}),
    ],
    ids=["batch", "echo", "no output", "no position", "best_of", "chat"],
)
def test_http_gives_them_as_vllm_does(serve, tiny, model, path, body):
    server = serve(tiny(model), draft="none", no_prefix_cache=True)
    body = HTTP_ROUTED | body | {"return_token_ids": True}
    reply, events = post(server, path, **body), post(server, path, stream=True, **body)
    for choice in reply["choices"]:
        ids = (reply if "messages" in body else choice)["prompt_token_ids"] + choice["token_ids"]
        expected = as_vllm(server, ids, body.get("routed_experts_prompt_start", 0))
        assert_same(decoded(choice), expected)
        parts = [part for event in events for part in event["choices"] if part["index"] == choice["index"]]
        assert_same(np.concatenate([decoded(part) for part in parts]), expected)
    wait_for_metric(server, "reply_bytes", 0)


def test_the_official_client_shows_them(sparse):
    reply = openai_client(sparse).completions.create(
        model=sparse.get_model().model, prompt=PROMPT, max_tokens=0, extra_body=ROUTED
    )
    assert_same(decoded(reply.model_dump()["choices"][0]), as_vllm(sparse, PROMPT))


def test_the_flag_of_vllm_makes_them_the_default(start_server, tiny):
    server = start_server(tiny(MODEL), draft="none", enable_return_routed_experts=True)
    body = {"prompt": PROMPT, "max_tokens": 0, "routed_experts_prompt_start": 3}
    assert_same(decoded(post(server, "/v1/completions", **body)["choices"][0]), as_vllm(server, PROMPT, 3))
    declined = post(server, "/v1/completions", return_routed_experts=False, **body)
    assert "routed_experts" not in declined["choices"][0]
    dense = start_server(tiny(), draft="none", enable_return_routed_experts=True)
    assert "routed_experts" not in post(dense, "/v1/completions", **body)["choices"][0]


def test_a_start_alone_asks_for_nothing(sparse, plain):
    for server in (sparse, plain):
        reply = post(server, "/v1/completions", prompt=PROMPT, routed_experts_prompt_start=3)
        assert "routed_experts" not in reply["choices"][0]


@pytest.mark.parametrize(
    "member",
    [{"routed_experts_prompt_start": value} for value in (-1, 51, 2**32 - 1, "1")]
    + [{"return_routed_experts": 1}],
)
def test_http_names_a_wrong_member(sparse, member):
    status, reply = exchange(sparse, "/v1/completions", {"prompt": PROMPT} | ROUTED | member)
    assert (status, {reply["error"]["param"]}) == (HTTPStatus.BAD_REQUEST, member.keys())


def test_they_count_against_the_limits_of_a_reply(start_server, tiny):
    model = WIDE_MODEL.sized(layers=4).having(num_experts_per_tok=32)
    server = start_server(tiny(model, context=8192), draft="none")
    for body in (
        {"prompt": [prompt_ids(8000)] * 2, "max_tokens": 0},
        {"prompt": [[5]] * 2, "max_tokens": 8000},
    ):
        status, reply = exchange(server, "/v1/completions", HTTP_ROUTED | body | {"n": 128})
        assert status == HTTPStatus.BAD_REQUEST
        assert "would pass the limit of 512 MiB" in reply["error"]["message"]
    with refused("best_of"):
        server.generate([5], 8000, best_of=128, **ROUTED)
    assert metrics(server.http_url)["steps_total"] == 0


# ---- The command line


@pytest.fixture
def command(bin_dir):
    return Command(bin_dir)


def test_the_commands_print_them(sparse, command):
    flags = ["--server", sparse.grpc_address, "--json", "--return-routed-experts"]
    prompt = sparse.tokenize("Once upon")
    for arguments in (
        ["generate", "Once upon", "--max-tokens", 6],
        ["score", "--prompt", "Once upon", " a time"],
    ):
        result = command(*arguments, *flags, "--routed-experts-prompt-start", 1).object
        ids = prompt + [token["id"] for token in result["tokens"]]
        assert result["routed_experts"] == routing_of_ids(sparse, ids)[1:].reshape(-1, 6).tolist()
    whole = command("score", "Once upon", *flags).object
    assert [token["id"] for token in whole["tokens"]] == prompt
    assert whole["routed_experts"] == routing_of_ids(sparse, prompt).reshape(-1, 6).tolist()


@pytest.mark.parametrize("name", ["generate", "chat", "score"])
def test_flags_that_would_show_nothing_are_refused(sparse, command, name):
    for flags, words in [
        (["--return-routed-experts"], "needs --json"),
        (["--json", "--routed-experts-prompt-start", 1], "needs --return-routed-experts"),
    ]:
        result = command(name, "x", "--server", sparse.grpc_address, *flags)
        assert result.status == 2
        assert words in result.err


def test_generate_resumes_with_none_lost_or_repeated(sparse, command):
    def break_twice(request, responses, context):
        """Within the prompt's rows, and then after three tokens."""
        reply = gather(responses)
        first = {"seed": reply.seed, "fingerprint": reply.fingerprint}
        prompt = [token for message in reply.messages for token in message.prompt_tokens]
        tokens = [token for message in reply.messages for token in message.tokens]
        if len(relay.requests) == 1:
            yield pb.GenerateResponse(prompt_tokens=prompt[:1], **first)
        elif len(relay.requests) == 2:
            yield pb.GenerateResponse(prompt_tokens=prompt, tokens=tokens[:3], **first)
        else:
            yield from reply.messages

    arguments = ["generate", "Once upon", "--seed", 1, "--ignore-eos", "--json", "--return-routed-experts"]
    expected = command(*arguments, "--server", sparse.grpc_address).object
    with Relay(sparse, break_twice) as relay:
        result = command(*arguments, "--server", relay.address).object
    assert [len(request.resume_token_ids) for request in relay.requests] == [0, 0, 3]
    assert result["routed_experts"] == expected["routed_experts"]


def test_verify_passes_and_still_tests_the_cache(drafting, command):
    rows = {row["run"]: row for row in command("verify", "--server", drafting.grpc_address, "--json").objects}
    assert [rows[run]["bits"] for run in ("cached", "speculated", "resumed", "scored")] == ["same"] * 4


@pytest.mark.parametrize("member", ["prompt_tokens", "tokens"])
def test_verify_finds_one_other_expert(drafting, command, member):
    def spoil(request, responses, context):
        for response in responses:
            if isinstance(request, pb.ScoreRequest) and getattr(response, member):
                token = getattr(response, member)[-1]
                token.routed_experts = bytes([token.routed_experts[0] ^ 1]) + token.routed_experts[1:]
            yield response

    with Relay(drafting, spoil) as relay:
        result = command("verify", "--server", relay.address, "--tokens", 8)
    assert result.status == 1
    assert "1 of 11 runs gave other bits" in result.err
    assert ": routed_experts[0] is " in result.out
