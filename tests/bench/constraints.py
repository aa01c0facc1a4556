"""What a JSON schema costs: in a model's rate, in a fast device's idle time, and before the first token."""

import contextlib
import functools
import json
import os
import random
import re
import selectors
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bench import router, vocabulary
from bench.harness import Bench, Samples, seconds_of, show, some_ids
from bench.speculation import STREAMS, chat_request, rate_together, spell_rates
from support.files import read_json, write_json
from support.http_api import connect
from support.server import Server

VOCABULARY = 128_000
STREAM_TOKENS = 48
FIRST_TOKEN_TURNS = 40  # In each round.
PEOPLE = 16  # No output comes to the end of so many.

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "gardener"]},
        "retired": {"type": "boolean"},
        "hobbies": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "role", "retired", "hobbies"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {"people": {"type": "array", "items": _PERSON, "minItems": PEOPLE}},
    "required": ["people"],
    "additionalProperties": False,
}
CONSTRAINT = {"json_schema": json.dumps(SCHEMA)}
QUESTION = "Invent some people. Reply in JSON, with the name, age, role, retired and hobbies of each."


def streams_rate(server: Server, **fields: Any) -> float:
    requests = [
        chat_request(QUESTION, STREAM_TOKENS, {"temperature": 0.7}, first_index=index, **fields)
        for index in range(STREAMS)
    ]
    return rate_together(server, requests)


def schema_rate(bench: Bench) -> None:
    """16 streams under a JSON schema, beside as many tokens without one."""
    for title, draft in {"Without drafts": "none", "With default flags": None}.items():
        with bench.serve(draft=draft, no_prefix_cache=False) as server:
            server.run(chat_request(QUESTION, 1, {}, constraint=CONSTRAINT))
            free, constrained = bench.interleave(
                functools.partial(streams_rate, server, stopping={"ignore_eos": True}),
                functools.partial(streams_rate, server, constraint=CONSTRAINT),
            )
        print(f" {title}")
        show("share of the unconstrained rate", 100 * constrained / free, "%")
        print(f"    {spell_rates(free, constrained)}")
    show("target", 95, "%")


def write_wide_model(bench: Bench) -> Path:
    tokenizer = read_json(bench.model / "tokenizer.json")
    ids = vocabulary.grow(tokenizer, VOCABULARY)
    folder = router.write_model(bench, max(ids, read_json(bench.model / "config.json")["vocab_size"]))
    write_json(folder / "tokenizer.json", tokenizer)
    return folder


def document(seed: int) -> str:
    draw = random.Random(seed)
    words = re.findall(r"\w+", QUESTION)
    people = [
        {
            "name": " ".join(draw.choices(words, k=2)).title(),
            "age": draw.randrange(100),
            "role": draw.choice(["engineer", "teacher", "gardener"]),
            "retired": draw.random() < 0.5,
            "hobbies": [" ".join(draw.choices(words, k=3)) for _ in range(draw.randrange(4))],
        }
        for _ in range(PEOPLE)
    ]
    return json.dumps({"people": people})


def stream_documents(server: Server, tokens: int) -> None:
    """The replies are read and not parsed, so that this process leaves the cores to the server."""
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for seed in range(router.SEQUENCES):
            body = {
                "prompt": document(seed),
                "max_tokens": tokens,
                "seed": seed,
                "logprobs": 5,
                "stream": True,
            }
            body["structured_outputs"] = {"json": SCHEMA}
            connection = stack.enter_context(contextlib.closing(connect(server)))
            connection.request("POST", "/v1/completions", json.dumps(body))
            selector.register(connection.sock, selectors.EVENT_READ, bytearray())
        while selector.get_map():
            for key, _ in selector.select():
                received = os.read(key.fd, 1 << 16)
                key.data.extend(received)
                if not received or not key.data.startswith(b"HTTP/1.1 200"):
                    raise SystemExit(f"a stream failed: {bytes(key.data[-500:])!r}")
                if b"data: [DONE]" in key.data[-32:]:
                    selector.unregister(key.fileobj)


def idle_microseconds(server: Server) -> Samples:
    """Of each step with all sequences."""
    stream_documents(server, 1)  # Fills the prefix cache, so that all streams begin together.
    earlier = len(server.log)
    stream_documents(server, router.STEPS)
    gaps = re.findall(rf"^gap (\d+) {router.SEQUENCES} ", server.log[earlier:], re.MULTILINE)
    return np.array([int(each) / 1000 for each in gaps] or [np.nan])


def schema_gap(bench: Bench) -> None:
    """The idle time of gap's worker, with any wait for masks: 256 streams under a schema, and 128,000 ids."""
    model = write_wide_model(bench)
    copying = router.DEVICE | {"IDLE_COPIED_PERCENT": "100"}
    cases: dict[str, tuple[dict[str, str], dict[str, Any]]] = {
        "Random tokens that the schema allows": (router.DEVICE, {}),
        "Documents": (copying, {"draft": "none"}),
        "Documents, one plan at a time": (copying, {"draft": "none", "plan_ahead": "never"}),
        "Documents, the worker's drafts of 2 tokens": (copying, {"draft": "self", "draft_tokens": 2}),
    }
    for title, (device, flags) in cases.items():
        with router.serve_idle(bench, model, device, **flags) as server:
            rounds = [idle_microseconds(server) for _ in range(bench.rounds)]
        print(f" {title}")
        show("median idle time in a step", np.array([np.median(each) for each in rounds]), "us", 0)
        show("mean", np.array([np.mean(each) for each in rounds]), "us", 0)
        show("p99", np.array([np.quantile(each, 0.99) for each in rounds]), "us", 0)
    show("target", 1000, "us", 0)


def schema_start(bench: Bench) -> None:
    """What a schema adds to the first token, with 128,000 ids and a worker whose pass takes no time."""
    prompt = some_ids(16)
    with router.serve_idle(bench, write_wide_model(bench), dict.fromkeys(router.DEVICE, "0")) as server:

        def milliseconds(**fields: Any) -> float:
            return 1000 * seconds_of(lambda: server.generate(prompt, 1, **fields))

        milliseconds()
        first = milliseconds(constraint=CONSTRAINT)
        turns = replace(bench, rounds=bench.rounds * FIRST_TOKEN_TURNS).interleave(
            milliseconds, lambda: milliseconds(constraint=CONSTRAINT)
        )
    free, cached = (np.median(each.reshape(bench.rounds, -1), axis=1) for each in turns)
    show("without a schema", free, "ms", 2)
    show("the server's first schema", first, "ms", 2)
    show("a cached schema", cached, "ms", 2)
    show("added by a cached schema", cached - free, "ms", 2)
    show("target", 1, "ms", 2)
