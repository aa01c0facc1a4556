"""Cases of a parametrised test that run only with --full."""

from collections.abc import Callable, Iterable
from typing import Any

import pytest


def full(*values: Any) -> Any:
    return pytest.param(*values, marks=pytest.mark.full)


def full_unless(is_quick: Callable[[str], bool], names: Iterable[str]) -> list[Any]:
    return [name if is_quick(name) else full(name) for name in names]
