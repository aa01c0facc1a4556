"""Several replicas, what stands before them, and callers who never try again."""

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from support import ROOT
from support.pod import answers_get
from support.server import Server, wait_until
from support.tools import free_ports, running, tool


@dataclass
class Proxy:
    grpc_address: str
    http_url: str
    log: Path


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


@contextlib.contextmanager
def haproxy(replicas: Sequence[Server], folder: Path) -> Iterator[Proxy]:
    """Runs deploy/haproxy.cfg, with the ports of up to three replicas."""
    grpc_port, http_port = free_ports(2)
    ports = {"50050": grpc_port, "8000": http_port}
    for number, replica in enumerate(replicas, 1):
        ports |= {f"5005{number}": port_of(replica.grpc_address), f"800{number}": port_of(replica.http_url)}
    port = re.compile(r"\b\d{4,5}\b")
    example = (ROOT / "deploy/haproxy.cfg").read_text().splitlines(keepends=True)
    used = "".join(line for line in example if ports.keys() >= set(port.findall(line)))
    config, log = folder / "haproxy.cfg", folder / "haproxy.log"
    config.write_text(port.sub(lambda found: str(ports[found[0]]), used))
    with running(log, tool("haproxy"), "-db", "-f", config):
        wait_until(lambda: answers_get("HTTP", http_port, "/health"), "the proxy")
        yield Proxy(f"127.0.0.1:{grpc_port}", f"http://127.0.0.1:{http_port}", log)


@contextlib.contextmanager
def load(callers: Mapping[str, Callable[[], object]], threads_each: int = 2) -> Iterator[Callable[[], None]]:
    """Repeats each call without a pause. All must succeed, and give what they gave at first.

    The block gets a function that waits until every caller has had a few more answers.
    """
    expected = {name: call() for name, call in callers.items()}
    answers: Counter[str] = Counter()
    ended = threading.Event()

    def keep_calling(name: str) -> None:
        while not ended.is_set():
            assert callers[name]() == expected[name], name
            answers[name] += 1

    def await_answers() -> None:
        def have_come() -> bool:
            for each in calling:
                if each.done():
                    each.result()
            return all(answers[name] > 2 * threads_each for name in callers)

        answers.clear()
        wait_until(have_come, "every caller's answers")

    with ThreadPoolExecutor(threads_each * len(callers)) as threads:
        calling = [threads.submit(keep_calling, name) for name in [*callers] * threads_each]
        try:
            yield await_answers
        finally:
            ended.set()
            for each in calling:
                each.result()
