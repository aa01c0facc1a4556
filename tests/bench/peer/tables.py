"""Spells saved results as Markdown tables: python -m bench.peer.tables RESULTS.json"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import Samples
from bench.peer.loads import LOADS
from bench.peer.modes import MODES, MOST_BYTES, MOST_DIVERGENCE, Mode
from support.files import read_json

Entry = dict[str, Any]  # One mode and its peers under one load.


def over_fastest_peer(entry: Entry) -> Samples:
    """For each round. The fastest is the one with the highest median."""
    fastest = max((peer["tokens_per_second"] for peer in entry["peers"].values()), key=np.median)
    return np.asarray(np.divide(entry["lockstep"]["tokens_per_second"], fastest))


def measured_modes(results: dict[str, Any]) -> Iterator[tuple[Mode, dict[str, Entry]]]:
    for name, mode in MODES.items():
        if entries := results["speed"].get(name):
            yield mode, {load: entries[load] for load in LOADS if load in entries}


def measured_loads(results: dict[str, Any]) -> list[str]:
    return [load for load in LOADS if any(load in entries for entries in results["speed"].values())]


def table(heads: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])


def usual_peers(entries: dict[str, Entry]) -> list[str]:
    """Those of the first load. A chat's may differ."""
    return [*next(iter(entries.values()))["peers"]]


def spell_ratio(entry: Entry, usual: list[str]) -> str:
    ratios, target = over_fastest_peer(entry), entry["target"]
    figure = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
    if [*entry["peers"]] != usual:
        figure += f" beside {' and '.join(entry['peers'])}"
    if not target:
        return figure
    return f"{figure}; {target}" + (", missed" if np.median(ratios) < target else "")


def ratio_table(results: dict[str, Any]) -> str:
    loads, rows = measured_loads(results), []
    for mode, entries in measured_modes(results):
        flags = f"`{mode.spelled_flags}`" if mode.flags else "The default"
        peers = usual_peers(entries)
        ratios = [spell_ratio(entries[load], peers) if load in entries else "" for load in loads]
        rows.append([flags, ", ".join(peers), *ratios])
    return table(["times the faster peer; target", "beside", *(LOADS[load].title for load in loads)], rows)


def rate_table(results: dict[str, Any]) -> str:
    """A peer that was set beside two modes shows its rounds beside the later one."""
    servers: dict[str, dict[str, Any]] = defaultdict(dict)
    for mode, entries in measured_modes(results):
        for load, entry in entries.items():
            for name, figures in ({mode.server: entry["lockstep"]} | entry["peers"]).items():
                servers[name][load] = figures
    loads, rows = measured_loads(results), []
    for name, by_load in servers.items():
        rates = {load: f"{np.median(each['tokens_per_second']):,.0f}" for load, each in by_load.items()}
        # Speculation takes memory of its own.
        peaks = [each["peak_bytes"] for load, each in by_load.items() if not LOADS[load].chats]
        row = [name, *(rates.get(load, "") for load in loads), f"{max(peaks) / 1e6:,.0f}" if peaks else ""]
        quality = results["quality"].get(name)
        rows.append(row + (spell_quality(quality) if quality else ["", ""]))
    titles = [LOADS[load].title for load in loads]
    return table(["tokens/s", *titles, "peak memory, MB", "weights, MB", "mean KL, nats"], rows)


def spell_quality(figures: dict[str, Any]) -> list[str]:
    mean, error = figures["mean_kl"], figures["error"]
    digits = max(0, 1 - math.floor(math.log10(error))) if error else 0  # Two of the error's.
    return [f"{figures['weight_bytes'] / 1e6:,.0f}", f"{mean:.{digits}f} ± {error:.{digits}f}"]


def quality_table(results: dict[str, Any]) -> str:
    rows = []
    for mode in MODES.values():
        if ours := results["quality"].get(mode.server):
            theirs = results["quality"][ours["beside"]]
            sizes = ours["weight_bytes"] / theirs["weight_bytes"]
            met = ours["ratio"] <= MOST_DIVERGENCE and sizes <= MOST_BYTES
            target = f"At most {MOST_BYTES} and {MOST_DIVERGENCE}" + ("" if met else ", missed")
            ratios = [f"{sizes:.3f}", f"{ours['ratio']:.3f} ± {ours['ratio_error']:.3f}"]
            rows.append([mode.server, *spell_quality(ours), ours["beside"], *spell_quality(theirs), *ratios])
            rows[-1].append(target if "quantize" in mode.flags else "")
    heads = ["weights, MB", "mean KL, nats"]
    return table(["server", *heads, "beside", *heads, "bytes, times", "KL, times", "target"], rows)


def spell_tables(results: dict[str, Any]) -> str:
    versions = "".join(f"; {name} {version}" for name, version in results["versions"].items())
    parts = [f"{results['setting']}, {results['threads']} threads{versions}"]
    parts += [ratio_table(results), rate_table(results)] if results["speed"] else []
    parts += [quality_table(results)] if results["quality"] else []
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(spell_tables(read_json(Path(sys.argv[1]))))
