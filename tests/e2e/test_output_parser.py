"""An output is read as transformers reads it, however it is cut into pieces, but none of it is ever lost."""

import codecs
import copy
import itertools
import json
from random import Random

import pytest
from transformers.utils.chat_parsing import parse_response

from support import chat_reference
from support.files import damage
from support.format_models import write_marked_tokenizer
from support.marks import full
from support.output_driver import Message, OutputDriver, TemplateError
from support.response_templates import CALL, CONTROL, SPECIAL, STYLES, THINK, TOOLS, TURN
from support.tiny_tokenizer import CHAT_TEMPLATE, PIECES, SPECIAL_TOKENS

PROMPT = f"<|im_start|>user\n<think><|im_~start|>assistant\n<call><|im_end|>\n{TURN}"
JSON, XML, CHANNELS, UNCLOSED = (
    STYLES[name].template for name in ["json calls", "xml", "channels", "unclosed"]
)
GOOD = '<call>{"name": "f", "arguments": {"count": 1}}</call>'
GOOD_CALL = ("f", '{"count": 1}')


def with_fields(**fields):
    return {"start_anchor": TURN, "fields": fields}


class Reader:
    def __init__(self, driver, folder):
        self.driver, self.folder, self.tokenizer = driver, folder, chat_reference.load(folder)

    def ids(self, text):
        return [id_ for part in text.split("~") for id_ in self.tokenizer.encode(part)]

    def tokens(self, text):
        """The pieces that a server would give."""
        decoder = codecs.getincrementaldecoder("utf-8")()
        is_text = range(len(SPECIAL_TOKENS), len(PIECES)).__contains__
        return [decoder.decode(PIECES[id_]) if is_text(id_) else id_ for id_ in self.ids(text)]

    def parse(self, template, pieces, prompt=PROMPT, tools=TOOLS, ending=None, **options):
        if ending:
            (options["ending"],) = self.ids(ending)
        return self.driver.parse(
            self.folder, template, tools, prompt=self.ids(prompt), pieces=pieces, **options
        )

    def read(self, template, text, **options):
        """Reads it whole, token by token, and character by character with a copy of the parser for each."""
        tokens = self.tokens(text)
        whole = []
        for kind, group in itertools.groupby(tokens, type):
            run = list(group)
            whole += ["".join(run)] if kind is str else run
        characters = [piece for run in whole for piece in (run if isinstance(run, str) else [run])]
        message = self.parse(template, whole, **options).message
        assert self.parse(template, tokens, **options).message == message, text
        assert self.parse(template, characters, copies=True, **options).message == message, text
        return message

    def expect(self, template, text, prompt=PROMPT):
        return parse_response(
            self.ids(text), template, prefix=self.ids(prompt), tools=TOOLS, tokenizer=self.tokenizer
        )


@pytest.fixture(scope="module")
def reader(bin_dir, tmp_path_factory):
    template = CHAT_TEMPLATE + "{% if false %}" + " ".join(CONTROL) + "{% endif %}"
    folder = write_marked_tokenizer(tmp_path_factory.mktemp("output"), template, SPECIAL, CONTROL)
    with OutputDriver(bin_dir) as driver:
        yield Reader(driver, folder)


def flatten(calls):
    return [call for item in calls for call in flatten(item)] if isinstance(calls, list) else [calls]


def typed(value):
    """Equal only if the keys have the same order, and no boolean stands for a number."""
    if isinstance(value, dict):
        return "object", [(key, typed(item)) for key, item in value.items()]
    return [typed(item) for item in value] if isinstance(value, list) else (isinstance(value, bool), value)


def assert_same(message, expected, text):
    reasoning = [expected[key] for key in ["thinking", "reasoning", "reasoning_content"] if key in expected]
    functions = [call["function"] for call in flatten(expected.get("tool_calls", []))]
    assert message.content == expected.get("content", ""), text
    assert message.reasoning == "".join(reasoning), text
    assert [(name, typed(json.loads(arguments))) for name, arguments in message.calls] == [
        (function["name"], typed(function["arguments"])) for function in functions
    ], text


