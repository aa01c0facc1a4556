"""Formats of xgrammar's structural tags, as grammars_compile takes them."""

from typing import Any

Format = dict[str, Any]

# Each of these passes one limit on compiling, over any vocabulary.
SLOW_EBNF = f'root ::= "{"a" * 4000}"{{128}}'
DEEP_LARK = "start: A0\n" + "".join(f"A{index}: A{index + 1}\n" for index in range(50_000)) + 'A50000: "a"'
HUGE_LARK = "start: a\na[lazy]: A0\n" + "".join(
    f"A{index}: A{index + 1} A{index + 1}\n" for index in range(40)
)
HUGE_LARK += f'A40: "{"a" * 1000}"'

# This compiles, and then each "a" costs more than the last.
AMBIGUOUS_EBNF = 'root ::= part "b" | "c"\npart ::= part part | "a"'


def regex(pattern: str) -> Format:
    return {"type": "regex", "pattern": pattern}


def ebnf(text: str) -> Format:
    return {"type": "grammar", "grammar": text}


def lark(text: str) -> Format:
    return {"type": "grammar", "syntax": "lark", "grammar": text}


def const(text: str) -> Format:
    return {"type": "const_string", "value": text}


def token(id_: int) -> Format:
    return {"type": "token", "token": id_}


def sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def either(*elements: Format) -> Format:
    return {"type": "or", "elements": list(elements)}
