"""`score` reads data sets as people's tools write them, and gives no perplexity to their syntax."""

import bz2
import gzip
import json
import lzma

import pytest

from support.command import Command

ROWS = [{"id": 1, "text": "The cat sat."}, {"id": 2, "text": "It was warm."}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def score(bin_dir, plain):
    def run(content, *flags):
        content = content if isinstance(content, bytes) else content.encode()
        return Command(bin_dir)("score", "--server", plain.grpc_address, "--json", *flags, stdin=content)

    return run


@pytest.mark.parametrize(
    "ignored",
    [
        float("nan"),
        [float("inf"), -float("inf")],
        10**40,
        "\ud83d",
        {"\0": -1.5},
        {"text": "\udc00", "id": 3},
        "'",
    ],
    ids=ascii,
)
def test_an_ignored_member_may_hold_whatever_python_writes(score, ignored):
    lines = "".join(json.dumps({"before": ignored, **row, "after": ignored}) + "\n" for row in ROWS)
    assert score(lines).objects == score(LINES).objects


@pytest.mark.parametrize(
    "given",
    [10**40, -(2**63) - 1, "a \ud83d, b}", "\x1b\x9b/é", {"a": [1, 0.1], "\0": None}, 1e300],
    ids=ascii,
)
def test_an_id_is_copied_unaltered(score, given):
    assert score(json.dumps({"text": "a b", "id": given, "x": 1})).object["id"] == given


def test_an_id_stays_json(score):
    assert (
        '"id":[null,null,"NaN"],'
        in score('{"text": "a b", "id": 1, "\\u0069d": [NaN, -Infinity, "NaN"]}').out
    )


def test_a_pair_of_surrogates_is_a_character(score):
    row = {"text": "\U0001f600 \\ud83d"}
    assert score(json.dumps(row)).object == score(json.dumps(row, ensure_ascii=False)).object


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(ROWS), "a JSON array, not JSON Lines"),
        ("\n" + json.dumps(ROWS, indent=2), "a JSON array, not JSON Lines"),
        (json.dumps(ROWS)[:-9], "a JSON array, not JSON Lines"),
        (json.dumps(["one text", "another"], indent=1), "a JSON array, not JSON Lines"),
        ("[]", "a JSON array, not JSON Lines"),
        ('["a", "b"]\n["c", "d"]', "a JSON array, not JSON Lines"),
        (json.dumps(ROWS[0], indent=2), "`jq -c .` puts each on one line"),
        ("\n".join(map(str, ROWS)), "line 1: not valid JSON: strings need double quotes"),
        (f"```jsonl\n{LINES}```\n", "line 1: not valid JSON"),
        ("# Exported on Monday\n" + LINES, "line 1: not valid JSON"),
        ("id,text\n1,The cat sat.\n", "a table (CSV or TSV)"),
        ('"Prompt";"Completion"\n"a";"b"\n', "a table (CSV or TSV)"),
        ("text\tlabel\nThe cat sat.\t1\n", "a table (CSV or TSV)"),
        (json.dumps({"text": "cut \ud83d"}), "line 1: text: holds half of a surrogate pair"),
        (
            json.dumps({"prompt": "\ude00", "completion": "a"}),
            "line 1: prompt: holds half of a surrogate pair",
        ),
        (json.dumps({"text": "a", "text\0": "b"}), "line 1: a JSON key holds NUL"),
        (json.dumps({"text": float("nan")}), "line 1: text: must be a string"),
        (gzip.compress(LINES.encode(), mtime=0), "unpack it if it is compressed"),
        (bz2.compress(LINES.encode()), "unpack it if it is compressed"),
        (lzma.compress(LINES.encode()), "unpack it if it is compressed"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_another_format_is_named(score, content, message):
    result = score(content)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


@pytest.mark.parametrize("name", ["data.txt", "data", "data.JSONL", "data.jsonl.1"])
def test_json_lines_are_known_under_any_name(score, tmp_path, name):
    (tmp_path / name).write_text("\n" + LINES)
    assert [each["id"] for each in score("", "--file", tmp_path / name).objects] == [1, 2]


def test_a_table_is_known_by_its_name_and_can_be_scored_as_text(score, tmp_path):
    (tmp_path / "data.csv").write_text("a,b\n1,2\n")
    assert "--format text scores the file as it is" in score("", "--file", tmp_path / "data.csv").err
    assert score("", "--file", tmp_path / "data.csv", "--format=text").object == score("a,b\n1,2").object


@pytest.mark.parametrize(
    "text",
    ["[1] A note.", "[1]\nA note.", '["Hello," he said.]', "{name} is here", "Call, text, write\nus", "text"],
)
def test_prose_is_still_prose(score, text):
    assert "".join(token["text"] for token in score(text).object["tokens"]) == text
