"""The arguments of a call in each model's own notation: what the grammar admits, read back and validated."""

import json
import re

import pytest

from support.grammar_driver import JSON_CLOSERS, GrammarDriver, GrammarError
from support.marks import full
from support.schemas import Generator, read_document, validator_of, write_json_tokenizer
from support.tiny_tokenizer import EOS_ID

QUOTE = '<|"|>'
TOKENS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "｜DSML｜", QUOTE)
TAGS = {
    "qwen_xml": r"<parameter=(?P<key>[^>]+)>\n(?P<value>.*?)\n</parameter>\n",
    "glm_xml": r"<arg_key>(?P<key>.*?)</arg_key>\n?<arg_value>(?P<value>.*?)</arg_value>\n?",
    "deepseek_xml": r'<｜DSML｜parameter name="(?P<key>[^"]+)" string="(?P<string>true|false)">(?P<value>.*?)'
    r"</｜DSML｜parameter>\n",
}
ENDS = {
    "qwen_xml": "\n</parameter>\n",
    "glm_xml": "</arg_value>",
    "deepseek_xml": "</｜DSML｜parameter>\n",
    "gemma": QUOTE,
}
KINDS = {int: "integer", float: "number", bool: "boolean", type(None): "null", list: "array", dict: "object"}


@pytest.fixture(scope="module")
def driver(bin_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_json_tokenizer(folder, TOKENS)
    with GrammarDriver(bin_dir) as started:
        started.load(folder)
        yield started


def format_of(driver, schema, style):
    return driver.schema_format(schema, style=style, tokens=[(text, *driver.encode(text)) for text in TOKENS])


def read_gemma(text):
    def quote(match):
        return json.dumps(match[1]) if match[2] is None else json.dumps(match[2])

    return read_document(re.sub(r'(?s)<\|"\|>(.*?)<\|"\|>|(?<=[{,])([\w.-]+)(?=:)', quote, text))


def read_untyped(text, schema):
    """A text is a value of another type than string if it can be, and the schema names that type."""
    types = schema.get("type", [])
    types = {types} if isinstance(types, str) else set(types)
    try:
        value = read_document(text)
    except ValueError:
        return text
    return value if KINDS.get(type(value)) in types or (type(value) is int and "number" in types) else text


def read_arguments(text, schema, style):
    if style == "gemma":
        return read_gemma(text)
    assert re.sub(TAGS[style], "", text, flags=re.DOTALL) == ""
    arguments = {}
    for tag in re.finditer(TAGS[style], text, re.DOTALL):
        key, value = tag["key"], tag["value"]
        if style == "deepseek_xml":
            arguments[key] = value if tag["string"] == "true" else read_document(value)
        else:
            arguments[key] = read_untyped(value, schema.get("properties", {}).get(key, {}))
    return arguments


def write_gemma(value):
    if isinstance(value, dict):
        keys = [key if key.isidentifier() else write_gemma(key) for key in value]
        return (
            "{" + ",".join(f"{k}:{write_gemma(v)}" for k, v in zip(keys, value.values(), strict=True)) + "}"
        )
    if isinstance(value, list):
        return "[" + ",".join(map(write_gemma, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


def write_arguments(arguments, style):
    def write(key, value):
        text, flag = (value, "true") if isinstance(value, str) else (json.dumps(value), "false")
        return {
            "qwen_xml": f"<parameter={key}>\n{text}\n</parameter>\n",
            "glm_xml": f"<arg_key>{key}</arg_key>\n<arg_value>{text}</arg_value>\n",
            "deepseek_xml": f'<｜DSML｜parameter name="{key}" string="{flag}">{text}{ENDS[style]}',
        }[style]

    return write_gemma(arguments) if style == "gemma" else "".join(map(write, arguments, arguments.values()))


def count_valid_walks(driver, schema, style, count):
    closers = [ENDS[style], *JSON_CLOSERS, "</", "1", "true"]
    walks = [walk for seed in range(count) if (walk := driver.walk(seed, closers, leisure=seed * 8)).ended]
    for walk in walks:
        assert validator_of(schema).is_valid(read_arguments(walk.text, schema, style)), (walk.text, schema)
    return len(walks)


SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "short": {"type": "string", "minLength": 2, "maxLength": 12},
        "code": {"type": "string", "pattern": "^[A-Z]{2}<$"},
        "either": {"type": ["integer", "boolean", "string"], "minimum": 100},
        "unit": {"type": ["string", "null"], "enum": ["°C", 'a "b"', "nul\0", None]},
        "rows": {"type": "array", "items": {"type": "object", "additionalProperties": {"type": "string"}}},
    },
    "required": ["text", "either"],
    "additionalProperties": {"type": "string", "minLength": 1},
}
CALLS = [
    {"text": '<a href="x">\n\\</a> ', "short": "a\nb", "code": "DE<", "either": 100, "unit": 'a "b"'},
    {"text": "", "either": "1 or 2", "unit": None, "rows": [{"a b": 'c"', "d": "<e>"}, {}], "more": "7"},
    {"text": "007", "either": True, "unit": "nul\0"},
]


@pytest.mark.parametrize("style", ENDS)
def test_calls_meet_their_schema(driver, style):
    driver.compile(format_of(driver, SCHEMA, style), [EOS_ID])
    assert count_valid_walks(driver, SCHEMA, style, 24) >= 12
    for call in CALLS:
        assert driver.matches(write_arguments(call, style))
    for change in ({"either": 99}, {"short": "a" * 13}, {"code": "DE"}, {"unit": "nul"}, {"more": ""}):
        assert not driver.matches(write_arguments(CALLS[0] | change, style))


@pytest.mark.parametrize("style", ENDS)
def test_a_bounded_string_ends_only_within_its_bounds(driver, style):
    schema = {"properties": {"a": {"type": "string", "minLength": 3, "maxLength": 6}}}
    driver.compile(format_of(driver, schema, style), [EOS_ID])
    admitted = [size for size in range(9) if driver.matches(write_arguments({"a": "e" * size}, style))]
    assert admitted == [3, 4, 5, 6]
    for id_ in driver.encode(write_arguments({"a": "éta 1."}, style)):
        assert driver.mask() == driver.acceptable()
        assert driver.accept([id_])


@pytest.mark.parametrize("style", ENDS)
@pytest.mark.parametrize(
    ("pattern", "most", "start"),
    [
        ("^https?://", 2083, "http://"),
        (r"^\S(.*\S)?$", 255, "é b"),
        ("^<|^no$", 40, "<"),
        (r"^\x3c", 40, "<"),
    ],
)
def test_a_pattern_may_have_a_long_limit(driver, style, pattern, most, start):
    schema = {"properties": {"a": {"type": "string", "pattern": pattern, "maxLength": most}}}
    driver.compile(format_of(driver, schema, style), [EOS_ID])
    texts = [start.ljust(most, "e"), start.ljust(most + 1, "e"), " e"]
    assert [driver.matches(write_arguments({"a": text}, style)) for text in texts] == [True, False, False]


@pytest.mark.parametrize("style", ENDS)
def test_a_string_cannot_spell_its_end(driver, style):
    driver.compile(format_of(driver, SCHEMA, style), [EOS_ID])
    for call in ({"text": "a~b", "either": 100}, {"text": "", "either": 100, "rows": [{"a": "a~b"}]}):
        before, after = map(driver.encode, write_arguments(call, style).split("~"))
        assert driver.matches(before + driver.encode("<x") + after)
        assert not driver.matches(
            before + driver.encode(ENDS[style].strip(), parse_special_tokens=False) + after
        )


@pytest.mark.parametrize("style", ENDS)
def test_no_arguments_and_any(driver, style):
    driver.compile(format_of(driver, {"type": "object", "properties": {}}, style), [EOS_ID])
    assert driver.walk(1).text == write_arguments({}, style)
    driver.compile(format_of(driver, {"type": "object"}, style), [EOS_ID])
    assert driver.matches(write_arguments({"a": "b", "c": [1, {"d": None}]}, style))
    assert count_valid_walks(driver, {"type": "object"}, style, 10)


@pytest.mark.parametrize("seeds", [range(15), full(range(15, 300))], ids=str)
@pytest.mark.parametrize("style", ["deepseek_xml", "gemma"])
def test_generated_schemas(driver, style, seeds):
    documents = 0
    for seed in seeds:
        generator = Generator(seed)
        schema = {**generator.document(), "properties": {"x": generator.schema(2), "y": generator.schema(1)}}
        schema["type"] = "object"
        try:
            format_ = format_of(driver, schema, style)
        except GrammarError:
            continue
        driver.compile(format_, [EOS_ID])
        documents += count_valid_walks(driver, schema, style, 6)
    assert documents > 2 * len(seeds)


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        ({"const": {"a": 1}}, "const at #: cannot be enforced"),
        ({"properties": {"a>": {}}}, "properties at #: this model's format cannot write"),
        ({"propertyNames": {"const": "a b"}}, "propertyNames at #: this model's format cannot write"),
        ({"additionalProperties": {"type": "integer"}}, "type at #/additionalProperties: in this model's"),
        (
            {"properties": {"a": {"const": "</parameter>"}}, "required": ["a"]},
            "const at #/properties/a: no value",
        ),
    ],
)
def test_what_a_style_cannot_write(driver, schema, start):
    with pytest.raises(GrammarError, match="^" + re.escape(start)):
        format_of(driver, schema, "qwen_xml")
