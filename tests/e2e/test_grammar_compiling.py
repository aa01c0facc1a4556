"""The limits on compiling, the cache and the compilers' processes, through the grammar driver."""

import itertools
import json
import subprocess

import psutil
import pytest

from support.files import write_json
from support.grammar_driver import GrammarDriver, GrammarError
from support.grammar_formats import DEEP_LARK, HUGE_LARK, SLOW_EBNF, const, ebnf, lark, regex, token
from support.server import has_ended, wait_until
from support.tiny_tokenizer import EOS_ID, VOCABULARY, tokenizer_json, write_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(path)
    return path


@pytest.fixture
def driver(bin_dir, folder):
    with GrammarDriver(bin_dir) as started:
        started.load(folder)
        yield started


def compilers(driver):
    return [each for each in psutil.Process(driver.process.pid).children() if not has_ended(each)]


def kill_compilers(driver):
    """From then on, a new one shows that something was compiled."""
    for each in compilers(driver):
        each.kill()
    wait_until(lambda: not compilers(driver), "the compilers to end")


def refusal(driver, format_):
    with pytest.raises(GrammarError) as caught:
        driver.compile(format_, [EOS_ID])
    return str(caught.value)


REFUSALS = {
    "regex": (regex("(a"), "The parenthesis is not closed"),
    "ebnf": (ebnf("root ::= other"), 'line 1, column 10: Rule "other" is not defined'),
    "lark": (lark('start: "a"\nother: ('), "Lark error at line 2"),
    "format": ({"type": "other"}, "not recognized: other"),
    "json": ("{", "JSON"),
    "id": (token(VOCABULARY), "out of the vocabulary"),
    "schema in lark": (lark('start: %json {"type": "array", "uniqueItems": true}'), "%json is not supported"),
    **{
        name: (lark(f"start: part\npart[{name}{value}]: /a+/"), f"the attribute {name} of a rule")
        for name, value in [
            ("max_tokens", "=5"),
            ("max_chars", "=5"),
            ("temperature", "=0.5"),
            ("capture", ""),
        ]
    },
    **{
        f"lark's /{pattern}/{flag}": (lark(f"start: /{pattern}/{flag}"), message)
        for pattern, message in [
            ("a^b", "An anchor is supported only at an end"),
            ("a$b", "An anchor is supported only at an end"),
            (r"\Aab", "An escape of this letter"),
            ("a(?!b)b", "Lookahead is not supported"),
        ]
        for flag in ("", "i")
    },
    "brackets": (regex("(" * 100_000 + "a" + ")" * 100_000), "Nest layer exceeded"),
    "formats": ('{"type":"optional","content":' * 50_000 + "{}" + "}" * 50_000, "recursion depth exceeded"),
    "stack": (lark(DEEP_LARK), "nested too deeply to compile in 8 MiB of stack"),
    "memory": (lark(HUGE_LARK), "takes over 1024 MiB of memory to compile"),
    "size": (const("a" * (4 << 20)), "but may have 4194304"),
}


