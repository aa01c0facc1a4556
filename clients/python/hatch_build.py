"""Puts the compiled schema into wheels and sdists."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SCHEMA = "lockstep_client/inference.binpb"


class SchemaHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if version == "editable":
            build_data["dependencies"].append("grpcio-tools")  # It follows the checkout's schema.
        elif not (root / SCHEMA).exists():  # An sdist has it already.
            self._scratch = tempfile.TemporaryDirectory()
            compiled = Path(self._scratch.name, "schema")
            compiled.write_bytes(runpy.run_path(str(root / "lockstep_client/_protoc.py"))["compile_schema"]())
            build_data["force_include"][str(compiled)] = SCHEMA
