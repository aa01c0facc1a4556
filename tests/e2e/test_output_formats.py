"""Each format reads back what its chat templates write, and whatever its grammar admits."""

import contextlib
import functools
import itertools
import json
import re

import jsonschema
import pytest
from tokenizers import Tokenizer
from transformers.utils.chat_parsing import parse_response

from support import ROOT, chat_reference
from support.files import edit_json, read_json, write_json
from support.format_driver import FormatDriver, FormatError
from support.format_models import (
    DIALECTS,
    chat_template,
    ending_ids,
    marker_ids,
    write_format_tokenizer,
    write_marked_tokenizer,
)
from support.marks import full
from support.schemas import PYDANTIC, Generator, validator_of
from support.tiny_tokenizer import CHAT_TEMPLATE, EOS_ID, PIECES

DEFINITIONS = {path.stem: read_json(path) for path in (ROOT / "router/output/formats").glob("*.json")}
CALLING = [name for name in DIALECTS if DIALECTS[name].call]
THINKING = [name for name in DIALECTS if DIALECTS[name].reasoning]
ONE_CALL_A_TURN = {"llama3", "gpt-oss"}
# Only a token can end a call of gpt-oss.
WITH_AND_WITHOUT_TOKENS = [
    (name, has) for name in CALLING for has in (True, False) if has or name != "gpt-oss"
]

SHARED = ROOT.parent / "shared/chat-templates"
PUBLISHED = {
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen-xml",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "deepseek-r1",
    "google-gemma-2-2b-it": "none",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
    "microsoft-Phi-3.5-mini-instruct": "none",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-list",
    "tools/GLM-4.6": "glm",
    "tools/HuggingFaceTB-SmolLM3-3B": "hermes",
    "tools/Qwen3.5-4B": "qwen-xml",
    "tools/deepseek-ai-DeepSeek-V3.1": "deepseek-v3.1",
    "tools/deepseek-ai-DeepSeek-V3.2": "deepseek-v3.2",
    "tools/google-gemma-4-31B-it": "gemma4",
    "tools/ibm-granite-granite-3.3-2B-Instruct": "granite-think",
    "tools/mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "tools/openai-gpt-oss-120b": "gpt-oss",
}
# What ends a turn in those, and the tokens that their start anchors need besides the tiny models'.
PUBLISHED_ENDINGS = ["<|eot_id|>", "<｜end▁of▁sentence｜>", "<|end_of_text|>", "<turn|>"]
PUBLISHED_TOKENS = ["[/TOOL_RESULTS]", "<tool_response|>"]


def closed(**properties):
    described = {name: {"description": name, **schema} for name, schema in properties.items()}
    return {
        "type": "object",
        "properties": described,
        "required": list(properties),
        "additionalProperties": False,
    }


def function(name, parameters, strict=True):
    return {"name": name, "description": "Does it.", "parameters": parameters, "strict": strict}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
# Gemma's template sorts keys, and a grammar keeps the schema's order.
TOOLS = [
    function("write", closed(code=STRING, path=STRING, text=STRING)),
    function(
        "write-plan",
        closed(
            days=INTEGER,
            place=closed(city=STRING, rainy={"type": "boolean"}),
            tags={"type": "array", "items": STRING},
            unit={"type": "string", "enum": ["C", "F"]},
            urgent={"type": "boolean"},
        ),
    ),
]
CALLS = [
    ("write", {"code": "007", "path": "true", "text": '  if a < b: {"é": [\\n]}\n\n\t& "so" 🙂\n'}),
    (
        "write-plan",
        {
            "days": -4,
            "place": {"city": "a}, b: ]", "rainy": False},
            "tags": ["x", ""],
            "unit": "F",
            "urgent": True,
        },
    ),
]
REASONING = 'First {"a": 1}, <b>.\n\nThen call.'
QUESTION = {"role": "user", "content": "Plan it."}
CHOICE = {"enum": ["yes", "no"]}


