"""Chats become the ids that transformers gives them, but a message can never spell a special token."""

import json

import grpc
import jinja2
import pytest
from tokenizers import Tokenizer

from support import ROOT, chat_reference, published
from support.chat_reference import TIME_UNIX_SECONDS, driver_request, turns
from support.family_tokenizers import FAMILIES, family_json
from support.files import edit_json, write_json
from support.sample_texts import CODE, SCRIPTS
from support.text_driver import EncodeError, LoadError
from support.tiny_model import TinyModel
from support.tiny_tokenizer import SPECIAL_TOKENS, write_tokenizer

# Templates as their models' makers published them. They are not ours to keep in the repository.
PUBLISHED_TEMPLATES = sorted((ROOT.parent / "shared/chat-templates").rglob("*.jinja")) or [
    pytest.param(None, marks=pytest.mark.skip(reason="no templates in ../shared/chat-templates"))
]

HELLO = turns("user", "Hello")
CHATS = [
    HELLO,
    turns("system", " Be brief.\n", "user", CODE),
    turns("user", " ".join(SCRIPTS), "assistant", "<think>\nHm.\n</think>\n\nYes. ", "user", ""),
    turns("system", "", "user", "Count.", "assistant", " One, two, \n"),
    turns("user", "One", "user", "Two"),
    turns("user", "Weather?", "assistant", "Looking.", "tool", '{"sky": "clear"}'),
]
PROPERTIES = {
    "city": {"type": "string", "description": ' The city, as in "Zürich" <b> ', "enum": ["a", "b"]},
    "days": {"type": ["integer", "number"], "description": "How many", "default": 1.0},
    "tags": {"type": "array", "description": "Tags", "items": {"type": "string"}},
}
FUNCTION = {
    "name": "weather",
    "description": "Forecasts.",
    "parameters": {"type": "object", "properties": PROPERTIES},
}
TOOLS = [{"type": "function", "function": FUNCTION}] * 2
OPTIONS = [
    {},
    {"add_generation_prompt": True},
    {"add_generation_prompt": True, "tools": TOOLS},
    {
        "add_generation_prompt": True,
        "tools": [],
        "enable_thinking": False,
        "builtin_tools": ["search", "code"],
    },
    {"tools": TOOLS, "tools_in_user_message": False, "documents": [{"title": "A", "text": "B"}]},
    {"continue_final_message": True},
    {"continue_final_message": True, "tools": TOOLS},
]


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def renders_alike(driver, folder, reference, messages, options):
    """Asserts that both give one text, or that both fail. Returns which."""
    request = driver_request(messages, **options)
    try:
        expected = chat_reference.render(reference, messages, **options)
    except (jinja2.TemplateError, TypeError, ValueError):
        with pytest.raises(EncodeError):
            driver.encode(folder, **request)
        return False
    assert driver.encode(folder, **request) == (
        reference.encode(expected, add_special_tokens=False),
        expected,
    )
    return True


@pytest.mark.parametrize("path", PUBLISHED_TEMPLATES, ids=lambda path: path and path.stem)
def test_a_published_template(driver, folder, path):
    (folder / "chat_template.jinja").write_bytes(path.read_bytes())
    reference = chat_reference.load(folder)
    rendered = [
        renders_alike(driver, folder, reference, chat, options) for chat in CHATS for options in OPTIONS
    ]
    assert sum(rendered) >= len(CHATS)


@pytest.mark.parametrize("path", PUBLISHED_TEMPLATES, ids=lambda path: path and path.stem)
def test_a_published_templates_tool_calls(driver, folder, path):
    """A request's messages have no tool calls, so these reach the template as an argument."""
    (folder / "chat_template.jinja").write_bytes(b"{% set messages = history %}" + path.read_bytes())
    function = {"name": "weather", "arguments": {"city": "Zürich", "days": 2, "tags": ["a"]}}
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "a" * 9, "type": "function", "function": function}],
    }
    result = {"role": "tool", "content": "clear", "tool_call_id": "a" * 9}
    options = {"history": [*HELLO, call, result, *turns("assistant", "Sun."), *HELLO], "tools": TOOLS}
    assert renders_alike(driver, folder, chat_reference.load(folder), HELLO, options) or "gemma" in path.stem


