"""A card gives the fingerprints and bits that were recorded for its compute capability.

A case without pins is only measured. Its `pins` in results.jsonl are what cards.json takes.
"""

import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bench.harness import some_ids
from golden import pins
from kit.host import Host
from kit.models import FAMILIES, SMALL_MODELS, context_of, folder_of
from kit.results import Skipped, require
from kit.servers import seeded_request, serve
from kit.stages.quantized import FOLDERS
from support import adapters, quantized
from support.files import read_json

PATH = pins.PATH.with_name("cards.json")  # Neither a model nor a request may change once it has a pin.
ADAPTER = "adapter"
FAR_TOKENS = {"full": 4700, "tiny": 40}  # Past the first of attention's long splits.


def setting(host: Host) -> str:
    """What pins are filed under, such as "9.0 full"."""
    if host.device != "cuda" or not shutil.which("nvidia-smi"):
        return f"{host.device} {host.size}"
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return f"{subprocess.check_output(query, text=True, timeout=10).split()[0]} {host.size}"


def cases(host: Host) -> Iterator[tuple[str, Path, dict[str, str]]]:
    dense = replace(SMALL_MODELS[host.size], layers=2)
    for model in (dense, *FAMILIES[host.size].values()):
        yield model.family, folder_of(host, model), {}
    for quantize in ("int8", "int4"):
        yield f"{dense.family} {quantize}", folder_of(host, dense), {"quantize": quantize}
    for name in FOLDERS[host.size]:
        yield name, quantized.MODELS[name].write(host.scratch / "pins" / name), {}
    adapter = adapters.write_adapter(host.scratch / "pins/adapter", dense, rank=19)
    yield ADAPTER, folder_of(host, dense), {"lora_modules": f"{ADAPTER}={adapter}"}


def observe(host: Host, name: str, folder: Path, flags: dict[str, str]) -> dict[str, str]:
    far, served = FAR_TOKENS[host.size], ADAPTER if name == ADAPTER else ""
    with serve(host, folder, max(far + 8, 1024), **flags) as server:
        seen = pins.observe(server, name)
        if context_of(folder) >= far + 8:
            seen["far"] = pins.digest(server.run(seeded_request(some_ids(far), 8, model=served)))
    return seen


def run(host: Host) -> None:
    if host.model:
        raise Skipped("takes only the seeded models")
    pinned = read_json(PATH).get(setting(host), {})
    for name, folder, flags in cases(host):
        with host.results.guard(name):
            seen = observe(host, name, folder, flags)
            moved = [request for request, value in pinned.get(name, {}).items() if seen.get(request) != value]
            require(not moved, f"these have moved: {', '.join(moved)}")
            host.results.add(name, "passed" if name in pinned else "measured", pins=seen)
