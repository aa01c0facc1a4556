"""What trainers use: adapters that come and go while serving, and a reward model."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import some_ids
from kit.host import Host
from kit.models import FAMILIES, SMALL_MODELS, SeededModel, folder_of
from kit.results import Skipped, require
from kit.servers import TOP_FIVE, require_same, seeded_request, serve
from kit.stages.accuracy import PASSAGE, TOKENS
from support import adapters, classifiers
from support.api import pb, rpc
from support.client import TIMEOUT_SECONDS
from support.examples import changed
from support.server import Server
from support.tiny_model import TinyModel

# The longest has enough rows for tiles on any card.
PROMPT_TOKENS = {"full": (1, 33, 700), "tiny": (1, 20)}
OUTPUT_TOKENS = 8
CONTEXT = 1024


def load_adapter(server: Server, name: str, folder: Path) -> None:
    request = pb.LoadAdapterRequest(name=name, folder=str(folder))
    rpc.AdminServiceStub(server.channel).LoadAdapter(request, timeout=TIMEOUT_SECONDS)


def check_batch(server: Server, requests: list[Any], alone: list[Any]) -> None:
    guessing = [
        changed(request, prediction={"token_ids": {"ids": branch.ids}})
        for request, branch in zip(requests, alone, strict=True)
    ]
    together = server.run_together(guessing)
    require(any(reply.usage.drafted_tokens for reply in together), "nothing was drafted")
    for request, reply, expected in zip(requests, together, alone, strict=True):
        require_same("in a batch", reply.only.tokens, expected.tokens)
        prompt = list(request.prompt.token_ids.ids)
        scored = server.score(prompt, expected.ids, logprobs=TOP_FIVE, model=request.model)
        require_same("scoring", scored.only.tokens, expected.tokens)


def check_bits(host: Host, model: SeededModel) -> None:
    folder = host.scratch / f"adapters-{model.family}"
    wide = adapters.write_adapter(folder / "wide", model, rank=16, modules=adapters.everything(model))
    narrow = adapters.write_adapter(folder / "narrow", model, rank=3, modules=["q_proj"], seed=1)
    plain = [seeded_request(some_ids(length), OUTPUT_TOKENS) for length in PROMPT_TOKENS[host.size]]
    with serve(host, folder_of(host, model), CONTEXT, weights_dir=folder) as server:
        alone = [server.run(request).only for request in plain]
        load_adapter(server, "a", wide)
        load_adapter(server, "b", narrow)
        adapted = [changed(request, model=name) for name in "ab" for request in plain]
        alone += [server.run(request).only for request in adapted]
        base, a, b = (branch.tokens for branch in alone[len(plain) - 1 :: len(plain)])
        require(base != a != b != base, "an adapter changed nothing")
        check_batch(server, plain + adapted, alone)
        load_adapter(server, "a", narrow)
        require_same("after a reload", server.run(changed(plain[-1], model="a")).only.tokens, b)


def write_merged(folder: Path, base: Path, adapter: Path) -> Path:
    import torch
    import transformers

    from golden.make_logprobs import load

    transformers.logging.disable_progress_bar()
    model, (config, tensors) = load(base), adapters.read_adapter(adapter)
    for name, a in tensors.items():
        if name.endswith(".lora_A.weight"):
            module = model.get_submodule(name.removeprefix("base_model.model.").rsplit(".", 2)[0])
            change = tensors[name.replace("lora_A", "lora_B")] @ a
            module.weight.data += torch.from_numpy(change) * (config["lora_alpha"] / config["r"])
    model.save_pretrained(folder)
    return folder


def compare_with_merged(host: Host, model: SeededModel) -> dict[str, Any]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise Skipped("needs torch and transformers")
    from golden import bf16_errors

    base, count = folder_of(host, model), TOKENS[host.size]
    adapter = adapters.write_adapter(host.scratch / "adapter", model, rank=16)
    with serve(host, base, count + 1, lora_modules=f"a={adapter}") as server:
        ids = server.tokenize(PASSAGE.read_text(encoding="utf-8"))[:count]
        replies = [server.score(ids, logprobs={"prompt_from": 1}, model=name) for name in ("", "a")]
    without, ours = ([token.logprobs.raw for token in reply.prompt_tokens] for reply in replies)
    figures = bf16_errors.measure(write_merged(host.scratch / "merged", base, adapter), ids, ours, None)
    figures["adapter_rms_nats"] = bf16_errors.root_mean_square(np.subtract(ours, without))
    require(figures["adapter_rms_nats"] > 3 * figures["bf16_rms_nats"], f"the adapter is too weak: {figures}")
    require(bf16_errors.is_no_worse(figures), f"worse than transformers in bf16: {figures}")
    return figures


def check_rewards(host: Host) -> None:
    decoder = TinyModel(hidden=64, heads=2, kv_heads=2, head_size=64, context=CONTEXT, dtype="float32")
    folder = classifiers.Classifier(decoder, labels=1).write(host.scratch / "rewards")
    prompts = [some_ids(length) for length in PROMPT_TOKENS[host.size]]
    with serve(host, folder, CONTEXT) as server:
        together = classifiers.bits_of(classifiers.classify(server, *prompts))
        alone = [classifiers.bits_of(classifiers.classify(server, prompt))[0] for prompt in prompts]
    require(together == alone, "a reward has other bits in a batch")


def run(host: Host) -> None:
    if host.model:
        raise Skipped("takes only the seeded models")
    dense = replace(SMALL_MODELS[host.size], layers=2)
    for model in dense, FAMILIES[host.size]["qwen3_moe"]:
        with host.results.check(f"{model.family}: the bits of adapters"):
            check_bits(host, model)
    with host.results.check("an adapter's accuracy") as figures:
        figures |= compare_with_merged(host, dense)
    with host.results.check("the bits of rewards"):
        check_rewards(host)
