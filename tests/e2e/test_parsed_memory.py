"""Over HTTP, reasoning, calls and a response's items count against the memory budget, and return to it."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.format_models import marker_ids, write_format_model
from support.http_api import connect, exchange, post
from support.http_chats import CHAT
from support.observing import wait_for_metric
from support.responses import RESPONSES
from support.tiny_tokenizer import EOS_ID, PIECES

MESSAGES = [{"role": "user", "content": "Hi"}]
TOKENS = 800  # With 400 alternatives each, they take over 16 MiB.
WIDE = {"messages": MESSAGES, "max_tokens": TOKENS, "logprobs": True, "top_logprobs": 400, "seed": 1}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}, "parse_output": True}
ENDLESS = {"logit_bias": dict.fromkeys([EOS_ID, marker_ids("hermes")["</think>"]], -100)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_format_model(tmp_path_factory.mktemp("hermes"))


@pytest.fixture
def server(serve, folder):
    server = serve(folder, draft="none", max_open_mib=16)
    yield server
    wait_for_metric(server, "memory_budget_used_bytes", 0)


def last_event(server, body):
    with contextlib.closing(connect(server)) as connection:
        connection.request("POST", CHAT, json.dumps(body | {"stream": True}))
        return connection.getresponse().read().split(b"data: ")[-1].strip()


def test_reasoning_counts_unless_it_is_sent_or_hidden(server):
    body = WIDE | THINKING | ENDLESS
    status, reply = exchange(server, CHAT, body)
    assert status in {400, 503}  # It meets the budget alone, or together with its own request.
    assert "MiB" in reply["error"]["message"]
    assert last_event(server, body) == b"[DONE]"
    hidden = post(server, CHAT, include_reasoning=False, **body)
    assert hidden["usage"]["completion_tokens_details"]["reasoning_tokens"] == TOKENS


def test_stream_counts_the_tokens_whose_part_is_not_known_yet(server):
    # All of them may yet become the stop string, so the parser has seen none.
    body = WIDE | {"logit_bias": {PIECES.index(b"~"): 100}, "stop": "~" * TOKENS + "!", "parse_output": True}
    assert "MiB" in json.loads(last_event(server, body))["error"]["message"]


def test_leaving_amid_reasoning_or_a_call_returns_all_memory(server):
    words = {"type": "object", "properties": {"words": {"type": "string", "minLength": 100}}}
    function = {"name": "f", "parameters": words | {"required": ["words"]}}
    routes = [
        (CHAT, WIDE | {"tools": [{"type": "function", "function": function}]}),
        (
            RESPONSES,
            {"input": "Hi", "tools": [{"type": "function", **function}], "max_output_tokens": TOKENS},
        ),
    ]

    def leave(seed):
        choose = random.Random(seed).choice
        path, body = choose(routes)
        body = body | {
            "seed": seed,
            "stream": choose([False, True]),
            "top_logprobs": choose([1, 400]),
            "tool_choice": choose(["auto", "required"]),
            "chat_template_kwargs": {"enable_thinking": choose([False, True])},
        }
        with contextlib.closing(connect(server)) as connection:
            connection.request("POST", path, json.dumps(body))
            connection.sock.settimeout(choose([0.001, 0.02, 0.2]))
            with contextlib.suppress(TimeoutError), connection.getresponse() as response:
                response.read(choose([1, 1 << 20]))

    with ThreadPoolExecutor(4) as visitors:
        list(visitors.map(leave, range(60)))
    assert post(server, RESPONSES, input="Hi", max_output_tokens=1)["usage"]["output_tokens"] == 1
