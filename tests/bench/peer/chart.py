"""Draws saved results as an SVG bar chart: python -m bench.peer.chart RESULTS.json"""

import sys
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from bench.peer.loads import LOADS
from bench.peer.tables import Entry, measured_modes, over_fastest_peer, usual_peers
from support.files import read_json

WIDTH, TOP, ROW_HEIGHT, BAR_HEIGHT, MODE_GAP = 720, 70, 20, 16, 14
BARS_LEFT, BARS_WIDTH = 190, 460
INK, OURS, TARGET = "#24292f", "#7fb3de", "#cf222e"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{INK}">{escape(words)}</text>'


def bar(y: float, width: float) -> str:
    return f'<rect x="{BARS_LEFT}" y="{y:.0f}" width="{width:.0f}" height="{BAR_HEIGHT}" fill="{OURS}"/>'


def line(x: float, y: float, path: str, colour: str) -> str:
    return f'<path d="M{x:.0f} {y:.0f}{path}" stroke="{colour}" stroke-width="1.5"/>'


def draw_entry(title: str, entry: Entry, y: float, scale: float) -> list[str]:
    ratios, target = over_fastest_peer(entry), entry["target"] or 0
    ratio, low, high = float(np.median(ratios)), ratios.min(), ratios.max()
    shapes = [
        text(BARS_LEFT - 10, y + 13, title, "end"),
        bar(y, scale * ratio),
        line(BARS_LEFT + scale * low, y + BAR_HEIGHT / 2, f"h{scale * (high - low):.0f}", INK),
        line(BARS_LEFT + scale, y - 2, f"v{ROW_HEIGHT}", INK),
        text(BARS_LEFT + scale * max(high, target, 1) + 6, y + 13, f"{ratio:.2f}"),
    ]
    return shapes + ([line(BARS_LEFT + scale * target, y, f"v{BAR_HEIGHT}", TARGET)] if target else [])


def draw_chart(results: dict[str, Any]) -> str:
    """Bars are scaled to the faster peer's rate, since only ratios carry over between runs."""
    every = [entry for _, entries in measured_modes(results) for entry in entries.values()]
    scale = BARS_WIDTH / max(max(1, each["target"] or 0, *over_fastest_peer(each)) for each in every)
    shapes = [
        text(10, 20, "Lockstep's tokens a second over the faster peer's: median and range of the rounds"),
        line(12, 30, f"v{BAR_HEIGHT}", INK),
        text(20, 43, "the peer"),
        line(102, 30, f"v{BAR_HEIGHT}", TARGET),
        text(110, 43, "the target"),
    ]
    y = TOP
    for mode, entries in measured_modes(results):
        peers = usual_peers(entries)
        heading = text(10, y + 4, f"{mode.spelled_flags or 'The default'}, beside {' and '.join(peers)}")
        shapes.append(f'<g font-weight="bold">{heading}</g>')
        y += MODE_GAP
        for load, entry in entries.items():
            shapes += draw_entry(LOADS[load].title, entry, y, scale)
            y += ROW_HEIGHT
            if [*entry["peers"]] != peers:
                shapes.append(text(BARS_LEFT, y + 13, f"beside {' and '.join(entry['peers'])}"))
                y += ROW_HEIGHT
        y += MODE_GAP
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}"'
        f' viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="13">',
        f"<title>{escape(results['setting'])}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    return "\n".join([*frame, *shapes, "</svg>", ""])


if __name__ == "__main__":
    print(draw_chart(read_json(Path(sys.argv[1]))), end="")
