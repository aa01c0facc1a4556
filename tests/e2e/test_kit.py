"""The GPU kit, rehearsed on the CPU and on the emulator, with no more of Python than a host has."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from support import ROOT, published
from support.client import Client
from support.examples import endless_request
from support.pod import is_serving
from support.server import wait_until
from support.tools import free_ports, output_of, running, tool

HOST_PACKAGES = ["grpc", "numpy", "numpy.libs", "safetensors", "typing_extensions.py"]
GLIBC = re.compile(r"lib(c|m|dl|rt|pthread|resolv)\.so")


class Run:
    def __init__(self, kit, out, *arguments, env):
        command = [kit / "run", "--out", out, *map(str, arguments)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, cwd="/")
        self.status, self.said = done.returncode, done.stdout + done.stderr
        path = out / "results.jsonl"
        self.results = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
        print(self.said)

    def checks(self, stage, verdict):
        return {r["check"]: r for r in self.results if (r["stage"], r["verdict"]) == (stage, verdict)}


def architectures(program):
    cuobjdump = Path(sysconfig.get_path("platlib"), "nvidia/cu13/bin/cuobjdump")
    return set(re.findall(r"\.sm_(\w+)\.cubin", output_of(cuobjdump, "--list-elf", program)))


def write_script(path, text):
    path.unlink(missing_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def kit(bin_dir, tmp_path_factory):
    if not (bin_dir.parent / "tests/bin/bench_gpu").exists():
        pytest.skip("this build has no CUDA back end")
    folder = tmp_path_factory.mktemp("kit") / "a kit"
    output_of(ROOT / "scripts/gpu-check", "--pack", folder, "--from", bin_dir.parent)
    return folder


@pytest.fixture
def own_kit(kit, tmp_path):
    return shutil.copytree(kit, tmp_path / "kit")


@pytest.fixture
def emulated_kit(own_kit, emulated_dir):
    shutil.copy(emulated_dir / "lockstep-worker", own_kit / "bin")
    shutil.copy(emulated_dir.parent / "bin/emulated_bench", own_kit / "bin/bench_gpu")
    return own_kit


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """The environment for a Python that has only HOST_PACKAGES."""
    folder = tmp_path_factory.mktemp("python")
    for name in HOST_PACKAGES:
        (folder / name).symlink_to(Path(sysconfig.get_path("platlib"), name))
    python = write_script(folder / "python", f'exec "{sys.executable}" -S "$@"')
    return {"PATH": os.defpath, "PYTHON": str(python), "PYTHONPATH": str(folder)}


@pytest.fixture
def run(bare_python, tmp_path):
    def go(kit, *arguments, torch=False, **variables):
        env = {"PATH": os.defpath, "PYTHON": sys.executable} if torch else bare_python
        return Run(kit, tmp_path / "results", *arguments, env=env | variables)

    return go


def test_the_kit_is_small_and_stripped_and_has_its_libraries(kit):
    files = [path for path in kit.rglob("*") if not path.is_dir()]
    assert sum(path.stat().st_size for path in files) <= 50 << 20
    assert not any(path.is_symlink() for path in files)
    for program in (kit / "bin").iterdir():
        assert ", stripped" in output_of("file", program)
        for name, path in re.findall(r"(\S+) => (.*) \(", output_of("ldd", program)):
            assert Path(path).resolve().parent == kit / "lib" or GLIBC.match(name), (program, name)
    assert "90a" in architectures(kit / "bin/lockstep-worker")


@pytest.mark.full
@pytest.mark.usefixtures("kit")  # Which skips where there is no nvcc.
def test_a_kit_is_built_for_an_h100_unless_told_otherwise(tmp_path):
    output_of(ROOT / "scripts/gpu-check", "--pack", tmp_path)
    for name in ("lockstep-worker", "bench_gpu", "probe_wgmma"):
        assert architectures(tmp_path / "bin" / name) == {"90a"}


def test_packing_leaves_another_folder_alone(bin_dir, tmp_path):
    (tmp_path / "bin").mkdir()
    command = [ROOT / "scripts/gpu-check", "--pack", tmp_path, "--from", bin_dir.parent]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [tmp_path / "bin"])
    assert "is not empty, and holds no kit" in done.stderr


def test_the_rehearsal_passes_and_names_what_it_skipped(kit, run, tmp_path):
    done = run(kit, "--device=cpu")
    assert done.status == 0
    assert {"accept", "attention/long"} <= done.checks("kernels", "passed").keys()
    assert "scored across position 100000" in done.checks("bits", "passed")
    assert len(done.checks("bits", "passed")) == 8
    assert len(done.checks("verify", "passed")) == 26
    assert len(done.checks("quantized", "passed")) == 13
    assert len(done.checks("training", "passed")) == 3
    assert len(done.checks("pins", "measured")) == 10
    assert done.checks("formats", "measured")["one stream, --quantize int4"]["ratio"] > 0
    serving = done.checks("serving", "measured")
    assert serving["one stream"]["tokens_per_second"] > 0
    assert serving["one long sequence among short ones"]["step_ms_with_long"] > 0
    assert not any({"target", "target_ratio"} & result.keys() for result in done.results)
    skipped = {(r["stage"], r["note"]) for r in done.results if r["verdict"] == "skipped"}
    assert skipped == {
        ("accuracy", "needs torch and transformers"),
        ("training", "needs torch and transformers"),
        ("bench", "needs torch"),
        *((stage, "needs a card") for stage in ("bench", "sanitizer", "wgmma", "formats")),
    }
    assert {path.name for path in (tmp_path / "results").iterdir()} == {"results.jsonl", "log.txt"}


def test_a_model_of_the_users_takes_the_place_of_the_seeded_ones(kit, run, tiny):
    done = run(kit, "--device=cpu", "bits", "serving", "--model", tiny(family="gpt2"))
    assert done.status == 0
    assert {r["note"][-22:] for r in done.checks("bits", "skipped").values()} == {"but the model has 1024"}
    assert {"one stream", "many streams", "prompt"} <= done.checks("serving", "measured").keys()


def test_a_crash_or_a_hang_hides_nothing_before_or_after_it(own_kit, run, tmp_path):
    cases = f"""case $4 in
        --list) printf 'crash/a\\nwrong/a\\nhang/a\\n' ;;
        crash) kill -KILL $$ ;;
        wrong) echo 'FAIL wrong/a on one thread: row 3'; exit 1 ;;
        hang) echo 'ok   hang/a'; echo $$ >'{tmp_path}/pid'; exec sleep 600 ;;
    esac"""
    write_script(own_kit / "bin/test_cpu_kernels", cases)
    done = run(own_kit, "--device=cpu", "--stage-seconds=3", "kernels", "wgmma")
    assert done.status == 1
    failed = done.checks("kernels", "failed")
    assert "status -9" in failed["all cases of crash"]["note"]
    assert failed["wrong/a on one thread"]["note"] == "row 3"
    assert failed["the stage"]["note"] == "ran past its limit of 3 s"
    assert "hang/a" in done.checks("kernels", "passed")
    assert done.checks("wgmma", "skipped")
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


def test_a_server_with_other_bits_fails_its_check_alone(own_kit, run):
    real = (own_kit / "bin/lockstep").rename(own_kit / "bin/real")
    spoil = f"""case "$*" in *'--draft ngram'*--no-cuda-graphs*) set -- "$@" --kv-cache-type f16 ;; esac
        exec '{real}' "$@" """
    write_script(own_kit / "bin/lockstep", spoil)
    done = run(own_kit, "--device=cpu", "verify")
    assert done.status == 1
    assert list(done.checks("verify", "failed")) == ["drafter ngram, graphs off"]


def test_a_pin_that_has_moved_fails_alone(own_kit, run):
    seen = {
        name: each["pins"]
        for name, each in run(own_kit, "--device=cpu", "pins").checks("pins", "measured").items()
    }
    seen["gpt_oss"]["far"] = "0" * 32
    (own_kit / "python/golden/pins/cards.json").write_text(json.dumps({"cpu tiny": seen}))
    done = run(own_kit, "--device=cpu", "pins")
    assert done.checks("pins", "failed")["gpt_oss"]["note"] == "these have moved: far"
    assert done.checks("pins", "passed").keys() == seen.keys() - {"gpt_oss"}


def test_a_missing_card_is_a_failure_and_no_skip(kit, run):
    done = run(kit, "--size=tiny", "kernels", "bits", "serving", CUDA_VISIBLE_DEVICES="")
    assert done.status == 1
    assert all(done.checks(stage, "failed") for stage in ("kernels", "bits", "serving"))
    assert not any(result["verdict"] == "passed" for result in done.results)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["kernel"], "there is no stage 'kernel'"), (["--model=/"], "--model: / has no config.json")],
)
def test_bad_arguments_are_refused_before_anything_runs(kit, run, arguments, message):
    done = run(kit, *arguments)
    assert (done.status, done.results) == (2, [])
    assert message in done.said


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("echo '========= ERROR SUMMARY: 0 errors'", "passed"),
        ("echo '========= ERROR SUMMARY: 1 error'; exit 1", "failed"),
        ("echo '========= Error: Device not supported.'; exit 1", "skipped"),
    ],
)
def test_the_sanitizers_verdict_is_passed_on(kit, run, tmp_path, text, verdict):
    write_script(tmp_path / "compute-sanitizer", text)
    done = run(kit, "sanitizer", PATH=f"{tmp_path}:{os.defpath}")
    assert list(done.checks("sanitizer", verdict)) == ["memcheck", "racecheck", "synccheck"]


def test_the_sanitizer_is_given_cases_that_exist(kit, run, tmp_path):
    every_name_lists_one = """program=$4 suite=$5 size=$6; shift 6
        for name in "$@"; do "$program" $suite $size --list "$name" | grep -q "^$name" || exit 1; done
        exec "$program" $suite $size --list "$@" """
    write_script(tmp_path / "compute-sanitizer", every_name_lists_one)
    assert len(run(kit, "sanitizer", PATH=f"{tmp_path}:{os.defpath}").checks("sanitizer", "passed")) == 3


def test_the_timings_run_on_the_emulator(emulated_kit, run):
    done = run(emulated_kit, "--size=tiny", "bench", "serving")
    assert done.status == 0
    assert all(result["ratio"] > 0 for result in done.checks("bench", "passed").values())
    assert len(done.checks("bench", "passed")) == 20
    assert done.checks("bench", "measured")["attention 1x40x40"]["us_without_wgmma"] > 0
    assert done.checks("bench", "measured")["attention 1x40x40"]["us"] > 0
    assert done.checks("bench", "measured")["experts of a tiny model, 1 rows"]["picked"] == 2
    assert done.checks("bench", "measured")["a layer's adapters of rank 16, 48 rows"]["four_us"] > 0
    assert done.checks("bench", "measured")["convolution of 2 heads, 2x4 rows"]["memory_share"] > 0
    assert done.checks("bench", "measured")["delta rule of 2 heads, 1x48 rows"]["fma_share"] > 0
    assert done.checks("serving", "measured")["prompt"]["share_of_limit"] > 0


@pytest.mark.full
def test_the_formats_are_timed_on_the_emulator(emulated_kit, run):
    done = run(emulated_kit, "--size=tiny", "formats")
    assert done.status == 0
    measured = done.checks("formats", "measured")
    assert sum(name.startswith("matmul ") and "ratio" in result for name, result in measured.items()) == 50
    assert measured["experts of a tiny model in MXFP4, 48 rows"]["up_us"] > 0
    assert measured["one stream, --quantize int8"]["ratio"] > 0


def test_a_missing_cublaslt_skips_that_comparison_alone(emulated_kit, run):
    real = (emulated_kit / "bin/bench_gpu").rename(emulated_kit / "bin/real")
    write_script(emulated_kit / "bin/bench_gpu", f"""exec '{real}' --cublaslt=libmissing.so "$@" """)
    done = run(emulated_kit, "--size=tiny", "bench")
    assert done.status == 0
    assert "matmuls beside cuBLASLt" in done.checks("bench", "skipped")
    assert sum(name.startswith("matmul ") for name in done.checks("bench", "measured")) == 20


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_servers_stages_pass_on_the_emulator(emulated_kit, run):
    stages = ["bits", "verify", "accuracy", "quantized", "training"]
    done = run(emulated_kit, "--size=tiny", "--stage-seconds=1200", *stages, torch=True)
    assert done.status == 0
    assert len(done.checks("bits", "passed")) == 8
    assert len(done.checks("verify", "passed")) == 26
    assert len(done.checks("accuracy", "passed")) == 10
    assert len(done.checks("quantized", "passed")) == 13
    assert len(done.checks("training", "passed")) == 4


@pytest.mark.full
def test_the_stages_that_need_pytorch_pass_on_a_published_model(kit, run):
    model = published.folder(published.SMOL_360M_INSTRUCT)
    done = run(kit, "--device=cpu", "accuracy", "bench", "--model", model, torch=True)
    assert done.status == 0
    (accuracy,) = done.checks("accuracy", "passed").values()
    assert 0 < accuracy["rms_nats"] < accuracy["bf16_rms_nats"]
    assert done.checks("bench", "measured")["attention 1x40x40 beside PyTorch's"]["pytorch_us"] > 0


@pytest.mark.full
@pytest.mark.skipif(os.geteuid() != 0, reason="making the system this way needs root")
def test_the_kit_serves_a_published_model_on_a_bare_system(kit, start_server, tmp_path):
    system = tmp_path / "system"
    output_of(tool("mmdebstrap"), "--variant=essential", "bookworm", system)
    installed = output_of("dpkg-query", f"--admindir={system}/var/lib/dpkg", "-W")
    assert not re.search(
        r"^lib(grpc|zmq|protobuf|event|curl|json-c|sodium|utf8proc)", installed, re.MULTILINE
    )
    model = published.folder(published.SMOL_360M_INSTRUCT)
    shutil.copytree(model, system / "model")
    shutil.copytree(kit, system / "kit")
    (port,) = free_ports(1)
    sandbox = [tool("bwrap"), "--die-with-parent", "--unshare-pid", "--clearenv", "--bind", system, "/"]
    sandbox += ["--proc", "/proc", "--dev", "/dev"]
    flags = ["--model=/model", f"--grpc-listen=127.0.0.1:{port}", "--http-listen=127.0.0.1:0", "--device=cpu"]
    request = endless_request("The capital of France is", 12, sampling={"temperature": 0})
    with running(tmp_path / "log", *sandbox, "/kit/bin/lockstep", "serve", *flags) as process:
        wait_until(lambda: process.poll() is not None or is_serving(port), "the server", seconds=120)
        with contextlib.closing(Client(f"127.0.0.1:{port}")) as client:
            reply = client.run(request)
        verdict = output_of(
            *sandbox, "/kit/bin/lockstep", "verify", f"--server=127.0.0.1:{port}", "--tokens=8"
        )
    assert "Paris" in reply.only.text
    assert reply == start_server(model, draft="none").run(request)
    assert "No bit differed" in verdict
    shutil.rmtree(system)
