"""The CPU image, built by buildah on a Debian base that mmdebstrap makes, so that no registry is needed."""

import contextlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from support import ROOT
from support.certificates import make_identity
from support.client import Client
from support.examples import endless_request
from support.kubernetes import Kubernetes
from support.pod import Pod, is_serving
from support.server import wait_until
from support.tiny_tokenizer import prompt_ids
from support.tools import free_ports, output_of, running, tool

pytestmark = [
    pytest.mark.full,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(os.geteuid() != 0, reason="building the image this way needs root"),
]

REQUEST = endless_request(prompt_ids(5), 20)


def lend_pip_settings(buildah, base, folder):
    """The build fetches xgrammar, so it must find and trust the package index as this machine does."""
    listed = re.findall(
        r"\.(cert|index-url)='(.*)'", output_of(sys.executable, "-m", "pip", "config", "list")
    )
    settings = dict(reversed(listed))  # The environment is listed first, and wins.
    if "cert" in settings:
        output_of(*buildah, "copy", base, os.path.realpath(settings["cert"]), "/etc/pip.crt")
        settings["cert"] = "/etc/pip.crt"
    (folder / "pip.conf").write_text("[global]\n" + "".join(f"{key} = {settings[key]}\n" for key in settings))
    output_of(*buildah, "copy", base, folder / "pip.conf", "/etc/pip.conf")


def build_image(buildah, folder):
    output_of(tool("mmdebstrap"), "--variant=minbase", "bookworm", folder / "base.tar")
    base = output_of(*buildah, "from", "scratch").strip()
    output_of(*buildah, "add", base, folder / "base.tar", "/")
    lend_pip_settings(buildah, base, folder)
    output_of(*buildah, "commit", "--rm", base, "localhost/base")
    flags = ["--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base"]
    output_of(*buildah, "bud", *flags, "--tag=localhost/lockstep", ROOT)


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """The command, with a store of its own that holds the image."""
    folder = tmp_path_factory.mktemp("image")
    command = [tool("buildah"), "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"]
    build_image(command, folder)
    yield command
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def container(buildah):
    return output_of(*buildah, "from", "--pull-never", "localhost/lockstep").strip()


@pytest.fixture(scope="module")
def files(buildah, container):
    return Path(output_of(*buildah, "mount", container).strip())


def test_the_image_answers_as_a_user_other_than_root(buildah, container, tiny, plain, tmp_path):
    config = json.loads(output_of(*buildah, "inspect", "--type=image", "localhost/lockstep"))["OCIv1"][
        "config"
    ]
    assert re.fullmatch(r"[1-9]\d*:\d+", config["User"])
    assert "NCCL_CUMEM_HOST_ENABLE=0" in config["Env"]
    model = shutil.copytree(tiny(), tmp_path / "model")
    output_of("chmod", "-R", "a+rX", model)
    (port,) = free_ports(1)
    command = [*buildah, "run", "--isolation=chroot", f"--volume={model}:/model:ro", container, "--"]
    command += [*config["Entrypoint"], *config["Cmd"], "--model=/model"]
    command += [f"--grpc-listen=127.0.0.1:{port}", "--http-listen=127.0.0.1:0"]
    with running(tmp_path / "log", *command) as process:
        wait_until(lambda: process.poll() is not None or is_serving(port), "the image", seconds=120)
        (serve,) = (each for each in psutil.Process(process.pid).children(True) if each.name() == "lockstep")
        try:
            assert {each.uids().effective for each in [serve, *serve.children()]} == {10001}
            with contextlib.closing(Client(f"127.0.0.1:{port}")) as client:
                assert client.run(REQUEST) == plain.run(REQUEST)
        finally:
            serve.terminate()
        assert process.wait(60) == 0


def test_the_image_can_download_and_has_no_compiler_or_source(files):
    assert (files / "etc/ssl/certs/ca-certificates.crt").stat().st_size > 0
    assert (files / "models").stat().st_uid == 10001
    assert [name for name in ("usr/bin/gcc", "usr/bin/cmake", "source") if (files / name).exists()] == []


def test_the_image_has_what_the_charts_probes_and_hook_run(files, tiny, tmp_path):
    secret = tmp_path / "secret"
    secret.mkdir()
    identity = make_identity(secret, "tls", make_identity(secret, "ca", signs=True))
    identity.certificate.rename(secret / "tls.crt")
    (secret / "ca.pem").rename(secret / "ca.crt")
    grpc_port, http_port = free_ports(2)
    values = {
        "listen": {"host": "127.0.0.1", "grpcPort": grpc_port, "httpPort": http_port},
        "model": {"name": "/models", "volume": {"persistentVolumeClaim": {"claimName": "model"}}},
        "tls": dict.fromkeys(["secret", "clientCaSecret", "probeSecret"], "tls"),
        "drain": {"delaySeconds": 1},
    }
    spec = Kubernetes(tmp_path).render(values)["Deployment"]["spec"]["template"]["spec"]
    with Pod(spec, tmp_path, {"model": tiny(), "tls": secret}, bin_dir=None, root=files) as pod:
        pod.start_all()
        pod.delete()
        assert (pod.wait("router"), pod.wait("workers")) == (0, 0)