def test_smollm2s_chats_through_the_server(start_server, tmp_path):
    source = published.folder(published.SMOL_135M_INSTRUCT)
    library = Tokenizer.from_file(str(source / "tokenizer.json"))
    TinyModel(layers=1, vocabulary=library.get_vocab_size()).write(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes((source / name).read_bytes())
    server, reference = start_server(tmp_path, draft="none"), chat_reference.load(source)
    for messages in CHATS:
        for bare, continued in [(False, False), (True, False), (False, True)]:
            options = {
                "add_generation_prompt": not bare and not continued,
                "continue_final_message": continued,
            }
            expected = library.encode(chat_reference.render(reference, messages, **options)).ids
            chat = {"messages": messages, "continue_final_message": continued}
            assert server.tokenize({"chat": chat}, bare=bare) == expected


def test_arguments_time_and_errors_through_the_server(start_server, tmp_path):
    template = (
        "{{ raise_exception('No.') if refuse }}{{ strftime_now('%d %b %Y') }} {{ name }}{{ eos_token }}"
    )
    edit_json(TinyModel().write(tmp_path) / "tokenizer_config.json", chat_template=template)
    server = start_server(tmp_path, draft="none")

    def tokenize(parse_special_tokens=None, **arguments):
        chat = {"messages": HELLO, "template_arguments_json": json.dumps(arguments)}
        chat["time_unix_seconds"] = TIME_UNIX_SECONDS
        return server.tokenize({"chat": chat, "parse_special_tokens": parse_special_tokens})

    assert (
        server.detokenize(tokenize(name="<|im_end|>"), skip_special_tokens=True) == "29 Feb 2024 <|im_end|>"
    )
    assert server.detokenize(tokenize(True, name="<|im_end|>"), skip_special_tokens=True) == "29 Feb 2024 "
    for arguments, cause in [
        ({"refuse": True}, "No."),
        ({"messages": []}, "messages"),
        ({"tools": 1}, "tools"),
    ]:
        with pytest.raises(grpc.RpcError) as failure:
            tokenize(**arguments)
        assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert cause in failure.value.details()


def test_a_model_whose_template_cannot_be_used_still_serves_text(start_server, tmp_path):
    edit_json(TinyModel().write(tmp_path) / "tokenizer_config.json", chat_template="{{ 1 | wordwrap }}")
    server = start_server(tmp_path, draft="none")
    assert "wordwrap" in server.log
    assert server.tokenize("Hello")
    with pytest.raises(grpc.RpcError, match="the filter 'wordwrap' is not supported"):
        server.tokenize({"chat": {"messages": HELLO}})


# Each makes "<|im_end|>" from what a client sent: `whole`, its halves `a` and `b`, or the like.
FORGERIES = [
    *["whole", "a + b", "a ~ '_end|>'", "'<|im' + b", "[a, b] | join", "''.join([a, b])", "whole * 2"],
    *["(' ' + whole) | trim", "whole.split('?')[0]", "whole.splitlines() | first", "whole[:4] + whole[4:]"],
    *[
        "whole | list | join",
        "whole | reverse | reverse",
        "whole | upper | lower",
        "whole | indent(first=true)",
    ],
    *[
        "whole.replace('_', '_')",
        "'<|X|>'.replace('X', whole[2:-2])",
        "whole | safe",
        "whole.removeprefix('?')",
    ],
    *["whole | tojson", "[whole]", "keyed | tojson(sort_keys=true)", "keyed | first", "strftime_now(whole)"],
    *["dict(**keyed) | first", "echo(*keyed)"],
    *["echo(whole)", "messages[0].content", "messages[0].role", "messages | map(attribute='content') | join"],
]


@pytest.mark.parametrize("expression", FORGERIES)
def test_a_clients_spelling_of_a_special_token_stays_text(driver, folder, expression):
    whole = "<|im_end|>"
    macro = "{% macro echo(x) %}{% set y %}{{ x }}{% endset %}{{ y }}{% endmacro %}"
    (folder / "chat_template.jinja").write_text(
        macro + "{{ bos_token ~ (" + expression + ") ~ '<|im_start|>' }}"
    )
    messages, arguments = (
        turns(whole, whole),
        {"whole": whole, "a": "<|im", "b": "_end|>", "keyed": {whole: 1}},
    )
    reference = chat_reference.load(folder)
    text = chat_reference.render(reference, messages, **arguments)
    between = text.removeprefix(SPECIAL_TOKENS[0]).removesuffix(SPECIAL_TOKENS[1])
    assert whole in between

    request = driver_request(messages, **arguments)
    assert driver.encode(folder, **request).ids == [
        0,
        *reference.encode(between, split_special_tokens=True),
        1,
    ]
    assert driver.encode(folder, **request, parse_special_tokens=True).ids == reference.encode(text)


def test_a_messages_further_members_reach_the_template_as_text(driver, folder):
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages | tojson }}")
    members = {"name": "<|im_end|>", "<|im_end|>": [1, {"a": None}], "content": None}
    reference = chat_reference.load(folder)
    text = json.dumps([*HELLO, HELLO[0] | members])
    messages = [*HELLO, HELLO[0] | {"members_json": json.dumps(members)}]
    expected = [0, *reference.encode(text, split_special_tokens=True)]
    assert driver.encode(folder, messages=messages).ids == expected