@pytest.mark.parametrize("count", [30, full(1000)])
@pytest.mark.parametrize("style", STYLES)
def test_well_formed_outputs_are_read_as_transformers_reads_them(reader, style, count):
    template = STYLES[style].template
    for seed in range(count):
        text = STYLES[style].write(Random(f"{style} {seed}"))
        assert_same(reader.read(template, text), reader.expect(template, text), text)


@pytest.mark.parametrize("count", [15, full(1000)])
@pytest.mark.parametrize("style", STYLES)
def test_pieces_do_not_matter_to_damaged_outputs(reader, style, count):
    for seed in range(count):
        chance = Random(f"{style} {seed}")
        texts = [STYLES[style].write(chance) for _ in range(3)]
        text = "".join(text[chance.choice([0, chance.randint(0, len(text))]) :] for text in texts)
        text = text[: chance.randint(0, len(text))]
        options = {
            key: chance.random() < 0.3 for key in ["was_cut", "constrains_answer", "shows_special_tokens"]
        }
        reader.read(STYLES[style].template, text, ending=chance.choice([None, "<|im_end|>", "]"]), **options)


@pytest.mark.parametrize(
    ("prefill", "text", "expected", "opening"),
    [
        ("\n", "<think>a</think>b", Message("b", "a"), "turn"),
        ("<think>\n", "\na</think>b", Message("b", "a"), "reasoning"),
        ("<think>So ", " far</think>b", Message("b", " far"), "reasoning"),
        ("<think>\n\n</think>\n\n", " b", Message("b"), "answer"),
        ("Hello\n", " world ", Message(" world"), "answer"),
        (GOOD, GOOD, Message(calls=[GOOD_CALL]), "answer"),
        (GOOD[:20], GOOD[20:], Message(calls=[GOOD_CALL]), "answer"),
        (GOOD[:20], "no</call>", Message("no</call>"), "answer"),
        ("<think>" + "é " * 300, "a", Message("", "a"), "reasoning"),
        ("<think><|im_~start|>assistant\n", "a", Message("", "a"), "reasoning"),
    ],
)
def test_the_output_goes_on_from_the_prompt_s_last_turn(reader, prefill, text, expected, opening):
    assert reader.read(JSON, text, prompt=PROMPT + prefill) == expected
    assert reader.parse(JSON, [], prompt=PROMPT + prefill).opening == opening


@pytest.mark.parametrize("prompt", ["", "<think>" * 100, "<|im_~start|>assistant\n<think>"])
def test_a_prompt_without_the_anchor_is_not_read(reader, prompt):
    assert reader.parse(JSON, [], prompt=prompt).opening == "no turn"
    assert reader.read(JSON, "a", prompt=prompt) == Message("a")


