"""The `driftline` fixture runs the real binary:

result = driftline("compare", a, b)
assert result.returncode == 1
assert result.json["faults"][0]["modules"] == ["layers.2"]
"""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Result:
    returncode: int
    stdout: str
    stderr: str
    json: Any
    """The report or the error; None if the test chose its own --json, or none was written."""


@dataclass(frozen=True)
class Driftline:
    binary: Path
    report: Path

    @staticmethod
    def environment() -> dict[str, str]:
        """Lends the binary this interpreter and this checkout's Python packages."""
        folders = [str(ROOT / "python"), str(ROOT), os.getenv("PYTHONPATH")]
        path = os.pathsep.join(filter(None, folders))
        return {**os.environ, "DRIFTLINE_PYTHON": sys.executable, "PYTHONPATH": path}

    def __call__(
        self, *arguments: object, env: Mapping[str, str] | None = None, cwd: Path | None = None
    ) -> Result:
        words = [str(argument) for argument in arguments]
        if words and not words[0].startswith("-") and "--json" not in words:
            words += ["--json", str(self.report)]
        self.report.unlink(missing_ok=True)
        done = subprocess.run(
            [self.binary, *words],
            env={**self.environment(), **(env or {})},
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        report = json.loads(self.report.read_text()) if self.report.exists() else None
        return Result(done.returncode, done.stdout, done.stderr, report)


@pytest.fixture(scope="session")
def driftline(tmp_path_factory: pytest.TempPathFactory) -> Driftline:
    binary = Path(os.getenv("DRIFTLINE_BINARY", ROOT / "build/release/driftline")).absolute()
    if not binary.exists():
        pytest.exit(f"{binary} is not built; run `make test`, or set DRIFTLINE_BINARY", 2)
    return Driftline(binary, tmp_path_factory.mktemp("reports") / "report.json")


@pytest.fixture(scope="session")
def toy(driftline: Driftline) -> Path:
    """The library of tests/plugin: a provider and custom operators, with faults."""
    return driftline.binary.parent / "libtoy_plugin.so"


@pytest.fixture
def llama_cpp() -> None:
    """For a test that runs the llama.cpp on PATH."""
    from tools import require_llama_cpp

    require_llama_cpp()


@pytest.fixture
def bench(driftline: Driftline, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Any:
    """Exports and checks models in this process, which spares each check PyTorch's start-up."""
    from ports import Bench

    monkeypatch.setenv("DRIFTLINE_BINARY", str(driftline.binary))
    return Bench(tmp_path)


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory: pytest.TempPathFactory) -> Any:
    """`pipelines("gemma3")` is one of testkit/pipelines, made once. Copy it before changing it."""
    from testkit.pipelines import MAKERS

    return functools.cache(lambda name: MAKERS[name](tmp_path_factory.mktemp(name)))
