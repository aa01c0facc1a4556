"""Runs the commands of examples/README.md and the README's client lines as written, but for the ports."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import grpc
import numpy as np
import pytest

from bench import grpo
from support import ROOT, published
from support.files import read_json
from support.relay import Relay
from support.responses import write_speaker

PAGE = (ROOT / "examples/README.md").read_text()
README = (ROOT / "README.md").read_text()
PROMPT = "The capital of France is"
PATH = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / "build/tools/bin"), os.environ["PATH"]])
PATHS = {"PATH": PATH, "PYTHONPATH": str(ROOT / "clients/python")}
DEBIAN_GOPATH = Path("/usr/share/gocode")


def shell_blocks(page):
    return re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def block(words):
    (found,) = [each for each in shell_blocks(PAGE) if words in each]
    return found


def readme_line(start):
    (found,) = [line for each in shell_blocks(README) for line in each.splitlines() if line.startswith(start)]
    return found


# A test takes its command from here, so that a block without a test is noticed.
COMMANDS = {
    "grpcurl": block("grpcurl"),
    "stubs": block("grpc_tools.protoc"),
    "generate": block("generate.py"),
    "go": block("go run"),
    "openai": block("openai_chat.py"),
    "multiple_choice": block("multiple_choice.py"),
    "lm_eval": block("lm_eval"),
    "classify": block("classify.py"),
    "rollouts": block("rollouts.py"),
    "grpo": block("grpo.py"),
    "agent": block("agent.py"),
    "distill": block("distill.py"),
}


def run_shell(script, folder, **variables):
    env = os.environ | PATHS | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(
        ["bash", "-euc", script],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def require(*programs):
    for program in programs:
        if not shutil.which(program, path=PATH):
            pytest.skip(f"needs {program}")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory, bin_dir):
    """A copy of what the commands use, with Python's stubs generated."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ["examples", "proto"]:
        shutil.copytree(ROOT / name, folder / name)
    (folder / "build").mkdir()
    (folder / "build/bin").symlink_to(bin_dir)
    run_shell(COMMANDS["stubs"], folder)
    return folder


@pytest.fixture
def server(serve):
    return serve(published.SMOL_135M_INSTRUCT)


@pytest.fixture
def run(checkout, server):
    def run_against_server(script, student=server, **variables):
        addresses = {
            "127.0.0.1:50051": server.grpc_address,
            "127.0.0.1:50052": student.grpc_address,
            "127.0.0.1:8000": server.http_url.removeprefix("http://"),
        }
        script, count = re.subn(r"127\.0\.0\.1:\d+", lambda match: addresses[match[0]], script)
        assert count > 0, "the command would reach for a default address"
        return run_shell(script, checkout, **variables)

    return run_against_server


def numbered_lines(output):
    """Splits lines such as `-0.25 some text`."""
    return [(float(number), text) for number, text in (line.split(" ", 1) for line in output.splitlines())]


def greedy_tokens(server):
    return server.generate(PROMPT, 4, sampling={"temperature": 0}, logprobs={}).only.tokens


def check_token_lines(output, server):
    printed = [(logprob, ast.literal_eval(piece)) for logprob, piece in numbered_lines(output)]
    assert printed == [
        (round(token.logprobs.raw, 4), token.piece.decode()) for token in greedy_tokens(server)
    ]
    assert printed[0][1] == " Paris"


def test_every_block_of_commands_has_a_test():
    assert shell_blocks(PAGE) == list(COMMANDS.values())


