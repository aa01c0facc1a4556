"""`lockstep verify` passes a true server, fails a false one, and admits what it could not test."""

import json
import re
import shutil

import pytest

from support.api import pb
from support.command import Command
from support.examples import flipped
from support.files import edit_json
from support.relay import Relay

RUNS = ["cached", "batched", "speculated", "predicted", "mispredicted", "resumed", "scored", "combined"]
RUNS += ["continued", "branched", "chunked"]


@pytest.fixture
def verify(bin_dir):
    return lambda address, *flags: Command(bin_dir)("verify", "--server", address, "--seed", 1, *flags)


def rows_of(result):
    return {row["run"]: row for row in map(json.loads, result.out.splitlines())}


def test_a_true_server_passes_with_its_features_at_work(verify, speculating):
    result = verify(speculating.grpc_address, "--json", "--requests", 6, "--tokens", 32)
    assert result.status == 0, result.out
    rows = rows_of(result)
    assert list(rows) == RUNS
    for run, row in rows.items():
        missed_each_other = run in {"batched", "combined"} and row["most_at_once"] == 1  # A matter of timing.
        was_whole = row.get("prompt_chunks") == 1  # So is this.
        assert row["bits"] == ("untested" if missed_each_other or was_whole else "same"), row
        assert row["masked_tokens"] > 0
    assert 6 * 32 < rows["scored"]["tokens"] == rows["cached"]["tokens"] <= (6 + 2) * 32
    assert 0 < rows["resumed"]["tokens"] < rows["scored"]["tokens"]
    assert 0 < rows["mispredicted"]["accepted_draft_tokens"] < rows["mispredicted"]["drafted_tokens"]


def test_features_that_are_off_are_reported_as_untested(verify, plain):
    result = verify(plain.grpc_address)
    assert result.status == 0
    verdicts = dict(re.findall(r"^(\w+) +\d+ +\d+ +(\w+)", result.out, re.MULTILINE))
    assert (verdicts["cached"], verdicts["speculated"], verdicts["scored"]) == (
        "untested",
        "untested",
        "same",
    )
    assert (verdicts["continued"], verdicts["branched"]) == ("untested", "untested")
    assert "An untested run shows nothing" in result.out


def test_a_hit_within_the_first_turns_prompt_does_not_test_its_output(verify, speculating):
    def hide_deep_hits(request, responses, context):
        for response in responses:
            if response.HasField("usage"):
                response.usage.cached_prompt_tokens = min(response.usage.cached_prompt_tokens, 16)
            yield response

    with Relay(speculating, hide_deep_hits) as relay:
        rows = rows_of(verify(relay.address, "--json", "--requests", 2))
    assert [rows[run]["bits"] for run in ("cached", "continued", "branched")] == ["same", "untested", "same"]


def test_a_prompt_that_came_in_one_chunk_is_untested(verify, serve, tiny):
    server = serve(tiny(), draft="none", max_sequences=1)
    row = rows_of(verify(server.grpc_address, "--json", "--requests", 2, "--tokens", 4))["chunked"]
    assert (row["bits"], row["prompt_chunks"]) == ("untested", 1)


@pytest.mark.parametrize("tokens", [8, 31])
def test_the_long_prompt_is_cut_to_a_short_context(verify, serve, tiny, tokens):
    result = verify(serve(tiny(), max_context=32).grpc_address, "--json", "--tokens", tokens)
    assert result.status == 0, result.err
    assert rows_of(result)["continued"]["bits"] == "untested"


def test_a_model_that_names_no_ending_id_passes_under_constraints(verify, start_server, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    for name in "config.json", "generation_config.json":
        edit_json(folder / name, "eos_token_id")
    edit_json(folder / "tokenizer_config.json", "eos_token")
    server = start_server(folder)
    assert server.get_model().eos_token_ids == []
    result = verify(server.grpc_address, "--json", "--tokens", 8)
    assert result.status == 0, result.err
    assert rows_of(result)["scored"]["masked_tokens"] > 0


class RelayWithoutConstraints(Relay):
    """As a server that does not know the field."""

    def Generate(self, request, context):
        request.ClearField("constraint")
        return super().Generate(request, context)

    Score = Generate


def test_a_server_that_ignores_constraints_passes_and_they_are_untested(verify, speculating):
    with RelayWithoutConstraints(speculating) as relay:
        result = verify(relay.address, "--tokens", 8)
    assert result.status == 0
    assert "Constraints are untested" in result.out
    assert re.search(rf"^scored +{4 * 8} +\d+ +same *$", result.out, re.MULTILINE)


def spoil_allowed(logprobs):
    logprobs.allowed_log_mass = flipped(logprobs.allowed_log_mass)


def spoil_raw(logprobs):
    logprobs.raw = flipped(logprobs.raw)


def spoil_top(logprobs):
    logprobs.top.values[4] = flipped(logprobs.top.values[4])


def spoil_row(logprobs):
    logprobs.row = logprobs.row[:-4] + bytes([logprobs.row[-4] ^ 1]) + logprobs.row[-3:]


@pytest.mark.parametrize(
    ("run", "is_victim", "spoil", "field"),
    [
        ("scored", lambda request: isinstance(request, pb.ScoreRequest), spoil_raw, "raw"),
        ("resumed", lambda request: getattr(request, "resume_token_ids", None), spoil_top, "top: values[4]"),
        (
            "predicted",
            lambda request: getattr(request, "prediction", pb.Prompt()).ByteSize(),
            spoil_row,
            "row[",
        ),
        (
            "scored",
            lambda request: isinstance(request, pb.ScoreRequest) and request.constraint.json_schema,
            spoil_allowed,
            "allowed_log_mass",
        ),
        (
            "chunked",
            lambda request: isinstance(request, pb.GenerateRequest) and request.logprobs.prompt_from,
            spoil_raw,
            "raw",
        ),
    ],
    ids=["raw", "top", "row", "allowed", "sequel"],
)
def test_one_flipped_bit_fails(verify, speculating, run, is_victim, spoil, field):
    def flip_once(request, responses, context):
        for response in responses:
            if is_victim(request) and response.tokens and spoils:
                spoils.pop()(response.tokens[-1].logprobs)
            yield response

    spoils = [spoil]
    with Relay(speculating, flip_once) as relay:
        result = verify(relay.address, "--json", "--tokens", 8)
    assert result.status == 1
    assert "1 of 11 runs gave other bits" in result.err
    assert f": {field}" in rows_of(result)[run]["difference"]
