"""Each bad field is refused by its path, and the edge of each range is accepted."""

import contextlib
import math

import grpc
import pytest

from support.api import pb
from support.client import generate_request, score_request
from support.examples import endless_request, refused
from support.http2 import BareCall
from support.tiny_model import TinyModel
from support.tiny_tokenizer import VOCABULARY, prompt_ids

CONTEXT = TinyModel().context
PROMPT = prompt_ids(5)

# The least and the most that each number may be, and a value just outside on each side.
RANGES = {
    "repetition_penalty": (0.0099, 0.01, 100, 100.01),
    "presence_penalty": (-2.01, -2, 2, 2.01),
    "frequency_penalty": (-2.01, -2, 2, 2.01),
    "temperature": (-1e-9, 0, 100, 100.01),
    "top_p": (-1e-30, 0, 1, 1.0001),
    "min_p": (-1e-9, 0, 1, 1.0001),
}
NOT_FINITE = (math.nan, math.inf, -math.inf)

BAD_IN_BOTH = [
    *(
        (f"sampling.{name}", {"sampling": {name: value}})
        for name, (below, _, _, above) in RANGES.items()
        for value in (below, above, *NOT_FINITE)
    ),
    *(("sampling.logit_bias", {"sampling": {"logit_bias": {5: bias}}}) for bias in (-101, 101, *NOT_FINITE)),
    ("sampling.min_tokens", {"sampling": {"min_tokens": 4}, "stopping": {"max_tokens": 3}}),
    ("prompt", {"prompt": {}}),
    ("prompt", {"prompt": ""}),
    ("prompt", {"prompt": []}),
    ("prompt", {"prompt": prompt_ids(CONTEXT + 1)}),
    ("prompt", {"prompt": "x" * (CONTEXT + 1)}),
    ("prompt", {"prompt": "x" * 3_000_000}),
    ("prompt.chat.messages", {"prompt": {"chat": {}}}),
    ("prompt.chat.messages", {"prompt": {"chat": {"messages": [{"role": "user"}] * 16385}}}),
    ("prompt.chat.messages[0].role", {"prompt": {"chat": {"messages": [{"content": "hi"}]}}}),
    (
        "prompt.chat.time_unix_seconds",
        {"prompt": {"chat": {"messages": [{"role": "user"}], "time_unix_seconds": 2**62}}},
    ),
    (
        "prompt.chat.template_arguments_json",
        {"prompt": {"chat": {"messages": [{"role": "user"}], "template_arguments_json": "[1"}}},
    ),
    ("stopping.strings", {"stopping": {"strings": ["a", ""]}}),
    ("stopping.strings", {"stopping": {"strings": ["a"] * 65}}),
    ("stopping.strings", {"stopping": {"strings": ["a" * 1025]}}),
    ("stopping.token_ids", {"stopping": {"token_ids": range(257)}}),
    ("logprobs.mode", {"logprobs": {"mode": 5}}),
    ("logprobs.mode", {"logprobs": {"mode": -1}}),
    ("logprobs.top", {"logprobs": {"top": VOCABULARY + 1}}),
    ("logprobs.selected_ids", {"logprobs": {"selected_ids": [5] * 1025}}),
    ("logprobs.prompt_from", {"logprobs": {"prompt_from": len(PROMPT) + 1}}),
    ("cache_salt", {"cache_salt": "s" * 1025}),
]

BAD_IN_GENERATE = [
    ("n", {"n": 129}),
    ("best_of", {"n": 3, "best_of": 2}),
    ("best_of", {"best_of": 129}),
    ("best_of", {"best_of": 2, "logprobs": {"row": True}}),
    ("best_of", {"best_of": 128, "logprobs": {"top": VOCABULARY, "selected_ids": [5] * 1024}}),
    ("first_index", {"n": 2, "first_index": 2**32 - 1}),
    ("prediction", {"prediction": []}),
    ("prediction", {"prediction": [5] * (2**18 + 1)}),
    ("resume_token_ids", {"resume_token_ids": [5], "seed": 1, "n": 2}),
    ("resume_token_ids", {"resume_token_ids": [5]}),
    ("resume_token_ids", {"resume_token_ids": [5, 6, 7], "seed": 1, "max_tokens": 2}),
    ("resume_token_ids", {"resume_token_ids": [5, 6, 7], "seed": 1, "stopping": {"token_ids": [6]}}),
]


