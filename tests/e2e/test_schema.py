"""Random walks through the grammars of JSON Schemas, which the jsonschema package then judges."""

import datetime
import json
import re
from decimal import Decimal

import pytest

from support.grammar_driver import JSON_CLOSERS, GrammarDriver, GrammarError
from support.marks import full
from support.schemas import (
    PYDANTIC,
    Generator,
    Links,
    Money,
    read_document,
    validator_of,
    write_json_tokenizer,
)
from support.tiny_tokenizer import EOS_ID, PIECES

CLOSERS = (*JSON_CLOSERS, "@", ".", "b", "Z")


@pytest.fixture(scope="module")
def driver(bin_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_json_tokenizer(folder)
    with GrammarDriver(bin_dir) as started:
        started.load(folder)
        yield started


def enforce(driver, schema, **options):
    driver.compile(driver.schema_format(schema, **options), [EOS_ID])


def sample(driver, schema, count=20, leisure=25):
    """The texts of valid documents."""
    enforce(driver, schema)
    validator = validator_of(schema)
    texts = [walk.text for seed in range(count) if (walk := driver.walk(seed, CLOSERS, leisure)).ended]
    for text in texts:
        assert validator.is_valid(read_document(text)), f"{text} breaks {json.dumps(schema)}"
    return texts


def admits(driver, document):
    return driver.matches(json.dumps(document, ensure_ascii=False))


def refusal(driver, schema, **options):
    with pytest.raises(GrammarError) as caught:
        driver.schema_format(schema, **options)
    return str(caught.value)


def string(**keywords):
    return {"type": "string", **keywords}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize("instance", PYDANTIC, ids=lambda instance: type(instance).__name__)
def test_what_pydantic_writes(driver, instance):
    model = type(instance)
    texts = sample(driver, model.model_json_schema())
    assert len(set(texts)) >= 10
    if model not in (Links, Money):  # Their schemas leave out some of what Pydantic asks.
        for text in texts:
            model.model_validate_json(text)
    for indent in (None, 2, 4):
        assert driver.matches(instance.model_dump_json(indent=indent))


@pytest.mark.parametrize("seeds", [range(120), full(range(120, 3000))], ids=str)
def test_generated_schemas(driver, seeds):
    documents = 0
    for seed in seeds:
        schema = Generator(seed).document()
        try:
            driver.schema_format(schema)
        except GrammarError as error:
            assert re.match(r"([\w$]+|the schema) at #", str(error)), schema  # noqa: PT017
            continue
        documents += len(sample(driver, schema, count=8, leisure=15))
    assert documents > 4 * len(seeds)


@pytest.mark.parametrize("seeds", [range(60), full(range(60, 1500))], ids=str)
def test_generated_unions(driver, seeds):
    """Whichever oneOf is accepted, no document may meet two of its branches."""
    accepted = 0
    for seed in seeds:
        generator = Generator(seed)
        schema = {"oneOf": [generator.tagged() if seed % 3 else generator.schema(1) for _ in range(2)]}
        if seed % 3 == 1:
            schema["discriminator"] = {"propertyName": "a"}
        try:
            driver.schema_format(schema)
        except GrammarError:
            continue
        accepted += bool(sample(driver, schema, count=10, leisure=10))
    assert accepted > len(seeds) / 4


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
# A decimal of five digits, two of them after the point.
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER, NULL = {"type": "integer"}, {"type": "null"}

# A schema, and values. The grammar must admit exactly those that the validator does.
EXACT = {
    "bare object": ({"type": "object"}, [{}, {"a": [1, {"b": None}], "": "x"}, [], 1]),
    "anything": ({}, [None, "x", -1.5e-30, [[]], {"a": {}}]),
    "required without properties": ({"type": "object", "required": ["a"]}, [{}, {"b": 1}, {"a": 1, "b": 2}]),
    "required beyond properties": (
        {**record(a=NULL), "required": ["a", "b"], "additionalProperties": INTEGER},
        [{"a": None}, {"a": None, "b": 1}, {"a": None, "b": "x"}],
    ),
    "nullable": ({"type": ["string", "null"], "maxLength": 2}, [None, "ab", "abc", 1]),
    "enum against type": (
        {"type": "integer", "enum": [1, "1", 2.5, True, 7], "maximum": 5},
        [1, "1", 2.5, True, 7],
    ),
    "enum against pattern": ({"enum": ["ab", "b", None], "pattern": "^a"}, ["ab", "b", None]),
    "two enums": ({"allOf": [{"enum": [1, 2, 3]}, {"enum": [3.0, 2, 4]}]}, [1, 2, 3, 4]),
    "constant": ({"const": {"a": [1, "é\n"], "b": {}}}, [{"a": [1, "é\n"], "b": {}}, {"a": [1], "b": {}}]),
    "null constant": ({"const": None}, [None, 0]),
    "beside $ref": ({"$ref": "#/definitions/n", "maximum": 3, "definitions": {"n": INTEGER}}, [3, 4, 2.5]),
    "beside anyOf": ({"anyOf": [INTEGER, string()], "minimum": 2, "minLength": 2}, [1, 2, "a", "ab"]),
    "allOf": (
        {"allOf": [record(a=INTEGER), record(b=NULL, a={"minimum": 1})]},
        [{"a": n, "b": None} for n in (0, 1)],
    ),
    "recursion": (record(next={"anyOf": [{"$ref": "#"}, NULL]}), [{"next": {"next": None}}, {"next": {}}]),
    "endless option": (
        {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": record(a={"$ref": "#/$defs/a"})}},
        [{}, {"a": {}}],
    ),
    "pointer escapes": (
        {"$ref": "#/$defs/a~1b~0%20c/allOf/0", "$defs": {"a/b~ c": {"allOf": [INTEGER]}}},
        [1, "x"],
    ),
    "oneOf by type": ({"oneOf": [INTEGER, string(), {"type": "array"}]}, [1, "x", [1], None]),
    "oneOf by value": (
        {"oneOf": [{"const": "a"}, {"enum": [1, "b"]}, string(minLength=2)]},
        ["a", "b", "c", "cd"],
    ),
    "oneOf by range": ({"type": "number", "oneOf": [{"maximum": 0}, {"exclusiveMinimum": 0}]}, [0, 0.5, -1]),
    "oneOf by name": ({"oneOf": [record(a=NULL), record(b=NULL)]}, [{"a": None}, {"a": None, "b": None}]),
    "tuple": (
        {"type": "array", "prefixItems": [INTEGER, string()], "items": NULL, "minItems": 1, "maxItems": 3},
        [[], [1], [1, "a"], [1, "a", None], [1, "a", None, None], [1, 2], [1, "a", 1]],
    ),
    "old tuple": ({**DRAFT_7, "items": [INTEGER], "additionalItems": NULL}, [[1], [1, None], [1, 1], ["a"]]),
    "many items": (
        {"items": NULL, "minItems": 130, "maxItems": 140},
        [[None] * n for n in (129, 130, 140, 141)],
    ),
    "one unique item": ({"type": "array", "uniqueItems": True, "maxItems": 1}, [[1], [1, 1]]),
    "zod's optional": ({"anyOf": [{"not": {}}, string()]}, ["a", 1]),
    "false property": ({"properties": {"a": False, "b": True}}, [{"a": 1}, {"b": 1}]),
    "counted properties": (
        {"properties": dict.fromkeys("abc", NULL), "minProperties": 2, "maxProperties": 2},
        [dict.fromkeys(names) for names in ("", "a", "ab", "ac", "bc", "abc")],
    ),
    "counted names": (
        {"type": "object", "minProperties": 1, "maxProperties": 2, "propertyNames": {"pattern": "^[ab]+$"}},
        [dict.fromkeys(names) for names in ([], ["a"], ["c"], ["a", "ab"], ["a", "b", "ab"])],
    ),
    "names by pattern": (
        {
            "properties": {"xa": {"minimum": 5}},
            "patternProperties": {"^x": INTEGER},
            "additionalProperties": NULL,
        },
        [{"xa": 5}, {"xa": 5.5}, {"xa": 4}, {"xb": 1}, {"xb": None}, {"y": None}, {"y": 1}],
    ),
    "integer bounds": (
        {"type": "integer", "exclusiveMinimum": -10.5, "exclusiveMaximum": 200},
        [-11, -10, -1, 0, 9, 99, 199, 200, 1000, 1.5],
    ),
    "64 bits": (
        {"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1},
        [-(2**63) - 1, -(2**63), 2**64 - 1, 2**64],
    ),
    "fractional bounds": (
        {"type": "number", "minimum": -0.25, "exclusiveMaximum": 10.125},
        [-0.2500001, -0.25, 0, 0.0, 10, 10.12499999, 10.125, 10.2, 11, 100],
    ),
    "positive": ({"type": "number", "exclusiveMinimum": 0}, [0, 0.0, -1, 1e-7, 3e40, 0.001]),
    "not positive": ({"type": "number", "maximum": 0}, [0, -0.5, -3e40, 0.5, 6]),
    "not negative": ({"type": "integer", "exclusiveMinimum": -0.5}, [0, -1, 1]),
    "largest double": ({"type": "number", "minimum": 1, "maximum": 1.7976931348623157e308}, [0, 1, 10**20]),
    "draft 4 bounds": ({**DRAFT_4, "type": "integer", "minimum": 1, "exclusiveMinimum": True}, [1, 2]),
    "multiples": ({"type": "integer", "multipleOf": 7, "minimum": -14}, [*range(-22, 22), 7 * 10**12 + 7]),
    "bounded multiples": (
        {"type": "integer", "multipleOf": 1024, "minimum": 1024, "maximum": 2**20},
        [0, *range(512, 6000, 256), 5 * 2**9, 2**20 - 512, 2**20, 2**20 + 1024],
    ),
    "sixteenths": ({"type": "number", "multipleOf": 0.0625, "minimum": 0}, [n / 32 for n in range(-2, 70)]),
    "steps of 2.5": ({"type": "number", "multipleOf": 2.5}, [n / 4 for n in range(-12, 50)]),
    "short uri": (string(format="uri", maxLength=150), ["https://example.org/a?b=%20#c", "example"]),
    "short hostname": (string(format="hostname", maxLength=100), ["a-b.example.org", "a-"]),
    "round multiples": ({"type": "number", "multipleOf": 3_000_000}, [0, 10**6, 6 * 10**6, 6 * 10**6 + 3]),
    "quarters": ({"type": "number", "multipleOf": 0.25}, [0, 0.1, 0.25, 0.5, 0.3, 1.0, -2.75, 0.125]),
    "lengths": (string(minLength=2, maxLength=3), ["a", "ab", "é😀", '"\n\\', "abcd", "\n\n\n\n"]),
    "long lengths": (string(minLength=10, maxLength=300), ["a" * n for n in (9, 10, 300, 301)]),
    "lines": (string(minLength=20, maxLength=2000), ['a "line" of some text\n' * n for n in (0, 2, 25, 91)]),
    "short lines": (string(minLength=200), ["a\n" * n for n in (99, 100)]),
    "not empty": (string(minLength=1), ["", "\n", "a", "é", "<a>"]),
    "unanchored": (string(pattern="a+b"), ["ab", "xaab\n", "ba", ""]),
    "half anchored": (string(pattern="^a|b$"), ["ax", "xb", "xa", "bx"]),
    "quotes in a pattern": (string(pattern='^"[^a]\\\\.\x1b$'), ['"\n\\"\x1b', '"a\\"\x1b', '"b\\\n\x1b']),
    "pattern with lengths": (
        string(pattern="^[a-z]+-[0-9]+$", minLength=4, maxLength=5),
        ["a-1", "ab-1", "a-123", "abc-12", "abcde"],
    ),
    "counted runs": (
        string(pattern=r"^[a-z]{2,6}(\.[a-z]{1,5})?$"),
        ["a", "ab", "abcdef", "abcdefg", "ab.", "ab.abcde", "ab.abcdef"],
    ),
    "lookaheads": (string(pattern=DECIMAL + "$"), ["", "-", "+.", "-0123.450", ".5", "1234", "1.234"]),
    "zod's email": (
        string(format="email", pattern=ZOD_EMAIL),
        ["a.b+c@d-e.org", ".a@b.org", "a..b@c.org", "a@b"],
    ),
    "format with length": (string(format="email", maxLength=8), ["a@bc.org", "ab@cd.org"]),
    "format with a long limit": (string(format="email", maxLength=254), ["ada.l@mail.example.org", "ada"]),
    "date": (string(format="date"), ["2024-02-29", "2023-02-29", "1900-02-29", "2023-04-31", "0000-01-01"]),
    "time": (string(format="time"), ["23:59:59.5Z", "07:00:00-05:30", "24:00:00Z", "12:00:00"]),
    "date-time": (string(format="date-time"), ["2000-02-29T00:00:00+14:00", "2023-02-30T00:00:00Z"]),
    "duration": (string(format="duration"), ["P1Y2M3DT4H5M6S", "PT90M", "P2W", "P", "PT"]),
    "hostname": (
        string(format="hostname"),
        ["localhost", "a-b.c1.example.co.uk", "-a.org", "a" * 64 + ".org"],
    ),
    "ipv4": (string(format="ipv4"), ["0.10.199.255", "1.2.3.256", "01.2.3.4", "1.2.3"]),
    "ipv6": (
        string(format="ipv6"),
        [
            "::",
            "::1",
            "1::",
            "1:2:3:4:5:6:7:8",
            "1:2:3::5:6:7:8",
            "::ffff:1.2.3.4",
            "1::2::3",
            "1:2:3:4::5:6:7:8",
        ],
    ),
    "uuid": (string(format="uuid"), ["f47ac10b-58cc-4372-A567-0e02b2c3d479", "f47ac10b"]),
    "uri": (string(format="uri"), ["https://u:p@a.org:80/b?c=%20#d", "urn:a:b", "file:///a", "a b", "/a"]),
    "uri-reference": (string(format="uri-reference"), ["", "../a?b", "#c", "http://a/b", "a b"]),
    "json-pointer": (string(format="json-pointer"), ["", "/a~1b/0", "a", "/~2"]),
    "relative-json-pointer": (string(format="relative-json-pointer"), ["0", "1/a", "2#", "/a"]),
}


@pytest.mark.parametrize("name", EXACT)
def test_admits_what_is_valid_and_nothing_else(driver, name):
    schema, values = EXACT[name]
    assert sample(driver, schema, count=12, leisure=10)
    validator = validator_of(schema)
    assert [value for value in values if admits(driver, value)] == list(filter(validator.is_valid, values))


@pytest.mark.parametrize(("least", "most"), [(0, 5), (5, 5), (6, 9), (12, None), (30, 140), (100, 600)])
def test_escapes_count_as_characters(driver, least, most):
    enforce(driver, string(minLength=least, **({"maxLength": most} if most else {})))
    escapes = ["\\n", '\\"', "\\u00e9", "\\ud83d\\ude00", "aaaaaaa"]
    walks = [
        driver.walk(seed, ['"', *escapes][seed % 2 :], leisure=seed * 9, most=5000) for seed in range(24)
    ]
    lengths = [len(read_document(walk.text)) for walk in walks if walk.ended]
    assert len(lengths) >= 12
    assert least <= min(lengths) <= max(lengths) <= (most or 5000)
    assert any("\\" in walk.text for walk in walks)


def test_every_day_of_four_centuries_turns(driver):
    enforce(driver, string(format="date"))
    for year in (1, 1900, 2000, 2023, 2024):
        for month, day in [(month, day) for month in range(14) for day in (0, 1, 28, 29, 30, 31, 32)]:
            try:
                exists = bool(datetime.date(year, month, day))
            except ValueError:
                exists = False
            assert admits(driver, f"{year:04}-{month:02}-{day:02}") == exists


def test_a_decimal_step_is_exact(driver):
    """jsonschema divides in doubles, where 0.07 / 0.01 is not whole."""
    enforce(driver, {"type": "number", "multipleOf": 0.05, "minimum": 0})
    assert all(Decimal(driver.walk(seed).text) % Decimal("0.05") == 0 for seed in range(30))
    assert [driver.matches(text) for text in ("0.15", "19.90", "3", "0.07", "0.051")] == [True] * 3 + [
        False
    ] * 2


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "number", "exclusiveMaximum": 1}, "0." + "9" * 20),
        ({"type": "number", "exclusiveMinimum": 0}, "0." + "0" * 400 + "1"),
        ({"type": "number", "exclusiveMinimum": 0}, "1e-400"),
        ({"type": "number", "maximum": 2**53 + 3}, f"{2**53 + 3}.0"),
        ({"type": "integer", "maximum": 1e23}, str(10**23)),
        ({"type": "number"}, "1e400"),
        (string(), '"\\ud800"'),
        (string(maxLength=9), '"\\udc00"'),
        (string(maxLength=9), '"\t"'),
        (string(pattern="^.*$"), '"""'),
        ({**record(a=INTEGER), "additionalProperties": True}, '{"a":1,"a":"x"}'),
        ({**record(a=INTEGER), "additionalProperties": True}, '{"a":1,"\\u0061":"x"}'),
        (string(pattern=r"^\D$"), '"٣"'),
        (string(pattern=r"^[^\w]$"), '"é"'),
        (string(pattern=r"^\S$"), '"\u00a0"'),
        (string(pattern="^(?!a$)"), '"a\\n"'),
    ],
    ids=lambda each: str(each)[:40],
)
def test_texts_that_only_look_valid(driver, schema, text):
    with pytest.raises((AssertionError, ValueError)):
        assert validator_of(schema).is_valid(read_document(text))
    enforce(driver, schema)
    assert not driver.matches(text)


