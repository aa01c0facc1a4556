"""scripts/setup, with stand-ins for the system's package tools."""

import io
import os
import shutil
import subprocess
import tarfile

import pytest

from support import ROOT

TOOLS = {
    "dpkg-query": '[ "$4" = libcurl4-openssl-dev ] || printf installed',
    "scripts/setup-xgrammar": "echo built xgrammar",
    "sudo": 'exec "$@"',
    "apt-get": 'echo "$*" >>"$CALLS"; case "$*" in *--simulate*) printf "$PLAN" ;; esac',
}
INSTALL = "Inst libcurl4-openssl-dev (7.88.1 Debian:12 [amd64])\n"


@pytest.fixture
def setup(tmp_path):
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/setup", tmp_path / "scripts")
    for name, script in TOOLS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def run(plan):
        """Gives the result, and the calls that would have installed something."""
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CALLS": tmp_path / "calls", "PLAN": plan}
        result = subprocess.run([tmp_path / "scripts/setup"], env=env, capture_output=True, text=True)
        calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
        return result, [call for call in calls if "install" in call and "--simulate" not in call]

    return run


def test_setup_stops_and_names_what_apt_would_remove(setup):
    result, installs = setup("Remv libcurl4-gnutls-dev [7.88.1]\nRemv libgit2-dev [1.5.1]\n" + INSTALL)
    assert (result.returncode, installs) == (1, [])
    assert (
        "would remove these packages, which conflict with ours: libcurl4-gnutls-dev libgit2-dev\n"
        in result.stderr
    )


def test_setup_installs_what_is_missing_and_forbids_removals(setup):
    result, (install,) = setup(INSTALL)
    assert (result.returncode, result.stdout) == (0, "built xgrammar\n")
    assert "--no-remove" in install
    assert install[-1] == "libcurl4-openssl-dev"


@pytest.fixture
def setup_xgrammar(tmp_path):
    """Runs it in another checkout, where pip finds only what is in the folder `index`."""
    for name in ("scripts", "index", "build/xgrammar"):
        (tmp_path / name).mkdir(parents=True)
    script = shutil.copy(ROOT / "scripts/setup-xgrammar", tmp_path / "scripts")
    env = {**os.environ, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "index")}
    return lambda: subprocess.run([script], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("place", [pytest.param("index", marks=pytest.mark.full), "build/xgrammar"])
def test_another_package_under_the_name_of_xgrammar_is_refused(setup_xgrammar, tmp_path, place):
    with tarfile.open(tmp_path / place / "xgrammar-0.2.9.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("xgrammar-0.2.9/setup.py"), io.BytesIO())
    result = setup_xgrammar()
    assert result.returncode != 0
    assert "not match" in result.stderr.lower()
    assert not (tmp_path / "build/xgrammar/source").exists()
    assert not list((tmp_path / "build/xgrammar").glob("*.tar.gz"))  # The next run fetches it anew.


def test_cmake_without_the_set_up_says_what_to_run(tmp_path):
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-G", "Ninja", f"-DXGRAMMAR_DIR={tmp_path}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert "has no libxgrammar.a. Run scripts/setup" in " ".join(result.stderr.split())
