"""Chats with a hybrid model whose template, as Qwen3.5's does, rewrites the last turn in the next prompt."""

import json

import jsonschema
import pytest

from support import ROOT
from support.api import pb
from support.client import generate_request
from support.examples import assert_accepted_and_rejected, changed, endless_request
from support.files import edit_json
from support.format_models import marker_ids, write_format_model
from support.http_api import post
from support.http_chats import CHAT, check_equals_grpc, whole_and_streamed
from support.hybrids import BLOCK, COLD, MODEL, SCRIPTED, boundary, fresh_salt, hit_of
from support.tiny_tokenizer import CHAT_TEMPLATE, PIECES

pytestmark = pytest.mark.usefixtures("no_lost_worker")

PUBLISHED = ROOT.parent / "shared/chat-templates/tools/Qwen3.5-4B.jinja"
TURN_START, THINK_END = PIECES.index(b"<|im_start|>"), marker_ids("qwen-xml")["</think>"]
PARAMETERS = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "F"]},
        "days": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2},
    },
    "required": ["unit", "days"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS, "strict": True}}
TOOLS = {"functions": [{"definition_json": json.dumps(TOOL)}], "required_name": "weather"}
CLOSING_SOON = {THINK_END: 6.0}  # Random weights would reason for hundreds of tokens.


@pytest.fixture(scope="module", params=["own", "published"])
def folder(request, tmp_path_factory):
    path = write_format_model(tmp_path_factory.mktemp("model"), "qwen-xml", MODEL.sized(context=4096))
    if request.param == "published":
        if not PUBLISHED.exists():
            pytest.skip("no templates in ../shared/chat-templates")
        edit_json(path / "tokenizer_config.json", chat_template=PUBLISHED.read_text())
    return path


@pytest.fixture
def server(serve, folder):
    return serve(folder, **SCRIPTED)


@pytest.fixture
def cold(serve, folder):
    return serve(folder, **COLD)


def user(text):
    return {"role": "user", "content": text}


def chat(messages, thinking):
    return {
        "chat": {"messages": messages, "template_arguments_json": json.dumps({"enable_thinking": thinking})}
    }


def before_generation_prompt(ids):
    return max(at for at, id_ in enumerate(ids) if id_ == TURN_START)


@pytest.mark.parametrize("thinking", [True, False])
def test_a_next_turn_hits_before_the_generation_prompt_at_every_length(server, cold, thinking):
    remainders = set()
    for letters in range(30, 30 + BLOCK):
        messages, salt, earlier = [user("x" * letters)], fresh_salt(), None
        for turn in range(3):
            ids = server.tokenize(chat(messages, thinking))
            hit = hit_of(server, cold, endless_request(chat(messages, thinking), 20), salt)
            if earlier:
                assert ids[: len(earlier)] != earlier, "the template left the last turn as it was"
                assert hit >= boundary(before_generation_prompt(earlier)) > 0, (letters, turn)
                remainders.add((turn, len(earlier) % BLOCK))
            messages, earlier = [*messages, {"role": "assistant", "content": "Yes."}, user("Why?")], ids
    assert len(remainders) == 2 * BLOCK


def test_a_generation_prompt_may_be_longer_than_a_block(start_server, tmp_path):
    template = CHAT_TEMPLATE + "{% if add_generation_prompt %}" + "?" * 20 + "{% endif %}"
    edit_json(MODEL.write(tmp_path) / "tokenizer_config.json", chat_template=template)
    server, first = start_server(tmp_path, **SCRIPTED), [user("x" * 30)]
    earlier = server.tokenize(chat(first, thinking=True))
    server.generate(chat(first, thinking=True), 2)
    following = chat([*first, {"role": "assistant", "content": "Yes."}, user("Why?")], thinking=True)
    hit = hit_of(server, start_server(tmp_path, **COLD), endless_request(following, 2))
    assert hit == boundary(before_generation_prompt(earlier)) > 0


def test_a_next_turn_over_http_hits_there_too(server, cold):
    for letters in range(30, 30 + BLOCK):
        body = {
            "max_tokens": 4,
            "seed": 1,
            "logprobs": True,
            "return_token_ids": True,
            "cache_salt": fresh_salt(),
        }
        body |= {"messages": [user("x" * letters)], "chat_template_kwargs": {"enable_thinking": False}}
        earlier = post(server, CHAT, **body)["prompt_token_ids"]
        body["messages"] += [{"role": "assistant", "content": "Yes."}, user("Why?")]
        reply = post(server, CHAT, **body)
        assert reply["choices"] == post(cold, CHAT, **body)["choices"]
        hit = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert hit >= boundary(before_generation_prompt(earlier)), letters


@pytest.mark.parametrize("thinking", [True, False])
def test_a_call_is_enforced_with_drafts_and_its_result_goes_on_from_the_output(serve, folder, cold, thinking):
    server, messages = serve(folder, draft="self", draft_tokens=3), [user("Is it hot?")]
    assert server.get_model().output_format == "qwen-xml"
    fields = {
        "tools": TOOLS,
        "sampling": {"logit_bias": CLOSING_SOON},
        "logprobs": {"top": 2, "pieces": True},
    }
    request = generate_request(chat(messages, thinking), 1000, n=3, seed=1, cache_salt=fresh_salt(), **fields)
    reply = server.run(request)
    assert reply == cold.run(request)
    assert_accepted_and_rejected([reply])
    assert any(choice.reasoning for choice in reply.branches.values()) == thinking
    for choice in reply.branches.values():
        (call,) = choice.tool_calls
        assert (call.name, choice.text, choice.finish_reason) == ("weather", "", pb.FINISH_REASON_TOOL_CALLS)
        jsonschema.validate(json.loads(call.arguments_json), PARAMETERS)

    so_far = server.tokenize(chat(messages, thinking), tools=TOOLS) + choice.ids
    result = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "30", "tool_call_id": call.id},
    ]
    following = changed(request, n=1, prompt=chat(messages + result, thinking))
    following.prompt.chat.prefix_token_ids[:] = so_far
    assert hit_of(server, cold, following, request.cache_salt) == boundary(len(so_far) - 1)

    scored = server.score(chat(messages, thinking), choice.ids, cache_salt=request.cache_salt, **fields).only
    assert [token.logprobs for token in scored.tokens] == [token.logprobs for token in choice.tokens]

    body = {"messages": messages, "chat_template_kwargs": {"enable_thinking": thinking}, "n": 3, "seed": 1}
    body |= {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    body |= {"logit_bias": CLOSING_SOON, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    check_equals_grpc(
        whole_and_streamed(server, cache_salt=request.cache_salt, **body), reply, has_grammar=True
    )
