"""The build's hook, which generates the package weft.v1 from the .proto files."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Generate(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        package = root / "python/weft/v1"
        shutil.rmtree(package, ignore_errors=True)
        sources = sorted(str(path.relative_to(root)) for path in root.glob("weft/v1/*.proto"))
        outputs = [f"--{plugin}_out=python" for plugin in ("python", "grpc_python")]
        stubs = [f"--{plugin}_out=quiet:python" for plugin in ("mypy", "mypy_grpc")]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I."]
        subprocess.run([*protoc, *outputs, *stubs, *sources], cwd=root, check=True)
        (package / "__init__.py").write_text('"""The messages and stubs of weft\'s API."""\n')
