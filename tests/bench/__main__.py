import argparse
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench import (
    adapters,
    callers,
    constraints,
    experts,
    footprint,
    hosts,
    hybrid,
    hybrid_model,
    latency,
    options,
    rates,
    router,
    scaling,
    speculation,
    stalls,
    uploads,
)
from bench.harness import Bench, PeerOptions
from bench.peer.compare import compare
from bench.peer.loads import LOADS, USUAL_LOADS
from bench.peer.modes import MODES
from bench.peer.quality import quality
from bench.peer.weights import can_convert
from support import ROOT, published

PARTS: dict[str, Callable[[Bench], None]] = {
    "decode": rates.decode,
    "long-decode": rates.long_decode,
    "prefill": rates.prefill,
    "latency": latency.beside_prefill,
    "gap": router.gap,
    "callers": callers.callers,
    "callers-gap": callers.callers_gap,
    "logprobs": options.logprobs,
    "scoring": options.scoring,
    "memory": footprint.memory,
    "start": footprint.start,
    "ready": footprint.ready,
    "experts": experts.experts,
    "hybrid": hybrid.hybrid,
    "self": speculation.self_drafter,
    "ngram": speculation.ngram,
    "auto": speculation.auto,
    "floor": speculation.floor,
    "schema-rate": constraints.schema_rate,
    "schema-gap": constraints.schema_gap,
    "schema-start": constraints.schema_start,
    "adapter-rate": adapters.adapter_rate,
    "adapter-load": adapters.adapter_load,
    "upload": uploads.upload,
    "gathers": hosts.gathers,
    "scaling": scaling.scaling,
    "health": scaling.health,
    "stalls": stalls.stalls,
    "quality": quality,
    "peer": compare,
}
PEER_PARTS = ["quality", "peer"]


def add_peer_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for the parts quality and peer").add_argument
    add(
        "--peer",
        type=Path,
        metavar="PATH",
        help="ik_llama.cpp's llama-server, built here, with llama-quantize and llama-perplexity beside it",
    )
    add("--peer-version", metavar="COMMIT", help="to record, if its build does not know it")
    add("--vllm", type=Path, metavar="FOLDER", help="a Python environment with vLLM for CPUs, a second peer")
    add("--mode", action="append", choices=MODES, help="repeatable; default: all")
    add("--load", action="append", choices=LOADS, help=f"repeatable; default: {', '.join(USUAL_LOADS)}")
    add("--save", type=Path, metavar="STEM", help="merge the results into STEM.json, and draw STEM.svg")
    add("--cache", type=Path, metavar="FOLDER", help="for converted weights and logits; default: .cache/peer")


def peer_options(parser: argparse.ArgumentParser, given: argparse.Namespace) -> PeerOptions | None:
    if not set(PEER_PARTS) & set(given.parts):
        for name in ("peer", "peer_version", "vllm", "mode", "load", "save", "cache"):
            if getattr(given, name):
                parser.error(f"--{name.replace('_', '-')}: only for the parts quality and peer")
        return None
    if not (given.peer and given.peer.is_file()):
        parser.error("--peer: must be the path of a program")
    if given.vllm and not (given.vllm / "bin/vllm").is_file():
        parser.error("--vllm: must be a folder with bin/vllm")
    if given.save and not given.save.parent.is_dir():
        parser.error("--save: no such folder")
    return PeerOptions(
        ik_server=given.peer.resolve(),
        ik_version=given.peer_version,
        vllm=given.vllm and given.vllm.resolve(),
        modes=[name for name in MODES if name in (given.mode or MODES)],
        loads=given.load or USUAL_LOADS,
        cache=(given.cache or ROOT / ".cache/peer").resolve(),
        save=given.save,
    )


def server_flags(parser: argparse.ArgumentParser, words: list[str]) -> dict[str, str | bool]:
    """As `serve_arguments` takes them."""
    flags: dict[str, str | bool] = {}
    name = ""
    for word in words:
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            name = name.replace("-", "_")
            flags[name] = value or True
        elif flags.get(name) is True:
            flags[name] = word
        else:
            parser.error(f"{word}: not a flag of `lockstep serve`, nor the value of one")
    return flags


def parse_arguments() -> argparse.Namespace:
    parts = "\n".join(f"  {name:13}{part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        "scripts/bench",
        usage="%(prog)s [OPTION ...] [PART ...] [-- FLAG OF lockstep serve ...]",
        epilog=f"parts:\n{parts}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help="default: peer with --peer, or else all that need no peer"
    )
    parser.add_argument(
        "--model",
        default=published.SMOL_360M_INSTRUCT,
        help=f"a name, a folder, or {hybrid_model.NAME} for seeded weights of that shape; not GPT-2",
    )
    parser.add_argument("--threads", type=int, help="default: all cores")
    parser.add_argument("--rounds", type=int, default=5, help="how often each side is measured")
    parser.add_argument("--bin-dir", type=Path, default=ROOT / "build/bench/bin", help="use these programs")
    add_peer_options(parser)
    end = [*sys.argv, "--"].index("--")
    arguments = parser.parse_args(sys.argv[1:end])
    if not arguments.parts:
        arguments.parts = ["peer"] if arguments.peer else [name for name in PARTS if name not in PEER_PARTS]
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"no such part: {', '.join(unknown)}")
    if arguments.rounds < 1:
        parser.error("--rounds: must be at least 1")
    arguments.peer = peer_options(parser, arguments)
    arguments.flags = server_flags(parser, sys.argv[end + 1 :])
    arguments.spelled_flags = " ".join(sys.argv[end + 1 :])
    if arguments.peer and arguments.flags.keys() & {"quantize", "activations", "kv_cache_type"}:
        parser.error("beside a peer, --mode chooses the arithmetic")
    return arguments


def processor_name() -> str:
    """A virtual machine may hide all but the brand, so the family and the model follow."""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if not facts.keys() >= {"model name", "cpu family", "model"}:
        return platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def model_folder(name: str) -> Path:
    if name == hybrid_model.NAME:
        return hybrid_model.folder()
    return Path(name) if Path(name).is_dir() else published.folder(name)


def main() -> None:
    arguments = parse_arguments()
    model = model_folder(arguments.model)
    if arguments.peer and not can_convert(model):
        raise SystemExit(
            "--model: the peer can be given only models like SmolLM2, Granite with experts or Qwen3.5-0.8B"
        )
    setting = f"{arguments.model} on {processor_name()}"
    setting += f", with {arguments.spelled_flags}" if arguments.flags else ""
    print(f"{setting}, threads: {arguments.threads or 'all'}")
    print(f"Each figure is the median of {arguments.rounds} interleaved rounds, with their range.")
    with tempfile.TemporaryDirectory() as logs:
        bench = Bench(
            setting,
            arguments.bin_dir.resolve(),
            Path(logs),
            model,
            arguments.threads,
            arguments.rounds,
            arguments.peer,
            arguments.flags,
        )
        for name in arguments.parts:
            print(f"\n{name}: {PARTS[name].__doc__}", flush=True)
            PARTS[name](bench)


if __name__ == "__main__":
    main()
