"""The OpenAI-compatible API gives what gRPC gives, in OpenAI's shapes."""

import numpy as np
import openai
import pytest
from tokenizers import Tokenizer

from support import published
from support.api import pb
from support.family_tokenizers import family_json
from support.http_api import exchange, openai_client, post
from support.http_chats import joined
from support.scripted_model import write_scripted_model
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID, PIECES, prompt_ids

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "system", "content": "Be short."}, {"role": "user", "content": "café?"}]
MODES = ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.25}
VLLM_SAMPLING = {"top_k": 3, "min_p": 0.01, "repetition_penalty": 1.2, "min_tokens": 12}


def bits(values):
    return np.nan_to_num(np.array(values, dtype=np.float32), neginf=-9999).tobytes()


def ids_of(text):
    return [PIECES.index(bytes([byte])) for byte in text]


@pytest.mark.parametrize("mode", MODES)
def test_official_client_gets_the_bits_of_grpc_in_a_chat(speculating, plain, mode):
    reply = openai_client(speculating).chat.completions.create(
        model=speculating.get_model().model,
        messages=MESSAGES,
        max_completion_tokens=12,
        seed=7,
        n=2,
        logprobs=True,
        top_logprobs=5,
        logit_bias={"70": 2},
        extra_body={"logprobs_mode": mode, **VLLM_SAMPLING},
        **SAMPLING,
    )
    expected = plain.generate(
        {"chat": {"messages": MESSAGES}},
        12,
        seed=7,
        n=2,
        sampling={"logit_bias": {70: 2}, **SAMPLING, **VLLM_SAMPLING},
        logprobs={"top": 5, "pieces": True, "mode": pb.LogprobMode.Value(f"LOGPROB_MODE_{mode.upper()}")},
    )
    assert reply.system_fingerprint == expected.fingerprint
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.usage.prompt_tokens, 24)
    assert [choice.index for choice in reply.choices] == [0, 1]
    for choice in reply.choices:
        branch = expected.branches[choice.index]
        assert (choice.message.role, choice.message.content) == ("assistant", branch.text)
        for entry, token in zip(choice.logprobs.content, branch.tokens, strict=True):
            assert (bytes(entry.bytes), bits([entry.logprob])) == (token.piece, bits([token.logprobs.value]))
            assert [bytes(each.bytes) for each in entry.top_logprobs] == token.logprobs.top.pieces
            assert bits([each.logprob for each in entry.top_logprobs]) == bits(token.logprobs.top.values)


@pytest.mark.parametrize(
    "prompts", [["one", "two é"], [prompt_ids(5), prompt_ids(40, 1)]], ids=["text", "ids"]
)
def test_official_client_gets_the_bits_of_grpc_for_a_batch(speculating, plain, prompts):
    reply = openai_client(speculating).completions.create(
        model=speculating.get_model().model,
        prompt=prompts,
        n=2,
        best_of=4,
        seed=3,
        echo=True,
        logprobs=0,
        extra_body={"top_k": -1, "return_token_ids": True},
    )
    expected = [
        plain.generate(prompt, 16, n=2, best_of=4, seed=3, logprobs={"prompt_from": 0}) for prompt in prompts
    ]
    pairs = [(each.prompt_tokens, branch) for each in expected for branch in each.branches.values()]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    for choice, (prompt_tokens, branch) in zip(reply.choices, pairs, strict=True):
        assert (choice.prompt_token_ids, choice.token_ids) == (
            [token.id for token in prompt_tokens],
            branch.ids,
        )
        first, *values = choice.logprobs.token_logprobs
        assert first is None
        assert bits(values) == bits([token.logprobs.raw for token in prompt_tokens[1:] + branch.tokens])
        assert choice.text.endswith(branch.text)
    assert reply.usage.completion_tokens == sum(each.usage.completion_tokens for each in expected)


def test_official_client_streams_and_lists_models(plain):
    client = openai_client(plain)
    (model,) = client.models.list().data
    assert (model.id, model.max_model_len) == (plain.get_model().model, 1024)
    assert client.models.retrieve(model.id) == model
    request = {"model": model.id, "messages": MESSAGES, "max_tokens": 20, "seed": 1, "logprobs": True}
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot
    whole = client.chat.completions.create(**request)
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].logprobs.content == whole.choices[0].logprobs.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    with pytest.raises(openai.NotFoundError, match="other"):
        client.chat.completions.create(model="other", messages=MESSAGES)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(("stop", "text", "reason"), [("bcx", "abcdef", "stop"), ("cde", "ab", "stop")])
