"""Compiles the repository's schema: when a package is built, and on import from a checkout."""

import tempfile
from pathlib import Path


def compile_schema() -> bytes:
    """Gives a FileDescriptorSet, which unlike generated code suits any version of protobuf."""
    from grpc_tools import protoc

    sources = Path(__file__).resolve().parents[3] / "proto"
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "schema")
        arguments = [f"--proto_path={sources}", f"--descriptor_set_out={out}", "lockstep/v1/inference.proto"]
        if protoc.main(["protoc", *arguments]) != 0:
            raise RuntimeError(f"cannot compile the schema in {sources}")
        return out.read_bytes()
