"""Runs the native command from Python, lending it this process's PyTorch."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from driftline.cli import binary_path
from driftline.errors import Error
from driftline.reference.server import serve

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Result:
    """A verdict: the exit code, the terminal report and the JSON report."""

    exit_code: int
    text: str
    data: dict[str, Any]

    def __str__(self) -> str:
        return self.text


def check(
    reference: "str | os.PathLike[str] | torch.nn.Module",
    candidate: str | os.PathLike[str],
    inputs: str | os.PathLike[str] | None = None,
    **options: object,
) -> Result:
    """Runs `driftline check`. Options are its flags: `threads=1` is `--threads 1`.

    Raises Error where the command would exit with 2.
    """
    named = isinstance(reference, str | os.PathLike)
    flags = []
    for name, value in {"inputs": inputs, **options}.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif value is not None and value is not False:
            flags += [flag, str(value)]
    with tempfile.TemporaryDirectory(prefix="driftline-") as scratch:
        report, log = Path(scratch, "report.json"), Path(scratch, "report.txt")
        label = str(reference) if named else type(reference).__name__
        command = ["check", *flags, "--json", str(report), "--", label, os.fspath(candidate)]
        code = _run(command, log, None if named else reference)
        text = log.read_text(encoding="utf-8")
        data = json.loads(report.read_text(encoding="utf-8")) if report.exists() else {}
    if "error" in data:
        raise Error(**{key: value or "" for key, value in data["error"].items()})
    if not data:
        raise Error(f"driftline stopped with status {code}", help="see its standard error")
    return Result(code, text, data)


def _run(command: list[str], log: Path, module: object) -> int:
    ours, theirs = socket.socketpair()
    environment = {
        **os.environ,
        "DRIFTLINE_PYTHON": sys.executable,
        "DRIFTLINE_REFERENCE_SOCKET": str(theirs.fileno()),
    }
    with ours, log.open("wb") as output:
        with theirs:
            process = subprocess.Popen(
                [binary_path(), *command],
                env=environment,
                stdout=output,
                pass_fds=[theirs.fileno()],
            )
        try:
            serve(ours, module)
        except BaseException:
            process.terminate()
            raise
        finally:
            code = process.wait()
    return code
