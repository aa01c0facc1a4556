"""Judges a back end that rounds to bf16: it may be as far from fp32 as transformers in bf16 is.

Rounding can flip a choice of experts, which moves a logprob by far more than the rounding itself. So both of
transformers' passes replay the server's routing, and the flips are counted by themselves.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from golden.make_logprobs import load, logits_of
from golden.routing import Routing, count_flips, most_flips


class Replay(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Makes each router's top-k give the experts of `routing`, and notes which it would have given."""

    def __init__(self, routing: Routing) -> None:
        super().__init__()
        self.routing = routing
        self.own: list[NDArray[np.int64]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.__name__ != "topk" or args[0].shape[1:] != (self.routing.expert_count,):
            return result
        forced = torch.tensor(self.routing.experts[:, len(self.own)], device=args[0].device)
        self.own.append(result.indices.cpu().numpy())
        return torch.return_types.topk((args[0].gather(1, forced), forced))


def logprobs_of(model: Any, ids: list[int]) -> NDArray[np.float64]:
    return np.asarray(logits_of(model, ids[:-1]).log_softmax(-1)[range(len(ids) - 1), ids[1:]].cpu().numpy())


class Pass:
    """`logprobs` come from the replay, `choices` are what its routers wanted, and `free` has no replay."""

    def __init__(self, folder: Path, dtype: str, ids: list[int], routing: Routing | None) -> None:
        transformers.logging.disable_progress_bar()
        model = load(folder, dtype).to("cuda" if torch.cuda.is_available() else "cpu")
        self.logprobs = self.free = logprobs_of(model, ids)
        if routing:
            with Replay(routing) as replay:
                self.logprobs = logprobs_of(model, ids)
            self.choices = np.stack(replay.own, axis=1)
        del model
        torch.cuda.empty_cache()  # For the next server.


def root_mean_square(errors: NDArray[np.float64]) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def measure(folder: Path, ids: list[int], logprobs: list[float], routing: Routing | None) -> dict[str, Any]:
    """Takes the server's logprobs of all ids but the first."""
    fp32, bf16 = (Pass(folder, dtype, ids, routing) for dtype in ("float32", "bfloat16"))
    ours = np.array(logprobs)
    figures: dict[str, Any] = {"tokens": len(ids)}
    for name, errors in ("", ours - fp32.logprobs), ("bf16_", bf16.logprobs - fp32.logprobs):
        figures[f"{name}rms_nats"] = root_mean_square(errors)
        figures[f"{name}greatest_nats"] = float(np.abs(errors).max())
    if routing:
        figures["flips"] = count_flips(routing.experts, fp32.choices)
        figures["bf16_flips"] = count_flips(bf16.choices, fp32.choices)
        figures["unreplayed_rms_nats"] = root_mean_square(ours - fp32.free)
        figures["bf16_unreplayed_rms_nats"] = root_mean_square(bf16.free - fp32.free)
    return figures


def is_no_worse(figures: dict[str, Any]) -> bool:
    near = all(figures[name] <= figures[f"bf16_{name}"] for name in ("rms_nats", "greatest_nats"))
    return near and figures.get("flips", 0) <= most_flips(figures.get("bf16_flips", 0))
