"""What the real worker says where it can use no GPU."""

import os
import re
import shlex

import pytest

from support.tools import output_of, tool

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
CAUSE = r"(no NVIDIA driver|no GPU is visible|the NVIDIA driver supports|this build has no CUDA)"
UNUSED = "warning: --device auto chose cpu, though this machine has an NVIDIA GPU: "

# All that CUDA's runtime asks of a driver that it finds too old.
OLD_DRIVER = "int cuDriverGetVersion(int *version) { *version = 11040; return 0; }"


def choice_of(server):
    assert server.banner["device"].startswith("cpu")
    (line,) = (line for line in server.log.splitlines() if "--device auto" in line)
    return line


@pytest.fixture
def start_on_machine(start_server, bin_dir, tiny, tmp_path):
    """Starts a server that sees no device of this host, and on its bus a display of the given vendor."""

    def start(vendor, **flags):
        card = tmp_path / "sys/bus/pci/devices/0000:3b:00.0"
        card.mkdir(parents=True)
        (card / "vendor").write_text(f"{vendor:#06x}\n")
        (card / "class").write_text("0x030200\n")
        sandbox = [tool("bwrap"), "--die-with-parent", "--bind", "/", "/", "--dev", "/dev"]
        sandbox += ["--ro-bind", str(tmp_path / "sys"), "/sys", str(bin_dir / "lockstep")]
        (tmp_path / "lockstep").write_text(f'#!/bin/sh\nexec {shlex.join(sandbox)} "$@"\n')
        (tmp_path / "lockstep").chmod(0o755)
        return start_server(tiny(), bin_dir=tmp_path, **({"device": "auto", "env": NO_GPU} | flags))

    return start


def test_device_cuda_names_the_cause_and_the_remedy(failed_start, tiny):
    log = failed_start(tiny(), device="cuda", env=NO_GPU)
    assert re.search(f"--device cuda: {CAUSE}.*--device cpu", log), log


def test_device_auto_says_what_it_chose_and_why(start_server, tiny):
    line = choice_of(start_server(tiny(), device="auto", env=NO_GPU))
    assert re.search(f"(--device auto chose cpu: |{UNUSED}){CAUSE}", line)


@pytest.mark.full
def test_without_a_card_auto_does_not_warn(start_on_machine):
    line = choice_of(start_on_machine(0x1A03))
    assert re.search(f"--device auto chose cpu: {CAUSE}", line)
    assert "warning" not in line


@pytest.mark.full
def test_an_unused_card_gets_one_warning(start_on_machine):
    line = choice_of(start_on_machine(0x10DE, tensor_parallel=2))
    assert re.search(f"{UNUSED}{CAUSE}.*; .*--device cpu silences", line)


@pytest.mark.full
def test_device_cpu_silences_the_warning(start_on_machine):
    assert "GPU" not in start_on_machine(0x10DE, device="cpu").log


@pytest.mark.full
def test_the_warning_of_an_old_driver_names_one_that_would_do(start_on_machine, tmp_path):
    output_of("cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-xc", "-", input=OLD_DRIVER)
    line = choice_of(start_on_machine(0x10DE, env=NO_GPU | {"LD_LIBRARY_PATH": str(tmp_path)}))
    if "this build has no CUDA" in line:
        pytest.skip("this build has no CUDA back end")
    needs = "(12; update the driver to 525|13; update the driver to 580)"
    assert re.search(f"{UNUSED}the NVIDIA driver supports CUDA 11.4, but this build needs CUDA {needs}", line)