def item(ids, selected=()):
    return {"continuation": {"token_ids": {"ids": ids}}, "selected_ids": [{"ids": each} for each in selected]}


BAD_IN_SCORE = [
    ("items", {"items": []}),
    ("items", {"items": [item([5])] * 16385}),
    ("items[1].continuation", {"items": [item([5]), {}]}),
    ("items[0].continuation", {"items": [{"continuation": {"text": ""}}]}),
    ("items[0].continuation", {"items": [item(prompt_ids(CONTEXT - len(PROMPT) + 1))]}),
    ("items[0].selected_ids", {"items": [item([5, 6], [[7]])]}),
    ("items[0].selected_ids[1].ids", {"items": [item([5, 6], [[7], [7] * 1025])]}),
]


def generate(server, prompt=PROMPT, **fields):
    return server.generate(prompt, **fields)


def score(server, prompt=PROMPT, **fields):
    return server.score(prompt, [5], **fields)


def cases(call, table):
    return [pytest.param(call, path, fields, id=f"{call.__name__}-{path}") for path, fields in table]


@pytest.mark.parametrize(
    ("call", "path", "fields"),
    cases(generate, BAD_IN_BOTH + BAD_IN_GENERATE) + cases(score, BAD_IN_BOTH + BAD_IN_SCORE),
)
def test_bad_field_is_refused_by_its_path(plain, call, path, fields):
    with refused(path):
        call(plain, **fields)


@pytest.mark.parametrize("name", RANGES)
def test_both_ends_of_a_range_are_accepted(plain, name):
    for value in RANGES[name][1:3]:
        choice = plain.run(endless_request(PROMPT, 4, sampling={name: value})).only
        assert len(choice.tokens) == 4
        assert all(-math.inf < token.logprobs.processed <= 0 for token in choice.tokens)


def test_every_limit_can_be_reached_at_once(serve, tiny):
    server = serve(tiny(vocabulary=2048), draft="none")
    limits = server.get_model().limits
    fields = {
        "sampling": {"logit_bias": {id_: 100 if id_ > 256 else -100 for id_ in range(1024)}},
        "stopping": {"strings": ["q" * 1024] * 64, "token_ids": range(256)},
        "logprobs": {"top": limits.top_logprobs, "selected_ids": range(limits.selected_ids)},
        "cache_salt": "s" * 1024,
    }
    reply = server.generate(PROMPT, 2, n=limits.choices, first_index=2**32 - limits.choices, **fields)
    assert sorted(reply.branches) == list(range(2**32 - limits.choices, 2**32))
    logprobs = reply.branches[2**32 - 1].tokens[1].logprobs
    assert (len(logprobs.top.ids), len(logprobs.selected.ids)) == (limits.top_logprobs, limits.selected_ids)
    with refused("sampling.logit_bias"):
        server.generate(PROMPT, 2, sampling={"logit_bias": dict.fromkeys(range(1025), 1)})
    with refused("logprobs.top"):
        server.generate(PROMPT, 2, logprobs={"top": limits.top_logprobs + 1})


@pytest.mark.parametrize("bad", [VOCABULARY, 2**31, 2**32 - 1])
def test_id_out_of_range_is_refused_in_every_field_and_harms_no_neighbour(plain, bad):
    neighbour = endless_request(PROMPT, 200)
    expected = plain.run(neighbour)
    workers = plain.workers
    stream = plain.start(neighbour)
    for call, path, fields in [
        (generate, "prompt.token_ids", {"prompt": [5, bad]}),
        (generate, "sampling.logit_bias", {"sampling": {"logit_bias": {bad: 1}}}),
        (generate, "stopping.token_ids", {"stopping": {"token_ids": [bad]}}),
        (generate, "logprobs.selected_ids", {"logprobs": {"selected_ids": [bad]}}),
        (generate, "prediction.token_ids", {"prediction": [bad]}),
        (generate, "resume_token_ids", {"resume_token_ids": [bad], "seed": 1}),
        (score, "items[0].continuation.token_ids", {"items": [item([bad])]}),
        (score, "items[0].selected_ids[0].ids", {"items": [item([5], [[bad]])]}),
    ]:
        with refused(path):
            call(plain, **fields)
    with refused("token_ids"):
        plain.detokenize([bad])
    with refused("prompt.token_ids"):
        plain.tokenize([bad])
    assert [token.id for message in stream for token in message.tokens] == expected.only.ids
    assert plain.workers == workers


