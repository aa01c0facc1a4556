"""response_templates that together use every feature of the format, each with a writer of outputs for it.

In an output, ~ only parts two tokens: <th~ink> spells a marker with ordinary ones.
"""

import json
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

SPECIAL = ["<|head|>", "<|body|>", "<|stop|>", "<|calls|>", '<|"|>', "<|pad|>"]
CONTROL = ["<think>", "</think>", "<call>", "</call>", "</value>", "《end》"]  # The chat template has them.
TURN = "<|im_start|>assistant\n"

TYPES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "table": {"type": "object"},
    "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "either": {"type": ["boolean", "number"], "nullable": True},
    "größe": {},
}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": TYPES}}},
    {"type": "function", "function": {"name": "get_time"}},
]

WRAPPED = {"type": "function", "function": "{content}"}
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
THINK = {"open": "<think>", "close": "</think>"}
CALL = {"open": "<call>", "close": "</call>", "content": "json", "repeats": True, "transform": WRAPPED}
PARAMETER = r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</value>"

_SPACES = ["", "", " ", "\n", "\n\n", "\t\r\n", "\u3000", "\x1f\x85", "\u2003 "]
_WORDS = [
    *["the", "é", "日本", "🙂", "a < b", "<", "</", "<th", "</thin", "<ca", "\\", "'", '"', "{", "]", "\x00"],
    *[
        "<th~ink>",
        "</th~ink>",
        "<ca~ll>",
        "</ca~ll>",
        "<|im_~end|>",
        "</val~ue>",
        '<|~"|>',
        "《en~d》",
        "\u200b",
    ],
]
_VALUES: dict[str, list[Any]] = {
    "count": [0, -7, 2**53 - 1],
    "ratio": [0.5, -1e-7, 3, 1.5e300],
    "flag": [True, False],
    "items": [[], [1, "two", [None]], [{"a": 1.25}]],
    "table": [{}, {"z": 1, "a": {"b": "é\n"}}],
    "maybe": [None, 4],
    "either": [True, 2.5, None],
    "größe": [1, "large", [True]],
}
# Text that Python reads as a value of the parameter's type, or else does not.
_SPELLINGS = {
    "count": ["007", "+1_000", " 3.0 ", "1e3", "12.5e1", "-0", "2.5", "1__0", "ten", "", "nan"],
    "ratio": [".5", "5.", "-1E-2", "1_0.0_1", "inf", ".", "1e", "00.25"],
    "flag": ["True", "FALSE", " 1", "0", "yes"],
    "items": ["[1, 2] ", "{}", "[1,]"],
    "maybe": ["None", " null", "NULL", "5"],
    "either": ["1", "2", "None"],
}


def space(chance: Random) -> str:
    return chance.choice(_SPACES)


def words(chance: Random) -> str:
    return "w" + "".join(space(chance) + chance.choice(_WORDS) + "." for _ in range(chance.randrange(5)))


def padded(chance: Random) -> str:
    return space(chance) + words(chance) + space(chance)


def arguments(chance: Random) -> dict[str, Any]:
    keys = chance.sample(list(TYPES), chance.randrange(5))
    return {key: words(chance) if key == "text" else chance.choice(_VALUES[key]) for key in keys}


def quoted_arguments(chance: Random) -> dict[str, Any]:
    """Some are strings that the schema casts."""
    return {
        key: chance.choice(_SPELLINGS[key]) if key in _SPELLINGS and chance.random() < 0.4 else value
        for key, value in arguments(chance).items()
    }


def bare_arguments(chance: Random) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in quoted_arguments(chance).items()
    }


def dumps(chance: Random, value: Any) -> str:
    return json.dumps(value, ensure_ascii=chance.random() < 0.3, indent=chance.choice([None, None, 1]))


def name(chance: Random) -> str:
    return chance.choice(["f", "f", "f", "get_time", "not_offered"])


def call_object(chance: Random) -> dict[str, Any]:
    return {"name": name(chance), "arguments": quoted_arguments(chance)}


def maybe(chance: Random, text: str) -> str:
    return text if chance.random() < 0.7 else ""


def several(chance: Random, write: Callable[[], str], least: int = 0) -> list[str]:
    return [write() for _ in range(chance.randint(least, 3))]


class Style(NamedTuple):
    fields: dict[str, Any]
    write: Callable[[Random], str]
    anchor: dict[str, Any] = {"start_anchor": TURN}  # noqa: RUF012

    @property
    def template(self) -> dict[str, Any]:
        return {"version": 1, "defaults": {"role": "assistant"}, **self.anchor, "fields": self.fields}


