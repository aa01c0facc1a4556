"""JSON Schemas as Pydantic writes them and as a seed does, and the validator that judges documents."""

import datetime
import enum
import ipaddress
import json
import random
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
from pydantic import UUID4, AnyUrl, BaseModel, ConfigDict, Field, HttpUrl, StringConstraints

from support.files import write_json
from support.tiny_tokenizer import PIECES, tokenizer_json, write_tokenizer

# Tokens that straddle the parts of a document, as those of real vocabularies do.
STRADDLING = ['{"', '":', '":"', '",', '","', '"}', '"]', '"},{"', "},", "],", "[]", "{}", '""', "\\n", '\\"']
STRADDLING += ["true", "null", "12", "00", "0.", ".5", "1,", 'a"', 'a",', "a\\", "-1", "a.", "a-", "</", "e+"]


def write_json_tokenizer(folder: Path, special: tuple[str, ...] = ()) -> dict[str, int]:
    """The tiny tokenizer with those tokens and `special` ones. Gives the ids of the latter."""
    write_tokenizer(folder)
    tokenizer = tokenizer_json()
    plain = tokenizer["added_tokens"][0]
    ids = {text: len(PIECES) + index for index, text in enumerate([*STRADDLING, *special])}
    tokenizer["added_tokens"] += [
        {**plain, "id": id_, "content": text, "special": text in special} for text, id_ in ids.items()
    ]
    write_json(folder / "tokenizer.json", tokenizer)
    return {text: ids[text] for text in special}


def validator_of(schema: Any) -> Any:
    """It follows the draft that the schema names, and checks formats."""
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    return kind(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


def read_document(text: str) -> Any:
    document = json.loads(text)
    json.dumps(document, ensure_ascii=False, allow_nan=False).encode()  # No infinity, no lone surrogate.
    return document


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(ge=1, le=9)] = 9


class Dog(BaseModel):
    kind: Literal["dog", "wolf"] = "dog"
    name: str = ""


class Pets(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    best: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None


class Tree(BaseModel):
    """It has a description."""

    colour: Colour = Field(description="An annotation beside $ref.")
    children: list["Tree"] = Field(default=[], max_length=2)


class Collections(BaseModel):
    pair: tuple[int, str]
    many: tuple[bool, ...]
    scores: dict[str, float]
    by_colour: dict[Colour, int]
    by_code: dict[Annotated[str, StringConstraints(pattern=r"^[A-Z]{2}$")], bool]
    anything: Any
    free: dict[str, Any]


class Numbers(BaseModel):
    share: Annotated[float, Field(gt=0, lt=1)]
    step: Annotated[int, Field(multiple_of=5, ge=-20)]
    half: Annotated[float, Field(multiple_of=0.5, le=100)]
    large: Annotated[int, Field(ge=2**62, lt=2**63)]


class Money(BaseModel):
    amount: Decimal
    price: Annotated[Decimal, Field(gt=0, max_digits=5, decimal_places=2)]


class Strings(BaseModel):
    short: Annotated[str, StringConstraints(min_length=2, max_length=12)]
    handle: Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]*$", max_length=8)]
    link: Annotated[str, StringConstraints(pattern=r"^https://")]
    word: Literal["a", 'say "b"', 3, None]
    maybe: str | None = None


class Formats(BaseModel):
    at: datetime.datetime
    day: datetime.date
    clock: datetime.time
    span: datetime.timedelta
    id: uuid.UUID
    id4: UUID4
    old: ipaddress.IPv4Address
    new: ipaddress.IPv6Address


class Links(BaseModel):
    page: HttpUrl
    anywhere: AnyUrl


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    a: int
    ab: bool = False


# An instance of each, which the grammar must admit.
PYDANTIC: list[BaseModel] = [
    Pets(pets=[Cat(lives=3), Dog(name='R\u00e9x "the"\n\U0001f436')], best=Dog(kind="wolf")),
    Tree(colour=Colour.RED, children=[Tree(colour=Colour.GREEN, children=[Tree(colour=Colour.RED)])]),
    Collections(
        pair=(-3, "x"),
        many=(True, False, True),
        scores={"a b": 1e-7, "": -2.5},
        by_colour={Colour.GREEN: 1},
        by_code={"DE": True},
        anything=[{"a": None}, 1.5],
        free={"k": {"deep": [1]}},
    ),
    Numbers(share=0.001, step=1005, half=-7.5, large=2**63 - 1),
    Money(amount=Decimal("-1.50"), price=Decimal("123.45")),
    Strings(short='a\n"b"', handle="ada_1815", link="https://example.org/?q=1", word='say "b"'),
    Formats(
        at=datetime.datetime(2024, 2, 29, 23, 59, 59, 5000, tzinfo=datetime.UTC),
        day=datetime.date(2000, 2, 29),
        clock=datetime.time(7, 0, tzinfo=datetime.timezone(datetime.timedelta(hours=-5))),
        span=datetime.timedelta(days=3, hours=4, minutes=5),
        id=uuid.UUID(int=7),
        id4=uuid.UUID("f47ac10b-58cc-4372-a567-0e02b2c3d479"),
        old=ipaddress.IPv4Address("192.0.2.255"),
        new=ipaddress.IPv6Address("2001:db8::8a2e:370:7334"),
    ),
    Links(page=HttpUrl("https://a.example:8080/b%20c?d=e#f"), anywhere=AnyUrl("mailto:ada@example.org")),
    Open.model_validate({"a": 1, "ab": True, "abc": [], "b": "x"}),
]

