"""KL(fp32 || server) on real text, over the whole vocabulary, by one formula for Lockstep and the peer.

The text is cut into windows, and the second half of each counts, since the peer saves no other logits.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from bench.harness import Bench
from bench.peer import ik
from bench.peer.cache import cached
from bench.peer.corpus import real_text
from bench.peer.modes import MODES, Mode, numbers_of
from bench.peer.results import Results
from bench.peer.tables import quality_table
from bench.peer.weights import describe_gguf

WINDOWS, WINDOW_TOKENS = 12, 512
FIRST_ROW = WINDOW_TOKENS // 2
ROWS = WINDOW_TOKENS - 1 - FIRST_ROW
# The peer saves 16 bits of each logit, within this range below the largest. Every side gets that floor.
# The rounding adds about 1e-8 nats, since the rows are normalised afterwards.
LOGIT_RANGE = 24

Logits = NDArray[np.floating[Any]]  # A window's: [ROWS, vocabulary]


@dataclass(frozen=True)
class Sample:
    text: str
    ids: NDArray[np.int64]  # [WINDOWS, WINDOW_TOKENS]

    @property
    def key(self) -> str:
        return f"{self.ids.shape} {self.text}"


def read_sample(model: Path) -> Sample:
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    text = real_text(tokenizer, WINDOWS * WINDOW_TOKENS)
    ids = tokenizer.encode(text, add_special_tokens=False).ids[: WINDOWS * WINDOW_TOKENS]
    return Sample(text, np.reshape(ids, (WINDOWS, WINDOW_TOKENS)))


def save_reference(model: Path, sample: Sample, path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        windows = torch.tensor(sample.ids[:, None, :-1])
        np.save(path, [network(ids, logits_to_keep=ROWS).logits[0].numpy() for ids in windows])


def our_logits(bench: Bench, mode: Mode, sample: Sample) -> Iterator[Logits]:
    with bench.serve(kv_cache_type="f16", **mode.flags) as server:
        for ids in sample.ids.tolist():
            reply = server.score(ids[: FIRST_ROW + 1], ids[FIRST_ROW + 1 :], logprobs={"row": True})
            yield np.stack([token.row for token in reply.only.tokens])


def peer_logits(bench: Bench, numbers: str, sample: Sample) -> Iterator[Logits]:
    """Its file has 8 letters, three sizes, the ids, and then each row's step, offset and codes."""
    text, path = bench.log_dir / "text", bench.log_dir / "logits"
    text.write_text(sample.text)
    ik.save_logits(bench, numbers, text, WINDOW_TOKENS, WINDOWS, path)
    with path.open("rb") as file:
        _, vocabulary, _ = np.fromfile(file, "<i4", 3, offset=8)
        if not np.array_equal(np.fromfile(file, "<i4", sample.ids.size), sample.ids.ravel()):
            raise SystemExit("the peer split the text into other tokens")
        row = np.dtype([("step", "<f4"), ("offset", "<f4"), ("codes", "<u2", vocabulary + vocabulary % 2)])
        for _ in range(WINDOWS):
            rows = np.fromfile(file, row, ROWS)
            yield rows["codes"][:, :vocabulary] * rows["step"][:, None]


def logprobs_of(logits: Logits) -> NDArray[np.float64]:
    shifted = np.maximum(logits.astype(np.float64) - logits.max(), -LOGIT_RANGE)
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def divergences(reference: Path, windows: Iterable[Logits]) -> NDArray[np.float64]:
    """In nats, for each position."""
    nats = []
    for right_rows, rows in zip(np.load(reference, mmap_mode="r"), windows, strict=True):
        for right, other in zip(map(logprobs_of, right_rows), map(logprobs_of, rows), strict=True):
            nats.append(np.sum(np.exp(right) * (right - other)))
    return np.array(nats)


def standard_error(values: NDArray[np.float64]) -> float:
    """Of the mean. Neighbours are alike, so it is taken over runs of 51 positions."""
    means = values.reshape(-1, 51).mean(axis=1)
    return float(means.std(ddof=1) / np.sqrt(means.size))


def summarise(nats: NDArray[np.float64]) -> dict[str, Any]:
    return {"positions": nats.size, "mean_kl": float(nats.mean()), "error": standard_error(nats)}


def summarise_ratio(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> dict[str, float]:
    """Both saw the same positions, which makes the ratio surer than either mean."""
    ratio = float(ours.mean() / theirs.mean())
    return {"ratio": ratio, "ratio_error": standard_error((ours - ratio * theirs) / theirs.mean())}


def peer_divergences(bench: Bench, numbers: str, sample: Sample, reference: Path) -> NDArray[np.float64]:
    path = cached(
        bench,
        f"{numbers}-divergence.npy",
        [reference, ik.weights(bench, numbers), ik.program(bench, "llama-perplexity")],
        lambda path: np.save(path, divergences(reference, peer_logits(bench, numbers, sample))),
    )
    return np.asarray(np.load(path))


def quality(bench: Bench) -> None:
    """Each mode's mean KL divergence from transformers in fp32, beside that of --peer."""
    assert bench.peer
    results, sample = Results(bench), read_sample(bench.model)
    reference = cached(
        bench, "fp32.npy", [sample.key], lambda path: save_reference(bench.model, sample, path)
    )
    for mode in (MODES[name] for name in bench.peer.modes):
        peer = mode.peers[0]
        theirs = peer_divergences(bench, numbers_of(peer), sample, reference)
        ours = divergences(reference, our_logits(bench, mode, sample))
        our_bytes = bench.cost(**mode.flags).weight_bytes
        results.quality[peer] = summarise(theirs) | describe_gguf(ik.weights(bench, numbers_of(peer)))
        results.quality[mode.server] = summarise(ours) | {"weight_bytes": our_bytes, "beside": peer}
        results.quality[mode.server] |= summarise_ratio(ours, theirs)
        results.save()
    print(f"\n{quality_table(results.saved)}")
