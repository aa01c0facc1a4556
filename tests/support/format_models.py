"""A tiny model for each output format: the format's markers are in its tokenizer, and a small chat template
writes tools, reasoning and calls as the published models do.

    folder = write_format_model(tmp_path, "hermes")
    marker_ids("hermes")["</think>"]
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from support.files import edit_json, write_json
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID, SPECIAL_TOKENS, VOCABULARY, tokenizer_json, write_tokenizer


class Dialect(NamedTuple):
    """The texts are Jinja. `call` sees the function as `f`, and @ stands for what a text wraps."""

    special: str  # Added tokens, with spaces between them.
    plain: str  # Those that are not special.
    opening: str  # Of the assistant's turn.
    reasoning: str
    call: str
    separator: str = ""
    calls: str = "@"
    answer: str = "@"
    endings: str = ""  # Tokens that end an output, besides <|im_end|>.


def _each_argument(text: str) -> str:
    return "{% for key, value in f.arguments | items %}" + text + "{% endfor %}"


_CHATML = "<|im_start|>assistant\n"
_THINK = "<think>\n@\n</think>\n\n"
_ARGUMENTS = "{{ f.arguments | tojson }}"
_JSON_CALL = '{"name": "{{ f.name }}", "arguments": ' + _ARGUMENTS + "}"
_VALUE = "{{ value if value is string else value | tojson }}"
_HERMES_TOKENS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_GRANITE = Dialect(
    "<|start_of_role|> <|end_of_role|> <|tool_call|>",
    "",
    "<|start_of_role|>assistant<|end_of_role|>",
    "",
    _JSON_CALL,
    ", ",
    "<|tool_call|>[@]",
)
_DEEPSEEK = Dialect(
    "",
    "<｜Assistant｜> <think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> "
    "<｜tool▁call▁end｜> <｜tool▁sep｜>",
    "<｜Assistant｜>",
    "<think>@</think>",
    "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + _ARGUMENTS + "<｜tool▁call▁end｜>",
    calls="<｜tool▁calls▁begin｜>@<｜tool▁calls▁end｜>",
)
_GEMMA_VALUE = (
    '{% macro spell(x) %}{% if x is string %}<|"|>{{ x }}<|"|>'
    "{% elif x is mapping %}{{ '{' }}{% for k, v in x | items %}{{ k }}:{{ spell(v) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif x is sequence %}[{% for v in x %}{{ spell(v) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)

DIALECTS = {
    "hermes": Dialect("", _HERMES_TOKENS, _CHATML, _THINK, f"<tool_call>\n{_JSON_CALL}\n</tool_call>", "\n"),
    "qwen-xml": Dialect(
        "",
        _HERMES_TOKENS,
        _CHATML,
        _THINK,
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each_argument("<parameter={{ key }}>\n" + _VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        "\n",
    ),
    "glm": Dialect(
        "<|assistant|>",
        _HERMES_TOKENS + " <arg_key> </arg_key> <arg_value> </arg_value>",
        "<|assistant|>",
        "\n<think>@</think>\n",
        "<tool_call>{{ f.name }}\n"
        + _each_argument("<arg_key>{{ key }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
        + "</tool_call>",
        "\n",
    ),
    "llama3": Dialect(
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        "",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "",
        '{# ipython #}{"name": "{{ f.name }}", "parameters": ' + _ARGUMENTS + "}",
    ),
    "mistral": Dialect(
        "[/INST] [THINK] [/THINK] [TOOL_CALLS] [CALL_ID] [ARGS]",
        "",
        "[/INST]",
        "[THINK]@[/THINK]",
        "[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS,
    ),
    "mistral-list": Dialect("[/INST] [TOOL_CALLS]", "", "[/INST]", "", _JSON_CALL, ", ", "[TOOL_CALLS][@]"),
    "granite": _GRANITE,
    "granite-think": _GRANITE._replace(reasoning="{# <response> #}<think>@</think>"),
    "deepseek-r1": _DEEPSEEK._replace(
        reasoning=_THINK,
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
        + _ARGUMENTS
        + "\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "deepseek-v3.2": _DEEPSEEK._replace(
        plain="<｜Assistant｜> <think> </think> ｜DSML｜",
        call='<｜DSML｜invoke name="{{ f.name }}">\n'
        + _each_argument(
            '<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
            + _VALUE
            + "</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>",
        separator="\n",
        calls="\n\n<｜DSML｜function_calls>\n@\n</｜DSML｜function_calls>",
    ),
    "gemma4": Dialect(
        '<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>',
        "",
        "<|turn>model\n",
        "<|channel>thought\n@<channel|>",
        "<|tool_call>call:{{ f.name }}{{ spell(f.arguments) }}<tool_call|>",
        endings="<|tool_response>",
    ),
    "gpt-oss": Dialect(
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
        "",
        "<|start|>assistant",
        "<|channel|>analysis<|message|>@<|end|><|start|>assistant",
        "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>" + _ARGUMENTS,
        answer="<|channel|>final<|message|>@",
        endings="<|call|> <|return|>",
    ),
    "think": Dialect("", "<think> </think>", _CHATML, _THINK, ""),
}


def _keep_newlines(jinja: str) -> str:
    """transformers drops a newline that follows a block."""
    return jinja.replace("\n", "{{ '\\n' }}")


def chat_template(name: str) -> str:
    """With enable_thinking true the prompt opens the reasoning, and with false it closes it too."""
    dialect = DIALECTS[name]
    calls = (
        "{% for call in m.tool_calls %}{% set f = call.function %}"
        + dialect.call
        + ("{% if not loop.last %}" + dialect.separator + "{% endif %}{% endfor %}")
    )
    parts = [
        _GEMMA_VALUE if name == "gemma4" else "",
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}",
        "{% for m in messages %}{% if m.role == 'assistant' %}" + dialect.opening,
        "{% if m.reasoning_content %}" + dialect.reasoning.replace("@", "{{ m.reasoning_content }}"),
        "{% endif %}{% if m.content %}" + dialect.answer.replace("@", "{{ m.content }}") + "{% endif %}",
        "{% if m.tool_calls %}" + dialect.calls.replace("@", calls) + "{% endif %}",
        "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}",
        "{% if add_generation_prompt %}" + dialect.opening,
        "{% if enable_thinking is true %}" + dialect.reasoning.partition("@")[0],
        "{% elif enable_thinking is false %}" + dialect.reasoning.replace("@", "") + "{% endif %}{% endif %}",
    ]
    return _keep_newlines("".join(parts))


def marker_ids(name: str) -> dict[str, int]:
    markers = DIALECTS[name].special.split() + DIALECTS[name].plain.split()
    return {marker: VOCABULARY + place for place, marker in enumerate(markers)}


def ending_ids(name: str) -> list[int]:
    return [EOS_ID, *(marker_ids(name)[ending] for ending in DIALECTS[name].endings.split())]


def write_marked_tokenizer(folder: Path, template: str, special: list[str], plain: list[str]) -> Path:
    """The tiny tokenizer with further tokens, in this order, and a chat template."""
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder)
    tokenizer = tokenizer_json()
    added = tokenizer["added_tokens"]
    for place, marker in enumerate(marker for marker in special + plain if marker not in SPECIAL_TOKENS):
        added.append(added[0] | {"id": VOCABULARY + place, "content": marker, "special": marker in special})
    write_json(folder / "tokenizer.json", tokenizer)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def write_format_tokenizer(folder: Path, name: str) -> Path:
    dialect = DIALECTS[name]
    return write_marked_tokenizer(folder, chat_template(name), dialect.special.split(), dialect.plain.split())


def write_format_model(folder: Path, name: str = "hermes", model: TinyModel | None = None) -> Path:
    """The model is a Qwen3 unless told, with a context that has room for tools."""
    model = model or TinyModel("qwen3", context=4096)
    replace(model, vocabulary=VOCABULARY + len(marker_ids(name))).write(folder)
    edit_json(folder / "generation_config.json", eos_token_id=ending_ids(name))
    return write_format_tokenizer(folder, name)
