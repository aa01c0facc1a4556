"""Adds the pins that pins.json lacks, from a build of a release:

PYTHONPATH=tests build/venv/bin/python -m golden.pins.record --bin-dir build/bin --release "0.1.0 (ed707bb)"
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

from golden import pins
from support.files import read_json, write_json
from support.server import Server, serve_arguments


def observe(bin_dir: Path, model: str, kv_type: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        source = pins.source(model, Path(scratch) / "model")
        arguments = serve_arguments(source, draft="none", kv_cache_type=kv_type)
        with Server(bin_dir, Path(scratch), arguments) as server:
            return pins.observe(server, model)


def store(release: str, case: str, values: dict[str, str], *, replace: bool) -> None:
    releases = read_json(pins.PATH) if pins.PATH.exists() else {}
    if replace:
        for cases in releases.values():
            cases.pop(case, None)
    releases.setdefault(release, {}).setdefault(case, {}).update(values)
    write_json(pins.PATH, {name: cases for name, cases in releases.items() if cases})


def record(bin_dir: Path, release: str, model: str, kv_type: str, *, replace: bool) -> None:
    case, known = pins.case_name(model, kv_type), {} if replace else pins.pinned(model, kv_type)
    if known.keys() >= pins.requests(model).keys():
        return
    seen = observe(bin_dir, model, kv_type)
    if moved := [name for name, value in known.items() if seen.get(name) != value]:
        sys.exit(f"{case}: this build does not keep the pins of: {', '.join(moved)}")
    added = {name: value for name, value in seen.items() if name not in known}
    store(release, case, added, replace=replace)
    print(f"{case}: pinned {', '.join(added)}")


def main() -> None:
    models = (*pins.TINY_MODELS, *pins.PUBLISHED_MODELS)
    parser = argparse.ArgumentParser(description="Adds the pins that pins.json lacks.")
    parser.add_argument("--bin-dir", type=Path, required=True, help="the programs of the release")
    parser.add_argument("--release", required=True, help="its version and commit, for the file")
    parser.add_argument(
        "--replace",
        action="append",
        default=[],
        choices=models,
        metavar="MODEL",
        help="record this model anew, as when its publisher has changed its files",
    )
    options = parser.parse_args()
    for model, kv_type in itertools.product(models, pins.KV_TYPES):
        record(options.bin_dir.resolve(), options.release, model, kv_type, replace=model in options.replace)


if __name__ == "__main__":
    main()
