"""Tiny seeded models of each family, in the variants that its configuration allows.

NAME.py in this folder is the test of the model_type NAME. It is found without being listed, and defines:

  MODEL      a Decoder with most of the family's features
  VARIANTS   models, by name, that each give other numbers
  SPELLINGS  optional: other folders for MODEL's numbers, which must give its bits
  REFUSED    optional: models that must not start, by the words that the error must hold

`python -m golden.make_families NAME` writes what transformers gives for them.
"""

import importlib
import pkgutil

from support.tiny_decoder import Decoder

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def model(name: str) -> Decoder:
    """Takes "mixtral" for a family's MODEL, and "mixtral/window" for one of its variants or spellings."""
    family, _, variant = name.partition("/")
    if variant:
        return (table(family, "VARIANTS") | table(family, "SPELLINGS"))[variant]
    found: Decoder = importlib.import_module(f"families.{family}").MODEL
    return found


def table(family: str, title: str) -> dict[str, Decoder]:
    return getattr(importlib.import_module(f"families.{family}"), title, {})


def names_in(title: str) -> list[str]:
    return [f"{family}/{key}" for family in NAMES for key in table(family, title)]
