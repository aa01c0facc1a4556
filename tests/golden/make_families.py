"""Writes variants/*.json from transformers in fp32. After `scripts/setup --full`, run:

PYTHONPATH=tests build/venv/bin/python -m golden.make_families [FAMILY...]
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import families
from golden import cases, family_cases
from golden.make_logprobs import expected_values, load, logits_of, rounded

ROUTER_NOISE = 2e-5  # Far more than the rounding of fp32.
DISTINCT_NATS = 10 * cases.TOLERANCE_NATS


def chosen(router_output: Any) -> Any:
    (experts,) = (each for each in router_output if each.dtype == torch.int64)
    return experts


def ranked(router: Any, router_output: Any) -> Any:
    """The best first. Only GLM's router leaves its picks unsorted; it chooses by biased scores."""
    experts = chosen(router_output)
    if not hasattr(router, "e_score_correction_bias"):
        return experts
    merits = router_output[0].sigmoid() + router.e_score_correction_bias
    return experts.gather(1, merits.gather(1, experts).argsort(descending=True))


def routed_experts(model: Any, ids: list[int]) -> dict[str, Any]:
    """Each token's experts, by layer. No choice may be so close that rounding could change it."""
    layers = {
        module: name for name, module in model.named_modules() if type(module).__name__.endswith("Router")
    }
    routed = {}

    def record(router: Any, inputs: Any, output: Any) -> None:
        for _ in range(4):
            shaken = inputs[0] * (1 + ROUTER_NOISE * torch.randn_like(inputs[0]))
            again = chosen(router.forward(shaken))
            assert again.sort().values.equal(chosen(output).sort().values), "a near tie: take another seed"
        routed[layers[router].split(".")[2]] = ranked(router, output).tolist()

    torch.manual_seed(0)
    hooks = [router.register_forward_hook(record) for router in layers]
    logits_of(model, ids)
    for hook in hooks:
        hook.remove()
    return routed


def reference(name: str) -> dict[str, Any]:
    print(name)
    with tempfile.TemporaryDirectory() as scratch:
        model = load(families.model(name).write(Path(scratch)), exact=True)
    ids = family_cases.input_ids(name)
    routed = routed_experts(model, ids)
    if "/" in name:
        values = {"logprobs": rounded(logits_of(model, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]])}
    else:
        values = expected_values(model, ids) | ({"routed_experts": routed} if routed else {})
        del values["ids"]
    return {"digest": family_cases.digest(name), **values}


def distance(one: dict[str, Any], other: dict[str, Any]) -> float:
    shared = min(len(one["logprobs"]), len(other["logprobs"]))
    return float(np.abs(np.subtract(one["logprobs"][:shared], other["logprobs"][:shared])).max())


def family_values(family: str) -> dict[str, Any]:
    names = [family, *(f"{family}/{key}" for key in families.table(family, "VARIANTS"))]
    values = {name: reference(name) for name in names}
    for one, other in itertools.combinations(names, 2):
        assert distance(values[one], values[other]) > DISTINCT_NATS, f"{one} would pass for {other}"
    for key in families.table(family, "SPELLINGS"):
        assert distance(reference(f"{family}/{key}"), values[family]) < 1e-4, f"{key} is another model"
    return values


def main() -> None:
    transformers.logging.disable_progress_bar()
    for family in sys.argv[1:] or families.NAMES:
        values = family_values(family)
        rows = (f'"{name}": {json.dumps(row, separators=(",", ":"))}' for name, row in values.items())
        family_cases.expected_path(family).write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