def test_strings_are_utf8(driver):
    for schema in (string(), string(maxLength=9), string(pattern="a")):
        enforce(driver, schema)
        assert driver.accept([PIECES.index(bytes([byte])) for byte in b'"\xed\xa0\x80']) == 2


def test_white_space(driver):
    schema = record(a={"type": "array"}, b=NULL)
    enforce(driver, schema)
    assert driver.matches('{\n\t"a": [ ],\n' + " " * 40 + '"b":null\n}')
    assert not any(driver.matches('{"a":[],' + pad + '"b":null}') for pad in ("  ", "\n\n", "\n" + " " * 41))
    enforce(driver, schema, fixed_whitespace=True)
    for seed in range(20):
        outside = re.sub(r'"(\\.|[^"\\])*"', "S", driver.walk(seed).text)
        assert outside == re.sub(r"([,:])", r"\1 ", re.sub(r"\s", "", outside))
    assert admits(driver, {"a": [1, {"x": [], "y": 2}], "b": None})


def test_properties_keep_their_order(driver):
    enforce(driver, record(z=NULL, a=NULL, m=NULL))
    assert {tuple(json.loads(driver.walk(seed).text)) for seed in range(5)} == {("z", "a", "m")}


def test_an_object_is_asked_for(driver):
    enforce(driver, "", is_object=True)
    assert all(isinstance(read_document(driver.walk(seed).text), dict) for seed in range(20))
    assert admits(driver, {"a": [1, {"b": "c"}]})
    enforce(driver, {"anyOf": [NULL, record(a={"$ref": "#"})]}, is_object=True)
    assert (admits(driver, {"a": None}), admits(driver, None)) == (True, False)
    assert refusal(driver, string(), is_object=True).startswith("type at #: no value")


