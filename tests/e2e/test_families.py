"""Every model of tests/families agrees with transformers in fp32. `-k mixtral` tests one family."""

import pytest

import families
from golden import family_cases


@pytest.fixture
def start_model(start_server, tiny):
    def start(model, **flags):
        return start_server(tiny(model), **({"draft": "none"} | dict(model.flags) | flags))

    return start


@pytest.mark.parametrize("name", [*families.NAMES, *families.names_in("VARIANTS")])
def test_agrees_with_transformers(start_model, name):
    family_cases.check(start_model(families.model(name)), name)
