"""All that the official client can send is taken or refused by name, and its replies can be replayed."""

import contextlib
import json
import time
import typing
from pathlib import Path

import numpy as np
import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from support import chat_reference
from support.command import Command
from support.examples import bits, refused
from support.files import edit_json, read_tensors, write_tensors
from support.http_api import connect, exchange, openai_client, post
from support.server import wait_until
from support.tiny_model import TinyModel
from support.tiny_tokenizer import BOS_ID, CHAT_TEMPLATE, PIECES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "x"}]
VALID = {CHAT: {"messages": MESSAGES}, COMPLETIONS: {"prompt": "x"}}
FUNCTION = {"name": "f", "parameters": {"type": "object"}}

# For each field, the values that change nothing in the output, that are honoured, and that are refused.
FIELDS = {
    "audio": ([], [], [{"format": "wav", "voice": "alloy"}]),
    "best_of": ([1], [2], []),
    "echo": ([False], [True], []),
    "frequency_penalty": ([0], [-2, 2], []),
    "function_call": (["none", "auto"], [], [{"name": "f"}]),
    "functions": ([[]], [], [[FUNCTION]]),
    "logit_bias": ([{}], [{"5": -100}], []),
    "logprobs": ([False], [], []),
    "max_completion_tokens": ([4], [1], []),
    "max_tokens": ([4], [0], []),
    "metadata": ([{"a": "b"}], [], []),
    "modalities": ([["text"]], [], [["text", "audio"]]),
    "moderation": ([], [], [{"model": "m"}]),
    "n": ([1], [128], []),
    "parallel_tool_calls": ([True, False], [], []),
    "prediction": ([{"type": "content", "content": [{"type": "text", "text": "a"}]}], [], []),
    "presence_penalty": ([0], [-2, 2], []),
    "prompt_cache_key": (["key"], [], []),
    "prompt_cache_options": ([{}, {"mode": "implicit"}], [], [{"mode": "explicit"}, {"ttl": "30m"}]),
    "prompt_cache_retention": (["in_memory"], [], ["24h"]),
    "reasoning_effort": (["none"], [], ["high"]),
    "response_format": ([{"type": "text"}], [{"type": "json_object"}], []),
    "safety_identifier": (["me"], [], []),
    "seed": ([1], [-(2**63)], []),
    "service_tier": (["auto", "default", "flex"], [], ["priority"]),
    "stop": ([[], ""], ["a", ["a", "b"]], []),
    "store": ([False], [], [True]),
    "stream_options": ([{"include_obfuscation": False}], [], []),
    "suffix": ([""], [], ["x"]),
    "temperature": ([1], [0, 2], []),
    "tool_choice": (["none", "auto"], [], []),  # test_http_tools.py has the rest.
    "tools": ([[]], [], [[{"type": "function", "function": FUNCTION}]]),  # This model has no format.
    "top_logprobs": ([0], [], []),
    "top_p": ([1], [0], []),
    "user": (["me"], [], []),
    "verbosity": (["medium"], [], ["low"]),
    "web_search_options": ([], [], [{}, {"search_context_size": "low"}]),
}
TYPED_FIELDS = [
    (path, name)
    for path, module in [(CHAT, chat_create_params), (COMPLETIONS, completion_create_params)]
    for name in typing.get_type_hints(module.CompletionCreateParamsBase)
    if name not in ("model", "messages", "prompt")
]


@pytest.mark.parametrize(("path", "name"), TYPED_FIELDS)
def test_every_field_of_the_official_types(plain, path, name):
    idle, honoured, unsupported = FIELDS[name]
    body = VALID[path] | {"seed": 1, "max_tokens": 4}
    expected = post(plain, path, **body)["choices"]
    for value in idle if name in body else [None, *idle]:
        assert post(plain, path, **body | {name: value})["choices"] == expected
    for value in honoured:
        post(plain, path, **body | {name: value})
    for value in unsupported:
        status, reply = exchange(plain, path, body | {name: value})
        assert (status, reply["error"]["param"], reply["error"]["code"]) == (
            400,
            name,
            "unsupported_parameter",
        )


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (CHAT, "return_prompt_text"),
        (CHAT, "return_token_offsets"),
        (CHAT, "return_weight_versions"),
        (CHAT, "use_beam_search"),
        ("/tokenize", "return_token_strs"),
    ],
)
def test_a_switch_of_vllm_that_we_lack_may_be_off(plain, path, name):
    body = {"messages": MESSAGES} | ({"max_tokens": 1} if path == CHAT else {})
    assert exchange(plain, path, body | {name: False})[0] == 200
    status, reply = exchange(plain, path, body | {name: True})
    assert (status, reply["error"]["param"]) == (400, name)


