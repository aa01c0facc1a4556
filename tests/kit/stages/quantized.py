"""`lockstep verify` passes with --quantize and on quantised folders, which give the bits of their twins."""

from kit.host import Host
from kit.models import SMALL_MODELS, folder_of, models_of
from kit.results import require
from kit.servers import require_same
from kit.stages.verify import SIZES, Trials
from support import quantized

FOLDERS = {
    "full": ["fp8_block/experts", "ct_int8", "ct_int4", "awq/experts", "gptq_desc_act/experts", "mxfp4"],
    "tiny": ["fp8_block/experts"],
}


def check_servers(trials: Trials, name: str, **flags: str) -> None:
    trials.check(f"{name}: no drafter, graphs off", "none", no_cuda_graphs=True, **flags)
    trials.check(f"{name}: drafter self, graphs on", "self", **flags)
    trials.check(f"{name}: two ranks, graphs on", "ngram", tensor_parallel=2, **flags)


def check_twin(trials: Trials, name: str) -> None:
    """A twin has another fingerprint, since it has other files."""
    with trials.host.results.check(f"{name}: the bits of its dequantised twin"):
        require(trials.expected, "the folder was not served")
        folder = quantized.MODELS[name].twin().write(trials.model.with_name(f"{trials.model.name}-twin"))
        twin = Trials(trials.host, folder, trials.size)
        with twin.serve("none") as server:
            for actual, expected in zip(trials.expected, twin.compare_with_first_server(server), strict=True):
                require_same("beside the twin", actual.only.tokens, expected.only.tokens)


def run(host: Host) -> None:
    size = SIZES[host.size]
    for quantize in ("int8", "int4"):
        trials = Trials(host, folder_of(host, SMALL_MODELS[host.size]), size)
        check_servers(trials, f"--quantize {quantize}", quantize=quantize)
    for model in models_of(host, "qwen3_moe"):
        trials = Trials(host, folder_of(host, model), size)
        check_servers(trials, f"{model.family}, --quantize int4", quantize="int4")
    for name in [] if host.model else FOLDERS[host.size]:
        trials = Trials(host, quantized.MODELS[name].write(host.scratch / name.replace("/", "-")), size)
        check_servers(trials, name)
        if not quantized.is_reordered(name):
            check_twin(trials, name)
