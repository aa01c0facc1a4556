"""scripts/setup, with stand-ins for the system's package tools."""

import os
import subprocess

import pytest

from support import ROOT

TOOLS = {
    "dpkg-query": '[ "$4" = libcurl4-openssl-dev ] || printf installed',
    "sudo": 'exec "$@"',
    "apt-get": 'echo "$*" >>"$CALLS"; case "$*" in *--simulate*) printf "$PLAN" ;; esac',
}
INSTALL = "Inst libcurl4-openssl-dev (7.88.1 Debian:12 [amd64])\n"


@pytest.fixture
def setup(tmp_path):
    for name, script in TOOLS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def run(plan):
        """Gives the result, and the calls that would have installed something."""
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CALLS": tmp_path / "calls", "PLAN": plan}
        result = subprocess.run([ROOT / "scripts/setup"], env=env, capture_output=True, text=True)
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
    assert result.returncode == 0
    assert "--no-remove" in install
    assert install[-1] == "libcurl4-openssl-dev"