class Model:
    """A folder with a tokenizer and a chat template, and the driver's answers about it."""

    def __init__(self, driver, folder, endings=(EOS_ID,)):
        self.driver, self.folder, self.endings = driver, folder, list(endings)
        self.reference = chat_reference.load(folder)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def ids(self, text):
        return self.tokenizer.encode(text).ids

    def text(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def render(self, *messages, **options):
        tools = [{"type": "function", "function": tool} for tool in TOOLS]
        return self.ids(chat_reference.render(self.reference, [QUESTION, *messages], tools=tools, **options))

    def prompt(self, *messages, **options):
        return self.render(*messages, add_generation_prompt=True, **options)

    @functools.cached_property
    def fresh_prompt(self):
        return self.prompt()

    def turn(self, message, **options):
        """The prompt and the output that give an assistant's message."""
        prompt, whole = self.prompt(**options), self.render(message, **options)
        start = next(
            (at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt)
        )
        end = next((at for at in range(start, len(whole)) if whole[at] in self.endings), len(whole))
        return whole[:start], whole[start:end]

    def ask(self, tools=(), **request):
        request = {"ending_ids": self.endings, "prompt": self.fresh_prompt} | request
        return self.driver.ask(self.folder, tools, **request)

    def read(self, output, tools=(), **request):
        ids = self.ids(output) if isinstance(output, str) else output
        return self.ask(tools, outputs=[ids], **request).outputs[0]


def spelled_out(text):
    return [PIECES.index(bytes([byte])) for byte in text.encode()]


def assistant(calls=(), reasoning="", content=""):
    message = {"role": "assistant", "content": content}
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if calls:
        message["tool_calls"] = [
            {"id": f"abcdefgh{place}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for place, (name, arguments) in enumerate(calls)
        ]
    return message


def turns_of_calls(name):
    return [[call] for call in CALLS] if name in ONE_CALL_A_TURN else [CALLS]


@pytest.fixture(scope="module")
def driver(bin_dir):
    with FormatDriver(bin_dir) as started:
        yield started


@pytest.fixture(scope="module")
def models(driver, tmp_path_factory):
    @functools.cache
    def get(name, has_tokens=True):
        """Without tokens, the model spells every marker."""
        folder = tmp_path_factory.mktemp("format")
        if has_tokens:
            return Model(driver, write_format_tokenizer(folder, name), ending_ids(name))
        return Model(driver, write_marked_tokenizer(folder, chat_template(name), [], []))

    return get


@pytest.fixture
def published(driver, tmp_path):
    def get(template):
        if not SHARED.exists():
            pytest.skip("no templates in ../shared/chat-templates")
        dialect = DIALECTS.get(PUBLISHED[template], DIALECTS["think"])
        special = [*dialect.special.split(), *PUBLISHED_TOKENS, *PUBLISHED_ENDINGS]
        write_marked_tokenizer(
            tmp_path, (SHARED / f"{template}.jinja").read_text(), special, dialect.plain.split()
        )
        model = Model(driver, tmp_path)
        model.endings += model.ids("".join([*PUBLISHED_ENDINGS, *dialect.endings.split()]))
        return model

    return get


def assert_reads_back(model, name, prompt, output, calls, reasoning):
    """Whether free or enforced, and as transformers reads it by the same data."""
    free = [tool | {"strict": False} for tool in TOOLS]
    for tools, choice in [(free, "auto"), (TOOLS, "auto"), (TOOLS, "required")]:
        read = model.read(output, tools, prompt=prompt, choice=choice)
        assert read.may_end, f"{model.text(output[: read.accepted])!r} ends what the grammar takes"
        assert (read.reasoning, read.content, read.calls) == (reasoning, "", calls)
    theirs = parse_response(
        model.text(output), DEFINITIONS[name]["response_template"], prefix=model.text(prompt), tools=TOOLS
    )
    assert [
        (call["function"]["name"], call["function"]["arguments"]) for call in theirs["tool_calls"]
    ] == calls
    assert (theirs.get("reasoning_content", ""), theirs.get("content", "")) == (reasoning, "")


# ---- Recognition


def test_every_format_has_a_tiny_model_and_a_row_in_the_manual():
    rows = re.findall(r"^\| `([\w.-]+)` \|", (ROOT / "docs/tools.md").read_text(), re.MULTILINE)
    assert set(DEFINITIONS) == set(DIALECTS) <= set(rows)


@pytest.mark.parametrize("name", DIALECTS)
def test_a_format_is_recognised_and_can_be_named(models, name):
    assert models(name).ask()[:2] == (name, "")
    assert models("think").ask(format=name)[:2] == (name, name)


@pytest.mark.parametrize("template", PUBLISHED)
def test_a_published_template_is_recognised(published, template):
    assert published(template).ask().name == PUBLISHED[template]


def test_the_template_for_tools_counts(driver, tmp_path):
    write_format_tokenizer(tmp_path, "hermes")
    edit_json(tmp_path / "tokenizer_config.json", chat_template=CHAT_TEMPLATE)
    assert driver.ask(tmp_path).name == "none"
    both = {"default": CHAT_TEMPLATE, "tool_use": chat_template("hermes")}
    edit_json(tmp_path / "tokenizer_config.json", chat_template=both)
    assert driver.ask(tmp_path).name == "hermes"


@pytest.mark.parametrize("asked", ["add_generation_prompt", "true"])
def test_a_turn_begins_where_the_chat_template_says(driver, tmp_path, asked):
    template = "{% for m in messages %}Q: {{ m.content }};{% endfor %}{% if ASKED %}A:<think>{% endif %}"
    model = Model(driver, write_marked_tokenizer(tmp_path, template.replace("ASKED", asked), [], []))
    read = model.read('Hm.</think>"no"', answer=CHOICE)
    assert (read.may_end, read.reasoning, read.content) == (True, "Hm.", '"no"')


def test_an_unknown_format_is_refused_with_the_list(models):
    with pytest.raises(FormatError, match=r"--output-format: herms is neither") as refusal:
        models("hermes").ask(format="herms")
    assert str(refusal.value).endswith(", ".join(sorted(DEFINITIONS)))


# ---- What templates write


@pytest.mark.parametrize(("name", "has_tokens"), WITH_AND_WITHOUT_TOKENS)
def test_reasoning_and_calls_are_read_back(models, name, has_tokens):
    model = models(name, has_tokens)
    reasoning = REASONING if name in THINKING else ""
    for calls in turns_of_calls(name):
        for options in ({}, {"enable_thinking": True}):
            assert_reads_back(
                model, name, *model.turn(assistant(calls, reasoning), **options), calls, reasoning
            )
        assert_reads_back(model, name, *model.turn(assistant(calls)), calls, "")


@pytest.mark.parametrize("template", [template for template, name in PUBLISHED.items() if name != "none"])
def test_what_a_published_template_writes_is_read_back(published, template):
    model, name = published(template), PUBLISHED[template]
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "Done."}
    for calls in turns_of_calls(name):
        message = assistant(calls, REASONING)
        if "SmolLM3" in template or "granite" in template:  # These write only content.
            tiny = Model(model.driver, write_format_tokenizer(model.folder / "tiny", name))
            message = assistant(content=tiny.text(tiny.turn(message)[1]))
        if "Ministral" in template:
            message["content"] = [{"type": "thinking", "thinking": REASONING}]
        prompt, output = model.turn(message, enable_thinking="V3.1" not in template)
        reasoning = REASONING if REASONING in model.text(output) else ""
        assert reasoning or re.search("Mistral|Hermes|Qwen2.5|Coder|R1|Llama|V3.1", template)
        assert_reads_back(model, name, prompt, output, calls, reasoning)
        # The turn after a result starts afresh, although some templates give it no header.
        again = model.prompt(message, *[result] * len(calls), enable_thinking=True)
        read = model.read(output, TOOLS, prompt=again, choice="required")
        assert (read.may_end, read.content, read.calls) == (True, "", calls)


@pytest.mark.parametrize("name", DIALECTS)
def test_an_answer_is_read_back(models, name):
    model = models(name)
    reasoning = REASONING if name in THINKING else ""
    prompt, output = model.turn(assistant(reasoning=reasoning, content='"yes"'))
    for request in [{}, {"answer": CHOICE}, *([{"tools": TOOLS}] if name in CALLING else [])]:
        read = model.read(output, prompt=prompt, **request)
        assert (read.may_end, read.reasoning, read.content, read.calls) == (True, reasoning, '"yes"', [])


@pytest.mark.parametrize(
    ("name", "output", "content"),
    [
        ("hermes", 'Wait.\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>', "Wait."),
        ("granite", '<tool_call>[{"name": "f", "arguments": {}}]', ""),
        ("llama3", '<|python_tag|>{"name": "f", "parameters": {}}', ""),
        ("mistral", "Wait.[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{}", "Wait."),
        ("mistral-list", '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a1B2c3D4e"}]', ""),
        ("glm", "<tool_call>f</tool_call>", ""),
        ("gpt-oss", " to=functions.f<|channel|>commentary json<|message|>{}", ""),
        ("gpt-oss", " to=functions.f<|channel|>commentary <|constrain|>json<|message|>{}", ""),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.f<|message|>{}",
            "Wait.",
        ),
    ],
)
def test_other_spellings_of_a_call(models, name, output, content):
    for strict in (False, True):
        read = models(name).read(output, [{"name": "f", "strict": strict}])
        assert (read.may_end, read.content, read.calls) == (True, content, [("f", {})])


