"""Each option of tokenizer.json acts as in the tokenizers library, or is refused by name."""

import itertools
import json
import random

import pytest
from tokenizers import Tokenizer

from support.family_tokenizers import FAMILIES, family_json
from support.files import damage
from support.sample_texts import FIXED_TEXTS, PROSE, random_texts
from support.text_driver import EncodeError, LoadError


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def byte_level(**options):
    plain = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return plain | options


def metaspace(scheme, **options):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, **options}


def changed(family, model=None, **sections):
    file = json.loads(family_json(family))
    file["model"] |= model or {}
    return file | sections


def splitting(*steps):
    return changed("qwen", pre_tokenizer={"type": "Sequence", "pretokenizers": [*steps, byte_level()]})


def adding(family, *flags):
    file = changed(family)
    for place, content in enumerate(["<x>", "<x>y", "the", "é z", "\n\n"]):
        token = {"id": 5000 + place, "content": content}
        names = ("single_word", "lstrip", "rstrip", "normalized", "special")
        is_blank = content.isspace()  # The library panics if such a token strips on both sides.
        file["added_tokens"].append(token | {each: each in flags and not is_blank for each in names})
    return file


def with_tokens(*tokens):
    file = changed("mistral")
    file["model"]["vocab"] |= {token: len(file["model"]["vocab"]) + at for at, token in enumerate(tokens)}
    return file


def without_a_byte(**model):
    file = changed("mistral", model)
    file["model"]["vocab"]["<gone>"] = file["model"]["vocab"].pop("<0xE2>")
    return file


