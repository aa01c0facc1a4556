"""/inference/v1/generate gives the bits of /v1/completions, in the shapes that prime-rl and TRL read."""

import base64
import io

import numpy as np
import pytest

import families
from support.http_api import exchange, post
from support.http_chats import COMPLETIONS, joined, refusal
from support.tiny_tokenizer import VOCABULARY, prompt_ids
from support.trainer_http import TOKENS, prime_rollout

PROMPT = prompt_ids(21)
SAMPLED = {"seed": 3, "max_tokens": 20, "temperature": 1.5, "top_p": 0.98, "ignore_eos": True}


def generate(server, outer=None, **parameters):
    return post(server, TOKENS, token_ids=PROMPT, sampling_params=parameters, **(outer or {}))


def complete(server, **parameters):
    by_id = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    return post(server, COMPLETIONS, prompt=PROMPT, **(by_id | parameters))


def test_prime_rl_s_rollout_has_the_bits_of_a_completion(speculating, plain):
    body = prime_rollout(speculating.get_model().model, PROMPT)
    reply, expected = post(speculating, TOKENS, **body), complete(plain, **body["sampling_params"])
    (choice,), (wanted,) = reply["choices"], expected["choices"]
    assert choice.keys() == {"index", "logprobs", "token_ids", "finish_reason"}
    assert (choice["token_ids"], choice["finish_reason"]) == (wanted["token_ids"], wanted["finish_reason"])
    assert [(entry["token"], entry["logprob"]) for entry in choice["logprobs"]["content"]] == list(
        zip(wanted["logprobs"]["tokens"], wanted["logprobs"]["token_logprobs"], strict=True)
    )
    assert (reply["model"], reply["prompt_token_ids"]) == (body["model"], PROMPT)
    assert reply["system_fingerprint"] == expected["system_fingerprint"]
    assert reply["usage"]["total_tokens"] == len(PROMPT) + len(choice["token_ids"])


@pytest.mark.parametrize("count", [0, 1, 3])
def test_alternatives_are_the_token_and_then_the_likeliest_others(plain, count):
    parameters = SAMPLED | {"n": 2, "logprobs_mode": "processed_logprobs"}
    reply = generate(plain, logprobs=count, output_kind=2, **parameters)
    ranks = set()
    for choice, wanted in zip(
        reply["choices"], complete(plain, logprobs=VOCABULARY, **parameters)["choices"], strict=True
    ):
        entries, rows = choice["logprobs"]["content"], wanted["logprobs"]["top_logprobs"]
        for id_, entry, row in zip(wanted["token_ids"], entries, rows, strict=True):
            ranked = [
                {"token": name, "token_id": int(name.split(":")[1]), "logprob": value, "rank": rank}
                for rank, (name, value) in enumerate(row.items(), 1)
            ]
            own, *others = sorted(ranked, key=lambda each: each["token_id"] != id_)
            assert entry == own | {"top_logprobs": [own, *others][: max(count, 1)]}
            ranks.add(entry["rank"])
    assert min(ranks) == 1
    assert max(ranks) > 3


def test_prompt_logprobs_begin_with_the_token_s_own(plain):
    parameters = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    reply = generate(plain, n=2, **parameters)
    assert (
        reply["prompt_logprobs"]
        == complete(plain, **parameters, return_tokens_as_token_ids=False)["choices"][0]["prompt_logprobs"]
    )
    assert [int(next(iter(row))) for row in reply["prompt_logprobs"][1:]] == PROMPT[1:]
    assert [choice["logprobs"] for choice in reply["choices"]] == [None, None]
    assert "prompt_token_ids" not in reply


def test_output_may_fill_the_context_by_default(plain):
    reply = post(plain, TOKENS, token_ids=prompt_ids(990), sampling_params={"ignore_eos": True})
    assert (len(reply["choices"][0]["token_ids"]), reply["choices"][0]["finish_reason"]) == (34, "length")


