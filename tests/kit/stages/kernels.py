"""The start-up self-test, and every kernel against the reference and against itself in other batches."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

from kit.host import Host

VERDICTS = {"ok": "passed", "skip": "skipped", "FAIL": "failed"}
ROUND_HEADING = "-- "  # A CPU has a round of cases for each mode.


def run(host: Host) -> None:
    program, *choice = ["bench_gpu", "conformance"] if host.device == "cuda" else ["test_cpu_kernels", "auto"]
    choice += ["--size", "large" if host.size == "full" else "small"]
    cases = [line for line in host.lines(program, *choice, "--list") if not line.startswith(ROUND_HEADING)]
    seen = set()  # Each process runs the self-test.

    def run_operation(operation: str) -> None:
        with host.results.guard(f"all cases of {operation}"):
            for line in host.lines(program, *choice, operation):
                found = re.fullmatch(r"(ok|skip|FAIL) +([^:]+)(?:: (.*))?", line)
                if found and line not in seen:
                    seen.add(line)
                    word, case, why = found.groups()
                    host.results.add(case, VERDICTS[word], **({"note": why} if why else {}))

    # After a fault a process cannot use the card again, so each operation has its own. They run side by
    # side, since most of the time goes to the reference, on one core.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run_operation, dict.fromkeys(case.partition("/")[0] for case in cases)))