def test_quoted_code_is_in_the_example_linked_before_it():
    quoted = set()
    for quote in re.finditer(r"^```(?:python|go)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
        path = ROOT / "examples" / re.findall(r"\]\((\w[\w/]*\.(?:py|go))\)", PAGE[: quote.start()])[-1]
        lines, count = path.read_text().splitlines(keepends=True), quote[1].count("\n")
        assert quote[1] in [textwrap.dedent("".join(lines[i : i + count])) for i in range(len(lines))], path
        quoted.add(path)
    assert quoted == {*ROOT.glob("examples/*.py"), *ROOT.glob("examples/go/*.go")}


def test_readme_generate(run):
    # The line has no seed and no limit. The later flags make its output short and certain.
    line = readme_line("build/bin/lockstep generate").partition("#")[0]
    assert "Paris" in run(f"{line} --server 127.0.0.1:50051 --temperature 0 --max-tokens 4")


def test_readme_curl(run):
    require("curl")
    # Without a limit, an unlucky sample could run for minutes.
    line = readme_line("curl").replace("-d '{", """-d '{"max_tokens": 4, """)
    (choice,) = json.loads(run(line))["choices"]
    assert choice["message"]["role"] == "assistant"
    assert 1 <= len(choice["logprobs"]["content"]) <= 4
    assert all(entry["logprob"] <= 0 for entry in choice["logprobs"]["content"])


def test_python_client(run, server):
    check_token_lines(run(COMMANDS["generate"]), server)


def test_openai_client(run):
    answer, *alternatives = run(COMMANDS["openai"]).splitlines()
    assert answer == "The capital of France is Paris."
    assert len(alternatives) == 8
    assert re.fullmatch(r"-\d\.\d{4} ' Paris', -\d+\.\d{4} '.+'", alternatives[5])


def test_multiple_choice(run):
    *answers, summary = run(COMMANDS["multiple_choice"]).splitlines()
    assert [answer.split()[-1] for answer in answers] == ["Paris", "Jupiter", "oxygen"]
    assert summary == "3 of 3 right"


def test_classifier(run):
    (praise, _), (complaint, _) = numbered_lines(run(COMMANDS["classify"]))
    assert 0 < complaint < 0.5 < praise < 1


def test_rollouts(run):
    output = run(COMMANDS["rollouts"])
    rollouts = re.findall(r"^policy (\S+) unfiltered (\S+) (.+)$", output, re.MULTILINE)
    assert len(rollouts) == 4
    assert len({text for _, _, text in rollouts}) > 1
    assert all(float(unfiltered) < float(policy) < 0 for policy, unfiltered, _ in rollouts)
    assert output.endswith("Scoring gives the same bits: True\n")


@pytest.mark.parametrize("name", ["multiple_choice", "rollouts"])
def test_a_recipe_waits_for_its_server_and_keeps_to_its_model(checkout, plain, serve, tiny, name):
    other = serve(tiny(family="gpt2"))

    def run_at(address):
        return run_shell(COMMANDS[name].replace("127.0.0.1:50051", address), checkout)

    def lose_the_first(request, responses, context):
        if len(relay.requests) == 1:
            first = next(responses)
            first.ClearField("usage")
            yield first
            context.abort(grpc.StatusCode.UNAVAILABLE, "the workers were restarted")
        yield from responses

    def switch_weights(request, responses, context):
        relay.upstream = other
        return responses

    with Relay(plain, lose_the_first) as relay:
        assert run_at(relay.address) == run_at(plain.grpc_address)
    with Relay(plain, switch_weights) as relay, pytest.raises(AssertionError, match="FingerprintChanged"):
        run_at(relay.address)


def check_training(run):
    assert len(run["gaps"]) == 10
    assert all(0 < gap < 2e-4 for gap in run["gaps"]), run
    assert np.mean(run["rewards"][-3:]) > np.mean(run["rewards"][:3]) + 0.2, run


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("command", COMMANDS["grpo"].splitlines(), ids=["full", "lora"])
def test_grpo_raises_the_reward_on_the_trainers_own_logprobs(checkout, command):
    """test_trl.py holds the printed gap to the numbers in TRL's loss."""
    check_training(grpo.parse(run_shell(command, checkout)))


def test_the_manuals_plot_is_that_of_the_recorded_runs():
    runs = read_json(grpo.RECORD)
    assert grpo.PICTURE.read_text() == grpo.draw(runs)
    check_training(runs["Full weights"])
    check_training(runs["LoRA"])


def run_agent(checkout, server):
    return run_shell(
        COMMANDS["agent"].replace("http://127.0.0.1:8000", server.http_url), checkout
    ).splitlines()


def test_agent_gives_up_on_a_model_that_only_calls(checkout, serve, tmp_path):
    script = ['<tool_call>\n{"name": "count_stock", ', '"arguments": {"part": "nuts"}}\n</tool_call>']
    *calls, count, verdict = run_agent(checkout, serve(write_speaker(tmp_path, script)))
    assert calls == ['count_stock {"part": "nuts"} -> 962'] * 3
    assert count.startswith("The model wrote 9 of ")
    assert verdict == "Scoring gives the same bits: True"


@pytest.mark.full
def test_agent(checkout, serve):
    call, answer, _, verdict = run_agent(checkout, serve(published.GRANITE_MOE))
    assert call == 'count_stock {"part": "bolts"} -> 4817'
    assert "4817" in answer.replace(",", "")
    assert verdict == "Scoring gives the same bits: True"


def test_distillation(run, serve):
    lines = numbered_lines(run(COMMANDS["distill"], student=serve(published.SMOL_135M)))
    assert len(lines) == 6
    assert all(0 < divergence < 5 for divergence, _ in lines)


def test_a_model_has_nothing_to_teach_itself(run):
    assert [divergence for divergence, _ in numbered_lines(run(COMMANDS["distill"]))] == [0] * 6


@pytest.mark.full
def test_grpcurl(run, server):
    require("grpcurl")
    description, brace, messages = run(COMMANDS["grpcurl"]).partition("\n{\n")
    assert "rpc Score" in description
    replies = json.loads("[" + (brace + messages).replace("\n}\n{", "},{") + "]")
    tokens = [token for reply in replies for token in reply.get("tokens", [])]
    assert [token["id"] for token in tokens] == [token.id for token in greedy_tokens(server)]
    assert all(len(token["logprobs"]["top"]["ids"]) == 2 for token in tokens)
    assert replies[-1]["finishReason"] == "FINISH_REASON_LENGTH"


@pytest.mark.full
def test_go_client(run, server, checkout, tmp_path):
    require("go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc")
    if not all((DEBIAN_GOPATH / "src/google.golang.org" / name).is_dir() for name in ["grpc", "protobuf"]):
        pytest.skip("needs golang-google-grpc-dev and golang-google-protobuf-dev")
    # GOPATH mode builds with Debian's libraries, and so needs no network.
    (tmp_path / "src").mkdir()
    (tmp_path / "src/example").symlink_to(checkout / "examples/go")
    script = re.sub(r"^go mod .*\n", "", COMMANDS["go"], flags=re.MULTILINE)
    output = run(script, GO111MODULE="off", GOPATH=f"{tmp_path}:{DEBIAN_GOPATH}", GOFLAGS="-p=1")
    check_token_lines(output, server)


@pytest.mark.full
def test_lm_evaluation_harness(run, tmp_path):
    require("lm_eval")
    table = run(COMMANDS["lm_eval"], HF_DATASETS_CACHE=tmp_path, HF_UPDATE_DOWNLOAD_COUNTS=0)
    assert float(re.search(r"^\|questions *\|.*\|acc *\|.*?\| *([\d.]+)\|", table, re.MULTILINE)[1]) == 1