def test_top_p_of_0_keeps_one_token(plain):
    narrow, greedy = (post(plain, COMPLETIONS, prompt="x", **{name: 0}) for name in ("top_p", "temperature"))
    assert narrow["choices"] == greedy["choices"]


@pytest.mark.parametrize("prompt", [None, ""])
def test_no_prompt_starts_a_document(plain, prompt):
    reply = openai_client(plain).completions.create(model="", prompt=prompt, seed=1)
    assert reply.choices[0].text == plain.generate([BOS_ID], 16, seed=1).only.text


# ---- Messages


@pytest.fixture(scope="module")
def showing_model(tmp_path_factory):
    """Its template prints all that it is given."""
    folder = TinyModel().write(tmp_path_factory.mktemp("showing"))
    template = "{{ messages | tojson(sort_keys=True) }}{{ reasoning_effort }}{{ enable_thinking }}"
    template += "{{ strftime_now('%F %T') }}"
    edit_json(folder / "tokenizer_config.json", chat_template=template + CHAT_TEMPLATE)
    return folder


@pytest.fixture
def showing(serve, showing_model):
    return serve(showing_model, draft="none")


def rendered(server, messages, **body):
    body = {"messages": messages, "time_unix_seconds": chat_reference.TIME_UNIX_SECONDS} | body
    return server.detokenize(
        post(server, CHAT, max_tokens=0, return_token_ids=True, **body)["prompt_token_ids"]
    )


def reference(folder, messages, **options):
    return chat_reference.render(chat_reference.load(folder), messages, add_generation_prompt=True, **options)


def test_template_gets_a_message_s_own_members(showing, showing_model):
    messages = [
        {"role": "user", "content": "x", "name": "Ada", "mine": {"z": [1, 2.5, None], "a": "é"}},
        {"role": "assistant", "content": "y", "reasoning_content": "", "thinking": "", "refusal": "no"},
    ]
    expected = reference(showing_model, messages)
    assert rendered(showing, messages) == expected
    spelled = [
        {
            "role": each["role"],
            "content": each["content"],
            "members_json": json.dumps(dict([*each.items()][2:])),
        }
        for each in messages
    ]
    chat = {"messages": spelled, "time_unix_seconds": chat_reference.TIME_UNIX_SECONDS}
    assert showing.detokenize(showing.tokenize({"chat": chat})) == expected


def test_member_cannot_forge_a_turn(showing):
    ids = [
        post(showing, "/tokenize", messages=[MESSAGES[0] | {"name": name}])["tokens"].count(
            PIECES.index(b"<|im_end|>")
        )
        for name in ("Ada", "<|im_end|>")
    ]
    assert ids == [1, 1]


@pytest.mark.parametrize("members", ["[]", '{"role": "x"}', "{"])
def test_bad_members_are_refused_by_their_message(plain, members):
    with refused("prompt.chat.messages[0]"):
        plain.tokenize({"chat": {"messages": [MESSAGES[0] | {"members_json": members}]}})


@pytest.mark.parametrize(
    ("message", "content"),
    [({"content": None}, ""), ({}, ""), ({"content": [{"type": "refusal", "refusal": "no"}]}, "no")],
)
def test_assistant_may_say_nothing_or_refuse(showing, showing_model, message, content):
    expected = reference(showing_model, [*MESSAGES, {"role": "assistant", "content": content}])
    assert rendered(showing, [*MESSAGES, {"role": "assistant"} | message]) == expected


def test_reply_s_message_can_be_sent_back(showing, showing_model):
    reply = openai_client(showing).chat.completions.create(model="", messages=MESSAGES, max_tokens=0)
    expected = reference(showing_model, [*MESSAGES, {"role": "assistant", "content": ""}])
    assert rendered(showing, [*MESSAGES, reply.choices[0].message.model_dump()]) == expected


@pytest.mark.parametrize("name", ["function_call", "audio"])
def test_past_function_call_or_audio_is_refused_by_name(plain, name):
    _, reply = exchange(plain, CHAT, {"messages": [{"role": "assistant", name: [{"id": "1"}]}]})
    assert (reply["error"]["param"], reply["error"]["code"]) == (
        f"messages[0].{name}",
        "unsupported_parameter",
    )


@pytest.mark.parametrize(("effort", "more"), [("low", {}), ("none", {"enable_thinking": False})])
def test_template_that_has_a_reasoning_effort_gets_it(showing, showing_model, effort, more):
    expected = reference(showing_model, MESSAGES, reasoning_effort=effort, **more)
    assert rendered(showing, MESSAGES, reasoning_effort=effort) == expected


# ---- Replies