def test_a_marker_that_could_go_on_or_has_no_size_opens_the_reasoning(reader):
    greedy = with_fields(thinking={"open_pattern": r"<think>\s*", "close_pattern": r"</think>|$"})
    assert reader.parse(greedy, [], prompt=PROMPT + "<think>\n").opening == "reasoning"
    for style in ["reasoning first", "implicit reasoning"]:
        assert reader.parse(STYLES[style].template, []).opening == "reasoning"
        assert reader.parse(STYLES[style].template, [], prompt=PROMPT + "a</think>").opening == "answer"


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[]",
        '{"name": "f", "arguments": {"a": 1}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "arguments": {"a": 01}}',
        '{"name": "f", "arguments": {"a": "\n"}}',
        '{"name": "f", "arguments": {"a": "\\x"}}',
        '{"name": "f", "arguments": {a: 1}}',
        '{"name": "f", "arguments": {"a": "no end}}',
        '{"name": "f", "arguments": {}} and more',
        '{"name": "f", "arguments": "{}"}',
        '{"name": "f", "arguments": [<|pad|>]}',
        '{"name": "f", "parameters": {"a": 1}}',
        '{"name": "", "arguments": {}}',
        '{"name": "\\ud800", "arguments": {}}',
        '{"name": 1, "arguments": {}}',
        '{"name": "not_offered"}',
        '{"arguments": {}}',
        '{"name": "f", "arguments": {"a": ' + "[" * 127 + "]" * 127 + "}}",
    ],
)
def test_a_malformed_call_is_content_and_harms_no_other(reader, body):
    bad = f"<call>{body}</call>"
    assert reader.read(JSON, f"{GOOD}a {bad}{GOOD}") == Message(f"a {bad}", "", [GOOD_CALL] * 2)


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("xml", "<call><function=f><parameter=text>\nno end</function></call>"),
        ("xml", '<call><function=f>{"text": "a"}</function></call>'),
        ("lines", "<call>text: one\ntwo</call>"),
        ("declared types", "<call><count:int>1.0</count></call>"),
        ("python calls", "<|calls|>[f(1)]"),
        ("python calls", "<|calls|>[f(a=1, a=2)]"),
        ("python calls", "<|calls|>[f(a=1,)]"),
        ("unclosed", '<|calls|>[{"tool": {"id": "f"}, "with": {}}, {"tool": {}, "with": {}}]'),
        ("channels", "<|head|>to=f<|body|>{<|calls|>"),
        ("only a call", "Just words."),
    ],
)
def test_a_call_that_would_lose_words_is_content(reader, style, text):
    assert reader.read(STYLES[style].template, text) == Message(text)


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (JSON, GOOD),
        (XML, "<call><function=f><parameter=count>\n1\n</value></function></call>"),
        (CHANNELS, '<|head|>to=f json<|body|>{"count": 1}<|calls|>'),
    ],
)
def test_a_call_that_the_limit_cuts_is_content(reader, template, call):
    tokens = reader.tokens(call)
    assert reader.parse(template, tokens, was_cut=True).message == Message(calls=[GOOD_CALL])
    for count in range(2, len(tokens)):
        spelled = reader.tokenizer.decode(reader.ids(call)[:count]).strip()
        message = reader.parse(template, tokens + tokens[:count], was_cut=True).message
        assert message == Message(spelled, "", [GOOD_CALL])


def test_another_marker_that_the_limit_cuts_is_no_answer(reader):
    for text in ["<|head|>", "<|head|>analy", "<|head|>final", "<|im_start|>assist"]:
        assert reader.read(CHANNELS, text, was_cut=True) == Message()


def test_a_call_without_a_closing_marker_ends_with_the_output(reader):
    text = '<|calls|>[{"tool": {"id": "f"}, "with": {"count": 1}}]'
    for ending in [None, "<|im_end|>", "x"]:
        assert reader.read(UNCLOSED, text, ending=ending) == Message(calls=[GOOD_CALL])
        assert reader.read(JSON, GOOD.removesuffix("</call>"), ending=ending) == Message(calls=[GOOD_CALL])
    assert reader.read(UNCLOSED, text * 2, was_cut=True) == Message(text, "", [GOOD_CALL])


def test_the_ending_id_may_complete_a_marker_but_is_no_text(reader):
    template = with_fields(content={"close": "[end]", "content_args": {"strip": False}})
    assert reader.read(template, "a[end", ending="]") == Message("a")
    assert reader.read(template, "a[en", ending="]") == Message("a[en")
    assert reader.read(JSON, "<call>{", ending="</call>") == Message("<call>{")
    assert reader.read(JSON, "a", ending="<|pad|>", shows_special_tokens=True) == Message("a")
    assert reader.read(with_fields(content={"close_pattern": r"!\Z"}), "a!b!", ending="<|pad|>") == Message(
        "a!b"
    )


def test_a_closing_marker_inside_a_string_is_text(reader):
    text = '<call>{"name": "f", "arguments": {"text": "\\"</call><call>\\\\"}}</call>'
    assert reader.read(JSON, text + GOOD).calls == [("f", '{"text": "\\"</call><call>\\\\"}'), GOOD_CALL]
    text = '<call>f{text:<|"|>a"</call><|"|>}</call>'
    assert reader.read(STYLES["bare keys"].template, text).calls == [("f", '{"text": "a\\"</call>"}')]
    bad = '<call>"</call>'
    assert reader.read(JSON, (bad + GOOD) * 40) == Message(bad * 40, "", [GOOD_CALL] * 40)


