"""lockstep_client gives what generated stubs give, in order and as arrays."""

import asyncio
import dataclasses
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import families
import lockstep_client as lc
from lockstep_client import _options
from support.api import pb
from support.certificates import make_identity
from support.classifiers import Classifier, classify, logits_of
from support.examples import ENDLESS, PENALISED, RESTRICTED, SAMPLED, bits
from support.faults import WIDE_MODEL
from support.format_models import marker_ids, write_format_model
from support.observing import metrics, wait_for_metric
from support.python_client import CLIENTS, assert_same_tokens
from support.relay import Relay
from support.reply import routing
from support.tiny_tokenizer import VOCABULARY, prompt_ids

IDS = prompt_ids(20)
CHAT = [{"role": "system", "content": "Be short."}, {"role": "user", "content": "Is it hot?"}]
PROMPTS = ["the rain in", IDS, CHAT]
STUB_PROMPTS = ["the rain in", IDS, {"chat": {"messages": CHAT}}]


@pytest.fixture
def client(plain):
    with lc.Client(plain.grpc_address) as client:
        yield client


@pytest.fixture(params=CLIENTS)
def either(request, plain):
    client = CLIENTS[request.param](plain.grpc_address)
    yield client
    client.close()


# ---- Generating


def test_choices_come_in_order_with_the_servers_bits(either, plain):
    batch = either.generate(PROMPTS, n=2, seed=[5, 6, 7], max_tokens=9, top_logprobs=3, **SAMPLED)
    fields = {"n": 2, "sampling": SAMPLED, "logprobs": {"top": 3}}
    replies = [plain.generate(each, 9, seed=5 + i, **fields) for i, each in enumerate(STUB_PROMPTS)]
    branches = [reply.branches[index] for reply in replies for index in range(2)]
    for completion, branch in zip(batch, branches, strict=True):
        assert_same_tokens(completion, branch.tokens)
        assert completion.index == branch.index
        assert f"FINISH_REASON_{completion.finish_reason.upper()}" == pb.FinishReason.Name(
            branch.finish_reason
        )
    assert batch.texts == [branch.text for branch in branches]
    assert batch.fingerprint == replies[0].fingerprint
    assert batch.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in replies)
    assert batch.usage.completion_tokens == sum(reply.usage.completion_tokens for reply in replies)
    assert pickle.loads(pickle.dumps(batch)) == batch


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        (PENALISED, {"sampling": PENALISED}),
        (RESTRICTED, {"sampling": RESTRICTED}),
        ({"temperature": 0, "top_k": -1, "top_p": None}, {"sampling": {"temperature": 0}}),
        (
            {"temperature": np.float32(0.5), "top_k": np.int64(3)},
            {"sampling": {"temperature": 0.5, "top_k": 3}},
        ),
        (
            {"stop": "a", "include_stop_str_in_output": True, "min_tokens": 2},
            {"stopping": {"strings": ["a"], "include_match": True}, "sampling": {"min_tokens": 2}},
        ),
        ({"stop_token_ids": np.arange(200, 400)}, {"stopping": {"token_ids": range(200, 400)}}),
        (
            {"logprobs_mode": "processed_logits", "return_rows": True, "logprob_token_ids": [9, 4]},
            {"logprobs": {"mode": pb.LOGPROB_MODE_PROCESSED_LOGITS, "row": True, "selected_ids": [9, 4]}},
        ),
        ({"regex": "[a-e]{30}", "json_object": False}, {"constraint": {"regex": "[a-e]{30}"}}),
        ({"choice": ["yes", "no"]}, {"constraint": {"choice": {"texts": ["yes", "no"]}}}),
        ({"json_schema": {"enum": [1, "é"]}}, {"constraint": {"json_schema": '{"enum": [1, "é"]}'}}),
        ({"first_index": 7, "prediction": "the", "tools": []}, {"first_index": 7}),
        ({"n": 3, "best_of": 8}, {"n": 3, "best_of": 8}),
    ],
)
def test_options_mean_the_schemas_fields(client, plain, options, fields):
    batch = client.generate(IDS, seed=3, max_tokens=12, **options)
    reply = plain.generate(IDS, 12, seed=3, **{"logprobs": {}} | fields)
    for completion, branch in zip(batch, reply.branches.values(), strict=True):
        assert_same_tokens(completion, branch.tokens)
        assert (completion.text, completion.index) == (branch.text, branch.index)


