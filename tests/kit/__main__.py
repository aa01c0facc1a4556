"""Runs each stage in a process of its own, so that one which fails, crashes or hangs hides no later one."""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from kit.host import KIT, Host
from kit.results import VERDICTS, Result, Results, describe
from kit.stages import STAGES

SERVER_LOG_BYTES = 20_000


def parse_options() -> argparse.Namespace:
    stages = "".join(
        f"\n  {name:10}{each.limit_seconds:4} s  {each.purpose}" for name, each in STAGES.items()
    )
    parser = argparse.ArgumentParser(
        prog="run",
        description="Checks and times Lockstep on this host. Exits with 1 if a check failed.",
        epilog=f"stages, with their time limits:{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="default: all")
    add("--out", type=Path, required=True, metavar="RESULTS", help="the folder for results.jsonl and log.txt")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses all that needs no card")
    add("--size", choices=["full", "tiny"], help="of the models and loads; default: full on a card")
    add("--model", type=Path, metavar="FOLDER", help="serve this model in place of the seeded ones")
    add("--stage-seconds", type=int, metavar="N", help="another time limit for each stage")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(STAGES)}")
    if options.model and not (options.model / "config.json").is_file():
        parser.error(f"--model: {options.model} has no config.json")
    if options.stage_seconds is not None and options.stage_seconds < 1:
        parser.error("--stage-seconds: must be at least 1")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "results.jsonl").touch()
    except OSError as error:
        parser.error(f"--out: {error}")
    options.size = options.size or ("full" if options.device == "cuda" else "tiny")
    return options


def add_cuda_folders() -> None:
    """cuBLASLt and NCCL are too large to carry. The CUDA toolkit or PyTorch's packages may have them."""
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"))
    packaged = [folder for path in sys.path for folder in sorted(Path(path).glob("nvidia/*/lib"))]
    for name, folders in ("LD_LIBRARY_PATH", [toolkit / "lib64", *packaged]), ("PATH", [toolkit / "bin"]):
        os.environ[name] = ":".join(filter(None, [os.environ.get(name), *map(str, folders)]))


def record_setting(options: argparse.Namespace) -> None:
    setting = {"device": options.device, "size": options.size, "model": str(options.model or "seeded")}
    setting |= {"commit": (KIT / "COMMIT").read_text().strip(), "python": platform.python_version()}
    if options.device == "cuda" and shutil.which("nvidia-smi"):
        query = "nvidia-smi --query-gpu=name,driver_version,memory.total,power.limit --format=csv,noheader"
        setting["cards"] = "; ".join(subprocess.getoutput(f"timeout 10 {query}").splitlines())
    Results(options.out, "host").add("setting", **setting)


def enter_stage(host: Host) -> None:
    with host.results.guard("the stage"):
        importlib.import_module(f"kit.stages.{host.results.stage}").run(host)


def kill_with_descendants(pid: int) -> None:
    """Waits for them, since the next stage needs the card's memory."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(family[1:], timeout=3)


def run_stage(host: Host, limit_seconds: int) -> None:
    host.results.log(f"==== {host.results.stage}")
    host.server_logs.mkdir(parents=True)
    process = multiprocessing.get_context("fork").Process(target=enter_stage, args=[host])
    process.start()
    try:
        process.join(limit_seconds)
    finally:
        status = process.exitcode
        if status is None and process.pid:
            kill_with_descendants(process.pid)
    if status != 0:
        ending = (
            f"ran past its limit of {limit_seconds} s" if status is None else f"ended with status {status}"
        )
        host.results.add("the stage", "failed", note=ending)
    for path in sorted(host.server_logs.glob("*/stderr"), key=lambda each: each.stat().st_mtime):
        said = path.read_bytes()[-SERVER_LOG_BYTES:].decode(errors="replace")
        host.results.log(f"---- a server's log\n{said}")


def summarise(results: list[Result], seconds: dict[str, float]) -> None:
    print(f"\n{'':10}{''.join(f'{word:>10}' for word in (*VERDICTS, 'seconds'))}")
    for stage, taken in seconds.items():
        counts = Counter(each["verdict"] for each in results if each["stage"] == stage)
        print(f"{stage:10}{''.join(f'{counts[verdict]:10}' for verdict in VERDICTS)}{taken:10.0f}")
    for result in results:
        if result["verdict"] == "failed" or "target" in result:
            print(describe(result))


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Which removes the models.
    add_cuda_folders()
    os.environ.setdefault("NCCL_CUMEM_HOST_ENABLE", "0")  # As in the image.
    everything = Results(options.out, "")
    earlier = len(everything.read())
    record_setting(options)
    seconds = {}
    with tempfile.TemporaryDirectory(prefix="lockstep-kit-") as scratch:
        for name in dict.fromkeys(options.stages or STAGES):
            started = time.monotonic()
            host = Host(
                options.device, options.size, options.model, Path(scratch), Results(options.out, name)
            )
            run_stage(host, options.stage_seconds or STAGES[name].limit_seconds)
            seconds[name] = time.monotonic() - started
    results = everything.read()[earlier:]
    summarise(results, seconds)
    return any(each["verdict"] == "failed" for each in results)


if __name__ == "__main__":
    sys.exit(main())
