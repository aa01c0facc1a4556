"""The small conformance cases under compute-sanitizer."""

import math
import shutil
import time

from kit.host import PROGRAMS, Host, ProgramFailed
from kit.results import Skipped

# A race shows at any size, and looking for one is slow, so these run each kernel and little more. The program
# takes 16 names at most.
DENSE = [
    *("update", "copy/words", "move/rows", "embed/bf16", "norm/layer/768"),
    *("matmul/store/19", "matmul/swiglu/70", "matmul/low-bit-add", "attention/long-window"),
    *("attention/sinks-window", "attention/size-80-window", "attention/size-256-window"),
    *("sample/random/515", "sample/invalid", "accept"),
]
EXPERTS = [
    *("pointwise/add", "route/groups/", "route/softmax-tall", "combine/9"),
    *("grouped/swiglu/19", "grouped/swiglu-tall", "grouped/low-bit/23"),
    *("lora/store/83", "lora/experts-swiglu"),
]
RECURRENT = ["recurrent/snapshots", "recurrent/prompt", "recurrent/full_journals", "recurrent/mixed/2x2"]
QUANTIZED = [
    *("quantized/matmul/int8-row", "quantized/matmul/int4-order", "quantized/matmul/int4-zeros"),
    *("quantized/matmul/to-int8/", "quantized/grouped/int8-order", "quantized/embed/fp4"),
    "quantized/matmul/int4-deep",  # It refills the ring of codes.
]
CASES: dict[str, list[list[str]]] = {
    "memcheck": [[]],
    "racecheck": [DENSE, EXPERTS + RECURRENT, QUANTIZED],
    "synccheck": [DENSE, EXPERTS + RECURRENT, QUANTIZED],
}
TOOL_SECONDS = {"memcheck": 70, "racecheck": 70, "synccheck": 30}
TIMED_OUT = 124


def sanitize(host: Host, tool: str, cases: list[str], seconds: int) -> None:
    host.need_card()
    sanitizer, timeout = shutil.which("compute-sanitizer"), shutil.which("timeout")
    if not sanitizer or not timeout:
        raise Skipped("needs compute-sanitizer")
    # The back end checks the result of each call itself, and some are meant to fail.
    command = [sanitizer, f"--tool={tool}", "--report-api-errors=no", "--error-exitcode=1"]
    command += [str(PROGRAMS / "bench_gpu"), "conformance", "--size=small", *cases]
    try:
        for line in host.lines(timeout, "--kill-after=1", seconds, *command):
            if "Device not supported" in line:
                raise Skipped("compute-sanitizer does not support this device")
    except ProgramFailed as error:
        if error.status == TIMED_OUT:
            raise TimeoutError(
                f"not done in {TOOL_SECONDS[tool]} s; log.txt shows how far it came"
            ) from error
        raise


def run(host: Host) -> None:
    for tool in CASES:
        with host.results.check(tool):
            deadline = time.monotonic() + TOOL_SECONDS[tool]
            for cases in CASES[tool]:
                sanitize(host, tool, cases, max(math.ceil(deadline - time.monotonic()), 1))