def _json_calls(chance: Random) -> str:
    calls = several(chance, lambda: f"<call>\n{dumps(chance, call_object(chance))}\n</call>")
    thought = maybe(chance, f"{space(chance)}<think>{padded(chance)}</think>")
    return thought + maybe(chance, padded(chance)) + "".join(calls) + maybe(chance, "<|im_end|>")


def _joined(chance: Random) -> str:
    def region() -> str:
        text = chance.choice([padded(chance), space(chance)])
        thought = chance.choice(["[r]", "[r]:", "◁r▷"]) + text + chance.choice(["[/r]", "[/r]!"])
        return chance.choice([text, thought, text + "《end》"])

    return "".join(region() for _ in range(chance.randrange(8)))


def _xml(chance: Random, values: Callable[[Random], dict[str, str]], repeats: bool = False) -> str:
    def call() -> str:
        pairs = [*values(chance).items(), *(values(chance).items() if repeats else [])]
        tags = "".join(f"<parameter={key}>\n{value}\n</value>\n" for key, value in pairs)
        gap = chance.choice(["", "\n", " \u3000\t"])
        return f"<call>{gap}<function={name(chance)}>\n{tags}</function></call>"

    return maybe(chance, padded(chance)) + "".join(several(chance, call))


def _xml_fields(**content_args: Any) -> dict[str, Any]:
    calls = CALL | {"content": "xml-inline", "content_args": {"tag_pattern": PARAMETER} | content_args}
    del calls["open"]
    opening = {"open_pattern": r"<call>\s*<function=(?P<name>\w+)>", "transform": NAMED}
    return {"content": {}, "tool_calls": calls | opening}


def _declared_types(chance: Random) -> str:
    spellings = {
        "int": [" 1_2 ", "-04"],
        "float": ["1e3", ".25"],
        "bool": ["TRUE", "1", "no"],
        "json": ['"7"'],
    }

    def tag(key: str) -> str:
        kind = chance.choice([*spellings, "other", ""])
        value = chance.choice(spellings.get(kind, [" 7 ", " true"]))
        return f"<{key}{kind and ':' + kind}>{value}</{key}>"

    return f"<call>{''.join(map(tag, chance.sample(list(TYPES), 4)))}</call>"


def _channels(chance: Random) -> str:
    messages = [
        maybe(chance, f"<|head|>analysis<|body|>{padded(chance)}<|stop|>"),
        maybe(chance, f"<|head|>final<|body|>{padded(chance)}<|stop|>"),
        *several(
            chance,
            lambda: (
                f"<|head|>to={name(chance)} json<|body|>{dumps(chance, quoted_arguments(chance))}<|calls|>"
                + maybe(chance, "as get_time;")
            ),
        ),
    ]
    return TURN.join(message for message in messages if message)


def _bare_keys(chance: Random) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f" {key} :{spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, str):
            return chance.choice([f'<|"|>{value}<|"|>', f"«{value}»", json.dumps(value)])
        return json.dumps(value)

    return "".join(several(chance, lambda: f"<call>{name(chance)}{spell(quoted_arguments(chance))}</call>"))


def _python_calls(chance: Random) -> str:
    def call() -> str:
        pairs = [
            f"{key} = {chance.choice([repr, json.dumps])(value)}"
            if "\\" not in repr(value)
            else f"{key}='\\t'"
            for key, value in quoted_arguments(chance).items()
            if key.isascii()
        ]
        return f"{chance.choice(['f', 'a.b-c'])}({', '.join(pairs)})"

    return f"{padded(chance)}<|calls|> [{', '.join(several(chance, call, 1))}]\n"


def _lines(chance: Random, line_separator: str, key_separator: str) -> str:
    pairs = [(key, value) for key, value in bare_arguments(chance).items() if line_separator not in value]
    lines = [f" {key}{key_separator} {value} " for key, value in pairs] + [maybe(chance, "--")]
    return f"<call>{line_separator.join(lines)}</call>"


def _lines_fields(**content_args: Any) -> dict[str, Any]:
    transform = {"function": {"name": "f", "arguments": "{content}"}}
    return {
        "tool_calls": CALL | {"content": "kv-lines", "content_args": content_args, "transform": transform}
    }


def _unclosed(chance: Random) -> str:
    def calls() -> str:
        items = [
            {"tool": {"id": name(chance)}, "with": arguments(chance)} for _ in range(chance.randint(1, 2))
        ]
        return "<|calls|>" + dumps(chance, items)

    return maybe(chance, padded(chance)) + "".join(several(chance, calls))