def test_qwen_may_write_an_argument_as_python_prints_it(models):
    tool = function("f", closed(a={"type": "boolean"}, b={"type": ["integer", "null"]}, c=STRING))
    values = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n"
        for key, value in zip("abc", [False, None, True], strict=True)
    )
    read = models("qwen-xml").read(f"<tool_call>\n<function=f>\n{values}</function>\n</tool_call>", [tool])
    assert (read.may_end, read.calls) == (True, [("f", {"a": False, "b": None, "c": "True"})])


def test_granite_wraps_the_answer_that_follows_reasoning(models):
    read = models("granite-think").read("<think>Hm.</think><response>Yes.</response>")
    assert (read.reasoning, read.content) == ("Hm.", "Yes.")


# ---- What grammars admit

WALKED_TOOLS = [
    function("a", closed(s=STRING, n={"type": "integer", "minimum": -5, "maximum": 40})),
    function(
        "ab", closed(list={"type": "array", "items": STRING, "maxItems": 2}, unit={"enum": ["C", "1", 2]})
    ),
    function(
        "b.c",
        closed(
            at={"$ref": "#/$defs/at"},
            id={"type": "string", "pattern": "^[0-9 ]{2}$"},
            short={"type": "string", "minLength": 1, "maxLength": 30},
            maybe={"anyOf": [STRING, {"type": "null"}]},
        )
        | {"$defs": {"at": closed(x=STRING, ok={"type": "boolean"})}},
    ),
    {"name": "none", "strict": True},
]
WALKED_ANSWER = closed(text=STRING)
RULES = {
    "auto": {},
    "required": {"choice": "required"},
    "named": {"choice": "ab"},
    "single": {"choice": "required", "single_call": True},
    "either": {"answer": WALKED_ANSWER},
    "answer": {"choice": "none", "answer": WALKED_ANSWER},
}