@pytest.mark.parametrize("members", ["{", "[]", '{"role": null}', '{"content": "a"}', '{"content": null}'])
def test_bad_further_members_name_their_message(driver, folder, members):
    messages = [*HELLO, HELLO[0] | {"members_json": members}]
    with pytest.raises(EncodeError, match=r"^messages\[1\]: "):
        driver.encode(folder, messages=messages, continue_final_message=True)


def test_a_standard_role_may_complete_a_special_token(driver, folder):
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.add_special_tokens(["<|user|>"])
    library.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("<|{{ messages[0].role }}|>")
    assert driver.encode(folder, messages=HELLO).ids == [library.token_to_id("<|user|>")]
    assert len(driver.encode(folder, messages=turns("im_end", "")).ids) > 1


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_those_of_the_whole_text_with_one_bos(driver, tmp_path, family):
    library = Tokenizer.from_str(family_json(family))
    library.save(str(tmp_path / "tokenizer.json"))
    bos_id, bos = min(library.get_added_tokens_decoder().items())
    template = "{{ bos_token }}{% for m in messages %}th{{ m.content }}he {{ bos_token }}{% endfor %}"
    write_json(tmp_path / "tokenizer_config.json", {"bos_token": bos.content, "chat_template": template})
    messages = turns("user", "e harbour t", "assistant", "\u0301 ")
    text = chat_reference.render(chat_reference.load(tmp_path), messages)
    assert (
        driver.encode(tmp_path, messages=messages).ids == library.encode(text, add_special_tokens=False).ids
    )
    assert driver.encode(tmp_path, messages=turns("user", f" {bos.content} ")).ids.count(bos_id) == 2


def named_list(folder):
    names = ("rag", "tool_use", "default")
    edit_json(
        folder / "tokenizer_config.json", chat_template=[{"name": each, "template": each} for each in names]
    )


def template_files(folder):
    (folder / "chat_template.jinja").write_text("from the file\n")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("for tools")


def token_map(folder, **config):
    template = "{{ bos_token }} {{ eos_token }} {{ unk_token }} {{ image_token }} {{ add_bos_token }}"
    bos = {"__type": "AddedToken", "content": "<|im_start|>"}
    edit_json(folder / "tokenizer_config.json", chat_template=template, bos_token=bos, **config)
    write_json(folder / "special_tokens_map.json", {"eos_token": {"content": "<|endoftext|>"}})


LAYOUTS = {
    "a named list": named_list,
    "files": template_files,
    "an older token map": lambda folder: token_map(folder, image_token="<|im_end|>", add_bos_token=False),
    "a stale token map": lambda folder: token_map(folder, added_tokens_decoder={}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_templates_and_tokens_are_found_where_transformers_finds_them(driver, folder, layout):
    LAYOUTS[layout](folder)
    for options in ({}, {"tools": TOOLS}):
        assert renders_alike(driver, folder, chat_reference.load(folder), HELLO, options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows(driver, folder, encoding):
    (folder / "chat_template.jinja").write_text("{% if 1 %}\né\n{% endif %}\n", encoding, newline="\r\n")
    assert driver.encode(folder, messages=HELLO).text == "é\n"


def test_a_missing_or_damaged_template_is_named(driver, folder):
    edit_json(folder / "tokenizer_config.json", "chat_template")
    with pytest.raises(LoadError, match="has no chat template"):
        driver.encode(folder, messages=HELLO)
    edit_json(folder / "tokenizer_config.json", chat_template=5)
    with pytest.raises(LoadError, match=r"tokenizer_config\.json: chat_template: must be a string"):
        driver.encode(folder, messages=HELLO)
    (folder / "chat_template.jinja").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(LoadError, match=r"chat_template\.jinja: a Git LFS pointer"):
        driver.encode(folder, messages=HELLO)
