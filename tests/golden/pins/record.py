"""Adds the pins that pins.json lacks, from a build of a release:

PYTHONPATH=tests build/venv/bin/python -m golden.pins.record --bin-dir build/bin --release "0.1.0 (ed707bb)"
"""

import argparse
import sys
import tempfile
from pathlib import Path

from golden import pins
from support.files import read_json, write_json
from support.server import Server, serve_arguments


def observe(bin_dir: Path, case: pins.Case) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        source = pins.source(case.model, Path(scratch) / "model")
        arguments = serve_arguments(source, **case.flags)
        with Server(bin_dir, Path(scratch), arguments) as server:
            return pins.observe(server, case.model)


def store(release: str, case: str, values: dict[str, str], *, replace: bool) -> None:
    releases = read_json(pins.PATH) if pins.PATH.exists() else {}
    if replace:
        for cases in releases.values():
            cases.pop(case, None)
    releases.setdefault(release, {}).setdefault(case, {}).update(values)
    write_json(pins.PATH, {name: cases for name, cases in releases.items() if cases})


def record(bin_dir: Path, release: str, case: pins.Case, *, replace: bool) -> None:
    known = {} if replace else pins.pinned(case)
    if known.keys() >= pins.requests(case.model).keys():
        return
    seen = observe(bin_dir, case)
    if moved := [name for name, value in known.items() if seen.get(name) != value]:
        sys.exit(f"{case}: this build does not keep the pins of: {', '.join(moved)}")
    added = {name: value for name, value in seen.items() if name not in known}
    store(release, str(case), added, replace=replace)
    print(f"{case}: pinned {', '.join(added)}")


def main() -> None:
    cases = [*pins.TINY_CASES, *pins.PUBLISHED_CASES, *pins.MODE_CASES, *pins.ADAPTER_CASES]
    parser = argparse.ArgumentParser(description="Adds the pins that pins.json lacks.")
    parser.add_argument("--bin-dir", type=Path, required=True, help="the programs of the release")
    parser.add_argument("--release", required=True, help="its version and commit, for the file")
    parser.add_argument(
        "--replace",
        action="append",
        default=[],
        choices=sorted({case.model for case in cases}),
        metavar="MODEL",
        help="record this model anew, as when its publisher has changed its files",
    )
    options = parser.parse_args()
    for case in cases:
        record(options.bin_dir.resolve(), options.release, case, replace=case.model in options.replace)


if __name__ == "__main__":
    main()
