"""Masks, through the grammar driver, against Python's re and parsers of its own."""

import itertools
import random
import re

import pytest

from support.files import write_json
from support.grammar_driver import GrammarDriver, GrammarError
from support.grammar_formats import AMBIGUOUS_EBNF, const, ebnf, either, lark, regex, sequence, token
from support.tiny_tokenizer import EOS_ID, PIECES, tokenizer_json, write_tokenizer

# Tokens that straddle the parts of a grammar. In sorted order "xzxy" follows "xy", and contains it.
LONG_PIECES = [
    '"},{"',
    '":"',
    "))",
    ")+(",
    "1+",
    "12",
    " and ",
    "xy",
    "xzxy",
    "é",
    "éa",
    "日本",
    "<call>",
    "aaaa",
    "ab)",
]
ID_OF = {piece: len(PIECES) + index for index, piece in enumerate(LONG_PIECES)}
PADDING_ID = len(PIECES) + len(LONG_PIECES) + 1  # The model has it, and the tokenizer does not.
VOCABULARY = PADDING_ID + 4
START_ID = 1
TEXT_OF = {id_: piece for id_, piece in enumerate([*PIECES, *map(str.encode, LONG_PIECES)]) if id_ > EOS_ID}


def byte_ids(text):
    return [PIECES.index(bytes([byte])) for byte in text.encode()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(path)
    tokenizer = tokenizer_json()
    ordinary = {**tokenizer["added_tokens"][0], "special": False}
    # The byte-level decoder reads an added token as it reads the others.
    spellings = {
        text: "".join(list(tokenizer["model"]["vocab"])[id_] for id_ in byte_ids(text)) for text in ID_OF
    }
    tokenizer["added_tokens"] += [
        {**ordinary, "id": id_, "content": spellings[text]} for text, id_ in ID_OF.items()
    ]
    write_json(path / "tokenizer.json", tokenizer)
    return path


@pytest.fixture(scope="module")
def driver(bin_dir, folder):
    with GrammarDriver(bin_dir) as started:
        started.load(folder, VOCABULARY)
        assert started.spell(ID_OF.values()) == "".join(LONG_PIECES).encode()
        yield started


def is_sum(text):
    """Numbers and bracketed sums, joined by plus signs."""
    flat = r"(\d+|#)(\+(\d+|#))*"
    while (shorter := re.sub(rf"\({flat}\)", "#", text)) != text:
        text = shorter
    return bool(re.fullmatch(flat, text))


def by_pattern(pattern):
    return lambda text: bool(re.fullmatch(pattern, text))


SUM_EBNF = 'root ::= term ("+" term)*\nterm ::= [0-9]+ | "(" root ")"'
SUM_LARK = 'start: start "+" term | term\nterm: NUMBER | "(" start ")"\nNUMBER: /[0-9]+/'
PATTERNS = [
    r"(ab|a)*b?\)",
    r"[a-c]{2,4}(-x)?",
    r"x(zx)*y",
    "(é|日本|a)+",
    r'"[^"]*"',
    r"(a{2}){1,3}|b{3,}",
    "[ab]{2,130}c",
]
# A format, its reference, and letters from which to make texts.
LANGUAGES = {
    **{each: (regex(each), by_pattern(each), sorted(set(each) & set('abcxyz-)é日本"'))) for each in PATTERNS},
    "ebnf": (ebnf(SUM_EBNF), is_sum, "1+()"),
    "lark": (lark(SUM_LARK), is_sum, "1+()"),
    "lark ignore": (lark('start: "a" ("b" | "c")+\n%ignore " "'), by_pattern("a *([bc] *)+"), "abc "),
    "choice": (either(*map(const, ["a", "ab", "", "é\0", "b a"])), by_pattern("a|ab||é\0|b a"), "abé\0 "),
}
FORMATS = {
    **{name: each[0] for name, each in LANGUAGES.items()},
    "json": {"type": "json_schema", "json_schema": {"type": "array", "items": {"type": "object"}}},
    "length": {"type": "json_schema", "json_schema": {"type": "string", "minLength": 3, "maxLength": 9}},
    "words": ebnf('root ::= word (" and " word)*\nword ::= letter+\nletter ::= [a-z] | "(" word ")"'),
    "text": {"type": "tag", "begin": "a", "content": {"type": "any_text"}, "end": "<call>"},
    "tokens": sequence({"type": "any_tokens", "exclude_tokens": [START_ID]}, token(START_ID), ebnf(SUM_EBNF)),
}
CLOSERS = [")", '"', "}", "]", "c", "y", "<call>", "1", [START_ID]]


@pytest.mark.parametrize("name", LANGUAGES)
def test_a_grammar_admits_the_texts_of_its_reference_and_no_others(driver, name):
    format_, is_valid, letters = LANGUAGES[name]
    driver.compile(format_, [EOS_ID])
    texts = ["".join(each) for size in range(5) for each in itertools.product(letters, repeat=size)]
    assert [text for text in texts if driver.matches(byte_ids(text))] == list(filter(is_valid, texts)) != []
    for seed in range(30):
        walk = driver.walk(seed, CLOSERS)
        assert walk.ended
        assert is_valid(walk.text), seed


@pytest.mark.parametrize("name", FORMATS)
def test_a_mask_holds_the_ids_that_are_accepted_whatever_was_tried_before(driver, name):
    driver.compile(FORMATS[name], [EOS_ID])
    for seed in range(4):
        ids, masks = driver.walk(seed, CLOSERS, leisure=10, most=30).ids, []
        for index, id_ in enumerate(ids):
            driver.walk(index, CLOSERS, most=3)
            driver.forced()
            masks.append(driver.mask())
            assert masks[-1] == driver.acceptable(), (seed, index)
            assert driver.accept([id_]) == 1
        for mask in reversed(masks):
            driver.roll_back(1)
            assert driver.mask() == mask


@pytest.mark.parametrize(
    "format_",
    [
        ebnf('root ::= [ -z] [ -z]{0,2} "~" | "~" [^~]{3,200} "~"'),
        ebnf('root ::= "a"{126} [ -z] [^~]{0,3} "~"'),
        ebnf('root ::= [ -z] ([ -z] more){0,130} "~"\nmore ::= "" | "~" root'),
        lark('start: word "~"\nword[lazy]: /[ -z]*z/'),
    ],
    ids=str,
)
def test_the_compilers_shortcut_takes_only_what_the_parser_would(driver, format_):
    """It serves the states that many tokens may follow. A token must not outrun a count or a lazy rule."""
    driver.compile(format_, [EOS_ID])
    for id_ in driver.walk(1, ["a"], leisure=0, most=135).ids:
        assert driver.mask() == driver.acceptable()
        assert driver.accept([id_]) == 1


def test_a_mask_holds_every_token_that_leads_to_a_match(driver):
    texts = ["xzxy", "xz and é", "日本aaaa", 'a":"b']
    driver.compile(either(*map(const, texts)), [EOS_ID])
    for data in map(str.encode, texts):
        for size, byte in enumerate(data):
            starts = {
                each.encode()[size:end]
                for each in texts
                if each.encode()[:size] == data[:size]
                for end in range(30)
            }
            assert driver.mask() == [id_ for id_, piece in TEXT_OF.items() if piece in starts]
            driver.accept([PIECES.index(bytes([byte]))])
        assert driver.mask() == [EOS_ID]
        driver.restart()


def test_a_token_is_not_refused_along_with_one_that_it_contains(driver):
    driver.compile(regex("x[z-~]xy|.#"), [EOS_ID])
    assert ID_OF["xzxy"] in driver.mask()
    assert ID_OF["xy"] not in driver.mask()


def test_masks_do_not_depend_on_the_grammars_compiled_before(driver, folder):
    def masks(name):
        driver.compile(FORMATS[name], [EOS_ID])
        return [(driver.mask(), driver.accept([id_])) for id_ in driver.walk(1, CLOSERS, most=20).ids]

    forwards = {name: masks(name) for name in FORMATS}
    driver.load(folder, VOCABULARY)
    assert {name: masks(name) for name in reversed(FORMATS)} == forwards


@pytest.mark.parametrize(
    "format_", [regex(r"[\s\S]*"), ebnf("root ::= [^a]*"), lark("start: /[^a]+/"), FORMATS["length"]], ids=str
)
def test_text_is_valid_utf8(driver, format_):
    driver.compile(format_, [EOS_ID])
    driver.accept(byte_ids('"'))
    ends = [b"", b"\x80", b"\xbf", b"\x80\x80", b"\xbf\xbf"]
    for lead, second, end in itertools.product(
        [0x80, 0xC0, 0xC1, 0xC2, 0xE0, 0xED, 0xF0, 0xF4, 0xF5], [0x80, 0x90, 0xA0], ends
    ):
        data = bytes([lead, second]) + end
        ids = [PIECES.index(bytes([byte])) for byte in data + b"b"]
        count = driver.accept(ids)
        driver.roll_back(count)
        assert (count == len(ids)) == (data.decode(errors="ignore").encode() == data), data


@pytest.mark.parametrize(
    "format_", [regex(".*"), {"type": "any_text"}, {"type": "any_tokens", "exclude_tokens": [9]}], ids=str
)
def test_free_text_admits_no_special_token_and_no_id_without_a_piece(driver, format_):
    driver.compile(format_, [EOS_ID])
    assert driver.mask() == driver.acceptable()
    assert set(driver.mask()) - set(TEXT_OF) == {EOS_ID}


def test_the_spelling_of_a_special_token_is_only_text(driver):
    driver.compile(const("<|im_start|>"), [EOS_ID])
    assert not driver.matches([START_ID])
    assert driver.matches(byte_ids("<|im_start|>"))


@pytest.mark.parametrize("id_", [START_ID, PADDING_ID, ID_OF["<call>"]])
def test_a_grammar_can_name_any_id(driver, id_):
    driver.compile(sequence(const("a"), token(id_), const("b")), [EOS_ID])
    assert driver.accept(byte_ids("a")) == 1
    assert driver.mask() == driver.acceptable() == [id_]
    assert driver.matches([id_, *byte_ids("b")])


def test_a_token_that_is_both_named_and_spelled_keeps_both_readings(driver):
    call = ID_OF["<call>"]
    named = sequence(token(call), ebnf(SUM_EBNF), const("a"))
    driver.compile(either(named, sequence(const("<call>"), lark(SUM_LARK), const("b"))), [EOS_ID])
    assert [driver.matches([call, *byte_ids("(1)" + end)]) for end in "abc"] == [True, True, False]


def test_ending_ids_are_allowed_exactly_where_the_grammar_is_complete(driver):
    (letter,) = byte_ids("a")
    endings = [EOS_ID, START_ID, letter, PADDING_ID]
    driver.compile(regex("[a-c]{2,}"), [*endings, VOCABULARY + 40])
    for count in range(4):
        assert set(driver.mask()) & set(endings) == set(endings if count >= 2 else [])
        assert driver.mask() == driver.acceptable()
        driver.accept(byte_ids("b"))
    before = driver.mask()
    assert driver.accept([letter, letter]) == 1
    assert driver.acceptable() == []
    driver.roll_back(1)
    assert driver.mask() == before


def test_a_grammar_that_leaves_no_token_says_so(driver):
    driver.compile(const("b#"), byte_ids("#"))
    driver.accept(byte_ids("b"))
    with pytest.raises(GrammarError, match="allows no token after the first 1"):
        driver.mask()


def test_a_vocabulary_smaller_than_the_tokenizers_is_cut_short(bin_dir, folder):
    with GrammarDriver(bin_dir) as small:
        small.load(folder, 100)
        small.compile({"type": "any_text"}, [EOS_ID])
        assert small.mask() == small.acceptable() == list(range(EOS_ID, 100))


@pytest.mark.parametrize(
    ("format_", "most", "pieces"),
    [
        (const("xzxy and 12"), 9, ["xzxy", " and ", "12"]),
        (const("xzxy and 12"), 2, ["xzxy", " and "]),
        (regex("xy1[0-9]"), 9, ["xy"]),  # "1" may be the start of "12".
        (regex("(xy)?"), 9, []),
        (either(const("xy"), token(START_ID)), 9, []),
        (ebnf('root ::= "xy" root'), 3, ["xy"] * 3),
    ],
)
def test_forced_text_is_offered_as_tokens(driver, format_, most, pieces):
    driver.compile(format_, [EOS_ID])
    ids = driver.forced(most)
    assert ids == [ID_OF[piece] for piece in pieces]
    assert driver.accept(ids) == len(ids)


def fails_after(driver, ids, drafts=0):
    """Follows the ids as a request would, with drafts that are all rolled back."""
    driver.restart()
    for count, id_ in enumerate(ids):
        driver.roll_back(driver.accept([ID_OF["aaaa"]] * random.Random(count).randint(0, drafts)))
        try:
            driver.mask()
        except GrammarError as error:
            return count, str(error)
        assert driver.accept([id_]) == 1
    return None


def test_an_ambiguous_grammar_fails_at_one_token_whatever_the_drafts(driver):
    driver.compile(ebnf(AMBIGUOUS_EBNF), [EOS_ID])
    count, message = fails_after(driver, byte_ids("a" * 1000))
    assert message.startswith("the grammar is too ambiguous to follow past ")
    assert count > 30
    assert fails_after(driver, byte_ids("a" * 1000), drafts=2) == (count, message)


def test_a_replay_past_the_limit_is_cut_short_and_can_be_rolled_back(driver):
    driver.compile(ebnf(AMBIGUOUS_EBNF), [EOS_ID])
    assert driver.accept(byte_ids("a") * 100_000) == 100_000
    with pytest.raises(GrammarError, match="too ambiguous"):
        driver.mask()
    assert driver.forced() == []
    driver.roll_back(100_000 - 3)
    assert driver.mask() == driver.acceptable()
    assert driver.matches("ab")
    assert not driver.matches("c")


def test_long_and_deep_outputs_stay_within_the_limits(driver):
    driver.compile(FORMATS["json"], [EOS_ID])
    assert driver.matches("[" + '{"the text": "is on and on", "n": [1, 2.5]},' * 10_000 + "{}]")
    assert driver.matches('[{"a":' + "[" * 20_000 + "]" * 20_000 + "}]")


def test_a_parser_keeps_a_bounded_number_of_states(driver):
    rules = "".join(f'r{index} ::= "a"* "{index}" r{index}?\n' for index in range(40))
    driver.compile(ebnf(f"root ::= {' | '.join(f'r{index}' for index in range(40))}\n{rules}"), [EOS_ID])
    driver.accept([ID_OF["aaaa"]] * 5_000)
    assert not driver.matches("")
    driver.accept([ID_OF["aaaa"]] * 10_000)
    with pytest.raises(GrammarError, match="too ambiguous"):
        driver.mask()