@pytest.mark.parametrize(("format_", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_grammar_is_refused_once_and_harms_no_other(driver, format_, message):
    first = refusal(driver, format_)
    assert message in first
    assert "Check failed" not in first
    kill_compilers(driver)
    assert refusal(driver, format_) == first
    assert compilers(driver) == []
    driver.compile(regex("a+"), [EOS_ID])
    assert driver.matches("aa")


@pytest.mark.parametrize("flag", ["", "i"])
def test_larks_regex_may_have_anchors_at_its_ends_and_escape_any_punctuation(driver, flag):
    driver.compile(lark(rf"start: /^a\"\-\n[^b$]$/{flag}"), [EOS_ID])
    assert [driver.matches(f'a"-\n{last}') for last in "c$"] == [True, False]


def test_a_grammar_whose_masks_are_too_large_is_refused(driver, tmp_path):
    """With so many words, each position has a bit for every id."""
    write_tokenizer(tmp_path)
    tokenizer = tokenizer_json()
    for id_, letters in enumerate(itertools.product("abcdefghijkABC", repeat=3), VOCABULARY):
        tokenizer["model"]["vocab"]["".join(letters)] = id_
    write_json(tmp_path / "tokenizer.json", tokenizer)
    driver.load(tmp_path, vocabulary_size=1 << 20)
    assert refusal(driver, regex("[a-z]" * 1100)) == "the compiled grammar would take over 128 MiB"


@pytest.mark.full
def test_a_grammar_that_takes_too_long_is_refused(driver):
    assert refusal(driver, ebnf(SLOW_EBNF)) == "the grammar takes over 10 seconds to compile"
    assert compilers(driver) == []


@pytest.mark.full
def test_a_grammar_that_outlasts_its_quick_try_is_compiled_among_the_slow_ones(driver):
    """The grammars grow until one has cost the quick compiler its life."""
    count = 5000
    while count == 5000 or compilers(driver):
        count += count // 3
        rules = "".join(f'r{index} ::= "a" r{index + 1} "b" | ""\n' for index in range(count))
        driver.compile(ebnf(f'root ::= r0\n{rules}r{count} ::= ""'), [EOS_ID])
    assert [driver.matches(text) for text in ("aabb", "aab")] == [True, False]


def test_one_compiler_starts_when_it_is_needed_and_serves_in_turn(driver):
    assert compilers(driver) == []
    driver.compile(regex("a+"), [EOS_ID])
    (compiler,) = compilers(driver)
    driver.compile(regex("b+"), [EOS_ID])
    assert compilers(driver) == [compiler]
    assert compiler.num_fds() == 3

    kill_compilers(driver)
    driver.compile(regex("a+"), [EOS_ID])
    assert driver.matches("aa")
    assert compilers(driver) == []


def test_equal_requests_share_one_compile(driver):
    outcomes = driver.race([regex("a+"), regex("b+"), regex("(")] * 100)
    assert outcomes == [0, 1, outcomes[2]] * 100
    assert "parenthesis" in outcomes[2]
    assert len(compilers(driver)) <= 2


def test_many_grammars_take_turns_at_two_compilers(driver):
    assert driver.race([regex(f"a{{{count}}}") for count in range(100)]) == list(range(100))
    assert len(compilers(driver)) <= 2


@pytest.mark.parametrize("kinds", [1, 2])
def test_slow_grammars_hold_up_neither_their_lane_nor_a_quick_one(driver, kinds):
    """There are more of them than a lane has threads. Two kinds take both of the quick compilers."""
    slow = [ebnf(SLOW_EBNF + " " * (index % kinds)) for index in range(6)]
    *cancelled, quick = driver.race([*slow, regex("a+")], cancel=len(slow))
    assert quick == len(slow)
    assert all("cancel" in each for each in cancelled)
    assert all(each.cmdline()[1] == "--compile-grammars" for each in compilers(driver))


def start_slow_compile(driver):
    request = {"do": "compile", "format": json.dumps(ebnf(SLOW_EBNF)), "ending_ids": []}
    driver.process.stdin.write(json.dumps(request).encode() + b"\n")
    driver.process.stdin.flush()
    wait_until(lambda: any(each.cpu_times().user > 0.1 for each in compilers(driver)), "the compile")
    return compilers(driver)[0]


def test_a_compiler_that_is_killed_fails_that_attempt_alone(driver):
    for _ in range(2):  # The second starts a compile, so the failure was not cached.
        start_slow_compile(driver).kill()
        assert "compiled the grammar was lost" in json.loads(driver.process.stdout.readline())["error"]


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_compiler_ends_with_its_parent(bin_dir, folder, is_busy):
    driver = GrammarDriver(bin_dir)
    driver.load(folder)
    driver.compile(regex("a"), [EOS_ID])
    compiler = start_slow_compile(driver) if is_busy else compilers(driver)[0]
    driver.process.kill()
    driver.process.communicate()
    wait_until(lambda: has_ended(compiler), "the compiler to end")


@pytest.mark.full
def test_the_cache_drops_the_least_recently_used(driver):
    def compile_large(number):
        driver.compile(json.dumps(const(str(number))) + " " * 4_000_000, [EOS_ID])

    for number in range(70):
        compile_large(number)
        compile_large(0)
    kill_compilers(driver)
    for number in (0, 10, 69):
        compile_large(number)
    assert compilers(driver) == []
    compile_large(1)
    assert len(compilers(driver)) == 1


def test_xgrammar_prints_nothing(bin_dir, folder, capfd):
    """It would warn of the escape and of the keyword, and quote the text around them."""
    with GrammarDriver(bin_dir) as driver:
        driver.load(folder)
        driver.compile(regex(r"a\@b"), [EOS_ID])
        driver.compile(
            {"type": "json_schema", "json_schema": {"type": "array", "uniqueItems": True}}, [EOS_ID]
        )
        refusal(driver, lark(DEEP_LARK))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("program", "has_it"), [("lockstep-router", True), ("lockstep-worker", False), ("lockstep", False)]
)
def test_only_the_router_holds_xgrammar(bin_dir, program, has_it):
    symbols = subprocess.run(["nm", bin_dir / program], capture_output=True, check=True).stdout
    assert (b"8xgrammar" in symbols) == has_it
