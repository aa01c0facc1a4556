"""The API's messages, in a pool of their own so that they clash with no stubs that a user has generated."""

import pkgutil
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ._protoc import compile_schema


def _load() -> Any:
    try:
        compiled = pkgutil.get_data(__name__, "inference.binpb")
    except FileNotFoundError:
        compiled = compile_schema()
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    return descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())


SCHEMA = _load()
pb = SimpleNamespace(
    **{name: message_factory.GetMessageClass(kind) for name, kind in SCHEMA.message_types_by_name.items()}
)
METHODS = {method.name: method for each in SCHEMA.services_by_name.values() for method in each.methods}


def enum_words(name: str) -> dict[int, str]:
    """An enum's values but for 0, as this package spells them: FINISH_REASON_STOP_TOKEN is "stop_token"."""
    unspecified, *values = SCHEMA.enum_types_by_name[name].values
    prefix = unspecified.name.removesuffix("UNSPECIFIED")
    return {value.number: value.name.removeprefix(prefix).lower() for value in values}


def enum_number(name: str, word: str) -> int:
    numbers = {spelled: number for number, spelled in enum_words(name).items()}
    if word not in numbers:
        raise ValueError(f"{word!r} is not one of {', '.join(numbers)}")
    return numbers[word]
