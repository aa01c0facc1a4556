"""Records runs of examples/grpo.py, and draws them for docs/training.md. From the repository's root:

PYTHONPATH=tests python -m bench.grpo [--record build/bin/lockstep]
"""

import argparse
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from bench.peer.chart import INK, TARGET, line, text
from support import ROOT
from support.files import read_json, write_json

RECORD, PICTURE = ROOT / "docs/grpo.json", ROOT / "docs/grpo.svg"
BOUND = 2e-4

# By title: the example's flags, and a colour.
RUNS = {
    "Full weights": ([], "#0969da"),
    "LoRA": (["--lora"], "#1a7f37"),
    "Full weights, which the server rounds to bf16": (["--dtype", "bf16"], "#bc4c00"),
}

WIDTH, HEIGHT = 760, 320
PANEL_TOP, PANEL_WIDTH, PANEL_HEIGHT = 66, 310, 205
GRID = "#e6e9ed"

Run = dict[str, list[float]]


def parse(output: str) -> Run:
    steps = re.findall(r"^step \d+ reward (\S+) gap (\S+)$", output, re.MULTILINE)
    return {"rewards": [float(reward) for reward, _ in steps], "gaps": [float(gap) for _, gap in steps]}


def record(program: Path, flags: list[str]) -> Run:
    command = [sys.executable, str(ROOT / "examples/grpo.py"), "--program", str(program), *flags]
    env = os.environ | {"PYTHONPATH": str(ROOT / "clients/python")}
    return parse(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout)


def level(share: float) -> float:
    return PANEL_TOP + PANEL_HEIGHT * (1 - share)


def log_share(gap: float) -> float:
    return (math.log10(gap) + 5) / 6


def panel(
    left: float, title: str, curves: list[list[float]], share: Callable[[float], float], ticks: list[str]
) -> list[str]:
    steps = len(curves[0])
    xs = [left + PANEL_WIDTH * step / (steps - 1) for step in range(steps)]
    shapes = [
        f'<g font-weight="bold">{text(left, PANEL_TOP - 12, title)}</g>',
        line(left, level(0), f"h{PANEL_WIDTH}", INK),
        *(text(x, level(0) + 18, str(step + 1), "middle") for step, x in enumerate(xs)),
        text(left + PANEL_WIDTH / 2, level(0) + 38, "step", "middle"),
    ]
    for tick in ticks:
        y = level(share(float(tick)))
        shapes = [line(left, y, f"h{PANEL_WIDTH}", GRID), text(left - 8, y + 4, tick, "end"), *shapes]
    for values, (_, colour) in zip(curves, RUNS.values(), strict=True):
        points = " ".join(f"{x:.1f},{level(share(value)):.1f}" for x, value in zip(xs, values, strict=True))
        shapes.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
    return shapes


def draw(runs: dict[str, Run]) -> str:
    rewards, gaps = ([runs[title][key] for title in RUNS] for key in ("rewards", "gaps"))
    shapes = []
    for x, (title, (_, colour)) in zip((50, 180, 270), RUNS.items(), strict=True):
        shapes += [f'<path d="M{x} 18h22" stroke="{colour}" stroke-width="3"/>', text(x + 28, 22, title)]
    shapes += panel(50, "Mean reward", rewards, float, ["0", "0.2", "0.4", "0.6", "0.8", "1"])
    decades = ["1e-5", "1e-4", "1e-3", "0.01", "0.1", "1", "10"]
    shapes += panel(430, "Largest |log ratio|, sampler to trainer", gaps, log_share, decades)
    y = level(log_share(BOUND))
    shapes += [
        f'<g stroke-dasharray="4 4">{line(430, y, f"h{PANEL_WIDTH}", TARGET)}</g>',
        text(430 + PANEL_WIDTH, y - 6, "2e-4", "end"),
    ]
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}"'
        f' viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13">',
        "<title>GRPO on SmolLM2-135M, with rollouts from Lockstep</title>",
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    return "\n".join([*frame, *shapes, "</svg>", ""])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, metavar="LOCKSTEP", help="train anew, with this program")
    if program := parser.parse_args().record:
        write_json(RECORD, {title: record(program, flags) for title, (flags, _) in RUNS.items()})
    PICTURE.write_text(draw(read_json(RECORD)))
