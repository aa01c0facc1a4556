"""Each stage is a module with a function `run(host)`. It is imported only in the process that runs it."""

from typing import NamedTuple


class Stage(NamedTuple):
    limit_seconds: int
    purpose: str


# The most valuable come first. The limits of the first four add up to less than ten minutes, as do those
# of the next four and of the two after them.
STAGES = {
    "kernels": Stage(150, "the start-up self-test and the conformance suite"),
    "bits": Stage(80, "generating and scoring give the same bits across position 4,096 and at 100,000"),
    "verify": Stage(230, "lockstep verify with each drafter, graphs on and off, and a worker killed midway"),
    "accuracy": Stage(130, "the error against transformers in fp32, beside that of transformers in bf16"),
    "serving": Stage(240, "Llama-3.1-8B's shape through gRPC, beside the card's measured limits"),
    "bench": Stage(150, "each kind of kernel: matmuls beside cuBLASLt, attention beside PyTorch's"),
    "sanitizer": Stage(175, "compute-sanitizer's memcheck, racecheck and synccheck"),
    "wgmma": Stage(15, "whether wgmma gives the bits of mma.sync"),
    "quantized": Stage(280, "lockstep verify with --quantize and on quantised folders, beside their twins"),
    "formats": Stage(300, "8-bit and 4-bit weights beside bf16: one stream, and each matmul and batch size"),
    "training": Stage(180, "the bits and the accuracy of adapters that come and go, and the bits of rewards"),
    "pins": Stage(120, "the fingerprints and bits that were recorded for this compute capability"),
}