def test_streamed_and_plain_replies_are_the_same(serve, tmp_path_factory, path, stop, text, reason):
    folder = tmp_path_factory.getbasetemp() / "alphabet"
    if not folder.exists():
        write_scripted_model(folder, [*ids_of(b"\nabcdef"), EOS_ID])
    server = serve(folder, draft="none")
    body = {"messages": MESSAGES, "logprobs": True} if path == CHAT else {"prompt": "\n", "logprobs": 2}
    body |= {"temperature": 0, "stop": stop, "n": 2, "return_token_ids": True}
    whole, events = post(server, path, **body), post(server, path, stream=True, **body)
    for choice in whole["choices"]:
        streamed = joined(
            [part for event in events for part in event["choices"] if part["index"] == choice["index"]]
        )
        if path == CHAT:
            streamed["message"] = streamed.pop("delta")
        assert streamed == choice
        assert (choice["message"]["content"] if path == CHAT else choice["text"]) == text
        assert choice["finish_reason"] == reason
        # The token that ends the output has its entry too.
        entries = choice["logprobs"]["content" if path == CHAT else "tokens"]
        assert len(entries) == len(choice["token_ids"]) == (7 if text == "abcdef" else 5)


def test_every_event_can_carry_the_usage_so_far(plain):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True, "stream": True, "stream_options": options}
    assert [event["usage"]["total_tokens"] for event in post(plain, COMPLETIONS, **body)] == [3, 4, 5, 5]


def test_greedy_processed_logprobs_are_zero_and_then_minus_9999(serve, tiny):
    server = serve(tiny(), draft="none", logprobs_mode="processed_logprobs")
    body = {"messages": MESSAGES, "max_tokens": 3, "temperature": 0, "logprobs": True, "top_logprobs": 20}
    for entry in post(server, CHAT, **body)["choices"][0]["logprobs"]["content"]:
        assert [repr(each["logprob"]) for each in entry["top_logprobs"]] == ["0.0"] + ["-9999.0"] * 19
    raw = post(server, CHAT, logprobs_mode="raw_logprobs", **body)["choices"][0]["logprobs"]["content"]
    assert all(-9999 < each["logprob"] < 0 for each in raw[0]["top_logprobs"])


@pytest.mark.parametrize("extra", [{}, {"top_logprobs": None}, {"top_logprobs": 0}])
def test_no_alternatives_is_not_no_logprobs(plain, extra):
    reply = post(plain, CHAT, messages=MESSAGES, max_tokens=2, ignore_eos=True, logprobs=True, **extra)
    assert [entry["top_logprobs"] for entry in reply["choices"][0]["logprobs"]["content"]] == [[], []]
    assert post(plain, CHAT, messages=MESSAGES, max_tokens=2, **extra)["choices"][0]["logprobs"] is None


def test_alternatives_are_sorted_and_the_drawn_token_follows_them(plain):
    body = {"prompt": "x", "max_tokens": 40, "ignore_eos": True, "temperature": 2, "seed": 1}
    logprobs = post(plain, COMPLETIONS, logprobs=5, **body)["choices"][0]["logprobs"]
    for token, value, top in zip(
        logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True
    ):
        assert list(top.values()) == sorted(top.values(), reverse=True)
        assert top[token] == value
        assert len(top) == 5 + (token not in list(top)[:5])
    assert {len(top) for top in logprobs["top_logprobs"]} == {5, 6}


def test_no_two_alternatives_share_a_name(serve, tiny):
    server = serve(tiny(vocabulary=512), draft="none")  # Half characters, and padding without any bytes.
    reply = post(server, COMPLETIONS, prompt="x", max_tokens=1, logprobs=512)
    (top,) = reply["choices"][0]["logprobs"]["top_logprobs"]
    assert len(top) == 512
    assert {"bytes:\\xe2", "token_id:511", "\0"} <= top.keys()


def test_bytes_are_the_tokens_own(serve):
    server = serve(published.GPT2, draft="none")
    reply = post(
        server, COMPLETIONS, prompt=[172, 253, 246, 232, 188, 64], max_tokens=0, echo=True, logprobs=0
    )
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("\U0001f60a\0a", "length")
    assert choice["logprobs"]["tokens"] == [
        "bytes:\\xf0",
        "bytes:\\x9f",
        "bytes:\\x98",
        "bytes:\\x8a",
        "\0",
        "a",
    ]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 0, 1, 2]


@pytest.mark.parametrize("echo", [True, False])
def test_offsets_count_characters_from_the_start_of_the_prompt(plain, echo):
    prompt = "déjà vu"
    letters = {str(token): 100 for token in ids_of(b"xyz")}
    (choice,) = post(plain, COMPLETIONS, prompt=prompt, echo=echo, logprobs=0, logit_bias=letters)["choices"]
    text = choice["text"] if echo else prompt + choice["text"]
    assert text.startswith(prompt)
    assert choice["logprobs"]["text_offset"][-16:] == list(range(len(prompt), len(prompt) + 16))
    for token, offset in zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True):
        assert text[offset] in "éà" if token.startswith("bytes:") else text.startswith(token, offset)