def test_a_reply_can_be_replayed_and_streamed(speculating):
    parameters = {"max_tokens": 20, "n": 2, "logprobs": 2, "structured_outputs": {"regex": "[a-m ]+"}}
    whole = generate(speculating, **parameters)
    replay = {key: whole[key] for key in ("seed", "system_fingerprint")}
    events = generate(speculating, replay | {"stream": True, "request_id": 'a "name"'}, **parameters)
    assert {event["request_id"] for event in events} == {'a "name"'}
    assert whole["request_id"] != generate(speculating, max_tokens=1)["request_id"]
    for choice in whole["choices"]:
        parts = [each for event in events for each in event["choices"] if each["index"] == choice["index"]]
        assert joined(parts) == choice


def test_routed_experts_have_prime_rl_s_form(serve, tiny):
    server = serve(tiny(families.model("glm4_moe")), enable_return_routed_experts=True)
    parameters = SAMPLED | {"n": 2, "routed_experts_prompt_start": 4}

    def array(packed):
        assert list(packed) == ["data", "shape", "start", "dtype"]
        return np.frombuffer(base64.b64decode(packed["data"]), packed["dtype"]).reshape(packed["shape"])

    whole, events = generate(server, **parameters), generate(server, {"stream": True}, **parameters)
    for choice, wanted in zip(whole["choices"], complete(server, **parameters)["choices"], strict=True):
        expected = np.load(io.BytesIO(base64.b64decode(wanted["routed_experts"])))
        assert choice["routed_experts"]["start"] == 4
        assert np.array_equal(array(choice["routed_experts"]), expected)
        streamed = np.full_like(expected, 255)
        for each in (each for event in events for each in event["choices"]):
            if each["index"] == choice["index"]:
                part, start = array(each["routed_experts"]), each["routed_experts"]["start"] - 4
                streamed[start : start + len(part)] = part
        assert np.array_equal(streamed, expected)


def test_members_that_ask_for_nothing_pass(plain):
    outer = {"features": None, "priority": 0, "output_mode": "tokens", "cache_salt": "a"}
    idle = {"detokenize": False, "extra_args": {"prl_compact_logprobs": True}, "cache_salt": "a"}
    assert generate(plain, outer, **SAMPLED, **idle)["choices"] == generate(plain, **SAMPLED)["choices"]


REFUSED = [
    ("token_ids", {"token_ids": None}),
    ("token_ids", {"token_ids": []}),
    ("token_ids", {"token_ids": "text"}),
    ("token_ids", {"token_ids": [[1], [2]]}),
    ("token_ids", {"token_ids": [1, -2]}),
    ("token_ids", {"token_ids": [VOCABULARY]}),
    ("token_ids", {"token_ids": [5] * 2000}),
    ("sampling_params", {"sampling_params": None}),
    ("features", {"features": {"mm_hashes": {"image": ["a"]}}}),
    ("kv_transfer_params", {"kv_transfer_params": {"do_remote_decode": True}}),
    ("priority", {"priority": "high"}),
    ("output_mode", {"output_mode": "text"}),
    ("request_id", {"request_id": "a" * 1025}),
    ("temperature", {"temperature": 0.5}),
    ("cache_salt", {"cache_salt": "a" * 2000}),
    ("sampling_params.cache_salt", {"cache_salt": "a", "sampling_params": {"cache_salt": "b"}}),
    *(
        (f"sampling_params.{name}", {"sampling_params": {name: value}})
        for name, value in {
            "top_p": 3,
            "logprobs": -1,
            "stop_token_ids": [VOCABULARY],
            "prompt": [1],
            "echo": True,
            "thinking_token_budget": 5,
        }.items()
    ),
    ("sampling_params.extra_args.other", {"sampling_params": {"extra_args": {"other": 1}}}),
    ("sampling_params.structured_outputs.regex", {"sampling_params": {"structured_outputs": {"regex": "("}}}),
]


def test_other_members_are_refused_by_name(plain):
    body = {"token_ids": PROMPT, "sampling_params": {}}
    named = [refusal(plain, TOKENS, **(body | changes))["param"] for _, changes in REFUSED]
    assert named == [name for name, _ in REFUSED]
    status, reply = exchange(plain, TOKENS, body | {"model": "other"})
    assert (status, reply["error"]["code"]) == (404, "model_not_found")
