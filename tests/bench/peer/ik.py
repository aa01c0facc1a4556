"""ik_llama.cpp's programs, with the settings that suit them best."""

import subprocess
from contextlib import AbstractContextManager
from pathlib import Path

from bench.harness import Bench
from bench.peer.cache import cached
from bench.peer.server import Peer, serve_peer
from bench.peer.weights import FILE_TYPES, write_gguf

# Flash attention and a 16-bit KV cache are its defaults.
SPEED_FLAGS = ["--run-time-repack"]
# Huge pages, as Lockstep has. The peer's own flag for them does nothing once it repacks.
SPEED_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# A slot still remembers its last prompt, which the warm-up of `lockstep bench` replaces.
NO_CACHE_FLAGS = ["--cache-ram", "0", "--ctx-checkpoints", "0"]
# A recurrent state cannot be rewound. The peer saves it 5 tokens before a prompt's end, which is all that a
# second turn needs.
TURN_FLAGS = ["--cache-ram", "0", "--ctx-checkpoints-interval", "0"]


def program(bench: Bench, name: str) -> Path:
    assert bench.peer
    path = bench.peer.ik_server.with_name(name)
    if not path.is_file():
        raise SystemExit(f"--peer: {path} is needed too; build it")
    return path


def run(bench: Bench, name: str, *arguments: object) -> str:
    command = [str(program(bench, name)), *map(str, arguments)]
    ended = subprocess.run(command, cwd=bench.log_dir, capture_output=True, text=True, errors="replace")
    if ended.returncode:
        raise SystemExit(f"{name} failed:\n{ended.stderr[-2000:]}")
    return ended.stderr


def version(bench: Bench) -> str:
    assert bench.peer
    return bench.peer.ik_version or run(bench, "llama-server", "--version").split("\n")[0].split(": ")[-1]


def weights(bench: Bench, numbers: str) -> Path:
    """Quantised ones are its own work, with its defaults."""
    name = f"{numbers}.gguf"
    if numbers in FILE_TYPES:
        return cached(bench, name, [], lambda path: write_gguf(bench.model, numbers, path))
    return cached(
        bench,
        name,
        [program(bench, "llama-quantize")],
        lambda path: run(bench, "llama-quantize", weights(bench, "BF16"), path, numbers),
    )


def serve(
    bench: Bench, numbers: str, slots: int, slot_tokens: int, caching: bool = False
) -> AbstractContextManager[Peer]:
    command = [program(bench, "llama-server"), "--model", weights(bench, numbers)]
    flags = ["--threads", bench.thread_count, "--parallel", slots, "--ctx-size", slots * slot_tokens]
    flags += ["--threads-http", slots + 2, *SPEED_FLAGS, *(TURN_FLAGS if caching else NO_CACHE_FLAGS)]
    return serve_peer([*command, *flags], SPEED_ENVIRONMENT, bench.log_dir / f"ik-{numbers}.log")


def save_logits(bench: Bench, numbers: str, text: Path, window_tokens: int, windows: int, path: Path) -> None:
    flags = ["--model", weights(bench, numbers), "--threads", bench.thread_count, *SPEED_FLAGS]
    flags += ["--file", text, "--no-escape", "--chunks", windows, "--kl-divergence-base", path]
    run(bench, "llama-perplexity", *flags, "--ctx-size", window_tokens, "--batch-size", window_tokens)