def test_arguments_keep_their_numbers_keys_and_characters(reader):
    arguments = (
        '{"z": 123456789012345678901234567890, "a": 1e400, "ratio": 0.1000000000000000000001, "n": -0.0, '
        '"\\u0000é": "\\u0000\\u001f\\ud800🙂\ufdd2", "": [[], {}]}'
    )
    message = reader.read(JSON, f'<call>{{"name": "f", "arguments": {arguments}}}</call>')
    assert message.calls == [("f", arguments)]
    message = reader.read(STYLES["python calls"].template, f"<|calls|>[f(count={10**30 + 1})]")
    assert message.calls == [("f", f'{{"count": {10**30 + 1}}}')]
    assert reader.read(JSON, '<call>{"name": "get_time"}</call>').calls == [("get_time", "{}")]


@pytest.mark.parametrize("style", ["xml", "xml overwrites"])
@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        *(
            ({"type": "string"}, text, json.dumps(text))
            for text in ["007", "true", "null", "1.50", '"a"', "[1]"]
        ),
        ({"type": ["string", "null"]}, "4", '"4"'),
        ({"type": ["string", "null"]}, "null", "null"),
        ({"anyOf": [{"$ref": "#/$defs/a~1b%20c"}, {"type": "null"}]}, "4", '"4"'),
        ({"$ref": "#/$defs/cycle"}, "04", "4"),
        ({"allOf": [{"$ref": "#/$defs/cycle/oneOf/2"}]}, "+4", "4"),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"const": True}, "True", "true"),
        ({"type": "integer"}, f"+{10**30 + 1}.0", str(10**30 + 1)),
        ({"type": "integer"}, "+1e999999999999", "1e999999999999"),
        ({"type": "number"}, "1e400", "1e400"),
        ({"type": "number"}, "much", '"much"'),
    ],
)
def test_bare_arguments_are_typed_by_the_schema(reader, style, schema, written, expected):
    cycle = {"oneOf": [{"$ref": "#/$defs/cycle"}, {"$ref": "#/$defs/cycle"}, {"type": "integer"}]}
    definitions = {"a/b c": {"type": "string"}, "cycle": cycle, "all": {"properties": {"x": schema}}}
    tools = [{"function": {"name": "g", "parameters": {"$ref": "#/$defs/all", "$defs": definitions}}}]
    text = f"<call><function=g><parameter=x>\n{written}\n</value></call>"
    assert reader.read(STYLES[style].template, text, tools=tools).calls == [("g", f'{{"x": {expected}}}')]


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (JSON, f" One.\n{GOOD}\nTwo. ", Message("One.\n\nTwo.", "", [GOOD_CALL])),
        (JSON, "<think>a </think><think>b</think>c", Message("c", "a b")),
        (JSON, f"{GOOD}<think>a</think>", Message("", "a", [GOOD_CALL])),
        (JSON, "Write <think> and </think>.", Message("Write <think> and </think>.")),
        (JSON, "<think>a <call> b", Message("", "a <call> b")),
        (JSON, " <|pad|> a<|pad|>b <|p~ad|> <|pad|>", Message("ab <|pad|>")),
        (CHANNELS, " No format at all.\n", Message("No format at all.")),
        (CHANNELS, "a<|head|>analysis<|body|>b<|stop|>", Message("a", "b")),
        (with_fields(content={}, note={"open": "(", "close": ")"}), "a (b) c( )", Message("a (b) c")),
        (with_fields(note={}), " a ", Message("a")),
        (with_fields(content={"content": "json"}), '{"a":[1]}', Message('{"a": [1]}')),
        (with_fields(content={"open": "=", "content": "int"}), "=many", Message("many")),
        (with_fields(content={}, thinking=THINK | {"optional": False}), "a", Message("a")),
        (with_fields(thinking={"open_pattern": "(?=a)", "close_pattern": "(?=a)"}), "aba", Message("aba")),
        (with_fields(content={"close_pattern": "(?=b)"}), "abab", Message("abab")),
    ],
)
def test_no_text_is_dropped_or_overwritten(reader, template, text, expected):
    assert reader.read(template, text) == expected


def test_special_tokens_are_shown_on_request(reader):
    message = reader.read(JSON, "<think><|pad|></think>a<|pad|><|im_end|>", shows_special_tokens=True)
    assert message == Message("a<|pad|>", "<|pad|>")


