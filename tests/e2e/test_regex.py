"""The grammars of regular expressions, against Python's re."""

import itertools
import random
import re

import pytest

from support.grammar_driver import GrammarDriver, GrammarError
from support.marks import full
from support.schemas import write_json_tokenizer
from support.tiny_tokenizer import EOS_ID

TEXTS = ["".join(letters) for size in range(4) for letters in itertools.product("ab1\n", repeat=size)]
ATOMS = [
    "a",
    "b",
    "1",
    ".",
    r"\d",
    r"\D",
    r"\w",
    r"\W",
    r"\s",
    r"\S",
    "[ab]",
    "[^a]",
    r"[^\W\d]",
    r"[\s\S]",
    r"\n",
]
QUANTIFIERS = ["", "", "", "*", "+", "?", "*?", "{2}", "{,2}", "{1,}", "{0,6}"]


@pytest.fixture(scope="module")
def driver(bin_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_json_tokenizer(folder)
    with GrammarDriver(bin_dir) as started:
        started.load(folder)
        yield started


def generate(draw, depth, asserts=True):
    def item():
        kind = draw.random()
        if depth and kind < 0.2:
            return f"(?:{generate(draw, depth - 1, asserts=False)}){draw.choice(QUANTIFIERS[:8])}"
        if depth and asserts and kind < 0.35:
            return f"({draw.choice(['?=', '?!', ''])}{generate(draw, depth - 1)})"
        return r"\Z" if asserts and kind < 0.38 else draw.choice(ATOMS) + draw.choice(QUANTIFIERS)

    return "|".join("".join(item() for _ in range(draw.randint(1, 3))) for _ in range(draw.choice([1, 1, 2])))


def check_walks(driver, pattern, count):
    walks = [driver.walk(seed, closers="ab1", leisure=4, most=12) for seed in range(count)]
    for walk in walks:
        assert not walk.ended or re.fullmatch(pattern, walk.text), (pattern, walk.text)
    return sum(walk.ended for walk in walks)


@pytest.mark.parametrize("seeds", [range(40), full(range(40, 600))], ids=str)
def test_generated_patterns(driver, seeds):
    ended = 0
    for seed in seeds:
        pattern = generate(random.Random(seed), 2)
        expected = [text for text in TEXTS if re.fullmatch(pattern, text)]
        try:
            driver.compile(driver.regex_format(pattern), [EOS_ID])
        except GrammarError as error:
            assert "limit of" in str(error) or (str(error), expected) == ("no text matches it", [])  # noqa: PT017
            continue
        assert list(filter(driver.matches, TEXTS)) == expected, pattern
        ended += check_walks(driver, pattern, 5)
    assert ended > 2 * len(seeds)


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        ("", ["", "a"]),
        ("^(yes|no)$", ["yes", "no", "yes\n", "nope"]),
        (r"(?P<area>\d{3})-\d{2}", ["123-45", "12-345"]),
        (r"[\]a\-^\\]+[a-]", ["]-^\\a-", "b-"]),
        (r"\x41\u00e9\U0001F600\t\0\.\"", ['Aé😀\t\0."', "A"]),
        ("[α-ω]{2}[^α-ω]", ["αωé", "αωβ", "aωé"]),
        ("a{b}{", ["a{b}{", "ab"]),
        (".", ["\r", "\n", "😀"]),
        (r"\D", ["é", "٣", "3"]),
        ("[a-z]{3,200}", ["ab", "abc", "a" * 200, "a" * 201]),
        ("[a-z]{5,}@[a-z]{1,9}", ["abcd@a", "abcde@a", "abcde@" + "a" * 10]),
    ],
)
def test_syntax(driver, pattern, texts):
    driver.compile(driver.regex_format(pattern), [EOS_ID])
    assert list(filter(driver.matches, texts)) == [text for text in texts if re.fullmatch(pattern, text)]
    check_walks(driver, pattern, 10)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"(a)\1", "a backreference"),
        ("(?P<a>b)(?P=a)", "a backreference"),
        ("(?<=a)b", "a lookbehind"),
        (r"a\b", r"a word boundary cannot be enforced: \b at offset 1"),
        (r"\p{L}", "a Unicode property"),
        ("(?i)a", "an inline flag"),
        ("(?>a)", "this kind of group"),
        ("a*+", "a possessive quantifier"),
        ("(?:(?!a).)*", "a repeated anchor or lookahead"),
        ("[[:alpha:]]", "a POSIX class"),
        ("[]a]", "a class that begins with ]"),
        (r"\q", "this escape"),
        (r"\x4", "this escape is not valid"),
        ("a\\", "this escape is not valid"),
        ("[a", "a class without its ]"),
        ("[z-a]", "a range that descends"),
        ("(a", "a group without its )"),
        ("a)", "a ) without its group"),
        ("*a", "nothing to repeat"),
        ("a{3,2}", "this count"),
        ("a{99999999999}", "this count"),
        ("(" * 65 + ")" * 65, "limit of 64"),
        ("(ab){5000}", "limit of 4096 states"),
        ("(?=a)b", "no text matches it"),
        (r"\ud800", "no text matches it"),
    ],
)
def test_refusals_name_the_construct(driver, pattern, reason):
    with pytest.raises(GrammarError, match=re.escape(reason)):
        driver.regex_format(pattern)
