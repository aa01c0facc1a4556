"""Makes certificates with the openssl command."""

import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Identity:
    certificate: Path
    key: Path


def make_identity(
    folder: Path,
    name: str,
    signer: Identity | None = None,
    *,
    signs: bool = False,
    subject: str = "",
    other_names: str = "IP:127.0.0.1",
) -> Identity:
    """A certificate for 127.0.0.1, followed in its file by its signer's chain."""
    made = Identity(folder / f"{name}.pem", folder / f"{name}.key")
    command: list[str | Path] = ["openssl", "req", "-x509", "-noenc", "-days", "2", "-utf8"]
    command += ["-subj", subject or f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-out", made.certificate, "-keyout", made.key]
    command += ["-addext", f"subjectAltName={other_names}"]
    command += ["-addext", "basicConstraints=critical," + ("CA:TRUE" if signs else "CA:FALSE")]
    command += ["-addext", "keyUsage=critical," + ("keyCertSign" if signs else "digitalSignature")]
    if signer:
        command += ["-CA", signer.certificate, "-CAkey", signer.key]
    subprocess.run(command, check=True, capture_output=True)
    if signer:
        made.certificate.write_text(made.certificate.read_text() + signer.certificate.read_text())
    return made