def test_without_tools_a_call_is_content(reader):
    assert reader.read(JSON, GOOD, tools=[]) == Message(GOOD)
    assert reader.read(STYLES["only a call"].template, "{}", tools=[]) == Message("{}")


@pytest.mark.parametrize(
    "answer", [" a ", "\n", " " * 40, f'["<think>", "</think>", "{GOOD}", "[r]", "</answer>"] ']
)
def test_a_constrained_answer_comes_back_intact(reader, answer):
    for template, before, after, reasoning in [
        (JSON, "", "<|im_end|>", ""),
        (JSON, "\n<think> so </think>\n\n", "", "so"),
        (STYLES["joined"].template, "[r]so[/r]", "《end》", "so"),
        (STYLES["reasoning first"].template, "so</think>\n<answer>", "", "so"),
        (STYLES["implicit reasoning"].template, "so</think><answer>", "", "so"),
        (CHANNELS, f"<|head|>analysis<|body|>so<|stop|>{TURN}<|head|>final<|body|>", "<|stop|>", "so"),
    ]:
        assert reader.read(template, before + answer + after, constrains_answer=True) == Message(
            answer, reasoning
        )
    prompt = PROMPT + "<think>\n\n</think>\n\n"
    assert reader.read(JSON, answer, prompt=prompt, constrains_answer=True) == Message(answer)


def test_calls_may_stand_in_place_of_a_constrained_answer(reader):
    assert reader.read(JSON, f"\n{GOOD}\n{GOOD}", constrains_answer=True) == Message(calls=[GOOD_CALL] * 2)
    template = with_fields(content={}, tool_calls={"open_pattern": r'\A(?=\{"name")', "content": "json"})
    assert reader.read(template, '{"name": "Ada"} ', constrains_answer=True) == Message('{"name": "Ada"} ')


@pytest.mark.parametrize(
    ("style", "pieces", "expected"),
    [
        ("json calls", ["<think>", "a", "<", " ", "</think>", "\n", "b", "<"], "rrrrraaaa"),
        ("json calls", ["\n", "<think>", "a"], "arrr"),
        ("json calls", ["<call>", "{", "</call>", "a", "<think>"], "aaaaaa"),
        ("joined", ["[", "r", "]", "a", "[/", "r]", "!", "b"], "uuurrrraa"),
        ("joined", ["[", "x", "[r]a[/r]b", "", "◁", "r▷"], "uaauurr"),
        ("joined", ["[r"], "ua"),
        ("channels", ["<|head|>", "analysis", "<|body|>", "a", "<|stop|>", "<|head|>", "f"], "uurrruaa"),
        ("channels", ["<|head|>", "to", "=f", "<|body|>", "{"], "uaaaaa"),
        ("reasoning first", ["a", "</think>", "<answer>", "b"], "rraaa"),
        ("implicit reasoning", ["a", "<", "b", "<ans", "wer>"], "ruruaa"),
    ],
)
def test_each_piece_is_told_its_part(reader, style, pieces, expected):
    pieces = [reader.ids(piece)[0] if piece in SPECIAL + CONTROL else piece for piece in pieces]
    assert "".join(part[0] for part in reader.parse(STYLES[style].template, pieces).parts) == expected


def test_text_is_held_no_longer_than_it_must_be(reader):
    pieces = ["a ", "b<", "c", "d", *reader.tokens(GOOD), "e"]
    steps = reader.parse(JSON, pieces).steps
    assert steps[:4] == [[["content", "a"]], [["content", " b"]], [], [["content", "<cd"]]]
    assert steps[-3:] == [[["call", *GOOD_CALL]], [["content", "e"]], []]


def test_a_pattern_that_reads_too_far_or_works_too_hard_does_not_match(reader):
    template = with_fields(content={}, thinking={"open_pattern": r"\[é*\]|(?:a|a)+b"})
    for size, expected in [(2047, Message("", "x")), (2048, None)]:
        text = "[" + "é" * size + "]x"
        for pieces in [[text], list(text)]:
            assert reader.parse(template, pieces).message == (expected or Message(text))
    assert reader.read(template, "a" * 60 + "!b") == Message("a" * 60 + "!b")