def phrases_of(model, name):
    """The format's markers and parts of a real turn, as the tokenizer gives them and spelled out."""
    turn = model.text(model.turn(assistant([("a", {"s": "", "n": 1})], "Hm."))[1])
    markers = [*marker_ids(name), *re.findall(r"\n?</?[^<>\n]+>", turn), *turn.splitlines(keepends=True)]
    markers += ["<tool_call>", "</think>", '{"name": "a"', "<|channel|>final<|message|>"]
    markers = [text for text in markers if text not in DIALECTS[name].endings.split()]
    marks = ['"', "}", "]", ",", " ", "\n", "\n\n", '"}', "null", "1"]
    return [model.ids(text) for text in 2 * markers + 3 * marks] + [spelled_out(text) for text in markers]


def assert_obeys(output, rule):
    schemas = {tool["name"]: tool.get("parameters", closed()) for tool in WALKED_TOOLS}
    for name, arguments in output.calls:
        jsonschema.Draft202012Validator(schemas[name]).validate(arguments)
    names = [name for name, _ in output.calls]
    assert {"required": names, "named": names == ["ab"], "single": len(names) == 1, "answer": not names}.get(
        rule, True
    )
    if names and rule != "auto":
        assert output.content == ""
    if not names and rule != "auto":
        jsonschema.Draft202012Validator(WALKED_ANSWER).validate(json.loads(output.content))


@pytest.mark.parametrize("walks", [8, full(400)])
@pytest.mark.parametrize(("name", "has_tokens"), WITH_AND_WITHOUT_TOKENS)
def test_whatever_a_grammar_admits_is_read_as_what_it_enforced(models, name, has_tokens, walks):
    model, called = models(name, has_tokens), set()
    phrases = phrases_of(model, name)
    for seed, (rule, request) in enumerate(RULES.items()):
        prompt = model.prompt(**({"enable_thinking": seed % 3 == 1} if seed % 3 else {}))
        trial = model.ask(WALKED_TOOLS, prompt=prompt, walks=walks, seed=seed, phrases=phrases, **request)
        ended = [output for output in trial.outputs if output.may_end]
        assert len(ended) > walks / 2
        for output in ended:
            print(rule, repr(model.text(output.ids)))
            assert_obeys(output, rule)
            if rule == "auto":  # A call that was not read would be there.
                assert not any(
                    text in output.content for text in DEFINITIONS[name]["calls"].get("triggers", [])
                )
            called |= {name for name, _ in output.calls}
    assert len(called) >= 2


