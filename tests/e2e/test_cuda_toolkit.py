"""The CUDA back end, compiled by the release of nvcc that the image is built with. Nothing runs on a GPU."""

import os
import re
from pathlib import Path

import pytest

from support import ROOT
from support.tools import output_of

RELEASES = set(re.findall(r"nvidia/cuda:(\d+\.\d+)", (ROOT / "Dockerfile").read_text()))

# What the image gets, since it names none. ptxas may spill for one alone.
ARCHITECTURES = ("80", "89", "90a", "100", "120")


@pytest.fixture(scope="module")
def toolkit():
    (release,) = RELEASES
    folder = ROOT / f"build/tools/cuda-{release}/bin"
    if not (folder / "nvcc").exists():
        pytest.skip(f"needs nvcc {release}, which scripts/setup --full installs if it finds micromamba")
    assert f"release {release}," in output_of(folder / "nvcc", "--version")
    return folder


@pytest.fixture(scope="module")
def build(toolkit, tmp_path_factory):
    """With LOCKSTEP_TESTS, a warning or a register spill fails it."""
    folder = tmp_path_factory.mktemp("build")
    options = {
        "LOCKSTEP_SERVER": "OFF",
        "LOCKSTEP_TESTS": "ON",
        "LOCKSTEP_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": toolkit / "nvcc",
    }
    output_of("cmake", "-S", ROOT, "-B", folder, "-GNinja", *(f"-D{k}={v}" for k, v in options.items()))
    output_of("cmake", "--build", folder, "--target", "test_gpu_kernels", "--parallel", os.cpu_count())
    return folder


def test_setup_installs_the_release_of_both_of_the_images_bases():
    installed = re.findall(r"install_cuda_from_conda (\d+\.\d+)", (ROOT / "scripts/setup").read_text())
    assert set(installed) == RELEASES


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_back_end_builds_against_that_release_alone(toolkit, build):
    cache = (build / "CMakeCache.txt").read_text()
    (runtime,) = re.findall(r"^CUDA_cudart_static_LIBRARY:FILEPATH=(.*)$", cache, re.MULTILINE)
    assert Path(runtime).resolve().is_relative_to(toolkit.parent.resolve())
    headers = re.findall(r"\S+/cuda_runtime_api\.h", output_of("ninja", "-C", build, "-t", "deps"))
    assert headers
    assert all((build / header).resolve().is_relative_to(toolkit.parent.resolve()) for header in headers)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_its_machine_code_keeps_the_rules(toolkit, build):
    library = build / "kernels/cuda/liblockstep_cuda.a"
    report = output_of(ROOT / "tests/cuda/check-machine-code", toolkit / "cuobjdump", library, *ARCHITECTURES)
    assert tuple(re.findall(r"sm_(\w+): \d+ kernels", report)) == ARCHITECTURES
    output_of(ROOT / "tests/cuda/test-early-start", toolkit / "cuobjdump", toolkit / "nvcc")