def around(*names):
    items = [{"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}} for name in names]
    tokens = {"two": {"id": "two", "ids": [1, 2], "tokens": ["<s>", "</s>"]}}
    template = {"type": "TemplateProcessing", "single": items, "pair": items, "special_tokens": tokens}
    return changed("mistral", post_processor=template)


def normalizing(*steps, family="mistral"):
    return changed(family, normalizer={"type": "Sequence", "normalizers": list(steps)})


def replace(pattern, content, kind="Regex"):
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


FORMS = ["NFC", "NFD", "NFKC", "NFKD"]
BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
PATTERNS = [
    r"\d{,2}\D",
    r"\p{Han}+|[\u3040-\u30ff]+",
    r"^\S+|\s+$",
    r"a*",
    r"(?=[A-Z])",
    r"[^]\v.]+?[\x{20}e]",
]
CASED_WORDS = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[\p{P}\p{S}]+"

SUPPORTED = {
    **{
        f"{behavior}, invert {invert}": splitting(split(r"[\se]", behavior, invert))
        for behavior in BEHAVIORS
        for invert in (False, True)
    },
    **{pattern: splitting(split(pattern, "Removed")) for pattern in [*PATTERNS, CASED_WORDS]},
    **{name: normalizing({"type": name}) for name in [*FORMS, "Lowercase"]},
    **{
        f"Strip {left} {right}": normalizing({"type": "Strip", "strip_left": left, "strip_right": right})
        for left, right in [(True, True), (True, False), (False, True)]
    },
    **{
        f"Replace {pattern}": normalizing(replace(pattern, content))
        for pattern, content in [(" {2,}", "▁"), (r"\s+", ""), (r"\S\S", "x"), (r"\S", "é")]
    },
    "Replace of nothing": normalizing(replace("(?<=[e.])a*", "-"), family="qwen"),
    **{name: splitting({"type": name}) for name in ("Whitespace", "WhitespaceSplit", "Punctuation")},
    "runs of punctuation": splitting({"type": "Punctuation", "behavior": "Contiguous"}),
    "a delimiter": splitting({"type": "CharDelimiterSplit", "delimiter": "."}),
    **{
        name: changed("mistral", post_processor={"type": name, "cls": ["<s>", 1], "sep": ["</s>", 2]} | more)
        for name, more in [
            ("BertProcessing", {}),
            ("RobertaProcessing", {"trim_offsets": True, "add_prefix_space": False}),
        ]
    },
    "a literal pattern": splitting(split(".", kind="String")),
    "runs of digits": splitting({"type": "Digits", "individual_digits": False}),
    "a prefix space": changed("qwen", pre_tokenizer=byte_level(add_prefix_space=True, use_regex=True)),
    **{
        f"Metaspace {scheme}": changed("mistral", pre_tokenizer=metaspace(scheme), decoder=metaspace(scheme))
        for scheme in ("always", "first", "never")
    },
    **{
        f"{family} added {' '.join(flags)}": adding(family, *flags)
        for family in ("qwen", "llama2", "mistral")
        for flags in [
            (),
            ("single_word",),
            ("lstrip",),
            ("rstrip", "special"),
            ("normalized", "lstrip", "rstrip"),
        ]
    },
    "merges as strings": changed(
        "qwen", {"merges": [" ".join(pair) for pair in changed("qwen")["model"]["merges"]]}
    ),
    "merges out of order": changed("qwen", {"merges": changed("qwen")["model"]["merges"][::-1]}),
    "fused unknowns": without_a_byte(),
    "separate unknowns": without_a_byte(fuse_unk=False, byte_fallback=False),
    "dropped unknowns": without_a_byte(unk_token=None),
    "NUL as a token": with_tokens("\x00", "a\x00"),
    "an added token listed twice, and an empty one": changed(
        "qwen",
        added_tokens=[
            changed("qwen")["added_tokens"][0] | {"content": content, "lstrip": strips}
            for content, strips in [("<x>", False), ("", False), ("<x>", True), ("<s>", False)]
        ],
    ),
    "tokens on both sides": around("two", "A", "two"),
}


def write(folder, file):
    (folder / "tokenizer.json").write_text(json.dumps(file))
    return folder


def assert_agrees(driver, folder, texts):
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in texts:
        ids = library.encode(text).ids
        expected = (ids, library.decode(ids, skip_special_tokens=False))
        agrees = driver.encode(folder, text=text, parse_special_tokens=True) == expected
        assert agrees, ascii(text[:200])  # A diff of a long text would take minutes.


@pytest.mark.parametrize("case", SUPPORTED)
def test_an_option_acts_as_in_the_library(driver, tmp_path, case):
    spellings = ["<x>", "<x>y", "e\u0301 z", "<s>"]
    texts = [
        " ".join(FIXED_TEXTS),
        " \n İΣ ｶﾞ ㄱㅏ ﬁ\u0301 \ufdfa ",
        *random_texts(5, 12, spellings),
        "".join(random_texts(6, 100, spellings)),
    ]
    assert_agrees(driver, write(tmp_path, SUPPORTED[case]), texts)


DECODERS = [
    replace("▁", " ", "String"),
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]
DECODER_ORDERS = [
    *itertools.permutations(DECODERS),
    *itertools.permutations([metaspace("first"), *DECODERS[1:3]]),
    [*DECODERS[:3], {"type": "Strip", "content": "e", "start": 2, "stop": 1}],
    [DECODERS[1], byte_level(), DECODERS[0], DECODERS[3]],
]


@pytest.mark.parametrize("steps", DECODER_ORDERS, ids=lambda steps: " ".join(step["type"] for step in steps))
def test_decoders_in_any_order(driver, tmp_path, steps):
    file = changed("mistral", decoder={"type": "Sequence", "decoders": steps})
    assert_agrees(driver, write(tmp_path, file), [PROSE, "  ☃☃ é <s> the"])
    library, text = Tokenizer.from_str(json.dumps(file)), "a ☃☃ b\x01 the  end."
    pieces = driver.ask(tmp_path, text=text)["pieces"]  # What a stream sends, which is never at the start.
    whole = library.decode([1, *library.encode(text).ids], skip_special_tokens=False)
    assert "<s>" + pieces == whole


def test_a_merge_at_the_end_of_a_word_can_change_its_start(driver, tmp_path):
    """Each pair merges before the one to its left, so no window can be settled until the end is seen."""
    letters = [chr(0x4E00 + place) for place in range(10_000)]
    merges = [[left, right] for left, right in zip(letters[-2::-1], letters[::-1], strict=False)]
    vocabulary = {token: id_ for id_, token in enumerate(letters + ["".join(pair) for pair in merges])}
    file = {"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}, "decoder": {"type": "Fuse"}}
    assert_agrees(driver, write(tmp_path, file), ["".join(letters), "".join(letters[:-1])])


EVERY_CHARACTER = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)]


RARER_CATEGORIES = [
    pytest.param(each, marks=pytest.mark.full) for each in ("Lm", "Lo", "Nd", "P", "S", "Han")
]


@pytest.mark.parametrize("category", ["L", "Lu", "Ll", "M", "N", "White_Space", *RARER_CATEGORIES])
def test_every_character_has_the_librarys_category(driver, tmp_path, category):
    others = r"\S+" if category == "White_Space" else rf"\P{{{category}}}+"
    file = splitting(split(others, "Removed")) | {"normalizer": None}
    assert_agrees(driver, write(tmp_path, file), ["".join(map(chr, EVERY_CHARACTER))])


def test_every_character_is_a_digit_or_not_as_in_the_library(driver, tmp_path):
    file = splitting({"type": "Digits", "individual_digits": True}, split(r"..+", "Removed"))
    text = "aa".join(map(chr, EVERY_CHARACTER[0x20:0x20000]))
    assert_agrees(driver, write(tmp_path, file | {"normalizer": None}), [text])


@pytest.mark.full
@pytest.mark.parametrize("step", [{"type": "Whitespace"}, {"type": "Punctuation"}], ids=str)
def test_every_character_splits_words_or_not_as_in_the_library(driver, tmp_path, step):
    file = splitting(step, split(r"..+", "Removed")) | {"normalizer": None}
    assert_agrees(driver, write(tmp_path, file), ["aa".join(map(chr, EVERY_CHARACTER))])


@pytest.mark.full
@pytest.mark.parametrize("name", [*FORMS, "Lowercase"])
def test_every_character_is_normalized_as_in_the_library(driver, tmp_path, name):
    text = "".join(f" q\u0345{chr(each)}\u0334 {chr(each)}" for each in EVERY_CHARACTER)
    assert_agrees(driver, write(tmp_path, changed("qwen", normalizer={"type": name})), [text])


def test_the_vowel_before_hanguls_final_consonants_survives_nfc(driver, tmp_path):
    texts = [
        "\uac00\u11a7",
        "\u1100\u1161\u11a7\u11a8",
        "\uac00\u0301\u11a7",
    ]  # utf8proc alone would drop it.
    assert_agrees(driver, write(tmp_path, changed("qwen")), texts)


REFUSED = {
    "model: Unigram is not supported": changed("qwen", {"type": "Unigram"}),
    "model: dropout": changed("qwen", {"dropout": 0.1}),
    "model: end_of_word_suffix": changed("qwen", {"end_of_word_suffix": "</w>"}),
    "model: vocab: two tokens have the id 0": changed("qwen", {"vocab": {"a": 0, "b": 0}}),
    'model: vocab: the id of "a"': changed("qwen", {"vocab": {"a": 2**31}}),
    'merges[0]: "☃" is not in the vocabulary': changed("qwen", {"merges": ["a ☃"]}),
    "merges[0]: must be a pair": changed("qwen", {"merges": [["a"]]}),
    "normalizer: Precompiled is not supported": normalizing({"type": "Precompiled"}),
    "a second NFKC": normalizing({"type": "NFKC"}, {"type": "NFKD"}),
    "normalizer: Replace: could make a text": normalizing(*[replace("a", "aaaa")] * 2),
    "decoder: Replace with a Regex": changed("qwen", decoder=replace("a", "b")),
    "pre_tokenizer: UnicodeScripts is not supported": splitting({"type": "UnicodeScripts"}),
    "a second ByteLevel": splitting(byte_level()),
    "more steps than the limit": splitting(*[split("a")] * 16),
    r"\h is not supported": splitting(split(r"\h")),
    "{1,3}+ is not supported": splitting(split(r"\d{1,3}+")),
    "a class within a class": splitting(split(r"[a-z&&[^e]]")),
    "pattern: missing closing parenthesis": splitting(split("(a")),
    "post_processor: BertProcessing": changed("qwen", post_processor={"type": "BertProcessing"}),
    "the text exactly once": around("two"),
    "special_tokens: three": around("three", "A"),
    "decoder: WordPiece is not supported": changed("qwen", decoder={"type": "WordPiece"}),
    "decoder: missing": changed("qwen", decoder=None),
    "is listed twice": changed("qwen", added_tokens=[{"content": "\u00e9"}, {"content": "e\u0301"}]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_the_rest_is_refused_by_name(driver, tmp_path, cause):
    with pytest.raises(LoadError) as refusal:
        driver.encode(write(tmp_path, REFUSED[cause]), text="")
    assert str(refusal.value).startswith(f"{tmp_path}/tokenizer.json: ")
    assert cause in str(refusal.value)


def test_a_pattern_that_backtracks_without_end_fails_the_text(driver, tmp_path):
    with pytest.raises(EncodeError, match="cannot split this text"):
        driver.encode(write(tmp_path, splitting(split("(a|aa)+$"))), text="a" * 100 + "b")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_damaged_file_loads_or_is_an_error(driver, tmp_path, family):
    chance = random.Random(family)
    refusals = []
    for _ in range(100):
        file = changed(family)
        damage(file, chance)
        try:
            driver.encode(write(tmp_path, file), text=PROSE + "<s>", parse_special_tokens=True)
        except LoadError as refusal:
            refusals.append(str(refusal))
    assert refusals
    assert all("tokenizer.json: " in each for each in refusals)
