"""Measuring side by side. A shared machine's speed drifts, so only figures of the same round are divided."""

import functools
import json
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.model_cost import ModelCost
from support import seeded
from support.client import generate_request
from support.server import Server, serve_arguments

Samples = NDArray[np.float64]  # One for each round.
Figures = dict[str, Any]  # What `lockstep bench --json` prints.


@dataclass(frozen=True)
class Limits:
    kernels: str
    threads: int
    read_bytes_per_second: float
    flops_per_second: float


@dataclass(frozen=True)
class PeerOptions:
    ik_server: Path  # Its other programs are beside it.
    ik_version: str | None
    vllm: Path | None  # A Python environment.
    modes: list[str]
    loads: list[str]
    cache: Path
    save: Path | None


@dataclass(frozen=True)
class Bench:
    setting: str  # The model and the machine, in words.
    bin_dir: Path
    log_dir: Path
    model: Path
    threads: int | None
    rounds: int
    peer: PeerOptions | None
    flags: dict[str, Any] = field(default_factory=dict)  # For every server, unless a part says otherwise.

    @functools.cached_property
    def thread_count(self) -> int:
        return self.threads or self.machine_limits().threads

    def serve(self, **flags: Any) -> Server:
        """Use it in a `with` statement. Unless told otherwise it neither speculates nor caches prefixes."""
        flags = {"draft": "none", "no_prefix_cache": True, "threads": self.threads} | self.flags | flags
        return Server(self.bin_dir, self.log_dir, serve_arguments(self.model, **flags))

    def cost(self, **flags: Any) -> ModelCost:
        return ModelCost(self.model, (self.flags | flags).get("quantize"))

    def machine_limits(self) -> Limits:
        threads = ["--threads", str(self.threads)] if self.threads else []
        return Limits(**json.loads(subprocess.check_output([self.bin_dir / "lockstep-limits", *threads])))

    def put_load(self, **flags: Any) -> Figures:
        """Runs `lockstep bench`."""
        spelled = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        run = subprocess.run([self.bin_dir / "lockstep", "bench", "--json", *spelled], capture_output=True)
        if run.returncode:
            raise SystemExit(run.stderr.decode())
        return dict(json.loads(run.stdout))

    def interleave(self, *sides: Callable[[], float]) -> list[Samples]:
        """Runs each side once a round, in an order that turns round so that none always goes first."""
        samples = [np.empty(self.rounds) for _ in sides]
        for round_ in range(self.rounds):
            for place in np.roll(range(len(sides)), round_):
                samples[place][round_] = sides[place]()
        return samples


def show(label: str, samples: Samples | float, unit: str, digits: int = 1) -> None:
    spread = f"({np.min(samples):.{digits}f} to {np.max(samples):.{digits}f})" if np.ndim(samples) else ""
    print(f"  {label:36}{np.median(samples):9.{digits}f} {unit:9}{spread}".rstrip(), flush=True)


def seconds_of(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def some_ids(count: int, label: str = "prompt") -> list[int]:
    """Ids that any model has. Without speculation, what they say does not affect the time."""
    return [3 + int(word) % 256 for word in seeded.words(label, count)]


def decode_rate(server: Server, prompt: Any, tokens: int, **fields: Any) -> float:
    """Tokens a second, as the client sees them, from the first message with tokens to the last."""
    request = generate_request(prompt, tokens, **({"seed": 1, "stopping": {"ignore_eos": True}} | fields))
    arrivals = [(time.perf_counter(), len(each.tokens)) for each in server.start(request) if each.tokens]
    return sum(count for _, count in arrivals[1:]) / (arrivals[-1][0] - arrivals[0][0])