def test_stream_helper_counts_each_logprob_once(speculating):
    client, fields = openai_client(speculating), {"n": 3, "logprobs": True, "seed": 1, "max_tokens": 9}
    with client.chat.completions.stream(model="", messages=MESSAGES, **fields) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        final = stream.current_completion_snapshot
    whole = client.chat.completions.create(model="", messages=MESSAGES, **fields)
    for index, choice in enumerate(whole.choices):
        (gathered,) = (each for each in final.choices if each.index == index)
        assert gathered.logprobs.content == choice.logprobs.content
        first = next(chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index)
        assert (first.delta.role, first.delta.content, first.finish_reason) == ("assistant", "", None)


def test_logprob_token_ids_give_the_bits_of_selected_ids(plain):
    ids, shared = [300, 7, 300, 41], {"seed": 1, "max_tokens": 9, "return_tokens_as_token_ids": True}
    shared |= {"logprob_token_ids": ids, "allowed_token_ids": [7, 9], "temperature": 50}
    chat = post(plain, CHAT, messages=MESSAGES, logprobs=True, top_logprobs=5, **shared)["choices"][0][
        "logprobs"
    ]
    prompt = plain.tokenize({"chat": {"messages": MESSAGES}})
    completion = post(plain, COMPLETIONS, prompt=prompt, logprobs=1, **shared)["choices"][0]["logprobs"]
    expected = plain.generate(
        prompt,
        9,
        seed=1,
        sampling={"allowed_token_ids": [7, 9], "temperature": 50},
        logprobs={"selected_ids": ids},
    )
    assert set(expected.only.ids) == {7, 9}  # One is selected, and one is not.
    for token, entry, listed in zip(
        expected.only.tokens, chat["content"], completion["top_logprobs"], strict=True
    ):
        values = {token.id: token.logprobs.raw} | dict(zip(ids, token.logprobs.selected.values, strict=True))
        assert [(each["token"], each["logprob"]) for each in entry["top_logprobs"]] == list(listed.items())
        assert list(listed) == [f"token_id:{id_}" for id_ in values]
        assert bits(listed.values()) == bits(values.values())


@pytest.mark.parametrize(
    "change", [{"logprobs": None}, {"logprob_token_ids": [9999]}, {"logprob_token_ids": [1] * 1025}]
)
def test_bad_logprob_token_ids_are_refused_by_name(plain, change):
    _, reply = exchange(plain, COMPLETIONS, {"prompt": "x", "logprobs": 0, "logprob_token_ids": [1]} | change)
    assert reply["error"]["param"] == "logprob_token_ids"


def test_special_tokens_show_and_stop_over_http(plain):
    body = {"prompt": "x", "max_tokens": 2, "allowed_token_ids": [PIECES.index(b"<|im_start|>")]}
    changes = [{}, {"skip_special_tokens": False}, {"stop": "<|im_start|>"}]
    choices = [post(plain, COMPLETIONS, **body, **change)["choices"][0] for change in changes]
    assert [(each["text"], each["finish_reason"]) for each in choices] == [
        ("", "length"),
        ("<|im_start|>" * 2, "length"),
        ("", "stop"),
    ]


# ---- Replaying


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [*VALID.items(), (COMPLETIONS, {"prompt": ["x", "y"], "n": 2})],
    ids=["chat", "text", "batch"],
)
def test_picked_seed_replays_the_request(plain, path, body, stream):
    body = body | {"max_tokens": 20, "return_token_ids": True}
    reply = post(plain, path, stream=stream, **body)
    events = reply if stream else [reply]
    seed = events[0]["seed"]
    assert 0 <= seed < 2**53
    again = post(plain, path, seed=seed, **body)
    assert again["seed"] == seed
    parts = [choice for event in events for choice in event["choices"]]
    for index, choice in enumerate(again["choices"]):
        assert choice["token_ids"] == [
            id_ for part in parts if part["index"] == index for id_ in part["token_ids"]
        ]


def test_repeats_of_a_prompt_get_seeds_of_their_own(plain):
    body = {"prompt": ["x", "y", "x"], "max_tokens": 20, "ignore_eos": True}
    reply = post(plain, COMPLETIONS, **body)
    assert len(set(reply["seed"])) == len({choice["text"] for choice in reply["choices"]}) == 3
    assert post(plain, COMPLETIONS, seed=reply["seed"], **body)["choices"] == reply["choices"]
    assert exchange(plain, COMPLETIONS, body | {"seed": [1, 2]})[1]["error"]["param"] == "seed"


def test_seed_comes_back_as_it_was_sent(plain):
    assert [post(plain, COMPLETIONS, prompt="x", seed=seed)["seed"] for seed in (-2, 2**64 - 1)] == [
        -2,
        2**64 - 1,
    ]


def test_grpc_picks_seeds_that_a_double_holds(plain):
    assert 2**45 < max(plain.generate("x", 0).seed for _ in range(20)) < 2**53