@pytest.mark.parametrize(("name", "has_tokens"), WITH_AND_WITHOUT_TOKENS)
def test_a_strict_tool_cannot_be_called_with_other_arguments(models, name, has_tokens):
    model = models(name, has_tokens)
    prompt, output = model.turn(assistant([("write", {"other": "x"})]))
    free = model.read(output, [TOOLS[0] | {"strict": False}], prompt=prompt)
    assert (free.may_end, free.calls) == (True, [("write", {"other": "x"})])
    assert not model.read(output, TOOLS, prompt=prompt).may_end


def test_llama_may_answer_with_an_object_that_is_no_call(models):
    for text, is_answer in [
        ('{"names": 1}', True),
        ('{"a": 1}', True),
        ('{"name": 1}', False),
        (' {\n "type": 1}', False),
    ]:
        assert models("llama3").read(text, TOOLS).may_end == is_answer


def test_granite_cannot_spell_its_way_round_a_schema(models):
    output = spelled_out('So <tool_call>[{"name": "write", "arguments": {}}]')
    assert not models("granite").read(output, TOOLS).may_end


@pytest.mark.parametrize("name", [name for name in CALLING if name not in ONE_CALL_A_TURN])
def test_a_single_call_is_enforced(models, name):
    model = models(name)
    tools = [tool | {"strict": False} for tool in TOOLS]
    for count in (1, 2):
        prompt, output = model.turn(assistant(CALLS[:count]))
        assert model.read(output, tools, prompt=prompt, single_call=True).may_end == (count == 1)


@pytest.mark.parametrize("seeds", [range(1), full(range(1, 20))], ids=str)
@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "deepseek-v3.2", "gemma4"])
def test_tools_that_share_rules_keep_their_own_schemas(models, name, seeds):
    model = models(name)
    for seed in seeds:
        schemas = [
            closed(x=STRING) | {"properties": {"x": Generator(16 * seed + i).schema(2)}} for i in range(16)
        ]
        schemas += [type(each).model_json_schema() for each in PYDANTIC[seed % 5 :: 5]]
        tools = []
        for tool in [function(f"f{place}", schema) for place, schema in enumerate(schemas)]:
            with contextlib.suppress(FormatError):
                model.ask([tool], only_writes=True)
                tools.append(tool)
        request = {"choice": "required", "prompt": model.prompt(enable_thinking=False), "seed": seed}
        outputs = model.ask(tools, walks=40, phrases=phrases_of(model, name), **request).outputs
        calls = [output.calls for output in outputs if output.may_end and not output.content]
        assert len(calls) == sum(output.may_end for output in outputs) > 20
        for called, arguments in itertools.chain(*calls):
            validator_of(schemas[int(called[1:])]).validate(arguments)


@pytest.mark.parametrize("name", ["hermes", "glm"])
def test_many_tools_cost_little_more_than_one(models, name):
    model = models(name)
    tools = [
        function(f"f{place}", closed(**{f"text{place}": STRING, "days": INTEGER})) for place in range(1024)
    ]
    one, every = (len(json.dumps(model.ask(some, only_writes=True).grammar)) for some in (tools[:1], tools))
    assert every < one + 300 * len(tools)
    calls = [("f127", {"text127": "a", "days": 1}), ("f12", {"text12": "b", "days": 2})]
    prompt, output = model.turn(assistant(calls))
    assert model.read(output, tools[:128], prompt=prompt).may_end


def test_the_work_for_all_tools_has_a_limit(models):
    hard = closed(**{f"p{i}": {"type": "string", "pattern": f"^[ab]*a[ab]{{10}}{i}$"} for i in range(40)})
    with pytest.raises(FormatError, match=r"^tools.functions: too large or intricate"):
        models("hermes").ask([function(f"f{place}", hard, False) for place in range(64)], choice="required")


