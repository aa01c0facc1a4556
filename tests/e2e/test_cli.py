"""`lockstep` as a whole, and its generate, chat and score. Right values come from a stock gRPC client."""

import codecs
import json
import math
import re
import shlex
import socket
import threading

import grpc
import numpy as np
import pytest

from support import ROOT
from support.api import pb
from support.command import STYLE, Command, finish
from support.relay import Relay
from support.reply import gather
from support.tiny_tokenizer import SPECIAL_TOKENS

COMMANDS = ["serve", "generate", "chat", "score", "verify", "bench", "pull"]
TEXT = "The cat sat on the mat.\nIt was warm."
SAMPLED = ["--seed", 7, "--max-tokens", 20, "--ignore-eos"]


@pytest.fixture
def lockstep(bin_dir):
    return Command(bin_dir)


@pytest.fixture
def at(plain):
    return f"--server={plain.grpc_address}"


def sampled(server, prompt=TEXT, **fields):
    fields = {"seed": 7, "stopping": {"ignore_eos": True}, "logprobs": {}} | fields
    return server.generate(prompt, 20, **fields)


def printed_bits(tokens):
    return [(token["id"], np.float32(token["logprob"]).tobytes()) for token in tokens]


def sent_bits(tokens):
    return [(token.id, np.float32(token.logprobs.raw).tobytes()) for token in tokens]


def scripted(pieces, probabilities=None):
    """Makes a Relay answer with these pieces, one in each message."""

    def alter(request, responses, context):
        for piece, probability in zip(pieces, probabilities or [1] * len(pieces), strict=True):
            token = {"piece": piece.encode(), "logprobs": {"raw": math.log(probability)}}
            if isinstance(request, pb.ScoreRequest):
                yield pb.ScoreResponse(tokens=[token])
            else:
                yield pb.GenerateResponse(tokens=[token], text=piece)
        yield (pb.ScoreResponse if isinstance(request, pb.ScoreRequest) else pb.GenerateResponse)(usage={})

    return alter


