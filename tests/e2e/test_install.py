"""Installed outside the checkout, from a build, its package or a clone, `lockstep serve` answers."""

import re
import shutil

import pytest

from support import ROOT
from support.examples import endless_request
from support.tiny_tokenizer import prompt_ids
from support.tools import output_of

PROGRAMS = ["lockstep", "lockstep-router", "lockstep-worker"]
REQUEST = endless_request(prompt_ids(5), 20)


@pytest.fixture
def check_installed(start_server, plain, tiny):
    def check(prefix):
        assert sorted(path.name for path in (prefix / "bin").iterdir()) == PROGRAMS
        assert sorted(path.name for path in prefix.iterdir()) == ["bin", "share"]
        assert (prefix / "share/lockstep/proto/lockstep/v1/inference.proto").is_file()
        assert (prefix / "share/doc/lockstep/docs/operations.md").is_file()
        licenses = {
            path.name: path.read_text() for path in (prefix / "share/doc/lockstep/xgrammar").iterdir()
        }
        assert sorted(licenses) == ["LICENSE", "LICENSE.dlpack", "LICENSE.picojson", "NOTICE"]
        assert "POSSIBILITY OF SUCH DAMAGE" in licenses["LICENSE.picojson"]
        assert not re.search("RPATH|RUNPATH", output_of("readelf", "--dynamic", *(prefix / "bin").iterdir()))
        server = start_server(tiny(), bin_dir=prefix / "bin", env={"PATH": "/usr/bin"})
        assert {child.exe() for child in server.children()} == {str(prefix / "bin" / n) for n in PROGRAMS[1:]}
        assert server.run(REQUEST) == plain.run(REQUEST)

    return check


def test_cmake_installs_the_programs_and_nothing_of_the_tests(bin_dir, tmp_path, check_installed):
    output_of("cmake", "--install", bin_dir.parent, "--prefix", tmp_path / "with space")
    check_installed(tmp_path / "with space")


def test_the_package_serves_and_names_its_libraries(bin_dir, tmp_path, check_installed):
    output_of("cpack", "--config", bin_dir.parent / "CPackConfig.cmake", "-B", tmp_path, umask=0o077)
    (package,) = tmp_path.glob("lockstep_*.deb")
    for line in output_of("dpkg-deb", "--contents", package).splitlines():
        assert re.match(r"[d-]rw.r-.r-. root/root ", line)
    output_of("dpkg-deb", "--extract", package, tmp_path / "root")
    check_installed(tmp_path / "root/usr")

    depends = {each.split()[0] for each in output_of("dpkg-deb", "--field", package, "Depends").split(",")}
    linked = output_of("readelf", "--dynamic", *(tmp_path / "root/usr/bin").iterdir())
    libraries = set(re.findall(r"Shared library: \[(.*)\]", linked))
    owned = output_of("dpkg-query", "--listfiles", *depends)
    assert {library for library in libraries if f"/{library}\n" not in owned} == set()
    assert "ca-certificates" in depends
    assert [name for name in depends if re.search("-dev$|cuda|nvidia|nccl", name)] == []


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_a_clone_builds_and_installs(tmp_path, check_installed):
    """It tests the last commit, so it also finds a file that was never added."""
    clone = tmp_path / "a clone"
    output_of("git", "clone", ROOT.as_uri(), clone)
    output_of(clone / "scripts/build")
    output_of("cmake", "--install", clone / "build", "--prefix", tmp_path / "prefix")
    shutil.rmtree(clone)
    check_installed(tmp_path / "prefix")