def test_no_field_of_the_schema_is_out_of_reach():
    def leaves(descriptor, prefix=""):
        for field in descriptor.fields:
            if field.name in ("prompt", "chat", "sampling", "stopping", "logprobs", "constraint", "tools"):
                yield from leaves(field.message_type, f"{prefix}{field.name}.")
            else:
                yield prefix + field.name

    inputs = {"prompt.text", "prompt.token_ids", "prompt.chat.messages", "prompt.chat.prefix_token_ids"}
    inputs |= {"tools.choice", "tools.required_name"}  # tool_choice sets either.
    for request, options, own in [
        (pb.GenerateRequest, lc.GenerateOptions, {"seed", "resume_token_ids"}),
        (pb.ScoreRequest, lc.ScoreOptions, {"items"}),
    ]:
        reached = {_options.PATHS.get(name, name) for name in options.__annotations__} - {"tools"}
        assert reached | inputs | own == set(leaves(request.DESCRIPTOR))
    for result, message in [
        (lc.ModelInfo, pb.GetModelResponse),
        (lc.Limits, pb.Limits),
        (lc.Usage, pb.Usage),
    ]:
        assert {field.name for field in dataclasses.fields(result)} == set(message.DESCRIPTOR.fields_by_name)


def test_samples_are_independent_and_a_run_can_be_repeated(client):
    def run(prompts, seed, **options):
        return client.generate(prompts, seed=seed, max_tokens=12, temperature=2, **ENDLESS, **options)

    first, second = run([IDS] * 4, 1, n=2), run([IDS] * 4, 2, n=2)
    assert len({tuple(ids) for ids in first.token_ids + second.token_ids}) == 16
    assert run([IDS] * 4, 1, n=2) == first
    assert first != second
    assert run([IDS] * 2, 1, n=2)[:] == first[:4]
    assert run(IDS, first[5].seed, first_index=first[5].index)[0] == first[5]
    # A run must be repeatable with a later release too: these are SHA-256's first 53 bits, of "1 1".
    assert (first[0].seed, first[2].seed) == (1, 71810011652324)

    unseeded = run([IDS] * 2, None)
    assert unseeded != run([IDS] * 2, None)
    assert unseeded == run([IDS] * 2, unseeded[0].seed)


def test_one_prompt_is_told_from_many(client):
    def run(prompts):
        return client.generate(prompts, seed=1, max_tokens=3)

    for prompt in [*PROMPTS, np.array(IDS), tuple(IDS), list(np.array(IDS, np.int32))]:
        assert run(prompt) == run([prompt])
    assert run(np.array([IDS, IDS])) == run(iter([IDS, IDS])) == run([np.array(IDS)] * 2)
    empty = run([])
    assert (len(empty), empty.fingerprint, empty.mask().shape) == (0, "", (0, 0))


def test_a_batch_is_padded_on_either_side(client):
    batch = client.generate([IDS] * 6, seed=1, max_tokens=20, stop_token_ids=range(300, 400), top_logprobs=2)
    lengths = [len(ids) for ids in batch.token_ids]
    assert len(set(lengths)) > 2
    for side, edge in [("right", 0), ("left", -1)]:
        mask = batch.mask(side)
        assert mask.sum(axis=1).tolist() == lengths
        assert mask[:, edge].all()
        for name in ("token_ids", "raw_logprobs", "unfiltered_logprobs", "top_values"):
            padded, joined = batch.padded(name, -7, side), np.concatenate([getattr(c, name) for c in batch])
            assert padded.shape[:2] == (6, max(lengths))
            np.testing.assert_array_equal(padded[mask], joined, strict=True)
            assert (padded[~mask] == -7).all()


def test_asking_for_plain_logprobs_tells_which_kind_to_take(client):
    batch = client.generate(IDS, max_tokens=1)
    with pytest.raises(AttributeError, match="most trainers compute unfiltered_logprobs"):
        batch.padded("logprobs")
    assert not hasattr(batch[0], "logprobs")


def test_unfiltered_logprobs_are_a_softmax_of_the_tempered_logits(client):
    options = {"temperature": 0.7, "top_k": 5, "regex": "[a-z ]*", "logprobs_mode": "raw_logits"}
    (result,) = client.generate(IDS, seed=1, max_tokens=12, return_rows=True, **options)
    logits = result.rows.astype(np.float64) / 0.7
    expected = logits[np.arange(len(logits)), result.token_ids] - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose(result.unfiltered_logprobs, expected, atol=1e-5, rtol=0)
    assert np.abs(result.processed_logprobs - expected).max() > 0.1


def test_a_stream_has_the_parts_of_the_same_choices(either):
    options = {"n": 2, "seed": 4, "max_tokens": 100, "prompt_logprobs_from": 0} | ENDLESS
    parts = list(either.stream(CHAT, **options))
    for whole in either.generate(CHAT, **options):
        own = [part for part in parts if part.index == whole.index]
        assert "".join(part.text for part in own) == whole.text
        assert bits(np.concatenate([part.raw_logprobs for part in own])) == bits(whole.raw_logprobs)
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
        assert own[0].prompt == whole.prompt


