"""The start-up self-test, and every kernel against the reference and against itself in other batches."""

import re

from kit.host import Host

VERDICTS = {"ok": "passed", "skip": "skipped", "FAIL": "failed"}


def run(host: Host) -> None:
    program, *choice = ["test_gpu_kernels"] if host.device == "cuda" else ["test_cpu_kernels", "auto"]
    choice += ["--size", "large" if host.size == "full" else "small"]
    cases = list(host.lines(program, *choice, "--list"))
    seen = set()  # Each process runs the self-test.
    # After a fault a process cannot use the card again, so each operation has its own.
    for operation in dict.fromkeys(case.partition("/")[0] for case in cases):
        with host.results.guard(f"all cases of {operation}"):
            for line in host.lines(program, *choice, operation):
                found = re.fullmatch(r"(ok|skip|FAIL) +([^:]+)(?:: (.*))?", line)
                if found and line not in seen:
                    seen.add(line)
                    word, case, why = found.groups()
                    host.results.add(case, VERDICTS[word], **({"note": why} if why else {}))