def test_version_and_overview(lockstep):
    assert re.fullmatch(r"lockstep \d+\.\d+\.\d+\n", lockstep("--version").out)
    assert re.findall(r"^  (\w+)  +[A-Z]", lockstep("--help").out, re.MULTILINE) == COMMANDS
    assert lockstep().status == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_examples_in_the_help_and_the_manual_use_real_flags(lockstep, command):
    text = lockstep(command, "--help").out
    assert text == lockstep("help", command).out
    examples = re.findall(rf"lockstep ({command}\b.*)", text.split("Examples:")[1])
    assert examples
    for page in (ROOT / "docs").glob("*.md"):
        examples += re.findall(
            rf"^lockstep ({command}\b.*)", page.read_text().replace("\\\n", ""), re.MULTILINE
        )
    for example in examples:
        assert lockstep(*shlex.split(example, comments=True), "--help").status == 0, example


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("genrate x", "did you mean `generate`?"),
        ("generate x --temprature 1", "--temprature: no such flag; see --help"),
        ("generate x --max-tokens many", '--max-tokens: "many" is not a whole number'),
        ("generate two words", "put text with spaces in quotes"),
        ("generate x --server http://localhost:1", "is not HOST:PORT"),
        ("generate x --file y", "not both"),
        ("generate --file /no/such/file", "/no/such/file: No such file"),
        ("generate", "standard input: empty"),
        (f"score {shlex.quote(__file__)}", "use --file"),
        ("serve --grpc-listen 50051", "--grpc-listen: "),
        ("score --format jsonl [{}]", "a JSON array, not JSON Lines"),
        ("serve gpt2", "gpt2: unexpected argument"),
        ("pull", "name a model"),
    ],
)
def test_a_wrong_command_line_gives_the_remedy_and_status_2(lockstep, arguments, message):
    result = lockstep(*shlex.split(arguments))
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_no_server_gives_the_remedy_and_status_3(lockstep):
    commands = ["generate x", "chat x", "score x", "verify", "bench"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        # The patience for a known server would outlast the test.
        runs = [
            lockstep.start(*each.split(), "--server", address, "--resume-seconds=999") for each in commands
        ]
        results = [finish(run) for run in runs]
    for result in results:
        assert (result.status, result.out) == (3, "")
        assert f"no gRPC server answers at {address}; start one with `lockstep serve`" in result.err


def test_the_http_port_is_not_mistaken_for_a_busy_server(lockstep, plain):
    result = lockstep("generate", "x", "--server", plain.http_url.removeprefix("http://"))
    assert "no gRPC server answers" in result.err


def test_a_refusal_by_the_server_names_the_field(lockstep, at):
    result = lockstep("generate", TEXT, at, "--top-p", 2)
    assert (result.status, result.out) == (2, "")
    assert "sampling.top_p: " in result.err


def test_generate_passes_on_every_flag_and_prints_the_same_bits(lockstep, plain, at):
    sampling = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}
    sampling |= {"presence_penalty": 0.3, "frequency_penalty": -0.2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    printed = lockstep("generate", TEXT, at, *SAMPLED, *flags, "--top-logprobs", 3, "--json").object
    expected = sampled(plain, sampling=sampling, logprobs={"top": 3})
    assert printed_bits(printed["tokens"]) == sent_bits(expected.only.tokens)
    assert (printed["text"], printed["finish_reason"], printed["seed"]) == (expected.only.text, "length", 7)
    assert printed["fingerprint"] == expected.fingerprint
    for token, sent in zip(printed["tokens"], expected.only.tokens, strict=True):
        assert bytes(token.get("bytes", token["text"].encode())) == sent.piece
        assert np.float32(token["processed_logprob"]) == sent.logprobs.processed
        assert [np.float32(each["logprob"]) for each in token["top"]] == list(sent.logprobs.top.values)


def test_generate_stops_at_any_of_its_strings(lockstep, plain, at):
    text = sampled(plain).only.text
    stop = re.findall("[a-z]{2}", text)[-1]
    printed = lockstep(
        "generate", TEXT, at, *SAMPLED, "--stop", "never said", "--stop", stop, "--json"
    ).object
    assert (printed["text"], printed["finish_reason"]) == (text[: text.index(stop)], "stop_string")


def test_a_seed_that_was_chosen_for_the_user_replays(lockstep, at):
    first = lockstep("generate", TEXT, at, "--max-tokens", 9, "--json").object
    again = lockstep("generate", TEXT, at, "--max-tokens", 9, "--json", "--seed", first["seed"]).object
    assert again["tokens"] == first["tokens"]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_or_a_pipe_gives_what_the_argument_gives(lockstep, plain, at, tmp_path, encoding, newline):
    path = tmp_path / "prompt.txt"
    path.write_text(TEXT + "\n", encoding=encoding, newline=newline)
    from_file = lockstep("generate", at, *SAMPLED, "--json", "--file", path).object
    assert lockstep("generate", at, *SAMPLED, "--json", stdin=path.read_bytes()).object == from_file
    assert printed_bits(from_file["tokens"]) == sent_bits(sampled(plain).only.tokens)


@pytest.mark.parametrize("command", ["generate", "score"])
def test_tokens_are_coloured_by_probability_on_a_terminal_only(lockstep, plain, command):
    with Relay(plain, scripted(["sure", " fair", " odd", " rare"], [0.9, 0.2, 0.02, 0.002])) as relay:
        arguments = [command, "x", "--server", relay.address]
        colours = "\x1b[32msure\x1b[0m\x1b[33m fair\x1b[0m\x1b[38;5;208m odd\x1b[0m\x1b[31m rare\x1b[0m\n"
        assert colours in lockstep.screen(*arguments)
        quiet = [lockstep.screen(*arguments, env=env) for env in [{"NO_COLOR": "1"}, {"TERM": "dumb"}]]
        for text in *quiet, lockstep(*arguments).out:
            assert text.startswith("sure fair odd rare\n")
            assert "\x1b" not in text


@pytest.mark.parametrize("command", ["generate", "chat", "score"])
@pytest.mark.parametrize("flags", [[], ["--top-logprobs=1"], ["--json"]], ids=str)
def test_a_model_cannot_control_the_terminal(lockstep, plain, command, flags):
    with Relay(plain, scripted(["\x1b", "]0;title\x07", "\x9b2J", "\r\x08\x7f\0", "end"])) as relay:
        arguments = [command, "x", "--server", relay.address, *flags]
        for text in STYLE.sub("", lockstep.screen(*arguments)), lockstep(*arguments).out:
            assert "end" in text
            assert not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f]", text)