def test_another_models_name_is_not_found(plain):
    name = plain.get_model().model
    for call in (
        lambda model: generate(plain, max_tokens=1, model=model),
        lambda model: score(plain, model=model),
        lambda model: plain.tokenize("a", model=model),
        lambda model: plain.detokenize([5], model=model),
        lambda model: plain.get_model(model=model),
    ):
        call(name)
        for other in ("other", name + "\0", name[:-1]):
            with refused("model", grpc.StatusCode.NOT_FOUND):
                call(other)


@pytest.mark.parametrize("call", [generate, score])
def test_another_fingerprint_fails_the_precondition(plain, call):
    fingerprint = plain.get_model().fingerprint
    assert call(plain, fingerprint=fingerprint, stopping={"max_tokens": 1}).fingerprint == fingerprint
    with refused("fingerprint", grpc.StatusCode.FAILED_PRECONDITION):
        call(plain, fingerprint=fingerprint[:-1])


@pytest.mark.parametrize(
    ("method", "message", "status"),
    [
        ("Generate", generate_request(PROMPT, 1, sampling={"top_p": 2}), "3"),
        ("Generate", generate_request("x" * (CONTEXT + 1), 1), "3"),
        ("Generate", generate_request(PROMPT, 1, model="other"), "5"),
        ("Generate", generate_request(PROMPT, 1, fingerprint="other"), "9"),
        ("Score", score_request(PROMPT), "3"),
        ("GetModel", pb.GetModelRequest(model="other"), "5"),
        ("Generate", generate_request(PROMPT, 1), None),
    ],
    ids=["range", "length", "model", "fingerprint", "score", "unary", "accepted"],
)
def test_refusal_is_the_first_frame_so_that_a_proxy_may_retry(plain, method, message, status):
    with contextlib.closing(BareCall(plain.grpc_address, method, message)) as call:
        assert call.first_headers().get("grpc-status") == status


def send_bytes(server, body, method="Generate"):
    return list(server.channel.unary_stream(f"/lockstep.v1.InferenceService/{method}")(body, timeout=60))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("prompt.text", {"prompt": "@@"}),
        ("prompt.chat.messages[0]", {"prompt": {"chat": {"messages": [{"role": "user", "content": "@@"}]}}}),
        ("stopping.strings", {"prompt": "a", "stopping": {"strings": ["@@"]}}),
        ("prediction.text", {"prompt": "a", "prediction": "@@"}),
    ],
)
def test_invalid_utf8_is_refused(plain, path, fields):
    with refused(path):
        send_bytes(plain, generate_request(**fields).SerializeToString().replace(b"@@", b"\xc3("))


@pytest.mark.parametrize(
    ("method", "body", "code"),
    [
        ("Generate", generate_request("hello").SerializeToString()[:-2], grpc.StatusCode.INVALID_ARGUMENT),
        ("Score", b"\xff" * 20, grpc.StatusCode.INVALID_ARGUMENT),
        ("Generate", b"", grpc.StatusCode.INVALID_ARGUMENT),
        ("Translate", b"", grpc.StatusCode.UNIMPLEMENTED),
    ],
    ids=["cut short", "garbage", "empty", "unknown method"],
)
def test_malformed_call_gets_a_status(plain, method, body, code):
    with pytest.raises(grpc.RpcError) as failure:
        send_bytes(plain, body, method)
    assert failure.value.code() == code


def test_request_over_the_stated_size_is_refused(plain):
    with refused("message"):
        plain.generate("x" * plain.get_model().limits.request_bytes)
