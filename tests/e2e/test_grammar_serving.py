"""A server under grammars that pass its limits. `scripts/test router` adds sanitizers."""

import contextlib
import json
import re
import shutil
import time

import grpc
import psutil
import pytest

from support.client import generate_request
from support.examples import endless_request, refused
from support.grammar_formats import AMBIGUOUS_EBNF, DEEP_LARK, HUGE_LARK, SLOW_EBNF
from support.http_api import connect, exchange
from support.reply import gather
from support.server import has_ended, wait_until
from support.tiny_tokenizer import prompt_ids

PLAIN = endless_request(prompt_ids(5), 20)


def under(grammar, max_tokens=20):
    return generate_request(prompt_ids(5), max_tokens, seed=1, constraint={"grammar": grammar})


def slow_compilers(server):
    found = []
    for child in server.router.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if "--compile-slow-grammars" in child.cmdline() else []
    return found


def test_a_hostile_grammar_fails_alone_and_leaves_no_trace_in_the_log(start_server, tiny):
    server = start_server(tiny())
    assert server.router.children() == []
    expected = server.run(PLAIN)
    grammars = [DEEP_LARK, 'root ::= "a"\0 "b"', "root ::= private_word"]
    grammars += [] if server.is_sanitized else [HUGE_LARK]  # A sanitizer ends a process that has no memory.
    streams = [server.start(under(each)) for each in grammars]
    assert server.run(PLAIN) == expected
    for stream in streams:
        with refused("constraint.grammar"):
            gather(stream)
    assert re.fullmatch("[ab]{3}", server.run(under("root ::= [ab]{3}")).only.text)
    assert "private_word" not in server.log


def test_an_ambiguous_grammar_ends_its_own_request(serve, tiny):
    server = serve(tiny())
    expected = server.run(PLAIN)
    stream = server.start(under(AMBIGUOUS_EBNF.replace('"b" | "c"', '"a"{1000} "b"'), 500))
    assert server.run(PLAIN) == expected
    with pytest.raises(grpc.RpcError) as failure:
        gather(stream)
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "too ambiguous to follow" in failure.value.details()


def test_a_slow_grammar_delays_nobody_and_stops_with_its_requests(start_server, tiny):
    server = start_server(tiny())
    expected = server.run(PLAIN)
    streams = [server.start(under(SLOW_EBNF)) for _ in range(12)]
    wait_until(lambda: slow_compilers(server), "the slow compile")
    assert server.run(PLAIN) == expected
    assert server.run(under('root ::= "quick"')).only.text == "quick"
    assert len(slow_compilers(server)) == 1
    assert not any(stream.done() for stream in streams)
    for stream in streams:
        stream.cancel()
    wait_until(lambda: not slow_compilers(server), "the compile to stop")


def test_the_compilers_end_with_the_server(start_server, tiny):
    server = start_server(tiny(), drain_seconds=0)
    stream = server.start(under(SLOW_EBNF))
    wait_until(server.router.children, "a compiler")
    server.run(under('root ::= "a"'))
    compilers = server.router.children()
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert all(map(has_ended, compilers))
    assert stream.code() != grpc.StatusCode.INVALID_ARGUMENT  # The compile did not run to its limit.


def test_a_drain_waits_for_requests_whose_grammars_are_compiling(start_server, tiny):
    server = start_server(tiny())
    server.run(under('root ::= "a"'))
    (compiler,) = server.router.children()
    body = {"prompt": "x", "structured_outputs": {"grammar": 'root ::= "c"'}}
    compiler.suspend()
    try:
        stream = server.start(under('root ::= "b"'))
        server.get_model()  # The calls of a connection arrive in order.
        connection = connect(server)
        connection.request("POST", "/v1/completions", json.dumps(body))
        exchange(server, "/health")  # Connections are accepted in order.
        server.process.terminate()
        wait_until(lambda: exchange(server, "/health")[0] == 503, "the drain")
        time.sleep(1.5)  # Longer than a drain waits for a silent connection.
    finally:
        compiler.resume()
    assert gather(stream).only.text == "b"
    with contextlib.closing(connection):
        assert json.load(connection.getresponse())["choices"][0]["text"] == "c"
    assert server.process.wait(60) == 0


def test_a_compiler_starts_after_the_routers_file_was_replaced(start_server, tiny, bin_dir, tmp_path):
    for name in ("lockstep", "lockstep-router", "lockstep-worker"):
        shutil.copy(bin_dir / name, tmp_path)
    server = start_server(tiny(), bin_dir=tmp_path)
    (tmp_path / "lockstep-router").unlink()
    (tmp_path / "lockstep-router").write_text("another release")
    assert server.run(under('root ::= "a"')).only.text == "a"
    (compiler,) = server.router.children()
    assert compiler.num_fds() == 3  # No listener, and no connection.