def test_annotations_leave_the_grammar_as_it_is(driver):
    notes = {
        "title": "T",
        "description": "D",
        "default": 1,
        "examples": [{"not": 1}],
        "x-a": {},
        "format": "int32",
    }
    plain = driver.schema_format(record(title=INTEGER, b=string(minLength=1)))
    noted = {**notes, **record(title={**notes, **INTEGER}, b={**notes, **string(minLength=1)})}
    assert driver.schema_format({**noted, "$defs": {"unused": {"contains": {}}}, "$id": "urn:a"}) == plain


CANNOT = "cannot be enforced"
REFUSED = [
    ({"type": "array", "uniqueItems": True}, "uniqueItems", CANNOT),
    ({"not": NULL}, "not", CANNOT),
    ({"if": NULL, "else": INTEGER}, "if", CANNOT),
    ({"contains": NULL, "minContains": 2}, "contains", CANNOT),
    ({"dependentRequired": {"a": ["b"]}}, "dependentRequired", CANNOT),
    ({"dependentSchemas": {"a": NULL}}, "dependentSchemas", CANNOT),
    ({"dependencies": {"a": ["b"]}}, "dependencies", CANNOT),
    ({"unevaluatedItems": False}, "unevaluatedItems", CANNOT),
    ({"unevaluatedProperties": NULL}, "unevaluatedProperties", CANNOT),
    ({"$dynamicRef": "#a"}, "$dynamicRef", CANNOT),
    ({"$recursiveRef": "#"}, "$recursiveRef", CANNOT),
    ({"divisibleBy": 2}, "divisibleBy", CANNOT),
    ({"extends": NULL}, "extends", CANNOT),
    ({"disallow": "null"}, "disallow", CANNOT),
    ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", "both branch 0 and branch 1"),
    ({"oneOf": [NULL, {"const": 1}, {"const": 1.0}]}, "oneOf", "both branch 1 and branch 2"),
    ({"oneOf": [record(a=NULL), record(a=NULL, b=NULL)]}, "oneOf", "both branch 1 and branch 0"),
    ({"oneOf": [record(a={"enum": [1, 2]}), record(a={"enum": [2, 3]})]}, "oneOf", "both branch"),
    ({"oneOf": [{"const": {"a": 1, "b": 2}}, {"const": {"b": 2, "a": 1}}]}, "oneOf", "both branch"),
    ({"oneOf": [{"const": "é"}, string(pattern=r"^\w$")]}, "oneOf", "both branch"),
    ({"oneOf": [string(format="date"), string(format="uuid")]}, "oneOf", "both branch"),
    ({"type": "object", "minProperties": 2}, "minProperties", "may repeat a name"),
    ({"enum": [[1], [2]], "items": {"maximum": 1}}, "enum", CANNOT),
    (string(format="regex"), "format", CANNOT),
    (
        string(pattern=r"(a)\1"),
        "pattern",
        r"a backreference or octal escape cannot be enforced: \1 at offset 3",
    ),
    (string(pattern="^a{,3}$"), "pattern", "a count without its minimum"),
    (string(pattern="a.{14}b"), "pattern", "limit of 4096 states"),
    (string(pattern="^(ab|c)*$", maxLength=9000), "maxLength", "limit of 4096 states"),
    ({"patternProperties": {"(": NULL}}, "patternProperties", "a group without its )"),
    ({"multipleOf": 86413}, "multipleOf", "limit of 4096 states"),
    ({"multipleOf": 0.1234567891}, "multipleOf", "so many digits"),
    ({"multipleOf": 0}, "multipleOf", "positive"),
    ({"$ref": "other.json#/a"}, "$ref", "only"),
    ({"$ref": "#anchor"}, "$ref", "only"),
    ({"$ref": "#/$defs/absent"}, "$ref", "points to nothing"),
    ({"$id": "urn:b", "$ref": "#"}, "$ref", "nested $id"),
    ({"$ref": "#/properties/a~1b"}, "$ref", "leads back to itself"),
    ({"anyOf": []}, "anyOf", "must not be empty"),
    ({"type": "text"}, "type", "must be null, boolean"),
    ({"required": True}, "required", "must be a list"),
    ({"required": [1]}, "required", "only strings"),
    ({"minLength": -1}, "minLength", "whole number"),
    ({"minItems": 10**10}, "minItems", "more than an output can hold"),
    ({"maximum": "3"}, "maximum", "finite number"),
    ({"properties": []}, "properties", "must be an object"),
    (7, "the schema", "must be an object"),
    ({"enum": []}, "enum", "no value"),
    ({"type": "string", "const": 1}, "const", "no value"),
    ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "minimum", "no value"),
    (string(pattern="^a{3}$", maxLength=2), "pattern", "no value"),
    ({"type": "array", "minItems": 1, "items": False}, "minItems", "no value"),
    ({"required": ["a"], "additionalProperties": False}, "required", "no value"),
    (record(a={"$ref": "#/properties/a~1b"}), "required", "none can end"),
]


