"""The CPU's choices of arithmetic, and of kernels."""

from pathlib import Path

# Each is spelled QUANTIZE+ACTIVATIONS. The default, none+f32, is not among them.
MODES = ("none+bf16", "int8+f32", "int8+bf16", "int8+int8", "int4+f32", "int4+bf16", "int4+int8")
FASTEST = ("none+bf16", "int8+int8", "int4+int8")

# What /proc/cpuinfo lists on a machine that can run each set. The better ones come later.
KERNEL_SETS = {
    "portable": set(),
    "avx2": {"avx2", "fma"},
    "avx512": {"avx512bw", "avx512dq"},
    "avx512-vnni": {"avx512bw", "avx512dq", "avx512_vnni"},
    "avx512-bf16": {"avx512bw", "avx512dq", "avx512_vnni", "avx512_bf16"},
    "neon": {"asimd"},
    "neon-dot": {"asimd", "asimddp"},
}
_FEATURES = set(Path("/proc/cpuinfo").read_text().split())
PRESENT_SETS = [name for name, features in KERNEL_SETS.items() if features <= _FEATURES]


def flags_of(mode: str) -> dict[str, str]:
    quantize, activations = mode.split("+")
    return {"quantize": quantize, "activations": activations}