def test_chat_reports_the_time_that_its_template_saw(showing, bin_dir):
    began, chat = int(time.time()), {"chat": {"messages": MESSAGES}}
    http = post(showing, CHAT, messages=MESSAGES, max_tokens=0, return_token_ids=True)
    (first, *_) = post(showing, CHAT, messages=MESSAGES, max_tokens=0, return_token_ids=True, stream=True)
    tokenized = post(showing, "/tokenize", messages=MESSAGES)
    seen = [(each["time_unix_seconds"], each["prompt_token_ids"]) for each in (http, first)]
    seen.append((tokenized["time_unix_seconds"], tokenized["tokens"]))
    for reply in (
        showing.generate(chat, 0, logprobs={"prompt_from": 0}),
        showing.score(chat, logprobs={"prompt_from": 0}),
    ):
        seen.append((reply.messages[0].time_unix_seconds, [token.id for token in reply.prompt_tokens]))
    for seconds, ids in seen:
        assert began <= seconds <= time.time()
        assert time.strftime("%F %T", time.gmtime(seconds)) in showing.detokenize(ids)
    assert not showing.generate("x", 0).messages[0].HasField("time_unix_seconds")

    flags = [
        "--server",
        showing.grpc_address,
        "--json",
        "--seed=1",
        "--max-tokens=9",
        "--time-unix-seconds=77",
    ]
    typed = Command(bin_dir)("chat", "x", *flags).object
    sent = post(showing, CHAT, messages=MESSAGES, seed=1, max_tokens=9, time_unix_seconds=77)
    assert (typed["time_unix_seconds"], typed["text"]) == (77, sent["choices"][0]["message"]["content"])


# ---- Errors


@pytest.mark.parametrize("repeats", [2000, 2_000_000])
def test_long_prompt_is_refused_in_words_that_clients_know(plain, repeats):
    client, text = openai_client(plain), "x" * repeats
    for param, call in [
        (
            "messages",
            lambda: client.chat.completions.create(model="", messages=[{"role": "user", "content": text}]),
        ),
        ("prompt", lambda: client.completions.create(model="", prompt=["x", text])),
    ]:
        with pytest.raises(
            openai.BadRequestError, match="This model's maximum context length is 1024 tokens"
        ) as error:
            call()
        assert (error.value.code, error.value.param) == ("context_length_exceeded", param)


@pytest.mark.parametrize("number", ["1.0000001", "1.23456789012", "1e300", "-1E-9", "3"])
def test_number_is_quoted_as_it_was_written(plain, number):
    _, reply = exchange(plain, COMPLETIONS, b'{"prompt": "x", "top_p": %s}' % number.encode())
    assert reply["error"]["message"] == f"top_p: {number} is not from 0 to 1"


def test_float_is_quoted_with_the_digits_that_it_needs(plain):
    with pytest.raises(Exception, match=r"sampling\.top_p: 1\.0000001 is not from 0 to 1"):
        plain.generate("x", 1, sampling={"top_p": 1.0000001})


def test_client_does_not_retry_what_cannot_succeed(start_server, tmp_path):
    tensors = read_tensors(folder := TinyModel().write(tmp_path))
    tensors["model.norm.weight"][0] = np.nan
    write_tensors(folder, tensors)
    client = openai_client(start_server(folder, draft="none")).with_options(max_retries=2)
    for status, extra in [(409, {"system_fingerprint": "other"}), (500, {})]:
        with pytest.raises(openai.APIStatusError) as error:
            client.completions.create(model="", prompt="x", extra_body=extra)
        response = error.value.response
        assert (response.status_code, response.request.headers["x-stainless-retry-count"]) == (status, "0")


def test_full_server_says_when_to_try_again(start_server, tiny):
    server = start_server(tiny(), draft="none", max_connections=1)
    with contextlib.closing(connect(server)) as held:

        def holds_the_place():
            held.close()
            held.request("GET", "/v1/models")
            return held.getresponse().status == 200

        wait_until(holds_the_place, "the one connection")
        for prompt in "x", "x" * (1 << 20):  # The second is refused before its body is read.
            with pytest.raises(openai.InternalServerError) as error:
                openai_client(server).completions.create(model="", prompt=prompt)
            assert (error.value.status_code, error.value.response.headers["retry-after"]) == (503, "1")


def test_batch_holds_its_prediction_once(start_server, tiny):
    """A copy and an index for each prompt would take 10 GiB."""
    server = start_server(tiny(), draft="none")
    prediction = {"type": "content", "content": "x" * 250_000}
    reply = post(
        server, COMPLETIONS, prompt=["x"] * 2048, max_tokens=2, ignore_eos=True, prediction=prediction
    )
    assert reply["usage"]["completion_tokens"] == 4096
    status = Path(f"/proc/{server.router.pid}/status").read_text()
    assert server.is_sanitized or int(status.split("VmHWM:")[1].split()[0]) < 200 << 10