@pytest.mark.parametrize(("schema", "keyword", "reason"), REFUSED, ids=[row[1] for row in REFUSED])
def test_refusals_name_the_keyword_and_its_place(driver, schema, keyword, reason):
    message = refusal(driver, record(**{"a/b": schema}))
    assert message.startswith(f"{keyword} at #/properties/a~1b: ")
    assert reason in message


def test_documents_that_are_no_schema(driver):
    assert "not valid JSON" in refusal(driver, "{")
    assert "no value" in refusal(driver, "false")
    assert "surrogate" in refusal(driver, {"const": "\ud800"})
    assert "leads back to itself" in refusal(driver, {"anyOf": [{"$ref": "#"}, NULL]})
    assert driver.schema_format("true") == driver.schema_format({})


def test_schemas_past_the_limits(driver):
    def chain(length, link):
        return {
            "$ref": "#/$defs/0",
            "$defs": {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
            | {str(length): NULL},
        }

    assert "limit is 2097152" in refusal(driver, {"description": "a" * 2**21})
    assert "limit is 16384" in refusal(driver, string(pattern="a" * 20000))
    assert "limit of 64" in refusal(driver, chain(5000, lambda link: link))
    assert "limit of 64" in refusal(driver, {"allOf": [{"minimum": n} for n in range(65)]})
    assert "too large or intricate" in refusal(driver, chain(30, lambda link: {"allOf": [link, link]}))
    choices = [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]
    assert "too large or intricate" in refusal(driver, {"type": "null", "allOf": choices})
    assert driver.schema_format({"oneOf": [record(kind={"const": n}) for n in range(5000)]})
    assert driver.schema_format(chain(5000, lambda link: record(a=link)))


def test_what_would_compile_for_too_long_is_refused_at_once(driver):
    def optional(count, prefix="p"):
        return {"properties": {f"{prefix}{i}": NULL for i in range(count)}}

    def file_names(count):
        return record(**{f"p{i}": string(pattern=rf"\.pd{i}$", maxLength=255) for i in range(count)})

    assert driver.schema_format(optional(2048))
    assert re.match("properties at #: .*limit of 2048 optional", refusal(driver, optional(2049)))
    assert "2048 optional" in refusal(driver, record(a=optional(1500), b=optional(1500, "q")))
    assert driver.schema_format({**optional(5000), "required": [f"p{i}" for i in range(0, 5000, 100)]})
    assert driver.schema_format(file_names(1))
    assert re.match("maxLength at #/properties/p1: .*8192 in breadth", refusal(driver, file_names(2)))
    with pytest.raises(GrammarError, match="8192 in breadth"):
        driver.regex_format("(..){1100}")

    # Equal strings share their states. Lengths alone and the names that a key must not be cost little.
    same = {f"p{i}": string(pattern=r"\.pdf$", maxLength=255) for i in range(50)}
    assert driver.schema_format(record(**same, **{f"q{i}": string(maxLength=i) for i in range(100)}))
    assert driver.schema_format({**optional(1500, "name_"), "additionalProperties": True})


@pytest.mark.parametrize("text", ['Ça va, « ça » ?\n"Œuf"\t', "你好，世界。\n「引号」\\", "😀\n\n"])
@pytest.mark.parametrize("pattern", [None, r"\S", r"^[^<>]+$"])
def test_prose_fills_most_of_a_bounded_string(driver, text, pattern):
    enforce(driver, string(minLength=5, maxLength=60, **({"pattern": pattern} if pattern else {})))
    assert [admits(driver, (text * 30)[:size]) for size in (8, 40, 61)] == [True, True, False]


@pytest.mark.parametrize("properties", [300, full(5000)])
def test_the_largest_schemas_that_openai_takes(driver, properties):
    fields = {
        f"field_{i}": [INTEGER, string(), {"type": ["boolean", "null"]}][i % 3] for i in range(properties)
    }
    schema = record(**fields, choice={"enum": [f"value {i}" for i in range(1000)]})
    for _ in range(10):
        schema = record(inner=schema)
    enforce(driver, schema)
    walk = driver.walk(1, leisure=0, most=40 * properties)
    assert validator_of(schema).is_valid(read_document(walk.text))