@pytest.mark.parametrize("family", ["llama2", "mistral"])
def test_sentencepiece_keeps_its_spaces_and_has_one_bos(start_server, tmp_path, family):
    library = Tokenizer.from_str(family_json(family))
    vocabulary, word = library.get_vocab_size(), library.token_to_id("▁row")
    folder = TinyModel(layers=1, vocabulary=vocabulary).write(tmp_path)
    (folder / "tokenizer.json").write_text(family_json(family))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    server = start_server(folder, draft="none")

    body = {"max_tokens": 1, "logit_bias": {str(word): 100}, "return_token_ids": True}
    (choice,) = post(server, COMPLETIONS, prompt="é row", echo=True, logprobs=vocabulary, **body)["choices"]
    assert choice["text"] == library.decode([*library.encode("é row").ids, word]) == "é row row"
    assert choice["logprobs"]["tokens"][-2:] == [" row", " row"]
    assert choice["logprobs"]["text_offset"][:2] + choice["logprobs"]["text_offset"][-2:] == [0, 0, 1, 5]
    # "t" is both a token and a byte, and " t" is a third.
    top = choice["logprobs"]["top_logprobs"][-1]
    assert len(top) == vocabulary
    assert {"t", " t", f"token_id:{library.token_to_id('<0x74>')}"} <= top.keys()

    chat = post(server, CHAT, messages=[{"role": "user", "content": "x"}], **body)
    assert chat["prompt_token_ids"].count(library.token_to_id("<s>")) == 1


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_prompt_logprobs_have_vllms_shape(plain, path):
    body = {"messages": MESSAGES} if path == CHAT else {"prompt": "the rain"}
    reply = post(plain, path, max_tokens=1, prompt_logprobs=2, return_token_ids=True, **body)
    holder = reply if path == CHAT else reply["choices"][0]
    expected = plain.score(holder["prompt_token_ids"], logprobs={"prompt_from": 0, "top": 2}).prompt_tokens
    assert reply["choices"][0]["logprobs"] is holder["prompt_logprobs"][0] is None
    for entry, token in zip(holder["prompt_logprobs"][1:], expected[1:], strict=True):
        assert list(entry)[:2] == [str(each) for each in token.logprobs.top.ids]
        own = entry[str(token.id)]
        assert (bits([own["logprob"]]), own["rank"]) == (bits([token.logprobs.raw]), token.logprobs.rank)


def test_cache_salt_stop_ids_and_prediction_reach_the_engine(serve, tiny):
    server = serve(tiny(), draft="none")
    body = {"prompt": prompt_ids(40, "http"), "temperature": 0, "return_token_ids": True, "ignore_eos": True}
    cached = [post(server, COMPLETIONS, cache_salt=salt, **body) for salt in "aab"]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in cached] == [0, 32, 0]
    first = cached[0]["choices"][0]["token_ids"][0]
    (stopped,) = post(server, COMPLETIONS, stop_token_ids=[first], **body)["choices"]
    assert (stopped["token_ids"], stopped["text"], stopped["finish_reason"]) == ([first], "", "stop")
    prediction = {"type": "content", "content": [{"type": "text", "text": "z" * 20}]}
    predicted = post(
        server, COMPLETIONS, logit_bias={str(ids_of(b"z")[0]): 100}, prediction=prediction, **body
    )
    assert predicted["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] >= 8


def test_template_arguments_and_open_messages_reach_the_template(serve, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    for file in tiny().iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "chat_template.jinja").write_text(
        "{{ mood }}{{ messages[-1].content }}|{{ add_generation_prompt }}"
    )
    server = serve(folder, draft="none")
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    for extra, expected in [
        ({"chat_template_kwargs": {"mood": "é/"}}, "é/a\nb|True"),
        ({"add_generation_prompt": False}, "a\nb|False"),
        ({"continue_final_message": True}, "a\nb"),
    ]:
        ids = post(server, CHAT, messages=parts, max_tokens=1, return_token_ids=True, **extra)[
            "prompt_token_ids"
        ]
        assert post(server, "/detokenize", tokens=ids)["prompt"] == expected
        assert post(server, "/tokenize", messages=parts, **extra)["tokens"] == ids


def test_tokenizer_and_health_routes(plain):
    assert post(plain, "/tokenize", prompt="the é", add_special_tokens=False)["tokens"] == plain.tokenize(
        "the é"
    )
    assert exchange(plain, "/tokenizer_info")[1]["eos_token"] == "<|im_end|>"
    assert exchange(plain, "/health") == (200, {"status": "serving"})