NAMES = ["a", "b", "ab", "é", 'q"', "type", "a/b"]
VALUES = [None, True, False, 0, 1, 1.0, -3, 2.5, 12, "", "a", "ab", "1", "é\n", [], [1], {}, {"a": 1}]
PATTERNS = [
    "^a",
    "b$",
    "^[a-c]*$",
    r"^\d{2,3}$",
    r"^\w+\s\S$",
    "^(a|bc)+$",
    '^["\\\\]+$',
    "^.{2,7}$",
    "^[^a]*$",
]
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "uuid", "uri", "unheard-of"]
BOUNDS = [-1000, -7, -2.5, -1, 0, 0.1, 1, 2, 9.99, 10, 123, 2**53 + 1]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


class Generator:
    """Mixes keywords without regard for sense, so some schemas have no value and some cannot be enforced."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def document(self) -> dict[str, Any]:
        return {**self.schema(3), "$defs": {"a/b": self.schema(1), "c": self.schema(2)}}

    def tagged(self) -> dict[str, Any]:
        """An object that a few values may tell from another."""
        names = self.some(NAMES[:2], 2)
        properties = {name: {"enum": self.some(VALUES[3:8], 2)} for name in names}
        others = self.random.choice([{}, {"additionalProperties": False}, {"additionalProperties": True}])
        return {
            "type": "object",
            "properties": properties,
            "required": names[self.random.randint(0, 1) :],
            **others,
        }

    def some(self, items: list[Any], most: int = 3) -> list[Any]:
        return self.random.sample(items, self.random.randint(1, most))

    def schemas(self, depth: int) -> list[Any]:
        return [self.part(depth) for _ in range(self.random.randint(1, 3))]

    def part(self, depth: int) -> Any:
        return self.random.random() < 0.7 if self.random.random() < 0.08 else self.schema(depth - 1)

    def schema(self, depth: int) -> dict[str, Any]:
        draw = self.random
        kind = draw.choice(TYPES if depth <= 0 else [*TYPES[2:], "object", "object", "array"])
        schema: dict[str, Any] = {}
        if draw.random() < 0.85:
            schema["type"] = kind if draw.random() < 0.8 else sorted({kind, draw.choice(TYPES)})
        for keyword, (chance, make) in self.keywords(kind, depth).items():
            if draw.random() < chance:
                schema[keyword] = make()
        return schema

    def keywords(self, kind: str, depth: int) -> dict[str, Any]:
        draw = self.random
        table: dict[str, Any] = {
            "enum": (0.08, lambda: self.some(VALUES, 12)),
            "const": (0.01, lambda: draw.choice(VALUES)),
            "$ref": (0.05, lambda: draw.choice(["#", "#/$defs/a~1b", "#/%24defs/c"])),
        }
        if kind in ("integer", "number"):
            for bound in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
                table[bound] = (0.25, lambda: draw.choice(BOUNDS))
            table["multipleOf"] = (0.25, lambda: draw.choice([2, 3, 3.0, 7, 10, 1500, 0.5, 0.25, 2.5]))
        if kind == "string":
            table["minLength"] = (0.3, lambda: draw.choice([0, 1, 2, 6]))
            table["maxLength"] = (0.3, lambda: draw.choice([0, 1, 3, 7, 20]))
            table["pattern"] = (0.3, lambda: draw.choice(PATTERNS))
            table["format"] = (0.1, lambda: draw.choice(FORMATS))
        if depth <= 0:
            return table
        for combiner in ("anyOf", "oneOf", "allOf"):
            table[combiner] = (0.08, lambda: self.schemas(depth))
        if kind == "array":
            table["items"] = (0.7, lambda: self.part(depth))
            table["prefixItems"] = (0.3, lambda: self.schemas(depth))
            table["minItems"] = (0.3, lambda: draw.randint(0, 3))
            table["maxItems"] = (0.3, lambda: draw.randint(0, 4))
        if kind == "object":
            table["properties"] = (0.8, lambda: {name: self.part(depth) for name in self.some(NAMES, 4)})
            table["required"] = (0.5, lambda: self.some(NAMES))
            table["additionalProperties"] = (0.3, lambda: draw.random() < 0.3 or self.part(depth))
            table["patternProperties"] = (
                0.15,
                lambda: {key: self.part(depth) for key in self.some(PATTERNS, 2)},
            )
            table["propertyNames"] = (0.1, lambda: draw.choice([{"maxLength": 2}, {"enum": NAMES[:4]}]))
            table["minProperties"] = (0.15, lambda: draw.randint(0, 3))
            table["maxProperties"] = (0.15, lambda: draw.randint(0, 3))
        return table