@pytest.mark.parametrize("kind", CLIENTS)
def test_leaving_a_stream_cancels_its_request(serve, tiny, kind):
    server = serve(tiny(WIDE_MODEL), draft="none")
    cancelled = metrics(server.http_url)['requests_total{outcome="cancelled"}']
    client = CLIENTS[kind](server.grpc_address)
    stream = client.stream(IDS, max_tokens=1000, return_rows=True, **ENDLESS)
    assert next(stream).rows.shape[1] == WIDE_MODEL.vocabulary
    stream.close()
    wait_for_metric(server, 'requests_total{outcome="cancelled"}', cancelled + 1)
    client.close()


def test_a_chat_with_tools_takes_two_turns(serve, tmp_path):
    server = serve(write_format_model(tmp_path))
    schema = {"type": "object", "properties": {"unit": {"enum": ["C"]}}, "required": ["unit"]}
    weather = {"name": "weather", "parameters": schema | {"additionalProperties": False}, "strict": True}
    tools = {"tools": [{"type": "function", "function": weather}, {"name": "time"}]}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    with lc.Client(server.grpc_address) as client:
        (reply,) = client.generate(
            CHAT,
            seed=1,
            max_tokens=900,
            logit_bias={marker_ids("hermes")["</think>"]: 4.5},
            tool_choice={"type": "function", "function": {"name": "weather"}},
            **tools | thinking,
        )
        (call,) = reply.tool_calls
        assert (reply.finish_reason, call.name, json.loads(call.arguments)) == (
            "tool_calls",
            "weather",
            {"unit": "C"},
        )
        closer = reply.token_ids.tolist().index(marker_ids("hermes")["</think>"])
        assert reply.is_reasoning[: closer + 1].all()
        assert not reply.is_reasoning[-1]

        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": [{"type": "text", "text": "30"}],
            "name": None,
        }
        later = [*CHAT, reply.message, result]
        text = client.detokenize(client.tokenize(later, **tools)[0])
        assert f"<think>\n{reply.reasoning}\n</think>" in text
        assert '{"name": "weather", "arguments": {"unit": "C"}}' in text
        assert text.endswith("tool\n30<|im_end|>\n<|im_start|>assistant\n")

        prefix = np.concatenate([*client.tokenize(CHAT, **tools | thinking), reply.token_ids])
        (ids,) = client.tokenize(lc.Chat(later, prefix), **tools)
        assert ids[: len(prefix)].tolist() == prefix.tolist()


def test_routed_experts_have_the_models_shape(serve, tiny):
    server = serve(tiny(families.model("glm4_moe")), draft="none", no_prefix_cache=True)
    reply = server.generate(IDS, 5, seed=1, return_routed_experts=True)
    with lc.Client(server.grpc_address) as client:
        (result,) = client.generate(IDS, seed=1, max_tokens=5, return_routed_experts=True)
    joined = np.concatenate([result.prompt.routed_experts, result.routed_experts])
    expected = routing([*reply.prompt_tokens, *reply.only.tokens], server.get_model().experts)
    np.testing.assert_array_equal(joined, expected, strict=True)


# ---- Other calls


def test_scoring_gives_the_bits_of_generating(either):
    def as_tokens(result):
        return lc.Tokens(*(getattr(result, field.name) for field in dataclasses.fields(lc.Tokens)))

    options = PENALISED | {"top_logprobs": 2, "return_pieces": True}
    batch = either.generate(PROMPTS, n=3, seed=1, max_tokens=9, **options)
    scores = either.score(PROMPTS, batch.token_ids, **options)
    for score, completion in zip(scores, batch, strict=True):
        assert as_tokens(score) == as_tokens(completion)
        assert score.logprob == pytest.approx(score.raw_logprobs.sum(dtype=np.float64), abs=1e-9)
        assert score.is_greedy == (score.ranks == 1).all()
        assert [len(pieces) for pieces in score.top_pieces] == [2] * len(score.token_ids)
    assert (scores.usage.prompt_tokens, scores.fingerprint) == (batch.usage.prompt_tokens, batch.fingerprint)


def test_a_prompt_alone_is_scored_from_its_start(client, plain):
    (whole,), (tail,) = client.score(IDS), client.score(IDS[:1], IDS[1:])
    assert whole.prompt.token_ids.tolist() == IDS
    assert np.isnan(whole.prompt.raw_logprobs[0])
    assert bits(whole.prompt.raw_logprobs[1:]) == bits(tail.raw_logprobs)
    assert_same_tokens(client.score(IDS, ["yes", "no"])[1], plain.score(IDS, "no").only.tokens)