def test_plain_requests_are_free(models):
    model = models("hermes")
    assert model.ask([tool | {"strict": False} for tool in TOOLS]).grammar is None
    assert model.ask(TOOLS, choice="none").grammar is None


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(models):
    model = models("hermes")
    unique = function("write", closed(path={"type": "array", "uniqueItems": True}))
    with pytest.raises(FormatError, match=r"^tools.functions\[1\].parameters_json: .*write.*uniqueItems"):
        model.ask([TOOLS[1], unique])
    assert model.ask([TOOLS[1], unique], choice="write-plan").grammar
    prompt, output = model.turn(assistant(CALLS[:1]))
    assert model.read(output, [unique | {"strict": False}], prompt=prompt, choice="required").may_end
    assert not model.read(
        output, [function("write", closed(), False)], prompt=prompt, choice="required"
    ).may_end


# ---- Where a constraint starts


@pytest.mark.parametrize("name", THINKING)
def test_a_constraint_starts_where_the_reasoning_ends(models, name):
    model = models(name)
    opened, _, closing = DIALECTS[name].reasoning.replace("{# <response> #}", "").partition("@")
    answer = DIALECTS[name].answer.replace("@", '"no"')

    def admits(output, **options):
        return model.read(output, answer=CHOICE, prompt=model.prompt(**options)).may_end

    assert admits(answer)
    assert admits(f"{opened}Hm.{closing}{answer}")
    assert not admits(f"{opened}Hm.")
    assert not admits(f"Hm.{closing}{answer}")
    assert admits(f"Hm.{closing}{answer}", enable_thinking=True)
    assert not admits('"no"', enable_thinking=True)
    assert not admits(f"Hm.{closing}Hm.{closing}{answer}", enable_thinking=True)
    assert admits(answer, enable_thinking=False)
    assert admits(f"{opened}Hm.{closing}{answer}", enable_thinking=False) == (name == "gpt-oss")


@pytest.mark.parametrize("name", DIALECTS)
def test_a_prompt_that_is_no_chat_is_constrained_at_once(models, name):
    model = models(name)
    trial = model.ask(answer=" a ", prompt=model.ids("Say <think>"), walks=3, phrases=[model.ids("<think>")])
    assert [output.content for output in trial.outputs] == [" a "] * 3


def test_a_loose_constraint_does_not_take_reasoning_for_its_answer(models):
    model = models("hermes")
    for output in ("<think>Hm, hm.", "<think>Hm.</think>No"):
        assert not model.read(output, answer=".{5,}").may_end
    for ids, content in [
        (model.ids("<think>Hm.</think>Maybe"), "Maybe"),
        (spelled_out("<think>"), "<think>"),
    ]:
        read = model.read(ids, answer=".{5,}")
        assert (read.may_end, read.content) == (True, content)


def test_outside_a_chat_a_constrained_answer_is_never_reasoning(models):
    model, answer = models("hermes", False), "<think>a</think>b"
    read = model.read(answer, answer=answer, prompt=model.ids("Say"))
    assert (read.may_end, read.reasoning, read.content) == (True, "", answer)


def test_a_template_without_reasoning_never_waits_for_it(driver, tmp_path):
    template = chat_template("hermes").replace("think>", "muse>")
    model = Model(driver, write_marked_tokenizer(tmp_path, template, [], ["<think>", "</think>"]))
    for chosen in ("auto", "hermes"):
        assert model.read('<think></think>"no"', answer=CHOICE, format=chosen).accepted == 0
        assert model.read("<think>a</think>", format=chosen).content == "<think>a</think>"


def test_a_marker_may_end_the_output_only_at_its_end(models):
    model, ids = models("hermes"), marker_ids("hermes")
    with pytest.raises(FormatError, match=rf"^stopping.token_ids: {ids['</think>']} .*</think>"):
        model.ask(answer=CHOICE, ending_ids=[EOS_ID, ids["</think>"]])
    _, output = model.turn(assistant(CALLS[:1]))
    read = model.read(output[:-1], TOOLS, choice="required", ending_ids=[ids["</tool_call>"]])
    assert (read.may_end, read.calls) == (True, CALLS[:1])


# ---- Refusals, and templates of the model's or the user's

OWN_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<muse>", "close": ["</muse>", "<done>"]},
        "tool_calls": {
            "open": "<do>",
            "close": "</do>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    },
}


