import argparse
import platform
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench import experts, footprint, latency, options, rates, router, scaling, speculation, stalls
from bench.harness import Bench, PeerOptions
from bench.peer.compare import compare
from bench.peer.loads import LOADS
from bench.peer.weights import can_convert
from support import ROOT, published

PARTS: dict[str, Callable[[Bench], None]] = {
    "decode": rates.decode,
    "long-decode": rates.long_decode,
    "prefill": rates.prefill,
    "latency": latency.beside_prefill,
    "gap": router.gap,
    "logprobs": options.logprobs,
    "scoring": options.scoring,
    "memory": footprint.memory,
    "start": footprint.start,
    "ready": footprint.ready,
    "experts": experts.experts,
    "self": speculation.self_drafter,
    "ngram": speculation.ngram,
    "auto": speculation.auto,
    "floor": speculation.floor,
    "scaling": scaling.scaling,
    "health": scaling.health,
    "stalls": stalls.stalls,
    "peer": compare,
}


def parse_arguments() -> argparse.Namespace:
    parts = "\n".join(f"  {name:13}{part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        "scripts/bench", epilog=f"parts:\n{parts}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help="default: peer with --peer, or else all others"
    )
    parser.add_argument("--model", default=published.SMOL_360M_INSTRUCT, help="a name or a folder; not GPT-2")
    parser.add_argument("--threads", type=int, help="default: all cores")
    parser.add_argument("--rounds", type=int, default=5, help="how often each side is measured")
    parser.add_argument("--bin-dir", type=Path, default=ROOT / "build/bench/bin", help="use these programs")
    parser.add_argument("--peer", type=Path, metavar="PATH", help="ik_llama.cpp's llama-server, built here")
    parser.add_argument("--load", action="append", choices=LOADS, help="for peer; repeatable; default: all")
    parser.add_argument("--save", type=Path, metavar="STEM", help="write peer's STEM.json and STEM.svg")
    arguments = parser.parse_args()
    if not arguments.parts:
        arguments.parts = ["peer"] if arguments.peer else [name for name in PARTS if name != "peer"]
    if "peer" not in arguments.parts:
        if arguments.peer or arguments.load or arguments.save:
            parser.error("--peer, --load and --save: only for the part peer")
    elif not (arguments.peer and arguments.peer.is_file()):
        parser.error("--peer: must be the path of a program")
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"no such part: {', '.join(unknown)}")
    if arguments.rounds < 1:
        parser.error("--rounds: must be at least 1")
    return arguments


def processor_name() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def main() -> None:
    arguments = parse_arguments()
    model = Path(arguments.model) if Path(arguments.model).is_dir() else published.folder(arguments.model)
    if arguments.peer and not can_convert(model):
        raise SystemExit(
            "--model: the peer can be given only models of SmolLM2's kind, or of Granite's with experts"
        )
    peer = arguments.peer and PeerOptions(
        arguments.peer.resolve(), arguments.load or [*LOADS], arguments.save
    )
    setting = f"{arguments.model} on {processor_name()}"
    print(f"{setting}, threads: {arguments.threads or 'all'}")
    print(f"Each figure is the median of {arguments.rounds} interleaved rounds, with their range.")
    with tempfile.TemporaryDirectory() as logs:
        bench = Bench(
            setting, arguments.bin_dir.resolve(), Path(logs), model, arguments.threads, arguments.rounds, peer
        )
        for name in arguments.parts:
            print(f"\n{name}: {PARTS[name].__doc__}", flush=True)
            PARTS[name](bench)


if __name__ == "__main__":
    main()