def test_a_teacher_is_asked_for_each_tokens_own_ids(client):
    batch = client.generate(IDS, n=2, seed=1, max_tokens=6, top_logprobs=4)
    scores = client.score(IDS, batch.token_ids, selected_ids=[each.top_ids for each in batch])
    assert scores.padded("selected_values").tobytes() == batch.padded("top_values").tobytes()


def test_classifying(either, serve, tmp_path):
    server = serve(Classifier().write(tmp_path))
    expected = classify(server, *STUB_PROMPTS)
    with lc.Client(server.grpc_address) as client:
        result = client.classify(PROMPTS)
        np.testing.assert_array_equal(result.logits, logits_of(expected), strict=True)
        assert result.probabilities.tolist() == [list(each.probabilities) for each in expected.results]
        assert result.prompt_tokens.tolist() == [each.prompt_tokens for each in expected.results]
        assert result.fingerprint == expected.fingerprint
        assert client.classify(IDS, truncate_prompt_tokens=5) == client.classify(IDS[-5:])
        assert client.classify([]).logits.shape == (0, len(client.model_info().labels))
        with pytest.raises(lc.InvalidRequest, match=r"^prompt 1: prompt\b"):
            client.classify([IDS, [10**6]])
    with pytest.raises(lc.Unsupported):
        either.classify(IDS)


def test_a_classified_chat_may_have_tools_and_a_generation_prompt(serve, tmp_path):
    folder = Classifier().write(tmp_path)
    (folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y') }}{{ tools | tojson }}{{ messages[-1].content }}"
        "{% if add_generation_prompt %} So:{% endif %}"
    )
    tools = [{"name": "weather", "parameters": {"type": "object"}}]
    with lc.Client(serve(folder).grpc_address) as client:
        results = []
        for options in {}, {"bare": False}, {"tools": tools}, {"time_unix_seconds": 0}:
            results.append(result := client.classify(CHAT, **options))
            again = {"bare": True, "time_unix_seconds": result.time_unix_seconds} | options
            assert result == client.classify(client.tokenize(CHAT, **again))
        assert len({result.logits.tobytes() for result in results}) == 4
        assert results[-1].time_unix_seconds == 0


def test_tokenizing_and_the_models_description(either, plain):
    assert [ids.tolist() for ids in either.tokenize(PROMPTS)] == [plain.tokenize(p) for p in STUB_PROMPTS]
    assert either.tokenize(CHAT, bare=True)[0].tolist() == plain.tokenize(STUB_PROMPTS[2], bare=True)
    assert either.detokenize(either.tokenize("héllo \0")[0], skip_special_tokens=True) == "héllo \0"
    info = either.wait_until_ready()
    assert (info.fingerprint, info.vocabulary_size) == (plain.get_model().fingerprint, VOCABULARY)
    assert (info.limits.context_tokens, info.experts, info.dtype) == (1024, None, "bf16")
    assert json.loads(json.dumps(dataclasses.asdict(info)))["eos_token_ids"] == [2]


# ---- Errors


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        (IDS, {"top_p": 3}, lc.InvalidRequest, "sampling.top_p: "),
        (IDS, {"max_tokens": -1}, lc.InvalidRequest, "max_tokens: "),
        (IDS, {"temperature": "hot"}, lc.InvalidRequest, "temperature: "),
        (IDS, {"logprobs_mode": "raw"}, lc.InvalidRequest, "logprobs_mode: 'raw' is not one of raw_logprobs"),
        (IDS, {"regex": "a", "choice": ["a"]}, lc.InvalidRequest, "choice: not with regex"),
        (IDS, {"allowed_token_ids": []}, lc.InvalidRequest, "allowed_token_ids: allows no token"),
        (IDS, {"chat_template_kwargs": {"a": 1}}, lc.InvalidRequest, "chat_template_kwargs: needs a list"),
        (IDS, {"seed": -1}, lc.InvalidRequest, "seed: must be from 0"),
        (IDS, {"seed": 1.5}, lc.InvalidRequest, "seed: "),
        (IDS, {"seed": [1, 2]}, lc.InvalidRequest, "seed: 2 seeds for 1 prompts"),
        (
            IDS,
            {"max_token": 1},
            TypeError,
            "unexpected keyword argument 'max_token'; did you mean max_tokens",
        ),
        (None, {}, lc.InvalidRequest, "prompts: "),
        (["a", None], {}, lc.InvalidRequest, "prompts[1]: expected text"),
        ([b"bytes"], {}, lc.InvalidRequest, "prompts[0]: expected text"),
        (["a", [-100]], {}, lc.InvalidRequest, "prompts[1]: "),
        (["a", "\ud800"], {}, lc.InvalidRequest, "prompts[1]: "),
        ([[{"content": "a"}]], {}, lc.InvalidRequest, "prompts[0]: lacks 'role'"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, lc.InvalidRequest, "prompts[0]: content of"),
        (["a", "b", [10**6]], {"max_tokens": 1}, lc.InvalidRequest, "prompt 2: prompt.token_ids"),
        (IDS, {"model": "other"}, lc.NotFound, "model: "),
        (IDS, {"fingerprint": "fp_0"}, lc.FingerprintChanged, 'fingerprint: "fp_0", but'),
        (IDS, {"json_schema": {"uniqueItems": True}}, lc.Unsupported, "constraint.json_schema"),
    ],
)
def test_a_bad_argument_is_named(client, prompts, options, error, message):
    with pytest.raises(error) as failure:
        client.generate(prompts, **options)
    assert str(pickle.loads(pickle.dumps(failure.value))).startswith(message)