@pytest.fixture
def own(driver, tmp_path):
    def get(spec, template="{# <muse> #}" + CHAT_TEMPLATE):
        write_marked_tokenizer(tmp_path, template, [], ["<muse>", "</muse>", "<tool_call>", "</tool_call>"])
        model = Model(driver, tmp_path)
        edit_json(tmp_path / "tokenizer_config.json", response_template=spec)
        return model

    return get


@pytest.mark.parametrize("chosen", ["none", "think"])
def test_tools_need_a_format_with_calls(models, chosen):
    model = models("hermes")
    with pytest.raises(FormatError, match=rf"^tools.functions: .* is {chosen}\).*--output-format.*think$"):
        model.ask([{"name": "f"}], format=chosen)
    assert model.ask(TOOLS, choice="none", format=chosen).grammar is None
    assert model.read('"no"', TOOLS, choice="none", answer=CHOICE, format=chosen).may_end


def test_a_name_that_a_call_cannot_hold_is_refused(models):
    with pytest.raises(FormatError, match=r"^tools.functions\[0\].name: "):
        models("qwen-xml").ask([{"name": "a>b"}], choice="required")


def test_llama_cannot_be_made_to_call_within_its_answer(models):
    model = models("llama3")
    with pytest.raises(FormatError, match=r"^tools.choice: .*must open its turn"):
        model.ask(TOOLS, choice="required", prompt=model.prompt() + model.ids("Well"))


def test_a_folders_template_reads_calls_that_no_grammar_enforces(own):
    model = own(OWN_TEMPLATE)
    assert model.ask()[:2] == ("custom", "")
    read = model.read('<muse>Hm.</muse><do>{"name": "f", "arguments": {}}</do>', [{"name": "f"}])
    assert (read.reasoning, read.calls) == ("Hm.", [("f", {})])
    for field, request in [
        ("choice", {"choice": "required"}),
        ("required_name", {"choice": "f"}),
        ("parallel_calls", {"single_call": True}),
    ]:
        with pytest.raises(FormatError, match=rf"^tools.{field}: .*--output-format.*think$"):
            model.ask([{"name": "f"}], **request)


def test_a_constraint_starts_after_a_folders_own_reasoning(own):
    model = own(OWN_TEMPLATE)
    for close in ("</muse>", "<done>"):
        read = model.read(f'<muse>Hm.{close}"no"', answer=CHOICE)
        assert (read.may_end, read.reasoning, read.content) == (True, "Hm.", '"no"')
        assert not model.read(f'<muse>{close}Hm.</muse>"no"', answer=CHOICE).may_end


def test_reasoning_that_only_a_pattern_ends_cannot_be_waited_for(own):
    model = own(OWN_TEMPLATE | {"fields": {"thinking": {"open": "<muse>", "close_pattern": "</mu+se>"}}})
    assert model.read('"no"', answer=CHOICE).may_end
    with pytest.raises(FormatError, match=r"^constraint: the prompt opens the reasoning"):
        model.ask(answer=CHOICE, prompt=model.prompt() + model.ids("<muse>"))


def test_a_folders_template_goes_with_the_recognised_grammar(own):
    spec = json.loads(json.dumps(OWN_TEMPLATE).replace("do>", "tool_call>").replace("muse>", "think>"))
    model = own(spec, chat_template("hermes"))
    assert_reads_back(model, "hermes", *model.turn(assistant(CALLS, REASONING)), CALLS, REASONING)


def test_a_folders_template_that_cannot_be_loaded_is_left_out(own):
    assert own({"version": 2}).ask().name == "none"
    assert own({"version": 2}, chat_template("hermes")).ask().name == "hermes"


def test_the_flag_takes_a_file(own, tmp_path):
    model, path = own(None), tmp_path / "template.json"
    write_json(path, OWN_TEMPLATE)
    trial = model.ask(format=str(path), outputs=[model.ids("<muse>Hm.<done>Yes.")])
    assert json.loads(trial.identity) == OWN_TEMPLATE
    assert (trial.outputs[0].reasoning, trial.outputs[0].content) == ("Hm.", "Yes.")
    write_json(path, OWN_TEMPLATE | {"version": 2})
    with pytest.raises(FormatError, match=r"^--output-format: .*template.json: version"):
        model.ask(format=str(path))