def _reasoning_first(chance: Random) -> str:
    answer = f"<answer>{padded(chance)}</answer>".replace(
        "</answer>", chance.choice(["</answer>", "</ANSWER>"])
    )
    return f"{maybe(chance, '<think>')}{padded(chance)}</think>\n{maybe(chance, answer)}"


STYLES = {
    "json calls": Style(
        {"thinking": THINK, "tool_calls": CALL, "content": {"close": "<|im_end|>"}}, _json_calls
    ),
    "joined": Style(
        {
            "reasoning": {
                "open": ["[r]", "[r]:", "◁r▷"],
                "close": ["[/r]!", "[/r]"],
                "repeats": True,
                "join": " | ",
            },
            "content": {"close": "《end》", "content_args": {"strip": False}, "repeats": True, "join": "+"},
        },
        _joined,
        {"start_anchor": ["<|im_start|>", TURN]},
    ),
    "xml": Style(_xml_fields(), lambda chance: _xml(chance, bare_arguments)),
    "xml repeats": Style(
        _xml_fields(merge_duplicates=True), lambda chance: _xml(chance, bare_arguments, True)
    ),
    "xml overwrites": Style(
        _xml_fields(value_parser={"name": "json", "args": {"allow_non_json": True}}),
        lambda chance: _xml(chance, bare_arguments, True),
    ),
    "declared types": Style(
        {
            "tool_calls": CALL
            | {
                "content": "xml-inline",
                "content_args": {
                    "tag_pattern": r"<(?P<key>[\w]{,9})(?::(?P<type>\w+))?>(?P<value>.*?)</(?P=key)>",
                    "value_parser": {"args": {"strip": False}},
                    "value_parser_by": {
                        "group": "type",
                        "parsers": {kind: {"name": kind} for kind in ["int", "float", "bool", "json"]},
                    },
                },
                "transform": {"function": {"name": "f", "arguments": "{content}"}},
            }
        },
        _declared_types,
    ),
    "channels": Style(
        {
            "reasoning_content": {"open": "<|head|>analysis<|body|>", "close": "<|stop|>", "optional": True},
            "content": {"open": "<|head|>final<|body|>", "close": "<|stop|>", "transform": "{content}"},
            "tool_calls": {
                "open_pattern": r"<\|head\|>to=(?P<name>\w+).*?<\|body\|>",
                "close_pattern": r"<\|calls\|>(?:as (?P<name>\w+);)?",
                "content": "json",
                "repeats": True,
                "transform": NAMED,
            },
        },
        _channels,
        {"start_anchor_pattern": r"<\|im_start\|>(?:assistant|model)\u000a"},
    ),
    "bare keys": Style(
        {
            "tool_calls": {
                "open_pattern": r"<call>(?P<name>\w+)",
                "close": "</call>",
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>'], ["«", "»"]]},
                "repeats": True,
                "transform": NAMED,
            }
        },
        _bare_keys,
    ),
    "python calls": Style(
        {
            "content": {},
            "tool_calls": {
                "open": "<|calls|>",
                "content": "python-call-list",
                "transform_each": True,
                "transform": EACH,
            },
        },
        _python_calls,
    ),
    "lines": Style(_lines_fields(), lambda chance: _lines(chance, "\n", ":")),
    "other lines": Style(
        _lines_fields(line_sep=";;", kv_sep="=>", strip=False, value_parser={"name": "text"}),
        lambda chance: _lines(chance, ";;", "=>"),
    ),
    "unclosed": Style(
        {
            "content": {},
            "tool_calls": {
                "open": "<|calls|>",
                "close_pattern": r"(?=<\|calls\|>)|\Z",
                "content": "json",
                "repeats": True,
                "transform_each": True,
                "transform": {"function": {"name": "{tool.id}", "arguments": "{with}"}},
            },
        },
        _unclosed,
    ),
    "only a call": Style(
        {
            "thinking": THINK,
            "tool_calls": {
                "content": "json",
                "transform": [
                    {"function": {"name": "f", "arguments": {"a": ["{content}", 1.5, None, True, "{}"]}}}
                ],
            },
        },
        lambda chance: maybe(chance, f"<think>{padded(chance)}</think>") + dumps(chance, arguments(chance)),
    ),
    "reasoning first": Style(
        {
            "thinking": {"open_pattern": r"^(?:<think>)?", "close": "</think>"},
            "content": {"open": "<answer>", "close_pattern": r"(?i)\s*</answer>"},
        },
        _reasoning_first,
    ),
    "implicit reasoning": Style(
        {
            "thinking": {"close": "</think>"},
            "content": {"open": "<answer>", "content": "json", "transform": "{content.say}"},
        },
        lambda chance: f"{padded(chance)}</think><answer>{dumps(chance, {'say': padded(chance)})}",
    ),
}