def test_other_calls_refuse_by_name_too(either):
    for continuations in (["a"] * 4, []):
        with pytest.raises(lc.InvalidRequest, match=r"continuations: \d cannot be shared by 3 prompts"):
            either.score(PROMPTS, continuations)
    with pytest.raises(lc.InvalidRequest, match=r"sampling\.top_p"):
        list(either.stream(IDS, top_p=3))
    with pytest.raises(lc.Unsupported, match="--weights-dir"):
        either.load_weights("step-1")
    with pytest.raises(lc.InvalidRequest, match="HOST:PORT"):
        lc.Client("http://127.0.0.1:8000")
    either.close()
    with pytest.raises(lc.LockstepError, match="closed"):
        either.model_info()


# ---- Sharing a client


def test_all_calls_together_keep_to_the_concurrency(plain):
    lock, full, counts = threading.Lock(), threading.Barrier(3, timeout=60), {"open": 0, "most": 0}

    def count(request, responses, context):
        with lock:
            counts["open"] += 1
            counts["most"] = max(counts.values())
        full.wait()
        held = list(responses)
        with lock:
            counts["open"] -= 1
        yield from held

    with (
        Relay(plain, count) as relay,
        lc.Client(relay.address, concurrency=3) as client,
        ThreadPoolExecutor(3) as threads,
    ):
        batches = list(threads.map(lambda _: client.generate([IDS] * 6, seed=1, max_tokens=2), range(3)))
    assert counts["most"] == 3
    assert batches[0] == batches[1] == batches[2]


def test_tasks_share_a_client_and_a_blocking_one_works_among_them(client, plain):
    async def main():
        async with lc.AsyncClient(plain.grpc_address) as shared:
            batches = await asyncio.gather(*(shared.generate(IDS, seed=s, max_tokens=4) for s in range(20)))
        assert [batch[0] for batch in batches] == client.generate([IDS] * 20, seed=range(20), max_tokens=4)[:]

    asyncio.run(main())


def test_keys_and_mutual_tls(start_server, tiny, tmp_path):
    authority = make_identity(tmp_path, "authority", signs=True)
    own, caller = make_identity(tmp_path, "server", authority), make_identity(tmp_path, "caller", authority)
    (tmp_path / "api").write_text("first-key\n")
    (tmp_path / "admin").write_text("second-key\n")
    flags = {"tls_cert": own.certificate, "tls_key": own.key, "tls_client_ca": authority.certificate}
    flags |= {"api_key_file": tmp_path / "api", "admin_key_file": tmp_path / "admin", "weights_dir": tiny()}
    address = start_server(tiny(), **flags).grpc_address
    tls = lc.Tls(authority.certificate, caller.certificate, caller.key)

    with lc.Client(address, tls=tls, api_key="\ufefffirst-key\r\n", admin_key="second-key") as client:
        assert client.load_weights(tiny()).fingerprint == client.generate(IDS, max_tokens=1).fingerprint
    with lc.Client(address, tls=tls, api_key="second-key", admin_key="first-key") as client:
        with pytest.raises(lc.Unauthenticated):
            client.generate(IDS)
        with pytest.raises(lc.Unauthenticated):
            client.load_weights(tiny())
    for wrong in (False, True, lc.Tls(authority.certificate)):
        with (
            lc.Client(address, tls=wrong, api_key="first-key", patience=0) as client,
            pytest.raises(lc.Unavailable),
        ):
            client.model_info()
