"""Real models, served by name: right values, and the same bits with a real draft model."""

import math

import numpy as np
import pytest
from transformers import AutoTokenizer

from golden import cases
from support import published
from support.api import pb
from support.chat_reference import TIME_UNIX_SECONDS, render, turns
from support.examples import (
    GREEDY,
    SAMPLED,
    assert_accepted_and_rejected,
    draft_counts,
    endless_request,
    refused,
)
from support.files import edit_json, read_json, read_tensors, write_tensors
from support.published import DISTILGPT2, GPT2, SMOL_135M, SMOL_135M_INSTRUCT, SMOL_360M_INSTRUCT
from support.sample_texts import FIXED_TEXTS

PROMPTS = [
    "The lock keeper opened the gates, and the boat",
    "def add(a, b):\n    return a + b\n\ndef subtract(a, b):\n    return a - b\n\ndef",
]


@pytest.fixture
def gpt2(serve):
    return serve(GPT2, draft="none", no_prefix_cache=True)


def requests(max_tokens=16):
    return [
        endless_request(prompt, max_tokens, sampling=sampling, logprobs={"top": 20, "prompt_from": 3})
        for prompt, sampling in zip(PROMPTS, (SAMPLED, GREEDY), strict=True)
    ]


def check_same_bits(plain, server):
    expected = [plain.run(request) for request in requests()]
    replies = server.run_together(requests())
    assert replies == expected
    assert server.run(requests()[0]) == expected[0]
    assert_accepted_and_rejected(replies)


def test_gpt2_agrees_with_transformers(gpt2):
    cases.check_all(gpt2, read_json(cases.expected_path("gpt2-124m")))


@pytest.mark.parametrize(
    ("draft", "flags"), [(DISTILGPT2, {"threads": 2}), ("self", {"max_batch_tokens": 9})]
)
def test_gpt2_with_a_drafter(gpt2, start_server, draft, flags):
    check_same_bits(gpt2, start_server(GPT2, draft=draft, draft_tokens=3, **flags))


def test_gpt2_scores_a_full_context_and_refuses_a_longer_one(gpt2):
    ids = list(range(1000, 2024))
    (last,) = gpt2.score(ids, logprobs={"prompt_from": 1023}).prompt_tokens
    assert (last.position, last.id) == (1023, 2023)
    assert -math.inf < last.logprobs.raw < 0
    with refused("prompt"):
        gpt2.score([*ids, 5], logprobs={"prompt_from": 1023})


def test_whole_rows_pass_through_a_stock_client(gpt2):
    options = {"row": True, "prompt_from": 1, "top": 1024, "pieces": True}
    reply = gpt2.score(list(range(1000, 1065)), list(range(3000, 3064)), logprobs=options)
    rows = np.array([token.row for token in reply.prompt_tokens + reply.only.tokens], dtype=np.float64)
    assert rows.shape == (128, 50257)
    cases.assert_close(np.exp(rows).sum(axis=1), 1, 1e-4)


def test_pieces_are_bytes_and_not_repaired_text(gpt2):
    ids = [172, 253, 246, 232, 188]
    assert [token.piece for token in gpt2.score("a", ids).only.tokens] == [
        b"\xf0",
        b"\x9f",
        b"\x98",
        b"\x8a",
        b"\0",
    ]
    assert gpt2.detokenize(ids) == "😊\0"
    assert gpt2.detokenize(ids[:2]) == "\ufffd"
    last = gpt2.generate("a", 4, seed=0, resume_token_ids=ids[:3], sampling={"logit_bias": {232: 100}}).only
    assert (last.ids, last.text) == ([232], "😊")
    assert gpt2.generate("a", 2, sampling={"logit_bias": {188: 100}}).only.text == "\0\0"


def test_gpt2_refuses_a_draft_with_another_tokenizer(failed_start):
    assert "tokenizer" in failed_start(GPT2, draft=SMOL_135M_INSTRUCT)


@pytest.mark.full
def test_gpt2_and_a_padded_copy_draft_for_each_other(gpt2, start_server, tmp_path):
    source = published.folder(GPT2)
    for path in source.glob("*.json"):
        (tmp_path / path.name).symlink_to(path)
    tensors = read_tensors(source)
    # Copies of a token that is never likely.
    tensors["wte.weight"] = np.concatenate([tensors["wte.weight"], tensors["wte.weight"][[188] * 47]])
    write_tensors(tmp_path, tensors)
    edit_json(tmp_path / "config.json", vocab_size=50304)
    request = requests()[1]
    for target, draft, plain in [
        (GPT2, tmp_path, gpt2),
        (tmp_path, GPT2, start_server(tmp_path, draft="none")),
    ]:
        reply = start_server(target, draft=draft, draft_tokens=3).run(request)
        assert reply == plain.run(request)
        assert reply.usage.accepted_draft_tokens > 8


def test_smollm2_agrees_with_transformers_and_answers_a_chat(start_server):
    server = start_server(SMOL_135M_INSTRUCT, threads=None)
    cases.check_all(server, read_json(cases.expected_path("smollm2-135m-instruct")))
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    answer = server.generate({"chat": chat}, 200, sampling=GREEDY).only
    assert "Paris" in answer.text
    assert answer.finish_reason == pb.FINISH_REASON_END_OF_SEQUENCE


@pytest.mark.full
@pytest.mark.parametrize("name", ["granite-3.1-1b-a400m-instruct", "olmo-2-1b-instruct"])
def test_a_larger_model_as_published(start_server, name):
    model = cases.PUBLISHED_MODELS[name]
    server = start_server(model, threads=None, draft="none", max_context=1024, kv_cache_tokens=4096)
    assert "warning" not in server.log
    cases.check_all(server, read_json(cases.expected_path(name)))

    tokenizer = AutoTokenizer.from_pretrained(published.folder(model))
    for text in FIXED_TEXTS:
        assert server.tokenize(text) == tokenizer.encode(text)
    question = turns("user", "What is the capital of France?")
    for messages in (turns("system", "Be brief.", "user", "Hi", "assistant", "Hello.") + question, question):
        chat = {"messages": messages, "time_unix_seconds": TIME_UNIX_SECONDS}
        rendered = render(tokenizer, messages, add_generation_prompt=True)
        assert server.tokenize({"chat": chat}) == tokenizer.encode(rendered, add_special_tokens=False)
    answer = server.generate({"chat": chat}, 200, sampling=GREEDY).only
    assert "Paris" in answer.text
    assert answer.finish_reason == pb.FINISH_REASON_END_OF_SEQUENCE

    expected = [server.run(request) for request in requests()]
    server.stop()
    flags = {"tensor_parallel": 2, "draft_tokens": 3, "max_context": 1024, "kv_cache_tokens": 4096}
    replies = start_server(model, draft="self", **flags).run_together(requests())
    assert replies == expected
    assert draft_counts(replies)[0] > 0


def test_smollm2_with_its_smaller_sibling_as_drafter(start_server):
    plain = start_server(SMOL_360M_INSTRUCT, draft="none")
    check_same_bits(plain, start_server(SMOL_360M_INSTRUCT, draft=SMOL_135M, draft_tokens=3, threads=2))
