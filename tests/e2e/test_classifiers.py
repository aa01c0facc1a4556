"""Reward models and classifiers give transformers' scores, with the same bits however they are asked."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import numpy as np
import pytest

import families
from golden import classifier_cases
from golden.cases import TOLERANCE_NATS
from golden.classifier_cases import MODELS, PROMPTS
from support import published, quantized
from support.admin import load, status_of
from support.classifiers import Classifier, bits_of, classify, classify_request, logits_of
from support.examples import refused
from support.faults import kill_workers, steps_held, wait_until_ready
from support.files import edit_json, read_json, read_tensors, write_json, write_tensors
from support.http_api import exchange, post
from support.marks import full, full_unless
from support.observing import metrics, request_records, wait_for_metric
from support.quantized.folder import editing
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID, prompt_ids

CROWD = [prompt_ids(length, seed) for seed in range(3) for length in (1, 15, 16, 17, 33, 200)]
CHAT = [{"role": "user", "content": "Is it so?"}, {"role": "assistant", "content": "It is."}]
PRECONDITION = grpc.StatusCode.FAILED_PRECONDITION


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Classifier().write(tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def server(serve, folder):
    return serve(folder)


def alone(server, prompts, **fields):
    return [bits_of(classify(server, prompt, **fields))[0] for prompt in prompts]


def assert_near(logits, expected):
    assert logits.shape == np.shape(expected)
    assert np.abs(logits - expected).max() < TOLERANCE_NATS


# ---- Numbers


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_transformers(start_server, tmp_path, name):
    server = start_server(MODELS[name].write(tmp_path), **dict(getattr(MODELS[name].decoder, "flags", ())))
    reply = classify(server, *PROMPTS)
    assert_near(logits_of(reply), classifier_cases.expected(name))
    assert [result.prompt_tokens for result in reply.results] == [len(prompt) for prompt in PROMPTS]
    assert reply.usage.prompt_tokens == sum(map(len, PROMPTS))
    assert reply.fingerprint == server.get_model().fingerprint


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_multimodal_wrapper_is_its_text_part(start_server, tmp_path, kind):
    config = read_json(MODELS[f"{kind}_text"].write(tmp_path) / "config.json")
    outer = {
        "architectures": [f"{kind.title()}ForSequenceClassification"],
        "id2label": config.pop("id2label"),
    }
    write_json(tmp_path / "config.json", outer | {"model_type": kind, "text_config": config})
    tensors = read_tensors(tmp_path)
    write_tensors(
        tmp_path, {name.replace("model.", "model.language_model."): tensors[name] for name in tensors}
    )
    assert_near(
        logits_of(classify(start_server(tmp_path), *PROMPTS)), classifier_cases.expected(f"{kind}_text")
    )


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize(
    ("labels", "problem", "activation"),
    [
        (3, None, lambda logits: np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)),
        (1, None, sigmoid),
        (3, "multi_label_classification", sigmoid),
        (1, "regression", lambda logits: logits),
    ],
)
def test_probabilities_follow_the_kind_of_problem(start_server, tmp_path, labels, problem, activation):
    reply = classify(start_server(Classifier(labels=labels).write(tmp_path, problem_type=problem)), *PROMPTS)
    expected = activation(logits_of(reply).astype(np.float64))
    np.testing.assert_allclose([result.probabilities for result in reply.results], expected, rtol=1e-5)


def test_padding_is_that_of_the_configuration(start_server, tmp_path, server):
    """Without the key, Llama has none, and Gemma pads with 0."""
    ids, padded = prompt_ids(5), [*prompt_ids(5), EOS_ID]
    assert len(np.unique(logits_of(classify(server, ids, padded)), axis=0)) == 1
    unpadded = start_server(Classifier().write(tmp_path / "llama", "pad_token_id"))
    assert len(np.unique(logits_of(classify(unpadded, ids, padded)), axis=0)) == 2
    assert unpadded.get_model().fingerprint != server.get_model().fingerprint
    gemma = start_server(MODELS["gemma3_text"].write(tmp_path / "gemma", "pad_token_id"))
    assert len(np.unique(logits_of(classify(gemma, ids, [*ids, 0])), axis=0)) == 1


def test_labels_have_their_names_or_those_of_transformers(start_server, tmp_path, server):
    assert server.get_model().labels == ["class 0", "class 1", "class 2"]
    unnamed = start_server(Classifier(labels=2).write(tmp_path, "id2label"))
    assert unnamed.get_model().labels == ["LABEL_0", "LABEL_1"]


def test_more_labels_than_tokens(start_server, tmp_path):
    model = Classifier(labels=1500)
    server = start_server(model.write(tmp_path))
    few = logits_of(classify(start_server(Classifier().write(tmp_path / "few")), *PROMPTS))
    assert np.array_equal(logits_of(classify(server, *PROMPTS))[:, :3], few)
    with refused("prompts"):
        classify(server, *[[5]] * 334)


@pytest.mark.full
def test_a_reward_model_that_transformers_saved(start_server, tmp_path):
    import torch
    import transformers

    from golden.make_classifiers import logits_of as reference_logits

    source = published.folder(published.SMOL_135M_INSTRUCT)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=1, dtype=torch.float32
    )
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    text = "A reward that moves with its batch is noise."
    prompts = [tokenizer.apply_chat_template(CHAT)["input_ids"], tokenizer(text)["input_ids"]]
    reply = classify(start_server(tmp_path), {"chat": {"messages": CHAT}}, text)
    assert_near(logits_of(reply), reference_logits(model.eval(), prompts))


# ---- The promise


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"tensor_parallel": 2, "max_batch_tokens": 7},
        {"max_context": 200, "kv_cache_tokens": 208, "plan_ahead": "always"},
        full({"tensor_parallel": 4}),
    ],
    ids=str,
)
def test_same_bits_alone_in_a_batch_and_from_the_cache(serve, start_server, folder, flags):
    expected = alone(serve(folder, no_prefix_cache=True), CROWD)
    server = start_server(folder, **flags)
    assert bits_of(classify(server, *CROWD)) == expected
    with ThreadPoolExecutor(3) as callers:
        replies = list(callers.map(lambda step: classify(server, *CROWD[::step]), (1, -1, 2)))
    assert [bits_of(reply) for reply in replies] == [expected, expected[::-1], expected[::2]]
    classify(server, CROWD[-1])
    assert classify(server, CROWD[-1]).usage.cached_prompt_tokens == 192
    assert classify(server, CROWD[-1], cache_salt="mine").usage.cached_prompt_tokens == 0


@pytest.mark.parametrize(
    "name", full_unless(lambda name: name == "gpt_oss", ["gpt_oss", "gemma3_text", "gpt2", "qwen3_next"])
)
def test_same_bits_when_quantised_and_split(start_server, tmp_path, name):
    flags = {"quantize": "int8", "activations": "int8"}
    expected = alone(start_server(MODELS[name].write(tmp_path), no_prefix_cache=True, **flags), CROWD)
    assert bits_of(classify(start_server(tmp_path, tensor_parallel=2, **flags), *CROWD)) == expected


def test_same_bits_after_a_worker_dies(server, start_server, folder):
    doomed = start_server(folder)
    doomed.workers[0].suspend()
    call = doomed.stub.Classify.future(classify_request(*CROWD))
    wait_for_metric(doomed, "open_requests", len(CROWD))
    kill_workers(doomed)
    assert bits_of(call.result()) == bits_of(classify(server, *CROWD))
    wait_until_ready(doomed)


@pytest.mark.parametrize("ranks", [1, full(2)])
def test_on_the_cuda_emulator(start_server, emulated_dir, tmp_path, ranks):
    """A GPU multiplies in bf16, which moves a logit by about a hundredth of their spread."""
    flags = {"device": "cuda", "max_context": 64, "kv_cache_tokens": 512, "frozen_seconds": 600}
    server = start_server(
        MODELS["qwen3"].write(tmp_path), bin_dir=emulated_dir, max_sequences=4, tensor_parallel=ranks, **flags
    )
    reply = classify(server, *PROMPTS)
    assert np.abs(logits_of(reply) - classifier_cases.expected("qwen3")).max() < 0.15
    assert bits_of(reply) == alone(server, PROMPTS, cache_salt="alone")


def test_new_weights_give_the_bits_of_a_fresh_server(start_server, tmp_path, tiny):
    server = start_server(Classifier().write(tmp_path / "old"), weights_dir=tmp_path)
    old = classify(server, *CROWD)
    fresh = classify(start_server(Classifier(seed=1).write(tmp_path / "new")), *CROWD)
    assert load(server, "new") == fresh.fingerprint != old.fingerprint
    assert bits_of(classify(server, *CROWD)) == bits_of(fresh) != bits_of(old)
    with refused("fingerprint", PRECONDITION):
        classify(server, [5], fingerprint=old.fingerprint)

    Classifier(labels=2).write(tmp_path / "narrow")
    assert "num_labels: 2, but the served model has 3" in status_of(lambda: load(server, "narrow"))[1]
    TinyModel().write(tmp_path / "generator")
    assert "only the weights may change" in status_of(lambda: load(server, "generator"))[1]


# ---- Prompts


def test_text_and_chats_are_their_tokens(server):
    chat = {"chat": {"messages": CHAT}}
    prompts = ["Some text", chat]
    ids = [server.tokenize("Some text"), server.tokenize(chat, bare=True)]
    assert np.array_equal(logits_of(classify(server, *prompts)), logits_of(classify(server, *ids)))
    opened = classify(server, chat, bare=False).results[0]
    assert opened.prompt_tokens == len(server.tokenize(chat)) > len(ids[1])
    assert opened.HasField("time_unix_seconds")


def test_a_prompt_may_fill_the_context_or_be_cut_to_it(server):
    context = server.get_model().limits.context_tokens
    long = {"token_ids": {"ids": prompt_ids(context + 9)}, "truncation_side": "right"}
    cut = classify(server, long | {"truncate_prompt_tokens": -1})
    assert bits_of(cut) == bits_of(classify(server, prompt_ids(context)))
    _, message = status_of(lambda: classify(server, [5], long))
    assert "maximum context length" in message
    assert message.endswith("(in prompt 1)")


@pytest.mark.parametrize(
    ("path", "prompts"),
    [("prompts", []), ("prompts", [[5]] * 2049), ("prompt", [""]), ("prompt.token_ids", [[9999]])],
)
def test_bad_prompts_are_refused(server, path, prompts):
    with refused(path):
        classify(server, *prompts)


def test_each_kind_of_model_refuses_the_calls_of_the_other(server, plain):
    with refused("model", PRECONDITION):
        classify(plain, [5])
    with refused("model", PRECONDITION):
        server.generate([5], 1)
    with refused("model", PRECONDITION):
        server.score([5], [6])
    with refused("model", grpc.StatusCode.NOT_FOUND):
        classify(server, [5], model="another")
    assert "/classify" in exchange(server, "/v1/completions", {"prompt": "a"})[1]["error"]["message"]


def test_a_cancelled_batch_leaves_nothing_and_each_prompt_is_logged(start_server, folder):
    server = start_server(folder, log_format="json")
    with steps_held(server):
        call = server.stub.Classify.future(classify_request(*CROWD))
        wait_for_metric(server, "open_requests", len(CROWD))
        call.cancel()
        wait_for_metric(server, 'requests_total{outcome="cancelled"}', len(CROWD))
    classify(server, [5])
    wait_for_metric(server, "memory_budget_used_bytes", 0)
    assert metrics(server.http_url)["open_requests"] == 0
    assert [record["kind"] for record in request_records(server)] == ["classify"] * (len(CROWD) + 1)


def test_classifying_counts_prompt_tokens_and_no_others(start_server, folder):
    server = start_server(folder, log_format="json")
    classify(server, prompt_ids(5), prompt_ids(7))
    now = metrics(server.http_url)
    assert [now[f"{kind}_tokens_total"] for kind in ["prompt", "scored", "generated"]] == [12, 0, 0]
    counts = [(record["prompt_tokens"], record["completion_tokens"]) for record in request_records(server)]
    assert sorted(counts) == [(5, 0), (7, 0)]


def test_priority_reaches_every_prompt_on_both_ports(start_server, folder):
    server = start_server(folder, log_format="json")
    assert bits_of(classify(server, [5], [6], priority=-3)) == bits_of(classify(server, [5], [6]))
    post(server, "/classify", input=[[5], [6]], priority=4)
    assert [record.get("priority") for record in request_records(server)] == [-3, -3, None, None, 4, 4]
    assert exchange(server, "/classify", {"input": [5], "priority": "high"})[0] == 400


# ---- HTTP


def test_http_gives_the_bits_of_grpc_as_vllm_spells_them(server):
    reply, expected = post(server, "/classify", input=CROWD), classify(server, *CROWD)
    for index, (item, result) in enumerate(zip(reply["data"], expected.results, strict=True)):
        assert (item["index"], item["num_classes"]) == (index, 3)
        assert item["label"] == f"class {np.argmax(result.logits)}"
        assert np.array_equal(np.float32(item["probs"]), result.probabilities)
        assert np.array_equal(np.float32(item["logits"]), result.logits)
    assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == sum(map(len, CROWD))
    assert (reply["object"], reply["model"]) == ("list", server.get_model().model)
    assert reply["system_fingerprint"] == expected.fingerprint
    assert reply["id"].startswith("classify-")


@pytest.mark.parametrize(
    ("body", "prompts", "fields"),
    [
        ({"input": "Some text"}, ["Some text"], {}),
        ({"input": ["One", "Two"], "user": "Ada"}, ["One", "Two"], {}),
        ({"input": [5, 6]}, [[5, 6]], {}),
        ({"input": [[5, 6, 7], [8]], "truncate_prompt_tokens": 2}, [[6, 7], [8]], {}),
        ({"messages": CHAT}, [{"chat": {"messages": CHAT}}], {}),
        ({"messages": CHAT, "add_generation_prompt": True}, [{"chat": {"messages": CHAT}}], {"bare": False}),
    ],
)
def test_each_form_of_input_and_raw_scores(server, body, prompts, fields):
    reply = post(server, "/classify", use_activation=False, **body)
    expected = logits_of(classify(server, *prompts, **fields))
    assert np.array_equal(np.float32([item["probs"] for item in reply["data"]]), expected)


def test_the_largest_batch_over_http(server):
    reply = post(server, "/classify", input=[[5 + index % 7] for index in range(2048)])
    assert [item["logits"] for item in reply["data"][7:]] == [item["logits"] for item in reply["data"][:-7]]
    assert len(reply["data"]) == 2048


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({}, 400, "input"),
        ({"input": []}, 400, "input"),
        ({"input": ["a", 5]}, 400, "input"),
        ({"input": [[5]] * 2049}, 400, "input"),
        ({"input": [9999]}, 400, "input"),
        ({"input": "a", "messages": CHAT}, 400, "input"),
        ({"input": "a", "padding": "max_length"}, 400, "padding"),
        ({"input": "a", "use_activation": "no"}, 400, "use_activation"),
        ({"input": "a", "model": "another"}, 404, "model"),
        ({"input": "a", "system_fingerprint": "fp_0"}, 409, "system_fingerprint"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_http_refuses_by_name(server, body, status, param):
    given, reply = exchange(server, "/classify", body)
    assert (given, reply["error"]["param"]) == (status, param)


# ---- Folders


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"id2label": {"0": "only"}}, "score.weight"),
        ({"id2label": []}, "id2label"),
        ({"problem_type": "ranking"}, "problem_type"),
        ({"pad_token_id": "pad"}, "pad_token_id"),
        ({"auto_map": {"AutoModelForSequenceClassification": "own.Code"}}, "architectures"),
    ],
)
def test_a_folder_is_refused_by_name(failed_start, tmp_path, settings, words):
    assert words in failed_start(Classifier().write(tmp_path, **settings))


def test_a_classifier_neither_has_a_drafter_nor_is_one(failed_start, folder, tiny):
    assert "--draft: the model is a classifier" in failed_start(folder, draft="self")
    assert "is a classifier, which cannot guess" in failed_start(tiny(), draft=folder)


@pytest.mark.parametrize("family", ["glm4_moe", "granitemoe", "gemma4_text", "qwen3_5_moe_text"])
def test_a_family_that_transformers_has_no_classifier_for(start_server, tmp_path, family):
    """With rows of lm_head as its score, it must give the language model's logits, unscaled and uncapped."""
    decoder = families.model(family).sized(tied=False)
    folder = replace(Classifier(), decoder=decoder, prefix="Any").write(tmp_path / "classifier")
    write_tensors(folder, read_tensors(folder) | {"score.weight": decoder.tensors()["lm_head.weight"][:3]})
    generator = decoder.having(logits_scaling=1, final_logit_softcapping=None).write(tmp_path / "lm")
    options = {"mode": "LOGPROB_MODE_RAW_LOGITS", "selected_ids": [0, 1, 2]}
    (token,) = start_server(generator).score(prompt_ids(9), [5], logprobs=options).only.tokens
    assert classify(start_server(folder), prompt_ids(9)).results[0].logits == token.logprobs.selected.values


@pytest.mark.parametrize("name", ["fp8_block/experts", full("awq"), full("gptq"), full("ct_int4")])
def test_a_quantised_checkpoint_has_the_bits_of_its_twin(start_server, tmp_path, name):
    model, replies = quantized.MODELS[name], []
    for each in (model, model.twin()):
        folder = each.write(tmp_path / str(len(replies)))
        edit_json(folder / "config.json", architectures=["AnyForSequenceClassification"])
        with editing(folder) as tensors:
            head = tensors.pop("lm_head.weight")
            tensors["score.weight"] = head.holding(head.data[:2])
        replies.append(bits_of(classify(start_server(folder), *PROMPTS)))
    assert replies[0] == replies[1]
