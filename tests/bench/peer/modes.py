"""Lockstep's modes, the peers that each is set beside, and the targets."""

from dataclasses import dataclass, field

from bench.peer.weights import best_16_bit_numbers

VLLM = "vLLM"
IK = "ik_llama.cpp"
IK_16_BIT, IK_8_BIT, IK_4_BIT = (f"{IK} {numbers}" for numbers in (best_16_bit_numbers(), "Q8_0", "Q4_0"))
VLLM_16_BIT = f"{VLLM} bf16"

# Of a quantised mode, over its peer's.
MOST_DIVERGENCE, MOST_BYTES = 1.1, 1.05


@dataclass(frozen=True)
class Mode:
    name: str
    flags: dict[str, str]
    peers: tuple[str, ...]  # A ratio is over the fastest. The first is ik_llama.cpp.
    chat_peer: str
    # By load: Lockstep's rate over the peer's, for a plain model.
    targets: dict[str, float] = field(default_factory=dict)

    @property
    def server(self) -> str:
        return f"Lockstep {self.name}"

    @property
    def spelled_flags(self) -> str:
        return " ".join(f"--{name} {value}" for name, value in self.flags.items())


MODES = {
    mode.name: mode
    for mode in (
        Mode("default", {}, (IK_16_BIT, VLLM_16_BIT), IK_8_BIT, {"chat": 1.1}),
        Mode(
            "bf16",
            {"activations": "bf16"},
            (IK_16_BIT, VLLM_16_BIT),
            IK_8_BIT,
            {"stream": 1.15, "prompt": 1.3, "batch": 1.6, "long-prompt": 1.4},
        ),
        Mode(
            "int8",
            {"quantize": "int8", "activations": "int8"},
            (IK_8_BIT,),
            IK_8_BIT,
            {"stream": 1.2, "prompt": 2.3, "batch": 2.4, "long-prompt": 2.1},
        ),
        Mode(
            "int4",
            {"quantize": "int4", "activations": "int8"},
            (IK_4_BIT,),
            IK_4_BIT,
            {"stream": 1.25, "prompt": 1.55, "batch": 2.0, "long-prompt": 2.0},
        ),
    )
}


def numbers_of(peer: str) -> str:
    return peer.split()[-1]