def break_after(count):
    """Makes a Relay cut each stream after this many tokens, however the server grouped them."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def alter(request, responses, context):
        reply = gather(responses)
        tokens = [token for message in reply.messages for token in message.tokens]
        if len(tokens) > count:
            pieces = [token.piece for token in tokens[:count] if token.id >= len(SPECIAL_TOKENS)]
            text = decoder.decode(b"".join(pieces))
            yield pb.GenerateResponse(
                tokens=tokens[:count], text=text, seed=reply.seed, fingerprint=reply.fingerprint
            )
            context.abort(grpc.StatusCode.UNAVAILABLE, "cut")
        yield from reply.messages

    return alter


def test_generate_resumes_a_stream_that_keeps_breaking(lockstep, plain):
    with Relay(plain, break_after(7)) as relay:
        arguments = ["generate", TEXT, "--server", relay.address, *SAMPLED]
        printed = lockstep(*arguments, "--json").object
    expected = sampled(plain).only
    assert [len(request.resume_token_ids) for request in relay.requests] == [0, 7, 14]
    assert printed_bits(printed["tokens"]) == sent_bits(expected.tokens)
    assert printed["text"] == expected.text


def test_a_stream_does_not_move_to_another_model(lockstep, plain, serve, tiny):
    def fail_over(request, responses, context):
        relay.upstream = other
        return break_after(1)(request, responses, context)

    other = serve(tiny(family="gpt2"))
    with Relay(plain, fail_over) as relay:
        result = lockstep("generate", TEXT, "--server", relay.address, *SAMPLED, "--json")
    assert (result.status, result.out) == (1, "")
    assert "cannot resume the stream" in result.err


def test_generate_waits_for_a_server_that_comes_back(lockstep, plain):
    def hang(request, responses, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        reached.set()
        ended.wait(60)
        yield from ()

    reached = threading.Event()
    with Relay(plain, hang) as first:
        process = lockstep.start("generate", TEXT, "--server", first.address, *SAMPLED, "--json")
        assert reached.wait(60)
    assert b"trying again" in process.stderr.readline()
    with Relay(plain, address=first.address):
        assert finish(process).object["text"] == sampled(plain).only.text


@pytest.mark.parametrize("code", [grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL])
@pytest.mark.parametrize(("trailers", "status", "calls"), [([], 0, 2), ([("x-request-id", "1")], 1, 1)])
def test_generate_resumes_a_failure_only_if_it_is_not_the_servers(
    lockstep, plain, code, trailers, status, calls
):
    def fail_once(request, responses, context):
        if len(relay.requests) == 1:
            reply = gather(responses)
            yield pb.GenerateResponse(seed=reply.seed, fingerprint=reply.fingerprint)
            context.set_trailing_metadata(trailers)
            context.abort(code, "cut")
        yield from responses

    with Relay(plain, fail_once) as relay:
        assert lockstep("generate", TEXT, "--server", relay.address, *SAMPLED).status == status
    assert len(relay.requests) == calls


def test_generate_gives_up_when_told_to(lockstep, plain):
    with Relay(plain, break_after(0)) as relay:
        assert lockstep("generate", TEXT, "--server", relay.address, "--resume-seconds", 0).status == 3
    assert len(relay.requests) == 1


def test_chat_answers_a_pipe_as_one_message(lockstep, plain, at):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}]
    printed = lockstep("chat", at, *SAMPLED, "--system", "Be brief.", "--json", stdin=TEXT.encode()).object
    assert printed_bits(printed["tokens"]) == sent_bits(
        sampled(plain, {"chat": {"messages": messages}}).only.tokens
    )


def test_chat_on_a_terminal_remembers_until_cleared_and_survives_a_refusal(lockstep, plain):
    def answer(request, responses, context):
        if request.prompt.chat.messages[-1].content == "bad":
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "prompt: too long")
        yield from scripted(["Yes."])(request, responses, context)

    with (
        Relay(plain, answer) as relay,
        lockstep.on_terminal("chat", "--server", relay.address, "--system", "S") as terminal,
    ):
        for keys in "one\n", "bad\n", "two\n", "/clear\n", "three\n", "\x04":
            terminal.answer("> ", keys)
        assert "prompt: too long" in terminal.finish()
    said = [
        " ".join(f"{m.role[0]}:{m.content}" for m in each.prompt.chat.messages) for each in relay.requests
    ]
    assert said == ["s:S u:one", "s:S u:one a:Yes. u:bad", "s:S u:one a:Yes. u:two", "s:S u:three"]


def test_score_gives_the_perplexity_of_a_text(lockstep, plain, at):
    tokens = plain.score(TEXT, logprobs={"prompt_from": 0}).prompt_tokens[1:]
    perplexity = math.exp(-sum(token.logprobs.raw for token in tokens) / len(tokens))
    printed = lockstep("score", TEXT, at, "--json").object
    assert printed["tokens"][0]["logprob"] is None
    assert printed_bits(printed["tokens"][1:]) == sent_bits(tokens)
    assert printed["perplexity"] == pytest.approx(perplexity, rel=1e-12)
    assert f"{TEXT}\n\nperplexity {perplexity:.4f}, " in lockstep("score", TEXT, at).out


def test_score_keeps_a_files_order_with_several_requests_in_flight(lockstep, plain, tmp_path):
    def hold_the_first(request, responses, context):
        if len(relay.requests) >= 4:
            others_came.set()
        assert request.prompt.text != "Line 0:" or others_came.wait(60)
        return responses

    others_came = threading.Event()
    lines = [{"id": [i], "prompt": f"Line {i}:", "completion": " é word" * (1 + i % 5)} for i in range(30)]
    path = tmp_path / "data.jsonl"
    path.write_text("\n\n".join(map(json.dumps, lines)), encoding="utf-8-sig", newline="\r\n")
    with Relay(plain, hold_the_first) as relay:
        arguments = ["score", "--file", path, "--server", relay.address, "--streams", 2]
        printed = lockstep(*arguments, "--json").objects
        screen = lockstep.screen(*arguments)
    assert [(each["id"], each["line"]) for each in printed] == [([i], 2 * i + 1) for i in range(30)]
    for line, result in zip(lines, printed, strict=True):
        expected = plain.score(line["prompt"], line["completion"]).only
        assert printed_bits(result["tokens"]) == sent_bits(expected.tokens)
        assert (result["logprob"], result["greedy"]) == (
            pytest.approx(expected.total.logprob),
            expected.total.greedy,
        )
    assert re.search(r"scoring \[[#-]+\] \d+/30", screen)
    assert "scored in 30 texts" in screen


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "line 2: not valid JSON"),
        ('{"content": "x"}', 'line 2: "text" is missing'),
        ('{"text": 7}', "line 2: text: must be a string"),
        ('{"Prompt": "a", "text": "b"}', 'line 2: "Prompt": spell it "prompt"'),
        (json.dumps({"text": "long " * 2000}), "line 2: prompt"),
    ],
    ids=["syntax", "missing", "type", "spelling", "context"],
)
def test_score_names_the_line_at_fault(lockstep, at, line, message):
    result = lockstep("score", at, stdin=b'{"text": "fine"}\n' + line.encode())
    assert result.status == 2
    assert f"standard input: {message}" in result.err
    assert "scored" not in result.out