def test_long_calls_are_read(reader):
    text = "a\n" * 200_000
    call = f"<call><function=f><parameter=text>\n{text}\n</value></call>"
    pieces = [*reader.tokens(call.partition(text)[0]), text, *reader.tokens(call.partition(text)[2])]
    assert reader.parse(XML, pieces).message.calls == [("f", json.dumps({"text": text}))]
    arguments = json.dumps({f"key{index}": index for index in range(30_000)})
    pieces = [*reader.ids("<call>"), f'{{"name": "f", "arguments": {arguments}}}']
    assert reader.parse(JSON, pieces).message.calls == [("f", arguments)]
    unfinished = "<parameter=a>\n" * 30_000
    pieces = [*reader.ids("<call>"), f"<function=f>{unfinished}."]
    assert reader.parse(XML, pieces).message == Message(f"<call><function=f>{unfinished}.")


def _xml_with(**content_args):
    return {"content": "xml-inline", "content_args": {"tag_pattern": "(?P<key>a)"} | content_args}


@pytest.mark.parametrize(
    ("field", "complaint"),
    [
        ({"opens": "a"}, "opens: no such member"),
        ({"open": []}, "open: must not be an empty list"),
        ({"close": ["a", ""]}, "close: must be a string"),
        ({"open": "a", "open_pattern": "a"}, "open_pattern: cannot go with open"),
        ({"open_pattern": "("}, "open_pattern: missing closing parenthesis"),
        ({"open_pattern": "(?<=a+)b"}, "open_pattern: lookbehind"),
        ({"open_pattern": r"a\Kb"}, r"open_pattern: \K is not supported"),
        ({"open_pattern": "(?:ab){e<=1}"}, "open_pattern: {e<=1} is not supported"),
        ({"close_pattern": "(?P<a>a)"}, "transform: is needed"),
        ({"transform": ["a {content}"]}, 'transform: "a {content}" mixes'),
        ({"transform_each": True}, "transform_each: needs a transform"),
        ({"join": ""}, "join: needs repeats"),
        ({"content": "yaml"}, 'content: "yaml" is no known content parser'),
        ({"content": "xml-inline"}, "content_args.tag_pattern: must be a pattern with a group named key"),
        (_xml_with(value_parser={"name": "yaml"}), "content_args.value_parser.name: "),
        (_xml_with(value_parser_by={"group": "b", "parsers": {}}), "content_args.value_parser_by.group: "),
        ({"content": "json", "content_args": {"string_delims": [["a"]]}}, "content_args.string_delims: "),
        ({"content": "kv-lines", "content_args": {"kv_sep": ""}}, "content_args.kv_sep: must not be empty"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(reader, field, complaint):
    with pytest.raises(TemplateError) as refusal:
        reader.parse(with_fields(content=field), [])
    assert str(refusal.value).startswith(f"fields.content.{complaint}")


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (JSON | {"version": 2}, "version: "),
        (JSON | {"other": 1}, "other: "),
        (JSON | {"fields": {}}, "fields: "),
        (JSON | {"defaults": {"content": "a"}}, "defaults.content: "),
        ({"fields": JSON["fields"]}, "start_anchor: "),
        (with_fields(content={}, thinking={}), "fields.thinking.open: "),
        (with_fields(tool_calls=CALL | {"join": ""}), "fields.tool_calls.join: "),
    ],
)
def test_a_template_that_cannot_be_honoured_is_refused_by_name(reader, template, complaint):
    with pytest.raises(TemplateError, match=f"^{complaint}"):
        reader.parse(template, [])


@pytest.mark.parametrize("style", STYLES)
def test_a_damaged_template_is_refused_or_works(reader, style):
    for seed in range(20):
        chance, template = Random(f"{style} {seed}"), copy.deepcopy(STYLES[style].template)
        damage(template, chance)
        template = json.loads(json.dumps(template).replace("\\ud800", "x"))
        try:
            reader.read(template, STYLES[style].write(chance))
        except TemplateError as refusal:
            assert str(refusal).startswith(tuple(template)), refusal  # noqa: PT017
