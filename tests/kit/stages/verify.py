"""`lockstep verify` passes on each kind of server, and all of them give the same bits."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness import some_ids
from kit.host import Host
from kit.models import SMALL_MODELS, folder_of, models_of
from kit.results import Skipped, require
from kit.servers import judge, require_same, seeded_request, serve, verify_rows
from support.examples import REPETITIVE
from support.files import read_json
from support.observing import metrics
from support.reply import Reply
from support.server import Server, StartError, wait_until
from support.tiny_head import TinyHead

CONTEXT = 512
EAGLE3_LEAST_LAYERS = 7
LETTERS = {"regex": "[a-z ]{1000}"}


class Size(NamedTuple):
    requests: int
    tokens: int


SIZES = {"full": Size(8, 32), "tiny": Size(2, 8)}


@functools.cache
def head_for(host: Host, model: Path, kind: str) -> Path:
    config = read_json(model / "config.json")
    if config["model_type"] == "gpt2":
        raise Skipped("GPT-2 takes no EAGLE head")
    if kind == "eagle3" and config["num_hidden_layers"] < EAGLE3_LEAST_LAYERS:
        raise Skipped(f"EAGLE-3 needs a model of {EAGLE3_LEAST_LAYERS} layers")
    words = config["vocab_size"]
    head = TinyHead(kind, config["hidden_size"], 2, 2, vocabulary=words, draft_vocabulary=min(words, 4000))
    return head.write(host.scratch / kind)


def draft_model(host: Host) -> Path:
    return folder_of(host, SMALL_MODELS[host.size].draft())


DRAFTERS: dict[str, Callable[[Host, Path], dict[str, Any]]] = {
    "none": lambda host, model: {"draft": "none"},
    "ngram": lambda host, model: {"draft": "ngram"},
    "self": lambda host, model: {"draft": "self"},
    "model": lambda host, model: {"draft": draft_model(host)},
    "low-bit model": lambda host, model: {"draft": draft_model(host), "draft_low_bit": True},
    "eagle": lambda host, model: {"draft": head_for(host, model, "eagle")},
    "eagle3": lambda host, model: {"draft": head_for(host, model, "eagle3")},
}


@dataclass
class Trials:
    host: Host
    model: Path
    size: Size
    expected: list[Reply] = field(default_factory=list)  # From the first server that answered.

    def serve(self, drafter: str, **flags: Any) -> Server:
        flags |= DRAFTERS[drafter](self.host, self.model)
        flags["kv_cache_tokens"] = 8 * CONTEXT * self.size.requests  # The last run finds the first's prompts.
        try:
            return serve(self.host, self.model, CONTEXT, draft_tokens=3, no_prefix_cache=False, **flags)
        except StartError as error:
            if "needs as many GPUs" in error.log:
                raise Skipped("needs two cards") from error
            raise

    def compare_with_first_server(self, server: Server) -> list[Reply]:
        samplings = [{"temperature": 0.8, "top_p": 0.95}, REPETITIVE]
        routed = server.get_model().HasField("experts")
        requests = [
            seeded_request(some_ids(40), 2 * self.size.tokens, sampling=each, return_routed_experts=routed)
            for each in samplings
        ]
        requests.append(seeded_request(some_ids(40), self.size.tokens, stopping={}, constraint=LETTERS))
        replies = server.run_together(requests)
        self.expected = self.expected or replies
        for actual, expected in zip(replies, self.expected, strict=True):
            require(actual.fingerprint == expected.fingerprint, "the first server had another fingerprint")
            require_same("beside the first server", actual.only.tokens, expected.only.tokens)
        return replies

    def check(self, name: str, drafter: str, **flags: Any) -> None:
        with self.host.results.check(name) as figures, self.serve(drafter, **flags) as server:
            figures |= judge(verify_rows(self.host, server, *self.size))
            usages = [reply.usage for reply in self.compare_with_first_server(server)]
            figures["drafted"] = sum(usage.drafted_tokens for usage in usages)
            figures["accepted"] = sum(usage.accepted_draft_tokens for usage in usages)
            require(figures["drafted"] or drafter == "none", "nothing was drafted")

    def check_with_kill(self) -> None:
        """After the first row, the runs to compare with are done. If verify ends too soon, it gets more."""
        with self.host.results.check("worker killed midway") as figures, self.serve("self") as server:
            for requests in (self.size.requests, 32, 256):
                rows = verify_rows(self.host, server, requests, self.size.tokens)
                first = next(rows)
                killed = kill_under_a_request(server)
                figures |= judge(itertools.chain([first], rows))
                if killed:
                    break
            require(metrics(server.http_url)["worker_restarts_total"] == 1, "there was not just one restart")
            self.compare_with_first_server(server)


def kill_under_a_request(server: Server) -> bool:
    """A server refuses new requests during a restart, so the worker is held until the client waits."""
    (worker,) = server.workers
    worker.suspend()
    time.sleep(0.5)
    try:
        wait_until(lambda: metrics(server.http_url)["open_requests"], "a request", seconds=2)
    except TimeoutError:
        worker.resume()
        return False
    worker.kill()
    return True


def run(host: Host) -> None:
    trials = Trials(host, folder_of(host, SMALL_MODELS[host.size]), SIZES[host.size])
    trials.check("no drafter, graphs off", "none", no_cuda_graphs=True)
    trials.check("no drafter, graphs on", "none")
    trials.check_with_kill()
    for drafter in list(DRAFTERS)[1:]:
        trials.check(f"drafter {drafter}, graphs on", drafter)
        trials.check(f"drafter {drafter}, graphs off", drafter, no_cuda_graphs=True)
    trials.check("two ranks, graphs on", "model", tensor_parallel=2)
    trials.check("two ranks, graphs off", "model", tensor_parallel=2, no_cuda_graphs=True)
    for model in models_of(host, "gpt_oss", "gemma4_text", "qwen3_5_moe_text"):
        trials = Trials(host, folder_of(host, model), SIZES[host.size])
        trials.check(f"{model.family}: no drafter, graphs off", "none", no_cuda_graphs=True)
        trials.check(f"{model.family}: drafter self, graphs on", "self", max_batch_tokens=64)
        trials.check(f"{model.family}: two ranks, graphs on", "self", tensor_parallel=2)
